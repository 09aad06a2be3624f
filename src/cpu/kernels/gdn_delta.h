/* The delta rule on a few rows of one head's state, in two arrangements with the same bits.
 *
 * By rows, lanes run along K. It works on a [V][K] state where it lies, but adds across lanes for
 * every token: best for one or two tokens, which are bound by memory.
 * By columns, lanes run along V, in a panel copied out of the state. Every operation is then a
 * multiply or FMA that the formula needs: best for more tokens, which are bound by those. */
#ifndef DF_GDN_DELTA_H
#define DF_GDN_DELTA_H

#include "cpu/gdn_kernels.h"
#include "cpu/kernels/prefetch.h"
#include "cpu/simd/simd.h"
#include "gdn_maths.h"

enum {
    TUNED_KEY_SIZE = 128,
    PANEL_VECTORS = VF_REGISTERS >= 32 ? 2 : 1,
    PANEL_ROWS = PANEL_VECTORS * VF_LANES,
    ROWS_AT_ONCE = VF_REGISTERS >= 32 ? 4 : 2,
    /* Calls of prefetch_step */
    ROW_STEPS_A_TOKEN = 2 * VF_LANES / ROWS_AT_ONCE,
    SWEEP_STEPS = 4,
};

/* One head's tile of tokens. */
typedef struct head_tile {
    int64_t key_size, value_size;
    const float *q, *k; /* [tokens][K] */
    float *v;           /* [tokens][V]; becomes delta */
    float *o;           /* [tokens][V] */
    float decay[DF_TILE_TOKENS], beta[DF_TILE_TOKENS];
    prefetcher ahead;
} head_tile;

/* Turns v into delta for 16 rows of token t. */
DF_INLINE vf take_delta(head_tile *tile, int32_t t, int32_t row, vf state_dot_k) {
    float *v = tile->v + t * tile->value_size + row;
    const vf delta =
        gdn_delta(vf_splat(tile->beta[t]), vf_load(v), vf_splat(tile->decay[t]), state_dot_k);
    vf_store(v, delta);
    return delta;
}

/* ---- By rows ---- */

typedef struct state_rows {
    float *data;
    int64_t stride;
} state_rows;

DF_INLINE void step_rows_of(const int64_t key_size, head_tile *tile, int32_t t, int32_t row,
                            state_rows from, state_rows to) {
    const float *k = tile->k + t * key_size;
    const float *q = tile->q + t * key_size;
    vf partials[VF_LANES];
    for (int32_t first = 0; first < VF_LANES; first += ROWS_AT_ONCE) {
        prefetch_step(&tile->ahead);
        vf sums[ROWS_AT_ONCE] = {0};
        for (int32_t c = 0; c < key_size; c += VF_LANES) {
            const vf key = vf_load(k + c);
            for (int32_t r = 0; r < ROWS_AT_ONCE; r++) {
                sums[r] = vf_fma(vf_load(from.data + (first + r) * from.stride + c), key, sums[r]);
            }
        }
        for (int32_t r = 0; r < ROWS_AT_ONCE; r++) {
            partials[first + r] = sums[r];
        }
    }
    take_delta(tile, t, row, vf_sum_each(partials));
    const float *deltas = tile->v + t * tile->value_size + row;
    const vf decay = vf_splat(tile->decay[t]);
    for (int32_t first = 0; first < VF_LANES; first += ROWS_AT_ONCE) {
        prefetch_step(&tile->ahead);
        vf sums[ROWS_AT_ONCE] = {0};
        vf delta[ROWS_AT_ONCE];
        for (int32_t r = 0; r < ROWS_AT_ONCE; r++) {
            delta[r] = vf_splat(deltas[first + r]);
        }
        for (int32_t c = 0; c < key_size; c += VF_LANES) {
            const vf key = vf_load(k + c);
            const vf query = vf_load(q + c);
            for (int32_t r = 0; r < ROWS_AT_ONCE; r++) {
                const vf before = vf_load(from.data + (first + r) * from.stride + c);
                const vf after = gdn_update(before, decay, delta[r], key);
                vf_store(to.data + (first + r) * to.stride + c, after);
                sums[r] = vf_fma(after, query, sums[r]);
            }
        }
        for (int32_t r = 0; r < ROWS_AT_ONCE; r++) {
            partials[first + r] = sums[r];
        }
    }
    vf_store(tile->o + t * tile->value_size + row, vf_sum_each(partials));
}

/* Token t on the 16 rows from `row` on. `to` may be `from`. */
static void step_rows(head_tile *tile, int32_t t, int32_t row, state_rows from, state_rows to) {
    if (VF_REGISTERS > 0 && tile->key_size == TUNED_KEY_SIZE) {
        step_rows_of(TUNED_KEY_SIZE, tile, t, row, from, to);
    } else {
        step_rows_of(tile->key_size, tile, t, row, from, to);
    }
}

/* Applies a journal entry to `rows` packed rows from `row` on, with one prefetch step for 4. */
static void replay_rows(df_entry entry, int64_t key_size, int32_t row, int32_t rows,
                        const float *from, float *to, prefetcher *ahead) {
    const vf decay = vf_splat(*entry.decay);
    for (int32_t first = 0; first < rows; first += 4) {
        prefetch_step(ahead);
        vf delta[4];
        for (int32_t r = 0; r < 4; r++) {
            delta[r] = vf_splat(entry.delta[row + first + r]);
        }
        for (int32_t c = 0; c < key_size; c += VF_LANES) {
            const vf key = vf_load(entry.k + c);
            for (int32_t r = 0; r < 4; r++) {
                const int64_t at = (first + r) * key_size + c;
                vf_store(to + at, gdn_update(vf_load(from + at), decay, delta[r], key));
            }
        }
    }
}

