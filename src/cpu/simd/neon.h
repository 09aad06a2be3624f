/* `vf` as four NEON registers. See simd.h. */
#ifndef DF_SIMD_NEON_H
#define DF_SIMD_NEON_H

#include <arm_neon.h>

enum { VF_REGISTERS = 8 };

/* Named members, since compilers keep those in registers more surely than an array. */
typedef struct vf {
    float32x4_t a, b, c, d;
} vf;

DF_INLINE vf vf_splat(float x) {
    const float32x4_t quad = vdupq_n_f32(x);
    return (vf){quad, quad, quad, quad};
}

DF_INLINE vf vf_load(const float *p) {
    return (vf){vld1q_f32(p), vld1q_f32(p + 4), vld1q_f32(p + 8), vld1q_f32(p + 12)};
}

DF_INLINE vf vf_load_once(const float *p) { return vf_load(p); }

DF_INLINE void vf_store(float *p, vf x) {
    vst1q_f32(p, x.a);
    vst1q_f32(p + 4, x.b);
    vst1q_f32(p + 8, x.c);
    vst1q_f32(p + 12, x.d);
}

DF_INLINE vf vf_add(vf x, vf y) { return (vf){x.a + y.a, x.b + y.b, x.c + y.c, x.d + y.d}; }
DF_INLINE vf vf_sub(vf x, vf y) { return (vf){x.a - y.a, x.b - y.b, x.c - y.c, x.d - y.d}; }
DF_INLINE vf vf_mul(vf x, vf y) { return (vf){x.a * y.a, x.b * y.b, x.c * y.c, x.d * y.d}; }
DF_INLINE vf vf_negate(vf x) { return (vf){-x.a, -x.b, -x.c, -x.d}; }
DF_INLINE vf vf_reciprocal(vf x) { return (vf){1.0F / x.a, 1.0F / x.b, 1.0F / x.c, 1.0F / x.d}; }

DF_INLINE vf vf_fma(vf x, vf y, vf z) {
    return (vf){vfmaq_f32(z.a, x.a, y.a), vfmaq_f32(z.b, x.b, y.b), vfmaq_f32(z.c, x.c, y.c),
                vfmaq_f32(z.d, x.d, y.d)};
}

/* fmax and fmin give NaN if either operand is NaN. */
DF_INLINE vf vf_at_least(vf x, vf bound) {
    return (vf){vmaxq_f32(x.a, bound.a), vmaxq_f32(x.b, bound.b), vmaxq_f32(x.c, bound.c),
                vmaxq_f32(x.d, bound.d)};
}

DF_INLINE vf vf_at_most(vf x, vf bound) {
    return (vf){vminq_f32(x.a, bound.a), vminq_f32(x.b, bound.b), vminq_f32(x.c, bound.c),
                vminq_f32(x.d, bound.d)};
}

DF_INLINE float32x4_t shift_to_exponent(float32x4_t x) {
    return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x), 23));
}

DF_INLINE vf vf_low_bits_as_exponent(vf x) {
    return (vf){shift_to_exponent(x.a), shift_to_exponent(x.b), shift_to_exponent(x.c),
                shift_to_exponent(x.d)};
}

DF_INLINE vf widen_bf16(uint16x8_t first, uint16x8_t second) {
    return (vf){vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(first), 16)),
                vreinterpretq_f32_u32(vshll_high_n_u16(first, 16)),
                vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(second), 16)),
                vreinterpretq_f32_u32(vshll_high_n_u16(second, 16))};
}

DF_INLINE vf vf_load_bf16(const uint16_t *p) { return widen_bf16(vld1q_u16(p), vld1q_u16(p + 8)); }

DF_INLINE float32x4_t load_f16_quad(const uint16_t *p) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p)));
}

DF_INLINE vf vf_load_f16(const uint16_t *p) {
    return (vf){load_f16_quad(p), load_f16_quad(p + 4), load_f16_quad(p + 8),
                load_f16_quad(p + 12)};
}

DF_INLINE uint16x4_t round_to_bf16(float32x4_t x) {
    const uint32x4_t bits = vreinterpretq_u32_f32(x);
    const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    const uint16x4_t rounded = vaddhn_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7FFF)));
    const uint16x4_t is_number = vmovn_u32(vceqq_f32(x, x));
    return vbsl_u16(is_number, rounded, vdup_n_u16(0x7FFF));
}

DF_INLINE uint16x8_t round_two(float32x4_t x, float32x4_t y) {
    return vcombine_u16(round_to_bf16(x), round_to_bf16(y));
}

