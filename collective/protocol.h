/* The layout of a rank group in shared memory: a rank slot and two buffers for each rank.
 *
 * Every collective call is a sequence of steps. Odd and even steps use different buffers and calls. In a
 * step, a rank fills its buffer and its call, stores the step's number in `arrived`, and waits until every
 * rank has done so. The rank may then read all ranks' buffers and calls until it arrives at the next step,
 * because nobody overwrites them before every rank has arrived there. Only a large reduction of two ranks
 * uses the buffers in another way: see reduce_by_swapping().
 *
 * The first rank to die, leave or give up is recorded in `first_departure`. From then on, every step that
 * this rank had not passed fails.
 */
#pragma once

#include "ipc/protocol.h"

#define MAX_RANKS 512

#define KIND_GROUP 7

/* The request struct of OP_OPEN. */
typedef struct {
    uint64_t rank, size;
    uint64_t token; /* random, so that a repeated request gets the same rank slot */
} join_request;

/* What a rank announces to the others in a step. */
typedef struct {
    _Alignas(CACHE_LINE) uint64_t signature; /* the same on all ranks that agree */
    char fields[32];                         /* a struct that the call declares: see GROUP_CALL_SET() */
    uint16_t result;                         /* an rlshm_result: the rank's failure so far, or 0 */
    uint16_t has_tree; /* the signature covers a tree, which the ranks can exchange to name a difference */
    char text[468];    /* the call's description or, after a failure, the error message */
} group_call;

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t arrived; /* the last step that the rank arrived at */
    _Alignas(CACHE_LINE) _Atomic uint64_t passed;  /* the last step at which it saw all ranks */
    uint64_t client_id, token;                     /* the supervisor writes these and `pid` */
    pid_t pid;
    group_call calls[2]; /* for even and odd steps */
} rank_slot;

typedef enum { RANK_DIED = 1, RANK_LEFT, RANK_GAVE_UP } departure;

typedef struct {
    segment_header header;
    _Atomic uint32_t first_departure;   /* 0 while the rank group is intact, then rank * 4 + departure */
    _Alignas(CACHE_LINE) event changed; /* signalled at each arrival and departure */
    rank_slot rank_slots[];
} group_shared;

/* A buffer is large enough that a step costs little beside its copies, and small enough to stay in the CPU
 * cache. Here and below, `size` is the number of ranks. */
static inline size_t group_buffer_bytes(uint64_t size) {
    return size <= 16 ? 256 * KIB : 64 * KIB;
}

static inline size_t group_buffers_at(uint64_t size) {
    return round_up(sizeof(group_shared) + size * sizeof(rank_slot), 4 * KIB);
}

static inline size_t group_bytes(uint64_t size) {
    return group_buffers_at(size) + 2 * size * group_buffer_bytes(size);
}

/* Records that `rank` has departed, unless another rank did first, and wakes the waiting ranks. */
static inline void group_break(group_shared *shared, uint64_t rank, departure how) {
    atomic_compare_exchange_strong(&shared->first_departure, &(uint32_t){0}, (uint32_t)rank * 4 + how);
    event_signal(&shared->changed);
}
