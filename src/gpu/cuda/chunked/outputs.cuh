// The gated norm, from a token tile to y. A warp takes 8 tokens, and four lanes share a token, each
// with every fourth run of 8 channels.
#pragma once

#include "gpu/cuda/chunked/rows.cuh"
#include "gpu/cuda/tile/barriers.cuh"

namespace df::chunked {

constexpr int kRunChannels = 8;
constexpr int kLaneRuns = kSize / kRunChannels / 4;

// Tokens 4 apart go side by side, which puts their reads of a tile in different banks.
DF_KERNEL_FN int output_token() { return lane_index() / 8 + lane_index() / 4 % 2 * 4; }
DF_KERNEL_FN int output_channel(int run) { return kRunChannels * (4 * run + lane_index() % 4); }

struct alignas(16) ChannelRun {
    uint32_t pair[kRunChannels / 2];
};

struct alignas(16) RunFactors {
    float2 pair[kRunChannels / 2];
};

// The norm's multipliers.
struct Multipliers {
    RunFactors run[kSize / kRunChannels];

    // By one warp.
    DF_KERNEL_FN void load(const df_job &job) {
        Channels weights;
        load_floats(weights.value, job.weights.norm, lane_channel(),
                    job.has_post && lane_channel() < job.value_size);
        DF_UNROLL
        for (int c = 0; c < kLaneChannels; c++) {
            reinterpret_cast<float *>(run)[lane_channel() + c] =
                weights.value[c] + (job.weights.norm_adds_one ? 1.0F : 0.0F);
        }
    }
};

// A warp's z on its way in, or its y on the way to rows that are not aligned. Each lane has a
// column of it to itself, and holds a pointer to the top of that.
using RunBuffer = ChannelRun[kLaneRuns][32];

// Calls action(buffered element, its channel's distance from the lane's first) on a lane's column.
template <class Action>
DF_KERNEL_FN void for_each_element(ChannelRun *column, int size, Action action) {
    asm volatile("" ::: "memory"); // the buffer changes type
    DF_NO_UNROLL
    for (int run = 0; run < kLaneRuns && output_channel(run) < size; run++) {
        DF_UNROLL
        for (int i = 0; i < kRunChannels; i++) {
            action(reinterpret_cast<uint16_t *>(column + 32 * run)[i], 4 * kRunChannels * run + i);
        }
    }
    asm volatile("" ::: "memory");
}

template <class Element, bool kIsSilu>
DF_KERNEL_FN uint32_t gate_pair(float2 o, float2 multiplier, uint32_t packed_z) {
    const float2 z = Element::unpack(packed_z);
    const float2 gate = multiplier * float2{fast_sigmoid(z.x), fast_sigmoid(z.y)};
    return Element::pack(kIsSilu ? o * gate * z : o * gate);
}

// Calls sink(run, y) for each of the lane's runs. `o` is the first of them in the tile.
template <class Element, bool kIsSilu, class Sink>
DF_KERNEL_FN void normalize_and_gate(const df_job &job, const ChannelRun *o,
                                     const ChannelRun *z_column, const RunFactors *multipliers,
                                     Sink sink) {
    constexpr int kPairs = kRunChannels / 2;
    float2 values[kLaneRuns][kPairs];
    float squares[kLaneRuns];
    DF_UNROLL
    for (int run = 0; run < kLaneRuns; run++) {
        const ChannelRun packed = o[4 * run];
        squares[run] = 0;
        DF_UNROLL
        for (int i = 0; i < kPairs; i++) {
            const float2 value = values[run][i] = Element::unpack(packed.pair[i]);
            squares[run] = fmaf(value.y, value.y, fmaf(value.x, value.x, squares[run]));
        }
    }
    float sum = (squares[0] + squares[1]) + (squares[2] + squares[3]);
    sum += shuffle_xor(sum, 1);
    sum += shuffle_xor(sum, 2);
    const float scale = rsqrtf(fmaf(sum, job.inverse_value_size, job.weights.norm_eps));
    // There are registers for this many runs. The barrier makes the compiler read the others again.
    constexpr int kKeptRuns = 2;
    warp_barrier();
    DF_UNROLL
    for (int run = 0; run < kLaneRuns; run++) {
        const ChannelRun z = z_column[32 * run];
        const RunFactors factors = multipliers[4 * run];
        if (run >= kKeptRuns) {
            const ChannelRun packed = o[4 * run];
            DF_UNROLL
            for (int i = 0; i < kPairs; i++) {
                values[run][i] = Element::unpack(packed.pair[i]);
            }
        }
        ChannelRun y;
        DF_UNROLL
        for (int i = 0; i < kPairs; i++) {
            y.pair[i] =
                gate_pair<Element, kIsSilu>(values[run][i] * scale, factors.pair[i], z.pair[i]);
        }
        sink(run, y);
    }
}

} // namespace df::chunked
