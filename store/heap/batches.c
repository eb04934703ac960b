/* Putting and getting many objects with few requests. */
#include "base/error.h"
#include "base/pool.h"
#include "gpu/streams.h"
#include "store/heap/client.h"

/* Objects share a reservation up to this size. */
#define RESERVATION_BYTES (96 * MIB)
#define OBJECT_ALIGNMENT 64
/* A batch of this size would not stay in the cache, so its objects are copied as a series (base/pool.h). */
#define SERIES_BYTES (32 * MIB)

rlshm_result batch_check_count(size_t count) {
    if (count > RLSHM_MAX_BATCH)
        return fail(RLSHM_E_NO_SPACE, "one call puts at most %d objects, not %zu", RLSHM_MAX_BATCH, count);
    return RLSHM_OK;
}

/* A part of a batch: an object or, last of all, the list. */
typedef struct {
    object_plan plan;
    uint64_t bytes;
    location where;
    char *extent;
    rlshm_view *pin; /* on the last part of each reservation */
} batch_part;

typedef struct {
    const heap_request *ask;
    heap_item *items;
    size_t count;
    batch_part *parts;
    uint64_t bytes; /* of all the objects */
} batch;

static void batch_unpin(const batch *self) {
    for (size_t i = 0; i <= self->count; i++) {
        if (self->parts[i].pin)
            heap_unpin(self->ask->job, self->parts[i].pin);
        free(TAKE(self->parts[i].pin));
    }
}

static void batch_deinit(batch *self) {
    for (size_t i = 0; self->parts && i < self->count; i++)
        object_plan_deinit(&self->parts[i].plan);
    free(self->parts);
}

/* Returns the end of the parts from `first` on that fit in `room`, and their size. The first always does. */
static batch_part *fit_parts(const batch *self, batch_part *first, uint64_t room, uint64_t *bytes) {
    batch_part *end = first;
    for (*bytes = 0; end <= self->parts + self->count && (end == first || *bytes + end->bytes <= room); end++)
        *bytes += round_up(end->bytes, OBJECT_ALIGNMENT);
    return end;
}

static rlshm_result reserve_parts(const batch *self, waiter *wait) {
    for (batch_part *first = self->parts, *end; first <= self->parts + self->count; first = end) {
        heap_reserve_request size = {.first_bytes = round_up(first->bytes, OBJECT_ALIGNMENT)};
        location where;
        fit_parts(self, first, RESERVATION_BYTES, &size.bytes);
        TRY(view_new(&first->pin));
        TRY(heap_reserve(self->ask, size, &where, first->pin, wait));
        end = fit_parts(self, first, where.bytes, &size.bytes);
        rlshm_view *pin = TAKE(first->pin);
        end[-1].pin = pin;
        for (batch_part *each = first; each < end; each++) {
            where.bytes = each->bytes;
            each->where = where;
            each->extent = end[-1].pin->buffer->base + where.offset;
            where.offset += round_up(each->bytes, OBJECT_ALIGNMENT);
        }
    }
    return RLSHM_OK;
}

static rlshm_result write_parts(const batch *self) {
    char *list = self->parts[self->count].extent;
    size_t key_at = self->count * sizeof(batch_item);
    for (size_t i = 0; i < self->count; i++) {
        const batch_part *part = &self->parts[i];
        const heap_item *item = &self->items[i];
        batch_item listed = {.put.object = part->where,
                             .key_at = key_at,
                             .ends_reservation = part->pin != NULL,
                             .outcome = NO_OUTCOME};
        TRY(object_write(&part->plan, part->extent, (object_data){part->extent, part->bytes},
                         item->sends_digest ? &listed.put.digest : NULL));
        listed.put.digest |= item->sends_digest; /* 0 would mean none */
        memcpy(listed.words, item->words, sizeof listed.words);
        ((batch_item *)list)[i] = listed;
        key_at += key_write(list + key_at, item->key);
    }
    return RLSHM_OK;
}

static rlshm_result try_send(const batch *self, reply *out, waiter *wait) {
    const batch_part *list = &self->parts[self->count];
    TRY(reserve_parts(self, wait));
    pool_in_series = self->bytes >= SERIES_BYTES;
    rlshm_result written = write_parts(self);
    pool_in_series = false;
    TRY(written);
    fault_point("object.written");
    for (const batch_part *each = self->parts; each <= list; each++)
        if (each->pin && !holds_slab(each->pin, &each->where))
            return RESULT_STALE;
    *(heap_batch_request *)self->ask->fields.data =
        (heap_batch_request){.list = list->where, .count = self->count};
    TRY(heap_call(self->ask, out, wait));
    for (size_t i = 0; i < self->count; i++)
        if (self->items[i].outcome == NO_OUTCOME)
            self->items[i].outcome = ((const batch_item *)list->extent)[i].outcome;
    return RLSHM_OK;
}

