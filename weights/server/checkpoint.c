/* Saving and loading weights or a shared tree. A checkpoint has the objects of the newest version and of the
 * kept ones, in records. Object 0 is the newest version's, and object 1 + n that of the nth name in the spec.
 */
#include "base/error.h"
#include "base/random.h"
#include "base/text.h"
#include "shm/presence.h"
#include "weights/server/server.h"

#define RECORD_BYTES (64 * KIB)
#define CHUNK_RECORDS 512
#define OBJECTS (1 + RLSHM_MAX_KEPT)
#define OBJECT_RECORDS ((uint64_t)1 << 40) /* an object's records are numbered from a multiple of this */
#define MAX_SAVED_BYTES ((uint64_t)1 << 55)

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

/* What a checkpoint says of one object. It has no bytes if it is not there. */
typedef struct {
    uint64_t version, bytes, digest;
} object_summary;

static object_summary summary_of(const manifest_entry *entry, size_t object) {
    const kept_version *kept = kept_in_spec(entry->spec, entry->head.spec_bytes);
    const uint64_t *values = entry->head.values;
    if (object == 0)
        return (object_summary){values[VALUE_VERSION], values[VALUE_BYTES], values[VALUE_DIGEST]};
    return kept ? (object_summary){kept[object - 1].version, kept[object - 1].bytes, kept[object - 1].digest}
                : (object_summary){0};
}

static bool chunks_cover(const manifest_entry *entry, size_t object, const record_layout *layout) {
    uint64_t next = object * OBJECT_RECORDS;
    for (const chunk *each = entry->chunks; each < entry->chunks + entry->head.chunk_count; each++) {
        if (MIN(each->first / OBJECT_RECORDS, OBJECTS - 1) != object)
            continue;
        if (each->first != next || each->record_bytes != layout->record_bytes)
            return false;
        next += each->count;
    }
    return next == object * OBJECT_RECORDS + layout->records;
}

/* ---- Saving ---- */

typedef struct {
    record_layout layout;
    uint64_t version;
    bool is_in_base;     /* the base checkpoint's chunks have it */
    const char *data;    /* NULL if the version is lost */
    uint64_t host_bytes; /* the rest of the object is on a GPU */
    gpu_memory gpu;
    int presence_fd; /* pins the version */
} saved_object;

typedef struct {
    snapshot snapshot;
    saved_object objects[OBJECTS];
    char *window; /* for a GPU: a host copy of records [window_first, window_end) */
    uint64_t window_first, window_end;
} version_snapshot;

/* Reads the next part of an object from the GPU. Records are asked for in order, so each is read once. */
static rlshm_result slide_window(version_snapshot *weights, const saved_object *object, uint64_t record) {
    uint64_t offset = record % OBJECT_RECORDS * object->layout.payload_bytes;
    uint64_t bytes = MIN(CHUNK_RECORDS * object->layout.payload_bytes, object->layout.bytes - offset);
    if (!weights->window)
        weights->window = malloc(CHUNK_RECORDS * RECORD_BYTES);
    if (!weights->window)
        return fail_memory();
    weights->window_first = record;
    weights->window_end = record + CHUNK_RECORDS;
    TRY(supervisor_gpu_read(&object->gpu, offset, bytes, weights->window));
    if (offset < object->host_bytes)
        memcpy(weights->window, object->data + offset, MIN(object->host_bytes - offset, bytes));
    return RLSHM_OK;
}

static rlshm_result copy_records(void *context, uint64_t first, uint64_t count, char *records) {
    version_snapshot *weights = context;
    const saved_object *object = &weights->objects[first / OBJECT_RECORDS];
    const record_layout *layout = &object->layout;
    if (!object->data)
        return fail(RLSHM_E_GONE,
                    "version %" PRIu64 " was shared by legacy CUDA IPC, and was lost: publish another",
                    object->version);
    fault_point("checkpoint.copying");
    for (uint64_t record = first; record < first + count; record++, records += layout->record_bytes) {
        uint64_t bytes = bytes_in(layout, record % OBJECT_RECORDS);
        const char *from = object->data + record % OBJECT_RECORDS * layout->payload_bytes;
        if (object->gpu.handle.bytes) {
            if (record < weights->window_first || record >= weights->window_end)
                TRY(slide_window(weights, object, record));
            from = weights->window + (record - weights->window_first) * layout->payload_bytes;
        }
        memcpy(records + CHECKSUM_BYTES, from, bytes);
        memset(records + CHECKSUM_BYTES + bytes, 0, layout->payload_bytes - bytes);
    }
    return RLSHM_OK;
}

static bool refill(void *context, const chunk *chunk, uint64_t number, char *record) {
    const version_snapshot *weights = context;
    return !weights->objects[chunk->first / OBJECT_RECORDS].gpu.handle.bytes &&
           copy_records(context, number, 1, record) == RLSHM_OK;
}

