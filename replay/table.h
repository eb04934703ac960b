/* The client side of a table. */
#pragma once

#include "disk/chunk_reader.h"
#include "gpu/courier.h"
#include "ipc/thing.h"
#include "replay/layout.h"

/* Counting rows goes by blocks of this many ids. */
#define CENSUS_BLOCK 1024

/* A block of ids that was found to have no gap. */
typedef struct {
    _Atomic uint64_t mark;                    /* says which block */
    _Atomic uint64_t least_frame, most_frame; /* of its rows' oldest frames */
} whole_block;

typedef struct {
    grip grip;
    table_shared *shared;
    table_layout layout;
    const spill_index *index; /* NULL unless it spills */
    size_t census_blocks;
    _Atomic uint64_t size_reached; /* a min_size that the table has had */
    _Atomic uint64_t swept;        /* the id up to which leaves_sweep() has come */
    whole_block whole_blocks[];    /* by block number, in a ring */
} table_grip;

struct rlshm_table {
    thing thing;
    _Atomic unsigned references; /* the caller's, and one for each vector writer */
    _Atomic uint64_t capacity;
    rlshm_tree *_Atomic schema; /* set once */
    _Atomic double alpha;
    _Atomic uint64_t min_size; /* as it was at the last opening, for a table that has no fields yet */
    rlshm_writer *own_writer;
    rlshm_table *_Atomic frames; /* its part, once it has had one */
    /* It has followed its name to other contents, and has given out no id of those yet. */
    _Atomic bool ids_are_stale;
    bool is_preloading;

    turn atlas_turn;
    struct atlas *atlas;

    directory spill_directory;         /* of the newest grip; older ones find their files gone */
    chunk_reader *_Atomic idle_reader; /* for spilled rows, kept from call to call */

    courier courier;

    _Atomic uint64_t seed, draws;
    _Atomic uint32_t seeded_in; /* a process generation */

    size_t options_bytes;
    char options[MAX_OPTIONS_BYTES];
};

/* What to do about a table whose fields are not fixed yet. */
typedef enum {
    UNDEFINED_PEEK,  /* give a NULL grip */
    UNDEFINED_AWAIT, /* wait for another writer */
    UNDEFINED_WRITE, /* fix them as this object knew them, or else fail */
} if_undefined;

rlshm_result table_reopen(rlshm_table *table, if_undefined policy, waiter *wait, table_grip **out);

static inline rlshm_result table_acquire(rlshm_table *table, if_undefined policy, waiter *wait,
                                         table_grip **out) {
    *out = (table_grip *)thing_live_grip(&table->thing);
    return LIKELY(*out) ? RLSHM_OK : table_reopen(table, policy, wait, out);
}

/* A request about whichever table has its name now, with fields or without. */
rlshm_result table_ask(rlshm_table *table, request asking, reply *answer, double timeout_s);

rlshm_result table_require_episodes(const rlshm_table *table, const table_grip *grip);

static inline void table_gave_ids(rlshm_table *table) {
    if (UNLIKELY(atomic_load_explicit(&table->ids_are_stale, memory_order_relaxed)))
        table->ids_are_stale = false;
}

static inline priority_tree grip_tree(const table_grip *grip) {
    return layout_tree(&grip->layout, grip->shared);
}

/* For a call on a table's frames. They go when it is cleared, which is no reason to fail. */
static inline rlshm_result unless_cleared(void *table_segment, rlshm_result result) {
    return result == RLSHM_E_NOT_FOUND && !segment_is_live(table_segment) ? RESULT_STALE : result;
}

/* The ids that a table held at one moment. */
typedef struct {
    const table_grip *grip;
    uint64_t first, count;
    uint64_t first_slot;
    /* From window_open(), if the table shares frames. A row that needs an older frame than this is gone. */
    const table_grip *frames;
    uint64_t first_frame;
} window;

static inline window window_now(const table_grip *grip) {
    uint64_t head = atomic_load(&grip->shared->head) & INT64_MAX, count = MIN(head, grip->layout.capacity);
    return (window){grip, head - count, count, (head - count) % grip->layout.slots};
}

/* RESULT_STALE if the grip is no longer live. */
rlshm_result window_add_frames(rlshm_table *table, waiter *wait, window *window);

static inline rlshm_result window_open(rlshm_table *table, const table_grip *grip, waiter *wait,
                                       window *out) {
    *out = window_now(grip);
    return UNLIKELY(grip->layout.frames.stacks) ? window_add_frames(table, wait, out) : RLSHM_OK;
}

/* An empty window, with no grip, if the table has no fields yet. */
rlshm_result table_look(rlshm_table *table, double timeout_s, window *out);

static inline bool window_has(const window *window, uint64_t id) {
    return id - window->first < window->count;
}

/* For an id that the window has, in a table that does not spill. */
static inline row_header *window_row(const window *window, uint64_t id) {
    const table_layout *layout = &window->grip->layout;
    uint64_t slot = window->first_slot + (id - window->first);
    return layout_row(layout, window->grip->shared, slot >= layout->slots ? slot - layout->slots : slot);
}

static inline bool window_stores(const window *window, uint64_t id) {
    return window_has(window, id) && row_is_committed(window_row(window, id), id);
}

/* In census.c: the number of stored rows. Unless `ids` is NULL, it has room for the window's and gets them.
 */
rlshm_result window_count(rlshm_table *table, const window *window, int64_t *ids, int64_t *count);

/* In writer.c. A table's own writer does not count among its references. */
rlshm_result writer_new(rlshm_table *table, int64_t envs, rlshm_writer **out);
void writer_free(rlshm_writer *writer);
