/* Compresses frames, and writes them to the ring of blocks. packed.h has the overview. */
#define ZSTD_STATIC_LINKING_ONLY /* only for the number of one parameter */
#include <lz4hc.h>
#include <zstd.h>

#include "replay/fields/packed.h"

/* Frames drift away from their key. Within these bounds, a new key follows once a frame is larger than the
 * average since the last one. */
#define LEAST_FRAMES_PER_KEY 8
#define MOST_FRAMES_PER_KEY 32
/* Frames that shrink to less than this share are tuned for decoding, which their size can afford. */
#define SMALL_SHARE 6
/* LZ4 looks back 64 KiB at most, so a larger frame could not use its key. */
#define LZ4_MOST_BYTES (60 * KIB)
/* Higher levels save 1% each, and take much longer. */
#define LZ4_LEVEL 7
/* Releases of zstd have different names for this value. */
#define RAW_LITERALS 2
/* A larger buffer is freed after each use. */
#define KEPT_BLOCKS 65536

typedef struct {
    uint64_t reference;
    uint64_t frames, stored_bytes; /* of the key and the frames since; 0 if there is no key */
    bool are_small;
} key_state;

struct packer {
    rlshm_table *table;
    rlshm_writer *writer; /* of the frames table. It is this packer's alone, so its links join each value */
    ZSTD_CCtx *context;
    LZ4_streamHC_t *lz4; /* NULL unless some stack has compressed frames */
    value_buffer buffer;
    key_state *keys[MAX_STACKS]; /* for each environment, if the stack has compressed frames */
    char *key_frames[MAX_STACKS];
};

void packer_free(packer *self) {
    if (!self)
        return;
    for (size_t i = 0; i < MAX_STACKS; i++) {
        free(self->keys[i]);
        free(self->key_frames[i]);
    }
    writer_free(self->writer);
    ZSTD_freeCCtx(self->context);
    LZ4_freeStreamHC(self->lz4);
    free(self->buffer.value);
    free(self);
}

rlshm_result packer_new(rlshm_table *table, const table_layout *layout, size_t envs, packer **out) {
    const frames_layout *frames = &layout->frames;
    packer *self = *out = calloc(1, sizeof *self);
    if (!self)
        return fail_memory();
    self->table = table;
    self->context = ZSTD_createCCtx();
    if (!self->context)
        return fail_memory();
    for (size_t i = 0; i < frames->stacks; i++) {
        if (!frames->is_compressed[i] || frames->item_bytes[i])
            continue;
        self->keys[i] = calloc(envs, sizeof(key_state));
        self->key_frames[i] = calloc(envs, frames->frame_bytes[i]);
        self->lz4 = self->lz4 ? self->lz4 : LZ4_createStreamHC();
        if (!self->keys[i] || !self->key_frames[i] || !self->lz4)
            return fail_memory();
    }
    return writer_new(table->frames, RLSHM_PLAIN_ROWS, &self->writer);
}

/* Both compressors return the compressed size, or `size` if the bytes do not get fewer. LZ4 decodes a game's
 * screen in less than half of zstd's time, and takes a quarter more room. */
static size_t compress_lz4(LZ4_streamHC_t *stream, void *to, const char *bytes, size_t size,
                           const char *key_frame) {
    LZ4_resetStreamHC_fast(stream, LZ4_LEVEL);
    if (key_frame)
        LZ4_loadDictHC(stream, key_frame, (int)size);
    int stored = LZ4_compress_HC_continue(stream, bytes, to, (int)size, (int)size - 1);
    return stored > 0 ? (size_t)stored : size;
}

/* Fewer and longer matches, and literals with no Huffman table to build, halve the time to decode a game's
 * screen. Level 7 finds matches that decode a fifth faster than those of level 5. A least match of 7 would
 * triple some games' size. */
static size_t compress_zstd(ZSTD_CCtx *context, void *to, const char *bytes, size_t size,
                            const char *key_frame, bool favours_decoding) {
    ZSTD_CCtx_reset(context, ZSTD_reset_session_and_parameters);
    ZSTD_CCtx_setParameter(context, ZSTD_c_compressionLevel, favours_decoding ? 7 : 1);
    if (favours_decoding) {
        ZSTD_CCtx_setParameter(context, ZSTD_c_minMatch, 6);
        ZSTD_CCtx_setParameter(context, ZSTD_c_literalCompressionMode, RAW_LITERALS);
    }
    if (key_frame)
        ZSTD_CCtx_refPrefix(context, key_frame, size);
    size_t stored = ZSTD_compress2(context, to, size - 1, bytes, size);
    return ZSTD_isError(stored) ? size : stored;
}

/* Fills the buffer, but for the end of its head. Bytes that do not get fewer are stored as they are. */
static rlshm_result encode(packer *self, const char *bytes, size_t size, bool compresses,
                           const char *key_frame, bool favours_decoding) {
    if (!value_buffer_fit(&self->buffer, packed_blocks(size)))
        return fail_memory();
    packed_head *value = self->buffer.value;
    bool is_lz4 = favours_decoding && size <= LZ4_MOST_BYTES;
    size_t stored = size;
    if (is_lz4)
        stored = compress_lz4(self->lz4, value + 1, bytes, size, key_frame);
    else if (compresses && size > 0)
        stored = compress_zstd(self->context, value + 1, bytes, size, key_frame, favours_decoding);
    if (stored == size && size > 0)
        memcpy(value + 1, bytes, size);
    *value = (packed_head){.stored_bytes = (uint32_t)stored, .is_lz4 = is_lz4 && stored < size};
    memset((char *)(value + 1) + stored, 0,
           packed_blocks(stored) * PACKED_BLOCK_BYTES - sizeof *value - stored);
    return RLSHM_OK;
}

