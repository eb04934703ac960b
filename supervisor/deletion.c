/* Deleting a checkpoint, and destroying a job. */
#include "supervisor/disk_task.h"
#include "supervisor/state_dir.h"

typedef struct {
    disk_task disk_task;
    uint64_t up_to; /* the highest number that a deleted checkpoint may have */
} deletion;

rlshm_result deletion_find(job_record *job, const server_call *call) {
    checkpoint_number *answer = call->reply->fields;
    AUTO_ARCHIVE stored = ARCHIVE_NONE;
    const archive_item *found;
    TRY(state_dir_archive(job->name, false, &stored));
    rlshm_result result = archive_find(&stored, call->name, &found);
    if (result != RLSHM_OK)
        return fail_within(result, "job \"%s\"", job->name);
    answer->number = found->number;
    return RLSHM_OK;
}

/* Deletes the oldest first, so that a crash never brings back a checkpoint that was replaced. */
static rlshm_result delete_checkpoint(disk_task *disk_task) {
    TRY(state_dir_archive(disk_task->job_name, false, &disk_task->archive));
    for (const archive_item *item = disk_task->archive.items;
         item < disk_task->archive.items + disk_task->archive.count; item++)
        if (!item->is_marker && item->number <= ((deletion *)disk_task)->up_to &&
            strcmp(item->head.name, disk_task->name) == 0)
            TRY(archive_delete(&disk_task->archive, item->number));
    return RLSHM_OK;
}

/* Marks the job as changed, because the deleted checkpoint may have been the only copy of its present
 * state. */
static void checkpoint_deleted(disk_task *disk_task) {
    disk_task->job->saved_changes = disk_task->job->changes - 1;
}

/* The files are deleted before the memory. If the supervisor dies in between, the client repeats the
 * request. */
static rlshm_result destroy_on_disk(disk_task *disk_task) {
    return archive_destroy(state_dir_jobs(), disk_task->job_name);
}

static void destroyed_on_disk(disk_task *disk_task) {
    if (disk_task->result != RLSHM_OK)
        return;
    job_drop(disk_task->job);
    state_dir_drop_journals(disk_task->job_name, NULL); /* a journal may have been rewritten meanwhile */
}

static const disk_task_step checkpoint_steps[] = {
    {disk_task_claim_ticket}, {delete_checkpoint, .on_thread = true}, {0}};
static const disk_task_kind of_checkpoint = {
    .what = "deletion", .steps = checkpoint_steps, .ended = checkpoint_deleted};

static const disk_task_step job_steps[] = {
    {disk_task_claim_ticket}, {destroy_on_disk, .on_thread = true}, {0}};
static const disk_task_kind of_job = {
    .what = "deletion", .replaces_contents = true, .steps = job_steps, .ended = destroyed_on_disk};

static rlshm_result start(const disk_task_kind *kind, job_record *job, uint64_t up_to,
                          const server_call *call) {
    TRY(disk_task_await_none(job));
    deletion *self = calloc(1, sizeof *self);
    if (!self)
        return fail_memory();
    self->disk_task.client_id = call->client->id;
    self->up_to = up_to;
    return disk_task_start(&self->disk_task, kind, job, call->name, call->token);
}

rlshm_result deletion_serve_checkpoint(job_record *job, const server_call *call) {
    const checkpoint_number *newest = call->fields;
    rlshm_result result;
    if (disk_task_answer(job, call->token, NULL, &result))
        return result;
    return start(&of_checkpoint, job, newest->number, call);
}

rlshm_result deletion_serve_job(job_record *job, const server_call *call) {
    const remove_request *request = call->fields;
    rlshm_result result;
    if (disk_task_answer(job, call->token, NULL, &result))
        return result;
    if (!request->force)
        TRY(clients_require_no_other_writer(job, call->client, NULL, "end that process, or pass force=True"));
    if (state_dir_jobs())
        return start(&of_job, job, 0, call);
    TRY(disk_task_await_none(job)); /* a task that is about to fail still uses the job's record */
    job_drop(job);
    return RLSHM_OK;
}
