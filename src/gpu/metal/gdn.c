/* Hands GDN and cache jobs to the Metal kernels. */
#include "error.h"
#include "gdn_device.h"
#include "gpu/gdn_plan.h"
#include "gpu/metal/dispatch.h"

static df_status launch(const df_context *context, const df_gdn_launch *request) {
    static const df_metal_family families[] = {
        [DF_KERNEL_WINDOW] = DF_METAL_WINDOW,     [DF_KERNEL_SCAN] = DF_METAL_SCAN,
        [DF_KERNEL_STAGES] = DF_METAL_STAGES,     [DF_KERNEL_SETTLE] = DF_METAL_SETTLE,
        [DF_KERNEL_TRANSFER] = DF_METAL_TRANSFER, [DF_KERNEL_ON_SLOTS] = DF_METAL_ON_SLOTS};
    const df_metal_launch own = {families[request->kernel],
                                 request->variant,
                                 {request->grid[0], request->grid[1], request->grid[2]},
                                 request->threads,
                                 request->shared_bytes,
                                 request->arguments[0],
                                 request->arguments[1]};
    return df_metal_encode(context, &own);
}

static df_gpu gpu_of(const df_context *context) {
    return (df_gpu){.multiprocessors = df_metal_cores(context),
                    .shared_bytes = DF_METAL_MOST_BYTES,
                    .launch = launch,
                    .context = context};
}

static size_t workspace(const df_context *context, const df_job *job) {
    const df_gpu gpu = gpu_of(context);
    return df_gpu_workspace(&gpu, job);
}

static df_status run(const df_context *context, df_job *job) {
    const df_gpu gpu = gpu_of(context);
    job->fault = context->fault;
    DF_TRY(df_gpu_run_windows(&gpu, job));
    return df_gpu_may_have_prompts(&gpu, job) ? df_gpu_run_prompts(&gpu, job) : DF_OK;
}

static df_status pre(const df_context *context, df_job *job) {
    const df_gpu gpu = gpu_of(context);
    job->fault = context->fault;
    return df_gpu_pre(&gpu, job);
}

static df_status post(const df_context *context, df_job *job) {
    const df_gpu gpu = gpu_of(context);
    return df_gpu_post(&gpu, job);
}

static df_status transfer(const df_context *context, const df_job *job,
                          const df_transfer *request) {
    const df_gpu gpu = gpu_of(context);
    return df_gpu_transfer(&gpu, job, request);
}

static df_status on_slots(const df_context *context, df_slots_job *job) {
    const df_gpu gpu = gpu_of(context);
    job->fault = context->fault;
    return df_gpu_on_slots(&gpu, job);
}

const df_gdn_device df_gdn_on_metal = {workspace, run, pre, post, transfer, on_slots};
