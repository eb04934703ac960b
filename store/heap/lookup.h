/* The lookup table: a copy of a heap's index that clients map read-only, so that they can find an object
 * without the supervisor. tests/models/lookup.pml checks this protocol.
 *
 * It is a hash table with linear probing, in which a 128-bit hash with a random seed stands for the key. The
 * supervisor changes one slot at a time, and the table is valid after each such change. It first posts the
 * slot's new contents in the head and makes the generation odd, then writes the slot, and then makes the
 * generation even. A reader that finds an odd generation takes that slot from the head, so it never waits for
 * a supervisor that is stopped half-way. It keeps what it has read, a miss too, only if the generation is
 * still the same.
 *
 * Objects never change and a slab's id is never reused, so a location stays right however old it is. The
 * reader pins the slab as protocol.h says, and looks again if the slab has left that segment.
 *
 * The table is only a cache. The supervisor builds it when a client asks, and drops it when it is too full,
 * when memory is short and at a restart. Readers then ask the supervisor itself.
 */
#pragma once

#include "store/heap/protocol.h"

typedef union {
    struct {
        uint64_t hash_low, hash_high; /* `hash_low` is odd, or 0 in an empty slot */
        /* With no slab, the key is in a change that has not ended, and only the supervisor can answer. */
        uint64_t slab_id, extent;
        uint64_t segment_id; /* where the slab was last seen in memory, or 0 */
    };
    uint64_t words[5];
} lookup_slot;

typedef struct {
    _Atomic uint64_t words[5];
} shared_slot;

typedef struct {
    segment_header header;
    _Atomic uint64_t generation; /* 0 while the table is being built, and once it is dropped */
    _Atomic uint64_t seed;
    _Atomic uint64_t changing_at;
    shared_slot changing;
    shared_slot slots[];
} lookup_shared;

static inline uint64_t lookup_capacity(uint64_t segment_bytes) {
    return (segment_bytes - sizeof(lookup_shared)) / sizeof(shared_slot);
}

/* A slot that has only the key's hash. */
static inline lookup_slot lookup_slot_of(const char *key, uint64_t seed) {
    __uint128_t hash = wide_hash(key, strlen(key), seed);
    return (lookup_slot){.hash_low = (uint64_t)hash | 1, .hash_high = (uint64_t)(hash >> 64)};
}

static inline uint64_t lookup_home(const lookup_slot *slot, uint64_t capacity) {
    return (uint64_t)((__uint128_t)slot->hash_high * capacity >> 64);
}

static inline uint64_t lookup_next(uint64_t at, uint64_t capacity) {
    return at + 1 < capacity ? at + 1 : 0;
}

/* Each load pairs with a store in shared_slot_write(), so a reader that sees a new word sees a new
 * generation. */
static inline lookup_slot shared_slot_read(const shared_slot *from) {
    lookup_slot slot;
    for (size_t i = 0; i < COUNT_OF(slot.words); i++)
        slot.words[i] = atomic_load_explicit(&from->words[i], memory_order_acquire);
    return slot;
}

static inline void shared_slot_write(shared_slot *to, lookup_slot slot) {
    for (size_t i = 0; i < COUNT_OF(slot.words); i++)
        atomic_store_explicit(&to->words[i], slot.words[i], memory_order_release);
}

#define NO_SLOT UINT64_MAX

/* Finds the slot that has the hash of `wanted`, or else the empty one where it would go. The slot at
 * `changing_at` is read from the head. Returns NO_SLOT only for a table that was overwritten. */
static inline uint64_t lookup_probe(const lookup_shared *table, uint64_t capacity, uint64_t changing_at,
                                    const lookup_slot *wanted, lookup_slot *found) {
    uint64_t at = lookup_home(wanted, capacity), left = capacity;
    do {
        *found = shared_slot_read(at == changing_at ? &table->changing : &table->slots[at]);
        if (!found->hash_low ||
            (found->hash_low == wanted->hash_low && found->hash_high == wanted->hash_high))
            return at;
        at = lookup_next(at, capacity);
    } while (--left);
    return NO_SLOT;
}
