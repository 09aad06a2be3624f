/* The calling thread's floating-point control bits. */
#ifndef TOOLS_FLOAT_MODE_H
#define TOOLS_FLOAT_MODE_H

#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>

enum { FLUSH_BITS = 0x8040, STATUS_BITS = 0x3f };

static inline uint64_t read_float_mode(void) { return _mm_getcsr() & ~(unsigned)STATUS_BITS; }
static inline void write_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#elif defined(__aarch64__)
enum { FLUSH_BITS = 1 << 24 };

static inline uint64_t read_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void write_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" ::"r"(mode)); }
#else
#include <fenv.h>

enum { FLUSH_BITS = 0 };

static inline uint64_t read_float_mode(void) { return (uint64_t)fegetround(); }
static inline void write_float_mode(uint64_t mode) { fesetround((int)mode); }
#endif

#endif
