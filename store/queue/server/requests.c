/* The handlers of the requests in store/queue/protocol.h. */
#include "store/queue/server/server.h"
#include "weights/protocol.h"

#define MAX_MARKS 4096

/* The resource's queue, which queue_begin_request() has built before any handler runs. */
static queue *queue_in(const server_resource *resource) {
    return ((heap *)resource->running)->kind_state;
}

static rlshm_result await(queue *queue, const char *what) {
    queue->heap->has_waiters = true;
    char aside[48] = "";
    if (queue->lists[ASIDE].count)
        snprintf(aside, sizeof aside, "; aside() lists %" PRIu64 " more", queue->lists[ASIDE].count);
    return fail(RESULT_AGAIN,
                "%s in queue \"%s\" (%" PRIu64 " groups are ready, %" PRIu64 " leased and %" PRIu64
                " incomplete%s)",
                what, queue->heap->resource->record->name, queue->lists[READY].count,
                queue->lists[LEASED].count, queue->lists[FILLING].count, aside);
}

/* Asks the journal to admit a change. A request that an earlier supervisor may have half served is always
 * admitted, since it must be finished whatever the disk does. */
static rlshm_result admit(const queue *queue, uint64_t object_bytes, const server_call *call) {
    journal *journal = queue->heap->journal;
    return journal && !call->intent[INTENT_BEGUN] ? journal_admit(journal, object_bytes) : RLSHM_OK;
}

/* True for a request that the journal must admit first. A put is admitted once its size is known. */
static bool needs_admission(const server_call *call) {
    if (call->op == OP_SETTLE)
        return ((const queue_settle_request *)call->fields)->outcome == LEASE_ACKNOWLEDGED;
    return call->op != OP_PUT && call->op != OP_TAKE && !queue_op_is_query(call->op);
}

/* Incomplete groups do not count towards the capacity, or their writers could wait for one another. */
static rlshm_result serve_put(server_resource *resource, const server_call *call) {
    const queue_put_request *request = call->fields;
    queue_change_reply *change = call->reply->fields;
    queue *queue = queue_in(resource);
    const char *name;
    TRY(request_key(call, &name));
    uint64_t index = request->index, version = request->version, digest = request->put.digest;
    uint64_t bytes;
    put_outcome outcome;
    entry_key chosen;
    slab_ref object;
    if (index >= queue->spec.group_size)
        return fail(RLSHM_E_SCHEMA, "index=%" PRId64 " is not in a group of %" PRIu64, (int64_t)index,
                    queue->spec.group_size);
    if (!digest && queue->spec.group_size > 1)
        return fail(RLSHM_E_SCHEMA, "its groups have several samples, so each needs its group= and index=");
    if (queue->spec.lag_limit && version > INT64_MAX)
        return fail(RLSHM_E_SCHEMA, "it has a max_lag, so a sample needs its version=");
    if (queue->spec.lag_limit && !resource_sibling(queue->heap->resource, KIND_WEIGHTS, queue->spec.weights))
        return fail(RLSHM_E_NOT_FOUND,
                    "its max_lag is measured by weights \"%s\", and the job has none of that name",
                    queue->spec.weights);
    TRY(repeats_classify_put(queue, name, index, digest, &chosen, &outcome));
    change->outcome = call->intent[INTENT_BEGUN] ? PUT_ADDED : outcome;
    if (call->intent[INTENT_BEGUN] && outcome != PUT_ADDED) /* the previous supervisor has added the sample */
        return RLSHM_OK;
    if (outcome != PUT_ADDED) {
        if (outcome == PUT_AFTER_RESTART && !queue->told_of_restart)
            log_line("queue \"%s\": pid %d repeats group \"%s\", whose first writer has gone",
                     queue->heap->resource->record->name, call->client->pid, name);
        queue->told_of_restart |= outcome == PUT_AFTER_RESTART;
        decline_object(queue->heap, call);
        queue_add_to_word(queue, DUPLICATES, 1);
        return RLSHM_OK;
    }
    if (queue->spec.lag_limit && version > queue_weights_version(queue))
        return fail(RLSHM_E_SCHEMA,
                    "version=%" PRIu64 " is above the newest of weights \"%s\", which is %" PRIu64, version,
                    queue->spec.weights, queue_weights_version(queue));
    if (queue_word(queue, IS_ENDED))
        return fail(RLSHM_E_SCHEMA, "it is closed: reopen it first");
    if (!rollout_group_find(queue, chosen.text) && queue->spec.capacity &&
        queue->lists[READY].count + queue->lists[LEASED].count >= queue->spec.capacity)
        return await(queue, "room");
    TRY(object_size(call, &bytes));
    TRY(admit(queue, bytes, call));
    TRY(index_prepare(queue->heap, call->client));
    TRY(receive_object(queue->heap, call, &object));
    TRY(repeats_record(queue, chosen.text, index, digest, call->client));
    call->intent[INTENT_BEGUN] = true;
    return rollout_group_add_sample(queue, chosen.text, index, version, object);
}

