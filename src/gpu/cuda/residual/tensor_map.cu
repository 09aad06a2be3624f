#include "gpu/cuda/residual/tensor_map.cuh"

#include <cudaTypedefs.h>

namespace df::residual {
namespace {

// From the driver at run time, so that the library loads without one.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
    void *function = nullptr;
    const char *name = "cuTensorMapEncodeTiled";
#if CUDART_VERSION >= 12050
    (void)cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
    (void)cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

} // namespace

df_status encode_map(CUtensorMap *map, void *data, int columns, const MapAxis (&axes)[4]) {
    static const auto encode = find_encoder();
    cuuint64_t sizes[5] = {static_cast<cuuint64_t>(columns)};
    cuuint64_t strides[4];
    cuuint32_t box[5] = {tile::kPanelColumns};
    for (int i = 0; i < 4; i++) {
        sizes[i + 1] = axes[i].size;
        strides[i] = axes[i].bytes;
        box[i + 1] = axes[i].box;
    }
    const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
    const CUresult result =
        encode ? encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, data, sizes, strides, box, steps,
                        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                        CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
               : CUDA_ERROR_NOT_FOUND;
    if (result != CUDA_SUCCESS) {
        return df_fail(DF_DEVICE_ERROR, "CUDA failed at mapping a tensor: error %d", result);
    }
    return DF_OK;
}

} // namespace df::residual
