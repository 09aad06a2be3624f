// The n-gram layer's first kernel: the residual's write, and each token's gates.
#pragma once

#include "gpu/residual/ngram/columns.h"

namespace df {
namespace residual {

enum { kKeySquares, kQuerySquares, kValueSquares, kProduct, kSums };

// Each warp's part of each sum of each of the block's tokens.
struct NgramShared {
    float sums[DF_NGRAM_GATE_TOKENS * kSums][DF_NORM_MAX_THREADS / 32];
};

struct GateRows {
    StoredVec stream, key, value;
};

struct GateWeights {
    StoredVec key, query;
};

template <class Columns>
DF_KERNEL_FN GateRows fetch_rows(DF_LOCAL const df_ngram_job &job, int token, VecPlace at) {
    return {Columns::fetch(df_stream_at(&job.residual, token, at.stream, at.column), at.count),
            Columns::fetch(df_tensor_at(job.key, token, at.channel), at.count),
            Columns::fetch(df_tensor_at(job.value, token, at.column), at.count)};
}

template <class Columns>
DF_KERNEL_FN GateWeights fetch_gate_weights(DF_LOCAL const df_ngram_job &job, VecPlace at) {
    return {Columns::fetch(df_tensor_at(job.key_norm, 0, at.channel), at.count),
            Columns::fetch(df_tensor_at(job.residual.norm, 0, at.channel), at.count)};
}

DF_KERNEL_FN Vec product_weight(DF_LOCAL const df_ngram_job &job, GateWeights stored) {
    Vec weight = widen(job.key_norm.type, stored.key);
    const Vec query = widen(job.residual.norm.type, stored.query);
    DF_UNROLL
    for (int i = 0; i < DF_VEC; i++) {
        weight.value[i] = ngram_product_weight(&job.residual, weight.value[i], query.value[i]);
    }
    return weight;
}

// Makes the residual's write, if there is one, and returns the stream as stored.
template <class Columns>
DF_KERNEL_FN StoredVec write_stream(DF_LOCAL const df_residual_job *residual, StoredVec stream,
                                    int token, VecPlace at, Place place) {
    place.x = token;
    if (residual->inject.data && check_experts(residual, place)) {
        const uint32_t inject = fetch_column(df_tensor_at(residual->inject, token, 0), at.stream);
        const Vec block = block_vec<Columns, 1>(residual, token, at.column);
        const float gain = residual_gain(residual, widen(inject, residual->inject.type));
        stream = written_vec(residual->r.type, stream, gain, block);
        Columns::store(df_stream_at(residual, token, at.stream, at.column), stream, at.count);
    }
    return stream;
}

// Leaves the warp's parts of the sums of the block's token `number` in shared memory.
DF_KERNEL_FN void share_sums(DF_LOCAL const df_ngram_job &job, GateRows rows, Vec weight,
                             int number, Place place, DF_SHARED NgramShared *shared) {
    const Vec stream = widen(job.residual.r.type, rows.stream);
    const Vec key = widen(job.key.type, rows.key);
    const Vec value = widen(job.value.type, rows.value);
    Vec terms[kSums];
    DF_UNROLL
    for (int i = 0; i < DF_VEC; i++) {
        terms[kKeySquares].value[i] = key.value[i] * key.value[i];
        terms[kQuerySquares].value[i] = stream.value[i] * stream.value[i];
        terms[kValueSquares].value[i] = value.value[i] * value.value[i];
        terms[kProduct].value[i] = ngram_product(key.value[i], stream.value[i], weight.value[i]);
    }
    // Two steps leave each lane with sum number lane % 4, so the four share the other three.
    const int lane = lane_of(place);
    float sum = sum_one_of(sum_one_of(vec_total(terms[0]), vec_total(terms[1]), 1, lane),
                           sum_one_of(vec_total(terms[2]), vec_total(terms[3]), 1, lane), 2, lane);
    DF_UNROLL
    for (int mask = kSums; mask < 32; mask *= 2) {
        sum += shuffle_xor(sum, mask);
    }
    if (lane < kSums) {
        shared->sums[number * kSums + lane][place.index / 32] = sum;
    }
}

// Adds the warps' parts to `total`, which is sum number lane % 4 of the block's token `number`.
DF_KERNEL_FN float add_shared(float total, int number, int threads, int lane,
                              DF_SHARED NgramShared *shared) {
    for (int warp = 0; warp < threads / 32; warp++) {
        total += shared->sums[number * kSums + lane % kSums][warp];
    }
    return total;
}

// By a warp, in which each four lanes have the totals of one token.
DF_KERNEL_FN df_ngram_gate gate_of(DF_LOCAL const df_residual_job *residual, float total,
                                   int lane) {
    const int first = lane - lane % kSums;
    // The product may be negative, and the root of such a number is slow.
    const float scale = residual_scale(residual, lane % kSums == kProduct ? 1.0F : total);
    const float logit = ngram_logit(residual, shuffle_from(total, first + kProduct),
                                    shuffle_from(scale, first + kKeySquares),
                                    shuffle_from(scale, first + kQuerySquares));
    return ngram_gate(residual, vf_sigmoid(logit), shuffle_from(total, first + kValueSquares));
}

// By a warp.
DF_KERNEL_FN bool is_interior(DF_LOCAL const df_ngram_job &job, int token, int lane) {
    const int index = df_sequence_of_row(&job.batch, token);
    if (index >= job.batch.sequences) {
        return false;
    }
    const df_sequence sequence = ngram_sequence(job, index, lane);
    const int position = token - sequence.begin;
    return sequence.slot >= 0 && position >= df_ngram_reach(&job) && position < sequence.length;
}

// A block takes a few tokens of one stream, which share its weights and its barrier.
template <bool kIsTuned>
DF_KERNEL_FN void ngram_gates(DF_LOCAL const df_ngram_job &given, df_ngram_geometry geometry,
                              Place place, DF_SHARED float *memory) {
    using Columns = NgramColumns<kIsTuned>;
    DF_SHARED NgramShared *shared = reinterpret_cast<DF_SHARED NgramShared *>(memory);
    const df_ngram_job job = known<kIsTuned>(given);
    if (item_of(place) >= geometry.items) {
        return;
    }
    const int first = item_of(place) * geometry.tokens;
    const int tokens = df_min(geometry.tokens, job.residual.tokens - first);
    const int lane = lane_of(place);
    const int warp = warp_of(place);
    const int own = df_min(lane / kSums, tokens - 1);
    float total = 0.0F;
    DF_NO_UNROLL
    for (int start = 0; start < job.residual.width; start += geometry.threads * DF_VEC) {
        if (start > 0) {
            block_barrier();
        }
        const VecPlace at = vec_place(job, place.x, start + Adjacent::first_column(place));
        const VecPlace ahead = prefetched_place(job, at, lane);
        if (ahead.count > 0 && lane / kLanesAToken < tokens) {
            const int token = first + lane / kLanesAToken;
            prefetch(df_stream_at(&job.residual, token, ahead.stream, ahead.column).data);
            prefetch(df_tensor_at(job.key, token, ahead.channel).data);
            prefetch(df_tensor_at(job.value, token, ahead.column).data);
            if (job.residual.block.data) {
                prefetch(df_tensor_at(job.residual.block, token, ahead.column).data);
            }
            if (job.residual.shared.data) {
                prefetch(df_tensor_at(job.residual.shared, token, ahead.column).data);
            }
        }
        const Vec weight = product_weight(job, fetch_gate_weights<Columns>(job, at));
        DF_NO_UNROLL
        for (int i = 0; i < tokens; i++) {
            GateRows rows = fetch_rows<Columns>(job, first + i, at);
            rows.stream = write_stream<Columns>(&job.residual, rows.stream, first + i, at, place);
            share_sums(job, rows, weight, i, place, shared);
        }
        block_barrier();
        if (warp == 0) {
            total = add_shared(total, own, geometry.threads, lane, shared);
        }
    }
    if (warp == 0) {
        const df_ngram_gate gate = gate_of(&job.residual, total, lane);
        if (lane == own * kSums) {
            *df_ngram_gate_at(&job, first + own, place.x) = gate;
        }
    }
    const int warps = geometry.threads / 32;
    const bool marks_tokens = place.x == 0 && job.batch.max_length > df_ngram_reach(&job);
    DF_NO_UNROLL
    for (int i = warps - 1 - warp; marks_tokens && i < tokens; i += warps) {
        const bool interior = is_interior(job, first + i, lane);
        if (lane == 0) {
            job.is_interior[first + i] = interior;
        }
    }
}

} // namespace residual

using residual::ngram_gates;

} // namespace df
