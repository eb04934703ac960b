/* A lock for the threads of one process. It is never put in shared memory.
 *
 * Unlike a mutex, this lock is free in a forked child even if another thread of the parent held it, so
 * objects need no fork handlers. Acquiring a free lock is a single CAS, and releasing it is a plain store. A
 * zeroed lock is free. */
#pragma once

#include "base/base.h"

/* Counts forks: it starts at 1, and is higher in a forked child than in its parent. */
extern uint32_t process_generation;

typedef struct {
    _Atomic uint32_t holder; /* the process_generation in which it was acquired, or 0 */
} lock;

static inline bool lock_try(lock *lock) {
    uint32_t holder = atomic_load_explicit(&lock->holder, memory_order_relaxed);
    return holder != process_generation &&
           atomic_compare_exchange_strong(&lock->holder, &holder, process_generation);
}

/* Spins and then sleeps until the lock is acquired. Returns false if that takes more than about
 * `limit_ns`. */
bool lock_acquire_within(lock *lock, int64_t limit_ns);

static inline void lock_acquire(lock *lock) {
    if (UNLIKELY(!lock_try(lock)))
        lock_acquire_within(lock, INT64_MAX);
}

static inline void lock_release(lock *lock) {
    /* Pairs with the CAS in lock_try(). */
    atomic_store_explicit(&lock->holder, 0, memory_order_release);
}
