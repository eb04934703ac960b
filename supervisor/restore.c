/* Loading a checkpoint, for a restore or for a job that is only on disk. The new things are built beside
 * the old under another edition, and replace them by one store once every byte has been checked. */
#include "disk/chunk_reader.h"
#include "shm/random.h"
#include "supervisor/errand.h"
#include "supervisor/state_dir.h"

typedef struct {
    image *image;
    uint64_t thing_id;
} arrival;

typedef struct {
    errand errand;
    bool requested; /* else the job is coming back */
    uint64_t edition, number, reserved_bytes;
    directory directory;
    manifest manifest;
    arrival *arrivals; /* for each entry */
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

static rlshm_result plan_one(const manifest_entry *entry, image **out) {
    if (entry->head.kind == KIND_ANY || entry->head.kind >= KIND_COUNT ||
        entry->head.spec_bytes > MAX_PAYLOAD)
        return fail(RLSHM_E_CORRUPT, "it is of a kind that this rlshm does not know");
    TRY(thing_name_check("stored", entry->head.name));
    return owners[entry->head.kind]->load(entry, out);
}

static rlshm_result plan(errand *errand) {
    restore *self = (restore *)errand;
    uint64_t bytes = 0;
    self->arrivals = calloc(self->manifest.head.entry_count + 1, sizeof *self->arrivals);
    if (!self->arrivals)
        return fail_memory();
    for (size_t i = 0; i < self->manifest.head.entry_count; i++) {
        const manifest_entry *entry = &self->manifest.entries[i];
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
                               self->directory.path);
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

static rlshm_result link_spilled(const restore *self, const manifest_entry *entry, const arrival *arrival) {
    const directory *root;
    AUTO_DIRECTORY spilled = DIRECTORY_NONE;
    TRY(owned_spill_root(&root));
    TRY(directory_make(root, SPILL_NAME(arrival->thing_id), &spilled));
    for (size_t i = 0; i < arrival->image->kept; i++)
        TRY(chunk_link(&self->directory, &spilled, entry->chunks[i].id));
    return RLSHM_OK;
}

static rlshm_result build_one(restore *self, const manifest_entry *entry, const arrival *arrival) {
    image *image = arrival->image;
    for (size_t slot = 0; slot < IMAGE_PARTS; slot++)
        if (image->parts[slot].spec.bytes)
            TRY(segment_begin(&image->parts[slot].spec, &image->parts[slot].segment));
    TRY(chunks_read(&(reading){&self->directory, store_span, NULL, image}, entry->chunks,
                    entry->head.chunk_count, &self->errand.done_bytes));
    for (size_t slot = 0; slot < IMAGE_PARTS; slot++)
        TRY(segment_finish(&image->parts[slot].segment));
    if (image->finish)
        image->finish(image, entry);
    fault_point("restore.built");
    return image->kept ? link_spilled(self, entry, arrival) : RLSHM_OK;
}

static rlshm_result build(errand *errand) {
    restore *self = (restore *)errand;
    for (size_t i = 0; i < self->manifest.head.entry_count; i++) {
        const entry_head *head = &self->manifest.entries[i].head;
        rlshm_result result = build_one(self, &self->manifest.entries[i], &self->arrivals[i]);
        if (result != RLSHM_OK)
            return fail_within(result, "%s \"%s\"", thing_kind_name(head->kind), head->name);
    }
    return RLSHM_OK;
}

static rlshm_result enrol(errand *errand) {
    restore *self = (restore *)errand;
    memory_unreserve(self->reserved_bytes);
    self->reserved_bytes = 0;
    for (size_t i = 0; i < self->manifest.head.entry_count; i++) {
        const manifest_entry *entry = &self->manifest.entries[i];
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
    job->saved_changes = self->number ? job_changes_saved_now(job) : job->changes - 1;
    things_keep_edition(job->id, self->edition);
    CATALOGUE_EACH(record, things) {
        if (thing_is_in(record, job))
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
    free(self->arrivals);
    manifest_deinit(&self->manifest);
    directory_close(&self->directory);
}

static void ended(errand *errand) {
    const restore *self = (restore *)errand;
    memory_unreserve(self->reserved_bytes);
    things_keep_edition(errand->job->id, errand->job->edition);
    job_state_of(errand->job)->distrusts_disk |= errand->result == RLSHM_E_CORRUPT && errand->job->edition;
    if (errand->result != RLSHM_OK && !self->requested)
        log_line("job \"%s\" cannot be loaded: %s", errand->job_name, errand->error);
}

static const errand_step steps[] = {
    {read_manifest, true}, {plan, false}, {build, true}, {enrol, false}, {mark, true}, {replace, false}, {0}};
static const errand_kind kind = {"restore", true, steps, clean_up, ended};

static rlshm_result start(job_record *job, const char *name, uint64_t token, bool requested) {
    TRY(errand_await_none(job));
    if (memory_is_coming_back())
        return fail(RESULT_AGAIN, "removed memory to be freed");
    restore *self = malloc(sizeof *self);
    if (!self)
        return fail_memory();
    *self = (restore){
        .requested = requested, .edition = requested ? token : random_entropy(), .directory.fd = -1};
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
