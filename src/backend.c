/* Versions, and which back ends can run. */
#include "cpu/isa.h"
#include "gpu/cuda/device.h"
#include "gpu/metal/dispatch.h"
#include "validate.h"

const char *df_version(void) { return DF_VERSION; }

int32_t df_abi_version(void) { return DF_ABI_VERSION; }

const char *df_backend_name(df_backend backend) {
    static const char *const names[DF_BACKEND_COUNT] = {
        [DF_CPU] = "cpu",           [DF_CPU_SCALAR] = "scalar", [DF_CPU_AVX2] = "avx2",
        [DF_CPU_AVX512] = "avx512", [DF_CPU_NEON] = "neon",     [DF_CUDA] = "cuda",
        [DF_METAL] = "metal"};
    return (unsigned)backend < DF_BACKEND_COUNT ? names[backend] : NULL;
}

df_status df_backend_check(df_backend backend) {
    DF_REQUIRE(df_backend_name(backend), "backend %d is not a df_backend", (int)backend);
    if (backend == DF_CUDA) {
        return df_cuda_check();
    }
    if (backend == DF_METAL) {
        return df_fail(DF_UNAVAILABLE, "backend metal: runs only through an engine's encoder");
    }
    if (!df_cpu_runs(backend)) {
        return df_fail(DF_UNAVAILABLE, "backend %s: this processor lacks the instructions",
                       df_backend_name(backend));
    }
    return DF_OK;
}

df_status df_take_fault(const df_context *context) {
    DF_TRY(df_check_context(context));
    uint32_t fault = 0;
#if DF_HAS_CUDA
    if (context->backend == DF_CUDA) {
        DF_TRY(df_cuda_take_fault(context, &fault));
    }
#endif
    if (context->backend == DF_METAL) {
        DF_TRY(df_metal_take_fault(context, &fault));
    }
    return df_fault_status(fault);
}

#if !DF_HAS_CUDA
df_status df_cuda_check(void) {
    return df_fail(DF_UNAVAILABLE, "backend cuda: this build was made without CUDA");
}

int32_t df_cuda_kernel_count(void) { return 0; }

df_status df_cuda_kernel_info(int32_t index, df_kernel_info *info) {
    (void)index;
    (void)info;
    return df_cuda_check();
}
#endif
