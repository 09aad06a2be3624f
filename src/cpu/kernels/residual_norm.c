/* Write + norm, and gate-and-mean, a token at a time. A stream is normed right after its write,
 * while it is in L1. Rows are taken a piece at a time, so any width needs only the stack. */
#include "cpu/residual_kernels.h"
#include "cpu/residual_rows.h"
#include "cpu/simd/streaming.h"
#include "residual_maths.h"

enum {
    SPAN = DF_SUM_COLUMNS,
    PIECE = 16 * SPAN,
    MOST_TERMS = 16,
    AHEAD = 256,              /* columns, for prefetches within a row */
    STREAMING_BYTES = 1 << 25 /* of xn: more than this would leave the caches before it is read */
};

/* Calls `function(type, ...)` with the type as a constant, which keeps branches out of its loops.
 */
#define WITH_TYPE(type, function, ...)                                                             \
    ((type) == DF_TYPE_F32    ? function(DF_TYPE_F32, __VA_ARGS__)                                 \
     : (type) == DF_TYPE_BF16 ? function(DF_TYPE_BF16, __VA_ARGS__)                                \
                              : function(DF_TYPE_F16, __VA_ARGS__))

DF_INLINE void prefetch_column(int32_t type, const char *row, int64_t i) {
    __builtin_prefetch(row + i * df_type_bytes(type));
}

/* Rows of one type to be added in one loop: memory is fastest with many rows in flight. */
typedef struct terms {
    int32_t type, count;
    float *scratch; /* a piece */
    float weights[MOST_TERMS];
    const char *rows[MOST_TERMS];
} terms;

DF_INLINE void fold_vectors(int32_t type, float *sum, const terms *t, int32_t count) {
    for (int32_t i = 0; i < count; i += VF_LANES) {
        vf total = vf_load(sum + i);
        for (int32_t e = 0; e < t->count; e++) {
            prefetch_column(type, t->rows[e], i + AHEAD);
            total = residual_fold(total, vf_splat(t->weights[e]), vf_load_as(type, t->rows[e], i));
        }
        vf_store(sum + i, total);
    }
}

static void fold_terms(float *sum, terms *t, int32_t count) {
    if (t->count > 0) {
        WITH_TYPE(t->type, fold_vectors, sum, t, count);
    }
    t->count = 0;
}

/* Adds a weighted row to `sum`, now or with a later fold_terms. */
static void add_term(float *sum, terms *t, float weight, df_tensor row, int32_t count) {
    const df_tensor term = as_vectors(row, count, t->scratch);
    if (t->count == MOST_TERMS || t->type != term.type) {
        fold_terms(sum, t, count);
    }
    t->type = term.type;
    t->weights[t->count] = weight;
    t->rows[t->count++] = term.data;
    if (term.data != row.data) {
        fold_terms(sum, t, count);
    }
}

static float sigmoid_of(df_tensor at) {
    float lanes[VF_LANES];
    vf_store(lanes, vf_sigmoid(vf_splat(load_element(at))));
    return lanes[0];
}

/* A piece of a token's block output, in `sum` unless it needs no work. */
static const float *block_piece(const df_residual_job *job, int64_t token, int32_t column,
                                int32_t count, float *sum) {
    if (job->top_k > 0) {
        memset(sum, 0, padded(count) * sizeof *sum);
    } else if (job->shared.data) {
        load_padded(df_tensor_at(job->block, token, column), count, sum);
    } else {
        return padded_f32(df_tensor_at(job->block, token, column), count, sum);
    }
    float scratch[PIECE];
    terms t = {.scratch = scratch};
    for (int32_t e = 0; e < job->top_k; e++) {
        const int32_t row = job->expert_rows[token * job->top_k + e];
        if (row != DF_DROPPED_EXPERT) {
            add_term(sum, &t, load_element(df_tensor_at(job->expert_weights, token, e)),
                     df_tensor_at(job->expert_outputs, row, column), count);
        }
    }
    if (job->shared.data) {
        add_term(sum, &t, sigmoid_of(df_tensor_at(job->shared_gate, token, 0)),
                 df_tensor_at(job->shared, token, column), count);
    }
    fold_terms(sum, &t, count);
    return sum;
}

