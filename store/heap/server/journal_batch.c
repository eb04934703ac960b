#include "store/heap/server/journal_batch.h"

#include <search.h>

#include "store/heap/spilled.h"

/* The least that one batch adds to a compacted file. Clients wait for a batch, so this bounds their pause. */
#define SLICE_BYTES (4 * MIB)
/* Finding an entry on the loop costs about as much as writing this many bytes. */
#define ENTRY_COST_BYTES KIB

typedef struct {
    bool with_object;
    char key[];
} change;

typedef struct batch_record {
    entry *entry;     /* a copy, which is not live if it is to be erased */
    const char *data; /* its object, unless that is on disk or not wanted */
    batch_targets targets;
} batch_record;

static int compare_changes(const void *a, const void *b) {
    return strcmp(((const change *)a)->key, ((const change *)b)->key);
}

static uint64_t bytes_in_file(const entry *changed, bool with_object) {
    return changed->size + 2 * sizeof(record_head) + (with_object ? slab_ref_bytes(changed->object) : 0);
}

bool changes_add(journal_changes *changes, const entry *changed, bool with_object) {
    AUTO_FREE change *made = malloc(sizeof *made + strlen(changed->key) + 1);
    if (!made)
        return false;
    made->with_object = with_object;
    memcpy(made->key, changed->key, strlen(changed->key) + 1);
    change **kept = tsearch(made, &changes->keys, compare_changes);
    if (!kept)
        return false;
    (*kept)->with_object |= with_object;
    if (with_object || *kept == made)
        changes->bytes += bytes_in_file(changed, with_object);
    if (*kept == made) {
        changes->count++;
        made = NULL;
    }
    return true;
}

void changes_clear(journal_changes *changes) {
    tdestroy(changes->keys, free);
    *changes = (journal_changes){0};
}

void batch_begin(journal_batch *batch, heap *heap) {
    *batch = (journal_batch){0};
    hold_begin(heap, &batch->hold);
}

void batch_release(journal_batch *batch) {
    while (batch->count > 0)
        free(batch->records[--batch->count].entry);
    free(TAKE(batch->records));
    hold_release(&batch->hold);
}

static rlshm_result add_record(journal_batch *batch, size_t size, batch_targets targets, batch_record **out) {
    if ((batch->count & (batch->count - 1)) == 0) {
        batch_record *grown = realloc(batch->records, MAX(2 * batch->count, 1) * sizeof *grown);
        if (!grown)
            return fail_memory();
        batch->records = grown;
    }
    *out = &batch->records[batch->count];
    **out = (batch_record){.entry = calloc(1, size), .targets = targets};
    if (!(*out)->entry)
        return fail_memory();
    (*out)->entry->size = (uint16_t)size;
    batch->count++;
    return RLSHM_OK;
}

static rlshm_result add_erasure(journal_batch *batch, const char *key, batch_targets targets) {
    batch_record *added;
    TRY(add_record(batch, entry_size(key, 0), targets, &added));
    memcpy(added->entry->key, key, strlen(key) + 1);
    return RLSHM_OK;
}

static rlshm_result add_entry(journal_batch *batch, const entry *live, bool with_object,
                              batch_targets targets) {
    batch_record *added;
    TRY(add_record(batch, live->size, targets, &added));
    memcpy(added->entry, live, live->size);
    slab *slab = with_object ? slab_find(batch->hold.heap, live->object.slab_id) : NULL;
    if (!slab || slab_ref_offset(live->object) + slab_ref_bytes(live->object) > slab->used) {
        added->entry->object = (slab_ref){0};
        return RLSHM_OK;
    }
    added->data = slab->segment ? slab->segment->segment.base + slab_ref_offset(live->object) : NULL;
    return hold_slab(&batch->hold, slab);
}

typedef struct {
    journal_batch *batch;
    const char *compacted_key;
    rlshm_result result;
} collection;

static void collect_entry(void *context, entry *live) {
    collection *self = context;
    if (self->result == RLSHM_OK)
        self->result = add_entry(self->batch, live, true, TO_JOURNAL);
}

rlshm_result batch_add_heap(journal_batch *batch) {
    collection self = {.batch = batch};
    index_each(batch->hold.heap, collect_entry, &self);
    return self.result;
}

static void collect_change(const void *node, VISIT visit, void *context) {
    collection *self = context;
    const change *each = *(change *const *)node;
    if ((visit != postorder && visit != leaf) || self->result != RLSHM_OK)
        return;
    const entry *live = index_find(self->batch->hold.heap, each->key);
    batch_targets targets = TO_JOURNAL | (strcmp(each->key, self->compacted_key) <= 0 ? TO_COMPACTED : 0);
    self->result = live ? add_entry(self->batch, live, each->with_object, targets)
                        : add_erasure(self->batch, each->key, targets);
}

rlshm_result batch_add_changes(journal_batch *batch, const journal_changes *changes,
                               const char *compacted_key) {
    collection self = {.batch = batch, .compacted_key = compacted_key};
    twalk_r(changes->keys, collect_change, &self);
    return self.result;
}

rlshm_result batch_add_slice(journal_batch *batch, const journal_changes *changes,
                             char compacted_key[MAX_ENTRY_KEY + 1], bool *is_last) {
    uint64_t wanted = SLICE_BYTES + 2 * (changes->bytes + changes->count * ENTRY_COST_BYTES);
    const entry *next = index_after(batch->hold.heap, compacted_key, false);
    for (uint64_t bytes = 0; next && bytes < wanted; next = index_after(batch->hold.heap, next->key, false)) {
        TRY(add_entry(batch, next, true, TO_COMPACTED));
        bytes += bytes_in_file(next, true) + ENTRY_COST_BYTES;
        memcpy(compacted_key, next->key, strlen(next->key) + 1);
    }
    *is_last = !next;
    return RLSHM_OK;
}

static rlshm_result write_record(const journal_batch *batch, const batch_record *each,
                                 journal_writer *writer) {
    const entry *entry = each->entry;
    location object = location_of(entry->object, 0);
    journal_record record = {.change = entry->is_live ? JOURNAL_SET : JOURNAL_ERASE,
                             .key = entry->key,
                             .value = (void *)entry_words(entry),
                             .value_bytes = entry->word_count * sizeof(uint64_t),
                             .object_bytes = object.bytes};
    char *to;
    TRY(journal_add(writer, &record, &to));
    if (each->data)
        memcpy(to, each->data, object.bytes);
    return each->data || !object.bytes ? RLSHM_OK : spilled_read(&batch->hold.heap->directory, &object, to);
}

rlshm_result batch_write(const journal_batch *batch, batch_targets target, journal_writer *writer) {
    for (size_t i = 0; i < batch->count; i++)
        if (batch->records[i].targets & target)
            TRY(write_record(batch, &batch->records[i], writer));
    return RLSHM_OK;
}
