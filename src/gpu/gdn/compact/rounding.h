// Rounding a head to a compact state, into the spare rows and the member's scales. See
// gdn/compact.h.
#pragma once

#include "gpu/gdn/compact/fold.h"

namespace df {

template <int COLUMNS> struct Rounding {
    typedef RowGroup<COLUMNS> Group;
    enum { kQuads = CompactHeads<COLUMNS>::kQuads, kRows = Group::kRows, kSpans = Group::kSpans };

    DF_LOCAL const CompactHeads<COLUMNS> &heads;
    int member;

    // Of one of the lane's rows.
    DF_KERNEL_FN void to_int16(int row, DF_LOCAL const float (&s)[kSpans][16]) const DF_LOCAL {
        float largest[2] = {};
        DF_UNROLL
        for (int i = 0; i < 16 * kSpans; i++) {
            largest[i % 2] = larger_magnitude(largest[i % 2], s[i / 16][i % 16]);
        }
        float bound = larger_magnitude(largest[0], largest[1]);
        DF_UNROLL
        for (int other = 4; other < DF_WARP; other *= 2) {
            bound = larger_magnitude(bound, shuffle_xor(bound, other));
        }
        const df_step step = df_step_for(df_magnitude_bits(bound), DF_MOST_INT16);
        store_shared_if(heads.lane < 4, heads.scales(member) + row, step.size);
        // A row that is not finite must not reach the others through the columns.
        const uint32_t mask = step.inverse > 0.0F ? ~0U : 0;
        DF_UNROLL
        for (int j = 0; j < 2 * kSpans; j++) {
            Words words;
            DF_UNROLL
            for (int i = 0; i < 4; i++) {
                DF_LOCAL const float *x = s[j / 2] + 8 * (j % 2) + 2 * i;
                words.word[i] = permute_bytes(df_round_bits(x[0], step.inverse),
                                              df_round_bits(x[1], step.inverse), 0x5410) &
                                mask;
            }
            store_words(heads.spare_row(row) + Group::column_of(j / 2, heads.lane) / 2 +
                            4 * (j % 2),
                        words);
        }
    }

    // From here on, lanes have columns as in CompactHeads.

    DF_KERNEL_FN void load_int16(int row, int quad, DF_LOCAL uint32_t (&words)[2]) const DF_LOCAL {
        load_word_pair(heads.spare_row(row) + heads.column_of(quad) / 2, words);
    }

    DF_KERNEL_FN DF_SHARED float *sums_of(int warp, int quad) const DF_LOCAL {
        return heads.shared + heads.memory.fold_at + offset32(warp, COLUMNS) +
               heads.column_of(quad);
    }

    // The magnitudes of the warp's rows.
    DF_KERNEL_FN Words sum_columns(int quad) const DF_LOCAL {
        Words sums = {};
        DF_NO_UNROLL
        for (int row = heads.warp * kRows; row < heads.job.value_size; row += Group::kStep) {
            DF_UNROLL
            for (int r = 0; r < kRows; r++) {
                uint32_t words[2];
                load_int16(row + r, quad, words);
                DF_UNROLL
                for (int i = 0; i < 4; i++) {
                    const uint32_t word = words[i / 2];
                    sums.word[i] =
                        add_magnitude(sums.word[i], i % 2 == 0 ? int16_t(word) : int(word) >> 16);
                }
            }
        }
        return sums;
    }

    // By the block, from a barrier. Each column's scale is made once, by one thread.
    DF_KERNEL_FN void scale_columns(DF_LOCAL float (&inverses)[kQuads][4]) const DF_LOCAL {
        DF_UNROLL
        for (int quad = 0; quad < kQuads; quad++) {
            store_words(sums_of(heads.warp, quad), sum_columns(quad));
        }
        block_barrier();
        const int column = heads.warp * DF_WARP + heads.lane;
        DF_SHARED float *own = heads.shared + heads.memory.fold_at + column;
        if (column < COLUMNS) {
            int sum = 0;
            DF_UNROLL
            for (int warp = 0; warp < DF_WINDOW_WARPS; warp++) {
                sum += int(f32_bits(own[offset32(warp, COLUMNS)]));
            }
            store_shared_if(column < heads.job.key_size,
                            heads.scales(member) + heads.job.value_size + column,
                            df_column_scale(sum));
            *own = f32_divide(1.0F, df_column_scale(sum));
        }
        block_barrier();
        DF_UNROLL
        for (int quad = 0; quad < kQuads; quad++) {
            load_quad(sums_of(0, quad), inverses[quad]);
        }
    }

    DF_KERNEL_FN void to_int8(int row, DF_LOCAL const float (&inverses)[kQuads][4]) const DF_LOCAL {
        float s[kRows][kQuads][4];
        uint32_t own = 0; // lane r has the largest of row r
        DF_UNROLL
        for (int r = 0; r < kRows; r++) {
            float largest = 0;
            DF_UNROLL
            for (int quad = 0; quad < kQuads; quad++) {
                uint32_t words[2];
                load_int16(row + r, quad, words);
                DF_UNROLL
                for (int i = 0; i < 4; i++) {
                    s[r][quad][i] = f32_from_int16(words[i / 2], i % 2) * inverses[quad][i];
                    largest = larger_magnitude(largest, s[r][quad][i]);
                }
            }
            const uint32_t bits = warp_max(f32_bits(largest));
            own = heads.lane == r ? bits : own;
        }
        const df_step step = df_step_for(own, DF_MOST_INT8);
        warp_barrier();
        if (heads.lane < kRows) {
            heads.scales(member)[row + heads.lane] *= step.size;
        }
        DF_UNROLL
        for (int j = 0; j < kRows * kQuads; j++) {
            const float inverse = shuffle_from(step.inverse, j / kQuads);
            uint32_t bits[4];
            DF_UNROLL
            for (int i = 0; i < 4; i++) {
                bits[i] = df_round_bits(s[j / kQuads][j % kQuads][i], inverse);
            }
            heads.spare_row(row + j / kQuads)[heads.column_of(j % kQuads) / 4] =
                f32_from_bits(pack_bytes(bits));
        }
    }
};

// By the block, which it leaves at a barrier.
template <int COLUMNS, class Rows>
DF_KERNEL_FN void round_head(DF_LOCAL const CompactHeads<COLUMNS> &heads, int member, Rows rows) {
    typedef RowGroup<COLUMNS> Group;
    const Rounding<COLUMNS> rounding = {heads, member};
    DF_NO_UNROLL
    for (int row = heads.warp * Group::kRows; row < heads.job.value_size; row += Group::kStep) {
        Group group;
        rows.get(row, group);
        warp_barrier();
        DF_UNROLL
        for (int r = 0; r < 2; r++) {
            rounding.to_int16(row + Group::row_of(heads.lane) + r, group.s[r]);
        }
    }
    block_barrier();
    if (heads.is_int8()) {
        float inverses[Rounding<COLUMNS>::kQuads][4];
        rounding.scale_columns(inverses);
        DF_NO_UNROLL
        for (int row = heads.warp * Group::kRows; row < heads.job.value_size; row += Group::kStep) {
            rounding.to_int8(row, inverses);
        }
        block_barrier();
    }
}

// By the block: the rounded head goes to its page.
template <int COLUMNS>
DF_KERNEL_FN void store_spare(DF_LOCAL const CompactHeads<COLUMNS> &heads, int member) {
    DF_LOCAL const df_job &job = heads.job;
    const int index = heads.warp * DF_WARP + heads.lane;
    const uint32_t row_quads = heads.row_bytes() / 16;
    DF_GLOBAL float *integers = reinterpret_cast<DF_GLOBAL float *>(heads.integers(member));
    DF_UNROLL_BY_4
    for (uint32_t quad = index; quad < job.value_size * row_quads; quad += DF_PAGE_THREADS) {
        const uint32_t at = 4 * quad;
        const uint32_t in_row = 4 * (quad % row_quads);
        store_streaming(integers + at, *reinterpret_cast<DF_SHARED const float4 *>(
                                           heads.spare_row(quad / row_quads) + in_row));
    }
    DF_NO_UNROLL
    for (int at = index; at < df_scale_count(&job); at += DF_PAGE_THREADS) {
        df_scales_of(&job, heads.slot, heads.head_of(member))[at] = heads.scales(member)[at];
    }
}

} // namespace df
