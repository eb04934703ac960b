#include "supervisor/kind_registry.h"

#include "base/error.h"
#include "disk/verify.h"
#include "ipc/address.h"

static const resource_kind *kinds[MAX_KINDS], *parts[MAX_KINDS], *journaled;

const resource_kind *kind_numbered(uint64_t number) {
    return number < MAX_KINDS ? kinds[number] : NULL;
}

const resource_kind *kind_of_part(const resource_kind *whole) {
    return parts[whole->number];
}

const resource_kind *kind_with_journals(void) {
    return journaled;
}

const request_handler *kind_find_handler(const resource_kind *kind, uint32_t op) {
    for (const request_handler *each = kind->handlers; each->rule.op; each++)
        if (each->rule.op == op)
            return each;
    return NULL;
}

rlshm_result kind_plan_load(const manifest_entry *entry, image **out) {
    const resource_kind *kind = kind_numbered(entry->head.kind);
    if (!kind || !kind->load || entry->head.spec_bytes > MAX_PAYLOAD)
        return fail(RLSHM_E_CORRUPT, "it is of a kind that this rlshm does not know");
    TRY(resource_name_check("stored", entry->head.name));
    return kind->load(entry, out);
}

/* Makes `rlshm verify` refuse each entry that a restore would. */
static rlshm_result check_entry(const manifest_entry *entry) {
    AUTO_FREE image *planned = NULL;
    return kind_plan_load(entry, &planned);
}

void supervisor_register_kind(const resource_kind *kind) {
    ASSERT(kind->number > 0 && kind->number < MAX_KINDS && !kinds[kind->number]);
    ASSERT(kind->name && kind->handlers && !kind->snapshot == !kind->load);
    kinds[kind->number] = kind;
    if (kind->part_of) {
        ASSERT(kind->part_of < MAX_KINDS && !parts[kind->part_of]);
        parts[kind->part_of] = kind;
    }
    if (kind->replay_journal) {
        ASSERT(!journaled);
        journaled = kind;
    }
    verify_entry_hook = check_entry;
}
