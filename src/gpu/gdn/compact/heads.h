// A block's heads of a compact page, and what it keeps of them in shared memory.
#pragma once

#include "gdn/compact.h"
#include "gpu/gdn/state.h"
#include "gpu/plan/compact_geometry.h"

namespace df {

// 16 bytes of integers.
struct Words {
    uint32_t word[4];
};

DF_KERNEL_FN Words words_of(float4 quad) {
    return {{f32_bits(quad.x), f32_bits(quad.y), f32_bits(quad.z), f32_bits(quad.w)}};
}

DF_KERNEL_FN Words load_words(DF_SHARED const float *from) {
    return words_of(*reinterpret_cast<DF_SHARED const float4 *>(from));
}

DF_KERNEL_FN void store_words(DF_SHARED float *to, Words words) {
    *reinterpret_cast<DF_SHARED float4 *>(to) =
        make_float4(f32_from_bits(words.word[0]), f32_from_bits(words.word[1]),
                    f32_from_bits(words.word[2]), f32_from_bits(words.word[3]));
}

// Two words, aligned together.
DF_KERNEL_FN void load_word_pair(DF_SHARED const float *from, DF_LOCAL uint32_t *words) {
    const float2 pair = *reinterpret_cast<DF_SHARED const float2 *>(from);
    words[0] = f32_bits(pair.x);
    words[1] = f32_bits(pair.y);
}

DF_KERNEL_FN float2 word_pair(uint32_t first, uint32_t second) {
    return float2{f32_from_bits(first), f32_from_bits(second)};
}

// The low halves of four words, in two.
DF_KERNEL_FN float2 pack_halves(DF_LOCAL const uint32_t (&bits)[4]) {
    return word_pair(permute_bytes(bits[0], bits[1], 0x5410),
                     permute_bytes(bits[2], bits[3], 0x5410));
}

// The low bytes of four words, in one.
DF_KERNEL_FN uint32_t pack_bytes(DF_LOCAL const uint32_t (&bits)[4]) {
    return permute_bytes(permute_bytes(bits[0], bits[1], 0x40),
                         permute_bytes(bits[2], bits[3], 0x40), 0x5410);
}

// Rounds four values to 16 bits, each as 256 high + low of two signed bytes.
DF_KERNEL_FN void split_bytes(DF_LOCAL const float *x, float factor, DF_LOCAL uint32_t &high,
                              DF_LOCAL uint32_t &low) {
    uint32_t bits[4];
    DF_UNROLL
    for (int i = 0; i < 4; i++) {
        // With 128 more, the second byte is the high one.
        bits[i] = f32_bits(f32_fma(x[i], factor, DF_ROUNDER + 128.0F));
    }
    const uint32_t first = permute_bytes(bits[0], bits[1], 0x5140);
    const uint32_t second = permute_bytes(bits[2], bits[3], 0x5140);
    high = permute_bytes(first, second, 0x7632);
    low = permute_bytes(first, second, 0x5410) ^ 0x80808080U;
}

// The value heads `head_step` apart from `first_head`, which have one key head. Entries count from
// the first that their stored states lack.
template <int COLUMNS> struct CompactHeads {
    enum { kQuads = COLUMNS / (4 * DF_WARP), kSpareRowFloats = COLUMNS / 2 };

    DF_LOCAL const df_job &job;
    DF_LOCAL const df_compact_memory &memory;
    DF_SHARED float *shared;
    int lane, warp;
    int slot, key_head, first_head, head_step, members;
    int first_entry; // in the rings

    DF_KERNEL_FN bool is_int8() const DF_LOCAL { return job.pages.format == DF_STORES_INT8; }
    DF_KERNEL_FN int period() const DF_LOCAL { return df_fold_period(job.pages.format); }
    DF_KERNEL_FN int row_bytes() const DF_LOCAL {
        return job.key_size * df_state_element_bytes(job.pages.format);
    }
    DF_KERNEL_FN int delta_bytes() const DF_LOCAL {
        return df_type_bytes(df_delta_type(job.pages.format));
    }

    // A lane has columns 4 lane + 128 quad + i of a row.
    DF_KERNEL_FN int column_of(int quad) const DF_LOCAL { return 4 * (lane + DF_WARP * quad); }

    // In the page

    DF_KERNEL_FN int head_of(int member) const DF_LOCAL { return first_head + member * head_step; }

    DF_KERNEL_FN DF_GLOBAL char *integers(int member) const DF_LOCAL {
        return df_integers_of(&job, slot, head_of(member));
    }

    DF_KERNEL_FN df_journal journal(int member) const DF_LOCAL {
        return df_journal_of(&job, slot, key_head, head_of(member));
    }

    DF_KERNEL_FN int ring_index(int entry) const DF_LOCAL {
        return df_ring_wrap(first_entry + entry, job.pages.capacity);
    }

    DF_KERNEL_FN DF_GLOBAL char *stored_key(int entry) const DF_LOCAL {
        return journal(0).keys + uint32_t(ring_index(entry) * job.key_size * 2);
    }

    // In shared memory

    DF_KERNEL_FN DF_SHARED float *key(int entry) const DF_LOCAL {
        return shared + memory.keys_at + offset32(entry, DF_KEY_ROW_FLOATS(COLUMNS));
    }

    DF_KERNEL_FN DF_SHARED float *column_scales(int member) const DF_LOCAL {
        return job.per_channel ? shared + memory.decayed_columns_at
                               : scales(member) + job.value_size;
    }

    DF_KERNEL_FN DF_SHARED float *decays(int member) const DF_LOCAL {
        return shared + memory.decays_at + offset32(member, DF_MOST_ENTRIES);
    }

    DF_KERNEL_FN DF_SHARED float *scales(int member) const DF_LOCAL {
        return shared + memory.scales_at + offset32(member, df_scale_count(&job));
    }

    DF_KERNEL_FN DF_SHARED float *weights(int list) const DF_LOCAL {
        return shared + memory.weights_at + offset32(list, DF_WEIGHT_FLOATS);
    }

    DF_KERNEL_FN DF_SHARED float *spare_row(int row) const DF_LOCAL {
        return shared + memory.spare_at + offset32(row, kSpareRowFloats);
    }

    DF_KERNEL_FN int entry_floats() const DF_LOCAL { return job.value_size * delta_bytes() / 4; }

    DF_KERNEL_FN int period_floats() const DF_LOCAL { return period() * entry_floats(); }

    // By the block. Moves `count` entries' deltas from `first` on, of `heads` members, between
    // their rings and `staged`. A load only starts.
    template <bool LOADS>
    DF_KERNEL_FN void move_deltas(int first_member, int heads, int first, int count,
                                  DF_SHARED float *staged) const DF_LOCAL {
        const uint32_t quads = entry_floats() / 4;
        const uint32_t ring_floats = head_step * job.pages.capacity * entry_floats();
        DF_NO_UNROLL
        for (uint32_t quad = warp * DF_WARP + lane; quad < count * quads; quad += DF_PAGE_THREADS) {
            DF_GLOBAL float *global =
                reinterpret_cast<DF_GLOBAL float *>(journal(first_member).deltas) +
                uint32_t(4 * (ring_index(first + int(quad / quads)) * quads + quad % quads));
            const uint32_t at = 4 * quad;
            DF_SHARED float *local = staged + at;
            DF_NO_UNROLL
            for (int i = 0; i < heads; i++, global += ring_floats, local += period_floats()) {
                if (LOADS) {
                    start_copy_16(local, global);
                } else {
                    *reinterpret_cast<DF_GLOBAL float4 *>(global) =
                        *reinterpret_cast<DF_SHARED const float4 *>(local);
                }
            }
        }
    }

    // By the block. Starts copying the scales, and the keys and decays of `count` entries.
    DF_KERNEL_FN void stage(int count) const DF_LOCAL {
        enum { kQuadsAKey = COLUMNS / 8 };
        const uint32_t index = warp * DF_WARP + lane;
        const int quad = int(index % kQuadsAKey);
        DF_NO_UNROLL
        for (int entry = int(index / kQuadsAKey);
             !job.per_channel && entry < count && 8 * quad < job.key_size;
             entry += DF_PAGE_THREADS / kQuadsAKey) {
            start_copy_16(key(entry) + offset32(quad, 4),
                          reinterpret_cast<DF_GLOBAL const float *>(stored_key(entry)) +
                              offset32(quad, 4));
        }
        DF_NO_UNROLL
        for (int member = DF_WINDOW_WARPS - 1 - warp; member < members; member += DF_WINDOW_WARPS) {
            DF_GLOBAL const float *from = df_scales_of(&job, slot, head_of(member));
            DF_NO_UNROLL
            for (int at = 4 * lane; at < df_scale_count(&job); at += 4 * DF_WARP) {
                start_copy_16(scales(member) + at, from + at);
            }
            DF_NO_UNROLL
            for (int entry = lane; entry < count; entry += DF_WARP) {
                if (job.per_channel) {
                    decays(member)[entry] = 1.0F;
                } else {
                    start_copy_4(decays(member) + entry,
                                 journal(member).decays + ring_index(entry));
                }
            }
        }
    }

    // By the block, from a barrier to a barrier. It makes the keys of `count` entries and the
    // columns' scales what they are after the last of those. A thread takes two channels from that
    // entry back, with several entries' loads in flight.
    DF_KERNEL_FN void decay_channels(int first, int count) const DF_LOCAL {
        enum { kAtOnce = 8 };
        if (!job.per_channel) {
            return;
        }
        const int pair = warp * DF_WARP + lane;
        if (2 * pair < job.key_size) {
            DF_GLOBAL const float2 *ring =
                reinterpret_cast<DF_GLOBAL const float2 *>(journal(0).decays) + pair;
            float2 weight = {1.0F, 1.0F};
            DF_NO_UNROLL
            for (int end = first + count; end > first; end -= kAtOnce) {
                float2 decay[kAtOnce];
                uint32_t keys[kAtOnce];
                DF_UNROLL
                for (int i = 0; i < kAtOnce; i++) {
                    const int entry = df_max(end - 1 - i, first);
                    decay[i] = ring[offset32(ring_index(entry), job.key_size / 2)];
                    keys[i] = reinterpret_cast<DF_GLOBAL const uint32_t *>(stored_key(entry))[pair];
                }
                DF_UNROLL
                for (int i = 0; i < kAtOnce; i++) {
                    if (end - i > first) {
                        key(end - 1 - i)[pair] = f32_from_bits(permute_bytes(
                            df_decayed_key_bits(f32_from_int16(keys[i], 0), weight.x),
                            df_decayed_key_bits(f32_from_int16(keys[i], 1), weight.y), 0x5410));
                        weight = float2{weight.x * decay[i].x, weight.y * decay[i].y};
                    }
                }
            }
            if (is_int8()) {
                const float2 scale =
                    reinterpret_cast<DF_SHARED const float2 *>(scales(0) + job.value_size)[pair];
                weight = float2{weight.x * scale.x, weight.y * scale.y};
            }
            reinterpret_cast<DF_SHARED float2 *>(column_scales(0))[pair] = weight;
        }
        block_barrier();
    }

    // The weights of four entries, of which only the first `count` may exist.
    static DF_KERNEL_FN void weigh_four(DF_SHARED const float *from, int count,
                                        DF_LOCAL float &weight, DF_SHARED float *to) {
        float decay[4];
        float weights[4];
        load_quad(from, decay);
        DF_UNROLL
        for (int i = 3; i >= 0; i--) {
            weights[i] = weight;
            weight *= i < count ? decay[i] : 1.0F;
        }
        *reinterpret_cast<DF_SHARED float4 *>(to) =
            make_float4(weights[0], weights[1], weights[2], weights[3]);
    }

    // By one thread: W and G of `count` entries from `first` on, of which the last is the token's.
    DF_KERNEL_FN void weigh(int member, int first, int count, int list) const DF_LOCAL {
        DF_SHARED const float *from = decays(member) + first;
        DF_SHARED float *to = weights(list);
        float weight = 1.0F;
        int at = df_max(count - 1, 0) & ~3;
        weigh_four(from + at, count - at, weight, to + at);
        DF_NO_UNROLL
        for (at -= 4; at >= 0; at -= 4) {
            weigh_four(from + at, 4, weight, to + at);
        }
        to[DF_LONGEST_PERIOD] = weight;
    }
};

} // namespace df
