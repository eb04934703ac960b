/* Weights as they lie in shared memory: a control segment, and a buffer for each version in use.
 *
 * A publisher notes a ticket in its ledger, is granted a buffer for it, fills it and commits it. The
 * grant lasts as long as the note, so giving up and dying need no message. A reader notes `newest` in
 * its ledger, fences, and checks that it is still the newest. The supervisor changes `newest`, fences,
 * and reads the ledgers before it grants a buffer again. So either the reader sees the change and tries
 * again, or the supervisor sees the pin.
 */
#pragma once

#include "ipc/protocol.h"

#define MAX_SLOTS 256 /* slot 0 is the control segment */

typedef struct {
    segment_header header;
    _Atomic uint64_t newest;       /* a version and its slot; 0 before the first. The supervisor writes it */
    _Atomic uint64_t slot_changes; /* grows with each change to `segment_ids` */
    event published;               /* also for such a change */
    _Alignas(CACHE_LINE) event adopted;
    _Atomic uint64_t segment_ids[MAX_SLOTS];  /* 0 for an empty slot. The supervisor writes them */
    _Atomic uint64_t adopted_by[MAX_CLIENTS]; /* by client slot: the latest version that it took */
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
    OP_GRANT = OP_KIND, /* values: a ticket, bytes. Reply values: the slot, its segment's id */
    OP_COMMIT,          /* values: the ticket. Reply values: the version */
};
