/* The supervisor's side of a queue: what each request means. */
#include "store/owner.h"
#include "store/rollouts.h"

#define MAX_MARKS 4096

static rlshm_result check_spec(const queue_spec *spec) {
    if (spec->group_size > MAX_GROUP_SIZE || spec->weights[sizeof spec->weights - 1] ||
        spec->expire_ns > INT64_MAX || spec->repeats > RLSHM_REPEATS_NEW)
        return fail(RLSHM_E_SCHEMA, "its options are not valid");
    return RLSHM_OK;
}

static void take_spec(queue *queue) {
    memcpy(&queue->spec, queue->heap->thing->record->spec, sizeof queue->spec);
    queue->spec.group_size = MAX(queue->spec.group_size, 1);
    queue->spec.repeats = MAX(queue->spec.repeats, RLSHM_REPEATS_REFUSE);
}

static rlshm_result queue_of(owned_thing *thing, queue **out) {
    heap *heap;
    TRY(heap_of(thing, &heap));
    if (LIKELY(*out = heap->kind))
        return RLSHM_OK;
    AUTO_FREE queue *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    *made = (queue){heap, .own = index_find(heap, "h")};
    if (!made->own || made->own->word_count != QUEUE_WORDS)
        return fail(RLSHM_E_CORRUPT, "its own entry is missing");
    take_spec(made);
    rlshm_result result = queue_rebuild(made);
    if (result != RLSHM_OK) {
        queue_forget(made);
        return result;
    }
    *out = heap->kind = TAKE(made);
    return RLSHM_OK;
}

static rlshm_result keep_journal(queue *queue) {
    return queue->spec.durable && !queue->heap->journal ? journal_start(queue->heap) : RLSHM_OK;
}

static const char *first_difference(const queue_spec *given, uint64_t absent, const queue_spec *own) {
    const struct {
        const char *name;
        uint64_t given, own;
        bool must_be_absent;
    } options[] = {{"group_size", given->group_size, own->group_size},
                   {"capacity", given->capacity, own->capacity, absent & RLSHM_CAPACITY},
                   {"max_attempts", given->max_attempts, own->max_attempts, absent & RLSHM_MAX_ATTEMPTS},
                   {"max_lag", given->lag_limit, own->lag_limit, absent & RLSHM_MAX_LAG},
                   {"expire", given->expire_ns, own->expire_ns, absent & RLSHM_EXPIRE},
                   {"durable", given->durable, own->durable},
                   {"repeats", given->repeats, own->repeats}};
    for (size_t i = 0; i < COUNT_OF(options); i++)
        if ((options[i].given || options[i].must_be_absent) && options[i].given != options[i].own)
            return options[i].name;
    return given->weights[0] && strcmp(given->weights, own->weights) != 0 ? "weights" : NULL;
}

/* Whoever opens it first with no options does not thereby choose them. */
static bool may_choose(owned_thing *thing, const heap *heap) {
    return memcmp(thing->record->spec, &(queue_spec){0}, sizeof(queue_spec)) == 0 && heap->entries <= 1;
}

static rlshm_result queue_create(owned_thing *thing, const owner_call *call) {
    queue_spec given = {0};
    heap *heap;
    queue *queue;
    memcpy(&given, call->payload, MIN(call->head->payload_bytes, sizeof given));
    TRY(check_spec(&given));
    TRY(heap_of(thing, &heap));
    if (!call->client->read_only && (!thing->record->spec_bytes || may_choose(thing, heap))) {
        if (given.durable)
            TRY(owned_spill_root(&(const directory *){NULL}));
        memcpy(thing->record->spec, &given, sizeof given);
        atomic_store(&thing->record->spec_bytes, sizeof given);
    }
    if (!index_find(heap, "h")) {
        TRY(index_prepare(heap, call->client));
        TRY(index_add(heap, "h", (uint64_t[QUEUE_WORDS]){0}, QUEUE_WORDS, (place){0}, &(entry *){NULL}));
    }
    TRY(queue_of(thing, &queue));
    take_spec(queue);
    const char *option = first_difference(&given, call->head->values[2], &queue->spec);
    if (option)
        return fail(RLSHM_E_SCHEMA, "it exists with another %s=: open it without options, or remove it first",
                    option);
    return keep_journal(queue);
}

