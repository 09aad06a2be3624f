// The shape of a scan block: its warps, its buffers and the barriers between them.
//
// Eight scan warps hold the state. Helper warps bring each chunk's records into a stage, put its
// values into a token tile, and later take the outputs that the scan warps leave in the same tile.
// A block counts the chunks that it has seen in `turn`, which picks the buffers and phases.
#pragma once

#include "gpu/cuda/chunked/outputs.cuh"
#include "gpu/cuda/tile/barriers.cuh"
#include "gpu/cuda/tile/products.cuh"

namespace df::chunked {

constexpr int kScanWarps = kSizeBlocks;
constexpr int kTiles = 2;

struct Hopper {
    using Engine = GroupEngine;
    static constexpr bool kIsHopper = true;
    static constexpr int kStages = 3;
    static constexpr int kHelperWarps = 8;
    static constexpr int kScanRegisters = 176;
    static constexpr int kHelperRegisters = 256 - kScanRegisters;
};

// Fits the 99 KB of shared memory that a block may have on sm_86, sm_89 and sm_120.
struct Portable {
    using Engine = WarpEngine;
    static constexpr bool kIsHopper = false;
    static constexpr int kStages = 1;
    static constexpr int kHelperWarps = 4;
};

template <class Variant> constexpr int kScanThreads = 32 * (kScanWarps + Variant::kHelperWarps);

struct Stage {
    KeyRecord keys;
    HeadRecord head;
};

// The padding spreads eight rows over all banks.
struct alignas(16) TokenTile {
    uint16_t row[kChunk][kSize + 8];
};

// One warp's raw rows of a head of kSize, on their way in.
class RawBuffer {
  public:
    // Each half of the warp copies every other row, and `from` is this lane's part of its first.
    DF_KERNEL_FN void start_filling(const char *from, int64_t row_bytes, int lane) {
        DF_UNROLL
        for (int i = 0; i < kRows; i += 2, from += 2 * row_bytes) {
            if (i + 1 < kRows || lane < 16) {
                start_copy_16(reinterpret_cast<float *>(rows_[i]) + 4 * lane,
                              reinterpret_cast<const float *>(from));
            }
        }
    }

    DF_KERNEL_FN RawRows get(int lane) const {
        RawRows raw;
        DF_UNROLL
        for (int i = 0; i < kRows; i++) {
            raw.row[i] = rows_[i][lane];
        }
        return raw;
    }

  private:
    static constexpr int kRows = DF_HISTORY_ROWS + kWarpTokens;
    alignas(16) Packed rows_[kRows][32];
};

template <class Variant> struct Pipeline {
    Stage stages[Variant::kStages];
    TokenTile tiles[kTiles];
    RunBuffer runs[Variant::kHelperWarps];
    RawBuffer
        raw[Variant::kIsHopper ? Variant::kHelperWarps : 1]; // only Hopper has the room to use them
    PerLane<Convolution> convolution;
    Multipliers multipliers;
    float to_stop[kScanWarps][kChunk]; // replaces to_end for a stop inside a chunk
    Barrier stage_is_full[Variant::kStages], stage_is_free[Variant::kStages];
    Barrier has_values[kTiles], has_outputs[kTiles];

    DF_KERNEL_FN RawBuffer &raw_values(int warp) { return raw[Variant::kIsHopper ? warp : 0]; }

    DF_KERNEL_FN void init_barriers() {
        for (int i = 0; i < Variant::kStages; i++) {
            stage_is_full[i].init(Variant::kIsHopper ? 1 : 32 * Variant::kHelperWarps);
            stage_is_free[i].init(kScanWarps);
        }
        for (int i = 0; i < kTiles; i++) {
            has_values[i].init(Variant::kHelperWarps);
            has_outputs[i].init(kScanWarps);
        }
    }
};

template <int kCount> DF_KERNEL_FN void wait_for_turn(Barrier (&ring)[kCount], uint32_t turn) {
    ring[turn % kCount].wait(turn / kCount);
}

// One arrival for the whole warp.
template <int kCount> DF_KERNEL_FN void end_turn(Barrier (&ring)[kCount], uint32_t turn) {
    warp_barrier();
    if (lane_index() == 0) {
        ring[turn % kCount].arrive();
    }
}

} // namespace df::chunked
