/* The clients' half of the rate limit in rate.h. The functions that wait return RESULT_STALE if the binding
 * stops being live. */
#pragma once

#include "replay/table.h"

/* Waits until rows may be written. `*admitted` is all of `rows`, or fewer if waiting for room for all could
 * deadlock writers and samplers. */
rlshm_result limits_admit_write(rlshm_table *table, table_binding *binding, int64_t rows, waiter *wait,
                                int64_t *admitted);

/* Waits until `rows` rows may be sampled, and counts them as sampled. `*counted` is what to pass to
 * limits_refund() if the sample then fails. A read-only client waits only for min_size, and counts
 * nothing. */
rlshm_result limits_admit_sample(rlshm_table *table, table_binding *binding, uint64_t rows, waiter *wait,
                                 uint64_t *counted);
void limits_refund(const table_binding *binding, uint64_t rows);
/* Called by a sampler that found nothing to draw. Admits one more write, however far ahead the writers
 * are. */
void limits_report_starved(const rlshm_table *table, const table_binding *binding);
