// The down product of a prompt; see mix_prefill_16bit.cuh. On Hopper it also makes the write.
#include "gpu/cuda/residual/mix_prefill_16bit.cuh"

namespace df::residual {
namespace {

constexpr int kInjectRows = DF_MAX_STREAMS;
constexpr int kStageBytes = kPanels * kPanelBytes + kInjectRows * tile::kPanelRowBytes;
constexpr int kBoxBytes = kWarpTokens * tile::kPanelRowBytes;

// Other GPUs may have only 99 KiB of shared memory.
template <bool kHopper> constexpr int kWeightStages = kHopper ? 3 : 2;
template <bool kHopper> constexpr int kInputBoxes = kHopper ? 6 : 1; // a warp
template <bool kHopper>
constexpr int kSharedBytes = kAlignmentBytes<kHopper> + kWeightStages<kHopper> *kStageBytes +
                             kPrefillWarps *kInputBoxes<kHopper> *kBoxBytes;
constexpr int kShortPart = 256; // of the rank, which serves if no more parts are needed
constexpr int kMostInputStages = 3;

struct Sources {
    WeightSource down, inject;
    CUtensorMap streams, block, shared;
    int part_rows; // of down, a block
};

// What a lane's two tokens multiply their block and shared outputs by.
struct WriteFactors {
    uint32_t inject_bits[2] = {}, gate_bits[2] = {};
    float gains[2], shared_weights[2];

    DF_KERNEL_FN void fetch(const df_residual_job &job, int first_token, int stream) {
        for (int half = 0; half < 2 && job.inject.data; half++) {
            const int token = df_min(first_token + tile::row_of_quarter(half), job.tokens - 1);
            inject_bits[half] = fetch_column(df_tensor_at(job.inject, token, 0), stream);
            if (job.shared.data) {
                gate_bits[half] = fetch_column(df_tensor_at(job.shared_gate, token, 0), 0);
            }
        }
    }

