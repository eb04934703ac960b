/* Threads of one process taking turns at an object. Never in shared memory.
 *
 * Unlike a mutex, a turn is free in a forked child even if another thread of the parent had it, so
 * objects need no fork handlers. Taking a free one is a single CAS, and giving it back a plain store.
 */
#pragma once

#include "base/base.h"

/* Starts at 1, and is higher in a forked child than in its parent. */
extern uint32_t process_generation;

typedef struct {
    _Atomic uint32_t holder; /* the generation of the process whose thread has it, or 0 */
} lock;

static inline bool lock_try(lock *lock) {
    uint32_t holder = atomic_load_explicit(&lock->holder, memory_order_relaxed);
    return holder != process_generation &&
           atomic_compare_exchange_strong(&lock->holder, &holder, process_generation);
}

/* False if it is still taken after about that long. */
bool lock_acquire_within(lock *lock, int64_t limit_ns);

static inline void lock_acquire(lock *lock) {
    if (UNLIKELY(!lock_try(lock)))
        lock_acquire_within(lock, INT64_MAX);
}

static inline void lock_release(lock *lock) {
    /* Pairs with the CAS in lock_try(). */
    atomic_store_explicit(&lock->holder, 0, memory_order_release);
}
