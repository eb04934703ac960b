/* Loading a checkpoint, for OP_RESTORE or for a job that is only on disk. This is a disk task, whose `steps`
 * are listed near the end of the file. The new resources are built beside the old ones under another
 * generation, and replace them by one store once every byte has been checked. */
#include "supervisor/restore.h"
#include "base/random.h"
#include "disk/chunk_reader.h"
#include "supervisor/image.h"
#include "supervisor/state_dir.h"

/* Replaces files that are missing or cut short, where another checkpoint has them whole. */
static void recover_files(const manifest_entry *entry, const directory *checkpoint) {
    for (const chunk *each = entry->chunks; each < entry->chunks + entry->head.chunk_count; each++)
        if (chunk_check_file(checkpoint, each) == RLSHM_E_CORRUPT)
            supervisor_recover_chunk(each, checkpoint);
}

static rlshm_result open_checkpoint(restore *self, const archive_item *chosen) {
    directory_close(&self->directory);
    manifest_deinit(&self->manifest);
    rlshm_result result =
        chosen->damage ? fail(RLSHM_E_CORRUPT, "%s", chosen->damage)
                       : archive_open_checkpoint(&self->disk_task.archive, chosen->number, &self->directory);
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
    const archive_item *chosen = archive_resume_point(&disk_task->archive);
    if (disk_task->name[0])
        TRY(archive_find(&disk_task->archive, disk_task->name, &chosen));
    if (!chosen && self->requested && (self->was_loaded || !self->losses))
        return fail(RLSHM_E_NOT_FOUND, "it has no checkpoint to go on from");
    /* A checkpoint is useless without its manifest, so a salvage goes on to the checkpoint before. */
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

/* Has each kind plan its images, and reserves their memory. */
static rlshm_result plan_images(disk_task *disk_task) {
    restore *self = (restore *)disk_task;
    uint64_t bytes = 0;
    for (size_t i = 0; i < self->count; i++) {
        const manifest_entry *entry = &self->items[i].entry;
        rlshm_result result = kind_plan_load(entry, &self->items[i].image);
        uint64_t more = image_prepare(self->items[i].image);
        bytes += MIN(more, UINT64_MAX - bytes);
        if (result != RLSHM_OK)
            return fail_within(RLSHM_E_CORRUPT, "\"%s\" in %s/" MANIFEST_NAME, entry->head.name,
                               self->items[i].directory->path);
        self->items[i].resource_id = catalogue_next_id();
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

static rlshm_result link_spilled(const restore_item *item) {
    const directory *root;
    AUTO_DIRECTORY spilled = DIRECTORY_NONE;
    TRY(supervisor_spill_root(&root));
    TRY(directory_make(root, SPILL_NAME(item->resource_id), &spilled));
    for (size_t i = 0; i < item->image->kept; i++)
        TRY(chunk_link(item->directory, &spilled, item->entry.chunks[i].id));
    return RLSHM_OK;
}

typedef struct {
    const restore_item *item;
    _Atomic uint64_t *done_bytes;
} item_read;

static rlshm_result read_chunks(void *context, image *image) {
    const item_read *read = context;
    const manifest_entry *entry = &read->item->entry;
    chunk_read into_image = {read->item->directory, store_span, .context = image};
    return chunks_read(&into_image, entry->chunks, entry->head.chunk_count, read->done_bytes);
}

static rlshm_result build_one(restore *self, const restore_item *item) {
    TRY(image_build(item->image, &item->entry, read_chunks, &(item_read){item, &self->disk_task.done_bytes}));
    fault_point("restore.built");
    return item->image->kept ? link_spilled(item) : RLSHM_OK;
}

/* Salvages the files of all resources first, since a resource's losses depend on those of its part. */
static rlshm_result salvage_files(restore *self) {
    for (restore_item *item = self->items; item < self->items + self->count; item++) {
        const entry_head *head = &item->entry.head;
        rlshm_result result = item->is_from_journal ? RLSHM_OK
                                                    : salvage_chunks(&item->entry, item->directory,
                                                                     &self->rebuilt, &item->damage);
        if (result != RLSHM_OK)
            return fail_within(result, "%s \"%s\"", kind_numbered(head->kind)->name, head->name);
        item->directory = &self->rebuilt;
    }
    return RLSHM_OK;
}

static restore_item *part_of(const restore *self, const entry_head *whole) {
    for (restore_item *item = self->items; item < self->items + self->count; item++)
        if (kind_numbered(item->entry.head.kind)->part_of == whole->kind &&
            strcmp(item->entry.head.name, whole->name) == 0)
            return item;
    return NULL;
}

static rlshm_result salvage_one(restore *self, restore_item *item) {
    const entry_head *head = &item->entry.head;
    const resource_kind *kind = kind_numbered(head->kind);
    damage_list *damage = &item->damage;
    restore_item *part = item->image->needs_lost ? part_of(self, head) : NULL;
    if (part && part->damage.count)
        TRY(salvage_dependents(&item->entry, item->image, &part->entry, &part->damage, &self->rebuilt,
                               damage));
    if (kind->part_of && item->image->mend) /* its loss is reported as that of the whole */
        return build_one(self, item);
    json_t *loss =
        damage->count ? loss_add(self->losses, kind->name, head->name, "everything", damage->cause) : NULL;
    item->is_left_out = loss && !item->image->mend;
    if (item->is_left_out)
        return RLSHM_OK;
    TRY(build_one(self, item));
    if (item->image->mend)
        item->image->mend(item->image, damage->runs, damage->count, loss);
    return RLSHM_OK;
}

static rlshm_result build_all(disk_task *disk_task) {
    restore *self = (restore *)disk_task;
    if (self->losses)
        TRY(salvage_files(self));
    for (size_t i = 0; i < self->count; i++) {
        const entry_head *head = &self->items[i].entry.head;
        rlshm_result result =
            self->losses ? salvage_one(self, &self->items[i]) : build_one(self, &self->items[i]);
        if (result != RLSHM_OK)
            return fail_within(result, "%s \"%s\"", kind_numbered(head->kind)->name, head->name);
    }
    return RLSHM_OK;
}

/* Enters the loaded resources in the catalogue under the new generation, in place of the memory that was
 * reserved for them. Clients see them only after switch_generation(). */
static rlshm_result add_resources(disk_task *disk_task) {
    restore *self = (restore *)disk_task;
    memory_unreserve(self->reserved_bytes);
    self->reserved_bytes = 0;
    server_resource *resource;
    for (const restore_item *each = self->items; each < self->items + self->count; each++)
        if (!each->is_left_out)
            TRY(image_install(each->image, disk_task->job, self->generation, &each->entry, each->resource_id,
                              &resource));
    return RLSHM_OK;
}

/* Records on disk that the job resumes from this checkpoint after a power cut, and not from a newer one. */
static rlshm_result mark_resume_point(disk_task *disk_task) {
    const restore *self = (restore *)disk_task;
    const archive_item *would_be = archive_resume_point(&disk_task->archive);
    for (size_t i = 0; i < self->unused_journal_count; i++)
        TRY(journal_delete(&disk_task->archive.directory, self->unused_journals[i].text));
    return self->number == (would_be ? would_be->number : 0)
               ? RLSHM_OK
               : archive_mark_resume_point(&disk_task->archive, self->number);
}

static rlshm_result switch_generation(disk_task *disk_task) {
    const restore *self = (restore *)disk_task;
    job_record *job = disk_task->job;
    job->origin = 0;
    fault_point("restore.replacing");
    atomic_store(&job->generation, self->generation);
    fault_point("restore.replaced");
    /* A salvaged checkpoint has damaged files, so it must not be the base of the next. */
    job->origin = self->losses ? 0 : self->number;
    job->saved_changes = self->number && self->rebuilt.fd < 0 ? job_changes_saved_now(job) : job->changes - 1;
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
    resources_mark_segments();
    return RLSHM_OK;
}

static void clean_up(disk_task *disk_task) {
    restore *self = (restore *)disk_task;
    const directory *root;
    for (restore_item *each = self->items; each && each->image; each++) {
        if (disk_task->result != RLSHM_OK && each->image->kept && supervisor_spill_root(&root) == RLSHM_OK)
            directory_remove(root, SPILL_NAME(each->resource_id));
        image_free(each->image);
        free(each->damage.runs);
    }
    for (size_t i = 0; self->items && i < self->count && self->items[i].is_from_journal; i++) {
        free(self->items[i].entry.spec);
        free(self->items[i].entry.chunks);
    }
    free(self->items);
    free(self->unused_journals);
    json_decref(self->losses);
    disk_room_unpin(&self->pin);
    archive_abandon(&disk_task->archive, &self->rebuilt);
    directory_close(&self->rebuilt);
    manifest_deinit(&self->manifest);
    directory_close(&self->directory);
}

static void ended(disk_task *disk_task) {
    const restore *self = (restore *)disk_task;
    memory_unreserve(self->reserved_bytes);
    resources_keep_generation(disk_task->job->id, disk_task->job->generation);
    job_state_of(disk_task->job)->distrusts_disk |=
        disk_task->result == RLSHM_E_CORRUPT && disk_task->job->generation;
    if (disk_task->result == RESULT_AGAIN) /* memory is short for now, so the repeated request starts over */
        disk_task_forget(disk_task->token);
    else if (disk_task->result != RLSHM_OK && !self->requested)
        log_line("job \"%s\" cannot be loaded: %s", disk_task->job_name, disk_task->error);
}

static const disk_task_step steps[] = {{read_manifest, .on_thread = true},
                                       {restore_choose_sources, .on_thread = true},
                                       {plan_images},
                                       {build_all, .on_thread = true},
                                       {add_resources},
                                       {disk_task_claim_ticket},
                                       {mark_resume_point, .on_thread = true},
                                       {switch_generation},
                                       {0}};
static const disk_task_kind kind = {
    .what = "restore", .replaces_contents = true, .steps = steps, .clean_up = clean_up, .ended = ended};

/* `call` is NULL when a job that is only on disk is loaded. */
static rlshm_result start(job_record *job, const char *name, uint64_t token, const server_call *call) {
    TRY(disk_task_await_none(job));
    if (memory_is_being_freed())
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
                      .rebuilt.fd = -1};
    return disk_task_start(&self->disk_task, &kind, job, name, token);
}

/* Answers a restore that the last supervisor finished. Any list of losses was lost with that supervisor. */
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
    if (request->salvages && !*call->name && job->generation)
        return fail(RLSHM_E_SCHEMA,
                    "job \"%s\" is loaded, so a salvage would only discard its changes since the last "
                    "checkpoint. To go back to a checkpoint, give its name",
                    job->name);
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
    /* A load has no token of its own, so the client's id serves as one. */
    if (!disk_task_answer(job, client->id, NULL, &result))
        return start(job, "", client->id, NULL);
    disk_task_forget(client->id); /* the client may try again once the cause is fixed */
    if (result != RLSHM_E_CORRUPT)
        return result;
    return fail(
        result,
        "%.700s. To load all that is whole, run `rlshm restore` on the job with --salvage, or call "
        "restore(salvage=True) after attaching with defer_load=True. To go on from an earlier checkpoint, "
        "give either its name",
        rlshm_last_error());
}
