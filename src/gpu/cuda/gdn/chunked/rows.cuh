// The element-wise stages. A warp takes 8 tokens of one head, and a lane 4 adjacent channels.
#pragma once

#include "gpu/cuda/gdn/chunked/records.cuh"
#include "gpu/gdn/stages.h"

namespace df::chunked {

constexpr int kWarpTokens = 8;
constexpr int kLaneChannels = 4;
constexpr int kWarpChannels = 32 * kLaneChannels;
constexpr int kVecChannels = 8; // a vec is one access of 16 bytes
constexpr float kLog2E = 1.44269504F;

using Packed = uint2; // a lane's channels in 16 bits each

struct Channels {
    float value[kLaneChannels];

    DF_KERNEL_FN Channels operator*(float factor) const {
        return {{value[0] * factor, value[1] * factor, value[2] * factor, value[3] * factor}};
    }
    DF_KERNEL_FN Channels operator*(const Channels &x) const {
        return {{value[0] * x.value[0], value[1] * x.value[1], value[2] * x.value[2],
                 value[3] * x.value[3]}};
    }
};

DF_KERNEL_FN int lane_channel() { return kLaneChannels * lane_index(); }

template <class Element> DF_KERNEL_FN Channels unpack(Packed packed) {
    const float2 low = Element::unpack(packed.x);
    const float2 high = Element::unpack(packed.y);
    return {{low.x, low.y, high.x, high.y}};
}

template <class Element> DF_KERNEL_FN Packed pack(const Channels &x) {
    return {Element::pack({x.value[0], x.value[1]}), Element::pack({x.value[2], x.value[3]})};
}

// Elements `first` on of a packed array of any type. Zeros unless `present`.
template <int kCount>
DF_KERNEL_FN void load_floats(float (&values)[kCount], df_tensor array, int first, bool present) {
    DF_UNROLL
    for (float &value : values) {
        value = 0.0F;
    }
    if (present && array.type == DF_TYPE_F32) {
        DF_UNROLL
        for (int i = 0; i < kCount; i++) {
            values[i] = (reinterpret_cast<const float *>(array.data) + first)[i];
        }
    } else if (present) {
        DF_UNROLL
        for (int i = 0; i < kCount; i++) {
            values[i] =
                widen((reinterpret_cast<const uint16_t *>(array.data) + first)[i], array.type);
        }
    }
}

DF_KERNEL_FN Packed joined(const uint32_t (&bits)[kLaneChannels]) {
    return {bits[0] | bits[1] << 16, bits[2] | bits[3] << 16};
}

// Starts loading a lane's channels from any address, one at a time.
DF_KERNEL_FN void start_gathering(uint32_t (&bits)[kLaneChannels], df_tensor row, int bytes,
                                  bool is_wanted) {
    const char *at = kept(row.data);
    DF_UNROLL
    for (int c = 0; c < kLaneChannels; c++, at += row.column_bytes) {
        load_bits_if(is_wanted, at, bytes, bits[c]);
    }
}

// Rows `first` to `end` - 1 of a 16-bit tensor that starts at this lane's channels. Others are
// zero.
template <int kRows>
DF_KERNEL_FN void load_rows(Packed (&rows)[kRows], df_tensor tensor, int first, int end,
                            bool aligned) {
    const auto stride = static_cast<uint32_t>(tensor.row_bytes);
    const auto load = [&](int i) {
        return __ldcs(reinterpret_cast<const Packed *>(tensor.data + uint64_t{stride} * i));
    };
    if (!DF_RARELY(!aligned || first > 0 || end < kRows)) {
        DF_UNROLL
        for (int i = 0; i < kRows; i++) {
            rows[i] = load(i);
        }
    } else if (aligned) {
        DF_UNROLL
        for (int i = 0; i < kRows; i++) {
            rows[i] = i >= first && i < end ? load(i) : Packed{};
        }
    } else {
        // All loads start before the first is used.
        uint32_t bits[kRows][kLaneChannels] = {};
        DF_UNROLL
        for (int i = 0; i < kRows; i++, tensor.data += tensor.row_bytes) {
            start_gathering(bits[i], tensor, 2, i >= first && i < end);
        }
        DF_UNROLL
        for (int i = 0; i < kRows; i++) {
            rows[i] = joined(bits[i]);
        }
    }
}

// A warp brings rows `first` to `end` - 1 of a head into the L2 cache.
DF_KERNEL_FN void prefetch_rows(df_tensor head, int size, int first, int end) {
    constexpr int kRowsAtOnce = 8;
    constexpr int kSectorPair = 32; // channels
    DF_NO_UNROLL
    for (int channel = lane_index() % 4 * kSectorPair; channel < size; channel += 4 * kSectorPair) {
        const char *at = df_tensor_at(head, first + lane_index() / 4, channel).data;
        DF_NO_UNROLL
        for (int row = first + lane_index() / 4; row < end; row += kRowsAtOnce) {
            prefetch(at);
            at += kRowsAtOnce * head.row_bytes;
        }
    }
}

// A warp's tokens after the three before them.
constexpr int kRawRows = DF_HISTORY_ROWS + kWarpTokens;
struct RawRows {
    Packed row[kRawRows];
};

// By a warp.
DF_KERNEL_FN void prefetch_history(const df_job &job, const Piece &piece, df_strip strip) {
    if (job.has_pre && !piece.sequence.fresh) {
        prefetch_history_rows(job, piece.sequence.slot, 0, strip, lane_index());
    }
}

// All loads start before the first is used.
template <class Element, int kBytes>
DF_KERNEL_FN void gather_history(RawRows &raw, const df_job &job, const Piece &piece, int channel) {
    uint32_t bits[DF_HISTORY_ROWS][kLaneChannels] = {};
    DF_UNROLL
    for (int i = 0; i < DF_HISTORY_ROWS; i++) {
        start_gathering(bits[i], df_history_row(&job, piece.sequence.slot, 0, i, channel), kBytes,
                        true);
    }
    DF_UNROLL
    for (int i = 0; i < DF_HISTORY_ROWS; i++) {
        raw.row[i] = kBytes == 2
                         ? joined(bits[i])
                         : pack<Element>({{f32_from_bits(bits[i][0]), f32_from_bits(bits[i][1]),
                                           f32_from_bits(bits[i][2]), f32_from_bits(bits[i][3])}});
    }
}

// Puts the history before token 0, where `raw` has zeros.
template <class Element>
DF_KERNEL_FN void add_history(RawRows &raw, const df_job &job, const Piece &piece, df_strip strip,
                              int token, int channel) {
    if (DF_RARELY(token == 0 && job.has_pre && !piece.sequence.fresh && channel < strip.size)) {
        channel = kept(strip.channel + channel);
        if (job.histories.rows.type == DF_TYPE_F32) {
            gather_history<Element, 4>(raw, job, piece, channel);
        } else {
            gather_history<Element, 2>(raw, job, piece, channel);
        }
    }
}

// Starts loading four channels of a strip from `token` on. Tokens outside the sequence are zero.
DF_KERNEL_FN RawRows load_raw(const df_job &job, const df_sequence &sequence, df_strip strip,
                              int token, int channel, bool aligned) {
    const int first = token - DF_HISTORY_ROWS;
    RawRows raw;
    load_rows(raw.row, df_tensor_at(df_strip_input(&job, strip), sequence.begin + first, channel),
              -first, channel < strip.size ? sequence.length - first : 0, aligned);
    return raw;
}

DF_KERNEL_FN float fast_sigmoid(float x) { return fast_reciprocal(1.0F + fast_exp2(-kLog2E * x)); }

// The convolution and its SiLU for a lane's channels.
class Convolution {
  public:
    static DF_KERNEL_FN Convolution of(const df_job &job, df_strip strip, int channel) {
        Convolution convolution;
        const df_tensor first = df_tensor_at(job.weights.conv, strip.channel + channel, 0);
        const bool is_present = job.has_pre && channel < strip.size;
        if (job.weights.conv_is_aligned && first.type != DF_TYPE_F32) {
            uint32_t bits[kLaneChannels * DF_TAPS] = {};
            DF_UNROLL
            for (int i = 0; i < kLaneChannels * DF_TAPS; i += DF_TAPS) {
                load_four_if(is_present, first.data + offset32(i, 2), 2, bits + i);
            }
            widen_paired_taps(bits, first.type, convolution.taps_);
        } else {
            load_floats(convolution.taps_, first, 0, is_present);
        }
        DF_UNROLL
        for (float &tap : convolution.taps_) {
            tap *= 0.5F;
        }
        return convolution;
    }

