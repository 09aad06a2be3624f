// The helper warps of a scan block: v through its convolution, and o through the gated norm.
#pragma once

#include "gpu/cuda/chunked/loader.cuh"

namespace df::chunked {

// A warp keeps to its own rows of a tile, so it can refill them as soon as it has emptied them.
// Addresses are kept and stepped: computing them for each chunk would take as long as the
// arithmetic.
template <class Element, class Variant> class Helper {
  public:
    DF_KERNEL_FN Helper(const df_job &job, const Segment &segment, Pipeline<Variant> &pipeline,
                        int head, int warp)
        : job(job), segment_(segment), pipeline_(pipeline), head_(head), warp_(warp),
          lane_(held(lane_index()) % 32), output_token_(held(output_token()) % kWarpTokens) {}

    DF_KERNEL_FN void run(const Piece &piece) {
        const int chunks = warp_uniform(piece.chunks);
        const int first_token = warp_uniform(piece.first_token) + kWarpTokens * kPasses * warp_;
        const int first_row = warp_uniform(piece.sequence.begin) + first_token;
        length_ = warp_uniform(piece.sequence.length);
        v_ = kept(address(job.inputs[DF_V], first_row + kChunk - DF_HISTORY_ROWS + lane_ / 16,
                          lane_ % 16 * kRunChannels));
        z_ = kept(address(job.z, first_row + output_token_, output_channel(0)));
        y_ = kept(address(job.output, first_row + output_token_, output_channel(0)));
        Loader<Variant> loader(job, segment_, pipeline_, piece, head_, turn_);
        DF_NO_UNROLL
        for (int chunk = -kTiles; chunk < chunks; chunk++) {
            const int token = first_token + kChunk * chunk;
            TokenTile &tile = pipeline_.tiles[(turn_ + chunk) % kTiles];
            if (!Variant::kIsHopper) {
                loader.request_up_to(chunk + 1 + Variant::kStages, warp_);
                prefetch_ahead(first_row + kChunk * (chunk + 1), first_row - first_token + length_);
            }
            if (chunk >= 0) {
                wait_for_turn(pipeline_.has_outputs, turn_ + chunk);
                for_each_pass(token, [&](int row, int token) { take_outputs(tile, row, token); });
            }
            if (Variant::kIsHopper) {
                fetch_gates(token + kChunk, chunk >= -1 && chunk + 1 < chunks);
            }
            if (chunk + kTiles < chunks) {
                for_each_pass(token + kTiles * kChunk, [&](int row, int token) {
                    give_values(tile, row, piece, token, chunk > -kTiles);
                });
                end_turn(pipeline_.has_values, turn_ + chunk + kTiles);
            }
            if (Variant::kIsHopper) {
                fetch_values(token + (kTiles + 1) * kChunk, chunk + kTiles + 1 < chunks);
                if (warp_ == 0) {
                    loader.request_up_to(chunk + 1 + Variant::kStages, warp_);
                }
            }
        }
        turn_ += chunks;
    }

  private:
    static constexpr int kPasses = kChunk / kWarpTokens / Variant::kHelperWarps;

    // Calls action(row of the tile, token) for each 8 tokens of the warp.
    template <class Action> DF_KERNEL_FN void for_each_pass(int token, Action action) const {
        DF_NO_UNROLL
        for (int pass = 0; pass < kPasses; pass++) {
            action(kWarpTokens * (kPasses * warp_ + pass), token + kWarpTokens * pass);
        }
    }

    // The rows from one pass's first token to the next one's.
    static DF_KERNEL_FN int rows_to_next_pass(int token) {
        const bool is_last = kPasses == 1 || token / kWarpTokens % kPasses == kPasses - 1;
        return is_last ? kChunk - (kPasses - 1) * kWarpTokens : kWarpTokens;
    }

    DF_KERNEL_FN char *address(df_tensor tensor, int row, int channel) const {
        return df_tensor_at(tensor, row, head_ * job.value_size + channel).data;
    }

    DF_KERNEL_FN ChannelRun *run_column() const { return &pipeline_.runs[warp_][0][lane_]; }

    // Without buffers to fetch into, the next chunk's z and a later one's v go to the L2 cache.
    DF_KERNEL_FN void prefetch_ahead(int row, int end) const {
        const auto bring = [&](df_tensor tensor, int first) {
            prefetch_rows(df_tensor_at(tensor, 0, head_ * job.value_size), job.value_size,
                          df_max(first, 0), df_min(first + kPasses * kWarpTokens, end));
        };
        bring(job.inputs[DF_V], row + kTiles * kChunk);
        if (job.has_post) {
            bring(job.z, row);
        }
    }

    DF_KERNEL_FN bool values_are_buffered(int token) const {
        return Variant::kIsHopper && segment_.values_are_aligned && token + kWarpTokens <= length_;
    }

    // Like fetch_gates, it commits a group of copies whether or not there are any.
    DF_KERNEL_FN void fetch_values(int token, bool exists) {
        warp_barrier();
        if (exists && values_are_buffered(token)) {
            pipeline_.raw_values(warp_).start_filling(v_, job.inputs[DF_V].row_bytes, lane_);
        }
        commit_copies();
        v_ += kChunk * job.inputs[DF_V].row_bytes;
    }

    DF_KERNEL_FN void fetch_gates(int token, bool exists) {
        if (exists && job.has_post) {
            const bool has_token = token + output_token_ < length_;
            if (segment_.gates_are_aligned) {
                DF_UNROLL
                for (int run = 0; run < kLaneRuns; run++) {
                    if (has_token) {
                        start_copy_16(reinterpret_cast<float *>(run_column() + 32 * run),
                                      reinterpret_cast<const float *>(
                                          reinterpret_cast<const ChannelRun *>(z_) + 4 * run));
                    }
                }
            } else {
                for_each_element(run_column(), has_token ? job.value_size : 0,
                                 [&](uint16_t &element, int channel) {
                                     element = *reinterpret_cast<const uint16_t *>(
                                         z_ + channel * job.z.column_bytes);
                                 });
            }
            z_ += rows_to_next_pass(token) * job.z.row_bytes;
        }
        commit_copies();
    }

    DF_KERNEL_FN void give_values(TokenTile &tile, int row, const Piece &piece, int token,
                                  bool was_fetched) {
        RawRows raw;
        if (was_fetched && values_are_buffered(token)) {
            wait_for_all_copies_but<1>();
            warp_barrier();
            raw = pipeline_.raw_values(warp_).get(lane_);
        } else {
            warp_barrier(); // other lanes have read outputs where this one writes values
            raw =
                load_raw<Element>(job, piece.sequence, piece.oldest, df_strip_of(&job, DF_V, head_),
                                  kept(token), segment_.values_are_aligned);
        }
        convolve<Element>(
            job, pipeline_.convolution, raw, lane_, [&](int t, const Channels &values) {
                reinterpret_cast<Packed *>(tile.row[row + t])[lane_] = pack<Element>(values);
            });
    }

    DF_KERNEL_FN void take_outputs(const TokenTile &tile, int row, int token) {
        if (!Variant::kIsHopper) {
            fetch_gates(token, true);
        }
        wait_for_all_copies_but<Variant::kIsHopper ? 1 : 0>();
        const bool has_token = token + output_token_ < length_;
        const auto *o =
            reinterpret_cast<const ChannelRun *>(tile.row[row + output_token_]) + lane_ % 4;
        const RunFactors *multipliers = pipeline_.multipliers.run + lane_ % 4;
        const bool stores_runs = has_token && segment_.output_is_aligned;
        const auto store = [&](int run, const ChannelRun &y) {
            if (!segment_.output_is_aligned) {
                run_column()[32 * run] = y;
            }
            if (stores_runs) {
                __stcs(reinterpret_cast<uint4 *>(y_) + 4 * run,
                       {y.pair[0], y.pair[1], y.pair[2], y.pair[3]});
            }
        };
        if (!job.has_post) {
            DF_UNROLL
            for (int run = 0; run < kLaneRuns; run++) {
                store(run, o[4 * run]);
            }
        } else if (job.weights.gate_is_silu) {
            normalize_and_gate<Element, true>(job, o, run_column(), multipliers, store);
        } else {
            normalize_and_gate<Element, false>(job, o, run_column(), multipliers, store);
        }
        if (!segment_.output_is_aligned && has_token) {
            for_each_element(run_column(), job.value_size, [&](uint16_t element, int channel) {
                reinterpret_cast<uint16_t *>(y_)[channel] = element;
            });
        }
        y_ += rows_to_next_pass(token) * job.output.row_bytes;
    }

    const df_job &job;
    const Segment &segment_;
    Pipeline<Variant> &pipeline_;
    int head_, warp_;
    uint32_t lane_;
    int output_token_;
    uint32_t turn_ = 0;                               // of the piece's first chunk
    int length_ = 0;                                  // of its sequence
    char *v_ = nullptr, *z_ = nullptr, *y_ = nullptr; // this lane's next place in each
};

} // namespace df::chunked
