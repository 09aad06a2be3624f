// Finds which prompt each chunk of a segment belongs to. Only the device knows.
#pragma once

#include "gpu/cuda/chunked/records.cuh"
#include "gpu/gdn_stages.h"

namespace df::chunked {

// One chunk of one team of heads.
struct Item {
    int index; // among the segment's key records
    int token; // the chunk's first, in its sequence
    int16_t chunk, piece;
    int16_t key_head, first_head;
    int heads; // 0 if there is no item
};

// In shared memory. All threads of a block call clear and make together.
class Plan {
  public:
    DF_KERNEL_FN void clear() {
        if (threadIdx.x < kMaxSegmentChunks) {
            piece_of_[threadIdx.x] = -1;
        }
        if (threadIdx.x == 0) {
            count_ = tails_ = 0;
        }
        block_barrier();
    }

    DF_KERNEL_FN void make(const df_job &job, const Segment &segment) {
        for (uint32_t index = threadIdx.x; index < job.batch.sequences; index += blockDim.x) {
            add(job, segment, static_cast<int>(index));
        }
        block_barrier();
        if (threadIdx.x < kMaxBlockItems + 2) {
            items_[threadIdx.x] = item_of_round(job, segment, static_cast<int>(threadIdx.x) - 1);
        }
        block_barrier();
    }

    DF_KERNEL_FN const Item *no_item() const { return items_; }

    // The block's next item, in the order of the chunks.
    static DF_KERNEL_FN const Item *item_after(const Item *item) {
        do {
            item++;
        } while (item->heads == 0 && item->index >= 0);
        return item;
    }

    DF_KERNEL_FN const Piece &piece(const Item &item) const { return pieces_[item.piece]; }

    // By some warps of every block. Lowers the block's flags and lists the pieces for the scan,
    // after the checks that concern more than one sequence.
    DF_KERNEL_FN void hand_over(const df_job &job, const Segment &segment, int warp,
                                int warps) const {
        for (int i = 1 + 32 * warp + lane_index(); i <= kMaxBlockItems; i += 32 * warps) {
            // Only a bad cu_seqlens can make the scan wait for a chunk that no prompt has.
            if (items_[i].index >= 0) {
                segment.ready[items_[i].index] = items_[i].heads == 0 ? 1 : 0;
            }
        }
        if (blockIdx.x != gridDim.x - 1) {
            return;
        }
        const int count = df_min(count_, segment.chunks);
        for (int i = warp; i < count; i += warps) {
            Piece piece = pieces_[i];
            piece.sequence = checked_sequence(job.batch, sequence_of_[i], lane_index());
            if (lane_index() == 0) {
                record_fault(job, piece.sequence);
                segment.pieces[i] = piece;
            }
        }
        if (threadIdx.x == 0) {
            *segment.piece_count = count;
        }
    }

  private:
    // Its index is -1 past the segment's end.
    DF_KERNEL_FN Item item_of_round(const df_job &job, const Segment &segment, int round) const {
        const int block = static_cast<int>(blockIdx.x);
        const int common = df_min(round, segment.common_rounds);
        const int index = common * static_cast<int>(gridDim.x) +
                          (round - common) * segment.staying_blocks + block;
        const bool has_left = round >= segment.common_rounds && block >= segment.staying_blocks;
        Item item = {-1, 0, 0, 0, -1, 0, 0};
        if (round < 0 || has_left || index >= segment.chunks * segment.teams) {
            return item;
        }
        item.index = index;
        item.chunk = static_cast<int16_t>(index / segment.teams);
        item.piece = piece_of_[item.chunk];
        if (item.piece >= 0) {
            const int team = index - item.chunk * segment.teams;
            const int first_member = team / job.key_heads * kTeamHeads;
            item.token = piece(item).first_token + (item.chunk - piece(item).first_record) * kChunk;
            item.key_head = static_cast<int16_t>(team % job.key_heads);
            item.first_head =
                static_cast<int16_t>(df_value_head(&job, item.key_head, first_member));
            item.heads = df_min(job.group - first_member, kTeamHeads);
        }
        return item;
    }

    DF_KERNEL_FN void add(const df_job &job, const Segment &segment, int index) {
        const df_sequence sequence = df_sequence_at(&job.batch, index);
        const bool is_live = sequence.slot >= 0;
        const int origin = first_chunk_of(job.batch, index, sequence.begin) - segment.first_chunk;
        const int first = df_max(origin, 0);
        const int end =
            df_min(origin + df_ceil_div(chunked_length(sequence.length), kChunk), segment.chunks);
        // Given cu_seqlens, the window kernel has zeroed the rows of skipped sequences.
        if (first >= end || (!is_live && job.batch.cu_seqlens)) {
            return;
        }
        const int number = atomicAdd(&count_, 1);
        if (number >= segment.chunks) { // only a bad cu_seqlens makes prompts overlap
            return;
        }
        Piece &piece = pieces_[number];
        piece = {sequence, is_live ? df_oldest_row(&job, sequence.slot) : 0,
                 (first - origin) * kChunk, first, end - first};
        const int rest = sequence.length - (end - origin) * kChunk;
        if (rest > kLongestWindow) {
            piece.state_after = segment.carry_out;
        } else if (rest > 0) {
            const int place = atomicAdd(&tails_, 1) % tail_capacity(job.batch, segment.chunks);
            piece.has_tail = true;
            piece.state_after =
                segment.tail_states + int64_t{place} * job.value_heads * state_floats(job);
        }
        sequence_of_[number] = static_cast<int16_t>(index);
        for (int chunk = first; is_live && chunk < end; chunk++) {
            piece_of_[chunk] = static_cast<int16_t>(number);
        }
    }

    Piece pieces_[kMaxSegmentChunks];
    int16_t sequence_of_[kMaxSegmentChunks];
    int16_t piece_of_[kMaxSegmentChunks];
    Item items_[kMaxBlockItems + 2]; // none, then one a round, then none
    int count_, tails_;
};

} // namespace df::chunked
