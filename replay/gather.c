#include "replay/gather.h"

#include "base/pool.h"
#include "tensor/copy.h"

/* Rows whose cache misses overlap, and which stay in the first-level cache while each field is copied. */
#define BLOCK 64
#define PREFETCH_BYTES (4 * CACHE_LINE)

typedef struct {
    const window *window;
    int64_t *ids;
    size_t count, piece_rows;
    char *const *columns;
    bool stream;
    _Atomic size_t lost;
} gathering;

/* The rows of the block after the one being copied. */
typedef struct {
    char **rows;
    size_t at, count, fetched;
} lookahead;

/* Into the second-level cache, which can have more misses under way than the first. */
ALWAYS_INLINE void fetch_rows(const gathering *job, lookahead *next, size_t count) {
    const window window = *job->window;
    size_t last = MIN(window.binding->layout.stride, PREFETCH_BYTES) - 1;
    size_t i = next->fetched, end = next->fetched = MIN(i + count, next->count);
    for (; i < end; i++) {
        char *row = next->rows[i] = (char *)window_row(&window, (uint64_t)job->ids[next->at + i]);
        __builtin_prefetch(row, 0, 2);
        __builtin_prefetch(row + last, 0, 2);
        for (size_t offset = CACHE_LINE; UNLIKELY(offset + CACHE_LINE / 2 <= last); offset += CACHE_LINE)
            __builtin_prefetch(row + offset, 0, 2);
    }
}

static size_t gather_block(const gathering *job, size_t at, size_t count, char *const *rows,
                           lookahead *next) {
    const table_layout *layout = &job->window->binding->layout;
    int64_t *ids = job->ids + at;
    bool whole[BLOCK];
    /* A core stalls on more than a dozen or so misses, so the fetches are spread between the copies. */
    size_t share = next->count / (layout->field_count + 1) + 1;
    fetch_rows(job, next, share);
    for (size_t i = 0; i < count; i++)
        whole[i] = row_is_committed((row_header *)rows[i], (uint64_t)ids[i]);
    fault_point("table.checked");
    for (size_t f = 0; f < layout->field_count; f++) {
        const field *field = &layout->fields[f];
        size_t width = job->columns[f] ? field->stored_bytes : 0;
        if (job->stream && width >= KIB)
            for (size_t i = 0; i < count; i++)
                copy_stream(job->columns[f] + (at + i) * width, rows[i] + field->offset, width);
        else if (width > 0)
            copy_gather(job->columns[f] + at * width, rows, field->offset, width, count);
        fetch_rows(job, next, share);
        fault_point("table.copying");
    }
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
static size_t gather_range(const gathering *job, size_t at, size_t end) {
    char *rows[2][BLOCK];
    size_t lost = 0;
    lookahead next = {rows[0], at, MIN(BLOCK, end - at), 0};
    fetch_rows(job, &next, BLOCK);
    for (int side = 0; at < end; at = next.at, side ^= 1) {
        size_t count = next.count;
        next = (lookahead){rows[side ^ 1], at + count, MIN(BLOCK, end - at - count), 0};
        lost += gather_block(job, at, count, rows[side], &next);
    }
    return lost;
}

static void gather_piece(void *context, size_t piece) {
    gathering *job = context;
    size_t at = piece * job->piece_rows;
    atomic_fetch_add(&job->lost, gather_range(job, at, MIN(at + job->piece_rows, job->count)));
}

size_t gather(const window *window, int64_t *ids, size_t count, char *const *columns) {
    uint64_t stride = window->binding->layout.stride, bytes = count * stride;
    gathering job = {window, ids, count, 0, columns, bytes >= STREAM_WORTH_BYTES, 0};
    if (bytes < LONG_COPY_BYTES)
        return gather_range(&job, 0, count);
    will_block();
    job.piece_rows = MAX(POOL_PIECE_BYTES / stride, 1);
    pool_run(gather_piece, &job, round_up(count, job.piece_rows) / job.piece_rows, bytes);
    return job.lost;
}
