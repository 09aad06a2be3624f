// The mix of a prompt with 16-bit weights. A block takes 64 or 128 tokens, a warp 16 of them, and
// weights stream past through shared memory.
//
// The norm's scale is one number a stream, so down multiplies R norm_weight as it writes R, and the
// scale is applied to its sums. Up makes xn again from R. Neither xn nor the gate reaches memory.
#pragma once

#include "gpu/cuda/mma/products.cuh"
#include "gpu/cuda/residual/mix.cuh"
#include "gpu/cuda/residual/tensor_map.cuh"

namespace df::residual {

using tile::Fragment;
using tile::Sums;

constexpr int kPrefillThreads = 256;
constexpr int kPrefillWarps = kPrefillThreads / 32;
constexpr int kWarpTokens = tile::kBlock;
constexpr int kPanel = tile::kPanelColumns;
constexpr int kSlices = kPanel / tile::kBlock; // 16 deep, or 16 wide, in a panel
constexpr int kPanels = kHeldRank / kPanel;
constexpr int kPanelBytes = kPanel * tile::kPanelRowBytes;

// What the kernels find in job.r: the streams, or xn as an earlier kernel has stored it.
struct Streams {
    using Element = tile::Bf16;
    static constexpr bool kIsXn = false;
};

template <class Stored> struct Xn {
    using Element = Stored;
    static constexpr bool kIsXn = true;
};

// A table of `KERNEL<Source, kHopper>(name)`: [Hopper][the type of xn, or 0 for the streams].
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a template
#define DF_PREFILL_KERNELS_FOR(NAME, KERNEL, HOPPER)                                               \
    {                                                                                              \
        KERNEL<Streams, HOPPER>(NAME "streams"), KERNEL<Xn<tile::Bf16>, HOPPER>(NAME "bf16"),      \
            KERNEL<Xn<tile::F16>, HOPPER>(NAME "f16")                                              \
    }
#define DF_PREFILL_KERNELS(NAME, KERNEL)                                                           \
    {                                                                                              \
        DF_PREFILL_KERNELS_FOR(NAME "_", KERNEL, false),                                           \
            DF_PREFILL_KERNELS_FOR(NAME "_hopper_", KERNEL, true)                                  \
    }
// NOLINTEND(bugprone-macro-parentheses)

inline int source_index(const df_residual_job &job) { return job.xn.data ? job.xn.type : 0; }

DF_KERNEL_FN int warp_index() { return warp_uniform(static_cast<int>(threadIdx.x / 32)); }

DF_KERNEL_FN int first_token_of(int warp) {
    return static_cast<int>(blockIdx.y * (blockDim.x / 32) + warp) * kWarpTokens;
}

// The columns of number `index` of `count` nearly equal shares of the width, in whole units.
struct Share {
    int start, end;

