/* Detects threads that take turns within one episode of a table's own writer, which has a single stream.
 *
 * A hand-over is a write in the middle of an episode by a different thread from the last. One hand-over is
 * taken to be one stream that has moved to another thread. A second in the same episode, or the return of a
 * thread that was cut off, could just as well be several streams. The order of the rest of that episode is
 * then unknown, and samplers that need it refuse.
 */
#pragma once

#include "base/base.h"

typedef struct {
    uint64_t thread;   /* the number of the thread that wrote last, or 0 */
    bool has_happened; /* the current episode has had a hand-over */
    bool is_unordered; /* the order of the current episode is unknown */
    uint8_t *cut_off;  /* a bit for each thread number: another thread took over its episode */
    size_t cut_off_bytes;
} hand_overs;

/* Call this before a thread commits rows. It can be skipped if that thread wrote last and `has_happened` is
 * false. */
void hand_overs_record(hand_overs *seen, uint64_t thread, bool is_mid_episode);

static inline void hand_overs_end_episode(hand_overs *seen) {
    seen->has_happened = seen->is_unordered = false;
}

/* Frees the memory, and leaves the record as if nothing had been written. */
void hand_overs_reset(hand_overs *seen);
