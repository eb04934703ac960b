/* Taking a checkpoint. OP_CHECKPOINT arrives at checkpoint_serve(), and the timer at
 * checkpoint_automatically(). Both start a disk task, whose `steps` are listed near the end of this file:
 *
 * 1. prepare() reads the base, which is the earlier checkpoint that this one shares chunks with, and creates
 *    a partial directory.
 * 2. cut() has each resource's kind take a snapshot, all at one instant.
 * 3. link_chunks() hard-links the chunks that are on disk already.
 * 4. The write_*() steps copy the other chunks from the snapshots, through disk/chunk_writer.h, and sync
 *    them. Once the data that clients change in place is copied, answer_begin() answers a caller
 *    that does not wait for the disk.
 * 5. scrub() reads some of the linked chunks, and repairs them if they have decayed.
 * 6. commit() writes the manifest and renames the directory (disk/archive.h). Only now does the checkpoint
 *    exist.
 */
#include "base/random.h"
#include "supervisor/scrub.h"
#include "supervisor/state_dir.h"

#define KEPT_AUTOMATIC 2
#define PIECE_BYTES MIB

typedef struct {
    disk_task disk_task;
    bool automatic, full;
    bool is_lookup_only; /* only look for a finished checkpoint with this token */
    bool unchanged;      /* the job is unchanged, so save it only if its last checkpoint is damaged */
    bool is_last;        /* the job's memory is about to be freed, so every file is checked first */
    bool returns_early;  /* the caller waits only until answer_begin() */
    bool is_cut, may_answer_begin, base_is_sound, journal_is_damaged;
    bool scrubs;
    uint64_t scrub_from; /* the chunk id at which the next scrub begins */
    uint64_t generation, origin, saved_changes;
    directory partial, base_directory;
    manifest base, made;
    snapshot **snapshots;
    size_t count;
    char fragile_error[ERROR_BYTES]; /* why a fragile resource was not saved */
} checkpoint;

/* Only a checkpoint that this generation wrote, or was loaded from, has chunks that match the job's
 * memory. */
static const archive_item *choose_base(const checkpoint *self) {
    const archive *stored = &self->disk_task.archive;
    for (size_t i = stored->count; i-- > 0;)
        if (stored->items[i].head.generation == self->generation)
            return &stored->items[i];
    return archive_at(stored, self->origin);
}

/* Reads the base's manifest, and drops the chunks that are missing, so that they are written again. True if
 * the base is complete and is the checkpoint that the job would resume from. */
static bool read_base(checkpoint *self) {
    const archive_item *base = self->full ? NULL : choose_base(self);
    bool sound = base && base == archive_resume_point(&self->disk_task.archive);
    if (base &&
        (archive_open_checkpoint(&self->disk_task.archive, base->number, &self->base_directory) != RLSHM_OK ||
         manifest_read(&self->base_directory, &self->base) != RLSHM_OK)) {
        log_line("job \"%s\": %s", self->disk_task.job_name, rlshm_last_error());
        self->base.head.entry_count = 0;
        sound = false;
    }
    for (size_t i = 0; i < self->base.head.entry_count; i++) {
        manifest_entry *entry = &self->base.entries[i];
        for (size_t k = 0; k < entry->head.chunk_count; k++)
            if (chunk_check_file(&self->base_directory, &entry->chunks[k]) != RLSHM_OK) {
                log_line("job \"%s\": %s", self->disk_task.job_name, rlshm_last_error());
                entry->head.chunk_count = k;
                sound = false;
            }
    }
    return sound;
}

/* True if the job is unchanged and its last checkpoint is sound, so that nothing need be written. */
static bool is_saved_already(const checkpoint *self) {
    const archive *stored = &self->disk_task.archive;
    if (!self->base_is_sound || !self->unchanged)
        return false;
    return !self->is_last || (archive_check(stored, choose_base(self)->number, NULL) == RLSHM_OK &&
                              archive_check_journals(stored) == RLSHM_OK);
}

static rlshm_result prepare(disk_task *disk_task) {
    checkpoint *self = (checkpoint *)disk_task;
    TRY(state_dir_archive(disk_task->job_name, true, &disk_task->archive));
    TRY(archive_write_run(&disk_task->archive, disk_task->job->run));
    for (const archive_item *item = disk_task->archive.items;
         item < disk_task->archive.items + disk_task->archive.count; item++)
        if (item->head.token == disk_task->token && !item->is_marker &&
            !item->damage) { /* a restart lost only the reply */
            memcpy(disk_task->name, item->head.name, NAME_FIELD);
            return RESULT_DONE;
        }
    if (self->is_lookup_only)
        return fail(RLSHM_E_GONE,
                    "the supervisor restarted before that checkpoint was finished: take another");
    self->base_is_sound = read_base(self);
    if (is_saved_already(self))
        return RESULT_DONE;
    return archive_begin(&disk_task->archive, &self->partial);
}

