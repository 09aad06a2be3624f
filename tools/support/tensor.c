#include "support/tensor.h"

#include "support/numbers.h"

enum { UNTOUCHED_GAP = 1 << 20 };

/* A tensor moves between host and device in equal pieces: usually one. */
typedef struct Pieces {
    int64_t count;
    int64_t rows;   /* in each; a row runs along the last dimension */
    size_t bytes;   /* of each, margins included */
    bool has_holes; /* so there is poison to keep */
} Pieces;

static int64_t span_from(const Extent *extent, int dimension) {
    int64_t span = 1;
    for (int i = dimension; i < RANK; i++) {
        if (extent->sizes[i] == 0) {
            return 0;
        }
        span += (extent->sizes[i] - 1) * extent->strides[i];
    }
    return span;
}

static Pieces pieces_of(const Tensor *tensor) {
    const Extent *extent = &tensor->extent;
    bool sparse = extent->strides[0] - span_from(extent, 1) >= UNTOUCHED_GAP;
    int64_t rows = (sparse ? 1 : extent->sizes[0]) * extent->sizes[1] * extent->sizes[2];
    int64_t span = span_from(extent, sparse ? 1 : 0) + 2 * extent->margin;
    return (Pieces){sparse ? extent->sizes[0] : 1, rows, span * dtype_size(tensor->dtype),
                    span != rows * extent->sizes[3]};
}

static char *piece_on_device(const Tensor *tensor, int64_t piece) {
    int64_t offset = piece * tensor->extent.strides[0] - tensor->extent.margin;
    return (char *)tensor->data + offset * (int64_t)dtype_size(tensor->dtype);
}

static char *row_in_piece(const Tensor *tensor, char *piece, int64_t row) {
    int64_t offset = tensor->extent.margin;
    for (int i = RANK - 2; i >= 0; i--) {
        offset += row % tensor->extent.sizes[i] * tensor->extent.strides[i];
        row /= tensor->extent.sizes[i];
    }
    return piece + offset * dtype_size(tensor->dtype);
}

Extent rows_extent(int64_t rows, int64_t columns, int64_t gap, int64_t margin) {
    return (Extent){{rows, 1, 1, columns}, {columns + gap, 0, 0, 1}, margin};
}

Tensor tensor_create(Device *device, df_dtype dtype, Extent extent, const float *values) {
    size_t size = dtype_size(dtype);
    char *memory = device_allocate(device, (span_from(&extent, 0) + 2 * extent.margin) * size);
    Tensor tensor = {device, memory + extent.margin * size, dtype, extent};
    tensor_write(&tensor, values);
    return tensor;
}

Tensor packed_tensor(Device *device, df_dtype dtype, int64_t rows, int64_t columns,
                     const float *values) {
    return tensor_create(device, dtype, rows_extent(rows, columns, 0, 0), values);
}

void tensor_write(const Tensor *tensor, const float *values) {
    Pieces pieces = pieces_of(tensor);
    if (!values) {
        for (int64_t piece = 0; piece < pieces.count; piece++) {
            device_fill(tensor->device, piece_on_device(tensor, piece), POISON, pieces.bytes);
        }
        return;
    }
    Scope scope = scope_open();
    int64_t columns = tensor->extent.sizes[3];
    char *staging = new_bytes(pieces.bytes);
    if (pieces.has_holes) {
        memset(staging, POISON, pieces.bytes);
    }
    for (int64_t piece = 0; piece < pieces.count; piece++) {
        for (int64_t row = 0; row < pieces.rows; row++, values += columns) {
            encode_values(row_in_piece(tensor, staging, row), tensor->dtype,
                          tensor->extent.strides[3], values, columns);
        }
        device_copy(tensor->device, piece_on_device(tensor, piece), staging, pieces.bytes);
    }
    scope_close(scope);
}

/* Poisons the values of a staged piece, after which all of it should be poison. */
static bool holes_are_poison(const Tensor *tensor, const Pieces *pieces, char *staging) {
    size_t size = dtype_size(tensor->dtype);
    int64_t stride = tensor->extent.strides[3];
    int64_t run = stride == 1 ? tensor->extent.sizes[3] : 1;
    for (int64_t row = 0; row < pieces->rows; row++) {
        char *start = row_in_piece(tensor, staging, row);
        for (int64_t column = 0; column < tensor->extent.sizes[3]; column += run) {
            memset(start + column * stride * size, POISON, run * size);
        }
    }
    return (uint8_t)staging[0] == POISON && memcmp(staging, staging + 1, pieces->bytes - 1) == 0;
}

float *tensor_read(const Tensor *tensor, bool *strayed) {
    Pieces pieces = pieces_of(tensor);
    int64_t columns = tensor->extent.sizes[3];
    float *values = new_floats(pieces.count * pieces.rows * columns);
    Scope scope = scope_open();
    char *staging = new_bytes(pieces.bytes);
    for (int64_t piece = 0; piece < pieces.count; piece++) {
        device_read(tensor->device, staging, piece_on_device(tensor, piece), pieces.bytes);
        for (int64_t row = 0; row < pieces.rows; row++) {
            decode_values(values + (piece * pieces.rows + row) * columns,
                          row_in_piece(tensor, staging, row), tensor->dtype,
                          tensor->extent.strides[3], columns);
        }
        if (strayed && pieces.has_holes && !holes_are_poison(tensor, &pieces, staging)) {
            *strayed = true;
        }
    }
    scope_close(scope);
    return values;
}

df_matrix tensor_matrix(const Tensor *tensor) {
    const Extent *extent = &tensor->extent;
    if (extent->strides[0] == extent->sizes[3] && extent->strides[3] == 1) {
        return (df_matrix){.data = tensor->data, .dtype = tensor->dtype};
    }
    return (df_matrix){tensor->data, tensor->dtype, extent->strides[0], extent->strides[3]};
}

df_matrix matrix_from_row(df_matrix matrix, int64_t columns, int64_t first) {
    int64_t stride = matrix.row_stride ? matrix.row_stride : columns;
    matrix.data = (char *)matrix.data + first * stride * dtype_size(matrix.dtype);
    return matrix;
}
