#include "store/heap/client.h"

#include <sys/mman.h>

#include "base/error.h"
#include "base/text.h"
#include "store/heap/spilled.h"

static_assert(MAX_KEY == RLSHM_MAX_KEY, "");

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

static mapping *find_cached_mapping(rlshm_job *job, uint64_t segment_id) {
    mapping *found = NULL;
    lock_acquire(&job->kept_lock);
    for (size_t i = 0; !found && i < KEPT_MAPPINGS; i++)
        if (job->kept[i].segment_id == segment_id && job->kept[i].mapping &&
            !job->kept[i].mapping->is_invalidated)
            found = mapping_ref(job->kept[i].mapping);
    lock_release(&job->kept_lock);
    return found;
}

/* Adds a mapping to the job's cache, unless `added` is NULL. Also unmaps cached segments that were
 * retired. */
static void cache_mapping(rlshm_job *job, uint64_t segment_id, mapping *added) {
    lock_acquire(&job->kept_lock);
    size_t victim = job->next_victim++ % KEPT_MAPPINGS;
    for (size_t i = 0; i < KEPT_MAPPINGS; i++) {
        if (job->kept[i].mapping && !segment_is_live(job->kept[i].mapping->base))
            mapping_unref(TAKE(job->kept[i].mapping));
        victim = job->kept[i].mapping ? victim : i;
    }
    if (added) {
        mapping_unref(job->kept[victim].mapping);
        job->kept[victim].mapping = mapping_ref(added);
        job->kept[victim].segment_id = segment_id;
    }
    lock_release(&job->kept_lock);
}

static rlshm_result map_slab(rlshm_job *job, const reply *answer, location where, bool as_view, waiter *wait,
                             mapping **out) {
    if (!as_view && (*out = find_cached_mapping(job, where.segment_id)))
        return RLSHM_OK;
    mapping_mode mode = MAPPING_VIEW;
    if (!as_view)
        mode = job->connection.read_only ? MAPPING_READ_ONLY : MAPPING_SHARED;
    map_request wanted = {.segment_id = where.segment_id, .as_view = as_view};
    request map = {.op = OP_MAP,
                   .subject = answer->subject,
                   .fields = STRUCT_AT(&wanted),
                   .map_as = mode,
                   .is_invalidated_if_lost = !as_view,
                   .is_query = true};
    AUTO(reply_deinit) reply mapped = {0};
    TRY(job_call(job, &map, &mapped, wait));
    /* A pin in the hazard table of an attachment that was lost protects nothing. */
    if (!mapped.segment || mapped.area != answer->area)
        return RESULT_STALE;
    *out = TAKE(mapped.segment);
    if (!as_view)
        cache_mapping(job, where.segment_id, *out);
    size_t lead = where.offset % (size_t)getpagesize();
    if (!as_view && where.offset + where.bytes <= (*out)->bytes)
        madvise((*out)->base + where.offset - lead, lead + where.bytes, MADV_POPULATE_READ);
    return RLSHM_OK;
}

bool holds_slab(const rlshm_view *view, const location *where) {
    return atomic_load(&((slab_shared *)view->buffer->base)->slab_id) == where->slab_id;
}

/* The store of the pin and the load in holds_slab() are sequentially consistent, and pair with
 * slab_vacate(). */
static rlshm_result pin_slab(rlshm_job *job, const reply *answer, location where, bool as_view, waiter *wait,
                             rlshm_view *view) {
    fault_point("slab.chosen");
    if (!as_view) {
        view->area = mapping_ref(answer->area);
        TRY(hazard_slot_take(&((client_area *)view->area->base)->hazards, PIN_HAZARD, &view->pin));
        atomic_store(&view->pin->value, where.segment_id);
    }
    TRY(map_slab(job, answer, where, as_view, wait, &view->buffer));
    if (!holds_slab(view, &where))
        return RESULT_STALE;
    fault_point("slab.pinned");
    return where.offset + where.bytes <= view->buffer->bytes
               ? RLSHM_OK
               : fail(RLSHM_E_CORRUPT, "it does not lie within its slab");
}

