/* One launch that fits the tensors of FLA's functions to the kernels, or the results back. The same
 * in PyTorch takes a dozen launches, which cost more than a short prompt. */
#ifndef DF_PYTHON_FIT_H
#define DF_PYTHON_FIT_H

#include "deltafold.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { FIT_MOST_COPIES = 4 };

/* Copies packed matrices into others, cut to size or padded with zeros. */
typedef struct fit_copy {
    const char *from;
    char *to;
    int64_t matrices;
    int64_t from_rows, to_rows;
    int64_t from_row_bytes, to_row_bytes;
} fit_copy;

typedef struct fit_job {
    fit_copy copies[FIT_MOST_COPIES];
    int32_t copy_count;
    /* Optional: cu_seqlens, as int32 or int64. In the second case it is narrowed too. */
    const void *offsets;
    int32_t *narrowed_offsets; /* NULL for int32 */
    int32_t sequences;
    bool only_empty; /* the sequences share each copy's matrices, and only empty ones get theirs */
} fit_job;

df_status fit_on_cuda(const df_context *context, const fit_job *job);

#ifdef __cplusplus
}
#endif

#endif
