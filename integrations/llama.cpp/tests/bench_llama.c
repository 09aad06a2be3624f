/* bench_llama MODEL [THREADS]: tokens a second with and without the backend. The two take turns in
 * one process, so that a drifting machine slows both alike. */
#include <stdio.h>
#include <stdlib.h>

#include "engines.h"

enum { MOST_ROUNDS = 64 };

typedef struct workload {
    const char *name;
    int sequences, length, rounds;
    bool is_prompt; /* each round starts from empty sequences */
    bool has_snapshots;
} workload;

static const workload WORKLOADS[] = {
    {.name = "prompt of 512", .sequences = 1, .length = 512, .rounds = 3, .is_prompt = true},
    {.name = "decode", .sequences = 1, .length = 1, .rounds = 41},
    {.name = "decode 16 sequences", .sequences = 16, .length = 1, .rounds = 11},
    {.name = "verify 4, snapshots",
     .sequences = 1,
     .length = 4,
     .rounds = 21,
     .has_snapshots = true},
};

static int by_value(const void *left, const void *right) {
    const double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

static double median(double *values, int count) {
    qsort(values, count, sizeof *values, by_value);
    return values[count / 2];
}

static double tokens_a_second(struct llama_context *context, const workload *work, int round) {
    step batch = {0};
    for (int i = 0; i < work->sequences; i++) {
        batch.lengths[i] = work->length;
    }
    if (work->is_prompt) {
        llama_memory_clear(llama_get_memory(context), false);
    }
    const int64_t start = ggml_time_us();
    decode(context, batch, work->is_prompt ? 1 : work->length, round);
    return 1e6 * work->sequences * work->length / (double)(ggml_time_us() - start);
}

static void measure(const char *model, int threads, const workload *work) {
    struct llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = 512 * work->sequences;
    parameters.n_seq_max = work->sequences;
    parameters.n_rs_seq = work->has_snapshots ? work->length - 1 : 0;
    parameters.n_threads = parameters.n_threads_batch = threads;
    engines pair;
    open_engines(&pair, model, parameters);
    for (int engine = 0; engine < ENGINES; engine++) {
        tokens_a_second(pair.contexts[engine], work, work->rounds);
    }

    double rates[ENGINES][MOST_ROUNDS];
    double ratios[MOST_ROUNDS];
    for (int round = 0; round < work->rounds; round++) {
        for (int turn = 0; turn < ENGINES; turn++) {
            const int engine = (round + turn) % ENGINES;
            rates[engine][round] = tokens_a_second(pair.contexts[engine], work, round);
        }
        ratios[round] = rates[WITH_DELTAFOLD][round] / rates[STOCK][round];
    }
    printf("%-20s %9.1f %9.1f %7.2f\n", work->name, median(rates[STOCK], work->rounds),
           median(rates[WITH_DELTAFOLD], work->rounds), median(ratios, work->rounds));
    fflush(stdout);
    close_engines(&pair);
}

int main(int argc, char **argv) {
    const int threads = argc == 3 ? (int)strtol(argv[2], NULL, 10) : 2;
    if (argc < 2 || argc > 3 || threads < 1) {
        fputs("usage: bench_llama MODEL [THREADS]\n", stderr);
        return 2;
    }
    printf("%s, %d threads, median tokens a second\n", argv[1], threads);
    printf("%-20s %9s %9s %7s\n", "", "stock", "deltafold", "ratio");
    for (size_t i = 0; i < sizeof WORKLOADS / sizeof *WORKLOADS; i++) {
        measure(argv[1], threads, &WORKLOADS[i]);
    }
    return 0;
}
