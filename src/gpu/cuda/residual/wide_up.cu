// The up product of a prompt, with the gate and the mean; see wide.cuh.
#include "gpu/cuda/residual/wide.cuh"

namespace df::residual {
namespace {

constexpr int64_t kElementBytes = 2;
constexpr int kStageBytes = kPanels * kPanelBytes;
template <bool kHopper> constexpr int kStages = kHopper ? 4 : 2;
template <bool kHopper>
constexpr int kSharedBytes = kAlignmentBytes<kHopper> + kStages<kHopper> *kStageBytes;
template <bool kHopper> using Ring = WeightRing<kHopper, kStages<kHopper>, kStageBytes>;

// Steps go through the streams of one panel of columns, then to the next panel.
struct Step {
    int column, stream;

    DF_KERNEL_FN void advance(const df_residual_job &job) {
        const bool wraps = stream + 1 == job.streams;
        stream = wraps ? 0 : stream + 1;
        column += wraps ? kPanel : 0;
    }
    DF_KERNEL_FN int channel(const df_residual_job &job) const {
        return stream * job.width + column;
    }
    DF_KERNEL_FN int64_t offset(const df_residual_job &job) const {
        return stream * job.stream_bytes + column * kElementBytes;
    }
};

// A lane's xn for its sums of one step, [token][run], but for each token's factor.
template <class Source> struct Weighted {
    Words runs[2][2];
    float factors[2]; // the norm's scale over 2 n

    // sigmoid(x) is (tanh(x / 2) + 1) / 2, and the hardware's tanh is as close as 16 bits need.
    DF_KERNEL_FN void add_gated(const Sums *half_gates, Run (&mixed)[2][2]) const {
        DF_UNROLL
        for (int i = 0; i < 4; i++) {
            const float factor = factors[i % 2];
            const Run input = widen(Source::Element::kType, {{runs[i % 2][i / 2]}});
            Run gate = run_of_sums(half_gates, i / 2, i % 2);
            DF_UNROLL
            for (int j = 0; j < DF_RUN; j++) {
                asm("tanh.approx.f32 %0, %0;" : "+f"(gate.value[j]));
                float &sum = mixed[i % 2][i / 2].value[j];
                sum = f32_fma(f32_fma(gate.value[j], factor, factor), input.value[j], sum);
            }
        }
    }
};

// Loads what makes xn, a step ahead of its use.
template <class Source> class Input {
  public:
    DF_KERNEL_FN Input(const df_residual_job &job, const Partials &partials, int first_token)
        : job_(job) {
        const int column = tile::lane_index() % 4 * DF_RUN;
        DF_UNROLL
        for (int half = 0; half < 2; half++) {
            const int token = df_min(first_token + tile::row_of_quarter(half), job.tokens - 1);
            rows_[half] = kept(input_at(job, token, 0, column).data);
            scale_rows_[half] = kept(partials.scales + int64_t{token} * job.streams);
        }
        norm_ = kept(df_tensor_at(job.norm, 0, column).data);
    }

    DF_KERNEL_FN void prefetch_step(Step step) const {
        // The four lanes of a token fetch the two halves of both their tokens' rows.
        const int lane = tile::lane_index();
        prefetch((lane % 2 ? rows_[1] : rows_[0]) + step.offset(job_) +
                 (lane & 2) * (16 * kElementBytes));
    }

    DF_KERNEL_FN void load(Step step) {
        constexpr int64_t kSecondRun = kOrderedRows / DF_RUN;
        DF_UNROLL
        for (int half = 0; half < 2; half++) {
            const auto *row = reinterpret_cast<const Words *>(rows_[half] + step.offset(job_));
            inputs_[half][0] = row[0];
            inputs_[half][1] = row[kSecondRun];
            if (!Source::kIsXn) {
                scales_[half] = scale_rows_[half][step.stream];
                norm_weights_[half] = reinterpret_cast<const Words *>(
                    norm_ + step.channel(job_) * kElementBytes)[half * kSecondRun];
            }
        }
    }

    // xn for the step that was loaded, which frees the loads for the next.
    DF_KERNEL_FN Weighted<Source> take() const {
        Weighted<Source> xn;
        DF_UNROLL
        for (int i = 0; i < 4; i++) {
            Words &run = xn.runs[i / 2][i % 2];
            run = inputs_[i / 2][i % 2];
            DF_UNROLL
            for (int j = 0; j < 4 && !Source::kIsXn; j++) {
                run.word[j] = weighted(job_, run.word[j], norm_weights_[i % 2].word[j]);
            }
            xn.factors[i / 2] =
                0.5F * job_.inverse_streams * (Source::kIsXn ? 1.0F : scales_[i / 2]);
        }
        return xn;
    }

  private:
    const df_residual_job &job_;
    const char *rows_[2], *norm_;
    const float *scale_rows_[2];
    Words inputs_[2][2], norm_weights_[2];
    float scales_[2];
};

// The warp's hidden values, from this lane's first fragment on. Past the rank they are zeros.
DF_KERNEL_FN void load_hidden(const Words *first, int rank,
                              Fragment (&fragments)[kPanels * kSlices]) {
    DF_UNROLL
    for (int i = 0; i < kPanels * kSlices; i++) {
        const Words words = i * tile::kBlock < rank ? first[offset32(i, 32)] : Words{};
        memcpy(&fragments[i], &words, sizeof words);
    }
}

template <bool kAligned>
DF_KERNEL_FN void store_mixed(df_tensor corner, int tokens, const Run (&mixed)[2][2]) {
    DF_UNROLL
    for (int i = 0; i < 4; i++) {
        const int token = i / 2 * 8;
        const int column = i % 2 * kOrderedRows;
        store_run<kAligned>(df_tensor_at(corner, token, column),
                            narrow(corner.type, mixed[i / 2][i % 2]), token < tokens ? DF_RUN : 0);
    }
}

template <bool kHopper>
DF_KERNEL_FN void fill_weights(Ring<kHopper> &ring, const WeightSource &up, int channel) {
    if (ring.begin_fill(kStageBytes)) {
        DF_UNROLL
        for (int panel = 0; panel < kPanels; panel++) {
            ring.template copy<kPanel>(panel, up, channel, panel * kPanel);
        }
    }
    ring.end_fill();
}

// Block (x, y) takes share x of the columns, in all streams, for token tile y. With
// `mixed_is_plain`, mixed has aligned rows of the operands' type.
template <class Source, bool kHopper>
DF_KERNEL_FN void up_product(const df_residual_job &job, const Partials &partials,
                             const WeightSource &up, df_tensor hidden, bool mixed_is_plain) {
    using Element = typename Source::Element;
    using Engine = typename Ring<kHopper>::Engine;
    extern __shared__ __align__(128) Words memory[];
    __shared__ typename Ring<kHopper>::Barriers barriers;
    const int warp = warp_index();
    if (kHopper && threadIdx.x == 0) {
        prefetch_map(up.map);
    }
    Ring<kHopper> ring(panels_in<kHopper>(memory), barriers, warp);
    const Turns<kHopper> turns(warp);
    const Share share(job, static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x));
    Input<Source> input(job, partials, first_token_of(warp));
    Step filling = {share.start, 0};
    Step step = filling;
    const auto fill = [&] {
        if (filling.column < share.end) {
            fill_weights(ring, up, filling.channel(job));
            input.prefetch_step(filling);
            filling.advance(job);
        }
    };
    DF_NO_UNROLL
    for (int i = 0; i < kStages<kHopper> - 1; i++) {
        fill();
    }
    const int own_token = first_token_of(warp) + tile::row_of_quarter(0);
    const int own_column = tile::lane_index() % 4 * DF_RUN;
    df_tensor corner = df_tensor_at(job.mixed, own_token, own_column);
    corner.data = kept(corner.data);
    const Words *own_hidden =
        kept(hidden_fragments(job, hidden, df_min(first_token_of(warp), job.tokens - 1)) +
             tile::lane_index());
    wait_after_setup();

