/* Keeps a table's named cursors. replay/sample/cursor.c says what their state means.
 *
 * Each cursor has a private segment with two records. The segment's version attribute says which of them is
 * current, so a cursor moves with one store. A segment whose version is 0 holds no cursor.
 */
#include "base/text.h"
#include "replay/server/server.h"

enum { ATTRIBUTE_VERSION };

static const segment_spec cursor_spec = {
    .bytes = CACHE_LINE + 2 * sizeof(cursor_record), .backing = BACKING_MEMORY, .is_private = true};

static cursor_record *record_at(const segment *segment, uint64_t version) {
    return (cursor_record *)(segment->base + CACHE_LINE) + version % 2;
}

static _Atomic uint64_t *version_of(const server_segment *cursor) {
    return &cursor->record->attributes[ATTRIBUTE_VERSION];
}

static bool is_cursor(const server_segment *segment) {
    return segment->record->slot >= SLOT_CURSORS && *version_of(segment);
}

static cursor_record *current(const server_segment *cursor) {
    return record_at(&cursor->segment, *version_of(cursor));
}

static server_segment *find(const server_resource *table, const char *name) {
    server_segment *each = table->segments;
    while (each && !(is_cursor(each) && strcmp(current(each)->name, name) == 0))
        each = each->next;
    return each;
}

static rlshm_result fail_missing(const char *name) {
    return fail(RLSHM_E_NOT_FOUND, "it has no cursor \"%s\": give slice_len= to make one", name);
}

static rlshm_result create(server_resource *table, const server_call *call, uint64_t slice_len) {
    TRY(name_check("cursor", call->name, ""));
    for (uint32_t slot = SLOT_CURSORS; slot < SLOT_CURSORS + RLSHM_MAX_CURSORS; slot++) {
        if (!resource_segment_at(table, slot))
            TRY(resource_grow(table, call->client, slot, &cursor_spec,
                              "start the supervisor with more --memory"));
        server_segment *cursor = resource_segment_at(table, slot);
        if (is_cursor(cursor))
            continue;
        cursor_record *first = record_at(&cursor->segment, 1);
        *first = (cursor_record){.slice_len = slice_len};
        memcpy(first->state, call->payload, first->state_bytes = call->payload_bytes);
        snprintf(first->name, sizeof first->name, "%s", call->name);
        /* No version is used twice, so a client cannot move a cursor that was removed and made again. */
        *version_of(cursor) = cursor->record->id << 32 | 1;
        return RLSHM_OK;
    }
    return fail(RLSHM_E_NO_SPACE, "a table has at most %d cursors: remove one", RLSHM_MAX_CURSORS);
}

rlshm_result cursors_serve_get(server_resource *table, const server_call *call) {
    const cursor_request *request = call->fields;
    if (!find(table, call->name) && request->slice_len && ring_of(table) && !call->client->read_only) {
        TRY(resize_await_none(table));
        TRY(create(table, call, request->slice_len));
    }
    const server_segment *cursor = find(table, call->name);
    if (!cursor)
        return fail_missing(call->name);
    const cursor_record *record = current(cursor);
    if (request->slice_len && request->slice_len != record->slice_len)
        return fail(RLSHM_E_SCHEMA,
                    "cursor \"%s\" exists with slice_len=%" PRIu64 ", not %" PRIu64
                    ": use another name, or remove it first",
                    call->name, record->slice_len, request->slice_len);
    *(cursor_reply *)call->reply->fields = (cursor_reply){record->slice_len, *version_of(cursor)};
    call->reply->payload_bytes = record->state_bytes;
    memcpy(call->reply->payload, record->state, record->state_bytes);
    return RLSHM_OK;
}

rlshm_result cursors_serve_set(server_resource *table, const server_call *call) {
    const cursor_request *request = call->fields;
    cursor_reply *reply = call->reply->fields;
    TRY(resize_await_none(table));
    const server_segment *cursor = find(table, call->name);
    if (cursor && *version_of(cursor) == request->version) {
        cursor_record *next = record_at(&cursor->segment, request->version + 1);
        memcpy(next, current(cursor), offsetof(cursor_record, state));
        memcpy(next->state, call->payload, next->state_bytes = call->payload_bytes);
        call->intent[INTENT_BEGUN] = true;
        fault_point("cursor.moving");
        *version_of(cursor) = request->version + 1;
        fault_point("cursor.moved");
    }
    reply->version = call->intent[INTENT_BEGUN] ? request->version + 1 : 0;
    return RLSHM_OK;
}

rlshm_result cursors_serve_remove(server_resource *table, const server_call *call) {
    TRY(resize_await_none(table));
    server_segment *cursor = find(table, call->name);
    if (cursor)
        resource_discard_segment(table, cursor);
    return RLSHM_OK;
}

rlshm_result cursors_to_records(const server_resource *table, cursor_record **out, uint64_t *count) {
    *count = 0;
    for (const server_segment *each = table->segments; each; each = each->next) {
        if (!is_cursor(each))
            continue;
        if (!*out && !(*out = calloc(RLSHM_MAX_CURSORS, sizeof **out)))
            return fail_memory();
        memcpy(*out + (*count)++, current(each), offsetof(cursor_record, state) + current(each)->state_bytes);
    }
    return RLSHM_OK;
}

void cursors_plan_image(image *image, uint64_t count) {
    for (uint64_t i = 0; i < count; i++)
        image->parts[SLOT_CURSORS + i].spec = cursor_spec;
}

rlshm_result cursor_store(image *image, uint64_t index, const cursor_record *record) {
    typeof(image->parts[0]) *part = &image->parts[SLOT_CURSORS + index];
    if (record->state_bytes > sizeof record->state || record->name[sizeof record->name - 1])
        return RLSHM_OK; /* a salvage has lost it */
    TRY(segment_fill(&part->segment, 0, cursor_spec.bytes));
    *record_at(&part->segment, 1) = *record;
    part->attributes[ATTRIBUTE_VERSION] = 1;
    return RLSHM_OK;
}
