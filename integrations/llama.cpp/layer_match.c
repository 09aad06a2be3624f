/* Recognises the layer by walking back from its last node. Names play no part. */
#include <ggml-impl.h>

#include "delta_op.h"
#include "layer.h"

static const float L2_NORM_EPS = 1e-6F;

/* Every step of a walk passes NULL on, so that only its end needs a check. */
static tensor *source(const tensor *node, int index) { return node ? node->src[index] : NULL; }

/* The node, if it computes `op` into memory of its own. */
static tensor *take(layer *self, tensor *node, enum ggml_op op) {
    if (!node || node->op != op || node->type != GGML_TYPE_F32 || node->view_src) {
        return NULL;
    }
    GGML_ASSERT(self->replaced_count < MOST_REPLACED_NODES);
    self->replaced[self->replaced_count++] = node;
    return node;
}

static tensor *take_unary(layer *self, tensor *node, enum ggml_unary_op op) {
    const bool matches = node && node->op == GGML_OP_UNARY && ggml_get_unary_op(node) == op;
    return matches ? take(self, node, GGML_OP_UNARY) : NULL;
}

/* The tensor whose first elements `view` shows in their order. */
static tensor *unshaped(tensor *view) {
    return view && is_packed(view, 0, ggml_nelements(view)) ? viewed(view) : NULL;
}

static bool is_close(float value, float expected) {
    return fabsf(value - expected) <= 1e-6F * expected;
}

static bool is_vector(const tensor *weight, int64_t size) {
    return weight && weight->ne[0] == size && is_packed(weight, 0, size);
}

/* y = rms_norm(o) * norm_weight * gate(z) */
static bool match_post(layer *self) {
    tensor *weighted = take(self, self->y->src[0], GGML_OP_MUL);
    tensor *normed = take(self, source(weighted, 0), GGML_OP_RMS_NORM);
    tensor *o = source(normed, 0);
    self->delta = take(self, unshaped(o), GGML_OP_GATED_DELTA_NET);
    if (!self->delta || !supports_delta_op(self->delta)) {
        return false;
    }
    self->sizes = sizes_of(self->delta);
    self->norm_weight = weighted->src[1];
    self->norm_eps = ggml_get_op_params_f32(normed, 0);

    tensor *silu = take_unary(self, self->y->src[1], GGML_UNARY_OP_SILU);
    tensor *gate = silu ? silu : take_unary(self, self->y->src[1], GGML_UNARY_OP_SIGMOID);
    self->gate = silu ? DF_GATE_SILU : DF_GATE_SIGMOID;
    self->z = source(gate, 0);
    return gate && ggml_are_same_shape(o, self->delta->src[2]) && ggml_are_same_shape(o, gate) &&
           ggml_is_contiguous(gate) && is_matrix(self->z, 2) && self->norm_eps > 0 &&
           is_vector(self->norm_weight, self->sizes.head_size);
}

/* log g = softplus(a + dt_bias) * -exp(A_log), beta = sigmoid(b) */
static bool match_gates(layer *self) {
    const delta_sizes sizes = self->sizes;
    tensor *log_decay = take(self, unshaped(self->delta->src[3]), GGML_OP_MUL);
    tensor *softplus = take_unary(self, source(log_decay, 0), GGML_UNARY_OP_SOFTPLUS);
    tensor *biased = take(self, source(softplus, 0), GGML_OP_ADD);
    self->beta = take_unary(self, unshaped(self->delta->src[4]), GGML_UNARY_OP_SIGMOID);
    if (!biased || !self->beta) {
        return false;
    }
    self->negative_exp_a_log = log_decay->src[1];
    self->a = biased->src[0];
    self->dt_bias = biased->src[1];
    self->b = self->beta->src[0];
    const int64_t gates = sizes.output / sizes.head_size;
    return is_vector(self->negative_exp_a_log, sizes.value_heads) &&
           is_vector(self->dt_bias, sizes.value_heads) && self->a->ne[0] == sizes.value_heads &&
           is_matrix(self->a, 1) && ggml_nelements(self->a) == gates &&
           ggml_nelements(self->b) == gates && self->b->ne[2] == sizes.length &&
           self->b->ne[3] == sizes.sequences;
}

