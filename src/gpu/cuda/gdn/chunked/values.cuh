// The value warps of a scan block: v through its convolution into the token tiles.
#pragma once

#include "gpu/cuda/gdn/chunked/pipeline.cuh"
#include "gpu/gdn/stages.h"

namespace df::chunked {

// A warp has 16 tokens of each chunk. If the block has 64 channels, each half of the warp
// takes 8 of them; otherwise the warp makes two passes. Several crews of warps take chunks by
// turns.
template <class Element, class Variant> class Values {
  public:
    DF_KERNEL_FN Values(const ScanBlock<Variant> &block, int warp, int crew = 0)
        : block_(block), warp_(warp), crew_(kCrews > 1 ? crew : 0), lane_(held(lane_index()) % 32),
          turn_(crew_) {}

    DF_KERNEL_FN void start(const Task &task) {
        const Piece &piece = task.piece;
        token_ = warp_uniform(piece.first_token) + kChunk * crew_ + kValueWarpTokens * warp_;
        end_ = warp_uniform(chunked_end_of(piece));
        spoiled_rows_ = 0;
        if constexpr (kBuffers > 0) {
            ahead_ = block_.address(block_.job.inputs[DF_V],
                                    piece.sequence.begin + first_fetched(token_), task.head,
                                    lane_ % 8 * kVecChannels);
            for (int i = 0; i < kBuffers; i++) {
                fetch(token_ + i * kStep, turn_ + i * kCrews);
            }
        }
        // Otherwise these loads would start only after the weights have come.
        if (!is_buffered()) {
            prefetch_tokens(task, token_);
        }
        if (token_ == 0) {
            prefetch_history(block_.job, piece, own_strip(task));
        }
        convolution_ = Convolution::of(block_.job, strip(task), first_channel());
    }

    DF_KERNEL_FN void give_chunk(const Task &task) {
        Pipeline<Variant> &pipeline = block_.pipeline;
        auto &tile = pipeline.tiles[turn_ % Variant::kTiles];
        DF_NO_UNROLL
        for (int pass = 0; pass < kPasses; pass++) {
            const int offset = kWarpTokens * (pass + lane_ / kRowLanes);
            RawRows raw = take(task, offset);
            add_history<Element>(raw, block_.job, task.piece, strip(task), token_ + offset,
                                 first_channel());
            wait_until_free(pipeline.tile_is_free, turn_);
            auto *rows = tile.row + kValueWarpTokens * warp_ + offset;
            const auto own = [&](int t) -> Packed & {
                return reinterpret_cast<Packed *>(rows[t])[lane_ % kRowLanes];
            };
            FiniteWatch<Element> watch;
            convolve<Element>(block_.job, convolution_, raw, [&](int t, const Channels &values) {
                const Packed packed = pack<Element>(values);
                own(t) = packed;
                watch.add(packed);
            });
            if (DF_RARELY(__any_sync(~0U, watch.saw_bad()))) {
                const int first_bad = token_ + clear_bad_tokens<Element, kWarpTokens>(
                                                   offset, own, [&](int t) { own(t) = {}; });
                spoiled_rows_ = df_max(spoiled_rows_, end_of(task.piece) - first_bad);
            }
        }
        pipeline.spoiled_rows.set(turn_, warp_, spoiled_rows_);
        end_turn(pipeline.has_values, turn_);
        if constexpr (kBuffers > 0) {
            warp_barrier();
            fetch(token_ + kBuffers * kStep, turn_);
        }
        if (!is_buffered()) {
            prefetch_tokens(task, token_ + kStep);
        }
        token_ += kStep;
        turn_ += kCrews;
    }

    DF_KERNEL_FN void give_tail(const Task &task) {
        Pipeline<Variant> &pipeline = block_.pipeline;
        constexpr int kTokens = kLongestWindow / kValueWarps;
        wait_until_free(pipeline.tile_is_free, turn_);
        prepare_tail_run<Element, kTokens>(block_.job, task.piece.sequence, own_strip(task),
                                           kTokens * warp_, pipeline.tail_tile(turn_));
        end_turn(pipeline.has_values, turn_);
        turn_++;
    }

  private:
    static constexpr int kRowLanes = Variant::kWidth / kLaneChannels;
    static constexpr int kPasses = kValueWarpTokens / kWarpTokens * kRowLanes / 32;
    static constexpr int kCrews = Variant::kValueCrews;
    static constexpr int kStep = kCrews * kChunk;
    static constexpr int kBuffers = Variant::kValueBuffers;
    static_assert(kBuffers == 0 || kPasses == 1);

    DF_KERNEL_FN df_strip strip(const Task &task) const {
        return df_strip_of(&block_.job, DF_V, task.head);
    }

    DF_KERNEL_FN df_strip own_strip(const Task &task) const {
        return columns_of(strip(task), block_.first_channel(), Variant::kWidth);
    }

    // The warp's, from `token` on.
    DF_KERNEL_FN void prefetch_tokens(const Task &task, int token) const {
        const df_strip own = own_strip(task);
        prefetch_rows(df_tensor_at(block_.job.inputs[DF_V], task.piece.sequence.begin, own.column),
                      own.size, token, df_min(token + kValueWarpTokens, end_));
    }

    // The lane's, in the head.
    DF_KERNEL_FN int first_channel() const {
        return block_.first_channel() + static_cast<int>(lane_ % kRowLanes * kLaneChannels);
    }

    // Rows that are not aligned are loaded when they are needed.
    DF_KERNEL_FN bool is_buffered() const {
        return kBuffers > 0 && block_.segment.value_vecs_are_aligned;
    }

    // A copy moves 16 bytes, so the warp fills two rows of its buffer at a time.
    DF_KERNEL_FN int first_fetched(int token) const {
        return token - DF_HISTORY_ROWS +
               static_cast<int>(lane_ / 16 + lane_ % 16 / 8 * kWarpTokens);
    }

    DF_KERNEL_FN auto &buffer(uint32_t turn) const {
        return block_.pipeline.raw[kCrews * kBuffers * warp_ + turn % (kCrews * kBuffers)];
    }

    DF_KERNEL_FN void fetch(int token, uint32_t turn) {
        const int64_t row_bytes = block_.job.inputs[DF_V].row_bytes;
        if (is_buffered() && token - kValueWarpTokens * warp_ < end_) {
            const bool has_channels =
                static_cast<int>(lane_ % 8 * kVecChannels) < block_.channels();
            const uint32_t rows = has_channels ? end_ : 0;
            const char *from = ahead_;
            DF_UNROLL
            for (int i = 0; i < kRawRows; i += 2, from += 2 * row_bytes) {
                if (i + 1 < kRawRows || lane_ < 16) {
                    start_copy_16_or_zeros(reinterpret_cast<float4 *>(buffer(turn)[i]) + lane_,
                                           from,
                                           static_cast<uint32_t>(first_fetched(token) + i) < rows);
                }
            }
        }
        commit_copies();
        ahead_ += kStep * row_bytes;
    }

    DF_KERNEL_FN RawRows take(const Task &task, int offset) const {
        if constexpr (kBuffers > 0) {
            if (is_buffered()) {
                wait_for_all_copies_but<kBuffers - 1>();
                warp_barrier();
                RawRows raw;
                DF_UNROLL
                for (int i = 0; i < kRawRows; i++) {
                    raw.row[i] = buffer(turn_)[i][lane_];
                }
                return raw;
            }
        }
        return load_raw(block_.job, task.piece.sequence, strip(task), token_ + offset,
                        kept(first_channel()), block_.segment.values_are_aligned);
    }

    const ScanBlock<Variant> &block_;
    int warp_, crew_;
    uint32_t lane_;
    uint32_t turn_;
    Convolution convolution_ = {};
    int token_ = 0, end_ = 0; // the warp's first in the next chunk, and the piece's end
    int spoiled_rows_ = 0;
    const char *ahead_ = nullptr; // what this lane fetches next
};

} // namespace df::chunked
