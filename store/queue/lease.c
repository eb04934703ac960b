/* Leases on a queue's rollout groups. A lease lasts as long as its ticket is in the taker's hazard table, so
 * dying and giving up need no message. When the ranks of a rank group take together, rank 0 has the
 * ticket. */
#include "base/options.h"
#include "base/random.h"
#include "base/text.h"
#include "collective/group.h"
#include "store/queue/queue.h"

/* Rank 0 waits for rollout groups this long at a time, and meets the other ranks in between. */
#define SLICE_S 0.2

/* Ends the lease by releasing its ticket, and keeps the last error. The request is only a courtesy: without
 * it, other takers would wait until the supervisor next looks at the hazard tables. */
static void give_back(rlshm_lease *lease) {
    char error[ERROR_BYTES];
    snprintf(error, sizeof error, "%s", rlshm_last_error());
    bool tells = lease->held.hazard && lease->count && lease->taken_in == process_generation;
    job_hazard_release(&lease->held);
    queue_settle_request failed = {.ticket = lease->ticket, .outcome = LEASE_FAILED};
    heap_request ask = queue_request(&lease->queue, OP_SETTLE, NULL, STRUCT_AT(&failed));
    if (tells)
        heap_call(&ask, NULL, (waiter[]){waiter_start(0)});
    error_set("%s", error);
}

void rlshm_lease_close(rlshm_lease *lease) {
    if (!lease)
        return;
    give_back(lease);
    for (int64_t i = 0; lease->groups && i < lease->count; i++)
        free(lease->groups[i].key);
    free(lease->groups);
    group_unref(lease->ranks);
    rlshm_job_close(lease->queue.job);
    free(lease);
}

static void lease_close_at(rlshm_lease **lease) {
    rlshm_lease_close(*lease);
}

/* An OP_TAKE, but for its ticket. */
typedef struct {
    queue_take_request fields;
    char *payload;
    size_t payload_bytes;
} take_request;

