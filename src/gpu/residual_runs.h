// A thread's run of 8 columns, as stored and as f32. Include a prefix header first.
//
// Loading and converting are separate steps, so that a thread can have many loads in flight even
// when it learns their types at run time.
#pragma once

#include "gpu/elements.h"
#include "gpu/residual_geometry.h"

namespace df {
namespace residual {

struct alignas(16) Words {
    uint32_t word[4];
};

// 16-bit types fill only the first part.
struct StoredRun {
    Words part[2];
};

struct Run {
    float value[DF_RUN];
};

DF_KERNEL_FN bool is_aligned_run(df_tensor at, int count) {
    return count >= DF_RUN && at.column_bytes == df_type_bytes(at.type) &&
           reinterpret_cast<uint64_t>(at.data) % sizeof(Words) == 0;
}

// Of the run at `at`, `count` columns exist; the others read as zero. With kAligned the run is
// aligned, and all of it exists or none.
template <bool kAligned> DF_KERNEL_FN StoredRun load_run(df_tensor at, int count = DF_RUN) {
    StoredRun run = {};
    if (kAligned ? count > 0 : is_aligned_run(at, count)) {
        DF_GLOBAL const Words *words = reinterpret_cast<DF_GLOBAL const Words *>(at.data);
        run.part[0] = words[0];
        if (at.type == DF_TYPE_F32) {
            run.part[1] = words[1];
        }
    } else if (!kAligned) {
        DF_UNROLL
        for (int i = 0; i < DF_RUN; i++, at.data += at.column_bytes) {
            if (i < count && at.type == DF_TYPE_F32) {
                run.part[i / 4].word[i % 4] =
                    *reinterpret_cast<DF_GLOBAL const uint32_t *>(at.data);
            } else if (i < count) {
                const uint32_t bits = *reinterpret_cast<DF_GLOBAL const uint16_t *>(at.data);
                run.part[0].word[i / 2] |= bits << (16 * (i % 2));
            }
        }
    }
    return run;
}

template <bool kAligned>
DF_KERNEL_FN void store_run(df_tensor at, StoredRun run, int count = DF_RUN) {
    if (kAligned ? count > 0 : is_aligned_run(at, count)) {
        DF_GLOBAL Words *words = reinterpret_cast<DF_GLOBAL Words *>(at.data);
        words[0] = run.part[0];
        if (at.type == DF_TYPE_F32) {
            words[1] = run.part[1];
        }
    } else if (!kAligned) {
        DF_UNROLL
        for (int i = 0; i < DF_RUN; i++) {
            if (i < count && at.type == DF_TYPE_F32) {
                reinterpret_cast<DF_GLOBAL uint32_t *>(at.data)[i] = run.part[i / 4].word[i % 4];
            } else if (i < count) {
                reinterpret_cast<DF_GLOBAL uint16_t *>(at.data)[i] =
                    uint16_t(run.part[0].word[i / 2] >> (16 * (i % 2)));
            }
        }
    }
}

// The 16 bytes that start `columns` 16-bit columns, 1 to 7, into the run of the lane before.
DF_KERNEL_FN Words straddling_words(Words own, int columns, int lane) {
    uint32_t both[8];
    DF_UNROLL
    for (int i = 0; i < 4; i++) {
        both[i] = f32_bits(shuffle_from(f32_from_bits(own.word[i]), (lane + 31) % 32));
        both[4 + i] = own.word[i];
    }
    DF_UNROLL
    for (int step = 2; step > 0; step--) {
        DF_UNROLL
        for (int i = 0; i + step < 8; i++) {
            both[i] = (columns & 2 * step) != 0 ? both[i + step] : both[i];
        }
    }
    Words words;
    DF_UNROLL
    for (int i = 0; i < 4; i++) {
        words.word[i] = columns % 2 != 0 ? both[i] >> 16 | both[i + 1] << 16 : both[i];
    }
    return words;
}

// By a whole warp, whose lanes have consecutive runs. A store of part of a sector costs as much as
// a whole one, so misaligned 16-bit runs are regrouped into aligned pieces.
template <bool kAligned>
DF_KERNEL_FN void store_runs(df_tensor at, StoredRun run, int count, int lane) {
    const int past = int(reinterpret_cast<uint64_t>(at.data) % sizeof(Words)) / 2;
    if (kAligned || at.type == DF_TYPE_F32 || past == 0) {
        store_run<kAligned>(at, run, count);
        return;
    }
    const int before = DF_RUN - past; // of the lane's columns, those before an aligned address
    const Words words = straddling_words(run.part[0], before, lane);
    const bool stores_piece = lane > 0 && count >= DF_RUN;
    const bool next_stores_piece = lane < 31 && count >= 2 * DF_RUN;
    if (stores_piece) {
        *reinterpret_cast<DF_GLOBAL Words *>(at.data - offset32(past, 2)) = words;
    }
    DF_UNROLL
    for (int i = 0; i < DF_RUN; i++) {
        store_bits_if(i < count && !(i < before ? stores_piece : next_stores_piece),
                      at.data + offset32(i, 2), 2, run.part[0].word[i / 2] >> (16 * (i % 2)));
    }
}

DF_KERNEL_FN Run widen(int type, StoredRun stored) {
    Run run;
    if (type == DF_TYPE_BF16) {
        DF_UNROLL
        for (int i = 0; i < DF_RUN; i++) {
            const uint32_t pair = stored.part[0].word[i / 2];
            run.value[i] = f32_from_bits(i % 2 ? pair & 0xFFFF0000U : pair << 16);
        }
    } else if (type == DF_TYPE_F16) {
        DF_UNROLL
        for (int i = 0; i < DF_RUN; i++) {
            run.value[i] = f32_from_f16(uint16_t(stored.part[0].word[i / 2] >> (16 * (i % 2))));
        }
    } else {
        DF_UNROLL
        for (int i = 0; i < DF_RUN; i++) {
            run.value[i] = f32_from_bits(stored.part[i / 4].word[i % 4]);
        }
    }
    return run;
}

DF_KERNEL_FN StoredRun narrow(int type, Run run) {
    StoredRun stored = {};
    if (type == DF_TYPE_BF16) {
        DF_UNROLL
        for (int i = 0; i < DF_RUN; i += 2) {
            stored.part[0].word[i / 2] = bf16_pair_from_f32(run.value[i], run.value[i + 1]);
        }
    } else if (type == DF_TYPE_F16) {
        DF_UNROLL
        for (int i = 0; i < DF_RUN; i += 2) {
            stored.part[0].word[i / 2] = f16_pair_from_f32(run.value[i], run.value[i + 1]);
        }
    } else {
        DF_UNROLL
        for (int i = 0; i < DF_RUN; i++) {
            stored.part[i / 4].word[i % 4] = f32_bits(run.value[i]);
        }
    }
    return stored;
}

using df::narrow;
using df::widen;

// `tensor` with its type and packing known to the compiler.
template <int kType> DF_KERNEL_FN df_tensor known_as(df_tensor tensor) {
    tensor.type = kType;
    tensor.column_bytes = df_type_bytes(kType);
    return tensor;
}

} // namespace residual
} // namespace df
