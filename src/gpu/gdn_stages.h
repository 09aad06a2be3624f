// The stages before and after the delta rule, each by one warp on one head.
#pragma once

#include "gdn_maths.h"
#include "gpu/elements.h"
#include "gpu/gdn_geometry.h"
#include "sequence.h"

namespace df {

enum { kPieceValues = DF_PIECE / DF_WARP };

// Sequence `index` after every check, the same in all lanes.
DF_KERNEL_FN df_sequence checked_sequence(DF_LOCAL const df_job_batch &batch, int index, int lane) {
    const df_sequence sequence = df_sequence_at(&batch, index);
    if ((batch.sequences == 1 && batch.checkpoints == 0) || sequence.fault != 0) {
        return sequence;
    }
    uint32_t fault = df_checkpoints_fault(&batch, lane, DF_WARP);
    if (fault == 0 && sequence.slot >= 0) {
        fault = df_conflict(&batch, index, sequence, lane, DF_WARP);
    }
    fault = warp_max(fault);
    return fault == 0 ? sequence : df_skip_sequence(sequence, fault);
}

DF_KERNEL_FN void record_fault(DF_LOCAL const df_job &job, df_sequence sequence) {
    if (sequence.fault != 0) {
        *job.fault = sequence.fault;
    }
}

// Columns `first` to `first + size` of a strip, or as many as it has.
DF_KERNEL_FN df_strip piece_of(df_strip strip, int first, int size) {
    strip.size = df_min(strip.size - first, size);
    strip.column += first;
    strip.channel += first;
    return strip;
}

// Up to DF_RUN_TOKENS consecutive tokens of a strip of at most 32 N columns.
struct Run {
    df_strip strip;
    int first, count;
};

template <int N> struct RunBits {
    uint32_t x[DF_HISTORY_ROWS + DF_RUN_TOKENS][N];
    uint32_t taps[N * DF_TAPS];
};

// A lane's views of a strip's raw inputs, from the sequence's first token, and of its slot's ring.
struct RawViews {
    df_tensor inputs, ring;
    int oldest, ring_rows;
    bool fresh;
};

DF_KERNEL_FN df_tensor ring_view(DF_LOCAL const df_job &job, int slot, df_strip strip, int lane) {
    return lane_view(df_history_row(&job, slot, 0, 0, 0), 0, strip.channel, lane);
}

DF_KERNEL_FN RawViews raw_views(DF_LOCAL const df_job &job, df_sequence sequence, int oldest,
                                df_strip strip, int lane) {
    return {lane_view(df_strip_input(&job, strip), sequence.begin, 0, lane),
            ring_view(job, sequence.slot, strip, lane), oldest, job.histories.ring_rows,
            sequence.fresh};
}

DF_KERNEL_FN df_tensor ring_row(df_tensor ring, int oldest, int ring_rows, int row) {
    return lane_view(ring, df_ring_wrap(oldest + row, ring_rows), 0, 0);
}

// Tokens -3 to -1 are the history.
DF_KERNEL_FN int raw_type(RawViews views, int token) {
    return token < 0 ? views.ring.type : views.inputs.type;
}

// The three raw rows before `token`, over zeros.
template <int N>
DF_KERNEL_FN void fetch_rows_before(RawViews views, int token, int size, int lane,
                                    DF_LOCAL uint32_t (*bits)[N]) {
    DF_UNROLL
    for (int i = 0; i < DF_HISTORY_ROWS; i++) {
        if (token + i >= DF_HISTORY_ROWS) {
            fetch_row(lane_view(views.inputs, token + i - DF_HISTORY_ROWS, 0, 0), size, lane,
                      bits[i]);
        } else if (!views.fresh) {
            fetch_row(ring_row(views.ring, views.oldest, views.ring_rows, token + i), size, lane,
                      bits[i]);
        }
    }
}

template <int N>
DF_KERNEL_FN void fetch_taps(int type, DF_LOCAL const df_job &job, df_strip strip, int lane,
                             DF_LOCAL uint32_t (&taps)[N * DF_TAPS]) {
    const int bytes = df_type_bytes(type);
    DF_GLOBAL const char *at =
        kept(job.weights.conv.data + uint32_t((strip.channel + lane) * DF_TAPS * bytes));
    DF_UNROLL
    for (int i = 0; i < N * DF_TAPS; i++) {
        const int channel = i / DF_TAPS * 32;
        if (lane + channel < strip.size) {
            taps[i] = fetch_bits(at + (channel * DF_TAPS + i % DF_TAPS) * bytes, type);
        }
    }
}

// `bits` starts as zeros.
template <int N>
DF_KERNEL_FN void fetch_run(DF_LOCAL const df_job &job, RawViews views, Run run, int lane,
                            DF_LOCAL RunBits<N> &bits) {
    if (job.has_pre) {
        fetch_rows_before(views, run.first, run.strip.size, lane, bits.x);
        if (job.weights.conv.type == DF_TYPE_F32) {
            fetch_taps<N>(DF_TYPE_F32, job, run.strip, lane, bits.taps);
        } else {
            fetch_taps<N>(DF_TYPE_BF16, job, run.strip, lane, bits.taps);
        }
    }
    DF_UNROLL
    for (int t = 0; t < DF_RUN_TOKENS; t++) {
        if (t > 0 && t >= run.count) {
            break;
        }
        fetch_row(lane_view(views.inputs, run.first + t, 0, 0), run.strip.size, lane,
                  bits.x[DF_HISTORY_ROWS + t]);
    }
}

template <int N>
DF_KERNEL_FN void scale_run(DF_LOCAL const df_job &job, Run run, int lane,
                            DF_LOCAL float (&x)[DF_RUN_TOKENS][N]) {
    const float length = run.strip.input == DF_Q ? job.q_scale : 1.0F;
    float scale = length;
    if (job.normalize_qk) {
        // Lane t takes the square root for token t.
        float own_sum = 0;
        DF_UNROLL
        for (int t = 0; t < DF_RUN_TOKENS; t++) {
            float squares = 0;
            DF_UNROLL
            for (int j = 0; j < N; j++) {
                squares = f32_fma(x[t][j], x[t][j], squares);
            }
            squares = warp_sum(squares);
            own_sum = lane == t ? squares : own_sum;
        }
        scale = gdn_unit_scale(own_sum, length);
    }
    DF_UNROLL
    for (int t = 0; t < DF_RUN_TOKENS; t++) {
        const float factor = shuffle_from(scale, t);
        DF_UNROLL
        for (int j = 0; j < N; j++) {
            x[t][j] *= factor;
        }
    }
}

// Makes q, k or v as the delta rule takes them, over zeros in `out`. With `appends`, the raw
// inputs also go to the slot's ring, after its history.
template <int N>
DF_KERNEL_FN void prepare_run(DF_LOCAL const df_job &job, RawViews views, Run run, bool appends,
                              int lane, DF_LOCAL const RunBits<N> &bits,
                              DF_LOCAL float (&out)[DF_RUN_TOKENS][N]) {
    float taps[N * DF_TAPS];
    float x[DF_HISTORY_ROWS + DF_RUN_TOKENS][N];
    widen_row(bits.taps, job.weights.conv.type, taps);
    DF_UNROLL
    for (int i = 0; i < DF_HISTORY_ROWS; i++) {
        widen_row(bits.x[i], raw_type(views, run.first - DF_HISTORY_ROWS + i), x[i]);
    }
    DF_UNROLL
    for (int t = 0; t < DF_RUN_TOKENS; t++) {
        if (t > 0 && t >= run.count) {
            break;
        }
        widen_row(bits.x[t + 3], views.inputs.type, x[t + 3]);
        DF_UNROLL
        for (int j = 0; j < N; j++) {
            DF_LOCAL const float *w = taps + DF_TAPS * j;
            out[t][j] = !job.has_pre ? x[t + 3][j]
                                     : vf_silu(gdn_convolve(w[0], w[1], w[2], w[3], x[t][j],
                                                            x[t + 1][j], x[t + 2][j], x[t + 3][j]));
        }
        if (appends) {
            const df_tensor row = ring_row(views.ring, views.oldest, views.ring_rows,
                                           DF_HISTORY_ROWS + run.first + t);
            store_row_as(DF_TYPE_F32, row.data, run.strip.size, lane, x[t + 3]);
        }
    }
    if (run.strip.input != DF_V) {
        scale_run(job, run, lane, out);
    }
}

// The gates of one head and row, by one thread.
struct GateBits {
    uint32_t a, b, decay_weight, dt_bias;
};

struct Gates {
    float decay, beta;
};

DF_KERNEL_FN GateBits fetch_gates(DF_LOCAL const df_job &job, int row, int head) {
    GateBits bits = {fetch_column(df_tensor_at(job.inputs[DF_A], uint32_t(row), 0), head),
                     fetch_column(df_tensor_at(job.inputs[DF_B], uint32_t(row), 0), head), 0, 0};
    if (job.has_pre) {
        bits.decay_weight = fetch_column(job.weights.decay, head);
        bits.dt_bias = fetch_column(job.weights.dt_bias, head);
    }
    return bits;
}

DF_KERNEL_FN Gates prepare_gates(DF_LOCAL const df_job &job, GateBits bits) {
    Gates gates = {widen(bits.a, job.inputs[DF_A].type), widen(bits.b, job.inputs[DF_B].type)};
    if (job.has_pre) {
        gates.decay = gdn_decay(&job, gates.decay, widen(bits.decay_weight, job.weights.decay.type),
                                widen(bits.dt_bias, job.weights.dt_bias.type));
        gates.beta = vf_sigmoid(gates.beta);
    } else if (job.decay_is_log) {
        gates.decay = vf_exp(gates.decay);
    }
    return gates;
}

// Writes a strip's history at each of the sequence's stops. Nothing may still read the old one.
DF_KERNEL_FN void store_histories(DF_LOCAL const df_job &job, df_sequence sequence, df_strip strip,
                                  int lane) {
    const int oldest = df_oldest_row(&job, sequence.slot);
    DF_NO_UNROLL
    for (int index = sequence.first_checkpoint; index <= sequence.end_checkpoint; index++) {
        const df_stop stop = df_stop_at(&job.batch, sequence, index);
        const int to_oldest = df_oldest_row(&job, stop.slot);
        DF_NO_UNROLL
        for (int first = 0; stop.tokens > 0 && first < strip.size; first += DF_PIECE) {
            const df_strip piece = piece_of(strip, first, DF_PIECE);
            const RawViews views = raw_views(job, sequence, oldest, piece, lane);
            uint32_t bits[DF_HISTORY_ROWS][kPieceValues] = {};
            fetch_rows_before(views, stop.tokens, piece.size, lane, bits);
            const df_tensor ring = ring_view(job, stop.slot, piece, lane);
            DF_UNROLL
            for (int i = 0; i < DF_HISTORY_ROWS; i++) {
                df_tensor row = ring_row(ring, to_oldest, views.ring_rows, i);
                // A history has the type of qkv or f32, so nothing is ever narrowed.
                const int from = row.type == DF_TYPE_F32
                                     ? raw_type(views, stop.tokens - DF_HISTORY_ROWS + i)
                                     : DF_TYPE_F32;
                DF_UNROLL
                for (int j = 0; j < kPieceValues; j++) {
                    if (lane + 32 * j < piece.size) {
                        store_bits(row.data, row.type, f32_bits(widen(bits[i][j], from)));
                    }
                    row.data += 32 * row.column_bytes;
                }
            }
        }
    }
}

// Up to DF_PIECE columns of one head in one row of the output.
struct OutputPiece {
    int row, head;
    int first, size; // within the head
};

struct PostBits {
    uint32_t z[kPieceValues], norm[kPieceValues];
};

DF_KERNEL_FN PostBits fetch_post(DF_LOCAL const df_job &job, OutputPiece piece, int lane) {
    PostBits bits = {};
    if (job.has_post) {
        fetch_row(lane_view(job.z, piece.row, piece.head * job.value_size + piece.first, lane),
                  piece.size, lane, bits.z);
        fetch_row(lane_view(job.weights.norm, 0, piece.first, lane), piece.size, lane, bits.norm);
    }
    return bits;
}

DF_KERNEL_FN void store_prepared(DF_LOCAL const df_job &job, OutputPiece piece, int lane,
                                 DF_LOCAL const float (&unrounded)[kPieceValues]) {
    const int column = piece.head * job.value_size + piece.first + lane;
    DF_UNROLL
    for (int j = 0; j < kPieceValues; j++) {
        const float y = widen(narrow(unrounded[j], job.output.type), job.output.type);
        const float sum = half_warp_sum(y);
        if (lane + 32 * j >= piece.size) {
            continue;
        }
        DF_GLOBAL float *at = df_prepared_at(&job, 0, piece.row, column + 32 * j);
        *at = y;
        DF_UNROLL
        for (int plane = 1; plane < DF_PREPARED_SUM_PLANE; plane++) {
            const uint32_t exponent = 127 - gdn_prepared_shift(plane, lane);
            at[plane * job.plane_stride] = y * f32_from_bits(exponent << 23);
        }
        if (lane % 16 == 0) {
            *df_prepared_at(&job, DF_PREPARED_SUM_PLANE, piece.row, column + 32 * j) = sum;
        }
    }
}

DF_KERNEL_FN void store_output(DF_LOCAL const df_job &job, OutputPiece piece, int lane,
                               DF_LOCAL const float (&y)[kPieceValues]) {
    store_row(lane_view(job.output, piece.row, piece.head * job.value_size + piece.first, lane),
              piece.size, lane, y);
    if (DF_RARELY(job.prepared)) {
        store_prepared(job, piece, lane, y);
    }
}

// `squares` is this lane's partial sum over the whole head.
DF_KERNEL_FN void finish_piece(DF_LOCAL const df_job &job, OutputPiece piece, int lane,
                               PostBits bits, float squares, DF_LOCAL float (&o)[kPieceValues]) {
    if (job.has_post) {
        float gates[kPieceValues];
        DF_UNROLL
        for (int j = 0; j < kPieceValues; j++) {
            gates[j] = gdn_gate(&job, widen(bits.z[j], job.z.type));
        }
        const float scale = gdn_rms_scale(&job, warp_sum(squares));
        DF_UNROLL
        for (int j = 0; j < kPieceValues; j++) {
            const float multiplier =
                gdn_multiplier(&job, widen(bits.norm[j], job.weights.norm.type));
            o[j] = gdn_output(o[j], scale, multiplier, gates[j]);
        }
    }
    store_output(job, piece, lane, o);
}

// Zeros for columns `first` to `end` of a head in every `step`-th row from `row` to `end_row`.
DF_KERNEL_FN void zero_output(DF_LOCAL const df_job &job, int row, int end_row, int step, int head,
                              int first, int end, int lane) {
    DF_NO_UNROLL
    for (; row < end_row; row += step) {
        DF_NO_UNROLL
        for (int column = first + lane; column < end; column += DF_WARP) {
            const int at = head * job.value_size + column;
            store_bits(df_tensor_at(job.output, row, at).data, job.output.type, 0);
            DF_NO_UNROLL
            for (int plane = 0; job.prepared && plane < DF_PREPARED_SUM_PLANE + (lane % 16 == 0);
                 plane++) {
                *df_prepared_at(&job, plane, row, at) = 0;
            }
        }
    }
}

} // namespace df
