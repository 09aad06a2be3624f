/* The Metal kernels and their arguments: one table, for the source and for the C that launches it.
 *
 * A kernel's structs arrive as bytes in buffer 0. Metal reaches memory only through bound buffers,
 * so each pointer that the kernel may follow arrives as a buffer too, in the order listed here. */
#ifndef DF_METAL_KERNELS_H
#define DF_METAL_KERNELS_H

#include "gdn/slot_list.h"
#include "gpu/plan/compact_geometry.h"
#include "gpu/plan/ngram_geometry.h"
#include "gpu/plan/prefill_geometry.h"
#include "gpu/plan/residual_geometry.h"

/* X(parameter, field) */
#define DF_INDEX_BUFFERS(X)                                                                        \
    X(cu_seqlens, job.batch.cu_seqlens)                                                            \
    X(slots, job.batch.slots)                                                                      \
    X(fresh, job.batch.fresh)                                                                      \
    X(commit_counts, job.batch.commit_counts)                                                      \
    X(checkpoint_rows, job.batch.checkpoint_rows)                                                  \
    X(checkpoint_slots, job.batch.checkpoint_slots)
#define DF_BATCH_BUFFERS(X) DF_INDEX_BUFFERS(X) X(fault, job.fault)
#define DF_HISTORY_BUFFERS(X) X(histories, job.histories.rows.data)
#define DF_STATE_BUFFERS(X)                                                                        \
    X(states, job.states.data) X(pages, job.pages.data) X(accepted, job.pages.accepted)
#define DF_OUTPUT_BUFFERS(X) X(output, job.output.data) X(prepared, job.prepared)
#define DF_GATED_NORM_BUFFERS(X) X(z, job.z.data) X(norm_weight, job.weights.norm.data)
#define DF_INPUT_BUFFERS(X)                                                                        \
    X(q, job.inputs[DF_Q].data)                                                                    \
    X(k, job.inputs[DF_K].data)                                                                    \
    X(v, job.inputs[DF_V].data)                                                                    \
    X(a, job.inputs[DF_A].data)                                                                    \
    X(b, job.inputs[DF_B].data)                                                                    \
    X(conv_weight, job.weights.conv.data)                                                          \
    X(decay_weight, job.weights.decay.data)                                                        \
    X(dt_bias, job.weights.dt_bias.data)
#define DF_FEATURE_BUFFERS(X)                                                                      \
    X(feature_q, job.features[DF_Q].data)                                                          \
    X(feature_k, job.features[DF_K].data)                                                          \
    X(feature_v, job.features[DF_V].data)                                                          \
    X(feature_decay, job.features[DF_A].data)                                                      \
    X(feature_beta, job.features[DF_B].data)                                                       \
    X(live, more.call.live)

/* clang-format off */
#define DF_WINDOW_BUFFERS(X)                                                                       \
    DF_BATCH_BUFFERS(X) DF_INPUT_BUFFERS(X) DF_HISTORY_BUFFERS(X) DF_STATE_BUFFERS(X)              \
    DF_GATED_NORM_BUFFERS(X) DF_OUTPUT_BUFFERS(X) X(initial_states, job.states.initial)
#define DF_SCAN_BUFFERS(X)                                                                         \
    DF_BATCH_BUFFERS(X) DF_FEATURE_BUFFERS(X) X(states, job.states.data)                           \
    X(initial_states, job.states.initial) X(carry_in, more.carry_in) X(carry_out, more.carry_out)
#define DF_STAGES_BUFFERS(X)                                                                       \
    DF_BATCH_BUFFERS(X) DF_INPUT_BUFFERS(X) DF_HISTORY_BUFFERS(X) DF_FEATURE_BUFFERS(X)            \
    DF_GATED_NORM_BUFFERS(X) DF_OUTPUT_BUFFERS(X) X(o, job.o.data)
#define DF_COMPACT_BUFFERS(X) DF_WINDOW_BUFFERS(X)
#define DF_PAGE_STEP_BUFFERS(X)                                                                    \
    DF_BATCH_BUFFERS(X) DF_HISTORY_BUFFERS(X) DF_STATE_BUFFERS(X) X(sources, more.step.sources)    \
    X(admitted, more.step.admitted) X(prompt_slots, more.step.prompt_slots)                        \
    X(pool_checkpoints, more.step.pool_checkpoints) X(pool_states, more.step.states)               \
    X(pool_histories, more.step.histories)
