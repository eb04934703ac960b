/* A heap's journal, with group commit: all that changes while one batch is being written is the next.
 *
 * After a restart or a failure, or once most of the file is outdated, the batch is the whole heap, in a new
 * file. So nothing here need outlive the supervisor.
 */
#include <search.h>

#include "disk/journal.h"
#include "store/heap.h"
#include "store/spilled.h"

/* A file is replaced when it has twice what a new one would, and this much more. */
#define SLACK_BYTES (32 * MIB)

typedef struct {
    bool with_object;
    char key[];
} change;

typedef struct {
    entry *entry;     /* a copy, which is not live if it is to be erased */
    const char *data; /* its object, unless that is on disk or not wanted */
} item;

struct journal {
    task task;
    heap *heap; /* NULL once it is stopped */
    directory directory;
    journal_writer writer;
    pthread_mutex_t naming; /* no file gets its name once it is stopped */
    char name[RLSHM_MAX_NAME + 1];
    queue_spec spec;

    void *changes; /* a search tree */
    size_t change_count;
    bool must_rewrite, is_busy;
    int64_t durable_ns, failed_ns; /* the cuts of the last batches that ended so */

    /* The batch under way. */
    int64_t cut_ns;
    bool is_whole;
    hold hold;
    item *items;
    size_t count;
    rlshm_result result;
    char error[ERROR_BYTES];
    rlshm_result failure;
    char failure_text[ERROR_BYTES];
};

static int compare_changes(const void *a, const void *b) {
    return strcmp(((const change *)a)->key, ((const change *)b)->key);
}

void journal_note(journal *journal, const char *key, bool with_object) {
    change *made = malloc(sizeof *made + strlen(key) + 1);
    if (made) {
        made->with_object = with_object;
        memcpy(made->key, key, strlen(key) + 1);
    }
    change **kept = made ? tsearch(made, &journal->changes, compare_changes) : NULL;
    if (kept)
        (*kept)->with_object |= with_object;
    else
        journal->must_rewrite = true;
    if (kept && *kept == made)
        journal->change_count++;
    else
        free(made);
}

static rlshm_result add_item(journal *journal, size_t size, item **out) {
    *out = &journal->items[journal->count];
    (*out)->entry = calloc(1, size);
    if (!(*out)->entry)
        return fail_memory();
    (*out)->entry->size = (uint16_t)size;
    journal->count++;
    return RLSHM_OK;
}

static rlshm_result add_erasure(journal *journal, const char *key) {
    item *added;
    TRY(add_item(journal, entry_size(key, 0), &added));
    memcpy(added->entry->key, key, strlen(key) + 1);
    return RLSHM_OK;
}

static rlshm_result add_entry(journal *journal, const entry *live, bool with_object) {
    item *added;
    TRY(add_item(journal, live->size, &added));
    memcpy(added->entry, live, live->size);
    slab *slab = with_object ? slab_find(journal->heap, live->place.slab_id) : NULL;
    if (!slab || place_offset(live->place) + place_bytes(live->place) > slab->used) {
        added->entry->place = (place){0};
        return RLSHM_OK;
    }
    added->data = slab->segment ? slab->segment->segment.base + place_offset(live->place) : NULL;
    return hold_slab(&journal->hold, slab);
}

static void keep_result(journal *journal, rlshm_result result) {
    journal->result = result;
    if (result != RLSHM_OK)
        snprintf(journal->error, sizeof journal->error, "%s", rlshm_last_error());
}

static void cut_entry(void *context, entry *live) {
    journal *journal = context;
    if (journal->result == RLSHM_OK)
        keep_result(journal, add_entry(journal, live, true));
}

static void cut_change(const void *node, VISIT visit, void *context) {
    journal *journal = context;
    const change *each = *(change *const *)node;
    if ((visit != postorder && visit != leaf) || journal->result != RLSHM_OK)
        return;
    const entry *live = index_find(journal->heap, each->key);
    keep_result(journal,
                live ? add_entry(journal, live, each->with_object) : add_erasure(journal, each->key));
}

static rlshm_result write_item(journal *journal, const item *item) {
    const entry *entry = item->entry;
    location object = {entry->place.slab_id, place_offset(entry->place), place_bytes(entry->place)};
    journal_record record = {entry->is_live ? JOURNAL_SET : JOURNAL_ERASE, entry->key,
                             (void *)entry_words(entry), entry->word_count * sizeof(uint64_t), object.bytes};
    char *to;
    TRY(journal_add(&journal->writer, &record, &to));
    if (item->data)
        memcpy(to, item->data, object.bytes);
    return item->data || !object.bytes ? RLSHM_OK : spilled_read(&journal->hold.heap->directory, &object, to);
}

