// The part of chunked prefill that needs the state. A block takes one value head of a prompt.
#include "gpu/cuda/chunked/kernels.cuh"

#include "gpu/cuda/chunked/helpers.cuh"
#include "gpu/cuda/chunked/recurrence.cuh"
#include "gpu/gdn_stages.h"

namespace df::chunked {
namespace {

template <class Action> DF_KERNEL_FN void for_own_pieces(const Segment &segment, Action action) {
    DF_NO_UNROLL
    for (uint32_t i = blockIdx.y; i < *segment.piece_count; i += gridDim.y) {
        action(segment.pieces[i]);
    }
}

template <class Element, class Variant>
DF_KERNEL_FN void scan_block(const df_job &job, const Segment &segment) {
    auto &pipeline = shared_memory<Pipeline<Variant>>();
    const int warp = warp_uniform(static_cast<int>(threadIdx.x / 32)) & 15;
    const int head = static_cast<int>(blockIdx.x);
    if (threadIdx.x == 0) {
        pipeline.init_barriers();
    }
    if constexpr (Variant::kIsHopper) {
        // Prepare is still running. It let this kernel start only after all earlier ones had ended
        // and the pieces were written, and it flags each record.
        DF_SM90_PTX("griddepcontrol.launch_dependents;" ::: "memory");
        fence_device();
    } else {
        wait_for_earlier_kernels();
    }
    if (warp == 1) {
        pipeline.convolution.set(Convolution::of(job, df_strip_of(&job, DF_V, head)));
    } else if (warp == 2) {
        pipeline.multipliers.load(job);
    }
    block_barrier();

    if (warp < kScanWarps) {
        if constexpr (Variant::kIsHopper) {
            grow_registers<Variant::kScanRegisters>();
        }
        Recurrence<Element, Variant> recurrence(job, pipeline, head, warp);
        for_own_pieces(segment, [&](const Piece &piece) {
            if (piece.sequence.slot >= 0) {
                recurrence.run(segment, piece);
            }
        });
    } else {
        if constexpr (Variant::kIsHopper) {
            shrink_registers<Variant::kHelperRegisters>();
        }
        Helper<Element, Variant> helper(job, segment, pipeline, head, warp - kScanWarps);
        for_own_pieces(segment, [&](const Piece &piece) {
            const df_sequence &sequence = piece.sequence;
            if (sequence.slot >= 0) {
                helper.run(piece);
            } else if (piece.first_token == 0) {
                zero_output(job, sequence.begin + warp - kScanWarps,
                            sequence.begin + sequence.length, Variant::kHelperWarps, head, 0,
                            job.value_size, lane_index());
            }
        });
        // The next kernel takes this one's end for the end of all before it.
        if (blockIdx.x == 0 && blockIdx.y == 0) {
            DF_SM90_PTX("griddepcontrol.wait;" ::: "memory");
        }
    }
}

template <class Element, class Variant>
__global__ void __launch_bounds__(kScanThreads<Variant>, 1)
    scan(const __grid_constant__ df_job job, const __grid_constant__ Segment segment) {
    if constexpr (DF_HAS_WGMMA || !Variant::kIsHopper) {
        scan_block<Element, Variant>(job, segment);
    }
}

static_assert(sizeof(Pipeline<Portable>) <= kLeastSharedBytes);

template <class Variant> struct Kernels {
    Kernel bf16, f16;

    df_status launch(const df_context *context, const df_job &job, const Segment &segment,
                     int pieces) {
        const Geometry geometry = {dim3(job.value_heads, pieces), kScanThreads<Variant>,
                                   sizeof(Pipeline<Variant>)};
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
