#include "shm/ring.h"

static void put(ring *ring, uint64_t position, const void *from, size_t size) {
    size_t at = position % RING_BYTES, first = MIN(size, RING_BYTES - at);
    memcpy(ring->bytes + at, from, first);
    memcpy(ring->bytes, (const char *)from + first, size - first);
}

static void get(const ring *ring, uint64_t position, void *to, size_t size) {
    size_t at = position % RING_BYTES, first = MIN(size, RING_BYTES - at);
    memcpy(to, ring->bytes + at, first);
    memcpy((char *)to + first, ring->bytes, size - first);
}

void ring_reset(ring *ring) {
    atomic_store(&ring->written, 0);
    atomic_store(&ring->read, 0);
}

bool ring_has_message(ring *ring) {
    return atomic_load(&ring->written) != atomic_load_explicit(&ring->read, memory_order_relaxed);
}

bool ring_push(ring *ring, const void *message, size_t size) {
    uint32_t length = (uint32_t)size;
    uint64_t written = atomic_load_explicit(&ring->written, memory_order_relaxed);
    /* Pairs with the store in ring_pop(): the consumer is done with the bytes below. */
    uint64_t used = written - atomic_load_explicit(&ring->read, memory_order_acquire);
    if (size == 0 || size > RING_MAX_MESSAGE || used > RING_MAX_MESSAGE - size)
        return false;
    put(ring, written, &length, sizeof length);
    put(ring, written + sizeof length, message, size);
    /* Pairs with the load in ring_pop(), and comes before the producer asks whether the consumer sleeps. */
    atomic_store(&ring->written, written + sizeof length + size);
    return true;
}

ssize_t ring_pop(ring *ring, void *message) {
    uint32_t length;
    uint64_t read = atomic_load_explicit(&ring->read, memory_order_relaxed);
    uint64_t used = atomic_load(&ring->written) - read;
    if (used == 0)
        return 0;
    get(ring, read, &length, sizeof length);
    if (used > RING_BYTES || length == 0 || sizeof length + length > used)
        return -1;
    get(ring, read + sizeof length, message, length);
    atomic_store_explicit(&ring->read, read + sizeof length + length, memory_order_release);
    return length;
}
