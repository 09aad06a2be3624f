// The mix of a few tokens, which is bound by reading the weights. Every warp loads its share of
// them into registers while earlier kernels of the call still run, then multiplies by 8 tokens at a
// time. A token's sums do not depend on the other 7.
//
// Few warps run, so each instruction after the wait costs time: addresses are made before it.
#include "gpu/cuda/residual/hidden.cuh"
#include "gpu/cuda/residual/register_operands.cuh"

namespace df::residual {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kBlocksAMultiprocessor = 2;
constexpr int kRows = 16; // of weights, a warp
constexpr int kTokens = DF_MIX_WINDOW;

constexpr int kDownBytes = 512; // of a row of xn, a warp

template <class Element>
DF_KERNEL_FN void multiply_step(tile::Sums (&sums)[2], Words upper, Words lower, Words tokens) {
    DF_UNROLL
    for (int i = 0; i < 4; i += 2) {
        tile::multiply_add<Element>(sums[i / 2], left_operand(upper, lower, i / 2),
                                    {{tokens.word[i], 0, tokens.word[i + 1], 0}});
    }
}

// kSteps steps of 16 rows of weights, from this lane's depth `start` on. Past `rows`, the last
// row is repeated.
template <class Operand, int kSteps> struct HeldWeights {
    Terms<Operand::kParts> terms[kSteps][2];

    DF_KERNEL_FN void load(df_tensor first_row, int rows, int start, int depth) {
        StoredVec vecs[kSteps][2];
        DF_UNROLL
        for (int i = 0; i < 2 * kSteps; i++) {
            const int row = df_min(lane_row() + 8 * (i % 2), rows - 1);
            vecs[i / 2][i % 2] =
                Operand::fetch(df_tensor_at(first_row, row, 0), start + i / 2 * kStepDepth, depth);
        }
        DF_UNROLL
        for (int i = 0; i < 2 * kSteps; i++) {
            terms[i / 2][i % 2] = Operand::weights(first_row.type, vecs[i / 2][i % 2]);
        }
    }

    // `vecs` are this lane's of its token, whose row has `count` columns from the first on.
    DF_KERNEL_FN void multiply(tile::Sums (&sums)[2], const StoredVec (&vecs)[kSteps],
                               int count) const {
        using Element = typename Operand::Element;
        DF_UNROLL
        for (int i = 0; i < kSteps; i++) {
            const auto tokens = Operand::tokens(vecs[i], count - i * kStepDepth);
            const auto &[upper, lower] = terms[i];
            if constexpr (Operand::kParts == 2) {
                multiply_step<Element>(sums, upper.part[0], lower.part[0], tokens.part[1]);
                multiply_step<Element>(sums, upper.part[1], lower.part[1], tokens.part[0]);
            }
            multiply_step<Element>(sums, upper.part[0], lower.part[0], tokens.part[0]);
        }
    }
};

// Adds a token's vec over all splits.
DF_KERNEL_FN Vec sum_splits(const Partials &partials, char *vec) {
    constexpr int kBatch = 5; // loads in flight
    Vec total = {};
    int first = 0;
    DF_NO_UNROLL
    do {
        StoredVec vecs[kBatch];
        DF_UNROLL
        for (int i = 0; i < kBatch; i++, vec += partials.split_bytes) {
            vecs[i] = load_vec<true>(known_as<DF_TYPE_F32>({vec}), partials.splits - first - i);
        }
        DF_UNROLL
        for (const StoredVec &term : vecs) {
            total = fold_vec(total, 1.0F, widen(DF_TYPE_F32, term));
        }
        first += kBatch;
    } while (first < partials.splits);
    return total;
}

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

// Block (x, y) takes 16 rows and split y of the depth.
template <class Operand>
__global__ __launch_bounds__(kThreads, kBlocksAMultiprocessor) void down_kernel(
    const __grid_constant__ df_residual_job job, const __grid_constant__ Partials partials) {
    constexpr int kSteps = kDownBytes / 2 / Operand::kParts / kStepDepth;
    __shared__ WarpSums both_sums[2];
    let_later_kernels_start();
    const int thread = kept(static_cast<int>(threadIdx.x));
    const int first_row = static_cast<int>(blockIdx.x) * kRows;
    const bool injects = first_row == partials.inject_column;
    const int split = static_cast<int>(blockIdx.y);
    const int start = (split * kWarps + thread / 32) * kSteps * kStepDepth + lane_depth();
    const int depth = job.streams * job.width;

    HeldWeights<Operand, kSteps> weights;
    weights.load(injects ? job.inject_weight : df_tensor_at(job.down, first_row, 0),
                 injects ? job.streams : job.rank - first_row, start, depth);

    const int token = thread / kRows;
    char *x = kept(df_tensor_at(job.xn, lane_row(), start).data);
    char *to = kept(df_tensor_at(partials.sums, token, first_row + thread % kRows).data +
                    split * partials.split_bytes);
    const int count = kept(depth - start);
    int left = kept(job.tokens);
    StoredVec vecs[kSteps];
    const auto load_tokens = [&](int tokens) {
        DF_UNROLL
        for (int i = 0; i < kSteps; i++) {
            vecs[i] = fetch_tokens<Operand>(x, i * kStepDepth, thread / 4 % 8 < tokens ? count : 0);
        }
    };
    wait_after_setup();

    load_tokens(left);
    DF_NO_UNROLL
    for (int turn = 0; left > 0; turn ^= 1, left -= kTokens) {
        tile::Sums sums[2] = {};
        weights.multiply(sums, vecs, count);
        if (left > kTokens) {
            x += kTokens * job.xn.row_bytes;
            load_tokens(left - kTokens);
        }
        WarpSums &warp_sums = both_sums[turn];
        warp_sums.store(thread, sums);
        block_barrier();
        if (token < df_min(kTokens, left)) {
            float sum = 0.0F;
            DF_UNROLL
            for (int warp = 0; warp < kWarps; warp++) {
                sum += warp_sums.at[warp][token][thread % kRows];
            }
            *reinterpret_cast<float *>(to) = sum;
        }
        to += kTokens * partials.sums.row_bytes;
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
        column = kept(static_cast<int>(threadIdx.x) % threads * DF_VEC);
        step = kept(threads * DF_VEC);
        from = kept(df_tensor_at(partials.sums, token, 0).data);
        to = df_tensor_at(hidden, token, 0).data;
    }

    template <int kType>
    DF_KERNEL_FN void make(const df_residual_job &job, const Partials &partials) {
        DF_NO_UNROLL
        for (; token < job.tokens && column < job.rank; column += step) {
            const Vec down = sum_splits(partials, from + column * sizeof(float));
            store_vec<true>(df_tensor_at(known_as<kType>({to}), 0, column),
                            narrow(kType, activate(down, job.inverse_streams)));
        }
    }
};

// In shared memory, two adjacent rows start in different halves of the banks.
__host__ __device__ int shared_row_bytes(int64_t bytes) {
    return df_ceil_div(static_cast<int>(bytes), 128) * 128 + 64;
}

// A warp a token.
DF_KERNEL_FN void copy_hidden(const df_residual_job &job, df_tensor from, df_tensor to) {
    DF_NO_UNROLL
    for (int token = static_cast<int>(threadIdx.x / 32); token < job.tokens; token += kWarps) {
        DF_NO_UNROLL
        for (int at = tile::lane_index() * 16; at < from.row_bytes; at += 32 * 16) {
            start_copy_16(reinterpret_cast<float *>(df_tensor_at(to, token, 0).data + at),
                          reinterpret_cast<float *>(df_tensor_at(from, token, 0).data + at));
        }
    }
    wait_for_copies();
}

constexpr int kUpSteps = 5;
constexpr int kUpDepth = kUpSteps * kStepDepth;

// Ends the outputs of 8 tokens after 8 tokens. Two threads have each, with the sums of four warps.
template <int kType> class GatedSum {
  public:
    static constexpr int kShare = kWarps / 2;
    struct Xn {
        uint32_t bits[kShare]; // 0 but for the last warp of a stream
    };

    DF_KERNEL_FN GatedSum(const df_residual_job &job, int first_column, int share_bits)
        : job_(job), last_share_((1 << share_bits) - 1) {
        const int column = first_column + static_cast<int>(threadIdx.x % kRows);
        xn_ = kept(df_tensor_at(job.xn, token(), column).data);
        to_ = kept(df_tensor_at(job.mixed, token(), column).data);
        to_fetch_ = kept(column < job.width ? job.tokens - token() : 0);
        to_store_ = first_warp() == 0 ? to_fetch_ : 0;
        DF_UNROLL
        for (int i = 0; i < kShare; i++) {
            const int stream = (first_warp() + i) >> share_bits;
            const bool counts = (i & last_share_) == last_share_ && stream < job.streams;
            offsets_[i] = kept(counts ? stream * job.width * df_type_bytes(kType) : -1);
        }
    }

    DF_KERNEL_FN Xn fetch_xn() {
        Xn xn = {};
        DF_UNROLL
        for (int i = 0; i < kShare; i++) {
            load_bits_if(to_fetch_ > 0 && offsets_[i] >= 0,
                         xn_ + static_cast<uint32_t>(offsets_[i]), df_type_bytes(kType),
                         xn.bits[i]);
        }
        xn_ += kTokens * job_.xn.row_bytes;
        to_fetch_ -= kTokens;
        return xn;
    }

    DF_KERNEL_FN float sum(const WarpSums &sums, const Xn &xn) const {
        float total = 0.0F;
        float gate = 0.0F;
        DF_UNROLL
        for (int i = 0; i < kShare; i++) {
            gate = (i & last_share_ ? gate : 0.0F) +
                   sums.at[first_warp() + i][token()][threadIdx.x % kRows];
            total = f32_fma(quick_sigmoid(gate), widen(xn.bits[i], kType), total);
        }
        return total + shuffle_xor(total, kRows);
    }

    DF_KERNEL_FN void store(float total) {
        if (to_store_ > 0) {
            store_bits(to_, job_.mixed.type, narrow(residual_mean(&job_, total), job_.mixed.type));
        }
        to_ += kTokens * job_.mixed.row_bytes;
        to_store_ -= kTokens;
    }

  private:
    static DF_KERNEL_FN int token() { return static_cast<int>(threadIdx.x / 32); }
    static DF_KERNEL_FN int first_warp() {
        return static_cast<int>(threadIdx.x / kRows % 2) * kShare;
    }

    const df_residual_job &job_;
    char *xn_, *to_;
    int offsets_[kShare], last_share_, to_fetch_, to_store_;
};

// While more is asked of memory than it can have under way, even loads that hit the L2 cache queue
// behind that, and so would down's. So a warp of up loads when the one kAhead has its weights.
class Pace {
  public:
    DF_KERNEL_FN Pace(Mbarrier (&loaded)[kWarps], bool is_on) : loaded_(loaded), is_on_(is_on) {
        if (threadIdx.x < kWarps) {
            loaded[threadIdx.x].init(32);
        }
        block_barrier();
    }

