/* Choosing between a checkpoint and the journals, whole or damaged, as the source of what a restore loads. */
#include "disk/chunk_reader.h"
#include "disk/verify.h"
#include "supervisor/restore.h"

/* True if resources are loaded from their journals. A requested restore instead rewinds them to the
 * checkpoint, unless it is the way out for a job that cannot be loaded as it is. */
static bool should_keep_journals(const restore *self) {
    const archive *stored = &self->disk_task.archive;
    const archive_item *latest = archive_resume_point(stored);
    if (self->was_loaded || !stored->journals || !kind_with_journals())
        return false;
    return !self->requested || self->losses || archive_check_journals(stored) != RLSHM_OK ||
           (latest && archive_check(stored, latest->number, NULL) != RLSHM_OK);
}

static const manifest_entry *saved_copy_of(const restore *self, const char *file) {
    for (size_t i = 0; i < self->manifest.head.entry_count; i++) {
        const manifest_entry *saved = &self->manifest.entries[i];
        if (saved->head.kind == kind_with_journals()->number &&
            strcmp(journal_name_of(saved->head.name).text, file) == 0)
            return saved;
    }
    return NULL;
}

/* True if the checkpoint's entry covers at least the first `bytes` of this journal. */
static bool has_journal_up_to(const entry_head *saved, const journal_length *start, uint64_t bytes) {
    return saved && start->file_id && saved->values[VALUE_JOURNAL_ID] == start->file_id &&
           saved->values[VALUE_JOURNAL_BYTES] >= bytes;
}

/* True if the checkpoint has an undamaged copy of the journal's first part, and the journal goes on after
 * that part. */
static bool can_replace_journal_start(const restore *self, const manifest_entry *copy,
                                      const journal_reader *reader) {
    return copy && has_journal_up_to(&copy->head, &reader->start, 1) &&
           copy->head.values[VALUE_JOURNAL_BYTES] < reader->file_bytes &&
           chunks_check(&self->directory, copy->chunks, copy->head.chunk_count) == RLSHM_OK;
}

/* Prepares the reader to give a damaged journal's undamaged records, which may follow a `*base`. Gives
 * RESULT_DONE if the resource is to come from the checkpoint alone. */
static rlshm_result handle_damaged_journal(restore *self, journal_reader *reader,
                                           const manifest_entry **base) {
    char damage[ERROR_BYTES];
    snprintf(damage, sizeof damage, "%s", rlshm_last_error());
    const manifest_entry *copy = saved_copy_of(self, reader->file);
    const entry_head *saved = copy ? &copy->head : NULL;
    *base = can_replace_journal_start(self, copy, reader) ? copy : NULL;
    if (*base && journal_check_from(reader, copy->head.values[VALUE_JOURNAL_BYTES]) == RLSHM_OK) {
        log_line("job \"%s\": its checkpoint stands in for the start of a journal: %s",
                 self->disk_task.job_name, damage);
        return RLSHM_OK;
    }
    bool loses_nothing = reader->start.bytes && has_journal_up_to(saved, &reader->start, reader->start.bytes);
    if (!loses_nothing && !self->requested)
        return fail(RLSHM_E_CORRUPT, "%s", damage);
    if (loses_nothing || !self->losses) {
        log_line("job \"%s\": going on with what its checkpoint has of the %s: %s", self->disk_task.job_name,
                 kind_with_journals()->name, damage);
        return RESULT_DONE;
    }
    rlshm_result result = journal_salvage(reader);
    if (result != RLSHM_OK && result != RLSHM_E_CORRUPT)
        return result;
    bool is_of_use = result == RLSHM_OK && !has_journal_up_to(saved, &reader->start, reader->end);
    const char *without_it = saved ? "changes since the checkpoint" : "everything";
    loss_add(self->losses, kind_with_journals()->name, saved ? saved->name : reader->start.name,
             is_of_use ? "changes" : without_it, damage);
    return is_of_use ? RLSHM_OK : RESULT_DONE;
}

static rlshm_result add_journal_item(void *context, const char *entry) {
    restore *self = context;
    const archive *stored = &self->disk_task.archive;
    AUTO(journal_reader_close) journal_reader reader = JOURNAL_READER_NONE;
    const manifest_entry *base = NULL;
    journal_name file;
    if (!journal_is_listed(&stored->directory, entry, &file) ||
        self->count + self->unused_journal_count == stored->journals)
        return RLSHM_OK;
    rlshm_result result = journal_reader_open(&stored->directory, file.text, &reader);
    if (result == RLSHM_E_CORRUPT)
        result = handle_damaged_journal(self, &reader, &base);
    if (result == RESULT_DONE) {
        self->unused_journals[self->unused_journal_count++] = file;
        return RLSHM_OK;
    }
    TRY(result);
    restore_item *added = &self->items[self->count++];
    *added = (restore_item){.directory = &self->rebuilt, .is_from_journal = true};
    return kind_with_journals()->replay_journal(&reader, base, &self->directory, &self->rebuilt,
                                                &added->entry);
}

/* True if a journal has replaced this entry of the checkpoint. */
static bool is_superseded(const restore *self, const entry_head *saved) {
    const resource_kind *kind = kind_numbered(saved->kind);
    for (const restore_item *each = self->items; each < self->items + self->count; each++)
        if (each->is_from_journal && !(kind && kind->fixed_name) &&
            strcmp(each->entry.head.name, saved->name) == 0)
            return true;
    return false;
}

rlshm_result restore_choose_sources(disk_task *disk_task) {
    restore *self = (restore *)disk_task;
    self->items =
        calloc(self->manifest.head.entry_count + disk_task->archive.journals + 1, sizeof *self->items);
    self->unused_journals = calloc(disk_task->archive.journals + 1, sizeof *self->unused_journals);
    if (!self->items || !self->unused_journals)
        return fail_memory();
    self->keeps_journals = should_keep_journals(self);
    if (self->keeps_journals || (self->losses && self->number))
        TRY(archive_begin(&disk_task->archive, &self->rebuilt));
    if (self->keeps_journals)
        TRY(directory_each(&disk_task->archive.directory, add_journal_item, self));
    for (size_t i = 0; i < self->manifest.head.entry_count; i++)
        if (!is_superseded(self, &self->manifest.entries[i].head))
            self->items[self->count++] =
                (restore_item){.entry = self->manifest.entries[i], .directory = &self->directory};
    return RLSHM_OK;
}
