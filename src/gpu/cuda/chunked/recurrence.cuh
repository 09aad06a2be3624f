// The scan warps: the three lines at the top of records.cuh, chunk after chunk.
#pragma once

#include "gpu/cuda/chunked/pipeline.cuh"
#include "gpu/cuda/chunked/state.cuh"

namespace df::chunked {

template <class Element, class Variant> class Recurrence {
  public:
    DF_KERNEL_FN Recurrence(const ScanBlock<Variant> &block, int warp)
        : job(block.job), segment(block.segment), pipeline_(block.pipeline), head_(block.head),
          warp_(warp), first_column_(held(column_of_quarter(0))),
          first_tile_address_(held(
              shared_offset(&pipeline_.tiles[0].row[lane_index() % 8 + lane_index() / 16 * 8]
                                                   [kBlock * warp + lane_index() / 8 % 2 * 8]))) {
        state_.first_row = block.first_channel() + kBlock * warp;
    }

    DF_KERNEL_FN void run(const Piece &piece) {
        const df_sequence &sequence = piece.sequence;
        state_.clear();
        if (piece.first_token > 0 || !sequence.fresh) {
            state_.load(job, piece.first_token > 0 ? carry_view(job, segment.carry_in, head_)
                                                   : initial_view(job, sequence.slot, head_));
        }
        int token = warp_uniform(piece.first_token);
        const int end = warp_uniform(end_of(piece));
        df_stop_walk walk = df_walk_stops(&job.batch, sequence, token);
        for (;;) {
            df_stop stop = df_next_stop(&job.batch, sequence, &walk, end);
            stop.tokens = warp_uniform(stop.tokens);
            // A stop inside a chunk runs that chunk up to the stop, then takes the state back from
            // the stop's slot, where it waited.
            while (token < stop.tokens) {
                const int tokens = df_min(stop.tokens - token, kChunk);
                const bool is_inside = tokens < kChunk && stop.tokens < end;
                if (is_inside) {
                    state_.store(job, slot_view(job, stop.slot, head_));
                }
                step(tokens, is_inside);
                if (is_inside) {
                    state_.exchange(job, slot_view(job, stop.slot, head_));
                    break;
                }
                token += tokens;
                turn_++;
            }
            const bool is_last = stop.slot < 0;
            if (is_last ? end < sequence.length : token == stop.tokens) {
                state_.store(job, is_last ? carry_view(job, piece.state_after, head_)
                                          : slot_view(job, stop.slot, head_));
            }
            if (is_last) {
                return;
            }
        }
    }

  private:
    using Engine = typename Variant::Engine;
    using Tile = typename Pipeline<Variant>::Tile;
    static constexpr int kStateBlocks = Variant::kColumns / kBlock;
    static constexpr int kRoundedBlocks = Variant::kRoundedBlocks;

    // Where this lane points ldmatrix and stmatrix for the warp's channels of 16 tokens.
    DF_KERNEL_FN uint32_t tile_address(int block) const {
        return first_tile_address_ + turn_ % Variant::kTiles * sizeof(Tile) +
               sizeof(Tile::row[0]) * kBlock * block;
    }

    // The entries of a vector for this lane's columns in quarter i % 4 of block i / 4.
    DF_KERNEL_FN float2 factors(const float *by_token, int i) const {
        return *reinterpret_cast<const float2 *>(by_token + first_column_ + offset32(i / 2, 8));
    }

    DF_KERNEL_FN const float *weights_to_stop(const HeadRecord &record, int tokens) {
        float *weights = pipeline_.to_stop[warp_];
        warp_barrier();
        for (int t = lane_index(); t < kChunk; t += 32) {
            weights[t] = t < tokens ? update_weight(record.beta[t], record.log2_decay[t],
                                                    record.log2_decay[tokens - 1])
                                    : 0.0F;
        }
        warp_barrier();
        return weights;
    }

    // Starts sums (+)= S times the transpose of a key record's rows from `row` on, over the blocks
    // of S from `first` on.
    static DF_KERNEL_FN void multiply_keys(Sums *sums, const Fragment *rounded, int first,
                                           uint32_t keys, int row) {
        DF_UNROLL
        for (int depth = first; depth < first + kRoundedBlocks; depth++) {
            Engine::template multiply<Element, kChunkBlocks>(
                sums, rounded[depth - first], PanelColumns<kKeyRows>{keys, depth, row}, depth > 0);
        }
        Engine::commit();
    }

    // Starts reads = S K^T and outputs = S Q^T, which is the last commit.
    DF_KERNEL_FN void read_state(Sums (&reads)[kChunkBlocks], Sums (&outputs)[kChunkBlocks],
                                 uint32_t keys) const {
        DF_UNROLL
        for (int first = 0; first < kStateBlocks; first += kRoundedBlocks) {
            if (first > 0) {
                Engine::finish(reads, outputs);
            }
            Fragment rounded[kRoundedBlocks];
            DF_UNROLL
            for (int n = 0; n < kRoundedBlocks; n++) {
                rounded[n] = pack<Element>(state_.block[first + n]);
            }
            Engine::begin(rounded);
            multiply_keys(reads, rounded, first, keys, 0);
            multiply_keys(outputs, rounded, first, keys, kChunk);
        }
    }

    // Starts S += weighted K.
    DF_KERNEL_FN void write_state(const Fragment *weighted, uint32_t keys) {
        constexpr int kAtOnce = kStateBlocks < 8 ? kStateBlocks : 8;
        DF_UNROLL
        for (int first = 0; first < kStateBlocks; first += kAtOnce) {
            DF_UNROLL
            for (int depth = 0; depth < kChunkBlocks; depth++) {
                Engine::template multiply<Element, kAtOnce>(
                    state_.block + first, weighted[depth],
                    PanelRows<kKeyRows>{keys, depth, kBlock * first}, true);
            }
        }
        Engine::commit();
    }

    // sums (+)= residuals times the transpose of a lower triangle of blocks.
    static DF_KERNEL_FN void multiply_triangle(Sums *sums, const Fragment *residuals,
                                               uint32_t triangle, bool accumulate) {
        DF_UNROLL
        for (int column = 0; column < kChunkBlocks; column++) {
            DF_UNROLL
            for (int row = column; row < kChunkBlocks; row++) {
                Engine::template multiply<Element, 1>(
                    sums + row, residuals[column], BlockAt{triangle, triangle_index(row, column)},
                    accumulate || column > 0);
            }
        }
    }

    // Takes the state through the chunk's first `tokens`. A rehearsal leaves the buffers as they
    // are.
    DF_KERNEL_FN void step(int tokens, bool is_rehearsal) {
        const auto &stage = pipeline_.stages[turn_ % Variant::kStages];
        const uint32_t keys = shared_offset(&stage.keys);
        wait_for_turn(pipeline_.stage_is_full, turn_);
        wait_for_turn(pipeline_.has_values, turn_);
        const float *weights =
            is_rehearsal ? weights_to_stop(stage.head, tokens) : stage.head.to_end;

        Sums reads[kChunkBlocks];
        Sums outputs[kChunkBlocks];
        read_state(reads, outputs, keys);
        Engine::template finish<1>(reads);
        Fragment residuals[kChunkBlocks];
        DF_UNROLL
        for (int n = 0; n < kChunkBlocks; n++) {
            const Fragment values = load_transposed(tile_address(n));
            DF_UNROLL
            for (int i = 0; i < 4; i++) {
                const float2 decay = factors(stage.head.decay, 4 * n + i);
                const float2 value = Element::unpack(values.word[i]);
                const float2 read = reads[n].pair[i];
                residuals[n].word[i] = Element::pack(
                    {fmaf(-decay.x, read.x, value.x), fmaf(-decay.y, read.y, value.y)});
            }
        }

        Sums updates[kChunkBlocks];
        Engine::begin(residuals);
        multiply_triangle(updates, residuals, shared_offset(stage.head.t), false);
        DF_UNROLL
        for (int n = 0; n < kChunkBlocks; n++) {
            Engine::template multiply<Element, 1>(
                updates + n, residuals[n], BlockAt{shared_offset(stage.head.t_remainder), n}, true);
        }
        Engine::commit();
        const float decay = stage.head.decay[tokens - 1];
        DF_UNROLL
        for (int i = 0; i < 4 * kStateBlocks; i++) {
            state_.block[i / 4].pair[i % 4] = state_.block[i / 4].pair[i % 4] * decay;
        }
        Engine::pin(state_.block);
        Engine::finish(updates, outputs);

        DF_UNROLL
        for (int i = 0; i < 4 * kChunkBlocks; i++) {
            outputs[i / 4].pair[i % 4] =
                outputs[i / 4].pair[i % 4] * factors(stage.head.query_decay, i);
        }
        Engine::begin(outputs);
        multiply_triangle(outputs, residuals, shared_offset(stage.head.p), true);
        Engine::commit();

        if constexpr (kRoundedBlocks < kStateBlocks) {
            Engine::finish(outputs); // frees the residuals' registers
        }
        Fragment weighted[kChunkBlocks];
        DF_UNROLL
        for (int i = 0; i < 4 * kChunkBlocks; i++) {
            weighted[i / 4].word[i % 4] =
                Element::pack(updates[i / 4].pair[i % 4] * factors(weights, i));
        }
        Engine::begin(weighted);
        write_state(weighted, keys);
        Engine::template finish<1>(outputs);
        if (!is_rehearsal) {
            DF_UNROLL
            for (int n = 0; n < kChunkBlocks; n++) {
                store_transposed<Variant::kIsHopper>(tile_address(n), pack<Element>(outputs[n]));
            }
            end_turn(pipeline_.has_outputs, turn_);
        }
        Engine::finish(state_.block);
        if (!is_rehearsal) {
            end_turn(pipeline_.stage_is_free, turn_);
        }
    }

    const df_job &job;
    const Segment &segment;
    Pipeline<Variant> &pipeline_;
    int head_, warp_;
    uint32_t first_column_, first_tile_address_;
    uint32_t turn_ = 0;
    StateRows<kStateBlocks> state_;
};

} // namespace df::chunked
