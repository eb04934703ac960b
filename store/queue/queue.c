#include "store/queue/queue.h"

#include "base/error.h"
#include "base/options.h"
#include "base/random.h"
#include "base/text.h"

static rlshm_result make_spec(const rlshm_queue_options *options, queue_spec *spec) {
    if (options->group_size < 0 || options->group_size > MAX_GROUP_SIZE)
        return fail(RLSHM_E_SCHEMA, "group_size= is 1 to %d, not %" PRId64, MAX_GROUP_SIZE,
                    options->group_size);
    if (options->capacity < 0 || options->max_attempts < 0 || options->max_lag < 0 ||
        !(options->expire_s >= 0 && options->expire_s < 1e9))
        return fail(RLSHM_E_SCHEMA,
                    "capacity=, max_attempts=, max_lag= and expire= are finite, and not negative");
    if (options->max_lag && !options->weights)
        return fail(RLSHM_E_SCHEMA, "max_lag= needs the weights= to measure it by");
    if ((unsigned)options->repeats > RLSHM_REPEATS_NEW)
        return fail(RLSHM_E_SCHEMA, "repeats= is unknown");
    *spec = (queue_spec){.group_size = (uint64_t)options->group_size,
                         .capacity = (uint64_t)options->capacity,
                         .max_attempts = (uint64_t)options->max_attempts,
                         .lag_limit = options->weights ? (uint64_t)options->max_lag + 1 : 0,
                         .expire_ns = (uint64_t)ceil(options->expire_s * 1e9),
                         .durable = options->durable,
                         .repeats = options->repeats};
    if (options->weights)
        TRY(resource_name_check("weights", options->weights));
    snprintf(spec->weights, sizeof spec->weights, "%s", options->weights ? options->weights : "");
    return RLSHM_OK;
}

static rlshm_result flush(const rlshm_queue *queue, uint64_t until_ns, reply *out, waiter *wait) {
    queue_flush_request wanted = {.until_ns = until_ns};
    heap_request ask = queue_request(queue, OP_FLUSH, NULL, STRUCT_AT(&wanted));
    return heap_call(&ask, out, wait);
}

static void queue_close_at(rlshm_queue **queue) {
    rlshm_queue_close(*queue);
}

rlshm_result rlshm_queue_open(rlshm_job *job, const char *name, const rlshm_queue_options *options,
                              rlshm_queue **queue, double timeout_s) {
    rlshm_queue_options chosen;
    TRY(OPTIONS_READ(&chosen, options));
    queue_open_request wanted = {.absent = chosen.absent};
    waiter wait = waiter_start(timeout_s);
    TRY(resource_name_check("queue", name));
    TRY(make_spec(&chosen, &wanted.spec));
    request open = {.op = OP_OPEN,
                    .kind = KIND_QUEUE,
                    .open_flags = job_open_flags(job, OPEN_CREATE | OPEN_AWAIT, &wait),
                    .name = name,
                    .fields = STRUCT_AT(&wanted)};
    TRY(job_call(job, &open, NULL, &wait));
    AUTO(queue_close_at) rlshm_queue *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    TRY(job_add_name(job, name));
    made->job = job_ref(job);
    snprintf(made->name, sizeof made->name, "%s", name);
    handle_format(job->connection.address.socket, job->connection.address.job, name, made->handle);
    if (wanted.spec.durable && !job->connection.read_only)
        TRY(flush(made, 0, NULL, &wait));
    *queue = TAKE(made);
    return RLSHM_OK;
}

void rlshm_queue_close(rlshm_queue *queue) {
    if (queue && queue->job) {
        job_drop_name(queue->job, queue->name);
        rlshm_job_close(queue->job);
    }
    free(queue);
}

const char *rlshm_queue_name(const rlshm_queue *queue) {
    return queue->name;
}

const char *rlshm_queue_handle(const rlshm_queue *queue) {
    return queue->handle;
}