/* The lease's next group after `group`, or its first if `group` is NULL. */
static rollout_group *leased_after(const queue *queue, const rollout_group *group, uint64_t ticket) {
    rollout_group *next = group ? group->next : queue->lists[LEASED].first;
    while (next && word_of(next, TICKET) != ticket)
        next = next->next;
    return next;
}

static rlshm_result serve_take(server_resource *resource, const server_call *call) {
    const queue_take_request *request = call->fields;
    queue_take_reply *taken = call->reply->fields;
    queue *queue = queue_in(resource);
    uint64_t ticket = request->ticket, wanted = request->group_count, has = 0;
    if (!hazard_table_has(call->client->hazards, LEASE_HAZARD, ticket))
        return fail(RESULT_STALE, "the taker has given up");
    if (queue->spec.capacity && wanted > queue->spec.capacity)
        return fail(RLSHM_E_SCHEMA, "its capacity of %" PRIu64 " groups is less than the %" PRIu64 " to take",
                    queue->spec.capacity, wanted);
    queue_return_leases(queue, 0, true);
    for (const rollout_group *each = NULL; (each = leased_after(queue, each, ticket));)
        has++; /* a repeated request may have leased some groups already */
    if (has + queue->lists[READY].count < wanted && !queue_word(queue, IS_ENDED))
        return await(queue, "whole groups");
    /* A closed queue is not drained while leases may still fail, so the taker waits. A taker that has a lease
     * itself does not, or two such takers would wait for one another. */
    if (!queue->lists[READY].count && queue->lists[LEASED].count && !queue_is_leased_to(queue, call->client))
        return await(queue, "other takers to finish their leases");
    for (rollout_group *each; has < wanted && (each = queue->lists[READY].first); has++) {
        index_set_word(queue->heap, each->entry, TICKET, ticket);
        rollout_group_move(queue, each, LEASED);
        index_set_word(queue->heap, each->entry, ATTEMPTS, word_of(each, ATTEMPTS) + 1);
    }
    taken->group_count = has;
    return RLSHM_OK;
}

static bool is_leased(const rollout_group *group, uint64_t ticket) {
    return group && word_of(group, STATE) == LEASED && word_of(group, TICKET) == ticket;
}

static rlshm_result fail_lease(void) {
    return fail(RLSHM_E_NOT_FOUND,
                "the lease has ended, as by a restore, and its groups are handed out again");
}

static rlshm_result serve_leased(server_resource *resource, const server_call *call) {
    uint64_t ticket = ((const queue_leased_request *)call->fields)->ticket;
    queue_leased_reply *answer = call->reply->fields;
    queue *queue = queue_in(resource);
    const char *name;
    TRY(request_key(call, &name));
    const rollout_group *before = *name ? rollout_group_find(queue, name) : NULL;
    const rollout_group *next =
        !*name || is_leased(before, ticket) ? leased_after(queue, before, ticket) : NULL;
    if (!next)
        return fail_lease();
    answer->name_length = repeats_name_length(queue, next->name);
    uint64_t *versions = (uint64_t *)(call->reply->payload + key_write(call->reply->payload, next->name));
    for (uint64_t i = 0; i < queue->spec.group_size; i++) {
        const entry *sample = rollout_group_sample(queue, next, i);
        versions[i] = sample ? entry_words(sample)[0] : UINT64_MAX;
    }
    call->reply->payload_bytes = (size_t)((char *)(versions + queue->spec.group_size) - call->reply->payload);
    return RLSHM_OK;
}

