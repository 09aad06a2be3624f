// The mix of a few tokens, which is bound by reading the weights. Every warp loads its share of
// them into registers while earlier kernels of the call still run, then multiplies by 8 tokens at a
// time. A token's sums do not depend on the other 7.
//
// Few warps run, so each instruction after the wait costs time: addresses are made before it.
#include "gpu/cuda/residual/hidden.cuh"

namespace df::residual {
namespace {

using tile::Fragment;

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kRows = 16; // of weights, a warp
constexpr int kTokens = DF_MIX_WINDOW;
constexpr int kTokensABlock = 128;
constexpr int kStepDepth = 4 * DF_RUN;

// Each of 4 lanes holds a run of a row. The order of depth within a step is free, as long as both
// operands have the same, so loads of 16 bytes are fragments as they are.
template <class Element>
DF_KERNEL_FN void multiply_step(tile::Sums (&sums)[2], Words upper, Words lower, Words tokens) {
    DF_UNROLL
    for (int i = 0; i < 4; i += 2) {
        const Fragment a = {{upper.word[i], lower.word[i], upper.word[i + 1], lower.word[i + 1]}};
        tile::multiply_add<Element>(sums[i / 2], a, {{tokens.word[i], 0, tokens.word[i + 1], 0}});
    }
}

template <class Element> struct SixteenBit {
    static constexpr int kType = Element::kType;
    static constexpr int kDownSteps = 8;
    using Piece = Words;

    // Past the row's end it repeats the last run, which meets zeros. A branch would keep these
    // loads from being in flight together.
    static DF_KERNEL_FN StoredRun load_weights(df_tensor row, int column, int depth) {
        return load_run<true>(
            df_tensor_at(known_as<kType>(row), 0, df_min(column, depth - DF_RUN)));
    }
    static DF_KERNEL_FN Piece weights(int /*type*/, StoredRun run) { return run.part[0]; }
    static DF_KERNEL_FN Piece tokens(StoredRun run, int /*count*/) { return run.part[0]; }
    static DF_KERNEL_FN void multiply(tile::Sums (&sums)[2], Piece upper, Piece lower,
                                      Piece tokens) {
        multiply_step<Element>(sums, upper, lower, tokens);
    }
};

// Any type and stride, as the sum of two bf16 values.
struct General {
    static constexpr int kType = DF_TYPE_F32;
    static constexpr int kDownSteps = 4;
    struct Piece {
        Words high, low;
    };

