#include "check/chunked_cases.h"

#include <math.h>

/* Relative L2 error: about twice what random inputs give. bench/chunked.py compares with FLA. */
static double tolerance_of(const Problem *problem) {
    return problem->inputs.dtype == DF_BF16 ? 8e-3 : 1e-3;
}

static void expect_close(Check *check, const char *tensor, const float *got, const float *want,
                         int64_t count, double tolerance) {
    double *wide = new_zeros(count, sizeof *wide);
    for (int64_t i = 0; i < count; i++) {
        wide[i] = want[i];
    }
    expect_near(check, tensor, got, wide, count, tolerance);
}

static Outcome run(Check *check, const Problem *problem, const Layout *layout) {
    Placed placed = place_problem(check->device, problem, layout);
    expect_ok(check, &placed.context, library()->gdn(&placed.context, &placed.args));
    return read_outcome(&placed);
}

/* Marks the slots that a prompt writes. */
static void mark_written(bool *is_written, const df_batch *batch, Sequence prompt) {
    is_written[prompt.slot] = prompt.commit > 0;
    for (int32_t i = 0; i < batch->checkpoints; i++) {
        int32_t token = batch->checkpoint_rows[i] - prompt.first;
        is_written[batch->checkpoint_slots[i]] |= token >= 0 && token < prompt.length;
    }
}

/* What prompts write is near plain decoding, and all else has its bits. */
static Outcome expect_near_plain_by(Check *check, const Problem *problem, double y_factor,
                                    double state_factor) {
    const df_gdn_shape *shape = &problem->layer.shape;
    const int64_t width = value_width(shape);
    Outcome want = decode_plainly(problem);
    Outcome got = run(check, problem, &packed_layout);
    bool *is_written = new_zeros(problem->pool.slots, sizeof *is_written);
    for (int32_t i = 0; i < sequence_count(&problem->batch); i++) {
        Sequence sequence = sequence_at(&problem->batch, i);
        int64_t first = sequence.first * width;
        if (sequence.slot >= 0 && sequence.length > DF_MAX_WINDOW) {
            expect_close(check, "y", got.y + first, want.y + first, sequence.length * width,
                         y_factor * tolerance_of(problem));
            copy_floats(want.y + first, got.y + first, sequence.length * width);
            mark_written(is_written, &problem->batch, sequence);
        }
    }
    expect_bits(check, "y outside prompts", got.y, want.y, problem->batch.tokens * width, width);
    for (int32_t slot = 0; slot < problem->pool.slots; slot++) {
        const float *state = pool_slot(&got.pool, shape, slot).states;
        const float *plain = pool_slot(&want.pool, shape, slot).states;
        if (is_written[slot]) {
            expect_close(check, "a state", state, plain, state_size(shape),
                         state_factor * tolerance_of(problem));
        } else {
            expect_bits(check, "a state", state, plain, state_size(shape), shape->key_size);
        }
    }
    expect_bits(check, "histories", got.pool.histories, want.pool.histories,
                problem->pool.slots * history_size(shape), channels(shape));
    return got;
}

static Outcome expect_near_plain(Check *check, const Problem *problem, double state_factor) {
    return expect_near_plain_by(check, problem, 1, state_factor);
}

static void expect_same_bits(Check *check, const Problem *problem, const Layout *layout,
                             const Outcome *want) {
    Placed placed = place_problem(check->device, problem, layout);
    expect_run(check, &placed, want);
}

static void expect_same_when_split(Check *check, const Problem *problem, const Outcome *want) {
    const df_gdn_shape *shape = &problem->layer.shape;
    Placed placed = place_problem(check->device, problem, &packed_layout);
    df_context context = device_context(check->device, shape, NULL);
    for (int32_t first = 0; first < problem->batch.tokens && !check->failed;) {
        int32_t rest = problem->batch.tokens - first;
        df_gdn_args piece = placed.args;
        piece.io = io_from_row(piece.io, shape, first);
        piece.batch.tokens =
            rest <= CHUNK ? rest : CHUNK * random_int(&check->random, 1, (rest - 1) / CHUNK);
        expect_ok(check, &context, library()->gdn(&context, &piece));
        first += piece.batch.tokens;
    }
    expect_outcome(check, &placed, want);
}

