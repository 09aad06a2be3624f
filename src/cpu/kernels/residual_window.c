/* The mix of up to 8 tokens. It is bound by the weights, which stream through once as dot products:
 * 16 partial sums a row and token, then the tree. */
#include "cpu/residual_kernels.h"
#include "cpu/residual_rows.h"
#include "residual_maths.h"

enum {
    ROWS = VF_LANES, /* so that vf_sum_each ends them together */
    DEPTH = 1024,    /* of a pass, so that the tokens' values stay in L1 */
    MOST_TOKENS = VF_REGISTERS >= 16 ? 4 : 2
};

_Static_assert(DF_MIX_DOWN_ROWS - ROWS == 0 && DF_MIX_COLUMNS % ROWS == 0, "items are row blocks");

/* Two weight rows and what they multiply. */
typedef struct pair {
    const char *rows[2];
    const char *upcoming[2]; /* to prefetch */
    const float *x;
    int64_t x_stride;
    int32_t depth;
} pair;

/* sums[token * ROWS + row] */
DF_INLINE void dot_tile(const pair *p, int32_t type, int32_t tokens, vf *sums) {
    vf tile[MOST_TOKENS][2];
    for (int64_t t = 0; t < tokens; t++) {
        tile[t][0] = sums[t * ROWS];
        tile[t][1] = sums[t * ROWS + 1];
    }
    for (int64_t i = 0; i < p->depth; i += VF_LANES) {
#pragma GCC unroll 2
        for (int32_t r = 0; r < 2; r++) {
            __builtin_prefetch(p->upcoming[r] + i * df_type_bytes(type), 0, 2);
            const vf weight = vf_load_as(type, p->rows[r], i);
#pragma GCC unroll 4
            for (int32_t t = 0; t < tokens; t++) {
                tile[t][r] = vf_fma(weight, vf_load(p->x + t * p->x_stride + i), tile[t][r]);
            }
        }
    }
    for (int64_t t = 0; t < tokens; t++) {
        sums[t * ROWS] = tile[t][0];
        sums[t * ROWS + 1] = tile[t][1];
    }
}

DF_INLINE void dot_tokens(pair p, int32_t type, int32_t tokens, vf *sums) {
    while (tokens > 0) {
        const int64_t step = tokens >= MOST_TOKENS ? MOST_TOKENS : df_min(tokens, 2);
        if (step == MOST_TOKENS) {
            dot_tile(&p, type, MOST_TOKENS, sums);
        } else if (step == 2) {
            dot_tile(&p, type, 2, sums);
        } else {
            dot_tile(&p, type, 1, sums);
        }
        tokens -= (int32_t)step;
        p.x += step * p.x_stride;
        sums += step * ROWS;
    }
}

/* One pass of two rows, from column `start` of `depth` on. */
static void dot_pair(pair p, const df_tensor rows[2], int32_t start, int32_t depth, int32_t tokens,
                     vf *sums) {
    const bool in_place = rows[0].type == rows[1].type && is_packed(rows[0]) &&
                          is_packed(rows[1]) && p.depth % VF_LANES == 0;
    float scratch[2][DEPTH];
    for (int32_t i = 0; i < 2; i++) {
        const df_tensor row = df_tensor_at(rows[i], 0, start);
        if (!in_place) {
            load_padded(row, p.depth, scratch[i]);
        }
        p.rows[i] = in_place ? row.data : (const char *)scratch[i];
        /* The same row in the next pass, or after a single pass, in the next block. */
        p.upcoming[i] =
            (depth > DEPTH ? df_tensor_at(row, 0, DEPTH) : df_tensor_at(row, ROWS, 0)).data;
    }
    if (!in_place || rows[0].type == DF_TYPE_F32) {
        dot_tokens(p, DF_TYPE_F32, tokens, sums);
    } else if (rows[0].type == DF_TYPE_BF16) {
        dot_tokens(p, DF_TYPE_BF16, tokens, sums);
    } else {
        dot_tokens(p, DF_TYPE_F16, tokens, sums);
    }
}

