/* `vf` as two AVX2 registers. See simd.h. */
#ifndef DF_SIMD_AVX2_H
#define DF_SIMD_AVX2_H

#include <immintrin.h>

enum { VF_REGISTERS = 8 };

typedef struct vf {
    __m256 low, high;
} vf;

DF_INLINE vf vf_splat(float x) { return (vf){_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
DF_INLINE vf vf_load(const float *p) { return (vf){_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8)}; }

DF_INLINE vf vf_load_once(const float *p) {
    vf x = vf_load(p);
    __asm__("" : "+x"(x.low), "+x"(x.high));
    return x;
}

DF_INLINE void vf_store(float *p, vf x) {
    _mm256_storeu_ps(p, x.low);
    _mm256_storeu_ps(p + 8, x.high);
}

DF_INLINE vf vf_add(vf a, vf b) { return (vf){a.low + b.low, a.high + b.high}; }
DF_INLINE vf vf_sub(vf a, vf b) { return (vf){a.low - b.low, a.high - b.high}; }
DF_INLINE vf vf_mul(vf a, vf b) { return (vf){a.low * b.low, a.high * b.high}; }
DF_INLINE vf vf_negate(vf x) { return (vf){-x.low, -x.high}; }
DF_INLINE vf vf_reciprocal(vf x) { return (vf){1.0F / x.low, 1.0F / x.high}; }

DF_INLINE vf vf_fma(vf a, vf b, vf c) {
    return (vf){_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

/* max and min give their second operand if either is NaN. */
DF_INLINE vf vf_at_least(vf x, vf bound) {
    return (vf){_mm256_max_ps(bound.low, x.low), _mm256_max_ps(bound.high, x.high)};
}

DF_INLINE vf vf_at_most(vf x, vf bound) {
    return (vf){_mm256_min_ps(bound.low, x.low), _mm256_min_ps(bound.high, x.high)};
}

DF_INLINE __m256 shift_left(__m256i bits, int count) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(bits, count));
}

DF_INLINE vf vf_low_bits_as_exponent(vf x) {
    return (vf){shift_left(_mm256_castps_si256(x.low), 23),
                shift_left(_mm256_castps_si256(x.high), 23)};
}

DF_INLINE __m128i load_halves(const uint16_t *p) { return _mm_loadu_si128((const __m128i *)p); }

/* The broadcast is part of the load, which leaves one shuffle. */
DF_INLINE __m256 load_bf16_eight(const uint16_t *p) {
    const __m256i to_upper_halves =
        _mm256_setr_epi32(0x01008080, 0x03028080, 0x05048080, 0x07068080, 0x09088080, 0x0B0A8080,
                          0x0D0C8080, 0x0F0E8080);
    return _mm256_castsi256_ps(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_halves(p)), to_upper_halves));
}

DF_INLINE vf vf_load_bf16(const uint16_t *p) {
    return (vf){load_bf16_eight(p), load_bf16_eight(p + 8)};
}

DF_INLINE vf vf_load_f16(const uint16_t *p) {
    return (vf){_mm256_cvtph_ps(load_halves(p)), _mm256_cvtph_ps(load_halves(p + 8))};
}

DF_INLINE __m256 with_bf16_nan(__m256 x) {
    const __m256 nan = _mm256_castsi256_ps(_mm256_set1_epi32(0x7FFF0000));
    return _mm256_blendv_ps(x, nan, _mm256_cmp_ps(x, x, _CMP_UNORD_Q));
}

/* Each lane gets a's bf16 in its lower half, and b's in its upper. */
DF_INLINE __m256i round_to_bf16(__m256 a, __m256 b) {
    if (__builtin_expect(_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)), 0)) {
        a = with_bf16_nan(a);
        b = with_bf16_nan(b);
    }
    const __m256i a_bits = _mm256_castps_si256(a);
    const __m256i b_bits = _mm256_castps_si256(b);
    const __m256i kept = _mm256_blend_epi16(_mm256_srli_epi32(a_bits, 16), b_bits, 0xAA);
    const __m256i dropped = _mm256_blend_epi16(a_bits, _mm256_slli_epi32(b_bits, 16), 0xAA);
    /* Taking one from what an even value drops keeps its tie from carrying. */
    const __m256i is_even = _mm256_andnot_si256(kept, _mm256_set1_epi16(1));
    return _mm256_add_epi16(kept, _mm256_srli_epi16(_mm256_subs_epu16(dropped, is_even), 15));
}

DF_INLINE void vf_store_bf16(uint16_t *p, vf x) {
    const __m256i lower_halves_first = _mm256_broadcastsi128_si256(
        _mm_setr_epi16(0x0100, 0x0504, 0x0908, 0x0D0C, 0x0302, 0x0706, 0x0B0A, 0x0F0E));
    const __m256i packed = _mm256_shuffle_epi8(round_to_bf16(x.low, x.high), lower_halves_first);
    _mm256_storeu_si256((__m256i *)p, _mm256_permute4x64_epi64(packed, 0xD8));
}

