// The scan warps: the three lines at the top of records.cuh, chunk after chunk.
#pragma once

#include "gpu/cuda/gdn/chunked/per_channel/decays.cuh"
#include "gpu/cuda/gdn/chunked/scan_warp.cuh"

namespace df::chunked {

template <class Element, class Variant> class Recurrence : ScanWarp<Element, Variant> {
    using Base = ScanWarp<Element, Variant>;

  public:
    using Base::Base;

    DF_KERNEL_FN void run(const Piece &piece, int head) {
        const df_sequence &sequence = piece.sequence;
        load_state(piece, head);
        int token = warp_uniform(piece.first_token);
        const int end = warp_uniform(end_of(piece));
        const int chunked_end = warp_uniform(chunked_end_of(piece));
        df_stop_walk walk = df_walk_stops(&job.batch, sequence, token);
        for (;;) {
            df_stop stop = df_next_stop(&job.batch, sequence, &walk, end);
            stop.tokens = warp_uniform(stop.tokens);
            // The piece's last chunk may be short.
            const int last = stop.tokens < chunked_end ? stop.tokens - kChunk : chunked_end - 1;
            if (token <= last) {
                wait_for_chunk(turn_);
                DF_NO_UNROLL
                do {
                    const int tokens = df_min(chunked_end - token, kChunk);
                    token += tokens;
                    step(tokens, token <= last);
                } while (token <= last);
                spoil_state_if_bad(turn_ - 1, end - token);
            }
            if (DF_RARELY(stop.tokens > token && token >= chunked_end)) {
                run_tail(token - chunked_end, stop.tokens - token, stop.tokens == end);
                token = stop.tokens;
            }
            // A stop inside a chunk runs that chunk up to the stop, then takes the state back from
            // the stop's slot, where it waited.
            if (DF_RARELY(!stops_only_at_ends(job.batch) && token < stop.tokens)) {
                state_.store(job, slot_view(stop.slot, head));
                if constexpr (Variant::kPerChannel) {
                    decay_keys_to_stop(piece, head, token, stop.tokens - token);
                }
                rehearse(stop.tokens - token);
                spoil_state_if_bad(turn_, end - stop.tokens);
                state_.exchange(job, slot_view(stop.slot, head));
            }
            const bool is_last = stop.slot < 0;
            if (is_last ? goes_on_in_next_segment(piece) : token == stop.tokens) {
                state_.store(job, is_last ? carry_view(job, segment.carry_out, head)
                                          : slot_view(stop.slot, head));
            }
            if (is_last) {
                return;
            }
        }
    }

  private:
    using Base::factors, Base::load_inputs, Base::load_state, Base::make_residuals;
    using Base::job, Base::segment, Base::pipeline_, Base::state_, Base::turn_, Base::warp_;
    using Base::kOverlaps, Base::record, Base::start_updates, Base::tile_address;
    using Base::spoil_state_if_bad, Base::wait_for_chunk;
    using Engine = typename Variant::Engine;

    DF_KERNEL_FN bool goes_on_in_next_segment(const Piece &piece) const {
        return end_of(piece) < piece.sequence.length && segment.carry_out &&
               (!Variant::kHasSpans || piece.first_record + piece.chunks == segment.chunks);
    }

    DF_KERNEL_FN StateView slot_view(int slot, int head) const {
        return pooled_view(job, segment, df_state_of(&job, slot, head));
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

    // For the first `tokens` of the chunk at `token`.
    DF_KERNEL_FN void decay_keys_to_stop(const Piece &piece, int head, int token, int tokens) {
        constexpr int kThreads = 32 * Variant::kScanWarps;
        const int chunk = piece.first_record + (token - piece.first_token) / kChunk;
        wait_for_chunk(turn_);
        wait_at_named_barrier<kThreads>(1); // a product may still read those of the last stop
        write_keys_to_stop<Element, Variant::kScanWarps>(
            pipeline_.decayed_to_stop,
            segment.stops[chunk * segment.teams + team_of<true>(job, head)], tokens, warp_);
        publish_to_bulk_copies();
        wait_at_named_barrier<kThreads>(1);
    }

    // Adds the product with T's lower remainders to the finished updates.
    DF_KERNEL_FN void refine_updates(ByToken &updates, Residuals &residuals) const {
        if (DF_RARELY(segment.may_reflect)) {
            Engine::begin(updates, residuals);
            Base::template multiply_triangle<kChunkBlocks - 1>(
                updates + 1, residuals,
                shared_offset(&pipeline_.remainders[turn_ % Variant::kStages]), true);
            Engine::commit();
            Engine::finish(updates);
        }
    }

    // Starts turning S Q^T into O^T.
    DF_KERNEL_FN void start_outputs(ByToken &outputs, Residuals &residuals,
                                    const Factors &decay) const {
        DF_UNROLL
        for (int i = 0; i < 4 * kChunkBlocks; i++) {
            outputs[i / 4].pair[i % 4] = outputs[i / 4].pair[i % 4] * decay.of(i / 4, i % 4);
        }
        Engine::begin(outputs);
        Base::multiply_triangle(outputs, residuals, shared_offset(record().p), true);
        Engine::commit();
    }

    DF_KERNEL_FN void give_outputs(const ByToken &outputs) const {
        DF_UNROLL
        for (int n = 0; n < kChunkBlocks; n++) {
            store_transposed<Variant::kIsHopper>(tile_address(n), pack<Element>(outputs[n]));
        }
        end_turn(pipeline_.has_outputs, turn_);
    }

    // Takes the state through a chunk of `tokens`, with each product running while the one before
    // it is worked on. Shared memory is slow to answer meanwhile, so loads go ahead of products.
    DF_KERNEL_FN void overlap_products(int tokens) {
        ByToken reads = {};
        ByToken outputs = {};
        ByToken updates = {};
        Residuals residuals;
        const Inputs inputs = load_inputs();
        Base::template read_state<true>(reads, outputs);
        make_residuals(residuals, reads, inputs);
        start_updates(updates, residuals);
        if constexpr (!Variant::kPerChannel) {
            Base::template decay_state<false>(tokens);
        }
        Engine::template finish<1>(outputs);
        // These decays need the registers of the rounded state.
        if constexpr (Variant::kPerChannel) {
            Base::template decay_state<false>(tokens);
        }
        const Factors query_decay = factors(record().query_decay);
        const Factors weights = factors(record().to_end);
        Engine::finish(updates);
        refine_updates(updates, residuals);
        start_outputs(outputs, residuals, query_decay);
        Base::template start_writing<false>(updates, weights);
        Engine::template finish<1>(outputs);
        give_outputs(outputs);
    }

    // The same with one product at a time.
    template <bool kHasOutputs> DF_KERNEL_FN void chain_products(int tokens, const float *weights) {
        ByToken reads = {};
        ByToken outputs = {};
        ByToken updates = {};
        Residuals residuals;
        Base::template read_state<kHasOutputs>(reads, outputs);
        make_residuals(residuals, reads, load_inputs());
        if constexpr (kHasOutputs) {
            Engine::pin(outputs);
            Engine::pin(residuals);
            start_outputs(outputs, residuals, factors(record().query_decay));
            Engine::finish(outputs);
            give_outputs(outputs);
        }
        start_updates(updates, residuals);
        Base::template decay_state<!kHasOutputs>(tokens);
        Engine::finish(updates);
        refine_updates(updates, residuals);
        Base::template start_writing<!kHasOutputs>(updates, factors(weights));
    }

    // With `goes_on`, it also waits for the next chunk.
    DF_KERNEL_FN void step(int tokens, bool goes_on) {
        if constexpr (kOverlaps) {
            overlap_products(tokens);
        } else {
            chain_products<true>(tokens, record().to_end);
        }
        if (kOverlaps && goes_on) {
            wait_for_chunk(turn_ + 1);
        }
        Engine::finish(state_.block);
        end_turn(pipeline_.stage_is_free, turn_);
        turn_++;
        if (!kOverlaps && goes_on) {
            wait_for_chunk(turn_);
        }
    }

    // Takes the state through the chunk's first `tokens`, and leaves the buffers as they are.
    DF_KERNEL_FN void rehearse(int tokens) {
        wait_for_chunk(turn_);
        chain_products<false>(tokens, weights_to_stop(record(), tokens));
        Engine::finish(state_.block);
    }

    // Takes the state through `count` tokens of the tail, from its token `first` on.
    DF_KERNEL_FN void run_tail(int first, int count, bool ends) {
        auto &stage = pipeline_.stages[turn_ % Variant::kStages];
        auto *shared = reinterpret_cast<float *>(&pipeline_);
        const auto at = [&](const float *place) { return static_cast<int>(place - shared); };
        const StagedTokens tokens = {
            at(tail_keys(stage.keys)[DF_Q][first]),
            at(tail_keys(stage.keys)[DF_K][first]),
            at(&pipeline_.tail_tile(turn_)[first][kBlock * warp_]),
            at(&tail_gates(pipeline_.records[turn_ % Variant::kStages])[first].x),
            Variant::kWidth,
            at(tail_keys(stage.keys)[kTailDecays][first])};
        wait_for_chunk(turn_);
        advance_exactly(state_.block, shared, tokens, count, Variant::kPerChannel);
        if (ends) {
            end_turn(pipeline_.has_outputs, turn_);
            end_turn(pipeline_.stage_is_free, turn_);
            turn_++;
        }
    }
};

} // namespace df::chunked