void check_prompt(Check *check, df_gdn_shape shape, df_dtype dtype, int32_t tokens,
                  unsigned conventions) {
    begin_case(check, "%s %s, %d tokens, conventions %#x", shape_text(&shape).text,
               dtype_name(dtype), tokens, conventions);
    Problem problem = random_problem(&check->random, shape, dtype, tokens, 1);
    choose_conventions(&problem.layer, conventions);
    Outcome got = expect_near_plain(check, &problem, 1);
    name_step(check, "split");
    expect_same_when_split(check, &problem, &got);
    end_case(check);
}

void check_path_is_taken(Check *check, df_gdn_shape shape, unsigned conventions) {
    begin_case(check, "%s, conventions %#x: a 16-bit prompt leaves the exact path",
               shape_text(&shape).text, conventions);
    Problem problem = random_problem(&check->random, shape, DF_BF16, CHUNK, 1);
    choose_conventions(&problem.layer, conventions);
    size_t bytes = state_size(&shape) * sizeof(float);
    expect(check,
           memcmp(run(check, &problem, &packed_layout).pool.states,
                  decode_plainly(&problem).pool.states, bytes) != 0,
           "the state has the exact bits");
    end_case(check);
}

void check_not_covered(Check *check, df_gdn_shape shape, df_dtype y_dtype, bool prepared) {
    begin_case(check, "%s, y in %s, prepared %d: exact", shape_text(&shape).text,
               dtype_name(y_dtype), prepared);
    Problem problem = random_problem(&check->random, shape, DF_BF16, 100, 1);
    problem.y_dtype = y_dtype;
    problem.prepared = prepared;
    expect_plain_bits(check, &problem, &packed_layout);
    end_case(check);
}

void check_layouts(Check *check, df_gdn_shape shape, df_dtype dtype, int32_t longest) {
    static const Layout layouts[] = {
        {.name = "packed again"},
        {"one projection, misaligned", INPUTS_FUSED, .margin = 1, .row_gap = 3, .state_row_gap = 1},
        {"one projection, aligned", INPUTS_FUSED, .margin = 8, .row_gap = 8, .slot_gap = 4},
        {"aligned to 8 bytes", .margin = 4, .row_gap = 4, .state_row_gap = 2},
        {"transposed", INPUTS_TRANSPOSED, .state_layout = DF_STATE_KV, .taps_last = true},
        {"f32 gates and history", .wide = WIDE_A | WIDE_B | WIDE_HISTORY, .unused_slots = 1},
    };
    begin_case(check, "%s %s, a mixed batch of up to %d", shape_text(&shape).text,
               dtype_name(dtype), longest);
    Problem problem = mixed_problem(&check->random, shape, dtype, longest);
    problem.prepared = false;
    Outcome got = expect_near_plain(check, &problem, 1);
    for (int32_t i = 0; i < COUNT(layouts); i++) {
        name_step(check, "%s", layouts[i].name);
        expect_same_bits(check, &problem, &layouts[i], &got);
    }
    end_case(check);
}

static void expect_same_alone(Check *check, const Problem *problem, const Outcome *together,
                              int32_t index) {
    const df_gdn_shape *shape = &problem->layer.shape;
    Sequence sequence = sequence_at(&problem->batch, index);
    Problem alone = *problem;
    alone.inputs = inputs_from_row(&problem->inputs, shape, sequence.first);
    alone.inputs.tokens = sequence.length;
    alone.pool = pool_slot(&problem->pool, shape, sequence.slot);
    alone.batch = (df_batch){.tokens = sequence.length};
    name_step(check, "sequence %d alone", index);
    expect_same_bits(check, &alone, &packed_layout,
                     &(Outcome){.y = together->y + sequence.first * value_width(shape),
                                .pool = pool_slot(&together->pool, shape, sequence.slot)});
}

