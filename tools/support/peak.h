/* The loops that measure a machine's limits, for the drivers. */
#ifndef TOOLS_PEAK_H
#define TOOLS_PEAK_H

#ifdef __cplusplus
extern "C" {
#endif

/* Enqueues a kernel of nothing but FMAs and returns how many it does. It does not write `sink`. */
double enqueue_cuda_fmas(void *stream, float *sink);

#ifdef __cplusplus
}
#else
#include "support/device.h"

Peak measure_host_peak(Device *device);
#endif

#endif
