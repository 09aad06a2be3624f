// The mix of a prompt with f32 operands. A block multiplies 128 tokens, a warp 16 of them, by 128
// rows of weights. Both are loaded a stage ahead into registers and split in two; the weights then
// go to shared memory.
#include "gpu/cuda/residual/hidden.cuh"
#include "gpu/cuda/residual/mix_prefill_16bit.cuh"
#include "gpu/cuda/residual/register_operands.cuh"

namespace df::residual {
namespace {

constexpr int kRowGroups = kF32TileRows / kOrderedRows;
constexpr int kSteps = 2; // a stage
constexpr int kStageDepth = kSteps * kStepDepth;
constexpr int kStageBytes = kF32TileRows * kStageDepth * 4;
template <bool kHopper> constexpr int kSharedBytes = kAlignmentBytes<kHopper> + 2 * kStageBytes;

template <bool kHopper> constexpr int kTermBlocks = kHopper ? 4 : 1; // as registers allow

using TileSums = Sums[kF32TileRows / tile::kBlock];

// A warp loads 16 rows of its group of 32, and each lane two of those.
DF_KERNEL_FN int row_in_group(int warp, int half) {
    return ordered_row(warp % 2 * tile::kBlock + tile::row_of_quarter(half));
}

// The rows of xn or of hidden values that a lane loads.
struct TokenRows {
    char *at[2];

    DF_KERNEL_FN TokenRows(const df_residual_job &job, df_tensor tensor, int first_token) {
        for (int half = 0; half < 2; half++) {
            const int token = df_min(first_token + tile::row_of_quarter(half), job.tokens - 1);
            at[half] = kept(df_tensor_at(tensor, token, 0).data);
        }
    }
};

// The rows of weights that a lane loads.
struct WeightRows {
    df_tensor at[2];

