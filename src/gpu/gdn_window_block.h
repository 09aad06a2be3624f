// What a block of the window kernel knows, and the steps that gdn_window.h puts in order.
#pragma once

#include "gpu/gdn_stages.h"
#include "gpu/gdn_state.h"

namespace df {

// Outputs replace v in shared memory. Deltas go to the journal, if there is one.
struct WindowSink {
    DF_SHARED float *o;
    int o_stride;
    bool has_journal;
    DF_GLOBAL float *deltas; // in entry 0
    int entry, capacity, entry_stride;

    DF_KERNEL_FN void output(bool speaks, bool is_due, float value) DF_LOCAL {
        store_shared_if(speaks && is_due, o, value);
        o += is_due ? o_stride : 0;
    }

    DF_KERNEL_FN void delta(bool speaks, float value) DF_LOCAL {
        if (has_journal) {
            store_global_if(speaks, deltas + uint32_t(entry * entry_stride), value);
            entry = df_ring_wrap(entry + 1, capacity);
        }
    }
};

template <int CHUNKS, int ROWS> struct WindowBlock {
    enum { kColumns = 16 * CHUNKS, kRunValues = CHUNKS / 2, kRowsAWarp = kWarpRows * ROWS };

    DF_LOCAL const df_job &job;
    DF_LOCAL const df_window_geometry &geometry;
    DF_SHARED float *shared;
    int lane, warp;
    int index, key_head, split, first_row;
    int first_member, members;
    bool owns_keys; // this block writes what the key head's blocks have in common

    // Known after open().
    df_sequence sequence;
    uint32_t cursor; // each of the first lanes has one
    // Known after read_cursors().
    int oldest;
    df_pending pending; // the same for all heads of a layer

    DF_KERNEL_FN int head_of(int member) const DF_LOCAL {
        return df_value_head(&job, key_head, first_member + member);
    }

    // The block's columns of q, k, or the v of member `strip - DF_V`.
    DF_KERNEL_FN df_strip strip_of(int strip) const DF_LOCAL {
        const bool is_key = strip < DF_V;
        return piece_of(
            df_strip_of(&job, is_key ? strip : DF_V, is_key ? key_head : head_of(strip - DF_V)),
            is_key ? 0 : first_row, is_key ? job.key_size : geometry.block_rows);
    }

    // Shared memory

    DF_KERNEL_FN DF_SHARED float *values(int member, int t) const DF_LOCAL {
        return shared + geometry.v_at + offset32(member * geometry.tokens + t, job.value_size);
    }

    DF_KERNEL_FN DF_SHARED float *staged(int strip) const DF_LOCAL {
        return strip < DF_V ? shared + offset32(strip, geometry.k_at)
                            : values(strip - DF_V, 0) + first_row;
    }

    DF_KERNEL_FN DF_SHARED float *gates(int member) const DF_LOCAL {
        return shared + geometry.gates_at + offset32(2 * member, geometry.tokens);
    }

    DF_KERNEL_FN DF_SHARED float *old_keys() const DF_LOCAL { return shared + geometry.old_k_at; }

    DF_KERNEL_FN DF_SHARED float *old_deltas(int member) const DF_LOCAL {
        return shared + geometry.old_delta_at +
               offset32(member * job.journal.max_pending, geometry.block_rows);
    }

    DF_KERNEL_FN DF_SHARED float *old_decays(int member) const DF_LOCAL {
        return shared + geometry.old_decay_at + offset32(member, job.journal.max_pending);
    }

    // Hints

    // In either layout, the block's warps and the head's splits cover the head between them.
    DF_KERNEL_FN void prefetch_state(int slot, int member) const DF_LOCAL {
        const int row = warp * kRowsAWarp;
        if (geometry.states_are_packed && row < geometry.block_rows) {
            prefetch_range(df_initial_state_of(&job, slot, head_of(member)) +
                               (first_row + row) * job.key_size,
                           kRowsAWarp * job.key_size * 4, lane);
        }
    }

    DF_KERNEL_FN void prefetch_z(df_strip values, Run tokens) const DF_LOCAL {
        DF_NO_UNROLL
        for (int t = tokens.first; job.has_post && t < tokens.first + tokens.count; t++) {
            prefetch_row(df_tensor_at(job.z, sequence.begin + t, values.column), values.size, lane);
        }
    }

    DF_KERNEL_FN void prefetch_pending(int slot) const DF_LOCAL {
        DF_GLOBAL const int32_t *cursors = df_cursors(&job, slot);
        const df_pending guess =
            df_pending_between(&job, peek(cursors + job.journal.applied_offset + head_of(0)),
                               peek(cursors + DF_CURSOR_NEXT));
        DF_NO_UNROLL
        for (int i = 0; i < df_min(guess.count, job.journal.max_pending); i++) {
            const df_entry entry = df_entry_at(&job, slot, guess.first + i, key_head, head_of(0));
            prefetch_row(df_f32_tensor(entry.k, 0), job.key_size, lane);
            prefetch_row(df_f32_tensor(entry.delta + first_row, 0), geometry.block_rows, lane);
            prefetch(entry.decay);
        }
    }

    // Fills the L2 cache while the kernel before may still be running. That is right whatever that
    // kernel writes, as long as the indices read here only steer hints.
    DF_KERNEL_FN void look_ahead() const DF_LOCAL {
        const int slot = job.batch.slots ? peek(job.batch.slots + index) : index;
        if (slot < 0 || slot >= job.batch.slot_count || slot == job.batch.padding_slot) {
            return;
        }
        prefetch_state(slot, 0);
        if (!job.has_pre) {
            return;
        }
        if (warp < 6) {
            const df_strip strip = strip_of(warp < 3 ? warp : warp - 3);
            if (warp < 3) {
                prefetch_row(df_tensor_at(job.weights.conv, strip.channel, 0), strip.size * DF_TAPS,
                             lane);
            }
            DF_NO_UNROLL
            for (int i = 0; warp >= 3 && i < job.histories.ring_rows; i++) {
                prefetch_row(df_history_row(&job, slot, 0, i, strip.channel), strip.size, lane);
            }
        } else if (warp == 6) {
            prefetch_row(job.weights.norm, job.value_size, lane);
            prefetch(column_at(job.weights.decay, head_of(0)));
            prefetch(column_at(job.weights.dt_bias, head_of(0)));
        } else if (job.journal.verifies) {
            prefetch_pending(slot);
        }
    }

    // The sequence

    // Whether the block has a window to run.
    DF_KERNEL_FN bool open() DF_LOCAL {
        sequence = checked_sequence(job.batch, index, lane);
        if (DF_RARELY(sequence.slot < 0 || sequence.length > geometry.tokens)) {
            return false;
        }
        if (job.journal.verifies || job.journal.cursors) {
            const int word =
                lane <= DF_CURSOR_OLDEST ? lane : job.journal.applied_offset + head_of(0);
            load_bits_if(true, df_cursors(&job, sequence.slot) + word, 4, cursor);
        }
        return true;
    }

    DF_KERNEL_FN int cursor_in(int owner) const DF_LOCAL {
        return int(f32_bits(shuffle_from(f32_from_bits(cursor), owner)));
    }

    // Apart from open(), so that other loads can start while the cursors are on their way.
    DF_KERNEL_FN void read_cursors() DF_LOCAL {
        if (job.journal.verifies || job.journal.cursors) {
            oldest = cursor_in(DF_CURSOR_OLDEST);
        }
        if (job.journal.verifies) {
            pending = df_pending_between(&job, cursor_in(DF_CURSOR_OLDEST + 1),
                                         cursor_in(DF_CURSOR_NEXT));
        }
    }

    DF_KERNEL_FN void zero_rows(int begin, int end) const DF_LOCAL {
        DF_NO_UNROLL
        for (int member = 0; member < members; member++) {
            zero_output(job, begin + warp, end, DF_WINDOW_WARPS, head_of(member), first_row,
                        first_row + geometry.block_rows, lane);
        }
    }

    DF_KERNEL_FN void close_padding() const DF_LOCAL {
        if (sequence.slot < 0) {
            if (owns_keys && key_head == 0 && warp == 0 && lane == 0) {
                record_fault(job, sequence);
            }
            zero_rows(sequence.begin, sequence.begin + sequence.length);
        }
        if (job.batch.cu_seqlens && index == job.batch.sequences - 1) {
            zero_rows(df_tail_begin(&job.batch), job.batch.tokens);
        }
    }

    // The journal

    // Where the window's first token goes.
    DF_KERNEL_FN int new_entry() const DF_LOCAL {
        return df_ring_wrap(pending.first + pending.count, job.journal.capacity);
    }

    DF_KERNEL_FN int entry_offset(int entry) const DF_LOCAL {
        return df_ring_wrap(entry, job.journal.capacity) * job.journal.entry_stride;
    }

    DF_KERNEL_FN df_entry first_entry(int member) const DF_LOCAL {
        return df_entry_at(&job, sequence.slot, 0, key_head, head_of(member));
    }

    DF_KERNEL_FN bool writes_back() const DF_LOCAL {
        return job.journal.verifies && pending.count >= job.journal.write_back_after;
    }

    // Starts copying every `step`-th pending entry from `first` on.
    DF_KERNEL_FN void stage_pending(int first, int step) const DF_LOCAL {
        DF_NO_UNROLL
        for (int member = 0; job.journal.verifies && member < members; member++) {
            const df_entry entry = first_entry(member);
            DF_NO_UNROLL
            for (int i = first; i < pending.count; i += step) {
                const uint32_t offset = entry_offset(pending.first + i);
                if (member == 0) {
                    stage_key_row<CHUNKS>(old_keys() + i * kColumns, entry.k + offset, job.key_size,
                                          lane);
                }
                DF_UNROLL
                for (int row = 4 * lane; row < 4 * lane + DF_MOST_ROWS; row += 4 * DF_WARP) {
                    if (row < geometry.block_rows) {
                        start_copy_16(old_deltas(member) + i * geometry.block_rows + row,
                                      entry.delta + offset + first_row + row);
                    }
                }
                if (lane == 0) {
                    start_copy_4(old_decays(member) + i, entry.decay + offset);
                }
            }
        }
    }

    // By one warp, once every reader of the cursors is done.
    DF_KERNEL_FN void move_cursors() const DF_LOCAL {
        if (split == 0 && lane < members && writes_back()) {
            df_cursors(&job, sequence.slot)[job.journal.applied_offset + head_of(lane)] =
                new_entry();
        }
        if (lane == 0 && owns_keys && key_head == 0) {
            df_mark_verified(&job, sequence.slot, sequence.length);
        }
    }

    // The stages

    DF_KERNEL_FN Run run_from(int first) const DF_LOCAL {
        return {first, df_min(sequence.length - first, geometry.run_tokens)};
    }

    // `to` is where the strip's first token goes.
    template <int TOKENS>
    DF_KERNEL_FN void stage_run(RawViews views, Run run,
                                DF_LOCAL const RunBits<kRunValues, TOKENS> &bits,
                                DF_SHARED float *to) const DF_LOCAL {
        const bool is_key = views.input != DF_V;
        const bool appends = job.journal.verifies && (owns_keys || !is_key);
        float x[TOKENS][kRunValues];
        prepare_run(job, views, run, appends, lane, bits, x);
        const int stride = is_key ? kColumns : job.value_size;
        to += run.first * stride + lane;
        DF_UNROLL
        for (int t = 0; t < TOKENS; t++) {
            DF_UNROLL
            for (int j = 0; j < kRunValues; j++) {
                const bool is_column = lane + 32 * j < views.size;
                const bool is_padding = is_key && job.key_size < kColumns && !is_column;
                store_shared_if(t < run.count && (is_column || is_padding),
                                to + offset32(t, stride) + offset32(j, 32),
                                is_padding ? -0.0F : x[t][j]);
            }
        }
        if (appends && views.input == DF_K) {
            DF_GLOBAL float *keys = kept(first_entry(0).k + lane);
            DF_UNROLL
            for (int t = 0; t < TOKENS; t++) {
                DF_GLOBAL float *key = keys + uint32_t(entry_offset(new_entry() + run.first + t));
                DF_UNROLL
                for (int j = 0; j < kRunValues; j++) {
                    store_global_if(t < run.count && lane + 32 * j < job.key_size,
                                    key + offset32(j, 32), x[t][j]);
                }
            }
        }
    }

    // A lane takes a token. Those past the last repeat it, which saves a branch.
    DF_KERNEL_FN int gate_token() const DF_LOCAL {
        return df_min(lane % DF_WINDOW_TOKENS, sequence.length - 1);
    }

    DF_KERNEL_FN void stage_gates(int member, GateBits bits) const DF_LOCAL {
        const Gates ready = prepare_gates(job, bits);
        const int t = gate_token();
        store_shared_if(lane == t, gates(member) + 2 * t, ready.decay);
        store_shared_if(lane == t, gates(member) + 2 * t + 1, ready.beta);
        if (job.journal.verifies) {
            store_global_if(lane == t && split == 0,
                            first_entry(member).decay + entry_offset(new_entry() + t), ready.decay);
        }
    }

    // Replays the journal and runs the window. `row` counts from the block's first.
    template <bool READS_AHEAD, class Rows>
    DF_KERNEL_FN void run_rows(DF_LOCAL State<CHUNKS, ROWS> &state, DF_LOCAL const Rows &rows,
                               int member, int row) const DF_LOCAL {
        DF_NO_UNROLL
        for (int i = 0; i < pending.count; i++) {
            state.replay(old_keys() + i * kColumns,
                         old_deltas(member) + i * geometry.block_rows + row, old_decays(member)[i],
                         lane);
        }
        if (writes_back()) {
            rows.store(state, sequence.slot);
        }
        DF_SHARED float *v = values(member, 0) + first_row + row;
        const int spoken = State<CHUNKS, ROWS>::spoken_row(lane);
        WindowSink sink = {v + spoken,  job.value_size,       job.journal.verifies,    nullptr,
                           new_entry(), job.journal.capacity, job.journal.entry_stride};
        if (job.journal.verifies) {
            sink.deltas = kept(first_entry(member).delta + first_row + row + spoken);
        }
        const StagedTokens tokens = {0, geometry.k_at, int(v - shared), int(gates(member) - shared),
                                     job.value_size};
        df_stop_walk walk = {sequence.first_checkpoint, sequence.commit > 0};
        state.template advance_through_stops<READS_AHEAD>(job, sequence, walk, rows, shared, tokens,
                                                          0, sequence.length, lane, sink);
    }

    // `first` is the views' first column within the head.
    template <int N>
    DF_KERNEL_FN void finish_token(OutputViews views, PostFactors<N> factors, int member, int t,
                                   int first) const DF_LOCAL {
        DF_SHARED const float *outputs = values(member, t) + lane;
        float squares = 0;
        DF_UNROLL
        for (int j = 0; j < DF_MOST_ROWS / DF_WARP; j++) {
            if (job.has_post && 32 * j < job.value_size) {
                const float x = lane + 32 * j < job.value_size ? outputs[offset32(j, 32)] : 0.0F;
                squares = f32_fma(x, x, squares);
            }
        }
        float o[N];
        DF_UNROLL
        for (int j = 0; j < N; j++) {
            o[j] = lane + 32 * j < views.size ? outputs[first + 32 * j] : 0.0F;
        }
        store_output(job, views, sequence.begin + t, lane, factors, squares, o);
    }
};

} // namespace df
