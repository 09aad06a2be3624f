// Copies a piece's records from the workspace into the stages of a scan block.
#pragma once

#include "gpu/cuda/gdn/chunked/pipeline.cuh"

namespace df::chunked {

// Follows prepare through a team's chunks of a piece. By a warp.
class ReadyFlags {
  public:
    DF_KERNEL_FN void start(const Piece &piece) {
        left_ = piece.chunks;
        prepared_ = 0;
    }

    // `item` is the next chunk's. It reads the flags of 32 chunks at once, so that it seldom has
    // to.
    DF_KERNEL_FN void wait_for_next(const Segment &segment, int item) {
        while (prepared_ == 0) {
            const bool is_ready =
                lane_index() < left_ &&
                read_flag(segment.ready + item + offset32(lane_index(), segment.teams)) != 0;
            prepared_ = __clz(static_cast<int>(__brev(~__ballot_sync(~0U, is_ready))));
            fence_async_global();
        }
        prepared_--;
        left_--;
    }

  private:
    int left_ = 0;     // of the piece's chunks
    int prepared_ = 0; // how many of those are known to be
};

// On Hopper one warp of each block runs it, and sends its share of each record to all blocks.
// Elsewhere the value warps share the copying.
template <class Variant> class Loader {
  public:
    DF_KERNEL_FN Loader(const ScanBlock<Variant> &block, int warp) : block_(block), warp_(warp) {}

    DF_KERNEL_FN void start(const Task &task) {
        const Piece &piece = task.piece;
        item_ = piece.first_record * block_.segment.teams +
                team_of<Variant::kPerChannel>(block_.job, task.head);
        record_ = piece.first_record * block_.job.value_heads + task.head;
        flags_.start(piece);
    }

    DF_KERNEL_FN void request_chunk() {
        const auto &keys = block_.segment.template key_record<Variant::kColumns>(item_);
        const HeadRecord &head = block_.segment.heads[record_];
        auto &stage = block_.pipeline.stages[turn_ % Variant::kStages];
        HeadRecord &staged_head = block_.pipeline.records[turn_ % Variant::kStages];
        LowerRemainders &remainders = block_.pipeline.remainders[turn_ % Variant::kStages];
        Mbarrier &is_full = block_.pipeline.stage_is_full[turn_ % Variant::kStages];
        if constexpr (Variant::kIsHopper) {
            flags_.wait_for_next(block_.segment, item_);
            wait_until_free_in_cluster();
            if (is_elected()) {
                is_full.arrive_expecting(
                    sizeof(keys) + sizeof(head) + (Variant::kPerChannel ? sizeof(DecayedKeys) : 0) +
                    (block_.segment.may_reflect ? sizeof(LowerRemainders) : 0));
                start_own_share(is_full, stage.keys, keys);
                start_own_share(is_full, staged_head, head);
                if (block_.segment.may_reflect) {
                    start_own_share(is_full, remainders, block_.segment.remainders[record_]);
                }
                if constexpr (Variant::kPerChannel) {
                    start_own_share(is_full, stage.decayed, block_.segment.decayed[item_]);
                }
            }
        } else {
            wait_until_free(block_.pipeline.stage_is_free, turn_);
            start_own_words(stage.keys, keys);
            start_own_words(staged_head, head);
            if (block_.segment.may_reflect) {
                start_own_words(remainders, block_.segment.remainders[record_]);
            }
            is_full.arrive_after_copies();
        }
        item_ += block_.segment.teams;
        record_ += block_.job.value_heads;
        turn_++;
    }

  private:
    // Every block of a cluster writes to each one's stages.
    DF_KERNEL_FN void wait_until_free_in_cluster() const {
        Pipeline<Variant> &pipeline = block_.pipeline;
        wait_until_free(pipeline.stage_is_free, turn_);
        if (block_.segment.parts > 1) {
            if (lane_index() < block_.segment.parts) {
                pipeline.stage_is_free_in_cluster[turn_ % Variant::kStages].arrive_in_block(
                    lane_index());
            }
            wait_for_turn(pipeline.stage_is_free_in_cluster, turn_);
        }
    }

    template <class Record>
    DF_KERNEL_FN void start_own_share(Mbarrier &is_full, Record &shared,
                                      const Record &global) const {
        constexpr int kLine = 128;
        static_assert(sizeof(Record) % kLine == 0);
        const uint32_t parts = block_.segment.parts;
        if (parts == 1) {
            start_bulk_load(&shared, &global, sizeof(Record), &is_full);
            return;
        }
        const auto offset_of = [&](uint32_t part) -> uint32_t {
            return static_cast<uint32_t>(sizeof(Record) / kLine) * part / parts * kLine;
        };
        const uint32_t offset = offset_of(block_.part);
        start_multicast_load(reinterpret_cast<char *>(&shared) + offset,
                             reinterpret_cast<const char *>(&global) + offset,
                             offset_of(block_.part + 1) - offset, &is_full, (1U << parts) - 1);
    }

    template <class Record>
    DF_KERNEL_FN void start_own_words(Record &shared, const Record &global) const {
        for (uint32_t word = 4 * (32 * warp_ + lane_index()); word < sizeof(Record) / sizeof(float);
             word += 4 * 32 * kValueWarps) {
            start_copy_16(reinterpret_cast<float *>(&shared) + word,
                          reinterpret_cast<const float *>(&global) + word);
        }
    }

    const ScanBlock<Variant> &block_;
    int warp_;
    uint32_t turn_ = 0;
    int item_ = 0, record_ = 0; // where the next chunk's records are
    ReadyFlags flags_;
};

} // namespace df::chunked
