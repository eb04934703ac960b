/* The layout of weights in shared memory, and their messages. There is a control segment, and a buffer for
 * each version in use.
 *
 * A publisher records a random ticket in its hazard table, is granted a buffer for that ticket, fills the
 * buffer and commits it. The grant lasts as long as the ticket is in the hazard table, so giving up and dying
 * need no message.
 *
 * A reader pins a version: it records `newest` in its hazard table, fences, and checks that `newest` is
 * unchanged. The supervisor changes `newest`, fences, and reads the hazard tables before it grants a buffer
 * again. So either the reader sees the change and tries again, or the supervisor sees the pin.
 *
 * An earlier version has no word to check, so its reader asks the supervisor where the version is, records
 * the answer, and asks again.
 *
 * For weights on a GPU, a buffer holds only the object's tree, and the arrays are in GPU memory that belongs
 * to the buffer. A replica is such a buffer on another GPU. A pin on a version covers its replicas. If
 * `newest` names slot 0, that version was in legacy CUDA IPC memory and is lost.
 */
#pragma once

#include "gpu/plugin.h"
#include "ipc/protocol.h"

#define KIND_WEIGHTS 2
#define WEIGHTS_KIND_NAME "weights"
#define KIND_SHARED 6
#define SHARED_KIND_NAME "shared tree"

/* The spec of weights on a GPU. Weights in host memory have none. */
typedef struct {
    gpu_uuid gpu;
    uint64_t legacy_ipc;
} weights_options;
static_assert(sizeof(weights_options) == 24, "weights_options is part of the format");

/* A shared tree is weights whose one version is written in place. This struct is a shared tree's spec, and
 * the request struct of OP_OPEN for both kinds. */
typedef struct {
    weights_options placement;
    uint64_t count;
    uint64_t backing; /* 0 if it was not given */
} shared_options;
static_assert(sizeof(shared_options) == 40, "shared_options is part of the format");

#define MAX_SLOTS 256 /* slot 0 is the control segment */

typedef struct {
    segment_header header;
    /* The resource's spec, which is zero for weights on the host. The supervisor writes it before the first
     * version. */
    shared_options options;
    _Atomic uint64_t newest;       /* see newest_of(); 0 before the first version. The supervisor writes it */
    _Atomic uint64_t slot_changes; /* grows with each change to `segment_ids` */
    event published;               /* signalled when `newest` or `segment_ids` changes */
    _Alignas(CACHE_LINE) event adopted;       /* signalled when a reader takes a version */
    _Atomic uint64_t segment_ids[MAX_SLOTS];  /* 0 for an empty slot. The supervisor writes them */
    _Atomic uint64_t adopted_by[MAX_CLIENTS]; /* by client slot: the latest version that the client took */
    /* Also by client slot, and read by that client alone: the latest version that it pulled or bound, and the
     * latest that it published. The supervisor clears a client's slot in all three arrays when it leaves. */
    _Atomic uint64_t loaded_by[MAX_CLIENTS], published_by[MAX_CLIENTS];
} weights_shared;

/* Packs a version and its buffer's slot into one word, so that both change in one store. */
static inline uint64_t newest_of(uint64_t version, uint32_t slot) {
    return version * MAX_SLOTS + slot;
}

static inline uint64_t newest_version(uint64_t newest) {
    return newest / MAX_SLOTS;
}

static inline uint32_t newest_slot(uint64_t newest) {
    return newest % MAX_SLOTS;
}

/* A hazard slot holds either a ticket, which has this bit, or a pin, which is a value of `newest`. */
#define TICKET_BIT ((uint64_t)1 << 63)
/* In a ticket: a GPU may write the buffer, even one in host memory. */
#define TICKET_BY_GPU ((uint64_t)1 << 62)

/* A buffer is a segment header and then an object. */
#define OBJECT_OFFSET sizeof(segment_header)

enum {
    OP_GRANT = OP_KIND, /* weights_grant_request -> weights_buffer_reply */
    OP_COMMIT,          /* weights_commit_request -> weights_commit_reply */
    OP_JOIN,            /* weights_join_request */
    OP_DIGEST,          /* weights_digest_request -> weights_digest_reply */
    OP_REPLICA,         /* weights_replica_request -> weights_buffer_reply */
    OP_FIND_VERSION,    /* weights_name_request, with a name or a version -> weights_find_reply */
    OP_KEEP,            /* weights_name_request -> weights_commit_reply */
    OP_STOP_KEEPING,    /* weights_name_request */
    OP_LIST_KEPT,       /* Reply payload: an rlshm_kept for each name */
};

typedef struct {
    uint64_t ticket;
    uint64_t bytes, head_bytes; /* of the whole buffer, and of its part before the arrays */
    uint64_t version;           /* 0 for the next */
    uint64_t scratch_bytes; /* more room, at the end of the buffer's segment, for the publishers' own use */
} weights_grant_request;

typedef struct {
    uint64_t slot, segment_id;
} weights_buffer_reply;

typedef struct {
    uint64_t ticket;
    uint64_t digest;  /* 0 for none */
    uint64_t version; /* 0 for the next */
} weights_commit_request;

typedef struct {
    uint64_t version;
} weights_commit_reply;

/* Checks that another rank's grant still stands. The sender has pinned the buffer by its slot. */
typedef struct {
    uint64_t ticket, segment_id;
} weights_join_request;

typedef struct {
    uint64_t segment_id; /* of a pinned buffer */
} weights_digest_request;

typedef struct {
    uint64_t digest; /* 0 if the version has none */
} weights_digest_reply;

/* The reply names the version's replica on `gpu` or, if there can be none, the version's own buffer. */
typedef struct {
    uint64_t pinned; /* a value of `newest` */
    gpu_uuid gpu;
} weights_replica_request;

typedef struct {
    rlshm_kept kept; /* a version of 0 is the one that has the name or, for OP_KEEP, the newest */
    uint64_t replaces;
} weights_name_request;

typedef struct {
    uint64_t pin; /* the version and its slot, as newest_of() packs them */
} weights_find_reply;
