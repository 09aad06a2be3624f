#include "gpu/gdn_plan.h"

#include "error.h"
#include "gdn_job.h"

enum {
    MAX_CLUSTER = 8,
    MAX_GRID_Y = 65535,
    PROMPT_THREADS = DF_PROMPT_WARPS * DF_WARP,
    /* The features of a pass stay in an H100's L2 cache from one kernel to the next. */
    PASS_BYTES = 21 << 20,
    ALIGNMENT = 256,
};

#define TILING_SIZES(name, chunks, rows) {16 * (chunks), 8 * (rows)},
static const struct {
    int32_t columns, warp_rows;
} tilings[DF_TILINGS] = {DF_FOR_EACH_TILING(TILING_SIZES)};

/* A thin tiling does more loads for each FMA, but gives a head twice the warps. */
static int32_t tiling_of(const df_job *job, bool thin) {
    if (job->key_size <= 64) {
        return DF_TILING_64;
    }
    return job->key_size > 128 ? DF_TILING_256 : thin ? DF_TILING_128_THIN : DF_TILING_128;
}

static bool is_quad_aligned(const df_job_states *states) {
    return (uintptr_t)states->data % 16 == 0 &&
           (states->slot_stride | states->head_stride) % 4 == 0;
}

static bool states_are_aligned(const df_job_states *states) {
    return is_quad_aligned(states) && states->key_stride == 1 && states->value_stride % 4 == 0;
}

static bool is_packed_as(df_tensor tensor, int32_t bytes) {
    return !tensor.data || (df_type_bytes(tensor.type) == bytes && tensor.column_bytes == bytes);
}

/* Tensors that the job lacks fit any form, so a stage alone can have a tuned one. */
static int32_t form_of(const df_job *job) {
    const int32_t bytes = df_type_bytes(job->has_pre ? job->inputs[DF_Q].type : job->output.type);
    bool fits = (job->has_pre || job->has_post) && job->key_size == DF_TUNED_HEAD_SIZE &&
                job->value_size == DF_TUNED_HEAD_SIZE && is_packed_as(job->inputs[DF_Q], bytes) &&
                is_packed_as(job->z, bytes) && is_packed_as(job->output, bytes) &&
                is_packed_as(job->o, 4);
    for (int32_t input = 0; input < DF_INPUTS; input++) {
        fits &= is_packed_as(job->features[input], 4);
    }
    return !fits ? DF_FORM_ANY : bytes == 4 ? DF_FORM_F32 : DF_FORM_16_BIT;
}

static df_status enqueue(const df_gpu *gpu, df_gdn_launch launch) {
    return gpu->launch(gpu->context, &launch);
}

/* Enough shared memory to keep other blocks off a multiprocessor. A grid that starts early needs
 * this to spread out: its blocks would crowd onto the first multiprocessors to come free. */
static int32_t without_company(const df_gpu *gpu, int32_t shared_bytes) {
    return df_max(shared_bytes, gpu->shared_bytes / 2 + 1024);
}

/* ---- Windows ---- */

static int32_t window_tiling(const df_job *job, const df_window_geometry *geometry) {
    return geometry->split_bits > 0 ? DF_TILING_128_THIN : tiling_of(job, false);
}

/* Lays out shared memory and returns its bytes. */
static int64_t lay_out_window(const df_job *job, df_window_geometry *geometry) {
    const int32_t columns = tilings[window_tiling(job, geometry)].columns;
    const int32_t members = geometry->members;
    const int32_t pending = job->journal.verifies ? job->journal.max_pending : 0;
    geometry->k_at = geometry->tokens * columns;
    geometry->v_at = 2 * geometry->k_at;
    geometry->old_k_at = geometry->v_at + members * geometry->tokens * job->value_size;
    geometry->old_delta_at = geometry->old_k_at + pending * columns;
    geometry->bulk_at = geometry->old_delta_at + members * pending * geometry->block_rows;
    geometry->has_bulk_rows =
        geometry->split_bits > 0 && geometry->states_are_aligned && geometry->states_are_packed;
    const int32_t bulk_floats =
        geometry->block_rows * job->key_size + DF_WINDOW_WARPS * DF_BULK_GAP;
    geometry->mailbox_at = geometry->bulk_at + (geometry->has_bulk_rows ? bulk_floats : 0);
    geometry->gates_at = geometry->mailbox_at + 2;
    geometry->old_decay_at = geometry->gates_at + 2 * members * geometry->tokens;
    return (geometry->old_decay_at + members * pending) * (int64_t)sizeof(float);
}

static bool one_head_fits(const df_gpu *gpu, const df_job *job, int32_t tokens) {
    df_window_geometry geometry = {.tokens = tokens, .block_rows = job->value_size, .members = 1};
    return lay_out_window(job, &geometry) <= gpu->shared_bytes;
}

