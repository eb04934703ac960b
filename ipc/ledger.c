#include "ipc/ledger.h"

#include "shm/error.h"

rlshm_result ledger_take(ledger *ledger, uint64_t thing_id, note **out) {
    for (uint32_t i = 0; i < LEDGER_NOTES; i++) {
        note *candidate = &ledger->notes[i];
        uint64_t nobody = 0;
        if (atomic_load(&candidate->thing_id) ||
            !atomic_compare_exchange_strong(&candidate->thing_id, &nobody, thing_id))
            continue;
        uint32_t used = atomic_load(&ledger->used);
        while (used <= i && !atomic_compare_exchange_weak(&ledger->used, &used, i + 1))
            continue;
        *out = candidate;
        return RLSHM_OK;
    }
    return fail(RLSHM_E_NO_SPACE, "this attachment already has %d writers and views: close some",
                LEDGER_NOTES);
}

void note_release(note *note) {
    if (!note)
        return;
    atomic_store(&note->value, 0);
    atomic_store(&note->thing_id, 0);
}

void note_release_at(note **note) {
    note_release(*note);
}

uint64_t ledger_next(const ledger *ledger, uint64_t thing_id, size_t *cursor) {
    size_t used = atomic_load(&ledger->used);
    while (*cursor < MIN(used, LEDGER_NOTES)) {
        const note *each = &ledger->notes[(*cursor)++];
        uint64_t value = atomic_load(&each->thing_id) == thing_id ? atomic_load(&each->value) : 0;
        if (value)
            return value;
    }
    return 0;
}

bool ledger_has(const ledger *ledger, uint64_t thing_id, uint64_t value) {
    uint64_t found;
    for (size_t at = 0; (found = ledger_next(ledger, thing_id, &at));)
        if (found == value)
            return true;
    return false;
}

void ticket_issue(note *ticket, uint64_t token) {
    atomic_store(&ticket->value, token | 1);
}

bool ticket_withdraw(note *ticket, uint64_t token) {
    uint64_t found = token | 1;
    return atomic_compare_exchange_strong(&ticket->value, &found, 0) || found != (token & ~(uint64_t)1);
}

bool ticket_claim(ledger *ledger, uint64_t token) {
    uint64_t claimed = token & ~(uint64_t)1;
    for (note *each = ledger->notes; each < ledger->notes + LEDGER_NOTES; each++) {
        uint64_t found = token | 1;
        if (atomic_load(&each->thing_id) == TICKET_NOTE &&
            (atomic_compare_exchange_strong(&each->value, &found, claimed) || found == claimed))
            return true;
    }
    return false;
}
