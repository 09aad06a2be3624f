#include "tensors.h"

bool is_view(const tensor *t) {
    return t->op == GGML_OP_VIEW || t->op == GGML_OP_RESHAPE || t->op == GGML_OP_PERMUTE ||
           t->op == GGML_OP_TRANSPOSE;
}

tensor *viewed(tensor *t) {
    while (t && is_view(t)) {
        t = t->src[0];
    }
    return t;
}

int64_t stride_of(const tensor *t, int dimension) {
    return (int64_t)(t->nb[dimension] / sizeof(float));
}

int64_t offset_of(const tensor *t) { return (int64_t)(t->view_offs / sizeof(float)); }

bool has_layout(const tensor *t, layout expected) {
    for (int i = 0; i < GGML_MAX_DIMS; i++) {
        if (t->ne[i] != expected.sizes[i] ||
            (t->ne[i] > 1 && stride_of(t, i) != expected.strides[i])) {
            return false;
        }
    }
    return t->type == GGML_TYPE_F32 && offset_of(t) == expected.offset;
}

bool is_packed(const tensor *t, int64_t offset, int64_t elements) {
    return t->type == GGML_TYPE_F32 && ggml_is_contiguous(t) && offset_of(t) == offset &&
           ggml_nelements(t) == elements;
}

/* ggml leaves the stride of a dimension of size 1 arbitrary. */
static int64_t row_stride(const tensor *t, int row_dimensions) {
    for (int i = row_dimensions; i < GGML_MAX_DIMS; i++) {
        if (t->ne[i] > 1) {
            return stride_of(t, i);
        }
    }
    return ggml_nelements(t);
}

bool is_matrix(const tensor *t, int row_dimensions) {
    layout expected = {.offset = offset_of(t)};
    int64_t stride = 1;
    for (int i = 0; i < GGML_MAX_DIMS; i++) {
        if (i == row_dimensions) {
            if (row_stride(t, row_dimensions) < stride) {
                return false;
            }
            stride = row_stride(t, row_dimensions);
        }
        expected.sizes[i] = t->ne[i];
        expected.strides[i] = stride;
        stride *= t->ne[i];
    }
    return has_layout(t, expected);
}

df_matrix matrix_of(const tensor *t, int row_dimensions) {
    return (df_matrix){.data = t->data, .row_stride = row_stride(t, row_dimensions)};
}
