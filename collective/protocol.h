/* A rank group, as it lies in shared memory: a rank slot and two buffers for each rank.
 *
 * All calls are made of steps. A rank fills its buffer and its call of the step's parity, stores the step's
 * number, and waits until all have. It may then read everybody's, until it arrives at the next step: nobody
 * writes them again before all have. The first rank to die or leave is the culprit. A step fails unless the
 * culprit had passed it.
 */
#pragma once

#include "ipc/protocol.h"

#define MAX_RANKS 512

#define KIND_GROUP 7

/* The request struct of OP_OPEN. */
typedef struct {
    uint64_t rank, size, token;
} join_request;

typedef struct {
    _Alignas(CACHE_LINE) uint64_t signature; /* the same on all ranks that agree */
    char fields[32];                         /* a struct that the call declares: see GROUP_CALL_SET() */
    uint16_t result;
    uint16_t has_tree; /* the signature covers a tree, which the ranks can exchange to name a difference */
    char text[468];    /* what the call is or, with a result, what went wrong */
} group_call;

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t arrived;
    _Alignas(CACHE_LINE) _Atomic uint64_t passed;
    uint64_t client_id, token; /* the supervisor writes these three */
    pid_t pid;
    group_call calls[2];
} rank_slot;

typedef enum { RANK_DIED = 1, RANK_LEFT, RANK_GAVE_UP } departure;

typedef struct {
    segment_header header;
    _Atomic uint32_t culprit; /* 0, or a rank times 4 and its departure */
    _Alignas(CACHE_LINE) event moved;
    rank_slot rank_slots[];
} group_shared;

/* Large enough that a step costs little beside its copies, and small enough to stay in the cache. */
static inline size_t group_buffer_bytes(uint64_t size) {
    return size <= 16 ? 256 * KIB : 64 * KIB;
}

static inline size_t group_buffers_at(uint64_t size) {
    return round_up(sizeof(group_shared) + size * sizeof(rank_slot), 4 * KIB);
}

static inline size_t group_bytes(uint64_t size) {
    return group_buffers_at(size) + 2 * size * group_buffer_bytes(size);
}

static inline void group_break(group_shared *shared, uint64_t rank, departure how) {
    atomic_compare_exchange_strong(&shared->culprit, &(uint32_t){0}, (uint32_t)rank * 4 + how);
    event_signal(&shared->moved);
}
