/* A heap's journal, with group commit: whatever changes while one batch is being written forms the next
 * batch.
 *
 * After a restart or a failure, or once most of the file is outdated, the batch is the whole heap, written to
 * a new file. So no state here needs to outlive the supervisor.
 *
 * A change is admitted only while the journal works and has room set aside for it, so a full disk refuses the
 * change before it is made. If its batch fails all the same, the client waits while new files are tried.
 */
#include <search.h>

#include "disk/journal.h"
#include "store/heap/server/heap.h"
#include "store/heap/spilled.h"

/* A file is replaced when it has twice the bytes that a new one would have, plus this many. */
#define SLACK_BYTES (32 * MIB)
/* Room is set aside this far beyond what is needed, where the disk has it. */
#define AHEAD_BYTES (2 * MIB)
/* The room that a change needs for its entries. A change with an object must leave this much more, so that a
 * queue on a full disk can still be drained. */
#define MARGIN_BYTES (64 * KIB)
/* For this long after a failure, requests get that failure, and the disk is not tried again. */
#define RETRY_NS (200 * MILLISECOND_NS)

/* A key whose entry has changed since the last batch began. */
typedef struct {
    bool with_object;
    char key[];
} change;

/* A record of the batch under way. */
typedef struct {
    entry *entry;     /* a copy, which is not live if it is to be erased */
    const char *data; /* its object, unless that is on disk or not wanted */
} item;

struct journal {
    task task;
    heap *heap;           /* NULL once the journal is stopped */
    struct journal *next; /* in `running` */
    directory directory;
    journal_writer writer;
    pthread_mutex_t install_lock; /* keeps a new file from being installed after journal_stop() */
    char name[RLSHM_MAX_NAME + 1];
    char spec[MAX_JOURNAL_SPEC];
    size_t spec_bytes;

    void *changes; /* a search tree */
    size_t change_count;
    uint64_t pending_bytes; /* an upper bound on the file space for `changes` and the batch under way */
    bool must_rewrite;      /* the next batch is the whole heap, in a new file */
    bool is_busy;           /* a batch is under way */
    int64_t durable_ns;     /* the `cut_ns` of the last batch that succeeded */
    int64_t failed_ns;      /* when the last failed batch ended */
    uint64_t compact_after; /* after a failed compaction: the file size at which to try again */
    /* The writer's state after the last batch. The loop reads these, since the thread may be using the
     * writer. */
    uint64_t file_id, committed, reserved;
    uint64_t wanted_end; /* the offset up to which a waiting change needs room set aside */

    /* The batch under way. */
    int64_t cut_ns;     /* it has every change made before this time */
    bool is_whole;      /* it is the whole heap */
    bool is_compaction; /* it only shrinks the file, so a failure leaves the old file in use */
    uint64_t batch_bytes, needed_end;
    slab_hold hold;
    item *items;
    size_t count;
    rlshm_result result;
    char error[ERROR_BYTES];
    bool lacks_room;      /* the batch is durable, but the room that was wanted is not there */
    rlshm_result failure; /* of the last batch that ended */
    char failure_text[ERROR_BYTES];
};

static journal *running; /* all that have not been stopped */

static int compare_changes(const void *a, const void *b) {
    return strcmp(((const change *)a)->key, ((const change *)b)->key);
}

static uint64_t bytes_in_file(const entry *changed, bool with_object) {
    return changed->size + 2 * sizeof(record_head) + (with_object ? slab_ref_bytes(changed->object) : 0);
}

void journal_add_change(journal *journal, const entry *changed, bool with_object) {
    const char *key = changed->key;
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
    if (with_object || (kept && *kept == made))
        journal->pending_bytes += bytes_in_file(changed, with_object);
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
    slab *slab = with_object ? slab_find(journal->heap, live->object.slab_id) : NULL;
    if (!slab || slab_ref_offset(live->object) + slab_ref_bytes(live->object) > slab->used) {
        added->entry->object = (slab_ref){0};
        return RLSHM_OK;
    }
    added->data = slab->segment ? slab->segment->segment.base + slab_ref_offset(live->object) : NULL;
    return hold_slab(&journal->hold, slab);
}

