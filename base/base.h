/* The macros and helpers that every file uses: sizes, assertions, error propagation and cleanup.
 *
 * base/ is the lowest layer, and knows nothing of jobs or shared memory segments. Its conventions hold in the
 * whole tree. A function that can fail returns an rlshm_result and leaves a message (error.h), and its caller
 * passes that on with TRY. Local variables release what they own through AUTO, so an early return leaks
 * nothing. A call that waits for another process does so through a waiter (wait.h). */
#pragma once

#undef NDEBUG /* for ASSERT */
#include <assert.h>
#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rlshm.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define CACHE_LINE 64
#define HUGE_PAGE (2 * MIB)

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CLAMP(value, low, high) MAX(low, MIN(value, high))
#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))
#define LIKELY(x) __builtin_expect(!!(x), 1)
#define UNLIKELY(x) __builtin_expect(!!(x), 0)
#define ALWAYS_INLINE static inline __attribute__((always_inline))
/* Compiles a function for several instruction sets, and picks one at load time. This is off for Clang, whose
 * clones lose -mcx16, and for ThreadSanitizer, which is not set up yet when a clone is picked. */
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif
#define PRINTF(format_at, first_at) __attribute__((format(printf, format_at, first_at)))

/* Checks an invariant of this process's own state, in release builds too. What another process could have
 * written is validated instead, and gives an error. Keep it out of code that runs for each row. */
#define ASSERT(condition) assert(condition)

/* Returns from the calling function unless `call` gives RLSHM_OK. */
#define TRY(call)                                                                                            \
    do {                                                                                                     \
        rlshm_result tried = (call);                                                                         \
        if (UNLIKELY(tried != RLSHM_OK))                                                                     \
            return tried;                                                                                    \
    } while (0)

/* AUTO calls `release` with the variable's address at the end of its scope. TAKE moves a pointer out of its
 * variable and leaves NULL there, so that it is not released. */
#define AUTO(release) __attribute__((cleanup(release)))
#define AUTO_FREE AUTO(free_at)
#define AUTO_CLOSE AUTO(close_at)
#define TAKE(pointer)                                                                                        \
    ({                                                                                                       \
        __typeof__(pointer) taken = (pointer);                                                               \
        (pointer) = NULL;                                                                                    \
        taken;                                                                                               \
    })

static inline void free_at(void *pointer) {
    free(*(void **)pointer);
}

/* Closes a descriptor unless it is -1, and sets it to -1. Preserves errno. */
static inline void close_at(int *fd) {
    int saved = errno;
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    errno = saved;
}

static inline int take_fd(int *fd) {
    int taken = *fd;
    *fd = -1;
    return taken;
}

static inline uint64_t round_up(uint64_t value, uint64_t unit) {
    return (value + unit - 1) / unit * unit;
}

/* For qsort(), bsearch() and tsearch(): orders values that are a uint64_t, or whose first member is one. */
static inline int compare_leading_uint64(const void *a, const void *b) {
    return COMPARE(*(const uint64_t *)a, *(const uint64_t *)b);
}

static inline void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Starts to take a cache line from the other cores. On x86 the builtin only reads, without -mprfchw. */
static inline void prefetch_for_write(const void *address) {
#if defined(__x86_64__)
    __asm__ volatile("prefetchw (%0)" : : "r"(address));
#else
    __builtin_prefetch(address, 1);
#endif
}

/* Marks a point between two shared writes, where a test build can kill or stop the process. */
#ifdef RLSHM_FAULT_POINTS
void fault_point(const char *name);
#else
#define fault_point(name) ((void)0)
#endif
