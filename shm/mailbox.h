/* One message at a time from one producer to one consumer, neither of which trusts the other.
 *
 * The producer sends the next only once it knows that the last was taken, as from its reply, or once it has
 * withdrawn the last. A consumer either takes messages, which writes nothing that the producer reads and so
 * costs the fewest moves of cache lines, or claims them. A claim and a withdrawal are each one CAS on the
 * stamp, so exactly one of them succeeds. */
#pragma once

#include "base/base.h"

#define MAX_MESSAGE (64 * KIB - sizeof(uint64_t))

/* A stamp has a count of messages in its upper half, and in its lower these bits and the last one's size. */
#define MAILBOX_CLAIMED ((uint64_t)1 << 31)
#define MAILBOX_WITHDRAWN ((uint64_t)1 << 30)

typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t stamp;
    char bytes[MAX_MESSAGE];
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t taken; /* the consumer's: the last stamp that it took */
} mailbox;

static inline bool mailbox_has_message(const mailbox *box) {
    __builtin_prefetch(box->bytes + CACHE_LINE); /* so that it comes together with the stamp */
    uint64_t stamp = atomic_load(&box->stamp);
    return !(stamp & (MAILBOX_CLAIMED | MAILBOX_WITHDRAWN)) &&
           stamp != atomic_load_explicit(&box->taken, memory_order_relaxed);
}

/* `size` is 1 to MAX_MESSAGE. */
void mailbox_send(mailbox *box, const void *message, size_t size);
/* For the producer. False if the message has been claimed; otherwise it never will be. */
bool mailbox_withdraw(mailbox *box);

/* These copy a message into MAX_MESSAGE bytes. They return its size, 0 if there is none, or -1 if the mailbox
 * is damaged. The last reads again the message that was claimed. */
ssize_t mailbox_take(mailbox *box, void *message);
ssize_t mailbox_claim(mailbox *box, void *message);
ssize_t mailbox_read_claimed(const mailbox *box, void *message);
