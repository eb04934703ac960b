/* Replay tables. Start here: this header maps the folder, and then declares a client's view of a table.
 *
 * A table is a ring of fixed-size rows in shared memory. Clients write and sample it directly. The supervisor
 * (server/) creates the ring, repairs it after a client's death, and copies rows to disk.
 *
 * The path of one row:
 *
 * 1. rlshm_table_append() hands the row to the table's own writer (writer.h), which checks the arrays against
 *    the fields (columns.h, layout.h).
 * 2. The writer reserves an id, claims that id's slot in the ring, fills the slot and commits it. rows.h has
 *    the protocol, and the rest of the folder builds on it.
 * 3. Samplers now see the row. They choose ids (sample/sample.h) and copy the rows out (fetch.h).
 * 4. If `memory=` makes the ring smaller than the table, the supervisor's spiller thread (server/spiller.h)
 *    writes each full chunk of rows to a file (disk/chunk.h) and enters the file in the spill index
 *    (spill_index.h). Only then may a writer reuse the slot. Once it has, clients read the row from the file
 *    (spill_reader.h).
 * 5. A checkpoint (server/snapshot.c) hard-links the chunk files that exist already, and writes the newer
 *    rows from the ring to new ones. server/load.c reads them back.
 *
 * Optional features have their own files: priority/ for prioritized sampling, rate.h and limits.h for rate
 * limits, mirror/ for a copy of the table on a GPU, mix.c for batches from several tables, and fields/ for
 * episode ends, n-step roles, mutable fields, shared frames and packed values. Shared frames and the blocks
 * of packed values are the rows of a second, hidden table: the frames table, which the supervisor treats as a
 * "part" of the main one. read.c reads rows by id, row_count.c counts and lists them, and resize.h changes
 * the capacity. spec.h has the options and the messages.
 *
 * A client has an rlshm_table, the "table object", which lasts until it is closed. The object's binding is
 * its mapping of one particular ring. After clear(), a resize, a restore or a fork the binding is no longer
 * live: internal functions then return RESULT_STALE, and the public call starts again with a new binding.
 */
#pragma once

#include "disk/chunk_reader.h"
#include "gpu/upload.h"
#include "ipc/resource.h"
#include "replay/calls.h"
#include "replay/fields/roles.h"
#include "replay/given_ids.h"

/* Rows are counted in blocks of this many ids. */
#define ROW_COUNT_BLOCK 1024

/* A cached result of row_count.c: a block in which every id has a row. */
typedef struct {
    _Atomic uint64_t mark;                    /* identifies the block; see count_block() */
    _Atomic uint64_t least_frame, most_frame; /* the range of its rows' oldest frame ids */
} full_block;

/* One mapping of a table's ring, with all that this process has worked out about it. */
typedef struct {
    binding binding;
    /* From 1. Old bindings are freed, so state that outlives a call keeps this number, not a pointer. */
    uint64_t number;
    uint64_t lineage;               /* the same after a restore, and new after clear() */
    uint64_t origin;                /* new after a restore, and the same after a resize */
    uint64_t first_id, loaded_head; /* as in `shared` */
    table_shared *shared;
    table_layout layout;
    field_roles roles;              /* guarded by the table's `bindings_lock` */
    _Atomic uint32_t names_version; /* `shared->names_version` when the roles were found */
    const spill_index *index;       /* NULL unless the table spills */
    size_t row_count_blocks;
    _Atomic uint64_t size_reached; /* the largest min_size that the table was seen to reach */
    _Atomic uint64_t swept;        /* the id up to which leaves_sweep() has come */
    _Atomic uint64_t gapless_end;  /* window_size() has found a row at each id of the window below this */
    full_block full_blocks[];      /* a ring, indexed by block number */
} table_binding;

