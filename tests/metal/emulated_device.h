/* A Device for the parity suite whose back end is DF_METAL and whose GPU is the emulator. */
#ifndef METAL_EMULATED_DEVICE_H
#define METAL_EMULATED_DEVICE_H

#include "emulator.h"
#include "support/device.h"

/* What the dispatches have cost since the test last cleared it. */
typedef struct Ledger {
    int32_t dispatches;
    int32_t barriers;          /* summed */
    int32_t threadgroup_bytes; /* the most */
    bool counts_errors;        /* of the emulator, which otherwise end the program */
    int32_t errors;
} Ledger;

extern Ledger ledger;

Device *open_emulated_device(int32_t cores);

#endif
