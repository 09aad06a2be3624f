// The up product with the gate and the mean, for four streams; see mix_resident.cuh.
//
// A warpgroup takes 16 columns of all streams, whose weights arrive while down and hidden run. A
// block's warpgroups share the hidden values, which one more warp loads.
#include "gpu/cuda/residual/mix_resident.cuh"

namespace df::residual {
namespace {

constexpr int kStreams = 4;
constexpr int kColumns = tile::kBlock; // a warpgroup
constexpr int kRows = kStreams * kColumns;
constexpr int kGroups = 2;
constexpr int kThreads = kGroups * kGroupThreads + 32;
constexpr int kWeightPanelBytes = kRows * tile::kPanelRowBytes;

struct Maps {
    CUtensorMap up, hidden;
};

struct Barriers {
    Mbarrier weights[kGroups][kStreams], hidden[kPanels];
};

[[maybe_unused]] DF_KERNEL_FN void load_hidden(const Maps &maps, uint32_t to, int panels,
                                               Mbarrier *arrived) {
    prefetch_map(maps.hidden);
    wait_after_setup();
    if (is_elected()) {
        DF_NO_UNROLL
        for (int panel = 0; panel < panels; panel++) {
            arrived[panel].arrive_expecting(kTokenPanelBytes);
            start_box_load(to + panel * kTokenPanelBytes, maps.hidden, {panel * kPanel, 0, 0},
                           &arrived[panel]);
        }
    }
}

// Whatever else a multiprocessor loads waits behind these, the partial sums too. So only kAhead
// streams' weights are under way at a time.
[[maybe_unused]] DF_KERNEL_FN void load_weights(const df_residual_job &job, const Maps &maps,
                                                int column, uint32_t to, int panels,
                                                Mbarrier *arrived) {
    constexpr int kAhead = 2;
    constexpr int kBoxBytes = kColumns * tile::kPanelRowBytes;
    DF_NO_UNROLL
    for (int stream = 0; stream < kStreams; stream++, to += kBoxBytes, column += job.width) {
        if (stream >= kAhead) {
            arrived[stream - kAhead].wait(0);
        }
        arrived[stream].arrive_expecting(panels * kBoxBytes);
        DF_NO_UNROLL
        for (int panel = 0; panel < panels; panel++) {
            start_box_load(to + panel * kWeightPanelBytes, maps.up,
                           {panel * kPanel, 0, column / tile::kBlock}, &arrived[stream]);
        }
    }
}

// A lane's four columns of the mean, for its two tokens. Without `scales`, job.r is xn.
template <class Element> class GatedMean {
  public:
    DF_KERNEL_FN GatedMean(const df_residual_job &job, const float *scales, int column)
        : job_(job), scales_(scales) {
        column += tile::lane_index() % 4 * kLaneRows;
        inputs_at_ = kept(input_at(job, 0, 0, column).data);
        mixed_ = kept(df_tensor_at(job.mixed, 0, column).data);
        DF_UNROLL
        for (int i = 0; i < kStreams * kLaneRows && scales; i++) {
            bits_[i] = fetch_column(job.norm, i / kLaneRows * job.width + column + i % kLaneRows);
        }
    }

    DF_KERNEL_FN void take_norm_weights() {
        widen_row(bits_, job_.norm.type, multipliers_);
        DF_UNROLL
        for (float &multiplier : multipliers_) {
            multiplier = (scales_ ? residual_multiplier(&job_, multiplier) : 1.0F) / (2 * kStreams);
        }
    }

    DF_KERNEL_FN void load(int token) {
        DF_UNROLL
        for (int half = 0; half < 2; half++) {
            const int own = df_min(token + 8 * half, job_.tokens - 1);
            const char *from = inputs_at_ + own * job_.r.row_bytes;
            DF_UNROLL
            for (int stream = 0; stream < kStreams; stream++, from += job_.stream_bytes) {
                const uint2 four = *reinterpret_cast<const uint2 *>(from);
                memcpy(inputs_[stream].word + offset32(half, 2), &four, sizeof four);
            }
            if (scales_) {
                const float4 four = reinterpret_cast<const float4 *>(scales_)[own];
                memcpy(token_scales_[half], &four, sizeof four);
            }
        }
    }

    // sigmoid(x) is (tanh(x / 2) + 1) / 2, and the hardware's tanh is as close as 16 bits need.
    DF_KERNEL_FN void store(int token, const Sums (&half_gates)[kStreams]) const {
        Vec mean = {};
        DF_UNROLL
        for (int stream = 0; stream < kStreams; stream++) {
            const Vec gates = vec_of_block(half_gates[stream]);
            const Vec input = widen(Element::kType, {{inputs_[stream]}});
            DF_UNROLL
            for (int i = 0; i < DF_VEC; i++) {
                const float scale = token_scales_[i / kLaneRows][stream];
                mean.value[i] =
                    f32_fma(f32_fma(fast_tanh(gates.value[i]), scale, scale),
                            input.value[i] * multipliers_[stream * kLaneRows + i % kLaneRows],
                            mean.value[i]);
            }
        }
        if (DF_RARELY(job_.mixed.type == DF_TYPE_F32)) {
            store_as<DF_TYPE_F32>(token, mean);
        } else {
            store_as<Element::kType>(token, mean);
        }
    }

  private:
    template <int kType> DF_KERNEL_FN void store_as(int token, Vec mean) const {
        DF_UNROLL
        for (int half = 0; half < 2; half++, token += 8) {
            if (token < job_.tokens) {
                store_half(known_as<kType>({mixed_ + token * job_.mixed.row_bytes}),
                           narrow(kType, mean), half);
            }
        }
    }

    const df_residual_job &job_;
    const float *scales_;
    char *inputs_at_, *mixed_;
    uint32_t bits_[kStreams * kLaneRows] = {};
    float multipliers_[kStreams * kLaneRows]; // over 2 n
    float token_scales_[2][kStreams] = {{1.0F, 1.0F, 1.0F, 1.0F}, {1.0F, 1.0F, 1.0F, 1.0F}};
    Words inputs_[kStreams];
};

template <class Element>
DF_KERNEL_FN void up_product(const df_residual_job &job, const float *scales, const Maps &maps) {
    extern __shared__ __align__(128) Words words[];
    __shared__ Barriers barriers;
    const int warp = warp_index();
    const int group = warp / 4;
    const int panels = df_ceil_div(job.rank, kPanel);
    const uint32_t start = panels_in<true>(words);
    const uint32_t weights = start + group * panels * kWeightPanelBytes;
    const uint32_t hidden = start + kGroups * panels * kWeightPanelBytes;
    const int column = (static_cast<int>(blockIdx.x) * kGroups + group) * kColumns;
    if (group == kGroups) {
        const int lane = tile::lane_index();
        if (lane < kPanels) {
            barriers.hidden[lane].init(1);
        }
        publish_barriers();
    } else if (warp % 4 == 0 && is_elected()) {
        prefetch_map(maps.up);
        for (Mbarrier &barrier : barriers.weights[group]) {
            barrier.init(1);
        }
        publish_barriers();
    }
    block_barrier();
    if (group == kGroups) {
        load_hidden(maps, hidden, panels, barriers.hidden);
        return;
    }
    GatedMean<Element> mean(job, scales, column);
    Mbarrier(&arrived)[kStreams] = barriers.weights[group];
    if (warp % 4 == 3 && is_elected()) {
        load_weights(job, maps, column, weights, panels, arrived);
    }
    warp_barrier();
    mean.take_norm_weights();
    wait_after_setup();

    const int token = warp % 4 * kWarpTokens + tile::row_of_quarter(0);
    mean.load(token);
    Sums gates[kStreams] = {};
    DF_UNROLL
    for (Mbarrier &barrier : arrived) {
        barrier.wait(0);
    }
    start_resident_products<Element, kRows>(gates, hidden, weights, kWeightPanelBytes,
                                            barriers.hidden, panels);
    tile::WarpgroupEngine::finish(gates);
    mean.store(token, gates);
}

template <class Element>
__global__ __launch_bounds__(kThreads,
                             1) void up_kernel(const __grid_constant__ df_residual_job job,
                                               const __grid_constant__ Partials partials,
                                               const __grid_constant__ Maps maps) {
    if constexpr (DF_HAS_WGMMA) {
        up_product<Element>(job, partials.scales, maps);
    }
}

Kernel kernels[] = {{"residual_mix_resident_up_bf16", up_kernel<tile::Bf16>},
                    {"residual_mix_resident_up_f16", up_kernel<tile::F16>}};

int blocks_of(const df_residual_job &job) { return job.width / (kGroups * kColumns); }

} // namespace

bool fits_resident_up(const df_context *context, const df_residual_job &job) {
    return uses_hopper_kernels(context) && job.streams == kStreams && job.rank <= kHeldRank &&
           job.tokens <= sm90::kMostResidentTokens &&
           blocks_of(job) + sm90::kMostResidentSplits <= current_device().multiprocessors &&
           job.width == padded_width(job) && df_has_aligned_rows(job.mixed) &&
           (job.mixed.type == job.up.type || job.mixed.type == DF_TYPE_F32);
}

df_status launch_resident_up(const df_context *context, const df_residual_job &job,
                             const Partials &partials, const df_tensor &hidden) {
    Maps maps;
    DF_TRY(encode_weights(&maps.up, job.up, kStreams * job.width, job.rank, 1));
    DF_TRY(encode_rows(&maps.hidden, hidden, job.tokens, job.rank, kGroupTokens));
    const int bytes = kAlignmentBytes<true> + df_ceil_div(job.rank, kPanel) *
                                                  (kGroups * kWeightPanelBytes + kTokenPanelBytes);
    return kernels[job.up.type == DF_TYPE_F16].launch(
        context, {dim3(blocks_of(job)), kThreads, bytes}, job, partials, maps);
}

} // namespace df::residual
