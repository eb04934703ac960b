/* Reads values from the ring of blocks, and decodes them. packed.h has the overview. */
#include <lz4.h>
#include <zstd.h>

#include "base/checksum.h"
#include "base/pool.h"
#include "replay/fields/packed.h"
#include "replay/fields/variable.h"
#include "replay/gather.h"
#include "tensor/copy.h"

#define NO_REFERENCE UINT64_MAX
/* Decoding takes about this many times as long as a copy, which decides how the work is shared. */
#define DECODING_COST 4
/* The most blocks of one value to prefetch. The processor finds the rest by itself. */
#define PREFETCHED_BLOCKS 64

/* Each thread keeps its zstd context, since making one takes longer than decoding a frame. */
static pthread_key_t context_key;

static void context_free(void *context) {
    ZSTD_freeDCtx(context);
}

__attribute__((constructor)) static void context_key_init(void) {
    if (pthread_key_create(&context_key, context_free) != 0)
        context_key = (pthread_key_t)-1;
}

static ZSTD_DCtx *thread_context(void) {
    ZSTD_DCtx *context = pthread_getspecific(context_key);
    if (!context && (context = ZSTD_createDCtx()) && pthread_setspecific(context_key, context) != 0)
        ZSTD_freeDCtx(TAKE(context));
    return context;
}

uint32_t packed_checksum(const packed_head *value) {
    return (uint32_t)checksum(&value->checksum + 1,
                              sizeof *value - sizeof value->checksum + value->stored_bytes, 0);
}

/* `key` is the key frame, or NULL. */
static rlshm_result packed_decode(const packed_head *value, const char *key, char *frame,
                                  size_t frame_bytes) {
    if (value->stored_bytes == frame_bytes) {
        memcpy(frame, value + 1, frame_bytes);
        return RLSHM_OK;
    }
    if (value->is_lz4) {
        int decoded = LZ4_decompress_safe_usingDict((const char *)(value + 1), frame, value->stored_bytes,
                                                    (int)frame_bytes, key, key ? (int)frame_bytes : 0);
        return decoded == (int)frame_bytes ? RLSHM_OK : RLSHM_E_CORRUPT;
    }
    ZSTD_DCtx *context = thread_context();
    if (!context)
        return RLSHM_E_NO_SPACE;
    size_t decoded = ZSTD_decompress_usingDict(context, frame, frame_bytes, value + 1, value->stored_bytes,
                                               key, key ? frame_bytes : 0);
    return decoded == frame_bytes ? RLSHM_OK : RLSHM_E_CORRUPT;
}

typedef struct {
    const table_layout *layout;
    window blocks;
    const block_cache *cache; /* NULL unless the blocks spill */
    char *const *references, *const *columns;
    int64_t *ids;
    size_t count, piece_rows;
    _Atomic bool has_lost_rows;
    _Atomic rlshm_result failure;
    _Atomic int64_t failed_id;
} fetch_task;

/* One thread's work on the frames of one stack. Its functions give RLSHM_E_NOT_FOUND for blocks that are
 * gone, and set no error text. */
typedef struct {
    const fetch_task *task;
    size_t frame_bytes, item_bytes;
    size_t fields[2]; /* the indexes of the stack's fields that are wanted */
    size_t frames;    /* in each of those */
    size_t field_count;
    value_buffer own, of_key;
    char *key; /* and then room for a frame: decoding is faster just after its dictionary */
    uint64_t key_reference;
} decoder;

static void decoder_deinit(decoder *self) {
    free(self->own.value);
    free(self->of_key.value);
    free(self->key);
}

/* Copies a block, and gives the id of the one that follows it in its value. False if the block is gone. */
static bool read_block(const fetch_task *task, uint64_t id, char *to, uint64_t *next) {
    if (task->cache) {
        const cached_block *copy = block_cache_find(task->cache, id);
        if (!copy || !copy->is_stored)
            return false;
        *next = copy->next;
        memcpy(to, copy->bytes, PACKED_BLOCK_BYTES);
        return true;
    }
    if (!window_stores(&task->blocks, id))
        return false;
    const row_header *block = window_row(&task->blocks, id);
    *next = atomic_load_explicit(&block->previous_id, memory_order_relaxed);
    memcpy(to, block + 1, PACKED_BLOCK_BYTES);
    atomic_thread_fence(memory_order_acquire); /* as in gather_block() */
    return row_is_committed(block, id);
}

