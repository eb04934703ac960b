/* Leasing a queue's groups, showing them to their taker, and ending the lease. */
#include "store/queue/server/server.h"

/* A sweep takes a few nanoseconds for each leased group, and the next follows this long after for each. */
#define SWEEP_INTERVAL_NS (2 * MICROSECOND_NS)

static bool is_leased(const rollout_group *group, uint64_t ticket) {
    return group && word_of(group, STATE) == LEASED && word_of(group, TICKET) == ticket;
}

static void lease_group(queue *queue, rollout_group *group, uint64_t ticket) {
    index_set_word(queue->heap, group->entry, TICKET, ticket);
    rollout_group_move(queue, group, LEASED);
    index_set_word(queue->heap, group->entry, ATTEMPTS, word_of(group, ATTEMPTS) + 1);
}

/* Takes the oldest ready groups, and the least number of them whatever they cost. A second run may find some
 * of them leased already. */
static rlshm_result take_oldest(queue *queue, const server_call *call, uint64_t *has) {
    const queue_take_request *request = call->fields;
    uint64_t cost = 0, more = 0;
    for (const rollout_group *each = NULL; (each = leased_after(queue, each, request->ticket)); ++*has)
        cost += each->cost;
    bool is_full = false;
    if (!request->max_cost)
        more = MIN(queue->lists[READY].count, request->most - MIN(*has, request->most));
    for (const rollout_group *each = queue->lists[READY].first;
         request->max_cost && each && !is_full && *has + more < request->most; each = each->next) {
        if (each->cost == UINT64_MAX)
            return fail(RLSHM_E_SCHEMA,
                        "max_cost= needs each sample's cost=, and group \"%.*s\" was put without",
                        (int)MIN(repeats_name_length(queue, each->name), 200), each->name);
        cost += each->cost;
        is_full = cost > request->max_cost && *has + more >= MAX(request->least, 1);
        more += !is_full;
    }
    if (*has + more < request->least && !queue_word(queue, IS_ENDED))
        return queue_await(queue, "whole groups");
    /* A closed queue is not drained while leases may still fail, so the taker waits. A taker that has a lease
     * itself does not, or two such takers would wait for one another. */
    if (request->least && !queue->lists[READY].count && queue->lists[LEASED].count &&
        !queue_is_leased_to(queue, call->client))
        return queue_await(queue, "other takers to finish their leases");
    for (; more > 0; more--, ++*has)
        lease_group(queue, queue->lists[READY].first, request->ticket);
    return RLSHM_OK;
}

/* What a name can give a taker, from best to worst. */
typedef enum { NAME_LEASED, NAME_READY, NAME_LEASED_BY_OTHER, NAME_TO_COME, NAME_ENDED } name_state;

static name_state state_of_group(const queue *queue, const rollout_group *group, uint64_t ticket) {
    switch (word_of(group, STATE)) {
    case LEASED:
        return word_of(group, TICKET) == ticket ? NAME_LEASED : NAME_LEASED_BY_OTHER;
    case READY:
        return NAME_READY;
    case FILLING:
        return NAME_TO_COME;
    default: /* only a name that is used again can get another group */
        return queue->spec.repeats == RLSHM_REPEATS_NEW ? NAME_TO_COME : NAME_ENDED;
    }
}

/* `*best` gets the oldest group of the name that is in the best state. */
static name_state state_of_name(const queue *queue, const char *name, uint64_t ticket, rollout_group **best) {
    name_state found = NAME_TO_COME;
    *best = NULL;
    for (rollout_group *each = NULL; (each = repeats_next_named(queue, name, each));) {
        name_state state = state_of_group(queue, each, ticket);
        if (!*best || state < found || (state == found && word_of(each, ARRIVED) < word_of(*best, ARRIVED))) {
            found = state;
            *best = each;
        }
    }
    return found;
}

#define EACH_NAME(name, call)                                                                                \
    for (const char *(name) = (call)->payload + key_field("");                                               \
         (name) < (call)->payload + (call)->payload_bytes; (name) += key_field(name))

