// Entry points of the gated residual's exact kernels.
#include "gpu/cuda/residual/mix.cuh"

#include "gpu/cuda/gdn_kernels.cuh"

namespace df::residual {
namespace {

// A warp a row starts fetching the aligned rows that the block of `token` will read.
DF_KERNEL_FN void prefetch_token(const df_residual_job &job, df_norm_geometry geometry, int token) {
    const Place place = here();
    const int warp = warp_of(place);
    const int stream = place.y * geometry.streams + warp - 2;
    const df_tensor row = warp == 0   ? df_rows_from(job.block, token)
                          : warp == 1 ? df_rows_from(job.shared, token)
                                      : df_stream_at(&job, token, stream, 0);
    if (token < job.tokens && row.data && warp < 2 + geometry.streams && stream < job.streams) {
        prefetch_range(row.data, job.width * df_type_bytes(row.type), lane_of(place));
    }
}

// A warp a row starts fetching the block's own experts, which it then reads two at a time.
DF_KERNEL_FN void prefetch_experts(const df_residual_job &job, df_norm_geometry geometry) {
    const Place place = here();
    for (int e = warp_of(place); e < job.top_k; e += geometry.threads / 32) {
        const int row = job.expert_rows[int64_t{place.x} * job.top_k + e];
        if (row != DF_DROPPED_EXPERT && df_is_expert_row(&job, row)) {
            prefetch_range(df_tensor_at(job.expert_outputs, row, 0).data,
                           job.width * df_type_bytes(job.expert_outputs.type), lane_of(place));
        }
    }
}

// Blocks spend much of their life not reading, so each fetches for the one `ahead` tokens on.
// That slows the combine fold, which has far more to read.
template <df_norm_variant kVariant>
__global__ __launch_bounds__(DF_NORM_MAX_THREADS, kVariant == DF_NORM_F32 ? 1 : 2) void norm_kernel(
    const __grid_constant__ df_residual_job job, const df_norm_geometry geometry, const int ahead) {
    __shared__ NormShared shared;
    const Place place = here();
    if (job.norm.data && geometry.streams == 1 && place.index * DF_RUN < job.width) {
        prefetch(df_tensor_at(job.norm, 0, place.y * job.width + place.index * DF_RUN).data);
    }
    const bool prefetches = kVariant != DF_NORM_GENERAL && geometry.streams > 1 && job.top_k == 0;
    if (prefetches && place.x < ahead) {
        prefetch_token(job, geometry, place.x);
    }
    wait_for_earlier_kernels();
    if (prefetches) {
        prefetch_token(job, geometry, place.x + ahead);
    } else if (kVariant == DF_NORM_F32) { // bf16 has enough blocks in flight without
        prefetch_experts(job, geometry);
    }
    write_and_norm<kVariant>(&job, geometry, place, &shared);
}

__global__
__launch_bounds__(DF_GATE_THREADS) void gate_kernel(const __grid_constant__ df_residual_job job) {
    wait_for_earlier_kernels();
    gate_and_mean(&job, here());
}

// By variant.
Kernel norm_kernels[] = {{"residual_norm_bf16", norm_kernel<DF_NORM_BF16>},
                         {"residual_norm_f32", norm_kernel<DF_NORM_F32>},
                         {"residual_norm_general", norm_kernel<DF_NORM_GENERAL>}};
Kernel gate_and_mean_kernel("residual_gate", gate_kernel);

} // namespace

df_status launch_norm(const df_context *context, const df_residual_job *job) {
    df_residual_job own = *job;
    own.fault = fault_word(context);
    const int multiprocessors = current_device().multiprocessors;
    const df_norm_geometry geometry = df_norm_geometry_of(job, multiprocessors);
    const int ahead = 2 * multiprocessors / df_type_bytes(job->r.type);
    const dim3 grid(geometry.blocks_x, geometry.blocks_y);
    return norm_kernels[geometry.variant].launch(context, {grid, geometry.threads}, own, geometry,
                                                 ahead);
}

df_status launch_gate(const df_context *context, const df_residual_job *job) {
    const dim3 grid(job->tokens, df_gate_blocks(job));
    return gate_and_mean_kernel.launch(context, {grid, DF_GATE_THREADS}, *job);
}

} // namespace df::residual
