// The down product of a prompt; see wide.cuh. On Hopper it also makes the write.
#include "gpu/cuda/residual/wide.cuh"

namespace df::residual {
namespace {

constexpr int kInjectRows = DF_MAX_STREAMS;
constexpr int kStageBytes = kPanels * kPanelBytes + kInjectRows * tile::kPanelRowBytes;
constexpr int kBoxBytes = kWarpTokens * tile::kPanelRowBytes;

// Other GPUs may have only 99 KiB of shared memory.
template <bool kHopper> constexpr int kWeightStages = kHopper ? 3 : 2;
template <bool kHopper> constexpr int kInputStages = kHopper ? 3 : 1;
template <bool kHopper> constexpr int kInputBytes = kHopper ? 2 * kBoxBytes : kBoxBytes;
template <bool kHopper>
constexpr int kSharedBytes = kAlignmentBytes<kHopper> + kWeightStages<kHopper> *kStageBytes +
                             kWideWarps *kInputStages<kHopper> *kInputBytes<kHopper>;

struct Sources {
    WeightSource down, inject;
    CUtensorMap streams, block;
};

// A warp's own ring of panels of R, each with the panel of the block output to be written to it.
template <bool kHopper> class InputRing {
  public:
    static constexpr int kStages = kInputStages<kHopper>;

    DF_KERNEL_FN InputRing(const df_residual_job &job, const Sources &sources, uint32_t rings,
                           tile::Barrier (&full)[kWideWarps][kStages], int warp, int stream)
        : job_(job), sources_(sources), stages_(rings + warp * kStages * kInputBytes<kHopper>),
          full_(full[warp]), token_(first_token_of(warp)), stream_(stream) {
        if (kHopper && is_elected()) {
            for (int i = 0; i < kStages; i++) {
                full_[i].init(1);
            }
        }
    }

    DF_KERNEL_FN bool writes() const { return kHopper && job_.inject.data; }

    DF_KERNEL_FN void fill(uint32_t stage, int column) const {
        const uint32_t to = address(stage);
        if constexpr (kHopper) {
            if (is_elected()) {
                wait_for_box_stores();
                full_[stage].arrive_expecting(writes() ? 2 * kBoxBytes : kBoxBytes);
                start_box_load(to, sources_.streams, {column, stream_, token_}, full_[stage]);
                if (writes()) {
                    start_box_load(to + kBoxBytes, sources_.block, {column, 0, token_},
                                   full_[stage]);
                }
            }
        } else {
            const int piece = tile::lane_index() % 8 * DF_RUN;
            DF_UNROLL
            for (int row = tile::lane_index() / 8; row < kWarpTokens; row += 4) {
                const int token = df_min(token_ + row, job_.tokens - 1);
                start_copy_if(true, to + tile::panel_offset<kWarpTokens>(row, piece),
                              input_at(job_, token, stream_, column + piece).data);
            }
        }
    }

    // Takes the next panel, which starts at `column`, and makes the write. Gives the stage that is
    // now free.
    DF_KERNEL_FN uint32_t take(int column, const float (&gains)[2], Fragment (&panel)[kSlices]) {
        const uint32_t stage = reading_.stage;
        if constexpr (kHopper) {
            full_[stage].wait(reading_.turn);
        } else {
            wait_for_copies();
        }
        warp_barrier();
        reading_.advance();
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
                write(rows, gains, panel);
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
            wait_for_box_stores();
        }
    }

  private:
    DF_KERNEL_FN uint32_t address(uint32_t stage) const {
        return stages_ + stage * kInputBytes<kHopper>;
    }

