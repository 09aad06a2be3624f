/* The shapes and lengths at which the cases of chunked prefill run. */
#include "check/chunked_cases.h"

static void check_every_kernel(Check *check) {
    check_path_is_taken(check, small_shape, 0);
    check_prompt(check, small_shape, DF_F16, 330, ALL_CONVENTIONS);
    check_layouts(check, small_shape, DF_BF16, 300);
    check_ragged(check, shape_of(1, 5, 64, 96), 20, 200);
    check_ragged(check, shape_of(1, 1, 16, 16), 130, 100);
    check_ragged(check, shape_of(1, 2, 96, 176), 5, 300);
    check_prompt(check, shape_of(1, 2, 240, 256), DF_F16, 330, ALL_CONVENTIONS);
    check_equal_prompts(check, shape_of(1, 4, 32, 144), 14, 70);
    check_overlapping_prompts(check);
    check_nan_and_padding(check, small_shape, 83);
    check_bad_slots(check, (const int32_t[]){0, 1, 1}, false);
}

static void check_lengths_and_shapes(Check *check) {
    for (int32_t tokens = 1; tokens <= 130; tokens++) {
        check_prompt(check, small_shape, tokens % 3 ? DF_BF16 : DF_F16, tokens,
                     tokens % (ALL_CONVENTIONS + 1));
    }
    check_prompt(check, shape_of(16, 32, 128, 128), DF_F16, 200, TILED | SILU);
    check_prompt(check, shape_of(16, 16, 128, 128), DF_BF16, 200, SILU);
    check_prompt(check, shape_of(2, 18, 128, 64), DF_BF16, 200, TILED);
    check_prompt(check, shape_of(2, 16, 48, 128), DF_BF16, 200, 0);
    check_prompt(check, small_shape, DF_BF16, 1983, 0);
    check_prompt(check, headline_shape, DF_BF16, 2048, 0);
    check_prompt(check, shape_of(1, 2, 128, 128), DF_F16, 32768, 0);
    check_prompt(check, shape_of(1, 1, 32, 32), DF_BF16, 262144, 0);
    check_not_covered(check, small_shape, DF_F32, false);
    check_not_covered(check, small_shape, DF_BF16, true);
}

/* Every number of key columns and of blocks a head, each full and padded. */
static void check_head_sizes(Check *check) {
    static const int32_t key_sizes[] = {32, 64, 96, 128, 144, 256};
    static const int32_t value_sizes[] = {16, 64, 112, 128, 144, 192, 240, 256};
    for (int32_t i = 0; i < COUNT(key_sizes) * COUNT(value_sizes); i++) {
        df_gdn_shape shape =
            shape_of(2, 4, key_sizes[i / COUNT(value_sizes)], value_sizes[i % COUNT(value_sizes)]);
        check_prompt(check, shape, i % 3 ? DF_BF16 : DF_F16,
                     random_int(&check->random, 5 * CHUNK, 5 * CHUNK + 32),
                     i % (ALL_CONVENTIONS + 1));
    }
    check_layouts(check, shape_of(2, 4, 64, 64), DF_F16, 200);
    check_layouts(check, shape_of(2, 4, 96, 192), DF_BF16, 200);
    check_layouts(check, shape_of(1, 2, 256, 208), DF_BF16, 200);
    check_ragged(check, shape_of(2, 6, 256, 256), 12, 300);
    check_prompt(check, shape_of(1, 1, 160, 144), DF_BF16, 170 * CHUNK + 5, 0);
}

static bool has_whole_hopper(const Device *device) {
    return device->context.switches == 0 && strstr(device->hardware, "sm_90") &&
           !strstr(device->hardware, "MIG");
}

/* The widest heads need clusters of four blocks, which a whole Hopper GPU has. */
static void check_cluster_sizes(Check *check) {
    const df_gdn_shape widest = shape_of(1, 2, 128, 256);
    Device *device = check->device;
    const uint32_t switches = device->context.switches;
    if (has_whole_hopper(device)) {
        check_path_is_taken(check, widest, 0);
    }
    /* The build that `ab` compares with may be older than this switch. */
    if (!check->partner) {
        device->context.switches |= DF_SMALL_CLUSTERS;
        check_path_is_taken(check, small_shape, 0);
        check_not_covered(check, widest, DF_BF16, false);
        device->context.switches = switches;
    }
}

static const int32_t commits[] = {0, 1, 17, 63, 64, 65, 100, 128, 192, 193, 199};

static void check_batches_and_faults(Check *check) {
    for (int32_t i = 0; i < COUNT(commits); i++) {
        check_commit(check, small_shape, 200, commits[i]);
        check_commit(check, small_shape, 230, commits[i]);
    }
    check_layouts(check, small_shape, DF_F16, 140);
    check_layouts(check, shape_of(2, 4, 64, 80), DF_BF16, 129);
    check_ragged(check, small_shape, 40, 700);
    check_ragged(check, shape_of(16, 48, 128, 128), 6, 200);
    check_ragged(check, shape_of(1, 2, 16, 16), 2050, 70);
    check_equal_prompts(check, small_shape, 101, 135); /* a segment starts with a tail */
    check_equal_prompts(check, shape_of(4, 4, 64, 64), 3, 1000);
    check_hard_inputs(check, shape_of(1, 4, 128, 128), DF_BF16, 0);
    check_hard_inputs(check, shape_of(1, 4, 128, 128), DF_F16, 0);
    check_nan_and_padding(check, small_shape, 70);
    check_bad_slots(check, (const int32_t[]){0, 1, 1}, true);
    check_bad_slots(check, (const int32_t[]){2, 3, -2}, false);
    check_large_offsets(check);
    check_empty_prompt(check);
}