static rlshm_result read_value(const decoder *self, uint64_t reference, value_buffer *buffer) {
    uint64_t id = reference_id(reference), next;
    for (uint64_t i = 0, count = 1; i < count; i++) {
        if (!value_buffer_fit(buffer, count))
            return RLSHM_E_NO_SPACE;
        packed_head *out = buffer->value;
        if (!read_block(self->task, id, (char *)out + i * PACKED_BLOCK_BYTES, &next))
            return RLSHM_E_NOT_FOUND;
        count = packed_blocks(out->stored_bytes);
        if (out->stored_bytes > (self->item_bytes ? RLSHM_MAX_VALUE_BYTES : self->frame_bytes) ||
            (i + 1 < count && next >= id))
            return RLSHM_E_CORRUPT;
        id = next;
    }
    return buffer->value->checksum == packed_checksum(buffer->value) ? RLSHM_OK : RLSHM_E_CORRUPT;
}

static rlshm_result read_frame(decoder *self, uint64_t reference, char *frame) {
    size_t bytes = self->frame_bytes;
    TRY(read_value(self, reference, &self->own));
    ASSERT(self->own.value);
    if (self->own.value->stored_bytes == bytes)
        return packed_decode(self->own.value, NULL, frame, bytes);
    if (!self->key && !(self->key = malloc(2 * bytes)))
        return RLSHM_E_NO_SPACE;
    bool is_key = self->own.value->key == 0;
    uint64_t key = is_key ? reference : self->own.value->key - 1;
    if (key != self->key_reference) {
        self->key_reference = NO_REFERENCE;
        if (!is_key)
            TRY(read_value(self, key, &self->of_key));
        TRY(packed_decode(is_key ? self->own.value : self->of_key.value, NULL, self->key, bytes));
        self->key_reference = key;
    }
    if (!is_key)
        TRY(packed_decode(self->own.value, self->key, self->key + bytes, bytes));
    memcpy(frame, is_key ? self->key : self->key + bytes, bytes);
    return RLSHM_OK;
}

static rlshm_result read_variable(decoder *self, uint64_t reference, char *out) {
    TRY(read_value(self, reference, &self->own));
    ASSERT(self->own.value);
    uint64_t bytes = self->own.value->bytes;
    if (bytes > RLSHM_MAX_VALUE_BYTES || bytes % self->item_bytes)
        return RLSHM_E_CORRUPT;
    char *data = value_allocate(bytes);
    if (!data)
        return RLSHM_E_NO_SPACE;
    memcpy(out, &(rlshm_value){data, (int64_t)(bytes / self->item_bytes)}, sizeof(rlshm_value));
    return packed_decode(self->own.value, NULL, data, bytes);
}

/* A row's frames are numbered through both fields of its stack. */
static uint64_t reference_at(const decoder *self, size_t row, size_t number) {
    size_t second = number >= self->frames;
    const uint64_t *column = (const uint64_t *)self->task->references[self->fields[second]];
    return column[(row - second) * self->frames + number];
}

static char *frame_at(const decoder *self, size_t row, size_t number) {
    size_t second = number >= self->frames;
    return self->task->columns[self->fields[second]] +
           ((row - second) * self->frames + number) * self->frame_bytes;
}

/* Returns the frame if it is among the first `count` of a row, which are decoded; or else NULL. */
static const char *find_decoded(const decoder *self, size_t row, size_t count, uint64_t reference) {
    for (size_t number = count; number-- > 0;)
        if (reference_at(self, row, number) == reference)
            return frame_at(self, row, number);
    return NULL;
}

/* A row shares most frames with its own next value and, in a slice, with the row before it. */
static rlshm_result read_row(decoder *self, size_t row, bool follows_decoded_row) {
    size_t count = self->field_count * self->frames;
    for (size_t number = 0; number < count; number++) {
        uint64_t reference = reference_at(self, row, number);
        const char *same = find_decoded(self, row, number, reference);
        if (!same && follows_decoded_row)
            same = find_decoded(self, row - 1, count, reference);
        if (same)
            memcpy(frame_at(self, row, number), same, self->frame_bytes);
        else
            TRY((self->item_bytes ? read_variable : read_frame)(self, reference,
                                                                frame_at(self, row, number)));
    }
    return RLSHM_OK;
}

/* A value's blocks have consecutive ids, from `id` down, unless other writers came between. Out of line, GCC
 * would drop the calls of a function that only prefetches. */
ALWAYS_INLINE void prefetch_blocks(const fetch_task *task, uint64_t id, uint64_t count) {
    for (uint64_t i = 0; i < MIN(count, PREFETCHED_BLOCKS) && window_has(&task->blocks, id - i); i++) {
        const char *block = (const char *)window_row(&task->blocks, id - i);
        __builtin_prefetch(block);
        __builtin_prefetch(block + CACHE_LINE);
    }
}

ALWAYS_INLINE void prefetch_heads(const decoder *self, size_t row) {
    for (size_t number = 0; number < self->field_count * self->frames; number++)
        prefetch_blocks(self->task, reference_id(reference_at(self, row, number)), 1);
}

