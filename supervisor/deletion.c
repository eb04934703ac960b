/* Deleting a checkpoint, and destroying a job. */
#include "supervisor/disk_task.h"
#include "supervisor/state_dir.h"

typedef struct {
    disk_task disk_task;
    uint64_t up_to;
} deletion;

rlshm_result deletion_find(job_record *job, const server_call *call) {
    checkpoint_number *answer = call->reply->fields;
    AUTO_ARCHIVE stored = ARCHIVE_NONE;
    const archived *found;
    TRY(state_dir_archive(job->name, false, &stored));
    rlshm_result result = archive_find(&stored, call->name, &found);
    if (result != RLSHM_OK)
        return fail_within(result, "job \"%s\"", job->name);
    answer->number = found->number;
    return RLSHM_OK;
}

/* Oldest first, so that one which was replaced never takes its successor's place. */
static rlshm_result delete_checkpoint(disk_task *disk_task) {
    TRY(state_dir_archive(disk_task->job_name, false, &disk_task->archive));
    for (const archived *item = disk_task->archive.items;
         item < disk_task->archive.items + disk_task->archive.count; item++)
        if (!item->is_marker && item->number <= ((deletion *)disk_task)->up_to &&
            strcmp(item->head.name, disk_task->name) == 0)
            TRY(archive_delete(&disk_task->archive, item->number));
    return RLSHM_OK;
}

/* It may have been the only copy of the job as it is. */
static void checkpoint_deleted(disk_task *disk_task) {
    disk_task->job->saved_changes = disk_task->job->changes - 1;
}

/* The disk goes first. If the supervisor dies before the memory follows, the request is repeated. */
static rlshm_result destroy_on_disk(disk_task *disk_task) {
    return archive_destroy(state_dir_jobs(), disk_task->job_name);
}

static void destroyed_on_disk(disk_task *disk_task) {
    if (disk_task->result != RLSHM_OK)
        return;
    job_drop(disk_task->job);
    state_dir_drop_journals(disk_task->job_name, NULL); /* one may have been replaced meanwhile */
}

static const disk_task_step deleting[] = {{disk_task_claim_ticket, false}, {delete_checkpoint, true}, {0}},
                            destroying[] = {{disk_task_claim_ticket, false}, {destroy_on_disk, true}, {0}};
static const disk_task_kind of_checkpoint = {"deletion", false, deleting, NULL, checkpoint_deleted};
static const disk_task_kind of_job = {"deletion", true, destroying, NULL, destroyed_on_disk};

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
    job_drop(job);
    return RLSHM_OK;
}
