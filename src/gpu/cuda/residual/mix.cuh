// What the CUDA kernels of the gated residual share.
//
// A mix is down, hidden and up. Down splits its depth among blocks and leaves partial sums, hidden
// adds them in a fixed order, and up ends with the gate and the mean. "Thin" kernels hold weights
// in registers and take any shape and type; "wide" ones hold tokens, for prompts with 16-bit
// weights.
#pragma once

#include "gpu/cuda/residual/prefix.cuh"

#include "gpu/cuda/launch.cuh"
#include "gpu/residual_norm.h"

namespace df::residual {

// Each split has a row a token: the rank's columns, then next_inject's from inject_column on.
struct Partials {
    df_tensor sums; // split 0
    int64_t split_bytes;
    int splits;
    int inject_column;
    // Only if down read R itself, which needs each stream's scale after the product:
    int splits_a_stream;
    float *squares; // [token][kMostWideSplits]
    float *scales;  // [token][stream], left by hidden
};

// A kernel that follows one of the same call may read weights before it waits: the call's first
// kernel has waited for everything earlier. This lets the next kernel do so too.
DF_KERNEL_FN void start_next_kernel() { DF_SM90_PTX("griddepcontrol.launch_dependents;"); }

df_status launch_norm(const df_context *context, const df_residual_job *job);
df_status launch_gate(const df_context *context, const df_residual_job *job);
df_status launch_hidden(const df_context *context, const df_residual_job &job,
                        const Partials &partials, const df_tensor &hidden);

// `type` is that of the products' operands, which job.xn and `hidden` have.
int thin_splits(const df_residual_job &job, int type);
df_status launch_thin_mix(const df_context *context, const df_residual_job &job, int type,
                          const Partials &partials, const df_tensor &hidden);

constexpr int kWideTokens = 128; // a block
constexpr int kWideColumns = 64; // the width is a multiple
constexpr int kWideRankUnit = 32;
constexpr int kWideRank = 320;
constexpr int kMostWideSplits = 32; // a lane each in the hidden kernel

inline bool uses_hopper_kernels(const df_context *context) {
    return uses_clusters(context) && current_device().major == 9;
}

inline int blocks_a_token_tile(const df_residual_job &job) {
    return df_max(current_device().multiprocessors / df_ceil_div(job.tokens, kWideTokens), 1);
}

// If the job has xn, job.r must be a view of it. Down makes the job's write, on Hopper only.
df_status launch_wide_down(const df_context *context, const df_residual_job &job,
                           const Partials &partials);
df_status launch_wide_up(const df_context *context, const df_residual_job &job,
                         const Partials &partials, const df_tensor &hidden);

} // namespace df::residual
