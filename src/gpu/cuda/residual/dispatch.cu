// The gated residual on CUDA: the mix's workspace, and the choice among its kernels.
#include "gpu/cuda/residual/mix.cuh"

#include <algorithm>

#include "gpu/cuda/residual/ngram.cuh"
#include "residual/ops.h"

namespace df::residual {

namespace {

constexpr int kPassTokens = 2048; // a prompt goes in passes, which bounds the workspace
constexpr int kF32PassTokens = 1024;

constexpr int64_t round_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

// Where the workspace's arrays start, for any types and any kind of kernels.
struct Layout {
    int64_t xn_columns, hidden_columns, inject_column, partial_columns;
    int64_t hidden, sums, scales, weights, end;

    explicit Layout(const df_residual_job &job)
        : xn_columns(job.streams * round_up(job.width, DF_VEC)),
          hidden_columns(round_up(job.rank, DF_VEC)), inject_column(round_up(job.rank, 16)),
          partial_columns(padded_rank(job) + 16) {
        const int64_t tokens = df_min(job.tokens, kPassTokens);
        const int64_t f32_tokens = df_min(job.tokens, kF32PassTokens);
        const int64_t decode_rows =
            int64_t{df_min(job.tokens, kMostF32DecodeTokens)} * decode_splits(job, DF_TYPE_F32);
        // Splits fill the multiprocessors once.
        const int64_t block_rows =
            job.tokens <= DF_MIX_WINDOW
                ? 0
                : int64_t{current_device().multiprocessors} * df_min(job.tokens, kTileTokens);
        const int64_t prefill_16bit_rows = std::max(tokens * job.streams, block_rows);
        const int64_t prefill_f32_rows =
            std::max(f32_tokens, block_rows / df_ceil_div(job.rank + DF_VEC, kF32TileRows));
        hidden = after(0, std::max(2 * tokens, 4 * f32_tokens) * xn_columns);
        sums = after(hidden, 4 * tokens * padded_rank(job));
        scales =
            after(sums, std::max({2 * prefill_16bit_rows, 4 * prefill_f32_rows, 4 * decode_rows}) *
                            partial_columns);
        weights = after(scales, 4 * tokens * job.streams);
        end = after(weights, fits_decode_kernels(job, DF_TYPE_BF16) ? 0 : repacked_bytes(job));
    }