void heap_unpin(rlshm_job *job, rlshm_view *view) {
    if (view->pin && view->buffer && !segment_is_live(view->buffer->base))
        cache_mapping(job, 0, NULL);
    view_unpin(view);
}

rlshm_result heap_reserve(const heap_request *put, uint64_t bytes, location *where, rlshm_view *pinned,
                          waiter *wait) {
    AUTO(reply_deinit) reply reserved = {0};
    heap_reserve_request size = {.bytes = bytes};
    heap_request ask = {.job = put->job,
                        .kind = put->kind,
                        .name = put->name,
                        .op = OP_RESERVE,
                        .fields = STRUCT_AT(&size),
                        .reply_fields = STRUCT_AT(where),
                        .is_query = true};
    TRY(heap_call(&ask, &reserved, wait));
    return pin_slab(put->job, &reserved, *where, false, wait, pinned);
}

static rlshm_result write_and_put(const heap_request *ask, const object_plan *plan, bool sends_digest,
                                  rlshm_view *pinned, reply *out, waiter *wait) {
    payload sent;
    heap_put_request *put = ask->fields.data;
    *put = (heap_put_request){.object.bytes = plan->bytes};
    payload_begin(&sent, ask->key);
    char *extent = sent.bytes + sent.size;
    if (plan->bytes > INLINE_BYTES) {
        TRY(heap_reserve(ask, plan->bytes, &put->object, pinned, wait));
        extent = pinned->buffer->base + put->object.offset;
    } else {
        memset(extent, 0, plan->bytes);
        sent.size += plan->bytes;
    }
    TRY(object_write(plan, extent, (object_data){extent, plan->bytes}, sends_digest ? &put->digest : NULL));
    put->digest |= sends_digest; /* 0 would mean none */
    fault_point("object.written");
    if (pinned->buffer && !holds_slab(pinned, &put->object))
        return RESULT_STALE;
    return send_request(ask, &sent, out, wait);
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

static rlshm_result try_fetch(const heap_request *ask, bool as_view, const rlshm_tree *into,
                              uint64_t *failed_slab, waiter *wait, rlshm_view *view) {
    AUTO(reply_deinit) reply answer = {0};
    location where;
    heap_request get = *ask;
    get.reply_fields = STRUCT_AT(&where);
    TRY(heap_call(&get, &answer, wait));
    char *extent;
    if (!where.slab_id) {
        where.bytes = answer.payload_bytes;
        view->own.data = TAKE(answer.payload);
        extent = view->own.data;
    } else if (!where.segment_id) {
        TRY(result_memory_new(where.bytes, &view->own));
        extent = view->own.data;
        TRY(read_spilled(&answer, where, failed_slab, extent));
    } else {
        TRY(pin_slab(ask->job, &answer, where, as_view, wait, view));
        extent = view->buffer->base + where.offset;
    }
    if (view->pin && !into) {
        TRY(result_memory_new(where.bytes, &view->own));
        TRY(bytes_copy(view->own.data, extent, where.bytes));
        extent = view->own.data;
    }
    rlshm_result result = view_read_whole(view, extent, where.bytes);
    if (result == RLSHM_OK && into)
        result = view_load(view, into, (load_choice){0});
    return view->pin && !holds_slab(view, &where) ? RESULT_STALE : result;
}

rlshm_result heap_fetch(const heap_request *ask, bool as_view, const rlshm_tree *into, waiter *wait,
                        rlshm_view **out) {
    if (into) {
        TRY(tree_check(into));
        TRY(gpu_await_tree(into, wait));
    }
    for (uint64_t failed_slab = 0;;) {
        AUTO_VIEW *view = NULL;
        TRY(view_new(&view));
        rlshm_result result = try_fetch(ask, as_view, into, &failed_slab, wait, view);
        if (view->pin)
            heap_unpin(ask->job, view);
        if (result == RLSHM_OK)
            *out = TAKE(view);
        if (result != RESULT_STALE)
            return result;
        TRY(waiter_tick(wait, "an object to stop moving"));
    }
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