/* ---- By columns ---- */

/* Rows `row` to `row + rows - 1` of a state, as [K][rows]. */
typedef struct state_panel {
    float *data;
    int32_t row, rows;
} state_panel;

/* `state` is at the panel's first row. */
DF_INLINE void copy_panel(const bool to_state, state_panel panel, int64_t key_size, float *state,
                          int64_t value_stride, int64_t key_stride) {
    for (int32_t r = 0; r < panel.rows; r += VF_LANES) {
        for (int64_t c = 0; c < key_size; c += 4) {
            float *outside = state + r * value_stride + c * key_stride;
            float *inside = panel.data + c * panel.rows + r;
            vf columns[4];
            if (!to_state && key_stride == 1) {
                vf_load_columns(outside, value_stride, columns);
            } else {
                for (int64_t i = 0; i < 4; i++) {
                    columns[i] =
                        vf_load(to_state ? inside + i * panel.rows : outside + i * key_stride);
                }
            }
            if (to_state && key_stride == 1) {
                vf_store_columns(outside, value_stride, columns);
            } else {
                for (int64_t i = 0; i < 4; i++) {
                    vf_store(to_state ? outside + i * key_stride : inside + i * panel.rows,
                             columns[i]);
                }
            }
        }
    }
}

DF_INLINE vf add_four(const vf *x) { return vf_add(vf_add(x[0], x[1]), vf_add(x[2], x[3])); }

/* What vf_sum does to 16 lanes, done to 16 vectors. */
DF_INLINE vf add_tree(const vf *x) {
    const vf quads[4] = {add_four(x), add_four(x + 4), add_four(x + 8), add_four(x + 12)};
    return add_four(quads);
}

enum { SWEEP_UPDATES = 1, SWEEP_LOOKS_AHEAD = 2 };

/* One pass over a panel of n vectors. SWEEP_UPDATES: applies token t and writes its o.
 * SWEEP_LOOKS_AHEAD: replaces `delta` with that of token t + 1. */
DF_INLINE void sweep(const int kind, const int32_t n, const int64_t key_size, head_tile *tile,
                     state_panel panel, int32_t t, vf delta[PANEL_VECTORS]) {
    const int32_t updated = kind & SWEEP_UPDATES ? t : t + 1;
    const float *k = tile->k + updated * key_size;
    const float *q = tile->q + updated * key_size;
    const float *next_k = tile->k + (t + 1) * key_size;
    const vf decay = vf_splat(tile->decay[updated]);
    vf q_partials[PANEL_VECTORS][VF_LANES];
    vf k_partials[PANEL_VECTORS][VF_LANES];
#pragma GCC unroll 1
    for (int32_t p = 0; p < VF_LANES; p++) {
        if (kind & SWEEP_UPDATES && p % (VF_LANES / SWEEP_STEPS) == 0) {
            prefetch_step(&tile->ahead);
        }
        vf q_sums[PANEL_VECTORS] = {0};
        vf k_sums[PANEL_VECTORS] = {0};
        for (int64_t chunk = 0; chunk < key_size; chunk += VF_LANES) {
            const int64_t c = chunk + p;
            for (int32_t i = 0; i < n; i++) {
                float *at = panel.data + (c * n + i) * VF_LANES;
                vf s = vf_load(at);
                if (kind & SWEEP_UPDATES) {
                    s = gdn_update(s, decay, delta[i], vf_splat(k[c]));
                    vf_store(at, s);
                    q_sums[i] = vf_fma(s, vf_splat(q[c]), q_sums[i]);
                }
                if (kind & SWEEP_LOOKS_AHEAD) {
                    k_sums[i] = vf_fma(s, vf_splat(next_k[c]), k_sums[i]);
                }
            }
        }
        for (int32_t i = 0; i < n; i++) {
            q_partials[i][p] = q_sums[i];
            k_partials[i][p] = k_sums[i];
        }
    }
    for (int32_t i = 0; kind & SWEEP_LOOKS_AHEAD && i < n; i++) {
        delta[i] = take_delta(tile, t + 1, panel.row + i * VF_LANES, add_tree(k_partials[i]));
    }
    for (int32_t i = 0; kind & SWEEP_UPDATES && i < n; i++) {
        vf_store(tile->o + t * tile->value_size + panel.row + (int64_t)i * VF_LANES,
                 add_tree(q_partials[i]));
    }
}

DF_INLINE void advance_panel_of(const int32_t n, const int64_t key_size, head_tile *tile,
                                state_panel panel, int32_t first, int32_t end) {
    vf delta[PANEL_VECTORS] = {0};
    sweep(SWEEP_LOOKS_AHEAD, n, key_size, tile, panel, first - 1, delta);
    for (int32_t t = first; t < end - 1; t++) {
        sweep(SWEEP_UPDATES | SWEEP_LOOKS_AHEAD, n, key_size, tile, panel, t, delta);
    }
    sweep(SWEEP_UPDATES, n, key_size, tile, panel, end - 1, delta);
}

/* Tokens `first` to `end - 1` of the tile; at least one. */
static void advance_panel(head_tile *tile, state_panel panel, int32_t first, int32_t end) {
    if (panel.rows < PANEL_ROWS) {
        advance_panel_of(1, tile->key_size, tile, panel, first, end);
    } else if (VF_REGISTERS > 0 && tile->key_size == TUNED_KEY_SIZE) {
        advance_panel_of(PANEL_VECTORS, TUNED_KEY_SIZE, tile, panel, first, end);
    } else {
        advance_panel_of(PANEL_VECTORS, tile->key_size, tile, panel, first, end);
    }
}

#endif