    Fragment fragments[kPanels * kSlices];
    load_hidden(own_hidden, job.rank, fragments);
    input.load(step);
    Run mixed[2][2] = {};
    DF_NO_UNROLL
    while (step.column < share.end) {
        const Weighted<Source> xn = input.take();
        const int column = step.column;
        step.advance(job);
        if (step.column < share.end) {
            input.load(step);
        }
        const uint32_t stage = ring.acquire();
        if (!kHopper) {
            fill();
        }
        Sums gates[kSlices];
        turns.take();
        Engine::begin(gates, fragments);
        DF_UNROLL
        for (int slice = 0; slice < kPanels * kSlices; slice++) {
            Engine::template multiply<Element, kSlices>(
                gates, fragments[slice], tile::PanelColumns<kPanel>{stage, slice}, slice > 0);
        }
        Engine::commit();
        turns.pass(step.column >= share.end);
        if (kHopper) {
            fill();
        }
        Engine::finish(gates);
        ring.release();
        xn.add_gated(gates, mixed);
        if (step.stream == 0) {
            const df_tensor at = df_tensor_at(corner, 0, column);
            if (DF_RARELY(!mixed_is_plain)) {
                store_mixed<false>(at, job.tokens - own_token, mixed);
            } else {
                store_mixed<true>(known_as<Element::kType>(at), job.tokens - own_token, mixed);
            }
            memset(mixed, 0, sizeof mixed);
        }
    }
}

template <class Source, bool kHopper>
__global__ __launch_bounds__(kWideThreads,
                             1) void up_kernel(const __grid_constant__ df_residual_job job,
                                               const __grid_constant__ Partials partials,
                                               const __grid_constant__ WeightSource up,
                                               const df_tensor hidden, const bool mixed_is_plain) {
    if constexpr (!kHopper || DF_HAS_WGMMA) {
        up_product<Source, kHopper>(job, partials, up, hidden, mixed_is_plain);
    }
}

Kernel kernels[2][3] = DF_WIDE_KERNELS("residual_wide_up", up_kernel, kSharedBytes);

} // namespace

df_status launch_wide_up(const df_context *context, const df_residual_job &job,
                         const Partials &partials, const df_tensor &hidden) {
    const bool hopper = uses_hopper_kernels(context);
    WeightSource up = {{}, job.up, job.streams * job.width, job.rank};
    if (hopper) {
        DF_TRY(up.encode(kPanel));
    }
    const TokenTiles tiles = wide_tiles(context, job);
    const Geometry geometry = tiles.geometry(fewest_shares(job.width / kPanel, tiles.most_shares()),
                                             hopper ? kSharedBytes<true> : kSharedBytes<false>);
    const bool mixed_is_plain = job.mixed.type == hidden.type && df_has_aligned_rows(job.mixed);
    return kernels[hopper][source_index(job)].launch(context, geometry, job, partials, up, hidden,
                                                     mixed_is_plain);
}

} // namespace df::residual
