/* A mailbox in shared memory carries one message at a time from one producer to one consumer. Neither trusts
 * the other.
 *
 * The producer sends a message only after it knows that the last one was received, for example from the
 * reply, or after it has withdrawn the last one.
 *
 * A consumer either takes messages or claims them. Taking writes nothing that the producer reads, so it moves
 * the fewest cache lines, but it cannot be combined with withdrawal. A claim and a withdrawal are each one
 * CAS on the stamp, so exactly one of them succeeds. */
#pragma once

#include "base/base.h"

#define MAX_MESSAGE (64 * KIB - sizeof(uint64_t))

/* The upper half of a stamp counts messages. The lower half has these bits and the size of the last
 * message. */
#define MAILBOX_CLAIMED ((uint64_t)1 << 31)
#define MAILBOX_WITHDRAWN ((uint64_t)1 << 30)

typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t stamp;
    char bytes[MAX_MESSAGE];
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t taken; /* the last stamp that the consumer took */
} mailbox;

static inline bool mailbox_has_message(const mailbox *box) {
    __builtin_prefetch(box->bytes + CACHE_LINE); /* so that the second line arrives with the stamp */
    uint64_t stamp = atomic_load(&box->stamp);
    return !(stamp & (MAILBOX_CLAIMED | MAILBOX_WITHDRAWN)) &&
           stamp != atomic_load_explicit(&box->taken, memory_order_relaxed);
}

/* `size` is 1 to MAX_MESSAGE. */
void mailbox_send(mailbox *box, const void *message, size_t size);
/* Lets the producer take back its message. Returns false if the consumer has claimed the message already.
 * After true, the consumer never will. */
bool mailbox_withdraw(mailbox *box);

/* Each of these copies a message into a buffer of MAX_MESSAGE bytes. It returns the message's size, 0 if
 * there is none, or -1 if the mailbox is damaged. mailbox_read_claimed() reads a claimed message again. */
ssize_t mailbox_take(mailbox *box, void *message);
ssize_t mailbox_claim(mailbox *box, void *message);
ssize_t mailbox_read_claimed(const mailbox *box, void *message);
