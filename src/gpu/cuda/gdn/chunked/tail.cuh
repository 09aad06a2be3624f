// The last tokens of a prompt, when they are as few as a window, go through the exact path's own
// stages and recurrence. See chunked_length. Such a tail takes a chunk's turn and its buffers:
// q and k come in the key record, the gates in the head's, and v and o lie in the token tile.
#pragma once

#include "gpu/cuda/gdn/chunked/records.cuh"
#include "gpu/gdn/stages.h"
#include "gpu/gdn/state.h"

namespace df::chunked {

template <int kColumns> using TailRows = float[kLongestWindow][kColumns];

// q, then k, then the decays of a head that has one per channel.
constexpr int kTailDecays = 2;
template <int kColumns> DF_KERNEL_FN TailRows<kColumns> *tail_keys(KeyRecord<kColumns> &record) {
    static_assert((kTailDecays + 1) * sizeof(TailRows<kColumns>) <= sizeof(record));
    return reinterpret_cast<TailRows<kColumns> *>(record.panels);
}

// Each token's decay and beta.
DF_KERNEL_FN float2 *tail_gates(HeadRecord &record) {
    return reinterpret_cast<float2 *>(record.decay);
}

// The state stays where the tensor cores left it. Of each 16 columns, a lane has two pairs 8 apart.
struct SumLanes {
    static DF_KERNEL_FN int part(int lane) { return lane % 4; }
    static DF_KERNEL_FN int row(int lane) { return lane / 4; }

    static DF_KERNEL_FN float row_sum(const float (&partials)[4]) {
        float low = partials[0] + partials[1];
        float high = partials[2] + partials[3];
        DF_UNROLL
        for (int mask = 1; mask < 4; mask *= 2) {
            low += shuffle_xor(low, mask);
            high += shuffle_xor(high, mask);
        }
        return low + high;
    }

    // Where a column of q or k goes, so that a lane finds its four side by side.
    static DF_KERNEL_FN int place_of(int column) {
        return (column & ~14) | (column & 6) << 1 | (column & 8) >> 2;
    }
};

// A warp makes q, k or v for up to kTokens of the tail, from its token `first` on.
template <class Element, int kTokens, int kColumns>
DF_KERNEL_FN void prepare_tail_run(const df_job &job, const df_sequence &sequence, df_strip strip,
                                   int first, TailRows<kColumns> &rows) {
    const int lane = lane_index();
    const int token = chunked_length(sequence.length) + first;
    if (token >= sequence.length) {
        return;
    }
    __builtin_assume(token >= kChunk); // so the history is out of reach
    const Run run = {token, df_min(sequence.length - token, kTokens)};
    RawViews views = raw_views(job, strip_views(job, strip, lane), sequence, 0);
    views.inputs.type = Element::kType;
    RunBits<kColumns / 32, kTokens> bits = {};
    float x[kTokens][kColumns / 32];
    fetch_run(job, views, run, lane, bits);
    prepare_run(job, views, run, false, lane, bits, x);
    const int place = strip.input == DF_V ? lane : SumLanes::place_of(lane);
    DF_UNROLL
    for (int t = 0; t < kTokens; t++) {
        DF_UNROLL
        for (int j = 0; j < kColumns / 32; j++) {
            rows[first + t][place + 32 * j] = lane + 32 * j < strip.size ? x[t][j] : -0.0F;
        }
    }
}

// By a warp.
DF_KERNEL_FN void write_tail_gates(const df_job &job, const df_sequence &sequence, int head,
                                   HeadRecord &record) {
    const int token = df_min(chunked_length(sequence.length) + lane_index(), sequence.length - 1);
    const Gates gates = prepare_gates(job, fetch_gates(job, sequence.begin + token, head));
    tail_gates(record)[lane_index()] = {gates.decay, gates.beta};
}

// By a warp, for the tail's token `t`.
template <int kColumns>
DF_KERNEL_FN void write_tail_decays(const df_job &job, const df_sequence &sequence, int head, int t,
                                    TailRows<kColumns> &rows) {
    const int token = df_min(chunked_length(sequence.length) + t, sequence.length - 1);
    float decays[kColumns / 32];
    prepare_channel_decays(job, sequence.begin + token, head, lane_index(), decays);
    DF_UNROLL
    for (int j = 0; j < kColumns / 32; j++) {
        rows[t][SumLanes::place_of(lane_index()) + 32 * j] = decays[j];
    }
}

// A warp takes its 16 rows of the state through `count` tokens. `outputs` is at their v.
template <int kBlocks>
DF_KERNEL_FN void advance_exactly(Sums (&sums)[kBlocks], float *shared, StagedTokens tokens,
                                  int count, bool per_channel) {
    using Exact = State<kBlocks, 2, SumLanes>;
    Exact state;
    const auto for_each_pair = [&](auto action) {
        DF_UNROLL
        for (int i = 0; i < 4 * kBlocks; i++) {
            action(sums[i / 4].pair[i % 4], state.s[i % 2][i / 4] + (i & 2));
        }
    };
    for_each_pair([](const float2 &pair, float *two) {
        two[0] = pair.x;
        two[1] = pair.y;
    });
    TokenSink sink = {shared + tokens.v + Exact::spoken_row(lane_index()), tokens.v_stride};
    state.template advance<true>(shared, tokens, count, per_channel, lane_index(), sink);
    for_each_pair([](float2 &pair, const float *two) { pair = {two[0], two[1]}; });
}

} // namespace df::chunked
