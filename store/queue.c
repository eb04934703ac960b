#include "store/queue.h"

#include "shm/error.h"
#include "shm/random.h"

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
    *spec = (queue_spec){(uint64_t)options->group_size,
                         (uint64_t)options->capacity,
                         (uint64_t)options->max_attempts,
                         options->weights ? (uint64_t)options->max_lag + 1 : 0,
                         (uint64_t)ceil(options->expire_s * 1e9),
                         options->durable,
                         .repeats = options->repeats};
    if (options->weights)
        TRY(thing_name_check("weights", options->weights));
    snprintf(spec->weights, sizeof spec->weights, "%s", options->weights ? options->weights : "");
    return RLSHM_OK;
}

static void queue_close_at(rlshm_queue **queue) {
    rlshm_queue_close(*queue);
}

rlshm_result rlshm_queue_open(rlshm_job *job, const char *name, const rlshm_queue_options *options,
                              rlshm_queue **queue, double timeout_s) {
    queue_spec spec;
    waiter wait = waiter_start(timeout_s);
    TRY(thing_name_check("queue", name));
    TRY(make_spec(options ? options : &(rlshm_queue_options){0}, &spec));
    request open = {.head = {.op = OP_OPEN,
                             .values = {KIND_QUEUE, job_open_flags(job, OPEN_CREATE | OPEN_AWAIT, &wait),
                                        options ? options->absent : 0},
                             .payload_bytes = sizeof spec},
                    .name = name,
                    .payload = &spec};
    TRY(job_call(job, &open, NULL, &wait));
    AUTO(queue_close_at) rlshm_queue *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    TRY(job_add_name(job, name));
    made->job = job_ref(job);
    snprintf(made->name, sizeof made->name, "%s", name);
    handle_format(job->line.address.socket, job->line.address.job, name, made->handle);
    heap_request flush = queue_request(made, OP_FLUSH, NULL, 0, 0);
    if (spec.durable && !job->line.read_only)
        TRY(heap_call(&flush, NULL, &wait));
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

rlshm_result queue_change(heap_request ask, const rlshm_tree *sample, uint64_t *value, waiter *wait) {
    waiter committed = waiter_committed();
    TRY(job_require_writable(ask.job));
    for (bool is_again = false;; is_again = true, wait = &committed) {
        AUTO(reply_deinit) reply changed = {0}, flushed = {0};
        TRY(sample ? heap_send(&ask, sample, &changed, wait) : heap_call(&ask, &changed, wait));
        if (value && !(is_again && sample)) /* a put that has survived now looks like a repeat */
            *value = changed.head.values[0];
        if (!changed.head.values[1])
            return RLSHM_OK;
        fault_point("queue.changed");
        heap_request flush = {ask.job, ask.kind, ask.name, OP_FLUSH, NULL, {changed.head.values[1]}};
        rlshm_result result = heap_call(&flush, &flushed, &committed);
        if (result != RLSHM_OK)
            return fail_within(result, "the change is made, so do not repeat it, but it is not durable");
        if (flushed.area == changed.area) /* else the job has come back from disk, perhaps without it */
            return RLSHM_OK;
    }
}

rlshm_result rlshm_queue_put(rlshm_queue *queue, const rlshm_tree *sample, const char *group, int64_t index,
                             int64_t version, bool *added, double timeout_s) {
    char fresh[40];
    uint64_t outcome = PUT_REPEAT;
    waiter wait = waiter_start(timeout_s);
    if (!group)
        snprintf(fresh, sizeof fresh, "%016" PRIx64 "%016" PRIx64, random_entropy(), random_entropy());
    heap_request ask = queue_request(queue, OP_PUT, group ? group : fresh, (uint64_t)index,
                                     version < 0 ? UINT64_MAX : (uint64_t)version);
    ask.sends_digest = group != NULL;
    TRY(key_check("a group's name", ask.key));
    TRY(queue_change(ask, sample ? sample : &(rlshm_tree){0}, &outcome, &wait));
    if (outcome == PUT_AFTER_RESTART && !atomic_exchange(&queue->told_of_restart, true))
        log_to_caller(
            "queue \"%s\" has a sample for that place in group \"%.200s\" from a writer that has gone, and "
            "keeps that one. Later repeats are counted as duplicates",
            queue->name, ask.key);
    if (added)
        *added = outcome == PUT_ADDED;
    return RLSHM_OK;
}

static rlshm_result change(rlshm_queue *queue, uint32_t op, const char *group, uint64_t argument,
                           uint64_t *value, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    if (op == OP_REQUEUE || op == OP_DELETE)
        TRY(key_check("a group's name", group));
    return queue_change(queue_request(queue, op, group, argument, 0), NULL, value, &wait);
}

rlshm_result rlshm_queue_mark(rlshm_queue *queue, int64_t *mark, double timeout_s) {
    return change(queue, OP_MARK, NULL, random_entropy(), (uint64_t *)mark, timeout_s);
}

rlshm_result rlshm_queue_rewind(rlshm_queue *queue, int64_t mark, double timeout_s) {
    return change(queue, OP_REWIND, NULL, (uint64_t)mark, NULL, timeout_s);
}

rlshm_result rlshm_queue_release(rlshm_queue *queue, int64_t mark, double timeout_s) {
    return change(queue, OP_RELEASE, NULL, (uint64_t)mark, NULL, timeout_s);
}

rlshm_result rlshm_queue_set_ended(rlshm_queue *queue, bool ended, double timeout_s) {
    return change(queue, OP_END, NULL, ended, NULL, timeout_s);
}

rlshm_result rlshm_queue_requeue(rlshm_queue *queue, const char *group, double timeout_s) {
    return change(queue, OP_REQUEUE, group, 0, NULL, timeout_s);
}

rlshm_result rlshm_queue_discard(rlshm_queue *queue, const char *group, double timeout_s) {
    return change(queue, OP_DELETE, group, 0, NULL, timeout_s);
}

rlshm_result rlshm_queue_aside(rlshm_queue *queue, rlshm_names *groups, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    heap_request ask = queue_request(queue, OP_KEYS, NULL, 0, 0);
    return heap_list(&ask, &wait, groups);
}

rlshm_result rlshm_queue_read_stats(rlshm_queue *queue, rlshm_queue_stats *stats, double timeout_s) {
    AUTO(reply_deinit) reply answer = {0};
    waiter wait = waiter_start(timeout_s);
    heap_request ask = queue_request(queue, OP_STATS, NULL, 0, 0);
    TRY(heap_call(&ask, &answer, &wait));
    if (answer.head.payload_bytes != sizeof *stats)
        return fail(RLSHM_E_CORRUPT, "the supervisor sent no counts");
    memcpy(stats, answer.payload, sizeof *stats);
    return RLSHM_OK;
}