    static int64_t after(int64_t start, int64_t bytes) {
        return start + round_up(bytes, DF_RESIDUAL_ALIGNMENT);
    }
};

size_t mix_workspace(const df_context * /*context*/, const df_residual_job *job) {
    return static_cast<size_t>(Layout(*job).end);
}

// The weights' type if they share one, or else f32.
int weights_type(const df_residual_job &job) {
    const int type = job.down.type;
    const bool is_shared =
        job.up.type == type && (!job.inject_weight.data || job.inject_weight.type == type);
    return is_shared ? type : DF_TYPE_F32;
}

// For mix_decode and mix_prefill_f32, whose 16-bit vecs must not cross from one stream to the next.
Operands operands_of(const df_residual_job &job) {
    const int type = job.width % DF_VEC == 0 ? weights_type(job) : DF_TYPE_F32;
    bool is_plain = job.width % DF_VEC == 0 && job.rank % DF_VEC == 0;
    for (const df_tensor &weights : {job.down, job.up, job.inject_weight}) {
        is_plain &= !weights.data || (weights.type == type && df_has_aligned_rows(weights));
    }
    return {type, is_plain};
}

bool is_prefill_16bit(const df_residual_job &job) {
    return weights_type(job) != DF_TYPE_F32 && !fits_decode_kernels(job, weights_type(job));
}

bool is_plain_bf16(df_tensor rows) {
    return !rows.data || (rows.type == DF_TYPE_BF16 && df_has_aligned_rows(rows));
}

Partials partials_of(const df_residual_job &job, const Layout &layout, char *workspace, int type,
                     int64_t inject_column) {
    Partials partials = {};
    partials.sums = packed(workspace + layout.sums, type, layout.partial_columns);
    partials.split_bytes = job.tokens * partials.sums.row_bytes;
    partials.inject_column = static_cast<int>(inject_column);
    return partials;
}

df_status mix_decode_or_prefill_f32(const df_context *context, df_residual_job job,
                                    Operands operands, const Layout &layout, char *workspace) {
    const bool decodes = fits_decode_kernels(job, operands.type);
    const Partials partials = partials_of(job, layout, workspace, DF_TYPE_F32,
                                          decodes ? layout.inject_column : layout.hidden_columns);
    const df_tensor hidden =
        packed(workspace + layout.hidden, operands.type, layout.hidden_columns);
    job.xn = packed(workspace, operands.type, layout.xn_columns);
    DF_TRY(launch_norm(context, &job));
    return (decodes ? launch_mix_decode : launch_mix_prefill_f32)(context, job, operands, partials,
                                                                  hidden);
}

df_status mix_prefill_16bit(const df_context *context, df_residual_job job, const Layout &layout,
                            char *workspace) {
    const int type = job.down.type;
    const df_tensor hidden = packed(workspace + layout.hidden, type, job.rank);
    Partials partials = partials_of(job, layout, workspace, type, job.rank);

    // bf16 has the range to multiply first and scale after, so xn is never stored.
    const bool reads_streams = type == DF_TYPE_BF16 && job.r.type == type &&
                               job.norm.type == type && df_has_aligned_streams(&job) &&
                               job.width == padded_width(job);
    // With a larger rank, several blocks read each element of R.
    const bool down_writes = reads_streams && uses_hopper_kernels(context) &&
                             job.rank <= kHeldRank && job.top_k == 0 && is_plain_bf16(job.block) &&
                             is_plain_bf16(job.shared);
    if (!reads_streams) {
        job.xn = packed(workspace, type, layout.xn_columns);
        job.xn_gap = -job.width & (DF_VEC - 1);
    }
    if (!reads_streams || (job.inject.data && !down_writes)) {
        DF_TRY(launch_norm(context, &job));
        job.inject.data = nullptr;
    }
    if (reads_streams) {
        partials.scales = reinterpret_cast<float *>(workspace + layout.scales);
    } else {
        job.r = job.xn;
        job.stream_bytes = (job.width + job.xn_gap) * job.xn.column_bytes;
    }
    DF_TRY(launch_prefill_16bit_down(context, job, partials));
    DF_TRY(launch_hidden(context, job, partials, hidden));
    return launch_prefill_16bit_up(context, job, partials, hidden);
}

df_status mix(const df_context *context, const df_residual_job *job, char *workspace) {
    const Layout layout(*job);
    const Operands operands = operands_of(*job);
    const bool needs_repack =
        !operands.is_plain || job->width != padded_width(*job) || job->rank != padded_rank(*job);
    df_residual_job repacked = *job;
    if (is_prefill_16bit(*job) && needs_repack) {
        DF_TRY(launch_repack(context, repacked, workspace + layout.weights));
    }
    const int step = is_prefill_16bit(*job) ? kPassTokens : kF32PassTokens;
    for (int first = 0; first < job->tokens; first += step) {
        const df_residual_job pass = df_residual_part(job, first, step);
        DF_TRY(is_prefill_16bit(pass)
                   ? mix_prefill_16bit(context, df_residual_part(&repacked, first, step), layout,
                                       workspace)
                   : mix_decode_or_prefill_f32(context, pass, operands, layout, workspace));
    }
    return DF_OK;
}

} // namespace

} // namespace df::residual

const df_residual_ops df_residual_on_cuda = {df::residual::launch_norm, df::residual::launch_gate,
                                             df::residual::mix, df::residual::mix_workspace,
                                             df::residual::launch_ngram};
