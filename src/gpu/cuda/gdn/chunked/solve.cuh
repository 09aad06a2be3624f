// Makes T and P (see records.cuh) from K and Q, by block substitution.
//
// The decay is left out until the end, so K K^T and Q K^T serve every value head of a key head.
// Diagonal blocks are inverted in f32, and products of blocks are more precise than T and P are
// stored.
#pragma once

#include "gpu/cuda/gdn/chunked/gates.cuh"

namespace df::chunked {

// A block in f32. The padding spreads a fragment's reads over the banks.
struct alignas(16) PlainBlock {
    float row[kBlock][kBlock + 4];
    float padding[kBlock];

    DF_KERNEL_FN float2 &quarter(int i) {
        return *reinterpret_cast<float2 *>(&row[row_of_quarter(i)][column_of_quarter(i)]);
    }
    DF_KERNEL_FN float2 transposed_quarter(int i) const {
        return {row[column_of_quarter(i)][row_of_quarter(i)],
                row[column_of_quarter(i) + 1][row_of_quarter(i)]};
    }
};

// Calls action(Operand{}) with the type of the operands in products of blocks. tf32 is only precise
// enough for bf16, and only while no token can reflect the state.
template <class Element, class Action>
DF_KERNEL_FN void with_operand_type(const Segment &segment, Action action) {
    if (!std::is_same_v<Element, Bf16> || DF_RARELY(segment.may_reflect)) {
        action(SplitFragment{});
    } else {
        action(Tf32Fragment{});
    }
}

template <class Operand> DF_KERNEL_FN Operand to_operand(const Sums &sums) {
    if constexpr (std::is_same_v<Operand, Tf32Fragment>) {
        return to_tf32(sums);
    } else {
        return split(sums);
    }
}

// The dot products of one key head's chunk.
class Dots {
  public:
    PerLane<Sums> query_key[kTriangleBlocks];

    // Block (row, column) of -L as a right operand is number triangle_index(row - 1, column).
    template <class Operand> DF_KERNEL_FN PerLane<Operand> &minus_key_key(int number) {
        static_assert(sizeof(Operand) == sizeof(Sums));
        return reinterpret_cast<PerLane<Operand> &>(operands_[number]);
    }

    template <class Element>
    DF_KERNEL_FN void set_minus_key_key(const Segment &segment, int number, const Sums &sums) {
        with_operand_type<Element>(segment, [&](auto type) {
            minus_key_key<decltype(type)>(number).set(to_operand<decltype(type)>(sums));
        });
    }

