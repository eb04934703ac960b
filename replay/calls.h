/* Tracks which threads are inside calls on which table object, so that the object can free its old bindings.
 *
 * Each thread has its own record, which it writes with plain stores when a call begins and ends. The rare
 * thread that frees bindings pays for the ordering: it calls membarrier() to see all those stores.
 */
#pragma once

#include <pthread.h>

#include "base/base.h"

/* The count of the bindings that one table object and its frames have installed. */
typedef _Atomic uint64_t binding_count;

typedef struct caller {
    const binding_count *_Atomic inside; /* NULL outside any call */
    _Atomic uint64_t bindings_seen;      /* the thread uses no binding that was replaced before this count */
    uint64_t number; /* from 1, and never reused in this process; 0 until the thread is registered */
    struct caller *next;
} caller;

/* Holds each thread's record. In a library that dlopen() has loaded, a key is faster than _Thread_local. */
extern pthread_key_t caller_key;
/* The value of `inside` during a nested call, such as one from a hook. It counts as being inside every
 * table. */
extern const binding_count every_table;

typedef struct {
    caller *thread;
    const binding_count *outer;
} table_call;

/* Returns this thread's record, and registers the thread if that has not been done. */
caller *caller_register(void);

static inline table_call call_enter(const binding_count *bindings) {
    caller *thread = pthread_getspecific(caller_key);
    if (UNLIKELY(!thread))
        thread = caller_register();
    const binding_count *outer = atomic_load_explicit(&thread->inside, memory_order_relaxed);
    /* The acquire pairs with the increment in install_binding(). */
    if (LIKELY(!outer))
        atomic_store_explicit(&thread->bindings_seen, atomic_load_explicit(bindings, memory_order_acquire),
                              memory_order_release);
    atomic_store_explicit(&thread->inside, outer ? &every_table : bindings, memory_order_release);
    atomic_signal_fence(memory_order_seq_cst); /* pairs with membarrier() in old_bindings_are_unused() */
    return (table_call){thread, outer};
}

static inline void call_leave(const table_call *call) {
    /* Pairs with the loads in old_bindings_are_unused(). */
    atomic_store_explicit(&call->thread->inside, call->outer, memory_order_release);
}

/* Declares that this thread uses no binding that was replaced before `count`. Does nothing in a nested call,
 * which cannot know what the outer call uses. */
void call_advance(const binding_count *bindings, uint64_t count);

/* True if every thread uses only the current bindings. The caller must keep new bindings from being
 * installed. */
bool old_bindings_are_unused(const binding_count *bindings);
