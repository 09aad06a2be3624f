// Tuned forms of the kernels. A form is the same source, compiled with the fields that it fixes
// overwritten by constants, so strides, types and bounds fold away. gdn_plan.c picks a form only
// for a job that has those values already.
#pragma once

#include "gpu/gdn_geometry.h"

namespace df {

DF_KERNEL_FN void fix_type(DF_LOCAL df_tensor &tensor, bool is_f32) {
    tensor.type = is_f32 ? DF_TYPE_F32 : tensor.type == DF_TYPE_F16 ? DF_TYPE_F16 : DF_TYPE_BF16;
}

DF_KERNEL_FN void fix_packed(DF_LOCAL df_tensor &tensor, bool is_f32) {
    fix_type(tensor, is_f32);
    tensor.column_bytes = is_f32 ? 4 : 2;
}

template <int FORM> DF_KERNEL_FN df_job job_in_form(df_job job) {
    if (FORM == DF_FORM_ANY) {
        return job;
    }
    const bool is_f32 = (FORM & DF_FORM_F32) != 0;
    job.key_size = job.value_size = DF_TUNED_HEAD_SIZE;
    job.has_pre = job.has_post = (FORM & DF_FORM_DELTA) == 0;
    if (job.has_pre) {
        job.normalize_qk = job.makes_decay = job.makes_beta = true;
        job.states.initial = job.states.data;
    } else {
        fix_packed(job.inputs[DF_K], is_f32);
        fix_packed(job.inputs[DF_V], is_f32);
        job.prepared = nullptr;
    }
    fix_packed(job.inputs[DF_Q], is_f32);
    fix_packed(job.z, is_f32);
    fix_packed(job.output, is_f32);
    fix_packed(job.o, true);
    DF_UNROLL
    for (int input = 0; input < DF_INPUTS; input++) {
        fix_packed(job.features[input], true);
    }
    job.journal.verifies = (FORM & DF_FORM_VERIFY) != 0;
    if (job.journal.verifies) {
        fix_packed(job.histories.rows, true);
        job.states.key_stride = 1;
        job.states.value_stride = DF_TUNED_HEAD_SIZE;
        job.batch.commit_counts = nullptr;
        job.batch.fresh = nullptr;
        job.batch.commit_count = job.batch.checkpoints = 0;
    }
    return job;
}

// Blocks have part of one head in the thin tiling, and whole heads otherwise. A tuned window has no
// checkpoints and, unless it verifies, no cache.
template <int CHUNKS, int ROWS, int FORM>
DF_KERNEL_FN void fix_window(DF_LOCAL df_job &job, DF_LOCAL df_window_geometry &geometry) {
    if (ROWS == 1 && CHUNKS == 8) {
        geometry.members = 1;
        geometry.split_bits = geometry.split_bits == 2 ? 2 : 1;
    } else {
        geometry.split_bits = 0;
    }
    geometry.block_rows = job.value_size >> geometry.split_bits;
    if (FORM == DF_FORM_ANY) {
        return;
    }
    job.batch.checkpoints = 0;
    if (job.journal.verifies) {
        geometry.moves_history = false;
        geometry.states_are_aligned = geometry.states_are_packed = geometry.has_bulk_rows = true;
    } else {
        job.journal.cursors = nullptr;
        job.histories.ring_rows = DF_HISTORY_ROWS;
        fix_type(job.histories.rows, (FORM & DF_FORM_F32) != 0);
    }
}

} // namespace df
