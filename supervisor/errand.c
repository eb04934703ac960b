#include "supervisor/errand.h"

#include "supervisor/state_dir.h"

/* An outcome is asked for within moments, or else a checkpoint's is found on disk. */
#define KEPT_OUTCOMES 1024

static struct outcome {
    uint64_t job_id, token;
    rlshm_result result;
    char *text;
} outcomes[KEPT_OUTCOMES];

static void take_result(errand *errand, rlshm_result result) {
    errand->step++;
    errand->result = result;
    if (result != RLSHM_OK && result != RESULT_DONE)
        snprintf(errand->error, sizeof errand->error, "%s", rlshm_last_error());
}

static bool has_steps_left(const errand *errand) {
    return errand->result == RLSHM_OK && errand->step->run && !errand->cleaned;
}

static void clean_up(errand *errand) {
    if (errand->result == RESULT_DONE)
        errand->result = RLSHM_OK;
    if (errand->kind->clean_up)
        errand->kind->clean_up(errand);
    archive_close(&errand->archive);
    if (state_dir_archive(errand->job_name, false, &errand->archive) == RLSHM_OK) {
        const archived *latest = archive_resume_point(&errand->archive);
        errand->checkpoint_bytes = archive_disk_bytes(&errand->archive);
        errand->checkpoint_time_ns = latest ? latest->head.time_ns : 0;
        errand->checkpoint_is_automatic = latest && latest->head.automatic;
    }
    archive_close(&errand->archive);
    errand->cleaned = true;
}

static void run_on_thread(task *task) {
    errand *self = (errand *)task;
    while (has_steps_left(self) && self->step->on_thread)
        take_result(self, self->step->run(self));
    if (!has_steps_left(self))
        clean_up(self);
}

static void end(errand *errand) {
    static size_t next;
    struct outcome *kept = &outcomes[next++ % KEPT_OUTCOMES];
    free(kept->text);
    const char *answer = errand->answer ? errand->answer : errand->name;
    *kept = (struct outcome){errand->job->id, errand->token, errand->result,
                             strdup(errand->result == RLSHM_OK ? answer : errand->error)};
    job_state_of(errand->job)->errand = NULL;
    errand->job->checkpoint_bytes = errand->checkpoint_bytes;
    errand->job->checkpoint_time_ns = errand->checkpoint_time_ns;
    errand->job->checkpoint_is_automatic = errand->checkpoint_is_automatic;
    error_set("%s", errand->error);
    errand->kind->ended(errand);
    free(errand->answer);
    free(errand);
    clients_send_news();
    jobs_changed();
}

static void run_on_loop(task *task) {
    errand *self = (errand *)task;
    while (has_steps_left(self) && !self->step->on_thread)
        take_result(self, self->step->run(self));
    clients_send_news();
    if (!self->cleaned) {
        rlshm_result started = task_start(task);
        if (started == RLSHM_OK)
            return;
        if (has_steps_left(self))
            take_result(self, started);
        clean_up(self);
    }
    end(self);
}

rlshm_result errand_claim_ticket(errand *errand) {
    client *caller = client_by_id(errand->client_id);
    if (errand->client_id && !(caller && ticket_claim(&caller->area->ledger, errand->token)))
        return fail(RESULT_STALE, "its caller has given up");
    errand->client_id = 0;
    fault_point("errand.claimed");
    return RLSHM_OK;
}

rlshm_result errand_start(errand *errand, const errand_kind *kind, job_record *job, const char *name,
                          uint64_t token) {
    errand->task = (task){run_on_thread, run_on_loop};
    errand->kind = kind;
    errand->step = kind->steps;
    errand->job = job;
    errand->token = token;
    errand->archive = ARCHIVE_NONE;
    snprintf(errand->job_name, sizeof errand->job_name, "%s", job->name);
    snprintf(errand->name, sizeof errand->name, "%s", name);
    job_state_of(job)->errand = errand;
    state_dir_refresh();
    run_on_loop(&errand->task);
    rlshm_result result = RLSHM_OK;
    errand_answer(job, token, NULL, &result);
    return result;
}

bool errand_answer(const job_record *job, uint64_t token, message *reply, rlshm_result *result) {
    const errand *busy = job_state_of(job)->errand;
    if (busy && busy->token == token) {
        *result = errand_await_none(job);
        return true;
    }
    for (struct outcome *each = outcomes; each < outcomes + KEPT_OUTCOMES; each++) {
        if (each->job_id != job->id || each->token != token)
            continue;
        const char *text = each->text ? each->text : "";
        *result = each->result == RLSHM_OK ? RLSHM_OK : fail(each->result, "job \"%s\": %s", job->name, text);
        if (reply && each->result == RLSHM_OK)
            reply->head.payload_bytes =
                (uint32_t)MIN(snprintf(reply->body, MAX_PAYLOAD, "%s", text), (int)MAX_PAYLOAD - 1);
        if (each->result == RESULT_STALE) /* the token comes again with a new ticket */
            each->job_id = 0;
        return true;
    }
    return false;
}

void errand_forget(uint64_t token) {
    for (struct outcome *each = outcomes; each < outcomes + KEPT_OUTCOMES; each++)
        if (each->token == token)
            each->job_id = 0;
}

rlshm_result errand_await_none(const job_record *job) {
    const errand *busy = job_state_of(job)->errand;
    return busy ? fail(RESULT_AGAIN, "a %s of job \"%s\"", busy->kind->what, job->name) : RLSHM_OK;
}