    static DF_KERNEL_FN Piece split(Run run) {
        const StoredRun high = narrow(DF_TYPE_BF16, run);
        const Run rounded = widen(DF_TYPE_BF16, high);
        DF_UNROLL
        for (int i = 0; i < DF_RUN; i++) {
            run.value[i] -= rounded.value[i];
        }
        return {high.part[0], narrow(DF_TYPE_BF16, run).part[0]};
    }
    static DF_KERNEL_FN StoredRun load_weights(df_tensor row, int column, int depth) {
        return load_run<false>(df_tensor_at(row, 0, column), depth - column);
    }
    static DF_KERNEL_FN Piece weights(int type, StoredRun run) { return split(widen(type, run)); }
    // Nothing has written the padding of a row's last run.
    static DF_KERNEL_FN Piece tokens(StoredRun stored, int count) {
        Run run = widen(kType, stored);
        const bool is_cut = count > 0 && count < DF_RUN;
        if (DF_RARELY(is_cut)) {
            DF_UNROLL
            for (int i = 1; i < DF_RUN; i++) {
                run.value[i] = i < count ? run.value[i] : 0.0F;
            }
        }
        return split(run);
    }
    static DF_KERNEL_FN void multiply(tile::Sums (&sums)[2], Piece upper, Piece lower,
                                      Piece tokens) {
        multiply_step<tile::Bf16>(sums, upper.high, lower.high, tokens.low);
        multiply_step<tile::Bf16>(sums, upper.low, lower.low, tokens.high);
        multiply_step<tile::Bf16>(sums, upper.high, lower.high, tokens.high);
    }
};

DF_KERNEL_FN int lane_row() { return tile::lane_index() / 4; }
DF_KERNEL_FN int lane_depth() { return tile::lane_index() % 4 * DF_RUN; }

// kSteps steps of 16 rows of weights, from this lane's depth `start` on. Past `rows`, the last
// row is repeated.
template <class Operand, int kSteps> struct HeldWeights {
    typename Operand::Piece pieces[kSteps][2];

    DF_KERNEL_FN void load(df_tensor first_row, int rows, int start, int depth) {
        StoredRun runs[kSteps][2];
        DF_UNROLL
        for (int i = 0; i < 2 * kSteps; i++) {
            const int row = df_min(lane_row() + 8 * (i % 2), rows - 1);
            runs[i / 2][i % 2] = Operand::load_weights(df_tensor_at(first_row, row, 0),
                                                       start + i / 2 * kStepDepth, depth);
        }
        DF_UNROLL
        for (int i = 0; i < 2 * kSteps; i++) {
            pieces[i / 2][i % 2] = Operand::weights(first_row.type, runs[i / 2][i % 2]);
        }
    }

    // `x` is this lane's first run of its token, whose row has `count` more columns from there.
    DF_KERNEL_FN void multiply(tile::Sums (&sums)[2], char *x, int count) const {
        const df_tensor row = known_as<Operand::kType>({x});
        StoredRun runs[kSteps];
        DF_UNROLL
        for (int i = 0; i < kSteps; i++) {
            const int column = i * kStepDepth;
            runs[i] = load_run<true>(df_tensor_at(row, 0, column), count > column);
        }
        DF_UNROLL
        for (int i = 0; i < kSteps; i++) {
            Operand::multiply(sums, pieces[i][0], pieces[i][1],
                              Operand::tokens(runs[i], count - i * kStepDepth));
        }
    }
};

// Each warp's sums. The padding spreads a warp's stores over the banks.
struct WarpSums {
    float at[kWarps][kTokens][kRows + 4];

    DF_KERNEL_FN void store(int thread, const tile::Sums (&sums)[2]) {
        DF_UNROLL
        for (int quarter = 0; quarter < 2; quarter++) {
            const int token = thread % 4 * 2;
            float *to = &at[thread / 32][token][thread / 4 % 8 + 8 * quarter];
            to[0] = sums[0].pair[quarter].x + sums[1].pair[quarter].x;
            to[kRows + 4] = sums[0].pair[quarter].y + sums[1].pair[quarter].y;
        }
    }
};

// The tokens of block z: `left` of them, from `first` on.
struct TokenRange {
    int first, left;

    DF_KERNEL_FN explicit TokenRange(const df_residual_job &job)
        : first(static_cast<int>(blockIdx.z) * kTokensABlock),
          left(kept(df_min(kTokensABlock, job.tokens - first))) {}
};

// Block (x, y) takes 16 rows and split y of the depth.
template <class Operand>
__global__ __launch_bounds__(kThreads,
                             2) void down_kernel(const __grid_constant__ df_residual_job job,
                                                 const __grid_constant__ Partials partials) {
    __shared__ WarpSums warp_sums;
    start_next_kernel();
    const int thread = kept(static_cast<int>(threadIdx.x));
    const int first_row = static_cast<int>(blockIdx.x) * kRows;
    const int split = static_cast<int>(blockIdx.y);
    const int start =
        (split * kWarps + thread / 32) * Operand::kDownSteps * kStepDepth + lane_depth();
    const int depth = job.streams * job.width;
    const bool injects = first_row == partials.inject_column;
    HeldWeights<Operand, Operand::kDownSteps> weights;
    weights.load(injects ? job.inject_weight : df_tensor_at(job.down, first_row, 0),
                 injects ? job.streams : job.rank - first_row, start, depth);
    TokenRange range(job);
    const int token = thread / kRows;
    char *x = kept(df_tensor_at(job.xn, range.first + lane_row(), start).data);
    char *to =
        kept(df_tensor_at(partials.sums, range.first + token, first_row + thread % kRows).data +
             split * partials.split_bytes);
    const int count = kept(depth - start);
    wait_for_earlier_kernels();

    for (;;) {
        tile::Sums sums[2] = {};
        weights.multiply(sums, x, thread / 4 % 8 < range.left ? count : 0);
        warp_sums.store(thread, sums);
        block_barrier();
        if (token < df_min(kTokens, range.left)) {
            float sum = 0.0F;
            DF_UNROLL
            for (int warp = 0; warp < kWarps; warp++) {
                sum += warp_sums.at[warp][token][thread % kRows];
            }
            *reinterpret_cast<float *>(to) = sum;
        }
        range.left -= kTokens;
        if (range.left <= 0) {
            return;
        }
        x += kTokens * job.xn.row_bytes;
        to += kTokens * partials.sums.row_bytes;
        block_barrier();
    }
}

// A window's hidden values, which each block makes for itself in shared memory. Each token has an
// equal share of the threads.
struct WindowHidden {
    int token, column, step;
    char *from, *to;