DF_INLINE void vf_store_bf16(uint16_t *p, vf x) {
    vst1q_u16(p, round_two(x.a, x.b));
    vst1q_u16(p + 8, round_two(x.c, x.d));
}

DF_INLINE void vf_load_bf16_pairs(const uint16_t *p, vf x[2]) {
    const uint16x8x2_t first = vld2q_u16(p);
    const uint16x8x2_t second = vld2q_u16(p + 16);
    x[0] = widen_bf16(first.val[0], second.val[0]);
    x[1] = widen_bf16(first.val[1], second.val[1]);
}

DF_INLINE void vf_store_bf16_pairs(uint16_t *p, const vf x[2]) {
    const uint16x8x2_t first = {{round_two(x[0].a, x[0].b), round_two(x[1].a, x[1].b)}};
    const uint16x8x2_t second = {{round_two(x[0].c, x[0].d), round_two(x[1].c, x[1].d)}};
    vst2q_u16(p, first);
    vst2q_u16(p + 16, second);
}

DF_INLINE void vf_store_f16(uint16_t *p, vf x) {
    vst1q_u16(p, vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(x.a), x.b)));
    vst1q_u16(p + 8, vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(x.c), x.d)));
}

/* Two levels of the tree: lane i is the sum of quad i. */
DF_INLINE float32x4_t sum_quads(vf x) {
    return vpaddq_f32(vpaddq_f32(x.a, x.b), vpaddq_f32(x.c, x.d));
}

DF_INLINE float vf_sum(vf x) {
    const float32x4_t quads = sum_quads(x);
    return vpadds_f32(vget_low_f32(vpaddq_f32(quads, quads)));
}

DF_INLINE float32x4_t sum_four(const vf *v) {
    return sum_quads((vf){sum_quads(v[0]), sum_quads(v[1]), sum_quads(v[2]), sum_quads(v[3])});
}

DF_INLINE vf vf_sum_each(const vf *vectors) {
    return (vf){sum_four(vectors), sum_four(vectors + 4), sum_four(vectors + 8),
                sum_four(vectors + 12)};
}

/* Takes the four registers as the rows of a 4 x 4 block. */
DF_INLINE vf transpose(vf x) {
    const float32x4_t left_even = vzip1q_f32(x.a, x.c);
    const float32x4_t left_odd = vzip1q_f32(x.b, x.d);
    const float32x4_t right_even = vzip2q_f32(x.a, x.c);
    const float32x4_t right_odd = vzip2q_f32(x.b, x.d);
    return (vf){vzip1q_f32(left_even, left_odd), vzip2q_f32(left_even, left_odd),
                vzip1q_f32(right_even, right_odd), vzip2q_f32(right_even, right_odd)};
}

DF_INLINE vf load_transposed(const float *p, int64_t stride) {
    return transpose((vf){vld1q_f32(p), vld1q_f32(p + stride), vld1q_f32(p + 2 * stride),
                          vld1q_f32(p + 3 * stride)});
}

DF_INLINE void store_transposed(float *p, int64_t stride, vf block) {
    const vf rows = transpose(block);
    vst1q_f32(p, rows.a);
    vst1q_f32(p + stride, rows.b);
    vst1q_f32(p + 2 * stride, rows.c);
    vst1q_f32(p + 3 * stride, rows.d);
}

DF_INLINE void vf_load_columns(const float *p, int64_t stride, vf columns[4]) {
    const vf first = load_transposed(p, stride);
    const vf second = load_transposed(p + 4 * stride, stride);
    const vf third = load_transposed(p + 8 * stride, stride);
    const vf fourth = load_transposed(p + 12 * stride, stride);
    columns[0] = (vf){first.a, second.a, third.a, fourth.a};
    columns[1] = (vf){first.b, second.b, third.b, fourth.b};
    columns[2] = (vf){first.c, second.c, third.c, fourth.c};
    columns[3] = (vf){first.d, second.d, third.d, fourth.d};
}

DF_INLINE void vf_store_columns(float *p, int64_t stride, const vf columns[4]) {
    const vf *x = columns;
    store_transposed(p, stride, (vf){x[0].a, x[1].a, x[2].a, x[3].a});
    store_transposed(p + 4 * stride, stride, (vf){x[0].b, x[1].b, x[2].b, x[3].b});
    store_transposed(p + 8 * stride, stride, (vf){x[0].c, x[1].c, x[2].c, x[3].c});
    store_transposed(p + 12 * stride, stride, (vf){x[0].d, x[1].d, x[2].d, x[3].d});
}

#endif
