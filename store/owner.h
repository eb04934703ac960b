#pragma once

#include "disk/journal.h"
#include "ipc/owner.h"

extern const owner weights_owner, store_owner, queue_owner;

/* Writes chunks for the queue of a journal. If the reader starts in the middle, `base` is a checkpoint's copy
 * of what came before, in `base_directory`. The entry's spec and chunks are from malloc(), also after a
 * failure. */
rlshm_result queue_revive(journal_reader *reader, const manifest_entry *base, const directory *base_directory,
                          const directory *into, manifest_entry *out);
