/* Where a client notes what it holds: claimed rows, pinned versions, buffers it is filling. The
 * supervisor reads it before it reuses memory, and after the client's death. */
#pragma once

#include "shm/base.h"

#define LEDGER_NOTES 4096

/* The value is one word, so that no death leaves half of it. Its meaning is up to the thing's kind. */
typedef struct {
    _Atomic uint64_t thing_id; /* 0 while the note is free */
    _Atomic uint64_t value;    /* 0 while nothing is held */
} note;

typedef struct {
    _Atomic uint32_t used; /* no note from here on was ever taken */
    note notes[LEDGER_NOTES];
} ledger;

rlshm_result ledger_take(ledger *ledger, uint64_t thing_id, note **out);
void note_release(note *note);
void note_release_at(note **note);

bool ledger_has(const ledger *ledger, uint64_t thing_id, uint64_t value);
/* The next value noted for a thing, or 0 after the last. `*cursor` starts at 0. */
uint64_t ledger_next(const ledger *ledger, uint64_t thing_id, size_t *cursor);

/* A ticket for work on the disk is a note under this in place of a thing's id. Its value is the request's
 * token with the lowest bit set, until the supervisor claims the ticket by clearing that bit. */
#define TICKET_NOTE (UINT64_MAX - 2)

void ticket_issue(note *ticket, uint64_t token);
/* False if the supervisor has claimed it. */
bool ticket_withdraw(note *ticket, uint64_t token);
/* False if it has been withdrawn. One that is claimed already can be claimed again. */
bool ticket_claim(ledger *ledger, uint64_t token);
