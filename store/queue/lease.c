/* Leases on a queue's rollout groups. A lease lasts as long as its ticket is in the taker's hazard table, so
 * dying and giving up need no message. When the ranks of a rank group take together, rank 0 has the
 * ticket. */
#include "base/random.h"
#include "collective/group.h"
#include "store/queue/queue.h"

/* Rank 0 waits for rollout groups this long at a time, and meets the other ranks in between. */
#define SLICE_S 0.2
/* The ranks wait this much beyond their timeout at a meeting, so that rank 0 can report the timeout. */
#define GRACE_S 2

struct rlshm_lease {
    rlshm_queue queue;
    rlshm_group *ranks; /* NULL for a lease of one process */
    job_hazard held;    /* has the ticket, on rank 0 only */
    uint32_t taken_in;  /* the process generation, which tells a forked child from the taker */
    uint64_t ticket;
    bool is_finished;
    int64_t count;
    rlshm_rollouts *groups;
    char **keys; /* each rollout group's stored name; the same allocation has its versions */
};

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
    for (int64_t i = 0; lease->groups && lease->keys && i < lease->count; i++) {
        free((void *)lease->groups[i].name);
        free(lease->keys[i]);
    }
    free((void *)lease->keys);
    free(lease->groups);
    group_unref(lease->ranks);
    rlshm_job_close(lease->queue.job);
    free(lease);
}

static void lease_close_at(rlshm_lease **lease) {
    rlshm_lease_close(*lease);
}

static rlshm_result try_take(rlshm_lease *lease, int64_t count, waiter *wait) {
    job_hazard_release(&lease->held);
    TRY(job_take_hazard(lease->queue.job, LEASE_HAZARD, wait, &lease->held));
    lease->ticket = random_entropy() | 1;
    atomic_store(&lease->held.hazard->value, lease->ticket);
    queue_take_request wanted = {.ticket = lease->ticket, .group_count = (uint64_t)count};
    queue_take_reply taken;
    heap_request ask = queue_request(&lease->queue, OP_TAKE, NULL, STRUCT_AT(&wanted));
    ask.reply_fields = STRUCT_AT(&taken);
    TRY(heap_call(&ask, NULL, wait));
    lease->count = (int64_t)taken.group_count;
    fault_point("lease.taken");
    return RLSHM_OK;
}

static rlshm_result take(rlshm_lease *lease, int64_t count, waiter *wait) {
    rlshm_result result;
    TRY(job_require_writable(lease->queue.job));
    if (count < 1)
        return fail(RLSHM_E_SCHEMA, "a lease has at least one group, not %" PRId64, count);
    while ((result = try_take(lease, count, wait)) == RESULT_STALE)
        TRY(waiter_tick(wait, "a lease"));
    return result;
}

/* What rank 0 tells the other ranks. */
typedef struct {
    uint64_t ticket; /* 0 if there is no lease yet */
    int64_t group_count;
} taken_lease;

static rlshm_result take_together(rlshm_lease *lease, int64_t count, waiter *wait) {
    for (;;) {
        bool leads = rlshm_group_rank(lease->ranks) == 0, is_last = waiter_left_s(wait) <= SLICE_S;
        waiter slice = waiter_start(MIN(waiter_left_s(wait), SLICE_S)),
               patient = waiter_start(MAX(waiter_left_s(wait), 0) + GRACE_S);
        group_call call = group_call_of("take(%" PRId64 ") from queue \"%s\"", count, lease->queue.name);
        rlshm_result result = leads ? take(lease, count, &slice) : RLSHM_OK;
        bool goes_on = !is_last && (result == RLSHM_E_TIMEOUT || result == RLSHM_E_GONE);
        if (is_last && result == RLSHM_E_TIMEOUT)
            error_set("timed out after %g s waiting for %" PRId64 " whole groups in queue \"%s\"",
                      MAX(wait->timeout_s, 0), count, lease->queue.name);
        GROUP_CALL_SET(&call, taken_lease, .ticket = goes_on ? 0 : lease->ticket,
                       .group_count = lease->count);
        TRY(group_meet(lease->ranks, &call, goes_on ? RLSHM_OK : result, &patient));
        taken_lease taken = GROUP_CALL_GET(lease->ranks, 0, taken_lease);
        lease->ticket = taken.ticket;
        lease->count = taken.group_count;
        if (lease->ticket)
            return RLSHM_OK;
        TRY(waiter_tick(wait, "whole groups in queue \"%s\"", lease->queue.name));
    }
}