rlshm_result queue_change(const rlshm_queue *queue, heap_request ask, queue_samples samples,
                          queue_change_reply *out, waiter *wait) {
    waiter committed = waiter_committed();
    queue_change_reply change;
    heap_item *items = samples.items;
    ask.reply_fields = STRUCT_AT(&change);
    TRY(job_require_writable(ask.job));
    for (;; wait = &committed) {
        AUTO(reply_deinit) reply changed = {0}, flushed = {0};
        if (!items)
            TRY(heap_call(&ask, &changed, wait));
        else if (ask.op == OP_PUT)
            TRY(heap_send(&ask, items->value, items->sends_digest, &changed, wait));
        else
            TRY(heap_send_many(&ask, items, samples.count, &changed, wait));
        /* The first outcome counts: a put that survived a restore looks like a repeat when it is sent again.
         */
        if (items && items->outcome == NO_OUTCOME)
            items->outcome = change.outcome;
        if (out)
            *out = change;
        if (!change.flush_until_ns)
            return RLSHM_OK;
        fault_point("queue.changed");
        rlshm_result result = flush(queue, change.flush_until_ns, &flushed, &committed);
        if (result != RLSHM_OK)
            return fail_within(result, "the change is made, so do not repeat it, but it is not durable");
        /* A new client area means that the job was restored from disk, perhaps without the change. The change
         * is then sent again. */
        if (flushed.area == changed.area)
            return RLSHM_OK;
    }
}

#define FRESH_NAME_BYTES 33
/* A sample behind this many bytes has left the cache by the time that it is taken. */
#define BACKLOG_BYTES (8 * MIB)

/* `fresh` gets the name of a new group, if the sample names none. */
static rlshm_result item_of(const rlshm_sample *sample, char fresh[FRESH_NAME_BYTES],
                            const uint64_t unique[2], heap_item *out) {
    if (!sample->group)
        *hex_write(hex_write(fresh, unique[0], 16), unique[1], 16) = '\0';
    *out = (heap_item){.key = sample->group ? sample->group : fresh,
                       .value = &sample->tree,
                       .sends_digest = sample->group != NULL,
                       .outcome = NO_OUTCOME};
    if (sample->cost > RLSHM_MAX_COST)
        return fail(RLSHM_E_SCHEMA, "cost= is at most %u, not %" PRId64, RLSHM_MAX_COST, sample->cost);
    item_set_labels(out, labels_of(sample->index, sample->version, sample->cost));
    return key_check("a group's name", out->key);
}

static void report_outcome(rlshm_queue *queue, const heap_item *item, rlshm_sample *sample) {
    if (item->outcome == PUT_AFTER_RESTART && !atomic_exchange(&queue->told_of_restart, true))
        log_to_caller(
            "queue \"%s\" has a sample for that index in group \"%.200s\" from a writer that has gone, and "
            "keeps that one. Later repeats are counted as duplicates",
            queue->name, item->key);
    sample->added = item->outcome == PUT_ADDED;
}

static rlshm_result put_one(rlshm_queue *queue, rlshm_sample *sample, waiter *wait) {
    char fresh[FRESH_NAME_BYTES];
    uint64_t unique[2] = {sample->group ? 0 : random_entropy(), sample->group ? 0 : random_entropy()};
    heap_item item;
    queue_put_request put;
    queue_change_reply change;
    TRY(item_of(sample, fresh, unique, &item));
    memcpy(&put.labels, item.words, sizeof put.labels);
    heap_request ask = queue_request(queue, OP_PUT, item.key, STRUCT_AT(&put));
    ask.is_read_late = queue->has_backlog;
    TRY(queue_change(queue, ask, (queue_samples){&item, 1}, &change, wait));
    atomic_store_explicit(&queue->has_backlog, change.held_bytes >= BACKLOG_BYTES, memory_order_relaxed);
    report_outcome(queue, &item, sample);
    return RLSHM_OK;
}

rlshm_result rlshm_queue_put(rlshm_queue *queue, const rlshm_tree *sample, const char *group, int64_t index,
                             int64_t version, bool *added, double timeout_s) {
    rlshm_sample one = {sample ? *sample : (rlshm_tree){0}, group, index, version, .cost = -1};
    TRY(put_one(queue, &one, (waiter[]){waiter_start(timeout_s)}));
    if (added)
        *added = one.added;
    return RLSHM_OK;
}

static int compare_places(const void *left, const void *right) {
    const rlshm_sample *a = *(const rlshm_sample *const *)left, *b = *(const rlshm_sample *const *)right;
    int order = strcmp(a->group, b->group);
    return order ? order : COMPARE(a->index, b->index);
}

/* The supervisor checks each sample against the queue before it adds any, so it would see this too late. */
static rlshm_result check_distinct(const rlshm_sample *samples, size_t count) {
    AUTO_FREE const rlshm_sample **named = (const rlshm_sample **)malloc(count * sizeof(rlshm_sample *));
    size_t found = 0;
    if (!named)
        return fail_memory();
    for (size_t i = 0; i < count; i++)
        if (samples[i].group)
            named[found++] = &samples[i];
    qsort((void *)named, found, sizeof(rlshm_sample *), compare_places);
    for (size_t i = 1; i < found; i++)
        if (compare_places((void *)&named[i - 1], (void *)&named[i]) == 0)
            return fail(RLSHM_E_SCHEMA, "two samples are index %" PRId64 " of group \"%.200s\"",
                        named[i]->index, named[i]->group);
    return RLSHM_OK;
}

