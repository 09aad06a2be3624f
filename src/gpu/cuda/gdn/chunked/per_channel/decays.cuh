// Decay per channel within a chunk. A warp takes a group of 8 tokens, as in rows.cuh.
//
// Every factor is a product of single tokens' decays, and nothing is divided by one. So no decay is
// too strong, and a token's factors do not depend on later tokens.
#pragma once

#include "gpu/cuda/gdn/chunked/rows.cuh"
#include "gpu/cuda/gdn/chunked/tail.cuh"

namespace df::chunked {

constexpr int kGroups = kChunk / kWarpTokens;

DF_KERNEL_FN Channels no_decay() { return {{1.0F, 1.0F, 1.0F, 1.0F}}; }

using Group = Channels[kWarpTokens];
using ChannelRow = float[kChannelColumns];

DF_KERNEL_FN Channels channels_of(float4 x) { return {{x.x, x.y, x.z, x.w}}; }

DF_KERNEL_FN Channels load_channels(const ChannelRow &row) {
    return channels_of(reinterpret_cast<const float4 *>(row)[lane_index()]);
}

DF_KERNEL_FN void store_channels(ChannelRow &row, const Channels &x) {
    reinterpret_cast<float4 *>(row)[lane_index()] = {x.value[0], x.value[1], x.value[2],
                                                     x.value[3]};
}

// The lane's places in a group's rows of a matrix in panels.
template <class Element, int kRows> class GroupRows {
  public:
    DF_KERNEL_FN explicit GroupRows(int group)
        : first_(held(panel_offset<kRows>(kWarpTokens * group, lane_channel()))) {}

    DF_KERNEL_FN void store(char *panels, int t, const Channels &x) const {
        *reinterpret_cast<Packed *>(panels + (first_ ^ panel_offset<kRows>(t, 0))) =
            pack<Element>(x);
    }

  private:
    uint32_t first_;
};

// The group's tokens from `tokens` on lie past the end.
DF_KERNEL_FN void end_decays(Group &decays, int tokens) {
    if (DF_RARELY(tokens < kWarpTokens)) {
        DF_UNROLL
        for (int t = 0; t < kWarpTokens; t++) {
            decays[t] = t < tokens ? decays[t] : no_decay();
        }
    }
}

DF_KERNEL_FN Channels total_decay(const Group &decays) {
    Channels total = decays[0];
    DF_UNROLL
    for (int t = 1; t < kWarpTokens; t++) {
        total = total * decays[t];
    }
    return total;
}

// `after` is the decay over the later groups, multiplied up from the last.
template <class Element>
DF_KERNEL_FN void write_decayed_keys(DecayedKeys &decayed, int group, const Group &keys,
                                     const Group &decays, const Channels &after) {
    const GroupRows<Element, kChunk> rows(group);
    Channels to_end = after;
    DF_UNROLL
    for (int t = kWarpTokens - 1; t >= 0; t--) {
        rows.store(decayed.panels, t, keys[t] * to_end);
        to_end = to_end * decays[t];
    }
    if (group == 0) {
        DF_UNROLL
        for (int c = 0; c < kLaneChannels; c += 2) {
            *reinterpret_cast<float2 *>(decayed.decay + SumLanes::place_of(lane_channel() + c)) = {
                to_end.value[c], to_end.value[c + 1]};
        }
    }
}

// By kWarps warps of the scan. It gives the bits that prepare would for a chunk of `tokens`.
template <class Element, int kWarps>
DF_KERNEL_FN void write_keys_to_stop(DecayedKeys &decayed, const StopRecord &record, int tokens,
                                     int warp) {
    const auto load_group = [](Group &x, const ChannelRow *rows) {
        DF_UNROLL
        for (int t = 0; t < kWarpTokens; t++) {
            x[t] = channels_of(__ldcg(reinterpret_cast<const float4 *>(rows[t]) + lane_index()));
        }
    };
    Channels after = no_decay();
    DF_NO_UNROLL
    for (int group = kGroups - 1; group >= warp; group--) {
        Group decays;
        load_group(decays, record.decays + offset32(group, kWarpTokens));
        end_decays(decays, tokens - kWarpTokens * group);
        if (group % kWarps == warp) {
            Group keys;
            load_group(keys, record.keys + offset32(group, kWarpTokens));
            write_decayed_keys<Element>(decayed, group, keys, decays, after);
        }
        after = after * total_decay(decays);
    }
}

} // namespace df::chunked
