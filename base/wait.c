#include "base/wait.h"

#include <limits.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <time.h>

#include "base/error.h"

#define FIRST_NAP_NS (2 * MILLISECOND_NS)
#define LONGEST_NAP_NS (250 * MILLISECOND_NS)
#define LOG_AFTER_NS (10 * SECOND_NS)

static rlshm_hooks installed_hooks;
static _Thread_local rlshm_wakeup *deferred;

void rlshm_set_hooks(const rlshm_hooks *hooks) {
    installed_hooks = hooks ? *hooks : (rlshm_hooks){0};
}

void will_block(void) {
    if (installed_hooks.will_block)
        installed_hooks.will_block();
}

rlshm_result result_memory_new(size_t bytes, result_memory *out) {
    *out = (result_memory){0};
    out->data = installed_hooks.allocate && bytes >= 16 * KIB
                    ? installed_hooks.allocate(bytes, &out->owner)
                    : aligned_alloc(CACHE_LINE, round_up(bytes + 1, CACHE_LINE));
    return out->data ? RLSHM_OK : fail_memory();
}

void result_memory_free(result_memory *memory) {
    if (memory->owner)
        installed_hooks.release(memory->owner);
    else
        free(memory->data);
    *memory = (result_memory){0};
}

int64_t clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND_NS + now.tv_nsec;
}

uint64_t wall_clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)(now.tv_sec * SECOND_NS + now.tv_nsec);
}

void log_to_caller(const char *format, ...) {
    char text[ERROR_BYTES + 32], safe[sizeof text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (installed_hooks.log)
        installed_hooks.log(rlshm_escape(text, safe, sizeof safe));
}

void event_wake_sleepers(event *event) {
    uint32_t word = atomic_load(&event->word);
    if (word & 1 && atomic_compare_exchange_strong(&event->word, &word, word + 1))
        syscall(SYS_futex, &event->word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static int64_t waited_ns(waiter *wait) {
    int64_t now = clock_ns();
    if (wait->started_ns == 0)
        wait->started_ns = now;
    return now - wait->started_ns;
}

int64_t waiter_left_ns(waiter *wait) {
    double timeout_s = wait->timeout_s > 0 ? MIN(wait->timeout_s, 1e9) : 0;
    return (int64_t)(timeout_s * 1e9) - waited_ns(wait);
}

/* Checks the timeout and runs the hooks. Every round of a wait starts here. */
static rlshm_result tick(waiter *wait, bool may_expire, const char *format, va_list arguments) {
    if (wait->is_committed && waited_ns(wait) < COMMITTED_PATIENCE_NS) {
        will_block();
        return RLSHM_OK;
    }
    bool expired = may_expire && waiter_left_ns(wait) <= 0;
    if (expired || (!wait->logged && waited_ns(wait) >= LOG_AFTER_NS)) {
        char what[ERROR_BYTES];
        vsnprintf(what, sizeof what, format, arguments);
        if (expired)
            return fail(RLSHM_E_TIMEOUT, "timed out after %g s waiting for %s", MAX(wait->timeout_s, 0),
                        what);
        wait->logged = true;
        log_to_caller("still waiting for %s", what);
    }
    if (installed_hooks.interrupted && installed_hooks.interrupted())
        return fail(RLSHM_E_INTERRUPTED, "interrupted");
    will_block();
    return RLSHM_OK;
}

#define TICK(wait, may_expire, format)                                                                       \
    ({                                                                                                       \
        va_list arguments;                                                                                   \
        va_start(arguments, format);                                                                         \
        rlshm_result ticked = tick(wait, may_expire, format, arguments);                                     \
        va_end(arguments);                                                                                   \
        ticked;                                                                                              \
    })

static struct timespec nap_of(waiter *wait, int64_t wanted_ns) {
    int64_t left_ns = waiter_left_ns(wait);
    return (struct timespec){.tv_nsec = CLAMP(left_ns, 0, MIN(wanted_ns, LONGEST_NAP_NS))};
}

/* The caller polls its condition after this. Either it sees the change, or the signaller sees the bit. */
uint32_t event_arm(event *event) {
    uint32_t armed = atomic_fetch_or(&event->word, 1) | 1;
    atomic_thread_fence(memory_order_seq_cst);
    return armed;
}

void event_sleep(event *event, uint32_t armed, int64_t limit_ns) {
    struct timespec limit = {limit_ns / SECOND_NS, limit_ns % SECOND_NS};
    syscall(SYS_futex, &event->word, FUTEX_WAIT, armed, limit_ns < 0 ? NULL : &limit, NULL, 0);
}

void event_force(event *event) {
    atomic_fetch_add(&event->word, 2);
    syscall(SYS_futex, &event->word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void rlshm_defer_waits(rlshm_wakeup *wakeup) {
    deferred = wakeup;
    if (wakeup)
        *wakeup = (rlshm_wakeup){0};
}

/* Only the kernel reads the word, so it may have been unmapped since. */
bool rlshm_wakeup_wait(rlshm_wakeup wakeup, double timeout_s) {
    int64_t limit_ns = MAX(waiter_left_ns((waiter[]){waiter_start(timeout_s)}), 0);
    struct timespec limit = {limit_ns / SECOND_NS, limit_ns % SECOND_NS};
    will_block();
    return syscall(SYS_futex, wakeup.word, FUTEX_WAIT, wakeup.value, &limit, NULL, 0) == 0 ||
           errno != ETIMEDOUT;
}

rlshm_result waiter_tick(waiter *wait, const char *format, ...) {
    return TICK(wait, false, format);
}

rlshm_result waiter_sleep(waiter *wait, event *event, const char *format, ...) {
    TRY(TICK(wait, true, format));
    /* The first round only arms the event, so that the caller polls its condition again before it sleeps. */
    if (wait->armed == event && deferred && !wait->is_committed) {
        *deferred = (rlshm_wakeup){.word = &event->word, .value = wait->armed_word};
        return fail(RLSHM_E_TIMEOUT, "the call would have to wait");
    }
    if (wait->armed == event) {
        wait->nap_ns = CLAMP(2 * wait->nap_ns, FIRST_NAP_NS, LONGEST_NAP_NS);
        event_sleep(event, wait->armed_word, nap_of(wait, wait->nap_ns).tv_nsec);
    }
    wait->armed = event;
    wait->armed_word = event_arm(event);
    return RLSHM_OK;
}

rlshm_result waiter_pause(waiter *wait, int64_t pause_ns, const char *format, ...) {
    TRY(TICK(wait, true, format));
    struct timespec nap = nap_of(wait, pause_ns);
    nanosleep(&nap, NULL);
    return RLSHM_OK;
}

rlshm_result thread_start(void *(*run)(void *), void *argument) {
    pthread_attr_t attributes;
    sigset_t all;
    sigfillset(&all);
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, 512 * KIB);
    pthread_attr_setsigmask_np(&attributes, &all);
    pthread_t thread;
    int error = pthread_create(&thread, &attributes, run, argument);
    pthread_attr_destroy(&attributes);
    errno = error;
    return error ? fail_errno("cannot start a thread") : RLSHM_OK;
}
