/* Loading a checkpoint, for a restore or for a job that is only on disk. The new resources are built beside
 * the old under another generation, and replace them by one store once every byte has been checked. */
#include "supervisor/restore.h"
#include "base/random.h"
#include "disk/chunk_reader.h"
#include "supervisor/state_dir.h"

/* A file that is missing or cut short may be whole in another checkpoint. */
static void recover_files(const manifest_entry *entry, const directory *checkpoint) {
    for (const chunk *each = entry->chunks; each < entry->chunks + entry->head.chunk_count; each++)
        if (chunk_check_file(checkpoint, each) == RLSHM_E_CORRUPT)
            supervisor_recover_chunk(each, checkpoint);
}

static rlshm_result open_checkpoint(restore *self, const archived *chosen) {
    directory_close(&self->directory);
    manifest_deinit(&self->manifest);
    rlshm_result result = chosen->damage
                              ? fail(RLSHM_E_CORRUPT, "%s", chosen->damage)
                              : archive_enter(&self->disk_task.archive, chosen->number, &self->directory);
    if (result == RLSHM_OK)
        result = manifest_read(&self->directory, &self->manifest);
    if (result != RLSHM_OK)
        self->manifest.head = (manifest_head){0};
    self->number = result == RLSHM_OK ? chosen->number : 0;
    self->disk_task.total_bytes = self->manifest.head.data_bytes;
    for (size_t i = 0; i < self->manifest.head.entry_count; i++)
        recover_files(&self->manifest.entries[i], &self->directory);
    return result;
}

static rlshm_result read_manifest(disk_task *disk_task) {
    restore *self = (restore *)disk_task;
    disk_room_pin(&self->pin, disk_task->job_name);
    TRY(state_dir_archive(disk_task->job_name, false, &disk_task->archive));
    const archived *chosen = archive_resume_point(&disk_task->archive);
    if (disk_task->name[0])
        TRY(archive_find(&disk_task->archive, disk_task->name, &chosen));
    if (!chosen && self->requested && (self->was_loaded || !self->losses))
        return fail(RLSHM_E_NOT_FOUND, "it has no checkpoint to go on from");
    /* Nothing can be had of a checkpoint without its manifest, so a salvage goes on to the one before. */
    for (archive earlier = disk_task->archive; chosen; chosen = archive_resume_point(&earlier)) {
        rlshm_result result = open_checkpoint(self, chosen);
        earlier.count = (size_t)(chosen - earlier.items);
        bool has_other_source = archive_resume_point(&earlier) || (earlier.journals && !self->was_loaded);
        if (result != RLSHM_E_CORRUPT || !self->losses || disk_task->name[0] || !has_other_source)
            return result;
        loss_add(self->losses, "checkpoint", chosen->head.name, "everything", rlshm_last_error());
    }
    return RLSHM_OK;
}

