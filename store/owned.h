/* What the files of the weights' owner side share. */
#pragma once

#include "ipc/owner.h"
#include "store/versions.h"

/* A buffer's notes in the catalogue. The newest version is the highest there, and its buffer is never
 * granted, so a commit is the one store of NOTE_VERSION. */
enum { NOTE_VERSION, NOTE_CLIENT, NOTE_TICKET, NOTE_BYTES };

/* Never hugetlb: a write through a view would need a page from the pool, or end in SIGBUS. */
static inline segment_spec weights_spec(uint64_t bytes) {
    return (segment_spec){.bytes = bytes, .backing = BACKING_MEMORY};
}

/* As `newest` in the control segment. */
uint64_t newest_recorded(const owned_thing *weights);

rlshm_result weights_snapshot(owned_thing *weights, const manifest_entry *base, snapshot **out);
rlshm_result weights_load(const manifest_entry *entry, image **out);
