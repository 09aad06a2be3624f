// The up product of a prompt, with the gate and the mean; see mix_prefill_16bit.cuh.
#include "gpu/cuda/residual/mix_prefill_16bit.cuh"

namespace df::residual {
namespace {

constexpr int64_t kElementBytes = 2;

// A step is kColumns rows of weights, which lie in one stream. A stage of the ring holds kSteps of
// them, kDepth deep, and Hopper has kStages.

// Warps hold all their hidden values.
struct Shallow {
    static constexpr int kColumns = kPanel, kSteps = 1, kDepth = kHeldRank, kStages = 4;
};

// The same in smaller steps, which more blocks can share.
struct Narrow {
    static constexpr int kColumns = kPanel / 2, kSteps = 1, kDepth = kHeldRank, kStages = 6;
};

// For a larger rank, warps hold the gates of several steps, and read the hidden values for each
// such set.
struct Deep {
    static constexpr int kColumns = kPanel, kSteps = 4, kDepth = kPanel, kStages = 4;
};

template <class Stage> constexpr int kVecs = Stage::kColumns / kOrderedRows; // a lane and token
template <class Stage> constexpr int kStepBlocks = Stage::kColumns / tile::kBlock;
template <class Stage>
constexpr int kStageBytes = Stage::kSteps *Stage::kColumns *Stage::kDepth *kElementBytes;
template <class Stage, bool kHopper> constexpr int kStages = kHopper ? Stage::kStages : 2;
template <class Stage, bool kHopper>
constexpr int kSharedBytes = kAlignmentBytes<kHopper> + kStages<Stage, kHopper> *kStageBytes<Stage>;
template <class Stage, bool kHopper>
using Ring = WeightRing<kHopper, kStages<Stage, kHopper>, kStageBytes<Stage>>;

// Steps go through the streams of some columns, then to the next columns.
template <class Stage> struct Step {
    int column, stream;

    DF_KERNEL_FN void advance(const df_residual_job &job) {
        const bool wraps = stream + 1 == job.streams;
        stream = wraps ? 0 : stream + 1;
        column += wraps ? Stage::kColumns : 0;
    }
    DF_KERNEL_FN int channel(const df_residual_job &job) const {
        return stream * padded_width(job) + column;
    }
    DF_KERNEL_FN int64_t offset(const df_residual_job &job) const {
        return stream * job.stream_bytes + column * kElementBytes;
    }
};

// A lane's xn for its sums of one step, [token][vec], but for each token's factor.
template <class Source, class Stage> struct Weighted {
    Words vecs[2][kVecs<Stage>];
    float factors[2]; // the norm's scale over 2 n

    // sigmoid(x) is (tanh(x / 2) + 1) / 2, and the hardware's tanh is as close as 16 bits need.
    DF_KERNEL_FN void add_gated(const Sums *half_gates, Vec (&mixed)[2][kVecs<Stage>]) const {
        DF_UNROLL
        for (int i = 0; i < 2 * kVecs<Stage>; i++) {
            const float factor = factors[i % 2];
            const Vec input = widen(Source::Element::kType, {{vecs[i % 2][i / 2]}});
            Vec gate = vec_of_sums(half_gates, i / 2, i % 2);
            DF_UNROLL
            for (int j = 0; j < DF_VEC; j++) {
                gate.value[j] = fast_tanh(gate.value[j]);
                float &sum = mixed[i % 2][i / 2].value[j];
                sum = f32_fma(f32_fma(gate.value[j], factor, factor), input.value[j], sum);
            }
        }
    }
};

// Loads what makes xn, a step ahead of its use. A padded panel reads on in the workspace, for
// columns that are not stored.
template <class Source, class Stage> class Input {
  public:
    DF_KERNEL_FN Input(const df_residual_job &job, const Partials &partials, int first_token)
        : job_(job) {
        const int column = tile::lane_index() % 4 * DF_VEC;
        DF_UNROLL
        for (int half = 0; half < 2; half++) {
            const int token = df_min(first_token + tile::row_of_quarter(half), job.tokens - 1);
            rows_[half] = kept(input_at(job, token, 0, column).data);
            scale_rows_[half] = kept(partials.scales + int64_t{token} * job.streams);
        }
        norm_ = kept(df_tensor_at(job.norm, 0, column).data);
    }

    DF_KERNEL_FN void prefetch_step(Step<Stage> step) const {
        // The four lanes of a token fetch the two halves of both their tokens' rows.
        const int lane = tile::lane_index();
        prefetch((lane % 2 ? rows_[1] : rows_[0]) + step.offset(job_) +
                 (lane & 2) * (16 * kElementBytes));
    }

    DF_KERNEL_FN void load(Step<Stage> step) {
        constexpr int64_t kNextVec = kOrderedRows / DF_VEC;
        DF_UNROLL
        for (int half = 0; half < 2; half++) {
            const auto *row = reinterpret_cast<const Words *>(rows_[half] + step.offset(job_));
            DF_UNROLL
            for (int vec = 0; vec < kVecs<Stage>; vec++) {
                inputs_[half][vec] = row[vec * kNextVec];
            }
            if (!Source::kIsXn) {
                scales_[half] = scale_rows_[half][step.stream];
            }
        }
        DF_UNROLL
        for (int vec = 0; vec < kVecs<Stage> && !Source::kIsXn; vec++) {
            norm_weights_[vec] = reinterpret_cast<const Words *>(
                norm_ + step.channel(job_) * kElementBytes)[vec * kNextVec];
        }
    }

    // xn for the step that was loaded, which frees the loads for the next.
    DF_KERNEL_FN Weighted<Source, Stage> take() const {
        Weighted<Source, Stage> xn;
        DF_UNROLL
        for (int i = 0; i < 2 * kVecs<Stage>; i++) {
            Words &vec = xn.vecs[i % 2][i / 2];
            vec = inputs_[i % 2][i / 2];
            DF_UNROLL
            for (int j = 0; j < 4 && !Source::kIsXn; j++) {
                vec.word[j] = weighted(job_, vec.word[j], norm_weights_[i / 2].word[j]);
            }
            xn.factors[i % 2] =
                0.5F * job_.inverse_streams * (Source::kIsXn ? 1.0F : scales_[i % 2]);
        }
        return xn;
    }

  private:
    const df_residual_job &job_;
    const char *rows_[2], *norm_;
    const float *scale_rows_[2];
    Words inputs_[2][kVecs<Stage>], norm_weights_[kVecs<Stage>];
    float scales_[2];
};

// The warp's hidden values, from this lane's `first` fragment on. Past `depth` they are zeros.
template <int kCount>
DF_KERNEL_FN void load_hidden(const Words *first, int depth, Fragment (&fragments)[kCount]) {
    DF_UNROLL
    for (int i = 0; i < kCount; i++) {
        const Words words = i * tile::kBlock < depth ? first[offset32(i, 32)] : Words{};
        memcpy(&fragments[i], &words, sizeof words);
    }
}

// Adds steps to the mean, and stores it after each last stream. With `is_plain`, mixed has aligned
// rows of whole vecs of the operands' type.
template <class Source, class Stage> class Mean {
  public:
    DF_KERNEL_FN Mean(const df_residual_job &job, int first_token, bool is_plain)
        : job_(job), token_(first_token + tile::row_of_quarter(0)), is_plain_(is_plain) {
        corner_ = df_tensor_at(job.mixed, token_, own_column());
        corner_.data = kept(corner_.data);
    }

    DF_KERNEL_FN void add(const Weighted<Source, Stage> &xn, const Sums *half_gates,
                          Step<Stage> step) {
        xn.add_gated(half_gates, sums_);
        if (step.stream + 1 < job_.streams) {
            return;
        }
        const df_tensor at = df_tensor_at(corner_, 0, step.column);
        const int columns = job_.width - step.column - own_column();
        if (DF_RARELY(!is_plain_)) {
            store<false>(at, columns);
        } else {
            store<true>(known_as<Source::Element::kType>(at), columns);
        }
        memset(sums_, 0, sizeof sums_);
    }

  private:
    static DF_KERNEL_FN int own_column() { return tile::lane_index() % 4 * DF_VEC; }

    template <bool kIsPlain> DF_KERNEL_FN void store(df_tensor corner, int columns) const {
        DF_UNROLL
        for (int i = 0; i < 2 * kVecs<Stage>; i++) {
            const int token = i % 2 * 8;
            const int column = i / 2 * kOrderedRows;
            const df_tensor at = df_tensor_at(corner, token, column);
            const StoredVec vec = narrow(at.type, sums_[i % 2][i / 2]);
            const bool exists = token < job_.tokens - token_ && column < columns;
            if (!kIsPlain && !is_aligned_vec(at, columns - column)) {
                store_elements<1>(at, vec, exists ? columns - column : 0);
                continue;
            }
            // As store_vec<true>, whose stores the compiler would cut into words here.
            DF_UNROLL
            for (int part = 0; part < 2; part++) {
                const uint32_t(&words)[4] = vec.part[part].word;
                if (exists && (part == 0 || at.type == DF_TYPE_F32)) {
                    __stwb(reinterpret_cast<uint4 *>(at.data) + part,
                           {words[0], words[1], words[2], words[3]});
                }
            }
        }
    }

    const df_residual_job &job_;
    df_tensor corner_;
    int token_;
    bool is_plain_;
    Vec sums_[2][kVecs<Stage>] = {};
};

// The weights of a block's steps, on their way through the ring to the tensor cores.
template <class Source, class Stage, bool kHopper> class Weights {
  public:
    using Barriers = typename Ring<Stage, kHopper>::Barriers;

    DF_KERNEL_FN Weights(const df_residual_job &job, const WeightSource &up,
                         const Input<Source, Stage> &input, Share share, uint32_t stages,
                         Barriers &barriers, int warp)
        : job_(job), up_(up), input_(input), ring_(stages, barriers, warp),
          turns_(warp), filling_{share.start, 0}, end_(share.end) {
        DF_NO_UNROLL
        for (int i = 0; i < kStages<Stage, kHopper> - 1; i++) {
            fill();
        }
    }

    // By the next stage. Deep stages add to the gates, and shallow ones set them.
    DF_KERNEL_FN void multiply(Sums (&gates)[Stage::kSteps * kStepBlocks<Stage>],
                               Fragment (&hidden)[Stage::kDepth / tile::kBlock], bool is_last) {
        using Engine = typename Ring<Stage, kHopper>::Engine;
        using View = tile::PanelColumns<Stage::kSteps * Stage::kColumns>;
        constexpr int kBlocks = kIsDeep ? 2 * kSlices : kStepBlocks<Stage>;
        const uint32_t stage = ring_.acquire();
        if (!kHopper) {
            fill();
        }
        turns_.take();
        Engine::begin(gates, hidden);
        DF_UNROLL
        for (int slice = 0; slice < Stage::kDepth / tile::kBlock; slice++) {
            DF_UNROLL
            for (int block = 0; block < Stage::kSteps * kStepBlocks<Stage>; block += kBlocks) {
                Engine::template multiply<typename Source::Element, kBlocks>(
                    gates + block, hidden[slice], View{stage, slice, block * tile::kBlock},
                    kIsDeep || slice > 0);
            }
        }
        Engine::commit();
        turns_.pass(is_last);
        if (kHopper) {
            fill();
        }
        Engine::finish(gates, hidden);
        ring_.release();
    }

  private:
    static constexpr bool kIsDeep = std::is_same_v<Stage, Deep>;
    static constexpr int kBoxBytes = Stage::kColumns * tile::kPanelRowBytes;

    // The last stages may hold steps of another block, whose gates are not used.
    DF_KERNEL_FN void fill() {
        if (filling_.column >= end_) {
            return;
        }
        if (ring_.begin_fill(kStageBytes<Stage>)) {
            Step<Stage> step = filling_;
            DF_UNROLL
            for (int box = 0; box < kStageBytes<Stage> / kBoxBytes; box++) {
                ring_.template copy<Stage::kColumns>(box * kBoxBytes, up_, step.channel(job_),
                                                     kIsDeep ? depth_ : box * kPanel);
                if (kIsDeep) {
                    step.advance(job_);
                }
            }
        }
        ring_.end_fill();
        depth_ = kIsDeep && depth_ + kPanel < job_.rank ? depth_ + kPanel : 0;
        DF_UNROLL
        for (int i = 0; i < Stage::kSteps && depth_ == 0 && filling_.column < end_; i++) {
            input_.prefetch_step(filling_);
            filling_.advance(job_);
        }
    }

    const df_residual_job &job_;
    const WeightSource &up_;
    const Input<Source, Stage> &input_;
    Ring<Stage, kHopper> ring_;
    Turns<kHopper> turns_;
    Step<Stage> filling_;
    int end_, depth_ = 0;
};

// Block (x, y) takes share x of the columns, in all streams, for token tile y.
template <class Source, class Stage, bool kHopper>
DF_KERNEL_FN void up_product(const df_residual_job &job, const Partials &partials,
                             const WeightSource &up, df_tensor hidden, bool mixed_is_plain) {
    extern __shared__ __align__(128) Words memory[];
    __shared__ typename Ring<Stage, kHopper>::Barriers barriers;
    const int warp = warp_index();
    if (kHopper && threadIdx.x == 0) {
        prefetch_map(up.map);
    }
    const Share share(job, Stage::kColumns, static_cast<int>(blockIdx.x),
                      static_cast<int>(gridDim.x));
    Input<Source, Stage> input(job, partials, first_token_of(warp));
    Weights<Source, Stage, kHopper> weights(job, up, input, share, panels_in<kHopper>(memory),
                                            barriers, warp);
    Mean<Source, Stage> mean(job, first_token_of(warp), mixed_is_plain);
    const Words *own_hidden =
        kept(hidden_fragments(job, hidden, df_min(first_token_of(warp), job.tokens - 1)) +
             tile::lane_index());
    wait_after_setup();

    Fragment fragments[Stage::kDepth / tile::kBlock];
    load_hidden(own_hidden, job.rank, fragments);
    Step<Stage> next = {share.start, 0};
    input.load(next);
    const auto take_input = [&] {
        const Weighted<Source, Stage> xn = input.take();
        next.advance(job);
        if (next.column < share.end) {
            input.load(next);
        }
        return xn;
    };
    DF_NO_UNROLL
    while (next.column < share.end) {
        if constexpr (Stage::kSteps == 1) {
            const Step<Stage> step = next;
            const Weighted<Source, Stage> xn = take_input();
            Sums gates[kStepBlocks<Stage>];
            weights.multiply(gates, fragments, next.column >= share.end);
            mean.add(xn, gates, step);
        } else {
            const int steps = (share.end - next.column) / kPanel * job.streams - next.stream;
            Sums gates[Deep::kSteps * kSlices] = {};
            int depth = 0;
            DF_NO_UNROLL
            do {
                Fragment panel[kSlices];
                memcpy(panel, fragments, sizeof panel);
                depth = depth + kPanel < job.rank ? depth + kPanel : 0;
                load_hidden(own_hidden + offset32(depth / tile::kBlock, 32), job.rank - depth,
                            fragments);
                weights.multiply(gates, panel, depth == 0 && steps <= Deep::kSteps);
            } while (depth > 0);
            DF_NO_UNROLL
            for (int i = 0; i < df_min(steps, Deep::kSteps); i++) {
                const Step<Stage> step = next;
                mean.add(take_input(), gates, step);
                DF_UNROLL
                for (int block = 0; block < (Deep::kSteps - 1) * kSlices; block++) {
                    gates[block] = gates[block + kSlices];
                }
            }
        }
    }
}

template <class Source, class Stage, bool kHopper>
__global__ __launch_bounds__(kPrefillThreads,
                             1) void up_kernel(const __grid_constant__ df_residual_job job,
                                               const __grid_constant__ Partials partials,
                                               const __grid_constant__ WeightSource up,
                                               const df_tensor hidden, const bool mixed_is_plain) {
    if constexpr (!kHopper || DF_HAS_WGMMA) {
        up_product<Source, Stage, kHopper>(job, partials, up, hidden, mixed_is_plain);
    }
}

template <class Stage> struct UpKernels {
    template <class Source, bool kHopper> static Kernel of(const char *name) noexcept {
        return {name, up_kernel<Source, Stage, kHopper>, kSharedBytes<Stage, kHopper>};
    }
};

Kernel shallow_kernels[2][3] =
    DF_PREFILL_KERNELS("residual_mix_prefill_up", UpKernels<Shallow>::of);
Kernel deep_kernels[2][3] = DF_PREFILL_KERNELS("residual_mix_prefill_deep_up", UpKernels<Deep>::of);
Kernel narrow_kernels[3] =
    DF_PREFILL_KERNELS_FOR("residual_mix_prefill_narrow_up_hopper_", UpKernels<Narrow>::of, true);

} // namespace

df_status launch_prefill_16bit_up(const df_context *context, const df_residual_job &job,
                                  const Partials &partials, const df_tensor &hidden) {
    const bool hopper = uses_hopper_kernels(context);
    // Narrow steps are less efficient, so they pay only if every block has a single one a stream.
    const bool is_narrow = hopper && job.rank <= kHeldRank &&
                           padded_width(job) / Narrow::kColumns <= TokenTiles(job).most_shares();
    const int columns = is_narrow ? Narrow::kColumns : kPanel;
    WeightSource up = {{}, job.up, job.streams * padded_width(job), job.rank};
    if (hopper) {
        DF_TRY(up.encode(columns));
    }
    Kernel *kernels = is_narrow              ? narrow_kernels
                      : job.rank > kHeldRank ? deep_kernels[hopper]
                                             : shallow_kernels[hopper];
    Kernel &kernel = kernels[source_index(job)];
    // Hopper's blocks have one warpgroup, not two, if that leaves them no more steps.
    const int steps = padded_width(job) / columns;
    const TokenTiles halved(job, true);
    const TokenTiles tiles = hopper && steps <= halved.most_shares() ? halved : TokenTiles(job);
    const Geometry geometry =
        tiles.geometry(fewest_shares(steps, tiles.most_shares()), kernel.typical_shared_bytes());
    const bool mixed_is_plain =
        job.mixed.type == hidden.type && df_has_aligned_rows(job.mixed) && job.width % DF_VEC == 0;
    return kernel.launch(context, geometry, job, partials, up, hidden, mixed_is_plain);
}

} // namespace df::residual
