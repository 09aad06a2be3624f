#include "support/device.h"
#include "support/peak.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/utsname.h>

/* From this size up memory is mapped, so that untouched pages cost nothing. */
enum { MAPPED_BYTES = 1 << 30, CACHE_LINE = 64 };

static void host_open(Device *device) {
    struct utsname system;
    if (uname(&system) == 0) {
        snprintf(device->hardware, sizeof device->hardware, "%.64s", system.machine);
    }
    FILE *file = fopen("/proc/cpuinfo", "r");
    if (!file) {
        return;
    }
    char line[256];
    while (fgets(line, sizeof line, file)) {
        if (sscanf(line, "model name : %255[^\n]", device->hardware) == 1) {
            break;
        }
    }
    fclose(file);
}

static void host_release(void *device, void *memory, size_t bytes) {
    if (bytes >= MAPPED_BYTES) {
        munmap(memory, bytes);
    } else {
        free(memory);
    }
}

static void *host_allocate(Device *device, size_t bytes) {
    void *memory = NULL;
    bool failed;
    if (bytes >= MAPPED_BYTES) {
        memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        failed = memory == MAP_FAILED;
    } else {
        failed = posix_memalign(&memory, CACHE_LINE, bytes) != 0;
    }
    if (failed) {
        fatal("out of memory: %zu bytes", bytes);
    }
    scope_adopt(host_release, device, memory, bytes);
    return memory;
}

static size_t host_room(Device *device) { return SIZE_MAX; }

static void host_copy(Device *device, void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
}

static void host_fill(Device *device, void *memory, int byte, size_t bytes) {
    memset(memory, byte, bytes);
}

static void host_wait(Device *device) {}

static double host_replay(const Recording *recording) {
    double start = wall_seconds();
    recording->work(recording->argument);
    return wall_seconds() - start;
}

const Driver host_driver = {
    .open = host_open,
    .allocate = host_allocate,
    .room = host_room,
    .copy = host_copy,
    .fill = host_fill,
    .wait = host_wait,
    .replay = host_replay,
    .measure_peak = measure_host_peak,
};
