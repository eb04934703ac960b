#pragma once

#include "disk/journal.h"
#include "ipc/owner.h"

extern const owner weights_owner, store_owner, queue_owner;

/* Writes chunks for the queue of a journal. The entry's spec and chunks are from malloc(), also after a
 * failure. */
rlshm_result queue_revive(journal_reader *reader, const directory *into, manifest_entry *out);
