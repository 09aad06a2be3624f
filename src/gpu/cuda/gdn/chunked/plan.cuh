// Cuts a segment's prompts into chunks and shares those out. Only the device knows the lengths, so
// every block of prepare works out the same plan.
#pragma once

#include "gpu/cuda/gdn/chunked/kernels.cuh"
#include "gpu/gdn/stages.h"

namespace df::chunked {

// One chunk of one team of heads.
struct Item {
    int index; // among the segment's key records
    int token; // the chunk's first, in its sequence
    int16_t chunk, piece;
    int16_t key_head, first_head;
    int16_t heads; // 0 if there is no item
    bool is_tail;
};

// Where the scan leaves multiprocessors free, some blocks of prepare stay beside it and get the
// items that they can do in its time.
struct Shares {
    int staying_blocks;
    int common_rounds; // after this many items, the other blocks leave
};

// In shared memory.
template <int kWarps> class Plan {
  public:
    // By all kWarps warps of a block. After it they may read the inputs, and after one more
    // barrier they may let the scan start.
    DF_KERNEL_FN void start(const df_job &job, const Segment &segment, int warp) {
        if (segment.follows_windows && warp == kWarps - 1) {
            forget_cached_lines(segment);
        }
        clear();
        // Without indices in memory, the plan can be made while the kernel before runs.
        if (!job.batch.has_no_indices) {
            wait_for_inputs(segment);
        }
        make(job, segment);
        wait_for_inputs(segment);
        if (warp < kWarps / 2) {
            hand_over(job, segment, warp, kWarps / 2);
            fence_device();
        }
    }

    DF_KERNEL_FN const Item *no_item() const { return items_; }

    // The block's next item.
    static DF_KERNEL_FN const Item *item_after(const Item *item) {
        do {
            item++;
        } while (item->heads == 0 && item->index >= 0);
        return item;
    }

    DF_KERNEL_FN const Piece &piece(const Item &item) const { return pieces_[item.piece]; }

    DF_KERNEL_FN int tokens_of(const Item &item) const {
        return df_min(piece(item).sequence.length - item.token, kChunk);
    }

  private:
    // The window kernel lets this one start only once all before them have ended, and it touches
    // nothing of the prompts'. So the two run side by side.
    static DF_KERNEL_FN void wait_for_inputs(const Segment &segment) {
        if (!segment.follows_windows) {
            pdl_wait();
        }
    }

    DF_KERNEL_FN void clear() {
        if (threadIdx.x == 0) {
            count_ = chunks_ = longest_ = 0;
        }
        block_barrier();
    }

    DF_KERNEL_FN void make(const df_job &job, const Segment &segment) {
        const int thread = static_cast<int>(threadIdx.x);
        add_sequences(job, segment);
        if (count_ > 1) {
            DF_NO_UNROLL
            for (int number = thread / 32; number < count_; number += kWarps) {
                rank_piece(number);
            }
            block_barrier();
            order_chunk(job, segment, thread);
            block_barrier();
        }
        if (threadIdx.x < kMaxBlockItems + 2) {
            items_[threadIdx.x] = item_of_round(job, segment, thread - 1);
        }
        block_barrier();
    }

    // By some warps of every block. Lowers the block's flags and lists its share of the pieces for
    // the scan, after the checks that concern more than one sequence.
    DF_KERNEL_FN void hand_over(const df_job &job, const Segment &segment, int warp,
                                int warps) const {
        for (int i = 1 + 32 * warp + lane_index(); i <= kMaxBlockItems; i += 32 * warps) {
            if (items_[i].index >= 0) {
                segment.ready[items_[i].index] = 0;
            }
        }
        const int blocks = static_cast<int>(gridDim.x);
        const int from_last = blocks - 1 - static_cast<int>(blockIdx.x);
        DF_NO_UNROLL
        for (int rank = warp * blocks + from_last; rank < count_; rank += warps * blocks) {
            list_piece(job, segment, rank, count_ > 1 ? ranked_[rank].piece : 0);
        }
        if (from_last == 0 && warp == warps - 1 && lane_index() == 0) {
            const int fixed_tasks = scan_clusters(job, segment);
            const int pieces = segment.has_scouts ? span_count(chunks_) : count_;
            *segment.schedule = {pieces, fixed_tasks, fixed_tasks};
        }
    }

    // The scan takes the pieces by rank, longest first.
    struct Ranked {
        int16_t piece, chunks, chunks_before;
    };

    struct Place {
        int16_t chunk, piece;
    };

    // Exact below 2^20. A block waits for its plan, and this takes a fifth of a division's time.
    static DF_KERNEL_FN int quotient(int a, int b) {
        return static_cast<int>(__fdividef(static_cast<float>(a) + 0.5F, static_cast<float>(b)));
    }
    static DF_KERNEL_FN int quotient_up(int a, int b) { return quotient(a + b - 1, b); }

    // Sums `own` over the threads before this one, and adds the whole block's to `total`.
    DF_KERNEL_FN int64_t count_before(int own, bool is_one_warp, int64_t &total) {
        const int through = sum_through_lane(own);
        if (is_one_warp) {
            return through - own;
        }
        const int warp = static_cast<int>(threadIdx.x / 32);
        if (lane_index() == 31) {
            warp_counts_[warp] = through;
        }
        block_barrier();
        int64_t before = 0;
        DF_UNROLL
        for (int i = 0; i < kWarps; i++) {
            before = i == warp ? total : before;
            total += warp_counts_[i];
        }
        block_barrier();
        return before + through - own;
    }

    DF_KERNEL_FN void add_sequences(const df_job &job, const Segment &segment) {
        const df_job_batch &batch = job.batch;
        const int end = segment.first_chunk + segment.chunks;
        int64_t total = 0; // a bad cu_seqlens can count the same rows many times
        DF_NO_UNROLL
        for (int first = 0; first < batch.sequences && total < end; first += 32 * kWarps) {
            const int index = first + static_cast<int>(threadIdx.x);
            df_sequence sequence = {};
            if (index < batch.sequences) {
                sequence = df_sequence_at(&batch, index);
            }
            const int chunks =
                sequence.slot < 0 && df_padding_is_done(&batch) ? 0 : chunks_of(sequence.length);
            const int64_t before = count_before(chunks, batch.sequences <= 32, total);
            if (before < end) {
                add(job, segment, sequence, index, static_cast<int>(before) - segment.first_chunk,
                    chunks);
            }
        }
        block_barrier();
    }

    // The sequence's chunks would be the segment's from `origin` on.
    DF_KERNEL_FN void add(const df_job &job, const Segment &segment, df_sequence sequence,
                          int index, int origin, int chunks) {
        const int first = df_max(origin, 0);
        const int end = df_min(origin + chunks, segment.chunks);
        if (first >= end) {
            return;
        }
        const int number = atomicAdd(&count_, 1);
        atomicMax(&chunks_, end);
        atomicMax(&longest_, end - first);
        pieces_[number] = {sequence, (first - origin) * kChunk, first,
                           static_cast<int16_t>(end - first), 0};
        sequence_of_[number] = static_cast<int16_t>(index);
        spans_[number] = (end - first) << 16 | (kMaxSegmentChunks - first);
    }

    // By a warp.
    DF_KERNEL_FN void rank_piece(int number) {
        const int own = spans_[number];
        int ahead = 0; // chunks above, pieces below
        DF_NO_UNROLL
        for (int i = lane_index(); i < count_; i += 32) {
            ahead += spans_[i] > own ? (spans_[i] & ~0xFFFF) + 1 : 0;
        }
        ahead = static_cast<int>(__reduce_add_sync(~0U, static_cast<uint32_t>(ahead)));
        const int rank = ahead & 0xFFFF;
        if (lane_index() == 0) {
            ranked_[rank] = {static_cast<int16_t>(number), static_cast<int16_t>(own >> 16),
                             static_cast<int16_t>(ahead >> 16)};
        }
        DF_NO_UNROLL
        for (int i = lane_index(); i < own >> 16; i += 32) {
            rank_of_chunk_[pieces_[number].first_record + i] = static_cast<int16_t>(rank);
        }
    }

    // Chunks are prepared as the scan will want them: by turns among the pieces that it runs at
    // once.
    DF_KERNEL_FN void order_chunk(const df_job &job, const Segment &segment, int chunk) {
        if (chunk >= chunks_) {
            return;
        }
        const int rank = rank_of_chunk_[chunk];
        const int16_t number = ranked_[rank].piece;
        const int depth = chunk - pieces_[number].first_record;
        const int at_once = quotient_up(scan_clusters(job, segment), job.value_heads);
        const int first = quotient(rank, at_once) * at_once;
        int position = ranked_[first].chunks_before;
        DF_NO_UNROLL
        for (int other = first; other < df_min(first + at_once, count_); other++) {
            position += df_min(other < rank ? depth + 1 : depth, ranked_[other].chunks);
        }
        order_[position] = {static_cast<int16_t>(chunk), number};
    }

    // No more than it takes to finish in the fewest waves.
    DF_KERNEL_FN int scan_clusters(const df_job &job, const Segment &segment) const {
        const int tasks = count_ * job.value_heads;
        return tasks <= segment.most_clusters
                   ? tasks
                   : quotient_up(tasks, quotient_up(tasks, segment.most_clusters));
    }

    DF_KERNEL_FN Shares shares_of(const df_job &job, const Segment &segment) const {
        if (segment.has_scouts) {
            return {segment.staying_blocks, sm90::kRoundsBeforeSpans};
        }
        const int clusters = scan_clusters(job, segment);
        const int spare = segment.overlapping_blocks - segment.parts * clusters;
        if (spare < 2) {
            return {0, kMaxBlockItems};
        }
        const int whole = whole_teams(segment, spare);
        const int staying = df_min(whole - whole % 2, static_cast<int>(gridDim.x));
        const int scan_chunks = df_max(longest_, quotient(chunks_ * job.value_heads, clusters));
        const int rounds_beside =
            df_min(static_cast<int>(static_cast<float>(scan_chunks) * segment.items_a_chunk),
                   kMaxBlockItems / 2);
        // Two more rounds beside the scan cost less than one more before it.
        const int left = chunks_ * segment.teams - (rounds_beside + 2) * staying;
        return {staying, quotient_up(df_max(left, 1), static_cast<int>(gridDim.x))};
    }

    // Its index is -1 past the segment's end.
    DF_KERNEL_FN Item item_of_round(const df_job &job, const Segment &segment, int round) const {
        Item item = {-1, 0, 0, 0, -1, 0, 0, false};
        const int block = static_cast<int>(blockIdx.x);
        const int items = chunks_ * segment.teams;
        int turn = round * static_cast<int>(gridDim.x) + block;
        if (segment.overlapping_blocks > 0 && items > static_cast<int>(gridDim.x)) {
            const Shares shares = shares_of(job, segment);
            const int later = df_max(round - shares.common_rounds, 0);
            turn -= later * (static_cast<int>(gridDim.x) - shares.staying_blocks);
            if (round >= shares.common_rounds && block >= shares.staying_blocks) {
                return item;
            }
        }
        if (round < 0 || turn >= items) {
            return item;
        }
        const int position = quotient(turn, segment.teams);
        const int team = turn - position * segment.teams;
        const Place place =
            count_ > 1 ? order_[position] : Place{static_cast<int16_t>(position), 0};
        item.chunk = place.chunk;
        item.piece = place.piece;
        item.index = item.chunk * segment.teams + team;
        if (piece(item).sequence.slot >= 0) {
            const int team_in_group = quotient(team, job.key_heads);
            const int first_member = team_in_group * team_heads(job);
            item.token = piece(item).first_token + (item.chunk - piece(item).first_record) * kChunk;
            item.key_head = static_cast<int16_t>(team - team_in_group * job.key_heads);
            item.first_head =
                static_cast<int16_t>(df_value_head(&job, item.key_head, first_member));
            item.heads = static_cast<int16_t>(df_min(job.group - first_member, team_heads(job)));
            item.is_tail = item.token >= chunked_length(piece(item).sequence.length);
        }
        return item;
    }

    // By a warp.
    DF_KERNEL_FN void list_piece(const df_job &job, const Segment &segment, int rank,
                                 int number) const {
        Piece piece = pieces_[number];
        piece.sequence = checked_sequence(job.batch, sequence_of_[number], lane_index());
        if (lane_index() == 0) {
            record_fault(job, piece.sequence);
        }
        if (segment.has_scouts && span_count(piece.chunks) > 1) {
            list_spans(segment, piece);
        } else if (lane_index() == 0) {
            segment.pieces[rank] = piece;
        }
    }

    // A lane has a span.
    static DF_KERNEL_FN void list_spans(const Segment &segment, const Piece &piece) {
        if (const int left = span_count(piece.chunks) - lane_index(); left > 0) {
            const int first = df_max(piece.chunks - chunks_in_last(left), 0);
            const int end = piece.chunks - chunks_in_last(left - 1);
            segment.pieces[lane_index()] = {piece.sequence, piece.first_token + first * kChunk,
                                            first, static_cast<int16_t>(end - first),
                                            static_cast<int16_t>(lane_index() + 1)};
        }
    }

    // These three in no order.
    Piece pieces_[kMaxSegmentChunks];
    int spans_[kMaxSegmentChunks]; // chunks above; below, more for an earlier piece
    int16_t sequence_of_[kMaxSegmentChunks];
    // These three only for several pieces.
    Ranked ranked_[kMaxSegmentChunks];
    int16_t rank_of_chunk_[kMaxSegmentChunks];
    Place order_[kMaxSegmentChunks];
    Item items_[kMaxBlockItems + 2]; // none, then one a round, then none
    int warp_counts_[kWarps];
    int count_, chunks_, longest_;
};

} // namespace df::chunked
