/* Waiting for another process, and the other services that depend on the program that hosts the library.
 *
 * This file has four parts:
 *   - events and waiters, which are how every call waits;
 *   - the hooks that the program installs with rlshm_set_hooks(), which are one set for the whole process;
 *   - result memory, which comes from one of those hooks;
 *   - starting threads.
 *
 * No lock is shared between processes. A waiter polls its condition, and between polls sleeps on an
 * event. Every sleep is timed, because a writer can die between its commit and its wake-up:
 *
 *     waiter wait = waiter_start(timeout_s);
 *     while (!condition())
 *         TRY(waiter_sleep(&wait, &shared->event, "rows in table \"%s\"", name));
 */
#pragma once

#include <pthread.h>

#include "base/base.h"

#define MICROSECOND_NS 1000LL
#define MILLISECOND_NS 1000000LL
#define SECOND_NS 1000000000LL

/* ---- Events and waiters ---- */

/* A futex word, usually in shared memory. Bit 0 says that a thread may be asleep on it. Adding 1 then clears
 * that bit and changes the count above it. */
typedef struct {
    _Atomic uint32_t word;
} event;

/* The slow path of event_signal(). */
void event_wake_sleepers(event *event);

/* Wakes any sleepers. Call this after a sequentially consistent write of the condition. Pairs with the fence
 * in event_arm(). */
static inline void event_signal(event *event) {
    if (UNLIKELY(atomic_load(&event->word) & 1))
        event_wake_sleepers(event);
}

/* Sleeping without a waiter, for a thread that must use no CPU while idle and has another way to survive a
 * lost wake-up. The thread calls event_arm(), polls its condition, and calls event_sleep() with the armed
 * word. That sleeps for up to `limit_ns`, or without limit if `limit_ns` is negative. */
uint32_t event_arm(event *event);
void event_sleep(event *event, uint32_t armed, int64_t limit_ns);
/* Wakes all sleepers, even if another process has overwritten the bit that says there are any. */
void event_force(event *event);

/* The time limit of one call, and the state of its wait. The clock is not read until the call has to wait. */
typedef struct {
    double timeout_s;
    int64_t started_ns;
    int64_t nap_ns; /* the length of the last sleep; it doubles each time, up to a limit */
    const event *armed;
    uint32_t armed_word;
    bool logged; /* the log hook has been told what the call waits for */
    bool is_committed;
} waiter;

static inline waiter waiter_start(double timeout_s) {
    return (waiter){.timeout_s = timeout_s};
}

#define COMMITTED_PATIENCE_NS (30 * SECOND_NS)

/* A waiter for a call whose change may already have been made, and which must learn whether it was. The wait
 * has no time limit, and cannot be interrupted during the first COMMITTED_PATIENCE_NS. */
static inline waiter waiter_committed(void) {
    return (waiter){.timeout_s = RLSHM_FOREVER, .is_committed = true};
}

/* The monotonic clock. */
int64_t clock_ns(void);
/* The time since 1970, for timestamps that outlive a reboot. */
uint64_t wall_clock_ns(void);
/* The time until the timeout, which is negative once that has passed. Starts the waiter's clock. */
int64_t waiter_left_ns(waiter *wait);

static inline double waiter_left_s(waiter *wait) {
    return (double)waiter_left_ns(wait) / 1e9;
}

/* One round of a wait. waiter_tick() does not sleep, waiter_sleep() sleeps on an event, and waiter_pause()
 * sleeps for a given time. `format` says what the call waits for. All three fail if the caller is
 * interrupted, and the last two also if time is up. They run the hooks, so the caller must hold no lock. */
rlshm_result waiter_tick(waiter *wait, const char *format, ...) PRINTF(2, 3);
rlshm_result waiter_sleep(waiter *wait, event *event, const char *format, ...) PRINTF(3, 4);
rlshm_result waiter_pause(waiter *wait, int64_t pause_ns, const char *format, ...) PRINTF(3, 4);

/* ---- The process's hooks ---- */

/* Passes a message to the log hook, which may call into rlshm. The caller must hold no lock. */
void log_to_caller(const char *format, ...) PRINTF(1, 2);

/* Runs the will_block hook. Call it before a sleep or long work, so that an interpreter can drop its lock. */
void will_block(void);

/* ---- Result memory ---- */

/* Memory for data that a call returns. A large block comes from the allocate hook, if there is one. */
typedef struct {
    char *data;
    void *owner; /* the argument for the release hook, or NULL if `data` is from the C heap */
} result_memory;

rlshm_result result_memory_new(size_t bytes, result_memory *out);
void result_memory_free(result_memory *memory);

/* ---- Threads ---- */

/* Starts a detached thread with all signals blocked. */
rlshm_result thread_start(void *(*run)(void *), void *argument);
