/* The CUDA back end's device: what C sees of it. */
#ifndef DF_CUDA_DEVICE_H
#define DF_CUDA_DEVICE_H

#include "deltafold.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Whether the calling thread's current device can run the kernels. */
df_status df_cuda_check(void);
/* Waits for the context's stream, then reads and clears its fault word. */
df_status df_cuda_take_fault(const df_context *context, uint32_t *fault);

#ifdef __cplusplus
}
#endif

#endif
