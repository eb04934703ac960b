/* Attached processes, from the greeting to the reaping. A client lives exactly as long as its area is
 * mapped (see shm/presence.h). Its socket says nothing about that, and no timeout does. */
#include <sys/syscall.h>

#include "shm/presence.h"
#include "supervisor/manager.h"
#include "supervisor/state.h"

#define SOON_NS (5 * MILLISECOND_NS)

static client clients[MAX_CLIENTS];
static int64_t news_due_ns = INT64_MAX;

client *client_at(const client_record *record) {
    return &clients[record - book->clients];
}

static const char *parked_name(const client_record *record) {
    static char name[FD_NAME_BYTES];
    snprintf(name, sizeof name, "c%d", (int)(record - book->clients));
    return name;
}

const holder *owned_next_holder(const owned_thing *thing, size_t *cursor) {
    while (*cursor < book->clients_used) {
        const client_record *record = &book->clients[(*cursor)++];
        if (record->id && record->job_id == thing->record->job_id && !client_at(record)->dead)
            return &client_at(record)->holder;
    }
    return NULL;
}

client *client_by_id(uint64_t id) {
    CATALOGUE_EACH(record, clients) {
        if (record->id == id && !client_at(record)->dead)
            return client_at(record);
    }
    return NULL;
}

static bool has_open(const client *client, const char *name) {
    const open_names *names = &client->area->open_names;
    uint32_t count = names->count, hash = name_hash(name);
    bool found = count > MAX_OPEN_NAMES;
    for (uint32_t i = 0; !found && i < count; i++)
        found = names->hashes[i] == hash;
    return found;
}

rlshm_result clients_require_no_other_writer(const job_record *job, const holder *caller, const char *name,
                                             const char *advice) {
    clients_sweep();
    CATALOGUE_EACH(record, clients) {
        const client *other = client_at(record);
        if (record->job_id != job->id || other->dead || record->read_only ||
            holders_share_process(&other->holder, caller))
            continue;
        if (!name)
            return fail(RLSHM_E_DENIED, "job \"%s\" is in use while pid %d is attached to it: %s", job->name,
                        record->pid, advice);
        if (has_open(other, name))
            return fail(RLSHM_E_DENIED, "\"%s\" is in use while pid %d has it open: %s", name, record->pid,
                        advice);
    }
    return RLSHM_OK;
}

static void tell(client *client) {
    client->wants_news = false;
    atomic_fetch_add(&client->area->news_count, 1);
    event_signal(&client->area->news);
}

void clients_send_news(void) {
    CATALOGUE_EACH(record, clients) {
        if (client_at(record)->wants_news)
            tell(client_at(record));
    }
}

void clients_send_news_soon(void) {
    int64_t due_ns = clock_ns() + SOON_NS;
    news_due_ns = MIN(news_due_ns, due_ns);
}

int64_t clients_attend(void) {
    if (news_due_ns != INT64_MAX && clock_ns() >= news_due_ns) {
        news_due_ns = INT64_MAX;
        clients_send_news();
    }
    return news_due_ns;
}

void clients_lose_job(uint64_t job_id) {
    CATALOGUE_EACH(record, clients) {
        if (record->job_id == job_id)
            segment_mark(&client_at(record)->segment, SEGMENT_RETIRED);
    }
    clients_send_news();
}

static void reap(client *client) {
    if (client->dead)
        return;
    client->dead = true;
    peer_close(client->peer);
    CATALOGUE_EACH(record, things) {
        if (record->job_id == client->record->job_id)
            book->repairs[kind_is_part(record->kind) ? KIND_TABLE : record->kind] +=
                owners[record->kind]->reap(thing_at(record), &client->holder);
    }
    job_record *job = catalogue_job(client->record->job_id);
    if (job && !client->record->read_only && job->edition)
        job->last_writer_ns = wall_clock_ns();
    jobs_changed();
    book->clients_reaped += client->record->job_id != 0;
}

void clients_sweep(void) {
    CATALOGUE_EACH(record, clients) {
        if (!presence_held(client_at(record)->segment.fd, PRESENCE_MAPPED))
            reap(client_at(record));
    }
}

static void forget(client *client) {
    atomic_store(&client->record->id, 0);
    manager_unpark(parked_name(client->record));
    segment_close(&client->segment);
    *client = (struct client){0};
}

/* The thread holds a robust futex in the client's area meanwhile, so the kernel tells the client of this
 * process's death. The list is private: only the word is where the client can write. */
