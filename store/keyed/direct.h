/* Reading the keyed store without the supervisor, through its lookup table (store/heap/lookup.h). Each call
 * gives RESULT_STALE if only the supervisor can answer. */
#pragma once

#include "store/heap/client.h"

rlshm_result direct_contains(rlshm_job *job, const char *key, waiter *wait, bool *found);
/* Gives the values that the keys had at one instant, or RESULT_ABSENT. After a failure, no view
 * is left, and `*failed` is the index of the key that failed, if one did. With no `wait`, it also gives
 * RESULT_STALE in place of asking for a mapping, or of a long copy. */
rlshm_result direct_get(rlshm_job *job, const char *const *keys, size_t count, read_style style, waiter *wait,
                        rlshm_view **values, size_t *failed);
