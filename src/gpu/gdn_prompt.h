// The layer on long sequences, as four kernels: pre, the scan, post, and the histories. Pre and
// post take one warp a head, with no barrier and no shared memory, and also serve alone.
#pragma once

#include "gpu/gdn_prompt_geometry.h"
#include "gpu/gdn_stages.h"
#include "gpu/gdn_state.h"

namespace df {

DF_KERNEL_FN int warp_in_grid_row(Place place) {
    return place.x * DF_PROMPT_WARPS + warp_of(place);
}

DF_KERNEL_FN bool belongs(DF_LOCAL const df_prompt_pass &pass, df_sequence sequence) {
    return sequence.length >= pass.shortest && sequence.length <= pass.longest;
}

// `unit` is a strip, or past them a group of DF_GATE_HEADS heads' gates.
template <int N>
DF_KERNEL_FN void prepare_unit(DF_LOCAL const df_job &job, df_sequence sequence, int unit,
                               int first, int count, int to_row, int lane) {
    const bool is_live = sequence.slot >= 0;
    if (unit >= df_strip_count(&job)) {
        const int t = lane % DF_RUN_TOKENS;
        const int head = (unit - df_strip_count(&job)) * DF_GATE_HEADS + lane / DF_RUN_TOKENS;
        if (t < count && head < job.value_heads) {
            Gates gates = {0, 0};
            if (is_live) {
                gates = prepare_gates(job, fetch_gates(job, sequence.begin + first + t, head));
            }
            store_column(df_tensor_at(job.features[DF_A], to_row + t, 0), head, gates.decay);
            store_column(df_tensor_at(job.features[DF_B], to_row + t, 0), head, gates.beta);
        }
        return;
    }
    const df_strip strip = df_strip_at(&job, unit);
    const Run run = {first, count};
    float x[DF_RUN_TOKENS][N] = {};
    if (is_live) {
        const int oldest = first < DF_HISTORY_ROWS ? df_oldest_row(&job, sequence.slot) : 0;
        RunBits<N, DF_RUN_TOKENS> bits = {};
        const RawViews views = raw_views(job, strip_views(job, strip, lane), sequence, oldest);
        fetch_run(job, views, run, lane, bits);
        prepare_run(job, views, run, false, lane, bits, x);
    }
    const df_tensor to = lane_view(df_tensor_of_strip(job.features, strip), to_row, 0, lane);
    DF_UNROLL
    for (int t = 0; t < DF_RUN_TOKENS; t++) {
        if (t < count) {
            store_row(df_tensor_at(to, t, 0), strip.size, lane, x[t]);
        }
    }
}

// Block y has DF_RUN_TOKENS rows, and the warps along x have the units. Heads are at most 32 N
// wide.
template <int N>
DF_KERNEL_FN void gdn_pre(DF_LOCAL const df_job &job, DF_LOCAL const df_prompt_pass &pass,
                          Place place) {
    const int lane = lane_of(place);
    const int unit = warp_in_grid_row(place);
    int row = pass.begin + place.y * DF_RUN_TOKENS;
    const int end = df_min(row + DF_RUN_TOKENS, pass.end);
    const bool is_alone = !pass.live;
    wait_for_earlier_kernels();
    if (!is_alone && unit == 0 && row + lane < end) {
        pass.live[row + lane - pass.origin] = 0;
    }
    DF_NO_UNROLL
    while (row < end) {
        const int index = df_sequence_of_row(&job.batch, row);
        df_sequence sequence = {row, 1, -1, 0, 0, 0, false, 0};
        if (index < job.batch.sequences) {
            const df_sequence found = is_alone ? checked_sequence(job.batch, index, lane)
                                               : df_sequence_at(&job.batch, index);
            // With bad cu_seqlens, the search may give a sequence that lacks the row.
            if (row >= found.begin && row < found.begin + found.length) {
                sequence = found;
            }
        }
        const int count = df_min(end, sequence.begin + sequence.length) - row;
        if (is_alone || (sequence.slot >= 0 && belongs(pass, sequence))) {
            prepare_unit<N>(job, sequence, unit, row - sequence.begin, count, row - pass.origin,
                            lane);
        }
        row += count;
    }
}

// Block y has a sequence, and the warps along x have the strips.
DF_KERNEL_FN void gdn_histories(DF_LOCAL const df_job &job, DF_LOCAL const df_prompt_pass &pass,
                                Place place) {
    const int lane = lane_of(place);
    const int strip = warp_in_grid_row(place);
    wait_for_earlier_kernels();
    const df_sequence sequence = checked_sequence(job.batch, place.y, lane);
    if (strip == 0 && lane == 0) {
        record_fault(job, sequence);
    }
    if (strip < df_strip_count(&job) && sequence.slot >= 0 && belongs(pass, sequence)) {
        store_histories_in_pieces(job, sequence, df_strip_at(&job, strip), lane);
    }
}

// Block y has a row, and the warps along x have the heads, of at most 32 N columns.
template <int N>
DF_KERNEL_FN void gdn_post(DF_LOCAL const df_job &job, DF_LOCAL const df_prompt_pass &pass,
                           Place place) {
    const int lane = lane_of(place);
    const int head = warp_in_grid_row(place);
    const int row = pass.begin + place.y;
    wait_for_earlier_kernels();
    if (head >= job.value_heads) {
        return;
    }
    const bool is_live = !pass.live || pass.live[row - pass.origin];
    const OutputViews views = output_views(job, head, 0, job.value_size, lane);
    uint32_t o_bits[N] = {};
    fetch_row(lane_view(job.o, row - pass.origin, views.column, lane), views.size, lane, o_bits);
    const PostBits<N> bits = fetch_post<N>(job, views, row, lane);
    if (!is_live) {
        return;
    }
    float o[N];
    widen_row(o_bits, job.o.type, o);
    float squares = 0;
    DF_UNROLL
    for (int j = 0; j < N; j++) {
        squares = f32_fma(o[j], o[j], squares);
    }
    store_output(job, views, row, lane, post_factors(job, bits), squares, o);
}

// Outputs replace v in the workspace.
struct ScanSink {
    DF_GLOBAL float *o;
    int o_stride;

