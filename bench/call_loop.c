/* The C side of call_overhead.py: the same one-token call, in a loop. */
#include "deltafold.h"

enum { CONV, A_LOG, DT_BIAS, NORM, QKV, Z, A, B, STATE, HISTORY, Y, SLOTS, BOUNDS, WORKSPACE };

df_status call_loop(int calls, const df_gdn_shape *shape, void *const *data, size_t workspace_bytes,
                    bool on_gpu, int threads) {
    df_context context = {
        .backend = on_gpu ? DF_CUDA : DF_CPU,
        .workspace = data[WORKSPACE],
        .workspace_bytes = workspace_bytes,
        .threads = threads,
    };
    df_gdn_args args = {
        .weights = {.shape = *shape,
                    .conv_weight.data = data[CONV],
                    .a_log.data = data[A_LOG],
                    .dt_bias.data = data[DT_BIAS],
                    .norm_weight.data = data[NORM],
                    .gate = DF_GATE_SIGMOID},
        .batch = {.tokens = 1, .slots = data[SLOTS], .cu_seqlens = data[BOUNDS]},
        .io = {.qkv.data = data[QKV],
               .z.data = data[Z],
               .a.data = data[A],
               .b.data = data[B],
               .y.data = data[Y]},
        .states = {.data = data[STATE], .slots = 1},
        .histories = {.data = data[HISTORY], .slots = 1},
    };
    df_status status = DF_OK;
    for (int i = 0; i < calls && status == DF_OK; i++) {
        status = df_gdn(&context, &args);
    }
    return status;
}
