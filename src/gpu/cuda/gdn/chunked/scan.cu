// The part of chunked prefill that needs the state. A block, or a cluster of them, takes one value
// head of a prompt at a time. Warps are specialised, and meet at the mbarriers of pipeline.cuh:
//
//     Warps      Role         Waits for                     Then arrives at
//     4          Recurrence   stage_is_full, has_values     has_outputs, stage_is_free
//     4          Values       tile_is_free                  has_values, history_is_read
//     8 or 4     Outputs      has_outputs, has_squares      tile_is_free
//     1          Dispatcher   wants_task, task_is_done      has_task
//     1          Loader       prepare's flag, stage_is_free stage_is_full (by TMA), wants_task
//     2          Histories    history_is_read
//
// All but the dispatcher begin a task at has_task and end it at task_is_done. That is Hopper's
// block. The portable one has 8 warps for the recurrence and 4 for all else, and its grid fixes the
// tasks.
#include "gpu/cuda/gdn/chunked/kernels.cuh"

#include "gpu/cuda/gdn/chunked/loader.cuh"
#include "gpu/cuda/gdn/chunked/outputs.cuh"
#include "gpu/cuda/gdn/chunked/recurrence.cuh"
#include "gpu/cuda/gdn/chunked/tasks.cuh"
#include "gpu/cuda/gdn/chunked/values.cuh"
#include "gpu/gdn/stages.h"

