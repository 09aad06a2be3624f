// What the prepare kernel hands to the scan kernel, through the workspace.
//
// For a chunk of 64 tokens and one value head, let G[t] be the decay from the chunk's start through
// token t, D[t][s] = G[t] / G[s] for s <= t, L the part of K K^T below the diagonal, and B =
// diag(beta).
//     T = D . (I + L B)^-1          P = D . (lower(Q K^T) B (I + L B)^-1)       (. is element-wise)
// With S the state before the chunk and a column for each token, the scan computes
//     R = V^T - S K^T diag(G)
//     O^T = S Q^T diag(G) + R P^T
//     S = G[last] S + R T^T diag(beta[t] D[last][t]) K
//
// With decay per channel, G[t] is a row like k and goes into the keys. The scan gets K . G and
// Q . G, and K . G[last] / G for its last line. The dot products of tokens t and s in L and Q K^T
// are weighted by G[t] / G[s]. The head's own decay is then 1.
#pragma once

#include "gpu/cuda/mma/operands.cuh"

#include "gdn/sequence.h"
#include "gpu/elements.h"
#include "gpu/plan/window_geometry.h"

namespace df::chunked {

using namespace tile;

constexpr int kChunk = 64;
constexpr int kChunkBlocks = kChunk / kBlock;
constexpr int kTriangleBlocks = kChunkBlocks * (kChunkBlocks + 1) / 2;
constexpr int kLongestWindow = DF_WINDOW_TOKENS;
constexpr int kMaxSegmentChunks = 160;
constexpr int kMaxScoutedChunks = 512; // in a segment that has one piece
constexpr int kMaxBlockItems = 126;    // of prepare, in one segment
// Value heads that share the work on q and k. A larger group is cut into several teams.
constexpr int kTeamHeads = 4;

// The rows of a state that a block of the scan holds.
constexpr int kHopperRows = 64;
constexpr int kPortableRows = 128;
constexpr int kPortableColumns = 128;

// Scouts are compiled for these key columns.
constexpr int kScoutColumns = 128;

// The keys of a head with decay per channel are padded to this size.
constexpr int kChannelColumns = 128;

DF_KERNEL_FN constexpr int triangle_index(int row, int column) {
    return row * (row + 1) / 2 + column;
}

// With decay per channel, each value head has keys of its own.
DF_INLINE int team_heads(const df_job &job) { return job.per_channel ? 1 : kTeamHeads; }

DF_INLINE int team_count(const df_job &job) {
    return job.key_heads * df_ceil_div(job.group, team_heads(job));
}

template <bool kPerChannel> DF_KERNEL_FN int team_of(const df_job &job, int value_head) {
    const int member = job.tiled_heads ? value_head / job.key_heads : value_head % job.group;
    return (kPerChannel ? member : member / kTeamHeads) * job.key_heads +
           df_key_head(&job, value_head);
}

// Of one head, packed as [V][K] where it waits in the workspace.
DF_INLINE int state_floats(const df_job &job) { return job.value_size * job.key_size; }

// A team's chunk: K above Q, in panels. The kernels are compiled for 64, 128 and 256 columns, and
// heads in between are padded with zeros.
constexpr int kKeyRows = 2 * kChunk;
template <int kColumns> struct alignas(kPanelAlignment) KeyRecord {
    char panels[kKeyRows * kColumns * 2];
};

// What takes a state with decay per channel to the end of a chunk, or to a stop in it.
struct alignas(16) DecayedKeys {
    char panels[kChunk * kChannelColumns * 2]; // K . G[last] / G
    float decay[kChannelColumns];              // G[last], in the order of SumLanes
};

// What the scan makes DecayedKeys from for a stop. Only chunks with a stop inside have one.
struct alignas(16) StopRecord {
    float keys[kChunk][kChannelColumns];
    float decays[kChunk][kChannelColumns]; // of single tokens
};

// What the state needs of a value head's chunk.
struct UpdateRecord {
    StoredBlock t[kTriangleBlocks];
    // What rounding took from T's diagonal blocks. When keys repeat, those errors would add up.
    StoredBlock t_remainder[kChunkBlocks];
    float decay[kChunk];  // G
    float to_end[kChunk]; // update_weight, up to the chunk's last token
};

// With what outputs and stops need.
struct HeadRecord : UpdateRecord {
    StoredBlock p[kTriangleBlocks];
    float query_decay[kChunk]; // G q_scale
    float log2_decay[kChunk];
    float beta[kChunk];
};

// What rounding took from T's other blocks, at triangle_index(row - 1, column). With beta near 2, a
// repeated key reflects the state at each token and T's entries do not fall off from its diagonal.
// In one 16-bit term, they would let the state grow without bound.
struct LowerRemainders {
    StoredBlock t[kTriangleBlocks - kChunkBlocks];
};

// How many of a sequence's tokens go through the tensor cores. A last chunk as short as a window is
// a tail: it takes the exact path, as it would if the caller split it off.
DF_INLINE int chunked_length(int length) {
    return length % kChunk <= kLongestWindow ? length - length % kChunk : length;
}

// A tail counts as one.
DF_INLINE int chunks_of(int length) {
    return length > kLongestWindow ? df_ceil_div(length, kChunk) : 0;
}

// A piece is the part of one prompt that lies in a segment.
struct alignas(8) Piece {
    df_sequence sequence;
    int first_token;
    int first_record;
    int16_t chunks;
    int16_t span; // its number from 1, if it is a span; else 0
};

DF_KERNEL_FN int end_of(const Piece &piece) {
    return df_min(piece.first_token + kChunk * piece.chunks, piece.sequence.length);
}

// Before its tail, if it has one.
DF_KERNEL_FN int chunked_end_of(const Piece &piece) {
    return df_min(piece.first_token + kChunk * piece.chunks, chunked_length(piece.sequence.length));
}

// The chunks in a piece's last `spans`. They shorten so that the scan, which starts each when the
// scouts get there, ends them all at about the same time.
DF_INLINE constexpr int chunks_in_last(int spans) { return 2 * spans * spans; }

constexpr int kMaxSpans = 16;
static_assert(chunks_in_last(kMaxSpans) >= kMaxScoutedChunks);

DF_INLINE int span_count(int chunks) {
    int spans = 0;
    while (chunks_in_last(spans) < chunks) {
        spans++;
    }
    return spans;
}

// The scan's tasks are the value heads of the first piece, then of the second, and so on.
struct Schedule {
    int pieces;
    int fixed_tasks; // go to the clusters of the same numbers
    int next_task;   // for whichever cluster comes first
};

// One round of the kernels: of the batch's chunks, those from first_chunk on. With cu_seqlens,
// `chunks` and `most_pieces` are only bounds.
struct Segment {
    int first_chunk, chunks, most_pieces;
    int teams, key_columns;
    int parts;         // the blocks in a cluster of the scan, which has one head
    int most_clusters; // that run at once
    int prepare_blocks;
    int block_multiple;          // of prepare's blocks, where there are enough
    bool follows_windows;        // the kernel before prepare is this call's window kernel
    int overlapping_blocks;      // of both kernels together; 0 if no block of prepare should leave
                                 // before the others
    float items_a_chunk;         // what a block of prepare does while the scan does one chunk
    bool has_scouts;             // see scout.cu
    int staying_blocks;          // of prepare, beside them
    float *span_starts;          // [span - 1][value head][V][K]
    uint32_t *scouted_spans;     // [value head][part]: the last span that may start
    char *keys;                  // [chunk][team], each a KeyRecord
    HeadRecord *heads;           // [chunk][value head]
    LowerRemainders *remainders; // the same, if may_reflect
    DecayedKeys *decayed;        // [chunk][team], with decay per channel
    StopRecord *stops;           // the same, if the batch may also have stops
    uint32_t *ready;             // [chunk][team]: not 0 once its records are written
    Schedule *schedule;
    Piece *pieces; // longest first
    // [value head][V][K]: the states of the prompts that cross the segment's two ends
    float *carry_in;
    float *carry_out; // NULL in the last segment
    // Whether rows are packed, and aligned for a lane's 4 channels or for a vec of 8.
    bool keys_are_aligned, values_are_aligned;
    bool value_vecs_are_aligned, gate_vecs_are_aligned, output_vecs_are_aligned;
    bool states_are_aligned, decay_vecs_are_aligned;
    bool may_reflect;  // beta is scaled past 1
    bool buffers_keys; // prepare has KeyInputs
    bool is_hopper;    // the scan is Hopper's, not the portable one

