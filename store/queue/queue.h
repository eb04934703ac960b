/* The client side of a queue, which carries samples from writers to takers in rollout groups.
 *
 * A rollout group becomes ready when all its samples have been put. A taker leases ready groups, and they are
 * handed out again unless it acknowledges them (lease.c). The supervisor has all the state, in a heap
 * (server/server.h). A handle has only the queue's name, which goes with each request.
 */
#pragma once

#include "store/heap/client.h"
#include "store/queue/protocol.h"

struct rlshm_queue {
    rlshm_job *job;
    char name[RLSHM_MAX_NAME + 1];
    char handle[HANDLE_BYTES];
    _Atomic bool told_of_restart; /* a PUT_AFTER_RESTART has been logged */
    _Atomic bool has_backlog;     /* as of the last put */
};

/* The ranks wait this much beyond their timeout at a meeting, so that rank 0 can report the timeout. */
#define RANKS_GRACE_S 2

#define NO_FIELDS ((message_struct){0})

static inline heap_request queue_request(const rlshm_queue *queue, uint32_t op, const char *key,
                                         message_struct fields) {
    return (heap_request){.job = queue->job,
                          .kind = KIND_QUEUE,
                          .name = queue->name,
                          .op = op,
                          .key = key,
                          .fields = fields,
                          .is_query = queue_op_is_query(op)};
}

/* The objects of a request. Their outcomes start as NO_OUTCOME. */
typedef struct {
    heap_item *items;
    size_t count;
} queue_samples;

/* Makes a change and, if the queue is durable, waits for the disk. `out` may be NULL. */
rlshm_result queue_change(const rlshm_queue *queue, heap_request ask, queue_samples samples,
                          queue_change_reply *out, waiter *wait);

#define NO_SAMPLES ((queue_samples){0})

static inline void item_set_labels(heap_item *item, sample_labels labels) {
    memcpy(item->words, &labels, sizeof labels);
}

static inline sample_labels labels_of(int64_t index, int64_t version, int64_t cost) {
    return (sample_labels){.index = (uint64_t)index,
                           .version = version < 0 ? UINT64_MAX : (uint64_t)version,
                           .cost = cost < 0 ? NO_COST : (uint64_t)cost};
}

/* A rollout group of a lease. */
typedef struct {
    rlshm_rollouts shown;
    char *key; /* its stored name; the same allocation has all that `shown` points to */
    uint64_t begun_ns;
} held_group;

struct rlshm_lease {
    rlshm_queue queue;
    rlshm_group *ranks; /* NULL for a lease of one process */
    job_hazard held;    /* has the ticket, on rank 0 only */
    uint32_t taken_in;  /* the process generation, which tells a forked child from the taker */
    uint64_t ticket;
    bool is_finished;
    int64_t count, group_size;
    held_group *groups;
    int64_t first, step; /* this rank's share of `groups` */
};

/* Fails if the lease has been finished, or belongs to another process. */
rlshm_result lease_require_open(const rlshm_lease *lease);
/* Reorders the groups of a split lease so that the ranks' shares cost about the same. Every rank gets the
 * same order. A lease in which any sample has no cost stays as it is. */
rlshm_result lease_balance_shares(rlshm_lease *lease);
/* The number of samples in every `step`th group from `first` on. */
size_t lease_count_samples(const rlshm_lease *lease, int64_t first, int64_t step);
/* Gives those samples, as rlshm_lease_samples() does. */
rlshm_result lease_fetch(const rlshm_lease *lease, int64_t first, int64_t step, bool as_views, waiter *wait,
                         rlshm_view **samples);
