// Maps for TMA's tensor copies, of boxes 64 elements of 16 bits wide, in the swizzle of
// operands.cuh.
#pragma once

#include <cuda.h>

#include "gpu/cuda/launch.cuh"
#include "gpu/cuda/mma/operands.cuh"

namespace df::residual {

struct MapAxis {
    int size;
    int64_t bytes;
    int box;
};

// A map has a packed axis of `columns`, and four more.
df_status encode_map(CUtensorMap *map, void *data, int columns, const MapAxis (&axes)[4]);

// For boxes of `box_rows` rows of a matrix, counted along the last axis.
inline df_status encode_rows(CUtensorMap *map, df_tensor matrix, int rows, int columns,
                             int box_rows) {
    const MapAxis none = {1, 16, 1};
    return encode_map(map, matrix.data, columns,
                      {none, none, none, {rows, matrix.row_bytes, box_rows}});
}

} // namespace df::residual
