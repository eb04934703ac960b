#include "store/heap/client.h"

#include "base/error.h"
#include "base/pool.h"
#include "base/text.h"
#include "store/heap/spilled.h"

static_assert(MAX_KEY == RLSHM_MAX_KEY, "");

/* A smaller object that is put by itself is no faster in a series of copies (base/pool.h). */
#define LEAST_SERIES_OBJECT_BYTES MIB

rlshm_result key_check(const char *what, const char *key) {
    if (!key || !*key || strnlen(key, MAX_KEY + 1) > MAX_KEY)
        return fail(RLSHM_E_SCHEMA, "%s has 1 to %d bytes", what, MAX_KEY);
    return RLSHM_OK;
}

typedef struct {
    size_t size;
    _Alignas(8) char bytes[MAX_KEY + 8 + INLINE_BYTES];
} payload;

static void payload_begin(payload *out, const char *key) {
    out->size = key_write(out->bytes, key ? key : "");
}

static rlshm_result send_request(const heap_request *ask, const payload *payload, reply *out, waiter *wait) {
    return heap_call_with(ask, payload->bytes, payload->size, out, wait);
}

rlshm_result heap_call_with(const heap_request *ask, const void *bytes, size_t size, reply *out,
                            waiter *wait) {
    request asking = {.op = ask->op,
                      .kind = ask->kind,
                      .name = ask->name,
                      .fields = ask->fields,
                      .reply_fields = ask->reply_fields,
                      .payload = bytes,
                      .payload_bytes = size,
                      .keeps_fd = true,
                      .is_query = ask->is_query};
    return job_call(ask->job, &asking, out, wait);
}

rlshm_result heap_call(const heap_request *ask, reply *out, waiter *wait) {
    payload key;
    payload_begin(&key, ask->key);
    return send_request(ask, &key, out, wait);
}

rlshm_result heap_reserve(const heap_request *put, heap_reserve_request size, location *where,
                          rlshm_view *pinned, waiter *wait) {
    AUTO(reply_deinit) reply reserved = {0};
    heap_request ask = {.job = put->job,
                        .kind = put->kind,
                        .name = put->name,
                        .op = OP_RESERVE,
                        .fields = STRUCT_AT(&size),
                        .reply_fields = STRUCT_AT(where),
                        .is_query = true};
    TRY(heap_call(&ask, &reserved, wait));
    return pin_slab(put->job, origin_of(&reserved), *where, false, wait, pinned);
}

static promise no_promise(const heap_request *put, uint64_t bytes) {
    const char *name = put->name ? put->name : "";
    return (promise){.heap_hash = checksum(name, strlen(name), put->kind), .space.bytes = bytes};
}

/* Pins the space that was promised for an object of this size, or else reserves some. */
static rlshm_result pin_space(const heap_request *ask, heap_put_request *put, rlshm_view *pinned,
                              waiter *wait) {
    heap_cache *cache;
    TRY(heap_cache_of(ask->job, &cache));
    promise kept = cache_swap_promise(cache, no_promise(ask, put->object.bytes));
    AUTO(mapping_unref_at) mapping *area = kept.origin.area;
    put->wants_promise = kept.space.bytes == put->object.bytes;
    if (!area || !put->wants_promise)
        return heap_reserve(ask, (heap_reserve_request){.bytes = put->object.bytes}, &put->object, pinned,
                            wait);
    put->object = kept.space;
    return pin_slab(ask->job, kept.origin, put->object, false, wait, pinned);
}

static void keep_promise(const heap_request *put, const reply *answer) {
    promise given = no_promise(put, 0);
    if (answer->payload_bytes != sizeof given.space)
        return;
    memcpy(&given.space, answer->payload, sizeof given.space);
    given.origin = origin_of(answer);
    mapping_ref(answer->area);
    mapping_unref(cache_swap_promise(put->job->heap_cache, given).origin.area);
}

static rlshm_result write_and_put(const heap_request *ask, const object_plan *plan, bool sends_digest,
                                  rlshm_view *pinned, reply *out, waiter *wait) {
    payload sent;
    heap_put_request *put = ask->fields.data;
    *put = (heap_put_request){.object.bytes = plan->bytes};
    payload_begin(&sent, ask->key);
    char *extent = sent.bytes + sent.size;
    if (plan->bytes > INLINE_BYTES) {
        TRY(pin_space(ask, put, pinned, wait));
        extent = pinned->buffer->base + put->object.offset;
    } else {
        memset(extent, 0, plan->bytes);
        sent.size += plan->bytes;
    }
    pool_in_series = ask->is_read_late && plan->bytes >= LEAST_SERIES_OBJECT_BYTES;
    rlshm_result written =
        object_write(plan, extent, (object_data){extent, plan->bytes}, sends_digest ? &put->digest : NULL);
    pool_in_series = false;
    TRY(written);
    put->digest |= sends_digest; /* 0 would mean none */
    fault_point("object.written");
    if (pinned->buffer && !holds_slab(pinned, &put->object))
        return RESULT_STALE;
    TRY(send_request(ask, &sent, out, wait));
    if (put->wants_promise)
        keep_promise(ask, out);
    return RLSHM_OK;
}

