/* Adding samples to a queue: one, a batch, or the groups of a lease on another queue. */
#include "store/queue/server/server.h"
#include "weights/protocol.h"

/* A sample that a request brings. */
typedef struct {
    const char *name;
    sample_labels labels;
    uint64_t digest;
    /* These are set by check_put(). */
    put_outcome outcome;
    entry_key group; /* the stored name of its group */
} new_sample;

/* Decides what becomes of a sample, and changes nothing. */
static rlshm_result check_put(queue *queue, const server_call *call, new_sample *sample) {
    const sample_labels *labels = &sample->labels;
    bool is_forward = call->op == OP_FORWARD;
    if (labels->index >= queue->spec.group_size)
        return fail(RLSHM_E_SCHEMA, "index=%" PRId64 " is not in a group of %" PRIu64, (int64_t)labels->index,
                    queue->spec.group_size);
    if (!sample->digest && queue->spec.group_size > 1 && !is_forward)
        return fail(RLSHM_E_SCHEMA, "its groups have several samples, so each needs its group= and index=");
    if (queue->spec.lag_limit && labels->version > INT64_MAX)
        return fail(RLSHM_E_SCHEMA, "it has a max_lag, so a sample needs its version=");
    if (queue->spec.lag_limit && !resource_sibling(queue->heap->resource, KIND_WEIGHTS, queue->spec.weights))
        return fail(RLSHM_E_NOT_FOUND,
                    "its max_lag is measured by weights \"%s\", and the job has none of that name",
                    queue->spec.weights);
    if (!is_forward)
        sample->labels.group_size = 0;
    TRY(repeats_classify_put(queue, sample->name, labels->index, sample->digest, &sample->group,
                             &sample->outcome));
    if (sample->outcome != PUT_ADDED)
        return RLSHM_OK;
    if (queue->spec.lag_limit && labels->version > queue_weights_version(queue))
        return fail(RLSHM_E_SCHEMA,
                    "version=%" PRIu64 " is above the newest of weights \"%s\", which is %" PRIu64,
                    labels->version, queue->spec.weights, queue_weights_version(queue));
    return queue_word(queue, IS_ENDED) ? fail(RLSHM_E_SCHEMA, "it is closed: reopen it first") : RLSHM_OK;
}

/* Incomplete groups do not count towards the capacity, or their writers could wait for one another. */
static bool must_wait(const queue *queue, const new_sample *sample) {
    return queue->spec.capacity && sample->outcome == PUT_ADDED &&
           queue->lists[READY].count + queue->lists[LEASED].count >= queue->spec.capacity &&
           !rollout_group_find(queue, sample->group.text);
}

static void count_repeat(queue *queue, const server_call *call, const new_sample *sample) {
    if (sample->outcome == PUT_AFTER_RESTART && !queue->told_of_restart)
        log_line("queue \"%s\": pid %d repeats group \"%s\", whose first writer has gone",
                 queue->heap->resource->record->name, call->client->pid, sample->name);
    queue->told_of_restart |= sample->outcome == PUT_AFTER_RESTART;
    queue_add_to_word(queue, DUPLICATES, 1);
}

static rlshm_result add_sample(queue *queue, const server_call *call, const new_sample *sample,
                               slab_ref object) {
    TRY(repeats_record(queue, sample->group.text, sample->labels.index, sample->digest, call->client));
    call->intent[INTENT_BEGUN] = true;
    return rollout_group_add_sample(queue, sample->group.text, sample->digest ? 0 : IS_UNNAMED,
                                    sample->labels, object);
}

rlshm_result queue_serve_put(server_resource *resource, const server_call *call) {
    const queue_put_request *request = call->fields;
    queue_change_reply *change = call->reply->fields;
    queue *queue = queue_in(resource);
    new_sample sample;
    uint64_t bytes;
    slab_ref object;
    TRY(request_key(call, &sample.name));
    sample.labels = request->labels;
    sample.digest = request->put.digest;
    TRY(check_put(queue, call, &sample));
    change->outcome = call->intent[INTENT_BEGUN] ? PUT_ADDED : sample.outcome;
    change->held_bytes = queue->heap->live_bytes;
    if (call->intent[INTENT_BEGUN] && sample.outcome != PUT_ADDED) /* the previous supervisor has added it */
        return RLSHM_OK;
    if (sample.outcome != PUT_ADDED) {
        decline_object(queue->heap, call);
        count_repeat(queue, call, &sample);
        return RLSHM_OK;
    }
    if (must_wait(queue, &sample))
        return queue_await(queue, "room");
    TRY(object_size(call, &bytes));
    TRY(queue_admit(queue, bytes, call));
    TRY(index_prepare(queue->heap, call->client));
    TRY(receive_object(queue->heap, call, &object));
    return add_sample(queue, call, &sample, object);
}