static const manifest_entry *base_of(const checkpoint *self, uint64_t lineage) {
    for (size_t i = 0; i < self->base.head.entry_count; i++)
        if (self->base.entries[i].head.lineage == lineage)
            return &self->base.entries[i];
    return NULL;
}

rlshm_result snapshot_copy_spec(snapshot *snapshot, const server_resource *resource) {
    manifest_entry *entry = &snapshot->entry;
    entry->head.spec_bytes = (uint32_t)resource->record->spec_bytes;
    entry->spec = malloc(entry->head.spec_bytes + 1);
    if (!entry->spec)
        return fail_memory();
    memcpy(entry->spec, resource->record->spec, entry->head.spec_bytes);
    return RLSHM_OK;
}

void snapshot_free(snapshot *snapshot) {
    if (!snapshot)
        return;
    if (snapshot->release)
        snapshot->release(snapshot);
    free(snapshot->entry.spec);
    free(snapshot->entry.chunks);
    free(snapshot);
}

static rlshm_result take_snapshot(checkpoint *self, server_resource *resource) {
    const resource_record *record = resource->record;
    snapshot **taken = &self->snapshots[self->count];
    rlshm_result result = kind_of(record)->snapshot(resource, base_of(self, record->lineage), taken);
    self->count += *taken != NULL;
    if (result != RLSHM_OK || !*taken)
        return result;
    entry_head *head = &(*taken)->entry.head;
    head->kind = record->kind;
    head->lineage = record->lineage;
    snprintf(head->name, sizeof head->name, "%s", record->name);
    for (size_t i = (*taken)->kept; i < head->chunk_count; i++)
        self->disk_task.total_bytes += chunk_file_bytes(&(*taken)->entry.chunks[i]);
    return RLSHM_OK;
}

static rlshm_result take_snapshots(checkpoint *self) {
    CATALOGUE_EACH(record, resources) {
        if (!resource_is_in(record, self->disk_task.job) || !resource_at(record)->settled ||
            kind_of(record)->part_of || !kind_of(record)->snapshot)
            continue;
        server_resource *part = resource_part(resource_at(record));
        TRY(take_snapshot(self, resource_at(record)));
        if (part)
            TRY(take_snapshot(self, part));
    }
    return RLSHM_OK;
}

static rlshm_result cut(disk_task *disk_task) {
    checkpoint *self = (checkpoint *)disk_task;
    self->snapshots = calloc(catalogue->resources_used + 1, sizeof(snapshot *));
    self->made.entries = calloc(catalogue->resources_used + 1, sizeof *self->made.entries);
    if (!self->snapshots || !self->made.entries)
        return fail_memory();
    self->made.head.time_ns = wall_clock_ns();
    self->saved_changes = job_changes_saved_now(disk_task->job);
    TRY(take_snapshots(self));
    for (size_t i = 0; i < self->count; i++)
        if (self->snapshots[i] && self->snapshots[i]->after_cut)
            self->snapshots[i]->after_cut(self->snapshots[i]);
    self->is_cut = true;
    return RLSHM_OK;
}

static rlshm_result link_chunks(disk_task *disk_task) {
    checkpoint *self = (checkpoint *)disk_task;
    for (snapshot **each = self->snapshots; each < self->snapshots + self->count; each++) {
        size_t in_own_directory = (*each)->kept_directory ? (*each)->kept - (*each)->kept_in_base : 0;
        for (size_t i = 0; i < (*each)->kept; i++)
            TRY(scrub_link(disk_task, *each, &(*each)->entry.chunks[i],
                           i < in_own_directory ? (*each)->kept_directory : &self->base_directory,
                           &self->partial));
        if ((*each)->after_linking)
            (*each)->after_linking(*each);
    }
    return RLSHM_OK;
}

/* Writes a chunk of each resource in turn, so that one resource's writers never wait for the whole of another
 * resource. */
