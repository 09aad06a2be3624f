// Entry points of the gated residual's exact kernels.
#include "gpu/cuda/residual/weight_prefetch.cuh"

#include "gpu/cuda/gdn/kernels.cuh"

namespace df::residual {
namespace {

// By a warp, of the aligned part of a packed row.
DF_KERNEL_FN void prefetch_whole_row(df_tensor row, int width, int lane) {
    constexpr int kUnit = sizeof(Words);
    const int skipped = static_cast<int>(-reinterpret_cast<uintptr_t>(row.data) % kUnit);
    const int bytes = (width * df_type_bytes(row.type) - skipped) & -kUnit;
    if (bytes > 0 && row.column_bytes == df_type_bytes(row.type)) {
        prefetch_range(row.data + skipped, bytes, lane);
    }
}

// A warp a row starts fetching the rows that the block of `token` will read.
DF_KERNEL_FN void prefetch_token(const df_residual_job &job, df_norm_geometry geometry, int token) {
    const Place place = here();
    const int warp = warp_of(place);
    const int stream = place.y * geometry.streams + warp - 2;
    const df_tensor row = warp == 0   ? df_rows_from(job.block, token)
                          : warp == 1 ? df_rows_from(job.shared, token)
                                      : df_stream_at(&job, token, stream, 0);
    if (token < job.tokens && row.data && warp < 2 + geometry.streams && stream < job.streams) {
        prefetch_whole_row(row, job.width, lane_of(place));
    }
}

// Tells the compiler the streams' type, and that block, shared, the experts' outputs, the norm's
// weight and xn all have the type kType and packed columns.
template <int kStreamsType, int kType, bool kHasExperts>
DF_KERNEL_FN df_residual_job typed(df_residual_job job) {
    job.r = known_as<kStreamsType>(job.r);
    job.block = known_as<kType>(job.block);
    job.shared = known_as<kType>(job.shared);
    job.expert_outputs = known_as<kType>(job.expert_outputs);
    job.norm = known_as<kType>(job.norm);
    job.xn = known_as<kType>(job.xn);
    job.top_k = kHasExperts ? job.top_k : 0;
    return job;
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

// For few tokens, whose time is that of one block's instructions. It takes one stream. Blocks
// past the last token are spare.
template <df_norm_variant kVariant, int kStreamsType, int kType, bool kHasExperts>
__global__ __launch_bounds__(DF_NORM_MAX_THREADS, kHasExperts ? 1 : 2) void decode_norm_kernel(
    const __grid_constant__ df_residual_job given, df_norm_geometry geometry,
    const __grid_constant__ WeightPrefetch weight_prefetch) {
    __shared__ NormShared shared;
    const df_residual_job job = typed<kStreamsType, kType, kHasExperts>(given);
    const Place place = here();
    if (place.x >= job.tokens) {
        weight_prefetch.prefetch_share((place.x - job.tokens) * job.streams + place.y);
        return;
    }
    geometry.streams = 1;
    const int column = df_min(place.index * DF_VEC, job.width - 1);
    const auto prefetch_if_given = [](df_tensor tensor, int row, int at) {
        if (tensor.data) {
            prefetch(df_tensor_at(tensor, row, at).data);
        }
    };
    prefetch(stream_of<kVariant>(&job, place.x, place.y, column).data);
    prefetch_if_given(job.inject, place.x, place.y);
    prefetch_if_given(job.block, place.x, column);
    prefetch_if_given(job.shared, place.x, column);
    prefetch_if_given(job.shared_gate, place.x, 0);
    prefetch_if_given(job.norm, 0, place.y * job.width + column);
    if (kHasExperts) {
        prefetch_if_given(job.expert_weights, place.x, 0);
        prefetch(job.expert_rows + int64_t{place.x} * job.top_k);
    }
    wait_after_setup();
    write_and_norm<kVariant, true>(&job, geometry, place, &shared);
}

// Blocks spend much of their life not reading, so each fetches for the one `ahead` tokens on.
// That slows the combine fold, which has far more to read.
template <df_norm_variant kVariant>
DF_KERNEL_FN void norm_ahead(const df_residual_job &job, df_norm_geometry geometry, int ahead) {
    __shared__ NormShared shared;
    const Place place = here();
    if (job.norm.data && geometry.streams == 1 && place.index * DF_VEC < job.width) {
        prefetch(df_tensor_at(job.norm, 0, place.y * job.width + place.index * DF_VEC).data);
    }
    const bool prefetches = geometry.streams > 1 && job.top_k == 0;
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

template <df_norm_variant kVariant>
constexpr int kNormBlocks = kVariant == DF_NORM_BF16 || kVariant == DF_NORM_F16 ? 2 : 1;

template <df_norm_variant kVariant>
__global__ __launch_bounds__(DF_NORM_MAX_THREADS, kNormBlocks<kVariant>) void norm_kernel(
    const __grid_constant__ df_residual_job job, const df_norm_geometry geometry, const int ahead) {
    norm_ahead<kVariant>(job, geometry, ahead);
}

// With 16 bits an element, the general kernel's choices among types take longer than memory does.
template <int kType>
__global__ __launch_bounds__(DF_NORM_MAX_THREADS, 1) void unaligned_norm_kernel(
    const __grid_constant__ df_residual_job job, const df_norm_geometry geometry, const int ahead) {
    norm_ahead<DF_NORM_GENERAL>(typed<kType, kType, false>(job), geometry, ahead);
}

__global__
__launch_bounds__(DF_GATE_THREADS) void gate_kernel(const __grid_constant__ df_residual_job job) {
    wait_for_earlier_kernels();
    gate_and_mean(&job, here());
}

// By variant.
Kernel norm_kernels[] = {{"residual_norm_bf16", norm_kernel<DF_NORM_BF16>},
                         {"residual_norm_f32", norm_kernel<DF_NORM_F32>},
                         {"residual_norm_general", norm_kernel<DF_NORM_GENERAL>},
                         {"residual_norm_f16", norm_kernel<DF_NORM_F16>}};

Kernel unaligned_kernels[] = {{"residual_norm_unaligned_bf16", unaligned_norm_kernel<DF_TYPE_BF16>},
                              {"residual_norm_unaligned_f16", unaligned_norm_kernel<DF_TYPE_F16>}};

struct DecodeKernels {
    Kernel norm, combine, unaligned;
};

#define DF_DECODE_KERNELS(NAME, R, TYPE)                                                           \
    {                                                                                              \
        {"residual_decode_norm_" NAME,                                                             \
         decode_norm_kernel<DF_NORM_##R, DF_TYPE_##R, DF_TYPE_##TYPE, false>},                     \
            {"residual_decode_combine_" NAME,                                                      \
             decode_norm_kernel<DF_NORM_##R, DF_TYPE_##R, DF_TYPE_##TYPE, true>},                  \
        {                                                                                          \
            "residual_decode_unaligned_" NAME,                                                     \
                decode_norm_kernel<DF_NORM_GENERAL, DF_TYPE_##R, DF_TYPE_##TYPE, false>            \
        }                                                                                          \
    }

// By the streams' type, if all have it; then for f32 streams, by the others' type.
DecodeKernels decode_kernels[] = {
    DF_DECODE_KERNELS("f32", F32, F32), DF_DECODE_KERNELS("bf16", BF16, BF16),
    DF_DECODE_KERNELS("f16", F16, F16), DF_DECODE_KERNELS("f32_bf16", F32, BF16),
    DF_DECODE_KERNELS("f32_f16", F32, F16)};
Kernel gate_and_mean_kernel("residual_gate", gate_kernel);

constexpr int kNoType = -1;

// The kType that `typed` may assume, if there is one.
int common_type(const df_residual_job &job) {
    const df_tensor written = job.top_k > 0 ? job.expert_outputs : job.block;
    const int type = written.data ? written.type : job.norm.type;
    for (const df_tensor &tensor : {written, job.shared, job.norm, job.xn}) {
        if (tensor.data && (tensor.type != type || tensor.column_bytes != df_type_bytes(type))) {
            return kNoType;
        }
    }
    return type;
}

Kernel *decode_kernel_for(const df_residual_job &job, df_norm_variant variant) {
    const int type = common_type(job);
    if (type == kNoType || (job.r.type != type && job.r.type != DF_TYPE_F32)) {
        return nullptr;
    }
    DecodeKernels &kernels = decode_kernels[job.r.type == type ? type : type + 2];
    if (variant == DF_NORM_GENERAL) {
        return job.top_k > 0 ? nullptr : &kernels.unaligned;
    }
    return job.top_k > 0 ? &kernels.combine : &kernels.norm;
}

Kernel &norm_kernel_for(const df_residual_job &job, df_norm_variant variant) {
    const int type = job.r.type;
    const bool is_typed = variant == DF_NORM_GENERAL && type != DF_TYPE_F32 && job.top_k == 0 &&
                          common_type(job) == type;
    return is_typed ? unaligned_kernels[type == DF_TYPE_F16] : norm_kernels[variant];
}

} // namespace

df_status launch_norm(const df_context *context, const df_residual_job *job) {
    df_residual_job own = *job;
    own.fault = fault_word(context);
    const int multiprocessors = current_device().multiprocessors;
    const df_norm_geometry geometry = df_norm_geometry_of(job, multiprocessors);
    dim3 grid(geometry.blocks_x, geometry.blocks_y);
    if (Kernel *kernel =
            geometry.streams == 1 ? decode_kernel_for(own, geometry.variant) : nullptr) {
        WeightPrefetch weight_prefetch;
        if (own.down.data && own.tokens <= kMostF32DecodeTokens && uses_pdl(context)) {
            const int spare = df_ceil_div(sm90::kWeightPrefetchBlocks, own.streams);
            weight_prefetch = WeightPrefetch(own, spare * own.streams);
            grid.x += spare;
        }
        return kernel->launch(context, {grid, geometry.threads}, own, geometry, weight_prefetch);
    }
    const int ahead = kNormPrefetchBytes * multiprocessors / df_type_bytes(job->r.type);
    return norm_kernel_for(own, geometry.variant)
        .launch(context, {grid, geometry.threads}, own, geometry, ahead);
}

df_status launch_gate(const df_context *context, const df_residual_job *job) {
    const dim3 grid(job->tokens, df_gate_blocks(job));
    return gate_and_mean_kernel.launch(context, {grid, DF_GATE_THREADS}, *job);
}

} // namespace df::residual
