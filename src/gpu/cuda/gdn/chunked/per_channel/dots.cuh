// The dot products of a chunk with decay per channel, in tiles of 8 x 8 tokens.
//
// Within a group they are summed in f32, while the earlier key decays token by token. Between
// groups the decay is cut where the later group starts, and the tensor cores get one part with each
// operand.
#pragma once

#include "gpu/cuda/gdn/chunked/per_channel/decays.cuh"
#include "gpu/cuda/gdn/chunked/solve.cuh"

namespace df::chunked {

// A chunk's keys, decayed only within their groups.
struct GroupedKeys {
    KeyRecord<kChannelColumns> from_start;
    char to_end[kChunk * kChannelColumns * 2];
};

// Sums 32 values over a warp as they come, in 31 shuffles. Lane i gets sum number i.
class WarpSums {
  public:
    // `number` is known at compile time.
    DF_KERNEL_FN void add(int number, float x) {
        DF_UNROLL
        for (int level = 0; level <= kLevels; level++) {
            if (level == kLevels || (number >> level) % 2 == 0) {
                waiting_[level] = x;
                return;
            }
            x = sum_one_of(waiting_[level], x, 1 << level, lane_index());
        }
    }

    DF_KERNEL_FN float own() const { return waiting_[kLevels]; }

