// What the emulated source and the scheduler need of each other.
#pragma once

#include <stdint.h>

namespace emulator {

enum { kLanes = 32 };

enum class Meeting { kShuffle, kMaximum, kSimdgroupBarrier, kThreadgroupBarrier, kEnd };

// Waits for all lanes of the simdgroup, which must come for the same reason. Returns what each
// brought, valid until the next meeting.
const uint32_t *meet(Meeting meeting, uint32_t word);
void threadgroup_barrier();
void *threadgroup_memory(int bytes);
int lane();

float widen_half(uint16_t bits);
uint16_t narrow_half(float x);

struct Invocation {
    const int64_t *words;
    const void *const *buffers;
    uint32_t group[3];
};

struct Kernel {
    const char *name; // null after the last
    int most_threads, buffers, argument_bytes;
    void (*run)(const Invocation &invocation, uint32_t index);
};

extern const Kernel kernels[];

} // namespace emulator
