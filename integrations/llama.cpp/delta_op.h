/* GGML_OP_GATED_DELTA_NET alone. */
#ifndef GGML_DELTAFOLD_DELTA_OP_H
#define GGML_DELTAFOLD_DELTA_OP_H

#include "runner.h"

bool supports_delta_op(const tensor *node);
enum ggml_status run_delta_op(runner *self, const tensor *node);

#endif
