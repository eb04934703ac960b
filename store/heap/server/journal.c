/* A heap's journal, with group commit: whatever changes while one batch is being written forms the next
 * batch.
 *
 * After a restart or a failure, the batch is the whole heap, written to a new file. So no state here needs to
 * outlive the supervisor.
 *
 * Once most of the file is outdated, it is compacted while clients go on. Each batch then also copies a slice
 * of the heap, in the order of the keys, to a second file, along with its changes to the keys that were
 * copied before. After the last slice, that file replaces the first. If it fails, the first just stays in
 * use.
 *
 * A change is admitted only while the journal works and has room set aside for it, so a full disk refuses the
 * change before it is made. If its batch fails all the same, the client waits while new files are tried.
 */
#include "store/heap/server/journal_batch.h"

/* A file is replaced when it has twice the bytes that a new one would have, plus this many. */
#define SLACK_BYTES (32 * MIB)
/* Room is set aside this far beyond what is needed, where the disk has it. */
#define AHEAD_BYTES (2 * MIB)
/* The room that a change needs for its entries. A change with an object must leave this much more, so that a
 * queue on a full disk can still be drained. */
#define MARGIN_BYTES (64 * KIB)
/* For this long after a failure, requests get that failure, and the disk is not tried again. */
#define RETRY_NS (200 * MILLISECOND_NS)

typedef enum { NO_SLICE, EARLY_SLICE, LAST_SLICE, FAILED_SLICE } slice_kind;

struct journal {
    task task;
    heap *heap;           /* NULL once the journal is stopped */
    struct journal *next; /* in `running` */
    directory directory;
    journal_writer writer, compacted;
    pthread_mutex_t install_lock; /* keeps a new file from being installed after journal_stop() */
    char name[RLSHM_MAX_NAME + 1];
    char spec[MAX_JOURNAL_SPEC];
    size_t spec_bytes;

    journal_changes changes;
    bool must_rewrite;      /* the next batch is the whole heap, in a new file */
    bool is_busy;           /* a batch is under way */
    int64_t durable_ns;     /* the `cut_ns` of the last batch that succeeded */
    int64_t failed_ns;      /* when the last failed batch ended */
    uint64_t compact_after; /* after a failed compaction: the file size at which to try again */
    char compacted_key[MAX_ENTRY_KEY + 1]; /* the last key that a compaction under way has copied, or "" */
    /* The writer's state after the last batch. The loop reads these, since the thread may be using the
     * writer. */
    uint64_t file_id, committed, reserved;
    uint64_t wanted_end; /* the offset up to which a waiting change needs room set aside */

    /* The batch under way. */
    int64_t cut_ns;   /* it has every change made before this time */
    bool is_whole;    /* it is the whole heap */
    slice_kind slice; /* what it does for a compaction */
    uint64_t batch_bytes, needed_end;
    journal_batch batch;
    bool has_changes;
    rlshm_result result;
    char error[ERROR_BYTES];
    bool lacks_room;      /* the batch is durable, but the room that was wanted is not there */
    rlshm_result failure; /* of the last batch that ended */
    char failure_text[ERROR_BYTES];
};

static journal *running; /* all that have not been stopped */

void journal_add_change(journal *journal, const entry *changed, bool with_object) {
    if (!changes_add(&journal->changes, changed, with_object))
        journal->must_rewrite = true;
}

static void keep_result(journal *journal, rlshm_result result) {
    journal->result = result;
    if (result != RLSHM_OK)
        snprintf(journal->error, sizeof journal->error, "%s", rlshm_last_error());
}

static rlshm_result begin_file(journal *journal, journal_writer *out) {
    return journal_begin(&journal->directory, journal->name, journal->spec, journal->spec_bytes, out);
}

/* Makes a committed file the journal, and takes it over. */
static rlshm_result switch_to(journal *journal, journal_writer *fresh) {
    pthread_mutex_lock(&journal->install_lock);
    rlshm_result result = journal->heap ? journal_install(fresh) : RLSHM_OK;
    pthread_mutex_unlock(&journal->install_lock);
    TRY(result);
    journal_writer_close_soon(&journal->writer);
    journal->writer = *fresh;
    *fresh = JOURNAL_WRITER_NONE;
    return RLSHM_OK;
}

static rlshm_result write_new_file(journal *journal) {
    AUTO(journal_writer_close) journal_writer fresh = JOURNAL_WRITER_NONE;
    TRY(begin_file(journal, &fresh));
    TRY(batch_write(&journal->batch, TO_JOURNAL, &fresh));
    TRY(journal_commit(&fresh));
    return switch_to(journal, &fresh);
}

static void abandon_compaction(journal *journal) {
    journal_writer_close(&journal->compacted);
    if (journal->slice != NO_SLICE)
        journal->slice = FAILED_SLICE;
}

/* Changes have been admitted against the room in the old file, so the new one must have as much. */
static rlshm_result write_slice(journal *journal) {
    journal_writer *fresh = &journal->compacted;
    const journal_writer *old = &journal->writer;
    if (fresh->fd < 0)
        TRY(begin_file(journal, fresh));
    TRY(batch_write(&journal->batch, TO_COMPACTED, fresh));
    if (journal->slice != LAST_SLICE)
        return journal_write_out(fresh);
    TRY(journal_commit(fresh));
    return journal_reserve(fresh, fresh->committed + MAX(old->reserved, old->committed) - old->committed);
}

