/* The gated residual of the headline model. */
#ifndef TOOLS_RESIDUAL_H
#define TOOLS_RESIDUAL_H

#include "support/cost.h"

enum { HEADLINE_TOP_K = 10, HEADLINE_RESIDUALS = 96 };

typedef struct ResidualShape {
    int32_t streams, width, rank;
} ResidualShape;

typedef enum WriteForm { NO_WRITE, BLOCK_WRITE, MOE_FOLD, COMBINE_FOLD, WRITE_FORMS } WriteForm;

extern const ResidualShape headline_residual;

/* Uniform weights within these bounds give gates that use the sigmoid's whole range. */
float down_weight_bound(ResidualShape shape);
float up_weight_bound(ResidualShape shape);

/* `context` with a poisoned workspace of just the size that the library asks for. */
df_context residual_workspace(Device *device, df_context context,
                              const df_residual_weights *weights, int32_t tokens);

#endif
