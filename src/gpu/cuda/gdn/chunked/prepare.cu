// The part of chunked prefill that needs no state: q, k, the gates, T and P.
//
// A block takes one item at a time, earliest chunks first. The work is cut into tasks for single
// warps, in two phases. The long solves of one item run beside the convolutions of the next.
#include "gpu/cuda/gdn/chunked/kernels.cuh"

#include "gpu/cuda/gdn/chunked/key_inputs.cuh"
#include "gpu/cuda/gdn/chunked/plan.cuh"
#include "gpu/cuda/gdn/chunked/solve.cuh"
#include "gpu/cuda/gdn/chunked/tail.cuh"
#include "gpu/cuda/mma/products.cuh"

namespace df::chunked {
namespace {

constexpr int kWarps = kPrepareWarps;
constexpr int kThreads = 32 * kWarps;
constexpr int kDotTasks = kTriangleBlocks / 2;
constexpr int kStrips = 2; // K, then Q
constexpr int kTailRunTokens = kStrips * kLongestWindow / kWarps;

// A row of q or k takes this many lanes, and this many passes.
template <int kColumns>
constexpr int kRowLanes = kColumns < kWarpChannels ? kColumns / kLaneChannels : 32;
template <int kColumns> constexpr int kPasses = (kColumns + kWarpChannels - 1) / kWarpChannels;

template <int kColumns> struct Shared {
    KeyRecord<kColumns> keys;
    Dots dots;
    Inverses inverses[kTeamHeads];
    ChunkGates gates[2][kTeamHeads]; // of this item and the next
    PerLane<Convolution> convolutions[kStrips][kPasses<kColumns>];
    Plan<kWarps> plan;
    int next_task, solved;
    KeyInputs<kColumns> inputs[kStrips]; // absent without buffers_keys
};

// NOLINTBEGIN(clang-analyzer-security.ArrayBound): it cannot see that heads <= kTeamHeads
template <class Element, int kColumns> struct Block {
    const df_job &job;
    const Segment &segment;
    Shared<kColumns> &shared;
    int warp;

    DF_KERNEL_FN void run() const {
        prefetch_first_item();
        shared.plan.start(job, segment, warp);

        const Item *item = shared.plan.no_item();
        for (int round = 0;; round++) {
            const Item *next = Plan<kWarps>::item_after(item);
            multiply_and_look_ahead(*item, *next, round % 2);
            block_barrier();
            // The scan starts once every block has come here. It finds its pieces and no stale
            // flag.
            let_later_kernels_start();
            solve_and_convolve(*item, *next, round % 2);
            if (next->heads == 0) {
                break;
            }
            block_barrier();
            item = next;
        }
        // The next kernel takes this one's end for the end of all before it.
        if (blockIdx.x == 0) {
            pdl_wait();
        }
    }

  private:
    static constexpr int kTaskRows = kWarpTokens * 32 / kRowLanes<kColumns>;
    static constexpr int kRowTasks = kKeyRows / kTaskRows;

    DF_KERNEL_FN bool buffers_keys() const { return DF_HAS_WGMMA && segment.buffers_keys; }

    DF_KERNEL_FN int value_head(const Item &item, int member) const {
        return item.first_head + member * (job.tiled_heads ? job.key_heads : 1);
    }
    DF_KERNEL_FN int record_number(const Item &item, int member) const {
        return item.chunk * job.value_heads + value_head(item, member);
    }
    DF_KERNEL_FN HeadRecord &record(const Item &item, int member) const {
        return segment.heads[record_number(item, member)];
    }
    DF_KERNEL_FN df_strip strip_of(int key_head, int strip) const {
        return df_strip_of(&job, strip == 0 ? DF_K : DF_Q, key_head);
    }

    static DF_KERNEL_FN int channel_of_pass(int pass) {
        return kWarpChannels * pass + lane_channel() % kColumns;
    }

    // Asks the L2 cache for a chunk that starts at `row`: a strip, and one of a and b.
    DF_KERNEL_FN void prefetch_inputs(int key_head, int head, int side, int row, int end) const {
        const df_strip strip = strip_of(key_head, side);
        end = df_min(row + kChunk, end);
        prefetch_rows(df_strip_input(&job, strip), strip.size, row, end);
        const df_tensor a = job.inputs[DF_A];
        const df_tensor b = job.inputs[DF_B];
        for (row += lane_index(); row < end; row += 32) {
            prefetch(df_tensor_at(side == 0 ? a : b, row, head).data);
        }
    }

    // A guess that holds for one long prompt, made while the kernel before is still running.
    DF_KERNEL_FN void prefetch_first_item() const {
        if (warp >= kStrips) {
            return;
        }
        const int chunk = segment.first_chunk + static_cast<int>(blockIdx.x / segment.teams);
        const int key_head = static_cast<int>(blockIdx.x % job.key_heads);
        const int head = df_value_head(&job, key_head, 0);
        prefetch_inputs(key_head, head, warp, df_min(chunk, job.batch.tokens / kChunk) * kChunk,
                        job.batch.tokens);
        const df_strip strip = strip_of(key_head, warp);
        if (job.has_pre && lane_channel() < strip.size) {
            prefetch(df_tensor_at(job.weights.conv, strip.channel + lane_channel(), 0).data);
        }
        if (job.batch.has_no_indices && chunk == 0) {
            prefetch_history(job, Piece{}, strip);
        }
        if (job.makes_decay) {
            prefetch(column_at(job.weights.decay, head));
            prefetch(column_at(job.weights.dt_bias, head));
        }
    }

    // The first phase: all that reads this item's key record, and what the next one needs early.
    DF_KERNEL_FN void multiply_and_look_ahead(const Item &item, const Item &next, int side) const {
        const int inverts = 2 * item.heads;
        const int products = item.heads > 0 && !item.is_tail ? inverts + kDotTasks : 0;
        if (buffers_keys() && next.heads > 0) {
            const int index = warp % kStrips;
            shared.inputs[index].template start_copies<kThreads / kStrips>(
                job, shared.plan.piece(next).sequence, strip_of(next.key_head, index), next.token,
                32 * (warp / kStrips) + lane_index());
        }
        if (threadIdx.x == 0) {
            shared.next_task = kWarps;
            shared.solved = 0;
        }
        DF_NO_UNROLL
        for (int task = warp; task < products; task += kWarps) {
            if (task < inverts) {
                take_diagonal_dots<Element>(shared.inverses[task / 2], shared.keys, task % 2 * 2);
                if (DF_RARELY(segment.may_reflect && job.normalize_qk)) {
                    const int t = task % 2 * 32 + lane_index();
                    fit_beta_to_key<Element>(
                        shared.gates[side][task / 2], record(item, task / 2), t,
                        shared.plan.tokens_of(item),
                        shared.inverses[task / 2][t / kBlock].row[t % kBlock][t % kBlock]);
                    warp_barrier();
                }
                invert_two(shared.inverses[task / 2], shared.gates[side][task / 2], task % 2 * 2);
            } else {
                take_two_dots<Element>(segment, shared.dots, shared.keys, 2 * (task - inverts),
                                       job.q_scale);
            }
        }
        if (next.heads > 0) {
            look_ahead(next, kWarps - 1 - warp, next.key_head != item.key_head, 1 - side);
        }
        wait_for_copies();
    }

    DF_KERNEL_FN void look_ahead(const Item &item, int task, bool changes_weights, int side) const {
        if (task < item.heads) {
            look_ahead_at_gates(item, task, side);
        } else if (const int index = task - item.heads; index < kStrips) {
            look_ahead_at_strip(item, index, changes_weights);
        } else if (buffers_keys() && item.token == 0 && index < 2 * kStrips) {
            shared.inputs[index - kStrips].template put_history<Element>(
                job, shared.plan.piece(item), strip_of(item.key_head, index - kStrips));
        }
    }

    DF_KERNEL_FN void look_ahead_at_gates(const Item &item, int member, int side) const {
        const df_sequence &sequence = shared.plan.piece(item).sequence;
        if (DF_RARELY(item.is_tail)) {
            write_tail_gates(job, sequence, value_head(item, member), record(item, member));
        } else {
            write_gates<false>(job, value_head(item, member), sequence.begin + item.token,
                               shared.plan.tokens_of(item), shared.gates[side][member],
                               record(item, member));
        }
    }

    DF_KERNEL_FN void look_ahead_at_strip(const Item &item, int index, bool changes_weights) const {
        const df_strip strip = strip_of(item.key_head, index);
        for (int pass = 0; changes_weights && pass < kPasses<kColumns>; pass++) {
            shared.convolutions[index][pass].set(
                Convolution::of(job, strip, channel_of_pass(pass)));
        }
        if (const Item &later = *Plan<kWarps>::item_after(&item); later.heads > 0) {
            const df_sequence &its = shared.plan.piece(later).sequence;
            prefetch_inputs(later.key_head, later.first_head, index, its.begin + later.token,
                            its.begin + its.length);
            if (later.token == 0) {
                prefetch_history(job, shared.plan.piece(later), strip_of(later.key_head, index));
            }
        }
    }

    // The second phase. Free warps take the next task, and the longest solves come first.
    DF_KERNEL_FN void solve_and_convolve(const Item &item, const Item &next, int side) const {
        const int heads = item.is_tail ? 0 : item.heads;
        const int solves = kChunkBlocks * heads;
        if (warp < solves) {
            const int from_last = (warp >= heads) + (warp >= 2 * heads) + (warp >= 3 * heads);
            const int member = warp - from_last * heads;
            solve_row<false, Element>(segment, record_number(item, member), shared.inverses[member],
                                      shared.gates[side][member], shared.dots,
                                      kChunkBlocks - 1 - from_last);
            report_solved(item, solves);
        } else if (DF_RARELY(item.is_tail && warp == kWarps - 1)) {
            report_solved(item, 1);
        }
        if (DF_RARELY(next.is_tail)) {
            write_tail_keys(next);
        } else if (next.heads > 0) {
            DF_NO_UNROLL
            for (int task = warp < solves ? take_task() : warp; task < solves + kRowTasks;
                 task = take_task()) {
                write_key_rows(next, task - solves);
            }
        }
    }

    DF_KERNEL_FN int take_task() const {
        return warp_uniform(lane_index() == 0 ? atomicAdd(&shared.next_task, 1) : 0);
    }

    // The last warp to finish tells the scan.
    DF_KERNEL_FN void report_solved(const Item &item, int solves) const {
        warp_barrier();
        if (lane_index() == 0 && count_in_block(&shared.solved) == solves - 1) {
            fence_device();
            set_flag(segment.ready + item.index, 1);
        }
        warp_barrier();
    }

    // The first tokens go to the last warps, which have no solves.
    DF_KERNEL_FN void write_tail_keys(const Item &item) const {
        const int input = warp % kStrips == 0 ? DF_Q : DF_K;
        prepare_tail_run<Element, kTailRunTokens>(
            job, shared.plan.piece(item).sequence, df_strip_of(&job, input, item.key_head),
            (kWarps - 1 - warp) / kStrips * kTailRunTokens,
            tail_keys(segment.key_record<kColumns>(item.index))[input]);
    }

    // `token` counts from the chunk's first.
    DF_KERNEL_FN RawRows raw_rows(const Item &item, int index, int token, int channel) const {
        if (buffers_keys()) {
            return shared.inputs[index].take(token, channel);
        }
        const Piece &piece = shared.plan.piece(item);
        const df_strip strip = strip_of(item.key_head, index);
        RawRows raw = load_raw(job, piece.sequence, strip, item.token + token, channel,
                               segment.keys_are_aligned);
        add_history<Element>(raw, job, piece, strip, item.token + token, channel);
        return raw;
    }

    // Eight rows of the key record a lane. q_scale comes later, in f32.
    DF_KERNEL_FN void write_key_rows(const Item &item, uint32_t task) const {
        const uint32_t key_row = kTaskRows * task + static_cast<uint32_t>(lane_index()) /
                                                        kRowLanes<kColumns> * kWarpTokens;
        const uint32_t strip = kTaskRows * task / kChunk;
        RawRows raw[kPasses<kColumns>];
        DF_UNROLL
        for (int pass = 0; pass < kPasses<kColumns>; pass++) {
            raw[pass] = raw_rows(item, strip, key_row % kChunk, channel_of_pass(pass));
        }
        Channels x[kPasses<kColumns>][kWarpTokens];
        DF_UNROLL
        for (int pass = 0; pass < kPasses<kColumns>; pass++) {
            convolve<Element>(job, shared.convolutions[strip][pass].get(), raw[pass],
                              [&](int t, const Channels &values) { x[pass][t] = values; });
        }
        const float scales = unit_scales<kRowLanes<kColumns>>(job, x);
        const uint32_t first = panel_offset<kKeyRows>(key_row, channel_of_pass(0));
        char *record = kept(segment.key_record<kColumns>(item.index).panels);
        FiniteWatch<Element> watch;
        DF_UNROLL
        for (int t = 0; t < kWarpTokens; t++) {
            const float scale = of_token<kRowLanes<kColumns>>(scales, t);
            DF_UNROLL
            for (int pass = 0; pass < kPasses<kColumns>; pass++) {
                const Packed packed = pack<Element>(x[pass][t] * scale);
                const uint32_t offset = (first ^ panel_offset<kKeyRows>(t, 0)) +
                                        panel_offset<kKeyRows>(0, kWarpChannels * pass);
                *reinterpret_cast<Packed *>(shared.keys.panels + offset) = packed;
                *reinterpret_cast<Packed *>(record + offset) = packed;
                watch.add(packed);
            }
        }
        // The norm has looked at every channel already.
        const bool may_be_bad = job.normalize_qk ? !(scales > 0.0F) : watch.saw_bad();
        if (DF_RARELY(__any_sync(~0U, may_be_bad && strip == 0))) {
            clear_bad_keys(item, key_row);
        }
    }

    // Of the rows that the warp has just written. The item's gates were written a phase ago.
    DF_KERNEL_FN void clear_bad_keys(const Item &item, uint32_t key_row) const {
        char *copies[] = {shared.keys.panels, segment.key_record<kColumns>(item.index).panels};
        const int tokens = shared.plan.piece(item).sequence.length - item.token;
        DF_NO_UNROLL
        for (int pass = 0; pass < kPasses<kColumns>; pass++) {
            const auto in = [&](int copy, int t) -> Packed & {
                return *reinterpret_cast<Packed *>(
                    copies[copy] + panel_offset<kKeyRows>(key_row + t, channel_of_pass(pass)));
            };
            const int first_bad = clear_bad_tokens<Element, kWarpTokens>(
                static_cast<int>(key_row), [&](int t) { return in(0, t); },
                [&](int t) { in(0, t) = in(1, t) = {}; });
            DF_NO_UNROLL
            for (int member = 0; member < item.heads; member++) {
                spoil_record(record(item, member), first_bad, tokens);
            }
        }
    }
};
// NOLINTEND(clang-analyzer-security.ArrayBound)

template <class Element, int kColumns>
DF_KERNEL_FN void run_block(const df_job &job, const Segment &segment) {
    const int warp = warp_uniform(static_cast<int>(threadIdx.x / 32)) & (kWarps - 1);
    Block<Element, kColumns>{job, segment, shared_memory<Shared<kColumns>>(), warp}.run();
}

// Only the portable scan's width is needed on other GPUs.
template <class Element, int kColumns, bool kIsTuned>
__global__ void __launch_bounds__(kThreads, 1)
    prepare(const __grid_constant__ df_job job, const __grid_constant__ Segment segment) {
    if constexpr (DF_HAS_WGMMA && kIsTuned) {
        run_block<Element, kColumns>(tuned_job<Element>(job), tuned_segment(segment));
    } else if constexpr (DF_HAS_WGMMA || (kColumns == kPortableColumns && !kIsTuned)) {
        run_block<Element, kColumns>(job, segment);
    }
}

constexpr int kPortableInputBytes = kStrips * sizeof(KeyInputs<kPortableColumns>);
static_assert(sizeof(Shared<kPortableColumns>) - kPortableInputBytes <= kLeastSharedBytes);

template <int kColumns, bool kIsTuned = false>
TypedKernels kernels_of(const char *bf16_name, const char *f16_name) noexcept {
    return {{bf16_name, prepare<Bf16, kColumns, kIsTuned>, sizeof(Shared<kColumns>)},
            {f16_name, prepare<F16, kColumns, kIsTuned>, sizeof(Shared<kColumns>)}};
}

TypedKernels kernels[] = {kernels_of<64>("chunked_prepare_64_bf16", "chunked_prepare_64_f16"),
                          kernels_of<128>("chunked_prepare_bf16", "chunked_prepare_f16"),
                          kernels_of<256>("chunked_prepare_256_bf16", "chunked_prepare_256_f16")};
TypedKernels tuned =
    kernels_of<DF_TUNED_HEAD_SIZE, true>("chunked_prepare_tuned_bf16", "chunked_prepare_tuned_f16");

} // namespace

df_status launch_prepare(const df_context *context, const df_job &job, const Segment &segment) {
    const int blocks = df_min(segment.prepare_blocks, segment.chunks * segment.teams);
    // Blocks that leave in pairs make room for the scan's clusters.
    const bool has_pairs = segment.parts > 1 && blocks % 2 == 0;
    TypedKernels &chosen = job.per_channel
                               ? per_channel_prepare_kernels(has_tuned_form(job, segment))
                           : has_tuned_form(job, segment) ? tuned
                                                          : by_key_columns(kernels, segment);
    Kernel &kernel = chosen.of(job);
    const int bytes = kernel.typical_shared_bytes() - (segment.is_hopper ? 0 : kPortableInputBytes);
    return kernel.launch(context, {dim3(blocks), kThreads, bytes, has_pairs ? 2 : 1}, job, segment);
}

} // namespace df::chunked
