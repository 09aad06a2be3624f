/* Sends the command's calls to the build of the library that the calling thread has chosen. By
 * default that is the one it is linked with. */
#ifndef TOOLS_LIBRARY_H
#define TOOLS_LIBRARY_H

#include "deltafold.h"

typedef struct Library Library;

/* Ends the program unless the file is a deltafold library with this command's ABI version. */
const Library *load_library(const char *path);
/* The same build once more, with its code at another address. */
const Library *load_library_copy(const char *path);
/* For the calling thread. NULL: the linked library. */
void use_library(const Library *library);

/* Each call that depends on the build: its result, name, parameters and arguments. */
#define ON_ARGS(X, name, Args)                                                                     \
    X(df_status, name, (const df_context *context, const Args *args), (context, args))
#define ON_CACHE(X, name, arguments, ...)                                                          \
    X(df_status, name, (const df_context *context, const df_cache *cache, __VA_ARGS__), arguments)
#define FOR_EACH_CALL(X)                                                                           \
    X(const char *, last_error, (void), ())                                                        \
    X(df_status, backend_check, (df_backend backend), (backend))                                   \
    X(df_status, take_fault, (const df_context *context), (context))                               \
    X(df_status, gdn_workspace,                                                                    \
      (const df_context *context, const df_gdn_shape *shape, const df_batch *batch,                \
       size_t *bytes),                                                                             \
      (context, shape, batch, bytes))                                                              \
    ON_ARGS(X, gdn, df_gdn_args)                                                                   \
    ON_ARGS(X, gdn_pre, df_gdn_pre_args)                                                           \
    ON_ARGS(X, gdn_delta, df_gdn_delta_args)                                                       \
    ON_ARGS(X, gdn_post, df_gdn_post_args)                                                         \
    X(df_status, residual_workspace,                                                               \
      (const df_context *context, const df_residual_weights *weights, int32_t tokens,              \
       size_t *bytes),                                                                             \
      (context, weights, tokens, bytes))                                                           \
    ON_ARGS(X, residual, df_residual_args)                                                         \
    ON_ARGS(X, residual_norm, df_residual_norm_args)                                               \
    ON_ARGS(X, residual_gate, df_residual_gate_args)                                               \
    X(df_status, cache_size, (const df_cache *cache, size_t *bytes), (cache, bytes))               \
    ON_CACHE(X, cache_prefill, (context, cache, args), const df_cache_args *args)                  \
    ON_CACHE(X, cache_verify, (context, cache, args), const df_cache_args *args)                   \
    ON_CACHE(X, cache_commit, (context, cache, slots, accepted), const df_slot_list *slots,        \
             const int32_t *accepted)                                                              \
    ON_CACHE(X, cache_reset, (context, cache, slots), const df_slot_list *slots)                   \
    ON_CACHE(X, cache_fork, (context, cache, targets, sources), const df_slot_list *targets,       \
             const int32_t *sources)                                                               \
    ON_CACHE(X, cache_export, (context, cache, layer, slot, state, history), int32_t layer,        \
             int32_t slot, float *state, float *history)                                           \
    ON_CACHE(X, cache_import, (context, cache, layer, slot, state, history), int32_t layer,        \
             int32_t slot, const float *state, const float *history)

#define DECLARE_ROUTED(Result, name, parameters, arguments) Result routed_##name parameters;
FOR_EACH_CALL(DECLARE_ROUTED)

#ifndef TOOLS_CALLS_DIRECTLY
#define df_last_error routed_last_error
#define df_backend_check routed_backend_check
#define df_take_fault routed_take_fault
#define df_gdn_workspace routed_gdn_workspace
#define df_gdn routed_gdn
#define df_gdn_pre routed_gdn_pre
#define df_gdn_delta routed_gdn_delta
#define df_gdn_post routed_gdn_post
#define df_residual_workspace routed_residual_workspace
#define df_residual routed_residual
#define df_residual_norm routed_residual_norm
#define df_residual_gate routed_residual_gate
#define df_cache_size routed_cache_size
#define df_cache_prefill routed_cache_prefill
#define df_cache_verify routed_cache_verify
#define df_cache_commit routed_cache_commit
#define df_cache_reset routed_cache_reset
#define df_cache_fork routed_cache_fork
#define df_cache_export routed_cache_export
#define df_cache_import routed_cache_import
#endif

#endif
