// The step between the mix's products as a kernel of its own, for more tokens than a window. Its
// time is that of a load, so all of them are in flight together.
#include "gpu/cuda/residual/hidden.cuh"

namespace df::residual {
namespace {

constexpr int kTeamLanes = 16; // each takes a vec of one token's row
constexpr int kTeamSplits = 8;
constexpr int kTeams = kMostSplits / kTeamSplits;
constexpr int kThreads = kTeams * kTeamLanes;
constexpr int kSumsBytes = kThreads * sizeof(StoredVec);
static_assert(kTeamLanes * DF_VEC == kMostSplits, "a team has a token's squares, a vec a lane");

// The norm's scales of a team's token. Each stream has an equal share of the lanes.
class Scales {
  public:
    DF_KERNEL_FN Scales(const df_residual_job &job, const Partials &partials, int token,
                        int first_split)
        : job_(job), lanes_(most_stream_splits(job) / DF_VEC) {
        const int lane = static_cast<int>(threadIdx.x % kTeamLanes);
        const int stream = lane / lanes_;
        const int first = lane % lanes_ * DF_VEC;
        const bool exists = token < job.tokens && stream < job.streams;
        count_ = kept(exists ? partials.splits_a_stream - first : 0);
        step_ = job.streams * partials.split_bytes;
        squares_ = kept(df_tensor_at(partials.sums, token, partials.inject_column + DF_VEC).data +
                        stream * partials.split_bytes + first * step_);
        is_stored_ = kept(exists && blockIdx.y == 0 && first_split + first == 0);
        stored_ = kept(partials.scales + offset32(token, job.streams) + stream);
        int source = first_split % job.streams;
        DF_UNROLL
        for (int i = 0; i < kTeamSplits; i++) {
            sources_ |= source * lanes_ << 4 * i;
            source = source + 1 == job.streams ? 0 : source + 1;
        }
        sources_ = static_cast<uint32_t>(kept(static_cast<int>(sources_)));
    }

    DF_KERNEL_FN void load() {
        uint32_t squares[DF_VEC] = {};
        DF_UNROLL
        for (int i = 0; i < DF_VEC; i++, squares_ += step_) {
            load_bits_if(i < count_, squares_, sizeof(float), squares[i]);
        }
        warp_barrier(); // keeps all loads ahead of the first sum
        float total = 0.0F;
        DF_UNROLL
        for (const uint32_t bits : squares) {
            total += f32_from_bits(bits);
        }
        DF_UNROLL
        for (int mask = 1; mask < kTeamLanes; mask *= 2) {
            const float other = shuffle_xor(total, mask);
            total += mask < lanes_ ? other : 0.0F;
        }
        scale_ = rsqrtf(f32_fma(total, job_.inverse_width, job_.norm_eps));
        store_global_if(is_stored_, stored_, scale_);
    }

    // Of the team's split number `index`.
    DF_KERNEL_FN float of_split(int index) const {
        return __shfl_sync(~0U, scale_, static_cast<int>(sources_ >> 4 * index), kTeamLanes);
    }