static rlshm_result await(queue *queue, const char *what) {
    queue->heap->has_waiters = true;
    return fail(RESULT_AGAIN,
                "%s in queue \"%s\" (%" PRIu64 " groups are ready, %" PRIu64 " leased and %" PRIu64
                " incomplete)",
                what, queue->heap->thing->record->name, queue->lists[READY].count, queue->lists[LEASED].count,
                queue->lists[FILLING].count);
}

/* A change that may be half made is finished whatever the disk does. */
static rlshm_result admit(const queue *queue, uint64_t object_bytes, const owner_call *call) {
    journal *journal = queue->heap->journal;
    return journal && !call->intent[0] ? journal_admit(journal, object_bytes) : RLSHM_OK;
}

static bool is_change(const owner_call *call) {
    uint32_t op = call->head->op;
    return op == OP_SETTLE ? call->head->values[1] == LEASE_ACKNOWLEDGED
                           : op != OP_PUT && op != OP_TAKE && !heap_op_is_query(op);
}

/* Incomplete groups do not count as waiting, or their writers could wait for one another. */
static rlshm_result put(queue *queue, const char *name, const owner_call *call) {
    uint64_t index = call->head->values[0], version = call->head->values[1], digest = call->head->values[2];
    uint64_t bytes;
    put_outcome outcome;
    key chosen;
    place object;
    if (index >= queue->spec.group_size)
        return fail(RLSHM_E_SCHEMA, "index=%" PRId64 " is not in a group of %" PRIu64, (int64_t)index,
                    queue->spec.group_size);
    if (!digest && queue->spec.group_size > 1)
        return fail(RLSHM_E_SCHEMA, "its groups have several samples, so each needs its group= and index=");
    if (queue->spec.lag_limit && version > INT64_MAX)
        return fail(RLSHM_E_SCHEMA, "it has a max_lag, so a sample needs its version=");
    if (queue->spec.lag_limit && !owned_sibling(queue->heap->thing, KIND_WEIGHTS, queue->spec.weights))
        return fail(RLSHM_E_NOT_FOUND,
                    "its max_lag is measured by weights \"%s\", and the job has none of that name",
                    queue->spec.weights);
    TRY(repeats_judge(queue, name, index, digest, &chosen, &outcome));
    call->reply->head.values[0] = call->intent[0] ? PUT_ADDED : outcome;
    if (call->intent[0] && outcome != PUT_ADDED) /* the supervisor before this one has added it */
        return RLSHM_OK;
    if (outcome != PUT_ADDED) {
        if (outcome == PUT_AFTER_RESTART && !queue->told_of_restart)
            log_line("queue \"%s\": pid %d repeats group \"%s\", whose first writer has gone",
                     queue->heap->thing->record->name, call->client->pid, name);
        queue->told_of_restart |= outcome == PUT_AFTER_RESTART;
        decline_object(queue->heap, call);
        queue_count(queue, DUPLICATES, 1);
        return RLSHM_OK;
    }
    if (queue->spec.lag_limit && version > queue_weights_version(queue))
        return fail(RLSHM_E_SCHEMA,
                    "version=%" PRIu64 " is above the newest of weights \"%s\", which is %" PRIu64, version,
                    queue->spec.weights, queue_weights_version(queue));
    if (queue_word(queue, IS_ENDED))
        return fail(RLSHM_E_SCHEMA, "it is closed: reopen it first");
    if (!group_find(queue, chosen.text) && queue->spec.capacity &&
        queue->lists[READY].count + queue->lists[LEASED].count >= queue->spec.capacity)
        return await(queue, "room");
    TRY(object_size(call, &bytes));
    TRY(admit(queue, bytes, call));
    TRY(index_prepare(queue->heap, call->client));
    TRY(receive_object(queue->heap, call, &object));
    TRY(repeats_note(queue, chosen.text, index, digest, call->client));
    call->intent[0] = true;
    return group_add_sample(queue, chosen.text, index, version, object);
}

/* The next group of a lease, or its first. */
static rollouts *leased_after(const queue *queue, const rollouts *group, uint64_t ticket) {
    rollouts *next = group ? group->after : queue->lists[LEASED].first;
    while (next && word_of(next, TICKET) != ticket)
        next = next->after;
    return next;
}

