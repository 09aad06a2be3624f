/* Questions about ggml tensors. All sizes and strides count floats. */
#ifndef GGML_DELTAFOLD_TENSORS_H
#define GGML_DELTAFOLD_TENSORS_H

#include <ggml.h>

#include "deltafold.h"

typedef struct ggml_tensor tensor;

typedef struct layout {
    int64_t offset; /* in the tensor that is viewed */
    int64_t sizes[GGML_MAX_DIMS];
    int64_t strides[GGML_MAX_DIMS];
} layout;

bool is_view(const tensor *t);
/* The tensor behind any views; NULL for NULL. */
tensor *viewed(tensor *t);
int64_t stride_of(const tensor *t, int dimension);
int64_t offset_of(const tensor *t);

bool has_layout(const tensor *t, layout expected);
bool is_packed(const tensor *t, int64_t offset, int64_t elements);
/* The first `row_dimensions` are packed, and the others number evenly spaced rows. */
bool is_matrix(const tensor *t, int row_dimensions);
df_matrix matrix_of(const tensor *t, int row_dimensions);

#endif
