/* Where a client notes what it holds: claimed rows, pinned versions, buffers it is filling. The
 * supervisor reads it before it reuses memory, and after the client's death. */
#pragma once

#include "base/base.h"

#define HAZARD_SLOTS 4096

/* The value is one word, so that no death leaves half of it. Its meaning is up to the resource's kind. */
typedef struct {
    _Atomic uint64_t resource_id; /* 0 while the note is free */
    _Atomic uint64_t value;       /* 0 while nothing is held */
} hazard_slot;

typedef struct {
    _Atomic uint32_t used; /* no note from here on was ever taken */
    hazard_slot slots[HAZARD_SLOTS];
} hazard_table;

rlshm_result hazard_slot_take(hazard_table *hazards, uint64_t resource_id, hazard_slot **out);
void hazard_slot_release(hazard_slot *hazard);
void hazard_slot_release_at(hazard_slot **hazard);

bool hazard_table_has(const hazard_table *hazards, uint64_t resource_id, uint64_t value);
/* The next value noted for a resource, or 0 after the last. `*cursor` starts at 0. */
uint64_t hazard_table_next(const hazard_table *hazards, uint64_t resource_id, size_t *cursor);

/* A ticket for work on the disk is a note under this in place of a resource's id. Its value is the request's
 * token with the lowest bit set, until the supervisor claims the ticket by clearing that bit. */
#define TICKET_HAZARD (UINT64_MAX - 2)

void ticket_issue(hazard_slot *ticket, uint64_t token);
/* False if the supervisor has claimed it. */
bool ticket_withdraw(hazard_slot *ticket, uint64_t token);
/* False if it has been withdrawn. One that is claimed already can be claimed again. */
bool ticket_claim(hazard_table *hazards, uint64_t token);