    DF_KERNEL_FN Share(const df_residual_job &job, int unit, int index, int count)
        : start(padded_width(job) / unit * index / count * unit),
          end(padded_width(job) / unit * (index + 1) / count * unit) {}
};

DF_KERNEL_FN df_tensor input_at(const df_residual_job &job, int token, int stream, int column) {
    return df_tensor_at(known_as<DF_TYPE_BF16>(df_stream_at(&job, token, stream, 0)), 0, column);
}

// A bf16 pair of R times the norm's multipliers, with one rounding: xn but for its scale.
DF_KERNEL_FN uint32_t weighted(const df_residual_job &job, uint32_t pair, uint32_t norm_weights) {
    const uint32_t ones = job.norm_adds_one ? 0x3F803F80 : 0;
    const __nv_bfloat162 x = reinterpret_cast<const __nv_bfloat162 &>(pair);
    const __nv_bfloat162 product =
        __hfma2(x, reinterpret_cast<const __nv_bfloat162 &>(norm_weights),
                __hmul2_rn(x, reinterpret_cast<const __nv_bfloat162 &>(ones)));
    return reinterpret_cast<const uint32_t &>(product);
}

// Within each 32 rows, weights are so ordered in shared memory that a lane's sums belong to 8
// adjacent rows. Sums then meet vecs of R, and leave as vecs, with no exchange between lanes.
constexpr int kOrderedRows = kRankUnit;

DF_KERNEL_FN int ordered_row(int place) { return place % 2 + place / 2 % 4 * 8 + place / 8 * 2; }

// The vec of sums number `index`: rows 32 index + 8 (lane % 4) on, for the lane's token `half`.
DF_KERNEL_FN Vec vec_of_sums(const Sums *sums, int index, int half) {
    Vec vec;
    DF_UNROLL
    for (int i = 0; i < 4; i++) {
        const float2 pair = sums[2 * index + i / 2].pair[2 * (i % 2) + half];
        const int first = 2 * i;
        vec.value[first] = pair.x;
        vec.value[first + 1] = pair.y;
    }
    return vec;
}

// A weight matrix. Only the Hopper kernels read the map.
struct WeightSource {
    CUtensorMap map;
    df_tensor tensor;
    int rows, depth;

    df_status encode(int box_rows) {
        const int64_t row = tensor.row_bytes;
        if (box_rows < kOrderedRows) {
            return encode_map(&map, tensor.data, depth,
                              {{rows, row, box_rows}, {1, row, 1}, {1, row, 1}, {1, row, 1}});
        }
        return encode_map(&map, tensor.data, depth,
                          {{2, row, 2},
                           {4, 8 * row, 4},
                           {4, 2 * row, 4},
                           {rows / kOrderedRows, kOrderedRows * row, box_rows / kOrderedRows}});
    }
};

// Up to a vec of 16-bit values, and then zeros.
DF_KERNEL_FN void start_vec_copy(int count, uint32_t to, const char *from) {
    start_padded_copy(to, from, 2 * df_max(df_min(count, DF_VEC), 0));
}

// A place in a ring of stages, and how often the ring has turned.
struct Cursor {
    uint32_t stage = 0, turn = 0;