struct rlshm_table {
    resource resource;
    _Atomic unsigned references; /* one for the user, and one for each open writer, mix and mirror */
    _Atomic uint64_t capacity;
    rlshm_tree *_Atomic schema; /* set once */
    _Atomic double alpha;
    _Atomic uint64_t min_size; /* as of the last open; used while the table has no fields */
    rlshm_writer *own_writer;
    rlshm_table *_Atomic frames; /* the frames table; NULL until one is needed */
    /* In a frames table, the table that it belongs to; otherwise this table itself. Calls and bindings are
     * counted on the main table for both. */
    rlshm_table *main_table;
    lock bindings_lock; /* held to install or free bindings, the frames table's too */
    binding_count bindings;
    given_ids given;
    /* Writes through this object bypass the rate limit. */
    bool is_preloading;

    lock episode_index_lock;
    struct episode_index *episode_index, *stream_index;

    directory spill_directory;         /* the newest binding's; older ones find their files gone */
    chunk_reader *_Atomic idle_reader; /* for spilled rows, kept from call to call */

    _Atomic uint64_t seed, draws;
    _Atomic uint32_t seeded_in; /* the process generation that set the seed */

    size_t options_bytes;
    _Alignas(8) char options[MAX_OPTIONS_BYTES];
};

/* Every public function that uses a binding starts with this. A binding that the function acquires then stays
 * valid until the end of the block, or until the function's next table_acquire(). */
#define ENTER_TABLE(table)                                                                                   \
    AUTO(call_leave) __attribute__((unused)) const table_call call = call_enter(&(table)->bindings)

/* What to do about a table whose fields are not fixed yet. */
typedef enum {
    UNDEFINED_PEEK,  /* give a NULL binding */
    UNDEFINED_AWAIT, /* wait until a writer fixes the fields */
    UNDEFINED_WRITE, /* fix them from this object's schema; fail if it has none */
} if_undefined;

/* The slow path of table_acquire(): opens the table by name, and installs a new binding. */
rlshm_result table_reopen(rlshm_table *table, if_undefined policy, waiter *wait, table_binding **out);

/* Gives a live binding. The supervisor is asked only if the current binding is not live. */
static inline rlshm_result table_acquire(rlshm_table *table, if_undefined policy, waiter *wait,
                                         table_binding **out) {
    *out = (table_binding *)resource_live_binding(&table->resource);
    return LIKELY(*out) ? RLSHM_OK : table_reopen(table, policy, wait, out);
}

/* Sends a request to whichever table has this name now. The table need not have fields. */
rlshm_result table_request(rlshm_table *table, request message, double timeout_s);

/* Fails unless the table knows where its episodes end. */
rlshm_result table_require_episodes(const rlshm_table *table, const table_binding *binding);

/* Gets `spill_directory` from the supervisor, which creates the directory again if it was deleted. */
rlshm_result table_find_spill(rlshm_table *table, uint64_t resource_id, waiter *wait);

/* Called before a wait, so that a sleeping thread does not keep old bindings from being freed. `binding`
 * stays valid. The caller must not go on using a binding of the frames table that it acquired earlier. */
void table_release_old_bindings(rlshm_table *table, const table_binding *binding);

/* Gives the fields' roles, including those that other clients have named since the table was opened. Returns
 * RESULT_STALE if the binding has been replaced. */
rlshm_result table_roles(rlshm_table *table, table_binding *binding, waiter *wait, field_roles *out);

/* The ids below this name the same rows in `binding` as in an earlier table of that lineage and origin. */
static inline uint64_t binding_kept_end(const table_binding *binding, uint64_t lineage, uint64_t origin) {
    if (binding->lineage != lineage)
        return 0;
    return binding->origin == origin ? UINT64_MAX : binding->loaded_head;
}

static inline priority_tree binding_tree(const table_binding *binding) {
    return layout_tree(&binding->layout, binding->shared);
}

/* Filters the result of a call on the frames table. clear() removes that table, so "not found" then means
 * that the caller should start again, not fail. */
