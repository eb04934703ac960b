/* A sampler's own index of a table's episodes, for samples that look forward from a row or at whole episodes.
 *
 * Rows link only backward, and a spilled row cannot be given a forward link. So an object that needs more
 * follows the links of each new row once, and keeps each episode's ids in order. That costs writers nothing,
 * and no death can leave it wrong. It is used under the table's `episode_index_lock`.
 */
#pragma once

#include "replay/table.h"

typedef struct {
    uint64_t *ids;       /* a ring, by position */
    uint32_t mask;       /* its size less one */
    uint32_t begin, end; /* positions; they wrap */
    uint32_t index;      /* among the episode index's episodes */
    bool ended;
} episode;

typedef struct {
    episode *episode; /* NULL if the id is no row */
    uint32_t position;
    bool pending; /* it may yet become one */
} episode_position;

typedef struct episode_index {
    const table_binding
        *binding; /* it may have been freed, until episode_index_enter() has compared the number */
    uint64_t binding_number;
    uint32_t generation; /* of the process that made it */
    uint64_t lost_rows;
    uint64_t first, end;         /* the ids that it covers */
    episode_position *positions; /* by id modulo the capacity */
    uint64_t *oldest_frames;     /* likewise, if the table shares frames */
    episode **episodes;
    size_t episode_count, episode_room;
    uint64_t *pending;
    size_t pending_count, pending_room;
} episode_index;

void episode_index_free(episode_index *episode_index);

/* Brings `table->episode index` up to the window, and takes its turn. `*held` starts as NULL, and is left
 * also after a failure. */
rlshm_result episode_index_enter(rlshm_table *table, const window *window, waiter *wait, lock **held);
void episode_index_leave(lock **held);

static inline uint64_t episode_id(const episode *episode, uint32_t position) {
    return episode->ids[position & episode->mask];
}

/* NULL for an id that is no row. Its position may be before the episode's beginning. */
static inline const episode_position *episode_index_find(const episode_index *episode_index, uint64_t id) {
    const episode_position *found = &episode_index->positions[id % episode_index->binding->layout.capacity];
    return id >= episode_index->first && id < episode_index->end && found->episode ? found : NULL;
}

/* Drops its first rows if their frames are gone, and notices end_episode(). */
void episode_update(const episode_index *episode_index, const window *window, episode *episode);