    DF_KERNEL_FN void advance(uint32_t stages) {
        const bool wraps = stage + 1 == stages;
        stage = wraps ? 0 : stage + 1;
        turn += wraps;
    }
};

// The stages through which weights stream. With kHopper one thread fills a stage by tensor copies,
// and warps go at their own pace. Without, all threads copy, and meet at a barrier for each stage:
// only then may the next be filled.
template <bool kHopper, int kStages, int kStageBytes> class WeightRing {
  public:
    using Engine = std::conditional_t<kHopper, tile::WarpgroupEngine, tile::WarpEngine>;

    struct Barriers {
        Mbarrier full[kStages], empty[kStages];
    };

    DF_KERNEL_FN WeightRing(uint32_t stages, Barriers &barriers, int warp)
        : stages_(stages), barriers_(barriers), warp_(warp) {
        if constexpr (kHopper) {
            for (int i = 0; i < kStages && threadIdx.x == 0; i++) {
                barriers.full[i].init(1);
                barriers.empty[i].init(static_cast<int>(blockDim.x / 32));
            }
            publish_barriers();
            block_barrier();
        }
    }

    // A fill is begin_fill, copies in the threads for which that is true, and end_fill.
    DF_KERNEL_FN bool begin_fill([[maybe_unused]] int bytes) const {
        if constexpr (kHopper) {
            if (warp_ != 0 || !is_elected()) {
                return false;
            }
            if (filling_.turn > 0) {
                barriers_.empty[filling_.stage].wait(filling_.turn - 1);
            }
            filling_barrier().arrive_expecting(bytes);
        }
        return true;
    }

    // Fills kRows rows, `offset` bytes into the stage. What lies outside the source reads as zero.
    template <int kRows>
    DF_KERNEL_FN void copy(int offset, const WeightSource &source, int row, int depth) const {
        const uint32_t to = stages_ + filling_.stage * kStageBytes + offset;
        if constexpr (kHopper) {
            start_box_load(to, source.map, {depth, 0, row / kOrderedRows}, &filling_barrier());
        } else {
            const int place = static_cast<int>(threadIdx.x / 8);
            const int own = kRows < kOrderedRows ? place : ordered_row(place);
            const int column = tile::lane_index() % 8 * DF_VEC;
            DF_UNROLL
            for (int first = 0; first + place < kRows && first < kRows; first += kOrderedRows) {
                const bool exists =
                    row + first + own < source.rows && depth + column < source.depth;
                const df_tensor from = df_tensor_at(known_as<DF_TYPE_BF16>(source.tensor),
                                                    row + first + own, depth + column);
                start_vec_copy(exists ? DF_VEC : 0,
                               to + tile::panel_offset<kRows>(first + place, column),
                               exists ? from.data : source.tensor.data);
            }
        }
    }

    // Fills one row of 64 values outside the ring.
    DF_KERNEL_FN void copy_row(Words *to, const char *from) const {
        if constexpr (kHopper) {
            start_bulk_load(to, from, tile::kPanelRowBytes, &filling_barrier());
        } else if (threadIdx.x < tile::kPanelRowBytes / sizeof(Words)) {
            start_vec_copy(DF_VEC, shared_offset(to + threadIdx.x),
                           from + threadIdx.x * sizeof(Words));
        }
    }

    DF_KERNEL_FN void end_fill() { filling_.advance(kStages); }

    // Waits for the next stage and gives its address.
    DF_KERNEL_FN uint32_t acquire() const {
        if constexpr (kHopper) {
            barriers_.full[reading_.stage].wait(reading_.turn);
            warp_barrier();
        } else {
            wait_for_copies();
            block_barrier();
        }
        // So that the products' descriptors are made in uniform registers.
        return warp_uniform(static_cast<int>(stages_ + reading_.stage * kStageBytes));
    }

    DF_KERNEL_FN void release() {
        if constexpr (kHopper) {
            warp_barrier();
            if (is_elected()) {
                barriers_.empty[reading_.stage].arrive();
            }
        }
        reading_.advance(kStages);
    }

    DF_KERNEL_FN uint32_t filling_stage() const { return filling_.stage; }
    DF_KERNEL_FN uint32_t reading_stage() const { return reading_.stage; }

  private:
    DF_KERNEL_FN Mbarrier &filling_barrier() const { return barriers_.full[filling_.stage]; }

    uint32_t stages_;
    Barriers &barriers_;
    int warp_;
    Cursor filling_, reading_;
};

// Only wgmma and tensor copies need panels aligned, and other GPUs have no bytes to spare.
template <bool kHopper> constexpr int kAlignmentBytes = kHopper ? tile::kPanelAlignment : 0;

template <bool kHopper> DF_KERNEL_FN uint32_t panels_in(const void *memory) {
    const uint32_t slack = kHopper ? tile::kPanelAlignment - 1 : 0;
    return (shared_offset(memory) + slack) & ~slack;
}

// Makes the two warpgroups use the tensor cores in turn, so that each one's other work
// hides behind the other's products.
template <bool kHopper> struct Turns {
    int group;

    DF_KERNEL_FN explicit Turns(int warp) : group(warp / 4) {
        if (group == 1) {
            pass();
        }
    }
    DF_KERNEL_FN void take() const {
        if (kHopper && blockDim.x == kPrefillThreads) {
            wait_at_named_barrier<kPrefillThreads>(1 + group);
        }
    }
    DF_KERNEL_FN void pass(bool is_last = false) const {
        if (kHopper && blockDim.x == kPrefillThreads && (!is_last || group == 0)) {
            arrive_at_named_barrier<kPrefillThreads>(2 - group);
        }
    }
};

} // namespace df::residual
