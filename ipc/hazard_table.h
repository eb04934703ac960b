/* A client's hazard table, in which the client records what it holds: claimed rows, pinned versions, buffers
 * that it is filling. The supervisor reads the table before it reuses memory, and after the client's
 * death. */
#pragma once

#include "base/base.h"

#define HAZARD_SLOTS 4096
#define READ_TIMES 1024

/* The value is one word, so that a death never leaves it half written. The resource's kind defines its
 * meaning. */
typedef struct {
    _Atomic uint64_t resource_id; /* 0 while the slot is free */
    _Atomic uint64_t value;       /* 0 while nothing is held */
} hazard_slot;

typedef struct {
    _Atomic uint32_t used; /* no slot from this index on was ever taken */
    _Atomic uint32_t last; /* the slot that was taken last, which a brief pin has left free again */
    hazard_slot slots[HAZARD_SLOTS];
    /* When the client last read a segment without asking the supervisor, by the segment's id modulo the
     * count. It only guides the choice of what to spill. */
    _Atomic int64_t read_ns[READ_TIMES];
} hazard_table;

/* Takes a free slot for a resource. The slot's value is 0 until the caller stores one. */
rlshm_result hazard_slot_take(hazard_table *hazards, uint64_t resource_id, hazard_slot **out);
void hazard_slot_release(hazard_slot *hazard);
void hazard_slot_release_at(hazard_slot **hazard);

bool hazard_table_has(const hazard_table *hazards, uint64_t resource_id, uint64_t value);
/* The next value recorded for a resource, or 0 after the last. `*cursor` starts at 0. */
uint64_t hazard_table_next(const hazard_table *hazards, uint64_t resource_id, size_t *cursor);

/* A ticket decides the race between a caller that gives up on a disk task and the supervisor that lets the
 * task take effect. It is a hazard slot with TICKET_HAZARD in place of a resource's id. Its value is the
 * request's token with the lowest bit set, until the supervisor claims the ticket by clearing that bit. */
#define TICKET_HAZARD (UINT64_MAX - 2)

void ticket_issue(hazard_slot *ticket, uint64_t token);
/* For the client. False if the supervisor has claimed the ticket. */
bool ticket_withdraw(hazard_slot *ticket, uint64_t token);
/* For the supervisor. False if the client has withdrawn the ticket. Claiming twice succeeds. */
bool ticket_claim(hazard_table *hazards, uint64_t token);
