#include "check/residual_problem.h"

#include <math.h>

enum { EXPERT_OUTPUTS = 37 };

static void add_write(Random *random, ResidualProblem *problem) {
    int64_t tokens = problem->tokens;
    int64_t width = problem->shape.width;
    df_dtype dtype = problem->types.activations;
    problem->inject = random_floats(random, tokens * problem->shape.streams, -12, 12, dtype);
    if (problem->form != BLOCK_WRITE) {
        problem->shared = random_floats(random, tokens * width, -2, 2, dtype);
        problem->shared_gate = random_floats(random, tokens, -4, 4, dtype);
    }
    if (problem->form != COMBINE_FOLD) {
        problem->block = random_floats(random, tokens * width, -2, 2, dtype);
        return;
    }
    problem->top_k = tokens % 2 ? random_int(random, 1, 13) : HEADLINE_TOP_K;
    problem->expert_count = EXPERT_OUTPUTS;
    int64_t entries = tokens * problem->top_k;
    problem->experts = random_floats(random, EXPERT_OUTPUTS * width, -2, 2, dtype);
    problem->expert_weights = random_floats(random, entries, 0, 0.5F, dtype);
    problem->expert_rows = new_zeros(entries, sizeof(int32_t));
    for (int64_t i = 0; i < entries; i++) {
        bool dropped = random_one_in(random, 8);
        problem->expert_rows[i] = dropped ? -1 : random_int(random, 0, EXPERT_OUTPUTS - 1);
        if (dropped) { /* skipped, not multiplied by zero */
            problem->expert_weights[i] = NAN;
        }
    }
}

ResidualProblem random_residual(Random *random, ResidualShape shape, ResidualTypes types,
                                WriteForm form, int32_t tokens) {
    ResidualProblem problem = {.shape = shape, .types = types, .form = form, .tokens = tokens};
    int64_t channels = residual_channels(&problem);
    problem.streams = random_floats(random, tokens * channels, -3, 3, types.streams);
    /* Streams of unlike sizes, so that one with another's scale would show. */
    for (int64_t row = 0; row < (int64_t)tokens * shape.streams; row++) {
        float size = (float)(1 << random_int(random, 0, 4));
        for (int64_t i = row * shape.width; i < (row + 1) * shape.width; i++) {
            problem.streams[i] *= size;
        }
    }
    problem.norm_adds_one = random_one_in(random, 2);
    problem.norm_weight = random_floats(random, channels, -0.5F, 1.5F, types.activations);
    if (form != NO_WRITE) {
        add_write(random, &problem);
    }
    if (shape.rank > 0) {
        float down = down_weight_bound(shape);
        float up = up_weight_bound(shape);
        problem.down = random_floats(random, shape.rank * channels, -down, down, types.weights);
        problem.up = random_floats(random, channels * shape.rank, -up, up, types.weights);
        problem.inject_weight =
            random_floats(random, shape.streams * channels, -down, down, types.weights);
    }
    return problem;
}

void begin_residual_case(Check *check, const char *what, ResidualShape shape, ResidualTypes types,
                         WriteForm form, int32_t tokens) {
    static const char *const forms[WRITE_FORMS] = {"no write", "block", "MoE fold", "combine fold"};
    begin_case(check, "%s, %d tokens of %d x %d, rank %d, %s/%s/%s, %s", what, tokens,
               shape.streams, shape.width, shape.rank, dtype_name(types.streams),
               dtype_name(types.activations), dtype_name(types.weights), forms[form]);
}

static int64_t gap_of(Placement placement) {
    return placement == PACKED ? 0 : placement == GAPPED ? 8 : 3;
}

df_matrix place_input(Device *device, df_dtype dtype, int64_t rows, int64_t columns,
                      const float *values, Placement placement) {
    if (!values) {
        return (df_matrix){0};
    }
    Extent extent = rows_extent(rows, columns, gap_of(placement), gap_of(placement));
    if (placement == AWKWARD) {
        extent.strides[3] = 2;
        extent.strides[0] += columns;
    }
    Tensor tensor = tensor_create(device, dtype, extent, values);
    return tensor_matrix(&tensor);
}

static df_residual_write place_write(Device *device, const ResidualProblem *p,
                                     Placement placement) {
    df_dtype dtype = p->types.activations;
    int32_t width = p->shape.width;
    size_t index_bytes = (size_t)p->tokens * p->top_k * sizeof(int32_t);
    return (df_residual_write){
        .inject = place_input(device, dtype, p->tokens, p->shape.streams, p->inject, placement),
        .block = place_input(device, dtype, p->tokens, width, p->block, placement),
        .experts = {p->top_k, p->expert_count,
                    place_input(device, dtype, p->expert_count, width, p->experts, placement),
                    device_clone(device, p->expert_rows, index_bytes),
                    place_input(device, dtype, p->tokens, p->top_k, p->expert_weights, placement)},
        .shared = place_input(device, dtype, p->tokens, width, p->shared, placement),
        .shared_gate = place_input(device, dtype, p->tokens, 1, p->shared_gate, placement)};
}