rlshm_result heap_send(const heap_request *ask, const rlshm_tree *value, bool sends_digest, reply *out,
                       waiter *wait) {
    AUTO(object_plan_deinit) object_plan plan = {0};
    TRY(job_require_writable(ask->job));
    TRY(object_plan_init(&plan, value, (object_style){.is_packed = true}));
    TRY(gpu_await_tree(value, wait));
    for (;; reply_deinit(out)) {
        rlshm_view pinned = {0};
        size_t node;
        rlshm_result result = write_and_put(ask, &plan, sends_digest, &pinned, out, wait);
        heap_unpin(ask->job, &pinned);
        if (result == RLSHM_E_NO_SPACE && object_largest(&plan, &node) >= MIB && node > 0)
            return fail_within(result, "%s has %s", PATH_TEXT(value, node),
                               SIZE_TEXT(object_largest(&plan, &node)));
        if (result != RESULT_STALE)
            return result;
        TRY(waiter_tick(wait, "space for an object"));
    }
}

/* A slab's file may be missing because its objects have moved since the reply. So the first failure on each
 * slab gives RESULT_STALE, and the caller asks again. */
static rlshm_result read_spilled(const reply *answer, location where, uint64_t *failed_slab, char *to) {
    directory spilled = {.fd = answer->has_fd ? answer->fd : -1};
    snprintf(spilled.path, sizeof spilled.path, "%.*s", (int)answer->payload_bytes, answer->payload);
    fault_point("slab.reading");
    rlshm_result result = spilled_read(&spilled, &where, to);
    if (result != RLSHM_E_CORRUPT || *failed_slab == where.slab_id)
        return result;
    *failed_slab = where.slab_id;
    return RESULT_STALE;
}

static rlshm_result try_fetch(const heap_request *ask, read_style style, uint64_t *failed_slab, waiter *wait,
                              rlshm_view **out) {
    AUTO(reply_deinit) reply answer = {0};
    AUTO_VIEW *view = NULL;
    location where;
    heap_request get = *ask;
    get.reply_fields = STRUCT_AT(&where);
    TRY(heap_call(&get, &answer, wait));
    if (where.segment_id)
        return heap_read_at(ask->job, origin_of(&answer), where, style, wait, out);
    TRY(view_new(&view));
    if (where.slab_id) {
        TRY(result_memory_new(where.bytes, &view->own));
        TRY(read_spilled(&answer, where, failed_slab, view->own.data));
    } else {
        where.bytes = answer.payload_bytes;
        view->own.data = TAKE(answer.payload);
    }
    TRY(object_load(view, view->own.data, where.bytes, style.into));
    *out = TAKE(view);
    return RLSHM_OK;
}

rlshm_result heap_fetch(const heap_request *ask, read_style style, waiter *wait, rlshm_view **out) {
    rlshm_result result;
    for (uint64_t failed_slab = 0; (result = try_fetch(ask, style, &failed_slab, wait, out)) == RESULT_STALE;)
        TRY(waiter_tick(wait, "an object to stop moving"));
    return result;
}

rlshm_result heap_list(const heap_request *ask, waiter *wait, rlshm_names *out) {
    AUTO_FREE char *text = NULL;
    size_t used = 0, room = 0, last = 0, count = 0;
    for (;;) {
        AUTO(reply_deinit) reply page = {0};
        payload sent;
        payload_begin(&sent, ask->key);
        if (count)
            sent.size += (size_t)snprintf(sent.bytes + sent.size, MAX_KEY + 1, "%s", text + last);
        TRY(send_request(ask, &sent, &page, wait));
        size_t size = page.payload_bytes;
        if (size == 0)
            break;
        if (used + size > room) {
            room = 2 * (used + size);
            char *grown = realloc(text, room);
            if (!grown)
                return fail_memory();
            text = grown;
        }
        memcpy(text + used, page.payload, size);
        text[used + size - 1] = '\0';
        for (size += used; used < size; used += strlen(text + used) + 1, count++)
            last = used;
    }
    *out = (rlshm_names){TAKE(text), count};
    return RLSHM_OK;
}
