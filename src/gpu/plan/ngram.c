#include "gpu/plan/ngram.h"

/* A block of the gates takes more tokens only while this many blocks remain: an H100 holds 400. */
enum { FEWEST_GATE_BLOCKS = 800 };

/* Up to this many tokens, an H100 runs nearly all blocks of the convolution at once. */
enum { MOST_SHORT_TOKENS = 128 };

static bool is_tuned(df_tensor rows) {
    return !rows.data || (rows.type == DF_TYPE_BF16 && df_has_aligned_rows(rows));
}

static bool has_tuned_streams(const df_ngram_job *job) {
    return job->residual.width % DF_VEC == 0 && job->residual.stream_bytes % 16 == 0 &&
           is_tuned(job->residual.r) && is_tuned(job->value);
}

static bool has_tuned_gates(const df_ngram_job *job) {
    const df_residual_job *residual = &job->residual;
    return has_tuned_streams(job) && is_tuned(job->key) && is_tuned(job->key_norm) &&
           is_tuned(residual->norm) && is_tuned(residual->block) && is_tuned(residual->shared) &&
           residual->top_k == 0;
}

static bool has_tuned_convolution(const df_ngram_job *job) {
    return has_tuned_streams(job) && is_tuned(job->conv_norm) && is_tuned(job->conv) &&
           is_tuned(job->histories.rows) && job->histories.slot_bytes % 16 == 0 &&
           job->dilation == DF_NGRAM_TUNED_DILATION;
}

static bool only_decodes(const df_ngram_job *job) {
    const df_job_batch *batch = &job->batch;
    return !batch->cu_seqlens && batch->max_length == 1 && batch->checkpoints == 0 &&
           job->draft_rows == 0 && !job->accepted;
}

static df_ngram_geometry geometry_of(df_ngram_variant variant, int32_t blocks_x, int32_t items,
                                     int32_t threads) {
    return (df_ngram_geometry){
        variant,
        {blocks_x, df_min(items, DF_NGRAM_GRID_ROWS), df_ceil_div(items, DF_NGRAM_GRID_ROWS)},
        threads,
        items,
        1};
}

/* Each warp of a tile takes a chain. A short call's time is that of one warp, so its chains are
 * short and each row of a history has a warp. Small blocks share a long one's work more evenly. */
static df_ngram_geometry plan_convolution(const df_ngram_job *job) {
    const df_residual_job *residual = &job->residual;
    const bool has_chains = job->batch.max_length > df_ngram_reach(job);
    const bool is_long = has_chains && residual->tokens > MOST_SHORT_TOKENS;
    const int32_t warps = is_long ? DF_NGRAM_PROMPT_WARPS : df_ngram_reach(job);
    const int32_t length = is_long ? DF_NGRAM_CHAIN : DF_NGRAM_CHAIN / 2;
    const int32_t chains = job->dilation * df_ceil_div(residual->tokens, job->dilation * length);
    df_ngram_geometry geometry = geometry_of(
        has_tuned_convolution(job) ? DF_NGRAM_TUNED_CONVOLVE : DF_NGRAM_CONVOLVE,
        residual->streams * df_ceil_div(residual->width, DF_SUM_COLUMNS),
        job->batch.sequences + (has_chains ? df_ceil_div(chains, warps) : 0), 32 * warps);
    geometry.tokens = length;
    return geometry;
}

df_ngram_plan df_plan_ngram(const df_ngram_job *job) {
    const df_residual_job *residual = &job->residual;
    const int32_t threads = df_norm_threads(residual->width);
    if (only_decodes(job) && has_tuned_gates(job) && has_tuned_convolution(job) &&
        residual->width <= threads * DF_VEC) {
        return (df_ngram_plan){
            1, {geometry_of(DF_NGRAM_TUNED_DECODE, residual->streams, residual->tokens, threads)}};
    }
    const int32_t tokens =
        df_min(df_max(residual->tokens / (FEWEST_GATE_BLOCKS / residual->streams), 1),
               DF_NGRAM_GATE_TOKENS);
    df_ngram_geometry gates =
        geometry_of(has_tuned_gates(job) ? DF_NGRAM_TUNED_GATES : DF_NGRAM_GATES, residual->streams,
                    df_ceil_div(residual->tokens, tokens), threads);
    gates.tokens = tokens;
    return (df_ngram_plan){2, {gates, plan_convolution(job)}};
}