static rlshm_result take(queue *queue, const owner_call *call) {
    uint64_t ticket = call->head->values[0], wanted = call->head->values[1], has = 0;
    if (!ledger_has(call->client->ledger, LEASE_NOTE, ticket))
        return fail(RESULT_STALE, "the taker has given up");
    if (queue->spec.capacity && wanted > queue->spec.capacity)
        return fail(RLSHM_E_SCHEMA, "its capacity of %" PRIu64 " groups is less than the %" PRIu64 " to take",
                    queue->spec.capacity, wanted);
    queue_return(queue, 0, true);
    for (const rollouts *each = NULL; (each = leased_after(queue, each, ticket));)
        has++; /* the request is a repeat */
    if (has + queue->lists[READY].count < wanted && !queue_word(queue, IS_ENDED))
        return await(queue, "whole groups");
    /* Two takers that each held a lease would wait for one another. */
    if (!queue->lists[READY].count && queue->lists[LEASED].count && !queue_is_leased_to(queue, call->client))
        return await(queue, "other takers to finish their leases");
    for (rollouts *each; has < wanted && (each = queue->lists[READY].first); has++) {
        index_set_word(queue->heap, each->entry, TICKET, ticket);
        group_move(queue, each, LEASED);
        index_set_word(queue->heap, each->entry, ATTEMPTS, word_of(each, ATTEMPTS) + 1);
    }
    call->reply->head.values[0] = has;
    return RLSHM_OK;
}

static bool is_leased(const rollouts *group, uint64_t ticket) {
    return group && word_of(group, STATE) == LEASED && word_of(group, TICKET) == ticket;
}

static rlshm_result fail_lease(void) {
    return fail(RLSHM_E_NOT_FOUND,
                "the lease has ended, as by a restore, and its groups are handed out again");
}

static rlshm_result describe_next(queue *queue, const char *name, const owner_call *call) {
    uint64_t ticket = call->head->values[0];
    const rollouts *before = *name ? group_find(queue, name) : NULL;
    const rollouts *next = !*name || is_leased(before, ticket) ? leased_after(queue, before, ticket) : NULL;
    if (!next)
        return fail_lease();
    call->reply->head.values[0] = repeats_name_length(queue, next->name);
    uint64_t *versions = (uint64_t *)(call->reply->body + key_write(call->reply->body, next->name));
    for (uint64_t i = 0; i < queue->spec.group_size; i++) {
        const entry *sample = group_sample(queue, next, i);
        versions[i] = sample ? entry_words(sample)[0] : UINT64_MAX;
    }
    call->reply->head.payload_bytes =
        (uint32_t)((char *)(versions + queue->spec.group_size) - call->reply->body);
    return RLSHM_OK;
}

static rlshm_result get(queue *queue, const char *name, const owner_call *call) {
    const rollouts *group = group_find(queue, name);
    const entry *sample =
        is_leased(group, call->head->values[1]) ? group_sample(queue, group, call->head->values[0]) : NULL;
    return sample ? send_object(queue->heap, sample, call) : fail_lease();
}

/* The key is one of the lease's groups, by which a repeat is told from a lease that was lost. */
static rlshm_result settle(queue *queue, const char *name, const owner_call *call) {
    uint64_t ticket = call->head->values[0];
    const rollouts *group = group_find(queue, name);
    if (call->head->values[1] != LEASE_ACKNOWLEDGED) {
        queue_return(queue, ticket, call->head->values[1] == LEASE_FAILED);
        return RLSHM_OK;
    }
    if (is_leased(group, ticket)) {
        queue_acknowledge(queue, ticket);
        return RLSHM_OK;
    }
    return group && word_of(group, TICKET) == ticket && word_of(group, ATTEMPTS) == 0 &&
                   word_of(group, STATE) != ASIDE
               ? RLSHM_OK
               : fail_lease();
}

static rlshm_result mark(queue *queue, const owner_call *call) {
    entry *found = mark_after(queue, NULL);
    size_t count = 0;
    for (; found && entry_words(found)[0] != call->head->values[0]; count++)
        found = mark_after(queue, found);
    if (!found && count >= MAX_MARKS)
        return fail(RLSHM_E_NO_SPACE, "it already has %d marks: release the older ones", MAX_MARKS);
    if (!found) {
        TRY(index_prepare(queue->heap, call->client));
        TRY(mark_add(queue, call->head->values[0], &found));
    }
    call->reply->head.values[0] = mark_number(found);
    return RLSHM_OK;
}

