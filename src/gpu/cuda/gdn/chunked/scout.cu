// Scouts shorten the chain of one long prompt on few heads, and change no bit.
//
// The prompt's piece is cut into spans. A scout takes 64 rows of a head's state through them with
// no outputs, which takes less time, and leaves the state before each span in the
// workspace. The scan takes the spans as pieces, on many multiprocessors at once.
//
//     Warps   Role        Waits for                       Then arrives at
//     4       Scout       stage_is_full, has_values       tile_is_free, stage_is_free, has_span
//     8       Values      tile_is_free                    has_values
//     1       Loader      prepare's flag, stage_is_free   stage_is_full (by TMA)
//     1       Reporter    has_span                        the scan's flag
#include "gpu/cuda/gdn/chunked/kernels.cuh"

#include "gpu/cuda/gdn/chunked/loader.cuh"
#include "gpu/cuda/gdn/chunked/scan_warp.cuh"
#include "gpu/cuda/gdn/chunked/values.cuh"

namespace df::chunked {

// Chunks follow each other so fast that all inputs must be asked for four ahead.
struct Scouting {
    using Engine = WarpgroupEngine;
    static constexpr bool kHasSpans = false;
    static constexpr bool kPerChannel = false;
    static constexpr int kColumns = kScoutColumns;
    static constexpr int kWidth = kHopperRows;
    static constexpr int kScanWarps = kWidth / kBlock;
    static constexpr int kValueCrews = 2; // one would not keep up
    // Two of the last four only give up their registers.
    static constexpr int kWarps = kScanWarps + kValueCrews * kValueWarps + 4;
    static constexpr int kScanRegisters = 232;
    static constexpr int kValueRegisters = 120;
    static constexpr int kLoaderRegisters = 40;
    static constexpr int kRoundedBlocks = kColumns / kBlock;
    static constexpr int kStagedRows = kChunk; // K without Q
    static constexpr int kStages = 5;
    static constexpr int kTiles = 4;
    static constexpr int kValueBuffers = 2;
};

template <> struct Pipeline<Scouting> {
    static constexpr int kRawBuffers =
        Scouting::kValueCrews * kValueWarps * Scouting::kValueBuffers;

    struct alignas(kPanelAlignment) Stage {
        char keys[Scouting::kColumns / kPanelColumns][kChunk * kPanelRowBytes];
    };

    Stage stages[Scouting::kStages];
    UpdateRecord records[Scouting::kStages];
    TokenTile<Scouting::kWidth> tiles[Scouting::kTiles];
    alignas(16) Packed raw[kRawBuffers][kRawRows][32];
    SpoiledRows spoiled_rows;
    Piece piece; // all spans but the last
    int spans;

    Mbarrier stage_is_full[Scouting::kStages], stage_is_free[Scouting::kStages];
    Mbarrier has_values[Scouting::kTiles], tile_is_free[Scouting::kTiles];
    Mbarrier has_span[kMaxSpans];

    // By a warp.
    DF_KERNEL_FN void init_barriers() {
        constexpr int kScanThreads = 32 * Scouting::kScanWarps;
        const int lane = lane_index();
        if (lane < Scouting::kStages) {
            stage_is_full[lane].init(1);
            stage_is_free[lane].init(kScanThreads);
        }
        if (lane < Scouting::kTiles) {
            has_values[lane].init(32 * kValueWarps);
            tile_is_free[lane].init(kScanThreads);
        }
        if (lane < kMaxSpans) {
            has_span[lane].init(kScanThreads);
        }
        publish_barriers();
    }
};

namespace {

using ScoutBlock = ScanBlock<Scouting>;

template <class Element> class Scout : ScanWarp<Element, Scouting> {
    using Base = ScanWarp<Element, Scouting>;

  public:
    using Base::Base;

    DF_KERNEL_FN void run(const Task &task) {
        Base::load_state(task.piece, task.head);
        const int chunks = task.chunks();
        const int spans = warp_uniform(pipeline_.spans);
        // The first span starts from a copy too, since a later one may write the slot before then.
        leave_state(task.head, 1);
        Base::wait_for_chunk(0); // the first span overwrites the history, which has now been read
        pipeline_.has_span[0].arrive();
        DF_NO_UNROLL
        for (int span = 1; span < spans; span++) {
            int left =
                chunks + chunks_in_last(1) - chunks_in_last(spans - span) - static_cast<int>(turn_);
            Base::wait_for_chunk(turn_);
            DF_NO_UNROLL
            do {
                step(--left > 0);
            } while (left > 0);
            // Each crew of value warps knows only of its own bad tokens.
            DF_NO_UNROLL
            for (int turn = df_max(static_cast<int>(turn_) - Scouting::kValueCrews, 0);
                 turn < static_cast<int>(turn_); turn++) {
                Base::spoil_state_if_bad(turn, 0);
            }
            leave_state(task.head, span + 1);
            pipeline_.has_span[span].arrive();
        }
    }

  private:
    using Base::job, Base::segment, Base::pipeline_, Base::state_, Base::turn_;
    using Engine = Scouting::Engine;

    DF_KERNEL_FN void leave_state(int head, int span) {
        state_.store(job, carry_view(job, span_states(job, segment, span), head));
    }

    // With `goes_on`, it also waits for the next chunk.
    DF_KERNEL_FN void step(bool goes_on) {
        ByToken reads = {};
        ByToken updates = {};
        Residuals residuals;
        const Inputs inputs = Base::load_inputs();
        const Factors weights = Base::factors(Base::record().to_end);
        end_turn(pipeline_.tile_is_free, turn_);
        Base::template read_state<false>(reads, reads);
        Base::make_residuals(residuals, reads, inputs);
        Base::start_updates(updates, residuals);
        Base::template decay_state<false>(kChunk);
        Engine::finish(updates);
        Base::template start_writing<false>(updates, weights);
        if (goes_on) {
            Base::wait_for_chunk(turn_ + 1);
        }
        Engine::finish(state_.block);
        end_turn(pipeline_.stage_is_free, turn_);
        turn_++;
    }
};

template <class Element>
DF_KERNEL_FN void run_values(const ScoutBlock &block, const Task &task, int warp) {
    const int crew = warp / kValueWarps;
    if (crew < task.chunks()) {
        Values<Element, Scouting> values(block, warp % kValueWarps, crew);
        values.start(task);
        DF_NO_UNROLL
        for (int left = task.chunks() - crew; left > 0; left -= Scouting::kValueCrews) {
            values.give_chunk(task);
        }
    }
}

DF_KERNEL_FN void run_loader(const ScoutBlock &block, const Task &task) {
    const Segment &segment = block.segment;
    Pipeline<Scouting> &pipeline = block.pipeline;
    int item = team_of<false>(block.job, task.head);
    const HeadRecord *head = segment.heads + task.head;
    ReadyFlags flags;
    flags.start(task.piece);
    DF_NO_UNROLL
    for (int turn = 0; turn < task.chunks(); turn++) {
        auto &stage = pipeline.stages[turn % Scouting::kStages];
        Mbarrier &is_full = pipeline.stage_is_full[turn % Scouting::kStages];
        const char *keys = segment.key_record<Scouting::kColumns>(item).panels;
        flags.wait_for_next(segment, item);
        wait_until_free(pipeline.stage_is_free, turn);
        if (is_elected()) {
            is_full.arrive_expecting(sizeof(stage.keys) + sizeof(UpdateRecord));
            DF_UNROLL
            for (int panel = 0; panel < Scouting::kColumns / kPanelColumns; panel++) {
                start_bulk_load(stage.keys[panel],
                                keys + panel_offset<kKeyRows>(0, kPanelColumns * panel),
                                sizeof(stage.keys[0]), &is_full);
            }
            start_bulk_load(&pipeline.records[turn % Scouting::kStages],
                            static_cast<const UpdateRecord *>(head), sizeof(UpdateRecord),
                            &is_full);
        }
        item += segment.teams;
        head += block.job.value_heads;
    }
}

// The fence would hold up the scout's own warps.
DF_KERNEL_FN void run_reporter(const ScoutBlock &block) {
    DF_NO_UNROLL
    for (int span = 0; span < block.pipeline.spans; span++) {
        block.pipeline.has_span[span].wait(0);
        if (lane_index() == 0) {
            fence_device();
            set_flag(block.segment.scouted_spans + blockIdx.x, span + 1);
        }
    }
}

// Prepare has listed the spans, and may still be running.
DF_KERNEL_FN void find_piece(const ScoutBlock &block) {
    const Segment &segment = block.segment;
    forget_cached_lines(segment);
    const int spans = peek(&segment.schedule->pieces);
    Piece piece = *segment.pieces;
    const bool has_work = spans > 1 && piece.sequence.slot >= 0;
    piece.chunks = static_cast<int16_t>(has_work ? segment.pieces[spans - 1].first_record : 0);
    block.pipeline.piece = piece;
    block.pipeline.spans = has_work ? spans : 0;
}

template <class Element>
__global__ void __launch_bounds__(32 * Scouting::kWarps, 1)
    scout(const __grid_constant__ df_job job, const __grid_constant__ Segment segment) {
    if constexpr (DF_HAS_WGMMA) {
        constexpr int kLoaderWarp = Scouting::kScanWarps + Scouting::kValueCrews * kValueWarps;
        const int index = warp_uniform(static_cast<int>(blockIdx.x));
        const int warp = warp_uniform(static_cast<int>(threadIdx.x / 32)) & (Scouting::kWarps - 1);
        const ScoutBlock block = {job, segment, shared_memory<Pipeline<Scouting>>(),
                                  index / segment.parts, index % segment.parts};
        if (warp == 0) {
            block.pipeline.init_barriers();
        } else if (threadIdx.x == 32) {
            find_piece(block);
        } else if (threadIdx.x == 64) {
            segment.scouted_spans[index] = 0;
            fence_device();
        }
        block_barrier();
        let_later_kernels_start();

        const Task task = {block.pipeline.piece, block.cluster, 0};
        if (warp < Scouting::kScanWarps) {
            grow_registers<Scouting::kScanRegisters>();
            if (task.chunks() > 0) {
                Scout<Element>(block, warp).run(task);
            }
        } else if (warp < kLoaderWarp) {
            shrink_registers<Scouting::kValueRegisters>();
            run_values<Element>(block, task, warp - Scouting::kScanWarps);
        } else {
            shrink_registers<Scouting::kLoaderRegisters>();
            if (warp == kLoaderWarp) {
                run_loader(block, task);
            } else if (warp == kLoaderWarp + 1) {
                run_reporter(block);
            }
        }
        // The next kernel takes this one's end for the end of all before it.
        if (index == 0) {
            pdl_wait();
        }
    }
}

static_assert(sizeof(Pipeline<Scouting>) <= kHopperSharedBytes);

TypedKernels kernels = {{"chunked_scout_bf16", scout<Bf16>, sizeof(Pipeline<Scouting>)},
                        {"chunked_scout_f16", scout<F16>, sizeof(Pipeline<Scouting>)}};

} // namespace

df_status launch_scouts(const df_context *context, const df_job &job, const Segment &segment) {
    Kernel &kernel = kernels.of(job);
    // As clusters, they leave whole clusters free for the scan.
    return kernel.launch(context,
                         {dim3(job.value_heads * segment.parts), 32 * Scouting::kWarps,
                          kernel.typical_shared_bytes(), segment.parts},
                         job, segment);
}

} // namespace df::chunked
