/* Write + norm + mix as one call. */
#include "check/residual_problem.h"

#include <math.h>

enum { WINDOW = 8, SAMPLES = 12, SAMPLED_INJECTS = 64 };

static void run_mix(Check *check, const PlacedResidual *placed) {
    expect_ok(check, &placed->context, library()->residual(&placed->context, &placed->args));
}

/* A GPU rounds xn, partial sums and hidden values to the type of 16-bit weights. */
static double mix_tolerance(const Check *check, ResidualTypes types) {
    return rounding_tolerance(types.activations) + (check->device->is_gpu && types.weights != DF_F32
                                                        ? rounding_tolerance(types.weights)
                                                        : 0);
}

/* A window's few values of next_inject can all cancel, which magnifies a GPU's rounding of xn. That
 * is the only one on their way, so the reference starts from that rounded xn, and they need no
 * allowance for it. */
static bool inject_follows_rounding(const Check *check, const ResidualProblem *problem) {
    return check->device->is_gpu && problem->tokens <= WINDOW && problem->types.weights != DF_F32 &&
           problem->shape.width % 8 == 0;
}

/* xn in the weights' type. It is on the exact path, so these are the very bits that the mix uses.
 */
static float *rounded_xn(Check *check, const ResidualProblem *problem,
                         const PlacedResidual *placed) {
    const Tensor xn = packed_tensor(check->device, problem->types.weights, problem->tokens,
                                    residual_channels(problem), NULL);
    df_residual_norm_args args = placed->norm_args;
    args.write = (df_residual_write){0};
    args.xn = tensor_matrix(&xn);
    expect_ok(check, &placed->context, library()->residual_norm(&placed->context, &args));
    return tensor_read(&xn, NULL);
}

/* Compares tokens spread over the call, from the first to the last. */
static void expect_accurate(Check *check, const ResidualProblem *problem, const float *streams,
                            const PlacedResidual *placed) {
    int64_t channels = residual_channels(problem);
    int64_t n = problem->shape.streams;
    int64_t width = problem->shape.width;
    bool strayed = false;
    float *mixed = tensor_read(&placed->mixed, &strayed);
    float *inject = tensor_read(&placed->next_inject, &strayed);
    expect(check, !strayed, "a gap or margin of an output was written");
    expect_finite(check, "mixed", mixed, problem->tokens * width);

    int64_t samples = smaller(problem->tokens, larger(SAMPLES, SAMPLED_INJECTS / n));
    double tolerance = mix_tolerance(check, problem->types);
    double *xn = new_zeros(channels, sizeof *xn);
    double *want_mixed = new_zeros(samples * width, sizeof *xn);
    double *want_inject = new_zeros(samples * n, sizeof *xn);
    const float *rounded =
        inject_follows_rounding(check, problem) ? rounded_xn(check, problem, placed) : NULL;
    for (int64_t i = 0; i < samples; i++) {
        int64_t token = i * (problem->tokens - 1) / larger(samples - 1, 1);
        norm_in_float64(problem, streams + token * channels, xn);
        mix_in_float64(problem, xn, want_mixed + i * width);
        for (int64_t c = 0; rounded && c < channels; c++) {
            xn[c] = rounded[token * channels + c];
        }
        inject_in_float64(problem, xn, want_inject + i * n);
        memmove(mixed + i * width, mixed + token * width, width * sizeof *mixed);
        memmove(inject + i * n, inject + token * n, n * sizeof *inject);
    }
    expect_near(check, "mixed", mixed, want_mixed, samples * width, tolerance);
    if (problem->inject_weight) {
        expect_near(check, "next_inject", inject, want_inject, samples * n,
                    rounded ? rounding_tolerance(problem->types.activations) : tolerance);
    }
}

static void expect_repeat(Check *check, const ResidualProblem *problem, PlacedResidual *placed,
                          const float *mixed, const float *inject) {
    tensor_write(&placed->streams, problem->streams);
    tensor_write(&placed->mixed, NULL);
    tensor_write(&placed->next_inject, NULL);
    run_mix(check, placed);
    expect_tensor(check, "mixed", &placed->mixed, mixed);
    expect_tensor(check, "next_inject", &placed->next_inject, inject);
}

static df_matrix place_dense(Device *device, df_dtype dtype, int64_t rows, int64_t columns,
                             const float *values, bool transposed) {
    if (!transposed || !values) {
        return place_input(device, dtype, rows, columns, values, PACKED);
    }
    Extent extent = rows_extent(rows, columns, 0, 0);
    extent.strides[0] = 1;
    extent.strides[3] = rows;
    Tensor tensor = tensor_create(device, dtype, extent, values);
    return tensor_matrix(&tensor);
}

