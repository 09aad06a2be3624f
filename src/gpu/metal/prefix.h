// What the kernels in src/gpu need from Metal. cuda/prefix.cuh says what each name means.
#pragma once

// Safe math alone still fuses a * b + c.
#pragma METAL fp math_mode(safe)
#pragma METAL fp contract(off)

#include <metal_stdlib>

#define DF_INLINE static inline __attribute__((always_inline, unused))
#define DF_KERNEL_FN inline __attribute__((always_inline))
#define DF_GLOBAL device
#define DF_SHARED threadgroup
#define DF_LOCAL thread
#define DF_UNROLL _Pragma("clang loop unroll(full)")
#define DF_NO_UNROLL _Pragma("clang loop unroll(disable)")
#define DF_UNROLL_BY_4
#define DF_RARELY(condition) (condition)

typedef float vf;

DF_INLINE float f32_fma(float a, float b, float c) { return metal::fma(a, b, c); }
DF_INLINE float f32_divide(float a, float b) { return metal::precise::divide(a, b); }
DF_INLINE float f32_sqrt(float x) { return metal::precise::sqrt(x); }

DF_INLINE float vf_splat(float x) { return x; }
DF_INLINE float vf_add(float a, float b) { return a + b; }
DF_INLINE float vf_sub(float a, float b) { return a - b; }
DF_INLINE float vf_mul(float a, float b) { return a * b; }
DF_INLINE float vf_fma(float a, float b, float c) { return f32_fma(a, b, c); }
DF_INLINE float vf_negate(float x) { return -x; }
DF_INLINE float vf_reciprocal(float x) { return f32_divide(1.0F, x); }
// Metal's max and min would drop a NaN.
DF_INLINE float vf_at_least(float x, float bound) { return x < bound ? bound : x; }
DF_INLINE float vf_at_most(float x, float bound) { return x > bound ? bound : x; }
DF_INLINE float vf_low_bits_as_exponent(float x) {
    return as_type<float>(as_type<uint32_t>(x) << 23);
}

DF_INLINE float f32_from_bits(uint32_t bits) { return as_type<float>(bits); }
DF_INLINE uint32_t f32_bits(float x) { return as_type<uint32_t>(x); }

namespace df {

DF_KERNEL_FN float4 make_float4(float x, float y, float z, float w) { return float4{x, y, z, w}; }

DF_KERNEL_FN float f32_from_f16(uint16_t bits) { return float(as_type<half>(bits)); }
DF_KERNEL_FN uint16_t f16_from_f32(float x) { return as_type<uint16_t>(half(x)); }

// In integers, because the type bfloat needs Metal 3.1.
DF_KERNEL_FN uint16_t bf16_from_f32(float x) {
    const uint32_t bits = f32_bits(x);
    const uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return uint16_t((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFF : rounded);
}

DF_KERNEL_FN uint32_t bf16_pair_from_f32(float low, float high) {
    return uint32_t(bf16_from_f32(low)) | uint32_t(bf16_from_f32(high)) << 16;
}

DF_KERNEL_FN uint32_t f16_pair_from_f32(float low, float high) {
    return uint32_t(f16_from_f32(low)) | uint32_t(f16_from_f32(high)) << 16;
}

DF_KERNEL_FN uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t choices) {
    uint32_t word = 0;
    for (int i = 0; i < 4; i++) {
        const uint32_t choice = choices >> (4 * i) & 7;
        word |= ((choice < 4 ? low : high) >> (8 * (choice % 4)) & 255) << (8 * i);
    }
    return word;
}

DF_KERNEL_FN float larger_magnitude(float largest, float x) {
    const uint32_t bits = f32_bits(x) & 0x7FFFFFFF;
    return bits > f32_bits(largest) ? f32_from_bits(bits) : largest;
}

DF_KERNEL_FN uint32_t add_magnitude(uint32_t sum, int x) { return sum + uint32_t(x < 0 ? -x : x); }
DF_KERNEL_FN float f32_from_int16(uint32_t word, int i) { return float(int16_t(word >> (16 * i))); }
DF_KERNEL_FN float f32_from_int8(uint32_t word, int i) { return float(int8_t(word >> (8 * i))); }

template <class T> DF_KERNEL_FN device T *kept(device T *address) { return address; }
DF_KERNEL_FN int kept(int x) { return x; }
DF_KERNEL_FN threadgroup float *kept_shared(threadgroup float *address) { return address; }

// A warp is a simdgroup, which has 32 lanes on every Apple GPU.

DF_KERNEL_FN float shuffle_xor(float x, int mask) {
    return metal::simd_shuffle_xor(x, uint16_t(mask));
}

DF_KERNEL_FN float shuffle_from(float x, int lane) {
    return metal::simd_shuffle(x, uint16_t(lane));
}

DF_KERNEL_FN uint32_t warp_max(uint32_t x) { return metal::simd_max(x); }
DF_KERNEL_FN void warp_barrier() { metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup); }
DF_KERNEL_FN int warp_uniform(int x) { return metal::simd_broadcast_first(x); }

