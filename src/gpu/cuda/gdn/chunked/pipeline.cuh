// The shape of a scan block: its warps, its buffers and the barriers between them.
//
// A chunk's records come into a stage. Value warps put its v into a token tile, the scan warps,
// which hold the state, replace that by o, and output warps take it from there. Each warp counts
// the chunks that it has seen in `turn`, which picks the buffers and the barriers' phases.
#pragma once

#include "gpu/cuda/gdn/chunked/bad_tokens.cuh"
#include "gpu/cuda/gdn/chunked/kernels.cuh"
#include "gpu/cuda/gdn/chunked/tail.cuh"
#include "gpu/cuda/mma/products.cuh"

namespace df::chunked {

constexpr int kValueWarps = 4;
constexpr int kValueWarpTokens = kChunk / kValueWarps;

// A cluster of up to four blocks shares a head's rows, and each role has its own warps. The widest
// keys leave fewer registers and less shared memory for the other roles.
template <int kKeyColumns, bool kHasChannelDecays = false> struct Hopper {
    using Engine = WarpgroupEngine;
    static constexpr bool kIsHopper = true;
    static constexpr bool kPerChannel = kHasChannelDecays;
    static constexpr int kColumns = kKeyColumns;
    static constexpr bool kHasSpans = kColumns == kScoutColumns && !kPerChannel;
    static constexpr bool kIsWide = kColumns > 128;
    static constexpr int kWidth = kHopperRows;
    static constexpr int kMostParts = DF_MAX_HEAD_SIZE / kWidth;
    static constexpr int kScanWarps = kWidth / kBlock;
    static constexpr int kOutputWarps = kIsWide ? 4 : 8;
    static constexpr int kWarps =
        kScanWarps + kValueWarps + kOutputWarps + 4; // tasks, loading and histories
    static constexpr int kScanRegisters = kIsWide ? 256 : 216;
    static constexpr int kValueRegisters = kIsWide ? 112 : 96;
    static constexpr int kOutputRegisters = kIsWide ? 104 : 64;
    static constexpr int kLoaderRegisters = 40;
    static constexpr int kRoundedBlocks = kIsWide ? 4 : kColumns / kBlock; // of the state, at once
    static constexpr int kStages = kIsWide || kPerChannel ? 2 : 3;
    static constexpr int kTiles = kIsWide || kPerChannel ? 3 : 4;
    static constexpr int kStagedRows = kKeyRows;
    static constexpr int kValueCrews = 1;
    static constexpr int kValueBuffers = 2; // of each warp, to fetch ahead into
    static constexpr int kGateBuffers = 2;
};

// One block has a head, and four of its warps load and have both element-wise roles. It fits the
// shared memory of every supported GPU.
struct Portable {
    using Engine = WarpEngine;
    static constexpr bool kIsHopper = false;
    static constexpr bool kPerChannel = false;
    static constexpr bool kHasSpans = false;
    static constexpr int kColumns = kPortableColumns;
    static constexpr int kWidth = kPortableRows;
    static constexpr int kMostParts = 1;
    static constexpr int kScanWarps = kWidth / kBlock;
    static constexpr int kOutputWarps = kValueWarps;
    static constexpr int kWarps = kScanWarps + kValueWarps;
    static constexpr int kRoundedBlocks = 1;
    static constexpr int kStages = 1;
    static constexpr int kTiles = 2;
    static constexpr int kStagedRows = kKeyRows;
    static constexpr int kValueCrews = 1;
    static constexpr int kValueBuffers = 0;
    static constexpr int kGateBuffers = 1;
};

template <int kColumns, bool kPerChannel> struct Stage { KeyRecord<kColumns> keys; };

template <> struct Stage<kChannelColumns, true> {
    KeyRecord<kChannelColumns> keys;
    DecayedKeys decayed;
};

template <bool kPerChannel> struct StopBuffer {};

template <> struct StopBuffer<true> {
    // Replaces a stage's for a stop inside its chunk.
    alignas(kPanelAlignment) DecayedKeys decayed_to_stop;
};

struct alignas(16) ChannelVec {
    uint32_t pair[kVecChannels / 2];
};

// The padding spreads eight rows over all banks.
template <int kWidth> struct alignas(16) TokenTile { uint16_t row[kChunk][kWidth + kVecChannels]; };

// One value head of one piece. A block numbers the tasks that it gets.
struct Task {
    const Piece &piece;
    int head; // -1 after the last task
    uint32_t number;

