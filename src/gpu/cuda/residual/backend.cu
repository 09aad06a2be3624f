// The gated residual on CUDA: the mix's workspace, and the choice among its kernels.
#include "gpu/cuda/residual/mix.cuh"

#include <algorithm>

#include "residual_backend.h"

namespace df::residual {

namespace {

constexpr int kPartTokens = 2048; // of a prompt, which bounds the workspace
constexpr int kTiledPartTokens = 1024;

constexpr int64_t round_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

// Where the workspace's arrays start, for any types and any kind of kernels.
struct Layout {
    int64_t xn_columns, hidden_columns, inject_column, partial_columns;
    int64_t hidden, sums, squares, scales, end;

    explicit Layout(const df_residual_job &job)
        : xn_columns(round_up(int64_t{job.streams} * job.width, DF_RUN)),
          hidden_columns(round_up(job.rank, DF_RUN)), inject_column(round_up(job.rank, 16)),
          partial_columns(inject_column + 16) {
        const int64_t tokens = df_min(job.tokens, kPartTokens);
        const int64_t tiled_tokens = df_min(job.tokens, kTiledPartTokens);
        const int64_t thin_rows =
            int64_t{df_min(job.tokens, kMostThinTokens)} * thin_splits(job, DF_TYPE_F32);
        // Splits fill the multiprocessors once.
        const int64_t block_rows =
            job.tokens <= DF_MIX_WINDOW
                ? 0
                : int64_t{current_device().multiprocessors} * df_min(job.tokens, kWideTokens);
        const int64_t wide_rows = std::max(tokens * job.streams, block_rows);
        const int64_t tiled_rows =
            std::max(tiled_tokens, block_rows / df_ceil_div(job.rank + DF_RUN, kTiledRows));
        hidden = after(0, std::max(2 * tokens, 4 * tiled_tokens) * xn_columns);
        sums = after(hidden, 4 * tokens * hidden_columns);
        squares =
            after(sums, std::max({2 * wide_rows, 4 * tiled_rows, 4 * thin_rows}) * partial_columns);
        scales = after(squares, 4 * tokens * kMostSplits);
        end = after(scales, 4 * tokens * job.streams);
    }

    static int64_t after(int64_t start, int64_t bytes) {
        return start + round_up(bytes, DF_RESIDUAL_ALIGNMENT);
    }
};

size_t mix_workspace(const df_context * /*context*/, const df_residual_job *job) {
    return static_cast<size_t>(Layout(*job).end);
}

df_tensor packed(char *data, int type, int64_t columns) {
    return {data, columns * df_type_bytes(type), df_type_bytes(type), type};
}

Operands operands_of(const df_residual_job &job) {
    const int type = job.down.type;
    const bool fits = job.up.type == type && df_has_aligned_rows(job.down) &&
                      df_has_aligned_rows(job.up) && df_has_aligned_rows(job.inject_weight) &&
                      (!job.inject_weight.data || job.inject_weight.type == type) &&
                      job.rank % DF_RUN == 0 && job.width % DF_RUN == 0;
    return fits ? type : kAnyOperands;
}

bool is_plain_bf16(df_tensor rows) {
    return !rows.data || (rows.type == DF_TYPE_BF16 && df_has_aligned_rows(rows));
}

bool fits_wide_kernels(const df_residual_job &job) {
    return token_type(operands_of(job)) != DF_TYPE_F32 && job.width % kWideColumns == 0 &&
           job.rank % kRankUnit == 0 && job.rank <= kWideRank;
}

df_status mix_part(const df_context *context, df_residual_job job, const Layout &layout,
                   char *workspace) {
    const Operands operands = operands_of(job);
    const int type = token_type(operands);
    const bool thin = fits_thin_kernels(job, type);
    const bool wide = !thin && fits_wide_kernels(job);
    const df_tensor hidden = packed(workspace + layout.hidden, type, layout.hidden_columns);
    Partials partials = {};
    partials.sums =
        packed(workspace + layout.sums, wide ? type : DF_TYPE_F32, layout.partial_columns);
    partials.split_bytes = job.tokens * partials.sums.row_bytes;
    partials.inject_column = static_cast<int>(thin ? layout.inject_column : layout.hidden_columns);

    // bf16 has the range to multiply first and scale after, so xn is never stored.
    const bool reads_streams = wide && type == DF_TYPE_BF16 && job.r.type == type &&
                               job.norm.type == type && df_has_aligned_streams(&job);
    const bool down_writes = reads_streams && uses_hopper_kernels(context) && job.top_k == 0 &&
                             is_plain_bf16(job.block) && is_plain_bf16(job.shared);
    if (!reads_streams) {
        job.xn = packed(workspace, type, layout.xn_columns);
    }
    if (!reads_streams || (job.inject.data && !down_writes)) {
        DF_TRY(launch_norm(context, &job));
        job.inject.data = nullptr;
    }
    if (!wide) {
        return (thin ? launch_thin_mix : launch_tiled_mix)(context, job, operands, partials,
                                                           hidden);
    }
    if (reads_streams) {
        partials.squares = reinterpret_cast<float *>(workspace + layout.squares);
        partials.scales = reinterpret_cast<float *>(workspace + layout.scales);
    } else {
        job.r = job.xn;
        job.stream_bytes = job.width * job.xn.column_bytes;
    }
    DF_TRY(launch_wide_down(context, job, partials));
    DF_TRY(launch_hidden(context, job, partials, hidden));
    return launch_wide_up(context, job, partials, hidden);
}

df_status mix(const df_context *context, const df_residual_job *job, char *workspace) {
    const Layout layout(*job);
    const int step = fits_wide_kernels(*job) ? kPartTokens : kTiledPartTokens;
    for (int first = 0; first < job->tokens; first += step) {
        DF_TRY(mix_part(context, df_residual_part(job, first, step), layout, workspace));
    }
    return DF_OK;
}

} // namespace

} // namespace df::residual

const df_residual_backend *df_cuda_residual(void) {
    using namespace df::residual;
    static const df_residual_backend backend = {launch_norm, launch_gate, mix, mix_workspace};
    return &backend;
}
