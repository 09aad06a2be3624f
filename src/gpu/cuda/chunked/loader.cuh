// Copies a piece's records from the workspace into the stages of a scan block.
#pragma once

#include "gpu/cuda/chunked/pipeline.cuh"

namespace df::chunked {

// On Hopper one helper warp runs it, with bulk copies. Elsewhere they all share the copying.
template <class Variant> class Loader {
  public:
    DF_KERNEL_FN Loader(const df_job &job, const Segment &segment, Pipeline<Variant> &pipeline,
                        const Piece &piece, int head, uint32_t turn)
        : job_(job), segment_(segment), pipeline_(pipeline), turn_(turn),
          chunks_(warp_uniform(piece.chunks)),
          item_(warp_uniform(piece.first_record * segment.teams + team_of(job, head))),
          record_(warp_uniform(piece.first_record * job.value_heads + head)) {}

    // Starts the copies of the chunks before `end`.
    DF_KERNEL_FN void request_up_to(int end, int warp) {
        DF_NO_UNROLL
        for (; next_ < df_min(end, chunks_); next_++) {
            const uint32_t turn = turn_ + next_;
            if (turn >= Variant::kStages) {
                wait_for_turn(pipeline_.stage_is_free, turn - Variant::kStages);
            }
            Stage &stage = pipeline_.stages[turn % Variant::kStages];
            Barrier &is_full = pipeline_.stage_is_full[turn % Variant::kStages];
            if constexpr (Variant::kIsHopper) {
                wait_until_prepared();
                if (elect_one()) {
                    is_full.arrive_expecting(sizeof(KeyRecord) + sizeof(HeadRecord));
                    is_full.start_bulk_copy(&stage.keys, segment_.keys + item_, sizeof(KeyRecord));
                    is_full.start_bulk_copy(&stage.head, segment_.heads + record_,
                                            sizeof(HeadRecord));
                }
            } else {
                start_copy(stage.keys, segment_.keys[item_], warp);
                start_copy(stage.head, segment_.heads[record_], warp);
                is_full.arrive_after_copies();
            }
            item_ += segment_.teams;
            record_ += job_.value_heads;
        }
    }

  private:
    // Reads the flags of 32 chunks at once, so that it seldom has to.
    DF_KERNEL_FN void wait_until_prepared() {
        while (prepared_ <= next_) {
            const bool is_ready = next_ + lane_index() < chunks_ &&
                                  read_flag(segment_.ready + item_ + lane_index() * segment_.teams);
            prepared_ = next_ + __clz(static_cast<int>(__brev(~__ballot_sync(~0U, is_ready))));
            fence_async_units();
        }
    }

    template <class Record>
    static DF_KERNEL_FN void start_copy(Record &shared, const Record &global, int warp) {
        for (uint32_t word = 4 * (32 * warp + lane_index()); word < sizeof(Record) / sizeof(float);
             word += 4 * 32 * Variant::kHelperWarps) {
            start_copy_16(reinterpret_cast<float *>(&shared) + word,
                          reinterpret_cast<const float *>(&global) + word);
        }
    }

    const df_job &job_;
    const Segment &segment_;
    Pipeline<Variant> &pipeline_;
    uint32_t turn_; // of the piece's first chunk
    int chunks_;
    int item_, record_; // where the next chunk's records are
    int next_ = 0;
    int prepared_ = 0; // chunks that are known to be
};

} // namespace df::chunked
