#include "replay/fields/cells.h"

/* A word has a count of changes, the seat of the last swap, and a cell. A word or a seat holds its cell's
 * number XOR that of its first cell, so that zeroed memory is a valid pool. */
#define CELL_MASK UINT32_MAX
#define SEAT_SHIFT 32
#define ONE_CHANGE ((uint64_t)CELL_SEATS << SEAT_SHIFT)
#define ONE_SERIAL ((uint64_t)1 << 32)

static rlshm_result mark_mutable(table_layout *layout, field *field) {
    field->is_mutable = true;
    return field->frames
               ? fail(RLSHM_E_SCHEMA,
                      "field %s is in mutable=, so it cannot share frames, be compressed or vary in length",
                      PATH_TEXT(layout->schema, field->node))
               : RLSHM_OK;
}

rlshm_result cells_plan(const table_spec *spec, table_layout *layout) {
    TRY(layout_mark_named(spec, EXTRA_MUTABLE, layout, mark_mutable));
    uint64_t end = 0;
    for (field *each = layout->fields; each < layout->fields + layout->field_count; each++)
        if (each->is_mutable) {
            each->stored_bytes = 0;
            each->cell_offset = end;
            end += round_up(MAX(each->bytes, 1), sizeof(uint64_t)); /* so that there are cells */
        }
    layout->cell_bytes = end >= KIB ? round_up(end, CACHE_LINE) : end;
    if (end && spec->options.capacity > MAX_CAPACITY / 2)
        return fail(RLSHM_E_NO_SPACE, "a table with mutable= holds at most %u rows", MAX_CAPACITY / 2);
    return RLSHM_OK;
}

static uint64_t words_bytes(const table_layout *layout) {
    return round_up(layout->slots * sizeof(uint64_t), CACHE_LINE);
}

uint64_t cells_segment_bytes(const table_layout *layout) {
    return layout->cell_bytes ? CACHE_LINE + CELL_SEATS * sizeof(cell_seat) + words_bytes(layout) +
                                    (layout->slots + CELL_SEATS) * layout->cell_bytes
                              : 0;
}

cell_pool cells_of(const table_layout *layout, table_shared *shared) {
    char *seats = (char *)shared + round_up(ROWS_OFFSET + layout->slots * layout->stride, CACHE_LINE);
    char *words = seats + CELL_SEATS * sizeof(cell_seat);
    return (cell_pool){layout, shared, (cell_seat *)seats, (_Atomic uint64_t *)words,
                       words + words_bytes(layout)};
}

/* The number of the cell in a word or a spare, which another process may have damaged. */
static uint64_t cell_in(const cell_pool *pool, uint64_t holder, uint64_t first_cell) {
    uint64_t cell = (holder & CELL_MASK) ^ first_cell;
    return cell < pool->layout->slots + CELL_SEATS ? cell : first_cell;
}

static char *cell_at(const cell_pool *pool, uint64_t cell) {
    return pool->cells + cell * pool->layout->cell_bytes;
}

static uint64_t first_spare(const cell_pool *pool, const cell_seat *seat) {
    return pool->layout->slots + (uint64_t)(seat - pool->seats);
}

/* The value of a seat's `spare` after its swap has given it `cell`. */
static uint64_t next_spare(const cell_pool *pool, const cell_seat *seat, uint64_t spare, uint64_t cell) {
    return ((spare & ~(uint64_t)CELL_MASK) + ONE_SERIAL) | ((cell ^ first_spare(pool, seat)) & CELL_MASK);
}

char *cell_claim(const cell_pool *pool, uint64_t slot) {
    return cell_at(pool, cell_in(pool, atomic_fetch_add(&pool->words[slot], ONE_CHANGE), slot));
}

void cell_prefetch(const cell_pool *pool, uint64_t id) {
    uint64_t slot = id % pool->layout->slots;
    uint64_t word = atomic_load_explicit(&pool->words[slot], memory_order_relaxed);
    const char *cell = cell_at(pool, cell_in(pool, word, slot));
    for (uint64_t at = 0; at < pool->layout->cell_bytes; at += 4 * KIB)
        __builtin_prefetch(cell + at, 0, 2);
}