    DF_KERNEL_FN void wait(int warp) const {
        if (is_on_ && warp >= kAhead) {
            loaded_[warp - kAhead].wait(0);
        }
    }

    DF_KERNEL_FN void pass(int warp, uint32_t last_loaded) const {
        const uint32_t zero = last_loaded & (blockDim.z - 1); // which waits for that load
        loaded_[warp + zero].arrive();
    }

  private:
    static constexpr int kAhead = 2;

    Mbarrier *loaded_;
    bool is_on_;
};

// Block x takes 16 columns of all streams. Each stream has 2^share_bits warps, which share its
// depth. In a window, one more block stores next_inject. The first `pdl_blocks` start while
// down runs.
template <class Operand, bool kWindow>
__global__ __launch_bounds__(kThreads, kBlocksAMultiprocessor) void up_kernel(
    const __grid_constant__ df_residual_job job, const __grid_constant__ Partials partials,
    const df_tensor hidden, const int share_bits, const int pdl_blocks) {
    constexpr int kType = Operand::kType;
    constexpr int kGroups = kWindow ? 1 : 2 / Operand::kParts; // of 8 tokens, a turn
    __shared__ WarpSums warp_sums[kWindow ? 1 : 2][kGroups];   // by turn
    __shared__ Mbarrier loaded[kWarps];
    extern __shared__ Words shared_hidden[];
    const int thread = kept(static_cast<int>(threadIdx.x));
    const int first_column = static_cast<int>(blockIdx.x) * kRows;
    if (kWindow && first_column >= job.width) {
        wait_for_earlier_kernels();
        if (thread < job.tokens) {
            char *vec = df_tensor_at(partials.sums, thread, partials.inject_column).data;
            store_next_inject(job, thread, sum_splits(partials, vec));
        }
        return;
    }
    const int last_share = (1 << share_bits) - 1;
    const int stream = df_min(thread / 32 >> share_bits, job.streams - 1);
    const int first_depth = (thread / 32 & last_share) * kUpDepth;
    const df_tensor first_row = df_tensor_at(job.up, stream * job.width + first_column, 0);
    HeldWeights<Operand, kUpSteps> weights;
    int held = first_depth;
    const Pace pace(loaded, static_cast<int>(blockIdx.x) < pdl_blocks);
    pace.wait(thread / 32);
    weights.load(first_row, job.width - first_column, held + lane_depth(), job.rank);
    pace.pass(thread / 32, weights.terms[kUpSteps - 1][1].part[0].word[0]);

    const df_tensor rows = known_as<kType>(
        {reinterpret_cast<char *>(shared_hidden), shared_row_bytes(hidden.row_bytes)});
    WindowHidden window(job, partials, rows);
    GatedSum<kType> gated(job, first_column, share_bits);
    char *x = df_tensor_at(rows, lane_row(), lane_depth()).data;
    int left = kept(job.tokens);
    wait_after_setup();

    typename GatedSum<kType>::Xn xn[kGroups];
    DF_UNROLL
    for (int group = 0; group < kGroups; group++) {
        xn[group] = gated.fetch_xn();
    }
    if (kWindow) {
        window.make<kType>(job, partials);
    } else {
        copy_hidden(job, hidden, rows);
    }
    block_barrier();
    DF_NO_UNROLL
    for (int turn = 0;; turn ^= 1) {
        tile::Sums sums[kGroups][2] = {};
        DF_NO_UNROLL
        for (int depth = first_depth; depth < job.rank; depth += kUpDepth << share_bits) {
            if (DF_RARELY(depth != held)) {
                held = depth;
                weights.load(first_row, job.width - first_column, held + lane_depth(), job.rank);
            }
            DF_UNROLL
            for (int group = 0; group < kGroups; group++) {
                const int count = thread / 4 % 8 + group * kTokens < left
                                      ? job.rank - depth - thread % 4 * DF_VEC
                                      : 0;
                char *row =
                    df_tensor_at(known_as<kType>({x, rows.row_bytes}), group * kTokens, depth).data;
                StoredVec vecs[kUpSteps];
                DF_UNROLL
                for (int i = 0; i < kUpSteps; i++) {
                    vecs[i] = fetch_tokens<Operand>(row, i * kStepDepth, count);
                }
                if (Operand::kParts == 1) {
                    warp_barrier(); // keeps the loads together
                }
                weights.multiply(sums[group], vecs, count);
            }
        }
        DF_UNROLL
        for (int group = 0; group < kGroups; group++) {
            warp_sums[turn][group].store(thread, sums[group]);
        }
        block_barrier();
        float totals[kGroups];
        DF_UNROLL
        for (int group = 0; group < kGroups; group++) {
            totals[group] = gated.sum(warp_sums[turn][group], xn[group]);
            if (!kWindow) {
                xn[group] = gated.fetch_xn();
            }
        }
        DF_UNROLL
        for (const float total : totals) {
            gated.store(total);
        }
        left -= kGroups * kTokens;
        if (kWindow || left <= 0) {
            return;
        }
        x += rows.row_bytes * kGroups * kTokens;
    }
}

struct DecodeKernels {
    Kernel down, up, window_up;
};

#define DF_DECODE_KERNELS(NAME, OPERAND)                                                           \
    {                                                                                              \
        {"residual_mix_decode_down_" NAME, down_kernel<OPERAND>},                                  \
            {"residual_mix_decode_up_" NAME, up_kernel<OPERAND, false>}, {                         \
            "residual_mix_decode_window_up_" NAME, up_kernel<OPERAND, true>                        \
        }                                                                                          \
    }

// By the operands' type, and whether they are plain.
DecodeKernels kernels[][2] = {
    {DF_DECODE_KERNELS("general", General), DF_DECODE_KERNELS("f32", Split)},
    {DF_DECODE_KERNELS("strided_bf16", Strided<tile::Bf16>),
     DF_DECODE_KERNELS("bf16", SixteenBit<tile::Bf16>)},
    {DF_DECODE_KERNELS("strided_f16", Strided<tile::F16>),
     DF_DECODE_KERNELS("f16", SixteenBit<tile::F16>)}};

} // namespace

