/* Turns a launch into a dispatch for the caller's encoder. */
#ifndef DF_METAL_DISPATCH_H
#define DF_METAL_DISPATCH_H

#include "deltafold_metal.h"
#include "gpu/metal/kernels.h"

#define DF_FAMILY_NAME(family, Job, More) DF_METAL_##family,
typedef enum df_metal_family { DF_METAL_FAMILIES(DF_FAMILY_NAME) } df_metal_family;

typedef struct df_metal_launch {
    df_metal_family family;
    int32_t variant;
    int32_t grid[3];
    int32_t threads, shared_bytes;
    const void *job, *more; /* of the family's types; `more` may be NULL */
} df_metal_launch;

df_status df_metal_check_context(const df_context *context);

/* These are for a context that has passed that check. */
int32_t df_metal_cores(const df_context *context);
df_status df_metal_take_fault(const df_context *context, uint32_t *fault);
df_status df_metal_encode(const df_context *context, const df_metal_launch *launch);

#endif
