/* The gated residual on a CPU: shares the work among threads. */
#include "cpu/residual_kernels.h"
#include "residual_backend.h"

enum {
    VECTOR = 16,
    ITEM_ELEMENTS = 1 << 15, /* less than this is not worth handing to another thread */
    THREADS_A_TILE = 2,
    MAX_TILES = 32
};

typedef struct token_loop {
    const df_residual_job *job;
    void (*kernel)(const df_residual_job *job, int32_t first, int32_t end);
    int32_t tokens_an_item;
} token_loop;

static void run_tokens(const void *argument, int64_t item, df_worker worker) {
    (void)worker;
    const token_loop *loop = argument;
    const int32_t first = (int32_t)item * loop->tokens_an_item;
    loop->kernel(loop->job, first, df_min(first + loop->tokens_an_item, loop->job->tokens));
}

static df_status for_each_token(const df_context *context, token_loop loop) {
    loop.tokens_an_item = df_ceil_div(ITEM_ELEMENTS, loop.job->streams * loop.job->width);
    df_for_each_item(context, df_ceil_div(loop.job->tokens, loop.tokens_an_item), run_tokens,
                     &loop);
    return DF_OK;
}

static const df_residual_row_kernels *row_kernels(const df_context *context) {
    return DF_FOR_ISA(df_isa_of(context), df_residual_rows);
}

static df_status norm(const df_context *context, const df_residual_job *job) {
    return for_each_token(context, (token_loop){.job = job, .kernel = row_kernels(context)->norm});
}

static df_status gate(const df_context *context, const df_residual_job *job) {
    return for_each_token(context, (token_loop){.job = job, .kernel = row_kernels(context)->gate});
}

static int32_t round_up(int32_t count, int32_t unit) { return df_ceil_div(count, unit) * unit; }

/* How many tokens pass through the three phases together. */
static int32_t part_tokens(const df_context *context, const df_residual_job *job) {
    if (job->tokens <= DF_MIX_WINDOW) {
        return job->tokens;
    }
    const int32_t tiles = df_min(df_ceil_div(df_thread_count(context), THREADS_A_TILE), MAX_TILES);
    return df_min(tiles * DF_MIX_TILE, round_up(job->tokens, DF_MIX_TILE));
}

static int64_t xn_floats(const df_residual_job *job) {
    return round_up(job->streams * job->width, VECTOR);
}

/* With room for the rows of inject_weight, and for a panel that starts at the last of them. */
static int64_t hidden_floats(const df_residual_job *job) {
    return round_up(job->rank + job->streams + DF_MIX_PANEL, VECTOR);
}

static size_t mix_workspace(const df_context *context, const df_residual_job *job) {
    return (size_t)(part_tokens(context, job) * (xn_floats(job) + hidden_floats(job))) *
           sizeof(float);
}

static void write_token(const void *argument, int64_t token, df_worker worker) {
    (void)worker;
    const df_mix_part *part = argument;
    part->rows->write(&part->job, token, df_mix_scales(part, token));
}

static df_status mix(const df_context *context, const df_residual_job *job, char *workspace) {
    const bool window = job->tokens <= DF_MIX_WINDOW;
    const df_backend isa = df_isa_of(context);
    const df_mix_kernels *kernels =
        window ? DF_FOR_ISA(isa, df_mix_window) : DF_FOR_ISA(isa, df_mix_prompt);
    const int32_t step = part_tokens(context, job);
    const int32_t rows = df_down_row_count(job);
    df_mix_part part = {.rows = row_kernels(context),
                        .xn = (float *)workspace,
                        .hidden = (float *)workspace + step * xn_floats(job),
                        .xn_stride = xn_floats(job) * (window ? 1 : DF_MIX_TILE),
                        .hidden_stride = hidden_floats(job) * (window ? 1 : DF_MIX_TILE),
                        .up_items = df_ceil_div(job->width, DF_MIX_COLUMNS)};
    for (int32_t first = 0; first < job->tokens; first += step) {
        part.job = df_residual_part(job, first, step);
        const int32_t tokens = part.job.tokens;
        const int64_t tiles = df_ceil_div(tokens, DF_MIX_TILE);
        /* An item of a prompt streams its tile's whole xn, so there are no more than threads. */
        const int32_t shares = df_thread_count(context) / (int32_t)tiles;
        part.down_rows =
            window ? DF_MIX_DOWN_ROWS : round_up(df_ceil_div(rows, shares), DF_MIX_PANEL);
        part.down_items = df_ceil_div(rows, part.down_rows);
        if (!window) {
            df_for_each_item(context, tokens, write_token, &part);
        }
        df_for_each_item(context,
                         window ? tokens : df_ceil_div(tokens, DF_MIX_GROUP) * job->streams,
                         kernels->norm, &part);
        df_for_each_item(context, tiles * part.down_items, kernels->down, &part);
        df_for_each_item(context, tiles * part.up_items, kernels->up, &part);
    }
    return DF_OK;
}

const df_residual_backend *df_cpu_residual(void) {
    static const df_residual_backend backend = {norm, gate, mix, mix_workspace};
    return &backend;
}