#define DF_ON_SLOTS_BUFFERS(X)                                                                     \
    X(pages, job.pages) X(slots, job.slots) X(operands, job.operands) X(fault, job.fault)
/* NOLINTBEGIN(bugprone-macro-parentheses): `of` names a member */
#define DF_WRITE_BUFFERS(X, of)                                                                    \
    X(streams, of.r.data) X(norm_weight, of.norm.data)                                             \
    X(inject, of.inject.data) X(block, of.block.data) X(shared, of.shared.data)                    \
    X(shared_gate, of.shared_gate.data) X(expert_outputs, of.expert_outputs.data)                  \
    X(expert_weights, of.expert_weights.data) X(expert_rows, of.expert_rows) X(fault, of.fault)
/* NOLINTEND(bugprone-macro-parentheses) */
#define DF_NORM_BUFFERS(X) DF_WRITE_BUFFERS(X, job) X(xn, job.xn.data)
#define DF_NGRAM_BUFFERS(X)                                                                        \
    DF_WRITE_BUFFERS(X, job.residual) DF_INDEX_BUFFERS(X) DF_HISTORY_BUFFERS(X)                    \
    X(key, job.key.data) X(value, job.value.data) X(key_norm_weight, job.key_norm.data)            \
    X(conv_norm_weight, job.conv_norm.data) X(conv_weight, job.conv.data)                          \
    X(accepted, job.accepted) X(gates, job.gates) X(is_interior, job.is_interior)
#define DF_GATE_BUFFERS(X) X(gate, job.gate.data) X(xn, job.xn.data) X(mixed, job.mixed.data)

/* X(family, the type of `job`, the type of `more`) */
#define DF_METAL_FAMILIES(X)                                                                       \
    X(WINDOW,    df_job,          df_window_geometry)                                              \
    X(SCAN,      df_job,          df_scan_geometry)                                                \
    X(STAGES,    df_job,          df_stages_geometry)                                              \
    X(COMPACT,   df_job,          df_compact_geometry)                                             \
    X(PAGE_STEP, df_job,          df_step_geometry)                                                \
    X(ON_SLOTS,  df_slots_job,    int32_t)                                                         \
    X(NORM,      df_residual_job, df_norm_geometry)                                                \
    X(NGRAM,     df_ngram_job,    df_ngram_geometry)                                               \
    X(GATE,      df_residual_job, int32_t)

/* Threadgroup memory has its size in the source, because PyTorch cannot set one at dispatch. */
enum { DF_METAL_TOKEN_BYTES = 5120, DF_METAL_MOST_BYTES = 32768 };

/* X(name, family, variant, most threads, threadgroup bytes, body). A launch takes the first kernel
 * of its family and variant that has enough bytes. */