static rlshm_result write_blocks(packer *self, const table_binding *binding, pending_write *blocks,
                                 uint64_t keeps_from, waiter *wait) {
    rlshm_result result;
    do {
        block_room room;
        TRY(room_make(self->table, binding, (uint64_t)blocks->left, keeps_from, wait, &room));
        fault_point("blocks.have_room");
        write_guard guard = {.most_head = room.most_head};
        blocks->guard = &guard;
        result = writer_store_in_binding(self->writer, room.ring, blocks, wait);
        blocks->guard = NULL;
    } while ((result == RESULT_AGAIN || result == RESULT_STALE) && binding_is_live(&binding->binding));
    return result == RESULT_AGAIN ? RESULT_STALE : result;
}

/* Stores the buffer's value. `oldest` is the first block that its key needs, or UINT64_MAX. */
static rlshm_result write_value(packer *self, const table_binding *binding, uint64_t oldest,
                                uint64_t keeps_from, waiter *wait, int64_t *reference) {
    packed_head *value = self->buffer.value;
    int64_t count = (int64_t)packed_blocks(value->stored_bytes);
    AUTO_FREE int64_t *ids = malloc((size_t)count * sizeof *ids);
    if (!ids)
        return fail_memory();
    value->checksum = packed_checksum(value);
    rlshm_array last_first = {(char *)value + (count - 1) * PACKED_BLOCK_BYTES, RLSHM_UINT8, 2,
                              (int64_t[]){count, PACKED_BLOCK_BYTES}, (int64_t[]){-PACKED_BLOCK_BYTES, 1}};
    pending_write blocks = {
        .arrays = &last_first, .lead = {1, {count}}, .steps = count, .ids = ids, .left = count};
    TRY(write_blocks(self, binding, &blocks, keeps_from, wait));
    *reference = (int64_t)reference_of((uint64_t)ids[count - 1], MIN(oldest, (uint64_t)ids[0]));
    if (self->buffer.blocks > KEPT_BLOCKS) {
        free(value);
        self->buffer = (value_buffer){0};
    }
    return RLSHM_OK;
}

/* zstd would take such bytes for a dictionary in its own format. */
static bool looks_like_dictionary(const char *frame, size_t bytes) {
    return bytes >= sizeof(uint32_t) &&
           memcmp(frame, &(uint32_t){ZSTD_MAGIC_DICTIONARY}, sizeof(uint32_t)) == 0;
}

static void count_frame(key_state *key, uint64_t stored_bytes, size_t frame_bytes) {
    key->frames++;
    key->stored_bytes += stored_bytes;
    uint64_t average = key->stored_bytes / key->frames;
    if (key->frames < MOST_FRAMES_PER_KEY && (key->frames < LEAST_FRAMES_PER_KEY || stored_bytes <= average))
        return;
    key->are_small = average < frame_bytes / SMALL_SHARE;
    key->frames = 0;
}

rlshm_result packer_write(packer *self, const table_binding *binding, size_t stack, size_t env,
                          const char *frame, uint64_t oldest_usable, waiter *wait, int64_t *reference) {
    const frames_layout *layout = &binding->layout.frames;
    if (layout->item_bytes[stack]) {
        const rlshm_value *given = (const rlshm_value *)frame;
        size_t size = (size_t)given->length * layout->item_bytes[stack];
        TRY(encode(self, given->data, size, layout->is_compressed[stack], NULL, false));
        self->buffer.value->bytes = size;
        return write_value(self, binding, UINT64_MAX, oldest_usable, wait, reference);
    }
    size_t bytes = layout->frame_bytes[stack];
    key_state *key = self->keys[stack] ? &self->keys[stack][env] : NULL;
    char *key_frame = key ? self->key_frames[stack] + env * bytes : NULL;
    bool has_key = key && key->frames > 0 && reference_oldest(key->reference) >= oldest_usable;
    TRY(encode(self, frame, bytes, key != NULL, has_key ? key_frame : NULL, key && key->are_small));
    uint64_t stored = self->buffer.value->stored_bytes;
    bool needs_key = has_key && stored < bytes;
    self->buffer.value->key = needs_key ? key->reference + 1 : 0;
    TRY(write_value(self, binding, needs_key ? reference_oldest(key->reference) : UINT64_MAX, oldest_usable,
                    wait, reference));
    if (has_key) {
        count_frame(key, stored, bytes);
    } else if (key) {
        memcpy(key_frame, frame, bytes);
        *key = (key_state){.reference = (uint64_t)*reference,
                           .frames = !looks_like_dictionary(frame, bytes),
                           .stored_bytes = stored,
                           .are_small = key->are_small};
    }
    return RLSHM_OK;
}
