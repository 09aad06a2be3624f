/* Finds the nodes that store a layer's caches, which y does not lead back to, and checks that the
 * rest of the graph cannot tell if the layer is computed in one step. */
#include <ggml-impl.h>

#include "layer.h"

/* Each cache has one store of new contents and one of the rows that only move. */
typedef struct stores {
    tensor *states, *moved_states;
    tensor *histories, *moved_histories;
} stores;

static bool is_replaced(const layer *self, const tensor *node) {
    for (int i = 0; i < self->replaced_count; i++) {
        if (self->replaced[i] == node) {
            return true;
        }
    }
    return false;
}

static bool touches_layer(const layer *self, const tensor *node) {
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        const tensor *source = viewed(node->src[i]);
        if (source && (source == self->states.cache || source == self->histories.cache ||
                       is_replaced(self, source))) {
            return true;
        }
    }
    return false;
}

/* Which of the four stores `node` is, or NULL. */
static tensor **role_of(const layer *self, const tensor *node, stores *found) {
    const tensor *from = viewed(node->src[0]);
    const bool copies = node->op == GGML_OP_CPY;
    if (node->view_src == self->states.cache && copies && from == self->delta) {
        return &found->states;
    }
    if (node->view_src == self->states.cache && copies && from == self->states.rows) {
        return &found->moved_states;
    }
    if (node->view_src == self->histories.cache && copies && from == self->histories.rows) {
        return &found->moved_histories;
    }
    if (node->view_src == self->histories.cache && from == self->conv_input) {
        return &found->histories;
    }
    return NULL;
}

/* A split shares its table of tensors with the whole graph. */
static bool find_stores(const layer *self, const struct ggml_cgraph *graph, stores *found) {
    const struct ggml_hash_set *table = &graph->visited_hash_set;
    for (size_t i = 0; i < table->size; i++) {
        tensor *node = ggml_bitset_get(table->used, i) ? table->keys[i] : NULL;
        if (!node || node == self->y) {
            continue;
        }
        const bool is_inner = is_replaced(self, viewed(node));
        if (is_inner && (node->flags & GGML_TENSOR_FLAG_OUTPUT)) {
            return false;
        }
        /* llama.cpp zeroes the cell that new sequences start from before it gathers. */
        const bool clears_cell =
            node->op == GGML_OP_FILL && !is_replaced(self, viewed(node->src[0]));
        if (is_inner || is_view(node) || clears_cell || !touches_layer(self, node)) {
            continue;
        }
        tensor **role = role_of(self, node, found);
        if (!role || *role) {
            return false;
        }
        *role = node;
    }
    return found->states && found->moved_states && found->histories && found->moved_histories;
}

typedef struct cells {
    int64_t first, snapshot_stride;
} cells;

static bool stores_states(const layer *self, const tensor *store, cells to) {
    const delta_sizes sizes = self->sizes;
    const layout target = {to.first * sizes.state,
                           {sizes.state, sizes.sequences, sizes.snapshots, 1},
                           {1, sizes.state, to.snapshot_stride * sizes.state}};
    return is_packed(store->src[0], sizes.output, ggml_nelements(store)) &&
           has_layout(store, target);
}

static bool stores_moved_rows(const layer *self, const tensor *store, const cache_read *read,
                              cells to) {
    const int64_t row = read->cache->ne[0];
    const int64_t used = self->sizes.sequences * row;
    const int64_t moved = ggml_nelements(read->rows) - used;
    return is_packed(store->src[0], used, moved) && is_packed(store, to.first * row + used, moved);
}

/* The last `count` of n - 1, ..., 1, 0, which llama.cpp casts from a scaled range. */
static bool counts_down(tensor *indices, int64_t count) {
    const tensor *cast = viewed(indices);
    if (cast->op != GGML_OP_CPY || cast->src[0]->op != GGML_OP_SCALE) {
        return false;
    }
    const tensor *scaled = cast->src[0];
    const tensor *range = scaled->src[0];
    const int64_t n = range->ne[0];
    return range->op == GGML_OP_ARANGE && ggml_get_op_params_f32(range, 0) == 0 &&
           ggml_get_op_params_f32(range, 2) == 1 && ggml_get_op_params_f32(scaled, 0) == -1 &&
           ggml_get_op_params_f32(scaled, 1) == (float)(n - 1) &&
           ggml_nelements(indices) == count && indices->view_offs == (n - count) * cast->nb[0];
}

static bool stores_histories(const layer *self, const tensor *store, cells to) {
    const delta_sizes sizes = self->sizes;
    const int64_t row = HISTORY_ROWS * self->channels;
    const int64_t columns = HISTORY_ROWS + sizes.length;
    if (store->op == GGML_OP_CPY) {
        const layout last = {sizes.length,
                             {HISTORY_ROWS, self->channels, sizes.sequences, 1},
                             {1, columns, columns * self->channels}};
        return sizes.snapshots == 1 && has_layout(store->src[0], last) &&
               is_packed(store, to.first * row, sizes.sequences * row);
    }
    const layout windows = {sizes.length - (sizes.snapshots - 1),
                            {HISTORY_ROWS, sizes.snapshots, self->channels, sizes.sequences},
                            {1, 1, columns, columns * self->channels}};
    const layout target = {to.first * row,
                           {HISTORY_ROWS, store->ne[1], self->channels, sizes.sequences},
                           {1, to.snapshot_stride * row, HISTORY_ROWS, row}};
    return store->op == GGML_OP_SET_ROWS && has_layout(store->src[0], windows) &&
           has_layout(store, target) && counts_down(store->src[1], sizes.snapshots);
}

static bool stores_as_deltafold(const layer *self, const stores *found) {
    const cells to = {offset_of(found->states) / self->sizes.state,
                      stride_of(found->states, 2) / self->sizes.state};
    return stores_states(self, found->states, to) && stores_histories(self, found->histories, to) &&
           stores_moved_rows(self, found->moved_states, &self->states, to) &&
           stores_moved_rows(self, found->moved_histories, &self->histories, to);
}

static void switch_off(tensor *node) { node->flags &= ~GGML_TENSOR_FLAG_COMPUTE; }

void claim_layer(tensor *y, const struct ggml_cgraph *graph,
                 const struct ggml_backend_graph_optimize_params *scheduler) {
    layer self;
    stores found = {0};
    if (!(y->flags & GGML_TENSOR_FLAG_COMPUTE) || !match_layer(y, &self) ||
        !find_stores(&self, graph, &found) || !stores_as_deltafold(&self, &found)) {
        return;
    }
    for (int i = 0; i < self.replaced_count; i++) {
        switch_off(self.replaced[i]);
    }
    switch_off(found.states);
    switch_off(found.moved_states);
    switch_off(found.histories);
    switch_off(found.moved_histories);
    y->extra = found.states;

    /* The inputs; the weights, which may be the scheduler's copies; and three replaced nodes whose
     * memory run_layer borrows. */
    tensor *kept[] = {self.qkv,
                      self.z,
                      self.a,
                      self.b,
                      self.states.sources,
                      self.histories.sources,
                      self.conv_weight,
                      self.dt_bias,
                      self.negative_exp_a_log,
                      self.norm_weight,
                      self.beta,
                      self.states.rows,
                      self.histories.rows};
    for (size_t i = 0; i < sizeof kept / sizeof(tensor *); i++) {
        scheduler->add_alloc_dep(scheduler->user_data, viewed(kept[i]), y);
    }
}