static void keep_result(journal *journal, rlshm_result result) {
    journal->result = result;
    if (result != RLSHM_OK)
        snprintf(journal->error, sizeof journal->error, "%s", rlshm_last_error());
}

static void collect_entry(void *context, entry *live) {
    journal *journal = context;
    if (journal->result == RLSHM_OK)
        keep_result(journal, add_entry(journal, live, true));
}

static void collect_change(const void *node, VISIT visit, void *context) {
    journal *journal = context;
    const change *each = *(change *const *)node;
    if ((visit != postorder && visit != leaf) || journal->result != RLSHM_OK)
        return;
    const entry *live = index_find(journal->heap, each->key);
    keep_result(journal,
                live ? add_entry(journal, live, each->with_object) : add_erasure(journal, each->key));
}

static rlshm_result write_item(journal *journal, journal_writer *writer, const item *item) {
    const entry *entry = item->entry;
    location object = {.slab_id = entry->object.slab_id,
                       .offset = slab_ref_offset(entry->object),
                       .bytes = slab_ref_bytes(entry->object)};
    journal_record record = {.change = entry->is_live ? JOURNAL_SET : JOURNAL_ERASE,
                             .key = entry->key,
                             .value = (void *)entry_words(entry),
                             .value_bytes = entry->word_count * sizeof(uint64_t),
                             .object_bytes = object.bytes};
    char *to;
    TRY(journal_add(writer, &record, &to));
    if (item->data)
        memcpy(to, item->data, object.bytes);
    return item->data || !object.bytes ? RLSHM_OK : spilled_read(&journal->hold.heap->directory, &object, to);
}

static rlshm_result write_items(journal *journal, journal_writer *writer) {
    for (size_t i = 0; i < journal->count; i++)
        TRY(write_item(journal, writer, &journal->items[i]));
    return journal_commit(writer);
}

static rlshm_result write_new_file(journal *journal) {
    AUTO(journal_writer_close) journal_writer fresh = JOURNAL_WRITER_NONE;
    TRY(journal_begin(&journal->directory, journal->name, journal->spec, journal->spec_bytes, &fresh));
    TRY(write_items(journal, &fresh));
    journal->is_compaction = false; /* from here on, the old file may have lost its name */
    pthread_mutex_lock(&journal->install_lock);
    rlshm_result result = journal->heap ? journal_install(&fresh) : RLSHM_OK;
    pthread_mutex_unlock(&journal->install_lock);
    TRY(result);
    journal_writer_close(&journal->writer);
    journal->writer = fresh;
    fresh = JOURNAL_WRITER_NONE;
    return RLSHM_OK;
}

static rlshm_result set_room_aside(journal *journal, uint64_t needed_end) {
    journal_writer *writer = &journal->writer;
    uint64_t ahead = AHEAD_BYTES + (journal->is_whole ? 0 : journal->batch_bytes);
    if (writer->reserved >= MAX(needed_end, writer->committed + ahead / 2) ||
        journal_reserve(writer, MAX(needed_end, writer->committed) + ahead) == RLSHM_OK ||
        journal_reserve(writer, needed_end) == RLSHM_OK)
        return RLSHM_OK;
    supervisor_make_disk_room(needed_end - writer->committed + ahead);
    return journal_reserve(writer, needed_end);
}

static rlshm_result journal_write_batch(journal *journal) {
    if (journal->is_whole)
        TRY(write_new_file(journal));
    else if (journal->count)
        TRY(write_items(journal, &journal->writer));
    rlshm_result result = set_room_aside(journal, journal->needed_end);
    journal->lacks_room = result != RLSHM_OK;
    return result;
}

static void journal_task_run(task *task) {
    journal *self = (journal *)task;
    keep_result(self, journal_write_batch(self));
    if (self->result == RLSHM_E_NO_SPACE && !self->lacks_room && !self->is_compaction)
        supervisor_make_disk_room(self->batch_bytes + AHEAD_BYTES);
}

static void journal_free(journal *journal) {
    journal_writer_close(&journal->writer);
    directory_close(&journal->directory);
    tdestroy(journal->changes, free);
    free(journal);
}

