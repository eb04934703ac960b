#include "supervisor/disk_task.h"

#include "supervisor/state_dir.h"

/* The outcomes of the latest tasks are kept in a ring. A client normally asks within moments, and a
 * checkpoint's outcome can also be found on disk. */
#define KEPT_OUTCOMES 1024

static struct outcome {
    uint64_t job_id, token;
    rlshm_result result;
    char *text;
} outcomes[KEPT_OUTCOMES];

static void take_result(disk_task *disk_task, rlshm_result result) {
    disk_task->step++;
    disk_task->result = result;
    if (result != RLSHM_OK && result != RESULT_DONE)
        snprintf(disk_task->error, sizeof disk_task->error, "%s", rlshm_last_error());
}

static bool has_steps_left(const disk_task *disk_task) {
    return disk_task->result == RLSHM_OK && disk_task->step->run && !disk_task->cleaned;
}

/* Releases the task's resources, and reads the job's checkpoint figures for the status. */
static void clean_up(disk_task *disk_task) {
    if (disk_task->result == RESULT_DONE)
        disk_task->result = RLSHM_OK;
    if (disk_task->kind->clean_up)
        disk_task->kind->clean_up(disk_task);
    archive_close(&disk_task->archive);
    if (state_dir_archive(disk_task->job_name, false, &disk_task->archive) == RLSHM_OK) {
        const archive_item *latest = archive_resume_point(&disk_task->archive);
        disk_task->checkpoint_bytes = archive_disk_bytes(&disk_task->archive);
        disk_task->checkpoint_time_ns = latest ? latest->head.time_ns : 0;
        disk_task->checkpoint_is_automatic = latest && latest->head.automatic;
    }
    archive_close(&disk_task->archive);
    disk_task->cleaned = true;
}

static void run_on_thread(task *task) {
    disk_task *self = (disk_task *)task;
    while (has_steps_left(self) && self->step->on_thread)
        take_result(self, self->step->run(self));
    if (!has_steps_left(self))
        clean_up(self);
}

static void finish(disk_task *disk_task) {
    static size_t next;
    struct outcome *kept = &outcomes[next++ % KEPT_OUTCOMES];
    free(kept->text);
    const char *answer = disk_task->answer ? disk_task->answer : disk_task->name;
    *kept = (struct outcome){.job_id = disk_task->job->id,
                             .token = disk_task->token,
                             .result = disk_task->result,
                             .text = strdup(disk_task->result == RLSHM_OK ? answer : disk_task->error)};
    job_state_of(disk_task->job)->disk_task = NULL;
    disk_task->job->checkpoint_bytes = disk_task->checkpoint_bytes;
    disk_task->job->checkpoint_time_ns = disk_task->checkpoint_time_ns;
    disk_task->job->checkpoint_is_automatic = disk_task->checkpoint_is_automatic;
    error_set("%s", disk_task->error);
    disk_task->kind->ended(disk_task);
    free(disk_task->answer);
    free(disk_task);
    clients_wake();
    jobs_changed();
}

/* Runs the steps that belong on the loop, and then hands the task to a thread, after which this runs
 * again. */
static void run_on_loop(task *task) {
    disk_task *self = (disk_task *)task;
    while (has_steps_left(self) && !self->step->on_thread)
        take_result(self, self->step->run(self));
    clients_wake();
    if (!self->cleaned) {
        rlshm_result started = task_start(task);
        if (started == RLSHM_OK)
            return;
        if (has_steps_left(self))
            take_result(self, started);
        clean_up(self);
    }
    finish(self);
}

rlshm_result disk_task_claim_ticket(disk_task *disk_task) {
    client *caller = client_by_id(disk_task->client_id);
    if (disk_task->client_id && !(caller && ticket_claim(&caller->area->hazards, disk_task->token)))
        return fail(RESULT_STALE, "its caller has given up");
    disk_task->client_id = 0;
    fault_point("disk_task.claimed");
    return RLSHM_OK;
}

rlshm_result disk_task_start(disk_task *disk_task, const disk_task_kind *kind, job_record *job,
                             const char *name, uint64_t token) {
    ASSERT(!job_state_of(job)->disk_task);
    disk_task->task = (task){.run = run_on_thread, .done = run_on_loop};
    disk_task->kind = kind;
    disk_task->step = kind->steps;
    disk_task->job = job;
    disk_task->token = token;
    disk_task->archive = ARCHIVE_NONE;
    snprintf(disk_task->job_name, sizeof disk_task->job_name, "%s", job->name);
    snprintf(disk_task->name, sizeof disk_task->name, "%s", name);
    job_state_of(job)->disk_task = disk_task;
    state_dir_refresh();
    run_on_loop(&disk_task->task);
    rlshm_result result = RLSHM_OK;
    disk_task_answer(job, token, NULL, &result);
    return result;
}

bool disk_task_answer(const job_record *job, uint64_t token, server_reply *reply, rlshm_result *result) {
    const disk_task *busy = job_state_of(job)->disk_task;
    if (busy && busy->token == token) {
        *result = disk_task_await_none(job);
        return true;
    }
    for (struct outcome *each = outcomes; each < outcomes + KEPT_OUTCOMES; each++) {
        if (each->job_id != job->id || each->token != token)
            continue;
        const char *text = each->text ? each->text : "";
        *result = each->result == RLSHM_OK ? RLSHM_OK : fail(each->result, "job \"%s\": %s", job->name, text);
        if (reply && each->result == RLSHM_OK)
            reply->payload_bytes = (size_t)(stpncpy(reply->payload, text, MAX_PAYLOAD - 1) - reply->payload);
        if (each->result == RESULT_STALE) /* the client will send the token again, with a new ticket */
            each->job_id = 0;
        return true;
    }
    return false;
}

void disk_task_forget(uint64_t token) {
    for (struct outcome *each = outcomes; each < outcomes + KEPT_OUTCOMES; each++)
        if (each->token == token)
            each->job_id = 0;
}

rlshm_result disk_task_await_none(const job_record *job) {
    const disk_task *busy = job_state_of(job)->disk_task;
    return busy ? fail(RESULT_AGAIN, "a %s of job \"%s\"", busy->kind->what, job->name) : RLSHM_OK;
}
