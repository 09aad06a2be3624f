/* Spreads the prefetches for the next piece of work over the arithmetic of this one, so that the
 * memory system and the FMA units are busy together. */
#ifndef DF_PREFETCH_H
#define DF_PREFETCH_H

#include "tensor.h"

enum { PREFETCH_RANGES = 128, LINE_BYTES = 64 };

typedef struct byte_range {
    const char *next, *end;
} byte_range;

typedef struct prefetcher {
    byte_range ranges[PREFETCH_RANGES];
    int32_t count, current;
    int32_t lines, lines_a_step;
} prefetcher;

DF_INLINE void prefetch_clear(prefetcher *ahead) {
    ahead->count = 0;
    ahead->current = 0;
    ahead->lines = 0;
    ahead->lines_a_step = 0;
}

DF_INLINE void prefetch_add(prefetcher *ahead, const void *start, int64_t bytes) {
    if (ahead->count < PREFETCH_RANGES) {
        const char *line = (const char *)start - (uintptr_t)start % LINE_BYTES;
        const byte_range range = {line, (const char *)start + bytes};
        ahead->ranges[ahead->count++] = range;
        ahead->lines += (int32_t)((range.end - line + LINE_BYTES - 1) / LINE_BYTES);
    }
}

/* Columns far apart are left to the processor. */
DF_INLINE void prefetch_add_row(prefetcher *ahead, df_tensor row, int32_t columns) {
    if (row.data && row.column_bytes <= 16) {
        prefetch_add(ahead, row.data, (columns - 1) * row.column_bytes + 1);
    }
}

/* The ranges will be done after this many calls of prefetch_step. */
DF_INLINE void prefetch_spread(prefetcher *ahead, int32_t steps) {
    ahead->lines_a_step = df_ceil_div(ahead->lines, steps);
}

DF_INLINE void prefetch_step(prefetcher *ahead) {
    int32_t left = ahead->lines_a_step;
    while (ahead->current < ahead->count) {
        byte_range *range = &ahead->ranges[ahead->current];
        const char *line = range->next;
        for (; left > 0 && line < range->end; left--, line += LINE_BYTES) {
            __builtin_prefetch(line, 0, 2);
        }
        range->next = line;
        if (left == 0) {
            return;
        }
        ahead->current++;
    }
}

#endif
