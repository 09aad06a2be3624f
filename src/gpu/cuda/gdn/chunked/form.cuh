// The tuned form of the Hopper kernels, in the manner of gdn/form.h. Most of a short prompt's time
// goes to fetching instructions, and every jump over a rare case adds to that.
#pragma once

#include "gpu/cuda/gdn/chunked/records.cuh"
#include "gpu/gdn/form.h"

namespace df::chunked {

constexpr int kTunedParts = DF_TUNED_HEAD_SIZE / kHopperRows;

// Whether every state is written only after its sequence's last token.
DF_INLINE bool stops_only_at_ends(const df_job_batch &batch) {
    return batch.checkpoints == 0 && !batch.commit_counts && batch.commit_count == DF_COMMIT_WHOLE;
}

inline bool has_tuned_form(const df_job &job, const Segment &segment) {
    const bool has_usual_gates =
        job.per_channel ? segment.decay_vecs_are_aligned && job.inputs[DF_A].type == job.output.type
                        : job.weights.log_decay_bound == 0;
    return has_usual_gates && !segment.may_reflect && job.has_pre &&
           job.key_size == DF_TUNED_HEAD_SIZE && segment.parts == kTunedParts &&
           job.value_size == DF_TUNED_HEAD_SIZE && stops_only_at_ends(job.batch) &&
           job.weights.conv_is_aligned && job.weights.conv.type == job.output.type &&
           job.states.value_stride == DF_TUNED_HEAD_SIZE && segment.states_are_aligned &&
           segment.buffers_keys && segment.value_vecs_are_aligned &&
           segment.gate_vecs_are_aligned && segment.output_vecs_are_aligned;
}

template <class Element, bool kPerChannel = false>
DF_KERNEL_FN df_job tuned_job(const df_job &given) {
    constexpr int kForm = Element::kType == DF_TYPE_BF16 ? DF_FORM_BF16 : DF_FORM_F16;
    df_job job = job_in_form<kForm | (kPerChannel ? DF_FORM_PER_CHANNEL : 0)>(given);
    if constexpr (kPerChannel) {
        fix_packed(job.inputs[DF_A], kForm);
        fix_short_strides(job.inputs[DF_A]);
    }
    fix_packed(job.inputs[DF_V], kForm);
    fix_packed(job.weights.conv, kForm);
    fix_short_strides(job.inputs[DF_Q]);
    fix_short_strides(job.inputs[DF_V]);
    fix_short_strides(job.z);
    fix_short_strides(job.output);
    job.weights.conv_is_aligned = true;
    job.states.value_stride = DF_TUNED_HEAD_SIZE;
    job.states.key_stride = 1;
    job.batch.checkpoints = 0;
    job.batch.commit_counts = nullptr;
    job.batch.commit_count = DF_COMMIT_WHOLE;
    job.prepared = nullptr;
    return job;
}

DF_KERNEL_FN Segment tuned_segment(Segment segment) {
    segment.parts = kTunedParts;
    segment.may_reflect = false;
    segment.buffers_keys = segment.states_are_aligned = true;
    segment.value_vecs_are_aligned = segment.decay_vecs_are_aligned = true;
    segment.gate_vecs_are_aligned = segment.output_vecs_are_aligned = true;
    return segment;
}

} // namespace df::chunked