static rlshm_result serve_get(server_resource *resource, const server_call *call) {
    const queue_get_request *request = call->fields;
    queue *queue = queue_in(resource);
    const char *name;
    TRY(request_key(call, &name));
    const rollout_group *group = rollout_group_find(queue, name);
    const entry *sample =
        is_leased(group, request->ticket) ? rollout_group_sample(queue, group, request->index) : NULL;
    return sample ? send_object(queue->heap, sample, call) : fail_lease();
}

/* The key names one of the lease's groups. That group's state tells a repeated acknowledgement from one whose
 * lease was lost. */
static rlshm_result serve_settle(server_resource *resource, const server_call *call) {
    const queue_settle_request *request = call->fields;
    queue *queue = queue_in(resource);
    const char *name;
    TRY(request_key(call, &name));
    uint64_t ticket = request->ticket;
    const rollout_group *group = rollout_group_find(queue, name);
    if (request->outcome != LEASE_ACKNOWLEDGED) {
        queue_return_leases(queue, ticket, request->outcome == LEASE_FAILED);
        return RLSHM_OK;
    }
    if (is_leased(group, ticket)) {
        queue_acknowledge(queue, ticket);
        return RLSHM_OK;
    }
    bool is_repeat = group && word_of(group, TICKET) == ticket && word_of(group, ATTEMPTS) == 0 &&
                     word_of(group, STATE) != ASIDE;
    return is_repeat ? RLSHM_OK : fail_lease();
}

static rlshm_result serve_mark(server_resource *resource, const server_call *call) {
    uint64_t token = ((const queue_mark_request *)call->fields)->token;
    queue_change_reply *change = call->reply->fields;
    queue *queue = queue_in(resource);
    entry *found = mark_after(queue, NULL);
    size_t count = 0;
    for (; found && entry_words(found)[0] != token; count++)
        found = mark_after(queue, found);
    if (!found && count >= MAX_MARKS)
        return fail(RLSHM_E_NO_SPACE, "it already has %d marks: release the older ones", MAX_MARKS);
    if (!found) {
        TRY(index_prepare(queue->heap, call->client));
        TRY(mark_add(queue, token, &found));
    }
    change->mark = mark_number(found);
    return RLSHM_OK;
}

static rlshm_result serve_rewind_or_release(server_resource *resource, const server_call *call) {
    uint64_t mark = ((const queue_mark_choice *)call->fields)->mark;
    queue *queue = queue_in(resource);
    entry *found = mark_find(queue, mark);
    if (found && call->op == OP_RELEASE)
        mark_release(queue, found);
    else if (found)
        queue_rewind(queue, mark_number(found));
    else if (call->op == OP_REWIND)
        return fail(RLSHM_E_NOT_FOUND,
                    "it has no mark %" PRIu64 ": that was released, or is later than a rewind or a restore",
                    mark);
    return RLSHM_OK;
}

static bool is_aside(const entry *group) {
    return entry_words(group)[STATE] == ASIDE;
}

/* Succeeds for a group that is not set aside, since an earlier run of this request may have moved it. */
static rlshm_result serve_discard_or_requeue(server_resource *resource, const server_call *call) {
    queue *queue = queue_in(resource);
    const char *name;
    TRY(request_key(call, &name));
    rollout_group *group = rollout_group_find(queue, name);
    if (!group)
        return fail(RLSHM_E_NOT_FOUND, "it has no group \"%s\"", name);
    if (!is_aside(group->entry))
        return RLSHM_OK;
    if (call->op == OP_DELETE) {
        rollout_group_finish(queue, group);
        return RLSHM_OK;
    }
    if (group->members < queue->spec.group_size)
        return fail(RLSHM_E_SCHEMA, "group \"%s\" has only %" PRIu64 " samples: put the rest first", name,
                    group->members);
    index_set_word(queue->heap, group->entry, ATTEMPTS, 0);
    index_set_word(queue->heap, group->entry, IS_REPLAY, true);
    rollout_group_move(queue, group, READY);
    return RLSHM_OK;
}