static inline rlshm_result stale_if_cleared(void *table_segment, rlshm_result result) {
    return result == RLSHM_E_NOT_FOUND && !segment_is_live(table_segment) ? RESULT_STALE : result;
}

/* The range of ids that a table held at one moment. An id in the range may have no row: it is then a gap. */
typedef struct {
    const table_binding *binding;
    uint64_t first, count;
    uint64_t first_slot;
    /* Set by window_open() if the table shares frames. A row that needs a frame below `first_frame` is
     * gone. */
    const table_binding *frames;
    uint64_t first_frame;
} window;

/* Fills the window in place: a copy of it would have to wait for these stores. */
ALWAYS_INLINE void window_set_now(const table_binding *binding, window *out) {
    uint64_t head = atomic_load(&binding->shared->head) & INT64_MAX;
    out->binding = binding;
    out->first = oldest_id(binding->first_id, head, binding->layout.capacity);
    out->count = head - out->first;
    out->first_slot = out->first % binding->layout.slots;
    out->frames = NULL;
    out->first_frame = 0;
}

static inline window window_now(const table_binding *binding) {
    window now;
    window_set_now(binding, &now);
    return now;
}

/* Sets the window's `frames` and `first_frame`. Returns RESULT_STALE if the binding is no longer live. */
rlshm_result window_add_frames(rlshm_table *table, waiter *wait, window *window);

static inline rlshm_result window_open(rlshm_table *table, const table_binding *binding, waiter *wait,
                                       window *out) {
    fault_point("window.opening");
    window_set_now(binding, out);
    return UNLIKELY(binding->layout.frames.stacks) ? window_add_frames(table, wait, out) : RLSHM_OK;
}

/* Once a ring is replaced, its files are deleted and any thread may map zeros over it. Its rows then read as
 * gaps. So a call that acts on the lack of a row checks this after its reads, and otherwise starts again. */
static inline rlshm_result window_check_live(const window *window) {
    bool is_live = (!window->binding || binding_is_live(&window->binding->binding)) &&
                   (!window->frames || binding_is_live(&window->frames->binding));
    return LIKELY(is_live) ? RLSHM_OK : RESULT_STALE;
}

/* Acquires a binding and opens its window. If the table has no fields yet, the window is empty and has no
 * binding. */
rlshm_result table_current_window(rlshm_table *table, double timeout_s, window *out);

static inline bool window_has(const window *window, uint64_t id) {
    return id - window->first < window->count;
}

/* The slot of an id in the window. Only for a table that does not spill. */
static inline row_header *window_row(const window *window, uint64_t id) {
    const table_layout *layout = &window->binding->layout;
    uint64_t slot = window->first_slot + (id - window->first);
    return layout_row(layout, window->binding->shared, slot >= layout->slots ? slot - layout->slots : slot);
}

static inline bool window_stores(const window *window, uint64_t id) {
    return window_has(window, id) && row_is_committed(window_row(window, id), id);
}

/* The window's first `count` ids, or its last. */
static inline window window_end(const window *whole, bool is_newest, uint64_t count) {
    window part = *whole;
    part.count = MIN(count, whole->count);
    if (is_newest && whole->binding) {
        part.first += whole->count - part.count;
        part.first_slot = part.first % whole->binding->layout.slots;
    }
    return part;
}

/* In row_count.c: counts the stored rows. If `ids` is not NULL, it gets their ids, and must have room for
 * `window->count`. */
rlshm_result window_count(rlshm_table *table, const window *window, int64_t *ids, int64_t *count);
/* Only counts them. */
rlshm_result window_size(rlshm_table *table, const window *whole, int64_t *size);

/* In writer.c. These take no reference to the table, so the table's own writer does not keep it open. */
rlshm_result writer_new(rlshm_table *table, int64_t envs, rlshm_writer **out);
void writer_free(rlshm_writer *writer);
