/* llama.cpp's whole GDN layer as one call, in place on its recurrent caches.
 *
 * The layer's nodes are spread between matrix products that the CPU backend runs, so they never
 * come to this backend in one piece. It takes only the last one, y = normed * gate(z). While the
 * scheduler optimises the graph, it switches the others off and keeps their inputs allocated. When
 * y's turn comes, it computes the layer from those inputs. */
#ifndef GGML_DELTAFOLD_LAYER_H
#define GGML_DELTAFOLD_LAYER_H

#include <ggml-backend-impl.h>

#include "runner.h"

enum { HISTORY_ROWS = 3, MOST_REPLACED_NODES = 32 };

/* llama.cpp reads a cache by gathering rows of it, and stores them to consecutive cells. The
 * batch's sequences come first; any further rows only move. */
typedef struct cache_read {
    tensor *cache;   /* [cells][row] */
    tensor *sources; /* the cell of each row */
    tensor *rows;    /* the node that gathers them */
} cache_read;

typedef struct layer {
    delta_sizes sizes;
    int64_t channels;
    df_head_order head_order;
    df_gate gate;
    float norm_eps;
    tensor *conv_weight, *dt_bias, *negative_exp_a_log, *norm_weight;
    tensor *qkv; /* transposed */
    tensor *z, *a, *b;
    cache_read states, histories;
    tensor *conv_input, *beta, *delta, *y;

    tensor *replaced[MOST_REPLACED_NODES];
    int replaced_count;
} layer;

/* Whether y and the nodes that it comes from are a layer that df_gdn computes. */
bool match_layer(tensor *y, layer *found);

/* If y ends a layer whose inner results nothing else in the graph needs, takes that layer over. */
void claim_layer(tensor *y, const struct ggml_cgraph *graph,
                 const struct ggml_backend_graph_optimize_params *scheduler);

/* The node that would have stored the states of y's layer, or NULL if it was not taken over. */
static inline const tensor *claimed_state_store(const tensor *y) { return y->extra; }

enum ggml_status run_layer(runner *self, tensor *y);

#endif
