// The kernels of a segment.
#pragma once

#include "gpu/cuda/chunked/records.cuh"
#include "gpu/cuda/launch.cuh"

namespace df::chunked {

// Writes the segment's pieces and records. Each of its `blocks` takes a multiprocessor.
df_status launch_prepare(const df_context *context, const df_job &job, const Segment &segment,
                         int blocks);

// Runs the recurrence. It takes `pieces` prompts at a time, with a block for each value head.
df_status launch_scan(const df_context *context, const df_job &job, const Segment &segment,
                      int pieces);

// Finishes the prompts that have an exact tail, likewise.
df_status launch_tails(const df_context *context, const df_job &job, const Segment &segment,
                       int pieces);

// Whether the scan uses wgmma, and starts on a chunk as soon as that is prepared.
inline bool uses_warp_groups(const df_context *context) {
    return current_device().major == 9 && uses_clusters(context);
}

// What a block may have on sm_86, sm_89 and sm_120.
constexpr int kLeastSharedBytes = 99 * 1024;

template <class Shared> DF_KERNEL_FN Shared &shared_memory() {
    extern __shared__ __align__(kPanelAlignment) char memory[];
    return *reinterpret_cast<Shared *>(memory);
}

} // namespace df::chunked
