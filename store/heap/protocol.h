/* A heap of objects, as clients see it. The keyed store and each queue have one.
 *
 * Objects are appended to slabs, and never change there. The supervisor has the index. A small object travels
 * in the request or the reply. For a larger one the client gets a place in a slab, notes that slab's segment
 * in its hazard table, fences, and checks that the segment still holds that slab. The supervisor clears that
 * mark, fences, and reads the hazard tables before it uses the memory again. A view needs no note: its
 * mapping pins.
 *
 * A slab that has spilled is a chunk with the slab's id, which clients read by themselves.
 */
#pragma once

#include "disk/chunk.h"
#include "ipc/protocol.h"

#define INLINE_BYTES (16 * KIB)
#define MAX_KEY 1024

/* A pin's hazard slot is under this in place of a resource's id. Its value is a segment's id. */
#define PIN_HAZARD UINT64_MAX

typedef struct {
    segment_header header;
    _Atomic uint64_t slab_id; /* the supervisor writes it */
} slab_shared;

#define SLAB_START 256
#define SLAB_RECORD_BYTES BLOCK_BYTES
#define SLAB_PAYLOAD (SLAB_RECORD_BYTES - CHECKSUM_BYTES)

static inline chunk slab_chunk(uint64_t id, uint64_t bytes) {
    return (chunk){id, 0, round_up(bytes, SLAB_PAYLOAD) / SLAB_PAYLOAD, SLAB_RECORD_BYTES};
}

/* Where an object is, in a message. With no slab, the object is the payload. With no segment, the reply
 * has the spill directory, and its path as the payload. */
typedef struct {
    uint64_t slab_id, offset, bytes, segment_id;
} location;

/* A request's payload is a key with its NUL, padded to 8 bytes, and what else it needs. */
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
    OP_PUT, /* a struct that starts with a heap_put_request. After the key comes the object, if it has no slab
             */
    OP_GET, /* -> location */
    OP_KEYS, /* the key is a prefix, and after it comes the last key so far. Reply payload: some next keys */
    OP_DELETE,
    OP_HEAP_KIND, /* each kind of heap numbers its own from here */
};

typedef struct {
    uint64_t bytes;
} heap_reserve_request;

typedef struct {
    location object;
    uint64_t digest; /* of the object; 0 if the sender has not computed it */
} heap_put_request;
