// A warp that holds 16 rows of a state, and the products that take those through a chunk.
#pragma once

#include "gpu/cuda/gdn/chunked/pipeline.cuh"
#include "gpu/cuda/gdn/chunked/state.cuh"

namespace df::chunked {

using ByToken = Sums[kChunkBlocks];
using Residuals = Fragment[kChunkBlocks];

// The entries of a vector for this lane's columns.
struct Factors {
    float2 pair[2 * kChunkBlocks];

    DF_KERNEL_FN float2 of(int block, int quarter) const { return pair[2 * block + quarter / 2]; }
};

struct Inputs {
    Fragment values[kChunkBlocks];
    Factors decay;
};

template <class Element, class Variant> class ScanWarp {
  public:
    DF_KERNEL_FN ScanWarp(const ScanBlock<Variant> &block, int warp)
        : job(block.job), segment(block.segment), pipeline_(block.pipeline), warp_(warp),
          first_column_(held(column_of_quarter(0))),
          first_tile_address_(held(
              shared_offset(&pipeline_.tiles[0].row[lane_index() % 8 + lane_index() / 16 * 8]
                                                   [kBlock * warp + lane_index() / 8 % 2 * 8]))) {
        state_.first_row = block.first_channel() + kBlock * warp;
    }

  protected:
    using Engine = typename Variant::Engine;
    using Tile = TokenTile<Variant::kWidth>;
    static constexpr int kStateBlocks = Variant::kColumns / kBlock;
    static constexpr int kRoundedBlocks = Variant::kRoundedBlocks;
    // Whether there are registers for one product to run while the one before it is worked on.
    static constexpr bool kOverlaps = kRoundedBlocks == kStateBlocks;

    DF_KERNEL_FN void load_state(const Piece &piece, int head) {
        state_.fill(0.0F);
        const bool is_span = Variant::kHasSpans && piece.span > 0;
        const bool is_carried = is_span || piece.first_token > 0;
        if (is_carried || !piece.sequence.fresh) {
            float *initial = df_initial_state_of(&job, piece.sequence.slot, head);
            float *carried = is_span ? span_states(job, segment, piece.span) : segment.carry_in;
            state_.load(job, is_carried ? carry_view(job, carried, head)
                                        : pooled_view(job, segment, initial));
        }
    }

    // After a turn that leaves `rows_left` of the piece. See bad_tokens.cuh.
    DF_KERNEL_FN void spoil_state_if_bad(uint32_t turn, int rows_left) {
        if (DF_RARELY(rows_left < warp_uniform(pipeline_.spoiled_rows.at(turn)))) {
            state_.fill(f32_from_bits(kNanBits));
        }
    }

    DF_KERNEL_FN void wait_for_chunk(uint32_t turn) const {
        wait_for_turn(pipeline_.stage_is_full, turn);
        wait_for_turn(pipeline_.has_values, turn);
    }

    DF_KERNEL_FN const auto &record() const { return pipeline_.records[turn_ % Variant::kStages]; }
    DF_KERNEL_FN uint32_t keys() const {
        const uint32_t keys = shared_offset(&pipeline_.stages[turn_ % Variant::kStages].keys);
        // With one stage, the compiler would hold every fragment's address, and spill.
        return Variant::kStages > 1 ? keys : kept(static_cast<int>(keys));
    }

    // Where this lane points ldmatrix and stmatrix for the warp's channels of 16 tokens.
    DF_KERNEL_FN uint32_t tile_address(int block) const {
        return first_tile_address_ + turn_ % Variant::kTiles * sizeof(Tile) +
               sizeof(Tile::row[0]) * kBlock * block;
    }

    DF_KERNEL_FN Factors factors(const float *by_token) const {
        Factors factors;
        DF_UNROLL
        for (int i = 0; i < 2 * kChunkBlocks; i++) {
            factors.pair[i] =
                *reinterpret_cast<const float2 *>(by_token + first_column_ + offset32(i, 8));
        }
        return factors;
    }

    DF_KERNEL_FN Inputs load_inputs() const {
        Inputs inputs;
        DF_UNROLL
        for (int n = 0; n < kChunkBlocks; n++) {
            inputs.values[n] = load_transposed(tile_address(n));
        }
        inputs.decay = factors(record().decay);
        return inputs;
    }

    template <bool kToStop> DF_KERNEL_FN const DecayedKeys &decayed_keys() const {
        return kToStop ? pipeline_.decayed_to_stop
                       : pipeline_.stages[turn_ % Variant::kStages].decayed;
    }

    // Over the chunk's first `tokens`.
    template <bool kToStop> DF_KERNEL_FN void decay_state(int tokens) {
        DF_UNROLL
        for (int n = 0; n < kStateBlocks; n++) {
            float4 decays;
            if constexpr (Variant::kPerChannel) {
                decays = *reinterpret_cast<const float4 *>(decayed_keys<kToStop>().decay +
                                                           2 * first_column_ + offset32(n, kBlock));
            } else {
                decays.x = decays.y = decays.z = decays.w = record().decay[tokens - 1];
            }
            DF_UNROLL
            for (int i = 0; i < 4; i++) {
                state_.block[n].pair[i] =
                    state_.block[n].pair[i] *
                    (i < 2 ? float2{decays.x, decays.y} : float2{decays.z, decays.w});
            }
        }
        Engine::pin(state_.block);
    }

    // The keys that 16 tokens from 16 depth on write with, from `column` on.
    template <bool kToStop> DF_KERNEL_FN auto writing_keys(int depth, int column) const {
        if constexpr (Variant::kPerChannel) {
            return PanelRows<kChunk>{shared_offset(decayed_keys<kToStop>().panels), depth, column};
        } else {
            return PanelRows<Variant::kStagedRows>{keys(), depth, column};
        }
    }

    // sums (+)= residuals times the transpose of a lower triangle of blocks.
    template <int kBlocks = kChunkBlocks>
    static DF_KERNEL_FN void multiply_triangle(Sums *sums, const Fragment *residuals,
                                               uint32_t triangle, bool accumulate) {
        DF_UNROLL
        for (int column = 0; column < kBlocks; column++) {
            DF_UNROLL
            for (int row = column; row < kBlocks; row++) {
                Engine::template multiply<Element, 1>(
                    sums + row, residuals[column], BlockAt{triangle, triangle_index(row, column)},
                    accumulate || column > 0);
            }
        }
    }

    // Starts sums (+)= the blocks of S from `first` on, times the transpose of the key record's
    // rows from `row` on.
    DF_KERNEL_FN void start_reading(ByToken &sums, const Fragment *rounded, int first,
                                    int row) const {
        DF_UNROLL
        for (int depth = first; depth < first + kRoundedBlocks; depth++) {
            Engine::template multiply<Element, kChunkBlocks>(
                sums, rounded[depth - first],
                PanelColumns<Variant::kStagedRows>{keys(), depth, row}, depth > 0);
        }
        Engine::commit();
    }

    // Makes reads = S K^T and starts outputs = S Q^T, if they are wanted.
    template <bool kHasOutputs>
    DF_KERNEL_FN void read_state(ByToken &reads, ByToken &outputs) const {
        DF_UNROLL
        for (int first = 0; first < kStateBlocks; first += kRoundedBlocks) {
            Fragment rounded[kRoundedBlocks];
            DF_UNROLL
            for (int n = 0; n < kRoundedBlocks; n++) {
                rounded[n] = pack<Element>(state_.block[first + n]);
            }
            Engine::begin(rounded);
            start_reading(reads, rounded, first, 0);
            if constexpr (kHasOutputs) {
                start_reading(outputs, rounded, first, kChunk);
            }
            Engine::template finish<kHasOutputs && kOverlaps ? 1 : 0>(reads);
        }
    }

    DF_KERNEL_FN void make_residuals(Residuals &residuals, const ByToken &reads,
                                     const Inputs &inputs) const {
        DF_UNROLL
        for (int n = 0; n < kChunkBlocks; n++) {
            DF_UNROLL
            for (int i = 0; i < 4; i++) {
                const float2 decay =
                    Variant::kPerChannel ? float2{1.0F, 1.0F} : inputs.decay.of(n, i);
                const float2 value = Element::unpack(inputs.values[n].word[i]);
                const float2 read = reads[n].pair[i];
                residuals[n].word[i] = Element::pack(
                    {fmaf(-decay.x, read.x, value.x), fmaf(-decay.y, read.y, value.y)});
            }
        }
    }

    // Starts updates = R T^T.
    DF_KERNEL_FN void start_updates(ByToken &updates, Residuals &residuals) const {
        Engine::begin(residuals);
        multiply_triangle(updates, residuals, shared_offset(record().t), false);
        DF_UNROLL
        for (int n = 0; n < kChunkBlocks; n++) {
            Engine::template multiply<Element, 1>(
                updates + n, residuals[n], BlockAt{shared_offset(record().t_remainder), n}, true);
        }
        Engine::commit();
    }

    // Starts S += updates diag(weights) K.
    template <bool kToStop>
    DF_KERNEL_FN void start_writing(const ByToken &updates, const Factors &weights) {
        Fragment weighted[kChunkBlocks];
        DF_UNROLL
        for (int i = 0; i < 4 * kChunkBlocks; i++) {
            weighted[i / 4].word[i % 4] =
                Element::pack(updates[i / 4].pair[i % 4] * weights.of(i / 4, i % 4));
        }
        Engine::begin(weighted);
        constexpr int kAtOnce = kStateBlocks < 8 ? kStateBlocks : 8;
        DF_UNROLL
        for (int first = 0; first < kStateBlocks; first += kAtOnce) {
            DF_UNROLL
            for (int depth = 0; depth < kChunkBlocks; depth++) {
                Engine::template multiply<Element, kAtOnce>(
                    state_.block + first, weighted[depth],
                    writing_keys<kToStop>(depth, kBlock * first), true);
            }
        }
        Engine::commit();
    }

    const df_job &job;
    const Segment &segment;
    Pipeline<Variant> &pipeline_;
    int warp_;
    uint32_t first_column_, first_tile_address_;
    uint32_t turn_ = 0;
    StateRows<kStateBlocks> state_;
};

} // namespace df::chunked
