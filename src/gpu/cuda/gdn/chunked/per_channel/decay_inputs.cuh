// A chunk's `a` and a head's weights for it in shared memory, and the decays that they give.
#pragma once

#include "gpu/cuda/gdn/chunked/gates.cuh"
#include "gpu/cuda/gdn/chunked/per_channel/decays.cuh"

namespace df::chunked {

// log2(1 + 2^x), within 1e-5 of itself, in a third of vf_softplus's instructions.
DF_KERNEL_FN float log2_softplus(float x) {
    const float small = fast_exp2(-fabsf(x));
    // The unit's logarithm has an absolute error, which slow channels would add up.
    const float series = small * fmaf(small, fmaf(small, kLog2E / 3, -kLog2E / 2), kLog2E);
    return max_or_nan(x, 0.0F) + (small < 1.0F / 32 ? series : __log2f(1.0F + small));
}

struct alignas(16) DecayWeights {
    ChannelRow dt_bias;
    float rate;

    // By a warp.
    DF_KERNEL_FN void load(const df_job &job, int head) {
        const uint32_t bits = fetch_first(gate_views(job, head).decay_weight, job.makes_decay);
        Channels own;
        load_floats(own.value, job.weights.dt_bias, head * job.key_size + lane_channel(),
                    job.makes_decay && lane_channel() < job.key_size);
        store_channels(dt_bias, own);
        store_shared_if(lane_index() == 0, &rate, decay_rate(job, bits));
    }
};

// A warp has the same group in both calls. Rows keep the type of `a`.
class DecayInputs {
  public:
    // The group has `tokens` rows of the batch from `row` on, if that is fewer than all.
    DF_KERNEL_FN void start_copies(const df_job &job, int head, int group, int row, int tokens,
                                   bool is_aligned) {
        const df_tensor a = df_tensor_at(job.inputs[DF_A], row, offset32(head, job.key_size));
        const int bytes = df_type_bytes(a.type);
        auto *rows = rows_ + offset32(group, kWarpTokens);
        if (DF_RARELY(!is_aligned)) {
            DF_NO_UNROLL
            for (int t = 0; t < kWarpTokens; t++) {
                uint32_t bits[kLaneChannels] = {};
                fetch_row(lane_view(a, t, 0, lane_index()), t < tokens ? job.key_size : 0,
                          lane_index(), bits);
                DF_UNROLL
                for (int j = 0; j < kLaneChannels; j++) {
                    store_bits(reinterpret_cast<char *>(rows[t]) +
                                   offset32(lane_index() + 32 * j, bytes),
                               a.type, bits[j]);
                }
            }
        } else if (const int offset = 16 * lane_index(); offset < kChannelColumns * bytes) {
            const int end = offset < job.key_size * bytes ? tokens : 0;
            DF_UNROLL
            for (int t = 0; t < kWarpTokens; t++) {
                start_copy_16_or_zeros(rows[t] + lane_channel(), a.data + t * a.row_bytes + offset,
                                       t < end);
            }
        }
    }

    DF_KERNEL_FN void take(Group &decays, const df_job &job, const DecayWeights &weights,
                           int group) const {
        const auto *rows = rows_ + offset32(group, kWarpTokens);
        const int type = job.inputs[DF_A].type;
        if (type == DF_TYPE_BF16) {
            widen_rows<Bf16>(decays, rows);
        } else if (type == DF_TYPE_F16) {
            widen_rows<F16>(decays, rows);
        } else {
            DF_UNROLL
            for (int t = 0; t < kWarpTokens; t++) {
                decays[t] = load_channels(rows[t]);
            }
        }
        const Channels dt_bias = load_channels(weights.dt_bias);
        const float rate = weights.rate;
        const auto exponentiate = [&](auto log2_decay) {
            DF_UNROLL
            for (int i = 0; i < kWarpTokens * kLaneChannels; i++) {
                float &a = decays[i / kLaneChannels].value[i % kLaneChannels];
                a = fast_exp2(log2_decay(a + dt_bias.value[i % kLaneChannels]));
            }
        };
        if (job.weights.log_decay_bound < 0) {
            exponentiate([&](float x) { return bounded_log2_decay(job, rate, x); });
        } else if (job.makes_decay) {
            exponentiate([&](float x) { return rate * log2_softplus(x * kLog2E); });
        } else if (job.decay_is_log) {
            exponentiate([](float x) { return x * kLog2E; });
        }
    }

  private:
    template <class Type> static DF_KERNEL_FN void widen_rows(Group &x, const ChannelRow *rows) {
        DF_UNROLL
        for (int t = 0; t < kWarpTokens; t++) {
            x[t] = unpack<Type>(reinterpret_cast<const Packed *>(rows[t])[lane_index()]);
        }
    }

    alignas(16) ChannelRow rows_[kChunk];
};

} // namespace df::chunked
