/* What the plans of the window and the prompt kernels share. */
#ifndef DF_GDN_PLAN_COMMON_H
#define DF_GDN_PLAN_COMMON_H

#include "gdn_job.h"
#include "gpu/gdn_plan.h"

enum { PROMPT_THREADS = DF_PROMPT_WARPS * DF_WARP };

/* Longer sequences go to the prompt kernels, which cannot verify. */
int32_t df_gpu_longest_window(const df_gpu *gpu, const df_job *job);

static inline bool is_quad_aligned(const df_job_states *states) {
    return (uintptr_t)states->data % 16 == 0 &&
           (states->slot_stride | states->head_stride) % 4 == 0;
}

static inline bool states_are_aligned(const df_job_states *states) {
    return is_quad_aligned(states) && states->key_stride == 1 && states->value_stride % 4 == 0;
}

/* Each head is one aligned range, in either layout. */
static inline bool states_are_packed(const df_job *job) {
    const df_job_states *states = &job->states;
    return is_quad_aligned(states) &&
           (states->key_stride == 1 ? states->value_stride == job->key_size
                                    : states->key_stride == job->value_size);
}

static inline bool is_packed_as(df_tensor tensor, int32_t bytes) {
    return !tensor.data || (df_type_bytes(tensor.type) == bytes && tensor.column_bytes == bytes);
}

/* Tensors that the job lacks fit any form, so a stage alone can have a tuned one. */
static inline int32_t form_of(const df_job *job) {
    const int32_t bytes = df_type_bytes(job->has_pre ? job->inputs[DF_Q].type : job->output.type);
    bool fits = (job->has_pre || job->has_post) && job->key_size == DF_TUNED_HEAD_SIZE &&
                job->value_size == DF_TUNED_HEAD_SIZE && is_packed_as(job->inputs[DF_Q], bytes) &&
                is_packed_as(job->z, bytes) && is_packed_as(job->output, bytes) &&
                is_packed_as(job->o, 4);
    for (int32_t input = 0; input < DF_INPUTS; input++) {
        fits &= is_packed_as(job->features[input], 4);
    }
    return !fits ? DF_FORM_ANY : bytes == 4 ? DF_FORM_F32 : DF_FORM_16_BIT;
}

static inline df_status enqueue(const df_gpu *gpu, df_gdn_launch launch) {
    return gpu->launch(gpu->context, &launch);
}

/* Enough shared memory to keep other blocks off a multiprocessor. A grid that starts early needs
 * this to spread out: its blocks would crowd onto the first multiprocessors to come free. */
static inline int32_t without_company(const df_gpu *gpu, int32_t shared_bytes) {
    return df_max(shared_bytes, gpu->shared_bytes / 2 + 1024);
}

#endif