    template <int kColumns> DF_KERNEL_FN KeyRecord<kColumns> &key_record(int index) const {
        return reinterpret_cast<KeyRecord<kColumns> *>(keys)[index];
    }
};

// The states before a span.
DF_KERNEL_FN float *span_states(const df_job &job, const Segment &segment, int span) {
    return segment.span_starts + offset32((span - 1) * job.value_heads, state_floats(job));
}

DF_INLINE int whole_teams(const Segment &segment, int blocks) {
    return blocks >= 2 * segment.block_multiple ? blocks - blocks % segment.block_multiple : blocks;
}

// A value for each lane of a warp in shared memory, cut up so that no bank is hit twice.
template <class Value> class PerLane {
  public:
    DF_KERNEL_FN void set(const Value &value) {
        uint4 parts[kParts];
        memcpy(parts, &value, sizeof(parts));
        DF_UNROLL
        for (int i = 0; i < kParts; i++) {
            parts_[i][lane_index()] = parts[i];
        }
    }

    DF_KERNEL_FN Value get() const {
        uint4 parts[kParts];
        DF_UNROLL
        for (int i = 0; i < kParts; i++) {
            parts[i] = parts_[i][lane_index()];
        }
        Value value;
        memcpy(&value, parts, sizeof(parts));
        return value;
    }

    // Float number `index` of any lane's value.
    DF_KERNEL_FN float &float_of(int lane, int index) {
        return reinterpret_cast<float *>(&parts_[index / 4][lane])[index % 4];
    }

  private:
    static_assert(sizeof(Value) % sizeof(uint4) == 0);
    static constexpr int kParts = sizeof(Value) / sizeof(uint4);
    uint4 parts_[kParts][32];
};

// The same value, which the assembler will keep in a register. What comes from the thread index it
// would otherwise derive again at every use, starting with a slow read of that index.
DF_KERNEL_FN uint32_t held(uint32_t x) { return __shfl_sync(~0U, x, lane_index()); }

// The entries of `by_token` for this lane's columns in a quarter of a block.
DF_KERNEL_FN float2 column_factors(const float *by_token, int block, int quarter) {
    return *reinterpret_cast<const float2 *>(by_token + offset32(block, kBlock) +
                                             column_of_quarter(quarter));
}

// The sum over this lane and those before it.
template <class Number> DF_KERNEL_FN Number sum_through_lane(Number x) {
    DF_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
        const Number earlier = __shfl_up_sync(~0U, x, distance);
        x += lane_index() >= distance ? earlier : Number{0};
    }
    return x;
}

// What scales a token's update by the time that the log decay has reached `log2_decay_at_end`.
DF_KERNEL_FN float update_weight(float beta, float log2_decay, float log2_decay_at_end) {
    return beta * fast_exp2(log2_decay_at_end - log2_decay);
}

} // namespace df::chunked
