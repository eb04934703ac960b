#include "shm/mailbox.h"

void mailbox_reset(mailbox *box) {
    atomic_store(&box->stamp, 0);
    atomic_store(&box->taken, 0);
}

void mailbox_send(mailbox *box, const void *message, size_t size) {
    uint64_t count = (atomic_load_explicit(&box->stamp, memory_order_relaxed) >> 32) + 1;
    /* The line that the consumer spins on comes last, so that it is taken away from it only once. */
    size_t first = MIN(size, CACHE_LINE - sizeof box->stamp);
    memcpy(box->bytes + first, (const char *)message + first, size - first);
    memcpy(box->bytes, message, first);
    /* Pairs with the load in mailbox_take(), and comes before the producer asks whether the consumer sleeps.
     */
    atomic_store(&box->stamp, count << 32 | size);
}

ssize_t mailbox_take(mailbox *box, void *message) {
    uint64_t stamp = atomic_load(&box->stamp);
    uint32_t size = (uint32_t)stamp;
    if (stamp == atomic_load_explicit(&box->taken, memory_order_relaxed))
        return 0;
    if (size == 0 || size > MAX_MESSAGE)
        return -1;
    memcpy(message, box->bytes, size);
    atomic_store_explicit(&box->taken, stamp, memory_order_relaxed);
    return size;
}
