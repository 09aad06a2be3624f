// Cuts a batch into segments that fit the workspace, and launches the kernels on each.
#include "gpu/cuda/gdn/chunked/kernels.cuh"

#include <algorithm>

#include "gpu/cuda/gdn/chunked/chunked.cuh"
#include "gpu/cuda/gdn/chunked/shares.cuh"
#include "gpu/plan/common.h"

namespace df::chunked {

namespace {

// Its clusters must fit, or else the portable scan runs.
bool has_hopper_scan(const df_context *context, const df_job &job) {
    return uses_hopper_kernels(context) &&
           df_ceil_div(job.value_size, kHopperRows) <= largest_cluster(context);
}

bool covers_shape(const df_context *context, const df_job &job) {
    const bool fits_portable_scan =
        job.key_size <= kPortableColumns && job.value_size <= kPortableRows;
    const bool has_scan = job.per_channel
                              ? job.key_size <= kChannelColumns && has_hopper_scan(context, job)
                              : fits_portable_scan || has_hopper_scan(context, job);
    return !context->exact && job.batch.max_length > kLongestWindow && has_scan;
}

// What all of a job's segments have in common.
Segment shape_segment(const df_context *context, const df_job &job) {
    Segment segment = {};
    segment.teams = team_count(job);
    // With a multiple of the teams, a block keeps its convolution weights from item to item.
    segment.block_multiple = job.per_channel ? 1 : segment.teams;
    segment.key_columns = kPortableColumns;
    segment.parts = 1;
    segment.may_reflect = job.weights.beta_scale > 1;
    segment.is_hopper = has_hopper_scan(context, job);
    if (segment.is_hopper) {
        segment.key_columns = job.per_channel ? kChannelColumns : padded_key_size(&job);
        segment.parts = df_ceil_div(job.value_size, kHopperRows);
    }
    return segment;
}

int most_prompts(const df_job_batch &batch) {
    return std::min(batch.end_live - batch.first_live, batch.tokens / (kLongestWindow + 1));
}

// With cu_seqlens, a bound.
int chunk_count(const df_job_batch &batch) {
    const int64_t unused = int64_t{most_prompts(batch)} * (kChunk - 1);
    return static_cast<int>(std::min(int64_t{most_prompts(batch)} * chunks_of(batch.max_length),
                                     (batch.tokens + unused) / kChunk));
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
    const size_t carried = chunk_count(job.batch) > chunks ? slot_floats : 0;
    const size_t items = static_cast<size_t>(chunks) * segment.teams;
    take(segment.keys,
         items * segment.key_columns * sizeof(KeyRecord<kPanelColumns>) / kPanelColumns);
    take(segment.heads, static_cast<size_t>(chunks) * job.value_heads);
    take(segment.remainders,
         segment.may_reflect ? static_cast<size_t>(chunks) * job.value_heads : 0);
    take(segment.decayed, job.per_channel ? items : 0);
    take(segment.stops, job.per_channel && !stops_only_at_ends(job.batch) ? items : 0);
    take(segment.ready, items);
    take(segment.schedule, 1);
    take(segment.pieces, chunks);
    take(segment.span_starts, segment.has_scouts ? span_count(chunks) * slot_floats : 0);
    take(segment.scouted_spans, segment.has_scouts ? job.value_heads * segment.parts : 0);
    take(segment.carry_in, carried);
    take(segment.carry_out, carried);
    return start;
}

size_t segment_bytes(const df_job &job, Segment segment, int chunks) {
    return lay_out(job, chunks, 0, segment) + kPanelAlignment;
}

int most_chunks(const Segment &segment) {
    return segment.has_scouts ? kMaxScoutedChunks : kMaxSegmentChunks;
}

// The most chunks that fit the budget, or one.
int segment_capacity(const df_job &job, const Segment &segment) {
    int chunks =
        std::clamp(std::min(chunk_count(job.batch), most_items(job, segment) / segment.teams), 1,
                   most_chunks(segment));
    while (chunks > 1 && segment_bytes(job, segment, chunks) > kChunkedWorkspaceBytes) {
        chunks--;
    }
    return chunks;
}

bool is_aligned(df_tensor tensor, int bytes) {
    return tensor.column_bytes == df_type_bytes(tensor.type) && tensor.row_bytes <= UINT32_MAX &&
           (reinterpret_cast<uintptr_t>(tensor.data) | tensor.row_bytes) % bytes == 0;
}

void note_alignments(const df_job &job, Segment &segment) {
    segment.buffers_keys =
        segment.is_hopper && is_aligned(job.inputs[DF_Q], 16) && is_aligned(job.inputs[DF_K], 16);
    segment.keys_are_aligned = is_aligned(job.inputs[DF_Q], 8) && is_aligned(job.inputs[DF_K], 8);
    segment.values_are_aligned = is_aligned(job.inputs[DF_V], 8);
    segment.value_vecs_are_aligned = is_aligned(job.inputs[DF_V], 16);
    segment.gate_vecs_are_aligned = is_aligned(job.z, 16);
    segment.output_vecs_are_aligned = is_aligned(job.output, 16);
    segment.decay_vecs_are_aligned = is_aligned(job.inputs[DF_A], 16);
    segment.states_are_aligned = states_are_aligned(&job.states);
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
    // A size query does not know the call's stops, its gates, or how many prompts it has.
    df_job any = job;
    any.batch.checkpoints = 1;
    Segment segment = shape_segment(context, any);
    segment.has_scouts = pays_to_scout(context, any, segment, chunk_count(any.batch));
    segment.may_reflect = true;
    // The largest batch must ask for as much as any other, though its segments are shorter.
    const int chunks = std::min(chunk_count(any.batch), most_chunks(segment));
    return std::max(std::min(segment_bytes(any, segment, chunks), kChunkedWorkspaceBytes),
                    segment_bytes(any, segment, segment_capacity(any, segment)));
}

df_status run(const df_context *context, const df_job &job) {
    Segment segment = shape_segment(context, job);
    segment.has_scouts = most_prompts(job.batch) == 1 && !segment.may_reflect &&
                         pays_to_scout(context, job, segment, chunk_count(job.batch));
    const int capacity = segment_capacity(job, segment);
    lay_out(job, capacity, reinterpret_cast<uintptr_t>(context->workspace), segment);
    note_alignments(job, segment);

    const int total = chunk_count(job.batch);
    const int chunks = df_ceil_div(total, df_ceil_div(total, capacity));
    segment.most_pieces = std::min(most_prompts(job.batch), chunks);
    if (segment.has_scouts) {
        share_out_beside_scouts(job, segment);
    } else {
        share_out(context, job, segment);
    }
    for (; segment.first_chunk < total; segment.first_chunk += chunks) {
        segment.chunks = std::min(chunks, total - segment.first_chunk);
        segment.follows_windows = job.batch.cu_seqlens && segment.first_chunk == 0;
        if (segment.first_chunk + chunks >= total) {
            segment.carry_out = nullptr; // only a bad cu_seqlens has more chunks than were counted
        }
        DF_TRY(launch_prepare(context, job, segment));
        if (segment.has_scouts) {
            DF_TRY(launch_scouts(context, job, segment));
        }
        DF_TRY(launch_scan(context, job, segment));
        std::swap(segment.carry_in, segment.carry_out);
    }
    return DF_OK;
}

} // namespace df::chunked