/* Longer sequences go to the prompt kernels, which cannot verify. */
static int32_t longest_window(const df_gpu *gpu, const df_job *job) {
    return job->journal.verifies || one_head_fits(gpu, job, DF_WINDOW_TOKENS)
               ? DF_WINDOW_TOKENS
               : DF_WINDOW_TOKENS / 2;
}

/* Into 4 blocks each if every block then has a multiprocessor, or else into 2 if all run at once.
 */
static void split_heads(const df_gpu *gpu, const df_job *job, df_window_geometry *geometry) {
    const int32_t most_rows = DF_WINDOW_WARPS * tilings[DF_TILING_128_THIN].warp_rows;
    const int32_t heads = job->batch.sequences * job->value_heads;
    for (int32_t bits = 2; bits > 0; bits--) {
        const int32_t rows = job->value_size >> bits;
        if (rows % 16 == 0 && rows <= most_rows && geometry->cluster << bits <= MAX_CLUSTER &&
            heads << bits <= (bits == 1 ? 2 : 1) * gpu->multiprocessors) {
            geometry->split_bits = bits;
            geometry->block_rows = rows;
            geometry->cluster <<= bits;
            return;
        }
    }
}

/* A small batch takes a block or more for each head, to reach many multiprocessors. A large one
 * gives a block several value heads of one key head, to prepare q and k once. To move their common
 * history, those must all meet: in one block, or in one cluster. */
static void share_out_heads(const df_gpu *gpu, const df_job *job, df_window_geometry *geometry) {
    const int32_t heads = job->batch.sequences * job->value_heads;
    const int32_t fewest =
        !geometry->moves_history ? 1 : df_ceil_div(job->group, gpu->has_clusters ? MAX_CLUSTER : 1);
    /* States that move a float at a time need many blocks in flight to keep memory busy. */
    const bool needs_many = !geometry->states_are_aligned &&
                            job->batch.sequences * job->key_heads > gpu->multiprocessors;
    const int32_t wanted = heads <= 2 * gpu->multiprocessors || needs_many
                               ? 1
                               : df_ceil_div(job->group, df_ceil_div(job->group, 4));
    geometry->members = df_max(fewest, wanted);
    geometry->split_bits = 0;
    geometry->block_rows = job->value_size;
    while (geometry->members > fewest && lay_out_window(job, geometry) > gpu->shared_bytes) {
        geometry->members--;
    }
    geometry->cluster = geometry->moves_history ? df_ceil_div(job->group, geometry->members) : 1;
    if (gpu->has_clusters && geometry->members == 1 && geometry->tokens <= DF_SPLIT_TOKENS &&
        job->key_size <= tilings[DF_TILING_128_THIN].columns) {
        split_heads(gpu, job, geometry);
    }
}

static int32_t delta_window_form(const df_job *job) {
    bool fits = job->key_size == DF_TUNED_HEAD_SIZE && job->value_size == DF_TUNED_HEAD_SIZE &&
                job->batch.checkpoints == 0 && is_packed_as(job->output, 2);
    for (int32_t input = DF_Q; input <= DF_V; input++) {
        fits &= is_packed_as(job->inputs[input], 2);
    }
    return fits ? DF_FORM_16_BIT | DF_FORM_DELTA : DF_FORM_ANY;
}

static int32_t window_form(const df_job *job) {
    if (!job->has_pre) {
        return delta_window_form(job);
    }
    const int32_t form = form_of(job);
    if (form != DF_FORM_ANY && job->journal.verifies) {
        return form | DF_FORM_VERIFY;
    }
    const bool is_plain = !job->journal.cursors && job->batch.checkpoints == 0 &&
                          job->histories.rows.type == job->inputs[DF_Q].type;
    return is_plain ? form : DF_FORM_ANY;
}

/* Whether each block should have a multiprocessor to itself. */
static bool runs_best_alone(const df_gpu *gpu, const df_job *job,
                            const df_window_geometry *geometry, int32_t blocks) {
    /* A large cluster needs all its multiprocessors free in one part of the chip. */
    const int32_t places =
        geometry->cluster > 2 ? gpu->multiprocessors * 3 / 4 : gpu->multiprocessors;
    /* Memory serves a large decode's reads and writes better with fewer blocks in flight. */
    const bool decodes = geometry->members > 1 &&
                         (!job->has_pre || (geometry->moves_history && geometry->tokens == 1));
    return gpu->starts_early && (blocks <= places || decodes);
}

