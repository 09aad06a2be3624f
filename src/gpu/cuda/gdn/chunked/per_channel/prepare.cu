// The prepare kernel for decay per channel, on Hopper. The plan and the solve are those of decay
// per head.
//
// An item is a chunk of one value head. A block has two crews of 8 warps, which take its items by
// turns, so that the long solves of one run beside the element-wise work of the other.
#include "gpu/cuda/gdn/chunked/kernels.cuh"

#include "gpu/cuda/gdn/chunked/key_inputs.cuh"
#include "gpu/cuda/gdn/chunked/per_channel/decay_inputs.cuh"
#include "gpu/cuda/gdn/chunked/per_channel/dots.cuh"
#include "gpu/cuda/gdn/chunked/plan.cuh"
#include "gpu/cuda/mma/products.cuh"

namespace df::chunked {
namespace {

constexpr int kCrews = kPrepareWarps / kGroups;
[[maybe_unused]] constexpr int kCrewThreads = 32 * kGroups;

using BlockPlan = Plan<kPrepareWarps>;

// Index DF_Q or DF_K picks a strip.
template <class Element> struct CrewMemory {
    union {
        struct {
            KeyInputs<kChannelColumns> strips[2];
            DecayInputs decays;
        } inputs;
        GroupedKeys grouped;
    };
    alignas(16) ChannelRow totals[kGroups]; // the decay over each group
    ChannelDots<Element> products;
    ChunkGates gates[2]; // of this item and the next
    PerLane<Convolution> convolutions[2];
    DecayWeights weights;
};

template <class Element> struct Shared {
    CrewMemory<Element> crews[kCrews];
    BlockPlan plan;
};

template <class Element> struct Crew {
    const df_job &job;
    const Segment &segment;
    const BlockPlan &plan;
    CrewMemory<Element> &shared;
    int number;
    int warp; // in the crew; it has the group of that number

    DF_KERNEL_FN void run() const {
        const Item *done = plan.no_item();
        const Item *item = done;
        const Item *next = BlockPlan::item_after(item);
        for (int i = 0; i < number; i++) {
            next = after(next);
        }
        for (int side = 0; item->heads > 0 || next->heads > 0; side ^= 1) {
            if (is_chunk(*item)) {
                write_rows(*item, shared.gates[side]);
                barrier();
            } else if (DF_RARELY(item->is_tail)) {
                write_tail(*item);
            }
            if (warp == kGroups - 1) {
                report(*done); // this warp has no later group, and so the time for a fence
            } else if (is_chunk(*item)) {
                shared.products.take_between(warp, shared.grouped, shared.totals, job.q_scale);
            }
            barrier();
            solve_and_look_ahead(*item, *next, side);
            barrier();
            done = item;
            item = next;
            next = after(after(next));
        }
        if (warp == 0) {
            report(*done);
        }
    }

  private:
    static DF_KERNEL_FN const Item *after(const Item *item) {
        return item->heads > 0 ? BlockPlan::item_after(item) : item;
    }
    static DF_KERNEL_FN bool is_chunk(const Item &item) { return item.heads > 0 && !item.is_tail; }

    DF_KERNEL_FN void barrier() const { wait_at_named_barrier<kCrewThreads>(1 + number); }

    DF_KERNEL_FN const df_sequence &sequence_of(const Item &item) const {
        return plan.piece(item).sequence;
    }
    DF_KERNEL_FN int record_number(const Item &item) const {
        return item.chunk * job.value_heads + item.first_head;
    }
    DF_KERNEL_FN HeadRecord &record(const Item &item) const {
        return segment.heads[record_number(item)];
    }
    DF_KERNEL_FN df_strip strip_of(const Item &item, int input) const {
        return df_strip_of(&job, input, item.key_head);
    }

    // Tells the scan, a barrier or more after the item's last write.
    DF_KERNEL_FN void report(const Item &item) const {
        if (item.heads > 0 && lane_index() == 0) {
            fence_device();
            set_flag(segment.ready + item.index, 1);
        }
        warp_barrier();
    }

    DF_KERNEL_FN void solve_and_look_ahead(const Item &item, const Item &next, int side) const {
        ChannelDots<Element> &products = shared.products;
        if (is_chunk(next)) {
            start_copies(next);
        }
        if (is_chunk(item) && warp < 2) {
            invert_two(products.inverses, shared.gates[side], 2 * warp);
        } else if (is_chunk(item)) {
            products.make_operand(segment, warp - 2);
        }
        barrier();
        if (warp < kChunkBlocks && is_chunk(item)) {
            solve_row<true, Element>(segment, record_number(item), products.inverses,
                                     shared.gates[side], products.dots, warp);
        } else if (warp >= kChunkBlocks && is_chunk(next)) {
            look_ahead(next, warp - kChunkBlocks, shared.gates[1 - side]);
        }
        wait_for_copies();
    }

    DF_KERNEL_FN void start_copies(const Item &item) const {
        const df_sequence &sequence = sequence_of(item);
        const int first = kWarpTokens * warp;
        if (segment.buffers_keys) {
            shared.inputs.strips[warp % 2].template start_copies<kCrewThreads / 2>(
                job, sequence, strip_of(item, warp % 2), item.token, warp / 2 * 32 + lane_index());
        } else {
            DF_NO_UNROLL
            for (int input = DF_Q; input <= DF_K; input++) {
                shared.inputs.strips[input].gather(job, sequence, strip_of(item, input), item.token,
                                                   first);
            }
        }
        shared.inputs.decays.start_copies(
            job, item.first_head, warp, sequence.begin + item.token + first,
            plan.tokens_of(item) - first, segment.decay_vecs_are_aligned);
    }

    DF_KERNEL_FN void look_ahead(const Item &item, int task, ChunkGates &gates) const {
        if (task <= DF_K) {
            const df_strip strip = strip_of(item, task);
            shared.convolutions[task].set(Convolution::of(job, strip, lane_channel()));
            if (item.token == 0) {
                shared.inputs.strips[task].template put_history<Element>(job, plan.piece(item),
                                                                         strip);
            }
        } else if (task == DF_K + 1) {
            write_gates<true>(job, item.first_head, sequence_of(item).begin + item.token,
                              plan.tokens_of(item), gates, record(item));
        } else {
            shared.weights.load(job, item.first_head);
        }
    }

    // q_scale comes later.
    DF_KERNEL_FN void take_strip(Group (&x)[1], int input) const {
        convolve<Element>(job, shared.convolutions[input].get(),
                          shared.inputs.strips[input].take(kWarpTokens * warp, lane_channel()),
                          [&](int t, const Channels &values) { x[0][t] = values; });
        const float scales = unit_scales<32>(job, x);
        DF_UNROLL
        for (int t = 0; t < kWarpTokens; t++) {
            x[0][t] = x[0][t] * of_token<32>(scales, t);
        }
    }

    // So that all products see the same keys where nothing decays. Returns sums_of_squares.
    static DF_KERNEL_FN float round_keys(Group (&keys)[1]) {
        DF_UNROLL
        for (Channels &key : keys[0]) {
            key = unpack<Element>(pack<Element>(key));
        }
        return sums_of_squares<32>(keys);
    }

    // Writes the group's rows of the records, and its dot products with itself.
    DF_KERNEL_FN void write_rows(const Item &item, ChunkGates &gates) const {
        Group queries;
        Group keys[1] = {};
        Group decays;
        // A loop, because this kernel waits for its instructions more than for anything else.
        DF_NO_UNROLL
        for (int input = DF_Q; input <= DF_K; input++) {
            memcpy(queries, keys, sizeof(queries));
            take_strip(keys, input);
        }
        const bool fits_beta = DF_RARELY(segment.may_reflect && job.normalize_qk);
        const float square = fits_beta ? round_keys(keys) : 1.0F;
        shared.inputs.decays.take(decays, job, shared.weights, warp);
        end_decays(decays, plan.tokens_of(item) - kWarpTokens * warp);
        store_channels(shared.totals[warp], total_of_good_tokens(item, keys[0], decays));
        if (DF_RARELY(!stops_only_at_ends(job.batch) && has_stop(item))) {
            StopRecord &stop = segment.stops[item.index];
            DF_UNROLL
            for (int t = 0; t < kWarpTokens; t++) {
                store_channels(stop.keys[kWarpTokens * warp + t], keys[0][t]);
                store_channels(stop.decays[kWarpTokens * warp + t], decays[t]);
            }
        }
        barrier(); // the inputs have been read, too
        if (fits_beta && lane_index() % 4 == 0) {
            fit_beta_to_key<Element>(gates, record(item), kWarpTokens * warp + lane_index() / 4,
                                     plan.tokens_of(item), square);
        }
        write_decayed_keys<Element>(segment.decayed[item.index], warp, keys[0], decays,
                                    decay_over(kGroups - 1, -1));
        shared.products.take_within(warp, keys[0], queries, decays, decay_over(0, 1), job.q_scale,
                                    shared.grouped,
                                    kept(segment.key_record<kChannelColumns>(item.index).panels));
    }

    // Over the groups from `group` up to the warp's own.
    DF_KERNEL_FN Channels decay_over(int group, int step) const {
        Channels decay = no_decay();
        DF_NO_UNROLL
        for (; group != warp; group += step) {
            decay = decay * load_channels(shared.totals[group]);
        }
        return decay;
    }

    // Replaces the values that are not finite. Returns the warp's first token with one, or kChunk.
    DF_KERNEL_FN int replace_bad_values(Group &x, float replacement) const {
        int first_bad = kChunk;
        DF_UNROLL
        for (int i = kWarpTokens * kLaneChannels - 1; i >= 0; i--) {
            float &value = x[i / kLaneChannels].value[i % kLaneChannels];
            first_bad = isfinite(value) ? first_bad : kWarpTokens * warp + i / kLaneChannels;
            value = isfinite(value) ? value : replacement;
        }
        return __reduce_min_sync(~0U, first_bad);
    }

    // The group's decay, once its bad tokens are cleared. See bad_tokens.cuh.
    DF_KERNEL_FN Channels total_of_good_tokens(const Item &item, Group &keys, Group &decays) const {
        Channels total = total_decay(decays);
        Channels sums = total;
        DF_UNROLL
        for (int i = 0; i < kWarpTokens * kLaneChannels; i++) {
            sums.value[i % kLaneChannels] += keys[i / kLaneChannels].value[i % kLaneChannels];
        }
        const float sum = (sums.value[0] + sums.value[1]) + (sums.value[2] + sums.value[3]);
        if (DF_RARELY(__any_sync(~0U, !isfinite(sum)))) {
            const int first_bad =
                df_min(replace_bad_values(keys, 0.0F), replace_bad_values(decays, 1.0F));
            spoil_record(record(item), first_bad, plan.tokens_of(item));
            total = total_decay(decays);
        }
        return total;
    }

    // Whether a state is written after one of the chunk's tokens but the last.
    DF_KERNEL_FN bool has_stop(const Item &item) const {
        const df_sequence &sequence = sequence_of(item);
        df_stop_walk walk = df_walk_stops(&job.batch, sequence, item.token);
        return df_next_stop(&job.batch, sequence, &walk, item.token + plan.tokens_of(item) - 1)
                   .slot >= 0;
    }

    DF_KERNEL_FN void write_tail(const Item &item) const {
        constexpr int kRunTokens = 2 * kLongestWindow / kGroups;
        const df_sequence &sequence = sequence_of(item);
        auto *rows = tail_keys(segment.key_record<kChannelColumns>(item.index));
        prepare_tail_run<Element, kRunTokens>(job, sequence, strip_of(item, warp % 2),
                                              warp / 2 * kRunTokens, rows[warp % 2]);
        DF_NO_UNROLL
        for (int t = kGroups - 1 - warp; t < plan.tokens_of(item); t += kGroups) {
            write_tail_decays(job, sequence, item.first_head, t, rows[kTailDecays]);
        }
        if (warp == kGroups / 2) {
            write_tail_gates(job, sequence, item.first_head, record(item));
        }
    }
};

template <class Element> DF_KERNEL_FN void run_block(const df_job &job, const Segment &segment) {
    auto &shared = shared_memory<Shared<Element>>();
    const int warp = warp_uniform(static_cast<int>(threadIdx.x / 32)) & (kPrepareWarps - 1);
    const int crew = warp / kGroups;
    shared.crews[crew].products.clear(static_cast<int>(threadIdx.x % kCrewThreads), kCrewThreads);
    shared.plan.start(job, segment, warp);
    block_barrier();
    let_later_kernels_start();
    Crew<Element>{job, segment, shared.plan, shared.crews[crew], crew, warp % kGroups}.run();
    // The next kernel takes this one's end for the end of all before it.
    if (blockIdx.x == 0) {
        pdl_wait();
    }
}

template <class Element, bool kIsTuned>
__global__ void __launch_bounds__(32 * kPrepareWarps, 1)
    prepare(const __grid_constant__ df_job job, const __grid_constant__ Segment segment) {
    if constexpr (DF_HAS_WGMMA && kIsTuned) {
        run_block<Element>(tuned_job<Element, true>(job), tuned_segment(segment));
    } else if constexpr (DF_HAS_WGMMA) {
        run_block<Element>(job, segment);
    }
}

static_assert(kCrews == 2 && sizeof(Shared<F16>) <= kHopperSharedBytes);

template <bool kIsTuned>
TypedKernels kernels_of(const char *bf16_name, const char *f16_name) noexcept {
    return {{bf16_name, prepare<Bf16, kIsTuned>, sizeof(Shared<Bf16>)},
            {f16_name, prepare<F16, kIsTuned>, sizeof(Shared<F16>)}};
}

TypedKernels kernels = kernels_of<false>("chunked_prepare_kda_bf16", "chunked_prepare_kda_f16");
TypedKernels tuned =
    kernels_of<true>("chunked_prepare_kda_tuned_bf16", "chunked_prepare_kda_tuned_f16");

} // namespace

TypedKernels &per_channel_prepare_kernels(bool is_tuned) { return is_tuned ? tuned : kernels; }

} // namespace df::chunked
