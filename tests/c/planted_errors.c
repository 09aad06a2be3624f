/* The parity suite's comparisons catch the smallest errors, and say where they are. */
#include "check/float64.h"

#include <stdio.h>
#include <stdlib.h>

typedef void Plant(const Placed *placed, Outcome *want);

static void nudge(float *value) { *value = bits_float(float_bits(*value) + 1); }

static void in_y(const Placed *placed, Outcome *want) { nudge(&want->y[65]); }
static void in_planes(const Placed *placed, Outcome *want) { nudge(&want->planes[200]); }
static void in_state(const Placed *placed, Outcome *want) { nudge(&want->pool.states[7]); }
static void in_history(const Placed *placed, Outcome *want) { nudge(&want->pool.histories[9]); }
static void unwritten(const Placed *placed, Outcome *want) { tensor_write(&placed->y, NULL); }
static void in_gap(const Placed *placed, Outcome *want) { ((float *)placed->y.data)[64] = 0; }
static void in_margin(const Placed *placed, Outcome *want) { placed->args.states.data[-1] = 0; }

static const struct {
    Plant *plant;
    const char *message;
} plants[] = {
    {in_y, "y differs in 1 of 128 values, first at 65 (row 1, column 1)"},
    {in_y, "(1 f32 ULPs)"},
    {in_planes, "prepared differs in 1 "},
    {in_state, "state differs in 1 "},
    {in_history, "history differs in 1 "},
    {unwritten, "y differs in 128 "},
    {in_gap, "a gap or margin of y was written"},
    {in_margin, "a gap or margin of state was written"},
};

static bool is_caught(Device *device, Plant *plant, const char *message) {
    Check check = {.device = device, .group = "planted"};
    begin_case(&check, "on purpose");
    Problem problem = random_problem(&check.random, tiny_shape, DF_F32, 2, 1);
    problem.prepared = true;
    Outcome want = expected_outcome(&check, &problem);
    Placed placed = place_problem(device, &problem, &(Layout){.margin = 1, .row_gap = 1});
    expect_run(&check, &placed, &want);
    bool passed_before = !check.failed;
    plant(&placed, &want);
    expect_outcome(&check, &placed, &want);
    end_case(&check);
    return passed_before && check.failed_cases == 1 && strstr(check.first_failure, message);
}

/* The wrong head order gives plausible numbers, which float64 must tell from the right ones. */
static bool wrong_head_order_is_caught(Device *device) {
    Check check = {.device = device, .group = "planted"};
    begin_case(&check, "on purpose");
    Problem problem = random_problem(&check.random, tiny_shape, DF_F32, 2, 1);
    const float *y = expect_accurate(&check, &problem).y;
    bool passed_before = !check.failed;
    choose_conventions(&problem.layer, TILED);
    expect_near(&check, "y", y, run_float64(&problem).y, 2 * value_width(&tiny_shape), 1e-5);
    end_case(&check);
    return passed_before && check.failed_cases == 1;
}

int main(void) {
    Scope scope = scope_open();
    Device *device = device_open(DF_CPU, 1);
    for (int32_t i = 0; i < COUNT(plants); i++) {
        if (!is_caught(device, plants[i].plant, plants[i].message)) {
            fatal("not caught as '%s'", plants[i].message);
        }
    }
    if (!wrong_head_order_is_caught(device)) {
        fatal("the wrong head order was not caught");
    }
    puts("every planted error was caught");
    scope_close(scope);
    return EXIT_SUCCESS;
}
