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

} // namespace df::residual
