/* The n-gram layer against float64, its golden hashes, and plain decoding. */
#include "check/ngram_problem.h"

#include <fenv.h>
#include <math.h>

/* With bf16, a GPU has tuned kernels for the headline dilation. */
static const NgramSetting headline = {4, 2560, 3, DF_BF16, DF_BF16, MOE_FOLD, 0};
static const NgramSetting narrow = {2, 264, 3, DF_BF16, DF_BF16, BLOCK_WRITE, 0};

static NgramProblem begin_ngram_case(Check *check, const char *what, NgramSetting setting,
                                     df_batch batch, int32_t slots) {
    begin_case(check, "%s, %d tokens of %d x %d, dilation %d, %s/%s, write %d, %d draft rows", what,
               batch.tokens, setting.streams, setting.width, setting.dilation,
               dtype_name(setting.streams_dtype), dtype_name(setting.dtype), setting.form,
               setting.draft_rows);
    return random_ngram(&check->random, setting, batch, slots);
}

static NgramOutcome run(Check *check, const PlacedNgram *placed) {
    expect_ok(check, &placed->context, library()->ngram(&placed->context, &placed->args));
    return (NgramOutcome){tensor_read(&placed->streams, NULL),
                          tensor_read(&placed->histories, NULL)};
}

static void expect_placed_run(Check *check, const PlacedNgram *placed, NgramOutcome want) {
    expect_ok(check, &placed->context, library()->ngram(&placed->context, &placed->args));
    expect_ngram_outcome(check, placed, want);
}

/* In each of the first so many placements. */
static NgramOutcome expect_decoded(Check *check, const NgramProblem *problem,
                                   Placement placements) {
    NgramOutcome want = decode_ngram_plainly(problem);
    for (Placement placement = PACKED; placement < placements; placement++) {
        name_step(check, "placement %d", placement);
        PlacedNgram placed = place_ngram(check->device, problem, placement);
        expect_placed_run(check, &placed, want);
    }
    return want;
}

static int64_t stream_count(const NgramProblem *problem) {
    return problem->residual.tokens * residual_channels(&problem->residual);
}

/* Ends the case. Unwritten NaNs would equal each other, so there may be none. */
static void end_with_plain_bits(Check *check, const NgramProblem *problem, Placement placements) {
    expect_finite(check, "streams", expect_decoded(check, problem, placements).streams,
                  stream_count(problem));
    end_case(check);
}

/* ---- float64 --------------------------------------------------------------------------------- */

static double *normed(const NgramProblem *p, const float *row, float *weight) {
    ResidualProblem norm = p->residual;
    norm.norm_weight = weight;
    double *result = new_zeros(residual_channels(&norm), sizeof *result);
    norm_in_float64(&norm, row, result);
    return result;
}

/* Adds a token's gated value to its streams, and gives the convolution's input. */
static double *gate_in_float64(const NgramProblem *p, int64_t token, double *streams) {
    int64_t channels = residual_channels(&p->residual);
    int64_t width = p->residual.shape.width;
    float *row = new_floats(channels);
    write_in_float64(&p->residual, token, streams);
    for (int64_t i = 0; i < channels; i++) {
        row[i] = (float)streams[i];
    }
    round_values(row, channels, p->residual.types.streams);
    const double *query = normed(p, row, p->residual.norm_weight);
    const double *key = normed(p, p->key + token * channels, p->key_norm);
    for (int64_t start = 0; start < channels; start += width) {
        double score = 0;
        for (int64_t i = start; i < start + width; i++) {
            score += key[i] * query[i] / sqrt((double)width);
        }
        double logit = sqrt(fmax(fabs(score), 1e-6)) * ((score > 0) - (score < 0));
        for (int64_t j = 0; j < width; j++) {
            double gated = p->value[token * width + j] / (1 + exp(-logit));
            streams[start + j] += gated;
            row[start + j] = (float)gated;
        }
    }
    return normed(p, row, p->conv_norm);
}

