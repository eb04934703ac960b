/* Waiting for another process.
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

/* Bit 0 says that someone may be asleep. Adding 1 clears it and changes the count above it. */
typedef struct {
    _Atomic uint32_t word;
} event;

void event_wake_sleepers(event *event);

/* Call this after a sequentially consistent write of the condition. Pairs with the fence in event_arm(). */
static inline void event_signal(event *event) {
    if (UNLIKELY(atomic_load(&event->word) & 1))
        event_wake_sleepers(event);
}

/* For a thread that must use no CPU while idle, and that survives a lost wake-up by other means. It arms,
 * polls its condition, and then sleeps for up to `limit_ns`, or without limit if that is negative. */
uint32_t event_arm(event *event);
void event_sleep(event *event, uint32_t armed, int64_t limit_ns);
/* Wakes the sleepers whatever was written to the event. */
void event_force(event *event);

/* The time limit of one call. The clock is first read when the call first has to wait. */
typedef struct {
    double timeout_s;
    int64_t started_ns;
    int64_t nap_ns;
    const event *armed;
    uint32_t armed_word;
    bool logged;
    bool is_committed;
} waiter;

static inline waiter waiter_start(double timeout_s) {
    return (waiter){.timeout_s = timeout_s};
}

#define COMMITTED_PATIENCE_NS (30 * SECOND_NS)

/* For a call whose change may have been made, and which must learn whether it was. It has no time limit, and
 * it cannot be interrupted during the first COMMITTED_PATIENCE_NS. */
static inline waiter waiter_committed(void) {
    return (waiter){.timeout_s = RLSHM_FOREVER, .is_committed = true};
}

int64_t clock_ns(void);
/* Since 1970, for what outlives a reboot. */
uint64_t wall_clock_ns(void);
int64_t waiter_left_ns(waiter *wait);

static inline double waiter_left_s(waiter *wait) {
    return (double)waiter_left_ns(wait) / 1e9;
}

/* The format says what the call waits for. All three fail when the caller is interrupted, and the last
 * two when time is up. Hold no turn: they run the caller's hooks. */
rlshm_result waiter_tick(waiter *wait, const char *format, ...) PRINTF(2, 3);
rlshm_result waiter_sleep(waiter *wait, event *event, const char *format, ...) PRINTF(3, 4);
rlshm_result waiter_pause(waiter *wait, int64_t pause_ns, const char *format, ...) PRINTF(3, 4);

/* For a result, from the caller's hook if it is large. */
typedef struct {
    char *data;
    void *owner;
} result_memory;

rlshm_result result_memory_new(size_t bytes, result_memory *out);
void result_memory_free(result_memory *memory);

/* Gives a line to the log hook. Hold no turn. */
void log_to_caller(const char *format, ...) PRINTF(1, 2);

/* Runs the will_block hook. */
void will_block(void);

/* Starts a detached thread that takes no signals. */
rlshm_result thread_start(void *(*run)(void *), void *argument);