    DF_KERNEL_FN WindowHidden(const df_residual_job &job, const Partials &partials,
                              df_tensor hidden) {
        const int threads = kThreads >> (32 - __clz(job.tokens - 1));
        token = static_cast<int>(threadIdx.x) / threads;
        column = kept(static_cast<int>(threadIdx.x) % threads * DF_RUN);
        step = kept(threads * DF_RUN);
        from = kept(df_tensor_at(partials.sums, token, 0).data);
        to = df_tensor_at(hidden, token, 0).data;
    }

    template <int kType>
    DF_KERNEL_FN void make(const df_residual_job &job, const Partials &partials) {
        DF_NO_UNROLL
        for (; token < job.tokens && column < job.rank; column += step) {
            const Run down =
                sum_splits<DF_TYPE_F32, 5, false>(partials, from + column * sizeof(float));
            store_run<true>(df_tensor_at(known_as<kType>({to}), 0, column),
                            narrow(kType, activate(down, job.inverse_streams)));
        }
    }
};

constexpr int kUpSteps = 5;
constexpr int kUpDepth = kUpSteps * kStepDepth;

// Block x takes 16 columns of all streams. Each stream has 2^share_bits warps, which share its
// depth. In a window, one more block stores next_inject.
template <class Operand, bool kWindow>
__global__ __launch_bounds__(kThreads,
                             2) void up_kernel(const __grid_constant__ df_residual_job job,
                                               const __grid_constant__ Partials partials,
                                               df_tensor hidden, const int share_bits) {
    constexpr int kType = Operand::kType;
    __shared__ WarpSums warp_sums;
    extern __shared__ Words window_hidden[];
    const int thread = kept(static_cast<int>(threadIdx.x));
    const int first_column = static_cast<int>(blockIdx.x) * kRows;
    if (kWindow && first_column >= job.width) {
        wait_for_earlier_kernels();
        if (thread < job.tokens) {
            char *run = df_tensor_at(partials.sums, thread, partials.inject_column).data;
            store_next_inject(job, thread, sum_splits<DF_TYPE_F32, 5, false>(partials, run));
        }
        return;
    }
    const int last_share = (1 << share_bits) - 1;
    const int stream = df_min(thread / 32 >> share_bits, job.streams - 1);
    const int first_depth = (thread / 32 & last_share) * kUpDepth;
    const df_tensor first_row = df_tensor_at(job.up, stream * job.width + first_column, 0);
    HeldWeights<Operand, kUpSteps> weights;
    int held = first_depth;
    weights.load(first_row, job.width - first_column, held + lane_depth(), job.rank);

    if (kWindow) {
        hidden.data = reinterpret_cast<char *>(window_hidden);
    }
    WindowHidden window(job, partials, hidden);
    TokenRange range(job);
    // Two threads end each output, with the sums of four warps each.
    const int token = thread / 32;
    const int first_warp = thread / kRows % 2 * (kWarps / 2);
    const int column = first_column + thread % kRows;
    char *x = df_tensor_at(hidden, range.first + lane_row(), lane_depth()).data;
    char *xn = kept(df_tensor_at(job.xn, range.first + token, column).data);
    char *to = kept(df_tensor_at(job.mixed, range.first + token, column).data);
    const int stream_bytes = kept(job.width * df_type_bytes(kType));
    wait_for_earlier_kernels();

    for (;;) {
        const bool stores = token < range.left && column < job.width;
        uint32_t xn_bits[kWarps / 2];
        DF_UNROLL
        for (int i = 0; i < kWarps / 2; i++) {
            const int c = (first_warp + i) >> share_bits;
            const int offset = c * stream_bytes;
            const bool ends_stream = ((first_warp + i) & last_share) == last_share;
            xn_bits[i] =
                stores && ends_stream && c < job.streams ? fetch_bits(xn + offset, kType) : 0;
        }
        if (kWindow) {
            window.make<kType>(job, partials);
            block_barrier();
        }
        tile::Sums sums[2] = {};
        DF_NO_UNROLL
        for (int depth = first_depth; depth < job.rank; depth += kUpDepth << share_bits) {
            if (DF_RARELY(depth != held)) {
                held = depth;
                weights.load(first_row, job.width - first_column, held + lane_depth(), job.rank);
            }
            weights.multiply(sums, df_tensor_at(known_as<kType>({x}), 0, depth).data,
                             thread / 4 % 8 < range.left ? job.rank - depth - thread % 4 * DF_RUN
                                                         : 0);
        }
        warp_sums.store(thread, sums);
        block_barrier();
        float sum = 0.0F;
        float gate = 0.0F;
        DF_UNROLL
        for (int i = 0; i < kWarps / 2; i++) {
            gate = (i & last_share ? gate : 0.0F) +
                   warp_sums.at[first_warp + i][token][thread % kRows];
            sum = f32_fma(quick_sigmoid(gate), widen(xn_bits[i], kType), sum);
        }
        sum += shuffle_xor(sum, kRows);
        if (stores && first_warp == 0) {
            store_bits(to, job.mixed.type, narrow(residual_mean(&job, sum), job.mixed.type));
        }
        range.left -= kTokens;
        if (kWindow || range.left <= 0) {
            return;
        }
        x += kTokens * hidden.row_bytes;
        xn += kTokens * job.xn.row_bytes;
        to += kTokens * job.mixed.row_bytes;
        block_barrier();
    }
}

struct ThinKernels {
    Kernel down, up, window_up;
};

#define DF_THIN_KERNELS(NAME, OPERAND)                                                             \
    {                                                                                              \
        {"residual_thin_down_" NAME, down_kernel<OPERAND>},                                        \
            {"residual_thin_up_" NAME, up_kernel<OPERAND, false>}, {                               \
            "residual_window_up_" NAME, up_kernel<OPERAND, true>                                   \
        }                                                                                          \
    }

// By type.
ThinKernels kernels[] = {DF_THIN_KERNELS("general", General),
                         DF_THIN_KERNELS("bf16", SixteenBit<tile::Bf16>),
                         DF_THIN_KERNELS("f16", SixteenBit<tile::F16>)};

} // namespace

int thin_splits(const df_residual_job &job, int type) {
    const int steps =
        type == DF_TYPE_F32 ? General::kDownSteps : SixteenBit<tile::Bf16>::kDownSteps;
    return df_ceil_div(job.streams * job.width, kWarps * steps * kStepDepth);
}

df_status launch_thin_mix(const df_context *context, const df_residual_job &job, int type,
                          const Partials &partials, const df_tensor &hidden) {

    const int token_blocks = df_ceil_div(job.tokens, kTokensABlock);
    const int injects = job.inject_weight.data ? 1 : 0;
    const dim3 down_grid(partials.inject_column / kRows + injects, partials.splits, token_blocks);
    DF_TRY(kernels[type].down.launch(context, {down_grid, kThreads}, job, partials));

    const int share_bits = job.streams <= 2 ? 2 : job.streams <= 4 ? 1 : 0;
    Geometry geometry = {dim3(df_ceil_div(job.width, kRows), 1, token_blocks), kThreads};
    if (job.tokens <= DF_MIX_WINDOW) {
        geometry.grid.x += injects;
        geometry.shared_bytes = job.tokens * static_cast<int>(hidden.row_bytes);
        return kernels[type].window_up.launch(context, geometry, job, partials, hidden, share_bits);
    }
    DF_TRY(launch_hidden(context, job, partials, hidden));
    return kernels[type].up.launch(context, geometry, job, partials, hidden, share_bits);
}

} // namespace df::residual
