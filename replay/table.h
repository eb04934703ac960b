/* The client side of a table. */
#pragma once

#include "disk/chunk_reader.h"
#include "gpu/courier.h"
#include "ipc/thing.h"
#include "replay/calls.h"
#include "replay/given_ids.h"
#include "replay/roles.h"

/* Counting rows goes by blocks of this many ids. */
#define CENSUS_BLOCK 1024

/* A block of ids that was found to have no gap. */
typedef struct {
    _Atomic uint64_t mark;                    /* says which block */
    _Atomic uint64_t least_frame, most_frame; /* of its rows' oldest frames */
} whole_block;

typedef struct {
    grip grip;
    uint64_t number;  /* from 1. An old grip is freed, so what outlives a call refers to it by this */
    uint64_t lineage; /* the same after a restore, and new after clear() */
    table_shared *shared;
    table_layout layout;
    field_roles roles;        /* under the object's `grips_turn` */
    _Atomic uint32_t naming;  /* `shared->naming` when the roles were found */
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
    /* Calls are counted by the table, also when they use its frames. For any other table this is itself. */
    rlshm_table *whole;
    turn grips_turn; /* held to install or free grips, also those of its frames */
    grip_count grips;
    given_ids given;
    bool is_preloading;

    turn atlas_turn;
    struct atlas *atlas;

    directory spill_directory;         /* of the newest grip; older ones find their files gone */
    chunk_reader *_Atomic idle_reader; /* for spilled rows, kept from call to call */

    courier courier;

    _Atomic uint64_t seed, draws;
    _Atomic uint32_t seeded_in; /* a process generation */

    size_t options_bytes;
    _Alignas(8) char options[MAX_OPTIONS_BYTES];
};

/* Any public function that uses a grip starts with this. Its grips then stay until the end of the block, or
 * until its next table_acquire(). */
#define ENTER_TABLE(table)                                                                                   \
    AUTO(call_leave) __attribute__((unused)) const table_call call = call_enter(&(table)->grips)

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

/* Asks for the directory of the table's spilled rows, which is another if that was deleted. */
rlshm_result table_find_spill(rlshm_table *table, uint64_t thing_id, waiter *wait);

/* For a call that is about to wait, and from here on uses no grip of the table's frames that it has now. */
void table_keep_only(rlshm_table *table, const table_grip *grip);

/* The fields' roles, with all that any client has named by now. RESULT_STALE if the grip is replaced. */
rlshm_result table_roles(rlshm_table *table, table_grip *grip, waiter *wait, field_roles *out);

/* The ids below this name the same rows in `grip` as in an earlier table of that lineage. */
static inline uint64_t grip_kept_end(const table_grip *grip, uint64_t lineage) {
    return grip->lineage == lineage ? atomic_load(&grip->shared->loaded_head) : 0;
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
