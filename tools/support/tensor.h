/* Device tensors of any type and strides, whose values the host sees as packed f32. */
#ifndef TOOLS_TENSOR_H
#define TOOLS_TENSOR_H

#include "support/device.h"

enum { RANK = 4 };

typedef struct Extent {
    int64_t sizes[RANK], strides[RANK];
    /* Poisoned elements before and after. An odd number leaves only the element's alignment. */
    int64_t margin;
} Extent;

typedef struct Tensor {
    Device *device;
    void *data;
    df_dtype dtype;
    Extent extent;
} Tensor;

/* Rows of packed columns with `gap` unused elements between them. */
Extent rows_extent(int64_t rows, int64_t columns, int64_t gap, int64_t margin);

/* Holds `values`, or poison if they are NULL. Gaps are poisoned, but for gaps of megabytes along
 * the first dimension, which are never touched. */
Tensor tensor_create(Device *device, df_dtype dtype, Extent extent, const float *values);
Tensor packed_tensor(Device *device, df_dtype dtype, int64_t rows, int64_t columns,
                     const float *values);
void tensor_write(const Tensor *tensor, const float *values);
/* A new array of the values. Sets *strayed, if given, when a gap or margin has lost its poison. */
float *tensor_read(const Tensor *tensor, bool *strayed);

/* The first dimension as rows and the last as columns. Packed strides are given as 0. */
df_matrix tensor_matrix(const Tensor *tensor);
/* The matrix from row `first` on; `columns` is its width. */
df_matrix matrix_from_row(df_matrix matrix, int64_t columns, int64_t first);

#endif
