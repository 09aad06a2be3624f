// The gated residual on CUDA: the mix's workspace, and the choice among its kernels.
#include "gpu/cuda/residual/mix.cuh"

#include <algorithm>

#include "gpu/cuda/residual/ngram.cuh"
#include "residual/ops.h"

namespace df::residual {

namespace {

// A prompt goes in passes, which bounds the workspace. Where xn is not stored, long ones need
// little more of it, and leave fewer gaps between kernels.
constexpr int kPassTokens = 2048;
constexpr int kLongPassTokens = 2 * kPassTokens;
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
        const int64_t xn_tokens = df_min(job.tokens, kPassTokens);
        // The size for one pass must serve any number of tokens.
        const int64_t tokens = job.tokens < kPassTokens ? job.tokens : kLongPassTokens;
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
        hidden = after(0, std::max(2 * xn_tokens, 4 * f32_tokens) * xn_columns);
        sums = after(hidden, 4 * tokens * padded_rank(job));
        scales =
            after(sums, std::max({2 * prefill_16bit_rows, 4 * prefill_f32_rows, 4 * decode_rows}) *
                            partial_columns);
        weights = after(scales, 4 * tokens * job.streams);
        end = after(weights, job.tokens <= DF_MIX_WINDOW ? 0 : repacked_bytes(job));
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

bool is_plain(df_tensor rows, int type) {
    return !rows.data || (rows.type == type && df_has_aligned_rows(rows));
}

bool hopper_holds_rank(const df_context *context, const df_residual_job &job) {
    return uses_hopper_kernels(context) && job.rank <= kHeldRank;
}

// Whether the kernels for 16-bit weights can read them in place of xn.
bool has_plain_streams(const df_context *context, const df_residual_job &job) {
    const int type = job.down.type;
    const bool takes_norm = hopper_holds_rank(context, job)
                                ? job.norm.type == type || job.norm.type == DF_TYPE_F32
                                : job.norm.type == type && type == DF_TYPE_BF16;
    return takes_norm && job.r.type == type && df_has_aligned_streams(&job) &&
           job.width == padded_width(job);
}

// If it reads the streams. With a larger rank, several blocks read each element of R.
bool down_makes_any_write(const df_context *context, const df_residual_job &job) {
    const int type = job.down.type;
    return !job.inject.data || (hopper_holds_rank(context, job) && job.top_k == 0 &&
                                is_plain(job.block, type) && is_plain(job.shared, type));
}

bool is_resident(const df_context *context, const df_residual_job &job) {
    return has_plain_streams(context, job) && fits_resident_up(context, job) &&
           fits_resident_down(job);
}

// With 16-bit weights, whether the kernels multiply first and scale after, so that xn is never
// stored.
bool skips_xn(const df_context *context, const df_residual_job &job) {
    const bool is_short_and_wide =
        job.norm.type != DF_TYPE_BF16 && job.tokens <= sm90::kMostWideXnTokens;
    return is_short_and_wide ? is_resident(context, job) : has_plain_streams(context, job);
}

// Whether mix_prefill_16bit or mix_resident runs. The latter beats mix_decode by needing no kernel
// for the norm.
bool is_prefill_16bit(const df_context *context, const df_residual_job &job) {
    const int type = weights_type(job);
    return type != DF_TYPE_F32 && job.tokens > DF_MIX_WINDOW &&
           (!fits_decode_kernels(job, type) ||
            (is_resident(context, job) && down_makes_any_write(context, job)));
}

// Of the next pass, with `left` tokens to go. A long one that is not full would leave
// multiprocessors idle.
int pass_tokens(const df_context *context, const df_residual_job &job, int left) {
    if (!is_prefill_16bit(context, job)) {
        return kF32PassTokens;
    }
    const bool is_long =
        left >= kLongPassTokens && hopper_holds_rank(context, job) && skips_xn(context, job);
    return is_long ? kLongPassTokens : kPassTokens;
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

    const bool reads_streams = skips_xn(context, job);
    if (!reads_streams) {
        job.xn = packed(workspace, type, layout.xn_columns);
        job.xn_gap = -job.width & (DF_VEC - 1);
    }
    if (!reads_streams || !down_makes_any_write(context, job)) {
        DF_TRY(launch_norm(context, &job));
        job.inject.data = nullptr;
    }
    if (reads_streams) {
        partials.scales = reinterpret_cast<float *>(workspace + layout.scales);
    } else {
        job.r = job.xn;
        job.stream_bytes = (job.width + job.xn_gap) * job.xn.column_bytes;
    }
    const bool down_is_resident = reads_streams && is_resident(context, job);
    const bool up_is_resident = fits_resident_up(context, job);
    DF_TRY((down_is_resident ? launch_resident_down : launch_prefill_16bit_down)(context, job,
                                                                                 partials));
    DF_TRY(launch_hidden(context, job, partials, hidden, !up_is_resident));
    return (up_is_resident ? launch_resident_up : launch_prefill_16bit_up)(context, job, partials,
                                                                           hidden);
}

df_status mix(const df_context *context, const df_residual_job *job, char *workspace) {
    const Layout layout(*job);
    const Operands operands = operands_of(*job);
    const bool needs_repack =
        !operands.is_plain || job->width != padded_width(*job) || job->rank != padded_rank(*job);
    df_residual_job repacked = *job;
    if (is_prefill_16bit(context, *job) && needs_repack) {
        DF_TRY(launch_repack(context, repacked, workspace + layout.weights));
    }
    for (int first = 0, step = 0; first < job->tokens; first += step) {
        step = pass_tokens(context, *job, job->tokens - first);
        const df_residual_job pass = df_residual_part(job, first, step);
        DF_TRY(is_prefill_16bit(context, pass)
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
