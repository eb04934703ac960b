/* Loading a checkpoint, for a restore or for a job that is only on disk. The new things are built beside
 * the old under another edition, and replace them by one store once every byte has been checked. */
#include "disk/chunk_reader.h"
#include "shm/random.h"
#include "store/owner.h"
#include "supervisor/errand.h"
#include "supervisor/state_dir.h"

typedef struct {
    manifest_entry entry;
    const directory *directory; /* with its chunks */
    image *image;
    uint64_t thing_id;
} arrival;

typedef struct {
    errand errand;
    bool requested; /* else the job is coming back */
    uint64_t edition, number, reserved_bytes;
    directory directory, revived; /* the checkpoint, and the chunks that were made of journals */
    manifest manifest;
    arrival *arrivals;
    size_t count;
} restore;

static rlshm_result read_manifest(errand *errand) {
    restore *self = (restore *)errand;
    TRY(state_dir_archive(errand->job_name, false, &errand->archive));
    const archived *chosen = archive_resume_point(&errand->archive);
    if (errand->name[0])
        TRY(archive_find(&errand->archive, errand->name, &chosen));
    if (!chosen)
        return self->requested ? fail(RLSHM_E_NOT_FOUND, "it has no checkpoint to go on from") : RLSHM_OK;
    self->number = chosen->number;
    TRY(archive_enter(&errand->archive, chosen->number, &self->directory));
    rlshm_result result = manifest_read(&self->directory, &self->manifest);
    if (result != RLSHM_OK)
        self->manifest.head.entry_count = 0;
    errand->total_bytes = self->manifest.head.data_bytes;
    return result;
}

static rlshm_result revive(void *context, const char *file) {
    restore *self = context;
    if (!journal_is_named(file) || self->count == self->errand.archive.journals)
        return RLSHM_OK;
    arrival *added = &self->arrivals[self->count++];
    added->directory = &self->revived;
    return queue_revive(&self->errand.archive.directory, file, &self->revived, &added->entry);
}

static bool is_superseded(const restore *self, const entry_head *saved) {
    for (const arrival *each = self->arrivals; each < self->arrivals + self->count; each++)
        if (each->directory == &self->revived && saved->kind != KIND_STORE &&
            strcmp(each->entry.head.name, saved->name) == 0)
            return true;
    return false;
}

/* A job that comes back has its journals in place of what the checkpoint has of those names. */
static rlshm_result list_arrivals(errand *errand) {
    restore *self = (restore *)errand;
    self->arrivals =
        calloc(self->manifest.head.entry_count + errand->archive.journals + 1, sizeof *self->arrivals);
    if (!self->arrivals)
        return fail_memory();
    if (!self->requested && errand->archive.journals) {
        TRY(archive_begin(&errand->archive, &self->revived));
        TRY(directory_each(&errand->archive.directory, revive, self));
    }
    for (size_t i = 0; i < self->manifest.head.entry_count; i++)
        if (!is_superseded(self, &self->manifest.entries[i].head))
            self->arrivals[self->count++] = (arrival){self->manifest.entries[i], &self->directory};
    return RLSHM_OK;
}

static rlshm_result plan_one(const manifest_entry *entry, image **out) {
    if (entry->head.kind == KIND_ANY || entry->head.kind >= KIND_COUNT || !owners[entry->head.kind]->load ||
        entry->head.spec_bytes > MAX_PAYLOAD)
        return fail(RLSHM_E_CORRUPT, "it is of a kind that this rlshm does not know");
    TRY(thing_name_check("stored", entry->head.name));
    return owners[entry->head.kind]->load(entry, out);
}

static rlshm_result plan(errand *errand) {
    restore *self = (restore *)errand;
    uint64_t bytes = 0;
    for (size_t i = 0; i < self->count; i++) {
        const manifest_entry *entry = &self->arrivals[i].entry;
        rlshm_result result = plan_one(entry, &self->arrivals[i].image);
        for (size_t slot = 0; self->arrivals[i].image && slot < IMAGE_PARTS; slot++) {
            typeof(self->arrivals[i].image->parts[0]) *part = &self->arrivals[i].image->parts[slot];
            part->segment = SEGMENT_NONE;
            part->spec.directory = state_dir_for_files();
            bytes += part->spec.backing == BACKING_FILE
                         ? 0
                         : MIN(segment_size(part->spec.bytes), UINT64_MAX - bytes);
        }
        if (result != RLSHM_OK)
            return fail_within(RLSHM_E_CORRUPT, "\"%s\" in %s/" MANIFEST_NAME, entry->head.name,
                               self->arrivals[i].directory->path);
        self->arrivals[i].thing_id = catalogue_next_id();
    }
    TRY(memory_reserve(bytes, errand->job->edition
                                  ? "the old contents stay until the new are whole, so remove its tables "
                                    "first, or start the supervisor with more --memory"
                                  : "remove something, or start the supervisor with more --memory"));
    self->reserved_bytes = bytes;
    return RLSHM_OK;
}

