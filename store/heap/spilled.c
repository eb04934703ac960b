#include "store/heap/spilled.h"

#include "disk/chunk_reader.h"

#define DEPTH 16
#define PIECE_BYTES MIB

typedef struct {
    const location *object;
    char *to;
} target;

static rlshm_result take(void *context, const span *span, const char *records) {
    const target *into = context;
    uint64_t start = into->object->offset, end = start + into->object->bytes;
    for (uint64_t i = 0; i < span->count; i++) {
        uint64_t at = (span->first + i) * SLAB_PAYLOAD, from = MAX(at, start);
        memcpy(into->to + (from - start), records + i * SLAB_RECORD_BYTES + CHECKSUM_BYTES + (from - at),
               MIN(at + SLAB_PAYLOAD, end) - from);
    }
    return RLSHM_OK;
}

rlshm_result spilled_read(const directory *directory, const location *object, char *to) {
    chunk so_far = slab_chunk(object->slab_id, object->offset + object->bytes);
    uint64_t first = object->offset / SLAB_PAYLOAD, bytes = (so_far.count - first) * SLAB_RECORD_BYTES;
    chunk_read spec = {.directory = directory,
                       .take = take,
                       .context = &(target){.object = object, .to = to},
                       .refuses_lost = true};
    chunk_reader *reader;
    TRY(chunk_reader_new(MIN(bytes / PIECE_BYTES + 1, DEPTH), MIN(bytes, PIECE_BYTES), SLAB_RECORD_BYTES,
                         &reader));
    chunk_reader_add(reader, &spec, (span){.chunk = so_far, .first = first, .count = so_far.count - first});
    rlshm_result result = chunk_reader_finish(reader, &spec);
    chunk_reader_free(reader);
    return result;
}
