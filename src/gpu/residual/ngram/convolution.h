// The n-gram layer's second kernel: the convolution, its sum into the streams, and the histories.
#pragma once

#include "gpu/residual/ngram/columns.h"

namespace df {
namespace residual {

struct StoredConvWeights {
    StoredVec norm, conv[DF_NGRAM_TAPS];
};

struct ConvWeights {
    Vec multiplier, taps[DF_NGRAM_TAPS];
};

template <class Columns>
DF_KERNEL_FN StoredConvWeights fetch_conv_weights(DF_LOCAL const df_ngram_job &job, VecPlace at) {
    StoredConvWeights stored;
    stored.norm = Columns::fetch(df_tensor_at(job.conv_norm, 0, at.channel), at.count);
    DF_UNROLL
    for (int i = 0; i < DF_NGRAM_TAPS; i++) {
        const int first = at.channel * DF_NGRAM_TAPS + i * DF_VEC;
        stored.conv[i] =
            Columns::fetch(df_tensor_at(job.conv, 0, first), at.count * DF_NGRAM_TAPS - i * DF_VEC);
    }
    return stored;
}

DF_KERNEL_FN ConvWeights widen_weights(DF_LOCAL const df_ngram_job &job, StoredConvWeights stored) {
    ConvWeights weights;
    const Vec norm = widen(job.conv_norm.type, stored.norm);
    DF_UNROLL
    for (int part = 0; part < DF_NGRAM_TAPS; part++) {
        const Vec conv = widen(job.conv.type, stored.conv[part]);
        DF_UNROLL
        for (int i = 0; i < DF_VEC; i++) {
            weights.taps[i % DF_NGRAM_TAPS].value[(part * DF_VEC + i) / DF_NGRAM_TAPS] =
                conv.value[i];
        }
    }
    DF_UNROLL
    for (int i = 0; i < DF_VEC; i++) {
        weights.multiplier.value[i] = residual_multiplier(&job.residual, norm.value[i]);
    }
    return weights;
}

DF_KERNEL_FN Vec conv_input(DF_LOCAL const df_ngram_job &job, Vec value, float scale,
                            Vec multiplier) {
    DF_UNROLL
    for (int i = 0; i < DF_VEC; i++) {
        value.value[i] = residual_norm(value.value[i], scale, multiplier.value[i]);
    }
    return widen(job.value.type, narrow(job.value.type, value));
}

DF_KERNEL_FN Vec add_tap(int tap, Vec sum, DF_LOCAL const ConvWeights &weights, Vec x) {
    DF_UNROLL
    for (int i = 0; i < DF_VEC; i++) {
        sum.value[i] = ngram_add_tap(tap, sum.value[i], weights.taps[tap].value[i], x.value[i]);
    }
    return sum;
}

DF_KERNEL_FN StoredVec convolved_stream(int type, StoredVec stream, float gate, Vec value,
                                        Vec taps) {
    Vec vec = widen(type, stream);
    DF_UNROLL
    for (int i = 0; i < DF_VEC; i++) {
        vec.value[i] = ngram_write(vec.value[i], gate, value.value[i], taps.value[i]);
    }
    return narrow(type, vec);
}

// A token's value and gate, or for a negative token a row of the history.
struct Source {
    StoredVec stored;
    df_ngram_gate gate;
    bool is_history;
};

template <class Columns>
DF_KERNEL_FN Source fetch_source(DF_LOCAL const df_ngram_job &job, df_sequence sequence,
                                 int accepted, int token, VecPlace at) {
    Source source = {};
    source.is_history = token < 0;
    df_tensor row = df_tensor_at(job.value, sequence.begin + token, at.column);
    if (source.is_history) {
        row = df_ngram_slot_row(&job, sequence.slot, accepted + df_ngram_reach(&job) + token,
                                at.channel);
    } else {
        source.gate = *df_ngram_gate_at(&job, sequence.begin + token, at.stream);
    }
    source.stored = Columns::fetch(row, source.is_history && sequence.fresh ? 0 : at.count);
    return source;
}

DF_KERNEL_FN Vec input_of(DF_LOCAL const df_ngram_job &job, Source source, Vec multiplier) {
    const Vec vec =
        widen(source.is_history ? job.histories.rows.type : job.value.type, source.stored);
    if (source.is_history) {
        return vec;
    }
    return conv_input(job, vec, source.gate.scale, multiplier);
}

// The tokens of a sequence that read its history, and then all that it writes to slots, a row
// a warp. Only this block touches these columns of those slots.
template <class Columns>
DF_KERNEL_FN void convolve_start(DF_LOCAL const df_ngram_job &job, int index, VecPlace at,
                                 int warps, Place place) {
    const StoredConvWeights stored = fetch_conv_weights<Columns>(job, at);
    const df_sequence sequence = ngram_sequence(job, index, lane_of(place));
    if (sequence.fault != 0 && place.index == 0) {
        *job.residual.fault = sequence.fault;
    }
    if (sequence.slot < 0) {
        return;
    }
    const int reach = df_ngram_reach(&job);
    const int warp = warp_of(place);
    const int accepted = df_ngram_accepted(&job, index);
    const ConvWeights weights = widen_weights(job, stored);
    DF_NO_UNROLL
    for (int token = warp; token < df_min(reach, sequence.length); token += warps) {
        const df_tensor stream =
            df_stream_at(&job.residual, sequence.begin + token, at.stream, at.column);
        const StoredVec before = Columns::fetch(stream, at.count);
        Source sources[DF_NGRAM_TAPS];
        DF_UNROLL
        for (int tap = 0; tap < DF_NGRAM_TAPS; tap++) {
            sources[tap] = fetch_source<Columns>(job, sequence, accepted,
                                                 token - reach + tap * job.dilation, at);
        }
        Vec taps = {};
        DF_UNROLL
        for (int tap = 0; tap < DF_NGRAM_TAPS; tap++) {
            taps = add_tap(tap, taps, weights, input_of(job, sources[tap], weights.multiplier));
        }
        const Source own = sources[DF_NGRAM_TAPS - 1];
        Columns::store(stream,
                       convolved_stream(stream.type, before, own.gate.gate,
                                        widen(job.value.type, own.stored), taps),
                       at.count);
    }
    DF_NO_UNROLL
    for (int i = sequence.first_checkpoint; i <= sequence.end_checkpoint; i++) {
        const df_stop stop = df_stop_at(&job.batch, sequence, i);
        const int rows =
            i < sequence.end_checkpoint ? reach : df_ngram_written_rows(&job, sequence);
        DF_NO_UNROLL
        for (int first = 0; first < rows; first += warps) {
            const int row = df_min(first + warp, rows - 1);
            const Vec input = input_of(
                job, fetch_source<Columns>(job, sequence, accepted, stop.tokens - reach + row, at),
                weights.multiplier);
            block_barrier(); // Other warps read the row that this one overwrites.
            Columns::store_strided(df_ngram_slot_row(&job, stop.slot, row, at.channel), input,
                                   first + warp < rows ? at.count : 0);
        }
    }
}

// Zeros for a token outside the batch.
template <class Columns>
DF_KERNEL_FN StoredVec fetch_value(DF_LOCAL const df_ngram_job &job, int token, VecPlace at) {
    return Columns::fetch(df_tensor_at(job.value, token, at.column),
                          uint32_t(token) < uint32_t(job.residual.tokens) ? at.count : 0);
}

// The sums of the tokens to come: number i has taps 0 to i.
struct OpenSums {
    Vec sums[DF_NGRAM_TAPS - 1];

