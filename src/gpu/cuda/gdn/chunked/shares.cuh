// How the host shares the multiprocessors among a segment's kernels.
#pragma once

#include <algorithm>

#include "gpu/cuda/gdn/chunked/kernels.cuh"

namespace df::chunked {

inline int item_ns(const df_job &job, const Segment &segment) {
    return job.per_channel
               ? sm90::kPerChannelItemNs
               : sm90::prepare_item_ns(segment.key_columns, std::min(job.group, kTeamHeads));
}

// The time that one multiprocessor would take for a chunk of all heads, in prepare and in the scan.

inline int prepare_work_ns(const df_job &job, const Segment &segment) {
    return segment.teams * item_ns(job, segment);
}

inline int scan_work_ns(const df_job &job, const Segment &segment) {
    return job.value_heads * segment.parts * sm90::scan_chunk_ns(segment.key_columns);
}

inline int multiprocessors_beside_scouts(const df_job &job, const Segment &segment) {
    return sm90::usable_multiprocessors(current_device().multiprocessors, segment.parts) -
           job.value_heads * segment.parts;
}

// Whether one prompt of this many chunks should have scouts.
inline bool pays_to_scout(const df_context *context, const df_job &job, const Segment &segment,
                          int chunks) {
    const bool has_kernel =
        segment.is_hopper && segment.key_columns == kScoutColumns && !job.per_channel;
    return has_kernel && uses_pdl(context) && chunks >= sm90::kLeastScoutedChunks &&
           sm90::scouts_pay(prepare_work_ns(job, segment) + scan_work_ns(job, segment),
                            multiprocessors_beside_scouts(job, segment), segment.key_columns);
}

// The blocks of prepare that stay beside the scouts, by its share of the work.
inline int staying_blocks(const df_job &job, const Segment &segment) {
    const int prepare = prepare_work_ns(job, segment);
    const int share = multiprocessors_beside_scouts(job, segment) * prepare /
                      (prepare + scan_work_ns(job, segment));
    return std::max(whole_teams(segment, share) / 2 * 2, 2);
}

// In a segment. Without scouts, it leaves a block of prepare half of its items for the time beside
// the scan.
inline int most_items(const df_job &job, const Segment &segment) {
    return segment.has_scouts ? kMaxBlockItems * staying_blocks(job, segment)
                              : kMaxBlockItems / 4 * current_device().multiprocessors;
}

// Between prepare and the scan.
inline void share_out(const df_context *context, const df_job &job, Segment &segment) {
    const int multiprocessors = current_device().multiprocessors;
    const int usable = sm90::usable_multiprocessors(multiprocessors, segment.parts);
    segment.most_clusters =
        std::clamp(usable / segment.parts, 1, segment.most_pieces * job.value_heads);
    segment.prepare_blocks = whole_teams(segment, multiprocessors);
    if (!segment.is_hopper || !uses_pdl(context)) {
        return;
    }
    const int chunk_ns = sm90::scan_chunk_ns(segment.key_columns);
    segment.items_a_chunk =
        static_cast<float>(chunk_ns) / static_cast<float>(item_ns(job, segment));
    const int spare = whole_teams(segment, usable - segment.parts * segment.most_clusters);
    if (sm90::prepare_keeps_up(int64_t{spare} * chunk_ns,
                               int64_t{prepare_work_ns(job, segment)} * segment.most_pieces)) {
        segment.prepare_blocks = spare;
    } else {
        segment.overlapping_blocks = usable;
    }
}

// The scan has little to do at first, and takes over as the blocks of prepare leave.
inline void share_out_beside_scouts(const df_job &job, Segment &segment) {
    const int others = multiprocessors_beside_scouts(job, segment);
    segment.most_clusters = std::max(others / segment.parts, job.value_heads);
    segment.prepare_blocks = segment.overlapping_blocks = whole_teams(segment, others);
    segment.staying_blocks = staying_blocks(job, segment);
}

} // namespace df::chunked
