// Hopper's asynchronous matrix products, by a warpgroup: four warps, from a multiple of four. Each
// warp has 16 rows of the sums and of the left operand. The right one is in shared memory.
#pragma once

#include "gpu/cuda/ptx/mma.cuh"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define DF_HAS_WGMMA 1
#elif defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900
#error "Compile for sm_90a, not sm_90: devices of that generation are given the wgmma kernels."
#else
#define DF_HAS_WGMMA 0
#endif

namespace df::tile {

#define DF_SUMS_1(n)                                                                               \
    "+f"(sums[n].pair[0].x), "+f"(sums[n].pair[0].y), "+f"(sums[n].pair[1].x),                     \
        "+f"(sums[n].pair[1].y), "+f"(sums[n].pair[2].x), "+f"(sums[n].pair[2].y),                 \
        "+f"(sums[n].pair[3].x), "+f"(sums[n].pair[3].y)
#define DF_SUMS_4(n) DF_SUMS_1(n), DF_SUMS_1((n) + 1), DF_SUMS_1((n) + 2), DF_SUMS_1((n) + 3)
#define DF_FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define DF_FIRST_16 DF_FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define DF_FIRST_32                                                                                \
    DF_FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, "                                       \
                "%24, %25, %26, %27, %28, %29, %30, %31"
#define DF_FIRST_64                                                                                \
    DF_FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, "    \
                "%47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, " \
                "%63"

#define DF_WGMMA(SHAPE, TYPE, OPERANDS, ACCUMULATE, TRANSPOSED, ...)                               \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " ACCUMULATE ", 0;"                               \
                 "wgmma.mma_async.sync.aligned." SHAPE ".f32." TYPE "." TYPE " " OPERANDS          \
                 ", p, 1, 1, " TRANSPOSED "; }"                                                    \
                 : __VA_ARGS__                                                                     \
                 : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]),                 \
                   "l"(descriptor), "r"(static_cast<int>(accumulate)), "n"(kTransposed))

#define DF_WGMMA_OF_WIDTH(TYPE)                                                                    \
    if constexpr (kBlocks == 1) {                                                                  \
        DF_WGMMA("m64n16k16", TYPE, "{" DF_FIRST_8 "}, {%8, %9, %10, %11}, %12", "%13", "%14",     \
                 DF_SUMS_1(0));                                                                    \
    } else if constexpr (kBlocks == 2) {                                                           \
        DF_WGMMA("m64n32k16", TYPE, "{" DF_FIRST_16 "}, {%16, %17, %18, %19}, %20", "%21", "%22",  \
                 DF_SUMS_1(0), DF_SUMS_1(1));                                                      \
    } else if constexpr (kBlocks == 4) {                                                           \
        DF_WGMMA("m64n64k16", TYPE, "{" DF_FIRST_32 "}, {%32, %33, %34, %35}, %36", "%37", "%38",  \
                 DF_SUMS_4(0));                                                                    \
    } else {                                                                                       \
        DF_WGMMA("m64n128k16", TYPE, "{" DF_FIRST_64 "}, {%64, %65, %66, %67}, %68", "%69", "%70", \
                 DF_SUMS_4(0), DF_SUMS_4(4));                                                      \
    }

// sums (+)= a b^T, for kBlocks blocks of 16 columns.
template <bool kIsBf16, int kBlocks, int kTransposed>
DF_KERNEL_FN void wgmma(Sums *sums, const Fragment &a, uint64_t descriptor, bool accumulate) {
    static_assert(kBlocks == 1 || kBlocks == 2 || kBlocks == 4 || kBlocks == 8);
    if constexpr (kIsBf16) {
        DF_WGMMA_OF_WIDTH("bf16")
    } else {
        DF_WGMMA_OF_WIDTH("f16")
    }
}

#define DF_WGMMA_8(TYPE)                                                                           \
    asm volatile(                                                                                  \
        "wgmma.mma_async.sync.aligned.m64n8k16.f32." TYPE "." TYPE                                 \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, %8, 1, 1, 1, 0;"                                     \
        : "+f"(sums.pair[0].x), "+f"(sums.pair[0].y), "+f"(sums.pair[1].x), "+f"(sums.pair[1].y)   \
        : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "l"(descriptor))

// Adds to the left half of one block.
template <bool kIsBf16>
DF_KERNEL_FN void wgmma_8_columns(Sums &sums, const Fragment &a, uint64_t descriptor) {
    if constexpr (kIsBf16) {
        DF_WGMMA_8("bf16");
    } else {
        DF_WGMMA_8("f16");
    }
}

DF_KERNEL_FN void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DF_KERNEL_FN void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending> DF_KERNEL_FN void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know when a product uses its registers. It moves no access to them past
// these.

DF_KERNEL_FN void pin_registers(Sums &block) {
    Sums *sums = &block;
    asm volatile("" : DF_SUMS_1(0));
}

DF_KERNEL_FN void pin_registers(Fragment &f) {
    asm volatile("" : "+r"(f.word[0]), "+r"(f.word[1]), "+r"(f.word[2]), "+r"(f.word[3]));
}

DF_KERNEL_FN void pin_8_columns(Sums &sums) {
    asm volatile(""
                 : "+f"(sums.pair[0].x), "+f"(sums.pair[0].y), "+f"(sums.pair[1].x),
                   "+f"(sums.pair[1].y));
}

} // namespace df::tile
