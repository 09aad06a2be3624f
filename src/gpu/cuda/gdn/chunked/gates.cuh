// One value head's gates for a chunk, by a warp. A lane has two adjacent tokens.
#pragma once

#include "gpu/cuda/gdn/chunked/bad_tokens.cuh"
#include "gpu/gdn/stages.h"

namespace df::chunked {

struct alignas(16) ChunkGates {
    float beta[kChunk];
    float log2_decay[kChunk]; // summed from the chunk's start
};

// A decay factor this small is zero in f32. Clamping keeps the sums of logarithms precise.
constexpr float kLeastLog2Decay = -128.0F;

DF_KERNEL_FN float decay_rate(const df_job &job, uint32_t weight_bits) {
    const float weight = widen(weight_bits, job.weights.decay.type);
    return job.weights.decay_is_a_log ? -fast_exp2(kLog2E * weight) : weight;
}

// x is a + dt_bias.
DF_KERNEL_FN float bounded_log2_decay(const df_job &job, float rate, float x) {
    return job.weights.log_decay_bound * kLog2E *
           fast_reciprocal(1.0F + fast_exp2(rate * kLog2E * x));
}

DF_KERNEL_FN float log2_decay_of(const df_job &job, GateBits bits) {
    const float a = widen(bits.a, job.inputs[DF_A].type);
    if (!job.makes_decay) {
        return job.decay_is_log ? a * kLog2E : log2f(a);
    }
    const float rate = decay_rate(job, bits.decay_weight);
    const float x = a + widen(bits.dt_bias, job.weights.dt_bias.type);
    return job.weights.log_decay_bound < 0 ? bounded_log2_decay(job, rate, x)
                                           : rate * kLog2E * vf_softplus(x);
}

// The chunk has `tokens` rows from `row` on. The others get beta = 0.
template <bool kPerChannel>
DF_KERNEL_FN void write_gates(const df_job &job, int head, int row, int tokens, ChunkGates &gates,
                              HeadRecord &record) {
    const int first = 2 * lane_index();
    const GateBits bits[2] = {fetch_gates(job, row + df_min(first, tokens - 1), head),
                              fetch_gates(job, row + df_min(first + 1, tokens - 1), head)};
    float beta[2];
    float steps[2];
    int first_bad = kChunk;
    DF_UNROLL
    for (int i = 0; i < 2; i++) {
        const float b = widen(bits[i].b, job.inputs[DF_B].type);
        beta[i] = first + i >= tokens ? 0.0F
                  : job.makes_beta    ? fast_sigmoid(b) * job.weights.beta_scale
                                      : b;
        steps[i] = kPerChannel ? 0.0F : vf_at_least(log2_decay_of(job, bits[i]), kLeastLog2Decay);
        const bool is_bad = !isfinite(beta[i]) || !isfinite(steps[i]);
        beta[i] = is_bad ? 0.0F : beta[i];
        steps[i] = is_bad ? 0.0F : steps[i];
        first_bad = is_bad ? df_min(first_bad, first + i) : first_bad;
    }
    first_bad = __reduce_min_sync(~0U, first_bad);
    const float through = sum_through_lane(steps[0] + steps[1]);
    const float before = __shfl_up_sync(~0U, through, 1);
    const float sums[2] = {lane_index() > 0 ? before + steps[0] : steps[0], through};
    const float at_end = shuffle_from(tokens % 2 ? sums[0] : sums[1], (tokens - 1) / 2);
    DF_UNROLL
    for (int i = 0; i < 2; i++) {
        const int t = first + i;
        gates.beta[t] = record.beta[t] = beta[i];
        gates.log2_decay[t] = record.log2_decay[t] = sums[i];
        record.decay[t] = fast_exp2(sums[i]);
        record.query_decay[t] = fast_exp2(sums[i]) * job.q_scale;
        record.to_end[t] = t < tokens ? update_weight(beta[i], sums[i], at_end) : 0.0F;
    }
    if (DF_RARELY(first_bad < kChunk)) {
        spoil_record(record, first_bad, tokens);
    }
}

// Rounding changes the length of a unit key. If beta times its square passed 2, a repeated key
// would make the state grow. So a token's beta makes up for that change.
template <class Element>
DF_KERNEL_FN void fit_beta_to_key(ChunkGates &gates, HeadRecord &record, int t, int tokens,
                                  float square) {
    constexpr float kMostChange = std::is_same_v<Element, Bf16> ? 0x1p-7F : 0x1p-10F;
    if (t < tokens && fabsf(square - 1.0F) <= kMostChange) {
        const float factor = 2.0F - square;
        gates.beta[t] *= factor;
        record.beta[t] *= factor;
        // With the bits that a stop at the chunk's end would work out.
        record.to_end[t] =
            update_weight(record.beta[t], gates.log2_decay[t], gates.log2_decay[tokens - 1]);
    }
}

} // namespace df::chunked
