/* Attached clients, from the hello until they are reaped. A client counts as alive exactly as long as its
 * area is mapped (shm/presence.h). Neither a closed socket nor a timeout is taken for a death. */
#include <sys/syscall.h>

#include "shm/presence.h"
#include "supervisor/service_manager.h"
#include "supervisor/state.h"

#define SOON_NS (5 * MILLISECOND_NS)

static client clients[MAX_CLIENTS];
static int64_t wakeup_due_ns = INT64_MAX;

client *client_at(const client_record *record) {
    return &clients[record - catalogue->clients];
}

static const char *stored_fd_name(const client_record *record) {
    static char name[FD_NAME_BYTES];
    snprintf(name, sizeof name, "c%d", (int)(record - catalogue->clients));
    return name;
}

const client_info *resource_next_client(const server_resource *resource, size_t *cursor) {
    while (*cursor < catalogue->clients_used) {
        const client_record *record = &catalogue->clients[(*cursor)++];
        if (record->id && record->job_id == resource->record->job_id && !client_at(record)->dead)
            return &client_at(record)->info;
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

rlshm_result clients_require_no_other_writer(const job_record *job, const client_info *caller,
                                             const char *name, const char *advice) {
    clients_reap_dead();
    CATALOGUE_EACH(record, clients) {
        const client *other = client_at(record);
        if (record->job_id != job->id || other->dead || record->read_only ||
            clients_share_process(&other->info, caller))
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

static void wake_client(client *client) {
    client->wants_wakeup = false;
    atomic_fetch_add(&client->area->wakeup_count, 1);
    event_signal(&client->area->wakeup);
}

void clients_wake(void) {
    chores_resume();
    CATALOGUE_EACH(record, clients) {
        if (client_at(record)->wants_wakeup)
            wake_client(client_at(record));
    }
}

void clients_wake_soon(void) {
    int64_t due_ns = clock_ns() + SOON_NS;
    wakeup_due_ns = MIN(wakeup_due_ns, due_ns);
}

int64_t clients_tick(void) {
    if (wakeup_due_ns != INT64_MAX && clock_ns() >= wakeup_due_ns) {
        wakeup_due_ns = INT64_MAX;
        clients_wake();
    }
    return wakeup_due_ns;
}

void clients_lose_job(uint64_t job_id) {
    CATALOGUE_EACH(record, clients) {
        if (record->job_id == job_id)
            segment_mark(&client_at(record)->segment, SEGMENT_RETIRED);
    }
    clients_wake();
}

/* Has each kind release what a dead client held. The client's record stays until its exit watcher ends. */
static void reap(client *client) {
    if (client->dead)
        return;
    client->dead = true;
    peer_close(client->peer);
    CATALOGUE_EACH(record, resources) {
        const resource_kind *kind = kind_of(record);
        if (record->job_id == client->record->job_id && kind->reap)
            catalogue->repairs[kind->part_of ? kind->part_of : kind->number] +=
                kind->reap(resource_at(record), &client->info);
    }
    job_record *job = catalogue_job(client->record->job_id);
    if (job && !client->record->read_only && job->generation)
        job->last_writer_ns = wall_clock_ns();
    jobs_changed();
    catalogue->clients_reaped += client->record->job_id != 0;
}

void clients_reap_dead(void) {
    CATALOGUE_EACH(record, clients) {
        if (!presence_held(client_at(record)->segment.fd, PRESENCE_MAPPED))
            reap(client_at(record));
    }
}

static void release_client(client *client) {
    atomic_store(&client->record->id, 0);
    service_manager_remove_fd(stored_fd_name(client->record));
    segment_close(&client->segment);
    *client = (struct client){0};
}

/* Waits for the client's death. Meanwhile the thread holds a robust futex in the client's area, so that the
 * kernel tells the client of the supervisor's death. The robust list is private: only the futex word is in
 * memory that the client can write. */
static void exit_watcher_run(task *exit_watcher) {
    static const struct robust_list_head none = {.list = {(struct robust_list *)&none.list}};
    const client *watched = (client *)exit_watcher;
    _Atomic uint32_t *word = &watched->area->supervisor_thread;
    struct robust_list_head head;
    struct robust_list entry = {&head.list};
    head = (struct robust_list_head){{&entry}, (long)((uintptr_t)word - (uintptr_t)&entry)};
    if (syscall(SYS_set_robust_list, &head, sizeof head) == 0)
        atomic_store(word, (uint32_t)gettid());
    presence_await_none(watched->segment.fd);
    syscall(SYS_set_robust_list, &none, sizeof none);
}

static void exit_watcher_done(task *exit_watcher) {
    reap((client *)exit_watcher);
    release_client((client *)exit_watcher);
}

/* Sets up a client whose record and segment exist, and starts its exit watcher. */
static rlshm_result start_watching(client_record *record) {
    client *client = client_at(record);
    client->record = record;
    client->area = (client_area *)client->segment.base;
    client->info = (client_info){.id = record->id,
                                 .slot = (uint32_t)(client - clients),
                                 .pid = record->pid,
                                 .read_only = record->read_only,
                                 .hazards = &client->area->hazards};
    atomic_store(&client->area->supervisor_thread, 0);
    client->exit_watcher = (task){.run = exit_watcher_run, .done = exit_watcher_done};
    segment_mark(&client->segment,
                 !record->job_id || catalogue_job(record->job_id) ? SEGMENT_LIVE : SEGMENT_RETIRED);
    atomic_store(&client->area->supervisor_listens, false);
    wake_client(client);
    return task_start(&client->exit_watcher);
}

/* A client that cannot be taken over may still hold pins, so the supervisor does not start without it. */
rlshm_result clients_recover(void) {
    CATALOGUE_EACH(record, clients) {
        int fd = service_manager_claim(stored_fd_name(record));
        if (fd < 0) {
            log_line("the service manager did not keep the hazard table of pid %d", record->pid);
            atomic_store(&record->id, 0);
            continue;
        }
        TRY(segment_inherit(fd, segment_size(sizeof(client_area)), &client_at(record)->segment));
        TRY(start_watching(record));
    }
    return RLSHM_OK;
}

static rlshm_result create_client(client_record *record, const client_record *wanted, int *area_fd) {
    client *client = client_at(record);
    TRY(segment_create(&(segment_spec){.bytes = sizeof(client_area), .backing = BACKING_MEMORY},
                       &client->segment));
    rlshm_result result = presence_open(client->segment.fd, PRESENCE_MAPPED, false, area_fd);
    if (result == RLSHM_OK)
        result = service_manager_store_fd(stored_fd_name(record), client->segment.fd);
    if (result != RLSHM_OK) {
        segment_close(&client->segment);
        return result;
    }
    *record = *wanted;
    atomic_store(&record->id, catalogue_next_id());
    fault_point("supervisor.admitted");
    result = start_watching(record);
    if (result != RLSHM_OK)
        release_client(client);
    return result;
}

static client *resume(uint64_t id, uint64_t token) {
    client *known = client_by_id(id);
    if (!known || known->record->token != token)
        return NULL;
    peer_close(known->peer);
    return known;
}

rlshm_result client_admit(pid_t pid, const server_call *call, client **out) {
    const hello_request *hello = call->fields;
    hello_reply *admitted = call->reply->fields;
    if (hello->mode > RLSHM_OPEN)
        return fail(RLSHM_E_SCHEMA, "the mode is unknown");
    *out = resume(call->subject, call->token);
    if (*out)
        return RLSHM_OK;

    client_record *record = CATALOGUE_UNUSED_RECORD(clients);
    client_record wanted = {.token = call->token, .pid = pid, .read_only = hello->read_only};
    if (!record)
        return fail(RLSHM_E_NO_SPACE, "the supervisor already has %d clients", MAX_CLIENTS);
    if (*call->name) {
        job_record *job;
        bool existed;
        TRY(job_open(call->name, hello, call->token, &job, &existed));
        wanted.job_id = job->id;
        job->changes += !wanted.read_only;
        jobs_changed();
        admitted->job_existed = existed;
        admitted->run = job->run;
    }
    TRY(create_client(record, &wanted, call->fd));
    *out = client_at(record);
    call->reply->subject = record->id;
    admitted->client_slot = (*out)->info.slot;
    return RLSHM_OK;
}