static rlshm_result check_item(queue *queue, const server_call *call, const received_batch *batch,
                               size_t item, new_sample *out) {
    out->name = batch_key(batch, item);
    out->digest = batch->items[item].put.digest;
    memcpy(&out->labels, batch->items[item].words, sizeof out->labels);
    return check_put(queue, call, out);
}

/* Checks all of a batch, and makes room for it, before any is added. `may_wait` is for the capacity. */
static rlshm_result prepare_batch(queue *queue, const server_call *call, const received_batch *batch,
                                  bool may_wait) {
    uint64_t object_bytes = 0, entry_bytes = 0;
    bool is_full = false;
    for (size_t i = 0; i < batch->count; i++) {
        new_sample sample;
        TRY(check_item(queue, call, batch, i, &sample));
        is_full |= must_wait(queue, &sample);
        if (sample.outcome != PUT_ADDED)
            continue;
        object_bytes += batch->items[i].put.object.bytes;
        /* It may need entries for itself, its group and its fingerprint, each with a longer key. */
        entry_bytes += 3 * (entry_size(sample.name, 0) + (size_t)3 * SUFFIX_BYTES) +
                       (2 + GROUP_WORDS + MAX_WORDS) * sizeof(uint64_t);
    }
    if (is_full && may_wait && !call->intent[INTENT_BEGUN])
        return queue_await(queue, "room");
    TRY(queue_admit(queue, object_bytes + 2 * entry_bytes, call));
    return index_prepare_bytes(queue->heap, call->client, entry_bytes);
}

/* An item's outcome is written before it is added, so a second run does not take it for a repeat. */
static rlshm_result add_batch(queue *queue, const server_call *call, const received_batch *batch) {
    call->intent[INTENT_BEGUN] = true;
    for (size_t i = 0; i < batch->count; i++) {
        new_sample sample;
        TRY(check_item(queue, call, batch, i, &sample));
        bool is_new = batch->items[i].outcome == NO_OUTCOME;
        if (is_new)
            batch_set_outcome(batch, i, sample.outcome);
        if (sample.outcome == PUT_ADDED)
            TRY(add_sample(queue, call, &sample, batch_object(batch, i)));
        else if (is_new)
            count_repeat(queue, call, &sample);
    }
    batch_end(batch);
    return RLSHM_OK;
}

rlshm_result queue_serve_put_many(server_resource *resource, const server_call *call) {
    queue *queue = queue_in(resource);
    AUTO(received_batch_deinit) received_batch batch = {0};
    TRY(receive_batch(queue->heap, call, &batch));
    TRY(prepare_batch(queue, call, &batch, true));
    return add_batch(queue, call, &batch);
}

static rlshm_result find_source(server_resource *resource, const server_call *call, queue **out) {
    const queue_forward_request *request = call->fields;
    server_resource *found =
        request->source[RLSHM_MAX_NAME] ? NULL : resource_sibling(resource, KIND_QUEUE, request->source);
    uint64_t leased = 0, size = queue_in(resource)->spec.group_size;
    if (!found)
        return fail_lease();
    TRY(queue_of(found, out));
    for (const rollout_group *each = NULL; (each = leased_after(*out, each, request->ticket));)
        leased++;
    if (leased != request->group_count && !call->intent[INTENT_BEGUN])
        return fail_lease();
    if ((*out)->spec.group_size != size)
        return fail(RLSHM_E_SCHEMA, "its group_size is %" PRIu64 ", and that of queue \"%s\" is %" PRIu64,
                    size, request->source, (*out)->spec.group_size);
    if ((*out)->spec.durable && !queue_in(resource)->spec.durable)
        return fail(
            RLSHM_E_SCHEMA,
            "a power cut would lose the groups of durable queue \"%s\" here: make it with durable=True",
            request->source);
    return RLSHM_OK;
}

/* See store/queue/forward.c. A lease that goes back to its own queue takes no more of the capacity. */
rlshm_result queue_serve_forward(server_resource *resource, const server_call *call) {
    uint64_t ticket = ((const queue_forward_request *)call->fields)->ticket;
    queue *to = queue_in(resource), *source;
    AUTO(received_batch_deinit) received_batch batch = {0};
    TRY(find_source(resource, call, &source));
    TRY(receive_batch(to->heap, call, &batch));
    TRY(queue_admit(source, 0, call));
    TRY(prepare_batch(to, call, &batch, source != to));
    TRY(add_batch(to, call, &batch));
    source->forwarded_ns = clock_ns();
    for (const rollout_group *each = NULL; (each = leased_after(source, each, ticket));)
        index_set_word(source->heap, each->entry, ENDED, source->heap->resource_id);
    if (!to->heap->journal)
        queue_acknowledge(source, ticket);
    if (source->heap->journal)
        journal_kick(source->heap->journal);
    return RLSHM_OK;
}
