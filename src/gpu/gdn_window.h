// The whole layer on sequences of up to 16 tokens, in one launch and with no barrier per token: all
// tokens are prepared at once, each warp runs its rows of the state, all are normalised at once.
#pragma once

#include "gpu/gdn_bulk_rows.h"
#include "gpu/gdn_window_block.h"

namespace df {

enum { kGateWarp = 6 };

template <int TOKENS, int CHUNKS>
DF_KERNEL_FN void prepare_run_of(DF_LOCAL const WindowBlock<CHUNKS, 1> &block,
                                 DF_LOCAL const BulkRows<CHUNKS> &rows, StripViews strip, Run run) {
    const RawViews views = raw_views(block.job, strip, block.sequence, block.oldest);
    RunBits<CHUNKS / 2, TOKENS> bits = {};
    fetch_run(block.job, views, run, block.lane, bits);
    rows.start_load(block.sequence);
    block.stage_run(views, run, bits, block.staged(strip.input));
}

// Warps 0 to 5 take q, k and v twice over, warp 6 the gates and warp 7 the journal. The state takes
// long to arrive and later loads wait behind it, so a warp asks for its rows after its inputs.
template <int CHUNKS>
DF_KERNEL_FN void prepare_split_head(DF_LOCAL const WindowBlock<CHUNKS, 1> &block,
                                     DF_LOCAL const BulkRows<CHUNKS> &rows, StripViews strip) {
    const int run_tokens = block.geometry.run_tokens;
    const Run run = block.run_from(block.warp < 3 ? 0 : run_tokens);
    if (block.warp == kGateWarp) {
        const GateBits bits =
            fetch_gates(block.job, block.sequence.begin + block.gate_token(), block.head_of(0));
        rows.start_load(block.sequence);
        block.stage_gates(0, bits);
    } else if (block.warp > kGateWarp || run.count <= 0) {
        rows.start_load(block.sequence);
        if (block.warp > kGateWarp) {
            block.stage_pending(0, 1);
            wait_for_copies();
        }
    } else if (run_tokens == 1) {
        prepare_run_of<1>(block, rows, strip, run);
    } else if (run_tokens == 2) {
        prepare_run_of<2>(block, rows, strip, run);
    } else {
        prepare_run_of<DF_RUN_TOKENS>(block, rows, strip, run);
    }
}

// A small batch waits for one long chain of instructions. So each head is split over the blocks of
// a cluster, every warp has fixed tasks, and addresses are worked out while the kernel before still
// runs. For windows of up to DF_SPLIT_TOKENS, which warps finish from the last one down.
template <int CHUNKS>
DF_KERNEL_FN void run_split_head(DF_LOCAL WindowBlock<CHUNKS, 1> &block, int rank) {
    enum { kValues = kWarpRows * DF_WINDOW_WARPS / DF_WARP };
    DF_LOCAL const df_job &job = block.job;
    DF_LOCAL const df_window_geometry &geometry = block.geometry;
    const int lane = block.lane;
    const int warp = block.warp;
    const int row = warp * kWarpRows;
    const bool has_rows = row < geometry.block_rows;
    const int head = block.head_of(0);
    const int token = DF_WINDOW_WARPS - 1 - warp;
    const BulkRows<CHUNKS> rows = {job,  geometry, block.shared, head, block.first_row + row,
                                   warp, lane};
    const StripViews strip =
        strip_views(job, block.strip_of(warp < 3 ? warp : df_min(warp - 3, DF_V)), lane);
    const OutputViews output = output_views(job, head, block.first_row, geometry.block_rows, lane);
    DF_SHARED float *mailbox = block.shared + geometry.mailbox_at;
    if (job.has_post && token == 0 && lane == 0) {
        open_mailbox(mailbox);
    }
    rows.open();
    wait_after_setup();
    if (!block.open()) {
        return;
    }
    const df_sequence sequence = block.sequence;
    block.read_cursors();

    prepare_split_head(block, rows, strip);
    const PostBits<kValues> post_bits =
        fetch_post<kValues>(job, output, sequence.begin + df_min(token, sequence.length - 1), lane);

    State<CHUNKS, 1> state;
    if (has_rows) {
        rows.load(sequence, state);
    }
    block_barrier();
    // Once the cluster has checked in, all of it has read the history and the cursors.
    cluster_check_in();
    if (has_rows) {
        block.template run_rows<true>(state, rows, 0, row);
    }
    block_barrier();
    cluster_wait();

    if (token < sequence.length) {
        if (job.has_post && token == 0 && lane == 0) {
            expect_mail(mailbox, sequence.length * (job.value_size - geometry.block_rows) * 4);
        }
        // The norm needs all of a head's rows, so its blocks send each other theirs.
        DF_NO_UNROLL
        for (int other = 1; job.has_post && other < 1 << geometry.split_bits; other++) {
            DF_UNROLL
            for (int j = 0; j < kValues; j++) {
                send_to_block_if(lane + 32 * j < geometry.block_rows,
                                 block.values(0, token) + block.first_row + lane + 32 * j, mailbox,
                                 rank ^ other);
            }
        }
        const PostFactors<kValues> factors = post_factors(job, post_bits);
        if (job.has_post) {
            wait_for_mail(mailbox);
        }
        block.finish_token(output, factors, 0, token, block.first_row);
    }
    if (geometry.moves_history && warp <= DF_V && (block.owns_keys || warp == DF_V)) {
        store_histories<CHUNKS / 2>(job, sequence, strip, lane);
    }
    if (job.journal.verifies && warp == 0) {
        block.move_cursors();
    }
    rows.close();
}

// Counts through pairs without a division: moves whole `inner`s from i to j, and returns j.
DF_KERNEL_FN int carry_over(DF_LOCAL int &i, int inner, DF_LOCAL int &j) {
    DF_NO_UNROLL
    for (; i >= inner; i -= inner) {
        j++;
    }
    return j;
}

template <int CHUNKS, int ROWS>
DF_KERNEL_FN void prepare_whole_heads(DF_LOCAL const WindowBlock<CHUNKS, ROWS> &block) {
    enum { kColumns = 16 * CHUNKS };
    DF_LOCAL const df_job &job = block.job;
    const int from_last = DF_WINDOW_WARPS - 1 - block.warp;
    block.stage_pending(from_last, DF_WINDOW_WARPS);
    DF_NO_UNROLL
    for (int member = from_last; member < block.members; member += DF_WINDOW_WARPS) {
        block.stage_gates(member, fetch_gates(job, block.sequence.begin + block.gate_token(),
                                              block.head_of(member)));
    }
    int run = 0;
    DF_NO_UNROLL
    for (int strip = block.warp;
         carry_over(strip, DF_V + block.members, run) * block.geometry.run_tokens <
         block.sequence.length;
         strip += DF_WINDOW_WARPS) {
        const df_strip whole = block.strip_of(strip);
        const Run tokens = block.run_from(run * block.geometry.run_tokens);
        DF_NO_UNROLL
        for (int column = 0; column < whole.size; column += kColumns) {
            const RawViews views =
                raw_views(job, strip_views(job, piece_of(whole, column, kColumns), block.lane),
                          block.sequence, block.oldest);
            RunBits<CHUNKS / 2, DF_WINDOW_RUN_TOKENS(int(kColumns))> bits = {};
            fetch_run(job, views, tokens, block.lane, bits);
            block.stage_run(views, tokens, bits, block.staged(strip) + column);
        }
        if (strip >= DF_V) {
            block.prefetch_z(whole, tokens);
        }
    }
    wait_for_copies();
}

template <int CHUNKS, int ROWS>
DF_KERNEL_FN void finish_whole_heads(DF_LOCAL const WindowBlock<CHUNKS, ROWS> &block) {
    DF_LOCAL const df_job &job = block.job;
    int member = 0;
    DF_NO_UNROLL
    for (int t = DF_WINDOW_WARPS - 1 - block.warp;
         carry_over(t, block.sequence.length, member) < block.members; t += DF_WINDOW_WARPS) {
        DF_NO_UNROLL
        for (int first = 0; first < job.value_size; first += DF_PIECE) {
            const OutputViews views =
                output_views(job, block.head_of(member), first,
                             df_min(job.value_size - first, DF_PIECE), block.lane);
            const PostBits<kPieceValues> bits =
                fetch_post<kPieceValues>(job, views, block.sequence.begin + t, block.lane);
            block.finish_token(views, post_factors(job, bits), member, t, first);
        }
    }
    DF_NO_UNROLL
    for (int strip = block.warp; block.geometry.moves_history && strip < DF_V + block.members;
         strip += DF_WINDOW_WARPS) {
        if (block.owns_keys || strip >= DF_V) {
            store_histories_in_pieces(job, block.sequence, block.strip_of(strip), block.lane);
        }
    }
    if (job.journal.verifies && block.warp == 0) {
        block.move_cursors();
    }
}

// A large batch is bound by memory. A block takes whole heads, one after another. Either a second
// block keeps memory busy while it computes, or it has the next head's state brought to the L2
// cache.
template <int CHUNKS, int ROWS>
DF_KERNEL_FN void run_whole_heads(DF_LOCAL WindowBlock<CHUNKS, ROWS> &block) {
    DF_LOCAL const df_job &job = block.job;
    DF_LOCAL const df_window_geometry &geometry = block.geometry;
    wait_for_earlier_kernels();
    if (!block.open()) {
        return;
    }
    block.read_cursors();
    if (!geometry.starts_early && !block.sequence.fresh) {
        block.prefetch_state(block.sequence.slot, 0);
    }
    prepare_whole_heads(block);
    block_barrier();
    if (geometry.cluster > 1) {
        cluster_check_in();
    }
    DF_NO_UNROLL
    for (int member = 0; member < block.members; member++) {
        DF_NO_UNROLL
        for (int row = block.warp * kWarpRows * ROWS; row < job.value_size;
             row += DF_WINDOW_WARPS * kWarpRows * ROWS) {
            const StoredRows pooled = pooled_rows(job, geometry.states_are_aligned,
                                                  block.head_of(member), row, block.lane);
            State<CHUNKS, ROWS> state;
            state.load(in_initial_slot(job, pooled, block.sequence.slot), job.key_size,
                       block.sequence.fresh);
            if (geometry.has_multiprocessor && member + 1 < block.members &&
                !block.sequence.fresh) {
                block.prefetch_state(block.sequence.slot, member + 1);
            }
            block.template run_rows<false>(state, DirectRows{job, pooled}, member, row);
        }
    }
    block_barrier();
    if (geometry.cluster > 1) {
        cluster_wait();
    }
    finish_whole_heads(block);
}

template <int CHUNKS, int ROWS>
DF_KERNEL_FN void run_block(DF_LOCAL WindowBlock<CHUNKS, ROWS> &block, int /*rank*/) {
    run_whole_heads(block);
}

DF_KERNEL_FN void run_block(DF_LOCAL WindowBlock<8, 1> &block, int rank) {
    run_split_head(block, rank);
}

template <int CHUNKS, int ROWS>
DF_KERNEL_FN void gdn_window(DF_LOCAL const df_job &job,
                             DF_LOCAL const df_window_geometry &geometry, Place place,
                             DF_SHARED float *shared) {
    const int split = place.x & ((1 << geometry.split_bits) - 1);
    const int first_member = (place.x >> geometry.split_bits) * geometry.members;
    const int members =
        geometry.members == 1 ? 1 : df_min(geometry.members, job.group - first_member);
    WindowBlock<CHUNKS, ROWS> block = {job,
                                       geometry,
                                       shared,
                                       lane_of(place),
                                       warp_of(place) % DF_WINDOW_WARPS,
                                       place.z,
                                       place.y,
                                       split,
                                       split * geometry.block_rows,
                                       first_member,
                                       members,
                                       place.x == 0,
                                       {},
                                       0,
                                       0,
                                       {}};
    if (geometry.starts_early) {
        block.look_ahead();
    }
    run_block(block, geometry.cluster >> geometry.split_bits > 1 ? place.x : split);
    if (!job.batch.has_no_indices) {
        block.close_padding();
    }
}

} // namespace df