void check_ragged(Check *check, df_gdn_shape shape, int32_t sequences, int32_t longest) {
    enum { CHECKPOINTS = 12, MOST_ALONE = 12 };
    begin_case(check, "%s, %d sequences of up to %d", shape_text(&shape).text, sequences, longest);
    int32_t *lengths = new_zeros(sequences, sizeof *lengths);
    for (int32_t i = 0; i < sequences; i++) {
        lengths[i] = random_int(&check->random, 1, longest);
    }
    Problem problem =
        ragged_problem(&check->random, shape, DF_BF16, lengths, sequences, CHECKPOINTS);
    draw_checkpoints(&check->random, &problem.batch, problem.batch.slots + sequences, CHECKPOINTS);
    Outcome got = expect_near_plain(check, &problem, 1);
    for (int32_t i = 0; i < sequences; i += check->quick ? sequences : 1 + sequences / MOST_ALONE) {
        expect_same_alone(check, &problem, &got, i);
    }
    name_step(check, "without checkpoints");
    problem.batch.checkpoints = 0;
    expect_bits(check, "y", run(check, &problem, &packed_layout).y, got.y,
                problem.batch.tokens * value_width(&shape), value_width(&shape));
    end_case(check);
}

/* A commit changes no y, and one that ends a chunk or lies past a window's length into one leaves
 * the state of the shorter prompt. */
void check_commit(Check *check, df_gdn_shape shape, int32_t tokens, int32_t commit) {
    begin_case(check, "%s, %d tokens, commit %d", shape_text(&shape).text, tokens, commit);
    Problem problem = random_problem(&check->random, shape, DF_BF16, tokens, 1);
    Outcome want = run(check, &problem, &packed_layout);
    commit_first(&problem.batch, commit);
    want.pool = expect_near_plain(check, &problem, 1).pool;
    if (commit > 0 && (commit % CHUNK == 0 || commit % CHUNK > DF_MAX_WINDOW)) {
        Problem shorter = problem;
        shorter.batch = (df_batch){.tokens = commit};
        shorter.inputs.tokens = commit;
        want.pool = run(check, &shorter, &packed_layout).pool;
    }
    expect_same_bits(check, &problem, &packed_layout, &want);
    end_case(check);
}

void check_hard_inputs(Check *check, df_gdn_shape shape, df_dtype dtype, unsigned conventions) {
    for (const HardInput *hard = hard_inputs; hard->name; hard++) {
        begin_case(check, "%s, %s %s, conventions %#x", hard->name, shape_text(&shape).text,
                   dtype_name(dtype), conventions);
        Problem problem = random_problem(&check->random, shape, dtype, 1024, 1);
        choose_conventions(&problem.layer, conventions);
        hard->change(&problem);
        round_values(problem.layer.decay_weight, shape.value_heads, dtype);
        round_values(problem.inputs.a, problem.inputs.tokens * decay_width(&shape), dtype);
        round_values(problem.inputs.b, (int64_t)problem.inputs.tokens * shape.value_heads, dtype);
        /* With one key, a chunk's 64 rounded updates cancel down to the size of one. */
        if (hard->repeats_a_key && shape.decay == DF_DECAY_PER_CHANNEL) {
            /* Each decayed copy of the key is rounded otherwise, which no token erases. */
            expect_near_plain_by(check, &problem, 4, 8);
        } else {
            expect_near_plain(check, &problem, hard->repeats_a_key ? 4 : 1);
        }
        end_case(check);
    }
}

/* With beta near 2, each token all but reflects the state along the key, and hardly erases any
 * rounding. That adds up like a random walk, but must not grow exponentially. */
