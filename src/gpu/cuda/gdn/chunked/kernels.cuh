// The kernels of a segment.
#pragma once

#include "gpu/cuda/gdn/chunked/form.cuh"
#include "gpu/cuda/launch.cuh"
#include "gpu/cuda/tuning/common.cuh"
#include "gpu/cuda/tuning/sm90.cuh"

namespace df::chunked {

// Writes the segment's schedule, pieces and records.
df_status launch_prepare(const df_context *context, const df_job &job, const Segment &segment);

// Writes the states between the spans.
df_status launch_scouts(const df_context *context, const df_job &job, const Segment &segment);

// Runs the recurrence.
df_status launch_scan(const df_context *context, const df_job &job, const Segment &segment);

// A kernel for each type of activations.
struct TypedKernels {
    Kernel bf16, f16;

    Kernel &of(const df_job &job) { return job.inputs[DF_Q].type == DF_TYPE_BF16 ? bf16 : f16; }
};

constexpr int kPrepareWarps = 16;

TypedKernels &per_channel_prepare_kernels(bool is_tuned);

// Kernels for 64, 128 and 256 key columns.
template <class Kernels> Kernels &by_key_columns(Kernels (&kernels)[3], const Segment &segment) {
    return kernels[segment.key_columns / 128];
}

// What a block may have on sm_86, sm_89 and sm_120, and on sm_90.
constexpr int kLeastSharedBytes = 99 * 1024;
constexpr int kHopperSharedBytes = 227 * 1024;

// For a kernel that reads before the one ahead of it has ended: its multiprocessor may still have
// lines of an earlier segment.
DF_KERNEL_FN void forget_cached_lines(const Segment &segment) { read_flag(segment.ready); }

template <class Shared> DF_KERNEL_FN Shared &shared_memory() {
    extern __shared__ __align__(kPanelAlignment) char memory[];
    return *reinterpret_cast<Shared *>(memory);
}

} // namespace df::chunked
