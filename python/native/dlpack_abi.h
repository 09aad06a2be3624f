/* The part of DLPack's binary interface, major version 1, that describes a tensor without
 * touching it. torch.Tensor publishes the table as __dlpack_c_exchange_api__. */
#ifndef DF_PYTHON_DLPACK_ABI_H
#define DF_PYTHON_DLPACK_ABI_H

#include <stdint.h>

enum { DL_MAJOR_VERSION = 1 };
enum { DL_CPU = 1, DL_CUDA = 2 };
enum { DL_INT = 0, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6 };

/* The pointers are the tensor's own, and hold until it changes. */
typedef struct dl_tensor {
    char *data;
    int32_t device_type;
    int32_t device_index;
    int32_t rank;
    uint8_t type_code;
    uint8_t type_bits;
    uint16_t type_lanes;
    const int64_t *sizes;
    const int64_t *strides;
    uint64_t byte_offset;
} dl_tensor;

typedef struct dl_exchange_table {
    uint32_t major_version;
    uint32_t minor_version;
    const void *older_table;
    void (*owning_functions[3])(void);
    /* Returns -1 with a Python exception set on failure. */
    int (*describe)(void *python_tensor, dl_tensor *description);
} dl_exchange_table;

#endif
