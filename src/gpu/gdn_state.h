// The delta rule on a state held in registers. Warps own whole rows, so they never wait for each
// other.
#pragma once

#include "gdn_maths.h"
#include "gpu/elements.h"

namespace df {

// Four lanes share a row. Lane `part` has columns 16 c + 4 part + i, which makes its four sums the
// partial sums 4 part + i of gdn_maths.h. Neighbouring lanes have the same part, because shared
// memory serves such pairs at twice the rate.
DF_KERNEL_FN int part_of(int lane) { return (lane >> 1) & 3; }
DF_KERNEL_FN int row_of(int lane) { return (lane & 1) | ((lane >> 2) & 6); }

enum { kWarpRows = 8 }; // for each row that a thread has

// Tokens in shared memory. q and k are padded to 16 CHUNKS columns with -0, which leaves every sum
// as it is, and the state is padded with +0.
struct StagedTokens {
    DF_SHARED const float *q;
    DF_SHARED const float *k;
    DF_SHARED const float *v;     // at the warp's first row
    DF_SHARED const float *gates; // decay and beta
    int v_stride;
};

// Where a warp's rows of a state are in memory.
struct StoredRows {
    DF_GLOBAL float *data;
    int64_t value_stride, key_stride;
    bool aligned; // rows are packed and start at multiples of 16 bytes
};

DF_KERNEL_FN StoredRows rows_in_slot(DF_LOCAL const df_job &job, bool aligned, int slot, int head,
                                     int row) {
    return {df_state_of(&job, slot, head) + uint32_t(row) * job.states.value_stride,
            job.states.value_stride, job.states.key_stride, aligned};
}

DF_KERNEL_FN void load_quad(DF_SHARED const float *from, DF_LOCAL float (&x)[4]) {
    const float4 quad = *reinterpret_cast<DF_SHARED const float4 *>(from);
    x[0] = quad.x;
    x[1] = quad.y;
    x[2] = quad.z;
    x[3] = quad.w;
}

DF_KERNEL_FN float row_sum(DF_LOCAL const float (&partials)[4]) {
    float sum = (partials[0] + partials[1]) + (partials[2] + partials[3]);
    sum += shuffle_xor(sum, 2);
    return sum + shuffle_xor(sum, 4);
}

// A warp's 8 ROWS rows. A thread has rows row_of(lane) + 8 r.
template <int CHUNKS, int ROWS> struct State {
    enum { kColumns = 16 * CHUNKS };
    float s[ROWS][CHUNKS][4];

    DF_KERNEL_FN void clear() {
        DF_UNROLL
        for (int r = 0; r < ROWS; r++) {
            DF_UNROLL
            for (int c = 0; c < CHUNKS; c++) {
                s[r][c][0] = s[r][c][1] = s[r][c][2] = s[r][c][3] = 0;
            }
        }
    }

    // Columns from key_size on stay as they are.
    DF_KERNEL_FN void load(StoredRows from, int key_size, int lane) {
        move<false>(from, key_size, lane);
    }

    DF_KERNEL_FN void store(StoredRows to, int key_size, int lane) {
        move<true>(to, key_size, lane);
    }

    template <bool STORES> DF_KERNEL_FN void move(StoredRows rows, int key_size, int lane) {
        DF_GLOBAL float *at = rows.data + uint32_t(row_of(lane)) * rows.value_stride;
        const int64_t row_step = kWarpRows * rows.value_stride;
        if (rows.aligned) {
            at = kept(at + 4 * part_of(lane));
            DF_UNROLL
            for (int r = 0; r < ROWS; r++) {
                DF_UNROLL
                for (int c = 0; c < CHUNKS; c++) {
                    if (16 * c < key_size) {
                        move_quad<STORES>(at + r * row_step + 16 * c, s[r][c]);
                    }
                }
            }
            return;
        }
        at += uint32_t(4 * part_of(lane)) * rows.key_stride;
        DF_UNROLL
        for (int c = 0; c < CHUNKS; c++) {
            if (16 * c >= key_size) {
                break;
            }
            DF_UNROLL
            for (int i = 0; i < 4; i++) {
                at = kept(at);
                DF_UNROLL
                for (int r = 0; r < ROWS; r++) {
                    if (STORES) {
                        at[r * row_step] = s[r][c][i];
                    } else {
                        s[r][c][i] = at[r * row_step];
                    }
                }
                at += (i == 3 ? 13 : 1) * rows.key_stride;
            }
        }
    }

    template <bool STORES>
    static DF_KERNEL_FN void move_quad(DF_GLOBAL float *at, DF_LOCAL float (&x)[4]) {
        if (STORES) {
            store_streaming(at, make_float4(x[0], x[1], x[2], x[3]));
        } else {
            const float4 quad = load_streaming(at);
            x[0] = quad.x;
            x[1] = quad.y;
            x[2] = quad.z;
            x[3] = quad.w;
        }
    }

    DF_KERNEL_FN void update(int c, float decay, DF_LOCAL const float (&delta)[ROWS],
                             DF_LOCAL const float (&k)[4]) {
        DF_UNROLL
        for (int i = 0; i < 4; i++) {
            DF_UNROLL
            for (int r = 0; r < ROWS; r++) {
                s[r][c][i] = gdn_update(s[r][c][i], decay, delta[r], k[i]);
            }
        }
    }

    DF_KERNEL_FN void add_products(int c, DF_LOCAL const float (&x)[4],
                                   DF_LOCAL float (&partials)[ROWS][4]) const {
        DF_UNROLL
        for (int i = 0; i < 4; i++) {
            DF_UNROLL
            for (int r = 0; r < ROWS; r++) {
                partials[r][i] = f32_fma(s[r][c][i], x[i], c == 0 ? 0.0F : partials[r][i]);
            }
        }
    }

    // Applies a journal entry. `deltas` is at the warp's first row.
    DF_KERNEL_FN void replay(DF_SHARED const float *k, DF_SHARED const float *deltas, float decay,
                             int lane) {
        float delta[ROWS];
        DF_UNROLL
        for (int r = 0; r < ROWS; r++) {
            delta[r] = deltas[row_of(lane) + kWarpRows * r];
        }
        DF_UNROLL
        for (int c = 0; c < CHUNKS; c++) {
            float key[4];
            load_quad(k + 16 * c + 4 * part_of(lane), key);
            update(c, decay, delta, key);
        }
    }

    // Lanes with part r < ROWS speak for the thread's row r, which is this row of the warp.
    static DF_KERNEL_FN int spoken_row(int lane) {
        return row_of(lane) + kWarpRows * part_of(lane);
    }

    static DF_KERNEL_FN float spoken_sum(DF_LOCAL const float (&partials)[ROWS][4], int lane) {
        const float first = row_sum(partials[0]);
        const float last = ROWS > 1 ? row_sum(partials[ROWS - 1]) : first;
        return part_of(lane) == 0 ? first : last;
    }

    // Runs tokens `first` to `end - 1`, at least one. Speaking lanes call sink.delta(t, value) and
    // sink.output(t, value).
    template <class Sink>
    DF_KERNEL_FN void advance(StagedTokens tokens, int first, int end, int lane, Sink sink) {
        const bool speaks = part_of(lane) < ROWS;
        float q_partials[ROWS][4] = {};
        DF_NO_UNROLL
        for (int t = first; t < end; t++) {
            const int columns = t * kColumns + 4 * part_of(lane);
            const float decay = tokens.gates[2 * t];
            const float beta = tokens.gates[2 * t + 1];
            float k[CHUNKS][4];
            float k_partials[ROWS][4];
            DF_UNROLL
            for (int c = 0; c < CHUNKS; c++) {
                load_quad(tokens.k + columns + 16 * c, k[c]);
                add_products(c, k[c], k_partials);
            }
            // A token's output is summed a turn late, so that its shuffles overlap other work.
            const float last_output = spoken_sum(q_partials, lane);
            float delta[ROWS];
            DF_UNROLL
            for (int r = 0; r < ROWS; r++) {
                const float v = tokens.v[t * tokens.v_stride + row_of(lane) + kWarpRows * r];
                delta[r] = gdn_delta(beta, v, decay, row_sum(k_partials[r]));
            }
            DF_UNROLL
            for (int c = 0; c < CHUNKS; c++) {
                float q[4];
                load_quad(tokens.q + columns + 16 * c, q);
                update(c, decay, delta, k[c]);
                add_products(c, q, q_partials);
            }
            warp_barrier(); // an output may replace the v that other lanes have read
            if (speaks && t > first) {
                sink.output(t - 1, last_output);
            }
            if (speaks) {
                sink.delta(t, part_of(lane) == 0 ? delta[0] : delta[ROWS - 1]);
            }
        }
        const float output = spoken_sum(q_partials, lane);
        warp_barrier();
        if (speaks) {
            sink.output(end - 1, output);
        }
    }

    // Runs a sequence's tokens `origin` to `limit - 1`, which are staged, and writes the
    // state at the stops among them. `row` is the warp's first.
    template <class Sink>
    DF_KERNEL_FN void advance_through_stops(DF_LOCAL const df_job &job, df_sequence sequence,
                                            DF_LOCAL df_stop_walk &walk, int head, int row,
                                            bool aligned, StagedTokens tokens, int origin,
                                            int limit, int lane, Sink sink) {
        int done = origin;
        DF_NO_UNROLL
        for (;;) {
            const df_stop stop = df_next_stop(&job.batch, sequence, &walk, limit);
            if (stop.tokens > done) {
                advance(tokens, done - origin, stop.tokens - origin, lane, sink);
                done = stop.tokens;
            }
            if (stop.slot < 0) {
                return;
            }
            store(rows_in_slot(job, aligned, stop.slot, head, row), job.key_size, lane);
        }
    }
};

// Starts copying a row of q or k into its padded place, by a warp.
template <int CHUNKS>
DF_KERNEL_FN void stage_key_row(DF_SHARED float *to, DF_GLOBAL const float *from, int size,
                                int lane) {
    DF_UNROLL
    for (int first = 0; first < 16 * CHUNKS; first += 4 * 32) {
        const int column = first + 4 * lane;
        if (column < size) {
            start_copy_16(to + column, from + column);
        } else if (column < 16 * CHUNKS) {
            *reinterpret_cast<DF_SHARED float4 *>(to + column) =
                make_float4(-0.0F, -0.0F, -0.0F, -0.0F);
        }
    }
}

} // namespace df
