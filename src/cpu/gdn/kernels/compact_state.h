/* One head of a compact state: where it lies, and its journal's entries. See gdn/compact.h. */
#ifndef DF_CPU_GDN_KERNELS_COMPACT_STATE_H
#define DF_CPU_GDN_KERNELS_COMPACT_STATE_H

#include <stdalign.h>

#include "cpu/gdn/kernels.h"
#include "cpu/simd/rows.h"
#include "gdn/compact.h"

/* Calls `function(size, ...)`, with a constant for the tuned size. The loops here are left to the
 * compiler to vectorise, and are several times as fast that way. */
#define WITH_KEY_SIZE(job, function, ...)                                                          \
    (VF_REGISTERS > 0 && (job)->key_size == 128 ? function(128, __VA_ARGS__)                       \
                                                : function((job)->key_size, __VA_ARGS__))

/* In a page, or in scratch memory. */
typedef struct stored_head {
    char *integers;
    float *scales;
} stored_head;

static stored_head stored_in_page(const df_job *job, int32_t slot, int32_t head) {
    return (stored_head){df_integers_of(job, slot, head), df_scales_of(job, slot, head)};
}

DF_INLINE bool is_int8(const df_job *job) { return job->pages.format == DF_STORES_INT8; }

/* A head's entries in order, from the first that its stored state lacks. */
typedef struct entry_list {
    const int16_t *keys[DF_MOST_ENTRIES];
    char *deltas[DF_MOST_ENTRIES];
    float *decays[DF_MOST_ENTRIES];
} entry_list;

static void list_entries(const df_job *job, df_journal journal, int32_t first, int32_t count,
                         entry_list *entries) {
    const int64_t delta_bytes = df_type_bytes(df_delta_type(job->pages.format));
    for (int32_t i = 0; i < count; i++) {
        const int64_t index = df_ring_wrap(first + i, job->pages.capacity);
        entries->keys[i] = (const int16_t *)journal.keys + index * job->key_size;
        entries->deltas[i] = journal.deltas + index * job->value_size * delta_bytes;
        entries->decays[i] = journal.decays + index * df_decay_size(job);
    }
}

/* Up to a period of entries, as they count after the last of them. */
typedef struct weighed_entries {
    float weights[DF_LONGEST_PERIOD], decay; /* W and G */
    const int16_t *keys[DF_LONGEST_PERIOD];
    const float *columns; /* what multiplies the stored columns, or NULL */
    /* What those point to with decay per channel. */
    alignas(DF_CACHE_LINE) int16_t decayed_keys[DF_LONGEST_PERIOD][DF_MAX_HEAD_SIZE];
    float decayed_columns[DF_MAX_HEAD_SIZE];
} weighed_entries;

DF_INLINE void decay_keys(const int32_t size, float *const *decays, int32_t count,
                          weighed_entries *to) {
    float *weights = to->decayed_columns;
    for (int32_t i = 0; i < size; i++) {
        weights[i] = 1.0F;
    }
    for (int32_t e = count - 1; e >= 0; e--) {
        const int16_t *restrict key = to->keys[e];
        const float *restrict decay = decays[e];
        for (int32_t i = 0; i < size; i++) {
            to->decayed_keys[e][i] = (int16_t)df_decayed_key_bits((float)key[i], weights[i]);
            weights[i] *= decay[i];
        }
        to->keys[e] = to->decayed_keys[e];
    }
    for (int32_t i = 0; to->columns && i < size; i++) {
        weights[i] *= to->columns[i];
    }
    to->columns = weights;
}

static void weigh_entries(const df_job *job, stored_head stored, const entry_list *entries,
                          int32_t first, int32_t count, weighed_entries *to) {
    float weight = 1.0F;
    for (int32_t e = count - 1; e >= 0; e--) {
        /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): at most a period of entries */
        to->weights[e] = weight;
        to->keys[e] = entries->keys[first + e];
        weight *= job->per_channel ? 1.0F : *entries->decays[first + e];
    }
    to->decay = weight;
    to->columns = is_int8(job) ? stored.scales + job->value_size : NULL;
    if (job->per_channel) {
        WITH_KEY_SIZE(job, decay_keys, entries->decays + first, count, to);
    }
}

DF_INLINE uint32_t largest_magnitude(const float *x, const int32_t size) {
    uint32_t largest = 0;
    for (int32_t i = 0; i < size; i++) {
        const uint32_t magnitude = df_magnitude_bits(x[i]);
        largest = magnitude > largest ? magnitude : largest;
    }
    return largest;
}

DF_INLINE void round_to_int16(const float *restrict x, const int32_t size, df_step step,
                              int16_t *restrict to) {
    const uint32_t mask = step.inverse > 0.0F ? UINT16_MAX : 0;
    for (int32_t i = 0; i < size; i++) {
        to[i] = (int16_t)(df_round_bits(x[i], step.inverse) & mask);
    }
}

#endif
