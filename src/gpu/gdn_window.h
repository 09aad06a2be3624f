// The whole layer on sequences of up to 16 tokens, in one launch and with two block barriers:
// all tokens are prepared at once, each warp runs its rows of the state, all are normalised at
// once.
#pragma once

#include "gpu/gdn_stages.h"
#include "gpu/gdn_state.h"

namespace df {

// Outputs replace v in shared memory. Deltas go to the journal, if there is one.
struct WindowSink {
    DF_SHARED float *o;
    int o_stride;
    DF_GLOBAL float *deltas; // in entry 0
    int first_entry, capacity, entry_stride;

    DF_KERNEL_FN void output(int t, float value) const { o[t * o_stride] = value; }

    DF_KERNEL_FN void delta(int t, float value) const {
        if (deltas) {
            deltas[df_ring_wrap(first_entry + t, capacity) * entry_stride] = value;
        }
    }
};

template <int CHUNKS, int ROWS> struct WindowBlock {
    enum {
        kColumns = 16 * CHUNKS,
        kRunValues = CHUNKS / 2,
        kRowsAWarp = kWarpRows * ROWS,
        // A small state fits in registers beside the pre stage, which then hides its latency.
        kLoadsStateFirst = CHUNKS * ROWS <= 8,
    };

    DF_LOCAL const df_job &job;
    DF_LOCAL const df_window_geometry &geometry;
    DF_SHARED float *shared;
    int lane, warp;
    int key_head, split, first_row;
    int first_member, members;
    bool owns_keys; // this block writes what the key head's blocks have in common

    df_sequence sequence;
    int oldest;
    df_pending pending; // the same for all heads of a layer

    DF_KERNEL_FN int head_of(int member) const {
        return df_value_head(&job, key_head, first_member + member);
    }

    DF_KERNEL_FN df_strip value_strip(int member) const {
        return piece_of(df_strip_of(&job, DF_V, head_of(member)), first_row, geometry.block_rows);
    }

    DF_KERNEL_FN DF_SHARED float *values(int member, int t) const {
        return shared + geometry.v_at + (member * geometry.tokens + t) * job.value_size;
    }

    DF_KERNEL_FN DF_SHARED float *gates(int member) const {
        return shared + geometry.gates_at + 2 * member * geometry.tokens;
    }

    DF_KERNEL_FN DF_SHARED float *old_deltas(int member, int entry) const {
        return shared + geometry.old_delta_at +
               (member * job.journal.max_pending + entry) * geometry.block_rows;
    }

    DF_KERNEL_FN DF_SHARED float *old_decays(int member) const {
        return shared + geometry.old_decay_at + member * job.journal.max_pending;
    }

    // Where token t of this window goes in the journal.
    DF_KERNEL_FN int new_entry(int t) const {
        return df_ring_wrap(pending.first + pending.count, job.journal.capacity) + t;
    }

    // The rows that this warp will start a head with. In either layout, the block's warps and
    // splits cover the head between them.
    DF_KERNEL_FN void prefetch_state(int slot, int head) const {
        DF_NO_UNROLL
        for (int row = warp * kRowsAWarp; geometry.states_are_packed && row < geometry.block_rows;
             row += DF_WINDOW_WARPS * kRowsAWarp) {
            prefetch_range(df_state_of(&job, slot, head) + (first_row + row) * job.key_size,
                           kRowsAWarp * job.key_size * 4, lane);
        }
    }

    // Fills the L2 cache while the kernel before may still be running. That is right whatever that
    // kernel writes, as long as the indices read here only steer hints.
    DF_KERNEL_FN void look_ahead(int index) const {
        const int slot = job.batch.slots ? peek(job.batch.slots + index) : index;
        if (slot < 0 || slot >= job.batch.slot_count || slot == job.batch.padding_slot) {
            return;
        }
        prefetch_state(slot, head_of(0));
        const int input = warp % 4;
        if (!job.has_pre) {
            return;
        }
        if (input <= DF_V) {
            const df_strip strip =
                input == DF_V ? value_strip(0) : df_strip_of(&job, input, key_head);
            df_tensor row = df_tensor_at(job.weights.conv, strip.channel, 0);
            if (warp < 4) {
                prefetch_row(row, strip.size * DF_TAPS, lane);
            }
            DF_NO_UNROLL
            for (int i = 0; warp >= 4 && i < job.histories.ring_rows; i++) {
                prefetch_row(df_history_row(&job, slot, 0, i, strip.channel), strip.size, lane);
            }
        } else if (warp < 4) {
            prefetch_row(job.weights.norm, job.value_size, lane);
            prefetch(column_at(lane == 0 ? job.weights.decay : job.weights.dt_bias, head_of(0)));
        } else if (job.journal.verifies) {
            DF_GLOBAL const int32_t *cursors = df_cursors(&job, slot);
            const int capacity = job.journal.capacity;
            const int first = peek(cursors + job.journal.applied_offset + head_of(0));
            const int count =
                df_ring_wrap(peek(cursors + DF_CURSOR_NEXT) + capacity - first, capacity);
            DF_NO_UNROLL
            for (int i = 0; i < df_min(count, job.journal.max_pending); i++) {
                const df_entry entry = df_entry_at(&job, slot, first + i, key_head, head_of(0));
                prefetch_row(df_f32_tensor(entry.k, 0), job.key_size, lane);
                prefetch_row(df_f32_tensor(entry.delta + first_row, 0), geometry.block_rows, lane);
                prefetch(entry.decay);
            }
        }
    }

    DF_KERNEL_FN void stage_pending() const {
        DF_NO_UNROLL
        for (int i = DF_WINDOW_WARPS - 1 - warp; i < pending.count; i += DF_WINDOW_WARPS) {
            DF_NO_UNROLL
            for (int member = 0; member < members; member++) {
                const df_entry entry =
                    df_entry_at(&job, sequence.slot, pending.first + i, key_head, head_of(member));
                if (member == 0) {
                    stage_key_row<CHUNKS>(shared + geometry.old_k_at + i * kColumns, entry.k,
                                          job.key_size, lane);
                }
                DF_NO_UNROLL
                for (int row = 4 * lane; row < geometry.block_rows; row += 4 * DF_WARP) {
                    start_copy_16(old_deltas(member, i) + row, entry.delta + first_row + row);
                }
                if (lane == 0) {
                    start_copy_4(old_decays(member) + i, entry.decay);
                }
            }
        }
    }

    // The pre stage is shared out in runs: first q, k and the pieces of v for the first tokens,
    // then the same for the next tokens.
    struct RunCursor {
        int strip, first;
    };

    DF_KERNEL_FN int value_pieces() const {
        return job.value_size <= kColumns ? 1 : df_ceil_div(geometry.block_rows, kColumns);
    }

    DF_KERNEL_FN void skip_runs(DF_LOCAL RunCursor &cursor, int count) const {
        const int end_strip = DF_V + members * value_pieces();
        cursor.strip += count;
        DF_NO_UNROLL
        while (cursor.strip >= end_strip) {
            cursor.strip -= end_strip;
            cursor.first += geometry.run_tokens;
        }
    }

    // `to` becomes the run's place in shared memory.
    DF_KERNEL_FN Run run_at(RunCursor cursor, DF_LOCAL int &to) const {
        const int count = df_min(sequence.length - cursor.first, geometry.run_tokens);
        if (cursor.strip < DF_V) {
            to = (cursor.strip == DF_K ? geometry.k_at : 0) + cursor.first * kColumns;
            return {df_strip_of(&job, cursor.strip, key_head), cursor.first, count};
        }
        int member = members * value_pieces() == 1 ? 0 : cursor.strip - DF_V;
        int column = 0;
        DF_NO_UNROLL
        for (; value_pieces() > 1 && member >= members; member -= members) {
            column += kColumns;
        }
        to = int(values(member, cursor.first) - shared) + first_row + column;
        return {piece_of(value_strip(member), column, kColumns), cursor.first, count};
    }

    DF_KERNEL_FN void stage_run(RawViews views, Run run, int to,
                                DF_LOCAL const RunBits<kRunValues> &bits) const {
        const bool is_key = run.strip.input != DF_V;
        const bool appends = job.journal.verifies && (owns_keys || !is_key);
        float x[DF_RUN_TOKENS][kRunValues] = {};
        prepare_run(job, views, run, appends, lane, bits, x);
        DF_UNROLL
        for (int t = 0; t < DF_RUN_TOKENS; t++) {
            if (t > 0 && t >= run.count) {
                break;
            }
            DF_SHARED float *row = shared + to + t * (is_key ? kColumns : job.value_size) + lane;
            DF_UNROLL
            for (int j = 0; j < kRunValues; j++) {
                const bool is_column = lane + 32 * j < run.strip.size;
                if (is_column || is_key) {
                    row[32 * j] = is_column ? x[t][j] : -0.0F;
                }
            }
            if (appends && run.strip.input == DF_K) {
                const df_entry entry =
                    df_entry_at(&job, sequence.slot, new_entry(run.first + t), key_head, 0);
                store_row_as(DF_TYPE_F32, reinterpret_cast<DF_GLOBAL char *>(kept(entry.k + lane)),
                             job.key_size, lane, x[t]);
            }
        }
    }

    // By the last warp, which has the fewest runs. Each half of it takes a head.
    DF_KERNEL_FN void stage_gates() const {
        const int t = lane % DF_WINDOW_TOKENS;
        DF_NO_UNROLL
        for (int member = lane / DF_WINDOW_TOKENS; member < members && t < sequence.length;
             member += DF_WARP / DF_WINDOW_TOKENS) {
            const int head = head_of(member);
            const Gates ready = prepare_gates(job, fetch_gates(job, sequence.begin + t, head));
            gates(member)[2 * t] = ready.decay;
            gates(member)[2 * t + 1] = ready.beta;
            if (job.journal.verifies && split == 0) {
                *df_entry_at(&job, sequence.slot, new_entry(t), key_head, head).decay = ready.decay;
            }
        }
    }

    DF_KERNEL_FN void load_state(DF_LOCAL State<CHUNKS, ROWS> &state, int member, int row) const {
        if (sequence.fresh || job.key_size < kColumns) {
            state.clear();
        }
        if (!sequence.fresh) {
            state.load(rows_in_slot(job, geometry.states_are_aligned, sequence.slot,
                                    head_of(member), first_row + row),
                       job.key_size, lane);
        }
    }

    DF_KERNEL_FN void prepare(DF_LOCAL State<CHUNKS, ROWS> &state) const {
        if (kLoadsStateFirst && warp * kRowsAWarp < geometry.block_rows) {
            load_state(state, 0, warp * kRowsAWarp);
        }
        stage_pending();
        if (warp == DF_WINDOW_WARPS - 1) {
            stage_gates();
        }
        RunCursor cursor = {DF_Q, 0};
        DF_NO_UNROLL
        for (skip_runs(cursor, warp); cursor.first < sequence.length;
             skip_runs(cursor, DF_WINDOW_WARPS)) {
            int to = 0;
            const Run run = run_at(cursor, to);
            const RawViews views = raw_views(job, sequence, oldest, run.strip, lane);
            RunBits<kRunValues> bits = {};
            fetch_run(job, views, run, lane, bits);
            stage_run(views, run, to, bits);
        }
    }

    DF_KERNEL_FN bool writes_back() const {
        return job.journal.verifies && pending.count >= job.journal.write_back_after;
    }

    // `row` counts from the block's first.
    DF_KERNEL_FN void run_rows(DF_LOCAL State<CHUNKS, ROWS> &state, int member, int row) const {
        const int head = head_of(member);
        DF_NO_UNROLL
        for (int i = 0; i < pending.count; i++) {
            state.replay(shared + geometry.old_k_at + i * kColumns, old_deltas(member, i) + row,
                         old_decays(member)[i], lane);
        }
        if (writes_back()) {
            state.store(rows_in_slot(job, true, sequence.slot, head, first_row + row), job.key_size,
                        lane);
        }
        DF_SHARED float *v = values(member, 0) + first_row + row;
        const int spoken = State<CHUNKS, ROWS>::spoken_row(lane);
        WindowSink sink = {v + spoken,   job.value_size,       nullptr,
                           new_entry(0), job.journal.capacity, job.journal.entry_stride};
        if (job.journal.verifies) {
            sink.deltas = df_entry_at(&job, sequence.slot, 0, key_head, head).delta + first_row +
                          row + spoken;
        }
        const StagedTokens tokens = {shared, shared + geometry.k_at, v, gates(member),
                                     job.value_size};
        df_stop_walk walk = {sequence.first_checkpoint, sequence.commit > 0};
        state.advance_through_stops(job, sequence, walk, head, first_row + row,
                                    geometry.states_are_aligned, tokens, 0, sequence.length, lane,
                                    sink);
    }

    DF_KERNEL_FN void recur(DF_LOCAL State<CHUNKS, ROWS> &state) const {
        DF_NO_UNROLL
        for (int member = 0; member < members; member++) {
            if (member + 1 < members && !sequence.fresh) {
                prefetch_state(sequence.slot, head_of(member + 1));
            }
            DF_NO_UNROLL
            for (int row = warp * kRowsAWarp; row < geometry.block_rows;
                 row += DF_WINDOW_WARPS * kRowsAWarp) {
                if (!kLoadsStateFirst || member > 0 || row != warp * kRowsAWarp) {
                    load_state(state, member, row);
                }
                run_rows(state, member, row);
            }
        }
    }

    DF_KERNEL_FN bool exchanges() const { return geometry.split_bits > 0 && job.has_post; }

    // The norm needs all of a head's rows, so the blocks that split it send each other theirs.
    DF_KERNEL_FN void send_outputs(int rank) const {
        DF_NO_UNROLL
        for (int t = warp; t < sequence.length; t += DF_WINDOW_WARPS) {
            DF_NO_UNROLL
            for (int other = 1; other < 1 << geometry.split_bits; other++) {
                DF_NO_UNROLL
                for (int row = lane; row < geometry.block_rows; row += DF_WARP) {
                    send_to_block(values(0, t) + first_row + row, shared + geometry.mailbox_at,
                                  rank ^ other);
                }
            }
        }
    }

    DF_KERNEL_FN void finish_token(int member, int t) const {
        DF_SHARED const float *outputs = values(member, t);
        DF_NO_UNROLL
        for (int first = 0; first < geometry.block_rows; first += DF_PIECE) {
            const OutputPiece piece = {sequence.begin + t, head_of(member), first_row + first,
                                       df_min(geometry.block_rows - first, DF_PIECE)};
            const PostBits bits = fetch_post(job, piece, lane);
            if (exchanges()) {
                wait_for_mail(shared + geometry.mailbox_at);
            }
            float squares = 0;
            DF_UNROLL
            for (int j = 0; j < 2 * kPieceValues; j++) {
                const bool counts = job.has_post && lane + 32 * j < job.value_size;
                const float x = counts ? outputs[lane + 32 * j] : 0.0F;
                squares = f32_fma(x, x, squares);
            }
            float o[kPieceValues];
            DF_UNROLL
            for (int j = 0; j < kPieceValues; j++) {
                o[j] = lane + 32 * j < piece.size ? outputs[piece.first + lane + 32 * j] : 0.0F;
            }
            finish_piece(job, piece, lane, bits, squares, o);
        }
    }

    // Calls for the tokens of all members in turn, this warp's share of them.
    template <bool ONLY_PREFETCHES> DF_KERNEL_FN void finish() const {
        int member = 0;
        DF_NO_UNROLL
        for (int t = warp;; t += DF_WINDOW_WARPS) {
            DF_NO_UNROLL
            for (; t >= sequence.length; t -= sequence.length) {
                member++;
            }
            if (member >= members) {
                return;
            }
            if (ONLY_PREFETCHES) {
                prefetch_row(df_tensor_at(job.z, sequence.begin + t, value_strip(member).column),
                             geometry.block_rows, lane);
            } else {
                finish_token(member, t);
            }
        }
    }

    // By the last warps, since the first ones have the tokens to finish.
    DF_KERNEL_FN void close_slot() const {
        const int turn = DF_WINDOW_WARPS - 1 - warp;
        if (job.journal.verifies) {
            if (turn == 0 && split == 0 && lane < members && writes_back()) {
                df_mark_applied(&job, sequence.slot, head_of(lane));
            }
            if (turn == 1 && lane == 0 && owns_keys && key_head == 0) {
                df_mark_verified(&job, sequence.slot, sequence.length);
            }
            return;
        }
        if (!geometry.moves_history) {
            return;
        }
        DF_NO_UNROLL
        for (int i = turn; i < members + (owns_keys ? 2 : 0); i += DF_WINDOW_WARPS) {
            store_histories(job, sequence,
                            i < members ? value_strip(i) : df_strip_of(&job, i - members, key_head),
                            lane);
        }
    }

    DF_KERNEL_FN void zero_rows(int begin, int end) const {
        DF_NO_UNROLL
        for (int member = 0; member < members; member++) {
            zero_output(job, begin + warp, end, DF_WINDOW_WARPS, head_of(member), first_row,
                        first_row + geometry.block_rows, lane);
        }
    }

    DF_KERNEL_FN void run(int index, int rank) {
        if (geometry.starts_early) {
            look_ahead(index);
        }
        wait_for_earlier_kernels();
        sequence = checked_sequence(job.batch, index, lane);
        if (DF_RARELY(sequence.slot < 0)) {
            if (owns_keys && key_head == 0 && warp == 0 && lane == 0) {
                record_fault(job, sequence);
            }
            zero_rows(sequence.begin, sequence.begin + sequence.length);
        } else if (sequence.length <= geometry.tokens) {
            run_sequence(rank);
        }
        if (job.batch.cu_seqlens && index == job.batch.sequences - 1) {
            zero_rows(df_tail_begin(&job.batch), job.batch.tokens);
        }
    }

    DF_KERNEL_FN void run_sequence(int rank) {
        if (!kLoadsStateFirst && !geometry.starts_early && !sequence.fresh) {
            prefetch_state(sequence.slot, head_of(0));
        }
        oldest = df_oldest_row(&job, sequence.slot);
        pending = job.journal.verifies ? df_pending_of(&job, sequence.slot, head_of(0))
                                       : df_pending{0, 0};
        if (exchanges() && warp == DF_WINDOW_WARPS - 2 && lane == 0) {
            open_mailbox(shared + geometry.mailbox_at,
                         sequence.length * (job.value_size - geometry.block_rows) * 4);
        }

        State<CHUNKS, ROWS> state;
        prepare(state);
        if (job.has_post) {
            finish<true>();
        }
        wait_for_copies();
        block_barrier();
        // Once the cluster has checked in, all of it has read the history and the cursors.
        if (geometry.cluster > 1) {
            cluster_check_in();
        }
        recur(state);
        block_barrier();
        if (geometry.cluster > 1) {
            cluster_wait();
        }
        if (exchanges()) {
            send_outputs(rank);
        }
        close_slot();
        finish<false>();
    }
};

template <int CHUNKS, int ROWS>
DF_KERNEL_FN void gdn_window(DF_LOCAL const df_job &job,
                             DF_LOCAL const df_window_geometry &geometry, Place place,
                             DF_SHARED float *shared) {
    const int split = place.x & ((1 << geometry.split_bits) - 1);
    const int first_member = (place.x >> geometry.split_bits) * geometry.members;
    WindowBlock<CHUNKS, ROWS> block = {
        job,
        geometry,
        shared,
        lane_of(place),
        warp_of(place) % DF_WINDOW_WARPS,
        place.y,
        split,
        split * geometry.block_rows,
        first_member,
        geometry.members == 1 ? 1 : df_min(geometry.members, job.group - first_member),
        place.x == 0,
        {},
        0,
        {}};
    block.run(place.z, geometry.cluster >> geometry.split_bits > 1 ? place.x : split);
}

} // namespace df
