/* Keeping late priority updates off the rows that have taken over their ids.
 *
 * Ids are used again after clear() and after a restore that rewinds. An update names its rows by id alone, so
 * all that an object can tell is whether it gave those ids out itself and still awaits their update. Only
 * such ids are skipped. Threads share this record without a lock, and a race costs at most one batch's
 * update.
 */
#pragma once

#include "base/base.h"

/* A learner may draw this many batches before it updates the first. A write or a list counts as one. */
#define MAX_BATCHES_AHEAD 8

typedef struct {
    _Atomic uint64_t end;     /* every id that the object has given out is below this */
    _Atomic uint64_t reused;  /* this many ids just below `end` now name other rows */
    _Atomic uint32_t awaited; /* how many updates may still bring ids that it has given out */
} given_ids;

static inline void given_ids_add(given_ids *given, uint64_t end, uint32_t most_awaited) {
    uint32_t awaited = atomic_load_explicit(&given->awaited, memory_order_relaxed);
    if (UNLIKELY(atomic_load_explicit(&given->reused, memory_order_relaxed))) {
        given->reused = 0;
        given->awaited = awaited = 0;
    }
    atomic_store_explicit(&given->end, end, memory_order_relaxed);
    if (awaited < most_awaited)
        atomic_store_explicit(&given->awaited, awaited + 1, memory_order_relaxed);
}

/* The table has other contents now, in which only the ids below `kept_end` name the same rows. */
static inline void given_ids_rewind(given_ids *given, uint64_t kept_end) {
    uint64_t end = given->end, reused = given->reused;
    given->reused = MAX(reused, end - MIN(end, kept_end));
}

typedef struct {
    uint64_t first, count;
} id_range;

/* Counts one update, and gives the ids that it must skip. */
static inline id_range given_ids_take_back(given_ids *given) {
    uint32_t awaited = atomic_load_explicit(&given->awaited, memory_order_relaxed);
    if (awaited == 0)
        return (id_range){0};
    atomic_store_explicit(&given->awaited, awaited - 1, memory_order_relaxed);
    uint64_t reused = given->reused;
    return (id_range){given->end - reused, reused};
}
