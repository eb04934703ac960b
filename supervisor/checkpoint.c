/* Taking a checkpoint: find what is on disk already, cut the job at one instant, link the old chunks, write
 * the new ones, scrub the old, and commit. */
#include "shm/random.h"
#include "supervisor/scrub.h"
#include "supervisor/state_dir.h"

#define KEPT_AUTOMATIC 2
#define PIECE_BYTES MIB

typedef struct {
    errand errand;
    bool automatic, full, only_look;
    bool unchanged;     /* so one is needed only if the last has come to harm */
    bool is_last;       /* the job's memory is about to be given up, so every file is read first */
    bool returns_early; /* its caller waits only for the instant */
    bool is_cut, instant_is_over, base_is_sound, journal_is_damaged;
    bool scrubs;
    uint64_t scrub_from; /* the chunk id at which the next scrub begins */
    uint64_t edition, origin, saved_changes;
    directory partial, base_directory;
    manifest base, made;
    snapshot **snapshots;
    size_t count;
    char shortfall[ERROR_BYTES]; /* why a fragile thing was not saved */
} checkpoint;

/* Only a checkpoint that this edition wrote or was loaded from has chunks that are still true. */
static const archived *choose_base(const checkpoint *self) {
    const archive *stored = &self->errand.archive;
    for (size_t i = stored->count; i-- > 0;)
        if (stored->items[i].head.edition == self->edition)
            return &stored->items[i];
    return archive_at(stored, self->origin);
}

/* What cannot be read or found is written again. True if all is there, and the job would come back from it.
 */
static bool read_base(checkpoint *self) {
    const archived *base = self->full ? NULL : choose_base(self);
    bool sound = base && base == archive_resume_point(&self->errand.archive);
    if (base && (archive_enter(&self->errand.archive, base->number, &self->base_directory) != RLSHM_OK ||
                 manifest_read(&self->base_directory, &self->base) != RLSHM_OK)) {
        log_line("job \"%s\": %s", self->errand.job_name, rlshm_last_error());
        self->base.head.entry_count = 0;
        sound = false;
    }
    for (size_t i = 0; i < self->base.head.entry_count; i++) {
        manifest_entry *entry = &self->base.entries[i];
        for (size_t k = 0; k < entry->head.chunk_count; k++)
            if (chunk_check_file(&self->base_directory, &entry->chunks[k]) != RLSHM_OK) {
                log_line("job \"%s\": %s", self->errand.job_name, rlshm_last_error());
                entry->head.chunk_count = k;
                sound = false;
            }
    }
    return sound;
}

/* Whether the disk has the job as it is, where nothing has changed since the last checkpoint. */
static bool needs_none(const checkpoint *self) {
    const archive *stored = &self->errand.archive;
    if (!self->base_is_sound || !self->unchanged)
        return false;
    return !self->is_last || (archive_check(stored, choose_base(self)->number, NULL) == RLSHM_OK &&
                              archive_check_journals(stored) == RLSHM_OK);
}

static rlshm_result prepare(errand *errand) {
    checkpoint *self = (checkpoint *)errand;
    TRY(state_dir_archive(errand->job_name, true, &errand->archive));
    TRY(archive_write_run(&errand->archive, errand->job->run));
    for (const archived *item = errand->archive.items; item < errand->archive.items + errand->archive.count;
         item++)
        if (item->head.token == errand->token && !item->is_marker &&
            !item->damage) { /* a restart lost only the answer */
            memcpy(errand->name, item->head.name, NAME_FIELD);
            return RESULT_DONE;
        }
    if (self->only_look)
        return fail(RLSHM_E_GONE,
                    "the supervisor restarted before that checkpoint was finished: take another");
    self->base_is_sound = read_base(self);
    if (needs_none(self))
        return RESULT_DONE;
    return archive_begin(&errand->archive, &self->partial);
}

static const manifest_entry *base_of(const checkpoint *self, uint64_t lineage) {
    for (size_t i = 0; i < self->base.head.entry_count; i++)
        if (self->base.entries[i].head.lineage == lineage)
            return &self->base.entries[i];
    return NULL;
}