namespace df::chunked {
namespace {

// Takes one role through a task's chunks and its tail.
template <class Role, class Step, class TailStep>
DF_KERNEL_FN void run_chunks(const Task &task, Role &role, Step step, TailStep tail_step) {
    if (task.is_live()) {
        const int chunks = task.chunks_before_tail();
        role.start(task);
        DF_NO_UNROLL
        for (int chunk = 0; chunk < chunks; chunk++) {
            step(chunk);
        }
        if (DF_RARELY(chunks < task.chunks())) {
            tail_step();
        }
    }
}

// Until prepare is through with a piece's first chunk, in all teams of a key head.
DF_KERNEL_FN void wait_for_first_keys(const df_job &job, const Segment &segment, const Piece &piece,
                                      int key_head) {
    DF_NO_UNROLL
    for (int team = key_head; team < segment.teams; team += job.key_heads) {
        while (read_flag(segment.ready + offset32(piece.first_record, segment.teams) + team) == 0) {
            __nanosleep(256);
        }
    }
}

template <class Variant>
DF_KERNEL_FN void zero_if_skipped(const ScanBlock<Variant> &block, const Task &task, int warp) {
    const df_sequence &sequence = task.piece.sequence;
    if (!task.is_live() && task.piece.first_token == 0) {
        zero_output(block.job, sequence.begin + warp, sequence.begin + sequence.length,
                    Variant::kOutputWarps, task.head, block.first_channel(),
                    block.first_channel() + block.channels(), lane_index());
    }
}

// By a warp. The block's part of v's old history must have been read. That of q and k is read by
// prepare alone, and falls to the first value head of each key head.
template <class Variant>
DF_KERNEL_FN void move_history(const ScanBlock<Variant> &block, const Task &task, int input) {
    const df_job &job = block.job;
    if (!job.has_pre || !task.is_live() || task.piece.first_token > 0) {
        return;
    }
    const int key_head = df_key_head(&job, task.head);
    if (input != DF_V) {
        if (task.head != df_value_head(&job, key_head, 0)) {
            return;
        }
        wait_for_first_keys(job, block.segment, task.piece, key_head);
    }
    const df_strip strip = df_strip_of(&job, input, input == DF_V ? task.head : key_head);
    DF_NO_UNROLL
    for (int first = block.first_channel(); first < strip.size;
         first += block.segment.parts * Variant::kWidth) {
        store_histories<Variant::kWidth / 32>(
            job, task.piece.sequence,
            strip_views(job, columns_of(strip, first, Variant::kWidth), lane_index()),
            lane_index());
    }
}

template <class Element, class Variant>
DF_KERNEL_FN void run_recurrence(const ScanBlock<Variant> &block, int warp) {
    Recurrence<Element, Variant> recurrence(block, warp);
    for_own_tasks(block, [&](const Task &task) {
        if (task.is_live()) {
            recurrence.run(task.piece, task.head);
        }
    });
}

template <class Element, class Variant>
DF_KERNEL_FN void run_values(const ScanBlock<Variant> &block, int warp) {
    Values<Element, Variant> values(block, warp);
    for_own_tasks(block, [&](const Task &task) {
        const auto give_chunk = [&](int chunk) {
            values.give_chunk(task);
            if (chunk == 0 && warp == 0 && task.piece.first_token == 0) {
                end_turn(block.pipeline.history_is_read, task.number);
            }
        };
        if (warp == 0 && (!task.is_live() || task.piece.first_token > 0)) {
            end_turn(block.pipeline.history_is_read, task.number);
        }
        run_chunks(task, values, give_chunk, [&] { values.give_tail(task); });
    });
}

template <class Element, class Variant>
DF_KERNEL_FN void run_outputs(const ScanBlock<Variant> &block, int warp) {
    Outputs<Element, Variant> outputs(block, warp);
    for_own_tasks(block, [&](const Task &task) {
        run_chunks(
            task, outputs, [&](int /*chunk*/) { outputs.take_chunk(); },
            [&] { outputs.take_tail(task); });
        zero_if_skipped(block, task, warp);
    });
}

template <class Variant> DF_KERNEL_FN void run_loader(const ScanBlock<Variant> &block) {
    // The next task is drawn this many chunks early, so that its inputs come in time.
    constexpr int kLead = 2;
    Loader<Variant> loader(block, 0);
    for_own_tasks(block, [&](const Task &task) {
        if (!task.is_live()) {
            block.pipeline.wants_task.arrive();
            return;
        }
        const int lead = df_min(task.chunks() - 1, kLead);
        loader.start(task);
        DF_NO_UNROLL
        for (int left = task.chunks() - 1; left >= 0; left--) {
            loader.request_chunk();
            if (left == lead) {
                block.pipeline.wants_task.arrive();
            }
        }
    });
    // The next kernel takes this one's end for the end of all before it.
    pdl_wait();
}

// One warp has q and k. The other has v, and asks for the states of the tasks that wait their turn.
template <class Variant>
DF_KERNEL_FN void run_histories(const ScanBlock<Variant> &block, bool has_values) {
    for_own_tasks(block, [&](const Task &task) {
        const df_sequence &sequence = task.piece.sequence;
        if (has_values) {
            if (task.number > 0 && task.is_live() && !sequence.fresh) {
                float *state = df_initial_state_of(&block.job, sequence.slot, task.head);
                prefetch_state(block.job, pooled_view(block.job, block.segment, state),
                               block.first_channel(), block.channels());
            }
            wait_for_turn(block.pipeline.history_is_read, task.number);
        }
        DF_NO_UNROLL
        for (int input = has_values ? DF_V : DF_Q; input <= (has_values ? DF_V : DF_K); input++) {
            move_history(block, task, input);
        }
    });
}

template <class Element, int kColumns, bool kPerChannel>
DF_KERNEL_FN void run(const ScanBlock<Hopper<kColumns, kPerChannel>> &block, int warp) {
    using Variant = Hopper<kColumns, kPerChannel>;
    constexpr int kFirstOutputWarp = Variant::kScanWarps + kValueWarps;
    constexpr int kTaskWarp = kFirstOutputWarp + Variant::kOutputWarps;
    // Prepare may still be running. It let this kernel start only after all earlier ones had ended
    // and the pieces were written, and it flags each record.
    let_later_kernels_start();
    if (is_elected()) {
        block.pipeline.init_barriers(warp, block.segment.parts);
        publish_barriers();
    }
    if (warp == kTaskWarp) {
        warp_barrier();
        Dispatcher<Variant>(block).post_fixed();
    } else if (warp == 0) {
        forget_cached_lines(block.segment);
    }
    block_barrier();
    cluster_check_in();
    cluster_wait();

    if (warp < Variant::kScanWarps) {
        grow_registers<Variant::kScanRegisters>();
        run_recurrence<Element>(block, warp);
    } else if (warp < kFirstOutputWarp) {
        shrink_registers<Variant::kValueRegisters>();
        run_values<Element>(block, warp - Variant::kScanWarps);
    } else if (warp < kTaskWarp) {
        shrink_registers<Variant::kOutputRegisters>();
        run_outputs<Element>(block, warp - kFirstOutputWarp);
    } else {
        shrink_registers<Variant::kLoaderRegisters>();
        if (warp == kTaskWarp) {
            Dispatcher<Variant>(block).post_others();
        } else if (warp == kTaskWarp + 1) {
            run_loader(block);
        } else {
            run_histories(block, warp == kTaskWarp + 2);
        }
    }
    // The other blocks may still have to arrive at this one's barriers.
    cluster_check_in();
    cluster_wait();
}

template <class Element> DF_KERNEL_FN void run(const ScanBlock<Portable> &block, int warp) {
    wait_for_earlier_kernels();
    if (lane_index() == 0) {
        block.pipeline.init_barriers(warp, 1);
    }
    block_barrier();
    if (warp < Portable::kScanWarps) {
        run_recurrence<Element>(block, warp);
        return;
    }
    warp -= Portable::kScanWarps;
    Loader<Portable> loader(block, warp);
    Values<Element, Portable> values(block, warp);
    Outputs<Element, Portable> outputs(block, warp);
    for_own_tasks(block, [&](const Task &task) {
        zero_if_skipped(block, task, warp);
        if (!task.is_live()) {
            return;
        }
        const int turns = task.chunks();
        const int chunks = task.chunks_before_tail();
        loader.start(task);
        values.start(task);
        outputs.start(task);
        DF_NO_UNROLL
        for (int chunk = -Portable::kTiles; chunk < chunks; chunk++) {
            if (chunk + 1 >= 0 && chunk + 1 < turns) {
                loader.request_chunk();
            }
            if (chunk >= 0) {
                outputs.take_chunk();
            }
            if (chunk + Portable::kTiles < chunks) {
                values.give_chunk(task);
            }
        }
        if (chunks < turns) {
            values.give_tail(task);
            outputs.take_tail(task);
        }
        // The first warp has read v's history.
        if (warp <= DF_V) {
            move_history(block, task, DF_V - warp);
        }
    });
}

template <class Element, class Variant>
DF_KERNEL_FN void run_block(const df_job &job, const Segment &segment) {
    const auto index = static_cast<uint32_t>(warp_uniform(static_cast<int>(blockIdx.x)));
    const auto parts = static_cast<uint32_t>(segment.parts);
    const ScanBlock<Variant> block = {job, segment, shared_memory<Pipeline<Variant>>(),
                                      static_cast<int>(index / parts),
                                      static_cast<int>(index % parts)};
    run<Element>(block, warp_uniform(static_cast<int>(threadIdx.x / 32)) & 31);
}

template <class Element, class Variant, bool kIsTuned>
__global__ void __launch_bounds__(32 * Variant::kWarps, 1)
    scan(const __grid_constant__ df_job job, const __grid_constant__ Segment segment) {
    if constexpr (DF_HAS_WGMMA && kIsTuned) {
        run_block<Element, Variant>(tuned_job<Element>(job), tuned_segment(segment));
    } else if constexpr (DF_HAS_WGMMA || !Variant::kIsHopper) {
        run_block<Element, Variant>(job, segment);
    }
}

static_assert(sizeof(Pipeline<Hopper<128>>) <= kHopperSharedBytes);
static_assert(sizeof(Pipeline<Hopper<256>>) <= kHopperSharedBytes);
static_assert(sizeof(Pipeline<Hopper<kChannelColumns, true>>) <= kHopperSharedBytes);
static_assert(sizeof(Pipeline<Portable>) <= kLeastSharedBytes);

struct ScanKernels {
    TypedKernels kernels;
    int threads;
};

template <class Variant, bool kIsTuned = false>
ScanKernels kernels_of(const char *bf16_name, const char *f16_name) noexcept {
    return {{{bf16_name, scan<Bf16, Variant, kIsTuned>, sizeof(Pipeline<Variant>)},
             {f16_name, scan<F16, Variant, kIsTuned>, sizeof(Pipeline<Variant>)}},
            32 * Variant::kWarps};
}

ScanKernels hopper[] = {
    kernels_of<Hopper<64>>("chunked_scan_sm90_64_bf16", "chunked_scan_sm90_64_f16"),
    kernels_of<Hopper<128>>("chunked_scan_sm90_bf16", "chunked_scan_sm90_f16"),
    kernels_of<Hopper<256>>("chunked_scan_sm90_256_bf16", "chunked_scan_sm90_256_f16")};
ScanKernels tuned = kernels_of<Hopper<DF_TUNED_HEAD_SIZE>, true>("chunked_scan_sm90_tuned_bf16",
                                                                 "chunked_scan_sm90_tuned_f16");
ScanKernels per_channel = kernels_of<Hopper<kChannelColumns, true>>("chunked_scan_sm90_kda_bf16",
                                                                    "chunked_scan_sm90_kda_f16");
ScanKernels portable = kernels_of<Portable>("chunked_scan_bf16", "chunked_scan_f16");

// A column for each value head. Its rows share the pieces, and fill a few waves.
dim3 grid_by_head(const df_job &job, const Segment &segment) {
    return dim3(job.value_heads,
                df_min(segment.most_pieces,
                       df_ceil_div(kPortableScanWaves * current_device().multiprocessors,
                                   job.value_heads)));
}

} // namespace

df_status launch_scan(const df_context *context, const df_job &job, const Segment &segment) {
    ScanKernels &chosen = job.per_channel                ? per_channel
                          : has_tuned_form(job, segment) ? tuned
                          : segment.is_hopper            ? by_key_columns(hopper, segment)
                                                         : portable;
    Kernel &kernel = chosen.kernels.of(job);
    return kernel.launch(context,
                         {segment.is_hopper ? dim3(segment.most_clusters * segment.parts)
                                            : grid_by_head(job, segment),
                          chosen.threads, kernel.typical_shared_bytes(), segment.parts},
                         job, segment);
}

} // namespace df::chunked
