#include "store/queue/queue.h"

#include "base/error.h"
#include "base/options.h"
#include "base/random.h"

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

rlshm_result queue_change(const rlshm_queue *queue, heap_request ask, const queue_sample *sample,
                          queue_change_reply *out, waiter *wait) {
    waiter committed = waiter_committed();
    queue_change_reply change;
    ask.reply_fields = STRUCT_AT(&change);
    TRY(job_require_writable(ask.job));
    for (bool is_again = false;; is_again = true, wait = &committed) {
        AUTO(reply_deinit) reply changed = {0}, flushed = {0};
        TRY(sample ? heap_send(&ask, sample->tree, sample->needs_digest, &changed, wait)
                   : heap_call(&ask, &changed, wait));
        if (out && !(is_again && sample)) /* a put that survived a restore looks like a repeat when resent */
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

rlshm_result rlshm_queue_put(rlshm_queue *queue, const rlshm_tree *sample, const char *group, int64_t index,
                             int64_t version, bool *added, double timeout_s) {
    char fresh[40];
    queue_change_reply change = {.outcome = PUT_REPEAT};
    waiter wait = waiter_start(timeout_s);
    if (!group)
        snprintf(fresh, sizeof fresh, "%016" PRIx64 "%016" PRIx64, random_entropy(), random_entropy());
    queue_put_request put = {.index = (uint64_t)index,
                             .version = version < 0 ? UINT64_MAX : (uint64_t)version};
    queue_sample sent = {.tree = sample ? sample : &(rlshm_tree){0}, .needs_digest = group != NULL};
    heap_request ask = queue_request(queue, OP_PUT, group ? group : fresh, STRUCT_AT(&put));
    TRY(key_check("a group's name", ask.key));
    TRY(queue_change(queue, ask, &sent, &change, &wait));
    if (change.outcome == PUT_AFTER_RESTART && !atomic_exchange(&queue->told_of_restart, true))
        log_to_caller(
            "queue \"%s\" has a sample for that index in group \"%.200s\" from a writer that has gone, and "
            "keeps that one. Later repeats are counted as duplicates",
            queue->name, ask.key);
    if (added)
        *added = change.outcome == PUT_ADDED;
    return RLSHM_OK;
}

static rlshm_result change(rlshm_queue *queue, uint32_t op, message_struct fields, queue_change_reply *out,
                           double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    return queue_change(queue, queue_request(queue, op, NULL, fields), NULL, out, &wait);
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
    return queue_change(queue, queue_request(queue, op, group, NO_FIELDS), NULL, NULL, &wait);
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
    return heap_list(&ask, &wait, groups);
}

rlshm_result rlshm_queue_read_stats(rlshm_queue *queue, rlshm_queue_stats *stats, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    heap_request ask = queue_request(queue, OP_STATS, NULL, NO_FIELDS);
    ask.reply_fields = STRUCT_AT(stats);
    return heap_call(&ask, NULL, &wait);
}