rlshm_result heap_send_many(const heap_request *ask, heap_item *items, size_t count, reply *out,
                            waiter *wait) {
    ASSERT(count > 0);
    TRY(job_require_writable(ask->job));
    TRY(batch_check_count(count));
    AUTO(batch_deinit)
    batch self = {.ask = ask, .items = items, .count = count, .parts = calloc(count + 1, sizeof(batch_part))};
    if (!self.parts)
        return fail_memory();
    for (size_t i = 0; i < count; i++) {
        rlshm_result result =
            object_plan_init(&self.parts[i].plan, items[i].value, (object_style){.is_packed = true});
        if (result != RLSHM_OK)
            return fail_within(result, "value %zu", i);
        TRY(gpu_await_tree(items[i].value, wait));
        self.parts[i].bytes = self.parts[i].plan.bytes;
        self.bytes += self.parts[i].bytes;
        self.parts[count].bytes += sizeof(batch_item) + key_field(items[i].key);
    }
    for (;; reply_deinit(out)) {
        rlshm_result result = try_send(&self, out, wait);
        batch_unpin(&self);
        if (result != RESULT_STALE)
            return result;
        TRY(waiter_tick(wait, "space for %zu objects", count));
    }
}

static rlshm_result view_of_copy(const char *object, uint64_t bytes, rlshm_view **out) {
    TRY(view_new(out));
    TRY(result_memory_new(bytes, &(*out)->own));
    memcpy((*out)->own.data, object, bytes);
    return view_read_whole(*out, (*out)->own.data, bytes);
}

/* Asks for the objects from `*next` on, and advances that past those that come. A reply has room for a few
 * hundred, so more keys than that would only be sent again. */
static rlshm_result fetch_listed(const heap_request *ask, const wanted_objects *wanted, size_t *next,
                                 waiter *wait, rlshm_view **views) {
    _Alignas(8) char keys[16 * KIB];
    AUTO(reply_deinit) reply answer = {0};
    size_t size = key_write(keys, ""), end = *next;
    for (; end < wanted->count && size + sizeof(int64_t) + key_field(wanted->keys[end]) <= sizeof keys;
         end++) {
        *(int64_t *)(keys + size) = wanted->numbers ? wanted->numbers[end] : 0;
        size += sizeof(int64_t) + key_write(keys + size + sizeof(int64_t), wanted->keys[end]);
    }
    TRY(heap_call_with(ask, keys, size, &answer, wait));
    for (uint64_t at = 0, bytes; at + sizeof bytes < answer.payload_bytes && *next < end; ++*next) {
        memcpy(&bytes, answer.payload + at, sizeof bytes);
        at += sizeof bytes;
        if (listed_bytes(bytes) > answer.payload_bytes - at)
            return fail(RLSHM_E_CORRUPT, "the supervisor sent a damaged object");
        /* Each object stands for the others, whose sizes may not have come yet. */
        pool_in_series = bytes >= SERIES_BYTES / wanted->count;
        rlshm_result result =
            bytes <= INLINE_BYTES
                ? view_of_copy(answer.payload + at, bytes, &views[*next])
                : heap_read_at(ask->job, origin_of(&answer), *(const location *)(answer.payload + at),
                               (read_style){.as_view = wanted->as_views}, wait, &views[*next]);
        pool_in_series = false;
        TRY(result == RESULT_STALE ? wanted->fetch_one(wanted, *next, wait, &views[*next]) : result);
        at += listed_bytes(bytes);
    }
    return RLSHM_OK;
}

/* After several objects in a row that did not come in a batch, a batch is tried less and less often. */
static rlshm_result fetch_all(const heap_request *ask, const wanted_objects *wanted, waiter *wait,
                              rlshm_view **views) {
    for (size_t next = 0, alone = 0; next < wanted->count;) {
        size_t before = next;
        if (next + 1 < wanted->count && (alone & (alone - 1)) == 0)
            TRY(fetch_listed(ask, wanted, &next, wait, views));
        alone = next == before ? alone + 1 : 0;
        if (alone) {
            TRY(wanted->fetch_one(wanted, next, wait, &views[next]));
            next++;
        }
    }
    return RLSHM_OK;
}

rlshm_result heap_fetch_many(const heap_request *ask, const wanted_objects *wanted, waiter *wait,
                             rlshm_view **views) {
    for (size_t i = 0; i < wanted->count; i++)
        views[i] = NULL;
    rlshm_result result = fetch_all(ask, wanted, wait, views);
    for (size_t i = 0; result != RLSHM_OK && i < wanted->count; i++)
        rlshm_view_close(TAKE(views[i]));
    return result;
}
