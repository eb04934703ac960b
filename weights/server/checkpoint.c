/* Saving and loading weights or a shared tree. A checkpoint has the newest version's object, in records. */
#include "base/error.h"
#include "base/random.h"
#include "shm/presence.h"
#include "weights/server/server.h"

#define RECORD_BYTES (64 * KIB)
#define CHUNK_RECORDS 512

/* The values of the resource's entry in a manifest. */
enum { VALUE_VERSION, VALUE_BYTES, VALUE_DIGEST };

/* How an object of `bytes` is divided into records. The last record is padded with zeros. */
typedef struct {
    uint64_t bytes, record_bytes, payload_bytes, records;
} record_layout;

static record_layout record_layout_of(uint64_t bytes) {
    uint64_t record_bytes = MIN(round_up(MAX(bytes, 1) + CHECKSUM_BYTES, 8), RECORD_BYTES),
             payload = record_bytes - CHECKSUM_BYTES;
    return (record_layout){.bytes = bytes,
                           .record_bytes = record_bytes,
                           .payload_bytes = payload,
                           .records = round_up(bytes, payload) / payload};
}

static uint64_t bytes_in(const record_layout *object, uint64_t record) {
    return MIN(object->payload_bytes, object->bytes - record * object->payload_bytes);
}

static bool chunks_cover(const manifest_entry *entry, const record_layout *object) {
    uint64_t next = 0;
    for (const chunk *each = entry->chunks; each < entry->chunks + entry->head.chunk_count;
         next += each++->count)
        if (each->first != next || each->record_bytes != object->record_bytes)
            return false;
    return next == object->records;
}

typedef struct {
    snapshot snapshot;
    record_layout object;
    const char *data;
    uint64_t host_bytes; /* the rest of the object is on a GPU */
    gpu_memory gpu;
    char *window; /* for a GPU: a host copy of the object, from offset `window_at` on */
    uint64_t window_at, window_bytes;
    int presence_fd; /* pins the version */
} version_snapshot;

/* Reads the next part of the object from the GPU. Records are asked for in order, so each is read once. */
static rlshm_result slide_window(version_snapshot *weights, uint64_t offset) {
    uint64_t size = CHUNK_RECORDS * weights->object.payload_bytes;
    if (!weights->window)
        weights->window = malloc(size);
    if (!weights->window)
        return fail_memory();
    weights->window_at = offset;
    weights->window_bytes = MIN(size, weights->object.bytes - offset);
    TRY(supervisor_gpu_read(&weights->gpu, offset, weights->window_bytes, weights->window));
    if (offset < weights->host_bytes)
        memcpy(weights->window, weights->data + offset,
               MIN(weights->host_bytes - offset, weights->window_bytes));
    return RLSHM_OK;
}

static rlshm_result copy_records(void *context, uint64_t first, uint64_t count, char *records) {
    version_snapshot *weights = context;
    const record_layout *object = &weights->object;
    fault_point("checkpoint.copying");
    for (uint64_t record = first; record < first + count; record++, records += object->record_bytes) {
        uint64_t bytes = bytes_in(object, record), offset = record * object->payload_bytes;
        if (weights->gpu.handle.bytes && offset >= weights->window_at + weights->window_bytes)
            TRY(slide_window(weights, offset));
        const char *from =
            weights->window ? weights->window + (offset - weights->window_at) : weights->data + offset;
        memcpy(records + CHECKSUM_BYTES, from, bytes);
        memset(records + CHECKSUM_BYTES + bytes, 0, object->payload_bytes - bytes);
    }
    return RLSHM_OK;
}

static bool refill(void *context, const chunk *chunk, uint64_t number, char *record) {
    const version_snapshot *weights = context;
    (void)chunk;
    return weights->data && !weights->gpu.handle.bytes &&
           copy_records(context, number, 1, record) == RLSHM_OK;
}

static void release(snapshot *snapshot) {
    close_at(&((version_snapshot *)snapshot)->presence_fd);
    free(((version_snapshot *)snapshot)->window);
}

static rlshm_result copy_lost(void *context, uint64_t first, uint64_t count, char *records) {
    (void)first, (void)count, (void)records;
    return fail(RLSHM_E_GONE,
                "version %" PRIu64 " was shared by legacy CUDA IPC, and was lost: publish another",
                ((snapshot *)context)->entry.head.values[VALUE_VERSION]);
}

/* Keeps the base checkpoint's chunks if they have this version, and otherwise plans new ones. */
static rlshm_result plan_chunks(version_snapshot *made, const manifest_entry *base) {
    manifest_entry *entry = &made->snapshot.entry;
    entry->head.values[VALUE_BYTES] = made->object.bytes;
    bool unchanged = base && base->head.values[VALUE_VERSION] == entry->head.values[VALUE_VERSION] &&
                     chunks_cover(base, &made->object);
    entry->head.chunk_count =
        unchanged ? base->head.chunk_count : round_up(made->object.records, CHUNK_RECORDS) / CHUNK_RECORDS;
    entry->chunks = calloc(entry->head.chunk_count + 1, sizeof *entry->chunks);
    if (!entry->chunks)
        return fail_memory();
    for (uint64_t i = 0, first = 0; i < entry->head.chunk_count; i++, first += CHUNK_RECORDS)
        entry->chunks[i] = unchanged ? base->chunks[i]
                                     : (chunk){.id = random_entropy(),
                                               .first = first,
                                               .count = MIN(CHUNK_RECORDS, made->object.records - first),
                                               .record_bytes = made->object.record_bytes};
    made->snapshot.kept = unchanged ? entry->head.chunk_count : 0;
    return RLSHM_OK;
}