static rlshm_result plan(disk_task *disk_task) {
    restore *self = (restore *)disk_task;
    uint64_t bytes = 0;
    for (size_t i = 0; i < self->count; i++) {
        const manifest_entry *entry = &self->arrivals[i].entry;
        rlshm_result result = kind_plan_load(entry, &self->arrivals[i].image);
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
        self->arrivals[i].resource_id = catalogue_next_id();
    }
    TRY(memory_reserve(bytes, disk_task->job->generation
                                  ? "the old contents stay until the new are whole, so remove what it has "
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
    TRY(supervisor_spill_root(&root));
    TRY(directory_make(root, SPILL_NAME(arrival->resource_id), &spilled));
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
    TRY(chunks_read(&(chunk_read){arrival->directory, store_span, NULL, image}, entry->chunks,
                    entry->head.chunk_count, &self->disk_task.done_bytes));
    for (size_t slot = 0; slot < IMAGE_PARTS; slot++)
        TRY(segment_finish(&image->parts[slot].segment));
    if (image->finish)
        image->finish(image, entry);
    fault_point("restore.built");
    return image->kept ? link_spilled(arrival) : RLSHM_OK;
}

static void damage_list_deinit(damage_list *list) {
    free(list->runs);
}

static rlshm_result salvage_one(restore *self, arrival *arrival) {
    const entry_head *head = &arrival->entry.head;
    AUTO(damage_list_deinit) damage_list damage = {0};
    if (!arrival->is_from_journal)
        TRY(salvage_chunks(&arrival->entry, arrival->directory, &self->revived, &damage));
    arrival->directory = &self->revived;
    json_t *loss = damage.count ? loss_add(self->losses, kind_numbered(head->kind)->name, head->name,
                                           "everything", damage.cause)
                                : NULL;
    arrival->is_left_out = loss && !arrival->image->mend;
    if (arrival->is_left_out)
        return RLSHM_OK;
    TRY(build_one(self, arrival));
    if (arrival->image->mend)
        arrival->image->mend(arrival->image, damage.runs, damage.count, loss);
    return RLSHM_OK;
}

static rlshm_result build(disk_task *disk_task) {
    restore *self = (restore *)disk_task;
    for (size_t i = 0; i < self->count; i++) {
        const entry_head *head = &self->arrivals[i].entry.head;
        rlshm_result result =
            self->losses ? salvage_one(self, &self->arrivals[i]) : build_one(self, &self->arrivals[i]);
        if (result != RLSHM_OK)
            return fail_within(result, "%s \"%s\"", kind_numbered(head->kind)->name, head->name);
    }
    return RLSHM_OK;
}

static rlshm_result enrol(disk_task *disk_task) {
    restore *self = (restore *)disk_task;
    memory_unreserve(self->reserved_bytes);
    self->reserved_bytes = 0;
    for (size_t i = 0; i < self->count; i++) {
        const manifest_entry *entry = &self->arrivals[i].entry;
        image *image = self->arrivals[i].image;
        server_resource *resource;
        if (self->arrivals[i].is_left_out)
            continue;
        TRY(resource_add(disk_task->job, self->generation, entry, self->arrivals[i].resource_id, NULL,
                         &resource));
        resource->settled = true;
        for (uint32_t slot = 0; slot < IMAGE_PARTS; slot++)
            if (image->parts[slot].spec.bytes)
                TRY(memory_enrol(resource, slot, &image->parts[slot].spec, image->parts[slot].attributes,
                                 &image->parts[slot].segment, NULL));
    }
    return RLSHM_OK;
}

/* So that after a power cut the job comes back from this checkpoint, and not from a newer one. */
static rlshm_result mark(disk_task *disk_task) {
    const restore *self = (restore *)disk_task;
    const archived *would_be = archive_resume_point(&disk_task->archive);
    for (size_t i = 0; i < self->unused_count; i++)
        TRY(journal_delete(&disk_task->archive.directory, self->unused[i].text));
    return self->number == (would_be ? would_be->number : 0)
               ? RLSHM_OK
               : archive_mark(&disk_task->archive, self->number);
}

static rlshm_result replace(disk_task *disk_task) {
    const restore *self = (restore *)disk_task;
    job_record *job = disk_task->job;
    job->origin = 0;
    fault_point("restore.replacing");
    atomic_store(&job->generation, self->generation);
    fault_point("restore.replaced");
    job->origin =
        self->losses ? 0 : self->number; /* a salvaged checkpoint has files that must not be shared */
    job->saved_changes = self->number && self->revived.fd < 0 ? job_changes_saved_now(job) : job->changes - 1;
    resources_keep_generation(job->id, self->generation);
    if (self->losses) {
        job_state_of(job)->checkpoint_due_ns = clock_ns();
        disk_task->answer = losses_report(job->name, self->losses);
    }
    if (self->requested && !self->keeps_journals)
        state_dir_drop_journals(job->name, NULL);
    CATALOGUE_EACH(record, resources) {
        if (resource_is_in(record, job) && kind_of(record)->recover)
            kind_of(record)->recover(resource_at(record));
    }
    resources_mark();
    return RLSHM_OK;
}

static void clean_up(disk_task *disk_task) {
    restore *self = (restore *)disk_task;
    const directory *root;
    for (arrival *each = self->arrivals; each && each->image; each++) {
        for (size_t slot = 0; slot < IMAGE_PARTS; slot++)
            segment_close(&each->image->parts[slot].segment);
        if (disk_task->result != RLSHM_OK && each->image->kept && supervisor_spill_root(&root) == RLSHM_OK)
            directory_remove(root, SPILL_NAME(each->resource_id));
        free(each->image);
    }
    for (size_t i = 0; self->arrivals && i < self->count && self->arrivals[i].is_from_journal; i++) {
        free(self->arrivals[i].entry.spec);
        free(self->arrivals[i].entry.chunks);
    }
    free(self->arrivals);
    free(self->unused);
    json_decref(self->losses);
    disk_room_unpin(&self->pin);
    archive_abandon(&disk_task->archive, &self->revived);
    directory_close(&self->revived);
    manifest_deinit(&self->manifest);
    directory_close(&self->directory);
}

static void ended(disk_task *disk_task) {
    const restore *self = (restore *)disk_task;
    memory_unreserve(self->reserved_bytes);
    resources_keep_generation(disk_task->job->id, disk_task->job->generation);
    job_state_of(disk_task->job)->distrusts_disk |=
        disk_task->result == RLSHM_E_CORRUPT && disk_task->job->generation;
    if (disk_task->result == RESULT_AGAIN) /* for memory, so its request begins another */
        disk_task_forget(disk_task->token);
    else if (disk_task->result != RLSHM_OK && !self->requested)
        log_line("job \"%s\" cannot be loaded: %s", disk_task->job_name, disk_task->error);
}

static const disk_task_step steps[] = {{read_manifest, true},
                                       {restore_list_arrivals, true},
                                       {plan, false},
                                       {build, true},
                                       {enrol, false},
                                       {disk_task_claim_ticket, false},
                                       {mark, true},
                                       {replace, false},
                                       {0}};
static const disk_task_kind kind = {"restore", true, steps, clean_up, ended};

/* `call` is NULL if the job is coming back. */
static rlshm_result start(job_record *job, const char *name, uint64_t token, const server_call *call) {
    TRY(disk_task_await_none(job));
    if (memory_is_coming_back())
        return fail(RESULT_AGAIN, "removed memory to be freed");
    const restore_request *request = call ? call->fields : NULL;
    restore *self = malloc(sizeof *self);
    if (!self)
        return fail_memory();
    *self = (restore){.disk_task.client_id = call ? call->client->id : 0,
                      .requested = call != NULL,
                      .was_loaded = job->generation != 0,
                      .losses = request && request->salvages ? json_array() : NULL,
                      .generation = call ? token : random_entropy(),
                      .directory.fd = -1,
                      .revived.fd = -1};
    return disk_task_start(&self->disk_task, &kind, job, name, token);
}

/* The list of a salvage's losses ended with the supervisor that made it. */
static rlshm_result answer_after_restart(const job_record *job, const server_call *call) {
    AUTO(json_decrefp) json_t *losses = json_array();
    loss_add(losses, "job", job->name, "unknown", "the supervisor restarted: its log has the list");
    call->reply->payload_bytes = json_dumpb(losses, call->reply->payload, MAX_PAYLOAD, JSON_COMPACT);
    return RLSHM_OK;
}

/* The token becomes the generation, which is how a repeat is recognised after a restart. */
rlshm_result restore_serve(job_record *job, const server_call *call) {
    const restore_request *request = call->fields;
    uint64_t token = call->token;
    rlshm_result result;
    if (disk_task_answer(job, token, call->reply, &result))
        return result == RLSHM_E_CORRUPT && !request->salvages
                   ? fail(result, "%.900s. To load all that is whole, restore with --salvage or salvage=True",
                          rlshm_last_error())
                   : result;
    if (job->generation == token)
        return answer_after_restart(job, call);
    if (token == 0)
        return fail(RLSHM_E_SCHEMA, "the request has no token");
    TRY(clients_require_no_other_writer(job, call->client, NULL, "end the other clients before a restore"));
    return start(job, call->name, token, call);
}

rlshm_result job_require_loaded(job_record *job, const client_info *client) {
    const disk_task *busy = job_state_of(job)->disk_task;
    if (busy && busy->kind->replaces_contents)
        return disk_task_await_none(job);
    if (job->generation)
        return RLSHM_OK;
    rlshm_result result;
    if (!disk_task_answer(job, client->id, NULL, &result))
        return start(job, "", client->id, NULL);
    disk_task_forget(client->id); /* it may try again once the cause is mended */
    if (result != RLSHM_E_CORRUPT)
        return result;
    return fail(
        result,
        "%.700s. To load all that is whole, run `rlshm restore` on the job with --salvage, or call "
        "restore(salvage=True) after attaching with defer_load=True. To go on from an earlier checkpoint, "
        "give either its name",
        rlshm_last_error());
}
