/* Copies rows from the ring into disk records: the supervisor's half of the protocol in replay/rows.h. */
#include "replay/server/server.h"
#include "shm/presence.h"

rlshm_result ring_reader_init(ring_reader *source, const server_resource *table) {
    source->presence_fd = -1;
    source->shared = ring_of(table);
    if (!layout_of(table, &source->layout))
        return fail(RLSHM_E_SYSTEM, "cannot work out the layout of table \"%s\"", table->record->name);
    return presence_open(resource_segment_at(table, SLOT_RING)->segment.fd, PRESENCE_MAPPED, true,
                         &source->presence_fd);
}

void ring_reader_deinit(ring_reader *source) {
    close_at(&source->presence_fd);
}

void hold_advance(const ring_reader *source, _Atomic uint64_t *hold, uint64_t id) {
    atomic_store(hold, hold_at(id + source->layout.slots));
    event_signal(&source->shared->room);
}

/* Raises `closed` past `id`, which pairs with the check in claim_run(). A checkpoint and a spiller may both
 * be raising it. */
static void close_past(table_shared *shared, uint64_t id) {
    uint64_t closed = atomic_load(&shared->closed);
    while (closed <= id && !atomic_compare_exchange_weak(&shared->closed, &closed, id + 1))
        continue;
}

/* Whether the id's writer may yet commit it without help. */
static bool may_still_commit(uint64_t stamp, uint64_t id) {
    return stamp == stamp_of(id, ROW_CLAIMED) || stamp == stamp_of(0, ROW_EMPTY) ||
           (stamp_id(stamp) < id && !stamp_is_held(stamp));
}

/* Decides an id's fate: if it is not committed after this call, it never will be. Revoking leaves a gap, so a
 * writer that is merely slow gets until `wait_until_ns` first. */
static void await_or_revoke(const ring_reader *source, row_header *row, uint64_t id) {
    while (may_still_commit(atomic_load(&row->stamp), id) && clock_ns() < source->wait_until_ns)
        usleep(100);
    if (row_is_committed(row, id))
        return;
    close_past(source->shared, id);
    fault_point("supervisor.closed");
    atomic_compare_exchange_strong(&row->stamp, &(uint64_t){stamp_of(id, ROW_CLAIMED)},
                                   stamp_of(id, ROW_REVOKED));
}

static inline bool copy_if_committed(const row_header *row, uint64_t id, uint64_t stride, char *record) {
    if (UNLIKELY(!row_is_committed(row, id)))
        return false;
    memcpy(record, row, stride);
    atomic_thread_fence(memory_order_acquire); /* as in gather_block() */
    return row_is_committed(row, id);
}

bool row_to_record_if_resident(const ring_reader *source, uint64_t id, char *record) {
    const table_layout *layout = &source->layout;
    return copy_if_committed(layout_row(layout, source->shared, id % layout->slots), id, layout->stride,
                             record);
}

/* A later id that the head has not reached is a stray write. That costs one row, and must not fail every
 * checkpoint from now on. */
static bool was_overwritten(const ring_reader *source, const row_header *row, uint64_t id) {
    return stamp_id(atomic_load(&row->stamp)) > id &&
           (atomic_load(&source->shared->head) & MAX_ROW_ID) > id + source->layout.slots;
}

bool rows_to_records(ring_reader *source, uint64_t first, uint64_t count, char *records) {
    const table_layout *layout = &source->layout;
    bool intact = true;
    uint64_t slot = first % layout->slots;
    for (uint64_t id = first; id < first + count; id++, records += layout->stride) {
        row_header *row = layout_row(layout, source->shared, slot);
        slot = slot + 1 == layout->slots ? 0 : slot + 1;
        if (UNLIKELY(!row_is_committed(row, id)))
            await_or_revoke(source, row, id);
        if (LIKELY(copy_if_committed(row, id, layout->stride, records)))
            continue;
        intact &= !was_overwritten(source, row, id);
        record_make_gap(records, layout->stride);
    }
    return intact;
}

typedef struct {
    char *to;
    uint64_t bytes;
} cell_copy;

static void copy_cell(void *context, const char *cell) {
    const cell_copy *copy = context;
    memcpy(copy->to, cell, copy->bytes);
}

void cells_to_records(ring_reader *source, uint64_t first, uint64_t count, char *records) {
    const table_layout *layout = &source->layout;
    cell_pool pool = cells_of(layout, source->shared);
    uint64_t record_bytes = CELL_RECORD_HEAD_BYTES + layout->cell_bytes;
    for (uint64_t id = first; id < first + count; id++, records += record_bytes) {
        row_header *row = layout_row(layout, source->shared, id % layout->slots);
        if (!row_is_committed(row, id))
            await_or_revoke(source, row, id);
        bool is_stored = cell_read(&pool, id, copy_cell,
                                   &(cell_copy){records + CELL_RECORD_HEAD_BYTES, layout->cell_bytes});
        memset(records, 0, is_stored ? CELL_RECORD_HEAD_BYTES : record_bytes);
        ((uint64_t *)records)[1] = is_stored ? id : GAP_LINK;
    }
}
