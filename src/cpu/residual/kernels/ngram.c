/* The n-gram layer: a token's gates, and then the convolution down one span of columns. */
#include "cpu/residual/kernels.h"
#include "cpu/residual/kernels/rows.h"
#include "residual/ngram_formulas.h"

enum {
    SPAN = DF_SUM_COLUMNS,
    RING = 16, /* rows of inputs, indexed by a token's number */
    AHEAD = 2  /* rows, for prefetches */
};

_Static_assert(RING > (DF_NGRAM_TAPS - 1) * DF_MAX_DILATION, "a ring holds all of a token's taps");

typedef struct span_row {
    _Alignas(DF_CACHE_LINE) float values[SPAN];
} span_row;

DF_INLINE void widen_span(int32_t type, const char *from, float *to) {
    for (int32_t i = 0; i < SPAN; i += VF_LANES) {
        vf_store(to + i, vf_load_as(type, from, i));
    }
}

/* The row itself if it is a whole span of packed f32, or else a copy padded with zeros. */
static __attribute__((noinline)) const float *span_of(df_tensor row, int32_t count,
                                                      span_row *copy) {
    if (count < SPAN || !is_packed(row)) {
        *copy = (span_row){0};
        load_padded(row, count, copy->values);
    } else if (row.type == DF_TYPE_F32) {
        return (const float *)row.data;
    } else {
        WITH_TYPE(row.type, widen_span, row.data, copy->values);
    }
    return copy->values;
}

static __attribute__((noinline)) float sum_of_products(const float *a, const float *b) {
    vf products[SPAN / VF_LANES];
    for (int64_t i = 0; i < SPAN / VF_LANES; i++) {
        products[i] = vf_mul(vf_load(a + i * VF_LANES), vf_load(b + i * VF_LANES));
    }
    return vf_sum(vf_sum_each(products));
}

DF_INLINE void prefetch_span(df_tensor row) {
    for (int32_t i = 0; i < SPAN * df_type_bytes(row.type); i += DF_CACHE_LINE) {
        __builtin_prefetch(row.data + i);
    }
}

static float logit_of(const df_ngram_job *job, int64_t token, int32_t stream, float query_scale) {
    const df_residual_job residual = job->residual; /* no store can change a copy */
    float key_squares = 0.0F;
    float product = 0.0F;
    for (int32_t column = 0; column < residual.width; column += SPAN) {
        const int32_t count = df_min(SPAN, residual.width - column);
        const int32_t channel = stream * residual.width + column;
        prefetch_span(df_tensor_at(job->key, token, channel + AHEAD * SPAN));
        span_row copies[4];
        const float *key = span_of(df_tensor_at(job->key, token, channel), count, &copies[0]);
        const float *query =
            span_of(df_stream_at(&residual, token, stream, column), count, &copies[1]);
        const float *key_weight =
            span_of(df_tensor_at(job->key_norm, 0, channel), count, &copies[2]);
        const float *query_weight =
            span_of(df_tensor_at(residual.norm, 0, channel), count, &copies[3]);
        vf terms[SPAN / VF_LANES];
        for (int32_t i = 0; i < SPAN; i += VF_LANES) {
            const vf weight =
                ngram_product_weight(&residual, vf_load(key_weight + i), vf_load(query_weight + i));
            terms[i / VF_LANES] = ngram_product(vf_load(key + i), vf_load(query + i), weight);
        }
        product += vf_sum(vf_sum_each(terms));
        key_squares += sum_of_products(key, key);
    }
    return ngram_logit(&residual, product, residual_scale(&residual, key_squares), query_scale);
}

static void find_gates(const df_ngram_job *job, int64_t token, const float *query_scales) {
    const df_residual_job *residual = &job->residual;
    float value_squares = 0.0F;
    for (int32_t column = 0; column < residual->width; column += SPAN) {
        span_row copy;
        const float *value = span_of(df_tensor_at(job->value, token, column),
                                     df_min(SPAN, residual->width - column), &copy);
        value_squares += sum_of_products(value, value);
    }
    float lanes[VF_LANES] = {0};
    for (int32_t c = 0; c < residual->streams; c++) {
        lanes[c] = logit_of(job, token, c, query_scales[c]);
    }
    vf_store(lanes, vf_sigmoid(vf_load(lanes)));
    for (int32_t c = 0; c < residual->streams; c++) {
        *df_ngram_gate_at(job, token, c) = ngram_gate(residual, lanes[c], value_squares);
    }
}

/* One span of one stream, and the sequence that it is taken through. */
typedef struct span {
    const df_ngram_job *job;
    int32_t stream, column, channel, count;
    span_row multiplier, taps[DF_NGRAM_TAPS];
    df_sequence sequence;
    int32_t accepted;
} span;

static void load_weights(span *s) {
    const df_ngram_job *job = s->job;
    span_row copy;
    const float *weight = span_of(df_tensor_at(job->conv_norm, 0, s->channel), s->count, &copy);
    float by_channel[SPAN * DF_NGRAM_TAPS];
    const int32_t given = s->count * DF_NGRAM_TAPS;
    memset(by_channel + given, 0,
           (size_t)(padded(s->count) * DF_NGRAM_TAPS - given) * sizeof(float));
    load_padded(df_tensor_at(job->conv, 0, (int64_t)s->channel * DF_NGRAM_TAPS), given, by_channel);
    for (int64_t i = 0; i < s->count; i += VF_LANES) {
        vf_store(s->multiplier.values + i,
                 residual_multiplier(&job->residual, vf_load(weight + i)));
        vf taps[DF_NGRAM_TAPS];
        vf_load_columns(by_channel + i * DF_NGRAM_TAPS, DF_NGRAM_TAPS, taps);
        for (int32_t tap = 0; tap < DF_NGRAM_TAPS; tap++) {
            vf_store(s->taps[tap].values + i, taps[tap]);
        }
    }
}