static rlshm_result store_span(void *context, const span *span, const char *records) {
    image *into = context;
    return into->store(into, span->first, span->count, records);
}

static rlshm_result link_spilled(const arrival *arrival) {
    const directory *root;
    AUTO_DIRECTORY spilled = DIRECTORY_NONE;
    TRY(owned_spill_root(&root));
    TRY(directory_make(root, SPILL_NAME(arrival->thing_id), &spilled));
    for (size_t i = 0; i < arrival->image->kept; i++)
        TRY(chunk_link(arrival->directory, &spilled, arrival->entry.chunks[i].id));
    return RLSHM_OK;
}

static rlshm_result build_one(restore *self, const arrival *arrival) {
    const manifest_entry *entry = &arrival->entry;
    image *image = arrival->image;
    for (size_t slot = 0; slot < IMAGE_PARTS; slot++)
        if (image->parts[slot].spec.bytes)
            TRY(segment_begin(&image->parts[slot].spec, &image->parts[slot].segment));
    TRY(chunks_read(&(reading){arrival->directory, store_span, NULL, image}, entry->chunks,
                    entry->head.chunk_count, &self->errand.done_bytes));
    for (size_t slot = 0; slot < IMAGE_PARTS; slot++)
        TRY(segment_finish(&image->parts[slot].segment));
    if (image->finish)
        image->finish(image, entry);
    fault_point("restore.built");
    return image->kept ? link_spilled(arrival) : RLSHM_OK;
}

static rlshm_result build(errand *errand) {
    restore *self = (restore *)errand;
    for (size_t i = 0; i < self->count; i++) {
        const entry_head *head = &self->arrivals[i].entry.head;
        rlshm_result result = build_one(self, &self->arrivals[i]);
        if (result != RLSHM_OK)
            return fail_within(result, "%s \"%s\"", thing_kind_name(head->kind), head->name);
    }
    return RLSHM_OK;
}

static rlshm_result enrol(errand *errand) {
    restore *self = (restore *)errand;
    memory_unreserve(self->reserved_bytes);
    self->reserved_bytes = 0;
    for (size_t i = 0; i < self->count; i++) {
        const manifest_entry *entry = &self->arrivals[i].entry;
        image *image = self->arrivals[i].image;
        owned_thing *thing;
        TRY(thing_add(errand->job, self->edition, &entry->head, self->arrivals[i].thing_id, &thing));
        memcpy(thing->record->spec, entry->spec, entry->head.spec_bytes);
        thing->record->spec_bytes = entry->head.spec_bytes;
        thing->settled = true;
        for (uint32_t slot = 0; slot < IMAGE_PARTS; slot++)
            if (image->parts[slot].spec.bytes)
                TRY(memory_enrol(thing, slot, &image->parts[slot].spec, image->parts[slot].notes,
                                 &image->parts[slot].segment, NULL));
    }
    return RLSHM_OK;
}

/* So that after a power cut the job comes back from this checkpoint, and not from a newer one. */
static rlshm_result mark(errand *errand) {
    const restore *self = (restore *)errand;
    const archived *would_be = archive_resume_point(&errand->archive);
    return self->number == (would_be ? would_be->number : 0) ? RLSHM_OK
                                                             : archive_mark(&errand->archive, self->number);
}

static rlshm_result replace(errand *errand) {
    const restore *self = (restore *)errand;
    job_record *job = errand->job;
    job->origin = 0;
    fault_point("restore.replacing");
    atomic_store(&job->edition, self->edition);
    fault_point("restore.replaced");
    job->origin = self->number;
    job->saved_changes = self->number && self->revived.fd < 0 ? job_changes_saved_now(job) : job->changes - 1;
    things_keep_edition(job->id, self->edition);
    if (self->requested)
        state_dir_drop_journals(job->name, NULL);
    CATALOGUE_EACH(record, things) {
        if (thing_is_in(record, job) && owners[record->kind]->recover)
            owners[record->kind]->recover(thing_at(record));
    }
    things_mark();
    return RLSHM_OK;
}

