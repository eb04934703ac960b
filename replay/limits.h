/* The clients' half of the rate limit in rate.h. These give RESULT_STALE if the binding ceases to be live. */
#pragma once

#include "replay/table.h"

/* Waits until some of these rows may be written, and says how many: all, unless that could keep writers and
 * samplers waiting for each other. */
rlshm_result limits_admit_write(rlshm_table *table, table_binding *binding, int64_t rows, waiter *wait,
                                int64_t *admitted);

/* Waits until these rows may be sampled. `*counted` is what to give back if they are not. A
 * read-only client waits only for min_size, and changes nothing here. */
rlshm_result limits_admit_sample(rlshm_table *table, table_binding *binding, uint64_t rows, waiter *wait,
                                 uint64_t *counted);
void limits_give_back(const table_binding *binding, uint64_t rows);
/* For a sampler that found nothing to draw: one more write goes in, however far ahead the writers are. */
void limits_starve(const rlshm_table *table, const table_binding *binding);