/* For one sequence in slot 0. */
static void expect_accurate(Check *check, const NgramProblem *p, NgramOutcome got) {
    int64_t channels = residual_channels(&p->residual);
    int64_t history_size = ngram_slot_size(p);
    double *streams = new_zeros(stream_count(p), sizeof *streams);
    double *inputs = new_zeros(history_size + stream_count(p), sizeof *inputs);
    for (int64_t i = 0; i < history_size; i++) {
        inputs[i] = p->histories[i];
    }
    for (int64_t t = 0; t < p->residual.tokens; t++) {
        memcpy(inputs + history_size + t * channels, gate_in_float64(p, t, streams + t * channels),
               channels * sizeof *inputs);
        for (int64_t i = 0; i < channels; i++) {
            double sum = 0;
            for (int64_t tap = 0; tap < 4; tap++) {
                sum += p->conv[4 * i + tap] * inputs[(t + tap * p->dilation) * channels + i];
            }
            streams[t * channels + i] += sum / (1 + exp(-sum));
        }
    }
    ResidualTypes types = p->residual.types;
    expect_near(check, "streams", got.streams, streams, stream_count(p),
                fmax(rounding_tolerance(types.streams), rounding_tolerance(types.activations)));
    expect_near(check, "history", got.histories, inputs + stream_count(p), history_size,
                rounding_tolerance(types.activations));
}

static void scale_row(float *rows, int64_t row, int64_t columns, float factor) {
    for (int64_t i = row * columns; i < (row + 1) * columns; i++) {
        rows[i] *= factor;
    }
}

/* A score of exactly 0, scores under the clamp, values under eps, and gates shut and wide open. */
static void use_extremes(NgramProblem *p) {
    int64_t channels = residual_channels(&p->residual);
    scale_row(p->key, 0, channels, 0);
    scale_row(p->key, 1, channels, 0x1p-40F);
    scale_row(p->value, 2, p->residual.shape.width, 0);
    scale_row(p->value, 3, p->residual.shape.width, 0x1p-12F);
    for (int64_t i = 4 * channels; i < 6 * channels; i++) {
        p->key[i] = i < 5 * channels ? p->residual.streams[i] : -p->residual.streams[i];
    }
}

static void check_accuracy_of(Check *check, NgramSetting setting, int32_t tokens, bool is_extreme) {
    NgramProblem problem = begin_ngram_case(check, is_extreme ? "extremes" : "float64", setting,
                                            (df_batch){.tokens = tokens}, 1);
    if (is_extreme) {
        use_extremes(&problem);
    }
    PlacedNgram placed = place_ngram(check->device, &problem, PACKED);
    expect_accurate(check, &problem, run(check, &placed));
    end_case(check);
}

/* ---- Golden hashes --------------------------------------------------------------------------- */

static const struct {
    NgramSetting setting;
    int32_t tokens;
    bool is_extreme;
    uint64_t streams, history;
} goldens[] = {
    {{4, 2560, 3, DF_BF16, DF_BF16, MOE_FOLD, 0}, 1, false, 0x5ebd0716cc4b4c24, 0x1c8535bf647ced71},
    {{4, 512, 3, DF_BF16, DF_BF16, BLOCK_WRITE, 0},
     20,
     false,
     0xd18adf092610aa2e,
     0x0769d2bf3e5329ed},
    {{2, 2560, 3, DF_F32, DF_F32, NO_WRITE, 0}, 6, true, 0xa5a5d8a3e3bcb26a, 0xdd3e4fc9bab97619},
    {{3, 77, 2, DF_F16, DF_F16, COMBINE_FOLD, 0},
     60,
     false,
     0xd5d8d3e51d869b83,
     0xcd3f2583ecf2ad1b},
    {{1, 5001, 1, DF_F32, DF_BF16, BLOCK_WRITE, 0},
     4,
     false,
     0x7cecebfaaeb99864,
     0xa0b27fbb18c85916},
};

/* The caller's rounding mode must not reach the call. */
static void check_ngram_golden(Check *check, int32_t index, int rounding) {
    begin_case(check, "golden %d, rounding mode %#x", index, rounding);
    Random random = {index}; /* --seed does not reach here */
    NgramProblem problem = random_ngram(&random, goldens[index].setting,
                                        (df_batch){.tokens = goldens[index].tokens}, 1);
    if (goldens[index].is_extreme) {
        use_extremes(&problem);
    }
    PlacedNgram placed = place_ngram(check->device, &problem, PACKED);
    fesetround(check->device->is_gpu ? FE_TONEAREST : rounding); /* it would reach an emulator */
    df_status status = library()->ngram(&placed.context, &placed.args);
    fesetround(FE_TONEAREST);
    expect_ok(check, &placed.context, status);
    const float *streams = tensor_read(&placed.streams, NULL);
    expect_finite(check, "streams", streams, stream_count(&problem));
    expect_hash(check, "streams", hash_floats(streams, stream_count(&problem)),
                goldens[index].streams);
    expect_hash(check, "history",
                hash_floats(tensor_read(&placed.histories, NULL), ngram_slot_size(&problem)),
                goldens[index].history);
    end_case(check);
}

