/* A seeded call of the gated residual: as packed f32 on the host, and placed on a device. */
#ifndef TOOLS_RESIDUAL_PROBLEM_H
#define TOOLS_RESIDUAL_PROBLEM_H

#include "check/check.h"
#include "support/residual.h"

typedef struct ResidualTypes {
    df_dtype streams;
    df_dtype activations; /* the other inputs, the outputs and the norm's weight */
    df_dtype weights;     /* of the mix */
} ResidualTypes;

typedef struct ResidualProblem {
    ResidualShape shape; /* with rank 0 there is no mix */
    ResidualTypes types;
    WriteForm form;
    int32_t tokens, top_k, expert_count;
    bool norm_adds_one;
    float *streams, *inject, *block, *shared, *shared_gate, *experts, *expert_weights;
    int32_t *expert_rows;
    float *norm_weight, *down, *up, *inject_weight;
} ResidualProblem;

typedef enum Placement {
    PACKED,
    GAPPED,  /* aligned rows with gaps between them, and streams outermost */
    AWKWARD, /* as GAPPED, but with only the element's alignment, and inputs with strided columns */
    PLACEMENTS
} Placement;

typedef struct PlacedResidual {
    df_context context;
    df_residual_args args;
    df_residual_norm_args norm_args;
    Tensor streams, xn, mixed, next_inject;
} PlacedResidual;

static inline int64_t residual_channels(const ResidualProblem *problem) {
    return (int64_t)problem->shape.streams * problem->shape.width;
}

static inline ResidualTypes uniform_types(df_dtype dtype) {
    return (ResidualTypes){dtype, dtype, dtype};
}

ResidualProblem random_residual(Random *random, ResidualShape shape, ResidualTypes types,
                                WriteForm form, int32_t tokens);
/* Names a case after its problem. */
void begin_residual_case(Check *check, const char *what, ResidualShape shape, ResidualTypes types,
                         WriteForm form, int32_t tokens);
df_matrix place_input(Device *device, df_dtype dtype, int64_t rows, int64_t columns,
                      const float *values, Placement placement);
PlacedResidual place_residual(Device *device, const ResidualProblem *problem, Placement placement);

/* The formulas in float64, for one token. The norm and the mix start from streams as stored. */
void write_in_float64(const ResidualProblem *problem, int64_t token, double *streams);
void norm_in_float64(const ResidualProblem *problem, const float *streams, double *xn);
void mix_in_float64(const ResidualProblem *problem, const double *xn, double *mixed);
void inject_in_float64(const ResidualProblem *problem, const double *xn, double *next_inject);

/* Entry `index` of a list that is counted in `next`: it spoils an argument, and returns the word
 * that the message must hold. */
#define SPOIL(statement, word)                                                                     \
    if (index == next++) {                                                                         \
        statement;                                                                                 \
        return word;                                                                               \
    }

/* The relative error of one rounding to `dtype`, on top of the exact path's own. */
double rounding_tolerance(df_dtype dtype);

#endif
