/* What a back end gives to run validated GDN and cache jobs. */
#ifndef DF_GDN_DEVICE_H
#define DF_GDN_DEVICE_H

#include "deltafold.h"
#include "journal.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct df_gdn_device {
    /* What `run` needs. Reads the job's shape and its batch's counts alone. */
    size_t (*workspace)(const df_context *context, const df_job *job);
    /* The delta rule, with the stages around it that the job has. */
    df_status (*run)(const df_context *context, df_job *job);
    df_status (*pre)(const df_context *context, df_job *job);
    df_status (*post)(const df_context *context, df_job *job);
    df_status (*transfer)(const df_context *context, const df_job *job,
                          const df_transfer *transfer);
    df_status (*on_slots)(const df_context *context, df_slots_job *job);
} df_gdn_device;

extern const df_gdn_device df_gdn_on_cpu;
extern const df_gdn_device df_gdn_on_cuda;
extern const df_gdn_device df_gdn_on_metal;

/* For a context that has passed df_check_context. */
static inline const df_gdn_device *df_gdn_device_of(const df_context *context) {
#if DF_HAS_CUDA
    if (context->backend == DF_CUDA) {
        return &df_gdn_on_cuda;
    }
#endif
    return context->backend == DF_METAL ? &df_gdn_on_metal : &df_gdn_on_cpu;
}

#ifdef __cplusplus
}
#endif

#endif
