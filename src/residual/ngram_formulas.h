/* The formulas of the n-gram layer, on `vf` like maths.h. Its four sums over a stream have the
 * order of the residual's sum of squares.
 *
 * Each norm's scale is one number a stream, so it is taken out of the sum that follows the norm.
 * Then no sum waits for another, and each row is read once. */
#ifndef DF_RESIDUAL_NGRAM_FORMULAS_H
#define DF_RESIDUAL_NGRAM_FORMULAS_H

#include "residual/formulas.h"
#include "residual/ngram_job.h"

DF_INLINE vf ngram_product_weight(DF_LOCAL const df_residual_job *job, vf key_weight,
                                  vf query_weight) {
    return vf_mul(residual_multiplier(job, key_weight), residual_multiplier(job, query_weight));
}

/* A term of the product of key and query, before their norms' scales. */
DF_INLINE vf ngram_product(vf key, vf stream, vf weight) {
    return vf_mul(vf_mul(key, stream), weight);
}

/* The gate before its sigmoid. A score of 0 or NaN stays as it is. */
DF_INLINE float ngram_logit(DF_LOCAL const df_residual_job *job, float product, float key_scale,
                            float query_scale) {
    const float score = product * key_scale * query_scale * f32_sqrt(job->inverse_width);
    const float size = score < 0.0F ? -score : score;
    const float root = f32_sqrt(size < 1e-6F ? 1e-6F : size);
    return score > 0.0F ? root : score < 0.0F ? -root : score;
}

DF_INLINE df_ngram_gate ngram_gate(DF_LOCAL const df_residual_job *job, float sigmoid,
                                   float value_squares) {
    const df_ngram_gate gate = {sigmoid,
                                sigmoid * residual_scale(job, sigmoid * sigmoid * value_squares)};
    return gate;
}

/* Adds a tap to the sum of the older ones. Its input is residual_norm of `value` with the gate's
 * scale, rounded to the type of `value`. */
DF_INLINE vf ngram_add_tap(int32_t tap, vf sum, vf weight, vf x) {
    return tap == 0 ? vf_mul(weight, x) : vf_fma(weight, x, sum);
}

DF_INLINE vf ngram_write(vf stream, vf gate, vf value, vf taps) {
    return vf_add(stream, vf_fma(gate, value, vf_silu(taps)));
}

#endif