    // Past `last`, that row is repeated.
    DF_KERNEL_FN WeightRows(df_tensor weights, int first, int last, int warp) {
        for (int half = 0; half < 2; half++) {
            at[half] = df_tensor_at(weights, df_min(first + row_in_group(warp, half), last), 0);
            at[half].data = kept(at[half].data);
        }
    }
};

template <class Operand, bool kHopper> class Product {
  public:
    DF_KERNEL_FN explicit Product(int warp) : warp_(warp) {
        extern __shared__ __align__(128) Words memory[];
        stages_ = panels_in<kHopper>(memory);
    }

    DF_KERNEL_FN void load_weights(const WeightRows &rows, int depth, int end) {
        type_ = rows.at[0].type;
        DF_UNROLL
        for (int i = 0; i < 2 * kSteps; i++) {
            weights_[i] = Operand::fetch(rows.at[i % 2], own_column(depth, i), end);
        }
    }

    DF_KERNEL_FN void load_tokens(const TokenRows &rows, int depth, int end) {
        count_ = end - depth;
        DF_UNROLL
        for (int i = 0; i < 2 * kSteps; i++) {
            tokens_[i] = fetch_tokens<Operand>(rows.at[i % 2], own_column(depth, i), end);
        }
    }

    // Makes operands of what was loaded, which frees the loads for the next stage.
    DF_KERNEL_FN void take_loads() {
        stage_ =
            warp_uniform(static_cast<int>(stage_ == stages_ ? stages_ + kStageBytes : stages_));
        DF_UNROLL
        for (int step = 0; step < kSteps; step++) {
            const int i = 2 * step;
            store_weights(Operand::weights(type_, weights_[i]), step, 0);
            store_weights(Operand::weights(type_, weights_[i + 1]), step, 1);
            const auto upper = Operand::tokens(tokens_[i], count_ - own_column(0, i));
            const auto lower = Operand::tokens(tokens_[i + 1], count_ - own_column(0, i));
            DF_UNROLL
            for (int j = 0; j < 2 * Operand::kParts; j++) {
                fragments_[j / 2 * 2 * kSteps + i + j % 2] =
                    left_operand(upper.part[j / 2], lower.part[j / 2], j % 2);
            }
        }
        if constexpr (kHopper) {
            publish_to_bulk_copies();
        }
    }

    DF_KERNEL_FN void multiply(TileSums &sums) {
        block_barrier();
        DF_UNROLL
        for (int block = 0; block < kF32TileRows / tile::kBlock; block += kTermBlocks<kHopper>) {
            add_split_product(sums + block, block * tile::kBlock);
        }
    }

  private:
    using Element = typename Operand::Element;
    using Engine = std::conditional_t<kHopper, tile::WarpgroupEngine, tile::WarpEngine>;

    static DF_KERNEL_FN int own_column(int depth, int i) {
        return depth + lane_depth() + i / 2 * kStepDepth;
    }

    DF_KERNEL_FN tile::PanelColumns<kF32TileRows> view(int slice, int row = 0) const {
        return {stage_, slice, row};
    }

    // In the order of depth that the tokens' fragments have.
    DF_KERNEL_FN void store_weights(Terms<Operand::kParts> weights, int step, int half) const {
        const int row = warp_ * tile::kBlock + tile::row_of_quarter(half);
        DF_UNROLL
        for (int i = 0; i < 4 * Operand::kParts; i++) {
            const int column =
                (i / 4 * kSteps + step) * kStepDepth + i % 4 * DF_VEC + tile::column_of_quarter(0);
            store_shared_word(stage_ + tile::panel_offset<kF32TileRows>(row, column),
                              weights.part[i / 4].word[i % 4]);
        }
    }

    // Tensor cores round their sums toward zero, which a long product would show at this precision.
    // So each stage starts from zero, with its small terms.
    DF_KERNEL_FN void add_split_product(Sums *sums, int row) {
        Sums terms[kTermBlocks<kHopper>];
        Engine::begin(terms, fragments_);
        DF_UNROLL
        for (int i = 0; i < 3 * kSlices; i++) {
            const int tokens = i % kSlices + (i / kSlices == 0 ? kSlices : 0);
            const int weights = i % kSlices + (i / kSlices == 1 ? kSlices : 0);
            Engine::template multiply<Element, kTermBlocks<kHopper>>(terms, fragments_[tokens],
                                                                     view(weights, row), i > 0);
        }
        Engine::commit();
        Engine::finish(terms, fragments_);
        DF_UNROLL
        for (int i = 0; i < 4 * kTermBlocks<kHopper>; i++) {
            sums[i / 4].pair[i % 4].x += terms[i / 4].pair[i % 4].x;
            sums[i / 4].pair[i % 4].y += terms[i / 4].pair[i % 4].y;
        }
    }

    StoredVec weights_[2 * kSteps], tokens_[2 * kSteps];
    Fragment fragments_[2 * kSlices];
    uint32_t stages_, stage_ = 0;
    int warp_, type_ = 0, count_ = 0;
};

// Block (x, y, z) takes tile x of the rows and split z of the depth, for token tile y.
template <class Operand, bool kHopper>
DF_KERNEL_FN void down_product(const df_residual_job &job, const Partials &partials) {
    const int warp = warp_index();
    Product<Operand, kHopper> product(warp);
    const int channels = job.streams * job.width;
    const int stages = df_ceil_div(channels, kStageDepth);
    const int split = static_cast<int>(blockIdx.z);
    const int start = stages * split / partials.splits * kStageDepth;
    const int end = df_min(stages * (split + 1) / partials.splits * kStageDepth, channels);
    const int first_row = static_cast<int>(blockIdx.x) * kF32TileRows;
    const int group_row = first_row + warp / 2 * kOrderedRows;
    // A lane's two rows lie in one vec of sums, so in one matrix.
    const bool injects =
        group_row + row_in_group(warp, 0) >= partials.inject_column && job.inject_weight.data;
    const WeightRows weights(injects ? job.inject_weight : job.down,
                             group_row - (injects ? partials.inject_column : 0),
                             (injects ? job.streams : job.rank) - 1, warp);
    const TokenRows tokens(job, job.xn, first_token_of(warp));
    product.load_weights(weights, start, end);
    wait_for_earlier_kernels();

    product.load_tokens(tokens, start, end);
    TileSums sums = {};
    DF_NO_UNROLL
    for (int depth = start; depth < end;) {
        product.take_loads();
        depth += kStageDepth;
        product.load_weights(weights, depth, end);
        product.load_tokens(tokens, depth, end);
        product.multiply(sums);
    }
    DF_UNROLL
    for (int i = 0; i < 2 * kRowGroups; i++) {
        const int token = first_token_of(warp) + tile::row_of_quarter(i % 2);
        const int column = first_row + i / 2 * kOrderedRows + lane_depth();
        df_tensor at = df_tensor_at(known_as<DF_TYPE_F32>(partials.sums), token, column);
        at.data += split * partials.split_bytes;
        store_vec<true>(at, narrow(DF_TYPE_F32, vec_of_sums(sums, i / 2, i % 2)),
                        token < job.tokens && column <= partials.inject_column);
    }
}

// 32 rows of up. Groups go through the streams of 32 columns, then to the next columns.
struct Group {
    int column, stream;