    template <class Element> DF_KERNEL_FN Channels apply(const RawRows &raw, int token) const {
        Channels x;
        DF_UNROLL
        for (int c = 0; c < kLaneChannels; c++) {
            float sum = taps_[offset32(c, DF_TAPS)] * unpack<Element>(raw.row[token]).value[c];
            DF_UNROLL
            for (int tap = 1; tap < DF_TAPS; tap++) {
                sum = fmaf(taps_[DF_TAPS * c + tap], unpack<Element>(raw.row[token + tap]).value[c],
                           sum);
            }
            x.value[c] = fmaf(sum, fast_tanh(sum), sum);
        }
        return x;
    }

  private:
    // Halved, because silu(2 h) = h + h tanh(h).
    float taps_[kLaneChannels * DF_TAPS];
};

// Calls sink(t, channels) for each of the warp's tokens, after the convolution if the job has one.
template <class Element, class Sink>
DF_KERNEL_FN void convolve(const df_job &job, const Convolution &convolution, const RawRows &raw,
                           Sink sink) {
    if (job.has_pre) {
        DF_UNROLL
        for (int t = 0; t < kWarpTokens; t++) {
            sink(t, convolution.apply<Element>(raw, t));
        }
    } else {
        DF_UNROLL
        for (int t = 0; t < kWarpTokens; t++) {
            sink(t, unpack<Element>(raw.row[DF_HISTORY_ROWS + t]));
        }
    }
}

// Sums over each kLanes lanes. The first eighth of them gets token 0's sum, and so on.
template <int kLanes, int kPasses>
DF_KERNEL_FN float sums_of_squares(const Channels (&x)[kPasses][kWarpTokens]) {
    float parts[kWarpTokens];
    DF_UNROLL
    for (int t = 0; t < kWarpTokens; t++) {
        parts[t] = x[0][t].value[0] * x[0][t].value[0];
        DF_UNROLL
        for (int i = 1; i < kPasses * kLaneChannels; i++) {
            const float value = x[i / kLaneChannels][t].value[i % kLaneChannels];
            parts[t] = fmaf(value, value, parts[t]);
        }
    }
    DF_UNROLL
    for (int step = 0; step < 3; step++) {
        const int kept = kWarpTokens / 2 >> step;
        const bool keeps_upper = lane_index() & kLanes / kWarpTokens * kept;
        DF_UNROLL
        for (int i = 0; i < kept; i++) {
            const float given = keeps_upper ? parts[i] : parts[i + kept];
            parts[i] = (keeps_upper ? parts[i + kept] : parts[i]) +
                       shuffle_xor(given, kLanes / kWarpTokens * kept);
        }
    }
    DF_UNROLL
    for (int distance = kLanes / kWarpTokens / 2; distance > 0; distance /= 2) {
        parts[0] += shuffle_xor(parts[0], distance);
    }
    return parts[0];
}

// What takes q or k to unit length, if the job asks for that, in the same lanes.
template <int kLanes, int kPasses>
DF_KERNEL_FN float unit_scales(const df_job &job, const Channels (&x)[kPasses][kWarpTokens]) {
    return job.normalize_qk ? rsqrtf(sums_of_squares<kLanes>(x) + 1e-6F) : 1.0F;
}

// Hands every lane a value that the lanes of sums_of_squares hold for `token`.
template <int kLanes> DF_KERNEL_FN float of_token(float value, int token) {
    return __shfl_sync(~0U, value, kLanes / kWarpTokens * token, kLanes);
}

} // namespace df::chunked
