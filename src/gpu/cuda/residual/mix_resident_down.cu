// The write and the down product of a decoding batch; see mix_resident.cuh. It leaves the partial
// sums of mix_prefill_16bit_down.cu, whose warps would go through a split's panels one by one.
//
// A block takes a few panels of all tokens, and has all their loads in flight together.
// Each thread writes and weighs one vec of each panel. Then each warpgroup multiplies them all by
// its part of the rank.
#include "gpu/cuda/residual/mix_resident.cuh"

namespace df::residual {
namespace {

constexpr int kRowVecs = kPanel / DF_VEC;
constexpr int kThreads = kGroupTokens * kRowVecs;
constexpr int kMostPanels = 4;
constexpr int kPartRows = kHeldRank / (kThreads / kGroupThreads);
constexpr int kPartBlocks = kPartRows / tile::kBlock;
// Each warpgroup takes 8 rows more than its part. For the last, those are inject_weight.
constexpr int kWeightPanelBytes = (kHeldRank + DF_MAX_STREAMS) * tile::kPanelRowBytes;

struct Maps {
    CUtensorMap down, inject;
};

// Split blockIdx.x of the channels, which lies within one stream.
struct Split {
    int stream, column, channel, panels;

    DF_KERNEL_FN Split(const df_residual_job &job, const Partials &partials) {
        const int index = static_cast<int>(blockIdx.x);
        const Share share(job, kPanel, index / job.streams, partials.splits_a_stream);
        stream = index % job.streams;
        column = share.start;
        channel = stream * job.width + column;
        panels = (share.end - share.start) / kPanel;
    }
};

[[maybe_unused]] DF_KERNEL_FN void start_weight_loads(const Maps &maps, int channel, int panels,
                                                      uint32_t to, Mbarrier *arrived) {
    DF_NO_UNROLL
    for (int i = 0; i < panels; i++, to += kWeightPanelBytes, channel += kPanel) {
        arrived[i].arrive_expecting(kWeightPanelBytes);
        start_box_load(to, maps.down, {channel, 0, 0}, &arrived[i]);
        start_box_load(to + kHeldRank * tile::kPanelRowBytes, maps.inject, {channel, 0, 0},
                       &arrived[i]);
    }
}

template <class Element> DF_KERNEL_FN df_tensor partial_row(const Partials &partials, int token) {
    df_tensor row = df_tensor_at(known_as<Element::kType>(partials.sums), token, 0);
    row.data = kept(row.data + blockIdx.x * partials.split_bytes);
    return row;
}

// A thread's vec of each panel.
template <class Element> class Inputs {
  public:
    DF_KERNEL_FN Inputs(const df_residual_job &job, Split split, int token)
        : job_(job), panels_(kept(token < job.tokens ? split.panels : 0)) {
        const int own = static_cast<int>(threadIdx.x % kRowVecs) * DF_VEC;
        const int column = split.column + own;
        token = df_min(token, job.tokens - 1);
        stream_ = kept(input_at(job, token, split.stream, column).data);
        block_ = kept(df_tensor_at(typed(job.block), token, column).data);
        shared_ = kept(df_tensor_at(typed(job.shared), token, column).data);
        inject_ = kept(df_tensor_at(job.inject, token, split.stream).data);
        gate_ = kept(df_tensor_at(job.shared_gate, token, 0).data);
        norm_ = kept(df_tensor_at(job.norm, 0, split.channel + own).data);
    }

    DF_KERNEL_FN void prefetch_rows() const {
        DF_NO_UNROLL
        for (int i = 0; i < panels_; i++) {
            prefetch(in_panel(stream_, i).data);
            prefetch(norm_in_panel(i).data);
        }
    }

    DF_KERNEL_FN void load() {
        if (writes()) {
            inject_bits_ = fetch_bits(inject_, job_.inject.type);
        }
        if (folds()) {
            gate_bits_ = fetch_bits(gate_, job_.shared_gate.type);
        }
        DF_UNROLL
        for (int i = 0; i < kMostPanels; i++) {
            streams_[i] = load_vec<true>(in_panel(stream_, i), panels_ - i);
            blocks_[i] = load_vec<true>(in_panel(block_, i), writes() ? panels_ - i : 0);
            shareds_[i] = load_vec<true>(in_panel(shared_, i), folds() ? panels_ - i : 0);
            norms_[i] = load_vec<true>(norm_in_panel(i), panels_ - i);
        }
    }

    // Makes the write, and gives the token's sum of squares. The warp has `panels`.
    DF_KERNEL_FN float write(int panels) {
        const float gain = residual_gain(&job_, widen(inject_bits_, job_.inject.type));
        const float shared_weight =
            folds() ? vf_sigmoid(widen(gate_bits_, job_.shared_gate.type)) : 0.0F;
        float squares = 0.0F;
        DF_UNROLL
        for (int i = 0; i < kMostPanels; i++) {
            if (i >= panels) {
                break;
            }
            if (writes()) {
                Vec block = widen(Element::kType, blocks_[i]);
                if (folds()) {
                    block = fold_vec(block, shared_weight, widen(Element::kType, shareds_[i]));
                }
                streams_[i] = written_vec(Element::kType, streams_[i], gain, block);
                store_vec<true>(in_panel(stream_, i), streams_[i], panels_);
            }
            DF_UNROLL
            for (const float value : widen(Element::kType, streams_[i]).value) {
                squares = f32_fma(value, value, squares);
            }
        }
        DF_UNROLL
        for (int mask = 1; mask < kRowVecs; mask *= 2) {
            squares += shuffle_xor(squares, mask);
        }
        return squares;
    }

    // Leaves R times the norm's multipliers and `scale` in the panels at `to`.
    DF_KERNEL_FN void weigh(int panels, float scale, uint32_t to) const {
        const float offset = norm_offset(job_) * scale;
        to += tile::panel_offset<kGroupTokens>(threadIdx.x / kRowVecs,
                                               threadIdx.x % kRowVecs * DF_VEC);
        DF_UNROLL
        for (int i = 0; i < kMostPanels; i++) {
            if (i >= panels) {
                break;
            }
            const Vec weights = job_.norm.type == DF_TYPE_F32 ? widen(DF_TYPE_F32, norms_[i])
                                                              : widen(Element::kType, norms_[i]);
            Vec vec = widen(Element::kType, streams_[i]);
            DF_UNROLL
            for (int j = 0; j < DF_VEC; j++) {
                vec.value[j] *= f32_fma(weights.value[j], scale, offset);
            }
            *static_cast<Words *>(__cvta_shared_to_generic(to + i * kTokenPanelBytes)) =
                narrow(Element::kType, vec).part[0];
        }
    }

  private:
    DF_KERNEL_FN bool writes() const { return job_.inject.data != nullptr; }
    DF_KERNEL_FN bool folds() const { return writes() && job_.shared.data; }

    static DF_KERNEL_FN df_tensor typed(df_tensor rows) { return known_as<Element::kType>(rows); }
    static DF_KERNEL_FN df_tensor in_panel(char *first, int panel) {
        return df_tensor_at(typed({first}), 0, offset32(panel, kPanel));
    }
    DF_KERNEL_FN df_tensor norm_in_panel(int panel) const {
        return df_tensor_at({norm_, 0, job_.norm.column_bytes, job_.norm.type}, 0,
                            offset32(panel, kPanel));
    }

    const df_residual_job &job_;
    int panels_;
    char *stream_, *block_, *shared_, *inject_, *gate_, *norm_;
    uint32_t inject_bits_ = 0, gate_bits_ = 0;
    StoredVec streams_[kMostPanels], blocks_[kMostPanels], shareds_[kMostPanels],
        norms_[kMostPanels];
};

template <class Element>
DF_KERNEL_FN void store_partials(const df_residual_job &job, const Partials &partials,
                                 df_tensor row, int token, int first_row,
                                 const Sums (&sums)[kPartBlocks + 1]) {
    const int column = first_row + tile::lane_index() % 4 * kLaneRows;
    DF_UNROLL
    for (int half = 0; half < 2; half++, row = df_tensor_at(row, 8, 0)) {
        if (token + 8 * half >= job.tokens) {
            break;
        }
        DF_UNROLL
        for (int i = 0; i < kPartBlocks; i++) {
            if (i * tile::kBlock < job.rank - first_row) {
                store_half(df_tensor_at(df_tensor_at(row, 0, column), 0, offset32(i, tile::kBlock)),
                           narrow(Element::kType, vec_of_block(sums[i])), half);
            }
        }
        store_inject(first_row + kPartRows == kHeldRank, partials, row,
                     Element::pack(sums[kPartBlocks].pair[half]));
    }
}

template <class Element>
DF_KERNEL_FN void down_product(const df_residual_job &job, const Partials &partials,
                               const Maps &maps) {
    extern __shared__ __align__(128) Words memory[];
    __shared__ Mbarrier arrived[kMostPanels];
    const int warp = warp_index();
    const Split split(job, partials);
    const uint32_t weights = panels_in<true>(memory);
    const uint32_t tokens = weights + split.panels * kWeightPanelBytes;
    const bool loads_weights = warp == kThreads / 32 - 1;
    if (loads_weights && is_elected()) {
        for (Mbarrier &barrier : arrived) {
            barrier.init(1);
        }
        publish_barriers();
        prefetch_map(maps.down);
        prefetch_map(maps.inject);
    }
    const int own_token = static_cast<int>(threadIdx.x / kRowVecs);
    Inputs<Element> inputs(job, split, own_token);
    inputs.prefetch_rows();
    const df_tensor own_row = partial_row<Element>(partials, own_token);
    const int token = warp % 4 * kWarpTokens + tile::row_of_quarter(0);
    const df_tensor row = partial_row<Element>(partials, token);
    const bool has_tokens = warp * (32 / kRowVecs) < job.tokens;
    wait_after_setup();

    if (loads_weights && is_elected()) {
        start_weight_loads(maps, split.channel, split.panels, weights, arrived);
    }
    warp_barrier();
    if (has_tokens) {
        inputs.load();
        const float squares = inputs.write(split.panels);
        // f16 lacks the range for R norm_weight.
        inputs.weigh(split.panels, Element::kType == DF_TYPE_F16 ? quick_scale(job, squares) : 1.0F,
                     tokens);
        store_squares(own_token < job.tokens, partials, own_row, squares);
        publish_to_bulk_copies();
    }
    block_barrier();
    const int first_row = warp / 4 * kPartRows;
    Sums sums[kPartBlocks + 1] = {};
    start_resident_products<Element, kPartRows + DF_MAX_STREAMS>(
        sums, tokens, weights + first_row * tile::kPanelRowBytes, kWeightPanelBytes, arrived,
        split.panels);
    tile::WarpgroupEngine::finish(sums);
    store_partials<Element>(job, partials, row, token, first_row, sums);
}

template <class Element>
__global__ __launch_bounds__(kThreads,
                             1) void down_kernel(const __grid_constant__ df_residual_job job,
                                                 const __grid_constant__ Partials partials,
                                                 const __grid_constant__ Maps maps) {
    if constexpr (DF_HAS_WGMMA) {
        down_product<Element>(job, partials, maps);
    }
}

Kernel kernels[] = {{"residual_mix_resident_down_bf16", down_kernel<tile::Bf16>},
                    {"residual_mix_resident_down_f16", down_kernel<tile::F16>}};

int splits_a_stream(const df_residual_job &job) {
    const int most = sm90::kMostResidentSplits;
    return fewest_shares(job.width / kPanel, df_min(most / job.streams, most_stream_splits(job)));
}

int most_panels(const df_residual_job &job) {
    return df_ceil_div(job.width / kPanel, splits_a_stream(job));
}

} // namespace

bool fits_resident_down(const df_residual_job &job) { return most_panels(job) <= kMostPanels; }

df_status launch_resident_down(const df_context *context, const df_residual_job &job,
                               Partials &partials) {
    const int channels = job.streams * job.width;
    partials.splits_a_stream = splits_a_stream(job);
    partials.splits = job.streams * partials.splits_a_stream;
    Maps maps;
    DF_TRY(encode_weights(&maps.down, job.down, job.rank, channels, kHeldRank / tile::kBlock));
    DF_TRY(encode_rows(&maps.inject, inject_rows(job), job.streams, channels, DF_MAX_STREAMS));
    const dim3 grid(partials.splits);
    const int bytes =
        kAlignmentBytes<true> + most_panels(job) * (kWeightPanelBytes + kTokenPanelBytes);
    return kernels[job.down.type == DF_TYPE_F16].launch(context, {grid, kThreads, bytes}, job,
                                                        partials, maps);
}

} // namespace df::residual
