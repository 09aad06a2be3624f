// A warp's 8 rows of a state, moved through shared memory by the copy engine. Ordinary loads and
// stores of that size hold up every access behind them, which a small batch cannot afford.
#pragma once

#include "gpu/gdn_geometry.h"
#include "gpu/gdn_state.h"

namespace df {

// For packed [V][K] states; any other goes directly.
template <int CHUNKS> struct BulkRows {
    DF_LOCAL const df_job &job;
    DF_LOCAL const df_window_geometry &geometry;
    DF_SHARED float *shared;
    int head, row; // the warp's first
    int warp, lane;

    // The warp's place is rows 0 to 3, a gap that puts the others in other banks, and rows 4 to 7.
    // The gap holds the mailbox.
    DF_KERNEL_FN int half_floats() const DF_LOCAL { return kWarpRows / 2 * job.key_size; }

    DF_KERNEL_FN DF_SHARED float *place(int second_half) const DF_LOCAL {
        return shared + geometry.bulk_at + warp * (2 * half_floats() + DF_BULK_GAP) +
               second_half * (half_floats() + DF_BULK_GAP);
    }

    DF_KERNEL_FN DF_SHARED float *mailbox() const DF_LOCAL { return place(0) + half_floats(); }

    DF_KERNEL_FN DF_SHARED float *own_quads() const DF_LOCAL {
        return place(row_of(lane) / 4) + row_of(lane) % 4 * job.key_size + 4 * part_of(lane);
    }

    // With fewer rows in the block, the last warps have none.
    DF_KERNEL_FN bool is_in_use() const DF_LOCAL {
        return geometry.has_bulk_rows && warp * kWarpRows < geometry.block_rows;
    }

    DF_KERNEL_FN void open() const DF_LOCAL {
        if (is_in_use() && lane == 0) {
            open_mailbox(mailbox());
            expect_mail(mailbox(), 2 * half_floats() * 4);
        }
    }

    DF_KERNEL_FN void start_load(df_sequence sequence) const DF_LOCAL {
        const bool starts = is_in_use() && !sequence.fresh && lane == 0;
        DF_GLOBAL const float *from =
            df_initial_state_of(&job, sequence.slot, head) + offset32(row, job.key_size);
        start_bulk_load_if(starts, place(0), from, half_floats() * 4, mailbox());
        start_bulk_load_if(starts, place(1), from + half_floats(), half_floats() * 4, mailbox());
    }

    DF_KERNEL_FN void load(df_sequence sequence, DF_LOCAL State<CHUNKS, 1> &state) const DF_LOCAL {
        if (DF_RARELY(!geometry.has_bulk_rows || sequence.fresh)) {
            const StoredRows pooled =
                pooled_rows(job, geometry.states_are_aligned, head, row, lane);
            state.load(in_initial_slot(job, pooled, sequence.slot), job.key_size, sequence.fresh);
            return;
        }
        state.clear();
        warp_barrier();
        wait_for_mail(mailbox());
        DF_UNROLL
        for (int c = 0; c < CHUNKS; c++) {
            if (16 * c < job.key_size) {
                load_quad(own_quads() + 16 * c, state.s[0][c]);
            }
        }
    }

    DF_KERNEL_FN void store(DF_LOCAL State<CHUNKS, 1> &state, int slot) const DF_LOCAL {
        if (DF_RARELY(!geometry.has_bulk_rows)) {
            state.store(
                in_slot(job, pooled_rows(job, geometry.states_are_aligned, head, row, lane), slot),
                job.key_size);
            return;
        }
        if (job.batch.checkpoints > 0) {
            close();
            warp_barrier();
        }
        DF_UNROLL
        for (int c = 0; c < CHUNKS; c++) {
            DF_LOCAL const float *x = state.s[0][c];
            if (16 * c < job.key_size) {
                *reinterpret_cast<DF_SHARED float4 *>(own_quads() + 16 * c) =
                    make_float4(x[0], x[1], x[2], x[3]);
            }
        }
        publish_to_bulk_copies();
        warp_barrier();
        DF_GLOBAL float *to = df_state_of(&job, slot, head) + offset32(row, job.key_size);
        start_bulk_store_if(lane == 0, to, place(0), half_floats() * 4);
        start_bulk_store_if(lane == 0, to + half_floats(), place(1), half_floats() * 4);
    }

    // Before the place is written again, or the block ends.
    DF_KERNEL_FN void close() const DF_LOCAL { wait_for_bulk_stores_to_read(); }
};

} // namespace df