static rlshm_result write_chunks(disk_task *disk_task) {
    checkpoint *self = (checkpoint *)disk_task;
    uint64_t record_bytes = 0, rounds = 0;
    for (snapshot **each = self->snapshots; each < self->snapshots + self->count; each++)
        for (size_t i = (*each)->kept; i < (*each)->entry.head.chunk_count; i++) {
            record_bytes = MAX(record_bytes, (*each)->entry.chunks[i].record_bytes);
            rounds = MAX(rounds, i - (*each)->kept + 1);
        }
    AUTO(chunk_writer_free_at) chunk_writer *writer = NULL;
    TRY(chunk_writer_new(&self->partial, PIECE_BYTES, record_bytes, &writer));
    for (uint64_t round = 0; round < rounds; round++)
        for (snapshot **each = self->snapshots; each < self->snapshots + self->count; each++) {
            if ((*each)->is_fragile || (*each)->is_volatile ||
                (*each)->kept + round >= (*each)->entry.head.chunk_count)
                continue;
            const chunk *next = &(*each)->entry.chunks[(*each)->kept + round];
            TRY(chunk_writer_add(writer, next, (*each)->copy, *each));
            disk_task->done_bytes += chunk_file_bytes(next);
        }
    return chunk_writer_sync(writer);
}

static rlshm_result write_alone(checkpoint *self, snapshot *taken) {
    const chunk *first = taken->entry.chunks + taken->kept,
                *end = taken->entry.chunks + taken->entry.head.chunk_count;
    AUTO(chunk_writer_free_at) chunk_writer *writer = NULL;
    TRY(chunk_writer_new(&self->partial, PIECE_BYTES, first < end ? first->record_bytes : 0, &writer));
    for (const chunk *each = first; each < end; each++) {
        TRY(chunk_writer_add(writer, each, taken->copy, taken));
        self->disk_task.done_bytes += chunk_file_bytes(each);
    }
    return chunk_writer_sync(writer);
}

/* For a fragile resource that could not be copied: saves the resource as the base has it, or else as
 * empty. */
static rlshm_result fall_back_to_base(checkpoint *self, manifest_entry *entry) {
    const manifest_entry *base = base_of(self, entry->head.lineage), none = {0};
    for (size_t i = 0; i < entry->head.chunk_count; i++)
        directory_remove(&self->partial, CHUNK_NAME(entry->chunks[i].id));
    base = base && self->base_is_sound ? base : &none;
    free(entry->chunks);
    entry->head.chunk_count = 0;
    entry->chunks = calloc(base->head.chunk_count + 1, sizeof *entry->chunks);
    if (!entry->chunks)
        return fail_memory();
    memcpy(entry->head.values, base->head.values, sizeof entry->head.values);
    for (size_t i = 0; i < base->head.chunk_count; i++) {
        entry->chunks[entry->head.chunk_count++] = base->chunks[i];
        TRY(chunk_link(&self->base_directory, &self->partial, base->chunks[i].id));
    }
    return RLSHM_OK;
}

/* Writes the resources that write_chunks() leaves out: the volatile ones, or the other fragile ones. */
static rlshm_result write_each_alone(checkpoint *self, bool are_volatile) {
    for (snapshot **each = self->snapshots; each < self->snapshots + self->count; each++) {
        manifest_entry *entry = &(*each)->entry;
        bool is_due = (*each)->is_volatile ? are_volatile : (*each)->is_fragile && !are_volatile;
        rlshm_result result = is_due ? write_alone(self, *each) : RLSHM_OK;
        if (result == RLSHM_OK)
            continue;
        error_prefix("%s \"%s\"", kind_numbered(entry->head.kind)->name, entry->head.name);
        if (!self->automatic || !(*each)->is_fragile)
            return result;
        snprintf(self->fragile_error, sizeof self->fragile_error, "%s", rlshm_last_error());
        TRY(fall_back_to_base(self, entry));
        (*each)->kept = 0;
    }
    return RLSHM_OK;
}

static rlshm_result write_volatile(disk_task *disk_task) {
    return write_each_alone((checkpoint *)disk_task, true);
}

static rlshm_result write_fragile(disk_task *disk_task) {
    return write_each_alone((checkpoint *)disk_task, false);
}

/* From here on, no change by a client gets into the checkpoint, so CHECKPOINT_BEGIN can be answered. */
static rlshm_result answer_begin(disk_task *disk_task) {
    checkpoint *self = (checkpoint *)disk_task;
    if (self->returns_early)
        TRY(disk_task_claim_ticket(disk_task));
    self->may_answer_begin = true;
    return RLSHM_OK;
}

