// A chunk's raw q or k, copied to shared memory while prepare still works on the chunk before.
#pragma once

#include "gpu/cuda/gdn/chunked/rows.cuh"

namespace df::chunked {

template <int kColumns> class KeyInputs {
  public:
    // Starts copying the chunk at `token`, but for a history. `thread` is one of kThreads.
    template <int kThreads>
    DF_KERNEL_FN void start_copies(const df_job &job, const df_sequence &sequence, df_strip strip,
                                   int token, uint32_t thread) {
        constexpr int kRowLanes = kColumns / kVecChannels;
        constexpr int kRowsAtOnce = kThreads / kRowLanes;
        const int own_row = static_cast<int>(thread / kRowLanes);
        const int channel = static_cast<int>(thread % kRowLanes * kVecChannels);
        const int first = token - DF_HISTORY_ROWS + own_row;
        const df_tensor input =
            df_tensor_at(df_strip_input(&job, strip), sequence.begin + first, channel);
        const int end = channel < strip.size ? sequence.length : 0;
        DF_UNROLL
        for (int row = 0; row < kRows; row += kRowsAtOnce) {
            if (own_row + row < kRows && (row > 0 || first >= 0)) {
                start_copy_16_or_zeros(&rows_[own_row + row][channel / kLaneChannels],
                                       input.data + row * input.row_bytes, first + row < end);
            }
        }
    }

    // The same from any address. Each of eight warps copies the tokens from its own `first` on.
    DF_KERNEL_FN void gather(const df_job &job, const df_sequence &sequence, df_strip strip,
                             int token, int first) {
        static_assert(kColumns == kWarpChannels);
        const RawRows raw = load_raw(job, sequence, strip, token + first, lane_channel(), false);
        DF_UNROLL
        for (int i = 0; i < kRawRows; i++) {
            if (i >= DF_HISTORY_ROWS || first == 0) {
                rows_[first + i][lane_index()] = raw.row[i];
            }
        }
    }

    // By a warp, for a sequence's first chunk.
    template <class Element>
    DF_KERNEL_FN void put_history(const df_job &job, const Piece &piece, df_strip strip) {
        DF_NO_UNROLL
        for (int channel = lane_channel(); channel < kColumns; channel += kWarpChannels) {
            RawRows raw = {};
            add_history<Element>(raw, job, piece, strip, 0, channel);
            DF_UNROLL
            for (int i = 0; i < DF_HISTORY_ROWS; i++) {
                rows_[i][channel / kLaneChannels] = raw.row[i];
            }
        }
    }

    // `token` counts from the chunk's first.
    DF_KERNEL_FN RawRows take(int token, int channel) const {
        RawRows raw;
        DF_UNROLL
        for (int i = 0; i < kRawRows; i++) {
            raw.row[i] = rows_[token + i][channel / kLaneChannels];
        }
        return raw;
    }

  private:
    static constexpr int kRows = DF_HISTORY_ROWS + kChunk;

    alignas(16) Packed rows_[kRows][kColumns / kLaneChannels];
};

} // namespace df::chunked
