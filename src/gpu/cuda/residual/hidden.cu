// The step between the mix's products as a kernel of its own, for more tokens than a window. Its
// time is that of a load, so all of them are in flight together.
#include "gpu/cuda/residual/hidden.cuh"

namespace df::residual {
namespace {

constexpr int kTeamLanes = 16; // each takes a run of one token's row
constexpr int kTeamSplits = 8;
constexpr int kTeams = kMostSplits / kTeamSplits;
constexpr int kThreads = kTeams * kTeamLanes;
static_assert(kTeamLanes * DF_RUN == kMostSplits, "a team has a token's squares, a run a lane");

// The norm's scale for the stream of this lane, which has `count` of its splits' squares.
DF_KERNEL_FN float scale_of_stream(const df_residual_job &job, Run squares, int count, int lanes) {
    float total = 0.0F;
    DF_UNROLL
    for (int i = 0; i < DF_RUN; i++) {
        total += i < count ? squares.value[i] : 0.0F;
    }
    DF_UNROLL
    for (int mask = 1; mask < kTeamLanes; mask *= 2) {
        const float other = shuffle_xor(total, mask);
        total += mask < lanes ? other : 0.0F;
    }
    return rsqrtf(f32_fma(total, job.inverse_width, job.norm_eps));
}

template <int kType>
DF_KERNEL_FN void store_as_fragments(Words *fragments, int token, int column, Run hidden) {
    Words *lanes = fragments + offset32(column / tile::kBlock, 32) + offset32(token % 8, 4);
    DF_UNROLL
    for (float &value : hidden.value) {
        value *= 0.5F;
    }
    const Words pairs = narrow(kType, hidden).part[0];
    DF_UNROLL
    for (int i = 0; i < 4; i++) {
        lanes[i].word[column / DF_RUN % 2 * 2 + token / 8 % 2] = pairs.word[i];
    }
}

// The first of each `teams` teams gets the sum of them all.
DF_KERNEL_FN Run sum_over_teams(Run sum, int teams, bool is_first) {
    __shared__ Words sums[2][kThreads];
    const StoredRun own = narrow(DF_TYPE_F32, sum);
    sums[0][threadIdx.x] = own.part[0];
    sums[1][threadIdx.x] = own.part[1];
    block_barrier();
    for (int i = 1; is_first && i < teams; i++) {
        const uint32_t other = threadIdx.x + i * kTeamLanes;
        sum = fold_run(sum, 1.0F, widen(DF_TYPE_F32, {{sums[0][other], sums[1][other]}}));
    }
    return sum;
}

// Block (x, y) takes lot y of 16 runs. Each of its tokens has `teams` teams, which share the
// splits.
template <int kType>
__global__ __launch_bounds__(kThreads, kType == DF_TYPE_F32 ? 2 : 4) void hidden_kernel(
    const __grid_constant__ df_residual_job job, const __grid_constant__ Partials partials,
    const df_tensor hidden, const int teams) {
    let_later_kernels_start();
    const int team = static_cast<int>(threadIdx.x / kTeamLanes);
    const int lane = static_cast<int>(threadIdx.x % kTeamLanes);
    const int token =
        static_cast<int>(blockIdx.x * (blockDim.x / kTeamLanes / teams)) + team / teams;
    const int first = team % teams * kTeamSplits;
    const int column = (static_cast<int>(blockIdx.y) * kTeamLanes + lane) * DF_RUN;
    const bool exists = token < job.tokens && column <= partials.inject_column;
    const int splits = kept(exists ? partials.splits - first : 0);
    char *run =
        kept(df_tensor_at(partials.sums, token, column).data + first * partials.split_bytes);
    const bool scaled = kType == DF_TYPE_BF16 && partials.squares;
    const int stream_lanes = most_stream_splits(job) / DF_RUN;
    const int own_stream = lane / stream_lanes;
    const bool has_squares = scaled && token < job.tokens && own_stream < job.streams;
    const int own_squares =
        kept(has_squares ? partials.splits_a_stream - lane % stream_lanes * DF_RUN : 0);
    const bool stores_scale = has_squares && blockIdx.y == 0 && first + lane % stream_lanes == 0;
    const int first_square = token * kMostSplits + lane * DF_RUN;
    const df_tensor squares_at = {
        kept(reinterpret_cast<char *>(scaled ? partials.squares + first_square : nullptr))};
    int stream = kept(first % job.streams);
    wait_after_setup();

    const StoredRun squares = load_run<true>(known_as<DF_TYPE_F32>(squares_at), own_squares);
    StoredRun runs[kTeamSplits];
    DF_UNROLL
    for (int i = 0; i < kTeamSplits; i++, run += partials.split_bytes) {
        runs[i] = load_run<true>(known_as<kType>({run}), splits - i);
    }
    const float scale =
        scaled ? scale_of_stream(job, widen(DF_TYPE_F32, squares), own_squares, stream_lanes)
               : 1.0F;
    if (stores_scale) {
        partials.scales[token * job.streams + own_stream] = scale;
    }
    Run down = {};
    DF_UNROLL
    for (const StoredRun &stored : runs) {
        const int source = team % 2 * kTeamLanes + stream * stream_lanes;
        const float factor = kType == DF_TYPE_BF16 ? shuffle_from(scale, source) : 1.0F;
        const Run term = widen(kType, stored);
        DF_UNROLL
        for (int j = 0; j < DF_RUN; j++) {
            down.value[j] = f32_fma(factor, term.value[j], down.value[j]);
        }
        stream = stream + 1 == job.streams ? 0 : stream + 1;
    }
    if (teams > 1) {
        down = sum_over_teams(down, teams, first == 0);
    }
    if (!exists || first > 0) {
        return;
    }
    if (column < job.rank && kType == DF_TYPE_F32) {
        store_run<true>(df_tensor_at(hidden, token, column),
                        narrow(hidden.type, activate(down, job.inverse_streams)));
    } else if (column < job.rank) {
        store_as_fragments<kType>(hidden_fragments(job, hidden, token), token, column,
                                  activate(down, job.inverse_streams));
    } else if (column == partials.inject_column && job.inject_weight.data) {
        store_next_inject(job, token, down);
    }
}

// By the type of the partial sums.
Kernel kernels[] = {{"residual_hidden_f32", hidden_kernel<DF_TYPE_F32>},
                    {"residual_hidden_bf16", hidden_kernel<DF_TYPE_BF16>},
                    {"residual_hidden_f16", hidden_kernel<DF_TYPE_F16>}};

} // namespace

df_status launch_hidden(const df_context *context, const df_residual_job &job,
                        const Partials &partials, const df_tensor &hidden) {
    // A warp has two teams.
    const int needed = df_ceil_div(partials.splits, kTeamSplits);
    const int tokens = df_max(kTeams / 2 / needed, 1);
    const int teams = needed + tokens * needed % 2;
    const dim3 grid(df_ceil_div(job.tokens, tokens),
                    df_ceil_div(partials.inject_column + DF_RUN, kTeamLanes * DF_RUN));
    return kernels[partials.sums.type].launch(context, {grid, tokens * teams * kTeamLanes}, job,
                                              partials, hidden, teams);
}

} // namespace df::residual
