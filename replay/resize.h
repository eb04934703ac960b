/* A client's side of a resize, which the supervisor makes by moving the rows to a new ring. */
#pragma once

#include "replay/table.h"

/* Resizes the ring of a table, or of a frames table. */
rlshm_result ring_resize(rlshm_table *table, resize_request wanted, waiter *wait);

/* Call this after a change to rows in place. If a resize may have copied them too early, it waits for the
 * resize, and gives RESULT_STALE for the caller to make the change again. */
rlshm_result resize_check_missed(rlshm_table *table, const table_binding *binding, waiter *wait);