static df_status launch_window(const df_gpu *gpu, const df_job *job) {
    const df_job_batch *batch = &job->batch;
    const df_job_states *states = &job->states;
    const bool moves_history = job->has_pre && (batch->commit_counts || batch->commit_count != 0 ||
                                                batch->checkpoints > 0);
    df_window_geometry geometry = {
        .tokens = df_min(batch->max_length, longest_window(gpu, job)),
        .moves_history = moves_history,
        .starts_early = gpu->starts_early,
        .states_are_aligned = states_are_aligned(states),
        .states_are_packed = is_quad_aligned(states) &&
                             (states->key_stride == 1 ? states->value_stride == job->key_size
                                                      : states->key_stride == job->value_size)};
    share_out_heads(gpu, job, &geometry);
    if (lay_out_window(job, &geometry) > gpu->shared_bytes) {
        /* Too many heads to meet, so the history moves in a launch of its own. */
        geometry.moves_history = false;
        share_out_heads(gpu, job, &geometry);
    }
    int32_t shared_bytes = (int32_t)lay_out_window(job, &geometry);
    /* The shortest runs that give no warp two, and leave the last ones free for the gates. */
    const int32_t runs = df_max((DF_WINDOW_WARPS - 1) / (DF_V + geometry.members), 1);
    const int32_t run_tokens = df_ceil_div(geometry.tokens, runs);
    geometry.run_tokens = run_tokens <= 2 ? run_tokens : DF_WINDOW_RUN_TOKENS(job->key_size);
    const int32_t blocks = df_ceil_div(job->group, geometry.members) << geometry.split_bits;
    geometry.has_multiprocessor =
        runs_best_alone(gpu, job, &geometry, blocks * job->key_heads * batch->sequences);
    if (geometry.has_multiprocessor) {
        shared_bytes = without_company(gpu, shared_bytes);
    }
    DF_TRY(enqueue(gpu, (df_gdn_launch){DF_KERNEL_WINDOW,
                                        window_tiling(job, &geometry),
                                        window_form(job),
                                        {blocks, job->key_heads, batch->sequences},
                                        DF_WINDOW_WARPS * DF_WARP,
                                        shared_bytes,
                                        geometry.cluster,
                                        {job, &geometry}}));
    return moves_history == geometry.moves_history
               ? DF_OK
               : df_gpu_store_histories(gpu, job, 1, geometry.tokens);
}

bool df_gpu_may_have_prompts(const df_gpu *gpu, const df_job *job) {
    return job->batch.max_length > longest_window(gpu, job);
}

df_status df_gpu_run_windows(const df_gpu *gpu, df_job *job) {
    if (job->journal.write_back_after == 0) {
        /* A large batch is bound by memory, so it writes seldom. A small one is bound by latency,
         * to which every replayed entry adds. */
        const bool is_small = job->batch.sequences * job->value_heads <= gpu->multiprocessors;
        job->journal.write_back_after = is_small ? 4 : DF_MAX_WRITE_BACK_AFTER;
    }
    /* If a window leaves no room for the journal, the states are brought up to date first. */
    const int32_t tokens = df_min(job->batch.max_length, longest_window(gpu, job));
    const bool replays = job->journal.verifies && one_head_fits(gpu, job, tokens);
    if (!replays) {
        job->journal.max_pending = 0;
    }
    if (!one_head_fits(gpu, job, tokens)) {
        return df_fail(DF_UNAVAILABLE,
                       "windows of %d tokens at this head size need more than the GPU's %d bytes "
                       "of shared memory",
                       tokens, gpu->shared_bytes);
    }
    if (job->journal.cursors && !replays) {
        DF_TRY(enqueue(gpu, (df_gdn_launch){.kernel = DF_KERNEL_SETTLE,
                                            .grid = {job->value_heads, job->batch.sequences, 1},
                                            .threads = PROMPT_THREADS,
                                            .arguments = {job}}));
    }
    return job->batch.cu_seqlens || !df_gpu_may_have_prompts(gpu, job) ? launch_window(gpu, job)
                                                                       : DF_OK;
}

/* ---- Prompts ---- */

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
    df_prompt_pass pass = {.shortest = longest_window(gpu, job) + 1,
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

/* ---- The cache ---- */

df_status df_gpu_transfer(const df_gpu *gpu, const df_job *job, const df_transfer *transfer) {
    return enqueue(gpu, (df_gdn_launch){.kernel = DF_KERNEL_TRANSFER,
                                        .grid = {job->value_heads, 1, 1},
                                        .threads = PROMPT_THREADS,
                                        .arguments = {job, transfer}});
}

df_status df_gpu_on_slots(const df_gpu *gpu, const df_slots_job *job) {
    const int32_t blocks = job->operation == DF_SLOTS_COMMIT ? 1 : 4 * gpu->multiprocessors;
    return enqueue(gpu,
                   (df_gdn_launch){.kernel = DF_KERNEL_ON_SLOTS,
                                   .grid = {blocks, 1, 1},
                                   .threads = DF_SLOTS_THREADS,
                                   .shared_bytes = DF_SLOTS_THREADS / DF_WARP * sizeof(uint32_t),
                                   .arguments = {job, &blocks}});
}
