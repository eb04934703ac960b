#include "shm/mailbox.h"

void mailbox_send(mailbox *box, const void *message, size_t size) {
    ASSERT(size > 0 && size <= MAX_MESSAGE);
    uint64_t count = (atomic_load_explicit(&box->stamp, memory_order_relaxed) >> 32) + 1;
    /* The cache line that the consumer spins on is written last, so that it leaves the consumer's core only
     * once. */
    size_t first = MIN(size, CACHE_LINE - sizeof box->stamp);
    memcpy(box->bytes + first, (const char *)message + first, size - first);
    memcpy(box->bytes, message, first);
    /* Pairs with the loads in mailbox_take() and mailbox_claim(). It is sequentially consistent, so that it
     * comes before the producer checks whether the consumer is asleep. */
    atomic_store(&box->stamp, count << 32 | size);
}

bool mailbox_withdraw(mailbox *box) {
    uint64_t stamp = atomic_load(&box->stamp);
    return !(stamp & MAILBOX_CLAIMED) &&
           atomic_compare_exchange_strong(&box->stamp, &stamp, stamp | MAILBOX_WITHDRAWN);
}

static ssize_t copy_out(const mailbox *box, uint64_t stamp, void *message) {
    uint32_t size = (uint32_t)stamp;
    if (size == 0 || size > MAX_MESSAGE)
        return -1;
    memcpy(message, box->bytes, size);
    return size;
}

ssize_t mailbox_take(mailbox *box, void *message) {
    uint64_t stamp = atomic_load(&box->stamp);
    if (stamp == atomic_load_explicit(&box->taken, memory_order_relaxed))
        return 0;
    atomic_store_explicit(&box->taken, stamp, memory_order_relaxed);
    return copy_out(box, stamp, message);
}

/* The CAS also shows that no other message replaced this one during the copy. */
ssize_t mailbox_claim(mailbox *box, void *message) {
    uint64_t stamp = atomic_load(&box->stamp);
    if (stamp == 0 || stamp & (MAILBOX_CLAIMED | MAILBOX_WITHDRAWN))
        return 0;
    prefetch_for_write(box); /* so that the CAS waits for its cache line during the copy, and not after it */
    ssize_t size = copy_out(box, stamp, message);
    return atomic_compare_exchange_strong(&box->stamp, &stamp, stamp | MAILBOX_CLAIMED) ? size : 0;
}

ssize_t mailbox_read_claimed(const mailbox *box, void *message) {
    uint64_t stamp = atomic_load(&box->stamp);
    return stamp & MAILBOX_CLAIMED ? copy_out(box, stamp & ~MAILBOX_CLAIMED, message) : 0;
}
