/* Which threads are inside calls on which table object, so that the object can free its old grips.
 *
 * Each thread has a record of its own, which it writes with plain stores as a call begins and ends. The rare
 * thread that wants to free grips pays for the ordering: membarrier() makes all those stores visible to it.
 */
#pragma once

#include <pthread.h>

#include "shm/base.h"

/* The count of the grips that one table object and its frames have installed. */
typedef _Atomic uint64_t grip_count;

typedef struct caller {
    const grip_count *_Atomic inside; /* NULL outside any call */
    _Atomic uint64_t grips_seen;      /* the thread uses no grip that was replaced before this count */
    uint64_t number;                  /* from 1, and never used again in this process; 0 until it is listed */
    struct caller *next;
} caller;

/* Holds each thread's record. In a library that dlopen() has loaded, a key is faster than _Thread_local. */
extern pthread_key_t caller_key;
/* Stands for any table, while a hook has made one call inside another. */
extern const grip_count every_table;

typedef struct {
    caller *thread;
    const grip_count *outer;
} table_call;

/* Gives this thread's record, and puts it on the list if it is not there yet. */
caller *caller_list(void);

static inline table_call call_enter(const grip_count *grips) {
    caller *thread = pthread_getspecific(caller_key);
    if (UNLIKELY(!thread))
        thread = caller_list();
    const grip_count *outer = atomic_load_explicit(&thread->inside, memory_order_relaxed);
    /* The acquire pairs with the increment in install_grip(). */
    if (LIKELY(!outer))
        atomic_store_explicit(&thread->grips_seen, atomic_load_explicit(grips, memory_order_acquire),
                              memory_order_release);
    atomic_store_explicit(&thread->inside, outer ? &every_table : grips, memory_order_release);
    atomic_signal_fence(memory_order_seq_cst); /* pairs with membarrier() in old_grips_are_unused() */
    return (table_call){thread, outer};
}

static inline void call_leave(const table_call *call) {
    /* Pairs with the loads in old_grips_are_unused(). */
    atomic_store_explicit(&call->thread->inside, call->outer, memory_order_release);
}

/* Declares that this thread uses no grip that was replaced before `count`. A nested call cannot know that, so
 * there this does nothing. */
void call_advance(const grip_count *grips, uint64_t count);

/* True if no thread uses any but the current grips. The caller keeps new ones from being installed. */
bool old_grips_are_unused(const grip_count *grips);
