/* What a back end gives the gated residual. Jobs are valid and have at least one token. */
#ifndef DF_RESIDUAL_BACKEND_H
#define DF_RESIDUAL_BACKEND_H

#include "deltafold.h"
#include "residual_job.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { DF_RESIDUAL_ALIGNMENT = 128 };

typedef struct df_residual_backend {
    df_status (*norm)(const df_context *context, const df_residual_job *job);
    df_status (*gate)(const df_context *context, const df_residual_job *job);
    /* NULL, like the next, if there is no mix. `workspace` is aligned to DF_RESIDUAL_ALIGNMENT. */
    df_status (*mix)(const df_context *context, const df_residual_job *job, char *workspace);
    /* Reads only the job's sizes, and never shrinks as its tokens grow. */
    size_t (*mix_workspace)(const df_context *context, const df_residual_job *job);
} df_residual_backend;

const df_residual_backend *df_cpu_residual(void);
const df_residual_backend *df_cuda_residual(void);
const df_residual_backend *df_metal_residual(void);

#ifdef __cplusplus
}
#endif

#endif