/* A failed sync is never tried again on the same file: the kernel reports the loss only once. */
static void journal_end_batch(journal *journal) {
    ASSERT(journal->is_busy);
    while (journal->count > 0)
        free(journal->items[--journal->count].entry);
    free(TAKE(journal->items));
    hold_release(&journal->hold);
    journal->is_busy = false;
    journal->pending_bytes -= MIN(journal->pending_bytes, journal->is_whole ? 0 : journal->batch_bytes);
    bool has_failed = journal->result != RLSHM_OK && !journal->is_compaction;
    if (has_failed && journal->result != journal->failure)
        log_line("queue \"%s\": %s", journal->name, journal->error);
    if (has_failed) {
        memcpy(journal->failure_text, journal->error, ERROR_BYTES);
        /* When an append to a working file fails, a new file is tried at once. */
        journal->failed_ns = journal->is_whole || journal->lacks_room ? clock_ns() : 0;
    }
    journal->failure = has_failed ? journal->result : RLSHM_OK;
    if (has_failed && !journal->lacks_room) {
        journal_writer_close(&journal->writer);
        journal->must_rewrite = true;
    } else {
        journal->durable_ns = journal->cut_ns;
        journal->file_id = journal->writer.length.file_id;
        journal->committed = journal->writer.committed;
        journal->reserved = journal->writer.reserved;
    }
    if (journal->is_whole)
        journal->compact_after = journal->is_compaction ? journal->committed + SLACK_BYTES : 0;
    clients_wake();
}

static void journal_task_done(task *task) {
    journal *self = (journal *)task;
    journal_end_batch(self);
    if (!self->heap) {
        journal_free(self);
        return;
    }
    slabs_reclaim(self->heap);
    journal_kick(self);
}

static bool is_outdated(const journal *journal) {
    const heap *heap = journal->heap;
    return journal->committed >
           MAX(2 * (heap->live_bytes + 2 * heap->entry_bytes) + SLACK_BYTES, journal->compact_after);
}

/* The directory may have been deleted or replaced since the last file was begun. */
static rlshm_result reopen_directory(journal *journal) {
    directory_close(&journal->directory);
    return resource_job_directory(journal->heap->resource, &journal->directory);
}

/* Collects a batch and starts its thread. A compaction starts only when no change is waiting, so nothing is
 * lost if it fails. */
static void journal_begin_batch(journal *journal) {
    ASSERT(!journal->is_busy);
    heap *heap = journal->heap;
    journal->is_compaction = !journal->must_rewrite && !journal->changes && is_outdated(journal);
    journal->is_whole = journal->must_rewrite || journal->is_compaction;
    journal->batch_bytes =
        journal->is_whole ? heap->live_bytes + 2 * heap->entry_bytes : journal->pending_bytes;
    journal->pending_bytes = journal->is_whole ? 0 : journal->pending_bytes;
    journal->needed_end = journal->is_whole ? 0 : journal->wanted_end;
    journal->wanted_end = 0;
    journal->cut_ns = clock_ns();
    journal->is_busy = true;
    journal->must_rewrite = journal->lacks_room = false;
    hold_begin(heap, &journal->hold);
    journal->items = calloc((journal->is_whole ? heap->entries : journal->change_count) + 1, sizeof(item));
    keep_result(journal, journal->items ? RLSHM_OK : fail_memory());
    if (journal->result == RLSHM_OK && journal->is_whole && !journal->is_compaction)
        keep_result(journal, reopen_directory(journal));
    if (journal->is_whole)
        index_each(heap, collect_entry, journal);
    else
        twalk_r(journal->changes, collect_change, journal);
    tdestroy(TAKE(journal->changes), free);
    journal->change_count = 0;
    if (journal->result == RLSHM_OK) {
        rlshm_result started = task_start(&journal->task);
        if (started == RLSHM_OK)
            return;
        keep_result(journal, started);
    }
    journal_end_batch(journal);
}

static bool has_work(const journal *journal) {
    return journal->changes || journal->must_rewrite || is_outdated(journal);
}

/* After a failure, a new file is tried only for a client that waits: see journal_try_batch(). */
void journal_kick(journal *journal) {
    if (!journal->is_busy && has_work(journal) && !(journal->must_rewrite && journal->failure != RLSHM_OK))
        journal_begin_batch(journal);
}

