#include "ipc/job.h"

#include "shm/error.h"

#define GONE_AFTER_NS (30 * SECOND_NS)
/* However short a call's timeout, a supervisor that is there gets this long to answer. */
#define GRACE_NS (500 * MILLISECOND_NS)

static rlshm_job *attachments;

static void forget_in_child(void) {
    for (rlshm_job *job = attachments; job; job = job->next)
        connection_forget(&job->line);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_in_child);
}

rlshm_job *job_ref(rlshm_job *job) {
    atomic_fetch_add(&job->references, 1);
    return job;
}

void rlshm_job_close(rlshm_job *job) {
    if (!job)
        return;
    fork_guard_enter();
    bool last = atomic_fetch_sub(&job->references, 1) == 1;
    for (rlshm_job **link = &attachments; last && *link; link = &(*link)->next)
        if (*link == job) {
            *link = job->next;
            close_at(&job->line.fd);
            break;
        }
    fork_guard_leave();
    if (last) {
        for (size_t i = 0; i < KEPT_MAPPINGS; i++)
            mapping_unref(job->kept[i].mapping);
        connection_deinit(&job->line);
        free(job);
    }
}

void job_close_at(rlshm_job **job) {
    rlshm_job_close(*job);
}

/* Takes steps until one has an answer. With no request, until the line is known to work. */
static rlshm_result converse(rlshm_job *job, const request *request, reply *out, waiter *wait) {
    const char *socket = job->line.address.socket;
    uint64_t number = 0;
    will_block();
    bool greeted = true;
    for (int64_t asked_ns = clock_ns(), heard_ns = asked_ns;;) {
        if (turn_try(&job->line_turn) || turn_await(&job->line_turn, STEP_NS)) {
            rlshm_result result =
                request ? connection_step(&job->line, request, &number, out) : connection_check(&job->line);
            greeted = job->line.greeted;
            turn_give(&job->line_turn);
            if (result != RESULT_PENDING)
                return result;
        }
        int64_t now_ns = clock_ns();
        bool late = waiter_left_ns(wait) <= 0 && now_ns - asked_ns >= GRACE_NS;
        if (greeted)
            heard_ns = now_ns;
        if (!greeted && (late || now_ns - heard_ns >= GONE_AFTER_NS))
            return fail(RLSHM_E_GONE, "the supervisor at %s has not answered for %.1f s: see that it runs",
                        socket, (double)(now_ns - heard_ns) / 1e9);
        if (late)
            return fail(RLSHM_E_TIMEOUT, "timed out waiting for an answer from the supervisor at %s", socket);
        TRY(waiter_tick(wait, "the supervisor at %s", socket));
        usleep(100); /* other threads get their turn */
    }
}

rlshm_result job_require_supervisor(rlshm_job *job, waiter *wait) {
    return converse(job, NULL, NULL, wait);
}

/* A refusal carries the news count at which it was given. A new supervisor and a severed area both
 * change the count. */
static rlshm_result await_news(rlshm_job *job, const reply *refusal, waiter *wait) {
    client_area *area = (client_area *)refusal->area->base;
    char what[ERROR_BYTES];
    snprintf(what, sizeof what, "%s", rlshm_last_error());
    while (atomic_load(&area->news_count) == refusal->head.values[0]) {
        TRY(job_require_supervisor(job, wait));
        TRY(waiter_sleep(wait, &area->news, "%s", what));
    }
    wait->armed = NULL;
    return RLSHM_OK;
}

rlshm_result job_call(rlshm_job *job, const request *request, reply *out, waiter *wait) {
    AUTO(reply_deinit) reply unwanted = {0};
    for (out = out ? out : &unwanted;; reply_deinit(out)) {
        rlshm_result result = converse(job, request, out, wait);
        if (result != RESULT_AGAIN || !out->area)
            return result;
        TRY(await_news(job, out, wait));
    }
}

rlshm_result job_fetch_json(rlshm_job *job, operation op, char **json, waiter *wait) {
    AUTO(reply_deinit) reply answer = {0};
    TRY(job_call(job, &(request){.head.op = op, .map_as = MAPPING_READ_ONLY}, &answer, wait));
    if (!answer.segment)
        return fail(RLSHM_E_CORRUPT, "the supervisor sent no text");
    *json = strndup(answer.segment->base, answer.segment->bytes);
    return *json ? RLSHM_OK : fail_memory();
}

rlshm_result job_attach(const address *address, const rlshm_attach_options *options, waiter *wait,
                        rlshm_job **out) {
    AUTO(job_close_at) rlshm_job *job = calloc(1, sizeof *job);
    if (!job)
        return fail_memory();
    job->references = 1;
    connection_init(&job->line, address, options);
    handle_format(address->socket, address->job, NULL, job->handle);
    fork_guard_enter();
    job->next = attachments;
    attachments = job;
    fork_guard_leave();
    TRY(job_require_supervisor(job, wait));
    if (address->job[0] && !options->defer_load)
        TRY(job_call(job, &(request){.head.op = OP_LOAD}, NULL, wait));
    *out = TAKE(job);
    return RLSHM_OK;
}

/* The area changes only on the line's turn. A line that is busy is taken for one that works. */
static bool may_share(rlshm_job *job) {
    if (!turn_try(&job->line_turn))
        return job->line.mode == RLSHM_OPEN;
    bool live = job->line.greeted && segment_is_live(job->line.area->base);
    turn_give(&job->line_turn);
    return live;
}

rlshm_job *job_share(const address *address, bool read_only) {
    char handle[HANDLE_BYTES];
    handle_format(address->socket, address->job, NULL, handle);
    fork_guard_enter();
    rlshm_job *job = attachments;
    while (job && !(job->line.read_only == read_only && strcmp(job->handle, handle) == 0 && may_share(job)))
        job = job->next;
    if (job)
        job_ref(job);
    fork_guard_leave();
    return job;
}

rlshm_result job_require_writable(const rlshm_job *job) {
    if (LIKELY(!job->line.read_only))
        return RLSHM_OK;
    return fail(RLSHM_E_DENIED, "job \"%s\" is attached read-only: attach without read_only to write",
                job->line.address.job);
}