static void release(snapshot *snapshot) {
    version_snapshot *weights = (version_snapshot *)snapshot;
    for (size_t i = 0; i < OBJECTS; i++)
        if (weights->objects[i].data)
            close_at(&weights->objects[i].presence_fd);
    free(weights->window);
}

/* Pins a version, and describes it. A version that is lost can be saved only by keeping the base checkpoint's
 * copy, and otherwise has no bytes. */
static rlshm_result add_object(version_snapshot *made, const server_resource *weights, size_t index,
                               const manifest_entry *base, object_summary *summary) {
    saved_object *object = &made->objects[index];
    const server_segment *buffer = buffer_of_version(weights, summary->version);
    object_summary saved = base ? summary_of(base, index) : (object_summary){0};
    object->version = summary->version;
    if (buffer && !supervisor_gpu_is_lost(&buffer->record->gpu)) {
        TRY(presence_open(buffer->segment.fd, PRESENCE_VIEWED, true, &object->presence_fd));
        object->data = buffer->segment.base + OBJECT_OFFSET;
        object->gpu = gpu_memory_of(buffer);
        uint64_t tree_bytes, room = buffer->segment.bytes - OBJECT_OFFSET - sizeof tree_bytes;
        memcpy(&tree_bytes, object->data, sizeof tree_bytes);
        object->host_bytes = sizeof tree_bytes + MIN(tree_bytes, room);
        summary->bytes = buffer->record->attributes[ATTRIBUTE_BYTES] - OBJECT_OFFSET;
        summary->digest = buffer->record->attributes[ATTRIBUTE_DIGEST];
    } else if (saved.version == summary->version) {
        *summary = saved;
    }
    object->layout = record_layout_of(summary->bytes);
    object->is_in_base = base && saved.version == summary->version && summary->bytes &&
                         chunks_cover(base, index, &object->layout);
    made->snapshot.is_fragile |= !object->data || object->gpu.handle.bytes;
    return RLSHM_OK;
}

static bool has_object_of(const version_snapshot *made, uint64_t version) {
    for (size_t i = 0; i < OBJECTS; i++)
        if (made->objects[i].layout.bytes && made->objects[i].version == version)
            return true;
    return false;
}

/* A name whose version is lost is left out. */
static rlshm_result add_kept_objects(version_snapshot *made, const server_resource *weights,
                                     const manifest_entry *base) {
    kept_version *kept = kept_in_spec(made->snapshot.entry.spec, made->snapshot.entry.head.spec_bytes);
    for (size_t i = 0; kept && i < RLSHM_MAX_KEPT; i++) {
        object_summary summary = {.version = kept[i].version};
        if (summary.version && !has_object_of(made, summary.version))
            TRY(add_object(made, weights, 1 + i, base, &summary));
        kept[i].version = has_object_of(made, summary.version) ? summary.version : 0;
        kept[i].bytes = summary.bytes;
        kept[i].digest = summary.digest;
    }
    return RLSHM_OK;
}

/* Lists the chunks that the base checkpoint has already, and then new ones for the other objects. */
static rlshm_result plan_chunks(version_snapshot *made, const manifest_entry *base) {
    manifest_entry *entry = &made->snapshot.entry;
    size_t most = 1 + (base ? base->head.chunk_count : 0);
    for (size_t i = 0; i < OBJECTS; i++)
        most += made->objects[i].layout.records / CHUNK_RECORDS + 1;
    entry->chunks = calloc(most, sizeof *entry->chunks);
    if (!entry->chunks)
        return fail_memory();
    for (size_t i = 0; base && i < base->head.chunk_count; i++)
        if (made->objects[MIN(base->chunks[i].first / OBJECT_RECORDS, OBJECTS - 1)].is_in_base)
            entry->chunks[entry->head.chunk_count++] = base->chunks[i];
    made->snapshot.kept = entry->head.chunk_count;
    for (size_t i = 0; i < OBJECTS; i++) {
        const record_layout *layout = &made->objects[i].layout;
        for (uint64_t first = 0; !made->objects[i].is_in_base && first < layout->records;
             first += CHUNK_RECORDS)
            entry->chunks[entry->head.chunk_count++] =
                (chunk){.id = random_entropy(),
                        .first = i * OBJECT_RECORDS + first,
                        .count = MIN(CHUNK_RECORDS, layout->records - first),
                        .record_bytes = layout->record_bytes};
    }
    return RLSHM_OK;
}

rlshm_result weights_snapshot(server_resource *weights, const manifest_entry *base, snapshot **out) {
    version_snapshot *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    made->snapshot = (snapshot){.copy = copy_records, .refill = refill, .release = release};
    *out = &made->snapshot;
    TRY(snapshot_copy_spec(&made->snapshot, weights));
    object_summary newest = {.version = newest_version(newest_recorded(weights))};
    if (newest.version == 0)
        return RLSHM_OK;
    made->snapshot.is_volatile = weights->record->kind == KIND_SHARED;
    base = made->snapshot.is_volatile ? NULL : base;
    TRY(add_object(made, weights, 0, base, &newest));
    if (!newest.bytes) /* the copy of this record reports the loss */
        made->objects[0].layout = record_layout_of(1);
    uint64_t *values = made->snapshot.entry.head.values;
    values[VALUE_VERSION] = newest.version;
    values[VALUE_BYTES] = made->objects[0].layout.bytes;
    values[VALUE_DIGEST] = newest.digest;
    TRY(add_kept_objects(made, weights, base));
    return plan_chunks(made, base);
}

