/* Runs one token whose result is known in closed form. It is also valid C++. */
#include <deltafold.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIZE = 16, CHANNELS = 3 * SIZE };

static float ones[CHANNELS * 4], zeros[SIZE];
static float state[SIZE * SIZE], history[3 * CHANNELS], y[SIZE];
static df_context context;
static df_gdn_args args;

static bool is_near(float value, float expected) {
    return value > expected - 1e-5F && value < expected + 1e-5F;
}

static df_status run_one_token(void) {
    for (int i = 0; i < CHANNELS * 4; i++) {
        ones[i] = 1;
    }
    df_gdn_weights *weights = &args.weights;
    weights->shape.key_heads = weights->shape.value_heads = 1;
    weights->shape.key_size = weights->shape.value_size = SIZE;
    weights->conv_weight.data = weights->norm_weight.data = ones;
    weights->a_log.data = weights->dt_bias.data = zeros;
    weights->gate = DF_GATE_SIGMOID;
    args.batch.tokens = 1;
    args.io.qkv.data = ones;
    args.io.z.data = args.io.a.data = args.io.b.data = zeros;
    args.io.y.data = y;
    args.states.data = state;
    args.histories.data = history;
    args.states.slots = args.histories.slots = 1;

    df_status status = df_gdn_workspace(&context, &weights->shape, NULL, &context.workspace_bytes);
    if (status == DF_OK) {
        context.workspace = malloc(context.workspace_bytes);
        status = df_gdn(&context, &args);
        free(context.workspace);
    }
    return status;
}

int main(void) {
    /* Asking for a GPU that is not there must leave the CPU usable. */
    const df_status cuda = df_backend_check(DF_CUDA);
    if ((cuda != DF_OK && cuda != DF_UNAVAILABLE) || run_one_token() != DF_OK) {
        fprintf(stderr, "%s\n", df_last_error());
        return 1;
    }
    printf("deltafold %s, %d GPU kernels, CUDA %s, state %f, y %f\n", df_version(),
           df_cuda_kernel_count(), cuda == DF_OK ? "runs" : "unavailable", state[0], y[0]);
    /* S = beta v k = 1/2 silu(1) 1/4, o = S, and y = 1/2 o / sqrt(o^2 + 1e-6). */
    return is_near(state[0], 0.091382F) && is_near(y[0], 0.499970F) ? 0 : 1;
}
