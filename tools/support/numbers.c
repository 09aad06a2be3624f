#include "support/numbers.h"

#include "support/runtime.h"

const char *dtype_name(df_dtype dtype) {
    static const char *const names[DTYPE_COUNT] = {"f32", "bf16", "f16"};
    return names[dtype];
}

static uint32_t shift_to_nearest_even(uint32_t bits, int shift) {
    return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
}

static uint16_t to_bf16(float value) {
    return value != value ? 0x7fff : (uint16_t)shift_to_nearest_even(float_bits(value), 16);
}

static float from_bf16(uint16_t bits) { return bits_float((uint32_t)bits << 16); }

enum { F16_SIGN = 0x8000, F16_INFINITY = 0x7c00, F16_SMALLEST_NORMAL = 0x400 };
static const uint32_t f16_exponent_offset = (127U - 15U) << 23;

static uint16_t to_f16(float value) {
    uint32_t sign = (float_bits(value) >> 16) & F16_SIGN;
    float magnitude = bits_float(float_bits(value) & 0x7fffffff);
    if (value != value) {
        return 0x7fff;
    }
    if (magnitude >= 65520.0F) {
        return sign | F16_INFINITY;
    }
    if (magnitude < 0x1p-14F) { /* the last place of 0.5 is the step of f16's subnormals */
        return sign | (float_bits(magnitude + 0.5F) - float_bits(0.5F));
    }
    return sign | shift_to_nearest_even(float_bits(magnitude) - f16_exponent_offset, 13);
}

static float from_f16(uint16_t bits) {
    uint32_t sign = (uint32_t)(bits & F16_SIGN) << 16;
    uint32_t magnitude = bits & (F16_SIGN - 1);
    if (magnitude >= F16_INFINITY) {
        return bits_float(sign | 0x7f800000 | (magnitude << 13));
    }
    if (magnitude < F16_SMALLEST_NORMAL) {
        return bits_float(sign | float_bits((float)magnitude * 0x1p-24F));
    }
    return bits_float(sign | ((magnitude << 13) + f16_exponent_offset));
}

void encode_values(void *to, df_dtype dtype, int64_t stride, const float *from, int64_t count) {
    if (dtype == DF_F32) {
        for (int64_t i = 0; i < count; i++) {
            ((float *)to)[i * stride] = from[i];
        }
    } else {
        for (int64_t i = 0; i < count; i++) {
            ((uint16_t *)to)[i * stride] = dtype == DF_BF16 ? to_bf16(from[i]) : to_f16(from[i]);
        }
    }
}

void decode_values(float *to, const void *from, df_dtype dtype, int64_t stride, int64_t count) {
    if (dtype == DF_F32) {
        for (int64_t i = 0; i < count; i++) {
            to[i] = ((const float *)from)[i * stride];
        }
    } else {
        const uint16_t *bits = from;
        for (int64_t i = 0; i < count; i++) {
            to[i] = dtype == DF_BF16 ? from_bf16(bits[i * stride]) : from_f16(bits[i * stride]);
        }
    }
}

void round_values(float *values, int64_t count, df_dtype dtype) {
    if (dtype == DF_F32) {
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        values[i] = dtype == DF_BF16 ? from_bf16(to_bf16(values[i])) : from_f16(to_f16(values[i]));
    }
}

/* SplitMix64. */
uint64_t random_bits(Random *random) {
    uint64_t bits = random->state += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
}

int32_t random_int(Random *random, int32_t low, int32_t high) {
    return low + (int32_t)(random_bits(random) % (uint64_t)(high - low + 1));
}

bool random_one_in(Random *random, int32_t odds) { return random_int(random, 1, odds) == 1; }

static float spread(uint32_t bits, float low, float high) {
    return low + (high - low) * 0x1p-31F * (float)(int32_t)(bits >> 1);
}

float random_float(Random *random, float low, float high) {
    return spread((uint32_t)random_bits(random), low, high);
}

float *random_floats(Random *random, int64_t count, float low, float high, df_dtype dtype) {
    float *values = new_floats(count);
    uint64_t key = random_bits(random);
    /* A 32-bit hash of the index vectorises, which a running generator does not. */
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits = ((uint32_t)i + (uint32_t)key) * 0x9e3779b1;
        bits = (bits ^ (bits >> 16) ^ (uint32_t)(key >> 32)) * 0x85ebca6b;
        bits = (bits ^ (bits >> 13)) * 0xc2b2ae35;
        values[i] = spread(bits ^ (bits >> 16), low, high);
    }
    round_values(values, count, dtype);
    return values;
}

int32_t *random_order(Random *random, int32_t count) {
    int32_t *order = new_zeros(count, sizeof *order);
    for (int32_t i = 0; i < count; i++) {
        int32_t other = random_int(random, 0, i);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}
