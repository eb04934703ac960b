/* A ring of messages with one producer and one consumer, neither of which trusts the other. */
#pragma once

#include "shm/base.h"

#define RING_BYTES (64 * KIB)
#define RING_MAX_MESSAGE (RING_BYTES - sizeof(uint32_t))

/* Both positions count bytes for ever. A message is its length, then its bytes. */
typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t written; /* by the producer */
    _Alignas(CACHE_LINE) _Atomic uint64_t read;    /* by the consumer */
    _Alignas(CACHE_LINE) char bytes[RING_BYTES];
} ring;

/* Only while neither side uses it. */
void ring_reset(ring *ring);
bool ring_has_message(ring *ring);

/* False if there is no room. */
bool ring_push(ring *ring, const void *message, size_t size);

/* Copies the next message into RING_MAX_MESSAGE bytes. Returns its size, 0 if there is none, or -1 if
 * the ring is damaged. */
ssize_t ring_pop(ring *ring, void *message);
