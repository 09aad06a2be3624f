/* Number formats and seeded random values. Nothing here uses libm or the library under test, so
 * a seed gives the same bits on every platform. */
#ifndef TOOLS_NUMBERS_H
#define TOOLS_NUMBERS_H

#include "deltafold.h"

#include <string.h>

#define DTYPE_COUNT 3

const char *dtype_name(df_dtype dtype);
static inline size_t dtype_size(df_dtype dtype) { return dtype == DF_F32 ? 4 : 2; }

static inline uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Convert between packed f32 and `count` elements of `dtype` that lie `stride` apart. */
void encode_values(void *to, df_dtype dtype, int64_t stride, const float *from, int64_t count);
void decode_values(float *to, const void *from, df_dtype dtype, int64_t stride, int64_t count);
/* Rounds to the nearest value that `dtype` holds. */
void round_values(float *values, int64_t count, df_dtype dtype);

typedef struct Random {
    uint64_t state;
} Random;

uint64_t random_bits(Random *random);
int32_t random_int(Random *random, int32_t low, int32_t high); /* both ends included */
bool random_one_in(Random *random, int32_t odds);
float random_float(Random *random, float low, float high);
/* A new array of values in [low, high] that `dtype` holds exactly. */
float *random_floats(Random *random, int64_t count, float low, float high, df_dtype dtype);
/* A new array of 0 to count - 1 in random order. */
int32_t *random_order(Random *random, int32_t count);

#endif