rlshm_result rlshm_queue_put_many(rlshm_queue *queue, rlshm_sample *samples, size_t count, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    if (count <= 1)
        return count ? put_one(queue, samples, &wait) : job_require_writable(queue->job);
    TRY(batch_check_count(count));
    AUTO_FREE heap_item *items = malloc(count * (sizeof *items + FRESH_NAME_BYTES));
    if (!items)
        return fail_memory();
    char *fresh = (char *)(items + count);
    uint64_t unique[2] = {random_entropy(), random_entropy()};
    for (size_t i = 0; i < count; i++, unique[0] += (uint64_t)1 << 32)
        TRY(item_of(&samples[i], fresh + i * FRESH_NAME_BYTES, unique, &items[i]));
    TRY(check_distinct(samples, count));
    heap_batch_request batch;
    TRY(queue_change(queue, queue_request(queue, OP_PUT_MANY, NULL, STRUCT_AT(&batch)),
                     (queue_samples){items, count}, NULL, &wait));
    for (size_t i = 0; i < count; i++)
        report_outcome(queue, &items[i], &samples[i]);
    return RLSHM_OK;
}

static rlshm_result change(rlshm_queue *queue, uint32_t op, message_struct fields, queue_change_reply *out,
                           double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    return queue_change(queue, queue_request(queue, op, NULL, fields), NO_SAMPLES, out, &wait);
}

rlshm_result rlshm_queue_mark(rlshm_queue *queue, int64_t *mark, double timeout_s) {
    queue_mark_request wanted = {.token = random_entropy()};
    queue_change_reply made = {0};
    rlshm_result result = change(queue, OP_MARK, STRUCT_AT(&wanted), &made, timeout_s);
    if (mark && made.mark) /* also if the mark was made and is not durable */
        *mark = (int64_t)made.mark;
    return result;
}

rlshm_result rlshm_queue_rewind(rlshm_queue *queue, int64_t mark, double timeout_s) {
    queue_mark_choice chosen = {.mark = (uint64_t)mark};
    return change(queue, OP_REWIND, STRUCT_AT(&chosen), NULL, timeout_s);
}

rlshm_result rlshm_queue_release(rlshm_queue *queue, int64_t mark, double timeout_s) {
    queue_mark_choice chosen = {.mark = (uint64_t)mark};
    return change(queue, OP_RELEASE, STRUCT_AT(&chosen), NULL, timeout_s);
}

rlshm_result rlshm_queue_set_ended(rlshm_queue *queue, bool ended, double timeout_s) {
    queue_end_request wanted = {.is_ended = ended};
    return change(queue, OP_END, STRUCT_AT(&wanted), NULL, timeout_s);
}

static rlshm_result change_group(rlshm_queue *queue, uint32_t op, const char *group, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    TRY(key_check("a group's name", group));
    return queue_change(queue, queue_request(queue, op, group, NO_FIELDS), NO_SAMPLES, NULL, &wait);
}

rlshm_result rlshm_queue_finish(rlshm_queue *queue, const char *group, double timeout_s) {
    return change_group(queue, OP_FINISH, group, timeout_s);
}

rlshm_result rlshm_queue_requeue(rlshm_queue *queue, const char *group, double timeout_s) {
    return change_group(queue, OP_REQUEUE, group, timeout_s);
}

rlshm_result rlshm_queue_discard(rlshm_queue *queue, const char *group, double timeout_s) {
    return change_group(queue, OP_DELETE, group, timeout_s);
}

rlshm_result rlshm_queue_aside(rlshm_queue *queue, rlshm_names *groups, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    heap_request ask = queue_request(queue, OP_KEYS, NULL, NO_FIELDS);
    TRY(heap_list(&ask, &wait, groups));
    char *to = groups->text;
    const char *key = groups->text;
    for (size_t i = 0; i < groups->count; i++) {
        size_t length = strlen(key), kept = group_name_length(key, true);
        memmove(to, key, kept);
        to[kept] = '\0';
        to += kept + 1;
        key += length + 1;
    }
    return RLSHM_OK;
}

rlshm_result rlshm_queue_read_stats(rlshm_queue *queue, rlshm_queue_stats *stats, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    heap_request ask = queue_request(queue, OP_STATS, NULL, NO_FIELDS);
    ask.reply_fields = STRUCT_AT(stats);
    return heap_call(&ask, NULL, &wait);
}
