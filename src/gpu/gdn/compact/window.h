// The whole layer on windows of compact pages. A block has whole heads, as in window/whole_heads.h,
// whose first and last steps it shares. Each line ends at a block barrier:
//
//   prepare   q, k, v and the gates; the journal and the scales arrive
//   fold      if a period is complete, each head is rounded and stored (fold.h, rounding.h)
//   then, for a few tokens at a time (tokens.h):
//     vectors   k and q become planes of bytes; the last warp weighs the entries
//     factors   the first warps multiply them with the journal's keys
//     rows      each warp multiplies them with rows of a state, and adds the journal's deltas
//   finish    the norm and the gate
//
// Where a period ends within the window, the heads go on one at a time, each from a state that is
// rounded into shared memory alone, since the tokens in it may yet be dropped.
//
// With decay per channel, tokens go one at a time, and they and the fold start by decaying the
// keys.
#pragma once

#include "gpu/gdn/compact/rounding.h"
#include "gpu/gdn/compact/tokens.h"
#include "gpu/gdn/form.h"
#include "gpu/gdn/window/whole_heads.h"

namespace df {

// The states are read once and straight into registers, so they wait in the L2 cache.
template <int COLUMNS> struct CompactPrefetch {
    DF_LOCAL const CompactHeads<COLUMNS> &heads;
    int entries;

    DF_KERNEL_FN void ring(DF_GLOBAL const char *data, int entry_bytes) const DF_LOCAL {
        const int to_end = df_min(entries, heads.job.pages.capacity - heads.first_entry);
        if (to_end > 0) {
            prefetch_range(data + offset32(heads.first_entry, entry_bytes), to_end * entry_bytes,
                           heads.lane);
        }
        if (entries > to_end) {
            prefetch_range(data, (entries - to_end) * entry_bytes, heads.lane);
        }
    }

    // A warp takes a head.
    DF_KERNEL_FN void start_load(df_sequence /*sequence*/) const DF_LOCAL {
        if (heads.warp < heads.members) {
            prefetch_range(heads.integers(heads.warp), heads.job.value_size * heads.row_bytes(),
                           heads.lane);
        } else if (heads.job.per_channel && heads.warp == DF_WINDOW_WARPS - 2) {
            ring(reinterpret_cast<DF_GLOBAL const char *>(heads.journal(0).decays),
                 4 * heads.job.key_size);
            ring(heads.journal(0).keys, 2 * heads.job.key_size);
        }
    }

    // What is copied to shared memory.
    DF_KERNEL_FN void staged_parts() const DF_LOCAL {
        if (heads.warp < heads.members) {
            prefetch_range(df_scales_of(&heads.job, heads.slot, heads.head_of(heads.warp)),
                           4 * df_scale_count(&heads.job), heads.lane);
            prefetch(heads.journal(heads.warp).decays +
                     heads.ring_index(heads.lane % heads.period()));
            ring(heads.journal(heads.warp).deltas, 4 * heads.entry_floats());
        } else if (heads.warp == DF_WINDOW_WARPS - 1) {
            ring(heads.journal(0).keys, 2 * heads.job.key_size);
        }
    }
};

template <int COLUMNS>
DF_KERNEL_FN CompactHeads<COLUMNS> heads_of(typename CompactTiling<COLUMNS>::Block block,
                                            DF_LOCAL const df_compact_memory &memory) {
    return {block.job,
            memory,
            block.shared,
            block.lane & (DF_WARP - 1), // tells the compiler its range
            block.warp,
            block.sequence.slot,
            block.key_head,
            block.head_of(0),
            block.head_of(1) - block.head_of(0),
            block.members,
            block.cursor.first};
}

// As look_ahead does, on a copy of the block.
template <int COLUMNS>
DF_KERNEL_FN void look_ahead_compact(typename CompactTiling<COLUMNS>::Block block,
                                     DF_LOCAL const df_compact_memory &memory) {
    if (guess_window(block)) {
        const CompactHeads<COLUMNS> heads = heads_of<COLUMNS>(block, memory);
        const CompactPrefetch<COLUMNS> stored = {heads, block.cursor.count};
        prefetch_tokens(block);
        stored.staged_parts();
        stored.start_load(block.sequence);
    }
}

// Tokens of one period, as in CompactTokens.
struct TokenSpan {
    int first_member, members, first_token, count, first_entry, before;
    bool is_late;
};

// The same block, of which the compiler knows nothing. The loops here mostly run once or never, and
// it would spill registers to work out their addresses ahead of them.
template <class Block> DF_KERNEL_FN Block anew(Block block) {
    block.shared = kept_shared(block.shared);
    block.lane = kept(block.lane);
    block.warp = kept(block.warp) & (DF_WINDOW_WARPS - 1);
    block.sequence.slot = kept(block.sequence.slot);
    block.key_head = kept(block.key_head);
    block.cursor.first = kept(block.cursor.first);
    return block;
}

// TOKENS at a time.
template <int COLUMNS, int TOKENS, int TILES>
DF_KERNEL_FN void run_span(DF_LOCAL const typename CompactTiling<COLUMNS>::Block &given,
                           DF_LOCAL const df_compact_geometry &geometry, TokenSpan span) {
    const int end = span.first_token + span.count;
    DF_NO_UNROLL
    for (; span.first_token < end; span.first_token += TOKENS, span.before += TOKENS) {
        const typename CompactTiling<COLUMNS>::Block block = anew(given);
        const CompactHeads<COLUMNS> heads = heads_of<COLUMNS>(block, geometry.memory);
        const CompactTokens<COLUMNS, TOKENS, TILES> tokens = {
            block,
            heads,
            geometry,
            span.first_member,
            span.members,
            span.first_token,
            df_min(end - span.first_token, TOKENS),
            span.first_entry,
            span.before,
            span.is_late};
        tokens.run();
    }
}

// By the block, from a barrier to a barrier. Then it stages the deltas that are left.
template <int COLUMNS> DF_KERNEL_FN void store_period(CompactHeads<COLUMNS> heads, int pending) {
    DF_NO_UNROLL
    for (int member = 0; member < heads.members; member++) {
        round_head(heads, member, start_fold(heads, member, 0, heads.period(), false));
        store_spare(heads, member);
    }
    block_barrier();
    heads.template move_deltas<true>(0, heads.members, heads.period(), pending - heads.period(),
                                     heads.spare_row(0));
    wait_for_copies();
    block_barrier();
}

template <int COLUMNS>
DF_KERNEL_FN void prepare_compact(DF_LOCAL const typename CompactTiling<COLUMNS>::Block &block,
                                  CompactPrefetch<COLUMNS> stored, bool decodes) {
    if (decodes) {
        prepare_whole_heads<1>(block, stored, !block.geometry.uses_pdl);
    } else {
        prepare_whole_heads<DF_WINDOW_RUN_TOKENS(COLUMNS)>(block, stored, !block.geometry.uses_pdl);
    }
}

// `job` is the block's.
template <int COLUMNS, int TOKENS, int TILES, bool IS_TUNED>
DF_KERNEL_FN void run_compact_heads(DF_LOCAL df_job &job,
                                    typename CompactTiling<COLUMNS>::Block block,
                                    DF_LOCAL const df_compact_geometry &geometry) {
    const CompactHeads<COLUMNS> heads = heads_of<COLUMNS>(block, geometry.memory);
    const int pending = block.cursor.count;
    const int folded = df_entries_to_fold(&block.job, block.cursor);
    const bool decodes = TOKENS == 1 && block.geometry.tokens == 1;
    const int length = block.sequence.length = decodes ? 1 : block.sequence.length;
    const CompactPrefetch<COLUMNS> stored = {heads, pending};
    heads.stage(pending);
    if (folded == 0) {
        heads.template move_deltas<true>(0, heads.members, 0, pending, heads.spare_row(0));
    } else {
        stored.staged_parts();
    }
    if (IS_TUNED && job.histories.rows.type == DF_TYPE_BF16 &&
        job.weights.conv.type == DF_TYPE_BF16) {
        // Engines have these types. As constants, they save a quarter of the stage's instructions.
        fix_packed(job.histories.rows, DF_FORM_BF16);
        fix_type(job.weights.conv, DF_FORM_BF16);
        prepare_compact<COLUMNS>(block, stored, decodes);
    } else {
        prepare_compact<COLUMNS>(block, stored, decodes);
    }
    block_barrier();
    if (block.warp == DF_WINDOW_WARPS - 2) {
        block.move_cursors();
    }
    if (DF_RARELY(folded > 0)) {
        store_period(heads_of<COLUMNS>(anew(block), geometry.memory), pending);
    }
    const int early = decodes ? 1 : df_min(length, folded + heads.period() - pending);
    run_span<COLUMNS, TOKENS, TILES>(block, geometry,
                                     {0, heads.members, 0, early, folded, pending - folded, false});
    DF_NO_UNROLL
    for (int member = 0; DF_RARELY(early < length) && member < heads.members; member++) {
        const CompactHeads<COLUMNS> late = heads_of<COLUMNS>(anew(block), geometry.memory);
        round_head(late, member, start_fold(late, member, folded, heads.period(), false));
        run_span<COLUMNS, TOKENS, TILES>(
            block, geometry, {member, 1, early, length - early, folded + heads.period(), 0, true});
    }
    finish_whole_heads(block);
}

template <int COLUMNS, int TOKENS, int TILES, bool IS_TUNED>
DF_KERNEL_FN void compact_window(df_job job, df_compact_geometry geometry, Place place,
                                 DF_SHARED float *shared) {
    // A later block would only read its indices twice.
    geometry.window.uses_pdl = place.z < geometry.first_wave;
    enum { kRows = COLUMNS == 128 ? 2 : 1 };
    typename CompactTiling<COLUMNS>::Block block =
        block_at<COLUMNS / 16, kRows>(job, geometry.window, place, shared);
    if (geometry.window.uses_pdl) {
        look_ahead_compact<COLUMNS>(block, geometry.memory);
    }
    wait_for_earlier_kernels();
    const bool runs = block.open() && block.read_cursor();
    block.close_padding();
    if (runs) {
        run_compact_heads<COLUMNS, TOKENS, TILES, IS_TUNED>(job, block, geometry);
    }
}

} // namespace df