static void take_request_deinit(take_request *wanted) {
    free(wanted->payload);
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static rlshm_result list_names(const char *const *names, take_request *out, int64_t *count) {
    size_t bytes = key_field("");
    for (*count = 0; names && names[*count]; ++*count) {
        TRY(key_check("a group's name", names[*count]));
        bytes += key_field(names[*count]);
        if (bytes > MAX_PAYLOAD)
            return fail(RLSHM_E_NO_SPACE, "names= has more than %s of names", SIZE_TEXT(MAX_PAYLOAD));
    }
    AUTO_FREE const char **sorted = (const char **)malloc(((size_t)*count + 1) * sizeof(char *));
    out->payload = malloc(bytes);
    if (!sorted || !out->payload)
        return fail_memory();
    out->payload_bytes = key_write(out->payload, "");
    for (int64_t i = 0; i < *count; i++) {
        out->payload_bytes += key_write(out->payload + out->payload_bytes, names[i]);
        sorted[i] = names[i];
    }
    qsort((void *)sorted, (size_t)*count, sizeof(char *), compare_names);
    for (int64_t i = 1; i < *count; i++)
        if (strcmp(sorted[i - 1], sorted[i]) == 0)
            return fail(RLSHM_E_SCHEMA, "names= has \"%.200s\" twice", sorted[i]);
    return RLSHM_OK;
}

static rlshm_result take_request_init(take_request *out, const rlshm_take_options *options) {
    int64_t named, most = options->count, least = options->at_least;
    TRY(list_names(options->names, out, &named));
    if (most < 0 || options->max_cost < 0 || least < RLSHM_EVEN_NONE)
        return fail(RLSHM_E_SCHEMA,
                    "a lease has at least one group, and at_least= and max_cost= are not negative");
    if (options->names && options->max_cost)
        return fail(RLSHM_E_SCHEMA, "give names= or max_cost=, not both");
    if (options->splits && !options->ranks)
        return fail(RLSHM_E_SCHEMA, "split= needs the ranks= to split between");
    int64_t shares = options->splits ? options->ranks->size : 1;
    if (options->names)
        most = most ? MIN(most, named) : named;
    else if (!most)
        most = options->max_cost ? INT64_MAX : MAX(least, shares);
    if (!least && most > 0 && most < shares)
        return fail(RLSHM_E_SCHEMA,
                    "split= would leave some of the %" PRId64
                    " ranks with no group: take more, or give at_least=",
                    shares);
    if (!least)
        least = options->max_cost ? shares : most;
    if (least > most)
        return fail(RLSHM_E_SCHEMA, "at_least=%" PRId64 " is more than the %" PRId64 " groups to take", least,
                    most);
    out->fields = (queue_take_request){
        .least = (uint64_t)MAX(least, 0), .most = (uint64_t)most, .max_cost = (uint64_t)options->max_cost};
    return RLSHM_OK;
}

static rlshm_result try_take(rlshm_lease *lease, take_request *wanted, waiter *wait) {
    job_hazard_release(&lease->held);
    TRY(job_take_hazard(lease->queue.job, LEASE_HAZARD, wait, &lease->held));
    const hazard_slot *first = ((client_area *)lease->held.area->base)->hazards.slots;
    lease->ticket = wanted->fields.ticket =
        ticket_for(lease->held.client_slot, (size_t)(lease->held.hazard - first), random_entropy());
    atomic_store(&lease->held.hazard->value, lease->ticket);
    queue_take_reply taken;
    heap_request ask = queue_request(&lease->queue, OP_TAKE, NULL, STRUCT_AT(&wanted->fields));
    ask.reply_fields = STRUCT_AT(&taken);
    TRY(heap_call_with(&ask, wanted->payload, wanted->payload_bytes, NULL, wait));
    lease->count = (int64_t)taken.group_count;
    lease->group_size = (int64_t)taken.group_size;
    fault_point("lease.taken");
    return RLSHM_OK;
}

static rlshm_result take(rlshm_lease *lease, take_request *wanted, waiter *wait) {
    rlshm_result result;
    TRY(job_require_writable(lease->queue.job));
    while ((result = try_take(lease, wanted, wait)) == RESULT_STALE)
        TRY(waiter_tick(wait, "a lease"));
    return result;
}

/* What rank 0 tells the other ranks. */
typedef struct {
    uint64_t ticket; /* 0 if there is no lease yet */
    int64_t group_count, group_size;
} taken_lease;

/* `own` is this rank's result so far. */
static rlshm_result take_together(rlshm_lease *lease, take_request *wanted, rlshm_result own, waiter *wait) {
    const queue_take_request *limits = &wanted->fields;
    for (;;) {
        bool leads = rlshm_group_rank(lease->ranks) == 0, is_last = waiter_left_s(wait) <= SLICE_S;
        waiter slice = waiter_start(MIN(waiter_left_s(wait), SLICE_S)),
               patient = waiter_start(MAX(waiter_left_s(wait), 0) + RANKS_GRACE_S);
        group_call call = group_call_of("take(%" PRIu64 ") from queue \"%s\" (at_least=%" PRIu64
                                        ", max_cost=%" PRIu64 ", split=%d, names %" PRIx64 ")",
                                        limits->most, lease->queue.name, limits->least, limits->max_cost,
                                        lease->step > 1, checksum(wanted->payload, wanted->payload_bytes, 0));
        rlshm_result result = leads && own == RLSHM_OK ? take(lease, wanted, &slice) : own;
        bool goes_on = !is_last && (result == RLSHM_E_TIMEOUT || result == RLSHM_E_GONE);
        if (is_last && result == RLSHM_E_TIMEOUT)
            error_set("timed out after %g s waiting for %" PRIu64 " whole groups in queue \"%s\"",
                      MAX(wait->timeout_s, 0), limits->least, lease->queue.name);
        GROUP_CALL_SET(&call, taken_lease, .ticket = goes_on ? 0 : lease->ticket, .group_count = lease->count,
                       .group_size = lease->group_size);
        TRY(group_meet(lease->ranks, &call, goes_on ? RLSHM_OK : result, &patient));
        taken_lease taken = GROUP_CALL_GET(lease->ranks, 0, taken_lease);
        lease->ticket = taken.ticket;
        lease->count = taken.group_count;
        lease->group_size = taken.group_size;
        if (lease->ticket)
            return RLSHM_OK;
        TRY(waiter_tick(wait, "whole groups in queue \"%s\"", lease->queue.name));
    }
}

/* Reads one leased_group, and advances `*at` past it. */
static rlshm_result read_group(const reply *answer, size_t *at, held_group *out) {
    size_t left = answer->payload_bytes - *at;
    const leased_group *head = (const leased_group *)(answer->payload + *at);
    const char *key = (const char *)(head + 1);
    if (left <= sizeof *head || !memchr(key, '\0', left - sizeof *head) || head->samples > MAX_GROUP_SIZE ||
        leased_group_bytes(key, head->samples) > left)
        return fail(RLSHM_E_CORRUPT, "the supervisor sent no group");
    size_t size = head->samples, key_bytes = key_field(key);
    const int64_t *versions = (const int64_t *)(key + key_bytes);
    const uint32_t *costs = (const uint32_t *)(versions + size);
    const uint16_t *indexes = (const uint16_t *)(costs + size);
    out->key = malloc(2 * key_bytes + 3 * size * sizeof(int64_t));
    if (!out->key)
        return fail_memory();
    char *name = out->key + key_bytes;
    int64_t *numbers = (int64_t *)(name + key_bytes);
    memcpy(out->key, key, key_bytes);
    memcpy(name, key, key_bytes);
    name[MIN(head->name_length, key_bytes - 1)] = '\0';
    for (size_t i = 0; i < size; i++) {
        numbers[i] = versions[i];
        numbers[size + i] = costs[i] == NO_COST ? -1 : (int64_t)costs[i];
        numbers[2 * size + i] = indexes[i];
    }
    out->shown = (rlshm_rollouts){.name = name,
                                  .size = (int64_t)size,
                                  .versions = numbers,
                                  .costs = numbers + size,
                                  .indexes = numbers + 2 * size};
    out->begun_ns = head->begun_ns;
    *at += leased_group_bytes(key, size);
    return RLSHM_OK;
}

static rlshm_result list_groups(rlshm_lease *lease) {
    waiter wait = waiter_start(RLSHM_FOREVER);
    lease->groups = calloc((size_t)lease->count + 1, sizeof *lease->groups);
    if (!lease->groups)
        return fail_memory();
    for (int64_t listed = 0; listed < lease->count;) {
        AUTO(reply_deinit) reply answer = {0};
        queue_leased_request own = {.ticket = lease->ticket};
        heap_request ask = queue_request(&lease->queue, OP_LEASED,
                                         listed ? lease->groups[listed - 1].key : NULL, STRUCT_AT(&own));
        TRY(heap_call(&ask, &answer, &wait));
        size_t at = 0;
        do {
            TRY(read_group(&answer, &at, &lease->groups[listed++]));
        } while (at < answer.payload_bytes && listed < lease->count);
    }
    return RLSHM_OK;
}

rlshm_result rlshm_queue_take_with(rlshm_queue *queue, const rlshm_take_options *options, rlshm_lease **lease,
                                   double timeout_s) {
    rlshm_take_options chosen;
    TRY(OPTIONS_READ(&chosen, options));
    waiter wait = waiter_start(timeout_s);
    rlshm_group *ranks = chosen.ranks;
    AUTO(take_request_deinit) take_request wanted = {0};
    AUTO(lease_close_at) rlshm_lease *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    *made = (rlshm_lease){.queue = *queue,
                          .ranks = ranks ? group_ref(ranks) : NULL,
                          .taken_in = process_generation,
                          .first = ranks && chosen.splits ? ranks->rank : 0,
                          .step = ranks && chosen.splits ? ranks->size : 1};
    job_ref(queue->job);
    rlshm_result result = take_request_init(&wanted, &chosen);
    if (!ranks)
        TRY(result);
    TRY(ranks ? take_together(made, &wanted, result, &wait) : take(made, &wanted, &wait));
    result = list_groups(made);
    if (result == RLSHM_OK && made->step > 1)
        result = lease_balance_shares(made);
    TRY(ranks ? group_agree(ranks, "the end of take()", result, (waiter[]){waiter_start(RLSHM_FOREVER)})
              : result);
    *lease = TAKE(made);
    return RLSHM_OK;
}

rlshm_result rlshm_queue_take(rlshm_queue *queue, int64_t count, rlshm_group *ranks, rlshm_lease **lease,
                              double timeout_s) {
    rlshm_take_options options = {.count = count ? count : -1, .ranks = ranks};
    return rlshm_queue_take_with(queue, &options, lease, timeout_s);
}

static rlshm_result settle(rlshm_lease *lease, lease_outcome outcome, waiter *wait) {
    rlshm_result result = RLSHM_OK;
    if (outcome != LEASE_FAILED && lease->held.hazard && lease->count) {
        queue_settle_request settled = {.ticket = lease->ticket, .outcome = outcome};
        heap_request ask = queue_request(&lease->queue, OP_SETTLE, lease->groups[0].key, STRUCT_AT(&settled));
        fault_point("lease.acknowledging");
        result = outcome == LEASE_ACKNOWLEDGED ? queue_change(&lease->queue, ask, NO_SAMPLES, NULL, wait)
                                               : heap_call(&ask, NULL, wait);
        if (result == RLSHM_OK)
            job_hazard_release(&lease->held);
    }
    give_back(lease);
    return result;
}

typedef struct {
    uint64_t has_error;
    uint64_t counts_as_attempt; /* the error is this rank's own, and the lease was not just given back */
} lease_ending;

/* Acknowledges the lease only if no rank has an error. A rank with an error may get here while the others are
 * in other collective calls. Those calls then fail, and this rank keeps meeting until all have come here. */
static rlshm_result finish_together(rlshm_lease *lease, lease_outcome outcome, const char *error,
                                    waiter *wait) {
    char reason[ERROR_BYTES];
    bool is_own = error != NULL;
    for (;;) {
        group_call call = group_call_of("the end of a lease");
        rlshm_result own = error ? fail(RLSHM_E_STAGE, "the end of a lease, after %.400s", error) : RLSHM_OK;
        GROUP_CALL_SET(&call, lease_ending, .has_error = error != NULL,
                       .counts_as_attempt = is_own && outcome == LEASE_FAILED);
        rlshm_result result = group_meet(lease->ranks, &call, own, wait);
        if (group_has_met(lease->ranks) && group_first_mismatch(lease->ranks) == 0)
            break;
        if (!group_has_met(lease->ranks))
            return result;
        if (!error) {
            snprintf(reason, sizeof reason, "%s", rlshm_last_error());
            error = reason;
        }
    }
    int failed = 0, size = rlshm_group_size(lease->ranks);
    while (failed < size && !GROUP_CALL_GET(lease->ranks, failed, lease_ending).has_error)
        failed++;
    if (failed < size)
        snprintf(reason, sizeof reason, "%s", GROUP_TEXT(lease->ranks, failed));
    outcome = failed == size ? LEASE_ACKNOWLEDGED : LEASE_RETURNED;
    for (int rank = 0; rank < size; rank++)
        if (GROUP_CALL_GET(lease->ranks, rank, lease_ending).counts_as_attempt)
            outcome = LEASE_FAILED;
    rlshm_result result = settle(lease, outcome, wait);
    TRY(group_agree(lease->ranks, "the acknowledgement of a lease", result, wait));
    return failed == size || is_own
               ? RLSHM_OK
               : fail(RLSHM_E_STAGE, "its groups are handed out again, as rank %d came to %s", failed,
                      reason);
}

rlshm_result lease_require_open(const rlshm_lease *lease) {
    if (lease->is_finished || lease->taken_in != process_generation)
        return fail(RLSHM_E_SCHEMA,
                    "the lease is finished already, or is that of the process that forked this one");
    return RLSHM_OK;
}

static rlshm_result finish(rlshm_lease *lease, lease_outcome outcome, const char *error, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    TRY(lease_require_open(lease));
    lease->is_finished = true;
    rlshm_result result =
        lease->ranks ? finish_together(lease, outcome, error, &wait) : settle(lease, outcome, &wait);
    give_back(lease);
    return result;
}

rlshm_result rlshm_lease_finish(rlshm_lease *lease, const char *error, double timeout_s) {
    return finish(lease, error ? LEASE_FAILED : LEASE_ACKNOWLEDGED, error, timeout_s);
}

rlshm_result rlshm_lease_give_back(rlshm_lease *lease, double timeout_s) {
    return finish(lease, LEASE_RETURNED, "it was given back", timeout_s);
}
