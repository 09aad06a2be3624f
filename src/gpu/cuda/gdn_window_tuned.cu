// The window kernel in its tuned forms.
#include "gpu/cuda/gdn_window.cuh"

namespace df {

#define DF_TUNED_KERNELS(name, form)                                                               \
    {                                                                                              \
        {"window<8,1> " name, window<8, 1, form>, window_shared_bytes(8, 1, form)}, {              \
            "window<8,2> " name, window<8, 2, form>, window_shared_bytes(8, 2, form)               \
        }                                                                                          \
    }
static Kernel kernels[][2] = {DF_TUNED_KERNELS("16-bit", DF_FORM_16_BIT),
                              DF_TUNED_KERNELS("f32", DF_FORM_F32),
                              DF_TUNED_KERNELS("16-bit cached", DF_FORM_16_BIT | DF_FORM_VERIFY),
                              DF_TUNED_KERNELS("f32 cached", DF_FORM_F32 | DF_FORM_VERIFY),
                              DF_TUNED_KERNELS("16-bit delta", DF_FORM_16_BIT | DF_FORM_DELTA)};

Kernel &tuned_window_kernel(int tiling, int form) {
    const int layer_row = (form & DF_FORM_F32 ? 1 : 0) + (form & DF_FORM_VERIFY ? 2 : 0);
    return kernels[form & DF_FORM_DELTA ? 4 : layer_row][tiling == DF_TILING_128];
}

} // namespace df
