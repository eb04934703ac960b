/* The supervisor: one thread with an event loop, which never waits for a client and hands slow work to
 * tasks. What it keeps outside the catalogue can be rebuilt from the catalogue. */
#pragma once

#include "ipc/address.h"
#include "shm/error.h"
#include "shm/text.h"
#include "supervisor/catalogue.h"
#include "supervisor/serve.h"

/* ---- loop.c ---- */

typedef struct watch {
    int fd;
    void (*ready)(struct watch *watch);
} watch;

rlshm_result supervisor_run(const serve_settings *settings, int signal_fd);
rlshm_result loop_watch(watch *watch);
/* Closes its descriptor. The watch gets no more calls, and may be freed. */
void loop_close(watch *watch);

/* run() gets a thread of its own; done() follows on the loop. */
typedef struct task {
    void (*run)(struct task *task);
    void (*done)(struct task *task);
} task;

rlshm_result task_start(task *task);

/* ---- memory.c: segments and the budget ---- */

typedef struct {
    uint64_t memory_bytes, disk_bytes;
} usage;

void memory_init(const serve_settings *settings);
uint64_t memory_budget(void);
/* Of one job or, with 0, of all. */
usage memory_usage(uint64_t job_id);
/* Takes over the parked segments, and gives each to its thing or retires it. */
void memory_recover(void);
/* A thing is going away: what is being made for it is not wanted. */
void memory_forget(owned_thing *thing);
void segment_mark(const segment *segment, segment_state state);

/* ---- things.c: jobs and what is in them ---- */

extern const owner *const owners[KIND_COUNT];

rlshm_result job_open(const char *name, rlshm_mode mode, bool may_create, uint64_t token, job_record **out,
                      bool *existed);
void job_destroy(job_record *job);

owned_thing *thing_at(const thing_record *record);
owned_thing *thing_by_id(uint64_t job_id, uint64_t id);
owned_thing *thing_by_name(uint64_t job_id, const char *name);
/* Answers OP_OPEN. */
rlshm_result thing_open_for(job_record *job, const char *name, const owner_call *call, owned_thing **out);
void thing_remove(owned_thing *thing);
/* Gives back what can be, before memory is reported or refused. `spared` may be NULL. */
void things_tidy(const owned_thing *spared);
void things_recover(void);
void things_mark(segment_state state);

/* ---- clients.c: attached processes ---- */

typedef struct client {
    task vigil; /* waits for its area to be unmapped */
    client_record *record;
    holder holder;
    segment segment;
    client_area *area;
    bool dead, wants_news;
    struct peer *peer; /* its socket, while it has one */
} client;

/* Answers OP_HELLO. A new client's area is lent in `*area_fd`. */
rlshm_result client_admit(const message *hello, pid_t pid, message *reply, int *area_fd, client **out);
client *client_at(const client_record *record);
rlshm_result clients_recover(void);
/* Reaps now those whose death the loop has not been told of yet. */
void clients_sweep(void);
/* Tells those who got RESULT_AGAIN to ask again. */
void clients_send_news(void);
void clients_lose_job(uint64_t job_id);

/* ---- peers.c: sockets and rings ---- */

rlshm_result peers_listen(int listener_fd);
void peer_close(struct peer *peer);

/* ---- requests.c ---- */

/* Fills in the reply. If it comes with a descriptor, that is in `*fd` for the caller to close. */
rlshm_result request_serve(client *client, const message *request, message *reply, int *fd);

/* ---- report.c ---- */

/* The status of one job or, with NULL, of everything, as JSON text in a memfd. */
rlshm_result report_status(const job_record *job, int *fd);
