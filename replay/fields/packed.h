/* Packed values: how a table stores frames if it compresses any, or has fields of variable length
 * (variable.h).
 *
 * In such a table, the frames table is a ring of small blocks. Blocks are rows like any others, so writers
 * claim and skip them, readers check them again, and checkpoints save them, all as rows.h says. A value is a
 * packed_head and then its bytes. Its blocks are written last first, so each links to the one that follows
 * it.
 *
 * Each frame is compressed by LZ4 or zstd, with a recent frame of its stream as the dictionary. That key
 * frame has no dictionary itself. So a sample decodes only the frames that it returns, and their keys.
 *
 * The ring grows whenever a write would overwrite a block that a stored row needs (room.c). A ring that
 * spills keeps its files for as long as that instead.
 */
#pragma once

#include "replay/writer.h"

typedef struct {
    uint32_t checksum;          /* of all that follows it in the value */
    uint32_t stored_bytes : 31; /* after this head. If that is the frame's size, it is not compressed */
    uint32_t is_lz4 : 1;        /* and not zstd */
    union {
        uint64_t key;   /* of a frame: one more than the reference of its key frame, or 0 if it has none */
        uint64_t bytes; /* of a variable field's value: its size when it is decoded */
    };
} packed_head;

static inline uint64_t packed_blocks(uint64_t stored_bytes) {
    return round_up(sizeof(packed_head) + stored_bytes, PACKED_BLOCK_BYTES) / PACKED_BLOCK_BYTES;
}

/* Room for one value, which grows as needed. */
typedef struct {
    packed_head *value;
    uint64_t blocks;
} value_buffer;

/* Keeps the contents. False if there is no memory. */
static inline bool value_buffer_fit(value_buffer *buffer, uint64_t blocks) {
    packed_head *larger =
        blocks > buffer->blocks ? realloc(buffer->value, blocks * PACKED_BLOCK_BYTES) : buffer->value;
    if (larger)
        *buffer = (value_buffer){larger, MAX(blocks, buffer->blocks)};
    return larger != NULL;
}

/* ---- packed_writer.c ---- */

/* Compresses and stores the frames of one writer. */
typedef struct packer packer;

rlshm_result packer_new(rlshm_table *table, const table_layout *layout, size_t envs, packer **out);
void packer_free(packer *self);
/* Stores the next frame, or rlshm_value, of one stack and environment, and gives its reference. It takes no
 * key that needs a block below `oldest_usable`. */
rlshm_result packer_write(packer *self, const table_binding *binding, size_t stack, size_t env,
                          const char *frame, uint64_t oldest_usable, waiter *wait, int64_t *reference);

/* ---- packed_reader.c ---- */

uint32_t packed_checksum(const packed_head *value);
/* Copies the frames of `count` rows to `columns`, each row's as [frames, outer, inner]. `references` has a
 * column for each field that shares frames. A row whose blocks are gone is treated as table_fetch() says. */
rlshm_result packed_fetch(rlshm_table *table, const window *rows, char *const *references, int64_t *ids,
                          size_t count, char *const *columns, bool *whole);

/* ---- spilled_blocks.c ---- */

typedef struct {
    uint64_t id, next;
    bool is_stored;
    _Alignas(packed_head) char bytes[PACKED_BLOCK_BYTES];
} cached_block;

/* Copies of blocks, in the order of their ids. It starts zeroed. */
typedef struct {
    cached_block *blocks;
    size_t count;
} block_cache;

/* Fetches every block that packed_fetch() will need for these rows. */
rlshm_result block_cache_fill(rlshm_table *table, const window *rows, char *const *references,
                              const int64_t *ids, size_t count, block_cache *cache);
const cached_block *block_cache_find(const block_cache *cache, uint64_t id);

static inline void block_cache_deinit(block_cache *cache) {
    free(cache->blocks);
}

/* ---- room.c ---- */

/* Where a writer may add blocks without harm to a stored row. */
typedef struct {
    const table_binding *ring;
    uint64_t most_head;
} block_room;

/* Makes room for `count` blocks, for which the ring may have to grow. Other writers may take that room first.
 * The caller needs the blocks from `keeps_from` on, for rows that it has yet to store. */
rlshm_result room_make(rlshm_table *table, const table_binding *binding, uint64_t count, uint64_t keeps_from,
                       waiter *wait, block_room *out);
