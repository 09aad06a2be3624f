/* What the Metal kernels cost in barriers and threadgroup memory, that the emulator notices a
 * missing barrier or a bad dispatch, and what the library asks of an encoder. */
#include "check/problem.h"
#include "emulated_device.h"

#include <stdio.h>
#include <stdlib.h>

enum { CORES = 10, BARRIERS_A_TOKEN = 4, ONE_TOKEN_BYTES = 5176, MOST_BYTES = 32768 };

static Placed place_random(Check *check, df_gdn_shape shape, int32_t tokens) {
    Problem problem = random_problem(&check->random, shape, DF_BF16, tokens, 1);
    problem.prepared = true;
    return place_problem(check->device, &problem, &packed_layout);
}

static void expect_cost(Check *check, df_status status, int32_t barriers, int32_t bytes) {
    expect_ok(check, &check->device->context, status);
    printf("%s: %d barriers, %d bytes\n", check->label, ledger.barriers, ledger.threadgroup_bytes);
    expect(check, ledger.dispatches > 0, "nothing was dispatched");
    expect(check, ledger.barriers <= barriers, "more than %d barriers", barriers);
    expect(check, ledger.threadgroup_bytes <= bytes, "more than %d bytes", bytes);
    ledger = (Ledger){0};
}

static void check_step_cost(Check *check, df_gdn_shape shape, int32_t tokens) {
    begin_case(check, "%s, step of %d", shape_text(&shape).text, tokens);
    Placed placed = place_random(check, shape, tokens);
    ledger = (Ledger){0};
    const df_status status = df_gdn(&placed.context, &placed.args);
    expect(check, ledger.dispatches == 1, "%d dispatches", ledger.dispatches);
    expect(check, ledger.barriers > 0 && ledger.threadgroup_bytes > 0, "nothing was counted");
    /* One token's allowance is enough for a whole window. */
    expect_cost(check, status, BARRIERS_A_TOKEN, tokens == 1 ? ONE_TOKEN_BYTES : MOST_BYTES);
    end_case(check);
}

static void check_stage_cost(Check *check, df_gdn_shape shape) {
    begin_case(check, "%s", shape_text(&shape).text);
    Problem problem = random_problem(&check->random, shape, DF_BF16, 5, 1);
    Stages stages = place_stages(check->device, &problem, &packed_layout);
    ledger = (Ledger){0};
    name_step(check, "pre");
    expect_cost(check, df_gdn_pre(&stages.placed.context, &stages.pre), 0, 0);
    name_step(check, "post");
    expect_cost(check, df_gdn_post(&stages.placed.context, &stages.post), 0, 0);
    end_case(check);
}

static void check_removed_barrier(Check *check, int32_t tokens, int32_t ordinal) {
    begin_case(check, "%d tokens without barrier %d", tokens, ordinal);
    Problem problem = random_problem(&check->random, small_shape, DF_F32, tokens, 1);
    const Outcome want = expected_outcome(check, &problem);
    expect_plain_bits(check, &problem, &packed_layout);
    Placed placed = place_problem(check->device, &problem, &packed_layout);
    ledger = (Ledger){.counts_errors = true};
    emulator_remove_barrier(ordinal);
    expect_ok(check, &placed.context, df_gdn(&placed.context, &placed.args));
    emulator_remove_barrier(0);
    const size_t bytes = tokens * value_width(&small_shape) * sizeof(float);
    expect(check, ledger.errors > 0 || memcmp(read_outcome(&placed).y, want.y, bytes) != 0,
           "y is still right, and the emulator saw nothing wrong");
    ledger = (Ledger){0};
    end_case(check);
}

/* Wide rows, so that a few hundred fill the workspace and the state is carried to a second pass. */
static void check_carried_state(Check *check) {
    begin_case(check, "a prompt of two passes");
    Problem problem = random_problem(&check->random, shape_of(24, 24, 256, 16), DF_BF16, 450, 1);
    ledger = (Ledger){0};
    expect_plain_bits(check, &problem, &packed_layout);
    expect(check, ledger.dispatches > 4, "%d dispatches are one pass", ledger.dispatches);
    end_case(check);
}

static bool keep_and_refuse(void *kept, const df_metal_dispatch *dispatch) {
    *(df_metal_dispatch *)kept = *dispatch;
    return false;
}

static void expect_emulator_refusal(Check *check, df_metal_dispatch dispatch, const char *words) {
    const char *error = emulate_dispatch(&dispatch);
    expect(check, error && strstr(error, words), "the emulator did not say '%s'", words);
}

static void check_encoders(Check *check) {
    begin_case(check, "encoders");
    Placed placed = place_random(check, tiny_shape, 1);
    df_metal_dispatch kept = {0};
    df_metal_encoder encoder = {.dispatch = keep_and_refuse, .user = &kept};
    df_context context = placed.context;
    context.stream = &encoder;
    expect(check, df_gdn(&context, &placed.args) == DF_DEVICE_ERROR, "a refusal was not passed on");
    expect_refusal(check, &context, df_take_fault(&context), "take_fault");
    encoder.cores = -1;
    expect_refusal(check, &context, df_gdn(&context, &placed.args), "cores");
    context.fault = NULL;
    expect_refusal(check, &context, df_gdn(&context, &placed.args), "context.fault");

    size_t bytes = 0;
    const df_status mix =
        df_residual_workspace(&placed.context, &(df_residual_weights){0}, 1, &bytes);
    expect(check, mix == DF_UNAVAILABLE && strstr(df_last_error(), "no mix"), "there is a mix");

    df_metal_dispatch bad = kept;
    bad.threads *= 2;
    expect_emulator_refusal(check, bad, "more threads than the kernel declares");
    bad = kept;
    bad.buffer_count--;
    expect_emulator_refusal(check, bad, "buffers do not match");
    end_case(check);
}

int main(void) {
    Scope scope = scope_open();
    Check check = {.device = open_emulated_device(CORES), .group = "limits"};
    const df_gdn_shape models[] = {headline_shape, shape_of(16, 16, 128, 128),
                                   shape_of(16, 32, 128, 128), shape_of(16, 64, 128, 128)};
    for (int32_t i = 0; i < COUNT(models); i++) {
        check_step_cost(&check, models[i], 1);
        check_step_cost(&check, models[i], DEFAULT_WINDOW);
    }
    check_stage_cost(&check, small_shape);
    check_stage_cost(&check, shape_of(1, 2, 256, 256));
    for (int32_t ordinal = 1; ordinal <= 2; ordinal++) {
        check_removed_barrier(&check, 1, ordinal);
        check_removed_barrier(&check, DEFAULT_WINDOW, ordinal);
        check_removed_barrier(&check, 70, ordinal);
    }
    check_carried_state(&check);
    check_encoders(&check);
    scope_close(scope);
    return check.failed_cases ? EXIT_MISMATCH : EXIT_SUCCESS;
}