bool cell_read(const cell_pool *pool, uint64_t id, cell_reader *copy, void *context) {
    uint64_t slot = id % pool->layout->slots;
    const row_header *row = layout_row(pool->layout, pool->shared, slot);
    while (row_is_committed(row, id)) {
        uint64_t word = atomic_load(&pool->words[slot]);
        fault_point("cell.found");
        copy(context, cell_at(pool, cell_in(pool, word, slot)));
        /* Pairs with the swap or the count that comes before any change to this cell. */
        atomic_thread_fence(memory_order_acquire);
        if (atomic_load(&pool->words[slot]) == word)
            return row_is_committed(row, id);
    }
    return false;
}

/* Finishes the swap that made `word`. A cell is in a word and a spare at once only between the two steps of
 * that swap. False if the word has changed, so that nothing can be told from it. */
static bool settle(const cell_pool *pool, uint64_t slot, uint64_t word) {
    cell_seat *seat = &pool->seats[(word >> SEAT_SHIFT) % CELL_SEATS];
    uint64_t spare = atomic_load(&seat->spare);
    if (cell_in(pool, spare, first_spare(pool, seat)) != cell_in(pool, word, slot))
        return true;
    uint64_t replaced = atomic_load(&seat->replaced);
    if (atomic_load(&pool->words[slot]) != word)
        return false;
    atomic_compare_exchange_strong(&seat->spare, &spare, next_spare(pool, seat, spare, replaced));
    return true;
}

cell_seat *seat_take(const cell_pool *pool, uint32_t client_slot) {
    for (cell_seat *seat = pool->seats; seat < pool->seats + CELL_SEATS; seat++) {
        if (atomic_load(&seat->owner) ||
            !atomic_compare_exchange_strong(&seat->owner, &(uint32_t){0}, client_slot + 1))
            continue;
        uint64_t slot = atomic_load(&seat->slot) % pool->layout->slots;
        while (!settle(pool, slot, atomic_load(&pool->words[slot])))
            continue;
        return seat;
    }
    return NULL;
}

void seat_release(cell_seat *seat) {
    atomic_store(&seat->owner, 0);
}

uint64_t seats_reap(const cell_pool *pool, uint32_t client_slot) {
    uint64_t freed = 0;
    for (cell_seat *seat = pool->seats; seat < pool->seats + CELL_SEATS; seat++)
        freed += atomic_compare_exchange_strong(&seat->owner, &(uint32_t){client_slot + 1}, 0);
    return freed;
}

bool cell_replace(const cell_pool *pool, cell_seat *seat, uint64_t id, cell_filler *fill, void *context) {
    uint64_t slot = id % pool->layout->slots, spare = atomic_load(&seat->spare);
    uint64_t own = cell_in(pool, spare, first_spare(pool, seat));
    const row_header *row = layout_row(pool->layout, pool->shared, slot);
    for (;;) {
        uint64_t word = atomic_load(&pool->words[slot]), old = cell_in(pool, word, slot);
        /* After the load of the word: a writer that claims the slot from now on changes the word. */
        if (!row_is_committed(row, id))
            return false;
        fill(context, cell_at(pool, own), cell_at(pool, old));
        settle(pool, slot, word);
        /* The swap publishes these two stores, to whoever finishes it. */
        atomic_store_explicit(&seat->slot, slot, memory_order_relaxed);
        atomic_store_explicit(&seat->replaced, old, memory_order_release);
        fault_point("cell.filled");
        uint64_t swapped = (word / ONE_CHANGE + 1) * ONE_CHANGE |
                           (uint64_t)(seat - pool->seats) << SEAT_SHIFT | (own ^ slot);
        if (!atomic_compare_exchange_strong(&pool->words[slot], &word, swapped))
            continue;
        fault_point("cell.swapped");
        atomic_store_explicit(&seat->spare, next_spare(pool, seat, spare, old), memory_order_release);
        return true;
    }
}
