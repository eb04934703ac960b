/* Noticing threads that take turns within an episode of a table object's own stream.
 *
 * A hand-over is a write by another thread than the last, in the middle of an episode. One hand-over is taken
 * for one stream that has moved. A second in the same episode, or the return of a thread that was cut off,
 * could as well be several streams. The rest of that episode is then of unknown order.
 */
#pragma once

#include "base/base.h"

typedef struct {
    uint64_t thread;   /* the number of the thread that wrote last, or 0 */
    bool has_happened; /* in the current episode */
    bool is_unordered; /* the current episode is */
    uint8_t *cut_off;  /* a bit for each thread number */
    size_t cut_off_bytes;
} hand_overs;

/* To be called before a thread commits rows, unless it wrote last and `has_happened` is false. */
void hand_overs_record(hand_overs *seen, uint64_t thread, bool is_mid_episode);

static inline void hand_overs_end_episode(hand_overs *seen) {
    seen->has_happened = seen->is_unordered = false;
}

/* Frees the memory, and leaves the record as if nothing had been written. */
void hand_overs_reset(hand_overs *seen);