/* dots[t] gets, in lane r, row r times token t's x. */
static void dot_rows(const df_tensor rows[ROWS], int32_t depth, const float *x, int64_t x_stride,
                     int32_t tokens, vf *dots) {
    vf sums[DF_MIX_WINDOW * ROWS];
    for (int32_t i = 0; i < tokens * ROWS; i++) {
        sums[i] = vf_zero();
    }
    for (int32_t start = 0; start < depth; start += DEPTH) {
        const pair p = {
            .x = x + start, .x_stride = x_stride, .depth = df_min(DEPTH, depth - start)};
        for (int32_t r = 0; r < ROWS; r += 2) {
            dot_pair(p, rows + r, start, depth, tokens, sums + r);
        }
    }
    for (int64_t t = 0; t < tokens; t++) {
        dots[t] = vf_sum_each(sums + t * ROWS);
    }
}

static void norm(const void *argument, int64_t token, int32_t worker) {
    (void)worker;
    const df_mix_part *part = argument;
    float *xn_end = part->xn + (token + 1) * part->xn_stride;
    vf_store(xn_end - VF_LANES, vf_zero());
    memset(part->hidden + token * part->hidden_stride, 0,
           (size_t)part->hidden_stride * sizeof(float));
    df_residual_job job = part->job;
    job.xn = df_f32_tensor(part->xn, part->xn_stride);
    part->rows->norm(&job, token);
}

static void down(const void *argument, int64_t item, int32_t worker) {
    (void)worker;
    const df_mix_part *part = argument;
    const df_residual_job *job = &part->job;
    const int32_t first = (int32_t)item * ROWS;
    const int32_t count = df_min(ROWS, df_down_row_count(job) - first);
    df_tensor rows[ROWS];
    for (int32_t r = 0; r < ROWS; r++) {
        rows[r] = df_down_row(job, first + df_min(r, count - 1));
    }
    vf dots[DF_MIX_WINDOW];
    dot_rows(rows, job->streams * job->width, part->xn, part->xn_stride, job->tokens, dots);
    for (int32_t t = 0; t < job->tokens; t++) {
        float sums[ROWS];
        float hidden[ROWS];
        vf_store(sums, dots[t]);
        vf_store(hidden, residual_hidden(job, dots[t]));
        for (int32_t r = 0; r < count; r++) {
            if (first + r < job->rank) {
                part->hidden[t * part->hidden_stride + first + r] = hidden[r];
            } else {
                store_element(df_tensor_at(job->next_inject, t, first + r - job->rank), sums[r]);
            }
        }
    }
}

static void mix_columns(const df_mix_part *part, int32_t column, int32_t count) {
    const df_residual_job *job = &part->job;
    vf sums[DF_MIX_WINDOW];
    for (int32_t t = 0; t < job->tokens; t++) {
        sums[t] = vf_zero();
    }
    for (int32_t c = 0; c < job->streams; c++) {
        const int32_t channel = c * job->width + column;
        df_tensor rows[ROWS];
        for (int32_t r = 0; r < ROWS; r++) {
            rows[r] = df_tensor_at(job->up, channel + df_min(r, count - 1), 0);
        }
        vf gates[DF_MIX_WINDOW];
        dot_rows(rows, job->rank, part->hidden, part->hidden_stride, job->tokens, gates);
        for (int32_t t = 0; t < job->tokens; t++) {
            /* Lanes past `count` read on into the workspace, and are not stored. */
            const vf xn = vf_load(part->xn + t * part->xn_stride + channel);
            sums[t] = residual_add_gated(sums[t], gates[t], xn);
        }
    }
    for (int32_t t = 0; t < job->tokens; t++) {
        store_lanes(df_tensor_at(job->mixed, t, column), count, residual_mean(job, sums[t]));
    }
}

static void up(const void *argument, int64_t item, int32_t worker) {
    (void)worker;
    const df_mix_part *part = argument;
    const int32_t first = (int32_t)item * DF_MIX_COLUMNS;
    const int32_t end = df_min(first + DF_MIX_COLUMNS, part->job.width);
    for (int32_t column = first; column < end; column += ROWS) {
        mix_columns(part, column, end - column < ROWS ? end - column : ROWS);
    }
}

const df_mix_kernels DF_THIS_ISA(df_mix_window) = {norm, down, up};
