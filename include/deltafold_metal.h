/* deltafold on Apple GPUs.
 *
 * The library links no Apple framework. The caller compiles deltafold.metal, which the build
 * writes, and owns the buffers and the command encoder. A call with the back end DF_METAL is
 * validated as usual and then hands each of its launches to the caller, in order:
 *
 *     df_metal_encoder encoder = {.dispatch = encode, .user = engine};
 *     df_context context = {.backend = DF_METAL, .stream = &encoder, .fault = fault_word};
 *
 * The library never reads or writes through a tensor's pointer, so it may be any address from which
 * the caller can find the buffer and offset again, such as gpuAddress plus the offset. Addresses
 * must be aligned and apart as the memory is. The same goes for context.workspace and for
 * context.fault, which is required.
 *
 * Every call is on the exact path. df_residual, whose mix has no Metal kernel, is DF_UNAVAILABLE.
 */
#ifndef DELTAFOLD_METAL_H
#define DELTAFOLD_METAL_H

#include "deltafold.h"

enum { DF_METAL_MAX_BUFFERS = 30 };

/* It must see what earlier dispatches wrote, as it does in a serial compute encoder. */
typedef struct df_metal_dispatch {
    const char *kernel; /* a function in deltafold.metal; the pointer stays valid */
    int32_t threadgroups[3];
    int32_t threads; /* a threadgroup, all along x. Its memory is declared in the source. */
    /* For setBytes at index 0: a multiple of 8 bytes, under 4096. Valid only in the callback. */
    const void *bytes;
    size_t byte_count;
    /* For setBuffer from index 1 on. None is NULL. */
    int32_t buffer_count;
    const void *buffers[DF_METAL_MAX_BUFFERS];
} df_metal_dispatch;

typedef struct df_metal_encoder {
    /* Returns false if it could not encode the dispatch. The call then ends with DF_DEVICE_ERROR,
     * and its earlier dispatches stay encoded. */
    bool (*dispatch)(void *user, const df_metal_dispatch *dispatch);
    /* Optional, for df_take_fault: waits for the GPU, then reads and clears the word. */
    uint32_t (*take_fault)(void *user, uint32_t *fault);
    void *user;
    int32_t cores; /* of the GPU; 0: 16. It changes the launch geometry, never a bit. */
} df_metal_encoder;

#endif