  private:
    static constexpr int kLevels = 5;
    float waiting_[kLevels + 1];
};

template <class Element> struct ChannelDots {
    Dots dots;
    // Both hold blocks of L^T at first.
    Inverses inverses;
    PlainBlock key_key[kTriangleBlocks - kChunkBlocks];

    // By `threads` threads, once. Nothing writes above the diagonal later.
    DF_KERNEL_FN void clear(int thread, int threads) {
        DF_NO_UNROLL
        for (int block = thread / 32; block < kTriangleBlocks; block += threads / 32) {
            dots.query_key[block].set({});
        }
    }

    // By a warp. It also writes the group's q and k, and leaves `keys` decayed to the group's end.
    // `before` is the decay over the earlier groups.
    DF_KERNEL_FN void take_within(int group, Group &keys, const Group &queries, const Group &decays,
                                  const Channels &before, float q_scale, GroupedKeys &grouped,
                                  char *record) {
        const GroupRows<Element, kKeyRows> rows(group);
        WarpSums sums;
        Channels from_start = decays[0];
        DF_UNROLL
        for (int t = 0; t < kWarpTokens; t++) {
            from_start = t > 0 ? from_start * decays[t] : from_start;
            DF_UNROLL
            for (int strip = 0; strip < 2; strip++) {
                const Channels x = (strip == 0 ? keys[t] : queries[t]) * from_start;
                const uint32_t offset = panel_offset<kKeyRows>(kChunk * strip, 0);
                rows.store(grouped.from_start.panels + offset, t, x);
                rows.store(record + offset, t, x * before);
            }
            DF_UNROLL
            for (int s = 0; s < t; s++) {
                keys[s] = keys[s] * decays[t];
            }
            // Token t has numbers t^2 on: q with keys 0 to t, then k with those before it.
            DF_UNROLL
            for (int i = 0; i <= 2 * t; i++) {
                const int number = t * t + i;
                sums.add(number % 32,
                         i <= t ? dot(queries[t], keys[i]) : dot(keys[t], keys[i - t - 1]));
                if (number % 32 == 31) {
                    put_within(group, number - 31 + kept(lane_index()), sums.own(), q_scale);
                }
            }
        }
        const GroupRows<Element, kChunk> end_rows(group);
        DF_UNROLL
        for (int t = 0; t < kWarpTokens; t++) {
            end_rows.store(grouped.to_end, t, keys[t]);
        }
    }

    // By a warp, for the keys of `group` and all later groups. `totals` has each group's decay.
    DF_KERNEL_FN void take_between(int group, const GroupedKeys &grouped, const ChannelRow *totals,
                                   float q_scale) {
        constexpr int kPairs = kChannelColumns / 8;
        const uint32_t lane = kept(lane_index());
        float2 earlier[kPairs];
        DF_UNROLL
        for (int i = 0; i < kPairs; i += 4) {
            const Fragment four = load_fragment(
                shared_offset(grouped.to_end) +
                panel_offset<kChunk>(kWarpTokens * group + lane % 8, 8 * (i + lane / 8)));
            DF_UNROLL
            for (int j = 0; j < 4; j++) {
                earlier[i + j] = Element::unpack(four.word[j]);
            }
        }
        // The left operand is the later group's k above its q.
        uint32_t left[kPanelColumns / kBlock];
        DF_UNROLL
        for (int depth = 0; depth < kPanelColumns / kBlock; depth++) {
            left[depth] = held(shared_offset(grouped.from_start.panels) +
                               panel_offset<kKeyRows>(lane % 8 + lane / 8 % 2 * kChunk,
                                                      kBlock * depth + lane / 16 * 8));
        }
        DF_NO_UNROLL
        for (int later = group + 1; later < kGroups; later++) {
            // A chain of products for each panel.
            float2 with_keys[2] = {};
            float2 with_queries[2] = {};
            DF_UNROLL
            for (int i = 0; i < kPairs / 2; i++) {
                const int panel = i % 2;
                const float2 *right = earlier + offset32(4 * panel + i / 2, 2);
                mma_16_bit<std::is_same_v<Element, Bf16>>(
                    with_keys[panel], with_queries[panel],
                    load_fragment(left[i / 2] +
                                  (kKeyRows * panel + kWarpTokens * later) * kPanelRowBytes),
                    {Element::pack(right[0]), Element::pack(right[1])});
            }
            const float2 with_key = with_keys[0] + with_keys[1];
            const float2 with_query = with_queries[0] + with_queries[1];
            DF_UNROLL
            for (int i = 0; i < kPairs; i++) {
                earlier[i] = earlier[i] * column_factors(totals[later], i / 2, i % 2 * 2);
            }
            const int t = kWarpTokens * later + row_of_quarter(0);
            const int s = kWarpTokens * group + column_of_quarter(0);
            reinterpret_cast<float2 &>(query_key_at(t, s)) = with_query * q_scale;
            key_key_at(t, s) = with_key.x;
            key_key_at(t, s + 1) = with_key.y;
        }
    }

    // By a warp, once all tiles are written.
    DF_KERNEL_FN void make_operand(const Segment &segment, int block) {
        Sums minus;
        DF_UNROLL
        for (int i = 0; i < 4; i++) {
            minus.pair[i] = key_key[block].quarter(i) * -1.0F;
        }
        dots.set_minus_key_key<Element>(segment, block, minus);
    }

  private:
    static DF_KERNEL_FN float dot(const Channels &a, const Channels &b) {
        float sum = a.value[0] * b.value[0];
        DF_UNROLL
        for (int c = 1; c < kLaneChannels; c++) {
            sum = fmaf(a.value[c], b.value[c], sum);
        }
        return sum;
    }

    // These two take a token of the chunk and one that is not later.

    DF_KERNEL_FN float &query_key_at(int t, int s) {
        const int quarter = (t >> 3 & 1) + (s >> 2 & 2);
        return dots.query_key[triangle_index(t >> 4, s >> 4)].float_of((t & 7) * 4 + (s >> 1 & 3),
                                                                       2 * quarter + (s & 1));
    }

    DF_KERNEL_FN float &key_key_at(int t, int s) {
        const int row = t >> 4;
        const int column = s >> 4;
        PlainBlock &block =
            row == column ? inverses[row] : key_key[triangle_index(row - 1, column)];
        return block.row[s & 15][t & 15];
    }

    DF_KERNEL_FN void put_within(int group, int number, float sum, float q_scale) {
        int t = 0;
        DF_UNROLL
        for (int root = 1; root < kWarpTokens; root++) {
            t += number >= root * root ? 1 : 0;
        }
        const int i = number - t * t;
        const int first = kWarpTokens * group;
        float *place = i <= t ? &query_key_at(first + t, first + i)
                              : &key_key_at(first + t, first + i - t - 1);
        *place = i <= t ? sum * q_scale : sum;
    }
};

} // namespace df::chunked
