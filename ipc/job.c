#include "ipc/job.h"

#include "base/error.h"

/* A call fails with RLSHM_E_GONE after this long without a supervisor. */
#define GONE_AFTER_NS (30 * SECOND_NS)
/* However short a call's timeout, a supervisor that is there gets this long to answer. */
#define GRACE_NS (500 * MILLISECOND_NS)

/* While the supervisor is down, calls that do not need it check this often whether it can still come back. */
#define ORPHAN_CHECK_INTERVAL_NS (100 * MILLISECOND_NS)

static rlshm_job *attachments; /* all of this process's; protected by the fork guard */

static void forget_in_child(void) {
    for (rlshm_job *job = attachments; job; job = job->next)
        connection_forget(&job->connection);
}

__attribute__((constructor)) static void register_fork_handler(void) {
    pthread_atfork(NULL, NULL, forget_in_child);
}

rlshm_job *job_ref(rlshm_job *job) {
    unsigned before = atomic_fetch_add(&job->references, 1);
    ASSERT(before > 0);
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
            close_at(&job->connection.fd);
            break;
        }
    fork_guard_leave();
    if (last) {
        if (job->heap_cache)
            job->free_heap_cache(job->heap_cache);
        connection_deinit(&job->connection);
        free(job);
    }
}

void job_close_at(rlshm_job **job) {
    rlshm_job_close(*job);
}

static void log_if_reattached(rlshm_job *job) {
    if (UNLIKELY(job->connection.was_reattached) && atomic_exchange(&job->connection.was_reattached, false) &&
        job->connection.address.job[0])
        log_to_caller("job \"%s\" is at a new supervisor, and has only what was saved on disk",
                      job->connection.address.job);
}

/* Steps the connection until the exchange is answered or, if `own` is NULL, until the connection is known to
 * work. The timeout does not apply while the supervisor has claimed a request that changes something. */
static rlshm_result step_until_done(rlshm_job *job, exchange *own, waiter *wait) {
    const char *socket = job->connection.address.socket;
    waiter committed = waiter_committed();
    bool greeted = true;
    for (int64_t asked_ns = clock_ns(), heard_ns = asked_ns;;) {
        if (lock_try(&job->connection_lock) || lock_acquire_within(&job->connection_lock, STEP_NS)) {
            rlshm_result result =
                own ? connection_step(&job->connection, own) : connection_check(&job->connection, STEP_NS);
            greeted = job->connection.greeted;
            lock_release(&job->connection_lock);
            if (result != RESULT_PENDING)
                return result;
        }
        bool must_stay = own && own->state != EXCHANGE_UNSENT && !own->request->is_query;
        int64_t now_ns = clock_ns();
        bool late = !must_stay && waiter_left_ns(wait) <= 0 && now_ns - asked_ns >= GRACE_NS;
        if (greeted)
            heard_ns = now_ns;
        if (!greeted && (late || now_ns - heard_ns >= GONE_AFTER_NS))
            return fail(RLSHM_E_GONE, "the supervisor at %s has not answered for %.1f s%s: see that it runs",
                        socket, (double)(now_ns - heard_ns) / 1e9,
                        must_stay ? ", and died during this change, which may have been made" : "");
        if (late)
            return fail(RLSHM_E_TIMEOUT, "timed out waiting for an answer from the supervisor at %s", socket);
        TRY(waiter_tick(must_stay ? &committed : wait, "the supervisor at %s", socket));
        usleep(100); /* lets other threads take the lock */
    }
}

/* Sends the request once, and waits for the reply. */
static rlshm_result round_trip(rlshm_job *job, const request *request, reply *out, waiter *wait) {
    exchange own;
    exchange_init(&own, request, out);
    will_block();
    rlshm_result result = step_until_done(job, &own, wait);
    if (UNLIKELY(own.state == EXCHANGE_SENT)) {
        lock_acquire(&job->connection_lock);
        connection_abandon(&job->connection, &own);
        lock_release(&job->connection_lock);
    }
    if (result == RLSHM_OK && !wait->is_committed)
        log_if_reattached(job);
    return result;
}

