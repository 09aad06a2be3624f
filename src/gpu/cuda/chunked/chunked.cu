// Cuts a batch into segments that fit the workspace, and launches the two kernels on each.
#include "gpu/cuda/chunked/kernels.cuh"

#include <algorithm>

#include "gpu/cuda/chunked/chunked.cuh"

namespace df::chunked {

namespace {

bool covers_shape(const df_context *context, const df_job &job) {
    return !context->exact && job.key_size <= kSize && job.value_size <= kSize &&
           job.batch.max_length > kLongestWindow;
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
        array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(start);
        start += count * sizeof(*array);
    };
    const size_t state_floats = size_t{kStateFloats} * job.value_heads;
    const size_t carried = chunk_count(job) > chunks ? state_floats : 0;
    take(segment.keys, chunks * team_count(job));
    take(segment.heads, chunks * job.value_heads);
    take(segment.ready, chunks * team_count(job));
    take(segment.piece_count, 1);
    take(segment.pieces, chunks);
    take(segment.carry_in, carried);
    take(segment.carry_out, carried);
    take(segment.tail_states,
         may_have_tails(job) ? tail_capacity(job.batch, chunks) * state_floats : 0);
    return start;
}

size_t segment_bytes(const df_job &job, int chunks) {
    Segment segment = {};
    return lay_out(job, chunks, 0, segment) + kPanelAlignment;
}

// Enough for 8192 tokens of the headline shape. Shorter segments leave multiprocessors idle.
constexpr size_t kWorkspaceBudget = size_t{192} << 20;

// The most chunks that fit the budget, or one.
int segment_capacity(const df_job &job) {
    const int items = kMaxBlockItems * std::max(current_device().multiprocessors / 4, 1);
    int chunks =
        std::clamp(std::min(chunk_count(job), items / team_count(job)), 1, kMaxSegmentChunks);
    while (chunks > 1 && segment_bytes(job, chunks) > kWorkspaceBudget) {
        chunks--;
    }
    return chunks;
}

bool is_aligned(df_tensor tensor) {
    return tensor.column_bytes == 2 && tensor.row_bytes <= UINT32_MAX &&
           (reinterpret_cast<uintptr_t>(tensor.data) | tensor.row_bytes) % 16 == 0;
}

// Prepare leaves multiprocessors free for the scan when both can run at once. With a multiple of
// the teams, a block keeps its convolution weights.
int prepare_blocks(const df_context *context, const df_job &job, int chunks, int scan_blocks) {
    const int all = current_device().multiprocessors;
    const bool overlaps = uses_warp_groups(context) &&
                          !(context->switches & DF_NO_DEPENDENT_LAUNCH) && 2 * scan_blocks <= all;
    int blocks = overlaps ? all - scan_blocks : all;
    if (blocks >= 4 * team_count(job)) {
        blocks -= blocks % team_count(job);
    }
    return std::min(blocks, chunks * team_count(job));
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
    // The largest batch must ask for as much as any other, though its segments are shorter.
    const int chunks = std::min(chunk_count(job), kMaxSegmentChunks);
    return std::max(std::min(segment_bytes(job, chunks), kWorkspaceBudget), segment_bytes(job, 1));
}

df_status run(const df_context *context, const df_job &job) {
    Segment segment = {};
    lay_out(job, segment_capacity(job), reinterpret_cast<uintptr_t>(context->workspace), segment);
    segment.teams = team_count(job);
    segment.keys_are_aligned = is_aligned(job.inputs[DF_Q]) && is_aligned(job.inputs[DF_K]);
    segment.values_are_aligned = job.value_size == kSize && is_aligned(job.inputs[DF_V]);
    segment.gates_are_aligned = job.value_size == kSize && is_aligned(job.z);
    segment.output_is_aligned = job.value_size == kSize && is_aligned(job.output);

    const int total = chunk_count(job);
    const int chunks = df_ceil_div(total, df_ceil_div(total, segment_capacity(job)));
    const int waves = 4;
    const int pieces =
        std::min({job.batch.sequences, chunks,
                  df_ceil_div(waves * current_device().multiprocessors, job.value_heads)});
    for (; segment.first_chunk < total; segment.first_chunk += chunks) {
        segment.chunks = std::min(chunks, total - segment.first_chunk);
        DF_TRY(
            launch_prepare(context, job, segment,
                           prepare_blocks(context, job, segment.chunks, pieces * job.value_heads)));
        DF_TRY(launch_scan(context, job, segment, pieces));
        if (may_have_tails(job)) {
            DF_TRY(launch_tails(context, job, segment, pieces));
        }
        std::swap(segment.carry_in, segment.carry_out);
    }
    return DF_OK;
}

} // namespace df::chunked