DF_INLINE void vf_load_bf16_pairs(const uint16_t *p, vf x[2]) {
    const vf pairs = vf_load_once((const float *)p);
    const __m256 upper = _mm256_castsi256_ps(_mm256_set1_epi32(~0xFFFF));
    x[0] = (vf){shift_left(_mm256_castps_si256(pairs.low), 16),
                shift_left(_mm256_castps_si256(pairs.high), 16)};
    x[1] = (vf){_mm256_and_ps(pairs.low, upper), _mm256_and_ps(pairs.high, upper)};
}

DF_INLINE void vf_store_bf16_pairs(uint16_t *p, const vf x[2]) {
    _mm256_storeu_si256((__m256i *)p, round_to_bf16(x[0].low, x[1].low));
    _mm256_storeu_si256((__m256i *)p + 1, round_to_bf16(x[0].high, x[1].high));
}

DF_INLINE void vf_store_f16(uint16_t *p, vf x) {
    _mm_storeu_si128((__m128i *)p, _mm256_cvtps_ph(x.low, _MM_FROUND_TO_NEAREST_INT));
    _mm_storeu_si128((__m128i *)(p + 8), _mm256_cvtps_ph(x.high, _MM_FROUND_TO_NEAREST_INT));
}

/* Within each 128 bits: the two pair sums of a, then those of b. */
DF_INLINE __m256 add_pairs(__m256 a, __m256 b) {
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xDD);
}

DF_INLINE float vf_sum(vf x) {
    const __m256 pairs = add_pairs(x.low, x.high);
    const __m256 quads = add_pairs(pairs, pairs);
    const __m128 halves = _mm256_castps256_ps128(quads) + _mm256_extractf128_ps(quads, 1);
    return halves[0] + halves[1];
}

/* The sum of both 128-bit halves of a, then that of b. */
DF_INLINE __m256 add_halves(__m256 a, __m256 b) {
    return _mm256_blend_ps(a, b, 0xF0) + _mm256_permute2f128_ps(a, b, 0x21);
}

DF_INLINE __m256 sum_eight(const vf *v) {
    __m256 low[2];
    __m256 high[2];
    for (int i = 0; i < 2; i++, v += 4) {
        low[i] = add_pairs(add_pairs(v[0].low, v[1].low), add_pairs(v[2].low, v[3].low));
        high[i] = add_pairs(add_pairs(v[0].high, v[1].high), add_pairs(v[2].high, v[3].high));
    }
    return add_halves(low[0], low[1]) + add_halves(high[0], high[1]);
}

DF_INLINE vf vf_sum_each(const vf *vectors) {
    return (vf){sum_eight(vectors), sum_eight(vectors + 8)};
}

/* Transposes 4 x 4 within each 128 bits. */
DF_INLINE void transpose_quads(__m256 x[4]) {
    const __m256 a = _mm256_unpacklo_ps(x[0], x[1]);
    const __m256 b = _mm256_unpackhi_ps(x[0], x[1]);
    const __m256 c = _mm256_unpacklo_ps(x[2], x[3]);
    const __m256 d = _mm256_unpackhi_ps(x[2], x[3]);
    x[0] = _mm256_shuffle_ps(a, c, 0x44);
    x[1] = _mm256_shuffle_ps(a, c, 0xEE);
    x[2] = _mm256_shuffle_ps(b, d, 0x44);
    x[3] = _mm256_shuffle_ps(b, d, 0xEE);
}

DF_INLINE void vf_load_columns(const float *p, int64_t stride, vf columns[4]) {
    __m256 low[4];
    __m256 high[4];
    for (int i = 0; i < 4; i++) {
        low[i] = _mm256_loadu2_m128(p + (i + 4) * stride, p + i * stride);
        high[i] = _mm256_loadu2_m128(p + (i + 12) * stride, p + (i + 8) * stride);
    }
    transpose_quads(low);
    transpose_quads(high);
    for (int i = 0; i < 4; i++) {
        columns[i] = (vf){low[i], high[i]};
    }
}

DF_INLINE void vf_store_columns(float *p, int64_t stride, const vf columns[4]) {
    __m256 low[4] = {columns[0].low, columns[1].low, columns[2].low, columns[3].low};
    __m256 high[4] = {columns[0].high, columns[1].high, columns[2].high, columns[3].high};
    transpose_quads(low);
    transpose_quads(high);
    for (int i = 0; i < 4; i++) {
        _mm256_storeu2_m128(p + (i + 4) * stride, p + i * stride, low[i]);
        _mm256_storeu2_m128(p + (i + 12) * stride, p + (i + 8) * stride, high[i]);
    }
}

#endif
