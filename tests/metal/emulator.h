/* Runs the kernels of deltafold.metal on the host, one threadgroup at a time.
 *
 * Each thread is a fibre. Threadgroups, simdgroups and lanes run in shuffled orders, and a
 * simdgroup runs all the way to its next barrier before another starts, so a missing barrier shows.
 * Threadgroup memory starts as NaN. It is for one caller at a time. */
#ifndef METAL_EMULATOR_H
#define METAL_EMULATOR_H

#include "deltafold_metal.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The most that any threadgroup of a dispatch used. */
typedef struct EmulatedCost {
    int32_t barriers;
    int32_t threadgroup_bytes; /* as declared */
} EmulatedCost;

/* The buffers are host addresses. Returns NULL, or the rule of Metal that was broken. */
DF_API const char *emulate_dispatch(const df_metal_dispatch *dispatch);
DF_API EmulatedCost emulated_cost(void); /* of the latest dispatch */
DF_API bool emulator_has_kernel(const char *name);
/* From now on, each thread runs past its barrier number `ordinal`, counted from 1. 0: none. */
DF_API void emulator_remove_barrier(int32_t ordinal);

#ifdef __cplusplus
}
#endif

#endif