    static DF_KERNEL_FN void write(const uint32_t (&rows)[kSlices], const float (&gains)[2],
                                   Fragment (&panel)[kSlices]) {
        Fragment blocks[kSlices];
        DF_UNROLL
        for (int slice = 0; slice < kSlices; slice++) {
            blocks[slice] = tile::load_fragment(rows[slice] + kBoxBytes);
        }
        DF_UNROLL
        for (int slice = 0; slice < kSlices; slice++) {
            uint32_t(&words)[4] = panel[slice].word;
            DF_UNROLL
            for (int i = 0; i < 4; i++) {
                const float2 stream = tile::Bf16::unpack(words[i]);
                const float2 block = tile::Bf16::unpack(blocks[slice].word[i]);
                words[i] = tile::Bf16::pack({residual_write(stream.x, gains[i % 2], block.x),
                                             residual_write(stream.y, gains[i % 2], block.y)});
            }
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                             rows[slice]),
                         "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                         : "memory");
        }
        publish_box();
        warp_barrier();
    }

    const df_residual_job &job_;
    const Sources &sources_;
    uint32_t stages_;
    tile::Barrier (&full_)[kStages];
    int token_, stream_;
    Cursor<kStages> reading_;
};

// Adds a panel of R to its tokens' squares, and multiplies it by the norm's weights at `row`.
DF_KERNEL_FN void weigh_panel(const df_residual_job &job, uint32_t row, Fragment (&panel)[kSlices],
                              float2 (&squares)[2]) {
    // Every row of these fragments is the same 16 bytes.
    const uint32_t piece = row + tile::lane_index() / 8 * sizeof(Words);
    const Fragment weights[2] = {tile::load_fragment(piece),
                                 tile::load_fragment(piece + 4 * sizeof(Words))};
    DF_UNROLL
    for (int i = 0; i < 4 * kSlices; i++) {
        uint32_t &word = panel[i / 4].word[i % 4];
        const float2 pair = tile::Bf16::unpack(word);
        squares[i % 2] = {f32_fma(pair.x, pair.x, squares[i % 2].x),
                          f32_fma(pair.y, pair.y, squares[i % 2].y)};
        word = weighted(job, word, weights[i / 8].word[i / 2 % 4]);
    }
}

#define DF_INJECT_WGMMA(TYPE)                                                                      \
    asm volatile(                                                                                  \
        "wgmma.mma_async.sync.aligned.m64n8k16.f32." TYPE "." TYPE                                 \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, %8, 1, 1, 1, 0;"                                     \
        : "+f"(sums.pair[0].x), "+f"(sums.pair[0].y), "+f"(sums.pair[1].x), "+f"(sums.pair[1].y)   \
        : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "l"(b.descriptor()))

// The 8 rows of inject_weight fill only the first half of `sums`.
template <class Element, bool kHopper>
DF_KERNEL_FN void multiply_inject(Sums &sums, const Fragment &a, tile::PanelColumns<kWideRank> b) {
    if constexpr (!kHopper) {
        const int lane = tile::lane_index();
        const uint32_t row =
            tile::panel_offset<kWideRank>(b.row + lane % 8, b.depth * tile::kBlock + lane / 16 * 8);
        tile::multiply_add<Element>(sums, a, tile::load_fragment(b.panels + row));
    } else if constexpr (Element::kType == DF_TYPE_BF16) {
        DF_INJECT_WGMMA("bf16");
    } else {
        DF_INJECT_WGMMA("f16");
    }
}

template <class Source>
DF_KERNEL_FN void store_partials(const df_residual_job &job, const Partials &partials,
                                 int first_token, const Sums (&sums)[kPanels * kSlices],
                                 const Sums &inject_sums, const float2 (&squares)[2]) {
    using Element = typename Source::Element;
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
        for (int i = 0; i < kWideRank / kOrderedRows; i++) {
            const int column = i * kOrderedRows + tile::lane_index() % 4 * DF_RUN;
            store_run<true>(df_tensor_at(row, 0, column),
                            narrow(Element::kType, run_of_sums(sums, i, half)),
                            job.rank - i * kOrderedRows);
        }
        const df_tensor inject =
            df_tensor_at(row, 0, partials.inject_column + tile::column_of_quarter(0));
        *reinterpret_cast<uint32_t *>(inject.data) = Element::pack(inject_sums.pair[half]);
        if (!Source::kIsXn && tile::lane_index() % 4 == 0) {
            partials.squares[token * kMostWideSplits + blockIdx.x] = total;
        }
    }
}

