#include "support/peak.h"

enum { CHAINS = 12, STEPS = 1 << 23, TRIALS = 4, SWEEP_BYTES = 1 << 28, SWEEPS = 2 };

typedef struct Trial {
    int32_t threads;
    float *memory;
    float factor;
    float sinks[DF_MAX_THREADS];
} Trial;

typedef void TrialTask(void *trial, int32_t thread);

typedef struct Loops {
    TrialTask *multiply, *sweep;
    int lanes;
} Loops;

/* A vector's width and instruction set are part of a function's type, so only a macro can vary
 * them. This file is compiled with contraction on, which turns the chains into FMAs. */
#define DEFINE_LOOPS(name, lanes, attributes)                                                      \
    typedef float name##_vector __attribute__((vector_size(4 * (lanes))));                         \
    __attribute__(attributes) static void name##_multiply(void *argument, int32_t thread) {        \
        Trial *trial = argument;                                                                   \
        name##_vector factor = (name##_vector){0} + trial->factor;                                 \
        name##_vector sums[CHAINS];                                                                \
        for (int i = 0; i < CHAINS; i++)                                                           \
            sums[i] = factor + (float)i;                                                           \
        for (int step = 0; step < STEPS; step++) {                                                 \
            for (int i = 0; i < CHAINS; i++)                                                       \
                sums[i] = sums[i] * factor + factor;                                               \
        }                                                                                          \
        for (int i = 1; i < CHAINS; i++)                                                           \
            sums[0] += sums[i];                                                                    \
        for (int lane = 0; lane < (lanes); lane++)                                                 \
            trial->sinks[thread] += sums[0][lane];                                                 \
    }                                                                                              \
    __attribute__(attributes) static void name##_sweep(void *argument, int32_t thread) {           \
        const Trial *trial = argument;                                                             \
        size_t count = SWEEP_BYTES / sizeof(name##_vector) / trial->threads;                       \
        name##_vector *part = (name##_vector *)trial->memory + thread * count;                     \
        for (int sweep = 0; sweep < SWEEPS; sweep++) {                                             \
            for (size_t i = 0; i < count / 4; i++) { /* one stream does not fill the bus */        \
                for (size_t stream = 0; stream < 4; stream++)                                      \
                    part[stream * (count / 4) + i] += 1.0F;                                        \
            }                                                                                      \
        }                                                                                          \
    }                                                                                              \
    static const Loops name##_loops = {name##_multiply, name##_sweep, lanes};

DEFINE_LOOPS(baseline, 4, ())
#ifdef __x86_64__
DEFINE_LOOPS(avx2, 8, (target("avx2,fma")))
DEFINE_LOOPS(avx512, 16, (target("avx512f")))
#endif

static const Loops *widest_loops(void) {
#ifdef __x86_64__
    if (df_best_cpu() == DF_CPU_AVX512) {
        return &avx512_loops;
    }
    if (df_best_cpu() == DF_CPU_AVX2) {
        return &avx2_loops;
    }
#endif
    return &baseline_loops;
}

static double best_seconds(TrialTask *task, Trial *trial) {
    double best = 0;
    for (int i = 0; i < TRIALS; i++) {
        double start = wall_seconds();
        run_on_threads(NULL, trial->threads, task, trial);
        double seconds = wall_seconds() - start;
        best = i == 0 || seconds < best ? seconds : best;
    }
    return best;
}

Peak measure_host_peak(Device *device) {
    Scope scope = scope_open();
    const Loops *loops = widest_loops();
    Trial trial = {.threads = device->context.threads,
                   .memory = device_filled(device, 0, SWEEP_BYTES),
                   .factor = 0.5F};
    double fmas = (double)trial.threads * STEPS * CHAINS * loops->lanes;
    Peak peak = {2.0 * SWEEPS * SWEEP_BYTES / best_seconds(loops->sweep, &trial),
                 fmas / best_seconds(loops->multiply, &trial)};
    scope_close(scope);
    return peak;
}