static rlshm_result use_mark(queue *queue, const owner_call *call) {
    entry *found = mark_find(queue, call->head->values[0]);
    if (found && call->head->op == OP_RELEASE)
        mark_release(queue, found);
    else if (found)
        queue_rewind(queue, mark_number(found));
    else if (call->head->op == OP_REWIND)
        return fail(RLSHM_E_NOT_FOUND,
                    "it has no mark %" PRIu64 ": that was released, or is later than a rewind or a restore",
                    call->head->values[0]);
    return RLSHM_OK;
}

static bool is_aside(const entry *group) {
    return entry_words(group)[STATE] == ASIDE;
}

/* A group that is not set aside may have been dealt with by this very request. */
static rlshm_result deal_with(queue *queue, const char *name, const owner_call *call) {
    rollouts *group = group_find(queue, name);
    if (!group)
        return fail(RLSHM_E_NOT_FOUND, "it has no group \"%s\"", name);
    if (!is_aside(group->entry))
        return RLSHM_OK;
    if (call->head->op == OP_DELETE) {
        group_finish(queue, group);
        return RLSHM_OK;
    }
    if (group->members < queue->spec.group_size)
        return fail(RLSHM_E_SCHEMA, "group \"%s\" has only %" PRIu64 " samples: put the rest first", name,
                    group->members);
    index_set_word(queue->heap, group->entry, ATTEMPTS, 0);
    index_set_word(queue->heap, group->entry, IS_REPLAY, true);
    group_move(queue, group, READY);
    return RLSHM_OK;
}

static rlshm_queue_stats stats_of(const queue *queue) {
    rlshm_queue_stats stats = {
        queue->spec.group_size,         queue->lists[FILLING].count,   queue->lists[READY].count,
        queue->lists[LEASED].count,     queue->lists[RETAINED].count,  queue->lists[ASIDE].count,
        queue_word(queue, PUTS),        queue_word(queue, DUPLICATES), queue_word(queue, ACKNOWLEDGED),
        queue_word(queue, REDELIVERED), queue_word(queue, REPLAYED),   queue_word(queue, STALE),
        queue_word(queue, FAILED),      queue_word(queue, EXPIRED),    .closed = queue_word(queue, IS_ENDED)};
    for (const entry *each = NULL; (each = mark_after(queue, each));)
        stats.marks++;
    return stats;
}

static rlshm_result serve(queue *queue, const owner_call *call) {
    const char *name, *rest;
    TRY(request_key(call, &name, &rest, &(size_t){0}));
    switch (call->head->op) {
    case OP_RESERVE:
        return serve_reserve(queue->heap, call);
    case OP_PUT:
        return put(queue, name, call);
    case OP_GET:
        return get(queue, name, call);
    case OP_KEYS:
        return serve_keys(queue->heap, call, "g", is_aside);
    case OP_TAKE:
        return take(queue, call);
    case OP_LEASED:
        return describe_next(queue, name, call);
    case OP_SETTLE:
        return settle(queue, name, call);
    case OP_MARK:
        return mark(queue, call);
    case OP_REWIND:
    case OP_RELEASE:
        return use_mark(queue, call);
    case OP_DELETE:
    case OP_REQUEUE:
        return deal_with(queue, name, call);
    case OP_END:
        index_set_word(queue->heap, queue->own, IS_ENDED, call->head->values[0] != 0);
        heap_wake(queue->heap);
        return RLSHM_OK;
    case OP_STATS:
        queue_return(queue, 0, true);
        memcpy(call->reply->body, (rlshm_queue_stats[]){stats_of(queue)}, sizeof(rlshm_queue_stats));
        call->reply->head.payload_bytes = sizeof(rlshm_queue_stats);
        return RLSHM_OK;
    case OP_FLUSH:
        if (queue->heap->journal && call->head->values[0])
            return journal_flush(queue->heap->journal, (int64_t)(call->head->values[0] & INT64_MAX));
        return admit(queue, 0, call);
    default:
        return fail(RLSHM_E_SCHEMA, "the request is unknown");
    }
}