void check_reflections(Check *check, df_gdn_shape shape, df_dtype dtype, float b, float a) {
    begin_case(check, "one key repeated with a of %g and b of %g, %s %s", a, b,
               shape_text(&shape).text, dtype_name(dtype));
    Problem problem = random_problem(&check->random, shape, dtype, 4096, 1);
    choose_conventions(&problem.layer, DOUBLED_BETA);
    for (const HardInput *hard = hard_inputs; hard->name; hard++) {
        if (hard->repeats_a_key) {
            hard->change(&problem);
        }
    }
    fill_floats(problem.inputs.a, problem.inputs.tokens * decay_width(&shape), a);
    fill_floats(problem.inputs.b, (int64_t)problem.inputs.tokens * shape.value_heads, b);
    const double factor = b > 6 || shape.decay == DF_DECAY_PER_CHANNEL ? 32 : 12;
    expect_near_plain_by(check, &problem, factor, factor);
    end_case(check);
}

/* Without cu_seqlens, sequences of NaN in padding slots lie between live ones, the second of which
 * is fresh in a slot of NaN. */
void check_nan_and_padding(Check *check, df_gdn_shape given, int32_t length) {
    const df_gdn_shape *shape = &given;
    begin_case(check, "%s, NaN in padding and in a fresh slot, sequences of %d",
               shape_text(shape).text, length);
    Problem problem = random_problem(&check->random, *shape, DF_BF16, 5 * length, 4);
    problem.batch.sequences = 5;
    problem.batch.slots = (const int32_t[]){-1, 2, -1, 1, -1};
    problem.batch.fresh = (const uint8_t[]){0, 0, 0, 1, 0};
    for (int32_t i = 0; i < 5; i += 2) {
        Inputs rows = inputs_from_row(&problem.inputs, shape, i * length);
        fill_floats(rows.qkv, length * channels(shape), NAN);
        fill_floats(rows.z, length * value_width(shape), NAN);
        fill_floats(rows.a, length * decay_width(shape), NAN);
    }
    poison_slot(&problem, 1);
    expect_near_plain(check, &problem, 1);
    end_case(check);
}

/* Sequences 1 and 2 are skipped, and sequence 0 does not notice. */
void check_bad_slots(Check *check, const int32_t *slots, bool is_ragged) {
    enum { LENGTH = 70 };
    begin_case(check, "slots %d and %d, ragged %d", slots[1], slots[2], is_ragged);
    Problem problem = random_problem(&check->random, small_shape, DF_BF16, 3 * LENGTH, 3);
    problem.batch.sequences = 3;
    problem.batch.cu_seqlens =
        is_ragged ? cumulative((const int32_t[]){LENGTH, LENGTH, LENGTH}, 3) : NULL;
    problem.batch.slots = (const int32_t[]){slots[0], -1, -1};
    Outcome want = run(check, &problem, &packed_layout);
    problem.batch.slots = slots;
    Placed placed = place_problem(check->device, &problem, &packed_layout);
    expect_refusal(check, &placed.context, library()->gdn(&placed.context, &placed.args), "slot");
    expect_outcome(check, &placed, &want);
    end_case(check);
}

/* Falling offsets let prompts share rows, and so have more chunks than the tokens allow for. */
void check_overlapping_prompts(Check *check) {
    begin_case(check, "prompts that overlap");
    Problem problem = random_problem(&check->random, small_shape, DF_BF16, 220, 5);
    problem.batch.sequences = 5;
    problem.batch.cu_seqlens = (const int32_t[]){0, 200, 10, 210, 20, 220};
    Placed placed = place_problem(check->device, &problem, &packed_layout);
    expect_refusal(check, &placed.context, library()->gdn(&placed.context, &placed.args),
                   "cu_seqlens");
    Outcome got = read_outcome(&placed);
    for (int32_t slot = 1; slot < 5; slot += 2) {
        expect_bits(check, "a skipped state", pool_slot(&got.pool, &small_shape, slot).states,
                    pool_slot(&problem.pool, &small_shape, slot).states, state_size(&small_shape),
                    small_shape.key_size);
    }
    end_case(check);
}

