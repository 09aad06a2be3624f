// The last tokens of a prompt, when they are as few as a window, go through the exact path's own
// stages and recurrence. See chunked_length. A block takes one value head.
#include "gpu/cuda/chunked/kernels.cuh"

#include "gpu/gdn_stages.h"
#include "gpu/gdn_state.h"

namespace df::chunked {
namespace {

constexpr int kMostRows = DF_MAX_HEAD_SIZE;

template <int kColumns> constexpr int kWarpsOf = kColumns > 128 ? 8 : 16;

template <int kColumns> struct alignas(16) Staged {
    float keys[2][kLongestWindow][kColumns]; // q and k
    float values[kLongestWindow][kMostRows]; // outputs replace them
    float gates[kLongestWindow][2];
    float output_gates[kLongestWindow][kMostRows], multipliers[kMostRows];
};

struct Sink {
    float *outputs;

    DF_KERNEL_FN void output(bool speaks, bool is_due, float value) {
        if (speaks && is_due) {
            *outputs = value;
        }
        outputs += is_due ? kMostRows : 0;
    }
    DF_KERNEL_FN void delta(bool /*speaks*/, float /*value*/) const {}
};

// NOLINTBEGIN(clang-analyzer-security.ArrayBound): it cannot see that warp and lane are positive
template <int kColumns> struct Tail {
    const df_job &job;
    Staged<kColumns> &staged;
    df_sequence sequence;
    bool states_are_aligned;
    int head, warp, lane;

    DF_KERNEL_FN void run(float *carried) const {
        const StoredRows before =
            carried ? StoredRows{carried + offset32(head, state_floats(job)), job.key_size, 1, true}
                    : StoredRows{df_state_of(&job, sequence.slot, head), job.states.value_stride,
                                 job.states.key_stride, states_are_aligned};
        stage_inputs();
        DF_NO_UNROLL
        for (int t = kWarps - 1 - warp; job.has_post && t < count(); t += kWarps) {
            stage_post(t);
        }
        wait_for_earlier_kernels();
        ExactState state;
        const auto load = [&](int row) {
            if (row < job.value_size) {
                state.load(lane_rows(before, row, lane), job.key_size, false);
            }
        };
        load(kWarpRows * warp);
        block_barrier();
        DF_NO_UNROLL
        for (int row = kWarpRows * warp; row < job.value_size; row += kBlockRows) {
            advance(state, row);
            load(row + kBlockRows);
        }
        block_barrier();
        DF_NO_UNROLL
        for (int t = warp; t < count(); t += kWarps) {
            if (job.value_size > DF_PIECE) {
                store_output_row<kMostRows / 32>(t);
            } else {
                store_output_row<kPieceValues>(t);
            }
        }
        block_barrier();
    }

  private:
    using ExactState = State<kColumns / kBlock, 1>;
    static constexpr int kWarps = kWarpsOf<kColumns>;
    static constexpr int kBlockRows = kWarpRows * kWarps;
    static constexpr int kLaneColumns = kColumns / 32;

    DF_KERNEL_FN int first() const { return chunked_length(sequence.length); }
    DF_KERNEL_FN int count() const { return sequence.length - first(); }

    // A warp takes a run of q, of k, or of as many columns of v.
    DF_KERNEL_FN void stage_inputs() const {
        const int strips = DF_V + df_ceil_div(job.value_size, kColumns);
        DF_NO_UNROLL
        for (int task = warp; task / strips * DF_RUN_TOKENS < count(); task += kWarps) {
            stage_run(df_min(task % strips, DF_V), df_max(task % strips - DF_V, 0) * kColumns,
                      task / strips * DF_RUN_TOKENS);
        }
        if (warp == kWarps - 1 && lane < count()) {
            const Gates gates =
                prepare_gates(job, fetch_gates(job, sequence.begin + first() + lane, head));
            staged.gates[lane][0] = gates.decay;
            staged.gates[lane][1] = gates.beta;
        }
    }

    DF_KERNEL_FN void stage_run(int input, int first_column, int token) const {
        const df_strip strip =
            piece_of(df_strip_of(&job, input, input == DF_V ? head : df_key_head(&job, head)),
                     first_column, kColumns);
        const Run run = {first() + token, df_min(count() - token, DF_RUN_TOKENS)};
        const RawViews views = raw_views(job, strip_views(job, strip, lane), sequence, 0);
        RunBits<kLaneColumns, DF_RUN_TOKENS> bits = {};
        float x[DF_RUN_TOKENS][kLaneColumns] = {};
        fetch_run(job, views, run, lane, bits);
        prepare_run(job, views, run, false, lane, bits, x);
        DF_UNROLL
        for (int t = 0; t < DF_RUN_TOKENS; t++) {
            float *row = input == DF_V ? staged.values[token + t] + first_column
                                       : staged.keys[input][token + t];
            DF_UNROLL
            for (int j = 0; j < kLaneColumns; j++) {
                row[lane + 32 * j] = lane + 32 * j < strip.size ? x[t][j] : -0.0F;
            }
        }
    }

    DF_KERNEL_FN void stage_post(int t) const {
        DF_NO_UNROLL
        for (int column = 0; column < job.value_size; column += DF_PIECE) {
            const OutputViews views =
                output_views(job, head, column, job.value_size - column, lane);
            const auto factors = post_factors(
                job, fetch_post<kPieceValues>(job, views, sequence.begin + first() + t, lane));
            DF_UNROLL
            for (int j = 0; j < kPieceValues; j++) {
                staged.output_gates[t][column + lane + 32 * j] = factors.gate[j];
                store_shared_if(t == 0, &staged.multipliers[column + lane + 32 * j],
                                factors.multiplier[j]);
            }
        }
    }

    DF_KERNEL_FN void advance(ExactState &state, int row) const {
        constexpr int kStripFloats = kLongestWindow * kColumns;
        constexpr int kValuesAt = DF_V * kStripFloats;
        const StagedTokens tokens = {DF_Q * kStripFloats, DF_K * kStripFloats, kValuesAt + row,
                                     kValuesAt + kLongestWindow * kMostRows, kMostRows};
        df_stop_walk walk = df_walk_stops(&job.batch, sequence, first());
        state.template advance_through_stops<false>(
            job, sequence, walk,
            DirectRows{job, pooled_rows(job, states_are_aligned, head, row, lane)},
            reinterpret_cast<const float *>(&staged), tokens, first(), sequence.length, lane,
            Sink{staged.values[0] + row + ExactState::spoken_row(lane)});
    }

    template <int kCount> DF_KERNEL_FN void store_output_row(int t) const {
        const int row = sequence.begin + first() + t;
        const OutputViews views = output_views(job, head, 0, job.value_size, lane);
        PostFactors<kCount> factors = {};
        float o[kCount];
        float squares = 0;
        DF_UNROLL
        for (int j = 0; j < kCount; j++) {
            o[j] = lane + 32 * j < job.value_size ? staged.values[t][lane + 32 * j] : 0.0F;
            squares = f32_fma(o[j], o[j], squares);
            if (job.has_post) {
                factors.gate[j] = staged.output_gates[t][lane + 32 * j];
                factors.multiplier[j] = staged.multipliers[lane + 32 * j];
            }
        }
        store_output(job, views, row, lane, factors, squares, o);
    }
};
// NOLINTEND(clang-analyzer-security.ArrayBound)

template <int kColumns>
__global__ void __launch_bounds__(32 * kWarpsOf<kColumns>)
    tails(const __grid_constant__ df_job job, const __grid_constant__ Segment segment) {
    const int head = static_cast<int>(blockIdx.x);
    // Once the scan has started, the inputs and the pieces are there. Only the states are not.
    forget_cached_lines(segment);
    for (uint32_t i = blockIdx.y; i < segment.schedule->pieces; i += gridDim.y) {
        const Piece &piece = segment.pieces[i];
        if (piece.sequence.slot >= 0 && piece.has_tail) {
            Tail<kColumns>{job,
                           shared_memory<Staged<kColumns>>(),
                           piece.sequence,
                           segment.states_are_aligned,
                           head,
                           warp_uniform(static_cast<int>(threadIdx.x / 32)),
                           lane_index()}
                .run(piece.state_after);
        }
    }
    // The next kernel takes this one's end for the end of all before it.
    if (blockIdx.x == 0 && blockIdx.y == 0) {
        wait_for_earlier_kernels();
    }
}

Kernel forms[] = {{"chunked_tails_64", tails<64>, sizeof(Staged<64>)},
                  {"chunked_tails", tails<128>, sizeof(Staged<128>)},
                  {"chunked_tails_256", tails<256>, sizeof(Staged<256>)}};

} // namespace

df_status launch_tails(const df_context *context, const df_job &job, const Segment &segment) {
    Kernel &kernel = by_key_columns(forms, segment);
    const int warps = segment.key_columns > 128 ? kWarpsOf<256> : kWarpsOf<128>;
    return kernel.launch(context,
                         {grid_by_head(job, segment), 32 * warps, kernel.typical_shared_bytes()},
                         job, segment);
}

} // namespace df::chunked
