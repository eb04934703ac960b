/* Deleting a checkpoint, and destroying a job. */
#include "supervisor/errand.h"
#include "supervisor/state_dir.h"

typedef struct {
    errand errand;
    uint64_t up_to;
} deletion;

rlshm_result deletion_find(const job_record *job, const char *name, const owner_call *call) {
    AUTO_ARCHIVE stored = ARCHIVE_NONE;
    const archived *found;
    TRY(state_dir_archive(job->name, false, &stored));
    rlshm_result result = archive_find(&stored, name, &found);
    if (result != RLSHM_OK)
        return fail_within(result, "job \"%s\"", job->name);
    call->reply->head.subject = found->number;
    return RLSHM_OK;
}

/* Oldest first, so that one which was replaced never takes its successor's place. */
static rlshm_result delete_checkpoint(errand *errand) {
    TRY(state_dir_archive(errand->job_name, false, &errand->archive));
    for (const archived *item = errand->archive.items; item < errand->archive.items + errand->archive.count;
         item++)
        if (!item->is_marker && item->number <= ((deletion *)errand)->up_to &&
            strcmp(item->head.name, errand->name) == 0)
            TRY(archive_delete(&errand->archive, item->number));
    return RLSHM_OK;
}

/* It may have been the only copy of the job as it is. */
static void checkpoint_deleted(errand *errand) {
    errand->job->saved_changes = errand->job->changes - 1;
}

/* The disk goes first. If the supervisor dies before the memory follows, the request is repeated. */
static rlshm_result destroy_on_disk(errand *errand) {
    return archive_destroy(state_dir_jobs(), errand->job_name);
}

static void destroyed_on_disk(errand *errand) {
    if (errand->result != RLSHM_OK)
        return;
    job_drop(errand->job);
    state_dir_drop_journals(errand->job_name, NULL); /* one may have been replaced meanwhile */
}

static const errand_step deleting[] = {{errand_claim_ticket, false}, {delete_checkpoint, true}, {0}},
                         destroying[] = {{errand_claim_ticket, false}, {destroy_on_disk, true}, {0}};
static const errand_kind of_checkpoint = {"deletion", false, deleting, NULL, checkpoint_deleted};
static const errand_kind of_job = {"deletion", true, destroying, NULL, destroyed_on_disk};

rlshm_result deletion_serve(job_record *job, const char *name, const owner_call *call) {
    bool is_job = call->head->op == OP_DESTROY;
    rlshm_result result;
    if (errand_answer(job, call->head->values[0], NULL, &result))
        return result;
    if (is_job && !call->head->values[1])
        TRY(clients_require_no_other_writer(job, call->client, NULL, "end that process, or pass force=True"));
    if (is_job && !state_dir_jobs()) {
        job_drop(job);
        return RLSHM_OK;
    }
    TRY(errand_await_none(job));
    deletion *self = calloc(1, sizeof *self);
    if (!self)
        return fail_memory();
    self->errand.client_id = call->client->id;
    self->up_to = call->head->subject;
    return errand_start(&self->errand, is_job ? &of_job : &of_checkpoint, job, name, call->head->values[0]);
}
