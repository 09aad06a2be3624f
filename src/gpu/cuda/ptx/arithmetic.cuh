// Scalar instructions that C++ cannot ask for.
#pragma once

#include "gpu/cuda/ptx/common.cuh"

namespace df {

// These two give NaN if either operand is one.

DF_INLINE float max_or_nan(float x, float y) {
    DF_PTX("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
}

DF_INLINE float min_or_nan(float x, float y) {
    DF_PTX("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
}

// NaN if either is. Flushing lets the magnitude be part of the one instruction.
DF_KERNEL_FN float larger_magnitude(float largest, float x) {
    asm("max.NaN.ftz.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(x)));
    return largest;
}

// Element i of a word, for an i that is known at compile time. C++ would extract it first.

DF_KERNEL_FN float f32_from_int16(uint32_t word, int i) {
    float x;
    if (i == 0) {
        asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; cvt.rn.f32.s16 %0, a; }" : "=f"(x) : "r"(word));
    } else {
        asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; cvt.rn.f32.s16 %0, b; }" : "=f"(x) : "r"(word));
    }
    return x;
}

DF_KERNEL_FN float f32_from_int8(uint32_t word, int i) {
    float x;
    asm("cvt.rn.f32.s8 %0, %1;" : "=f"(x) : "r"(word >> (8 * i)));
    return x;
}

// Shifts the bits of x left, past the mantissa.
DF_INLINE float shift_into_exponent(float x) {
    DF_PTX("shl.b32 %0, %0, 23;" : "+f"(x));
    return x;
}

DF_KERNEL_FN uint32_t bf16_pair_from_f32(float low, float high) {
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

DF_KERNEL_FN uint32_t f16_pair_from_f32(float low, float high) {
    uint32_t word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

// The special function unit's approximations.

DF_INLINE float fast_reciprocal(float x) {
    DF_PTX("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DF_KERNEL_FN float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Within 1e-5. As a sigmoid it keeps 13 bits down to -8, where that is 3e-4.
DF_KERNEL_FN float fast_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

} // namespace df
