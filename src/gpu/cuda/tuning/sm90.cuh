// Launch thresholds for the kernels that need Hopper's wgmma, and for PDL, which later GPUs have
// too. They were measured on an H100.
#pragma once

#include <stdint.h>

namespace df::sm90 {

// Chunked prefill

// A cluster lies within one GPC, so those of more than two blocks leave a few multiprocessors over.
constexpr int usable_multiprocessors(int multiprocessors, int cluster_blocks) {
    return multiprocessors - (cluster_blocks > 2 ? multiprocessors / 11 : 0);
}

// Fits to the time that a block of prepare takes for an item, and the scan for a chunk.
constexpr int prepare_item_ns(int key_columns, int heads) {
    return 2200 + 8 * key_columns + 1050 * heads;
}
constexpr int scan_chunk_ns(int key_columns) { return 600 + 11 * key_columns / 2; }

// With decay per channel, an item takes up to twice as long beside the scan as alone.
constexpr int kPerChannelItemNs = 14000;

// Both kernels start at once if the multiprocessors that the scan leaves can supply three quarters
// of the records that it asks for.
constexpr bool prepare_keeps_up(int64_t supply, int64_t demand) { return 4 * supply >= 3 * demand; }

// Scouts pay if the other multiprocessors get through a chunk's work in clearly less than the
// scan's own time for a chunk, and if the prompt outlasts their later start and the last span.
constexpr bool scouts_pay(int64_t work_ns, int multiprocessors, int key_columns) {
    return 4 * work_ns < int64_t{3} * multiprocessors * scan_chunk_ns(key_columns);
}
constexpr int kLeastScoutedChunks = 20;

// With scouts, all blocks of prepare do this many items before some make room for the scan.
constexpr int kRoundsBeforeSpans = 2;

// The gated residual

// Spare blocks of the norm's kernel prefetch the mix's weights. It ends only when those have
// arrived, so more bytes would hold up the next kernel.
constexpr int kWeightPrefetchBlocks = 16;
constexpr int64_t kMostWeightPrefetchBytes = 8 << 20;

// With PDL, blocks crowd onto the first multiprocessors to come free. For more hidden values than
// this, the hidden kernel takes enough shared memory to keep its blocks apart.
constexpr int kMostCrowdedHiddenValues = 128 * 320;

// Up to this many tokens, whole tiles of the down product would leave multiprocessors idle. So its
// blocks have one warpgroup, not two.
constexpr int kMostHalfTileTokens = 512;

// A single half tile leaves the hidden kernel few rows to add, so it bears more splits.
constexpr int kMostHalfTileSplits = 56;

} // namespace df::sm90