static void clean_up(errand *errand) {
    restore *self = (restore *)errand;
    const directory *root;
    for (arrival *each = self->arrivals; each && each->image; each++) {
        for (size_t slot = 0; slot < IMAGE_PARTS; slot++)
            segment_close(&each->image->parts[slot].segment);
        if (errand->result != RLSHM_OK && each->image->kept && owned_spill_root(&root) == RLSHM_OK)
            directory_remove(root, SPILL_NAME(each->thing_id));
        free(each->image);
    }
    for (size_t i = 0; self->arrivals && i < self->count && self->arrivals[i].directory == &self->revived;
         i++) {
        free(self->arrivals[i].entry.spec);
        free(self->arrivals[i].entry.chunks);
    }
    free(self->arrivals);
    archive_abandon(&errand->archive, &self->revived);
    directory_close(&self->revived);
    manifest_deinit(&self->manifest);
    directory_close(&self->directory);
}

static void ended(errand *errand) {
    const restore *self = (restore *)errand;
    memory_unreserve(self->reserved_bytes);
    things_keep_edition(errand->job->id, errand->job->edition);
    job_state_of(errand->job)->distrusts_disk |= errand->result == RLSHM_E_CORRUPT && errand->job->edition;
    if (errand->result == RESULT_AGAIN) /* for memory, so its request begins another */
        errand_forget(errand->token);
    else if (errand->result != RLSHM_OK && !self->requested)
        log_line("job \"%s\" cannot be loaded: %s", errand->job_name, errand->error);
}

static const errand_step steps[] = {
    {read_manifest, true}, {list_arrivals, true}, {plan, false},    {build, true},
    {enrol, false},        {mark, true},          {replace, false}, {0}};
static const errand_kind kind = {"restore", true, steps, clean_up, ended};

static rlshm_result start(job_record *job, const char *name, uint64_t token, bool requested) {
    TRY(errand_await_none(job));
    if (memory_is_coming_back())
        return fail(RESULT_AGAIN, "removed memory to be freed");
    restore *self = malloc(sizeof *self);
    if (!self)
        return fail_memory();
    *self = (restore){.requested = requested,
                      .edition = requested ? token : random_entropy(),
                      .directory.fd = -1,
                      .revived.fd = -1};
    return errand_start(&self->errand, &kind, job, name, token);
}

static rlshm_result require_alone(const job_record *job, const holder *client) {
    clients_sweep();
    CATALOGUE_EACH(record, clients) {
        /* A client in another PID namespace has no pid here. */
        bool same_process = record->id == client->id || (record->pid == client->pid && client->pid != 0);
        if (record->job_id == job->id && !client_at(record)->dead && !same_process)
            return fail(
                RLSHM_E_DENIED,
                "job \"%s\" cannot be restored while pid %d is attached to it: end the other clients first",
                job->name, record->pid);
    }
    return RLSHM_OK;
}

/* The token becomes the edition, which is how a repeat is recognised after a restart. */
rlshm_result restore_serve(job_record *job, const char *name, const owner_call *call) {
    uint64_t token = call->head->values[0];
    rlshm_result result;
    if (errand_answer(job, token, NULL, &result))
        return result;
    if (job->edition == token)
        return RLSHM_OK;
    if (token == 0)
        return fail(RLSHM_E_SCHEMA, "the request has no token");
    TRY(require_alone(job, call->client));
    return start(job, name, token, true);
}

rlshm_result job_require_loaded(job_record *job, const holder *client) {
    const errand *busy = job_state_of(job)->errand;
    if (busy && busy->kind->replaces_contents)
        return errand_await_none(job);
    if (job->edition)
        return RLSHM_OK;
    rlshm_result result;
    if (!errand_answer(job, client->id, NULL, &result))
        return start(job, "", client->id, false);
    errand_forget(client->id); /* it may try again once the cause is mended */
    if (result != RLSHM_E_CORRUPT)
        return result;
    return fail(result,
                "%s. To go on from an earlier checkpoint, run `rlshm restore JOB NAME`; `rlshm checkpoint "
                "--list` has "
                "their names",
                rlshm_last_error());
}
