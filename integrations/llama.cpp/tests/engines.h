/* One model in two llama.cpp contexts: one made before the backend is loaded, and one after. */
#ifndef GGML_DELTAFOLD_ENGINES_H
#define GGML_DELTAFOLD_ENGINES_H

#include <llama.h>

enum { STOCK, WITH_DELTAFOLD, ENGINES };
enum { MOST_SEQUENCES = 16 };

/* How often llama.cpp's log has said each thing, by engine. */
typedef struct log_counts {
    int whole_layers, delta_rule_alone, fusions_disabled;
} log_counts;

typedef struct engines {
    struct llama_model *model;
    struct llama_context *contexts[ENGINES];
    int32_t vocabulary;
    ggml_backend_reg_t backend;
    log_counts logged[ENGINES];
    int logging_engine;
} engines;

/* The tokens that each sequence adds in one batch. */
typedef struct step {
    int lengths[MOST_SEQUENCES];
} step;

/* Loads the backend from GGML_BACKEND_PATH, as llama.cpp's programs do. */
void open_engines(engines *self, const char *model_path, struct llama_context_params parameters);
void close_engines(engines *self);

/* Decodes tokens that depend on `seed`, with logits for up to `outputs` at each sequence's end.
 * Returns the number of rows of logits. */
int decode(struct llama_context *context, step batch, int outputs, uint32_t seed);

#endif