int decode_splits(const df_residual_job &job, int type) {
    return df_ceil_div(job.streams * job.width * df_type_bytes(type), kWarps * kDownBytes);
}

bool fits_decode_kernels(const df_residual_job &job, int type) {
    const int hidden_bytes = job.tokens * shared_row_bytes(int64_t{job.rank} * df_type_bytes(type));
    const int most_tokens = type == DF_TYPE_F32 ? kMostF32DecodeTokens : kMost16BitDecodeTokens;
    return job.tokens <= DF_MIX_WINDOW ||
           (job.tokens <= most_tokens && decode_splits(job, type) <= kMostSplits &&
            hidden_bytes <= kMostDecodeHiddenBytes);
}

df_status launch_mix_decode(const df_context *context, const df_residual_job &job,
                            Operands operands, Partials partials, const df_tensor &hidden) {
    DecodeKernels &chosen = kernels[operands.type][operands.is_plain];
    partials.splits = decode_splits(job, operands.type);

    const int injects = job.inject_weight.data ? 1 : 0;
    const dim3 down_grid(partials.inject_column / kRows + injects, partials.splits);
    DF_TRY(chosen.down.launch(context, {down_grid, kThreads}, job, partials));

    const int room = kBlocksAMultiprocessor * current_device().multiprocessors;
    const int pdl_blocks =
        uses_pdl(context) ? room - static_cast<int>(down_grid.x * down_grid.y) : 0;
    const int share_bits = job.streams <= 2 ? 2 : job.streams <= 4 ? 1 : 0;
    Geometry geometry = {dim3(df_ceil_div(job.width, kRows)), kThreads,
                         job.tokens * shared_row_bytes(hidden.row_bytes)};
    if (job.tokens <= DF_MIX_WINDOW) {
        geometry.grid.x += injects;
        return chosen.window_up.launch(context, geometry, job, partials, hidden, share_bits,
                                       pdl_blocks);
    }
    DF_TRY(launch_hidden(context, job, partials, hidden));
    return chosen.up.launch(context, geometry, job, partials, hidden, share_bits, pdl_blocks);
}

} // namespace df::residual
