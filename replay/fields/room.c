/* Keeps the ring of blocks (packed.h) large enough for all of its table's rows.
 *
 * The ring's `needed_id` is at or below every block that a row needs. While a write stays within a lap of it,
 * nothing else is checked. Otherwise the writer finds the id anew from the rows, and if that leaves little
 * room, it has the supervisor move the blocks to a larger ring.
 *
 * A ring that spills has a large capacity from the start, and the spiller deletes the files below
 * `needed_id`. So there the id is also found anew whenever the head reaches `recheck_at`.
 */
#include "base/text.h"
#include "replay/fetch.h"
#include "replay/fields/packed.h"
#include "replay/resize.h"

#define HEADERS_AT_ONCE 512
/* Slots that stopped writers hold use up ids too. */
#define SKIPPED_BLOCKS (4 * MAX_RUN)
/* With less than this share of the ring free, it grows. That also bounds how often the rows are read. */
#define FREE_SHARE 32
/* A ring grows to this much more than its table is expected to need, but within these factors of its size. */
#define HEADROOM 1.08
#define LEAST_GROWTH 1.08
#define MOST_GROWTH 4.0

static rlshm_result find_needed_id(rlshm_table *table, const window *rows, uint64_t *out) {
    window blocks = window_now(rows->frames);
    /* Until a row has left the table, the oldest blocks may be those of a row that is still being written. */
    *out = rows->first == 0 ? blocks.first : frames_oldest_usable(&rows->binding->layout.frames, &blocks);
    if (rows->first == 0)
        return RLSHM_OK;
    will_block();
    for (uint64_t first = rows->first, end = first + rows->count; first < end; first += HEADERS_AT_ONCE) {
        wanted_row headers[HEADERS_AT_ONCE];
        size_t count = MIN(HEADERS_AT_ONCE, end - first);
        for (size_t i = 0; i < count; i++)
            headers[i] = (wanted_row){.id = first + i};
        TRY(table_read_headers(table, rows, headers, count));
        for (const wanted_row *row = headers; row < headers + count; row++)
            if (row->stored && row->oldest_frame >= blocks.first)
                *out = MIN(*out, row->oldest_frame);
    }
    return RLSHM_OK;
}

/* `used` is how many blocks the rows would take with the write. */
static rlshm_result grow(rlshm_table *table, const window *rows, uint64_t used, waiter *wait) {
    double capacity = (double)rows->frames->layout.capacity,
           least = MAX(capacity, (double)used) * LEAST_GROWTH;
    double expected = (double)used / (double)MAX(rows->count, 1) * (double)rows->binding->layout.capacity;
    double wanted = MAX(least, MIN(expected * HEADROOM, MIN(capacity * MOST_GROWTH, MAX_CAPACITY)));
    rlshm_result result = ring_resize(table->frames, (uint64_t)wanted, true, wait);
    if (result == RLSHM_E_NO_SPACE && wanted > least)
        result = ring_resize(table->frames, (uint64_t)least, true, wait);
    return stale_if_cleared(rows->binding->shared, result);
}

void room_release(block_promise *promise) {
    if (promise->shared)
        atomic_fetch_sub(&promise->shared->promised, promise->count);
    promise->shared = NULL;
}

rlshm_result room_promise(rlshm_table *table, const table_binding *binding, uint64_t count,
                          uint64_t keeps_from, waiter *wait, block_promise *out) {
    for (;; room_release(out)) {
        window rows;
        TRY(window_open(table, binding, wait, &rows));
        ASSERT(rows.frames);
        table_shared *shared = rows.frames->shared;
        uint64_t capacity = rows.frames->layout.capacity;
        *out = (block_promise){shared, count};
        uint64_t promised = atomic_fetch_add(&shared->promised, count) + count;
        uint64_t end = atomic_load(&shared->head) + promised + SKIPPED_BLOCKS;
        uint64_t needed_id = atomic_load(&shared->needed_id);
        bool spills = rows.frames->index != NULL;
        if (LIKELY(end <= MIN(needed_id, keeps_from) + capacity && (!spills || end < shared->recheck_at)))
            return RLSHM_OK;
        TRY(find_needed_id(table, &rows, &needed_id));
        /* The rows of a ring that has been replaced may have read as gaps. */
        if (!binding_is_live(&binding->binding))
            return RESULT_STALE;
        if (!binding_is_live(&rows.frames->binding))
            continue;
        needed_id = MIN(needed_id, keeps_from);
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
