/* compare_logits MODEL EXPECTED TOLERANCE: runs llama.cpp with and without the backend in step, and
 * compares every row of logits by relative L2 distance. EXPECTED is what the backend must do:
 *   layers    run whole layers, and nothing else
 *   op        run the delta rule alone
 *   observed  the same, because this program asks for an inner result of each layer
 *   declined  nothing */
#include <ggml-backend-impl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engines.h"

enum { SEQUENCES = 5, SNAPSHOTS = 4, OUTPUTS = 4, MICRO_BATCH = 96 };

typedef struct comparison {
    engines engines;
    uint32_t steps;
    double worst;
} comparison;

static double distance(const float *actual, const float *expected, int32_t count) {
    double error = 0;
    double size = 0;
    for (int32_t i = 0; i < count; i++) {
        error += pow(actual[i] - expected[i], 2);
        size += pow(expected[i], 2);
    }
    const double relative = sqrt(error / size);
    return isnan(relative) ? INFINITY : relative;
}

static void run(comparison *self, step batch) {
    struct llama_context **contexts = self->engines.contexts;
    self->steps++;
    decode(contexts[STOCK], batch, OUTPUTS, self->steps);
    const int rows = decode(contexts[WITH_DELTAFOLD], batch, OUTPUTS, self->steps);
    for (int row = -rows; row < 0; row++) {
        self->worst =
            fmax(self->worst,
                 distance(llama_get_logits_ith(contexts[WITH_DELTAFOLD], row),
                          llama_get_logits_ith(contexts[STOCK], row), self->engines.vocabulary));
    }
}

static llama_memory_t memory_of(const comparison *self, int engine) {
    return llama_get_memory(self->engines.contexts[engine]);
}

static void drop_last(const comparison *self, int sequence, int tokens) {
    for (int engine = 0; engine < ENGINES; engine++) {
        llama_memory_t memory = memory_of(self, engine);
        const llama_pos end = llama_memory_seq_pos_max(memory, sequence) + 1;
        GGML_ASSERT(llama_memory_seq_rm(memory, sequence, end - tokens, -1));
    }
}

static void restart(const comparison *self, int sequence) {
    for (int engine = 0; engine < ENGINES; engine++) {
        GGML_ASSERT(llama_memory_seq_rm(memory_of(self, engine), sequence, -1, -1));
    }
}

static void fork_sequence(const comparison *self, int from, int to) {
    restart(self, to);
    for (int engine = 0; engine < ENGINES; engine++) {
        llama_memory_seq_cp(memory_of(self, engine), from, to, -1, -1);
    }
}

static void prompt(comparison *self) { run(self, (step){{MICRO_BATCH + 5}}); }

static void decoding(comparison *self) {
    for (int i = 0; i < 4; i++) {
        run(self, (step){{1}});
    }
}

/* Batches that leave out, share and reuse cells make llama.cpp move states between them. */
static void several_sequences(comparison *self) {
    run(self, (step){{1, 1, 2, 21, 9}});
    run(self, (step){{1, 1, 1, 1, 1}});
    run(self, (step){{1, 0, 0, 1, 0}});
    run(self, (step){{0, 3, 0, 0, 3}});
    fork_sequence(self, 3, 1);
    restart(self, 0);
    run(self, (step){{1, 1, 0, 0, 1}});
    run(self, (step){{0, 0, 1, 0, 1}});
    run(self, (step){{1, 1, 1, 1, 1}});
}

static void rollback(comparison *self) {
    for (int rejected = 1; rejected < SNAPSHOTS; rejected++) {
        run(self, (step){{SNAPSHOTS, 0, SNAPSHOTS}});
        drop_last(self, 0, rejected);
        drop_last(self, 2, SNAPSHOTS - rejected);
    }
    run(self, (step){{2, 2, 2}});
    drop_last(self, 1, 1);
    run(self, (step){{1, 1, 1, 1, 1}});
}

static bool (*backend_supports_op)(ggml_backend_dev_t, const struct ggml_tensor *);

static bool supports_op_and_observe(ggml_backend_dev_t device, const struct ggml_tensor *node) {
    const bool supported = backend_supports_op(device, node);
    if (supported && node->op == GGML_OP_MUL) {
        ggml_set_output(node->src[0]);
    }
    return supported;
}

static void observe_inner_results(ggml_backend_reg_t backend) {
    ggml_backend_dev_t device = ggml_backend_reg_dev_get(backend, 0);
    if (device->iface.supports_op != supports_op_and_observe) {
        backend_supports_op = device->iface.supports_op;
        device->iface.supports_op = supports_op_and_observe;
    }
}

static bool ran_as_expected(const engines *pair, const char *expected) {
    const log_counts *logged = &pair->logged[WITH_DELTAFOLD];
    printf("  whole layers %d, delta rule alone %d, fusions disabled %d\n", logged->whole_layers,
           logged->delta_rule_alone, logged->fusions_disabled);
    const bool expects_op = strcmp(expected, "op") == 0 || strcmp(expected, "observed") == 0;
    return logged->whole_layers == (strcmp(expected, "layers") == 0) &&
           logged->delta_rule_alone == expects_op &&
           logged->fusions_disabled == pair->logged[STOCK].fusions_disabled;
}

static bool compare(const char *model, const char *expected, double tolerance, bool snapshots) {
    static const struct {
        const char *name;
        void (*run)(comparison *);
    } scenes[] = {{"prompt", prompt},
                  {"decoding", decoding},
                  {"several sequences", several_sequences},
                  {"rollback", rollback}};
    struct llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = 256 * SEQUENCES;
    parameters.n_ubatch = MICRO_BATCH;
    parameters.n_seq_max = SEQUENCES;
    parameters.n_rs_seq = snapshots ? SNAPSHOTS - 1 : 0;
    parameters.kv_unified = true;
    parameters.n_threads = parameters.n_threads_batch = 2;
    parameters.type_k = parameters.type_v = GGML_TYPE_F32;

    comparison self = {0};
    open_engines(&self.engines, model, parameters);
    if (strcmp(expected, "observed") == 0) {
        observe_inner_results(self.engines.backend);
    }
    const bool can_roll_back = llama_n_rs_seq(self.engines.contexts[STOCK]) > 0;
    printf("%s, %s snapshots\n", model, can_roll_back ? "with" : "without");
    bool passed = true;
    for (size_t i = 0; i < sizeof scenes / sizeof *scenes; i++) {
        if (scenes[i].run != rollback || can_roll_back) {
            self.worst = 0;
            scenes[i].run(&self);
            printf("  %-18s %.1e\n", scenes[i].name, self.worst);
            passed &= self.worst <= tolerance;
        }
    }
    passed &= ran_as_expected(&self.engines, expected);
    close_engines(&self.engines);
    return passed;
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fputs("usage: compare_logits MODEL layers|op|observed|declined TOLERANCE\n", stderr);
        return 2;
    }
    const double tolerance = strtod(argv[3], NULL);
    const bool plain = compare(argv[1], argv[2], tolerance, false);
    const bool with_snapshots = compare(argv[1], argv[2], tolerance, true);
    return plain && with_snapshots ? 0 : 1;
}
