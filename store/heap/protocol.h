/* The layout and messages of a heap of objects. The keyed store and each queue have a heap.
 *
 * Objects are appended to slabs, and never change there. Only the supervisor has the index, though the
 * keyed store shows a copy of it (lookup.h). A small object travels in the request or the reply. For a larger
 * one, and for any that it finds in that copy, the client gets a location in a slab and pins the slab: it
 * records the slab's segment in its hazard table, fences, and checks that the segment's `slab_id` is still
 * that slab's. The supervisor clears `slab_id`, fences, and reads the hazard tables before it reuses the
 * segment. A view needs no hazard slot, because its mapping pins the slab.
 *
 * A slab that has spilled is a chunk file named by the slab's id. Clients read that file themselves.
 */
#pragma once

#include "disk/chunk.h"
#include "ipc/protocol.h"

#define INLINE_BYTES (16 * KIB) /* the largest object that travels in a message */
#define MAX_KEY 1024

/* A pin's hazard slot has this where others have a resource's id. The slot's value is a segment's id. */
#define PIN_HAZARD UINT64_MAX

typedef struct {
    segment_header header;
    _Atomic uint64_t slab_id; /* the supervisor writes it */
} slab_shared;

#define SLAB_START 256 /* the offset of a slab's first object */
#define SLAB_RECORD_BYTES BLOCK_BYTES
#define SLAB_PAYLOAD (SLAB_RECORD_BYTES - CHECKSUM_BYTES)

static inline chunk slab_chunk(uint64_t id, uint64_t bytes) {
    return (chunk){
        .id = id, .count = round_up(bytes, SLAB_PAYLOAD) / SLAB_PAYLOAD, .record_bytes = SLAB_RECORD_BYTES};
}

/* Where an object is. Offsets are multiples of SLAB_REF_UNIT. */
typedef union {
    struct {
        uint64_t slab_id; /* 0 for no object */
        uint64_t extent;  /* the offset in units of SLAB_REF_UNIT, above SLAB_REF_SIZE_BITS of size */
    };
    __uint128_t whole;
} slab_ref;

#define SLAB_REF_UNIT 64
#define SLAB_REF_SIZE_BITS 42
#define MAX_SLAB_BYTES (256 * MIB) /* of a slab that several objects share */

static inline slab_ref slab_ref_of(uint64_t slab_id, uint64_t offset, uint64_t bytes) {
    return (slab_ref){.slab_id = slab_id, .extent = offset / SLAB_REF_UNIT << SLAB_REF_SIZE_BITS | bytes};
}

static inline uint64_t slab_ref_offset(slab_ref object) {
    return (object.extent >> SLAB_REF_SIZE_BITS) * SLAB_REF_UNIT;
}

static inline uint64_t slab_ref_bytes(slab_ref object) {
    return object.extent & (((uint64_t)1 << SLAB_REF_SIZE_BITS) - 1);
}

/* Where an object is, in a message. If `slab_id` is 0, the object is in the payload. Otherwise, if
 * `segment_id` is 0, the slab has spilled: the reply carries the spill directory's fd, and its path as the
 * payload. */
typedef struct {
    uint64_t slab_id, offset, bytes, segment_id;
} location;

static inline location location_of(slab_ref object, uint64_t segment_id) {
    return (location){.slab_id = object.slab_id,
                      .offset = slab_ref_offset(object),
                      .bytes = slab_ref_bytes(object),
                      .segment_id = segment_id};
}

/* A request's payload starts with a key and its NUL, padded to 8 bytes. This is the size of that field. */
static inline size_t key_field(const char *key) {
    return round_up(strlen(key) + 1, 8);
}

static inline size_t key_write(char *to, const char *key) {
    memset(to + key_field(key) - 8, 0, 8);
    memcpy(to, key, strlen(key) + 1);
    return key_field(key);
}

/* The operations that every heap has. Their payloads start with a key, and each kind declares the structs
 * that are missing here. */
enum {
    OP_RESERVE = OP_KIND, /* heap_reserve_request -> location, for an object that is too large to send */
    /* The request struct starts with a heap_put_request. An object with no slab follows the key. Reply
       payload: nothing, or the location of the promised space. */
    OP_PUT,
    OP_GET, /* -> location */
    /* The key is a prefix, and is followed by the last key listed so far. Reply payload: the next keys. */
    OP_KEYS,
    OP_DELETE,
    OP_PUT_MANY, /* the request struct starts with a heap_batch_request */
    /* After an empty key, the payload has a number and a key for each object. The number's meaning is up to
     * the kind. Reply payload: for as many of the first objects as are in memory and fit, the size as 8
     * bytes, and then a small object itself, padded to 8 bytes, or a larger one's location. */
    OP_GET_MANY,
    OP_HEAP_KIND, /* each kind of heap numbers its own from here */
};

/* What an object takes in the reply to an OP_GET_MANY, after its size. */
static inline uint64_t listed_bytes(uint64_t object_bytes) {
    return object_bytes > INLINE_BYTES ? sizeof(location) : round_up(object_bytes, 8);
}

typedef struct {
    uint64_t bytes;
    uint64_t first_bytes; /* if not 0, the space is for several objects, and any multiple of this will do */
} heap_reserve_request;

typedef struct {
    location object;
    uint64_t digest; /* of the object; 0 if the sender has not computed it */
    /* The sender expects to put another object of this size. Space for that is promised if the heap has it at
     * hand, which saves the next put its OP_RESERVE. A promise may lapse, which the pin then shows. */
    uint64_t wants_promise;
} heap_put_request;

/* The client writes a batch's objects into reserved space, and a list of them too: `count` items, and then
 * their keys. So a batch of any size is one request, which takes effect as a whole. */
typedef struct {
    location list;
    uint64_t count;
} heap_batch_request;

#define ITEM_WORDS 4
#define NO_OUTCOME UINT64_MAX

typedef struct {
    heap_put_request put;
    uint64_t key_at;            /* from the start of the list */
    uint64_t ends_reservation;  /* the last object of a reservation, unless the list is in that */
    uint64_t words[ITEM_WORDS]; /* for the kind's use */
    uint64_t outcome;           /* NO_OUTCOME, until the kind's handler writes one */
} batch_item;