/* The heads are read with no check, since a wrong one only wastes a prefetch. */
ALWAYS_INLINE void prefetch_values(const decoder *self, size_t row) {
    const fetch_task *task = self->task;
    uint64_t last_key = 0;
    for (size_t number = 0; number < self->field_count * self->frames; number++) {
        uint64_t reference = reference_at(self, row, number), id = reference_id(reference);
        if (!window_has(&task->blocks, id) || find_decoded(self, row, number, reference))
            continue;
        packed_head head = *(const packed_head *)(window_row(&task->blocks, id) + 1);
        prefetch_blocks(task, id - 1, packed_blocks(head.stored_bytes) - 1);
        if (head.key && head.key != last_key && !self->item_bytes) {
            uint64_t key = (last_key = head.key) - 1;
            prefetch_blocks(task, reference_id(key), reference_id(key) - reference_oldest(key) + 1);
        }
    }
}

/* A head says which blocks follow, so the heads are fetched one row further ahead than those. */
ALWAYS_INLINE void prefetch_ahead(const decoder *self, size_t row, size_t first, size_t end) {
    for (size_t ahead = row == first ? row : row + 2; ahead < MIN(row + 3, end); ahead++)
        prefetch_heads(self, ahead);
    for (size_t ahead = row == first ? row : row + 1; ahead < MIN(row + 2, end); ahead++)
        prefetch_values(self, ahead);
}

static void fetch_stack(fetch_task *task, decoder *self, size_t first, size_t end) {
    for (size_t row = first; row < end; row++) {
        if (!task->cache)
            prefetch_ahead(self, row, first, end);
        if (task->ids[row] == NO_ROW)
            continue;
        rlshm_result result = read_row(self, row, row > first && task->ids[row - 1] != NO_ROW);
        if (result == RLSHM_OK)
            continue;
        if (result != RLSHM_E_NOT_FOUND) {
            task->failed_id = task->ids[row];
            task->failure = result;
        }
        task->ids[row] = NO_ROW;
        task->has_lost_rows = true;
    }
}

/* Fetches some rows' variable fields, or else their other packed fields. */
static void fetch_stacks(fetch_task *task, bool are_variable, size_t first, size_t end) {
    const table_layout *layout = task->layout;
    for (size_t stack = 0; stack < layout->frames.stacks; stack++) {
        AUTO(decoder_deinit)
        decoder self = {.task = task,
                        .frame_bytes = layout->frames.frame_bytes[stack],
                        .item_bytes = layout->frames.item_bytes[stack],
                        .key_reference = NO_REFERENCE};
        for (size_t f = 0; f < layout->field_count; f++)
            if (layout->fields[f].frames && layout->fields[f].stack == stack && task->columns[f]) {
                self.fields[self.field_count++] = f;
                self.frames = layout->fields[f].frames;
            }
        if (self.field_count && are_variable == (self.item_bytes != 0))
            fetch_stack(task, &self, first, end);
    }
}

static void fetch_piece(void *context, size_t piece) {
    fetch_task *task = context;
    size_t first = piece * task->piece_rows;
    fetch_stacks(task, false, first, MIN(first + task->piece_rows, task->count));
}

rlshm_result packed_fetch(rlshm_table *table, const window *rows, char *const *references, int64_t *ids,
                          size_t count, char *const *columns, bool *whole) {
    fetch_task task = {.layout = &rows->binding->layout,
                       .blocks = window_now(rows->frames),
                       .references = references,
                       .columns = columns,
                       .ids = ids,
                       .count = count};
    uint64_t row_cost = 0;
    for (size_t f = 0; f < task.layout->field_count; f++)
        row_cost +=
            columns[f] && task.layout->fields[f].frames ? task.layout->fields[f].bytes * DECODING_COST : 0;
    if (row_cost == 0)
        return RLSHM_OK;
    if (count * row_cost >= LONG_COPY_BYTES || task.layout->frames.has_variable_fields)
        will_block();
    AUTO(block_cache_deinit) block_cache cache = {0};
    if (rows->frames->index) {
        TRY(block_cache_fill(table, rows, references, ids, count, &cache));
        task.cache = &cache;
    }
    task.piece_rows = MAX(POOL_WORTH_BYTES / 2 / row_cost, 1);
    pool_run(fetch_piece, &task, round_up(count, task.piece_rows) / task.piece_rows, count * row_cost);
    fetch_stacks(&task, true, 0, count); /* on this thread, which keeps their memory */
    *whole &= !task.has_lost_rows;
    if (task.failure == RLSHM_E_CORRUPT)
        return fail(RLSHM_E_CORRUPT, "the stored bytes of row %" PRId64 " are damaged: restore a checkpoint",
                    task.failed_id);
    return task.failure ? fail_memory() : RLSHM_OK;
}