static df_residual_weights place_residual_weights(Device *device, const ResidualProblem *p,
                                                  Placement placement) {
    int64_t channels = residual_channels(p);
    df_dtype dtype = p->types.weights;
    Tensor norm = tensor_create(device, p->types.activations,
                                rows_extent(1, channels, 0, gap_of(placement)), p->norm_weight);
    return (df_residual_weights){
        .streams = p->shape.streams,
        .width = p->shape.width,
        .norm_weight = {norm.data, norm.dtype},
        .norm_adds_one = p->norm_adds_one,
        .rank = p->shape.rank,
        .down = place_input(device, dtype, p->shape.rank, channels, p->down, placement),
        .up = place_input(device, dtype, channels, p->shape.rank, p->up, placement),
        .inject_weight =
            place_input(device, dtype, p->shape.streams, channels, p->inject_weight, placement)};
}

static Tensor place_output(Device *device, const ResidualProblem *p, int64_t columns,
                           Placement placement) {
    Extent extent = rows_extent(p->tokens, columns, gap_of(placement), gap_of(placement));
    return tensor_create(device, p->types.activations, extent, NULL);
}

PlacedResidual place_residual(Device *device, const ResidualProblem *p, Placement placement) {
    int64_t row = p->shape.width + gap_of(placement);
    Extent extent = {{p->tokens, p->shape.streams, 1, p->shape.width},
                     {residual_channels(p), row, 0, 1},
                     gap_of(placement)};
    if (placement != PACKED) {
        extent.strides[0] = row;
        extent.strides[1] = p->tokens * row;
    }
    PlacedResidual placed = {.context = device->context,
                             .streams = tensor_create(device, p->types.streams, extent, p->streams),
                             .xn = place_output(device, p, residual_channels(p), placement),
                             .mixed = place_output(device, p, p->shape.width, placement),
                             .next_inject = place_output(device, p, p->shape.streams, placement)};
    df_residual_args *args = &placed.args;
    *args = (df_residual_args){.weights = place_residual_weights(device, p, placement),
                               .tokens = p->tokens,
                               .streams = {.data = placed.streams.data, .dtype = p->types.streams},
                               .write = place_write(device, p, placement),
                               .mixed = tensor_matrix(&placed.mixed)};
    if (placement != PACKED) {
        args->streams.token_stride = extent.strides[0];
        args->streams.stream_stride = extent.strides[1];
    }
    if (p->inject_weight) {
        args->next_inject = tensor_matrix(&placed.next_inject);
    }
    if (p->shape.rank > 0) {
        placed.context = residual_workspace(device, placed.context, &args->weights, p->tokens);
    }
    placed.norm_args = (df_residual_norm_args){args->weights, p->tokens, args->streams, args->write,
                                               tensor_matrix(&placed.xn)};
    return placed;
}

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static double block_in_float64(const ResidualProblem *p, int64_t token, int64_t column) {
    int64_t width = p->shape.width;
    double sum = p->block ? p->block[token * width + column] : 0;
    for (int64_t e = token * p->top_k; e < (token + 1) * p->top_k; e++) {
        if (p->expert_rows[e] >= 0) {
            sum += (double)p->expert_weights[e] * p->experts[p->expert_rows[e] * width + column];
        }
    }
    return p->shared ? sum + sigmoid(p->shared_gate[token]) * p->shared[token * width + column]
                     : sum;
}

void write_in_float64(const ResidualProblem *p, int64_t token, double *streams) {
    int64_t n = p->shape.streams;
    int64_t width = p->shape.width;
    for (int64_t c = 0; c < n; c++) {
        double gain = p->inject ? 2 * sigmoid(p->inject[token * n + c] / (double)n) : 0;
        for (int64_t j = 0; j < width; j++) {
            streams[c * width + j] =
                p->streams[(token * n + c) * width + j] + gain * block_in_float64(p, token, j);
        }
    }
}

void norm_in_float64(const ResidualProblem *p, const float *streams, double *xn) {
    for (int64_t start = 0; start < residual_channels(p); start += p->shape.width) {
        double squares = 0;
        for (int64_t i = start; i < start + p->shape.width; i++) {
            squares += (double)streams[i] * streams[i];
        }
        double size = sqrt(squares / p->shape.width + 1e-6);
        for (int64_t i = start; i < start + p->shape.width; i++) {
            xn[i] = streams[i] / size * ((double)p->norm_weight[i] + p->norm_adds_one);
        }
    }
}

static double dot(const float *weights, const double *x, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        sum += weights[i] * x[i];
    }
    return sum;
}

void mix_in_float64(const ResidualProblem *p, const double *xn, double *mixed) {
    int64_t channels = residual_channels(p);
    int64_t n = p->shape.streams;
    int64_t rank = p->shape.rank;
    double hidden[DF_MAX_RANK];
    for (int64_t r = 0; r < rank; r++) {
        double x = dot(p->down + r * channels, xn, channels) / (double)n;
        hidden[r] = x * sigmoid(x);
    }
    for (int64_t j = 0; j < p->shape.width; j++) {
        mixed[j] = 0;
        for (int64_t i = j; i < channels; i += p->shape.width) {
            mixed[j] += sigmoid(dot(p->up + i * rank, hidden, rank)) * xn[i] / (double)n;
        }
    }
}

void inject_in_float64(const ResidualProblem *p, const double *xn, double *next_inject) {
    int64_t channels = residual_channels(p);
    for (int64_t c = 0; p->inject_weight && c < p->shape.streams; c++) {
        next_inject[c] = dot(p->inject_weight + c * channels, xn, channels);
    }
}

double rounding_tolerance(df_dtype dtype) {
    return 1e-5 + (dtype == DF_BF16 ? 0x1p-8 : dtype == DF_F16 ? 0x1p-11 : 0);
}
