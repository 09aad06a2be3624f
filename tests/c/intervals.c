/* The confidence interval behind the verdicts of `deltafold ab`. */
#include "ab/ab.h"
#include "support/numbers.h"

#include <stdlib.h>

/* The ranks of the sign test's 99% interval, which follow from the binomial distribution. */
static void check_ranks(void) {
    static const struct {
        int32_t count, low_rank;
    } known[] = {{MIN_RATIOS, 1}, {11, 1}, {12, 2}, {20, 4}, {100, 37}, {1000, 459}};
    for (int32_t i = 0; i < COUNT(known); i++) {
        const int32_t count = known[i].count;
        double *values = new_zeros(count, sizeof *values);
        for (int32_t j = 0; j < count; j++) {
            values[j] = count - j;
        }
        const Interval got = median_interval(values, count);
        if (got.low != known[i].low_rank || got.high != count + 1 - known[i].low_rank ||
            2 * got.median != count + 1) {
            fatal("%d values gave ranks %g, %g and %g", count, got.low, got.median, got.high);
        }
    }
}

/* Of 1000 runs with 5% of noise and a tenth of the samples disturbed. */
static int32_t count_verdicts(double true_ratio, const char *verdict) {
    Random random = {1};
    int32_t count = 0;
    for (int32_t run = 0; run < 1000; run++) {
        double ratios[100];
        for (int32_t i = 0; i < COUNT(ratios); i++) {
            double seconds[BUILDS];
            for (int32_t side = 0; side < BUILDS; side++) {
                seconds[side] = random_float(&random, 1, 1.05F);
                seconds[side] *= random_one_in(&random, 10) ? 3 : 1;
            }
            ratios[i] = true_ratio * seconds[CANDIDATE] / seconds[BASE];
        }
        count += strcmp(verdict_of(median_interval(ratios, COUNT(ratios))), verdict) == 0;
    }
    return count;
}

int main(void) {
    Scope scope = scope_open();
    check_ranks();
    scope_close(scope);
    if (count_verdicts(1, "no difference") < 980) {
        fatal("equal times were told apart too often");
    }
    if (count_verdicts(1.03, "slower") < 980 || count_verdicts(0.97, "faster") < 980) {
        fatal("a difference of 3%% was missed too often");
    }
    return EXIT_SUCCESS;
}