/* Qwen3-Next repeats each key head in place before the delta rule: the grouped head order. */
static tensor *before_repeat(layer *self, tensor *heads) {
    tensor *repeat = take(self, unshaped(heads), GGML_OP_REPEAT);
    if (!repeat) {
        return NULL;
    }
    tensor *once = repeat->src[0];
    const bool repeats_heads = once->ne[0] == self->sizes.head_size && once->ne[1] == 1 &&
                               repeat->ne[0] == once->ne[0] && repeat->ne[2] == once->ne[2] &&
                               repeat->ne[3] == once->ne[3] &&
                               repeat->ne[1] * repeat->ne[2] == self->sizes.value_heads;
    return repeats_heads ? unshaped(once) : NULL;
}

/* x / sqrt(sum x^2 + eps), which llama.cpp spells as a scaled RMS norm. */
static tensor *before_l2_norm(layer *self, tensor *result) {
    const float size = (float)self->sizes.head_size;
    tensor *scaled = take(self, result, GGML_OP_SCALE);
    tensor *normed = take(self, source(scaled, 0), GGML_OP_RMS_NORM);
    const bool matches = normed && is_close(ggml_get_op_params_f32(scaled, 0), 1 / sqrtf(size)) &&
                         ggml_get_op_params_f32(scaled, 1) == 0 &&
                         is_close(ggml_get_op_params_f32(normed, 0), L2_NORM_EPS / size);
    return matches ? normed->src[0] : NULL;
}

static bool is_part(const layer *self, tensor *part, const tensor *whole, int64_t first_head,
                    int64_t heads) {
    const delta_sizes sizes = self->sizes;
    const layout expected = {first_head * sizes.head_size,
                             {sizes.head_size, heads, sizes.length, sizes.sequences},
                             {1, sizes.head_size, self->channels, self->channels * sizes.length}};
    return viewed(part) == whole && has_layout(part, expected);
}

/* q | k | v = silu(conv(concat(history, qkv))), then the L2 norms */
static bool match_pre(layer *self) {
    tensor *q = self->delta->src[0];
    tensor *k = self->delta->src[1];
    tensor *v = self->delta->src[2];
    self->head_order = viewed(q)->op == GGML_OP_REPEAT ? DF_HEADS_GROUPED : DF_HEADS_TILED;
    if (self->head_order == DF_HEADS_GROUPED) {
        q = before_repeat(self, q);
        k = before_repeat(self, k);
    }
    q = before_l2_norm(self, q);
    k = before_l2_norm(self, k);
    tensor *features = take_unary(self, viewed(v), GGML_UNARY_OP_SILU);
    tensor *conv = take(self, source(features, 0), GGML_OP_SSM_CONV);
    self->conv_input = take(self, source(conv, 0), GGML_OP_CONCAT);
    if (!q || !k || !self->conv_input || ggml_get_op_params_i32(self->conv_input, 0) != 0) {
        return false;
    }
    const int64_t key_heads = self->sizes.key_heads = q->ne[1];
    const delta_sizes sizes = self->sizes;
    self->channels = (2 * key_heads + sizes.value_heads) * sizes.head_size;
    self->conv_weight = conv->src[1];
    self->qkv = self->conv_input->src[1];
    const int64_t row = stride_of(self->qkv, 0);
    const layout transposed = {offset_of(self->qkv),
                               {sizes.length, self->channels, sizes.sequences, 1},
                               {row, 1, row * sizes.length}};
    return is_part(self, q, features, 0, key_heads) &&
           is_part(self, k, features, key_heads, key_heads) &&
           is_part(self, v, features, 2 * key_heads, sizes.value_heads) &&
           is_packed(self->conv_weight, 0, (HISTORY_ROWS + 1) * self->channels) &&
           self->conv_input->src[0]->ne[0] == HISTORY_ROWS && has_layout(self->qkv, transposed) &&
           row >= self->channels;
}

static bool match_read(layer *self, tensor *result, int64_t row_size, cache_read *read) {
    read->rows = take(self, unshaped(result), GGML_OP_GET_ROWS);
    read->cache = unshaped(source(read->rows, 0));
    read->sources = source(read->rows, 1);
    return read->cache && read->cache->op == GGML_OP_NONE && read->cache->ne[0] == row_size &&
           read->rows->ne[0] == row_size && ggml_is_vector(read->sources) &&
           ggml_is_contiguous(read->sources);
}

bool match_layer(tensor *y, layer *found) {
    if (y->op != GGML_OP_MUL || y->view_src) {
        return false;
    }
    *found = (layer){.y = y};
    return match_post(found) && match_gates(found) && match_pre(found) &&
           match_read(found, found->delta->src[5], found->sizes.state, &found->states) &&
           match_read(found, found->conv_input->src[0], HISTORY_ROWS * found->channels,
                      &found->histories);
}
