/* Folding a compact head's journal into its state, and rounding that. See gdn/compact.h. */
#ifndef DF_CPU_GDN_KERNELS_COMPACT_FOLD_H
#define DF_CPU_GDN_KERNELS_COMPACT_FOLD_H

#include <stdlib.h>

#include "cpu/gdn/kernels/compact_state.h"
#include "cpu/simd/pairs.h"

enum { FOLD_ROWS = VI_LANES / 2 };

/* At most a period of entries, in pairs, ready to be multiplied for any rows. */
typedef struct fold_operands {
    alignas(DF_CACHE_LINE) int16_t keys[DF_LONGEST_PERIOD / 2][DF_MAX_HEAD_SIZE][2];
    int16_t deltas[DF_LONGEST_PERIOD / 2][DF_MAX_HEAD_SIZE][2];
    float steps[DF_MAX_HEAD_SIZE]; /* of each row's products */
    int32_t pairs;
} fold_operands;

/* Of VF_LANES rows from `row` on. */
static void round_deltas(int32_t type, char *const *deltas, const float *weights, int32_t count,
                         int32_t row, fold_operands *to) {
    alignas(DF_CACHE_LINE) float x[DF_LONGEST_PERIOD + 1][VF_LANES];
    float sums[4][VF_LANES] = {{0}};
    uint32_t largest[VF_LANES] = {0};
    for (int32_t e = 0; e < count; e++) {
        vf_store(x[e], vf_mul(vf_load_as(type, deltas[e], row), vf_splat(weights[e])));
        for (int32_t i = 0; i < VF_LANES; i++) {
            const uint32_t magnitude = df_magnitude_bits(x[e][i]);
            sums[e % 4][i] += f32_from_bits(magnitude);
            largest[i] = magnitude > largest[i] ? magnitude : largest[i];
        }
    }
    vf_store(x[count], vf_splat(0.0F));
    float inverses[VF_LANES];
    for (int32_t i = 0; i < VF_LANES; i++) {
        const df_step step =
            df_step_of_deltas(largest[i], (sums[0][i] + sums[1][i]) + (sums[2][i] + sums[3][i]));
        to->steps[row + i] = df_times_key_step(step.size);
        inverses[i] = step.inverse;
    }
    for (int64_t pair = 0; pair < to->pairs; pair++) {
        for (int32_t i = 0; i < VF_LANES; i++) {
            to->deltas[pair][row + i][0] = (int16_t)df_round_bits(x[2 * pair][i], inverses[i]);
            to->deltas[pair][row + i][1] = (int16_t)df_round_bits(x[2 * pair + 1][i], inverses[i]);
        }
    }
}

static void multiply_entries(const fold_operands *operands, int32_t row, int32_t size,
                             int32_t products[FOLD_ROWS][DF_MAX_HEAD_SIZE]) {
    for (int32_t c = 0; c < size; c += 2 * VI_LANES) {
        vi sums[2 * FOLD_ROWS];
        for (int32_t j = 0; j < 2 * FOLD_ROWS; j++) {
            sums[j] = vi_zero();
        }
        for (int32_t pair = 0; pair < operands->pairs; pair++) {
            for (int32_t j = 0; j < 2 * FOLD_ROWS; j++) {
                int32_t deltas;
                memcpy(&deltas, operands->deltas[pair][row + j / 2], sizeof deltas);
                sums[j] = vi_add_products(
                    sums[j], vp_load(operands->keys[pair][c + j % 2 * VI_LANES]), vp_splat(deltas));
            }
        }
        for (int32_t j = 0; j < 2 * FOLD_ROWS; j++) {
            vi_store(&products[j / 2][c + j % 2 * VI_LANES], sums[j]);
        }
    }
}

DF_INLINE void fold_row(const int32_t size, const df_job *job, stored_head from, int64_t row,
                        const weighed_entries *weighed, const int32_t *products, float step,
                        float *restrict to) {
    const float scale = from.scales[row];
    const float decay = weighed->decay;
    const float *columns = weighed->columns;
    if (is_int8(job)) {
        const int8_t *integers = (const int8_t *)from.integers + row * size;
        for (int32_t i = 0; i < size; i++) {
            to[i] =
                df_folded_element((float)integers[i], columns[i], scale, decay, products[i], step);
        }
    } else {
        const int16_t *integers = (const int16_t *)from.integers + row * size;
        for (int32_t i = 0; i < size; i++) {
            to[i] = df_folded_element((float)integers[i], columns ? columns[i] : 1.0F, scale, decay,
                                      products[i], step);
        }
    }
}