rlshm_result job_require_supervisor(rlshm_job *job, waiter *wait) {
    will_block();
    return step_until_done(job, NULL, wait);
}

/* If the supervisor will come back, its fd holder or systemd still has the listening socket, so connect()
 * succeeds. */
bool job_memory_is_kept(rlshm_job *job) {
    int64_t now_ns = clock_ns(), checked_ns = job->orphan_checked_ns;
    if (now_ns - checked_ns < ORPHAN_CHECK_INTERVAL_NS || !lock_try(&job->connection_lock))
        return !job->connection.is_orphaned;
    /* The first check waits for the hello's reply, since a new supervisor may be listening, without the
     * memory. */
    bool is_first = job->connection.greeted;
    rlshm_result result = connection_check(&job->connection, is_first ? STEP_NS : 0);
    job->orphan_checked_ns = result == RLSHM_OK || job->connection.is_orphaned ? 0 : clock_ns();
    lock_release(&job->connection_lock);
    return !job->connection.is_orphaned;
}

/* Sleeps until a request that got RESULT_AGAIN is worth repeating. The refusal carries the wake-up count at
 * which it was given. A new supervisor and an invalidated area also change the count. */
static rlshm_result await_wakeup(rlshm_job *job, const reply *refusal, waiter *wait) {
    client_area *area = (client_area *)refusal->area->base;
    char what[ERROR_BYTES];
    snprintf(what, sizeof what, "%s", rlshm_last_error());
    while (atomic_load(&area->wakeup_count) == refusal->wakeup_count) {
        TRY(job_require_supervisor(job, wait));
        TRY(waiter_sleep(wait, &area->wakeup, "%s", what));
    }
    wait->armed = NULL;
    return RLSHM_OK;
}

rlshm_result job_call(rlshm_job *job, const request *request, reply *out, waiter *wait) {
    AUTO(reply_deinit) reply unwanted = {0};
    if (!out)
        out = &unwanted;
    for (;; reply_deinit(out)) {
        rlshm_result result = round_trip(job, request, out, wait);
        if (result != RESULT_AGAIN || !out->area)
            return result;
        TRY(await_wakeup(job, out, wait));
    }
}

rlshm_result job_take_hazard(rlshm_job *job, uint64_t resource_id, waiter *wait, job_hazard *out) {
    TRY(job_require_supervisor(job, wait));
    fork_guard_enter();
    out->area = mapping_ref(job->connection.area);
    out->client_slot = job->connection.client_slot;
    fork_guard_leave();
    return hazard_slot_take(&((client_area *)out->area->base)->hazards, resource_id, &out->hazard);
}

void job_hazard_release(job_hazard *held) {
    hazard_slot_release(TAKE(held->hazard));
    mapping_unref(TAKE(held->area));
}

static rlshm_result try_with_ticket(rlshm_job *job, const request *request, reply *out, waiter *wait) {
    uint64_t token = request->token;
    AUTO(job_hazard_release) job_hazard ticket = {0};
    TRY(job_take_hazard(job, TICKET_HAZARD, wait, &ticket));
    ticket_issue(ticket.hazard, token);
    rlshm_result result = job_call(job, request, out, wait);
    bool gave_up = result == RLSHM_E_TIMEOUT || result == RLSHM_E_INTERRUPTED || result == RLSHM_E_GONE;
    if (!gave_up || ticket_withdraw(ticket.hazard, token))
        return result;
    /* The supervisor has claimed the ticket, so the work takes effect and the caller must learn the
     * outcome. */
    waiter committed = waiter_committed();
    reply_deinit(out);
    return job_call(job, request, out, &committed);
}

