/* A heap of objects, as clients see it. The keyed store and each queue have one.
 *
 * Objects are appended to slabs, and never change there. The supervisor has the index. A small object travels
 * in the request or the reply. For a larger one the client gets a place in a slab, notes that slab's segment
 * in its ledger, fences, and checks that the segment still holds that slab. The supervisor clears that mark,
 * fences, and reads the ledgers before it uses the memory again. A view needs no note: its mapping pins.
 *
 * A slab that has spilled is a chunk with the slab's id, which clients read by themselves.
 */
#pragma once

#include "disk/chunk.h"
#include "ipc/protocol.h"

#define INLINE_BYTES (16 * KIB)
#define MAX_KEY 1024

/* Notes are under these in place of a thing's id. Their values are segments' ids, and leases' tickets. */
#define PIN_NOTE UINT64_MAX
#define LEASE_NOTE (UINT64_MAX - 1)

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

/* The values of a reply about an object. With no slab, the object is the payload. With no segment, the reply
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

enum {
    OP_RESERVE = OP_KIND, /* values: bytes. Reply: a location */
    /* After the key: a location and, if that has no slab, the object. values: for the store, whether to keep
     * an older one; for a queue, the index, the version and the object's digest, which is 0 for an unnamed
     * group. Reply values: a put_outcome; for a queue, then what to wait for with OP_FLUSH */
    OP_PUT,
    OP_GET, /* values: for the store, whether to wait; for a queue, the index and a ticket. Reply: a location
             */
    /* The key is a prefix; then comes the last key so far. Reply: some next keys, each with its NUL */
    OP_KEYS,
    OP_HAS,    /* Reply values: whether the key is there */
    OP_DELETE, /* of a key, or of a group that was set aside */
    /* Only for queues. Those that change one reply with what to flush as their second value. */
    OP_TAKE,    /* values: a ticket, how many groups. Reply values: how many it has */
    OP_LEASED,  /* values: a ticket; the key is the group before, or empty. Reply: its key, then its versions.
 Reply values: how much of the key is its name
                 */
    OP_SETTLE,  /* values: a ticket, a lease_outcome */
    OP_MARK,    /* values: a token. Reply values: the mark */
    OP_REWIND,  /* values: a mark */
    OP_RELEASE, /* values: a mark */
    OP_END,     /* values: whether no more puts come */
    OP_REQUEUE, /* of a group that was set aside */
    OP_STATS,   /* Reply: rlshm_queue_stats */
    OP_FLUSH, /* values: a time. Answers once all changes until then are durable or, with 0, once changes can
                 be */
};

static inline bool heap_op_is_query(uint32_t op) {
    return op == OP_GET || op == OP_KEYS || op == OP_HAS || op == OP_LEASED || op == OP_STATS ||
           op == OP_FLUSH || op == OP_RESERVE;
}

typedef enum { PUT_REPEAT, PUT_ADDED, PUT_AFTER_RESTART } put_outcome;
typedef enum { LEASE_FAILED, LEASE_ACKNOWLEDGED, LEASE_RETURNED } lease_outcome;

/* The payload of OP_OPEN for a queue, and its spec. Zero is an option that was not given. The request's third
 * value has the rlshm_queue_option bits of those that must be absent. */
typedef struct {
    uint64_t group_size, capacity, max_attempts;
    uint64_t lag_limit; /* one more than max_lag */
    uint64_t expire_ns, durable;
    char weights[RLSHM_MAX_NAME + 4];
    uint32_t repeats; /* an rlshm_repeats */
} queue_spec;
static_assert(sizeof(queue_spec) == 256, "queue_spec is part of the format");

#define MAX_GROUP_SIZE 4096
