/* One message at a time from one producer to one consumer, neither of which trusts the other.
 *
 * The producer sends the next only once it knows by other means that the last was taken, as from its reply.
 * So it reads nothing that the consumer writes, and a message costs the fewest moves of cache lines between
 * cores. */
#pragma once

#include "shm/base.h"

#define MAX_MESSAGE (64 * KIB - sizeof(uint64_t))

typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t
        stamp; /* a count of messages, above 32 bits of the last one's size */
    char bytes[MAX_MESSAGE];
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t taken; /* the consumer's: the last stamp that it saw */
} mailbox;

/* Only while neither side uses it. */
void mailbox_reset(mailbox *box);

static inline bool mailbox_has_message(const mailbox *box) {
    __builtin_prefetch(box->bytes + CACHE_LINE); /* so that it comes together with the stamp */
    return atomic_load(&box->stamp) != atomic_load_explicit(&box->taken, memory_order_relaxed);
}

/* `size` is 1 to MAX_MESSAGE. */
void mailbox_send(mailbox *box, const void *message, size_t size);

/* Copies the message into MAX_MESSAGE bytes. Returns its size, 0 if there is none, or -1 if the mailbox is
 * damaged. */
ssize_t mailbox_take(mailbox *box, void *message);