    DF_KERNEL_FN void finish(const df_residual_job &job) {
        for (int half = 0; half < 2; half++) {
            gains[half] = residual_gain(&job, widen(inject_bits[half], job.inject.type));
            shared_weights[half] = vf_sigmoid(widen(gate_bits[half], job.shared_gate.type));
        }
    }
};

// Writes to a slice of R at `row`. The slices of block and shared lie one and two boxes on.
template <bool kFolds>
DF_KERNEL_FN void write_slice(uint32_t row, const WriteFactors &factors, Fragment &slice) {
    const Fragment blocks = tile::load_fragment(row + kBoxBytes);
    const Fragment shareds = kFolds ? tile::load_fragment(row + 2 * kBoxBytes) : Fragment{};
    DF_UNROLL
    for (int i = 0; i < 4; i++) {
        const float2 stream = tile::Bf16::unpack(slice.word[i]);
        float2 block = tile::Bf16::unpack(blocks.word[i]);
        if (kFolds) {
            const float2 shared = tile::Bf16::unpack(shareds.word[i]);
            block = {residual_fold(block.x, factors.shared_weights[i % 2], shared.x),
                     residual_fold(block.y, factors.shared_weights[i % 2], shared.y)};
        }
        slice.word[i] = tile::Bf16::pack({residual_write(stream.x, factors.gains[i % 2], block.x),
                                          residual_write(stream.y, factors.gains[i % 2], block.y)});
    }
}

template <bool kFolds>
DF_KERNEL_FN void write_panel(const uint32_t (&rows)[kSlices], const WriteFactors &factors,
                              Fragment (&panel)[kSlices]) {
    DF_UNROLL
    for (int slice = 0; slice < kSlices; slice++) {
        write_slice<kFolds>(rows[slice], factors, panel[slice]);
    }
    DF_UNROLL
    for (int slice = 0; slice < kSlices; slice++) {
        tile::store_matrices(rows[slice], panel[slice]);
    }
}

// A warp's own ring. A stage is a box of R, and on Hopper the boxes that are to be written to it.
template <class Source, bool kHopper> class InputRing {
  public:
    DF_KERNEL_FN InputRing(const df_residual_job &job, const Sources &sources, uint32_t rings,
                           Mbarrier (&full)[kPrefillWarps][kMostInputStages], int warp, int stream)
        : job_(job), sources_(sources), boxes_(rings + warp * kInputBoxes<kHopper> * kBoxBytes),
          full_(full[warp]), token_(first_token_of(warp)), stream_(stream) {
        if (kHopper && is_elected()) {
            for (Mbarrier &barrier : full_) {
                barrier.init(1);
            }
            prefetch_map(sources.streams);
        }
    }

    DF_KERNEL_FN int stages() const { return !kHopper ? 1 : folds() ? 2 : kMostInputStages; }

    DF_KERNEL_FN void fill(uint32_t stage, int column) const {
        const uint32_t to = address(stage);
        if constexpr (!kHopper) {
            const int own_column = tile::lane_index() % 8 * DF_VEC;
            DF_UNROLL
            for (int row = tile::lane_index() / 8; row < kWarpTokens; row += 4) {
                const int token = df_min(token_ + row, job_.tokens - 1);
                // A padded panel lies in xn, and the workspace goes on after that.
                start_vec_copy(job_.width - column - own_column,
                               to + tile::panel_offset<kWarpTokens>(row, own_column),
                               input_at(job_, token, stream_, column + own_column).data);
            }
        } else if (is_elected()) {
            wait_for_bulk_stores_to_read();
            full_[stage].arrive_expecting(stage_bytes());
            start_box_load(to, sources_.streams, {column, stream_, token_}, &full_[stage]);
            if (writes()) {
                start_box_load(to + kBoxBytes, sources_.block, {column, 0, token_}, &full_[stage]);
            }
            if (folds()) {
                start_box_load(to + 2 * kBoxBytes, sources_.shared, {column, 0, token_},
                               &full_[stage]);
            }
        }
    }

    // Takes the next panel, which starts at `column`, and makes the write. Gives the stage that is
    // now free.
    DF_KERNEL_FN uint32_t take(int column, const WriteFactors &factors,
                               Fragment (&panel)[kSlices]) {
        const uint32_t stage = reading_.stage;
        if constexpr (kHopper) {
            full_[stage].wait(reading_.turn);
        } else {
            wait_for_copies();
        }
        warp_barrier();
        reading_.advance(stages());
        const int lane = tile::lane_index();
        uint32_t rows[kSlices];
        DF_UNROLL
        for (int slice = 0; slice < kSlices; slice++) {
            rows[slice] = address(stage) + tile::panel_offset<kWarpTokens>(
                                               lane % 16, slice * tile::kBlock + lane / 16 * 8);
            panel[slice] = tile::load_fragment(rows[slice]);
        }
        if constexpr (kHopper) {
            if (writes()) {
                folds() ? write_panel<true>(rows, factors, panel)
                        : write_panel<false>(rows, factors, panel);
                publish_to_bulk_copies();
                warp_barrier();
                if (is_elected()) {
                    start_box_store(sources_.streams, {column, stream_, token_}, address(stage));
                }
            }
        }
        warp_barrier();
        return stage;
    }

    DF_KERNEL_FN void finish() const {
        if constexpr (kHopper) {
            wait_for_bulk_stores_to_read();
        }
    }

  private:
    DF_KERNEL_FN bool writes() const { return kHopper && !Source::kIsXn && job_.inject.data; }
    DF_KERNEL_FN bool folds() const { return writes() && job_.shared.data; }
    DF_KERNEL_FN uint32_t stage_bytes() const { return (1 + writes() + folds()) * kBoxBytes; }
    DF_KERNEL_FN uint32_t address(uint32_t stage) const { return boxes_ + stage * stage_bytes(); }

    const df_residual_job &job_;
    const Sources &sources_;
    uint32_t boxes_;
    Mbarrier (&full_)[kMostInputStages];
    int token_, stream_;
    Cursor reading_;
};

// Adds a panel of R to its tokens' squares, and multiplies it by the norm's weights at `row`.
DF_KERNEL_FN void weigh_panel(const df_residual_job &job, uint32_t row, Fragment (&panel)[kSlices],
                              float2 (&squares)[2]) {
    // Every row of these fragments is the same 16 bytes.
    const uint32_t address = row + tile::lane_index() / 8 * sizeof(Words);
    const Fragment weights[2] = {tile::load_fragment(address),
                                 tile::load_fragment(address + 4 * sizeof(Words))};
    DF_UNROLL
    for (int i = 0; i < 4 * kSlices; i++) {
        uint32_t &word = panel[i / 4].word[i % 4];
        const float2 pair = tile::Bf16::unpack(word);
        squares[i % 2] = {f32_fma(pair.x, pair.x, squares[i % 2].x),
                          f32_fma(pair.y, pair.y, squares[i % 2].y)};
        word = weighted(job, word, weights[i / 8].word[i / 2 % 4]);
    }
}

// The 8 rows of inject_weight fill only the first half of `sums`.
template <class Element, bool kHopper>
DF_KERNEL_FN void multiply_inject(Sums &sums, const Fragment &a, tile::PanelColumns<kHeldRank> b) {
    if constexpr (!kHopper) {
        const int lane = tile::lane_index();
        const uint32_t row =
            tile::panel_offset<kHeldRank>(b.row + lane % 8, b.depth * tile::kBlock + lane / 16 * 8);
        tile::multiply_add<Element>(sums, a, tile::load_fragment(b.panels + row));
    } else {
        tile::wgmma_8_columns<Element::kType == DF_TYPE_BF16>(sums, a, b.descriptor());
    }
}

template <class Source>
DF_KERNEL_FN void store_partials(const df_residual_job &job, const Partials &partials,
                                 int first_token, int part_rows,
                                 const Sums (&sums)[kPanels * kSlices], const Sums &inject_sums,
                                 const float2 (&squares)[2]) {
    using Element = typename Source::Element;
    const int first_row = static_cast<int>(blockIdx.z) * part_rows;
    const int rows = df_min(job.rank - first_row, part_rows);
    DF_UNROLL
    for (int half = 0; half < 2; half++) {
        float total = squares[half].x + squares[half].y;
        total += shuffle_xor(total, 1);
        total += shuffle_xor(total, 2);
        const int token = first_token + tile::row_of_quarter(half);
        if (token >= job.tokens) {
            continue;
        }
        df_tensor row = df_tensor_at(known_as<Element::kType>(partials.sums), token, 0);
        row.data += blockIdx.x * partials.split_bytes;
        DF_UNROLL
        for (int i = 0; i < kHeldRank / kOrderedRows; i++) {
            const int column = first_row + i * kOrderedRows + tile::lane_index() % 4 * DF_VEC;
            store_vec<true>(df_tensor_at(row, 0, column),
                            narrow(Element::kType, vec_of_sums(sums, i, half)),
                            rows - i * kOrderedRows);
        }
        const df_tensor inject =
            df_tensor_at(row, 0, partials.inject_column + tile::column_of_quarter(0));
        store_bits_if(blockIdx.z == 0, inject.data, 4, Element::pack(inject_sums.pair[half]));
        // This also fills the sector, whose reader would otherwise wait for the rest from memory.
        store_bits_if(blockIdx.z == 0, inject.data + sizeof(Words), 4, f32_bits(total));
    }
}

template <bool kHopper> using Ring = WeightRing<kHopper, kWeightStages<kHopper>, kStageBytes>;
using NormRow = Words[tile::kPanelRowBytes / sizeof(Words)];

template <class Source, bool kHopper>
DF_KERNEL_FN void fill_weights(Ring<kHopper> &ring, const df_residual_job &job,
                               const Sources &sources, NormRow *norm_rows, int channel) {
    const int rows = sources.part_rows + kInjectRows;
    if (ring.begin_fill(rows * tile::kPanelRowBytes + (Source::kIsXn ? 0 : sizeof(NormRow)))) {
        if (!Source::kIsXn) {
            ring.copy_row(norm_rows[ring.filling_stage()],
                          df_tensor_at(known_as<DF_TYPE_BF16>(job.norm), 0, channel).data);
        }
        ring.template copy<kHeldRank>(0, sources.down,
                                      static_cast<int>(blockIdx.z) * sources.part_rows, channel);
        ring.template copy<kInjectRows>(kPanels * kPanelBytes, sources.inject, 0, channel);
    }
    ring.end_fill();
}

// A warp's sums: of the rank's rows, of inject_weight's, and of its tokens' squares.
template <class Source, bool kHopper> struct DownSums {
    using Element = typename Source::Element;
    using Engine = typename Ring<kHopper>::Engine;

    Sums down[kPanels * kSlices] = {};
    Sums inject = {};
    float2 squares[2] = {};

    template <int kRows>
    DF_KERNEL_FN void start_products(Fragment (&panel)[kSlices], uint32_t stage) {
        using View = tile::PanelColumns<kHeldRank>;
        Engine::begin(down, panel);
        DF_UNROLL
        for (int slice = 0; slice < kSlices; slice++) {
            const Fragment &a = panel[slice];
            Engine::template multiply<Element, 8>(down, a, View{stage, slice, 0}, true);
            Engine::template multiply<Element, 8>(down + 8, a, View{stage, slice, 128}, true);
            if (kRows > kShortPart) {
                Engine::template multiply<Element, 4>(down + 16, a, View{stage, slice, 256}, true);
            }
            multiply_inject<Element, kHopper>(inject, a, View{stage, slice, kHeldRank});
        }
        Engine::commit();
    }

    DF_KERNEL_FN void finish_products(Fragment (&panel)[kSlices]) {
        Engine::finish(down, panel);
        tile::pin_8_columns(inject);
    }
};

// What a warp's first two steps read, and its block's norm weights.
DF_KERNEL_FN void prefetch_first_inputs(const df_residual_job &job, int first_token, int stream,
                                        Share share) {
    const int token = df_min(first_token + tile::lane_index() / 2, job.tokens - 1);
    const int column = df_min(share.start + tile::lane_index() % 2 * kPanel, share.end - kPanel);
    prefetch(input_at(job, token, stream, column).data);
    prefetch(df_tensor_at(job.norm, 0, stream * job.width + column).data);
    if (job.inject.data) {
        prefetch(df_tensor_at(job.inject, token, stream).data);
        prefetch(df_tensor_at(job.block, token, column).data);
    }
    if (job.inject.data && job.shared.data) {
        prefetch(df_tensor_at(job.shared_gate, token, 0).data);
        prefetch(df_tensor_at(job.shared, token, column).data);
    }
}

// The weights of a block's first stage. The token tiles share this work.
DF_KERNEL_FN void prefetch_first_weights(const df_residual_job &job, int part_rows, int channel) {
    const int first_row = static_cast<int>(blockIdx.z) * part_rows;
    DF_NO_UNROLL
    for (int row = first_row + static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x);
         row < df_min(first_row + part_rows, job.rank);
         row += static_cast<int>(gridDim.y * blockDim.x)) {
        prefetch(df_tensor_at(known_as<DF_TYPE_BF16>(job.down), row, channel).data);
    }
}

// Block (x, y, z) takes split x of the channels, which lies within one stream, for token tile y and
// part z of the rank.
template <class Source, bool kHopper>
DF_KERNEL_FN void down_product(const df_residual_job &job, const Partials &partials,
                               const Sources &sources) {
    constexpr int kWeightsAhead = kWeightStages<kHopper> - 1;
    extern __shared__ __align__(128) Words memory[];
    __shared__ typename Ring<kHopper>::Barriers barriers;
    __shared__ Mbarrier input_barriers[kPrefillWarps][kMostInputStages];
    __shared__ NormRow norm_rows[kWeightStages<kHopper>];
    const int warp = warp_index();
    const int split = static_cast<int>(blockIdx.x);
    const int stream = split % job.streams;
    const Share share(job, kPanel, split / job.streams, partials.splits_a_stream);
    const int first_channel = stream * padded_width(job);
    const uint32_t panels = panels_in<kHopper>(memory);
    if (kHopper && threadIdx.x == 0) {
        prefetch_map(sources.down.map);
        prefetch_map(sources.inject.map);
    }
    InputRing<Source, kHopper> inputs(job, sources, panels + kWeightStages<kHopper> * kStageBytes,
                                      input_barriers, warp, stream);
    Ring<kHopper> ring(panels, barriers, warp);
    const Turns<kHopper> turns(warp);
    const auto refill = [&](uint32_t input_stage, int input_column, int weight_column) {
        if (input_column < share.end) {
            inputs.fill(input_stage, input_column);
        }
        if (weight_column < share.end) {
            fill_weights<Source>(ring, job, sources, norm_rows, first_channel + weight_column);
        }
    };
    if (kHopper && !Source::kIsXn) {
        prefetch_first_inputs(job, first_token_of(warp), stream, share);
    }
    if (kHopper && blockDim.x < kPrefillThreads) {
        prefetch_first_weights(job, sources.part_rows, first_channel + share.start);
    }
    wait_for_earlier_kernels();

    WriteFactors factors;
    factors.fetch(job, first_token_of(warp), stream);
    DF_NO_UNROLL
    for (int i = 0; i < inputs.stages(); i++) {
        const int column = share.start + i * kPanel;
        refill(i, column, i < kWeightsAhead ? column : share.end);
    }
    factors.finish(job);
    DownSums<Source, kHopper> sums;
    DF_NO_UNROLL
    for (int column = share.start; column < share.end; column += kPanel) {
        Fragment panel[kSlices];
        const uint32_t free_stage = inputs.take(column, factors, panel);
        const uint32_t stage = ring.acquire();
        if (!Source::kIsXn) {
            weigh_panel(job, shared_offset(norm_rows[ring.reading_stage()]), panel, sums.squares);
        }
        // Hopper refills during its products, when the write has left and the other warps have
        // caught up. With fewer stages that would be too late.
        if (!kHopper) {
            refill(free_stage, column + kPanel, column + kPanel);
        }
        turns.take();
        if (kHopper && sources.part_rows == kShortPart) {
            sums.template start_products<kShortPart>(panel, stage);
        } else {
            sums.template start_products<kHeldRank>(panel, stage);
        }
        turns.pass(column + kPanel == share.end);
        if (kHopper) {
            refill(free_stage, column + inputs.stages() * kPanel, column + kWeightsAhead * kPanel);
        }
        sums.finish_products(panel);
        ring.release();
    }
    store_partials<Source>(job, partials, first_token_of(warp), sources.part_rows, sums.down,
                           sums.inject, sums.squares);
    inputs.finish();
}

template <class Source, bool kHopper>
__global__ __launch_bounds__(kPrefillThreads,
                             1) void down_kernel(const __grid_constant__ df_residual_job job,
                                                 const __grid_constant__ Partials partials,
                                                 const __grid_constant__ Sources sources) {
    if constexpr (!kHopper || DF_HAS_WGMMA) {
        down_product<Source, kHopper>(job, partials, sources);
    }
}

template <class Source, bool kHopper> Kernel kernel_of(const char *name) noexcept {
    return {name, down_kernel<Source, kHopper>, kSharedBytes<kHopper>};
}

Kernel kernels[2][3] = DF_PREFILL_KERNELS("residual_mix_prefill_down", kernel_of);

df_status encode_maps(const df_residual_job &job, Sources &sources) {
    DF_TRY(sources.down.encode(sources.part_rows));
    DF_TRY(sources.inject.encode(kInjectRows));
    const MapAxis none = {1, sizeof(Words), 1};
    DF_TRY(encode_map(&sources.streams, job.r.data, job.width,
                      {none,
                       none,
                       {job.streams, job.stream_bytes, 1},
                       {job.tokens, job.r.row_bytes, kWarpTokens}}));
    const auto encode_rows = [&](CUtensorMap *map, df_tensor rows) {
        return job.inject.data && rows.data
                   ? encode_map(map, rows.data, job.width,
                                {none, none, none, {job.tokens, rows.row_bytes, kWarpTokens}})
                   : DF_OK;
    };
    DF_TRY(encode_rows(&sources.block, job.block));
    return encode_rows(&sources.shared, job.shared);
}

} // namespace