/* The scrub comes after the new chunks are written, so that no writer waits for it. */
static rlshm_result scrub(disk_task *disk_task) {
    checkpoint *self = (checkpoint *)disk_task;
    uint64_t bytes = 0;
    if (disk_task->archive.journals)
        TRY(journal_sync_lengths(&disk_task->archive.directory));
    for (snapshot **each = self->snapshots; each < self->snapshots + self->count; each++)
        if ((*each)->is_suspect)
            TRY(scrub_snapshot(disk_task, *each, SCRUB_ALL, &self->partial));
    if (!self->scrubs)
        return RLSHM_OK;
    for (snapshot **each = self->snapshots; each < self->snapshots + self->count; each++)
        for (size_t i = 0; i < (*each)->kept; i++)
            bytes += chunk_file_bytes(&(*each)->entry.chunks[i]);
    scrub_range range = self->is_last || self->full ? SCRUB_ALL : scrub_next_range(self->scrub_from, bytes);
    for (snapshot **each = self->snapshots; each < self->snapshots + self->count; each++)
        TRY(scrub_snapshot(disk_task, *each, range, &self->partial));
    self->scrub_from = range.first_id + range.last_offset + 1;
    self->journal_is_damaged = archive_check_journals(&disk_task->archive) == RLSHM_E_CORRUPT;
    if (self->journal_is_damaged)
        log_line("job \"%s\": writing its journals anew: %s", disk_task->job_name, rlshm_last_error());
    return RLSHM_OK;
}

static rlshm_result rewrite_journals(disk_task *disk_task) {
    CATALOGUE_EACH(record, resources) {
        if (((checkpoint *)disk_task)->journal_is_damaged && resource_is_in(record, disk_task->job) &&
            kind_of(record)->rewrite_journal)
            kind_of(record)->rewrite_journal(resource_at(record));
    }
    return RLSHM_OK;
}

static rlshm_result commit(disk_task *disk_task) {
    checkpoint *self = (checkpoint *)disk_task;
    manifest_head *head = &self->made.head;
    if (!disk_task->name[0])
        snprintf(disk_task->name, NAME_FIELD, "%s-%" PRIu64, self->automatic ? "auto" : "manual",
                 archive_next_number(&disk_task->archive));
    head->automatic = self->automatic;
    head->entry_count = self->count;
    head->generation = self->generation;
    head->token = disk_task->token;
    memcpy(head->job, disk_task->job_name, NAME_FIELD);
    memcpy(head->name, disk_task->name, NAME_FIELD);
    for (size_t i = 0; i < self->count; i++)
        self->made.entries[i] = self->snapshots[i]->entry;
    TRY(archive_commit(&disk_task->archive, &self->partial, &self->made));
    directory_close(&self->partial);
    return file_is_in_place(&disk_task->archive.directory, "", disk_task->archive.directory.fd)
               ? RLSHM_OK
               : fail(RLSHM_E_CORRUPT, "%s was deleted or moved meanwhile",
                      disk_task->archive.directory.path);
}

/* Deletes the older automatic checkpoints, or the checkpoint that had the same name. The archive's list is
 * from before the commit. A failure is only logged. */
static rlshm_result delete_superseded(disk_task *disk_task) {
    const checkpoint *self = (checkpoint *)disk_task;
    int automatic = 1;
    for (size_t i = disk_task->archive.count; i-- > 0;) {
        const archive_item *item = &disk_task->archive.items[i];
        bool superseded = false;
        if (!self->automatic) {
            superseded = strcmp(item->head.name, disk_task->name) == 0;
        } else if (item->head.automatic) {
            automatic += !item->damage;
            superseded = item->damage || automatic > KEPT_AUTOMATIC;
        }
        if (superseded && archive_delete(&disk_task->archive, item->number) != RLSHM_OK && errno != ENOENT)
            log_line("job \"%s\": %s", disk_task->job_name, rlshm_last_error());
    }
    return RLSHM_OK;
}

/* A checkpoint that could not copy a fragile resource counts as failed, so that the error shows in the status
 * and the job stays in memory. */
static rlshm_result report_fragile_error(disk_task *disk_task) {
    const checkpoint *self = (checkpoint *)disk_task;
    return self->fragile_error[0] ? fail(RLSHM_E_SYSTEM, "%s. The rest is saved, with that as it was before",
                                         self->fragile_error)
                                  : RLSHM_OK;
}

