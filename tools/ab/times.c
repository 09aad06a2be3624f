/* Times each benchmark row on both builds, in pairs of samples whose order alternates. */
#include "ab/ab.h"

#include "bench/bench.h"
#include "support/report.h"

#include <math.h>

enum { MAX_PAIRS = 1000 };

/* The median is below the k-th smallest of n values as often as n coins show fewer than k heads. */
Interval median_interval(double *values, int32_t count) {
    const double middle = median(values, count);
    int32_t outside = 0;
    double exactly = ldexp(1, -count);
    double at_most = exactly;
    for (;; outside++) {
        exactly *= (double)(count - outside) / (outside + 1);
        at_most += exactly;
        if (2 * at_most > 0.01) {
            return (Interval){values[outside], middle, values[count - 1 - outside]};
        }
    }
}

const char *verdict_of(Interval ratio) {
    return ratio.high < 1 ? "faster" : ratio.low > 1 ? "slower" : "no difference";
}

/* Where memory lies changes a time by more than many a tuning does, so the builds share theirs.
 * Only a cache cannot be shared: its layout is each build's own. */
static void prepare_both(const Bench *bench, const Row *row, Workload workloads[BUILDS]) {
    const Library *const *builds = bench->builds;
    for (int32_t side = 0; side < BUILDS; side++) {
        use_library(builds[side]);
        workloads[side] = row->prepare(bench->device, &row->setting);
    }
    if (!row->is_cached) {
        bool base_needs_more =
            workloads[BASE].context.workspace_bytes > workloads[CANDIDATE].context.workspace_bytes;
        workloads[BASE] = workloads[CANDIDATE] = workloads[base_needs_more ? BASE : CANDIDATE];
    }
}

static void compare_row(const Bench *bench, const Row *row) {
    const Library *const *builds = bench->builds;
    Workload workloads[BUILDS];
    Sampler *samplers[BUILDS];
    prepare_both(bench, row, workloads);
    for (int32_t side = 0; side < BUILDS; side++) {
        use_library(builds[side]);
        samplers[side] = new_sampler(bench, &workloads[side], bench->options->switches);
    }

    double seconds[BUILDS][MAX_PAIRS];
    double ratios[MAX_PAIRS];
    int32_t pairs = 0;
    const double end = wall_seconds() + BUILDS * sampling_seconds(bench);
    for (; pairs < MIN_PAIRS || pairs % 2 || (pairs < MAX_PAIRS && wall_seconds() < end); pairs++) {
        for (int32_t turn = 0; turn < BUILDS; turn++) {
            const int32_t side = (pairs + turn) % BUILDS;
            use_library(builds[side]);
            seconds[side][pairs] = take_sample(samplers[side]);
        }
        ratios[pairs] = seconds[CANDIDATE][pairs] / seconds[BASE][pairs];
    }

    double medians[BUILDS];
    for (int32_t side = 0; side < BUILDS; side++) {
        use_library(builds[side]);
        require(df_take_fault(&workloads[side].context));
        medians[side] = median(seconds[side], pairs);
    }
    const Interval ratio = median_interval(ratios, pairs);
    report_row((Cell[]){
        {.text = row->name},
        {row->setting.batch},
        {row->setting.tokens},
        {row->setting.accepted},
        {workloads[BASE].layers},
        {pairs},
        {1e6 * medians[BASE]},
        {1e6 * medians[CANDIDATE]},
        {ratio.median},
        {ratio.low},
        {ratio.high},
        {1e3 * HEADLINE_LAYERS * medians[CANDIDATE]},
        {100 * limit_seconds(workloads[CANDIDATE].cost, bench->peak) / medians[CANDIDATE]},
        {.text = verdict_of(ratio)},
    });
}

void compare_times(const Options *options, const Library *const builds[BUILDS]) {
    static const Column columns[] = {
        {"case", "case", 16, TEXT_COLUMN},
        {"batch", "batch", 5, 0},
        {"tokens", "tokens", 6, 0},
        {"accepted", NULL, 0, 0},
        {"layers", NULL, 0, 0},
        {"pairs", "pairs", 5, 0},
        {"base_microseconds", "base us", 9, 2},
        {"candidate_microseconds", "cand. us", 9, 2},
        {"ratio", "ratio", 5, 3},
        {"ratio_low", "from", 5, 3},
        {"ratio_high", "to", 5, 3},
        {"milliseconds_for_36_layers", "36 layers, ms", 13, 3},
        {"percent_of_limit", "% of limit", 10, 0},
        {"verdict", "verdict", 0, TEXT_COLUMN},
    };
    Bench bench = open_bench(options);
    bench.builds = builds;
    report_table("rows", columns, COUNT(columns));
    for_each_row(&bench, compare_row);
}