static void vigil_run(task *vigil) {
    static const struct robust_list_head none = {.list = {(struct robust_list *)&none.list}};
    const client *watched = (client *)vigil;
    _Atomic uint32_t *word = &watched->area->supervisor_thread;
    struct robust_list_head head;
    struct robust_list entry = {&head.list};
    head = (struct robust_list_head){{&entry}, (long)((uintptr_t)word - (uintptr_t)&entry)};
    if (syscall(SYS_set_robust_list, &head, sizeof head) == 0)
        atomic_store(word, (uint32_t)gettid());
    presence_await_none(watched->segment.fd);
    syscall(SYS_set_robust_list, &none, sizeof none);
}

static void vigil_done(task *vigil) {
    reap((client *)vigil);
    forget((client *)vigil);
}

/* The record and the segment are in place. */
static rlshm_result watch_over(client_record *record) {
    client *client = client_at(record);
    client->record = record;
    client->area = (client_area *)client->segment.base;
    client->holder = (holder){record->id, (uint32_t)(client - clients), record->pid, record->read_only,
                              &client->area->ledger};
    atomic_store(&client->area->supervisor_thread, 0);
    client->vigil = (task){vigil_run, vigil_done};
    segment_mark(&client->segment,
                 !record->job_id || catalogue_job(record->job_id) ? SEGMENT_LIVE : SEGMENT_RETIRED);
    atomic_store(&client->area->supervisor_listens, false);
    tell(client);
    return task_start(&client->vigil);
}

/* A client that cannot be taken over may still hold pins, so the supervisor does not start without it. */
rlshm_result clients_recover(void) {
    CATALOGUE_EACH(record, clients) {
        int fd = manager_claim(parked_name(record));
        if (fd < 0) {
            log_line("the service manager did not keep the ledger of pid %d", record->pid);
            atomic_store(&record->id, 0);
            continue;
        }
        TRY(segment_inherit(fd, segment_size(sizeof(client_area)), &client_at(record)->segment));
        TRY(watch_over(record));
    }
    return RLSHM_OK;
}

static rlshm_result enrol(client_record *record, const client_record *wanted, int *area_fd) {
    client *client = client_at(record);
    TRY(segment_create(&(segment_spec){.bytes = sizeof(client_area), .backing = BACKING_MEMORY},
                       &client->segment));
    rlshm_result result = presence_lend(client->segment.fd, PRESENCE_MAPPED, false, area_fd);
    if (result == RLSHM_OK)
        result = manager_park(parked_name(record), client->segment.fd);
    if (result != RLSHM_OK) {
        segment_close(&client->segment);
        return result;
    }
    *record = *wanted;
    atomic_store(&record->id, catalogue_next_id());
    fault_point("supervisor.admitted");
    result = watch_over(record);
    if (result != RLSHM_OK)
        forget(client);
    return result;
}

static client *resume(uint64_t id, uint64_t token) {
    client *known = client_by_id(id);
    if (!known || known->record->token != token)
        return NULL;
    peer_close(known->peer);
    return known;
}

rlshm_result client_admit(const message *hello, pid_t pid, message *reply, int *area_fd, client **out) {
    const uint64_t *values = hello->head.values;
    if (hello->head.op != OP_HELLO || values[0] != LAYOUT_VERSION || values[2] > RLSHM_OPEN)
        return fail(RLSHM_E_SCHEMA,
                    "the supervisor is rlshm " RLSHM_VERSION " and this client is of a version that "
                    "cannot share memory with it: install the same for both");
    *out = resume(hello->head.subject, values[1]);
    if (*out)
        return RLSHM_OK;

    client_record *record = CATALOGUE_VACANCY(clients);
    client_record wanted = {.token = values[1], .pid = pid, .read_only = values[3] & HELLO_READ_ONLY};
    if (!record)
        return fail(RLSHM_E_NO_SPACE, "the supervisor already has %d clients", MAX_CLIENTS);
    if (hello->head.name_bytes && hello->body[0]) {
        job_record *job;
        bool existed;
        const void *known_run =
            hello->head.payload_bytes == sizeof job->run ? hello->body + hello->head.name_bytes : NULL;
        TRY(job_open(hello->body, (rlshm_mode)values[2], (hello_flags)(values[3] & UINT8_MAX), wanted.token,
                     known_run, &job, &existed));
        wanted.job_id = job->id;
        job->changes += !wanted.read_only;
        jobs_changed();
        reply->head.values[1] = existed;
        reply->head.values[2] = job->run;
    }
    TRY(enrol(record, &wanted, area_fd));
    *out = client_at(record);
    reply->head.subject = record->id;
    reply->head.values[0] = (*out)->holder.slot;
    return RLSHM_OK;
}
