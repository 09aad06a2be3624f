// The mix's products on Hopper with resident weights: a block loads its part of them into shared
// memory once, and multiplies it by a tile of up to 64 tokens that lies there too.
//
// A short call's time is that of the instructions which one warp runs after its PDL wait. With no
// operand in registers, many warps fit and each has few.
#pragma once

#include "gpu/cuda/residual/mix_prefill_16bit.cuh"

namespace df::residual {

constexpr int kGroupThreads = 128; // a warpgroup
constexpr int kGroupTokens = 4 * kWarpTokens;
constexpr int kTokenPanelBytes = kGroupTokens * tile::kPanelRowBytes;
static_assert(sm90::kMostResidentTokens <= kGroupTokens);

// A lane's sums of one block belong to so many adjacent rows of weights.
constexpr int kLaneRows = 4;

// Boxes of `blocks` times 16 rows, in the order that makes it so.
inline df_status encode_weights(CUtensorMap *map, df_tensor weights, int rows, int depth,
                                int blocks) {
    const int64_t row = weights.row_bytes;
    return encode_map(map, weights.data, depth,
                      {{2, row, 2},
                       {4, kLaneRows * row, 4},
                       {2, 2 * row, 2},
                       {rows / tile::kBlock, tile::kBlock * row, blocks}});
}

// Those sums, for the lane's upper token and then its lower one.
DF_KERNEL_FN Vec vec_of_block(const Sums &sums) {
    const float2(&pairs)[4] = sums.pair;
    return {{pairs[0].x, pairs[0].y, pairs[2].x, pairs[2].y, pairs[1].x, pairs[1].y, pairs[3].x,
             pairs[3].y}};
}

// Stores one token's half of such a vec.
DF_KERNEL_FN void store_half(df_tensor at, StoredVec vec, int half) {
    if (at.type == DF_TYPE_F32) {
        *reinterpret_cast<Words *>(at.data) = vec.part[half];
    } else {
        const uint32_t *words = vec.part[0].word + offset32(half, 2);
        *reinterpret_cast<uint2 *>(at.data) = {words[0], words[1]};
    }
}

// Starts sums += tokens weights^T, a panel at a time as they arrive. Weights have
// kRows rows, and `step` bytes from panel to panel.
template <class Element, int kRows, int kBlocks>
DF_KERNEL_FN void start_resident_products(Sums (&sums)[kBlocks], uint32_t tokens, uint32_t weights,
                                          int step, Mbarrier *arrived, int panels) {
    using Engine = tile::WarpgroupEngine;
    int panel = 0;
    DF_NO_UNROLL
    do {
        arrived[panel].wait(0);
        warp_barrier();
        Engine::begin(sums);
        DF_UNROLL
        for (int slice = 0; slice < kSlices; slice++) {
            tile::wgmma_from_shared<Element::kType == DF_TYPE_BF16, kRows>(
                sums, tile::PanelColumns<kGroupTokens>{tokens, slice}.descriptor(),
                tile::PanelColumns<kRows>{weights, slice}.descriptor());
        }
        Engine::commit();
        tokens += kTokenPanelBytes;
        weights += step;
    } while (++panel < panels);
}

} // namespace df::residual
