// A warp's 16 x 16 matrices in registers, and their products. ptx/mma.cuh has the layout.
#pragma once

#include "gpu/cuda/prefix.cuh"

#include <type_traits>

#include "gpu/cuda/ptx/mma.cuh"
#include "gpu/elements.h"

namespace df::tile {

constexpr int kBlock = 16;

struct Bf16 {
    static constexpr int kType = DF_TYPE_BF16;
    static DF_KERNEL_FN uint32_t pack(float2 pair) { return bf16_pair_from_f32(pair.x, pair.y); }
    static DF_KERNEL_FN float2 unpack(uint32_t word) {
        return {f32_from_bits(word << 16), f32_from_bits(word & 0xFFFF0000U)};
    }
};

struct F16 {
    static constexpr int kType = DF_TYPE_F16;
    static DF_KERNEL_FN uint32_t pack(float2 pair) { return f16_pair_from_f32(pair.x, pair.y); }
    static DF_KERNEL_FN float2 unpack(uint32_t word) {
        return {f32_from_f16(word & 0xFFFFU), f32_from_f16(word >> 16)};
    }
};

DF_KERNEL_FN float2 operator*(float2 a, float2 b) { return {a.x * b.x, a.y * b.y}; }
DF_KERNEL_FN float2 operator*(float2 a, float b) { return {a.x * b, a.y * b}; }
DF_KERNEL_FN float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
DF_KERNEL_FN float2 operator-(float2 a, float2 b) { return {a.x - b.x, a.y - b.y}; }

DF_KERNEL_FN int lane_index() { return static_cast<int>(threadIdx.x % 32); }
DF_KERNEL_FN int row_of_quarter(int quarter) { return lane_index() / 4 + 8 * (quarter % 2); }
DF_KERNEL_FN int column_of_quarter(int quarter) {
    return 2 * (lane_index() % 4) + 8 * (quarter / 2);
}

template <class Element> DF_KERNEL_FN Fragment pack(const Sums &sums) {
    return {{Element::pack(sums.pair[0]), Element::pack(sums.pair[1]), Element::pack(sums.pair[2]),
             Element::pack(sums.pair[3])}};
}

// kHasStmatrix needs sm_90.
template <bool kHasStmatrix> DF_KERNEL_FN void store_transposed(uint32_t address, Fragment f) {
    if constexpr (kHasStmatrix) {
        store_matrices_transposed(address, f);
    } else {
        warp_barrier(); // like stmatrix, so other lanes have read what this one overwrites
        DF_UNROLL
        for (int i = 0; i < 4; i++) {
            const uint32_t row = __shfl_sync(~0U, address, 8 * i + lane_index() / 4);
            f.word[i] = transpose_quarter(f.word[i]);
            store_shared_word(row + 4 * (lane_index() % 4), f.word[i]);
        }
    }
}

// sums += a b^T
template <class Element>
DF_KERNEL_FN void multiply_add(Sums &sums, const Fragment &a, const Fragment &b) {
    DF_UNROLL
    for (int half = 0; half < 2; half++) {
        float2 &upper = sums.pair[offset32(half, 2)];
        float2 &lower = sums.pair[2 * half + 1];
        mma_16_bit<std::is_same_v<Element, Bf16>>(upper, lower, a,
                                                  {b.word[half], b.word[half + 2]});
    }
}

// An f32 matrix as the sum of two bf16 ones: 16 bits of precision with the range of f32.
struct alignas(16) SplitFragment {
    Fragment high, low;
};

DF_KERNEL_FN SplitFragment split(const Sums &sums) {
    SplitFragment parts;
    parts.high = pack<Bf16>(sums);
    DF_UNROLL
    for (int i = 0; i < 4; i++) {
        parts.low.word[i] = Bf16::pack(sums.pair[i] - Bf16::unpack(parts.high.word[i]));
    }
    return parts;
}

DF_KERNEL_FN void multiply_add(Sums &sums, const SplitFragment &a, const SplitFragment &b) {
    multiply_add<Bf16>(sums, a.high, b.low);
    multiply_add<Bf16>(sums, a.low, b.high);
    multiply_add<Bf16>(sums, a.high, b.high);
}

// An f32 matrix as tf32 operands: 11 bits of precision, for a third of the work of a split.
struct alignas(16) Tf32Fragment {
    uint2 pair[4];
};

DF_KERNEL_FN Tf32Fragment to_tf32(const Sums &sums) {
    constexpr uint32_t kHalfOfLastBit = 1U << 12; // the unit drops the low 13 bits
    Tf32Fragment f;
    DF_UNROLL
    for (int i = 0; i < 4; i++) {
        f.pair[i] = {f32_bits(sums.pair[i].x) + kHalfOfLastBit,
                     f32_bits(sums.pair[i].y) + kHalfOfLastBit};
    }
    return f;
}

// The instruction takes a pair for columns c and c + 4, which is harmless as both operands agree.
DF_KERNEL_FN void multiply_add(Sums &sums, const Tf32Fragment &a, const Tf32Fragment &b) {
    DF_UNROLL
    for (int i = 0; i < 4; i++) {
        const int half = i % 2;
        const uint2 *left = a.pair + offset32(i / 2, 2);
        float2 &upper = sums.pair[offset32(half, 2)];
        float2 &lower = sums.pair[2 * half + 1];
        mma_tf32(upper, lower, {{left[0].x, left[1].x, left[0].y, left[1].y}}, b.pair[i]);
    }
}

} // namespace df::tile
