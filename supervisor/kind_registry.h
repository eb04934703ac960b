/* The kinds of resource that were registered. The supervisor knows them only through this registry. */
#pragma once

#include "supervisor/kind.h"

/* NULL if no kind has that number. The number need not be in range. */
const resource_kind *kind_numbered(uint64_t number);

static inline const resource_kind *kind_of(const resource_record *record) {
    const resource_kind *kind = kind_numbered(record->kind);
    ASSERT(kind);
    return kind;
}

/* The kind of the part that a resource of this kind may have, or NULL. */
const resource_kind *kind_of_part(const resource_kind *whole);
/* The kind whose resources have journals, or NULL. */
const resource_kind *kind_with_journals(void);

/* NULL if the kind has no such operation. */
const request_handler *kind_find_handler(const resource_kind *kind, uint32_t op);
/* Checks a manifest's entry, and has the entry's kind plan the image. */
rlshm_result kind_plan_load(const manifest_entry *entry, image **out);