/* Writes `block`, if there is one, to a whole span. Returns the sum of squares as stored. */
DF_INLINE float update_vectors(int32_t type, char *stream, float gain, const float *block) {
    const vf gains = vf_splat(gain);
    for (int32_t i = 0; block && i < SPAN; i += VF_LANES) {
        prefetch_column(type, stream, i + 2 * AHEAD);
        prefetch_column(DF_TYPE_F32, (const char *)block, i + 2 * AHEAD);
        vf_store_as(type, stream, i,
                    residual_write(vf_load_as(type, stream, i), gains, vf_load(block + i)));
    }
    vf squares[SPAN / VF_LANES];
    for (int32_t i = 0; i < SPAN; i += VF_LANES) {
        const vf x = vf_load_as(type, stream, i);
        squares[i / VF_LANES] = vf_mul(x, x);
    }
    return vf_sum(vf_sum_each(squares));
}

static float update_span(df_tensor stream, float gain, const float *block) {
    return WITH_TYPE(stream.type, update_vectors, stream.data, gain, block);
}

/* The same for a row's last few columns, by way of copies padded with zeros. */
static float update_short_span(df_tensor stream, int32_t count, float gain, const float *block) {
    float stored[SPAN] = {0};
    float padded_block[SPAN] = {0};
    const size_t bytes = (size_t)count * df_type_bytes(stream.type);
    df_tensor copy = stream;
    copy.data = memcpy(stored, stream.data, bytes);
    if (!block) {
        return update_span(copy, gain, NULL);
    }
    memcpy(padded_block, block, count * sizeof *block);
    const float sum = update_span(copy, gain, padded_block);
    memcpy(stream.data, stored, bytes);
    return sum;
}

static float update_piece(df_tensor stream, int32_t count, float gain, const float *block,
                          float total) {
    for (int32_t i = 0; i < count; i += SPAN) {
        const df_tensor span = df_tensor_at(stream, 0, i);
        const float *block_span = block ? block + i : NULL;
        total += count - i >= SPAN ? update_span(span, gain, block_span)
                                   : update_short_span(span, count - i, gain, block_span);
    }
    return total;
}

typedef struct stream_rows {
    df_tensor stream, norm, xn;
    float scale;
} stream_rows;

DF_INLINE void norm_vectors(int32_t stream_type, int32_t norm_type, int32_t xn_type,
                            const df_residual_job *job, stream_rows rows) {
    const df_residual_job own = *job; /* no store can change a copy, so its fields stay loaded */
    const vf scales = vf_splat(rows.scale);
    const int64_t bytes = df_type_bytes(xn_type);
    const bool streams = rows.xn.row_bytes * (own.tokens - 1) > STREAMING_BYTES &&
                         (uintptr_t)rows.xn.data % STREAMING_UNIT == 0;
    for (int32_t i = 0; i < whole_vectors(own.width); i += VF_LANES) {
        const vf multiplier = residual_multiplier(&own, vf_load_as(norm_type, rows.norm.data, i));
        const vf xn =
            residual_norm(vf_load_as(stream_type, rows.stream.data, i), scales, multiplier);
        if (streams) {
            float stored[VF_LANES];
            vf_store_as(xn_type, stored, 0, xn);
            copy_streaming(rows.xn.data + i * bytes, (const char *)stored, VF_LANES * bytes);
        } else {
            vf_store_as(xn_type, rows.xn.data, i, xn);
        }
    }
}