static void clean_up(disk_task *disk_task) {
    checkpoint *self = (checkpoint *)disk_task;
    for (snapshot **each = self->snapshots; each && each < self->snapshots + self->count; each++)
        snapshot_free(*each);
    free(self->snapshots);
    archive_abandon(&disk_task->archive, &self->partial);
    directory_close(&self->partial);
    directory_close(&self->base_directory);
    manifest_deinit(&self->base);
    manifest_deinit(&self->made);
}

static void ended(disk_task *disk_task) {
    const checkpoint *self = (checkpoint *)disk_task;
    if (disk_task->result == RLSHM_OK && !self->is_cut && !self->unchanged)
        return;
    job_state *state = job_state_of(disk_task->job);
    state->scrub_from = self->scrub_from;
    if (disk_task->result == RLSHM_E_CORRUPT && !self->full) {
        state->distrusts_disk = true;
        state->had_last_checkpoint = false;
        if (self->automatic) /* the next checkpoint is due already, and will share no file */
            return;
    }
    if (disk_task->result == RLSHM_OK && self->is_cut) {
        disk_task->job->saved_changes = self->saved_changes;
        state->distrusts_disk = false;
    }
    job_checkpoint_ended(disk_task->job, disk_task->result, self->automatic);
    state->just_saved = disk_task->result == RLSHM_OK && self->is_last;
}

static const disk_task_step steps[] = {{prepare, .on_thread = true},
                                       {cut},
                                       {link_chunks, .on_thread = true},
                                       {write_volatile, .on_thread = true},
                                       {answer_begin},
                                       {write_chunks, .on_thread = true},
                                       {write_fragile, .on_thread = true},
                                       {scrub, .on_thread = true},
                                       {rewrite_journals},
                                       {disk_task_claim_ticket},
                                       {commit, .on_thread = true},
                                       {delete_superseded, .on_thread = true},
                                       {report_fragile_error, .on_thread = true},
                                       {0}};
static const disk_task_kind kind = {
    .what = "checkpoint", .steps = steps, .clean_up = clean_up, .ended = ended};

static rlshm_result start(job_record *job, const char *name, uint64_t token, checkpoint wanted) {
    checkpoint *self = malloc(sizeof *self);
    if (!self)
        return fail_memory();
    *self = wanted;
    self->full |= job_state_of(job)->distrusts_disk;
    self->scrub_from = job_state_of(job)->scrub_from;
    self->scrubs = !self->is_lookup_only && job_begins_scrub(job, self->automatic || self->full);
    self->generation = job->generation;
    self->origin = job->origin;
    self->partial = self->base_directory = DIRECTORY_NONE;
    return disk_task_start(&self->disk_task, &kind, job, name, token);
}

void checkpoint_automatically(job_record *job, bool unchanged, bool is_last) {
    rlshm_result result = start(job, "", random_entropy(),
                                (checkpoint){.automatic = true, .unchanged = unchanged, .is_last = is_last});
    if (result != RLSHM_OK && result != RESULT_AGAIN)
        job_checkpoint_ended(job, result, true);
}

static rlshm_result check_name(const char *name) {
    static const char *const reserved[] = {"auto-", "manual-", CHECKPOINT_PREFIX "0000"};
    TRY(name_check("checkpoint", name, ""));
    for (size_t i = 0; i < COUNT_OF(reserved); i++) {
        size_t length = strlen(reserved[i]);
        if (strncmp(name, reserved[i], length) == 0 && name[length] &&
            !name[length + strspn(name + length, "0123456789")])
            return fail(RLSHM_E_SCHEMA, "names like \"%s\" are those that rlshm gives: choose another", name);
    }
    return RLSHM_OK;
}

rlshm_result checkpoint_serve(job_record *job, const server_call *call) {
    const checkpoint_request *request = call->fields;
    const char *name = call->name;
    uint64_t token = call->token, phase = request->phase;
    const disk_task *busy = job_state_of(job)->disk_task;
    if (phase == CHECKPOINT_BEGIN && busy && busy->token == token && busy->kind == &kind &&
        ((const checkpoint *)busy)->may_answer_begin)
        return RLSHM_OK;
    rlshm_result result;
    if (disk_task_answer(job, token, call->reply, &result))
        return result;
    if (*name)
        TRY(check_name(name));
    TRY(disk_task_await_none(job));
    return start(job, name, token,
                 (checkpoint){.disk_task.client_id = call->client->id,
                              .returns_early = phase == CHECKPOINT_BEGIN,
                              .full = request->full,
                              .is_lookup_only = phase == CHECKPOINT_RESULT});
}
