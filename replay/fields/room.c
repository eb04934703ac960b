/* Keeps the ring of blocks (packed.h) large enough for all of its table's rows.
 *
 * The ring's `needed_id` is at or below every block that a row needs, and no writer reserves an id more than
 * a lap above it (write_guard in writer.h). A writer that would, finds the id anew from the rows. If that
 * leaves little room, it has the supervisor move the blocks to a larger ring. Room is never set aside for a
 * writer, so one that stops or dies holds none.
 *
 * Blocks are written before their row, so a slow writer's blocks may be given up. The finder first raises the
 * table's `usable_from`, and then looks at the unfinished rows. A writer first fills its row, and then looks
 * at `usable_from`. So the finder keeps the row's blocks, or the writer gives up the row and writes them
 * again.
 *
 * A ring that spills has a large capacity from the start, and the spiller deletes the files below
 * `needed_id`. So there the id is also found anew whenever the head reaches `recheck_at`.
 */
#include "base/text.h"
#include "replay/fetch.h"
#include "replay/fields/packed.h"
#include "replay/resize.h"

#define SCANNED_AT_ONCE 512
/* Slots that stopped writers hold use up ids too. */
#define SKIPPED_BLOCKS (4 * MAX_RUN)
/* With less than this share of the ring free, it grows. That also bounds how often the rows are read. */
#define FREE_SHARE 32
/* A ring grows to this much more than its table is expected to need, but within these factors of its size. */
#define HEADROOM 1.05
#define LEAST_GROWTH 1.08
#define MOST_GROWTH 4.0

/* The oldest block that a row names while it is being written. Before the row is filled, that is an older
 * row's block, which does no harm. */
static uint64_t oldest_of_unfinished(const table_binding *binding, uint64_t id) {
    const row_header *row = layout_row(&binding->layout, binding->shared, id % binding->layout.slots);
    wanted_row found = {.id = id, .oldest_frame = UINT64_MAX};
    if (atomic_load(&row->stamp) == stamp_of(id, ROW_CLAIMED))
        read_link(&binding->layout, row, &found);
    return found.oldest_frame;
}

/* A pass over a table's rows. */
typedef struct {
    uint64_t first; /* the id to start at; afterwards, the first that had no row */
    uint64_t needed_id;
    bool counts_unfinished;
} row_scan;

static rlshm_result scan_rows(rlshm_table *table, const window *rows, row_scan *scan) {
    uint64_t first = MAX(scan->first, rows->first), end = rows->first + rows->count;
    for (scan->first = end; first < end; first += SCANNED_AT_ONCE) {
        wanted_row headers[SCANNED_AT_ONCE];
        size_t count = MIN(SCANNED_AT_ONCE, end - first);
        /* The unfinished rows come first, so that a row which is committed meanwhile is seen once at least.
         */
        for (size_t i = 0; i < count; i++) {
            headers[i] = (wanted_row){.id = first + i};
            uint64_t oldest =
                scan->counts_unfinished ? oldest_of_unfinished(rows->binding, first + i) : UINT64_MAX;
            if (oldest >= rows->first_frame)
                scan->needed_id = MIN(scan->needed_id, oldest);
        }
        TRY(table_read_headers(table, rows, headers, count));
        for (const wanted_row *row = headers; row < headers + count; row++) {
            if (!row->stored)
                scan->first = MIN(scan->first, row->id);
            else if (row->oldest_frame >= rows->first_frame)
                scan->needed_id = MIN(scan->needed_id, row->oldest_frame);
        }
    }
    return RLSHM_OK;
}

static rlshm_result find_needed_id(rlshm_table *table, const window *rows, uint64_t keeps_from,
                                   uint64_t *out) {
    window blocks = window_now(rows->frames);
    *out = blocks.first;
    if (rows->first == 0) /* no row has left the table yet */
        return RLSHM_OK;
    will_block();
    _Atomic uint64_t *usable_from = &rows->binding->shared->usable_from;
    uint64_t usable = atomic_load(usable_from),
             recent = frames_oldest_usable(&rows->binding->layout.frames, &blocks);
    /* The caller's blocks may have been given up already. */
    row_scan scan = {.needed_id = MIN(recent, MAX(keeps_from, usable))};
    TRY(scan_rows(table, rows, &scan));
    while (usable < scan.needed_id && !atomic_compare_exchange_weak(usable_from, &usable, scan.needed_id))
        continue;
    atomic_thread_fence(memory_order_seq_cst); /* pairs with guard_holds() */
    window newer = window_now(rows->binding);
    newer.first_frame = rows->first_frame;
    scan.counts_unfinished = true;
    TRY(scan_rows(table, &newer, &scan));
    *out = scan.needed_id;
    return RLSHM_OK;
}

/* `used` is how many blocks the rows would take with the write. */
static rlshm_result grow(rlshm_table *table, const window *rows, uint64_t used, waiter *wait) {
    double capacity = (double)rows->frames->layout.capacity,
           least = MAX(capacity, (double)used) * LEAST_GROWTH;
    double expected = (double)used / (double)MAX(rows->count, 1) * (double)rows->binding->layout.capacity;
    double wanted = MAX(least, MIN(expected * HEADROOM, MIN(capacity * MOST_GROWTH, MAX_CAPACITY)));
    rlshm_result result =
        ring_resize(table->frames, (resize_request){.capacity = (uint64_t)wanted, .only_grows = true}, wait);
    if (result == RLSHM_E_NO_SPACE && wanted > least)
        result = ring_resize(table->frames, (resize_request){.capacity = (uint64_t)least, .only_grows = true},
                             wait);
    return stale_if_cleared(rows->binding->shared, result);
}

rlshm_result room_make(rlshm_table *table, const table_binding *binding, uint64_t count, uint64_t keeps_from,
                       waiter *wait, block_room *out) {
    for (;;) {
        window rows;
        TRY(window_open(table, binding, wait, &rows));
        ASSERT(rows.frames);
        table_shared *shared = rows.frames->shared;
        uint64_t capacity = rows.frames->layout.capacity;
        uint64_t end = atomic_load(&shared->head) + count + SKIPPED_BLOCKS;
        uint64_t needed_id = atomic_load(&shared->needed_id);
        bool spills = rows.frames->index != NULL;
        *out = (block_room){.ring = rows.frames, .most_head = needed_id + capacity};
        if (LIKELY(end <= out->most_head && (!spills || end < shared->recheck_at)))
            return RLSHM_OK;
        TRY(find_needed_id(table, &rows, keeps_from, &needed_id));
        /* The rows of a ring that has been replaced may have read as gaps. */
        if (!binding_is_live(&binding->binding))
            return RESULT_STALE;
        if (!binding_is_live(&rows.frames->binding))
            continue;
        atomic_store(&shared->needed_id, needed_id);
        uint64_t used = end - MIN(needed_id, end);
        if (spills && used + capacity / FREE_SHARE > capacity)
            return fail(RLSHM_E_NO_SPACE,
                        "table \"%s\": its compressed, ragged and text fields would take more than %s on "
                        "disk, which is the most for its memory=",
                        table->resource.name, SIZE_TEXT(capacity * rows.frames->layout.stride));
        shared->recheck_at = MIN(end + MAX(used / FREE_SHARE, rows.frames->layout.spill.chunk_rows),
                                 needed_id + capacity - capacity / FREE_SHARE);
        if (used + capacity / FREE_SHARE > capacity)
            TRY(grow(table, &rows, used, wait));
    }
}