    DF_KERNEL_FN bool is_live() const { return warp_uniform(piece.sequence.slot) >= 0; }
    DF_KERNEL_FN int chunks() const { return warp_uniform(piece.chunks); }
    DF_KERNEL_FN int chunks_before_tail() const {
        return warp_uniform(piece.chunks - (chunked_end_of(piece) < end_of(piece) ? 1 : 0));
    }
};

constexpr int kPostedTasks = 4;

template <class Variant> struct Pipeline : StopBuffer<Variant::kPerChannel> {
    static constexpr int kLaneVecs = Variant::kWidth / kVecChannels / 4;
    using Tile = TokenTile<Variant::kWidth>;

    Stage<Variant::kColumns, Variant::kPerChannel> stages[Variant::kStages];
    // These belong to the stages too, whose alignment would waste room on them.
    HeadRecord records[Variant::kStages];
    LowerRemainders remainders[Variant::kStages];
    Tile tiles[Variant::kTiles];
    ChannelVec gates[Variant::kOutputWarps][Variant::kGateBuffers][kLaneVecs][32];
    alignas(16) Packed
        raw[Variant::kValueBuffers > 0 ? kValueWarps *Variant::kValueBuffers : 1][kRawRows][32];
    alignas(16) float multipliers[Variant::kOutputWarps][Variant::kWidth]; // of the gated norm
    float to_stop[Variant::kScanWarps][kChunk]; // replaces to_end for a stop inside a chunk
    // Each block's sums of squares.
    alignas(16) float squares[Variant::kOutputWarps][2][kWarpTokens][Variant::kMostParts];
    float tail_squares[Variant::kIsHopper ? Variant::kOutputWarps : 1][2][32];
    SpoiledRows spoiled_rows;
    static_assert(SpoiledRows::kTurns > Variant::kTiles && SpoiledRows::kWarps == kValueWarps);
    // See tasks.cuh.
    Piece pieces[kPostedTasks];
    int heads[kPostedTasks];
    float drawn[2][Variant::kMostParts];

    Mbarrier has_task[kPostedTasks], history_is_read[kPostedTasks], task_is_done[kPostedTasks];
    Mbarrier wants_task, has_drawn[2];
    Mbarrier stage_is_full[Variant::kStages], stage_is_free[Variant::kStages];
    Mbarrier stage_is_free_in_cluster[Variant::kStages];
    Mbarrier has_values[Variant::kTiles], has_outputs[Variant::kTiles],
        tile_is_free[Variant::kTiles];
    Mbarrier has_squares[Variant::kOutputWarps][2];

    DF_KERNEL_FN Task task(uint32_t number) const {
        return {pieces[number % kPostedTasks], warp_uniform(heads[number % kPostedTasks]), number};
    }

    DF_KERNEL_FN auto &tail_tile(uint32_t turn) {
        static_assert(sizeof(TailRows<Variant::kWidth>) <= sizeof(Tile));
        return reinterpret_cast<TailRows<Variant::kWidth> &>(tiles[turn % Variant::kTiles]);
    }

    // By one thread of every warp. A barrier takes tens of cycles, so they share the work. Those of
    // the first task fall to the warp that posts it.
    DF_KERNEL_FN void init_barriers(uint32_t warp, int parts) {
        if (const uint32_t i = warp - (Variant::kWarps - kPostedTasks); i < kPostedTasks) {
            has_task[i].init(32);
            history_is_read[i].init(32);
            task_is_done[i].init(32 * (Variant::kWarps - 1));
        }
        if (warp < Variant::kStages) {
            stage_is_full[warp].init(Variant::kIsHopper ? 1 : 32 * kValueWarps);
            stage_is_free[warp].init(32 * Variant::kScanWarps);
            stage_is_free_in_cluster[warp].init(parts);
        }
        if (const uint32_t i = warp - Variant::kStages; i < Variant::kTiles) {
            has_values[i].init(32 * kValueWarps);
            has_outputs[i].init(32 * Variant::kScanWarps);
            tile_is_free[i].init(32 * Variant::kOutputWarps);
        }
        if (const uint32_t i = warp - Variant::kStages - Variant::kTiles;
            i < Variant::kOutputWarps) {
            has_squares[i][0].init(1);
            has_squares[i][1].init(1);
        }
        if (warp == Variant::kWarps - kPostedTasks - 1) {
            wants_task.init(32);
            has_drawn[0].init(1);
            has_drawn[1].init(1);
        }
    }
};

// What every role in a scan block works with.
template <class Variant> struct ScanBlock {
    const df_job &job;
    const Segment &segment;
    Pipeline<Variant> &pipeline;
    int cluster, part;

    DF_KERNEL_FN int first_channel() const { return part * Variant::kWidth; }
    DF_KERNEL_FN int channels() const {
        return df_min(job.value_size - first_channel(), Variant::kWidth);
    }

    // A channel of a head, counted from the block's first.
    DF_KERNEL_FN char *address(df_tensor tensor, int row, int head, int channel) const {
        return kept(
            df_tensor_at(tensor, row, head * job.value_size + first_channel() + channel).data);
    }
};

template <int kCount> DF_KERNEL_FN void wait_for_turn(Mbarrier (&ring)[kCount], uint32_t turn) {
    ring[turn % kCount].wait(turn / kCount);
}

// Waits until the turn that had this turn's buffer is over.
template <int kCount> DF_KERNEL_FN void wait_until_free(Mbarrier (&ring)[kCount], uint32_t turn) {
    ring[turn % kCount].wait(turn / kCount + 1); // a new barrier counts as past an odd phase
}

// Every lane arrives. One could for all, but compute-sanitizer would report the others' accesses.
template <int kCount> DF_KERNEL_FN void end_turn(Mbarrier (&ring)[kCount], uint32_t turn) {
    ring[turn % kCount].arrive();
}

} // namespace df::chunked