  private:
    const df_residual_job &job_;
    const char *squares_;
    float *stored_;
    int64_t step_;
    int lanes_, count_, is_stored_;
    uint32_t sources_ = 0; // a lane for each split, in 4 bits
    float scale_;
};

// For the sums of xn.
struct NoScales {
    template <class... Arguments> DF_KERNEL_FN explicit NoScales(const Arguments &.../*unused*/) {}
    static DF_KERNEL_FN void load() {}
    static DF_KERNEL_FN float of_split(int /*index*/) { return 1.0F; }
};

// Where a vec of hidden values starts among the fragments. Its pairs go to adjacent lanes.
DF_KERNEL_FN char *place_in_fragments(Words *fragments, int token, int column) {
    Words *lanes = fragments + offset32(column / tile::kBlock, 32) + offset32(token % 8, 4);
    return reinterpret_cast<char *>(&lanes->word[column / DF_VEC % 2 * 2 + token / 8 % 2]);
}

template <int kType> DF_KERNEL_FN void store_as_fragments(char *place, Vec hidden) {
    DF_UNROLL
    for (float &value : hidden.value) {
        value *= 0.5F;
    }
    const Words pairs = narrow(kType, hidden).part[0];
    DF_UNROLL
    for (int i = 0; i < 4; i++) {
        *reinterpret_cast<uint32_t *>(place + i * sizeof(Words)) = pairs.word[i];
    }
}

// The first of each `teams` teams gets the sum of them all.
DF_KERNEL_FN Vec sum_over_teams(Vec sum, int teams, bool is_first) {
    extern __shared__ Words sums[][kThreads];
    const StoredVec own = narrow(DF_TYPE_F32, sum);
    sums[0][threadIdx.x] = own.part[0];
    sums[1][threadIdx.x] = own.part[1];
    block_barrier();
    DF_NO_UNROLL
    for (int i = 1; is_first && i < teams; i++) {
        const uint32_t other = threadIdx.x + i * kTeamLanes;
        sum = fold_vec(sum, 1.0F, widen(DF_TYPE_F32, {{sums[0][other], sums[1][other]}}));
    }
    return sum;
}

// Block (x, y) takes vecs 16 y to 16 y + 15. Each of its tokens has `teams` teams, which share the
// splits.
template <int kType, class Factors>
__global__ __launch_bounds__(kThreads, kType == DF_TYPE_F32 ? 2 : 4) void hidden_kernel(
    const __grid_constant__ df_residual_job job, const __grid_constant__ Partials partials,
    const df_tensor hidden, const int teams) {
    let_later_kernels_start();
    const int team = static_cast<int>(threadIdx.x / kTeamLanes);
    const int lane = static_cast<int>(threadIdx.x % kTeamLanes);
    const int token =
        static_cast<int>(blockIdx.x * (blockDim.x / kTeamLanes / teams)) + team / teams;
    const int first = team % teams * kTeamSplits;
    const int column = (static_cast<int>(blockIdx.y) * kTeamLanes + lane) * DF_VEC;
    const bool exists = token < job.tokens && column <= partials.inject_column;
    const int splits = kept(exists ? partials.splits - first : 0);
    char *vec =
        kept(df_tensor_at(partials.sums, token, column).data + first * partials.split_bytes);
    char *to = kept(kType == DF_TYPE_F32
                        ? df_tensor_at(hidden, token, column).data
                        : place_in_fragments(hidden_fragments(job, hidden, token), token, column));
    Factors scales(job, partials, token, first);
    wait_after_setup();

    StoredVec vecs[kTeamSplits];
    DF_UNROLL
    for (int i = 0; i < kTeamSplits; i++, vec += partials.split_bytes) {
        vecs[i] = load_vec<true>(known_as<kType>({vec}), splits - i);
    }
    scales.load();
    Vec down = {};
    DF_UNROLL
    for (int i = 0; i < kTeamSplits; i++) {
        const float factor = scales.of_split(i);
        const Vec term = widen(kType, vecs[i]);
        DF_UNROLL
        for (int j = 0; j < DF_VEC; j++) {
            down.value[j] = f32_fma(factor, term.value[j], down.value[j]);
        }
    }
    if (teams > 1) {
        down = sum_over_teams(down, teams, first == 0);
    }
    if (!exists || first > 0) {
        return;
    }
    if (column < job.rank && kType == DF_TYPE_F32) {
        store_vec<true>({to, 0, 0, hidden.type},
                        narrow(hidden.type, activate(down, job.inverse_streams)));
    } else if (column < job.rank) {
        store_as_fragments<kType>(to, activate(down, job.inverse_streams));
    } else if (column == partials.inject_column && job.inject_weight.data) {
        store_next_inject(job, token, down);
    }
}

// By the type of the partial sums.
Kernel kernels[] = {{"residual_hidden_f32", hidden_kernel<DF_TYPE_F32, NoScales>},
                    {"residual_hidden_bf16", hidden_kernel<DF_TYPE_BF16, NoScales>},
                    {"residual_hidden_f16", hidden_kernel<DF_TYPE_F16, NoScales>}};
Kernel scaling_kernel("residual_hidden_streams", hidden_kernel<DF_TYPE_BF16, Scales>);

} // namespace

df_status launch_hidden(const df_context *context, const df_residual_job &job,
                        const Partials &partials, const df_tensor &hidden) {
    // A warp has two teams.
    const int needed = df_ceil_div(partials.splits, kTeamSplits);
    const int tokens = df_max(kTeams / 2 / needed, 1);
    const int teams = needed + tokens * needed % 2;
    const dim3 grid(df_ceil_div(job.tokens, tokens),
                    df_ceil_div(partials.inject_column + DF_VEC, kTeamLanes * DF_VEC));
    const Device &device = current_device();
    const int even_share = df_ceil_div(static_cast<int>(grid.x * grid.y), device.multiprocessors);
    const bool is_crowded =
        uses_pdl(context) && job.tokens * job.rank > sm90::kMostCrowdedHiddenValues;
    const int bytes =
        df_max(kSumsBytes, is_crowded ? device.max_shared_bytes / (even_share + 1) : 0);
    Kernel &kernel = partials.scales ? scaling_kernel : kernels[partials.sums.type];
    return kernel.launch(context, {grid, tokens * teams * kTeamLanes, bytes}, job, partials, hidden,
                         teams);
}

} // namespace df::residual
