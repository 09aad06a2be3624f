/* `vf` as one AVX-512 register. See simd.h. */
#ifndef DF_SIMD_AVX512_H
#define DF_SIMD_AVX512_H

#include <immintrin.h>

enum { VF_REGISTERS = 32 };

typedef __m512 vf;

DF_INLINE vf vf_splat(float x) { return _mm512_set1_ps(x); }
DF_INLINE vf vf_load(const float *p) { return _mm512_loadu_ps(p); }
DF_INLINE vf vf_load_once(const float *p) { return vf_load(p); }
DF_INLINE void vf_store(float *p, vf x) { _mm512_storeu_ps(p, x); }
DF_INLINE vf vf_add(vf a, vf b) { return a + b; }
DF_INLINE vf vf_sub(vf a, vf b) { return a - b; }
DF_INLINE vf vf_mul(vf a, vf b) { return a * b; }
DF_INLINE vf vf_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
DF_INLINE vf vf_negate(vf x) { return -x; }
DF_INLINE vf vf_reciprocal(vf x) { return 1.0F / x; }

/* max and min give their second operand if either is NaN. */
DF_INLINE vf vf_at_least(vf x, vf bound) { return _mm512_max_ps(bound, x); }
DF_INLINE vf vf_at_most(vf x, vf bound) { return _mm512_min_ps(bound, x); }

DF_INLINE vf vf_low_bits_as_exponent(vf x) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), 23));
}

DF_INLINE vf vf_load_bf16(const uint16_t *p) {
    const __m512i wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)p));
    return _mm512_castsi512_ps(_mm512_slli_epi32(wide, 16));
}

DF_INLINE vf vf_load_f16(const uint16_t *p) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)p));
}

/* Rounds the upper 16 bits of each lane, and leaves noise in the lower. */
DF_INLINE __m512i round_to_bf16(vf x) {
    const __m512i bits = _mm512_castps_si512(x);
    const __mmask16 is_number = _mm512_cmp_ps_mask(x, x, _CMP_ORD_Q);
    const __mmask16 is_odd =
        _mm512_mask_test_epi32_mask(is_number, bits, _mm512_set1_epi32(1 << 16));
    const __m512i rounded = _mm512_mask_add_epi32(_mm512_set1_epi32(0x7FFF0000), is_number, bits,
                                                  _mm512_set1_epi32(0x7FFF));
    return _mm512_mask_add_epi32(rounded, is_odd, rounded, _mm512_set1_epi32(1));
}

DF_INLINE void vf_store_bf16(uint16_t *p, vf x) {
    _mm256_storeu_si256((__m256i *)p,
                        _mm512_cvtepi32_epi16(_mm512_srli_epi32(round_to_bf16(x), 16)));
}

DF_INLINE void vf_load_bf16_pairs(const uint16_t *p, vf x[2]) {
    const __m512i pairs = _mm512_loadu_si512(p);
    x[0] = _mm512_castsi512_ps(_mm512_slli_epi32(pairs, 16));
    x[1] = _mm512_castsi512_ps(pairs & _mm512_set1_epi32(~0xFFFF));
}

DF_INLINE void vf_store_bf16_pairs(uint16_t *p, const vf x[2]) {
    _mm512_storeu_si512(p, _mm512_srli_epi32(round_to_bf16(x[0]), 16) |
                               (round_to_bf16(x[1]) & _mm512_set1_epi32(~0xFFFF)));
}

DF_INLINE void vf_store_f16(uint16_t *p, vf x) {
    _mm256_storeu_si256((__m256i *)p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

/* Within each 128 bits: the two pair sums of a, then those of b. */
DF_INLINE vf add_pairs(vf a, vf b) {
    return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xDD);
}

/* The same with 128-bit quads for elements. */
DF_INLINE vf add_quad_pairs(vf a, vf b) {
    return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xDD);
}

DF_INLINE float vf_sum(vf x) {
    x = add_pairs(x, x);
    x = add_pairs(x, x);
    x = add_quad_pairs(x, x);
    return add_quad_pairs(x, x)[0];
}

DF_INLINE vf vf_sum_each(const vf *vectors) {
    vf quads[4];
    for (int i = 0; i < 4; i++, vectors += 4) {
        quads[i] = add_pairs(add_pairs(vectors[0], vectors[1]), add_pairs(vectors[2], vectors[3]));
    }
    return add_quad_pairs(add_quad_pairs(quads[0], quads[1]), add_quad_pairs(quads[2], quads[3]));
}

/* Transposes 4 x 4 within each 128 bits. */
DF_INLINE void transpose_quads(const vf in[4], vf out[4]) {
    const vf a = _mm512_unpacklo_ps(in[0], in[1]);
    const vf b = _mm512_unpackhi_ps(in[0], in[1]);
    const vf c = _mm512_unpacklo_ps(in[2], in[3]);
    const vf d = _mm512_unpackhi_ps(in[2], in[3]);
    out[0] = _mm512_shuffle_ps(a, c, 0x44);
    out[1] = _mm512_shuffle_ps(a, c, 0xEE);
    out[2] = _mm512_shuffle_ps(b, d, 0x44);
    out[3] = _mm512_shuffle_ps(b, d, 0xEE);
}

DF_INLINE void vf_load_columns(const float *p, int64_t stride, vf columns[4]) {
    vf rows[4];
    for (int i = 0; i < 4; i++, p += stride) {
        vf x = _mm512_broadcast_f32x4(_mm_loadu_ps(p));
        x = _mm512_mask_broadcast_f32x4(x, 0x00F0, _mm_loadu_ps(p + 4 * stride));
        x = _mm512_mask_broadcast_f32x4(x, 0x0F00, _mm_loadu_ps(p + 8 * stride));
        rows[i] = _mm512_mask_broadcast_f32x4(x, 0xF000, _mm_loadu_ps(p + 12 * stride));
    }
    transpose_quads(rows, columns);
}

DF_INLINE void vf_store_columns(float *p, int64_t stride, const vf columns[4]) {
    vf rows[4];
    transpose_quads(columns, rows);
    for (int i = 0; i < 4; i++, p += stride) {
        _mm_storeu_ps(p, _mm512_castps512_ps128(rows[i]));
        _mm_storeu_ps(p + 4 * stride, _mm512_extractf32x4_ps(rows[i], 1));
        _mm_storeu_ps(p + 8 * stride, _mm512_extractf32x4_ps(rows[i], 2));
        _mm_storeu_ps(p + 12 * stride, _mm512_extractf32x4_ps(rows[i], 3));
    }
}

#endif
