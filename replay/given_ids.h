/* Keeps late updates, of priorities or of mutable fields, off the new rows that have reused their ids.
 *
 * Ids are reused after clear(), and after a restore that rewinds. An update names its rows by id alone, so a
 * table object can only tell whether it gave those ids out itself and still expects their update. Only such
 * ids are skipped. Threads share this record without a lock, and a race costs at most the update of one
 * sample.
 */
#pragma once

#include "base/base.h"

/* A learner may draw this many samples before it updates the first. A write or a list of ids counts as
 * one. */
#define MAX_BATCHES_AHEAD 8

typedef struct {
    _Atomic uint64_t end;            /* every id that the object has given out is below this */
    _Atomic uint64_t reused;         /* this many ids just below `end` now name other rows */
    _Atomic uint32_t awaited;        /* how many updates of given ids are still expected */
    _Atomic uint32_t values_awaited; /* the same for mutable fields, counted from the latest rewind */
} given_ids;

/* Records that the object has given out ids below `end`, and expects one more update, up to
 * `most_awaited`. */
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

/* Records that the table's contents were replaced, and that only ids below `kept_end` name the same rows. */
static inline void given_ids_rewind(given_ids *given, uint64_t kept_end) {
    uint64_t end = given->end, reused = given->reused;
    given->reused = MAX(reused, end - MIN(end, kept_end));
    given->values_awaited = MAX_BATCHES_AHEAD;
}

typedef struct {
    uint64_t first, count;
} id_range;

static inline id_range given_ids_count(const given_ids *given, _Atomic uint32_t *counter) {
    uint32_t awaited = atomic_load_explicit(counter, memory_order_relaxed);
    if (awaited == 0)
        return (id_range){0};
    atomic_store_explicit(counter, awaited - 1, memory_order_relaxed);
    uint64_t reused = given->reused;
    return (id_range){given->end - reused, reused};
}

/* These count one update, of priorities or of mutable fields, and give the ids that it must skip. */
static inline id_range given_ids_count_update(given_ids *given) {
    return given_ids_count(given, &given->awaited);
}

static inline id_range given_ids_count_value_update(given_ids *given) {
    return given_ids_count(given, &given->values_awaited);
}