#define DF_METAL_KERNELS_WITH_MEMORY(X)                                                            \
    X(df_token_64,      WINDOW,   DF_TILING_64,       256, DF_METAL_TOKEN_BYTES, gdn_window<4, 2>) \
    X(df_token_128,     WINDOW,   DF_TILING_128,      256, DF_METAL_TOKEN_BYTES, gdn_window<8, 2>) \
    X(df_token_256,     WINDOW,   DF_TILING_256,      256, DF_METAL_TOKEN_BYTES, gdn_window<16, 1>)\
    X(df_window_64,     WINDOW,   DF_TILING_64,       256, DF_METAL_MOST_BYTES,  gdn_window<4, 2>) \
    X(df_window_128,    WINDOW,   DF_TILING_128,      256, DF_METAL_MOST_BYTES,  gdn_window<8, 2>) \
    X(df_window_256,    WINDOW,   DF_TILING_256,      256, DF_METAL_MOST_BYTES,  gdn_window<16, 1>)\
    X(df_scan_64_1,     SCAN,     DF_SCAN_64_1,       160, DF_METAL_MOST_BYTES,  gdn_scan<64, 1>)  \
    X(df_scan_64_2,     SCAN,     DF_SCAN_64_2,       160, DF_METAL_MOST_BYTES,  gdn_scan<64, 2>)  \
    X(df_scan_64_4,     SCAN,     DF_SCAN_64_4,       160, DF_METAL_MOST_BYTES,  gdn_scan<64, 4>)  \
    X(df_scan_96_3,     SCAN,     DF_SCAN_96_3,       160, DF_METAL_MOST_BYTES,  gdn_scan<96, 3>)  \
    X(df_scan_128_1,    SCAN,     DF_SCAN_128_1,      160, DF_METAL_MOST_BYTES,  gdn_scan<128, 1>) \
    X(df_scan_128_2,    SCAN,     DF_SCAN_128_2,      160, DF_METAL_MOST_BYTES,  gdn_scan<128, 2>) \
    X(df_scan_128_3,    SCAN,     DF_SCAN_128_3,      160, DF_METAL_MOST_BYTES,  gdn_scan<128, 3>) \
    X(df_scan_128_4,    SCAN,     DF_SCAN_128_4,      160, DF_METAL_MOST_BYTES,  gdn_scan<128, 4>) \
    X(df_scan_256_1,    SCAN,     DF_SCAN_256_1,      160, DF_METAL_MOST_BYTES,  gdn_scan<256, 1>) \
    X(df_scan_256_2,    SCAN,     DF_SCAN_256_2,      160, DF_METAL_MOST_BYTES,  gdn_scan<256, 2>) \
    X(df_compact,       COMPACT,  0,  256, DF_METAL_MOST_BYTES, compact_window<128, 4, 1, false>)  \
    X(df_compact_kda,   COMPACT,  2,  256, DF_METAL_MOST_BYTES, compact_window<128, 1, 1, false>)  \
    X(df_f32_step,      PAGE_STEP, 0, 256, 16, page_step<0>)                                       \
    X(df_compact_step,  PAGE_STEP, 1, 256, DF_METAL_MOST_BYTES, page_step<128>)                    \
    X(df_on_slots,      ON_SLOTS, 0,  512, DF_SLOTS_SHARED_BYTES, pages_on_slots)                  \
    X(df_ngram_gates_any,  NGRAM, DF_NGRAM_GATES,        512, 1024, ngram_gates<false>)            \
    X(df_ngram_gates_bf16, NGRAM, DF_NGRAM_TUNED_GATES,  512, 1024, ngram_gates<true>)             \
    X(df_ngram_token_bf16, NGRAM, DF_NGRAM_TUNED_DECODE, 512, 1024, ngram_decode)                  \
    X(df_norm_bf16,     NORM,     DF_NORM_BF16,       512, 256, norm<DF_NORM_BF16>)                \
    X(df_norm_f32,      NORM,     DF_NORM_F32,        512, 256, norm<DF_NORM_F32>)                 \
    X(df_norm_f16,      NORM,     DF_NORM_F16,        512, 256, norm<DF_NORM_F16>)                 \
    X(df_norm_any,      NORM,     DF_NORM_GENERAL,    512, 256, norm<DF_NORM_GENERAL>)

#define DF_METAL_KERNELS_WITHOUT_MEMORY(X)                                                         \
    X(df_heads_128, STAGES,    0, 128, 0, gdn_stages<4>)                                           \
    X(df_heads_256, STAGES,    1, 128, 0, gdn_stages<8>)                                           \
    X(df_ngram_any,  NGRAM, DF_NGRAM_CONVOLVE,       480, 0, ngram_convolution<false>)             \
    X(df_ngram_bf16, NGRAM, DF_NGRAM_TUNED_CONVOLVE, 288, 0, ngram_convolution<true>)              \
    X(df_gate_mean, GATE,      0, 128, 0, gate)
/* clang-format on */

#define DF_METAL_KERNELS(X) DF_METAL_KERNELS_WITH_MEMORY(X) DF_METAL_KERNELS_WITHOUT_MEMORY(X)

#define DF_DEFINE_ARGUMENTS(family, Job, More)                                                     \
    typedef struct df_##family##_arguments {                                                       \
        Job job;                                                                                   \
        More more;                                                                                 \
    } df_##family##_arguments;
DF_METAL_FAMILIES(DF_DEFINE_ARGUMENTS)

#endif
