#include "replay/calls.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>

#include "shm/mapping.h"

static _Thread_local caller this_caller;
pthread_key_t caller_key;
const binding_count every_table;

/* The fork guard protects the list and the two variables that follow it. */
static caller *callers;
static uint64_t last_number;
static bool is_list_incomplete;

caller *caller_register(void) {
    caller *thread = &this_caller;
    if (thread->number)
        return thread;
    fork_guard_enter();
    thread->number = ++last_number;
    /* Without the key's destructor, the record would stay on the list after its thread exits, so it is left
     * off. No old binding is freed from then on. */
    is_list_incomplete = is_list_incomplete || pthread_setspecific(caller_key, thread) != 0;
    if (!is_list_incomplete) {
        thread->next = callers;
        callers = thread;
    }
    fork_guard_leave();
    return thread;
}

static void caller_unregister(void *record) {
    caller *thread = record;
    ASSERT(thread->number != 0);
    fork_guard_enter();
    for (caller **link = &callers; *link; link = &(*link)->next)
        if (*link == thread) {
            *link = thread->next;
            break;
        }
    thread->number = 0;
    fork_guard_leave();
}

static void keep_only_this_thread(void) {
    this_caller.next = NULL;
    callers = this_caller.number ? &this_caller : NULL;
}

__attribute__((constructor)) static void watch_threads(void) {
    is_list_incomplete = pthread_key_create(&caller_key, caller_unregister) != 0;
    if (is_list_incomplete)
        caller_key = (pthread_key_t)-1; /* an invalid key has no value in any thread */
    pthread_atfork(NULL, NULL, keep_only_this_thread);
}

void call_advance(const binding_count *bindings, uint64_t count) {
    if (atomic_load(&this_caller.inside) == bindings)
        atomic_store(&this_caller.bindings_seen, count);
}

static bool order_all_threads(void) {
    return syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0 &&
           syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) == 0;
}

bool old_bindings_are_unused(const binding_count *bindings) {
    bool is_ordered = order_all_threads();
    fork_guard_enter();
    bool unused = !is_list_incomplete;
    for (const caller *thread = callers; unused && thread; thread = thread->next) {
        const binding_count *inside = atomic_load(&thread->inside);
        if (thread != &this_caller && !is_ordered)
            unused = false; /* without the barrier, another thread's record may be out of date */
        else if (inside == bindings)
            unused = atomic_load(&thread->bindings_seen) == atomic_load(bindings);
        else
            unused = inside != &every_table;
    }
    fork_guard_leave();
    return unused;
}
