#include "replay/gather.h"

#include "base/pool.h"
#include "replay/fields/cells.h"
#include "tensor/copy.h"

/* Rows are copied in blocks of this many. A block's cache misses overlap, and its rows stay in the
 * first-level cache, and their pages in the first-level TLB, while each field is copied. */
#define BLOCK 56
#define PREFETCH_BYTES (4 * CACHE_LINE)
#define CELLS_AHEAD 12
#define CELLS_AHEAD_BYTES (4 * KIB)

typedef struct {
    const window *window;
    int64_t *ids;
    size_t count, piece_rows;
    char *const *columns;
    bool bypasses_cache;
    _Atomic size_t lost;
} gather_task;

/* The rows of the block after the one being copied. */
typedef struct {
    char **rows;
    size_t at, count, fetched;
} lookahead;

/* Prefetches into the second-level cache, which can have more misses under way than the first. */
ALWAYS_INLINE void prefetch_rows(const gather_task *task, lookahead *next, size_t count) {
    const window window = *task->window;
    size_t last = MIN(window.binding->layout.stride, PREFETCH_BYTES) - 1;
    size_t i = next->fetched, end = next->fetched = MIN(i + count, next->count);
    for (; i < end; i++) {
        char *row = next->rows[i] = (char *)window_row(&window, (uint64_t)task->ids[next->at + i]);
        __builtin_prefetch(row, 0, 2);
        __builtin_prefetch(row + last, 0, 2);
        for (size_t offset = CACHE_LINE; UNLIKELY(offset + CACHE_LINE / 2 <= last); offset += CACHE_LINE)
            __builtin_prefetch(row + offset, 0, 2);
    }
}

typedef struct {
    const gather_task *task;
    size_t index;
} cell_output;

static void copy_cell(void *context, const char *cell) {
    const cell_output *output = context;
    const gather_task *task = output->task;
    const table_layout *layout = &task->window->binding->layout;
    for (size_t f = 0; f < layout->field_count; f++) {
        const field *field = &layout->fields[f];
        if (field->is_mutable && task->columns[f])
            copy_either_way(task->columns[f] + output->index * field->bytes, cell + field->cell_offset,
                            field->bytes, task->bypasses_cache);
    }
}

/* The caller's check of the stamps finds the rows whose cells could not be read. */
static __attribute__((noinline)) void gather_cells(const gather_task *task, size_t at, size_t count) {
    cell_pool pool = cells_of(&task->window->binding->layout, task->window->binding->shared);
    for (size_t i = at; i < at + count; i++)
        __builtin_prefetch(&pool.words[(uint64_t)task->ids[i] % pool.layout->slots]);
    /* Updates scatter the cells, even those of rows that follow each other. */
    size_t ahead = MIN(CELLS_AHEAD_BYTES / pool.layout->cell_bytes + 1, CELLS_AHEAD);
    for (size_t i = at, fetched = at; i < at + count; i++) {
        for (; fetched <= i + ahead && fetched < at + count; fetched++)
            cell_prefetch(&pool, (uint64_t)task->ids[fetched]);
        cell_read(&pool, (uint64_t)task->ids[i], copy_cell, &(cell_output){task, i});
    }
}

static size_t gather_block(const gather_task *task, size_t at, size_t count, char *const *rows,
                           lookahead *next) {
    const table_layout *layout = &task->window->binding->layout;
    int64_t *ids = task->ids + at;
    bool whole[BLOCK];
    /* A core stalls on more than a dozen or so misses, so the fetches are spread between the copies. */
    size_t share = next->count / (layout->field_count + 1) + 1;
    prefetch_rows(task, next, share);
    for (size_t i = 0; i < count; i++)
        whole[i] = row_is_committed((row_header *)rows[i], (uint64_t)ids[i]);
    fault_point("table.checked");
    for (size_t f = 0; f < layout->field_count; f++) {
        const field *field = &layout->fields[f];
        size_t width = task->columns[f] ? field->stored_bytes : 0;
        if (task->bypasses_cache && width >= KIB)
            for (size_t i = 0; i < count; i++)
                copy_nontemporal(task->columns[f] + (at + i) * width, rows[i] + field->offset, width);
        else if (width > 0)
            copy_gather(task->columns[f] + at * width, rows, field->offset, width, count);
        if (next->fetched < next->count)
            prefetch_rows(task, next, share);
        fault_point("table.copying");
    }
    if (UNLIKELY(layout->cell_bytes))
        gather_cells(task, at, count);
    /* Pairs with the fence in claim_run(): if a writer's bytes were copied, its claim is seen below. */
    atomic_thread_fence(memory_order_acquire);
    size_t lost = 0;
    for (size_t i = 0; i < count; i++)
        if (UNLIKELY(!whole[i] || !row_is_committed((row_header *)rows[i], (uint64_t)ids[i]))) {
            ids[i] = NO_ROW;
            lost++;
        }
    return lost;
}

/* Each block is fetched while the one before it is copied. */
static size_t gather_range(const gather_task *task, size_t at, size_t end) {
    char *rows[2][BLOCK];
    size_t lost = 0;
    lookahead next = {.rows = rows[0], .at = at, .count = MIN(BLOCK, end - at), .fetched = 0};
    prefetch_rows(task, &next, BLOCK);
    for (int side = 0; at < end; at = next.at, side ^= 1) {
        size_t count = next.count;
        next = (lookahead){
            .rows = rows[side ^ 1], .at = at + count, .count = MIN(BLOCK, end - at - count), .fetched = 0};
        lost += gather_block(task, at, count, rows[side], &next);
    }
    return lost;
}

static void gather_piece(void *context, size_t piece) {
    gather_task *task = context;
    size_t at = piece * task->piece_rows;
    atomic_fetch_add(&task->lost, gather_range(task, at, MIN(at + task->piece_rows, task->count)));
}

size_t gather(const window *window, int64_t *ids, size_t count, char *const *columns) {
    uint64_t stride = window->binding->layout.stride + window->binding->layout.cell_bytes,
             bytes = count * stride;
    gather_task task = {.window = window,
                        .ids = ids,
                        .count = count,
                        .piece_rows = 0,
                        .columns = columns,
                        .bypasses_cache = bytes >= NONTEMPORAL_BATCH_BYTES,
                        .lost = 0};
    if (bytes < LONG_COPY_BYTES)
        return gather_range(&task, 0, count);
    will_block();
    task.piece_rows = MAX(POOL_PIECE_BYTES / stride, 1);
    pool_run(gather_piece, &task, round_up(count, task.piece_rows) / task.piece_rows, bytes);
    return task.lost;
}
