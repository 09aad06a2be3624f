/* A NaN or an infinity in one token. What it does not reach on the exact path keeps its bits, the
 * earlier rows and checkpoints above all, and what it does reach is not finite on any path. */
#include "check/problem.h"

#include <math.h>

enum { NEIGHBOUR_TOKENS = 70, CHECKPOINTS = 4, SMALLEST_HEAD = 16 };

static const char *const feature_names[FEATURES] = {"q", "k", "v", "decay", "beta"};

/* The value goes to the end of the feature's row, or to the input that becomes it. */
typedef struct Plant {
    int32_t feature, row;
    float value;
} Plant;

typedef Outcome Call(Check *check, const Problem *problem, const Plant *plant, bool exact);

static Outcome call_layer(Check *check, const Problem *clean, const Plant *plant, bool exact) {
    const df_gdn_shape *shape = &clean->layer.shape;
    Problem problem = *clean;
    if (plant) {
        const int32_t feature = plant->feature;
        float **input = feature <= V       ? &problem.inputs.qkv
                        : feature == DECAY ? &problem.inputs.a
                                           : &problem.inputs.b;
        const int64_t width = feature <= V       ? channels(shape)
                              : feature == DECAY ? decay_width(shape)
                                                 : shape->value_heads;
        const int64_t end = feature < V ? (feature + 1) * key_width(shape) : width;
        *input = clone_floats(*input, problem.inputs.tokens * width);
        /* The exact SiLU takes minus infinity to zero, so one channel might leave no trace. */
        const int64_t count = isinf(plant->value) ? SMALLEST_HEAD : 1;
        fill_floats(*input + plant->row * width + end - count, count, plant->value);
    }
    Device *device = check->device;
    device->context.exact = exact;
    Placed placed = place_problem(device, &problem, &packed_layout);
    expect_ok(check, &placed.context, library()->gdn(&placed.context, &placed.args));
    return read_outcome(&placed);
}

/* On 16-bit features, so no norm or convolution sees the value first. */
static Outcome call_delta(Check *check, const Problem *problem, const Plant *plant, bool exact) {
    Device *device = check->device;
    device->context.exact = exact;
    Stages stages = place_stages(device, problem, &packed_layout);
    const df_context *context = &stages.placed.context;
    expect_ok(check, context, library()->gdn_pre(context, &stages.pre));
    df_matrix matrices[FEATURES];
    for (int32_t i = 0; i < FEATURES; i++) {
        const int64_t width = stages.features[i].extent.sizes[RANK - 1];
        const df_dtype dtype = i <= V ? problem->inputs.dtype : DF_F32;
        float *values = tensor_read(&stages.features[i], NULL);
        round_values(values, problem->batch.tokens * width, dtype);
        if (plant && plant->feature == i) {
            values[(plant->row + 1) * width - 1] = plant->value;
        }
        const Tensor feature = tensor_create(device, dtype, stages.features[i].extent, values);
        matrices[i] = tensor_matrix(&feature);
    }
    stages.delta.features =
        (df_gdn_features){matrices[Q], matrices[K], matrices[V], matrices[DECAY], matrices[BETA]};
    stages.delta.o = tensor_matrix(&stages.placed.y);
    expect_ok(check, context, library()->gdn_delta(context, &stages.delta));
    return read_outcome(&stages.placed);
}

/* Compares head by head. Returns the first head that the exact path spoils, or `heads`. */
static int64_t expect_same_reach(Check *check, const char *tensor, const float *got,
                                 const float *exact, const float *clean, int64_t heads,
                                 int64_t size) {
    int64_t first_spoiled = heads;
    bool holds = true;
    for (int64_t head = 0; head < heads && holds; head++) {
        bool is_spoiled = false;
        bool is_hidden = false;
        for (int64_t i = head * size; i < (head + 1) * size; i++) {
            is_spoiled |= !isfinite(exact[i]);
            is_hidden |= !isfinite(exact[i]) && isfinite(got[i]);
        }
        const bool kept_bits = memcmp((const void *)(got + head * size),
                                      (const void *)(clean + head * size), size * sizeof *got) == 0;
        holds = expect(check, is_spoiled || kept_bits, "head %d of %s has changed", (int)head,
                       tensor) &&
                expect(check, !is_hidden, "head %d of %s hides the bad token", (int)head, tensor);
        first_spoiled = is_spoiled ? smaller(first_spoiled, head) : first_spoiled;
    }
    return first_spoiled;
}