static rlshm_result queue_request(owned_thing *thing, const owner_call *call) {
    queue *queue;
    uint32_t op = call->head->op;
    if (call->client->read_only && op != OP_STATS && op != OP_KEYS)
        return fail(RLSHM_E_DENIED, "a read-only attachment cannot change anything");
    TRY(queue_of(thing, &queue));
    TRY(keep_journal(queue));
    queue_judge(queue);
    if (is_change(call)) {
        TRY(admit(queue, 0, call));
        call->intent[0] = true;
    }
    TRY(serve(queue, call));
    if (queue->heap->journal && !heap_op_is_query(op))
        call->reply->head.values[1] = (uint64_t)clock_ns();
    if (queue->heap->journal)
        journal_kick(queue->heap->journal);
    slabs_tend(queue->heap);
    return RLSHM_OK;
}

static uint64_t queue_reap(owned_thing *thing, const holder *client) {
    queue *queue;
    uint64_t returned = queue_of(thing, &queue) == RLSHM_OK ? queue_return(queue, 0, true) : 0;
    return returned + heap_reap(thing, client);
}

static void queue_recover(owned_thing *thing) {
    queue *queue;
    if (queue_of(thing, &queue) != RLSHM_OK || keep_journal(queue) != RLSHM_OK)
        log_line("queue \"%s\": %s", thing->record->name, rlshm_last_error());
    else
        queue_judge(queue); /* before its weights can move on */
}

static void queue_rewrite_journal(owned_thing *thing) {
    const heap *heap = thing->running;
    if (heap && heap->journal)
        journal_rewrite(heap->journal);
}

/* A queue whose own entry is lost gets a clock that is ahead of any that it had. */
static void queue_mend(image *image, const lost_records *lost, size_t count, json_t *loss) {
    json_t *keys = json_object_get(loss, "keys");
    heap_mend(image, lost, count, loss);
    heap_mend_entry(image, "h", (uint64_t[QUEUE_WORDS]){[CLOCK] = wall_clock_ns()}, QUEUE_WORDS);
    json_object_set_new(loss, "lost", json_string("samples"));
    for (size_t i = 0; i < json_array_size(keys); i++) { /* from a sample's key to its group's name */
        const char *sample = json_string_value(json_array_get(keys, i));
        json_array_set_new(keys, i, json_string(sample + strnlen(sample, 1 + INDEX_DIGITS)));
    }
}

static void queue_close(owned_thing *thing) {
    heap *heap = thing->running;
    AUTO_FREE queue *queue = heap ? heap->kind : NULL;
    if (queue)
        queue_forget(queue);
    heap_close(thing);
}

static rlshm_result queue_load(const manifest_entry *entry, image **out) {
    queue_spec spec;
    TRY(heap_load(entry, out));
    (*out)->mend = queue_mend;
    if (entry->head.spec_bytes != sizeof spec)
        return fail(RLSHM_E_CORRUPT, "its options are damaged");
    return check_spec(memcpy(&spec, entry->spec, sizeof spec));
}

static void queue_describe(owned_thing *thing, json_t *into) {
    static const char *const names[] = RLSHM_QUEUE_STATS;
    queue *queue;
    uint64_t values[COUNT_OF(names)];
    static_assert(sizeof values == sizeof(rlshm_queue_stats), "");
    heap_describe(thing, into);
    if (queue_of(thing, &queue) != RLSHM_OK)
        return;
    memcpy(values, (rlshm_queue_stats[]){stats_of(queue)}, sizeof values);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        json_object_set_new(into, names[i], json_integer((json_int_t)(values[i] & INT64_MAX)));
    json_object_set_new(into, "durable", json_boolean(queue->spec.durable));
}

const owner queue_owner = {.create = queue_create,
                           .request = queue_request,
                           .reap = queue_reap,
                           .tidy = heap_tidy,
                           .recover = queue_recover,
                           .rewrite_journal = queue_rewrite_journal,
                           .close = queue_close,
                           .snapshot = heap_snapshot,
                           .load = queue_load,
                           .describe = queue_describe,
                           .yieldable = heap_yieldable,
                           .yield = heap_yield};