/* The stored state with `count` entries from `first` on, as packed f32. */
static void fold(const df_job *job, stored_head from, const entry_list *entries, int32_t first,
                 int32_t count, float *to) {
    fold_operands operands;
    weighed_entries weighed;
    weigh_entries(job, from, entries, first, count, &weighed);
    const int64_t size = job->key_size;
    operands.pairs = df_ceil_div(count, 2);
    for (int32_t e = 0; e < count; e += 2) {
        /* Past the last entry the deltas are 0, so any key will do. */
        const int16_t *keys[2] = {weighed.keys[e], weighed.keys[df_min(e + 1, count - 1)]};
        for (int32_t i = 0; i < size; i++) {
            operands.keys[e / 2][i][0] = keys[0][i];
            operands.keys[e / 2][i][1] = keys[1][i];
        }
    }
    for (int32_t row = 0; row < job->value_size; row += VF_LANES) {
        round_deltas(df_delta_type(job->pages.format), entries->deltas + first, weighed.weights,
                     count, row, &operands);
    }
    for (int32_t row = 0; row < job->value_size; row += FOLD_ROWS) {
        alignas(DF_CACHE_LINE) int32_t products[FOLD_ROWS][DF_MAX_HEAD_SIZE];
        multiply_entries(&operands, row, job->key_size, products);
        for (int32_t r = row; r < row + FOLD_ROWS; r++) {
            WITH_KEY_SIZE(job, fold_row, job, from, r, &weighed, products[r - row],
                          operands.steps[r], to + r * size);
        }
    }
}

/* The next two take several rows through each step, so that their long chains overlap. */

DF_INLINE void round_rows_to_int16(const int64_t size, const float *rows, int16_t *to,
                                   float *scales) {
    df_step steps[VF_LANES];
    for (int32_t r = 0; r < VF_LANES; r++) {
        steps[r] = df_step_for(largest_magnitude(rows + r * size, (int32_t)size), DF_MOST_INT16);
    }
    for (int32_t r = 0; r < VF_LANES; r++) {
        round_to_int16(rows + r * size, (int32_t)size, steps[r], to + r * size);
        scales[r] = steps[r].size;
    }
}

DF_INLINE void round_rows_to_int8(const int64_t size, const int16_t *rows,
                                  const float *restrict inverses, int8_t *to, float *scales) {
    alignas(DF_CACHE_LINE) float levelled[VF_LANES * DF_MAX_HEAD_SIZE];
    df_step steps[VF_LANES];
    for (int32_t r = 0; r < VF_LANES; r++) {
        for (int32_t i = 0; i < size; i++) {
            levelled[r * size + i] = (float)rows[r * size + i] * inverses[i];
        }
        steps[r] = df_step_for(largest_magnitude(levelled + r * size, (int32_t)size), DF_MOST_INT8);
    }
    for (int32_t r = 0; r < VF_LANES; r++) {
        for (int32_t i = 0; i < size; i++) {
            to[r * size + i] = (int8_t)df_round_bits(levelled[r * size + i], steps[r].inverse);
        }
        scales[r] *= steps[r].size;
    }
}

DF_INLINE void scale_columns(const int64_t size, int32_t rows, const int16_t *integers,
                             float *restrict scales, float *restrict inverses) {
    alignas(DF_CACHE_LINE) int32_t magnitudes[DF_MAX_HEAD_SIZE] = {0};
    for (int32_t row = 0; row < rows; row++, integers += size) {
        for (int32_t i = 0; i < size; i++) {
            magnitudes[i] += abs(integers[i]);
        }
    }
    for (int32_t i = 0; i < size; i++) {
        scales[i] = df_column_scale(magnitudes[i]);
        inverses[i] = f32_divide(1.0F, scales[i]);
    }
}

/* int8 goes by way of int16 rows in `spare`. It may end there too, since a row moves to
 * where rows that have been read lay. */
static void round_state(const df_job *job, const float *state, stored_head to, int16_t *spare) {
    const int64_t size = job->key_size;
    int16_t *integers = is_int8(job) ? spare : (int16_t *)to.integers;
    for (int32_t row = 0; row < job->value_size; row += VF_LANES) {
        WITH_KEY_SIZE(job, round_rows_to_int16, state + row * size, integers + row * size,
                      to.scales + row);
    }
    if (!is_int8(job)) {
        return;
    }
    alignas(DF_CACHE_LINE) float inverses[DF_MAX_HEAD_SIZE];
    WITH_KEY_SIZE(job, scale_columns, job->value_size, integers, to.scales + job->value_size,
                  inverses);
    for (int32_t row = 0; row < job->value_size; row += VF_LANES) {
        WITH_KEY_SIZE(job, round_rows_to_int8, integers + row * size, inverses,
                      (int8_t *)to.integers + row * size, to.scales + row);
    }
}

#endif