static void expect_contained(Check *check, Call *call, const Problem *problem, const Outcome *clean,
                             Plant plant) {
    const df_gdn_shape *shape = &problem->layer.shape;
    const int64_t heads = shape->value_heads;
    name_step(check, "%g in %s", plant.value, feature_names[plant.feature]);
    Scope scope = scope_open();
    const Outcome got = call(check, problem, &plant, false);
    const Outcome exact = call(check, problem, &plant, true);
    const int64_t first = expect_same_reach(check, "y", got.y, exact.y, clean->y,
                                            problem->batch.tokens * heads, shape->value_size);
    expect(check, first / heads == plant.row, "y is spoiled from row %d on", (int)(first / heads));
    expect_same_reach(check, "the states", got.pool.states, exact.pool.states, clean->pool.states,
                      problem->pool.slots * heads, state_size(shape) / heads);
    for (int32_t i = 0; i < problem->batch.checkpoints; i++) {
        if (problem->batch.checkpoint_rows[i] < plant.row) {
            const Pool saved = pool_slot(&got.pool, shape, problem->batch.checkpoint_slots[i]);
            expect_finite(check, "a checkpoint", saved.states, state_size(shape));
            expect_finite(check, "its history", saved.histories, history_size(shape));
        }
    }
    scope_close(scope);
}

/* A prompt with a bad row, and after it a clean one or, if it is to be alone, padding. */
static void check_row_of(Check *check, Call *call, df_gdn_shape shape, df_dtype dtype,
                         int32_t tokens, int32_t row, bool has_checkpoints, bool is_alone) {
    begin_case(check, "%s, %s %s, row %d of %d, checkpoints %d",
               call == call_layer ? "layer" : "delta rule", shape_text(&shape).text,
               dtype_name(dtype), row, tokens, has_checkpoints);
    Problem problem = ragged_problem(&check->random, shape, dtype,
                                     (const int32_t[]){tokens, NEIGHBOUR_TOKENS}, 2, CHECKPOINTS);
    problem.batch.sequences = is_alone ? 1 : 2;
    const int32_t rows[CHECKPOINTS] = {row - 19, row - 1, row, tokens};
    if (has_checkpoints) {
        problem.batch.checkpoints = CHECKPOINTS;
        problem.batch.checkpoint_rows = rows;
        problem.batch.checkpoint_slots = problem.batch.slots + 2;
    }
    const Outcome clean = call(check, &problem, NULL, false);
    for (int32_t feature = 0; feature < FEATURES; feature++) {
        expect_contained(check, call, &problem, &clean, (Plant){feature, row, NAN});
        /* The layer's gates saturate, and so take infinities. */
        if (feature <= V || call == call_delta) {
            const float infinity = row % 2 && feature <= V ? -INFINITY : INFINITY;
            expect_contained(check, call, &problem, &clean, (Plant){feature, row, infinity});
        }
    }
    check->device->context.exact = true;
    end_case(check);
}

static void check_row(Check *check, Call *call, df_gdn_shape shape, df_dtype dtype, int32_t tokens,
                      int32_t row, bool has_checkpoints) {
    check_row_of(check, call, shape, dtype, tokens, row, has_checkpoints, false);
}

void check_bad_tokens(Check *check) {
    const bool has_chunks = check->device->context.backend == DF_CUDA;
    const df_gdn_shape shape = has_chunks ? small_shape : tiny_shape;
    check_row(check, call_layer, shape, DF_BF16, 100, 50, true);
    check_row(check, call_delta, shape, DF_F16, 100, 51, true);
    check_row(check, call_layer, per_channel(shape), DF_BF16, 100, 50, true);
    if (!has_chunks || check->quick) {
        return;
    }
    /* At both ends of a chunk, before a tail and in one, in a short last chunk, and with more
     * chunks to follow than a block has buffers. */
    static const int32_t places[][2] = {{200, 63},  {200, 64},  {200, 191}, {200, 195},
                                        {230, 229}, {230, 201}, {900, 77}};
    for (int32_t i = 0; i < COUNT(places); i++) {
        const df_dtype dtype = i % 2 ? DF_F16 : DF_BF16;
        check_row(check, call_layer, shape, dtype, places[i][0], places[i][1], false);
        check_row(check, call_layer, shape, dtype, places[i][0], places[i][1], true);
        check_row(check, call_delta, shape, dtype, places[i][0], places[i][1], i % 3 == 0);
        check_row(check, i % 3 ? call_layer : call_delta, per_channel(shape_of(1, 2, 128, 128)),
                  dtype, places[i][0], places[i][1], true);
    }
    check_row(check, call_layer, shape_of(2, 10, 48, 80), DF_BF16, 150, 90, true);
    check_row(check, call_layer, per_channel(shape_of(2, 4, 48, 80)), DF_BF16, 150, 90, true);
    check_row(check, call_layer, shape_of(1, 2, 256, 208), DF_F16, 150, 45, true);
    check_row(check, call_layer, shape_of(1, 1, 32, 32), DF_BF16, 170 * 64, 100, true);
    /* With scouts. */
    check_row_of(check, call_layer, shape_of(1, 1, 128, 128), DF_BF16, 33 * 64, 700, true, true);
}
