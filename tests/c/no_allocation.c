/* No call allocates. This program replaces glibc's allocator with one that counts. OpenMP's runtime
 * allocates its own threads, so the calls here use one thread or the caller's parallel_for. */
#include "check/cache_rig.h"

#include <errno.h>
#include <stdio.h>

/* NOLINTBEGIN(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name) */
void *__libc_malloc(size_t bytes);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *memory, size_t bytes);
void *__libc_memalign(size_t alignment, size_t bytes);

static volatile int64_t allocations;

static void *counted(void *memory) {
    allocations++;
    return memory;
}

void *malloc(size_t bytes) { return counted(__libc_malloc(bytes)); }
void *calloc(size_t count, size_t size) { return counted(__libc_calloc(count, size)); }
void *realloc(void *memory, size_t bytes) { return counted(__libc_realloc(memory, bytes)); }
void *aligned_alloc(size_t alignment, size_t bytes) {
    return counted(__libc_memalign(alignment, bytes));
}
int posix_memalign(void **memory, size_t alignment, size_t bytes) {
    *memory = aligned_alloc(alignment, bytes);
    return *memory ? 0 : ENOMEM;
}
/* NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name) */

static void run_in_turn(void *pool, int32_t count, void (*task)(void *argument, int32_t index),
                        void *argument) {
    for (int32_t i = 0; i < count; i++) {
        task(argument, i);
    }
}

static int64_t allocations_in_layer_calls(Device *device, int32_t route) {
    Problem problem = route_problem(&(Random){0}, tiny_shape, DF_BF16, route);
    Stages stages = place_stages(device, &problem, &packed_layout);
    const df_context *context = &stages.placed.context;
    int64_t before = allocations;
    require(df_gdn(context, &stages.placed.args));
    require(df_gdn_pre(context, &stages.pre));
    require(df_gdn_delta(context, &stages.delta));
    require(df_gdn_post(context, &stages.post));
    return allocations - before;
}

static int64_t allocations_in_cache_calls(Device *device) {
    Check check = {.device = device};
    Rig rig =
        rig_create(&check, (df_cache){.shape = tiny_shape, .layers = 1, .slots = 2}, DF_F32, 4);
    Pool exported = zero_pool(&tiny_shape, 1);
    df_cache_args args = {0, rig.layers[0].weights, {.tokens = 4}, rig.io};
    args.io.y.data = new_floats(4 * value_width(&tiny_shape));
    const df_slot_list first = {.count = 1};
    const int32_t one = 1;
    int64_t before = allocations;
    require(df_cache_prefill(&rig.context, &rig.cache, &args));
    require(df_cache_verify(&rig.context, &rig.cache, &args));
    require(df_cache_commit(&rig.context, &rig.cache, &first, &one));
    require(df_cache_export(&rig.context, &rig.cache, 0, 0, exported.states, exported.histories));
    require(df_cache_import(&rig.context, &rig.cache, 0, 1, exported.states, exported.histories));
    require(df_cache_fork(&rig.context, &rig.cache, &first, &one));
    require(df_cache_reset(&rig.context, &rig.cache, &first));
    return allocations - before;
}

int main(void) {
    Scope scope = scope_open();
    for (int32_t threads = 1; threads <= 3; threads += 2) {
        Device *device = device_open(DF_CPU, threads);
        device->context.parallel_for = threads > 1 ? run_in_turn : NULL;
        int64_t count = allocations_in_cache_calls(device);
        for (int32_t route = 0; route < ROUTES; route++) {
            count += allocations_in_layer_calls(device, route);
        }
        if (count) {
            fatal("%lld allocations in calls on %d threads", (long long)count, threads);
        }
    }
    if (allocations == 0) {
        fatal("the counting allocator is not in use");
    }
    puts("no call allocated");
    scope_close(scope);
    return 0;
}
