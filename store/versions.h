/* Weights as they lie in shared memory: a control segment, and a buffer for each version in use.
 *
 * A publisher notes a ticket in its ledger, is granted a buffer for it, fills it and commits it. The
 * grant lasts as long as the note, so giving up and dying need no message. A reader notes `newest` in
 * its ledger, fences, and checks that it is still the newest. The supervisor changes `newest`, fences,
 * and reads the ledgers before it grants a buffer again. So either the reader sees the change and tries
 * again, or the supervisor sees the pin.
 *
 * For weights on a GPU, a buffer has only the object's tree, and stands for GPU memory that has its arrays.
 * A replica is such a buffer on another GPU. A pin on a version covers its replicas. If `newest` names
 * slot 0, that version was in legacy memory and is lost.
 */
#pragma once

#include "gpu/plugin.h"
#include "ipc/protocol.h"

/* The payload of OP_OPEN, and the spec. Weights in host memory have none. */
typedef struct {
    gpu_uuid gpu;
    uint64_t legacy_ipc;
} weights_options;
static_assert(sizeof(weights_options) == 24, "weights_options is part of the format");

/* A shared tree is weights whose one version is written in place. This is its payload and its spec. */
typedef struct {
    weights_options place;
    uint64_t count;
    uint64_t backing; /* 0 if it was not given */
} shared_options;
static_assert(sizeof(shared_options) == 40, "shared_options is part of the format");

#define MAX_SLOTS 256 /* slot 0 is the control segment */

typedef struct {
    segment_header header;
    shared_options options;  /* zero for the host. The supervisor writes them before the first version */
    _Atomic uint64_t newest; /* a version and its slot; 0 before the first. The supervisor writes it */
    _Atomic uint64_t slot_changes; /* grows with each change to `segment_ids` */
    event published;               /* also for such a change */
    _Alignas(CACHE_LINE) event adopted;
    _Atomic uint64_t segment_ids[MAX_SLOTS];  /* 0 for an empty slot. The supervisor writes them */
    _Atomic uint64_t adopted_by[MAX_CLIENTS]; /* by client slot: the latest version that it took */
    /* By client slot too, and read by that client alone: the latest version that it pulled or bound, and the
     * latest that it published. The supervisor clears all three when the client leaves. */
    _Atomic uint64_t loaded_by[MAX_CLIENTS], published_by[MAX_CLIENTS];
} weights_shared;

static inline uint64_t newest_of(uint64_t version, uint32_t slot) {
    return version * MAX_SLOTS + slot;
}

static inline uint64_t newest_version(uint64_t newest) {
    return newest / MAX_SLOTS;
}

static inline uint32_t newest_slot(uint64_t newest) {
    return newest % MAX_SLOTS;
}

/* A ledger note is a value of `newest`, which is a pin, or has this bit and is a ticket. */
#define TICKET_BIT ((uint64_t)1 << 63)

/* A buffer is a segment header and then an object. */
#define OBJECT_OFFSET sizeof(segment_header)

enum {
    OP_GRANT = OP_KIND, /* values: a ticket, bytes, the bytes before the arrays, a version or 0. Reply values:
                           the slot, its segment's id */
    OP_COMMIT,  /* values: the ticket, the digest or 0, nothing, a version or 0. Reply values: the version */
    OP_JOIN,    /* values: another rank's ticket, its buffer's id, which this one has pinned by its slot */
    OP_DIGEST,  /* values: the id of a pinned buffer. Reply values: its digest, or 0 */
    OP_REPLICA, /* values: a pinned value of `newest`; payload: a gpu_uuid. Reply: as for OP_GRANT, of the
                   replica there or else the version's own buffer */
};
