// deltafold.metal, as the build wrote it, compiled as C++14.
#include <utility>

#include "deltafold.metal"

namespace emulator {
namespace {

template <class Function> struct Signature;

// Like Metal, gives each pointer the next buffer. The last two parameters are positions.
template <class... Parameters> struct Signature<void(const int64_t *, Parameters...)> {
    enum { kBuffers = sizeof...(Parameters) - 2 };

    template <std::size_t... I>
    static void call(void (*function)(const int64_t *, Parameters...), const Invocation &invocation,
                     uint32_t index, std::index_sequence<I...> /*buffers*/) {
        const uint3 group = {invocation.group[0], invocation.group[1], invocation.group[2]};
        function(invocation.words,
                 static_cast<char *>(const_cast<void *>(invocation.buffers[I]))..., group, index);
    }
};

template <class Function, Function *function>
void run(const Invocation &invocation, uint32_t index) {
    Signature<Function>::call(function, invocation, index,
                              std::make_index_sequence<Signature<Function>::kBuffers>());
}

} // namespace

#define DESCRIBE(name, family, variant, most_threads, ...)                                         \
    {#name, most_threads, Signature<decltype(name)>::kBuffers, sizeof(df_##family##_arguments),    \
     run<decltype(name), name>},
const Kernel kernels[] = {DF_METAL_KERNELS(DESCRIBE){}};

} // namespace emulator
