/* The messages about a job's keyed store, beyond those of every heap. */
#pragma once

#include "base/error.h"
#include "store/heap/protocol.h"

#define KIND_STORE 4

enum {
    OP_HAS = OP_HEAP_KIND, /* -> store_has_reply */
    OP_LOOKUP,             /* -> store_lookup_reply, with the store as the subject */
};

static inline rlshm_result fail_absent(void) {
    return fail(RLSHM_E_NOT_FOUND, "nothing is stored under it");
}

typedef struct {
    heap_put_request put;
    uint64_t keeps_older; /* an object that has the key already is not replaced */
} store_put_request;

typedef struct {
    uint64_t was_stored;
} store_put_reply;

typedef struct {
    uint64_t waits; /* wait for the key to be put, rather than fail */
} store_get_request;

typedef struct {
    uint64_t has_key;
} store_has_reply;

typedef struct {
    uint64_t segment_id; /* of the lookup table (store/heap/lookup.h), or 0 */
    uint64_t is_coming;  /* there is none yet, but it is worth asking again */
} store_lookup_reply;