/* ---- Loading ---- */

/* Object n is loaded into the buffer in slot 1 + n. */
typedef struct {
    image image;
    record_layout layouts[OBJECTS];
    kept_version *kept; /* in the entry's spec; may be NULL */
} weights_image;

static rlshm_result store_records(image *image, uint64_t first, uint64_t count, const char *records) {
    const record_layout *layout = &((weights_image *)image)->layouts[first / OBJECT_RECORDS];
    segment *buffer = &image->parts[1 + first / OBJECT_RECORDS].segment;
    first %= OBJECT_RECORDS;
    for (uint64_t record = first; record < first + count; record++, records += layout->record_bytes) {
        uint64_t offset = OBJECT_OFFSET + record * layout->payload_bytes;
        TRY(segment_fill(buffer, offset, bytes_in(layout, record)));
        memcpy(buffer->base + offset, records + CHECKSUM_BYTES, bytes_in(layout, record));
    }
    return RLSHM_OK;
}

/* Leaves out each damaged version, with its names. The highest that is left is the newest. */
static void drop_damaged(image *image, const lost_records *lost, size_t count, json_t *loss) {
    kept_version *kept = ((weights_image *)image)->kept;
    for (const lost_records *run = lost; run < lost + count; run++) {
        typeof(image->parts[0]) *part = &image->parts[1 + run->first / OBJECT_RECORDS];
        uint64_t version = part->attributes[ATTRIBUTE_VERSION];
        if (part->spec.bytes)
            json_array_append_new(json_object_get(loss, "keys"), json_sprintf("%" PRIu64, version));
        part->spec.bytes = 0;
        for (size_t i = 0; i < RLSHM_MAX_KEPT; i++)
            if (kept[i].version == version)
                kept[i].version = 0;
    }
    json_object_update_new(loss, json_pack("{ss sI}", "lost", "versions", "count",
                                           (json_int_t)json_array_size(json_object_get(loss, "keys"))));
}

static bool spec_is_valid(const manifest_entry *entry) {
    const kept_version *kept = kept_in_spec(entry->spec, entry->head.spec_bytes);
    if (!kept || entry->head.kind == KIND_SHARED)
        return entry->head.spec_bytes == 0 ||
               entry->head.spec_bytes ==
                   (entry->head.kind == KIND_SHARED ? sizeof(shared_options) : sizeof(weights_options));
    for (size_t i = 0; i < RLSHM_MAX_KEPT; i++)
        if (kept[i].version &&
            (kept[i].name[RLSHM_MAX_NAME] || name_check("name", kept[i].name, "") != RLSHM_OK ||
             kept[i].version > entry->head.values[VALUE_VERSION]))
            return false;
    return true;
}

/* A version that was on a GPU is loaded into host memory, so a restore needs no GPU. The next version goes to
 * the GPU again. */
rlshm_result weights_load(const manifest_entry *entry, image **out) {
    weights_image *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    *out = &made->image;
    if (!spec_is_valid(entry))
        return fail(RLSHM_E_CORRUPT, "its options are damaged");
    shared_options options = options_from_spec(entry->spec, entry->head.spec_bytes);
    made->kept = kept_in_spec(entry->spec, entry->head.spec_bytes);
    made->image.store = store_records;
    made->image.parts[0].spec = control_segment_spec(sizeof(weights_shared));
    for (size_t i = 0; i < OBJECTS; i++) {
        object_summary saved = summary_of(entry, i);
        made->layouts[i] = record_layout_of(MIN(saved.bytes, MAX_SAVED_BYTES));
        if (saved.version >= TICKET_BIT / MAX_SLOTS || (saved.bytes && !saved.version) ||
            (i == 0 && saved.version && !saved.bytes) || saved.bytes > MAX_SAVED_BYTES ||
            !chunks_cover(entry, i, &made->layouts[i]))
            return fail(RLSHM_E_CORRUPT, "its chunks do not fit its size");
        typeof(made->image.parts[0]) *part = &made->image.parts[1 + i];
        part->spec = buffer_spec(&options, saved.bytes ? OBJECT_OFFSET + saved.bytes : 0);
        part->attributes[ATTRIBUTE_VERSION] = saved.version;
        part->attributes[ATTRIBUTE_BYTES] = OBJECT_OFFSET + saved.bytes;
        part->attributes[ATTRIBUTE_DIGEST] = saved.digest;
        if (i > 0 && saved.bytes)
            made->image.mend = drop_damaged;
    }
    return RLSHM_OK;
}
