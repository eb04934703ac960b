/* The requests in store/queue/protocol.h: their table, and the handlers of all but puts and leases. */
#include "store/queue/server/server.h"

#define MAX_MARKS 4096

/* The BEGUN_NS of the group that a request has chosen, since several may have the name. */
enum { INTENT_CHOSEN = INTENT_BEGUN + 1 };

rlshm_result queue_await(queue *queue, const char *what) {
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

rlshm_result queue_admit(const queue *queue, uint64_t object_bytes, const server_call *call) {
    journal *journal = queue->heap->journal;
    return journal && !call->intent[INTENT_BEGUN] ? journal_admit(journal, object_bytes) : RLSHM_OK;
}

/* True for a request that the journal must admit first. A put is admitted once its size is known. */
static bool needs_admission(const server_call *call) {
    if (call->op == OP_SETTLE)
        return ((const queue_settle_request *)call->fields)->outcome == LEASE_ACKNOWLEDGED;
    bool puts = call->op == OP_PUT || call->op == OP_PUT_MANY || call->op == OP_FORWARD;
    return !puts && call->op != OP_TAKE && !queue_op_is_query(call->op);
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

static bool is_incomplete(const queue *queue, const rollout_group *group) {
    uint64_t state = word_of(group, STATE);
    return state == FILLING || (state == ASIDE && group->members < whole_size(queue, group));
}

static bool is_set_aside(const queue *queue, const rollout_group *group) {
    (void)queue;
    return is_aside(group->entry);
}

/* Gives the first group of a name that suits the request, or NULL if none does. A second run gets the same
 * group, or NULL if the first run has changed that. */
static rlshm_result choose_group(const queue *queue, const char *name,
                                 bool (*suits)(const struct queue *queue, const rollout_group *group),
                                 const server_call *call, rollout_group **out) {
    _Atomic uint64_t *chosen = &call->intent[INTENT_CHOSEN];
    *out = repeats_next_named(queue, name, NULL);
    if (!*out)
        return fail(RLSHM_E_NOT_FOUND, "it has no group \"%s\"", name);
    while (*out && !(suits(queue, *out) && (!*chosen || *chosen == word_of(*out, BEGUN_NS))))
        *out = repeats_next_named(queue, name, *out);
    if (*out)
        *chosen = word_of(*out, BEGUN_NS);
    return RLSHM_OK;
}

/* Succeeds for a group that is whole, as when its last sample has just come. */
static rlshm_result serve_finish(server_resource *resource, const server_call *call) {
    queue *queue = queue_in(resource);
    const char *name;
    rollout_group *group;
    TRY(request_key(call, &name));
    TRY(choose_group(queue, name, is_incomplete, call, &group));
    if (group && group->members)
        rollout_group_finish_early(queue, group);
    return RLSHM_OK;
}

/* Succeeds for a group that is not set aside, since an earlier run of this request may have moved it. */
static rlshm_result serve_discard_or_requeue(server_resource *resource, const server_call *call) {
    queue *queue = queue_in(resource);
    const char *name;
    TRY(request_key(call, &name));
    rollout_group *group;
    TRY(choose_group(queue, name, is_set_aside, call, &group));
    if (!group)
        return RLSHM_OK;
    if (call->op == OP_DELETE) {
        rollout_group_finish(queue, group);
        return RLSHM_OK;
    }
    if (group->members < whole_size(queue, group))
        return fail(RLSHM_E_SCHEMA, "group \"%s\" has only %" PRIu64 " samples: put the rest, or finish() it",
                    name, group->members);
    index_set_word(queue->heap, group->entry, ATTEMPTS, 0);
    rollout_group_mark_replay(queue, group);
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
    return queue_admit(queue, 0, call);
}

rlshm_result queue_begin_request(server_resource *resource, const server_call *call) {
    queue *queue;
    TRY(queue_of(resource, &queue));
    TRY(queue_ensure_journal(queue));
    queue_enforce_limits(queue);
    if (needs_admission(call)) {
        TRY(queue_admit(queue, 0, call));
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
    heap_end_request(resource, call);
}

#define CHANGE_RULE(op, request_bytes)                                                                       \
    HEAP_RULE(op, request_bytes, sizeof(queue_change_reply), .writes = true)

const request_handler queue_handlers[] = {
    {{OP_OPEN, sizeof(queue_open_request)}, queue_serve_open},
    {HEAP_RULE(OP_RESERVE, sizeof(heap_reserve_request), sizeof(location), .writes = true), serve_reserve},
    {CHANGE_RULE(OP_PUT, sizeof(queue_put_request)), queue_serve_put},
    {CHANGE_RULE(OP_PUT_MANY, sizeof(heap_batch_request)), queue_serve_put_many},
    {CHANGE_RULE(OP_FORWARD, sizeof(queue_forward_request)), queue_serve_forward},
    {CHANGE_RULE(OP_FINISH, 0), serve_finish},
    {HEAP_RULE(OP_GET, sizeof(queue_get_request), sizeof(location), .writes = true), queue_serve_get},
    {HEAP_RULE(OP_GET_MANY, sizeof(queue_get_request), .writes = true), queue_serve_get_many},
    {HEAP_RULE(OP_KEYS), serve_aside},
    {CHANGE_RULE(OP_DELETE, 0), serve_discard_or_requeue},
    {HEAP_RULE(OP_TAKE, sizeof(queue_take_request), sizeof(queue_take_reply), .writes = true),
     queue_serve_take},
    {HEAP_RULE(OP_LEASED, sizeof(queue_leased_request), .writes = true), queue_serve_leased},
    {CHANGE_RULE(OP_SETTLE, sizeof(queue_settle_request)), queue_serve_settle},
    {CHANGE_RULE(OP_MARK, sizeof(queue_mark_request)), serve_mark},
    {CHANGE_RULE(OP_REWIND, sizeof(queue_mark_choice)), serve_rewind_or_release},
    {CHANGE_RULE(OP_RELEASE, sizeof(queue_mark_choice)), serve_rewind_or_release},
    {CHANGE_RULE(OP_END, sizeof(queue_end_request)), serve_end},
    {CHANGE_RULE(OP_REQUEUE, 0), serve_discard_or_requeue},
    {HEAP_RULE(OP_STATS, .reply_bytes = sizeof(rlshm_queue_stats)), serve_stats},
    {HEAP_RULE(OP_FLUSH, sizeof(queue_flush_request), .writes = true), serve_flush},
    {{0}}};
