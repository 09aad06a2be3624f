#include "check/problem.h"

enum { LONGEST_WINDOW = 17 };

/* `whole` is the longest window, whose first tokens make the shorter ones. */
static void check_window(Check *check, const Problem *whole, int32_t tokens, int32_t commit,
                         bool prepared) {
    const df_gdn_shape *shape = &whole->layer.shape;
    begin_case(check, "%s %s, %d tokens, commit %d%s", shape_text(shape).text,
               dtype_name(whole->y_dtype), tokens, commit, prepared ? ", prepared" : "");
    Problem problem = *whole;
    problem.batch.tokens = tokens;
    problem.prepared = prepared;
    /* With the planes off, the two ends go through the commit modes named for them. */
    if (prepared || (commit > 0 && commit < tokens)) {
        commit_first(&problem.batch, commit);
    } else {
        problem.batch.commit = commit ? DF_COMMIT_ALL : DF_COMMIT_NONE;
    }
    Layout layout = {.plane_gap = larger(0, DEFAULT_WINDOW - tokens) * value_width(shape)};
    expect_plain_bits(check, &problem, &layout);
    end_case(check);
}

static void check_matrix(Check *check, df_gdn_shape shape, df_dtype dtype) {
    Problem whole = random_problem(&check->random, shape, dtype, DEFAULT_WINDOW, 1);
    for (int32_t tokens = 1; tokens <= DEFAULT_WINDOW; tokens++) {
        for (int32_t commit = 0; commit <= tokens; commit++) {
            check_window(check, &whole, tokens, commit, false);
            check_window(check, &whole, tokens, commit, true);
        }
    }
}

static void check_lengths(Check *check, df_dtype dtype, int32_t shortest, int32_t commits) {
    Problem whole = random_problem(&check->random, small_shape, dtype, LONGEST_WINDOW, 1);
    for (int32_t tokens = shortest; tokens <= LONGEST_WINDOW; tokens++) {
        const int32_t points[] = {random_int(&check->random, 1, tokens), 0, tokens, 1, tokens - 1};
        for (int32_t i = 0; i < commits; i++) {
            check_window(check, &whole, tokens, points[i], (tokens + i) % 2);
        }
    }
}

void check_windows(Check *check) {
    if (check->quick) {
        check_lengths(check, DF_BF16, 1, 1);
        return;
    }
    check_matrix(check, check->lean ? small_shape : headline_shape, DF_F32);
    if (!check->lean) {
        check_matrix(check, headline_shape, DF_BF16);
        check_matrix(check, small_shape, DF_F16);
    }
    check_lengths(check, DF_F32, DEFAULT_WINDOW + 1, 5);
    check_lengths(check, DF_BF16, DEFAULT_WINDOW + 1, 2);
}