/* More heads than run at once. */
void check_equal_prompts(Check *check, df_gdn_shape shape, int32_t sequences, int32_t length) {
    begin_case(check, "%s, %d prompts of %d", shape_text(&shape).text, sequences, length);
    Problem problem = random_problem(&check->random, shape, DF_BF16, sequences * length, sequences);
    problem.batch.sequences = sequences;
    Outcome got = expect_near_plain(check, &problem, 1);
    name_step(check, "transposed");
    expect_same_bits(check, &problem, &(Layout){.state_layout = DF_STATE_KV}, &got);
    expect_same_alone(check, &problem, &got, sequences - 1);
    end_case(check);
}

void check_large_offsets(Check *check) {
    enum { LENGTH = 200 };
    const char *name = "rows and slots past 2^31 elements";
    if (check->device->driver->room(check->device) < (size_t)32 << 30) {
        skip_case(check, name, "needs 32 GiB of device memory");
        return;
    }
    begin_case(check, "%s", name);
    Problem problem = ragged_problem(&check->random, small_shape, DF_BF16,
                                     (const int32_t[]){LENGTH, 1, LENGTH}, 3, 0);
    problem.batch.slots = (const int32_t[]){1, 0, 2};
    Outcome want = run(check, &problem, &packed_layout);
    expect_same_bits(check, &problem, &(Layout){.row_gap = 6 << 20, .slot_gap = 1 << 30}, &want);
    end_case(check);
}

/* One long prompt on few heads has scouts, which change no bit. They need dependent launch. */
void check_scouted(Check *check, df_gdn_shape shape, df_dtype dtype, int32_t tokens,
                   int32_t checkpoints) {
    begin_case(check, "%s %s, one prompt of %d with %d checkpoints", shape_text(&shape).text,
               dtype_name(dtype), tokens, checkpoints);
    Problem problem = ragged_problem(&check->random, shape, dtype, &tokens, 1, checkpoints);
    draw_checkpoints(&check->random, &problem.batch, problem.batch.slots + 1, checkpoints);
    commit_first(&problem.batch, checkpoints ? random_int(&check->random, 1, tokens / 8) : tokens);
    problem.batch.fresh = (const uint8_t[]){tokens % 2};
    Outcome got = expect_near_plain(check, &problem, 1);
    name_step(check, "transposed");
    expect_same_bits(check, &problem, &(Layout){"", INPUTS_TRANSPOSED, .state_layout = DF_STATE_KV},
                     &got);
    name_step(check, "without scouts");
    const uint32_t switches = check->device->context.switches;
    check->device->context.switches |= DF_NO_DEPENDENT_LAUNCH;
    expect_same_bits(check, &problem, &packed_layout, &got);
    check->device->context.switches = switches;
    end_case(check);
}

/* The batch's rows promise more spans than the prompt has. */
void check_idle_scouts(Check *check, int32_t length, int32_t slot) {
    begin_case(check, "a prompt of %d in slot %d, padded to 3000 rows", length, slot);
    Problem problem = random_problem(&check->random, shape_of(1, 2, 128, 128), DF_BF16, 3000, 1);
    problem.batch.cu_seqlens = (const int32_t[]){0, length};
    problem.batch.slots = &slot;
    expect_near_plain(check, &problem, 1);
    end_case(check);
}

void check_empty_prompt(Check *check) {
    begin_case(check, "lengths 64, 0, 64");
    Problem problem =
        ragged_problem(&check->random, small_shape, DF_BF16, (const int32_t[]){64, 0, 64}, 3, 0);
    expect_near_plain(check, &problem, 1);
    end_case(check);
}