/* Starts a batch, unless one is under way or the last one has just failed. Returns true for a failure, and
 * false if a batch is now under way. */
static bool journal_try_batch(journal *journal) {
    if (!journal->is_busy && (journal->failure == RLSHM_OK || clock_ns() - journal->failed_ns >= RETRY_NS))
        journal_begin_batch(journal);
    return !journal->is_busy;
}

static rlshm_result await_disk(const journal *journal) {
    return fail(RESULT_AGAIN, "the journal of queue \"%s\" to reach the disk%s%s", journal->name,
                journal->failure ? ": " : "", journal->failure ? journal->failure_text : "");
}

rlshm_result journal_admit(journal *journal, uint64_t object_bytes) {
    uint64_t end = journal->committed + journal->pending_bytes + MARGIN_BYTES +
                   (object_bytes ? object_bytes + MARGIN_BYTES : 0);
    bool needs_new_file =
        journal->must_rewrite || (journal->is_busy && journal->is_whole) || is_outdated(journal);
    if (LIKELY(!needs_new_file && end <= journal->reserved))
        return RLSHM_OK;
    journal->wanted_end = MAX(journal->wanted_end, needs_new_file ? 0 : end);
    if (!journal_try_batch(journal))
        return await_disk(journal);
    journal->wanted_end = 0;
    return fail(journal->failure, "nothing was changed, since its journal cannot be written: %s",
                journal->failure_text);
}

static bool is_durable(const journal *journal, int64_t until_ns) {
    bool is_clean = !journal->is_busy && !journal->changes && !journal->must_rewrite;
    return is_clean || journal->durable_ns >= until_ns;
}

bool journals_are_durable(int64_t until_ns) {
    bool are_durable = true;
    for (journal *each = running; each; each = each->next)
        if (!is_durable(each, until_ns)) {
            are_durable = false;
            if (journal_try_batch(each))
                clients_wake_soon();
        }
    return are_durable;
}

rlshm_result journal_flush(journal *journal, int64_t until_ns) {
    if (is_durable(journal, until_ns))
        return RLSHM_OK;
    journal_kick(journal);
    if (!journal_try_batch(journal))
        return await_disk(journal);
    if (clock_ns() - until_ns > COMMITTED_PATIENCE_NS)
        return fail(journal->failure, "%s", journal->failure_text);
    clients_wake_soon();
    return await_disk(journal);
}

void journal_rewrite(journal *journal) {
    journal->must_rewrite = true;
    journal_kick(journal);
}

void journal_describe_cut(journal *journal, entry_head *saved) {
    saved->values[VALUE_JOURNAL_ID] = journal->file_id;
    saved->values[VALUE_JOURNAL_BYTES] = journal->committed;
    if (!journal->is_busy && !journal->must_rewrite &&
        !file_is_in_place(&journal->directory, journal->writer.name.text, journal->writer.fd))
        journal_rewrite(journal);
}

rlshm_result journal_start(heap *heap) {
    AUTO_FREE journal *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    made->directory = DIRECTORY_NONE;
    made->task = (task){.run = journal_task_run, .done = journal_task_done, .delays_stop = true};
    made->heap = heap;
    made->writer = JOURNAL_WRITER_NONE;
    pthread_mutex_init(&made->install_lock, NULL);
    memcpy(made->name, heap->resource->record->name, sizeof made->name);
    made->spec_bytes = heap->resource->record->spec_bytes;
    ASSERT(made->spec_bytes <= sizeof made->spec);
    memcpy(made->spec, heap->resource->record->spec, made->spec_bytes);
    made->must_rewrite = true;
    made->next = running;
    running = made;
    heap->journal = TAKE(made);
    journal_kick(heap->journal);
    return RLSHM_OK;
}

void journal_stop(heap *heap) {
    journal *journal = TAKE(heap->journal);
    if (!journal)
        return;
    struct journal **link = &running;
    while (*link != journal)
        link = &(*link)->next;
    *link = journal->next;
    pthread_mutex_lock(&journal->install_lock);
    journal->heap = NULL;
    pthread_mutex_unlock(&journal->install_lock);
    if (!journal->is_busy)
        journal_free(journal);
}
