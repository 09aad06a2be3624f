#include <ggml-impl.h>

#include "layer.h"

static bool sources_exist(const cache_read *read) {
    const int32_t *sources = read->sources->data;
    for (int64_t i = 0; i < read->sources->ne[0]; i++) {
        if (sources[i] < 0 || sources[i] >= read->cache->ne[1]) {
            GGML_LOG_ERROR("deltafold: %s has no cell %d\n", read->cache->name, sources[i]);
            return false;
        }
    }
    return true;
}

/* Brings each row to the cell that it will be stored in. Most are there already. */
static void move_rows(const runner *self, const cache_read *read, int64_t first_cell) {
    const int32_t *sources = read->sources->data;
    const int64_t count = read->sources->ne[0];
    const int64_t size = read->cache->ne[0];
    float *cache = read->cache->data;
    float *spare = read->rows->data;
    for (int pass = 0; pass < 2; pass++) {
        for (int64_t i = 0; i < count; i++) {
            if (sources[i] == first_cell + i) {
                continue;
            }
            const float *source = cache + sources[i] * size;
            float *saved = spare + i * size;
            const bool may_be_overwritten =
                sources[i] >= first_cell && sources[i] < first_cell + count;
            if (pass == 0 && may_be_overwritten) {
                copy_floats(self, saved, source, size);
            } else if (pass == 1) {
                copy_floats(self, cache + (first_cell + i) * size,
                            may_be_overwritten ? saved : source, size);
            }
        }
    }
}

/* Qwen3-Next interleaves b with a by key head, which no df_matrix describes. */
static df_matrix b_as_matrix(const layer *found) {
    const tensor *b = found->b;
    if (is_matrix(b, 2)) {
        return matrix_of(b, 2);
    }
    float *packed = found->beta->data;
    for (int64_t i = 0; i < ggml_nelements(b); i++) {
        int64_t at[GGML_MAX_DIMS];
        ggml_unravel_index(b, i, &at[0], &at[1], &at[2], &at[3]);
        const float *element = b->data;
        for (int d = 0; d < GGML_MAX_DIMS; d++) {
            element += at[d] * stride_of(b, d);
        }
        packed[i] = *element;
    }
    return (df_matrix){.data = packed};
}

static df_gdn_weights weights_of(const layer *found) {
    df_gdn_weights weights = {.shape = shape_of(found->sizes),
                              .conv_weight = {.data = found->conv_weight->data},
                              .negative_exp_a_log = {.data = found->negative_exp_a_log->data},
                              .dt_bias = {.data = found->dt_bias->data},
                              .norm_weight = {.data = found->norm_weight->data},
                              .norm_eps = found->norm_eps,
                              .gate = found->gate};
    weights.shape.head_order = found->head_order;
    return weights;
}

enum ggml_status run_layer(runner *self, tensor *y) {
    layer found;
    if (!match_layer(y, &found)) {
        GGML_LOG_ERROR("deltafold: the graph of %s changed after it was scheduled\n", y->name);
        return GGML_STATUS_FAILED;
    }
    if (!sources_exist(&found.states) || !sources_exist(&found.histories)) {
        return GGML_STATUS_FAILED;
    }
    const tensor *store = claimed_state_store(y);
    const int64_t first_cell = offset_of(store) / found.sizes.state;
    const tensor *histories = found.histories.cache;
    const df_gdn_args args = {
        .weights = weights_of(&found),
        .batch = batch_of(self, found.sizes, stride_of(store, 2) / found.sizes.state),
        .io = {.qkv = {.data = found.qkv->data, .row_stride = stride_of(found.qkv, 0)},
               .z = matrix_of(found.z, 2),
               .a = matrix_of(found.a, 1),
               .b = b_as_matrix(&found),
               .y = {.data = y->data}},
        .states = {.data = store->data, .slots = (int32_t)(found.states.cache->ne[1] - first_cell)},
        .histories = {.data = (float *)histories->data + first_cell * histories->ne[0],
                      .slots = (int32_t)(histories->ne[1] - first_cell),
                      .slot_stride = histories->ne[0],
                      .tap_stride = 1,
                      .channel_stride = HISTORY_ROWS}};
    const enum ggml_status status = reserve_workspace(self, &args.weights.shape);
    if (status != GGML_STATUS_SUCCESS) {
        return status;
    }
    move_rows(self, &found.states, first_cell);
    move_rows(self, &found.histories, first_cell);
    return status_of(df_gdn(&self->context, &args));
}
