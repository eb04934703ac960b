/* The owner side of a kind of thing, and what the supervisor offers it.
 *
 * An owner keeps its state in catalogue records, which outlive the supervisor and which no client can
 * write. What it reads from segments and ledgers may be anything. It never waits.
 */
#pragma once

#include <jansson.h>

#include "ipc/protocol.h"
#include "shm/segment.h"

/* A record exists from the store of its id, which comes last. Ids are never reused. */
typedef struct {
    _Atomic uint64_t id;
    uint64_t job_id;
    uint32_t kind;
    char name[RLSHM_MAX_NAME + 1];
    /* The kind's: its options and schema. Changed only while the thing has no segment. */
    _Atomic uint64_t spec_bytes;
    _Alignas(8) char spec[MAX_PAYLOAD];
} thing_record;

typedef struct {
    _Atomic uint64_t id;
    _Atomic uint64_t thing_id; /* 0 once retired */
    uint64_t job_id;
    uint64_t bytes, huge_bytes;
    uint32_t backing;
    uint32_t slot;             /* its place in the thing; the first segment has 0 */
    _Atomic uint64_t notes[3]; /* the kind's; they start at 0 */
} segment_record;

typedef struct owned_segment {
    segment_record *record;
    segment segment;
    struct owned_segment *next;
} owned_segment;

typedef struct owned_thing {
    thing_record *record;
    owned_segment *segments;
    bool settled; /* some client has opened it */
    bool growing; /* a segment is being made */
    bool refused; /* the last one could not be */
} owned_thing;

/* An attached client. */
typedef struct {
    uint64_t id;
    uint32_t slot;
    pid_t pid;
    bool read_only;
    const ledger *ledger;
} holder;

typedef struct {
    const holder *client;
    const message_head *head;
    const char *payload;
    message *reply;
} owner_call;

typedef struct {
    /* Answers OP_OPEN, both for a new thing (whose spec is empty) and an existing one. */
    rlshm_result (*create)(owned_thing *thing, const owner_call *call);
    /* Answers OP_KIND and above. May be NULL. */
    rlshm_result (*request)(owned_thing *thing, const owner_call *call);
    /* Lets go of what a dead client held. Returns how many repairs that took. Runs again if the
     * supervisor dies meanwhile. */
    uint64_t (*reap)(owned_thing *thing, const holder *client);
    /* Retires segments that have fallen out of use with no request or death to say so. May be NULL. */
    void (*tidy)(owned_thing *thing);
    /* Brings shared memory in line with the records, after a restart. May be NULL. */
    void (*recover)(owned_thing *thing);
    void (*describe)(owned_thing *thing, json_t *into);
} owner;

/* ---- Provided by the supervisor ---- */

owned_segment *owned_segment_at(const owned_thing *thing, uint32_t slot);

/* Adds a zeroed segment. Gives RESULT_AGAIN while that takes time; the client's repeat then finds the
 * segment there, or gets the failure from this call. `advice` ends a message about space. */
rlshm_result owned_grow(owned_thing *thing, const holder *client, uint32_t slot, const segment_spec *spec,
                        const char *advice);
/* Fails as owned_grow() would if the whole budget were free. */
rlshm_result owned_check_size(const segment_spec *spec, const char *advice);
/* Its memory counts until the last client has unmapped it. */
void owned_retire(owned_thing *thing, owned_segment *segment);

/* The next client of the thing's job that has not been reaped, or NULL. `*cursor` starts at 0. */
const holder *owned_next_holder(const owned_thing *thing, size_t *cursor);