static rlshm_result set_room_aside(journal *journal, uint64_t needed_end) {
    journal_writer *writer = &journal->writer;
    uint64_t ahead = AHEAD_BYTES + (journal->is_whole ? 0 : journal->batch_bytes);
    if (writer->reserved >= MAX(needed_end, writer->committed + ahead / 2) ||
        journal_reserve(writer, MAX(needed_end, writer->committed) + ahead) == RLSHM_OK ||
        journal_reserve(writer, needed_end) == RLSHM_OK)
        return RLSHM_OK;
    abandon_compaction(journal);
    supervisor_make_disk_room(needed_end - writer->committed + ahead);
    return journal_reserve(writer, needed_end);
}

static rlshm_result journal_write_batch(journal *journal) {
    if (journal->is_whole) {
        TRY(write_new_file(journal));
    } else if (journal->has_changes) {
        TRY(batch_write(&journal->batch, TO_JOURNAL, &journal->writer));
        TRY(journal_commit(&journal->writer));
    }
    rlshm_result result = set_room_aside(journal, journal->needed_end);
    journal->lacks_room = result != RLSHM_OK;
    TRY(result);
    if (journal->slice == FAILED_SLICE || (journal->slice != NO_SLICE && write_slice(journal) != RLSHM_OK))
        abandon_compaction(journal);
    return journal->slice == LAST_SLICE ? switch_to(journal, &journal->compacted) : RLSHM_OK;
}

static void journal_task_run(task *task) {
    journal *self = (journal *)task;
    keep_result(self, journal_write_batch(self));
    if (self->result != RLSHM_OK)
        abandon_compaction(self);
    if (self->result == RLSHM_E_NO_SPACE && !self->lacks_room)
        supervisor_make_disk_room(self->batch_bytes + AHEAD_BYTES);
}

static void journal_free(journal *journal) {
    journal_writer_close(&journal->writer);
    journal_writer_close(&journal->compacted);
    directory_close(&journal->directory);
    changes_clear(&journal->changes);
    free(journal);
}

/* A failed sync is never tried again on the same file: the kernel reports the loss only once. */
static void journal_end_batch(journal *journal) {
    ASSERT(journal->is_busy);
    batch_release(&journal->batch);
    journal->is_busy = false;
    journal->batch_bytes = 0;
    bool has_failed = journal->result != RLSHM_OK;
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
    if (journal->slice != EARLY_SLICE || has_failed)
        journal->compacted_key[0] = '\0';
    if (journal->slice == FAILED_SLICE)
        journal->compact_after = journal->committed + MAX(SLACK_BYTES, journal->committed / 8);
    if (journal->is_whole || journal->slice == LAST_SLICE)
        journal->compact_after = journal->wanted_end = 0;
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

static bool needs_compaction(const journal *journal) {
    const heap *heap = journal->heap;
    return journal->compacted_key[0] ||
           journal->committed >
               MAX(2 * (heap->live_bytes + 2 * heap->entry_bytes) + SLACK_BYTES, journal->compact_after);
}

/* The directory may have been deleted or replaced since the last file was begun. */
static rlshm_result reopen_directory(journal *journal) {
    directory_close(&journal->directory);
    return resource_job_directory(journal->heap->resource, &journal->directory);
}

static rlshm_result collect(journal *journal) {
    journal_batch *batch = &journal->batch;
    journal->slice = NO_SLICE;
    if (journal->is_whole) {
        journal_writer_close_soon(&journal->compacted);
        TRY(reopen_directory(journal));
        return batch_add_heap(batch);
    }
    TRY(batch_add_changes(batch, &journal->changes, journal->compacted_key));
    if (!needs_compaction(journal))
        return RLSHM_OK;
    bool is_last;
    if (batch_add_slice(batch, &journal->changes, journal->compacted_key, &is_last) != RLSHM_OK)
        journal->slice = FAILED_SLICE;
    else
        journal->slice = is_last ? LAST_SLICE : EARLY_SLICE;
    return RLSHM_OK;
}

/* Collects a batch and starts its thread. */
static void journal_begin_batch(journal *journal) {
    ASSERT(!journal->is_busy);
    heap *heap = journal->heap;
    journal->is_whole = journal->must_rewrite;
    journal->has_changes = journal->changes.count > 0;
    journal->batch_bytes =
        journal->is_whole ? heap->live_bytes + 2 * heap->entry_bytes : journal->changes.bytes;
    journal->needed_end = journal->is_whole ? 0 : journal->wanted_end;
    journal->wanted_end = 0;
    journal->cut_ns = clock_ns();
    journal->is_busy = true;
    journal->must_rewrite = journal->lacks_room = false;
    batch_begin(&journal->batch, heap);
    keep_result(journal, collect(journal));
    changes_clear(&journal->changes);
    if (journal->result == RLSHM_OK) {
        rlshm_result started = task_start(&journal->task);
        if (started == RLSHM_OK)
            return;
        keep_result(journal, started);
    }
    journal_end_batch(journal);
}

static bool has_work(const journal *journal) {
    return journal->changes.count || journal->must_rewrite || needs_compaction(journal);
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
    uint64_t end = journal->committed + journal->batch_bytes + journal->changes.bytes + MARGIN_BYTES +
                   (object_bytes ? object_bytes + MARGIN_BYTES : 0);
    bool needs_new_file = journal->must_rewrite || (journal->is_busy && journal->is_whole);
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
    bool is_clean = !journal->is_busy && !journal->changes.count && !journal->must_rewrite;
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
    made->writer = made->compacted = JOURNAL_WRITER_NONE;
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
