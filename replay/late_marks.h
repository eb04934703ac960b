/* Which saved rows have had their end mark set since, so that a checkpoint writes them again rather than keep
 * its base's chunks. Nothing here is ever reset, so it holds for any base, whichever checkpoints have failed
 * or been deleted since. The price is that up to twice as many rows as needed are written. */
#pragma once

#include "base/base.h"

/* A marked row is in the ring, so less than 2^33 ids before the cut. */
#define MARK_DISTANCES 34

typedef struct {
    _Atomic uint64_t last_cut; /* of the table's checkpoints. The supervisor stores it before it reads on */
    /* For each k, the latest `last_cut` at which a row less than 2^k ids before that cut was marked. */
    _Atomic uint64_t cuts[MARK_DISTANCES];
} late_marks;

/* Call it after the row is marked. It goes round again if a new cut may have missed the note. */
static inline void late_marks_note(late_marks *marks, uint64_t id) {
    for (uint64_t noted = 0, cut; (cut = atomic_load(&marks->last_cut)) > MAX(id, noted); noted = cut) {
        _Atomic uint64_t *latest = &marks->cuts[MIN(64 - __builtin_clzll(cut - id), MARK_DISTANCES - 1)];
        for (uint64_t seen = atomic_load(latest);
             seen < cut && !atomic_compare_exchange_weak(latest, &seen, cut);)
            continue;
    }
}

/* The id below which a checkpoint with this cut has every mark. */
static inline uint64_t late_marks_saved_end(const late_marks *marks, uint64_t cut) {
    for (int k = MARK_DISTANCES - 1; k > 0; k--)
        if (atomic_load(&marks->cuts[k]) >= cut)
            return cut - MIN(cut, ((uint64_t)1 << k) - 1);
    return cut;
}