/* ---- Plain decoding -------------------------------------------------------------------------- */

static void check_window_matrix(Check *check, NgramSetting setting) {
    for (int32_t tokens = 1; tokens <= 11; tokens += check->quick ? 3 : 1) {
        for (int32_t commit = 0; commit <= tokens; commit += check->quick ? 5 : 1) {
            df_batch batch = {.tokens = tokens, .commit = DF_COMMIT_NONE};
            if (commit > 0) {
                commit_first(&batch, commit);
            }
            NgramProblem problem = begin_ngram_case(check, "window", setting, batch, 1);
            end_with_plain_bits(check, &problem, GAPPED);
        }
    }
}

enum { MOST_SEQUENCES = 6, CHECKPOINTS = 2, SLOTS = MOST_SEQUENCES + CHECKPOINTS };

/* Ragged with two rows to spare, or else `longest` tokens each. Each sequence commits its own
 * count. */
static df_batch draw_batch(Random *random, int32_t sequences, int32_t longest, bool is_ragged) {
    int32_t lengths[MOST_SEQUENCES];
    int32_t *slots = random_order(random, SLOTS);
    int32_t *commits = new_zeros(sequences, sizeof *commits);
    uint8_t *fresh = new_zeros(sequences, sizeof *fresh);
    for (int32_t i = 0; i < sequences; i++) {
        lengths[i] = is_ragged
                         ? random_int(random, 0, i % 2 ? (int32_t)smaller(longest, 3) : longest)
                         : longest;
        commits[i] = random_accepted(random, lengths[i]);
        fresh[i] = random_one_in(random, 3);
        slots[i] = random_one_in(random, 6) ? -1 : slots[i];
    }
    const int32_t *bounds = cumulative(lengths, sequences);
    return (df_batch){.tokens = bounds[sequences] + (is_ragged ? 2 : 0),
                      .sequences = sequences,
                      .cu_seqlens = is_ragged ? bounds : NULL,
                      .max_length = longest,
                      .slots = slots,
                      .fresh = fresh,
                      .commit = DF_COMMIT_EACH,
                      .commit_counts = commits};
}

/* Every other one is tuned on a GPU. */
static NgramSetting draw_setting(Random *random, int32_t number) {
    static const int32_t widths[] = {1, 7, 16, 100, 256, 264, 520};
    NgramSetting setting = narrow;
    setting.form = (WriteForm)(number / 2 % WRITE_FORMS);
    setting.draft_rows = random_one_in(random, 3) ? random_int(random, 1, 20) : 0;
    if (number % 2) {
        setting.streams = random_int(random, 1, DF_MAX_STREAMS);
        setting.width = widths[random_int(random, 0, setting.streams > 2 ? 3 : COUNT(widths) - 1)];
        setting.dilation = random_int(random, 1, DF_MAX_DILATION);
        setting.streams_dtype = (df_dtype)random_int(random, 0, DTYPE_COUNT - 1);
        setting.dtype = (df_dtype)random_int(random, 0, DTYPE_COUNT - 1);
    }
    return setting;
}

