// Folding a compact head's journal into its state, on the integer tensor cores. A block takes a
// head, and its warps take 8 rows at a time through their registers. See gdn/compact.h.
#pragma once

#include "gpu/gdn/compact/heads.h"

namespace df {

// A warp's rows in f32. Lane p of quad g has rows 2 p and the next, and in each span of 128 columns
// the 16 from 16 g on. Columns past K are 0.
template <int COLUMNS> struct RowGroup {
    enum { kRows = 8, kSpans = COLUMNS / 128, kStep = DF_WINDOW_WARPS * kRows };
    float s[2][kSpans][16];

    static DF_KERNEL_FN int row_of(int lane) { return 2 * (lane % 4); }
    static DF_KERNEL_FN int column_of(int span, int lane) { return 128 * span + 16 * (lane / 4); }
};

// The entries' keys as the products take them: for each pair of a lane's columns, the high bytes
// and then the low ones. Lane p of a quad has entries p, p + 4 and so on.
template <int COLUMNS>
DF_KERNEL_FN DF_SHARED float *key_fragment(DF_LOCAL const CompactHeads<COLUMNS> &heads, int span,
                                           int pair, int is_low) {
    return heads.shared + heads.memory.fold_at + offset32(heads.lane, 4) +
           offset32(16 * span + 2 * pair + is_low, 4 * DF_WARP);
}

// Turns four words around, so that word i gets byte i of each.
DF_KERNEL_FN Words transpose_bytes(DF_LOCAL const uint32_t *words) {
    const uint32_t first[2] = {permute_bytes(words[0], words[1], 0x5140),
                               permute_bytes(words[2], words[3], 0x5140)};
    const uint32_t second[2] = {permute_bytes(words[0], words[1], 0x7362),
                                permute_bytes(words[2], words[3], 0x7362)};
    return {{permute_bytes(first[0], first[1], 0x5410), permute_bytes(first[0], first[1], 0x7632),
             permute_bytes(second[0], second[1], 0x5410),
             permute_bytes(second[0], second[1], 0x7632)}};
}

// A head's stored state, from its page or the spare rows, with `count` entries from `first` on.
// Their weights are list 0.
template <int COLUMNS> struct FoldedRows {
    typedef RowGroup<COLUMNS> Group;
    enum { kSpans = Group::kSpans, kOwnEntries = DF_LONGEST_PERIOD / 4 };

    DF_LOCAL const CompactHeads<COLUMNS> &heads;
    int member, first, count;
    bool is_spare;

    DF_KERNEL_FN int entry_of(int i) const DF_LOCAL { return 4 * i + heads.lane % 4; }
    DF_KERNEL_FN bool is_in_period(int i) const DF_LOCAL { return 4 * i < heads.period(); }

    // A warp takes a pair of columns. Past the last entry the deltas are 0, so any key will do.
    DF_KERNEL_FN void write_key_fragments() const DF_LOCAL {
        DF_UNROLL
        for (int span = 0; span < kSpans; span++) {
            uint32_t words[kOwnEntries] = {};
            DF_UNROLL
            for (int i = 0; i < kOwnEntries; i++) {
                if (is_in_period(i)) {
                    words[i] = f32_bits(heads.key(df_min(
                        first + entry_of(i),
                        first + count))[Group::column_of(span, heads.lane) / 2 + heads.warp]);
                }
            }
            const Words early = transpose_bytes(words);
            const Words late = transpose_bytes(words + 4);
            DF_UNROLL
            for (int is_low = 0; is_low < 2; is_low++) {
                store_words(key_fragment(heads, span, heads.warp, is_low),
                            {{early.word[1 - is_low], early.word[3 - is_low], late.word[1 - is_low],
                              late.word[3 - is_low]}});
            }
        }
    }

    // The lane's integers of a row and span. Those of int8 are in the first Words.
    DF_KERNEL_FN void load_integers(int row, int span, DF_LOCAL Words (&to)[2]) const DF_LOCAL {
        const int bytes = df_state_element_bytes(heads.job.pages.format);
        const int at =
            df_min(Group::column_of(span, heads.lane), heads.job.key_size - 16) * bytes / 4;
        DF_GLOBAL const float *stored = reinterpret_cast<DF_GLOBAL const float *>(
            heads.integers(member) + uint32_t(row * heads.row_bytes() + 4 * at));
        DF_UNROLL
        for (int i = 0; i < 2; i++) {
            to[i] = {};
            if (i < bytes && is_spare) {
                to[i] = load_words(heads.spare_row(row) + at + offset32(i, 4));
            } else if (i < bytes) {
                to[i] = words_of(load_streaming(stored + offset32(i, 4)));
            }
        }
    }

    // Quad g rounds the weighted deltas of row g, to planes of signed bytes. Returns their step.
    DF_KERNEL_FN float round_deltas(int row, DF_LOCAL uint32_t (&high)[2],
                                    DF_LOCAL uint32_t (&low)[2]) const DF_LOCAL {
        DF_GLOBAL const char *deltas =
            heads.journal(member).deltas + uint32_t((row + heads.lane / 4) * heads.delta_bytes());
        uint32_t bits[kOwnEntries] = {};
        DF_UNROLL
        for (int i = 0; i < kOwnEntries; i++) {
            if (is_in_period(i)) {
                DF_GLOBAL const char *from =
                    deltas +
                    uint32_t(4 * heads.ring_index(first + entry_of(i)) * heads.entry_floats());
                load_bits_if(heads.is_int8() && entry_of(i) < count, from, 2, bits[i]);
                load_bits_if(!heads.is_int8() && entry_of(i) < count, from, 4, bits[i]);
            }
        }
        float x[kOwnEntries] = {};
        float sum = 0;
        float largest = 0;
        DF_UNROLL
        for (int i = 0; i < kOwnEntries; i++) {
            if (is_in_period(i) && entry_of(i) < count) {
                x[i] = widen(bits[i], df_delta_type(heads.job.pages.format)) *
                       heads.weights(0)[entry_of(i)];
                sum += f32_from_bits(df_magnitude_bits(x[i]));
                largest = larger_magnitude(largest, x[i]);
            }
        }
        DF_UNROLL
        for (int mask = 1; mask < 4; mask *= 2) {
            sum += shuffle_xor(sum, mask);
            largest = larger_magnitude(largest, shuffle_xor(largest, mask));
        }
        const df_step step = df_step_of_deltas(df_magnitude_bits(largest), sum);
        DF_UNROLL
        for (int i = 0; i < 2; i++) {
            split_bytes(x + offset32(i, 4), step.inverse, high[i], low[i]);
        }
        return df_times_key_step(step.size);
    }

    // Of a pair of the lane's columns, each with its two rows. The sums wrap only on the way.
    DF_KERNEL_FN void multiply(int span, int pair, DF_LOCAL const uint32_t (&high)[2],
                               DF_LOCAL const uint32_t (&low)[2],
                               DF_LOCAL int (&sums)[4]) const DF_LOCAL {
        const Words high_keys = load_words(key_fragment(heads, span, pair, 0));
        const Words low_keys = load_words(key_fragment(heads, span, pair, 1));
        int upper[4] = {};
        int middle[4] = {};
        add_byte_products<true>(high_keys.word, high, heads.lane, upper);
        add_byte_products<true>(high_keys.word, low, heads.lane, middle);
        add_byte_products<false>(low_keys.word, high, heads.lane, middle);
        add_byte_products<false>(low_keys.word, low, heads.lane, sums);
        DF_UNROLL
        for (int i = 0; i < 4; i++) {
            sums[i] =
                int((uint32_t(upper[i]) * 256 + uint32_t(middle[i])) * 256 + uint32_t(sums[i]));
        }
    }

    DF_KERNEL_FN void get(int row, DF_LOCAL Group &group) const DF_LOCAL {
        const int lane = heads.lane;
        const int own_row = row + Group::row_of(lane);
        Words stored[2][kSpans][2];
        DF_UNROLL
        for (int j = 0; j < 2 * kSpans; j++) {
            load_integers(own_row + j % 2, j / 2, stored[j % 2][j / 2]);
        }
        uint32_t high[2];
        uint32_t low[2];
        const float own_step = round_deltas(row, high, low);
        const float steps[2] = {shuffle_from(own_step, 4 * Group::row_of(lane)),
                                shuffle_from(own_step, 4 * Group::row_of(lane) + 4)};
        DF_SHARED const float *scales = heads.scales(member);
        const float decay = heads.weights(0)[DF_LONGEST_PERIOD];
        const float row_scales[2] = {scales[own_row], scales[own_row + 1]};
        DF_UNROLL
        for (int pair = 0; pair < 8 * kSpans; pair++) {
            const int span = pair / 8;
            const bool is_column =
                heads.job.key_size == COLUMNS || Group::column_of(span, lane) < heads.job.key_size;
            int sums[4] = {};
            multiply(span, pair % 8, high, low, sums);
            DF_UNROLL
            for (int j = 0; j < 4; j++) {
                const int i = 2 * (pair % 8) + j / 2;
                DF_LOCAL const Words *words = stored[j % 2][span];
                const float integer = heads.is_int8()
                                          ? f32_from_int8(words[0].word[i / 4], i % 4)
                                          : f32_from_int16(words[i / 8].word[i % 8 / 2], i % 2);
                const float column_scale =
                    df_scales_columns(&heads.job) && is_column
                        ? heads.column_scales(member)[Group::column_of(span, lane) + i]
                        : 1.0F;
                const float element = df_folded_element(integer, column_scale, row_scales[j % 2],
                                                        decay, sums[j], steps[j % 2]);
                group.s[j % 2][span][i] = is_column ? element : 0.0F;
            }
        }
    }
};

// By the block, from a barrier to a barrier.
template <int COLUMNS>
DF_KERNEL_FN FoldedRows<COLUMNS> start_fold(DF_LOCAL const CompactHeads<COLUMNS> &heads, int member,
                                            int first, int count, bool is_spare) {
    const FoldedRows<COLUMNS> rows = {heads, member, first, count, is_spare};
    heads.decay_channels(first, count);
    if (heads.warp == 0 && heads.lane == 0) {
        heads.weigh(member, first, count, 0);
    }
    rows.write_key_fragments();
    block_barrier();
    return rows;
}

// A head in packed f32 memory, aligned only to its elements.
template <int COLUMNS> struct PlainRows {
    typedef RowGroup<COLUMNS> Group;

    DF_LOCAL const CompactHeads<COLUMNS> &heads;
    DF_GLOBAL float *data;

    template <bool STORES> DF_KERNEL_FN void move(int row, DF_LOCAL Group &group) const DF_LOCAL {
        const bool is_aligned = (uint64_t(data) & 15) == 0;
        DF_UNROLL
        for (int j = 0; j < 8 * Group::kSpans; j++) {
            const int span = j / 8;
            const int column = Group::column_of(span, heads.lane) + 4 * (j % 4);
            const int own_row = row + Group::row_of(heads.lane) + j / 4 % 2;
            DF_GLOBAL float *at = data + (own_row * heads.job.key_size + column);
            DF_LOCAL float *x = group.s[j / 4 % 2][span] + offset32(j % 4, 4);
            const bool is_column = column < heads.job.key_size;
            if (STORES && is_column && is_aligned) {
                *reinterpret_cast<DF_GLOBAL float4 *>(at) = make_float4(x[0], x[1], x[2], x[3]);
            } else if (!STORES && is_column && is_aligned) {
                const Words words = words_of(load_streaming(at));
                DF_UNROLL
                for (int i = 0; i < 4; i++) {
                    x[i] = f32_from_bits(words.word[i]);
                }
            } else {
                DF_UNROLL
                for (int i = 0; i < 4; i++) {
                    if (STORES) {
                        store_global_if(is_column, at + i, x[i]);
                    } else {
                        x[i] = is_column ? at[i] : 0.0F;
                    }
                }
            }
        }
    }

    DF_KERNEL_FN void get(int row, DF_LOCAL Group &group) const DF_LOCAL {
        move<false>(row, group);
    }
};

} // namespace df
