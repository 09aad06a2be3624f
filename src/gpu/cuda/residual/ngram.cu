// Entry points of the n-gram layer's kernels.
#include "gpu/cuda/gdn/kernels.cuh"

#include "gpu/cuda/residual/ngram.cuh"
#include "gpu/plan/ngram.h"
#include "gpu/residual/ngram/decode.h"

namespace df::residual {
namespace {

constexpr int kSharedFloats = sizeof(NgramShared) / sizeof(float);
constexpr int kTunedThreads = 32 * DF_NGRAM_TUNED_REACH;
constexpr int kPromptThreads = 32 * DF_NGRAM_PROMPT_WARPS;
constexpr int kMostThreads = 32 * (DF_NGRAM_TAPS - 1) * DF_MAX_DILATION;

template <bool kIsTuned>
__global__ __launch_bounds__(DF_NORM_MAX_THREADS, kIsTuned ? 2 : 1) void gates_kernel(
    const __grid_constant__ df_ngram_job job, const df_ngram_geometry geometry) {
    __shared__ float memory[kSharedFloats];
    wait_for_earlier_kernels();
    ngram_gates<kIsTuned>(job, geometry, here(), memory);
}

template <bool kIsTuned, int kThreads, int kBlocks>
__global__ __launch_bounds__(kThreads,
                             kBlocks) void convolve_kernel(const __grid_constant__ df_ngram_job job,
                                                           const df_ngram_geometry geometry) {
    wait_for_earlier_kernels();
    ngram_convolution<kIsTuned>(job, geometry, here());
}

// The weights and the history were last used a whole step ago, so they start for L2 while the
// projections end.
DF_KERNEL_FN void prefetch_decode(const df_ngram_job &job, Place place) {
    const VecPlace at = vec_place(job, place.x, Adjacent::first_column(place));
    const int token = item_of(place);
    if (at.count <= 0 || token >= job.batch.tokens) {
        return;
    }
    prefetch(df_tensor_at(job.key_norm, 0, at.channel).data);
    prefetch(df_tensor_at(job.residual.norm, 0, at.channel).data);
    prefetch(df_tensor_at(job.conv_norm, 0, at.channel).data);
    prefetch(df_tensor_at(job.conv, 0, offset32(at.channel, DF_NGRAM_TAPS)).data);
    prefetch(df_tensor_at(job.conv, 0, offset32(at.channel + DF_VEC / 2, DF_NGRAM_TAPS)).data);
    const int slot = job.batch.slots ? peek(job.batch.slots + token) : token;
    for (int row = 0; row < DF_NGRAM_TUNED_REACH && slot >= 0 && slot < job.batch.slot_count;
         row++) {
        prefetch(df_ngram_slot_row(&job, slot, row, at.channel).data);
    }
}

__global__ __launch_bounds__(DF_NORM_MAX_THREADS,
                             1) void decode_kernel(const __grid_constant__ df_ngram_job job,
                                                   const df_ngram_geometry geometry) {
    __shared__ float memory[kSharedFloats];
    prefetch_decode(known<true>(job), here());
    wait_after_setup();
    ngram_decode(job, geometry, here(), memory);
}

// By variant.
Kernel kernels[] = {{"ngram_gates_general", gates_kernel<false>},
                    {"ngram_gates_bf16", gates_kernel<true>},
                    {"ngram_convolve_general", convolve_kernel<false, kMostThreads, 1>},
                    {"ngram_convolve_bf16", convolve_kernel<true, kTunedThreads, 2>},
                    {"ngram_decode_bf16", decode_kernel}};

// With 16 warps a multiprocessor, not 18, a chain has the registers to load a token ahead.
Kernel prompt_kernel("ngram_convolve_prompt_bf16", convolve_kernel<true, kPromptThreads, 4>);

Kernel &kernel_for(const df_ngram_geometry &geometry) {
    return geometry.variant == DF_NGRAM_TUNED_CONVOLVE && geometry.threads == kPromptThreads
               ? prompt_kernel
               : kernels[geometry.variant];
}

} // namespace

df_status launch_ngram(const df_context *context, const df_ngram_job *job) {
    df_ngram_job own = *job;
    own.residual.fault = fault_word(context);
    const df_ngram_plan plan = df_plan_ngram(job);
    for (const df_ngram_geometry *next = plan.launches; next < plan.launches + plan.count; next++) {
        const dim3 grid(next->grid[0], next->grid[1], next->grid[2]);
        DF_TRY(kernel_for(*next).launch(context, {grid, next->threads}, own, *next));
    }
    return DF_OK;
}

} // namespace df::residual