rlshm_result job_call_with_ticket(rlshm_job *job, const request *request, reply *out, waiter *wait) {
    AUTO(reply_deinit) reply unwanted = {0};
    if (!out)
        out = &unwanted;
    for (;; reply_deinit(out)) {
        rlshm_result result = try_with_ticket(job, request, out, wait);
        if (result != RESULT_STALE) /* the ticket was in the hazard table of an attachment that was lost */
            return result;
        TRY(waiter_pause(wait, MILLISECOND_NS, "job \"%s\"", job->connection.address.job));
    }
}

rlshm_result job_add_name(rlshm_job *job, const char *name) {
    fork_guard_enter();
    rlshm_result result = connection_add_name(&job->connection, name);
    fork_guard_leave();
    return result;
}

void job_drop_name(rlshm_job *job, const char *name) {
    fork_guard_enter();
    connection_drop_name(&job->connection, name);
    fork_guard_leave();
}

open_flags job_open_flags(const rlshm_job *job, open_flags flags, const waiter *wait) {
    return job->connection.read_only && isinf(wait->timeout_s) ? flags & ~OPEN_AWAIT : flags;
}

static rlshm_result request_load(rlshm_job *job, waiter *wait) {
    AUTO(reply_deinit) reply loaded = {0};
    request ask = {.op = OP_LOAD, .is_query = true};
    TRY(job_call(job, &ask, &loaded, wait));
    if (loaded.payload)
        log_to_caller("%.*s", (int)loaded.payload_bytes, loaded.payload);
    return RLSHM_OK;
}

rlshm_result job_find(rlshm_job *job, const char *name, found_resource *out, waiter *wait) {
    AUTO(reply_deinit) reply answer = {0};
    find_reply found;
    request ask = {.op = OP_FIND, .name = name, .reply_fields = STRUCT_AT(&found), .is_query = true};
    TRY(job_call(job, &ask, &answer, wait));
    *out = (found_resource){.id = answer.subject, .kind = found.kind};
    return RLSHM_OK;
}

rlshm_result job_fetch_json(rlshm_job *job, operation op, char **json, waiter *wait) {
    AUTO(reply_deinit) reply answer = {0};
    TRY(job_call(job, &(request){.op = op, .map_as = MAPPING_READ_ONLY, .is_query = true}, &answer, wait));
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
    connection_init(&job->connection, address, options);
    handle_format(address->socket, address->job, NULL, job->handle);
    fork_guard_enter();
    job->next = attachments;
    attachments = job;
    fork_guard_leave();
    TRY(job_require_supervisor(job, wait));
    if (address->job[0] && !options->defer_load)
        TRY(request_load(job, wait));
    *out = TAKE(job);
    return RLSHM_OK;
}

/* True if the attachment works. Its area may be read only under the connection's lock, so a connection that
 * is busy is assumed to work once it has attached. */
static bool may_share(rlshm_job *job) {
    if (!lock_try(&job->connection_lock))
        return job->connection.mode == RLSHM_OPEN;
    bool live = job->connection.greeted && segment_is_live(job->connection.area->base);
    lock_release(&job->connection_lock);
    return live;
}

rlshm_job *job_share(const address *address, bool read_only) {
    char handle[HANDLE_BYTES];
    handle_format(address->socket, address->job, NULL, handle);
    fork_guard_enter();
    rlshm_job *job = attachments;
    while (job &&
           !(job->connection.read_only == read_only && strcmp(job->handle, handle) == 0 && may_share(job)))
        job = job->next;
    if (job)
        job_ref(job);
    fork_guard_leave();
    return job;
}

rlshm_result job_require_writable(const rlshm_job *job) {
    if (LIKELY(!job->connection.read_only))
        return RLSHM_OK;
    return fail(RLSHM_E_DENIED, "job \"%s\" is attached read-only: attach without read_only to write",
                job->connection.address.job);
}

const char *rlshm_job_name(const rlshm_job *job) {
    return job->connection.address.job;
}

const char *rlshm_job_handle(const rlshm_job *job) {
    return job->handle;
}

bool rlshm_job_resumed(const rlshm_job *job) {
    return job->connection.job_existed;
}