// What the integer tensor cores do, through shuffles. cuda/ptx/integer_mma.cuh has the layout.
template <bool IS_SIGNED>
DF_KERNEL_FN void add_byte_products(thread const uint32_t (&a)[4], thread const uint32_t *b,
                                    int lane, thread int (&sums)[4]) {
    for (int part = 0; part < 8; part++) {
        uint32_t rows[2];
        uint32_t columns[2];
        for (int i = 0; i < 2; i++) {
            rows[i] = metal::simd_shuffle(a[part / 4 * 2 + i], uint16_t(lane / 4 * 4 + part % 4));
            columns[i] =
                metal::simd_shuffle(b[part / 4], uint16_t((lane % 4 * 2 + i) * 4 + part % 4));
        }
        for (int i = 0; i < 16; i++) {
            const uint32_t x = rows[i / 8] >> (8 * (i % 4));
            sums[i / 4] += (IS_SIGNED ? int(int8_t(x)) : int(x & 255)) *
                           int(int8_t(columns[i / 4 % 2] >> (8 * (i % 4))));
        }
    }
}

// A block is a threadgroup. Kernels also rely on the barrier to order their use of device memory.
DF_KERNEL_FN void block_barrier() {
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup | metal::mem_flags::mem_device);
}

// A threadgroup has no vote.
DF_KERNEL_FN bool may_hold_in_block(bool) { return true; }

DF_KERNEL_FN float4 load_streaming(device const float *from) {
    return *reinterpret_cast<device const float4 *>(from);
}

DF_KERNEL_FN void store_streaming(device float *to, float4 quad) {
    *reinterpret_cast<device float4 *>(to) = quad;
}

DF_KERNEL_FN void load_bits_if(bool condition, device const void *from, int bytes,
                               thread uint32_t &bits) {
    if (condition) {
        bits = bytes == 4 ? *static_cast<device const uint32_t *>(from)
                          : uint32_t(*static_cast<device const uint16_t *>(from));
    }
}

DF_KERNEL_FN void load_four_if(bool condition, device const void *from, int bytes,
                               thread uint32_t *words) {
    for (int i = 0; condition && i < bytes; i++) {
        words[i] = static_cast<device const uint32_t *>(from)[i];
    }
}

DF_KERNEL_FN void store_bits_if(bool condition, device void *to, int bytes, uint32_t bits) {
    if (condition && bytes == 4) {
        *static_cast<device uint32_t *>(to) = bits;
    } else if (condition) {
        *static_cast<device uint16_t *>(to) = uint16_t(bits);
    }
}

DF_KERNEL_FN void store_global_if(bool condition, device float *to, float x) {
    if (condition) {
        *to = x;
    }
}

DF_KERNEL_FN void store_shared_if(bool condition, threadgroup float *to, float x) {
    if (condition) {
        *to = x;
    }
}

// Metal has no asynchronous copies.
DF_KERNEL_FN void start_copy_16(threadgroup float *to, device const float *from) {
    *reinterpret_cast<threadgroup float4 *>(to) = load_streaming(from);
}

DF_KERNEL_FN void start_copy_4(threadgroup float *to, device const float *from) { *to = *from; }
DF_KERNEL_FN void wait_for_copies() {}

// Nor has it prefetch hints, dependent launch or clusters. The plan asks for none of the last two.

DF_KERNEL_FN void prefetch(device const void *) {}
DF_KERNEL_FN void prefetch_range(device const void *, int, int) {}
DF_KERNEL_FN int32_t peek(device const int32_t *word) { return *word; }
DF_KERNEL_FN bool is_elected() { return false; }
DF_KERNEL_FN void wait_for_earlier_kernels() {}
DF_KERNEL_FN void wait_after_setup() {}
DF_KERNEL_FN void let_later_kernels_start() {}
DF_KERNEL_FN void cluster_check_in() {}
DF_KERNEL_FN void cluster_wait() {}
DF_KERNEL_FN void wait_for_phase(threadgroup float *, uint32_t) {}

DF_KERNEL_FN void init_transaction_barrier(threadgroup float *) {}
DF_KERNEL_FN void arrive_expect_bytes(threadgroup float *, int) {}
DF_KERNEL_FN void send_to_block_if(bool, threadgroup const float *, threadgroup float *, int) {}
DF_KERNEL_FN void wait_for_cluster_bytes(threadgroup float *) {}
DF_KERNEL_FN void start_bulk_load(threadgroup float *, device const float *, int,
                                  threadgroup float *) {}
DF_KERNEL_FN void start_streaming_bulk_load(threadgroup float *, device const float *, int,
                                            threadgroup float *) {}
DF_KERNEL_FN void publish_to_bulk_copies() {}
DF_KERNEL_FN void start_bulk_store(device float *, threadgroup const float *, int, bool) {}
DF_KERNEL_FN void wait_for_bulk_stores_to_read() {}

} // namespace df
