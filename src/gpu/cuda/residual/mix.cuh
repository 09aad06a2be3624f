// What the CUDA kernels of the gated residual share.
//
// A mix is down, hidden and up. Down splits its depth among blocks and leaves partial sums, hidden
// adds them in a fixed order, and up ends with the gate and the mean. There are three sets of
// kernels:
//     mix_decode          a few tokens, with the weights held in registers
//     mix_prefill_16bit   prompts with 16-bit weights
//     mix_prefill_f32     other prompts
//
// A kernel that follows one of the same call may read weights before its PDL wait: the call's first
// kernel has waited for everything earlier. Repacked weights are ready only after down's wait.
#pragma once

#include "gpu/cuda/mma/fragments.cuh"

#include "gpu/cuda/launch.cuh"
#include "gpu/cuda/tuning/common.cuh"
#include "gpu/cuda/tuning/sm90.cuh"
#include "gpu/residual/norm.h"

namespace df::residual {

// Each split has a row a token: the rank's columns, then a vec for next_inject from inject_column
// on. If down read R itself, the next vec starts with the split's sum of squares, in f32.
struct Partials {
    df_tensor sums; // split 0
    int64_t split_bytes;
    int splits;
    int inject_column;
    // Only if down read R itself, which needs each stream's scale after the product:
    int splits_a_stream; // split i lies in stream i % n
    float *scales;       // [token][stream], left by hidden
};

constexpr int kMostSplits = 128;
constexpr int kRankUnit = 32; // of mix_prefill_16bit

DF_INLINE int most_stream_splits(const df_residual_job &job) {
    return kMostSplits >> ((job.streams > 1) + (job.streams > 2) + (job.streams > 4));
}

inline df_tensor packed(char *data, int type, int64_t columns) {
    return {data, columns * df_type_bytes(type), df_type_bytes(type), type};
}

struct Operands {
    int type;      // of xn and of the hidden values; if not f32, of all weights too
    bool is_plain; // all weights have that type, and can be read in whole aligned vecs
};

df_status launch_norm(const df_context *context, const df_residual_job *job);

df_status launch_gate(const df_context *context, const df_residual_job *job);
df_status launch_hidden(const df_context *context, const df_residual_job &job,
                        const Partials &partials, const df_tensor &hidden);

int decode_splits(const df_residual_job &job, int type);
bool fits_decode_kernels(const df_residual_job &job, int type);
df_status launch_mix_decode(const df_context *context, const df_residual_job &job,
                            Operands operands, Partials partials, const df_tensor &hidden);

constexpr int kF32TileRows = 128; // of weights, a block

df_status launch_mix_prefill_f32(const df_context *context, const df_residual_job &job,
                                 Operands operands, Partials partials, const df_tensor &hidden);

constexpr int kTileTokens = 128; // a block
constexpr int kWidthUnit = 64;
constexpr int kHeldRank = 320; // as much of it as a warp's registers hold

// mix_prefill_16bit needs aligned weights, with so many channels to a stream and a rank that is a
// multiple of kRankUnit.
DF_INLINE int padded_width(const df_residual_job &job) {
    return (job.width + kWidthUnit - 1) & -kWidthUnit;
}

inline int padded_rank(const df_residual_job &job) {
    return df_ceil_div(job.rank, kRankUnit) * kRankUnit;
}

// Copies any 16-bit weights to the workspace in that layout, padded with zeros, and makes the job
// use the copies.
int64_t repacked_bytes(const df_residual_job &job);
df_status launch_repack(const df_context *context, df_residual_job &job, char *workspace);

// Of up to `most` shares of `count` things, as few as leave the largest share as small.
inline int fewest_shares(int count, int most) {
    return df_ceil_div(count, df_ceil_div(count, df_max(most, 1)));
}

// Hidden values for the up kernel of mix_prefill_16bit are halved, for its tanh, and lie as its
// warps hold them: [16 tokens][16 columns][lane] fragments. This is the first of the tile that has
// `token`.
DF_KERNEL_FN Words *hidden_fragments(const df_residual_job &job, df_tensor hidden, int token) {
    return reinterpret_cast<Words *>(hidden.data) + offset32(token / tile::kBlock, 2 * job.rank);
}

// How the blocks of a kernel for prompts share the tokens: a warp has 16.
struct TokenTiles {
    int threads, count;

    explicit TokenTiles(const df_residual_job &job, bool is_halved = false)
        : threads(is_halved ? kTileTokens : 2 * kTileTokens),
          count(df_ceil_div(job.tokens, threads / 2)) {}

    // Of the work on a tile, so that all blocks run at once.
    int most_shares() const { return current_device().multiprocessors / count; }
    Geometry geometry(int shares, int shared_bytes) const {
        return {dim3(shares, count), threads, shared_bytes};
    }
};

// If the job has xn, job.r must be a view of it. Down makes the job's write, on Hopper only, and
// chooses the splits.
df_status launch_prefill_16bit_down(const df_context *context, const df_residual_job &job,
                                    Partials &partials);
df_status launch_prefill_16bit_up(const df_context *context, const df_residual_job &job,
                                  const Partials &partials, const df_tensor &hidden);

} // namespace df::residual