  private:
    PerLane<Sums> operands_[kTriangleBlocks - kChunkBlocks];
};

// The diagonal blocks of one value head's (I + L B)^-1.
using Inverses = PlainBlock[kChunkBlocks];

// Rows 16 block on of a key record, columns 16 depth on.
template <int kColumns>
DF_KERNEL_FN Fragment key_fragment(const KeyRecord<kColumns> &keys, int block, int depth) {
    return PanelColumns<kKeyRows>{shared_offset(&keys), depth}.fragment(block);
}

// A warp computes both kinds of dot product for block `first` of the triangle and the next.
template <class Element, int kColumns>
DF_KERNEL_FN void take_two_dots(const Segment &segment, Dots &dots, const KeyRecord<kColumns> &keys,
                                int first, float q_scale) {
    DF_NO_UNROLL
    for (int index = first; index < first + 2; index++) {
        const int row = (index >= 1) + (index >= 3) + (index >= 6);
        const int column = index - triangle_index(row, 0);
        Sums query_key = {};
        Sums key_key = {}; // transposed
        DF_UNROLL
        for (int depth = 0; depth < kColumns / kBlock; depth++) {
            const Fragment column_keys = key_fragment(keys, column, depth);
            multiply_add<Element>(query_key, key_fragment(keys, kChunkBlocks + row, depth),
                                  column_keys);
            multiply_add<Element>(key_key, column_keys, key_fragment(keys, row, depth));
        }
        DF_UNROLL
        for (int i = 0; i < 4; i++) {
            const int below = kBlock * (row - column) + row_of_quarter(i) - column_of_quarter(i);
            const float2 scaled = query_key.pair[i] * q_scale;
            query_key.pair[i] = {below >= 0 ? scaled.x : 0.0F, below >= 1 ? scaled.y : 0.0F};
            key_key.pair[i] = key_key.pair[i] * -1.0F;
        }
        dots.query_key[index].set(query_key);
        if (row != column) {
            dots.set_minus_key_key<Element>(segment, index - row, key_key);
        }
    }
}

// A warp puts diagonal blocks `first` and the next of K K^T where their inverses will be.
template <class Element, int kColumns>
DF_KERNEL_FN void take_diagonal_dots(Inverses &inverses, const KeyRecord<kColumns> &keys,
                                     int first) {
    Sums key_key[2] = {};
    DF_UNROLL
    for (int i = 0; i < 2 * kColumns / kBlock; i++) {
        const Fragment fragment = key_fragment(keys, first + i % 2, i / 2);
        multiply_add<Element>(key_key[i % 2], fragment, fragment);
    }
    DF_UNROLL
    for (int i = 0; i < 2 * 4; i++) {
        inverses[first + i / 4].quarter(i % 4) = key_key[i / 4].pair[i % 4];
    }
    warp_barrier();
}

// A warp inverts diagonal blocks `first` and the next, a column a lane, by forward substitution.
// It finds L^T above their diagonals.
DF_KERNEL_FN void invert_two(Inverses &inverses, const ChunkGates &gates, int first) {
    const int block = first + lane_index() / kBlock;
    const int column = lane_index() % kBlock;
    float x[kBlock];
    DF_UNROLL
    for (int t = 0; t < kBlock; t++) {
        x[t] = t == column ? 1.0F : 0.0F;
    }
    DF_UNROLL
    for (int s = 0; s < kBlock - 1; s++) {
        const float weighted = -gates.beta[kBlock * block + s] * x[s];
        DF_UNROLL
        for (int t = s + 1; t < kBlock; t++) {
            x[t] = fmaf(inverses[block].row[s][t], weighted, x[t]);
        }
    }
    warp_barrier();
    DF_UNROLL
    for (int t = 0; t < kBlock; t++) {
        inverses[block].row[t][column] = x[t];
    }
}

// Applies the decay to block (row, column) of T and of P, and writes them to record `number`.
template <bool kPerChannel, class Element>
DF_KERNEL_FN void write_blocks(const Segment &segment, int number, const ChunkGates &gates, int row,
                               int column, const Sums &t, const Sums &p) {
    HeadRecord &record = segment.heads[number];
    const int index = triangle_index(row, column);
    Sums decayed;
    DF_UNROLL
    for (int i = 0; i < 4; i++) {
        const float later = gates.log2_decay[kBlock * row + row_of_quarter(i)];
        const float2 earlier = column_factors(gates.log2_decay, column, i);
        // Above the diagonal the blocks are zero, and the factor must only stay finite.
        const float2 decay = kPerChannel ? float2{1.0F, 1.0F}
                                         : float2{fast_exp2(-fabsf(later - earlier.x)),
                                                  fast_exp2(-fabsf(later - earlier.y))};
        decayed.pair[i] = t.pair[i] * decay;
        record.t[index].word[i][lane_index()] = Element::pack(decayed.pair[i]);
        record.p[index].word[i][lane_index()] = Element::pack(p.pair[i] * decay);
    }
    if (column == row || segment.may_reflect) {
        StoredBlock &remainder =
            column == row ? record.t_remainder[row] : segment.remainders[number].t[index - row];
        DF_UNROLL
        for (int i = 0; i < 4; i++) {
            remainder.word[i][lane_index()] =
                Element::pack(decayed.pair[i] - Element::unpack(Element::pack(decayed.pair[i])));
        }
    }
}

// A warp solves X (I + L B) = Y for one row of blocks, from right to left. Y = I gives T, and
// Y = lower(Q K^T) B gives P. The sums leave out B, which goes with the diagonal inverse.
template <bool kPerChannel, class Element, class Operand>
DF_KERNEL_FN void solve_row_with(const Segment &segment, int number, Inverses &inverses,
                                 const ChunkGates &gates, Dots &dots, int row) {
    // Entry i belongs to the block i places left of the diagonal.
    Sums t_sums[kChunkBlocks] = {};
    Sums p_sums[kChunkBlocks];
    DF_UNROLL
    for (int i = 0; i < kChunkBlocks; i++) {
        p_sums[i] = dots.query_key[triangle_index(row, df_max(row - i, 0))].get();
    }
    DF_UNROLL
    for (int step = 0; step < kChunkBlocks; step++) {
        const int column = row - step;
        Sums transposed;
        Sums t = {};
        Sums p = {};
        DF_UNROLL
        for (int i = 0; i < 4; i++) {
            transposed.pair[i] =
                inverses[column].transposed_quarter(i) * column_factors(gates.beta, column, i);
            if (step == 0) {
                t.pair[i] = inverses[column].quarter(i);
            }
        }
        const auto inverse = to_operand<Operand>(transposed);
        multiply_add(p, to_operand<Operand>(p_sums[step]), inverse);
        if (step > 0) {
            multiply_add(t, to_operand<Operand>(t_sums[step]), inverse);
        }
        write_blocks<kPerChannel, Element>(segment, number, gates, row, row - step, t, p);
        if (column == 0) {
            return;
        }
        const auto solved_t = to_operand<Operand>(t);
        const auto solved_p = to_operand<Operand>(p);
        DF_UNROLL
        for (int i = step + 1; i < kChunkBlocks; i++) {
            if (i <= row) {
                const auto dot =
                    dots.minus_key_key<Operand>(triangle_index(column - 1, row - i)).get();
                multiply_add(t_sums[i], solved_t, dot);
                multiply_add(p_sums[i], solved_p, dot);
            }
        }
    }
}

template <bool kPerChannel, class Element>
DF_KERNEL_FN void solve_row(const Segment &segment, int number, Inverses &inverses,
                            const ChunkGates &gates, Dots &dots, int row) {
    with_operand_type<Element>(segment, [&](auto type) {
        solve_row_with<kPerChannel, Element, decltype(type)>(segment, number, inverses, gates, dots,
                                                             row);
    });
}

} // namespace df::chunked
