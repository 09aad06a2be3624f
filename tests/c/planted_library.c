/* The library with one planted change, for `deltafold ab` to find. What it does not define comes
 * from the real library, which it links. */
#include "deltafold.h"

#include <dlfcn.h>

enum { ONE_ULP, REFUSAL, SLOWDOWN, OTHER_ABI };
enum { PLANTED_TOKENS = 3, PLANTED_INDEX = 5, CALLS_A_REPEAT = 18 };

#ifndef PLANT
#define PLANT ONE_ULP
#endif

typedef df_status Gdn(const df_context *context, const df_gdn_args *args);

static const int plant = PLANT;
static Gdn *real_gdn;

__attribute__((constructor)) static void find_real_gdn(void) {
    /* Calling into the real library also keeps the linker from dropping it. */
    real_gdn = df_version() ? (Gdn *)dlsym(RTLD_NEXT, "df_gdn") : NULL;
}

int32_t df_abi_version(void) { return DF_ABI_VERSION + (plant == OTHER_ABI); }

df_status df_gdn(const df_context *context, const df_gdn_args *args) {
    static int32_t verifies;
    if (plant == REFUSAL && args->batch.tokens == PLANTED_TOKENS) {
        return real_gdn(context, NULL);
    }
    if (plant == SLOWDOWN && args->batch.commit == DF_COMMIT_NONE &&
        ++verifies % CALLS_A_REPEAT == 0) {
        real_gdn(context, args);
    }
    const df_status status = real_gdn(context, args);
    if (plant == ONE_ULP && args->batch.tokens == PLANTED_TOKENS) {
        const ptrdiff_t halves = args->io.y.dtype == DF_F32 ? 2 : 1;
        ((uint16_t *)args->io.y.data)[PLANTED_INDEX * halves] ^= 1; /* so only for host memory */
    }
    return status;
}
