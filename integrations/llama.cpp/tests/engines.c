#include "engines.h"

#include <stdio.h>
#include <string.h>

static void count_log(enum ggml_log_level level, const char *text, void *argument) {
    engines *self = argument;
    log_counts *counts = &self->logged[self->logging_engine];
    counts->whole_layers += strstr(text, "deltafold: running whole layers") != NULL;
    counts->delta_rule_alone += strstr(text, "deltafold: running the delta rule alone") != NULL;
    counts->fusions_disabled += strstr(text, "set to disabled") != NULL;
    if (level == GGML_LOG_LEVEL_ERROR) {
        fputs(text, stderr);
    }
}

void open_engines(engines *self, const char *model_path, struct llama_context_params parameters) {
    *self = (engines){.logging_engine = STOCK};
    llama_log_set(count_log, self);
    self->model = llama_model_load_from_file(model_path, llama_model_default_params());
    GGML_ASSERT(self->model);
    self->vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(self->model));
    GGML_ASSERT(!ggml_backend_reg_by_name("deltafold"));
    self->contexts[STOCK] = llama_init_from_model(self->model, parameters);

    self->logging_engine = WITH_DELTAFOLD;
    ggml_backend_load_all();
    self->backend = ggml_backend_reg_by_name("deltafold");
    GGML_ASSERT(self->backend && "GGML_BACKEND_PATH must name libggml-deltafold.so");
    self->contexts[WITH_DELTAFOLD] = llama_init_from_model(self->model, parameters);
    GGML_ASSERT(self->contexts[STOCK] && self->contexts[WITH_DELTAFOLD]);
}

void close_engines(engines *self) {
    llama_free(self->contexts[STOCK]);
    llama_free(self->contexts[WITH_DELTAFOLD]);
    llama_model_free(self->model);
    ggml_backend_unload(self->backend);
    llama_log_set(NULL, NULL);
}

int decode(struct llama_context *context, step batch, int outputs, uint32_t seed) {
    const int32_t vocabulary =
        llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    struct llama_batch_ext *tokens = llama_batch_ext_init(context);
    int rows = 0;
    for (int sequence = 0; sequence < MOST_SEQUENCES; sequence++) {
        for (int i = 0; i < batch.lengths[sequence]; i++) {
            seed = seed * 1664525U + 1013904223U;
            const llama_token token = (llama_token)((seed >> 8) % vocabulary);
            const llama_pos position =
                llama_memory_seq_pos_max(llama_get_memory(context), sequence) + 1 + i;
            const bool has_logits = batch.lengths[sequence] - i <= outputs;
            const int32_t index = llama_batch_ext_add_token(tokens, sequence, token);
            GGML_ASSERT(index >= 0 && llama_batch_ext_set_pos(tokens, index, &position) &&
                        llama_batch_ext_set_output_logits(tokens, index, has_logits));
            rows += has_logits;
        }
    }
    GGML_ASSERT(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, tokens) == 0);
    llama_synchronize(context);
    llama_batch_ext_free(tokens);
    return rows;
}
