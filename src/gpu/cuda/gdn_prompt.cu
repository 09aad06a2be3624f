#include "gpu/cuda/gdn_kernels.cuh"

#include "gpu/gdn_form.h"
#include "gpu/gdn_prompt.h"

namespace df {
namespace {

constexpr int kThreads = DF_PROMPT_WARPS * DF_WARP;

template <int CHUNKS, int ROWS>
__global__ __launch_bounds__(kThreads, 2) void scan(const __grid_constant__ df_job job,
                                                    const __grid_constant__ df_prompt_pass pass) {
    gdn_scan<CHUNKS, ROWS>(job, pass, here(), dynamic_shared());
}

template <int N, int FORM>
__global__ __launch_bounds__(kThreads, FORM == DF_FORM_ANY ? 2 : 5) void pre(
    const __grid_constant__ df_job job, const __grid_constant__ df_prompt_pass pass) {
    gdn_pre<N>(job_in_form<FORM>(job), pass, here());
}

template <int N, int FORM>
__global__ __launch_bounds__(kThreads) void post(const __grid_constant__ df_job job,
                                                 const __grid_constant__ df_prompt_pass pass) {
    gdn_post<N>(job_in_form<FORM>(job), pass, here());
}

__global__ __launch_bounds__(kThreads) void histories(const __grid_constant__ df_job job,
                                                      const __grid_constant__ df_prompt_pass pass) {
    gdn_histories(job, pass, here());
}

#define DF_SCAN_KERNEL(name, chunks, rows)                                                         \
    {"scan<" #chunks "," #rows ">", scan<chunks, rows>,                                            \
     2 * 32 * (32 * ((chunks) + (rows)) + 2) * 4},
Kernel scans[] = {DF_FOR_EACH_TILING(DF_SCAN_KERNEL)};

// By form, then the wide one.
Kernel pres[] = {{"pre", pre<4, DF_FORM_ANY>},
                 {"pre 16-bit", pre<4, DF_FORM_16_BIT>},
                 {"pre f32", pre<4, DF_FORM_F32>},
                 {"pre wide", pre<8, DF_FORM_ANY>}};
Kernel posts[] = {{"post", post<4, DF_FORM_ANY>},
                  {"post 16-bit", post<4, DF_FORM_16_BIT>},
                  {"post f32", post<4, DF_FORM_F32>},
                  {"post wide", post<8, DF_FORM_ANY>}};
Kernel histories_kernel("histories", histories);

} // namespace

Kernel &prompt_kernel(const df_gdn_launch &launch) {
    if (launch.kernel == DF_KERNEL_SCAN) {
        return scans[launch.variant];
    }
    if (launch.kernel == DF_KERNEL_HISTORIES) {
        return histories_kernel;
    }
    return (launch.kernel == DF_KERNEL_PRE ? pres : posts)[launch.variant ? 3 : launch.form];
}

} // namespace df
