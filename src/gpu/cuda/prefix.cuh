// What the kernels in src/gpu need from CUDA: the names here, and some from ptx/. Another GPU
// language gives the same ones. Include it first. It needs -fmad=false and -ftz=true.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "gpu/cuda/ptx/arithmetic.cuh"
#include "gpu/cuda/ptx/async_copy.cuh"
#include "gpu/cuda/ptx/integer_mma.cuh"
#include "gpu/cuda/ptx/mbarrier.cuh"
#include "gpu/cuda/ptx/memory.cuh"
#include "gpu/cuda/ptx/pdl.cuh"
#include "gpu/cuda/ptx/registers.cuh"
#include "gpu/cuda/ptx/sync.cuh"
#include "gpu/cuda/ptx/tma.cuh"

#define DF_GLOBAL // points into the caller's tensors
#define DF_SHARED // points into a block's shared memory
#define DF_LOCAL  // points at a thread's own variables

// The arithmetic that maths.h is written on. Each is one correctly rounded operation.

using vf = float;

DF_INLINE float vf_splat(float x) { return x; }
DF_INLINE float vf_add(float a, float b) { return a + b; }
DF_INLINE float vf_sub(float a, float b) { return a - b; }
DF_INLINE float vf_mul(float a, float b) { return a * b; }
DF_INLINE float vf_fma(float a, float b, float c) { return fmaf(a, b, c); }
DF_INLINE float vf_negate(float x) { return -x; }
DF_INLINE float f32_fma(float a, float b, float c) { return fmaf(a, b, c); }
DF_INLINE float f32_divide(float a, float b) { return a / b; }
DF_INLINE float f32_sqrt(float x) { return sqrtf(x); }

DF_INLINE float vf_at_least(float x, float bound) { return df::max_or_nan(x, bound); }
DF_INLINE float vf_at_most(float x, float bound) { return df::min_or_nan(x, bound); }
DF_INLINE float vf_low_bits_as_exponent(float x) { return df::shift_into_exponent(x); }

// For x in [1, 2^126). These are the instructions of rcp.rn without its branch for other x.
DF_INLINE float vf_reciprocal(float x) {
    const float estimate = df::fast_reciprocal(x);
    return fmaf(estimate, fmaf(-x, estimate, 1.0F), estimate);
}

DF_INLINE float f32_from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

DF_INLINE uint32_t f32_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

namespace df {

DF_KERNEL_FN float f32_from_f16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
DF_KERNEL_FN uint16_t f16_from_f32(float x) { return __half_as_ushort(__float2half_rn(x)); }
DF_KERNEL_FN uint16_t bf16_from_f32(float x) {
    return __bfloat16_as_ushort(__float2bfloat16_rn(x));
}

// Byte i of the result is the byte of `low` and `high` that hexadecimal digit i of `choices` names.
DF_KERNEL_FN uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t choices) {
    return __byte_perm(low, high, choices);
}

DF_KERNEL_FN uint32_t add_magnitude(uint32_t sum, int x) { return __sad(x, 0, sum); }

#define DF_RARELY(condition) __builtin_expect(bool(condition), 0)

// Warps

DF_KERNEL_FN float shuffle_xor(float x, int mask) { return __shfl_xor_sync(~0U, x, mask); }
DF_KERNEL_FN float shuffle_from(float x, int lane) { return __shfl_sync(~0U, x, lane); }
DF_KERNEL_FN uint32_t warp_max(uint32_t x) { return __reduce_max_sync(~0U, x); }
DF_KERNEL_FN void warp_barrier() { __syncwarp(); }
// Tells the compiler that every lane has the same x.
DF_KERNEL_FN int warp_uniform(int x) { return __shfl_sync(~0U, x, 0); }

// Blocks and memory

DF_KERNEL_FN void block_barrier() { __syncthreads(); }

// By the block. False only if the condition holds for none of its threads.
DF_KERNEL_FN bool may_hold_in_block(bool condition) {
    return warp_uniform(__syncthreads_or(condition)) != 0;
}

DF_KERNEL_FN void store_global_if(bool condition, float *global, float x) {
    store_bits_if(condition, global, 4, f32_bits(x));
}

// Four floats, aligned, that nothing will read again soon.
DF_KERNEL_FN float4 load_streaming(const float *global) {
    return __ldcs(reinterpret_cast<const float4 *>(global));
}

DF_KERNEL_FN void store_streaming(float *global, float4 quad) {
    __stcs(reinterpret_cast<float4 *>(global), quad);
}

// Brings a range aligned to 16 bytes into the L2 cache, by a whole warp.
DF_KERNEL_FN void prefetch_range(const void *global, int bytes, int lane) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    if (lane == 0) {
        bulk_prefetch(global, bytes);
    }
#else
    for (int offset = lane * 64; offset < bytes; offset += 32 * 64) {
        prefetch(static_cast<const char *>(global) + offset);
    }
#endif
}

// Reads a word that an earlier kernel may still be writing, and leaves no stale copy in L1.
DF_KERNEL_FN int32_t peek(const int32_t *global) { return __ldcg(global); }

} // namespace df