rlshm_result weights_snapshot(server_resource *weights, const manifest_entry *base, snapshot **out) {
    version_snapshot *made = malloc(sizeof *made);
    if (!made)
        return fail_memory();
    *made = (version_snapshot){.snapshot = {.copy = copy_records, .refill = refill, .release = release},
                               .presence_fd = -1};
    *out = &made->snapshot;
    manifest_entry *entry = &made->snapshot.entry;
    TRY(snapshot_copy_spec(&made->snapshot, weights));
    uint64_t newest = newest_recorded(weights);
    const server_segment *buffer = resource_segment_at(weights, newest_slot(newest));
    if (newest == 0)
        return RLSHM_OK;
    entry->head.values[VALUE_VERSION] = newest_version(newest);
    if (newest_slot(newest) == 0 || supervisor_gpu_is_lost(&buffer->record->gpu)) {
        /* The version is lost, so it can be saved only by keeping the base checkpoint's copy. */
        bool was_saved = base && base->head.values[VALUE_VERSION] == newest_version(newest);
        made->object = record_layout_of(was_saved ? base->head.values[VALUE_BYTES] : 1);
        entry->head.values[VALUE_DIGEST] = was_saved ? base->head.values[VALUE_DIGEST] : 0;
        made->snapshot.copy = copy_lost;
        made->snapshot.is_fragile = true;
        return plan_chunks(made, base);
    }
    TRY(presence_open(buffer->segment.fd, PRESENCE_VIEWED, true, &made->presence_fd));
    made->data = buffer->segment.base + OBJECT_OFFSET;
    made->object = record_layout_of(buffer->record->attributes[ATTRIBUTE_BYTES] - OBJECT_OFFSET);
    made->gpu = gpu_memory_of(buffer);
    uint64_t tree_bytes, room = buffer->segment.bytes - OBJECT_OFFSET - sizeof tree_bytes;
    memcpy(&tree_bytes, made->data, sizeof tree_bytes);
    made->host_bytes = sizeof tree_bytes + MIN(tree_bytes, room);

    entry->head.values[VALUE_DIGEST] = buffer->record->attributes[ATTRIBUTE_DIGEST];
    made->snapshot.is_fragile = made->gpu.handle.bytes != 0;
    made->snapshot.is_volatile = weights->record->kind == KIND_SHARED;
    return plan_chunks(made, made->snapshot.is_volatile ? NULL : base);
}

typedef struct {
    image image;
    record_layout object;
} weights_image;

static rlshm_result store_records(image *image, uint64_t first, uint64_t count, const char *records) {
    const record_layout *object = &((weights_image *)image)->object;
    segment *buffer = &image->parts[1].segment;
    for (uint64_t record = first; record < first + count; record++, records += object->record_bytes) {
        uint64_t offset = OBJECT_OFFSET + record * object->payload_bytes;
        TRY(segment_fill(buffer, offset, bytes_in(object, record)));
        memcpy(buffer->base + offset, records + CHECKSUM_BYTES, bytes_in(object, record));
    }
    return RLSHM_OK;
}

/* A version that was on a GPU is loaded into host memory, so a restore needs no GPU. The next version goes to
 * the GPU again. */
rlshm_result weights_load(const manifest_entry *entry, image **out) {
    uint64_t version = entry->head.values[VALUE_VERSION], bytes = entry->head.values[VALUE_BYTES];
    weights_image *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    *out = &made->image;
    made->object = record_layout_of(MIN(bytes, (uint64_t)1 << 60));
    if (entry->head.spec_bytes != 0 &&
        entry->head.spec_bytes !=
            (entry->head.kind == KIND_SHARED ? sizeof(shared_options) : sizeof(weights_options)))
        return fail(RLSHM_E_CORRUPT, "its options are damaged");
    if (version >= TICKET_BIT / MAX_SLOTS || (version == 0) != (bytes == 0) || made->object.bytes != bytes ||
        !chunks_cover(entry, &made->object))
        return fail(RLSHM_E_CORRUPT, "its chunks do not fit its size");
    made->image.store = store_records;
    made->image.parts[0].spec = control_segment_spec(sizeof(weights_shared));
    shared_options options = options_from_spec(entry->spec, entry->head.spec_bytes);
    made->image.parts[1].attributes[ATTRIBUTE_DIGEST] = entry->head.values[VALUE_DIGEST];
    made->image.parts[1].spec = buffer_spec(&options, version ? OBJECT_OFFSET + bytes : 0);
    made->image.parts[1].attributes[ATTRIBUTE_VERSION] = version;
    made->image.parts[1].attributes[ATTRIBUTE_BYTES] = OBJECT_OFFSET + bytes;
    return RLSHM_OK;
}
