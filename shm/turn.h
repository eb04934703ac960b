/* Threads of one process taking turns at an object. Never in shared memory.
 *
 * Unlike a mutex, a turn is free in a forked child even if another thread of the parent had it, so
 * objects need no fork handlers. Taking a free one is a single CAS, and giving it back a plain store.
 */
#pragma once

#include "shm/base.h"

/* Starts at 1, and is higher in a forked child than in its parent. */
extern uint32_t process_generation;

typedef struct {
    _Atomic uint32_t holder; /* the generation of the process whose thread has it, or 0 */
} turn;

static inline bool turn_try(turn *turn) {
    uint32_t holder = atomic_load_explicit(&turn->holder, memory_order_relaxed);
    return holder != process_generation &&
           atomic_compare_exchange_strong(&turn->holder, &holder, process_generation);
}

/* False if it is still taken after about that long. */
bool turn_await(turn *turn, int64_t limit_ns);

static inline void turn_take(turn *turn) {
    if (UNLIKELY(!turn_try(turn)))
        turn_await(turn, INT64_MAX);
}

static inline void turn_give(turn *turn) {
    /* Pairs with the CAS in turn_try(). */
    atomic_store_explicit(&turn->holder, 0, memory_order_release);
}