rlshm_result snapshot_copy_spec(snapshot *snapshot, const owned_thing *thing) {
    manifest_entry *entry = &snapshot->entry;
    entry->head.spec_bytes = (uint32_t)thing->record->spec_bytes;
    entry->spec = malloc(entry->head.spec_bytes + 1);
    if (!entry->spec)
        return fail_memory();
    memcpy(entry->spec, thing->record->spec, entry->head.spec_bytes);
    return RLSHM_OK;
}

static rlshm_result take_snapshot(checkpoint *self, owned_thing *thing) {
    const thing_record *record = thing->record;
    snapshot **taken = &self->snapshots[self->count];
    rlshm_result result = owners[record->kind]->snapshot(thing, base_of(self, record->lineage), taken);
    self->count += *taken != NULL;
    if (result != RLSHM_OK || !*taken)
        return result;
    entry_head *head = &(*taken)->entry.head;
    head->kind = record->kind;
    head->lineage = record->lineage;
    snprintf(head->name, sizeof head->name, "%s", record->name);
    for (size_t i = (*taken)->kept; i < head->chunk_count; i++)
        self->errand.total_bytes += chunk_file_bytes(&(*taken)->entry.chunks[i]);
    return RLSHM_OK;
}

static rlshm_result take_snapshots(checkpoint *self) {
    CATALOGUE_EACH(record, things) {
        if (!thing_is_in(record, self->errand.job) || !thing_at(record)->settled ||
            kind_is_part(record->kind) || !owners[record->kind]->snapshot)
            continue;
        owned_thing *part = owned_part(thing_at(record));
        TRY(take_snapshot(self, thing_at(record)));
        if (part)
            TRY(take_snapshot(self, part));
    }
    return RLSHM_OK;
}

static rlshm_result cut(errand *errand) {
    checkpoint *self = (checkpoint *)errand;
    self->snapshots = calloc(book->things_used + 1, sizeof(snapshot *));
    self->made.entries = calloc(book->things_used + 1, sizeof *self->made.entries);
    if (!self->snapshots || !self->made.entries)
        return fail_memory();
    self->made.head.time_ns = wall_clock_ns();
    self->saved_changes = job_changes_saved_now(errand->job);
    TRY(take_snapshots(self));
    for (size_t i = 0; i < self->count; i++)
        if (self->snapshots[i] && self->snapshots[i]->relax)
            self->snapshots[i]->relax(self->snapshots[i]);
    self->is_cut = true;
    return RLSHM_OK;
}

static rlshm_result link_chunks(errand *errand) {
    checkpoint *self = (checkpoint *)errand;
    for (snapshot **each = self->snapshots; each < self->snapshots + self->count; each++) {
        size_t own = (*each)->kept_in ? (*each)->kept - (*each)->kept_in_base : 0;
        for (size_t i = 0; i < (*each)->kept; i++)
            TRY(scrub_link(errand, *each, &(*each)->entry.chunks[i],
                           i < own ? (*each)->kept_in : &self->base_directory, &self->partial));
        if ((*each)->linked)
            (*each)->linked(*each);
    }
    return RLSHM_OK;
}

/* A chunk of each thing in turn, so that no table's writers wait for the whole of another's. */
static rlshm_result write_chunks(errand *errand) {
    checkpoint *self = (checkpoint *)errand;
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
            errand->done_bytes += chunk_file_bytes(next);
        }
    return chunk_writer_sync(writer);
}

static rlshm_result write_alone(checkpoint *self, snapshot *of) {
    const chunk *first = of->entry.chunks + of->kept, *end = of->entry.chunks + of->entry.head.chunk_count;
    AUTO(chunk_writer_free_at) chunk_writer *writer = NULL;
    TRY(chunk_writer_new(&self->partial, PIECE_BYTES, first < end ? first->record_bytes : 0, &writer));
    for (; first < end; self->errand.done_bytes += chunk_file_bytes(first++))
        TRY(chunk_writer_add(writer, first, of->copy, of));
    return chunk_writer_sync(writer);
}

