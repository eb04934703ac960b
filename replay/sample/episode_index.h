/* The episode index: a table object's private list of the ids in each episode. It serves samples that look
 * forward from a row, or at whole episodes.
 *
 * Rows link only backward, and a spilled row cannot be given a forward link. So the index follows the link of
 * each new row once, and keeps each episode's ids in order. That costs writers nothing, and no death can
 * leave it wrong. The table's `episode_index_lock` guards it.
 *
 * The stream index is a second such index, for slices that cross episodes. Each of its "episodes" is a whole
 * stream. To walk a stream forward: call stream_index_enter(), find the first row with episode_index_find(),
 * and pass that to episode_walk(). This works alike for spilled rows and shared frames.
 */
#pragma once

#include "replay/table.h"

/* While an episode's ids are evenly spaced, as those of a table's only writer are, they are not listed. That
 * saves their memory, and a cache miss in each lookup. */
typedef struct {
    uint64_t *ids; /* a ring, by position, or NULL */
    uint64_t last_id;
    union {
        uint32_t mask;    /* with `ids`: its size, less one */
        uint32_t spacing; /* without */
    };
    uint32_t begin, end; /* positions; they wrap */
    uint32_t index;      /* in episode_index.episodes */
    uint32_t last_step;  /* of the newest row */
    bool ended;          /* the newest row ends an episode */
} episode;

typedef struct {
    episode *episode; /* NULL if the id has no row */
    uint32_t position;
    bool pending;       /* the id may still get a row */
    bool follows_reset; /* only in a stream index: the row starts an episode */
} episode_position;

typedef struct episode_index {
    /* Valid only after episode_index_enter() has checked `binding_number`: the binding may have been freed.
     */
    const table_binding *binding;
    uint64_t binding_number;
    uint32_t generation; /* of the process that made the index */
    bool is_of_streams;
    uint64_t lost_rows;
    uint64_t first, end;          /* the ids that are indexed */
    uint64_t capacity, lap_start; /* the table's, and its greatest multiple up to `first` */
    episode_position *positions;  /* by id modulo the capacity */
    uint64_t *oldest_frames;      /* likewise, if the table shares frames */
    episode **episodes;
    size_t episode_count, episode_room;
    uint64_t *pending;
    size_t pending_count, pending_room;
} episode_index;

void episode_index_free(episode_index *episode_index);

/* Takes the index's lock, and brings `table->episode_index` up to the window. `*held` must start as NULL.
 * Pass it to episode_index_leave() afterwards, also after a failure. */
rlshm_result episode_index_enter(rlshm_table *table, const window *window, waiter *wait, lock **held);
/* The same for `table->stream_index`. The two share the lock, so a thread can enter only one at a time. */
rlshm_result stream_index_enter(rlshm_table *table, const window *window, waiter *wait, lock **held);
void episode_index_leave(lock **held);

static inline uint64_t episode_id(const episode *episode, uint32_t position) {
    return episode->ids ? episode->ids[position & episode->mask]
                        : episode->last_id - (uint64_t)(episode->end - 1 - position) * episode->spacing;
}

ALWAYS_INLINE void episode_prefetch(const episode *episode) {
    __builtin_prefetch(episode);
    __builtin_prefetch(&episode->ended); /* which may be in the next cache line */
}

ALWAYS_INLINE void episode_prefetch_id(const episode *episode, uint32_t position) {
    if (episode->ids)
        __builtin_prefetch(&episode->ids[position & episode->mask]);
}

/* An id modulo the capacity, without a division. The id is less than a capacity after `first`. */
static inline uint64_t episode_index_slot(const episode_index *episode_index, uint64_t id) {
    uint64_t slot = id - episode_index->lap_start;
    return slot >= episode_index->capacity ? slot - episode_index->capacity : slot;
}

ALWAYS_INLINE void episode_index_prefetch(const episode_index *episode_index, uint64_t id) {
    if (id >= episode_index->first && id < episode_index->end)
        __builtin_prefetch(&episode_index->positions[episode_index_slot(episode_index, id)]);
}

/* Returns NULL for an id that has no row. The position may be before the episode's `begin`. */
static inline const episode_position *episode_index_find(const episode_index *episode_index, uint64_t id) {
    if (id < episode_index->first || id >= episode_index->end)
        return NULL;
    const episode_position *found = &episode_index->positions[episode_index_slot(episode_index, id)];
    return found->episode ? found : NULL;
}

/* The number of rows from a position to the newest of its episode, or 0 if it is before `begin`. */
static inline uint32_t episode_rows_from(const episode_position *from) {
    const episode *own = from->episode;
    return from->position - own->begin < own->end - own->begin ? own->end - from->position : 0;
}

/* Writes the ids of up to `most` consecutive rows, from a position on, and returns their number. The walk
 * ends at the newest indexed row. In a stream index it goes on over resets, unless `stops_at_reset`. */
ALWAYS_INLINE size_t episode_walk(const episode_index *episode_index, const episode_position *from,
                                  size_t most, bool stops_at_reset, int64_t *ids) {
    size_t count = MIN(most, episode_rows_from(from));
    const episode own = *from->episode; /* a copy, which the stores to `ids` cannot alias */
    uint32_t position = from->position;
    for (size_t i = 0; i < count; i++)
        ids[i] = (int64_t)episode_id(&own, position + (uint32_t)i);
    for (size_t i = 1; UNLIKELY(episode_index->is_of_streams) && stops_at_reset && i < count; i++)
        if (episode_index_find(episode_index, (uint64_t)ids[i])->follows_reset)
            return i;
    return count;
}

/* Drops the episode's first rows if their frames are gone, and notices a call of end_episode(). */
void episode_update(const episode_index *episode_index, const window *window, episode *episode);
