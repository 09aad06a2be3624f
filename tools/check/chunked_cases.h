/* Chunked prefill: near plain decoding, and with the same bits whatever the run, batch, layout or
 * split at a multiple of 64 tokens. Windows beside it keep the bits of the exact path. */
#ifndef TOOLS_CHUNKED_CASES_H
#define TOOLS_CHUNKED_CASES_H

#include "check/problem.h"

enum { CHUNK = 64 };

void check_prompt(Check *check, df_gdn_shape shape, df_dtype dtype, int32_t tokens,
                  unsigned conventions);
void check_path_is_taken(Check *check, df_gdn_shape shape, unsigned conventions);
void check_not_covered(Check *check, df_gdn_shape shape, df_dtype y_dtype, bool prepared);
void check_layouts(Check *check, df_gdn_shape shape, df_dtype dtype, int32_t longest);
void check_ragged(Check *check, df_gdn_shape shape, int32_t sequences, int32_t longest);
void check_commit(Check *check, df_gdn_shape shape, int32_t tokens, int32_t commit);
void check_hard_inputs(Check *check, df_gdn_shape shape, df_dtype dtype, unsigned conventions);
void check_reflections(Check *check, df_gdn_shape shape, df_dtype dtype, float b, float a);
void check_nan_and_padding(Check *check, df_gdn_shape given, int32_t length);
void check_bad_slots(Check *check, const int32_t *slots, bool is_ragged);
void check_overlapping_prompts(Check *check);
void check_equal_prompts(Check *check, df_gdn_shape shape, int32_t sequences, int32_t length);
void check_large_offsets(Check *check);
void check_scouted(Check *check, df_gdn_shape shape, df_dtype dtype, int32_t tokens,
                   int32_t checkpoints);
void check_idle_scouts(Check *check, int32_t length, int32_t slot);
void check_empty_prompt(Check *check);

#endif
