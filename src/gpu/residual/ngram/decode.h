// The whole n-gram layer in one kernel, for one token a sequence.
#pragma once

#include "gpu/residual/ngram/convolution.h"
#include "gpu/residual/ngram/gates.h"

namespace df {
namespace residual {

// A thread has one vec, and its columns of the history. All loads start before the one barrier.
DF_KERNEL_FN void ngram_decode(DF_LOCAL const df_ngram_job &given, df_ngram_geometry geometry,
                               Place place, DF_SHARED float *memory) {
    DF_SHARED NgramShared *shared = reinterpret_cast<DF_SHARED NgramShared *>(memory);
    df_ngram_job job = known<true>(given);
    using Columns = NgramColumns<true>;
    const int token = item_of(place);
    if (token >= geometry.items) {
        return;
    }
    const int lane = lane_of(place);
    const VecPlace at = vec_place(job, place.x, Adjacent::first_column(place));
    GateRows rows = fetch_rows<Columns>(job, token, at);
    const GateWeights gate_weights = fetch_gate_weights<Columns>(job, at);
    const StoredConvWeights stored = fetch_conv_weights<Columns>(job, at);
    const df_sequence sequence = checked_sequence(job.batch, token, lane);
    const int count = sequence.slot < 0 ? 0 : at.count;
    StoredVec history[DF_NGRAM_TUNED_REACH];
    DF_UNROLL
    for (int row = 0; row < DF_NGRAM_TUNED_REACH; row++) {
        history[row] = Columns::fetch(df_ngram_slot_row(&job, sequence.slot, row, at.channel),
                                      sequence.fresh ? 0 : count);
    }
    rows.stream = write_stream<Columns>(&job.residual, rows.stream, token, at, place);
    share_sums(job, rows, product_weight(job, gate_weights), 0, place, shared);
    // A sequence that writes without a commit is fresh, so all its rows get zeros.
    const int moved = df_ngram_written_rows(&job, sequence) > 0 ? count : 0;
    DF_UNROLL
    for (int row = 1; row < DF_NGRAM_TUNED_REACH; row++) {
        Columns::store(df_ngram_slot_row(&job, sequence.slot, row - 1, at.channel), history[row],
                       moved);
    }
    if (sequence.fault != 0 && place.index == 0) {
        *job.residual.fault = sequence.fault;
    }
    block_barrier();

    const df_ngram_gate gate =
        gate_of(&job.residual, add_shared(0.0F, 0, geometry.threads, lane, shared), lane);
    const ConvWeights weights = widen_weights(job, stored);
    const Vec value = widen(DF_TYPE_BF16, rows.value);
    const Vec x = conv_input(job, value, gate.scale, weights.multiplier);
    Vec taps = {};
    DF_UNROLL
    for (int tap = 0; tap < DF_NGRAM_TAPS - 1; tap++) {
        taps = add_tap(tap, taps, weights,
                       widen(DF_TYPE_BF16, history[offset32(tap, DF_NGRAM_TUNED_DILATION)]));
    }
    taps = add_tap(DF_NGRAM_TAPS - 1, taps, weights, x);
    Columns::store(df_stream_at(&job.residual, token, at.stream, at.column),
                   convolved_stream(DF_TYPE_BF16, rows.stream, gate.gate, value, taps), count);
    StoredVec newest = {};
    if (sequence.commit > 0) {
        newest = narrow(DF_TYPE_BF16, x);
    }
    Columns::store(df_ngram_slot_row(&job, sequence.slot, DF_NGRAM_TUNED_REACH - 1, at.channel),
                   newest, moved);
}

} // namespace residual

using residual::ngram_decode;

} // namespace df