static void check_random_batch(Check *check, int32_t number) {
    static const int32_t longest[] = {1, 1, 4, 12, 80, 1, 1, 4, 12, 250};
    Random *random = &check->random;
    Scope scope = scope_open();
    int32_t length = longest[number % COUNT(longest)];
    df_batch batch = draw_batch(random, random_int(random, 1, MOST_SEQUENCES), length,
                                length > 12 || random_one_in(random, 3));
    if (random_one_in(random, 3)) {
        draw_checkpoints(random, &batch, batch.slots + MOST_SEQUENCES, CHECKPOINTS);
    }
    if (random_one_in(random, 3)) {
        batch.commit = random_one_in(random, 2) ? DF_COMMIT_ALL : DF_COMMIT_NONE;
        batch.commit_counts = NULL;
    }
    batch.has_padding_slot = random_one_in(random, 4);
    batch.padding_slot = batch.slots[batch.sequences - 1];
    NgramProblem problem = begin_ngram_case(check, "batch", draw_setting(random, number), batch,
                                            SLOTS + number / 4 % 2);
    for (int32_t i = 0; i < batch.sequences; i++) { /* A fresh sequence may not read its slot. */
        if (batch.fresh[i] && batch.slots[i] >= 0) {
            fill_floats(problem.histories + batch.slots[i] * ngram_slot_size(&problem),
                        ngram_slot_size(&problem), NAN);
        }
    }
    end_with_plain_bits(check, &problem, PLACEMENTS);
    scope_close(scope);
}

static void check_equal_lengths(Check *check, NgramSetting setting, int32_t sequences,
                                int32_t length) {
    df_batch batch = {.tokens = sequences * length, .sequences = sequences};
    NgramProblem problem = begin_ngram_case(check, "equal lengths", setting, batch, sequences);
    end_with_plain_bits(check, &problem, GAPPED);
}

static void check_shared_slot(Check *check) {
    df_batch batch = {
        .tokens = 12, .sequences = 3, .slots = (int32_t[]){1, 1, 1}, .commit = DF_COMMIT_NONE};
    NgramProblem problem = begin_ngram_case(check, "verify from one slot", narrow, batch, 2);
    end_with_plain_bits(check, &problem, GAPPED);
}

static void check_thread_counts(Check *check) {
    NgramProblem problem = begin_ngram_case(check, "threads", narrow, (df_batch){.tokens = 100}, 1);
    NgramOutcome want = decode_ngram_plainly(&problem);
    for (int32_t threads = 1; threads <= 11; threads += 5) {
        PlacedNgram placed = place_ngram(check->device, &problem, PACKED);
        placed.context.threads = threads;
        placed.context.parallel_for = run_on_threads;
        expect_placed_run(check, &placed, want);
    }
    end_case(check);
}

/* It reaches the tokens that have it as a tap, and no earlier row, checkpoint or other sequence. */
static void check_bad_token(Check *check, float bad) {
    enum { LENGTH = 30, BAD_ROW = 25 };
    df_batch batch = {.tokens = 2 * LENGTH,
                      .sequences = 2,
                      .checkpoints = 1,
                      .checkpoint_rows = (int32_t[]){BAD_ROW - 1},
                      .checkpoint_slots = (int32_t[]){2}};
    NgramProblem problem = begin_ngram_case(check, "a bad token", narrow, batch, 3);
    problem.value[(int64_t)BAD_ROW * narrow.width] = bad;
    NgramOutcome got = expect_decoded(check, &problem, GAPPED);
    int64_t channels = residual_channels(&problem.residual);
    for (int64_t row = 0; row < batch.tokens; row++) {
        if (row == BAD_ROW || row == BAD_ROW + narrow.dilation) {
            expect(check, !isfinite(got.streams[row * channels]), "row %d hides it", (int)row);
        } else {
            expect_finite(check, "streams", got.streams + row * channels, channels);
        }
    }
    expect_finite(check, "other slots", got.histories + ngram_slot_size(&problem),
                  2 * ngram_slot_size(&problem));
    end_case(check);
}

/* Slots and rows that lie more than 2^31 elements apart. */
static void check_far_offsets(Check *check, int32_t length) {
    const int64_t far = (INT64_C(1) << 31) + 8;
    if (check->device->driver->room(check->device) < (size_t)far * 8) {
        skip_case(check, "far offsets", "too little memory");
        return;
    }
    df_batch batch = {.tokens = length, .slots = (int32_t[]){2}};
    NgramProblem problem = begin_ngram_case(check, "far offsets", narrow, batch, 3);
    PlacedNgram placed = place_ngram(check->device, &problem, PACKED);
    placed.histories.extent.strides[0] = placed.args.histories.slot_stride = far / 2 + 4;
    placed.histories =
        tensor_create(check->device, narrow.dtype, placed.histories.extent, problem.histories);
    placed.args.histories.data = placed.histories.data;
    placed.streams.extent.strides[0] = placed.args.streams.token_stride =
        far / larger(length - 2, 1) / 8 * 8;
    placed.streams =
        tensor_create(check->device, narrow.dtype, placed.streams.extent, problem.residual.streams);
    placed.args.streams.data = placed.streams.data;
    expect_placed_run(check, &placed, decode_ngram_plainly(&problem));
    end_case(check);
}

