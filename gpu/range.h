/* A range of GPU addresses that stays while the memory behind it changes. A bound model lies in one, so that
 * CUDA graphs and compiled code, which keep addresses, follow each bind. */
#pragma once

#include "base/lock.h"
#include "gpu/leftovers.h"

/* Memory for a range: another process's, which is mapped read-only, or this process's own. */
typedef struct {
    int device; /* RLSHM_HOST if there is none */
    uint64_t handle, bytes;
    bool is_own;
} range_memory;

rlshm_result range_memory_open(int device, int fd, uint64_t bytes, range_memory *out);
rlshm_result range_memory_create(int device, uint64_t bytes, range_memory *out);
void range_memory_deinit(range_memory *memory);

typedef struct gpu_range {
    leftover leftover;
    int device;
    char *base;
    uint64_t bytes;
    lock lock; /* held to change what follows */
    range_memory memory;
    /* For the range's user: how much of the range its arrays take, how many they are, and what keeps the
     * memory's contents from changing. That is released with the range. */
    uint64_t used_bytes, array_count;
    void *pin;
    void (*release_pin)(void *pin);

    unsigned references; /* guarded by the list's lock */
    _Atomic bool is_read_only;
    struct gpu_range *next;
} gpu_range;

/* Reserves a range of at least `bytes`, with no memory and one reference. */
rlshm_result gpu_range_new(int device, uint64_t bytes, gpu_range **out);
/* Returns a new reference to the range that has an address, or NULL. */
gpu_range *gpu_range_at(const void *address);
/* Accepts NULL. The last reference makes the range a leftover. */
void gpu_range_unref(gpu_range *range);

/* Exchanges the range's memory with `*memory`. No kernel may be using the range. After a failure, the range
 * has the memory that it had. */
rlshm_result gpu_range_exchange(gpu_range *range, range_memory *memory);

static inline bool gpu_range_has(const gpu_range *range, const void *address) {
    return (uintptr_t)address - (uintptr_t)range->base < range->bytes;
}

bool gpu_range_is_read_only(const void *address);
