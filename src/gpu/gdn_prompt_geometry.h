/* How the prompt kernels cut up a job. gdn_prompt_plan.c fills this in. */
#ifndef DF_GDN_PROMPT_GEOMETRY_H
#define DF_GDN_PROMPT_GEOMETRY_H

#include "gpu/gdn_geometry.h"

/* One pass of the prompt kernels over rows `begin` to `end` of the batch. */
typedef struct df_prompt_pass {
    int32_t begin, end;
    int32_t origin;            /* the batch row that is row 0 of the job's features and o */
    int32_t shortest, longest; /* sequences of other lengths are not this pass's */
    int32_t stage_tokens;      /* the scan has two stages of this many in shared memory */
    int32_t sequence_step;     /* the scan's grid z */
    bool states_are_aligned;
    DF_GLOBAL int32_t *live; /* which rows the scan has run; NULL for a stage alone */
    /* The state of the sequence that crosses `begin`, and of the one that crosses `end`. */
    DF_GLOBAL float *carry_in;
    DF_GLOBAL float *carry_out;
} df_prompt_pass;

#endif