static rlshm_result list_groups(rlshm_lease *lease) {
    waiter wait = waiter_start(RLSHM_FOREVER);
    lease->groups = calloc((size_t)lease->count + 1, sizeof *lease->groups);
    lease->keys = (char **)calloc((size_t)lease->count + 1, sizeof *lease->keys);
    if (!lease->groups || !lease->keys)
        return fail_memory();
    for (int64_t i = 0; i < lease->count; i++) {
        AUTO(reply_deinit) reply answer = {0};
        queue_leased_request own = {.ticket = lease->ticket};
        queue_leased_reply next;
        heap_request ask =
            queue_request(&lease->queue, OP_LEASED, i ? lease->keys[i - 1] : NULL, STRUCT_AT(&own));
        ask.reply_fields = STRUCT_AT(&next);
        TRY(heap_call(&ask, &answer, &wait));
        size_t size = answer.payload_bytes;
        if (!size || !memchr(answer.payload, '\0', size) || key_field(answer.payload) > size)
            return fail(RLSHM_E_CORRUPT, "the supervisor sent no group");
        size_t name_bytes = key_field(answer.payload);
        lease->groups[i] = (rlshm_rollouts){.name = strndup(answer.payload, next.name_length),
                                            .size = (int64_t)((size - name_bytes) / sizeof(int64_t)),
                                            .versions = (int64_t *)(answer.payload + name_bytes)};
        lease->keys[i] = TAKE(answer.payload);
        if (!lease->groups[i].name)
            return fail_memory();
    }
    return RLSHM_OK;
}

rlshm_result rlshm_queue_take(rlshm_queue *queue, int64_t count, rlshm_group *ranks, rlshm_lease **lease,
                              double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    AUTO(lease_close_at) rlshm_lease *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    *made = (rlshm_lease){
        .queue = *queue, .ranks = ranks ? group_ref(ranks) : NULL, .taken_in = process_generation};
    job_ref(queue->job);
    TRY(ranks ? take_together(made, count, &wait) : take(made, count, &wait));
    rlshm_result result = list_groups(made);
    TRY(ranks ? group_agree(ranks, "the end of take()", result, (waiter[]){waiter_start(RLSHM_FOREVER)})
              : result);
    *lease = TAKE(made);
    return RLSHM_OK;
}

int64_t rlshm_lease_count(const rlshm_lease *lease) {
    return lease->count;
}

const rlshm_rollouts *rlshm_lease_group(const rlshm_lease *lease, int64_t group) {
    return group >= 0 && group < lease->count ? &lease->groups[group] : NULL;
}

rlshm_result rlshm_lease_sample(rlshm_lease *lease, int64_t group, int64_t index, rlshm_view **sample,
                                double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    const rlshm_rollouts *of = rlshm_lease_group(lease, group);
    if (!of || index < 0 || index >= of->size)
        return fail(RLSHM_E_SCHEMA, "the lease has no sample %" PRId64 " in a group %" PRId64, index, group);
    queue_get_request wanted = {.ticket = lease->ticket, .index = (uint64_t)index};
    heap_request ask = queue_request(&lease->queue, OP_GET, lease->keys[group], STRUCT_AT(&wanted));
    return heap_fetch(&ask, false, NULL, &wait, sample);
}

static rlshm_result settle(rlshm_lease *lease, lease_outcome outcome, waiter *wait) {
    rlshm_result result = RLSHM_OK;
    if (outcome != LEASE_FAILED && lease->held.hazard && lease->count) {
        queue_settle_request settled = {.ticket = lease->ticket, .outcome = outcome};
        heap_request ask = queue_request(&lease->queue, OP_SETTLE, lease->keys[0], STRUCT_AT(&settled));
        fault_point("lease.acknowledging");
        result = outcome == LEASE_ACKNOWLEDGED ? queue_change(&lease->queue, ask, NULL, NULL, wait)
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

static rlshm_result finish(rlshm_lease *lease, lease_outcome outcome, const char *error, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    if (lease->is_finished || lease->taken_in != process_generation)
        return fail(RLSHM_E_SCHEMA,
                    "the lease is finished already, or is that of the process that forked this one");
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