/* The thing as the checkpoint before has it, or else empty. */
static rlshm_result stand_in(checkpoint *self, manifest_entry *entry) {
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

/* Writes the things that write_chunks() leaves out: the volatile ones, or the other fragile ones. */
static rlshm_result write_each_alone(checkpoint *self, bool are_volatile) {
    for (snapshot **each = self->snapshots; each < self->snapshots + self->count; each++) {
        manifest_entry *entry = &(*each)->entry;
        bool is_due = (*each)->is_volatile ? are_volatile : (*each)->is_fragile && !are_volatile;
        rlshm_result result = is_due ? write_alone(self, *each) : RLSHM_OK;
        if (result == RLSHM_OK)
            continue;
        error_prefix("%s \"%s\"", thing_kind_name(entry->head.kind), entry->head.name);
        if (!self->automatic || !(*each)->is_fragile)
            return result;
        snprintf(self->shortfall, sizeof self->shortfall, "%s", rlshm_last_error());
        TRY(stand_in(self, entry));
        (*each)->kept = 0;
    }
    return RLSHM_OK;
}

static rlshm_result write_volatile(errand *errand) {
    return write_each_alone((checkpoint *)errand, true);
}

static rlshm_result write_fragile(errand *errand) {
    return write_each_alone((checkpoint *)errand, false);
}

static rlshm_result end_instant(errand *errand) {
    checkpoint *self = (checkpoint *)errand;
    if (self->returns_early)
        TRY(errand_claim_ticket(errand));
    self->instant_is_over = true;
    return RLSHM_OK;
}

/* It comes after the new chunks, so that no writer waits for it. */
static rlshm_result scrub(errand *errand) {
    checkpoint *self = (checkpoint *)errand;
    uint64_t bytes = 0;
    if (errand->archive.journals)
        TRY(journal_sync_lengths(&errand->archive.directory));
    if (!self->scrubs)
        return RLSHM_OK;
    for (snapshot **each = self->snapshots; each < self->snapshots + self->count; each++)
        for (size_t i = 0; i < (*each)->kept; i++)
            bytes += chunk_file_bytes(&(*each)->entry.chunks[i]);
    scrub_range range = self->is_last || self->full ? SCRUB_ALL : scrub_next_range(self->scrub_from, bytes);
    for (snapshot **each = self->snapshots; each < self->snapshots + self->count; each++)
        TRY(scrub_snapshot(errand, *each, range, &self->partial));
    self->scrub_from = range.first_id + range.last_offset + 1;
    self->journal_is_damaged = archive_check_journals(&errand->archive) == RLSHM_E_CORRUPT;
    if (self->journal_is_damaged)
        log_line("job \"%s\": writing its journals anew: %s", errand->job_name, rlshm_last_error());
    return RLSHM_OK;
}

static rlshm_result rewrite_journals(errand *errand) {
    CATALOGUE_EACH(record, things) {
        if (((checkpoint *)errand)->journal_is_damaged && thing_is_in(record, errand->job) &&
            owners[record->kind]->rewrite_journal)
            owners[record->kind]->rewrite_journal(thing_at(record));
    }
    return RLSHM_OK;
}

static rlshm_result commit(errand *errand) {
    checkpoint *self = (checkpoint *)errand;
    manifest_head *head = &self->made.head;
    if (!errand->name[0])
        snprintf(errand->name, NAME_FIELD, "%s-%" PRIu64, self->automatic ? "auto" : "manual",
                 archive_next_number(&errand->archive));
    head->automatic = self->automatic;
    head->entry_count = self->count;
    head->edition = self->edition;
    head->token = errand->token;
    memcpy(head->job, errand->job_name, NAME_FIELD);
    memcpy(head->name, errand->name, NAME_FIELD);
    for (size_t i = 0; i < self->count; i++)
        self->made.entries[i] = self->snapshots[i]->entry;
    TRY(archive_commit(&errand->archive, &self->partial, &self->made));
    directory_close(&self->partial);
    return file_is_in_place(&errand->archive.directory, "", errand->archive.directory.fd)
               ? RLSHM_OK
               : fail(RLSHM_E_CORRUPT, "%s was deleted or moved meanwhile", errand->archive.directory.path);
}

/* The archive's list is from before the commit. A failure here harms nothing. */
static rlshm_result delete_superseded(errand *errand) {
    const checkpoint *self = (checkpoint *)errand;
    int automatic = 1;
    for (size_t i = errand->archive.count; i-- > 0;) {
        const archived *item = &errand->archive.items[i];
        bool superseded = self->automatic
                              ? item->head.automatic && (item->damage || ++automatic > KEPT_AUTOMATIC)
                              : strcmp(item->head.name, errand->name) == 0;
        if (superseded && archive_delete(&errand->archive, item->number) != RLSHM_OK && errno != ENOENT)
            log_line("job \"%s\": %s", errand->job_name, rlshm_last_error());
    }
    return RLSHM_OK;
}

/* It counts as failed, so it shows in the status and the job stays in memory. */
static rlshm_result report_shortfall(errand *errand) {
    const checkpoint *self = (checkpoint *)errand;
    return self->shortfall[0]
               ? fail(RLSHM_E_SYSTEM, "%s. The rest is saved, with that as it was before", self->shortfall)
               : RLSHM_OK;
}

static void clean_up(errand *errand) {
    checkpoint *self = (checkpoint *)errand;
    for (snapshot **each = self->snapshots; each && each < self->snapshots + self->count; each++) {
        if ((*each)->release)
            (*each)->release(*each);
        free((*each)->entry.spec);
        free((*each)->entry.chunks);
        free(*each);
    }
    free(self->snapshots);
    archive_abandon(&errand->archive, &self->partial);
    directory_close(&self->partial);
    directory_close(&self->base_directory);
    manifest_deinit(&self->base);
    manifest_deinit(&self->made);
}

static void ended(errand *errand) {
    const checkpoint *self = (checkpoint *)errand;
    if (errand->result == RLSHM_OK && !self->is_cut && !self->unchanged)
        return;
    job_state *state = job_state_of(errand->job);
    state->scrub_from = self->scrub_from;
    if (errand->result == RLSHM_E_CORRUPT && !self->full) {
        state->distrusts_disk = true;
        state->had_last_checkpoint = false;
        if (self->automatic) /* the next is due already, and shares no file */
            return;
    }
    if (errand->result == RLSHM_OK && self->is_cut) {
        errand->job->saved_changes = self->saved_changes;
        state->distrusts_disk = false;
    }
    job_checkpoint_ended(errand->job, errand->result, self->automatic);
    state->just_saved = errand->result == RLSHM_OK && self->is_last;
}

static const errand_step steps[] = {{prepare, true},
                                    {cut, false},
                                    {link_chunks, true},
                                    {write_volatile, true},
                                    {end_instant, false},
                                    {write_chunks, true},
                                    {write_fragile, true},
                                    {scrub, true},
                                    {rewrite_journals, false},
                                    {errand_claim_ticket, false},
                                    {commit, true},
                                    {delete_superseded, true},
                                    {report_shortfall, true},
                                    {0}};
static const errand_kind kind = {"checkpoint", false, steps, clean_up, ended};

static rlshm_result start(job_record *job, const char *name, uint64_t token, checkpoint wanted) {
    checkpoint *self = malloc(sizeof *self);
    if (!self)
        return fail_memory();
    *self = wanted;
    self->full |= job_state_of(job)->distrusts_disk;
    self->scrub_from = job_state_of(job)->scrub_from;
    self->scrubs = !self->only_look && job_begins_scrub(job, self->automatic || self->full);
    self->edition = job->edition;
    self->origin = job->origin;
    self->partial = self->base_directory = DIRECTORY_NONE;
    return errand_start(&self->errand, &kind, job, name, token);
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

rlshm_result checkpoint_serve(job_record *job, const char *name, const owner_call *call) {
    uint64_t token = call->head->values[0], phase = call->head->values[1];
    const errand *busy = job_state_of(job)->errand;
    if (phase == CHECKPOINT_BEGIN && busy && busy->token == token && busy->kind == &kind &&
        ((const checkpoint *)busy)->instant_is_over)
        return RLSHM_OK;
    rlshm_result result;
    if (errand_answer(job, token, call->reply, &result))
        return result;
    if (*name)
        TRY(check_name(name));
    TRY(errand_await_none(job));
    return start(job, name, token,
                 (checkpoint){.errand.client_id = call->client->id,
                              .returns_early = phase == CHECKPOINT_BEGIN,
                              .full = call->head->values[2],
                              .only_look = phase == CHECKPOINT_RESULT});
}