static rlshm_result serve_aside(server_resource *resource, const server_call *call) {
    return serve_keys(resource->running, call, "g", is_aside);
}

static rlshm_result serve_end(server_resource *resource, const server_call *call) {
    const queue_end_request *request = call->fields;
    queue *queue = queue_in(resource);
    index_set_word(queue->heap, queue->own_entry, IS_ENDED, request->is_ended != 0);
    heap_wake(queue->heap);
    return RLSHM_OK;
}

static rlshm_result serve_stats(server_resource *resource, const server_call *call) {
    queue *queue = queue_in(resource);
    queue_return_leases(queue, 0, true);
    *(rlshm_queue_stats *)call->reply->fields = queue_stats(queue);
    return RLSHM_OK;
}

static rlshm_result serve_flush(server_resource *resource, const server_call *call) {
    const queue_flush_request *request = call->fields;
    queue *queue = queue_in(resource);
    if (queue->heap->journal && request->until_ns)
        return journal_flush(queue->heap->journal, (int64_t)(request->until_ns & INT64_MAX));
    return admit(queue, 0, call);
}

rlshm_result queue_begin_request(server_resource *resource, const server_call *call) {
    queue *queue;
    TRY(queue_of(resource, &queue));
    TRY(queue_ensure_journal(queue));
    queue_enforce_limits(queue);
    if (needs_admission(call)) {
        TRY(admit(queue, 0, call));
        call->intent[INTENT_BEGUN] = true;
    }
    return RLSHM_OK;
}

void queue_finish_request(server_resource *resource, const server_call *call) {
    heap *heap = resource->running;
    if (heap->journal && call->op != OP_TAKE && !queue_op_is_query(call->op))
        ((queue_change_reply *)call->reply->fields)->flush_until_ns = (uint64_t)clock_ns();
    if (heap->journal)
        journal_kick(heap->journal);
    slabs_reclaim(heap);
}

#define CHANGE_RULE(op, request_bytes)                                                                       \
    HEAP_RULE(op, request_bytes, sizeof(queue_change_reply), .writes = true)

const request_handler queue_handlers[] = {
    {{OP_OPEN, sizeof(queue_open_request)}, queue_serve_open},
    {HEAP_RULE(OP_RESERVE, sizeof(heap_reserve_request), sizeof(location), .writes = true), serve_reserve},
    {CHANGE_RULE(OP_PUT, sizeof(queue_put_request)), serve_put},
    {HEAP_RULE(OP_GET, sizeof(queue_get_request), sizeof(location), .writes = true), serve_get},
    {HEAP_RULE(OP_KEYS), serve_aside},
    {CHANGE_RULE(OP_DELETE, 0), serve_discard_or_requeue},
    {HEAP_RULE(OP_TAKE, sizeof(queue_take_request), sizeof(queue_take_reply), .writes = true), serve_take},
    {HEAP_RULE(OP_LEASED, sizeof(queue_leased_request), sizeof(queue_leased_reply), .writes = true),
     serve_leased},
    {CHANGE_RULE(OP_SETTLE, sizeof(queue_settle_request)), serve_settle},
    {CHANGE_RULE(OP_MARK, sizeof(queue_mark_request)), serve_mark},
    {CHANGE_RULE(OP_REWIND, sizeof(queue_mark_choice)), serve_rewind_or_release},
    {CHANGE_RULE(OP_RELEASE, sizeof(queue_mark_choice)), serve_rewind_or_release},
    {CHANGE_RULE(OP_END, sizeof(queue_end_request)), serve_end},
    {CHANGE_RULE(OP_REQUEUE, 0), serve_discard_or_requeue},
    {HEAP_RULE(OP_STATS, .reply_bytes = sizeof(rlshm_queue_stats)), serve_stats},
    {HEAP_RULE(OP_FLUSH, sizeof(queue_flush_request), .writes = true), serve_flush},
    {{0}}};
