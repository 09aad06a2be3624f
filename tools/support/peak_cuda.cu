#include "peak.h"

namespace {

constexpr int blocks = 16384, threads = 256, chains = 8, steps = 2048;

__global__ void fma_chains(float *sink, float factor) {
    float sums[chains];
    for (int i = 0; i < chains; i++) {
        sums[i] = static_cast<float>(threadIdx.x + i);
    }
#pragma unroll 32
    for (int step = 0; step < steps; step++) {
        for (float &sum : sums) {
            sum = fmaf(sum, factor, 1.0F);
        }
    }
    float total = 0;
    for (float sum : sums) {
        total += sum;
    }
    if (total < 0) { // never, but the compiler cannot know
        *sink = total;
    }
}

} // namespace

double enqueue_cuda_fmas(void *stream, float *sink) {
    fma_chains<<<blocks, threads, 0, static_cast<cudaStream_t>(stream)>>>(sink, 0.999F);
    return static_cast<double>(blocks) * threads * chains * steps;
}
