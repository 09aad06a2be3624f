// The last tokens of a prompt, when they are as few as a window, go through the exact path's own
// stages and recurrence. See chunked_length. A block takes one value head.
#include "gpu/cuda/chunked/kernels.cuh"

#include "gpu/gdn_stages.h"
#include "gpu/gdn_state.h"

namespace df::chunked {
namespace {

constexpr int kStrips = DF_V + 1;
constexpr int kWarps = kSize / kWarpRows;
using ExactState = State<kSizeBlocks, 1>;

struct alignas(16) Staged {
    float features[kStrips][kLongestWindow][kSize]; // outputs replace v
    float gates[kLongestWindow][2];
};

struct Sink {
    float *outputs;

    DF_KERNEL_FN void output(bool speaks, bool is_due, float value) {
        if (speaks && is_due) {
            *outputs = value;
        }
        outputs += is_due ? kSize : 0;
    }
    DF_KERNEL_FN void delta(bool /*speaks*/, float /*value*/) const {}
};

struct Tail {
    const df_job &job;
    Staged &staged;
    df_sequence sequence;
    int head, warp, lane;

    DF_KERNEL_FN void run(float *state_before) const {
        const int row = kWarpRows * warp;
        const bool has_rows = row < job.value_size;
        ExactState state;
        state.clear();
        if (has_rows) {
            state.load(lane_rows({state_before, kSize, 1, true}, row, lane), job.key_size, false);
        }
        stage_inputs();
        block_barrier();
        if (has_rows) {
            constexpr int kStripFloats = kLongestWindow * kSize;
            const StagedTokens tokens = {DF_Q * kStripFloats, DF_K * kStripFloats,
                                         DF_V * kStripFloats + row, kStrips * kStripFloats, kSize};
            df_stop_walk walk = df_walk_stops(&job.batch, sequence, first());
            state.advance_through_stops<false>(
                job, sequence, walk, DirectRows{job, pooled_rows(job, false, head, row, lane)},
                reinterpret_cast<const float *>(&staged), tokens, first(), sequence.length, lane,
                Sink{staged.features[DF_V][0] + row + ExactState::spoken_row(lane)});
        }
        block_barrier();
        if (warp < count()) {
            store_output_row(warp);
        }
        block_barrier();
    }

  private:
    DF_KERNEL_FN int first() const { return chunked_length(sequence.length); }
    DF_KERNEL_FN int count() const { return sequence.length - first(); }

    DF_KERNEL_FN void stage_inputs() const {
        static_assert(kStrips * kLongestWindow / DF_RUN_TOKENS < kWarps);
        const int token = warp / kStrips * DF_RUN_TOKENS;
        if (token < count()) {
            stage_run(warp % kStrips, token);
        } else if (warp == kWarps - 1 && lane < count()) {
            const Gates gates =
                prepare_gates(job, fetch_gates(job, sequence.begin + first() + lane, head));
            staged.gates[lane][0] = gates.decay;
            staged.gates[lane][1] = gates.beta;
        }
    }

    DF_KERNEL_FN void stage_run(int input, int token) const {
        const df_strip strip =
            df_strip_of(&job, input, input == DF_V ? head : df_key_head(&job, head));
        const Run run = {first() + token, df_min(count() - token, DF_RUN_TOKENS)};
        const RawViews views = raw_views(job, strip_views(job, strip, lane), sequence, 0);
        RunBits<kPieceValues, DF_RUN_TOKENS> bits = {};
        float x[DF_RUN_TOKENS][kPieceValues] = {};
        fetch_run(job, views, run, lane, bits);
        prepare_run(job, views, run, false, lane, bits, x);
        DF_UNROLL
        for (int i = 0; i < DF_RUN_TOKENS * kPieceValues; i++) {
            const int column = lane + 32 * (i % kPieceValues);
            staged.features[input][token + i / kPieceValues][column] =
                column < strip.size ? x[i / kPieceValues][i % kPieceValues] : -0.0F;
        }
    }

    DF_KERNEL_FN void store_output_row(int t) const {
        const int row = sequence.begin + first() + t;
        const OutputViews views = output_views(job, head, 0, job.value_size, lane);
        const PostBits<kPieceValues> bits = fetch_post<kPieceValues>(job, views, row, lane);
        float o[kPieceValues];
        float squares = 0;
        DF_UNROLL
        for (int j = 0; j < kPieceValues; j++) {
            o[j] = staged.features[DF_V][t][lane + 32 * j];
            squares = f32_fma(o[j], o[j], squares);
        }
        store_output(job, views, row, lane, post_factors(job, bits), squares, o);
    }
};

__global__ void __launch_bounds__(32 * kWarps)
    tails(const __grid_constant__ df_job job, const __grid_constant__ Segment segment) {
    __shared__ Staged staged;
    const int head = static_cast<int>(blockIdx.x);
    wait_for_earlier_kernels();
    for (uint32_t i = blockIdx.y; i < *segment.piece_count; i += gridDim.y) {
        const Piece &piece = segment.pieces[i];
        if (piece.sequence.slot >= 0 && piece.has_tail) {
            Tail{job,
                 staged,
                 piece.sequence,
                 head,
                 warp_uniform(static_cast<int>(threadIdx.x / 32)),
                 lane_index()}
                .run(piece.state_after + offset32(head, kStateFloats));
        }
    }
}

Kernel kernel("chunked_tails", tails);

} // namespace

df_status launch_tails(const df_context *context, const df_job &job, const Segment &segment,
                       int pieces) {
    return kernel.launch(context, {dim3(job.value_heads, pieces), 32 * kWarps}, job, segment);
}

} // namespace df::chunked
