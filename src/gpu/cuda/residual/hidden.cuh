// From the down product's partial sums to hidden values and next_inject.
#pragma once

#include "gpu/cuda/residual/mix.cuh"

namespace df::residual {

// The mix is off the exact path, so it uses the hardware's exp and reciprocal: 2 ulp each.
DF_KERNEL_FN float quick_sigmoid(float x) { return __fdividef(1.0F, 1.0F + __expf(-x)); }

// Adds a token's run over all splits, with kBatch loads in flight. If kScaled, the whole warp
// calls it, and lane i has the factor of split i.
template <int kType, int kBatch, bool kScaled>
DF_KERNEL_FN Run sum_splits(const Partials &partials, char *run, float factor = 1.0F) {
    Run total = {};
    int first = 0;
    DF_NO_UNROLL
    do {
        StoredRun runs[kBatch];
        DF_UNROLL
        for (int i = 0; i < kBatch; i++, run += partials.split_bytes) {
            runs[i] = load_run<true>(known_as<kType>({run}), partials.splits - first - i);
        }
        DF_UNROLL
        for (int i = 0; i < kBatch; i++) {
            const float scale = kScaled ? shuffle_from(factor, first + i) : 1.0F;
            const Run term = widen(kType, runs[i]);
            DF_UNROLL
            for (int j = 0; j < DF_RUN; j++) {
                total.value[j] = f32_fma(scale, term.value[j], total.value[j]);
            }
        }
        first += kBatch;
    } while (first < partials.splits);
    return total;
}

DF_KERNEL_FN Run activate(Run down, float inverse_streams) {
    DF_UNROLL
    for (float &value : down.value) {
        value *= inverse_streams;
        value *= quick_sigmoid(value);
    }
    return down;
}

DF_KERNEL_FN void store_next_inject(const df_residual_job &job, int token, Run sums) {
    store_run<false>(df_tensor_at(job.next_inject, token, 0), narrow(job.next_inject.type, sums),
                     job.streams);
}

} // namespace df::residual
