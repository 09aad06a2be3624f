/* Launch geometry of the n-gram layer's kernels. None of it changes a bit. */
#ifndef DF_GPU_PLAN_NGRAM_GEOMETRY_H
#define DF_GPU_PLAN_NGRAM_GEOMETRY_H

#include "gpu/plan/residual_geometry.h"
#include "residual/ngram_job.h"

enum {
    DF_NGRAM_TUNED_DILATION = 3,
    DF_NGRAM_TUNED_REACH = (DF_NGRAM_TAPS - 1) * DF_NGRAM_TUNED_DILATION,
    DF_NGRAM_GATE_TOKENS = 4, /* the most of a block that finds gates */
    DF_NGRAM_CHAIN = 8,       /* the most tokens, a dilation apart, that a warp convolves in turn */
    DF_NGRAM_PROMPT_WARPS = 4,   /* of a block that convolves a long prompt */
    DF_NGRAM_GRID_ROWS = 1 << 15 /* a block's item is y + z times this, as y alone is too short */
};

/* A tuned kernel has bf16 in aligned rows. The others take any type, stride and dilation. */
typedef enum df_ngram_variant {
    DF_NGRAM_GATES, /* x is a stream, and an item a few tokens */
    DF_NGRAM_TUNED_GATES,
    DF_NGRAM_CONVOLVE, /* x is a span of a stream, and an item a sequence or else a tile */
    DF_NGRAM_TUNED_CONVOLVE,
    DF_NGRAM_TUNED_DECODE /* both at once, for sequences of one token; an item is a token */
} df_ngram_variant;

typedef struct df_ngram_geometry {
    df_ngram_variant variant;
    int32_t grid[3], threads, items;
    int32_t tokens; /* an item of the gates, or a chain */
} df_ngram_geometry;

#endif