static void norm_stream(const df_residual_job *job, int64_t token, int32_t c, float scale) {
    const df_tensor stream = df_stream_at(job, token, c, 0);
    const df_tensor norm = df_tensor_at(job->norm, 0, (int64_t)c * job->width);
    const df_tensor xn = df_tensor_at(job->xn, token, (int64_t)c * job->width);
    const stream_rows rows = {stream, norm, xn, scale};
    if (stream.type == DF_TYPE_F32 && norm.type == DF_TYPE_F32 && xn.type == DF_TYPE_F32) {
        norm_vectors(DF_TYPE_F32, DF_TYPE_F32, DF_TYPE_F32, job, rows);
    } else if (stream.type == DF_TYPE_BF16 && norm.type == DF_TYPE_BF16 &&
               xn.type == DF_TYPE_BF16) {
        norm_vectors(DF_TYPE_BF16, DF_TYPE_BF16, DF_TYPE_BF16, job, rows);
    } else {
        norm_vectors(stream.type, norm.type, xn.type, job, rows);
    }
    const int32_t whole = whole_vectors(job->width);
    if (whole < job->width) {
        float tail[VF_LANES];
        load_padded(df_tensor_at(norm, 0, whole), job->width - whole, tail);
        const vf multiplier = residual_multiplier(job, vf_load(tail));
        load_padded(df_tensor_at(stream, 0, whole), job->width - whole, tail);
        vf_store(tail, residual_norm(vf_load(tail), vf_splat(scale), multiplier));
        store_exactly(df_tensor_at(xn, 0, whole), job->width - whole, tail);
    }
}

static void write_and_norm(const df_residual_job *job, int64_t token, float *scales) {
    float gains[VF_LANES] = {0};
    if (job->inject.data) {
        load_padded(df_tensor_at(job->inject, token, 0), job->streams, gains);
        vf_store(gains, residual_gain(job, vf_load(gains)));
    }
    float totals[DF_MAX_STREAMS] = {0};
    for (int32_t column = 0; column < job->width; column += PIECE) {
        const int32_t count = df_min(PIECE, job->width - column);
        _Alignas(CACHE_LINE) float sum[PIECE];
        const float *block = job->inject.data ? block_piece(job, token, column, count, sum) : NULL;
        for (int32_t c = 0; c < job->streams; c++) {
            totals[c] = update_piece(df_stream_at(job, token, c, column), count, gains[c], block,
                                     totals[c]);
            scales[c] = residual_scale(job, totals[c]);
            if (job->xn.data && column + count == job->width) {
                norm_stream(job, token, c, scales[c]);
            }
        }
    }
}

static void norm_token(const df_residual_job *job, int64_t token) {
    float scales[DF_MAX_STREAMS];
    write_and_norm(job, token, scales);
    end_streaming();
}

static void gate_token(const df_residual_job *job, int64_t token) {
    for (int32_t column = 0; column < job->width; column += SPAN) {
        const int32_t count = df_min(SPAN, job->width - column);
        float sum[SPAN] = {0};
        for (int32_t c = 0; c < job->streams; c++) {
            float scratch[2][SPAN];
            const int32_t channel = c * job->width + column;
            const float *gate =
                padded_f32(df_tensor_at(job->gate, token, channel), count, scratch[0]);
            const float *xn = padded_f32(df_tensor_at(job->xn, token, channel), count, scratch[1]);
            for (int32_t i = 0; i < count; i += VF_LANES) {
                vf_store(sum + i,
                         residual_add_gated(vf_load(sum + i), vf_load(gate + i), vf_load(xn + i)));
            }
        }
        for (int32_t i = 0; i < count; i += VF_LANES) {
            vf_store(sum + i, residual_mean(job, vf_load(sum + i)));
        }
        store_exactly(df_tensor_at(job->mixed, token, column), count, sum);
    }
}

const df_residual_row_kernels DF_THIS_ISA(df_residual_rows) = {write_and_norm, norm_token,
                                                               gate_token};