    DF_KERNEL_FN void output(bool speaks, bool is_due, float value) DF_LOCAL {
        store_global_if(speaks && is_due, o, value);
        o += is_due ? o_stride : 0;
    }

    DF_KERNEL_FN void delta(bool /*speaks*/, float /*value*/) const DF_LOCAL {}
};

// Block (x, y) has some rows of head y. Tokens pass through two stages of shared memory, so the
// next ones load while these run, with one barrier a stage.
template <int CHUNKS, int ROWS> struct ScanBlock {
    enum {
        kColumns = 16 * CHUNKS,
        kRowsAWarp = kWarpRows * ROWS,
        kRows = DF_PROMPT_WARPS * kRowsAWarp
    };

    DF_LOCAL const df_job &job;
    DF_LOCAL const df_prompt_pass &pass;
    DF_SHARED float *shared;
    int lane, warp;
    int key_head, head, first_row, rows;

    DF_KERNEL_FN DF_GLOBAL float *feature(int input, int row, int column) const DF_LOCAL {
        const int row_at = (row - pass.origin) * int32_t(job.features[input].row_bytes);
        return reinterpret_cast<DF_GLOBAL float *>(job.features[input].data + row_at) + column;
    }

    // A stage is [q | k | gates | v], each for all its tokens.
    DF_KERNEL_FN int staged(int stage, int floats_a_token_before) const DF_LOCAL {
        return (stage * (2 * kColumns + kRows + 2) + floats_a_token_before) * pass.stage_tokens;
    }

    DF_KERNEL_FN void start_stage(int stage, int row, int count) const DF_LOCAL {
        const int thread_index = warp * DF_WARP + lane;
        const int key_step = DF_PROMPT_WARPS * job.key_heads * job.key_size;
        DF_GLOBAL const float *q = kept(feature(DF_Q, row + warp, key_head * job.key_size));
        DF_GLOBAL const float *k = kept(feature(DF_K, row + warp, key_head * job.key_size));
        int q_to = kept(staged(stage, 0) + warp * kColumns);
        DF_NO_UNROLL
        for (int t = warp; t < count; t += DF_PROMPT_WARPS) {
            const int k_to = q_to + kColumns * pass.stage_tokens;
            stage_key_row<CHUNKS>(shared + q_to, q, job.key_size, lane);
            stage_key_row<CHUNKS>(shared + k_to, k, job.key_size, lane);
            q += key_step;
            k += key_step;
            q_to += DF_PROMPT_WARPS * kColumns;
        }
        DF_NO_UNROLL
        for (int at = 4 * thread_index; at < count * kRows; at += 4 * DF_PROMPT_WARPS * DF_WARP) {
            if (at % kRows < rows) {
                start_copy_16(shared + staged(stage, 2 * kColumns + 2) + at,
                              feature(DF_V, row + at / kRows,
                                      head * job.value_size + first_row + at % kRows));
            }
        }
        if (thread_index < 2 * count) {
            start_copy_4(shared + staged(stage, 2 * kColumns) + thread_index,
                         thread_index % 2 == 0 ? feature(DF_A, row + thread_index / 2, head)
                                               : feature(DF_B, row + thread_index / 2, head));
        }
    }

    DF_KERNEL_FN StoredRows carried(DF_GLOBAL float *carry, int row) const DF_LOCAL {
        const int head_at = head * job.value_size * job.key_size;
        return lane_rows({carry + head_at, job.key_size, 1, true}, row, lane);
    }

    // Tokens `first` to `end - 1` of a live sequence.
    DF_KERNEL_FN void scan(df_sequence sequence, int first, int end) const DF_LOCAL {
        const int row = first_row + warp * kRowsAWarp;
        const bool has_rows = warp * kRowsAWarp < rows;
        start_stage(0, sequence.begin + first, df_min(end - first, pass.stage_tokens));
        State<CHUNKS, ROWS> state;
        const StoredRows pooled = pooled_rows(job, pass.states_are_aligned, head, row, lane);
        state.load(first > 0 ? carried(pass.carry_in, row)
                             : in_initial_slot(job, pooled, sequence.slot),
                   job.key_size, !has_rows || (first == 0 && sequence.fresh));
        df_stop_walk walk = df_walk_stops(&job.batch, sequence, first);
        DF_NO_UNROLL
        for (int stage = 0; first < end; stage ^= 1) {
            const int next = df_min(first + pass.stage_tokens, end);
            wait_for_copies();
            block_barrier();
            start_stage(stage ^ 1, sequence.begin + next, df_min(end - next, pass.stage_tokens));
            if (has_rows) {
                const StagedTokens tokens = {staged(stage, 0), staged(stage, kColumns),
                                             staged(stage, 2 * kColumns + 2) + warp * kRowsAWarp,
                                             staged(stage, 2 * kColumns), kRows};
                const ScanSink sink = {
                    kept(feature(DF_V, sequence.begin + first,
                                 head * job.value_size + row + state.spoken_row(lane))),
                    job.value_heads * job.value_size};
                state.template advance_through_stops<true>(job, sequence, walk,
                                                           DirectRows{job, pooled}, shared, tokens,
                                                           first, next, lane, sink);
            }
            first = next;
        }
        if (has_rows && end < sequence.length) {
            state.store(carried(pass.carry_out, row), job.key_size);
        }
        block_barrier(); // before the next sequence reuses the stages
    }

    DF_KERNEL_FN void run(int sequence_offset) const DF_LOCAL {
        const bool speaks_for_all = head == 0 && first_row == 0;
        DF_NO_UNROLL
        for (int index = df_sequence_of_row(&job.batch, pass.begin) + sequence_offset;
             index < job.batch.sequences && df_sequence_begin(&job.batch, index) < pass.end;
             index += pass.sequence_step) {
            if (!belongs(pass, df_sequence_at(&job.batch, index))) {
                continue;
            }
            const df_sequence sequence = checked_sequence(job.batch, index, lane);
            const int begin = df_max(sequence.begin, pass.begin);
            const int end = df_min(sequence.begin + sequence.length, pass.end);
            if (sequence.slot >= 0 && begin < end) {
                DF_NO_UNROLL
                for (int row = begin + warp * DF_WARP + lane; speaks_for_all && row < end;
                     row += DF_PROMPT_WARPS * DF_WARP) {
                    pass.live[row - pass.origin] = 1;
                }
                scan(sequence, begin - sequence.begin, end - sequence.begin);
            } else if (!job.batch.cu_seqlens) { // or else the window kernel has done this
                if (speaks_for_all && warp == 0 && lane == 0) {
                    record_fault(job, sequence);
                }
                zero_output(job, begin + warp, end, DF_PROMPT_WARPS, head, first_row,
                            first_row + rows, lane);
            }
        }
    }
};

template <int CHUNKS, int ROWS>
DF_KERNEL_FN void gdn_scan(DF_LOCAL const df_job &job, DF_LOCAL const df_prompt_pass &pass,
                           Place place, DF_SHARED float *shared) {
    typedef ScanBlock<CHUNKS, ROWS> Block;
    const int first_row = place.x * Block::kRows;
    const Block block = {job,
                         pass,
                         shared,
                         lane_of(place),
                         warp_of(place),
                         df_key_head(&job, place.y),
                         place.y,
                         first_row,
                         df_min(job.value_size - first_row, Block::kRows)};
    wait_for_earlier_kernels();
    block.run(place.z);
}

} // namespace df
