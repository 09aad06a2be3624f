// The window kernel of compact pages.
#include "gpu/cuda/gdn/kernels.cuh"

#include "gpu/gdn/compact/window.h"
#include "gpu/gdn/form.h"

namespace df {
namespace {

constexpr int kTuned = DF_FORM_BF16 | DF_FORM_PAGED;
constexpr int kTunedKda = kTuned | DF_FORM_PER_CHANNEL;

constexpr int blocks_that_fit(int columns, int form) {
    return form == kTuned || form == kTunedKda ? 3 : columns == 128 ? 2 : 1;
}

// A tuned kernel has its format and its tokens at once as constants too.
template <int COLUMNS, int FORM, int FORMAT, int TOKENS>
__global__ __launch_bounds__(DF_PAGE_THREADS, blocks_that_fit(COLUMNS, FORM)) void compact(
    const __grid_constant__ df_job given_job,
    const __grid_constant__ df_compact_geometry given_geometry) {
    df_job job = job_in_form<FORM>(given_job);
    df_compact_geometry geometry = given_geometry;
    job.pages.journals = job.has_pre = job.has_post = true;
    job.pages.format = !is_any_form(FORM)                   ? FORMAT
                       : job.pages.format == DF_STORES_INT8 ? DF_STORES_INT8
                                                            : DF_STORES_INT16;
    geometry.window.moves_history = false;
    if (job.per_channel) {
        geometry.window.members = 1;
    }
    if (TOKENS == 1 && !is_any_form(FORM)) {
        geometry.window.tokens = geometry.window.run_tokens = 1;
    }
    fix_window<COLUMNS / 16, 2, FORM>(job, geometry.window);
    compact_window<COLUMNS, TOKENS, TOKENS == 1 && FORMAT == DF_STORES_INT8 ? 2 : 1, FORMAT != 0>(
        job, geometry, here(), dynamic_shared());
}

Kernel any_form[] = {{"compact<128>", compact<128, DF_FORM_ANY, 0, DF_COMPACT_TOKENS>},
                     {"compact<256>", compact<256, DF_FORM_ANY, 0, DF_COMPACT_TOKENS>},
                     {"compact<128> kda", compact<128, DF_FORM_PER_CHANNEL, 0, 1>},
                     {"compact<256> kda", compact<256, DF_FORM_PER_CHANNEL, 0, 1>}};
Kernel tuned_kda[] = {{"compact int16 kda decode", compact<128, kTunedKda, DF_STORES_INT16, 1>},
                      {"compact int8 kda decode", compact<128, kTunedKda, DF_STORES_INT8, 1>}};
Kernel tuned[][2] = {{{"compact int16 decode", compact<128, kTuned, DF_STORES_INT16, 1>},
                      {"compact int16", compact<128, kTuned, DF_STORES_INT16, DF_COMPACT_TOKENS>}},
                     {{"compact int8 decode", compact<128, kTuned, DF_STORES_INT8, 1>},
                      {"compact int8", compact<128, kTuned, DF_STORES_INT8, DF_COMPACT_TOKENS>}}};

} // namespace

Kernel &compact_kernel(const df_gdn_launch &request) {
    const auto *job = static_cast<const df_job *>(request.arguments[0]);
    const auto *geometry = static_cast<const df_compact_geometry *>(request.arguments[1]);
    const bool is_int8 = job->pages.format == DF_STORES_INT8;
    if (request.form == kTuned) {
        return tuned[is_int8][geometry->window.tokens > 1];
    }
    return request.form == kTunedKda ? tuned_kda[is_int8] : any_form[request.variant];
}

} // namespace df