df_status launch_prefill_16bit_down(const df_context *context, const df_residual_job &job,
                                    Partials &partials) {
    const bool hopper = uses_hopper_kernels(context);
    const int channels = job.streams * padded_width(job);
    // Without inject_weight, its place is taken by rows whose sums nobody reads.
    Sources sources = {
        {{}, job.down, job.rank, channels},
        {{}, job.inject_weight.data ? job.inject_weight : job.down, job.streams, channels}};
    const int rank_parts = df_ceil_div(job.rank, kHeldRank);
    sources.part_rows = rank_parts * kShortPart >= job.rank ? kShortPart : kHeldRank;
    if (hopper) {
        DF_TRY(encode_maps(job, sources));
    }
    const TokenTiles tiles(job, hopper && job.tokens * rank_parts <= sm90::kMostHalfTileTokens);
    const bool is_one_half_tile = tiles.count == 1 && tiles.threads < kPrefillThreads;
    const int most_splits =
        df_min(tiles.most_shares() / rank_parts,
               is_one_half_tile ? sm90::kMostHalfTileSplits : kMostPrefillSplits);
    partials.splits_a_stream = fewest_shares(
        padded_width(job) / kPanel, df_min(most_splits / job.streams, most_stream_splits(job)));
    partials.splits = job.streams * partials.splits_a_stream;
    Kernel &kernel = kernels[hopper][source_index(job)];
    Geometry geometry = tiles.geometry(partials.splits, kernel.typical_shared_bytes());
    geometry.grid.z = rank_parts;
    return kernel.launch(context, geometry, job, partials, sources);
}

} // namespace df::residual