    // Takes a token's input as a tap of each, and gives that token's whole sum.
    DF_KERNEL_FN Vec advance(DF_LOCAL const ConvWeights &weights, Vec x) DF_LOCAL {
        const Vec whole = add_tap(DF_NGRAM_TAPS - 1, sums[DF_NGRAM_TAPS - 2], weights, x);
        DF_UNROLL
        for (int tap = DF_NGRAM_TAPS - 2; tap >= 0; tap--) {
            sums[tap] = add_tap(tap, sums[df_max(tap - 1, 0)], weights, x);
        }
        return whole;
    }
};

// The interior ones among `length` tokens first, first + dilation, ..., by a warp. Each token's
// input is a tap of the next three, so it is made once.
template <class Columns>
DF_KERNEL_FN void convolve_chain(DF_LOCAL const df_ngram_job &job, int first, int length,
                                 VecPlace at, int lane) {
    constexpr int kEarlier = DF_NGRAM_TAPS - 1;
    length = df_min(length, df_ceil_div(df_max(job.residual.tokens - first, 0), job.dilation));
    // Lane i holds what is known of token number i, counted from the first one's oldest tap.
    const int oldest = first - df_ngram_reach(&job);
    const int own = oldest + lane * job.dilation;
    df_ngram_gate gate = {0.0F, 0.0F};
    uint32_t interior = 0;
    if (length > 0 && lane < kEarlier + length && own >= 0) {
        gate = *df_ngram_gate_at(&job, own, at.stream);
        interior = lane >= kEarlier ? job.is_interior[own] : 0;
    }
    const StoredConvWeights stored = fetch_conv_weights<Columns>(job, at);
    StoredVec earlier[kEarlier];
    DF_UNROLL
    for (int i = 0; i < kEarlier; i++) {
        earlier[i] = fetch_value<Columns>(job, oldest + i * job.dilation, at);
    }
    StoredVec next_value = fetch_value<Columns>(job, first, at);
    const VecPlace ahead = prefetched_place(job, at, lane);
    DF_NO_UNROLL
    for (int i = lane / kLanesAToken; i < length && ahead.count > 0; i += kPrefetchedTokens) {
        const int token = first + i * job.dilation;
        prefetch(df_stream_at(&job.residual, token, ahead.stream, ahead.column).data);
        prefetch(df_tensor_at(job.value, token, ahead.column).data);
    }
    if (warp_max(interior) == 0) {
        return;
    }

    const ConvWeights weights = widen_weights(job, stored);
    OpenSums open = {};
    DF_UNROLL
    for (int i = 0; i < kEarlier; i++) {
        open.advance(weights, conv_input(job, widen(job.value.type, earlier[i]),
                                         shuffle_from(gate.scale, i), weights.multiplier));
    }
    df_tensor stream = df_stream_at(&job.residual, first, at.stream, at.column);
    df_tensor values = df_tensor_at(job.value, first, at.column);
    StoredVec next_stream = Columns::fetch(stream, at.count);
    DF_NO_UNROLL
    for (int i = kEarlier; i < kEarlier + length; i++) {
        const int count = shuffle_bits(interior, i) ? at.count : 0;
        const StoredVec before = next_stream;
        next_stream = Columns::fetch(df_tensor_at(stream, job.dilation, 0),
                                     i + 1 < kEarlier + length ? at.count : 0);
        const Vec value = widen(job.value.type, next_value);
        values = df_tensor_at(values, job.dilation, 0);
        next_value = Columns::fetch(values, i + 1 < kEarlier + length ? at.count : 0);
        const Vec taps = open.advance(
            weights, conv_input(job, value, shuffle_from(gate.scale, i), weights.multiplier));
        Columns::store(
            stream, convolved_stream(stream.type, before, shuffle_from(gate.gate, i), value, taps),
            count);
        stream = df_tensor_at(stream, job.dilation, 0);
    }
}

template <bool kIsTuned>
DF_KERNEL_FN void ngram_convolution(DF_LOCAL const df_ngram_job &given, df_ngram_geometry geometry,
                                    Place place) {
    using Columns = NgramColumns<kIsTuned>;
    df_ngram_job job = known<kIsTuned>(given);
    job.dilation = kIsTuned ? DF_NGRAM_TUNED_DILATION : job.dilation;
    const int item = item_of(place);
    const int warps = geometry.threads / 32;
    // Neighbouring blocks have the same columns of `value`.
    const VecPlace at =
        vec_place(job, place.x % job.residual.streams,
                  place.x / job.residual.streams * DF_SUM_COLUMNS + lane_of(place) * DF_VEC);
    if (item < job.batch.sequences) {
        convolve_start<Columns>(job, item, at, warps, place);
    } else if (item < geometry.items) {
        // The last tokens come first, since the gates' kernel has left their streams in L2.
        const int tile = geometry.items - 1 - item;
        const int chain = tile * warps + warp_of(place);
        const int first = (chain - chain % job.dilation) * geometry.tokens + chain % job.dilation;
        convolve_chain<Columns>(job, first, geometry.tokens, at, lane_of(place));
    }
}

} // namespace residual

using residual::ngram_convolution;

} // namespace df
