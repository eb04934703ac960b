#include "ipc/hazard_table.h"

#include "base/error.h"

static bool try_take(hazard_table *hazards, uint32_t index, uint64_t resource_id) {
    hazard_slot *candidate = &hazards->slots[index];
    uint64_t unused = 0;
    if (atomic_load(&candidate->resource_id) ||
        !atomic_compare_exchange_strong(&candidate->resource_id, &unused, resource_id))
        return false;
    uint32_t used = atomic_load(&hazards->used);
    while (used <= index && !atomic_compare_exchange_weak(&hazards->used, &used, index + 1))
        continue;
    atomic_store_explicit(&hazards->last, index, memory_order_relaxed);
    return true;
}

rlshm_result hazard_slot_take(hazard_table *hazards, uint64_t resource_id, hazard_slot **out) {
    uint32_t index = atomic_load_explicit(&hazards->last, memory_order_relaxed) % HAZARD_SLOTS;
    for (uint32_t next = 0; next <= HAZARD_SLOTS; index = next++)
        if (try_take(hazards, index, resource_id)) {
            *out = &hazards->slots[index];
            return RLSHM_OK;
        }
    return fail(RLSHM_E_NO_SPACE, "this attachment already has %d writers and views: close some",
                HAZARD_SLOTS);
}

void hazard_slot_release(hazard_slot *hazard) {
    if (!hazard)
        return;
    atomic_store(&hazard->value, 0);
    atomic_store(&hazard->resource_id, 0);
}

void hazard_slot_release_at(hazard_slot **hazard) {
    hazard_slot_release(*hazard);
}

uint64_t hazard_table_next(const hazard_table *hazards, uint64_t resource_id, size_t *cursor) {
    size_t used = atomic_load(&hazards->used);
    while (*cursor < MIN(used, HAZARD_SLOTS)) {
        const hazard_slot *each = &hazards->slots[(*cursor)++];
        uint64_t value = atomic_load(&each->resource_id) == resource_id ? atomic_load(&each->value) : 0;
        if (value)
            return value;
    }
    return 0;
}

bool hazard_table_has(const hazard_table *hazards, uint64_t resource_id, uint64_t value) {
    uint64_t found;
    for (size_t at = 0; (found = hazard_table_next(hazards, resource_id, &at));)
        if (found == value)
            return true;
    return false;
}

void ticket_issue(hazard_slot *ticket, uint64_t token) {
    atomic_store(&ticket->value, token | 1);
}

bool ticket_withdraw(hazard_slot *ticket, uint64_t token) {
    uint64_t found = token | 1;
    return atomic_compare_exchange_strong(&ticket->value, &found, 0) || found != (token & ~(uint64_t)1);
}

bool ticket_claim(hazard_table *hazards, uint64_t token) {
    uint64_t claimed = token & ~(uint64_t)1;
    for (hazard_slot *each = hazards->slots; each < hazards->slots + HAZARD_SLOTS; each++) {
        uint64_t found = token | 1;
        if (atomic_load(&each->resource_id) == TICKET_HAZARD &&
            (atomic_compare_exchange_strong(&each->value, &found, claimed) || found == claimed))
            return true;
    }
    return false;
}