template <bool kHopper> using Ring = WeightRing<kHopper, kWeightStages<kHopper>, kStageBytes>;
using NormRow = Words[tile::kPanelRowBytes / sizeof(Words)];

template <class Source, bool kHopper>
DF_KERNEL_FN void fill_weights(Ring<kHopper> &ring, const df_residual_job &job,
                               const Sources &sources, NormRow *norm_rows, int channel) {
    if (ring.begin_fill(kStageBytes + (Source::kIsXn ? 0 : sizeof(NormRow)))) {
        if (!Source::kIsXn) {
            ring.copy_row(norm_rows[ring.filling_stage()],
                          df_tensor_at(known_as<DF_TYPE_BF16>(job.norm), 0, channel).data);
        }
        ring.template copy<kWideRank>(0, sources.down, 0, channel);
        ring.template copy<kInjectRows>(kPanels, sources.inject, 0, channel);
    }
    ring.end_fill();
}

// Block (x, y) takes split x of the channels, which lies within one stream, for token tile y.
template <class Source, bool kHopper>
__global__ __launch_bounds__(kWideThreads,
                             1) void down_kernel(const __grid_constant__ df_residual_job job,
                                                 const __grid_constant__ Partials partials,
                                                 const __grid_constant__ Sources sources) {
    if constexpr (!kHopper || DF_HAS_WGMMA) {
        using Element = typename Source::Element;
        using Engine = typename Ring<kHopper>::Engine;
        constexpr int kWeightsAhead = kWeightStages<kHopper> - 1;
        constexpr int kInputsAhead = kInputStages<kHopper>;
        extern __shared__ __align__(128) Words memory[];
        __shared__ typename Ring<kHopper>::Barriers barriers;
        __shared__ tile::Barrier input_barriers[kWideWarps][kInputsAhead];
        __shared__ NormRow norm_rows[kWeightStages<kHopper>];
        const int warp = warp_index();
        const int stream = blockIdx.x / partials.splits_a_stream;
        const Share share(job, blockIdx.x % partials.splits_a_stream, partials.splits_a_stream);
        const int first_column = share.first * kPanel;
        const int end = first_column + share.panels * kPanel;
        const int first_channel = stream * job.width;
        const uint32_t panels = panels_in<kHopper>(memory);
        if (kHopper && threadIdx.x < 4) {
            const CUtensorMap *maps[] = {&sources.down.map, &sources.inject.map, &sources.streams,
                                         &sources.block};
            DF_UNROLL
            for (int i = 0; i < (job.inject.data ? 4 : 3); i++) {
                prefetch_map(*maps[i]);
            }
        }
        InputRing<kHopper> inputs(job, sources, panels + kWeightStages<kHopper> * kStageBytes,
                                  input_barriers, warp, stream);
        Ring<kHopper> ring(panels, barriers, warp);
        const Turns<kHopper> turns(warp);
        wait_for_earlier_kernels();

        uint32_t inject_bits[2] = {};
        for (int half = 0; half < 2 && inputs.writes(); half++) {
            const int token =
                df_min(first_token_of(warp) + tile::row_of_quarter(half), job.tokens - 1);
            inject_bits[half] = fetch_column(df_tensor_at(job.inject, token, 0), stream);
        }
        DF_NO_UNROLL
        for (int i = 0; i < df_min(kInputsAhead, share.panels); i++) {
            inputs.fill(i, first_column + i * kPanel);
            if (i < kWeightsAhead) {
                fill_weights<Source>(ring, job, sources, norm_rows,
                                     first_channel + first_column + i * kPanel);
            }
        }
        const float gains[2] = {residual_gain(&job, widen(inject_bits[0], job.inject.type)),
                                residual_gain(&job, widen(inject_bits[1], job.inject.type))};
        Sums sums[kPanels * kSlices] = {};
        Sums inject_sums = {};
        float2 squares[2] = {};
        DF_NO_UNROLL
        for (int column = first_column; column < end; column += kPanel) {
            Fragment panel[kSlices];
            const uint32_t free_stage = inputs.take(column, gains, panel);
            const uint32_t stage = ring.acquire();
            // Hopper refills after its products, when the write has left and the other warps have
            // caught up. With fewer stages that would be too late.
            const auto refill = [&] {
                if (column + kInputsAhead * kPanel < end) {
                    inputs.fill(free_stage, column + kInputsAhead * kPanel);
                }
                if (column + kWeightsAhead * kPanel < end) {
                    fill_weights<Source>(ring, job, sources, norm_rows,
                                         first_channel + column + kWeightsAhead * kPanel);
                }
            };
            if (!Source::kIsXn) {
                weigh_panel(job, tile::shared_address(norm_rows[ring.reading_stage()]), panel,
                            squares);
            }
            if (!kHopper) {
                refill();
            }
            turns.take();
            Engine::begin(sums, panel);
            DF_UNROLL
            for (int slice = 0; slice < kSlices; slice++) {
                using View = tile::PanelColumns<kWideRank>;
                const Fragment &a = panel[slice];
                Engine::template multiply<Element, 8>(sums, a, View{stage, slice, 0}, true);
                Engine::template multiply<Element, 8>(sums + 8, a, View{stage, slice, 128}, true);
                Engine::template multiply<Element, 4>(sums + 16, a, View{stage, slice, 256}, true);
                multiply_inject<Element, kHopper>(inject_sums, a, View{stage, slice, kWideRank});
            }
            Engine::commit();
            turns.pass(column + kPanel == end);
            Engine::finish(sums, panel);
            ring.release();
            if (kHopper) {
                refill();
            }
        }
        asm volatile(""
                     : "+f"(inject_sums.pair[0].x), "+f"(inject_sums.pair[0].y),
                       "+f"(inject_sums.pair[1].x), "+f"(inject_sums.pair[1].y));
        store_partials<Source>(job, partials, first_token_of(warp), sums, inject_sums, squares);
        inputs.finish();
    }
}

