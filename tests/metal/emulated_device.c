#include "emulated_device.h"

#include <string.h>

/* Device addresses have this bit, which no host address has. So the program crashes if the library
 * follows one, or if a kernel follows a pointer that did not arrive as a buffer. */
static const uintptr_t device_bit = (uintptr_t)1 << 54;

Ledger ledger;

/* NOLINTBEGIN(performance-no-int-to-ptr) */
static void *on_host(const void *address) { return (void *)((uintptr_t)address & ~device_bit); }

static void *allocate(Device *device, size_t bytes) {
    return (void *)((uintptr_t)host_driver.allocate(device, bytes) | device_bit);
}
/* NOLINTEND(performance-no-int-to-ptr) */

static void copy(Device *device, void *to, const void *from, size_t bytes) {
    memcpy(on_host(to), on_host(from), bytes);
}

static void fill(Device *device, void *memory, int byte, size_t bytes) {
    memset(on_host(memory), byte, bytes);
}

static bool dispatch(void *user, const df_metal_dispatch *given) {
    df_metal_dispatch own = *given;
    for (int32_t i = 0; i < own.buffer_count; i++) {
        own.buffers[i] = on_host(given->buffers[i]);
        if (own.buffers[i] == given->buffers[i]) {
            fatal("%s: buffer %d is not device memory", own.kernel, i + 1);
        }
    }
    const char *error = emulate_dispatch(&own);
    if (error && !ledger.counts_errors) {
        fatal("%s: %s", own.kernel, error);
    }
    ledger.errors += error ? 1 : 0;
    const EmulatedCost cost = emulated_cost();
    ledger.dispatches++;
    ledger.barriers += cost.barriers;
    ledger.threadgroup_bytes = (int32_t)larger(ledger.threadgroup_bytes, cost.threadgroup_bytes);
    return true;
}

static uint32_t take_fault(void *user, uint32_t *fault) {
    uint32_t *word = on_host(fault);
    const uint32_t value = *word;
    *word = 0;
    return value;
}

Device *open_emulated_device(int32_t cores) {
    Driver *driver = new_bytes(sizeof *driver);
    *driver = host_driver;
    driver->allocate = allocate;
    driver->copy = copy;
    driver->fill = fill;
    df_metal_encoder *encoder = new_bytes(sizeof *encoder);
    *encoder = (df_metal_encoder){.dispatch = dispatch, .take_fault = take_fault, .cores = cores};
    Device *device = new_bytes(sizeof *device);
    *device = (Device){.driver = driver,
                       .name = "emulated",
                       .is_gpu = true,
                       .context = {.backend = DF_METAL, .exact = true, .stream = encoder}};
    device->context.fault = device_filled(device, 0, sizeof(uint32_t));
    return device;
}
