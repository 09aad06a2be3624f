/* Turns a GDN or cache job into launches of the exact kernels, for any GPU. */
#ifndef DF_GDN_PLAN_H
#define DF_GDN_PLAN_H

#include "deltafold.h"
#include "gpu/gdn_geometry.h"
#include "journal.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The kernels' arguments are a df_job and the second type named here. */
typedef enum df_gdn_kernel {
    DF_KERNEL_WINDOW,   /* df_window_geometry; the variant is a tiling */
    DF_KERNEL_SCAN,     /* df_scan_geometry; the variant is one of DF_FOR_EACH_SCAN */
    DF_KERNEL_STAGES,   /* df_stages_geometry; variant 1 is for heads wider than DF_PIECE */
    DF_KERNEL_SETTLE,   /* none */
    DF_KERNEL_TRANSFER, /* df_transfer */
    DF_KERNEL_ON_SLOTS  /* df_slots_job instead, and the number of blocks as int32_t */
} df_gdn_kernel;

typedef struct df_gdn_launch {
    df_gdn_kernel kernel;
    int32_t variant;
    int32_t form; /* may be taken as DF_FORM_ANY, which is only slower */
    int32_t grid[3];
    int32_t threads, shared_bytes;
    int32_t cluster; /* blocks along x; 0 or 1 for none */
    const void *arguments[2];
} df_gdn_launch;

/* What the plan needs to know of a GPU, and how it enqueues a kernel there. */
typedef struct df_gpu {
    int32_t multiprocessors;
    int32_t shared_bytes; /* the most that a block may have */
    bool has_clusters;
    bool launches_are_cheap; /* a second costs less than a window on a third of the GPU */
    bool starts_early;       /* kernels overlap the one before, up to wait_for_earlier_kernels */
    df_status (*launch)(const df_context *context, const df_gdn_launch *launch);
    const df_context *context;
} df_gpu;

/* A job with the delta rule is df_gpu_run_windows, then df_gpu_run_prompts if this says so. */
bool df_gpu_may_have_prompts(const df_gpu *gpu, const df_job *job);
size_t df_gpu_workspace(const df_gpu *gpu, const df_job *job);

/* Settles a cache for a prefill, runs the sequences of up to DF_WINDOW_TOKENS tokens (half that if
 * shared memory is too small, which no CUDA GPU's is), and given cu_seqlens, zeroes all padding
 * rows and records all faults. */
df_status df_gpu_run_windows(const df_gpu *gpu, df_job *job);
/* The longer sequences, through the context's workspace. Ends with df_gpu_store_histories. */
df_status df_gpu_run_prompts(const df_gpu *gpu, df_job *job);
/* The histories of the sequences whose lengths are in this range. */
df_status df_gpu_store_histories(const df_gpu *gpu, const df_job *job, int32_t shortest,
                                 int32_t longest);

df_status df_gpu_pre(const df_gpu *gpu, const df_job *job);
df_status df_gpu_post(const df_gpu *gpu, const df_job *job);
df_status df_gpu_transfer(const df_gpu *gpu, const df_job *job, const df_transfer *transfer);
df_status df_gpu_on_slots(const df_gpu *gpu, const df_slots_job *job);

#ifdef __cplusplus
}
#endif

#endif