/* Decay per channel, bounded decay and a scale on beta. */
static void check_other_gates(Check *check) {
    static const int32_t sizes[][2] = {{16, 16}, {64, 64}, {96, 192}, {112, 80}, {128, 256}};
    const df_gdn_shape per_head = shape_of(1, 4, 128, 128);
    const df_gdn_shape kda = per_channel(shape_of(2, 2, 128, 128));
    for (int32_t tokens = 17; tokens <= 130; tokens++) {
        const df_gdn_shape shape = tokens % 5 ? kda : per_head;
        check_prompt(check, shape, tokens % 3 ? DF_BF16 : DF_F16, tokens,
                     random_int(&check->random, 0, ALL_CONVENTIONS | OTHER_DECAY | DOUBLED_BETA));
    }
    for (int32_t i = 0; i < COUNT(sizes); i++) {
        check_ragged(check, per_channel(shape_of(2, 4, sizes[i][0], sizes[i][1])), 8, 300);
    }
    for (int32_t i = 0; i < COUNT(commits); i++) {
        check_commit(check, kda, i % 2 ? 200 : 230, commits[i]);
    }
    if (has_whole_hopper(check->device)) {
        check_path_is_taken(check, per_channel(shape_of(1, 2, 128, 256)), 0);
        check_path_is_taken(check, per_channel(tiny_shape), OTHER_DECAY | DOUBLED_BETA);
    }
    check_prompt(check, shape_of(2, 6, 96, 192), DF_BF16, 330, DOUBLED_BETA);
    check_prompt(check, shape_of(1, 2, 64, 64), DF_BF16, 330, DOUBLED_BETA);
    check_prompt(check, shape_of(1, 2, 256, 128), DF_BF16, 330, DOUBLED_BETA);
    check_not_covered(check, per_channel(shape_of(1, 2, 144, 64)), DF_BF16, false);
    check_layouts(check, per_channel(shape_of(1, 5, 48, 80)), DF_F16, 140);
    check_prompt(check, per_channel(shape_of(48, 48, 128, 128)), DF_BF16, 700, 0);
    check_prompt(check, kda, DF_F16, 170 * CHUNK + 5, OTHER_DECAY);
    check_ragged(check, per_channel(shape_of(12, 12, 64, 64)), 70, 400);
    check_equal_prompts(check, kda, 101, 135);
    check_nan_and_padding(check, kda, 83);
    for (int32_t i = 0; i < 2; i++) {
        const df_dtype dtype = i ? DF_F16 : DF_BF16;
        check_hard_inputs(check, kda, dtype, 0);
        check_hard_inputs(check, kda, dtype, OTHER_DECAY);
        check_hard_inputs(check, per_head, dtype, OTHER_DECAY);
        check_reflections(check, per_head, dtype, 5.25F, -7);
        check_reflections(check, kda, dtype, 5.25F, -7);
        check_reflections(check, per_head, dtype, 20, -20);
        check_reflections(check, kda, dtype, 20, -20);
    }
}

static void check_scouts(Check *check) {
    check_scouted(check, shape_of(4, 12, 128, 128), DF_BF16, 40 * CHUNK, 0);
    check_scouted(check, shape_of(1, 3, 128, 128), DF_F16, 40 * CHUNK + 5, 0);
    check_scouted(check, shape_of(1, 5, 80, 48), DF_BF16, 43 * CHUNK + 30, 12);
    check_scouted(check, shape_of(1, 2, 96, 192), DF_F16, 50 * CHUNK + 9, 12);
    check_scouted(check, shape_of(1, 1, 128, 256), DF_BF16, 530 * CHUNK + 2, 12); /* two segments */
    check_idle_scouts(check, 5, 0);
    check_idle_scouts(check, 100, 0);
    check_idle_scouts(check, 150, 0); /* a first span of one chunk */
    check_idle_scouts(check, 1100, 0);
    check_idle_scouts(check, 2900, -1);
}

static void check_every_other_kernel(Check *check) {
    check_path_is_taken(check, small_shape, OTHER_DECAY | DOUBLED_BETA);
    check_prompt(check, per_channel(small_shape), DF_F16, 330,
                 ALL_CONVENTIONS | OTHER_DECAY | DOUBLED_BETA);
    check_prompt(check, small_shape, DF_BF16, 330, OTHER_DECAY | DOUBLED_BETA);
    check_layouts(check, per_channel(small_shape), DF_BF16, 200);
    check_scouted(check, shape_of(1, 1, 128, 128), DF_BF16, 20 * CHUNK + 20, 2);
}

void check_chunked(Check *check) {
    df_context *context = &check->device->context;
    if (context->backend != DF_CUDA) {
        skip_case(check, "chunked prefill", "only CUDA has it");
        return;
    }
    context->exact = false;
    check_every_kernel(check);
    if (!check->quick) {
        check_lengths_and_shapes(check);
        check_head_sizes(check);
        check_cluster_sizes(check);
        check_batches_and_faults(check);
    }
    check_every_other_kernel(check);
    if (!check->quick) {
        check_other_gates(check);
        check_scouts(check);
    }
    context->exact = true;
}