static void place_matrices(Device *device, const ResidualProblem *p, bool transposed,
                           df_residual_weights *weights) {
    int64_t channels = residual_channels(p);
    df_dtype dtype = p->types.weights;
    weights->down = place_dense(device, dtype, p->shape.rank, channels, p->down, transposed);
    weights->up = place_dense(device, dtype, channels, p->shape.rank, p->up, transposed);
    weights->inject_weight =
        place_dense(device, dtype, p->shape.streams, channels, p->inject_weight, transposed);
}

static void check_problem(Check *check, const ResidualProblem *problem, Placement placement) {
    PlacedResidual placed = place_residual(check->device, problem, placement);
    expect_ok(check, &placed.context, library()->residual_norm(&placed.context, &placed.norm_args));
    float *streams = tensor_read(&placed.streams, NULL);

    tensor_write(&placed.streams, problem->streams);
    run_mix(check, &placed);
    expect_tensor(check, "streams", &placed.streams, streams);
    expect_accurate(check, problem, streams, &placed);

    name_step(check, "again, on 3 threads");
    float *mixed = tensor_read(&placed.mixed, NULL);
    float *inject = tensor_read(&placed.next_inject, NULL);
    placed.context.threads = 3;
    placed.context.parallel_for = run_on_threads;
    placed.context = residual_workspace(check->device, placed.context, &placed.args.weights,
                                        problem->tokens + WINDOW);
    expect_repeat(check, problem, &placed, mixed, inject);

    if (placement != PACKED) {
        name_step(check, "with packed weights");
        place_matrices(check->device, problem, false, &placed.args.weights);
        expect_repeat(check, problem, &placed, mixed, inject);
        name_step(check, "with transposed weights");
        place_matrices(check->device, problem, true, &placed.args.weights);
        expect_repeat(check, problem, &placed, mixed, inject);
    }
}

static void check_mix(Check *check, ResidualShape shape, ResidualTypes types, WriteForm form,
                      int32_t tokens, Placement placement) {
    begin_residual_case(check, placement == AWKWARD ? "strided mix" : "mix", shape, types, form,
                        tokens);
    ResidualProblem problem = random_residual(&check->random, shape, types, form, tokens);
    if (check->cases % 5 == 4) { /* a model's last mixer */
        problem.inject_weight = NULL;
    }
    check_problem(check, &problem, placement);
    end_case(check);
}

/* Sizes of 0, tiny and huge, a token each in turn. */
static void check_extremes(Check *check, ResidualTypes types, int32_t tokens) {
    static const float sizes[] = {0, 0x1p-12F, 1, 0x1p20F, 0x1p50F};
    ResidualShape shape = {4, 128, 64};
    begin_residual_case(check, "extremes", shape, types, NO_WRITE, tokens);
    ResidualProblem problem = random_residual(&check->random, shape, types, NO_WRITE, tokens);
    for (int64_t i = 0; i < tokens * residual_channels(&problem); i++) {
        problem.streams[i] *= sizes[i / residual_channels(&problem) % COUNT(sizes)];
    }
    check_problem(check, &problem, PACKED);
    end_case(check);
}

/* Every window within 8 rows must give each of its rows the bits that all 8 give. */
static void check_window_invariance(Check *check, ResidualShape shape, df_dtype weights) {
    ResidualTypes types = {DF_BF16, DF_F32, weights};
    begin_residual_case(check, "windows", shape, types, NO_WRITE, WINDOW);
    ResidualProblem problem = random_residual(&check->random, shape, types, NO_WRITE, WINDOW);
    int64_t channels = residual_channels(&problem);
    problem.streams[3 * channels] = NAN; /* which must stay in its row */
    PlacedResidual placed = place_residual(check->device, &problem, PACKED);
    run_mix(check, &placed);
    float *mixed = tensor_read(&placed.mixed, NULL);
    float *inject = tensor_read(&placed.next_inject, NULL);
    expect_finite(check, "mixed", mixed + 4 * (int64_t)shape.width, 4 * (int64_t)shape.width);
    for (int64_t first = 0; first < WINDOW; first++) {
        for (int64_t tokens = 1; first + tokens <= WINDOW; tokens++) {
            name_step(check, "%d rows from %d", (int)tokens, (int)first);
            placed.args.tokens = (int32_t)tokens;
            placed.args.streams.data = (uint16_t *)placed.streams.data + first * channels;
            run_mix(check, &placed);
            expect_bits(check, "mixed", tensor_read(&placed.mixed, NULL),
                        mixed + first * shape.width, tokens * shape.width, shape.width);
            expect_bits(check, "next_inject", tensor_read(&placed.next_inject, NULL),
                        inject + first * shape.streams, tokens * shape.streams, shape.streams);
        }
    }
    end_case(check);
}

