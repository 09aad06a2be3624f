/* The CPU kernels of the gated residual, one table for each instruction set. */
#ifndef DF_CPU_RESIDUAL_KERNELS_H
#define DF_CPU_RESIDUAL_KERNELS_H

#include "cpu/isa.h"
#include "cpu/threads.h"
#include "residual_job.h"

typedef struct df_residual_row_kernels {
    /* Writes one token's streams, and gives the norm's scale for each. */
    void (*write)(const df_residual_job *job, int64_t token, float *scales);
    /* Writes these tokens, then fills their rows of xn if the job has one. */
    void (*norm)(const df_residual_job *job, int32_t first, int32_t end);
    void (*gate)(const df_residual_job *job, int32_t first, int32_t end);
} df_residual_row_kernels;

enum {
    DF_MIX_TILE = 64,     /* tokens that share one pass over the weights of a prompt's mix */
    DF_MIX_GROUP = 16,    /* of which this many fill a vector */
    DF_MIX_DOWN_ROWS = 4, /* an item of a window's down product */
    DF_MIX_PANEL = 6,     /* weight rows that a prompt multiplies at once */
    DF_MIX_COLUMNS = 48   /* an item of the up product */
};

/* Part of a mix. A window's xn and hidden are [token][stride], padded with zeros to whole vectors.
 * A prompt's are [tile][group][channel or row][DF_MIX_GROUP tokens]. */
typedef struct df_mix_part {
    df_residual_job job;
    const df_residual_row_kernels *rows;
    float *xn, *hidden;
    int64_t xn_stride, hidden_stride; /* a token of a window; a tile of a prompt */
    int32_t down_rows;                /* an item */
    int32_t down_items, up_items;     /* a tile */
} df_mix_part;

/* A prompt's tokens are written first. The norm's scales wait where `hidden` will be. */
DF_INLINE float *df_mix_scales(const df_mix_part *part, int64_t token) {
    return part->hidden + token * DF_MAX_STREAMS;
}

/* The three phases of a mix, each on a df_mix_part. */
typedef struct df_mix_kernels {
    df_item_task *norm; /* an item is a token of a window, or a stream of a prompt's group */
    df_item_task *down;
    df_item_task *up;
} df_mix_kernels;

/* The down product's rows: those of `down`, then those of inject_weight. */
DF_INLINE int32_t df_down_row_count(const df_residual_job *job) {
    return job->rank + (job->inject_weight.data ? job->streams : 0);
}

DF_INLINE df_tensor df_down_row(const df_residual_job *job, int32_t row) {
    return row < job->rank ? df_tensor_at(job->down, row, 0)
                           : df_tensor_at(job->inject_weight, row - job->rank, 0);
}

DF_DECLARE_FOR_EACH_ISA(df_residual_row_kernels, df_residual_rows);
DF_DECLARE_FOR_EACH_ISA(df_mix_kernels, df_mix_window);
DF_DECLARE_FOR_EACH_ISA(df_mix_kernels, df_mix_prompt);

#endif