/* Each call reads the streams and histories that the one just before it wrote. */
static void two_calls(void *argument) {
    const PlacedNgram *placed = argument;
    require(library()->ngram(&placed->context, &placed->args));
    require(library()->ngram(&placed->context, &placed->args));
}

static void check_replays(Check *check, int32_t length) {
    enum { SEQUENCES = 3 };
    Scope scope = scope_open();
    NgramProblem problem = begin_ngram_case(
        check, "replays", narrow, draw_batch(&check->random, SEQUENCES, length, false), SLOTS);
    PlacedNgram placed = place_ngram(check->device, &problem, PACKED);
    Recording recording = device_record(check->device, two_calls, &placed);
    for (int32_t i = 0; i < 2; i++) {
        problem.batch = draw_batch(&check->random, SEQUENCES, length, false);
        const df_batch *to = &placed.args.batch;
        device_copy(check->device, (void *)to->slots, problem.batch.slots,
                    SEQUENCES * sizeof(int32_t));
        device_copy(check->device, (void *)to->commit_counts, problem.batch.commit_counts,
                    SEQUENCES * sizeof(int32_t));
        device_copy(check->device, (void *)to->fresh, problem.batch.fresh, SEQUENCES);
        replay(&recording);
        expect_ok(check, &placed.context, DF_OK);
        for (int32_t call = 0; call < 2; call++) {
            NgramOutcome after = decode_ngram_plainly(&problem);
            problem.residual.streams = after.streams;
            problem.histories = after.histories;
        }
        expect_ngram_outcome(check, &placed,
                             (NgramOutcome){problem.residual.streams, problem.histories});
    }
    end_case(check);
    scope_close(scope);
}

void check_ngram(Check *check) {
    for (int32_t i = 0; i < COUNT(goldens) && !check->partner; i++) {
        check_ngram_golden(check, i, i % 2 ? FE_TONEAREST : FE_DOWNWARD);
    }
    for (int32_t dilation = 1; dilation <= DF_MAX_DILATION; dilation++) {
        df_dtype dtype = dilation <= 3 ? DF_F32 : (df_dtype)(dilation - 3);
        NgramSetting setting = {
            dilation, 300, dilation, dtype, dtype, (WriteForm)(dilation % WRITE_FORMS), 0};
        check_accuracy_of(check, setting, 20, false);
    }
    check_accuracy_of(check, goldens[2].setting, 6, true);
    check_window_matrix(check, narrow);
    for (int32_t i = 0; i < (check->lean ? 20 : 120); i++) {
        check_random_batch(check, i);
    }
    check_shared_slot(check);
    check_bad_token(check, NAN);
    check_bad_token(check, INFINITY);
    check_replays(check, 1);
    check_replays(check, 11);
    check_equal_lengths(check, (NgramSetting){1, 4104, 3, DF_BF16, DF_BF16, MOE_FOLD, 0}, 2, 1);
    check_equal_lengths(check, narrow, 1, 150);
    /* Enough that a GPU's block finds the gates of several tokens. */
    check_equal_lengths(check, (NgramSetting){8, 8, 3, DF_BF16, DF_BF16, BLOCK_WRITE, 0}, 3, 135);
    if (!check->device->is_gpu) {
        check_thread_counts(check);
    }
    if (check->lean) {
        return;
    }
    check_far_offsets(check, 1);
    check_far_offsets(check, 12);
    check_equal_lengths(check, headline, check->device->is_gpu ? 256 : 8, 1);
    check_equal_lengths(check, headline, 2, check->device->is_gpu ? 1024 : 20);
    /* More tokens than a GPU's grid has rows. */
    check_equal_lengths(check, (NgramSetting){1, 8, 3, DF_BF16, DF_BF16, NO_WRITE, 0}, 2050,
                        check->device->is_gpu ? 65 : 2);
}
