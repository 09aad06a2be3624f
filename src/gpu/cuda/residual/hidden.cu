// The step between the mix's products as a kernel of its own, for more tokens than a window.
#include "gpu/cuda/residual/hidden.cuh"

namespace df::residual {
namespace {

constexpr int kThreads = 128;

// In lane i, the norm's scale for the stream of split i.
DF_KERNEL_FN float scale_of_split(const df_residual_job &job, const Partials &partials, int token,
                                  int stream) {
    const int lane = tile::lane_index();
    const float own = partials.squares[token * kMostWideSplits + lane];
    float squares = 0.0F;
    DF_NO_UNROLL
    for (int i = 0; i < partials.splits_a_stream; i++) {
        squares += shuffle_from(own, stream * partials.splits_a_stream + i);
    }
    return lane < partials.splits ? rsqrtf(f32_fma(squares, job.inverse_width, job.norm_eps))
                                  : 0.0F;
}

// A warp takes up to 32 runs of one token: number blockIdx.y of its row.
template <int kType>
__global__ __launch_bounds__(kThreads,
                             8) void hidden_kernel(const __grid_constant__ df_residual_job job,
                                                   const __grid_constant__ Partials partials,
                                                   const df_tensor hidden) {
    start_next_kernel();
    const int token = static_cast<int>(blockIdx.x * kThreads + threadIdx.x) / 32;
    const int lane = tile::lane_index();
    const int column = static_cast<int>(blockIdx.y * 32 + lane) * DF_RUN;
    char *run =
        kept(df_tensor_at(partials.sums, token, df_min(column, partials.inject_column)).data);
    const bool scaled = kType == DF_TYPE_BF16 && partials.squares;
    const int stream = kept(scaled ? lane / partials.splits_a_stream : 0);
    wait_for_earlier_kernels();
    if (token >= job.tokens) {
        return;
    }
    float scale = 1.0F;
    if (scaled) {
        scale = scale_of_split(job, partials, token, stream);
        if (blockIdx.y == 0 && stream < job.streams && lane == stream * partials.splits_a_stream) {
            partials.scales[token * job.streams + stream] = scale;
        }
    }
    const Run down = sum_splits<kType, 8, kType == DF_TYPE_BF16>(partials, run, scale);
    if (column < job.rank && kType == DF_TYPE_F32) {
        store_run<true>(df_tensor_at(hidden, token, column),
                        narrow(hidden.type, activate(down, job.inverse_streams)));
    } else if (column < job.rank) {
        // The wide up kernel reads a run as a lane's words of two fragments.
        const Words pairs = narrow(kType, activate(down, job.inverse_streams)).part[0];
        auto *to =
            reinterpret_cast<uint32_t *>(df_tensor_at(hidden, token, column & -kWideRankUnit).data);
        DF_UNROLL
        for (int i = 0; i < 4; i++) {
            to[4 * i + lane % 4] = pairs.word[i];
        }
    } else if (column == partials.inject_column && job.inject_weight.data) {
        store_next_inject(job, token, down);
    }
}

// By the type of the partial sums.
Kernel kernels[] = {{"residual_hidden_f32", hidden_kernel<DF_TYPE_F32>},
                    {"residual_hidden_bf16", hidden_kernel<DF_TYPE_BF16>},
                    {"residual_hidden_f16", hidden_kernel<DF_TYPE_F16>}};

} // namespace

df_status launch_hidden(const df_context *context, const df_residual_job &job,
                        const Partials &partials, const df_tensor &hidden) {
    const dim3 grid(df_ceil_div(job.tokens, kThreads / 32),
                    df_ceil_div(partials.inject_column + DF_RUN, 32 * DF_RUN));
    return kernels[partials.sums.type].launch(context, {grid, kThreads}, job, partials, hidden);
}

} // namespace df::residual
