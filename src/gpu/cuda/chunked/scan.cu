// The part of chunked prefill that needs the state. A block, or a pair of them, takes one value
// head of a prompt.
#include "gpu/cuda/chunked/kernels.cuh"

#include "gpu/cuda/chunked/loader.cuh"
#include "gpu/cuda/chunked/outputs.cuh"
#include "gpu/cuda/chunked/recurrence.cuh"
#include "gpu/cuda/chunked/values.cuh"
#include "gpu/gdn_stages.h"

namespace df::chunked {
namespace {

// Calls action(piece, its chunks) for the block's pieces whose prompts are live.
template <class Action> DF_KERNEL_FN void for_own_pieces(const Segment &segment, Action action) {
    DF_NO_UNROLL
    for (uint32_t i = blockIdx.y; i < *segment.piece_count; i += gridDim.y) {
        const Piece &piece = segment.pieces[i];
        if (piece.sequence.slot >= 0) {
            action(piece, warp_uniform(piece.chunks));
        }
    }
}

// Takes one job through every chunk.
template <class Job, class Step>
DF_KERNEL_FN void for_own_chunks(const Segment &segment, Job job, Step step) {
    for_own_pieces(segment, [&](const Piece &piece, int chunks) {
        job.start(piece);
        DF_NO_UNROLL
        for (int chunk = 0; chunk < chunks; chunk++) {
            step(job, piece);
        }
    });
}

template <class Variant>
DF_KERNEL_FN void zero_skipped_rows(const ScanBlock<Variant> &block, int warp) {
    DF_NO_UNROLL
    for (uint32_t i = blockIdx.y; i < *block.segment.piece_count; i += gridDim.y) {
        const Piece &piece = block.segment.pieces[i];
        if (piece.sequence.slot < 0 && piece.first_token == 0) {
            zero_output(block.job, piece.sequence.begin + warp,
                        piece.sequence.begin + piece.sequence.length, Variant::kOutputWarps,
                        block.head, block.first_channel(),
                        df_min(block.first_channel() + Variant::kWidth, block.job.value_size),
                        lane_index());
        }
    }
}

// By the value warps, when they are done. The first has read the block's part of the old history.
// The rest is read by prepare alone, and falls to the first value head of each key head.
template <class Variant>
DF_KERNEL_FN void move_histories(const ScanBlock<Variant> &block, int warp) {
    const df_job &job = block.job;
    const int key_head = df_key_head(&job, block.head);
    const int input = Variant::kParts * (warp - 1) + block.part;
    const bool moves_keys = input < DF_V && block.head == df_value_head(&job, key_head, 0);
    const df_strip strip = warp > 0 ? df_strip_of(&job, input, key_head)
                                    : piece_of(df_strip_of(&job, DF_V, block.head),
                                               block.first_channel(), Variant::kWidth);
    if (!job.has_pre || (warp > 0 && !moves_keys)) {
        return;
    }
    if (warp > 0) {
        DF_SM90_PTX("griddepcontrol.wait;" ::: "memory");
    }
    for_own_pieces(block.segment, [&](const Piece &piece, int /*chunks*/) {
        if (piece.first_token == 0) {
            store_histories_in_pieces(job, piece.sequence, strip, lane_index());
        }
    });
}

template <class Element, class Variant>
DF_KERNEL_FN void set_up(const ScanBlock<Variant> &block, int warp) {
    if (warp == 0) {
        block.pipeline.init_barriers();
    } else if (warp == 1) {
        Values<Element, Variant>::load_weights(block);
    } else if (warp == 2) {
        Outputs<Element, Variant>::load_weights(block);
    }
    block_barrier();
}

template <class Element, class Variant>
DF_KERNEL_FN void run_recurrence(const ScanBlock<Variant> &block, int warp) {
    Recurrence<Element, Variant> recurrence(block, warp);
    for_own_pieces(block.segment,
                   [&](const Piece &piece, int /*chunks*/) { recurrence.run(piece); });
}

template <class Element> DF_KERNEL_FN void run(const ScanBlock<Hopper> &block, int warp) {
    constexpr int kFirstOutputWarp = Hopper::kScanWarps + kValueWarps;
    constexpr int kLoaderWarp = kFirstOutputWarp + Hopper::kOutputWarps;
    // Prepare may still be running. It let this kernel start only after all earlier ones had ended
    // and the pieces were written, and it flags each record.
    DF_SM90_PTX("griddepcontrol.launch_dependents;" ::: "memory");
    read_flag(block.segment.ready); // drops what this multiprocessor has cached from before
    set_up<Element>(block, warp);
    cluster_arrive();
    cluster_wait();

    if (warp < Hopper::kScanWarps) {
        grow_registers<208>();
        run_recurrence<Element>(block, warp);
    } else if (warp < kFirstOutputWarp) {
        for_own_chunks(block.segment, Values<Element, Hopper>(block, warp - Hopper::kScanWarps),
                       [](auto &values, const Piece &piece) { values.give_chunk(piece); });
        move_histories(block, warp - Hopper::kScanWarps);
    } else if (warp < kLoaderWarp) {
        shrink_registers<72>();
        for_own_chunks(block.segment, Outputs<Element, Hopper>(block, warp - kFirstOutputWarp),
                       [](auto &outputs, const Piece & /*piece*/) { outputs.take_chunk(); });
        zero_skipped_rows(block, warp - kFirstOutputWarp);
    } else {
        shrink_registers<32>();
        if (warp == kLoaderWarp) {
            for_own_chunks(block.segment, Loader<Hopper>(block, 0),
                           [](auto &loader, const Piece & /*piece*/) { loader.request_chunk(); });
            // The next kernel takes this one's end for the end of all before it.
            DF_SM90_PTX("griddepcontrol.wait;" ::: "memory");
        }
    }
    // The other block may still have to arrive at this one's barriers.
    cluster_check_in();
    cluster_wait();
}

template <class Element> DF_KERNEL_FN void run(const ScanBlock<Portable> &block, int warp) {
    wait_for_earlier_kernels();
    set_up<Element>(block, warp);
    if (warp < Portable::kScanWarps) {
        run_recurrence<Element>(block, warp);
        return;
    }
    warp -= Portable::kScanWarps;
    Loader<Portable> loader(block, warp);
    Values<Element, Portable> values(block, warp);
    Outputs<Element, Portable> outputs(block, warp);
    for_own_pieces(block.segment, [&](const Piece &piece, int chunks) {
        loader.start(piece);
        values.start(piece);
        outputs.start(piece);
        DF_NO_UNROLL
        for (int chunk = -Portable::kTiles; chunk < chunks; chunk++) {
            if (chunk + 1 >= 0 && chunk + 1 < chunks) {
                loader.request_chunk();
            }
            if (chunk >= 0) {
                outputs.take_chunk();
            }
            if (chunk + Portable::kTiles < chunks) {
                values.give_chunk(piece);
            }
        }
    });
    move_histories(block, warp);
    zero_skipped_rows(block, warp);
}

template <class Element, class Variant>
__global__ void __launch_bounds__(32 * Variant::kWarps, 1)
    scan(const __grid_constant__ df_job job, const __grid_constant__ Segment segment) {
    if constexpr (DF_HAS_WGMMA || !Variant::kIsHopper) {
        const ScanBlock<Variant> block = {job, segment, shared_memory<Pipeline<Variant>>(),
                                          static_cast<int>(blockIdx.x / Variant::kParts),
                                          static_cast<int>(blockIdx.x % Variant::kParts)};
        run<Element>(block, warp_uniform(static_cast<int>(threadIdx.x / 32)) & 31);
    }
}

static_assert(sizeof(Pipeline<Portable>) <= kLeastSharedBytes);

template <class Variant> struct Kernels {
    Kernel bf16, f16;

    df_status launch(const df_context *context, const df_job &job, const Segment &segment,
                     int pieces) {
        const Geometry geometry = {dim3(job.value_heads * Variant::kParts, pieces),
                                   32 * Variant::kWarps, sizeof(Pipeline<Variant>),
                                   Variant::kParts};
        return (job.inputs[DF_Q].type == DF_TYPE_BF16 ? bf16 : f16)
            .launch(context, geometry, job, segment);
    }
};

Kernels<Hopper> hopper = {{"chunked_scan_sm90_bf16", scan<Bf16, Hopper>, sizeof(Pipeline<Hopper>)},
                          {"chunked_scan_sm90_f16", scan<F16, Hopper>, sizeof(Pipeline<Hopper>)}};
Kernels<Portable> portable = {
    {"chunked_scan_bf16", scan<Bf16, Portable>, sizeof(Pipeline<Portable>)},
    {"chunked_scan_f16", scan<F16, Portable>, sizeof(Pipeline<Portable>)}};

} // namespace

df_status launch_scan(const df_context *context, const df_job &job, const Segment &segment,
                      int pieces) {
    return uses_warp_groups(context) ? hopper.launch(context, job, segment, pieces)
                                     : portable.launch(context, job, segment, pieces);
}

} // namespace df::chunked
