/* The formulas of compact states. Include it after a header that defines f32_fma, f32_divide,
 * f32_bits and f32_from_bits. Changing anything here changes the golden hashes.
 *
 * The stored state is S0[i][j] = row_scale[i] column_scale[j] integer[i][j]; int16 has no column
 * scales. It is left alone between roundings. For the token in entry p, and x its k or q:
 *
 *     S x = G (S0 x) + sum over entries e of W[e] (k[e] . x) delta[e]
 *
 * W[p] is 1, W[e] = W[e + 1] g[e + 1], and G = W[0] g[0]. The sum runs by FMA from entry 0, up to
 * p - 1 for k and up to p for q. Both kinds of dot product take x rounded to 16 bits, so they are
 * exact in integers and any order gives the same bits.
 *
 * With decay per channel, W and G are vectors and move to the key's side. Each k[e] becomes
 * df_decayed_key_bits of it, the column scales are multiplied by G, and the scalar W and G are 1.
 */
#ifndef DF_GDN_COMPACT_H
#define DF_GDN_COMPACT_H

#include "gdn/page.h"

enum {
    DF_MOST_INT8 = 127,
    DF_MOST_INT16 = 127 * 256, /* so that it splits into two signed bytes */
};

/* Their inverses. Metal has no hexadecimal floats. */
#define DF_INT8_STEP 7.8740157187e-3F
#define DF_INT16_STEP 3.0757873901e-5F

/* What one step of an integer stands for, and the steps in 1. */
typedef struct df_step {
    float size, inverse;
} df_step;

/* Unsigned order on these is the order of magnitudes, with NaN last. */
DF_INLINE uint32_t df_magnitude_bits(float x) { return f32_bits(x) & 0x7FFFFFFFU; }

/* For values up to `largest`. If that is not finite the size is NaN, whatever the integers are. */
DF_INLINE df_step df_step_for(uint32_t largest, int32_t most) {
    const float x = f32_from_bits(largest);
    df_step step = {f32_fma(x, most == DF_MOST_INT8 ? DF_INT8_STEP : DF_INT16_STEP, x * 0.0F),
                    0.0F};
    step.inverse = step.size > 0.0F ? f32_divide(1.0F, step.size) : 0.0F;
    return step;
}

/* A sum with this has no bits left for a fraction. */
#define DF_ROUNDER 12582912.0F

/* x times `factor`, to the nearest integer, in the low 16 bits. */
DF_INLINE uint32_t df_round_bits(float x, float factor) {
    return f32_bits(f32_fma(x, factor, DF_ROUNDER));
}

/* A key has length 1, so the journal's need no scale. */
DF_INLINE uint32_t df_key_bits(float k) { return df_round_bits(k, (float)DF_MOST_INT16); }
DF_INLINE uint32_t df_decayed_key_bits(float key, float weight) {
    return df_round_bits(key, weight);
}
DF_INLINE float df_times_key_step(float x) { return x * DF_INT16_STEP; }

/* A dot product from those with the two bytes of x, where x = 256 high + low and both are signed.
 */
DF_INLINE float df_join_products(int32_t with_high, int32_t with_low) {
    return f32_fma((float)with_high, 256.0F, (float)with_low);
}

/* The first term of S x. `step` is that of x. */
DF_INLINE float df_stored_term(float product, float step, float row_scale, float decay) {
    return product * step * row_scale * decay;
}

/* What multiplies an entry's delta in S x. */
DF_INLINE float df_entry_factor(float product, float step, float weight) {
    return product * df_times_key_step(step) * weight;
}

/* A fold rounds each row's deltas, times their weights, to 16 bits. `sum` is that of their
 * magnitudes: four sums of every fourth entry in order, then (0 + 1) + (2 + 3). It keeps the
 * integers' product with the keys within 32 bits. */
DF_INLINE df_step df_step_of_deltas(uint32_t largest, float sum) {
    const uint32_t halved = df_magnitude_bits(0.5F * sum);
    return df_step_for(halved > largest ? halved : largest, DF_MOST_INT16);
}

/* `product` is that of the row's deltas with the column of the keys, and `step` its unit. */
DF_INLINE float df_folded_element(float integer, float column_scale, float row_scale, float decay,
                                  int32_t product, float step) {
    return f32_fma((float)product, step, integer * column_scale * (row_scale * decay));
}

/* Rounding takes each row to int16 by its largest value. For int8, a column's scale then follows
 * the sum of those integers' magnitudes, which a few large rows cannot sway. Each row is divided by
 * these scales and rounded again by its largest value. */
DF_INLINE float df_column_scale(int32_t magnitudes) {
    return (float)(magnitudes + 1) * (1.0F / 8388608.0F);
}

#endif
