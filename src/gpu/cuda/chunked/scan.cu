// The part of chunked prefill that needs the state. A block, or a cluster of them, takes one value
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
                        block.head, block.first_channel(), block.first_channel() + block.channels(),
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
    const int input = block.segment.parts * (warp - 1) + block.part;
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
        block.pipeline.init_barriers(block.segment.parts);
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

template <class Element, int kColumns>
DF_KERNEL_FN void run(const ScanBlock<Hopper<kColumns>> &block, int warp) {
    using Variant = Hopper<kColumns>;
    constexpr int kFirstOutputWarp = Variant::kScanWarps + kValueWarps;
    constexpr int kLoaderWarp = kFirstOutputWarp + Variant::kOutputWarps;
    // Prepare may still be running. It let this kernel start only after all earlier ones had ended
    // and the pieces were written, and it flags each record.
    DF_SM90_PTX("griddepcontrol.launch_dependents;" ::: "memory");
    forget_cached_lines(block.segment);
    set_up<Element>(block, warp);
    cluster_arrive();
    cluster_wait();

    if (warp < Variant::kScanWarps) {
        grow_registers<Variant::kScanRegisters>();
        run_recurrence<Element>(block, warp);
    } else if (warp < kFirstOutputWarp) {
        shrink_registers<Variant::kValueRegisters>();
        for_own_chunks(block.segment, Values<Element, Variant>(block, warp - Variant::kScanWarps),
                       [](auto &values, const Piece &piece) { values.give_chunk(piece); });
        move_histories(block, warp - Variant::kScanWarps);
    } else if (warp < kLoaderWarp) {
        shrink_registers<Variant::kOutputRegisters>();
        for_own_chunks(block.segment, Outputs<Element, Variant>(block, warp - kFirstOutputWarp),
                       [](auto &outputs, const Piece & /*piece*/) { outputs.take_chunk(); });
        zero_skipped_rows(block, warp - kFirstOutputWarp);
    } else {
        shrink_registers<Variant::kLoaderRegisters>();
        if (warp == kLoaderWarp) {
            for_own_chunks(block.segment, Loader<Variant>(block, 0),
                           [](auto &loader, const Piece & /*piece*/) { loader.request_chunk(); });
            // The next kernel takes this one's end for the end of all before it.
            DF_SM90_PTX("griddepcontrol.wait;" ::: "memory");
        }
    }
    // The other blocks may still have to arrive at this one's barriers.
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
        const ScanBlock<Variant> block = {
            job, segment, shared_memory<Pipeline<Variant>>(),
            warp_uniform(static_cast<int>(blockIdx.x / segment.parts)),
            warp_uniform(static_cast<int>(blockIdx.x % segment.parts))};
        run<Element>(block, warp_uniform(static_cast<int>(threadIdx.x / 32)) & 31);
    }
}

static_assert(sizeof(Pipeline<Hopper<256>>) <= 227 * 1024);
static_assert(sizeof(Pipeline<Portable>) <= kLeastSharedBytes);

struct Form {
    TypedKernels kernels;
    int threads;
};

template <class Variant> Form form(const char *bf16_name, const char *f16_name) noexcept {
    return {{{bf16_name, scan<Bf16, Variant>, sizeof(Pipeline<Variant>)},
             {f16_name, scan<F16, Variant>, sizeof(Pipeline<Variant>)}},
            32 * Variant::kWarps};
}

Form hopper[] = {form<Hopper<64>>("chunked_scan_sm90_64_bf16", "chunked_scan_sm90_64_f16"),
                 form<Hopper<128>>("chunked_scan_sm90_bf16", "chunked_scan_sm90_f16"),
                 form<Hopper<256>>("chunked_scan_sm90_256_bf16", "chunked_scan_sm90_256_f16")};
Form portable = form<Portable>("chunked_scan_bf16", "chunked_scan_f16");

} // namespace

df_status launch_scan(const df_context *context, const df_job &job, const Segment &segment,
                      int pieces) {
    Form &form = uses_warp_groups(context) ? by_key_columns(hopper, segment) : portable;
    Kernel &kernel = form.kernels.of(job);
    return kernel.launch(context,
                         {dim3(job.value_heads * segment.parts, pieces), form.threads,
                          kernel.typical_shared_bytes(), segment.parts},
                         job, segment);
}

} // namespace df::chunked