static rlshm_result write_batch(journal *journal) {
    if (journal->is_whole) {
        journal_writer_close(&journal->writer);
        TRY(journal_begin(&journal->directory, journal->name, &journal->writer));
        TRY(journal_add(&journal->writer,
                        &(journal_record){JOURNAL_START, journal->name, &journal->spec, sizeof journal->spec},
                        &(char *){NULL}));
    }
    for (size_t i = 0; i < journal->count; i++)
        TRY(write_item(journal, &journal->items[i]));
    TRY(journal_commit(&journal->writer));
    if (!journal->is_whole)
        return RLSHM_OK;
    pthread_mutex_lock(&journal->naming);
    rlshm_result result = journal->heap ? journal_install(&journal->writer, journal->name) : RLSHM_OK;
    pthread_mutex_unlock(&journal->naming);
    return result == RLSHM_OK ? directory_sync(&journal->directory) : result;
}

static void run(task *task) {
    keep_result((journal *)task, write_batch((journal *)task));
}

static void journal_free(journal *journal) {
    journal_writer_close(&journal->writer);
    directory_close(&journal->directory);
    tdestroy(journal->changes, free);
    free(journal);
}

/* A failed sync is never tried again on the same file: the kernel reports the loss only once. */
static void end_batch(journal *journal) {
    while (journal->count > 0)
        free(journal->items[--journal->count].entry);
    free(TAKE(journal->items));
    hold_release(&journal->hold);
    journal->is_busy = false;
    journal->failure = journal->result;
    *(journal->result == RLSHM_OK ? &journal->durable_ns : &journal->failed_ns) = journal->cut_ns;
    if (journal->result != RLSHM_OK) {
        memcpy(journal->failure_text, journal->error, ERROR_BYTES);
        log_line("queue \"%s\": %s", journal->name, journal->error);
        journal_writer_close(&journal->writer);
        journal->must_rewrite = true;
    }
    clients_send_news();
}

static void done(task *task) {
    journal *self = (journal *)task;
    end_batch(self);
    if (!self->heap) {
        journal_free(self);
        return;
    }
    slabs_tend(self->heap);
    journal_kick(self);
}

static void begin_batch(journal *journal) {
    heap *heap = journal->heap;
    journal->is_whole =
        journal->must_rewrite ||
        journal->writer.committed > 2 * (heap->live_bytes + 2 * heap->entry_bytes) + SLACK_BYTES;
    journal->cut_ns = clock_ns();
    journal->is_busy = true;
    journal->must_rewrite = false;
    hold_begin(heap, &journal->hold);
    journal->items = calloc((journal->is_whole ? heap->entries : journal->change_count) + 1, sizeof(item));
    keep_result(journal, journal->items ? RLSHM_OK : fail_memory());
    if (journal->is_whole)
        index_each(heap, cut_entry, journal);
    else
        twalk_r(journal->changes, cut_change, journal);
    tdestroy(TAKE(journal->changes), free);
    journal->change_count = 0;
    if (journal->result == RLSHM_OK) {
        rlshm_result started = task_start(&journal->task);
        if (started == RLSHM_OK)
            return;
        keep_result(journal, started);
    }
    end_batch(journal);
}

/* After a failure, only somebody who waits makes it try again. */
void journal_kick(journal *journal) {
    if (!journal->is_busy && journal->failure == RLSHM_OK && (journal->changes || journal->must_rewrite))
        begin_batch(journal);
}

rlshm_result journal_flush(journal *journal, int64_t until_ns) {
    bool is_clean = !journal->is_busy && !journal->changes && !journal->must_rewrite;
    if (is_clean || journal->durable_ns >= until_ns)
        return RLSHM_OK;
    if (!journal->is_busy && journal->failed_ns < until_ns)
        begin_batch(journal);
    if (journal->failure != RLSHM_OK && (!journal->is_busy || journal->failed_ns >= until_ns))
        return fail(journal->failure, "the change is made, but is not durable: %s", journal->failure_text);
    return fail(RESULT_AGAIN, "the journal of queue \"%s\" to reach the disk", journal->name);
}

rlshm_result journal_start(heap *heap) {
    AUTO_FREE journal *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    TRY(owned_job_directory(heap->thing, &made->directory));
    made->task = (task){run, done};
    made->heap = heap;
    made->writer = JOURNAL_WRITER_NONE;
    pthread_mutex_init(&made->naming, NULL);
    memcpy(made->name, heap->thing->record->name, sizeof made->name);
    memcpy(&made->spec, heap->thing->record->spec, sizeof made->spec);
    made->must_rewrite = true;
    journal_kick(heap->journal = TAKE(made));
    return RLSHM_OK;
}

void journal_stop(heap *heap) {
    journal *journal = TAKE(heap->journal);
    if (!journal)
        return;
    pthread_mutex_lock(&journal->naming);
    journal->heap = NULL;
    pthread_mutex_unlock(&journal->naming);
    if (!journal->is_busy)
        journal_free(journal);
}
