/* The records of one journal batch. The loop copies entries into a batch, and a thread then writes it. */
#pragma once

#include "disk/journal.h"
#include "store/heap/server/heap.h"

/* While a journal is compacted, it has a second file that is to replace it. */
typedef enum { TO_JOURNAL = 1, TO_COMPACTED = 2 } batch_targets;

typedef struct {
    slab_hold hold;
    struct batch_record *records;
    size_t count;
} journal_batch;

/* The keys whose entries have changed since the last batch began. */
typedef struct {
    void *keys; /* a search tree */
    size_t count;
    uint64_t bytes; /* an upper bound on their space in a file */
} journal_changes;

/* False if there was no memory for it. */
bool changes_add(journal_changes *changes, const entry *changed, bool with_object);
void changes_clear(journal_changes *changes);

/* Call batch_release() after this, whatever the other functions give. */
void batch_begin(journal_batch *batch, heap *heap);
void batch_release(journal_batch *batch);
rlshm_result batch_add_heap(journal_batch *batch);
/* The changes of keys up to `compacted_key` also go to the compacted file. "" is below all keys. */
rlshm_result batch_add_changes(journal_batch *batch, const journal_changes *changes,
                               const char *compacted_key);
/* Adds the entries after `compacted_key` for the compacted file, and advances that key. The slice is a good
 * deal larger than `changes`, so that a compaction overtakes any writer. */
rlshm_result batch_add_slice(journal_batch *batch, const journal_changes *changes,
                             char compacted_key[MAX_ENTRY_KEY + 1], bool *is_last);

/* Adds the records for one target to its file, and does not commit them. */
rlshm_result batch_write(const journal_batch *batch, batch_targets target, journal_writer *writer);
