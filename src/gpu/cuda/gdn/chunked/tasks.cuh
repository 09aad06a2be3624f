// How a scan block comes by its tasks. A task is one value head of one piece.
#pragma once

#include "gpu/cuda/gdn/chunked/pipeline.cuh"

namespace df::chunked {

// On Hopper a cluster stays until no task is left, so that one task's start overlaps the end of the
// one before. One warp of each block runs this, and posts the tasks for the other warps.
template <class Variant> class Dispatcher {
  public:
    DF_KERNEL_FN explicit Dispatcher(const ScanBlock<Variant> &block)
        : block_(block), task_count_(peek(&block.segment.schedule->pieces) * block.job.value_heads),
          fixed_tasks_(peek(&block.segment.schedule->fixed_tasks)) {}

    // Posts the cluster's fixed task, if it has one. This needs no other block to have started.
    DF_KERNEL_FN void post_fixed() const {
        const uint2 words = fetch(block_.cluster);
        if (has_fixed()) {
            post(block_.cluster, words, 0);
        }
    }

    DF_KERNEL_FN void post_others() const {
        const uint32_t fixed = has_fixed() ? 1 : 0;
        DF_NO_UNROLL
        for (uint32_t number = fixed;; number++) {
            if (number > 0) {
                block_.pipeline.wants_task.wait(number - 1);
            }
            const int index = draw(number - fixed);
            post(index, index < task_count_ ? fetch(index) : uint2{}, number);
            if (index >= task_count_) {
                return;
            }
        }
    }

  private:
    static constexpr int kPieceLanes = sizeof(Piece) / sizeof(uint2);

    DF_KERNEL_FN bool has_fixed() const { return block_.cluster < fixed_tasks_; }

    // This lane's part of a task's piece.
    DF_KERNEL_FN uint2 fetch(int index) const {
        const Piece *piece = block_.segment.pieces + index / block_.job.value_heads;
        return __ldcg(reinterpret_cast<const uint2 *>(piece) + lane_index() % kPieceLanes);
    }

    // The first block takes the next free task for its cluster. All blocks send to each other,
    // which keeps them within one draw.
    DF_KERNEL_FN int draw(uint32_t draws) const {
        Schedule &schedule = *block_.segment.schedule;
        if (fixed_tasks_ == task_count_) {
            return task_count_;
        }
        const int parts = block_.segment.parts;
        float *drawn = block_.pipeline.drawn[draws % 2];
        Mbarrier &has_drawn = block_.pipeline.has_drawn[draws % 2];
        if (lane_index() == 0) {
            drawn[block_.part] =
                f32_from_bits(block_.part == 0 ? atomicAdd(&schedule.next_task, 1) : 0);
            has_drawn.arrive_expecting((parts - 1) * static_cast<int>(sizeof(float)));
        }
        warp_barrier();
        send_to_block_if(lane_index() < parts && lane_index() != block_.part, drawn + block_.part,
                         &has_drawn, lane_index() % parts);
        wait_for_turn(block_.pipeline.has_drawn, draws);
        return static_cast<int>(f32_bits(drawn[0]));
    }

    DF_KERNEL_FN void post(int index, uint2 words, uint32_t number) const {
        Pipeline<Variant> &pipeline = block_.pipeline;
        wait_until_free(pipeline.task_is_done, number);
        if (lane_index() < kPieceLanes) {
            reinterpret_cast<uint2 *>(&pipeline.pieces[number % kPostedTasks])[lane_index()] =
                words;
        }
        if (lane_index() == 0) {
            pipeline.heads[number % kPostedTasks] =
                index < task_count_ ? index % block_.job.value_heads : -1;
        }
        warp_barrier();
        if (Variant::kHasSpans && block_.segment.has_scouts && index < task_count_) {
            wait_for_scout(pipeline.task(number));
        }
        end_turn(pipeline.has_task, number);
    }

    DF_KERNEL_FN void wait_for_scout(const Task &task) const {
        const Segment &segment = block_.segment;
        const uint32_t *scouted =
            segment.scouted_spans + offset32(task.head, segment.parts) + block_.part;
        while (task.is_live() && static_cast<int>(read_flag(scouted)) < task.piece.span) {
            __nanosleep(64);
        }
    }

    const ScanBlock<Variant> &block_;
    int task_count_, fixed_tasks_;
};

// Calls action(task) for each of the block's tasks, those of skipped sequences too.
template <class Variant, class Action>
DF_KERNEL_FN void for_own_tasks(const ScanBlock<Variant> &block, Action action) {
    if constexpr (Variant::kIsHopper) {
        DF_NO_UNROLL
        for (uint32_t number = 0;; number++) {
            wait_for_turn(block.pipeline.has_task, number);
            const Task task = block.pipeline.task(number);
            if (task.head < 0) {
                return;
            }
            action(task);
            end_turn(block.pipeline.task_is_done, number);
        }
    } else {
        DF_NO_UNROLL
        for (uint32_t i = blockIdx.y; i < block.segment.schedule->pieces; i += gridDim.y) {
            action(Task{block.segment.pieces[i], block.cluster, 0});
        }
    }
}

} // namespace df::chunked
