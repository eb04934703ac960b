/* The server side of a counter. The total is an attribute of the counter's one segment, so it outlives the
 * supervisor, and a checkpoint saves it as a value of the counter's entry. */
#include "base/error.h"
#include "supervisor/kind.h"
#include "tests/supervisor/counter/protocol.h"

enum { ATTRIBUTE_TOTAL };
enum { VALUE_TOTAL };
enum { INTENT_TOTAL };

static const segment_spec counter_segment = {.bytes = sizeof(segment_header), .backing = BACKING_MEMORY};

static _Atomic uint64_t *total_of(const server_resource *counter) {
    return counter->segments ? &counter->segments->record->attributes[ATTRIBUTE_TOTAL] : NULL;
}

static rlshm_result serve_open(server_resource *counter, const server_call *call) {
    if (counter->segments)
        return RLSHM_OK;
    return resource_grow(counter, call->client, 0, &counter_segment, "remove something");
}

/* If the supervisor dies, the next serves the request again. The intent keeps it from adding twice. */
static rlshm_result serve_add(server_resource *counter, const server_call *call) {
    const counter_add_request *request = call->fields;
    counter_add_reply *reply = call->reply->fields;
    _Atomic uint64_t *total = total_of(counter);
    if (!total)
        return fail(RLSHM_E_NOT_FOUND, "it has not been opened");
    if (!call->intent[INTENT_TOTAL])
        call->intent[INTENT_TOTAL] = *total + request->amount;
    reply->total = call->intent[INTENT_TOTAL];
    *total = reply->total;
    return RLSHM_OK;
}

static rlshm_result counter_snapshot(server_resource *counter, const manifest_entry *base, snapshot **out) {
    (void)base;
    if (!total_of(counter))
        return RLSHM_OK;
    *out = calloc(1, sizeof **out);
    if (!*out)
        return fail_memory();
    (*out)->entry.head.values[VALUE_TOTAL] = *total_of(counter);
    return RLSHM_OK;
}

static rlshm_result counter_load(const manifest_entry *entry, image **out) {
    if (entry->head.chunk_count)
        return fail(RLSHM_E_CORRUPT, "a counter has no chunks");
    *out = calloc(1, sizeof **out);
    if (!*out)
        return fail_memory();
    (*out)->parts[0].spec = counter_segment;
    (*out)->parts[0].attributes[ATTRIBUTE_TOTAL] = entry->head.values[VALUE_TOTAL];
    return RLSHM_OK;
}

static void counter_describe(server_resource *counter, json_t *into) {
    uint64_t total = total_of(counter) ? *total_of(counter) : 0;
    json_object_set_new(into, "total", json_integer((json_int_t)total));
}

static const request_handler handlers[] = {
    {{OP_OPEN}, serve_open},
    {{OP_COUNTER_ADD, sizeof(counter_add_request), sizeof(counter_add_reply), .writes = true}, serve_add},
    {{0}}};

static const resource_kind counter_kind = {.number = KIND_COUNTER,
                                           .name = "counter",
                                           .amount_key = "total",
                                           .handlers = handlers,
                                           .snapshot = counter_snapshot,
                                           .load = counter_load,
                                           .describe = counter_describe};

/* A kind that ships has a line in tools/cli/kinds.c in place of this. */
__attribute__((constructor)) static void register_counter(void) {
    supervisor_register_kind(&counter_kind);
}