    DF_KERNEL_FN Group after(const df_residual_job &job, int groups) const {
        Group next = *this;
        DF_UNROLL
        for (int i = 0; i < kRowGroups; i++) {
            next.stream += i < groups ? 1 : 0;
            next.column += next.stream == job.streams ? kOrderedRows : 0;
            next.stream = next.stream == job.streams ? 0 : next.stream;
        }
        return next;
    }
};

// Adds groups to the mean, and stores it after each last stream.
template <class Operand> class GatedMean {
  public:
    DF_KERNEL_FN GatedMean(const df_residual_job &job, int first_token)
        : job_(job), xn_(job, job.xn, first_token), token_(first_token + lane_row()) {}

    DF_KERNEL_FN void prefetch_group(Group group) const {
        for (int half = 0; half < 2; half++) {
            prefetch(
                df_tensor_at(xn_of(group, half), 0, df_min(group.column, job_.width - 1)).data);
        }
    }

    // The groups from `first` on. Columns from `end` on are another block's.
    DF_KERNEL_FN void add(const TileSums &gates, Group first, int end) {
        constexpr int kBatch = kRowGroups / Operand::kParts;
        StoredVec vecs[kBatch][2];
        DF_UNROLL
        for (int i = 0; i < kRowGroups; i++) {
            DF_UNROLL
            for (int j = 0; j < 2 * kBatch && i % kBatch == 0; j++) {
                const Group group = first.after(job_, i + j / 2);
                vecs[j / 2][j % 2] =
                    Operand::fetch(xn_of(group, j % 2), group.column + lane_depth(), job_.width);
            }
            DF_UNROLL
            for (int half = 0; half < 2; half++) {
                const Vec xn = widen(DF_TYPE_F32, vecs[i % kBatch][half]);
                const Vec gate = vec_of_sums(gates, i, half);
                DF_UNROLL
                for (int j = 0; j < DF_VEC; j++) {
                    float &sum = sums_[half].value[j];
                    sum = f32_fma(quick_sigmoid(gate.value[j]), xn.value[j], sum);
                }
            }
            const Group group = first.after(job_, i);
            if (group.column < end && group.stream == job_.streams - 1) {
                store(group.column + lane_depth());
            }
        }
    }

  private:
    DF_KERNEL_FN df_tensor xn_of(Group group, int half) const {
        const df_tensor row = known_as<Operand::kType>({half ? xn_.at[1] : xn_.at[0]});
        return df_tensor_at(row, 0, offset32(group.stream, job_.width));
    }

    DF_KERNEL_FN void store(int column) {
        DF_UNROLL
        for (int half = 0; half < 2; half++) {
            for (float &sum : sums_[half].value) {
                sum = residual_mean(&job_, sum);
            }
            const int token = token_ + 8 * half;
            store_vec<false>(df_tensor_at(job_.mixed, token, column),
                             narrow(job_.mixed.type, sums_[half]),
                             token < job_.tokens ? job_.width - column : 0);
            sums_[half] = {};
        }
    }

    const df_residual_job &job_;
    TokenRows xn_;
    int token_;
    Vec sums_[2] = {};
};

// Block (x, y) takes share x of the columns, in all streams, for token tile y.
template <class Operand, bool kHopper>
DF_KERNEL_FN void up_product(const df_residual_job &job, df_tensor hidden) {
    const int warp = warp_index();
    Product<Operand, kHopper> product(warp);
    const uint32_t columns = df_ceil_div(job.width, kOrderedRows);
    Group first = {static_cast<int>(columns * blockIdx.x / gridDim.x) * kOrderedRows, 0};
    const int end = static_cast<int>(columns * (blockIdx.x + 1) / gridDim.x) * kOrderedRows;
    const auto rows_of_tile = [&](Group start) {
        const Group group = start.after(job, warp / 2);
        const int stream_row = group.stream * job.width;
        return WeightRows(job.up, stream_row + group.column, stream_row + job.width - 1, warp);
    };
    WeightRows weights = rows_of_tile(first);
    const TokenRows tokens(job, hidden, first_token_of(warp));
    GatedMean<Operand> mean(job, first_token_of(warp));
    product.load_weights(weights, 0, job.rank);
    wait_for_earlier_kernels();

    product.load_tokens(tokens, 0, job.rank);
    DF_NO_UNROLL
    while (first.column < end) {
        const Group next = first.after(job, kRowGroups);
        mean.prefetch_group(first.after(job, tile::lane_index() % 4));
        TileSums gates = {};
        int depth = 0;
        DF_NO_UNROLL
        do {
            product.take_loads();
            depth += kStageDepth;
            if (depth >= job.rank) {
                depth = 0;
                weights = rows_of_tile(next);
            }
            const int last = depth > 0 || next.column < end ? job.rank : 0;
            product.load_weights(weights, depth, last);
            product.load_tokens(tokens, depth, last);
            product.multiply(gates);
        } while (depth > 0);
        mean.add(gates, first, end);
        first = next;
    }
}

template <class Operand, bool kHopper>
__global__ __launch_bounds__(kPrefillThreads,
                             1) void down_kernel(const __grid_constant__ df_residual_job job,
                                                 const __grid_constant__ Partials partials) {
    if constexpr (!kHopper || DF_HAS_WGMMA) {
        down_product<Operand, kHopper>(job, partials);
    }
}

template <class Operand, bool kHopper>
__global__ __launch_bounds__(kPrefillThreads,
                             1) void up_kernel(const __grid_constant__ df_residual_job job,
                                               const df_tensor hidden) {
    if constexpr (!kHopper || DF_HAS_WGMMA) {
        up_product<Operand, kHopper>(job, hidden);
    }
}

struct PrefillKernels {
    Kernel down, up;
};

template <class Operand, bool kHopper>
PrefillKernels kernels_of(const char *down, const char *up) noexcept {
    return {{down, down_kernel<Operand, kHopper>, kSharedBytes<kHopper>},
            {up, up_kernel<Operand, kHopper>, kSharedBytes<kHopper>}};
}

#define DF_PREFILL_F32_KERNELS(NAME, OPERAND)                                                      \
    {                                                                                              \
        kernels_of<OPERAND, false>("residual_mix_prefill_f32_down_" NAME,                          \
                                   "residual_mix_prefill_f32_up_" NAME),                           \
            kernels_of<OPERAND, true>("residual_mix_prefill_f32_down_hopper_" NAME,                \
                                      "residual_mix_prefill_f32_up_hopper_" NAME)                  \
    }

// [Plain operands][Hopper]
PrefillKernels kernels[][2] = {DF_PREFILL_F32_KERNELS("general", General),
                               DF_PREFILL_F32_KERNELS("f32", Split)};

} // namespace

df_status launch_mix_prefill_f32(const df_context *context, const df_residual_job &job,
                                 Operands operands, Partials partials, const df_tensor &hidden) {
    const bool hopper = uses_hopper_kernels(context);
    PrefillKernels &chosen = kernels[operands.is_plain][hopper];
    const int bytes = hopper ? kSharedBytes<true> : kSharedBytes<false>;
    const TokenTiles tiles(job);
    const int row_tiles = df_ceil_div(partials.inject_column + DF_VEC, kF32TileRows);
    const int stages = df_ceil_div(job.streams * job.width, kStageDepth);
    partials.splits = fewest_shares(stages, df_min(tiles.most_shares() / row_tiles, kMostSplits));
    Geometry down = tiles.geometry(row_tiles, bytes);
    down.grid.z = partials.splits;
    DF_TRY(chosen.down.launch(context, down, job, partials));
    DF_TRY(launch_hidden(context, job, partials, hidden));
    const int shares = fewest_shares(df_ceil_div(job.width, kOrderedRows), tiles.most_shares());
    return chosen.up.launch(context, tiles.geometry(shares, bytes), job, hidden);
}

} // namespace df::residual