static rlshm_result take_named(queue *queue, const server_call *call, uint64_t *has) {
    const queue_take_request *request = call->fields;
    uint64_t counts[NAME_ENDED + 1] = {0};
    const char *ended = "", *awaited = "";
    rollout_group *group;
    if (call->payload[call->payload_bytes - 1])
        return fail(RLSHM_E_SCHEMA, "the request has no names");
    EACH_NAME(name, call) {
        if (strlen(name) > MAX_KEY)
            return fail(RLSHM_E_SCHEMA, "the request has no names");
        name_state state = state_of_name(queue, name, request->ticket, &group);
        counts[state]++;
        ended = state == NAME_ENDED ? name : ended;
        awaited = state == NAME_TO_COME || state == NAME_LEASED_BY_OTHER ? name : awaited;
    }
    uint64_t available = counts[NAME_LEASED] + counts[NAME_READY];
    if (available + counts[NAME_LEASED_BY_OTHER] + counts[NAME_TO_COME] < request->least)
        return fail(RLSHM_E_NOT_FOUND, "group \"%.200s\" was acknowledged, dropped or set aside", ended);
    bool may_get_more = !queue_word(queue, IS_ENDED) ||
                        (counts[NAME_LEASED_BY_OTHER] && !queue_is_leased_to(queue, call->client));
    if (available < request->least && may_get_more) {
        char what[256];
        snprintf(what, sizeof what, "group \"%.200s\"", awaited);
        return queue_await(queue, what);
    }
    *has = counts[NAME_LEASED];
    EACH_NAME(name, call) {
        if (*has < request->most && state_of_name(queue, name, request->ticket, &group) == NAME_READY) {
            lease_group(queue, group, request->ticket);
            ++*has;
        }
    }
    return RLSHM_OK;
}

rlshm_result queue_serve_take(server_resource *resource, const server_call *call) {
    const queue_take_request *request = call->fields;
    queue_take_reply *taken = call->reply->fields;
    queue *queue = queue_in(resource);
    if (!holds_lease(call->client->hazards, request->ticket))
        return fail(RESULT_STALE, "the taker has given up");
    if (queue->spec.capacity && request->least > queue->spec.capacity)
        return fail(RLSHM_E_SCHEMA, "its capacity of %" PRIu64 " groups is less than the %" PRIu64 " to take",
                    queue->spec.capacity, request->least);
    bool has_names = call->payload_bytes > key_field("");
    /* A taker nearly always says that it lets a lease go, so with many leases this is done only now and then.
     */
    if (has_names || queue->lists[READY].count < MAX(request->least, 1) ||
        clock_ns() >= queue->sweep_after_ns) {
        queue_return_leases(queue, 0, true);
        queue->sweep_after_ns = clock_ns() + (int64_t)queue->lists[LEASED].count * SWEEP_INTERVAL_NS;
    }
    taken->group_size = queue->spec.group_size;
    return (has_names ? take_named : take_oldest)(queue, call, &taken->group_count);
}

static void describe_group(const queue *queue, const rollout_group *group, uint64_t samples, char *out) {
    *(leased_group *)out = (leased_group){.name_length = repeats_name_length(queue, group->name),
                                          .begun_ns = word_of(group, BEGUN_NS),
                                          .samples = samples};
    out += sizeof(leased_group);
    uint64_t *versions = (uint64_t *)(out + key_write(out, group->name));
    uint32_t *costs = (uint32_t *)(versions + samples);
    uint16_t *indexes = (uint16_t *)(costs + samples);
    memset(versions, 0, round_up(samples * 14, 8));
    for (uint64_t index = 0, found = 0; index < queue->spec.group_size && found < samples; index++) {
        const entry *sample = rollout_group_sample(queue, group, index);
        if (!sample)
            continue;
        versions[found] = entry_words(sample)[0];
        costs[found] = (uint32_t)sample_cost(sample);
        indexes[found++] = (uint16_t)index;
    }
}

rlshm_result queue_serve_leased(server_resource *resource, const server_call *call) {
    uint64_t ticket = ((const queue_leased_request *)call->fields)->ticket;
    queue *queue = queue_in(resource);
    size_t *used = &call->reply->payload_bytes;
    const char *name;
    TRY(request_key(call, &name));
    const rollout_group *each = *name ? rollout_group_find(queue, name) : NULL;
    if (*name && !is_leased(each, ticket))
        return fail_lease();
    while ((each = leased_after(queue, each, ticket))) {
        uint64_t samples = MIN(each->members, queue->spec.group_size);
        if (*used + leased_group_bytes(each->name, samples) > MAX_PAYLOAD)
            break;
        describe_group(queue, each, samples, call->reply->payload + *used);
        *used += leased_group_bytes(each->name, samples);
    }
    return *used ? RLSHM_OK : fail_lease();
}

static const entry *leased_sample(heap *heap, const server_call *call, const char *name, uint64_t index) {
    const rollout_group *group = rollout_group_find(heap->kind_state, name);
    return is_leased(group, ((const queue_get_request *)call->fields)->ticket)
               ? rollout_group_sample(heap->kind_state, group, index)
               : NULL;
}

rlshm_result queue_serve_get(server_resource *resource, const server_call *call) {
    const char *name;
    TRY(request_key(call, &name));
    const entry *sample =
        leased_sample(resource->running, call, name, ((const queue_get_request *)call->fields)->index);
    return sample ? send_object(resource->running, sample, call) : fail_lease();
}

rlshm_result queue_serve_get_many(server_resource *resource, const server_call *call) {
    return send_objects(resource->running, call, leased_sample);
}

/* The key names one of the lease's groups. That group's state tells a repeated acknowledgement from one whose
 * lease was lost. */
rlshm_result queue_serve_settle(server_resource *resource, const server_call *call) {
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