Kernel kernels[2][3] = DF_WIDE_KERNELS("residual_wide_down", down_kernel, kSharedBytes);

df_status encode_maps(const df_residual_job &job, Sources &sources) {
    DF_TRY(sources.down.encode(kWideRank));
    DF_TRY(sources.inject.encode(kInjectRows));
    const MapAxis none = {1, sizeof(Words), 1};
    DF_TRY(encode_map(&sources.streams, job.r.data, job.width,
                      {none,
                       none,
                       {job.streams, job.stream_bytes, 1},
                       {job.tokens, job.r.row_bytes, kWarpTokens}}));
    return job.inject.data
               ? encode_map(&sources.block, job.block.data, job.width,
                            {none, none, none, {job.tokens, job.block.row_bytes, kWarpTokens}})
               : DF_OK;
}

} // namespace

df_status launch_wide_down(const df_context *context, const df_residual_job &job,
                           const Partials &partials) {
    const bool hopper = uses_hopper_kernels(context);
    const int channels = job.streams * job.width;
    // Without inject_weight, its place is taken by rows whose sums nobody reads.
    Sources sources = {
        {{}, job.down, job.rank, channels},
        {{}, job.inject_weight.data ? job.inject_weight : job.down, job.streams, channels}};
    if (hopper) {
        DF_TRY(encode_maps(job, sources));
    }
    const Geometry geometry = {dim3(partials.splits, df_ceil_div(job.tokens, kWideTokens)),
                               kWideThreads, hopper ? kSharedBytes<true> : kSharedBytes<false>};
    return kernels[hopper][source_index(job)].launch(context, geometry, job, partials, sources);
}

} // namespace df::residual