DF_INLINE void norm_as(int32_t type, const span *s, const float *value, float scale, float *to) {
    for (int32_t i = 0; i < s->count; i += VF_LANES) {
        float rounded[VF_LANES];
        vf_store_as(
            type, rounded, 0,
            residual_norm(vf_load(value + i), vf_splat(scale), vf_load(s->multiplier.values + i)));
        vf_store(to + i, vf_load_as(type, rounded, 0));
    }
}

/* The convolution's input at a token of the sequence, where negative ones are its history. Returns
 * the token's value if it has one, which may be in `copy`. */
static __attribute__((noinline)) const float *load_input(const span *s, int32_t token, span_row *to,
                                                         span_row *copy) {
    const df_ngram_job *job = s->job;
    if (token >= 0) {
        const int32_t row = s->sequence.begin + token;
        const float *value = span_of(df_tensor_at(job->value, row, s->column), s->count, copy);
        WITH_TYPE(job->value.type, norm_as, s, value, df_ngram_gate_at(job, row, s->stream)->scale,
                  to->values);
        return value;
    }
    if (s->sequence.fresh) {
        *to = (span_row){0};
    } else {
        const int32_t row = s->accepted + df_ngram_reach(job) + token;
        load_padded(df_ngram_slot_row(job, s->sequence.slot, row, s->channel), s->count,
                    to->values);
    }
    return NULL;
}

static void write_token(const span *s, int32_t token, span_row *ring) {
    const df_ngram_job *job = s->job;
    const int32_t row = s->sequence.begin + token;
    const df_tensor stream = df_stream_at(&job->residual, row, s->stream, s->column);
    prefetch_span(df_tensor_at(stream, AHEAD, 0));
    prefetch_span(df_tensor_at(job->value, row + AHEAD, s->column));
    span_row copies[2];
    const float *value = load_input(s, token, &ring[token % RING], &copies[0]);
    const float *before = span_of(stream, s->count, &copies[1]);
    const float *x[DF_NGRAM_TAPS];
    for (int32_t tap = 0; tap < DF_NGRAM_TAPS; tap++) {
        x[tap] = ring[(token + RING - df_ngram_reach(job) + tap * job->dilation) % RING].values;
    }
    const vf gate = vf_splat(df_ngram_gate_at(job, row, s->stream)->gate);
    float *after = (float *)before; /* the stream itself, or its copy */
    const int32_t count = s->count;
    for (int32_t i = 0; i < count; i += VF_LANES) {
        vf taps = vf_splat(0.0F);
        for (int32_t tap = 0; tap < DF_NGRAM_TAPS; tap++) {
            taps = ngram_add_tap(tap, taps, vf_load(s->taps[tap].values + i), vf_load(x[tap] + i));
        }
        vf_store(after + i, ngram_write(vf_load(before + i), gate, vf_load(value + i), taps));
    }
    if (after == copies[1].values) {
        store_exactly(stream, count, after);
    }
}

static void store_history(const span *s, df_stop stop, int32_t rows) {
    for (int32_t row = 0; row < rows; row++) {
        span_row input;
        span_row copy;
        load_input(s, stop.tokens - df_ngram_reach(s->job) + row, &input, &copy);
        store_exactly(df_ngram_slot_row(s->job, stop.slot, row, s->channel), s->count,
                      input.values);
    }
}

/* Tokens `first` to before `end` of the span's sequence, and after its last one its histories. */
static void run_sequence(const span *s, int32_t first, int32_t end) {
    const df_ngram_job *job = s->job;
    const int32_t reach = df_ngram_reach(job);
    for (int32_t row = first; row < reach && !s->sequence.fresh; row++) {
        prefetch_span(df_ngram_slot_row(job, s->sequence.slot, s->accepted + row, s->channel));
    }
    span_row ring[RING];
    for (int32_t token = first - reach; token < first; token++) {
        if ((token - first + reach) % job->dilation < end - first) { /* or else it is no tap */
            span_row copy;
            load_input(s, token, &ring[(token + RING) % RING], &copy);
        }
    }
    for (int32_t token = first; token < end; token++) {
        write_token(s, token, ring);
    }
    if (end < s->sequence.length) {
        return;
    }
    for (int32_t i = s->sequence.first_checkpoint; i <= s->sequence.end_checkpoint; i++) {
        store_history(s, df_stop_at(&job->batch, s->sequence, i),
                      i < s->sequence.end_checkpoint ? reach
                                                     : df_ngram_written_rows(job, s->sequence));
    }
}

static void convolve(const df_ngram_job *job, int32_t stream, int32_t column, int32_t first,
                     int32_t end) {
    span s;
    s.job = job;
    s.stream = stream;
    s.column = column;
    s.channel = stream * job->residual.width + column;
    s.count = df_min(SPAN, job->residual.width - column);
    load_weights(&s);
    const df_job_batch *batch = &job->batch;
    for (int32_t i = df_sequence_of_row(batch, first);
         i < batch->sequences && df_sequence_begin(batch, i) < end; i++) {
        s.sequence = df_sequence_at(batch, i);
        if (s.sequence.slot >= 0) {
            s.accepted = df_ngram_accepted(job, i);
            run_sequence(&s, df_max(first - s.sequence.begin, 0),
                         df_min(end - s.sequence.begin, s.sequence.length));
        }
    }
}

const df_ngram_kernels DF_THIS_ISA(df_ngram) = {find_gates, convolve};
