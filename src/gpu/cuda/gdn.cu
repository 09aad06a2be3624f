// Hands GDN and cache jobs to the CUDA kernels.
#include "gpu/cuda/gdn_kernels.cuh"

#include <algorithm>

#include "gdn_device.h"
#include "gpu/cuda/chunked/chunked.cuh"

namespace df {
namespace {

Kernel &kernel_of(const df_gdn_launch &request) {
    if (request.kernel == DF_KERNEL_WINDOW) {
        if (request.form & DF_FORM_ANY_SIZE) {
            return any_size_window_kernel(request.variant, request.form);
        }
        return request.form == DF_FORM_ANY ? window_kernel(request.variant)
                                           : tuned_window_kernel(request.variant, request.form);
    }
    if (request.kernel == DF_KERNEL_SCAN) {
        return scan_kernel(request.variant);
    }
    return request.kernel == DF_KERNEL_STAGES ? stages_kernel(request.variant != 0, request.form)
                                              : cache_kernel(request.kernel);
}

df_status launch(const df_context *context, const df_gdn_launch *request) {
    const Geometry geometry = {dim3(request->grid[0], request->grid[1], request->grid[2]),
                               request->threads, request->shared_bytes, request->cluster};
    return kernel_of(*request).enqueue(context, geometry, const_cast<void **>(request->arguments));
}

df_gpu gpu_of(const df_context *context) {
    const Device &device = current_device();
    return {device.multiprocessors,
            device.max_shared_bytes,
            uses_clusters(context),
            true,
            may_start_early(context),
            launch,
            context};
}

size_t workspace(const df_context *context, const df_job *job) {
    const df_gpu gpu = gpu_of(context);
    return std::max(df_gpu_workspace(&gpu, job), chunked::workspace_bytes(context, *job));
}

df_status run(const df_context *context, df_job *job) {
    const df_gpu gpu = gpu_of(context);
    job->fault = fault_word(context);
    DF_TRY(df_gpu_run_windows(&gpu, job));
    if (chunked::covers(context, *job)) {
        return chunked::run(context, *job);
    }
    return df_gpu_may_have_prompts(&gpu, job) ? df_gpu_run_prompts(&gpu, job) : DF_OK;
}

df_status pre(const df_context *context, df_job *job) {
    const df_gpu gpu = gpu_of(context);
    job->fault = fault_word(context);
    return df_gpu_pre(&gpu, job);
}

df_status post(const df_context *context, df_job *job) {
    const df_gpu gpu = gpu_of(context);
    return df_gpu_post(&gpu, job);
}

df_status transfer(const df_context *context, const df_job *job, const df_transfer *request) {
    const df_gpu gpu = gpu_of(context);
    return df_gpu_transfer(&gpu, job, request);
}

df_status on_slots(const df_context *context, df_slots_job *job) {
    const df_gpu gpu = gpu_of(context);
    job->fault = fault_word(context);
    return df_gpu_on_slots(&gpu, job);
}

} // namespace
} // namespace df

const df_gdn_device df_gdn_on_cuda = {df::workspace, df::run,      df::pre,
                                      df::post,      df::transfer, df::on_slots};
