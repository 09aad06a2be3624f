// Cuts a batch into segments that fit the workspace, and launches the two kernels on each.
#include "gpu/cuda/chunked/kernels.cuh"

#include <algorithm>

#include "gpu/cuda/chunked/chunked.cuh"
#include "gpu/gdn_plan_common.h"

namespace df::chunked {

namespace {

bool covers_shape(const df_context *context, const df_job &job) {
    const bool fits = uses_warp_groups(context) ||
                      (job.key_size <= kPortableColumns && job.value_size <= kPortableRows);
    return !context->exact && fits && job.batch.max_length > kLongestWindow;
}

// What all of a job's segments have in common.
Segment shape_segment(const df_context *context, const df_job &job) {
    Segment segment = {};
    segment.teams = team_count(job);
    segment.key_columns = kPortableColumns;
    segment.parts = 1;
    if (uses_warp_groups(context)) {
        segment.key_columns = job.key_size <= 64 ? 64 : job.key_size <= 128 ? 128 : 256;
        segment.parts = df_ceil_div(job.value_size, kHopperRows);
    }
    return segment;
}

int chunk_count(const df_job &job) {
    return first_chunk_of(job.batch, job.batch.sequences, job.batch.tokens);
}

bool may_have_tails(const df_job &job) {
    return job.batch.cu_seqlens || chunked_length(job.batch.max_length) < job.batch.max_length;
}

// Places a segment's arrays from `start` on, and returns where they end.
uintptr_t lay_out(const df_job &job, int chunks, uintptr_t start, Segment &segment) {
    const auto take = [&](auto *&array, size_t count) {
        start = (start + kPanelAlignment - 1) / kPanelAlignment * kPanelAlignment;
        // NOLINTNEXTLINE(performance-no-int-to-ptr): a size query has no pointer to start from
        array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(start);
        start += count * sizeof(*array);
    };
    const size_t slot_floats = static_cast<size_t>(state_floats(job)) * job.value_heads;
    const size_t carried = chunk_count(job) > chunks ? slot_floats : 0;
    const size_t items = static_cast<size_t>(chunks) * segment.teams;
    take(segment.keys,
         items * segment.key_columns * sizeof(KeyRecord<kPanelColumns>) / kPanelColumns);
    take(segment.heads, static_cast<size_t>(chunks) * job.value_heads);
    take(segment.ready, items);
    take(segment.piece_count, 1);
    take(segment.pieces, chunks);
    take(segment.carry_in, carried);
    take(segment.carry_out, carried);
    take(segment.tail_states,
         may_have_tails(job) ? tail_capacity(job.batch, chunks) * slot_floats : 0);
    return start;
}

size_t segment_bytes(const df_job &job, Segment segment, int chunks) {
    return lay_out(job, chunks, 0, segment) + kPanelAlignment;
}

// Enough for 8192 tokens of the headline shape. Shorter segments leave multiprocessors idle.
constexpr size_t kWorkspaceBudget = size_t{192} << 20;

// The most chunks that fit the budget, or one.
int segment_capacity(const df_job &job, const Segment &segment) {
    // This leaves a block of prepare half of its items for the time beside the scan.
    const int items = kMaxBlockItems / 4 * current_device().multiprocessors;
    int chunks =
        std::clamp(std::min(chunk_count(job), items / segment.teams), 1, kMaxSegmentChunks);
    while (chunks > 1 && segment_bytes(job, segment, chunks) > kWorkspaceBudget) {
        chunks--;
    }
    return chunks;
}

bool is_aligned(df_tensor tensor) {
    return tensor.column_bytes == 2 && tensor.row_bytes <= UINT32_MAX &&
           (reinterpret_cast<uintptr_t>(tensor.data) | tensor.row_bytes) % 16 == 0;
}

// Shares out a segment's items, and returns the blocks of prepare. Where the scan leaves
// multiprocessors free, some blocks stay beside it and get the items that they can do in its time.
int share_out_items(const df_context *context, const df_job &job, int pieces, Segment &segment) {
    // Tuned on an H100.
    const int item_ns = 2900 + 950 * std::min(job.group, kTeamHeads);
    const int chunk_ns = 1300;
    // With a multiple of the teams, a block keeps its convolution weights.
    const auto rounded = [&](int blocks) {
        return blocks >= 2 * segment.teams ? blocks - blocks % segment.teams : blocks;
    };
    const int multiprocessors = current_device().multiprocessors;
    const int items = segment.chunks * segment.teams;
    const int blocks = std::min(rounded(multiprocessors), items);
    const int spare = rounded(multiprocessors - segment.parts * pieces * job.value_heads);
    const bool overlaps =
        uses_warp_groups(context) && !(context->switches & DF_NO_DEPENDENT_LAUNCH);
    segment.common_rounds = kMaxBlockItems;
    segment.staying_blocks = 0;
    if (!overlaps || spare < 2 || blocks % 2 != 0) {
        return blocks;
    }
    const int rounds_beside =
        std::min(segment.chunks / pieces * chunk_ns / item_ns, kMaxBlockItems / 2);
    segment.staying_blocks = spare - spare % 2;
    // Two more rounds beside the scan cost less than one more before it.
    const int left = items - (rounds_beside + 2) * segment.staying_blocks;
    segment.common_rounds = std::max(df_ceil_div(left, blocks), 1);
    return blocks;
}

} // namespace

bool covers(const df_context *context, const df_job &job) {
    const int type = job.inputs[DF_Q].type;
    return covers_shape(context, job) && type != DF_TYPE_F32 && job.inputs[DF_K].type == type &&
           job.inputs[DF_V].type == type && job.output.type == type &&
           (!job.has_post || job.z.type == type) && !job.prepared;
}

size_t workspace_bytes(const df_context *context, const df_job &job) {
    if (!covers_shape(context, job)) {
        return 0;
    }
    const Segment segment = shape_segment(context, job);
    // The largest batch must ask for as much as any other, though its segments are shorter.
    const int chunks = std::min(chunk_count(job), kMaxSegmentChunks);
    return std::max(std::min(segment_bytes(job, segment, chunks), kWorkspaceBudget),
                    segment_bytes(job, segment, segment_capacity(job, segment)));
}

df_status run(const df_context *context, const df_job &job) {
    Segment segment = shape_segment(context, job);
    const int capacity = segment_capacity(job, segment);
    lay_out(job, capacity, reinterpret_cast<uintptr_t>(context->workspace), segment);
    segment.keys_are_aligned = is_aligned(job.inputs[DF_Q]) && is_aligned(job.inputs[DF_K]);
    segment.values_are_aligned = is_aligned(job.inputs[DF_V]);
    segment.gates_are_aligned = is_aligned(job.z);
    segment.output_is_aligned = is_aligned(job.output);
    segment.states_are_aligned = states_are_aligned(&job.states);

    const int total = chunk_count(job);
    const int chunks = df_ceil_div(total, df_ceil_div(total, capacity));
    const int waves = 4;
    const int pieces =
        std::min({job.batch.sequences, chunks,
                  df_ceil_div(waves * current_device().multiprocessors, job.value_heads)});
    for (; segment.first_chunk < total; segment.first_chunk += chunks) {
        segment.chunks = std::min(chunks, total - segment.first_chunk);
        const int blocks = share_out_items(context, job, pieces, segment);
        DF_TRY(launch_prepare(context, job, segment, blocks));
        DF_TRY(launch_scan(context, job, segment, pieces));
        if (may_have_tails(job)) {
            DF_TRY(launch_tails(context, job, segment, pieces));
        }
        std::swap(segment.carry_in, segment.carry_out);
    }
    return DF_OK;
}

} // namespace df::chunked
