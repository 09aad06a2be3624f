/* Turns the long sequences of a job, and its stages alone, into launches. */
#include "error.h"
#include "gpu/gdn_plan_common.h"
#include "gpu/gdn_prompt_geometry.h"

enum {
    MAX_GRID_Y = 65535,
    /* The features of a pass stay in an H100's L2 cache from one kernel to the next. */
    PASS_BYTES = 21 << 20,
    ALIGNMENT = 256,
};

static df_status launch_warps(const df_gpu *gpu, df_gdn_kernel kernel, bool is_wide, int32_t warps,
                              int32_t grid_y, const df_job *job, const df_prompt_pass *pass) {
    return enqueue(
        gpu, (df_gdn_launch){.kernel = kernel,
                             .variant = is_wide,
                             .form = kernel == DF_KERNEL_HISTORIES ? DF_FORM_ANY : form_of(job),
                             .grid = {df_ceil_div(warps, DF_PROMPT_WARPS), grid_y, 1},
                             .threads = PROMPT_THREADS,
                             .arguments = {job, pass}});
}

static df_status launch_pre(const df_gpu *gpu, const df_job *job, const df_prompt_pass *pass) {
    const bool is_wide = df_max(job->key_size, job->value_size) > DF_PIECE;
    return launch_warps(gpu, DF_KERNEL_PRE, is_wide,
                        df_strip_count(job) + df_ceil_div(job->value_heads, DF_GATE_HEADS),
                        df_ceil_div(pass->end - pass->begin, DF_RUN_TOKENS), job, pass);
}

static df_status launch_post(const df_gpu *gpu, const df_job *job, const df_prompt_pass *pass) {
    return launch_warps(gpu, DF_KERNEL_POST, job->value_size > DF_PIECE, job->value_heads,
                        pass->end - pass->begin, job, pass);
}

static df_status launch_scan(const df_gpu *gpu, const df_job *job, df_prompt_pass *pass) {
    /* Thin while that leaves each of a multiprocessor's four schedulers at most one warp. */
    const int32_t thin_rows = DF_PROMPT_WARPS * tilings[DF_TILING_128_THIN].warp_rows;
    const int32_t sequences =
        df_min(job->batch.sequences, df_ceil_div(pass->end - pass->begin, DF_WINDOW_TOKENS) + 1);
    const int32_t tiling =
        tiling_of(job, df_job_width(job) <= (int64_t)thin_rows * gpu->multiprocessors);
    const int32_t rows = DF_PROMPT_WARPS * tilings[tiling].warp_rows;
    const int32_t blocks = df_ceil_div(job->value_size, rows);
    const int32_t token_bytes =
        2 * (2 * tilings[tiling].columns + rows + 2) * (int32_t)sizeof(float);
    pass->stage_tokens = df_min(gpu->shared_bytes / token_bytes / 2 * 2, 32);
    pass->sequence_step =
        df_min(sequences, df_ceil_div(4 * gpu->multiprocessors, blocks * job->value_heads));
    int32_t shared_bytes = pass->stage_tokens * token_bytes;
    if (gpu->starts_early &&
        blocks * job->value_heads * pass->sequence_step <= gpu->multiprocessors) {
        shared_bytes = without_company(gpu, shared_bytes);
    }
    return enqueue(gpu, (df_gdn_launch){.kernel = DF_KERNEL_SCAN,
                                        .variant = tiling,
                                        .grid = {blocks, job->value_heads, pass->sequence_step},
                                        .threads = PROMPT_THREADS,
                                        .shared_bytes = shared_bytes,
                                        .arguments = {job, pass}});
}

/* The workspace: two carried states if there are several passes, then for the rows of a pass the
 * features and a word that says whether the row is live. */
static int32_t row_bytes(const df_job *job) {
    return (int32_t)(df_job_channels(job) + 2 * (int64_t)job->value_heads + 1) *
           (int32_t)sizeof(float);
}

static int32_t pass_rows(const df_job *job) {
    const int32_t fitting =
        df_max(PASS_BYTES / row_bytes(job) / DF_WINDOW_TOKENS, 1) * DF_WINDOW_TOKENS;
    return df_min(df_min(fitting, MAX_GRID_Y), job->batch.tokens);
}

static int64_t carry_floats(const df_job *job) {
    return pass_rows(job) < job->batch.tokens ? df_job_width(job) * job->key_size : 0;
}

size_t df_gpu_workspace(const df_gpu *gpu, const df_job *job) {
    if (!df_gpu_may_have_prompts(gpu, job)) {
        return 0;
    }
    return ALIGNMENT + 2 * (size_t)carry_floats(job) * sizeof(float) +
           (size_t)pass_rows(job) * (size_t)row_bytes(job);
}

df_status df_gpu_run_prompts(const df_gpu *gpu, df_job *job) {
    const int32_t rows = pass_rows(job);
    char *start = gpu->context->workspace;
    float *carries = (float *)(start + -(uintptr_t)start % ALIGNMENT);
    float *next = carries + 2 * carry_floats(job);
    for (int32_t input = 0; input < DF_INPUTS; input++) {
        job->features[input] = df_f32_tensor(next, df_job_columns(job, input));
        next += rows * df_job_columns(job, input);
    }
    job->o = job->features[DF_V];
    df_prompt_pass pass = {.shortest = df_gpu_longest_window(gpu, job) + 1,
                           .longest = DF_MAX_TOKENS,
                           .states_are_aligned = states_are_aligned(&job->states),
                           .live = (int32_t *)next};
    for (int32_t index = 0; pass.end < job->batch.tokens; index++) {
        pass.begin = pass.origin = pass.end;
        pass.end = df_min(pass.begin + rows, job->batch.tokens);
        pass.carry_in = carries + index % 2 * carry_floats(job);
        pass.carry_out = carries + (index + 1) % 2 * carry_floats(job);
        DF_TRY(launch_pre(gpu, job, &pass));
        DF_TRY(launch_scan(gpu, job, &pass));
        DF_TRY(launch_post(gpu, job, &pass));
    }
    return job->has_pre ? df_gpu_store_histories(gpu, job, pass.shortest, pass.longest) : DF_OK;
}

df_status df_gpu_store_histories(const df_gpu *gpu, const df_job *job, int32_t shortest,
                                 int32_t longest) {
    const df_prompt_pass pass = {.shortest = shortest, .longest = longest};
    return launch_warps(gpu, DF_KERNEL_HISTORIES, false, df_strip_count(job), job->batch.sequences,
                        job, &pass);
}

static df_status run_stage_alone(const df_gpu *gpu, const df_job *job,
                                 df_status (*launch)(const df_gpu *, const df_job *,
                                                     const df_prompt_pass *)) {
    df_prompt_pass pass = {0};
    while (pass.end < job->batch.tokens) {
        pass.begin = pass.end;
        pass.end = df_min(pass.begin + MAX_GRID_Y, job->batch.tokens);
        DF_TRY(launch(gpu, job, &pass));
    }
    return DF_OK;
}

df_status df_gpu_pre(const df_gpu *gpu, const df_job *job) {
    DF_TRY(run_stage_alone(gpu, job, launch_pre));
    return df_gpu_store_histories(gpu, job, 1, DF_MAX_TOKENS);
}

df_status df_gpu_post(const df_gpu *gpu, const df_job *job) {
    return run_stage_alone(gpu, job, launch_post);
}