static const ResidualTypes type_sets[] = {{DF_BF16, DF_BF16, DF_BF16},
                                          {DF_F32, DF_F32, DF_F32},
                                          {DF_F16, DF_F16, DF_F16},
                                          {DF_F32, DF_F32, DF_BF16},
                                          {DF_BF16, DF_F32, DF_F16}};

static void check_small_shapes(Check *check) {
    static const ResidualShape shapes[] = {{4, 192, 320}, {1, 64, 32}, {8, 128, 96},
                                           {3, 77, 5},    {5, 40, 24}, {2, 24, DF_MAX_RANK}};
    static const int32_t lengths[] = {3, 8, 9, 33, 130, 27, 19, 200};
    /* The last two differ from the others only on a GPU. */
    int32_t count = (COUNT(lengths) - (check->device->is_gpu ? 0 : 2)) * COUNT(type_sets);
    Random *random = &check->random;
    for (int32_t s = 0; s < COUNT(shapes); s++) {
        for (int32_t i = 0; i < count; i += check->lean ? 6 : 1) {
            check_mix(check, shapes[s], type_sets[(i + s) % COUNT(type_sets)],
                      (WriteForm)random_int(random, 0, WRITE_FORMS - 1),
                      lengths[i / COUNT(type_sets)], (Placement)(random_int(random, 0, 4) / 2));
        }
    }
}

/* Sizes at which a GPU's blocks take many steps, or its splits fill the chip. */
static void check_gpu_geometries(Check *check) {
    static const struct {
        ResidualShape shape;
        int32_t type_set, tokens;
        Placement placement;
    } cases[] = {{{4, 2560, 320}, 0, 64, PACKED},   {{4, 2560, 320}, 1, 300, PACKED},
                 {{4, 2560, 320}, 2, 129, GAPPED},  {{1, 4160, 64}, 0, 40, PACKED},
                 {{7, 1024, 32}, 0, 33, GAPPED},    {{3, 1096, 360}, 0, 1030, PACKED},
                 {{5, 520, 136}, 2, 700, GAPPED},   {{3, 1001, 100}, 3, 520, PACKED},
                 {{3, 1001, 100}, 1, 1040, PACKED}, {{5, 67, 330}, 0, 2053, AWKWARD},
                 {{4, 1024, 128}, 0, 900, AWKWARD}, {{1, 16392, 8}, 1, 50, PACKED},
                 {{4, 2560, 320}, 0, 31, PACKED},   {{4, 2560, 320}, 0, 257, GAPPED},
                 {{2, 4160, 1000}, 2, 12, PACKED},  {{3, 2112, 352}, 0, 1100, PACKED},
                 {{4, 320, 640}, 0, 150, GAPPED},   {{3, 200, 100}, 2, 2051, AWKWARD}};
    for (int32_t i = 0; i < COUNT(cases); i++) {
        check_mix(check, cases[i].shape, type_sets[cases[i].type_set], (WriteForm)(i % WRITE_FORMS),
                  cases[i].tokens, cases[i].placement);
    }
}

void check_residual_mix(Check *check) {
    ResidualTypes bf16 = type_sets[0];
    check_small_shapes(check);
    for (int32_t i = 0; i < COUNT(type_sets); i++) {
        if (type_sets[i].streams != DF_F16) {
            check_extremes(check, type_sets[i], 5);
            check_extremes(check, type_sets[i], 45);
        }
    }
    for (df_dtype weights = DF_F32; weights < DTYPE_COUNT; weights++) {
        check_window_invariance(check, (ResidualShape){4, 576, 40}, weights);
        check_window_invariance(check, (ResidualShape){3, 50, 7}, weights);
    }
    /* Many steps for each block, and more tokens than one part. */
    check_mix(check, (ResidualShape){4, 448, 32}, bf16, BLOCK_WRITE, check->lean ? 200 : 2100,
              PACKED);
    check_mix(check, (ResidualShape){3, 72, 360}, bf16, NO_WRITE, 40, PACKED);
    check_mix(check, (ResidualShape){3, 128, 352}, bf16, BLOCK_WRITE, 40, GAPPED);
    if (check->lean) {
        return;
    }
    check_mix(check, (ResidualShape){2, 64, 32}, type_sets[1], COMBINE_FOLD, 2060, GAPPED);
    check_mix(check, (ResidualShape){8, 1088, 64}, bf16, MOE_FOLD, 300, GAPPED);
    if (check->device->is_gpu) {
        check_gpu_geometries(check);
    }
    check_window_invariance(check, headline_residual, DF_BF16);
    check_mix(check, headline_residual, bf16, BLOCK_WRITE, 4, PACKED);
    check_mix(check, headline_residual, type_sets[1], BLOCK_WRITE, 20, PACKED);
    check_mix(check, headline_residual, bf16, BLOCK_WRITE, check->device->is_gpu ? 1200 : 70,
              PACKED);
}
