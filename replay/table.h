/* The client side of a table. */
#pragma once

#include "disk/chunk_reader.h"
#include "gpu/staging_pool.h"
#include "ipc/resource.h"
#include "replay/calls.h"
#include "replay/fields/roles.h"
#include "replay/given_ids.h"

/* Counting rows goes by blocks of this many ids. */
#define ROW_COUNT_BLOCK 1024

/* A block of ids that was found to have no gap. */
typedef struct {
    _Atomic uint64_t mark;                    /* says which block */
    _Atomic uint64_t least_frame, most_frame; /* of its rows' oldest frames */
} whole_block;

typedef struct {
    binding binding;
    uint64_t number;  /* from 1. An old binding is freed, so what outlives a call refers to it by this */
    uint64_t lineage; /* the same after a restore, and new after clear() */
    table_shared *shared;
    table_layout layout;
    field_roles roles;        /* under the object's `bindings_lock` */
    _Atomic uint32_t naming;  /* `shared->naming` when the roles were found */
    const spill_index *index; /* NULL unless it spills */
    size_t row_count_blocks;
    _Atomic uint64_t size_reached; /* a min_size that the table has had */
    _Atomic uint64_t swept;        /* the id up to which leaves_sweep() has come */
    whole_block whole_blocks[];    /* by block number, in a ring */
} table_binding;

struct rlshm_table {
    resource resource;
    _Atomic unsigned references; /* the caller's, and one for each vector writer */
    _Atomic uint64_t capacity;
    rlshm_tree *_Atomic schema; /* set once */
    _Atomic double alpha;
    _Atomic uint64_t min_size; /* as it was at the last opening, for a table that has no fields yet */
    rlshm_writer *own_writer;
    rlshm_table *_Atomic frames; /* its part, once it has had one */
    /* Calls are counted by the table, also when they use its frames. For any other table this is itself. */
    rlshm_table *whole;
    lock bindings_lock; /* held to install or free bindings, also those of its frames */
    binding_count bindings;
    given_ids given;
    bool is_preloading;

    lock episode_index_lock;
    struct episode_index *episode_index;

    directory spill_directory;         /* of the newest binding; older ones find their files gone */
    chunk_reader *_Atomic idle_reader; /* for spilled rows, kept from call to call */

    staging_pool staging;

    _Atomic uint64_t seed, draws;
    _Atomic uint32_t seeded_in; /* a process generation */

    size_t options_bytes;
    _Alignas(8) char options[MAX_OPTIONS_BYTES];
};

/* Any public function that uses a binding starts with this. Its bindings then stay until the end of the
 * block, or until its next table_acquire(). */
#define ENTER_TABLE(table)                                                                                   \
    AUTO(call_leave) __attribute__((unused)) const table_call call = call_enter(&(table)->bindings)

/* What to do about a table whose fields are not fixed yet. */
typedef enum {
    UNDEFINED_PEEK,  /* give a NULL binding */
    UNDEFINED_AWAIT, /* wait for another writer */
    UNDEFINED_WRITE, /* fix them as this object knew them, or else fail */
} if_undefined;

rlshm_result table_reopen(rlshm_table *table, if_undefined policy, waiter *wait, table_binding **out);

static inline rlshm_result table_acquire(rlshm_table *table, if_undefined policy, waiter *wait,
                                         table_binding **out) {
    *out = (table_binding *)resource_live_binding(&table->resource);
    return LIKELY(*out) ? RLSHM_OK : table_reopen(table, policy, wait, out);
}

/* A request about whichever table has its name now, with fields or without. */
rlshm_result table_ask(rlshm_table *table, request asking, double timeout_s);

rlshm_result table_require_episodes(const rlshm_table *table, const table_binding *binding);

/* Asks for the directory of the table's spilled rows, which is another if that was deleted. */
rlshm_result table_find_spill(rlshm_table *table, uint64_t resource_id, waiter *wait);

/* For a call that is about to wait, and from here on uses no binding of the table's frames that it has now.
 */
void table_keep_only(rlshm_table *table, const table_binding *binding);

/* The fields' roles, with all that any client has named by now. RESULT_STALE if the binding is replaced. */
rlshm_result table_roles(rlshm_table *table, table_binding *binding, waiter *wait, field_roles *out);

/* The ids below this name the same rows in `binding` as in an earlier table of that lineage. */
static inline uint64_t binding_kept_end(const table_binding *binding, uint64_t lineage) {
    return binding->lineage == lineage ? atomic_load(&binding->shared->loaded_head) : 0;
}

static inline priority_tree binding_tree(const table_binding *binding) {
    return layout_tree(&binding->layout, binding->shared);
}

/* For a call on a table's frames. They go when it is cleared, which is no reason to fail. */
static inline rlshm_result unless_cleared(void *table_segment, rlshm_result result) {
    return result == RLSHM_E_NOT_FOUND && !segment_is_live(table_segment) ? RESULT_STALE : result;
}

/* The ids that a table held at one moment. */
typedef struct {
    const table_binding *binding;
    uint64_t first, count;
    uint64_t first_slot;
    /* From window_open(), if the table shares frames. A row that needs an older frame than this is gone. */
    const table_binding *frames;
    uint64_t first_frame;
} window;

static inline window window_now(const table_binding *binding) {
    uint64_t head = atomic_load(&binding->shared->head) & INT64_MAX,
             count = MIN(head, binding->layout.capacity);
    return (window){binding, head - count, count, (head - count) % binding->layout.slots};
}

/* RESULT_STALE if the binding is no longer live. */
rlshm_result window_add_frames(rlshm_table *table, waiter *wait, window *window);

static inline rlshm_result window_open(rlshm_table *table, const table_binding *binding, waiter *wait,
                                       window *out) {
    *out = window_now(binding);
    return UNLIKELY(binding->layout.frames.stacks) ? window_add_frames(table, wait, out) : RLSHM_OK;
}

/* An empty window, with no binding, if the table has no fields yet. */
rlshm_result table_look(rlshm_table *table, double timeout_s, window *out);

static inline bool window_has(const window *window, uint64_t id) {
    return id - window->first < window->count;
}

/* For an id that the window has, in a table that does not spill. */
static inline row_header *window_row(const window *window, uint64_t id) {
    const table_layout *layout = &window->binding->layout;
    uint64_t slot = window->first_slot + (id - window->first);
    return layout_row(layout, window->binding->shared, slot >= layout->slots ? slot - layout->slots : slot);
}

static inline bool window_stores(const window *window, uint64_t id) {
    return window_has(window, id) && row_is_committed(window_row(window, id), id);
}

/* In row_count.c: the number of stored rows. Unless `ids` is NULL, it has room for the window's and gets
 * them.
 */
rlshm_result window_count(rlshm_table *table, const window *window, int64_t *ids, int64_t *count);

/* In writer.c. A table's own writer does not count among its references. */
rlshm_result writer_new(rlshm_table *table, int64_t envs, rlshm_writer **out);
void writer_free(rlshm_writer *writer);
