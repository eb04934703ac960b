/* The supervisor: one thread with an event loop, which never waits for a client and hands slow work to
 * tasks. What it keeps outside the catalogue can be rebuilt from the catalogue. */
#pragma once

#include "base/error.h"
#include "base/text.h"
#include "ipc/address.h"
#include "supervisor/catalogue.h"
#include "supervisor/kind_registry.h"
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

/* ---- memory.c: segments and the budget ---- */

typedef struct {
    uint64_t memory_bytes, disk_bytes, gpu_bytes;
    uint64_t hugetlb_bytes, huge_page_bytes; /* of the memory */
} usage;

void memory_init(const serve_settings *settings);
/* Of one job or, with 0, of all. */
usage memory_usage(uint64_t job_id);
/* Takes over the parked segments, and gives each to its resource or retires it. */
void memory_recover(void);
/* For segments that are made elsewhere: takes their bytes out of the budget until memory_unreserve(). May
 * give RESULT_AGAIN. */
rlshm_result memory_reserve(uint64_t bytes, const char *advice);
void memory_unreserve(uint64_t bytes);
/* Whether it is worth waiting for news before asking for memory. */
bool memory_is_coming_back(void);
/* Parks a segment, records it and gives it to the resource. Closes it on failure. `attributes` and `gpu` may
 * be NULL. */
rlshm_result memory_enrol(server_resource *resource, uint32_t slot, const segment_spec *spec,
                          const uint64_t *attributes, segment *made, gpu_memory *gpu);
/* A resource is going away: what is being made for it is not wanted. */
void memory_forget(server_resource *resource);
void segment_mark(const segment *segment, segment_state state);

/* ---- gpu.c: the helper processes, which have all the CUDA that the supervisor needs ---- */

void gpu_helpers_init(const serve_settings *settings);
/* For threads. `memory` comes with the GPU, the bytes and the kind of IPC; `used` is of that GPU's budget. */
rlshm_result gpu_allocate(gpu_memory *memory, uint64_t used);
/* Waits for a helper only if the memory is legacy. */
void gpu_free(gpu_memory *memory);

/* ---- jobs.c: jobs, and when to save and unload them ---- */

typedef struct {
    struct disk_task *disk_task; /* the one under way */
    bool distrusts_disk;         /* damage was found, so the next checkpoint shares no file */
    bool had_last_checkpoint;
    bool just_saved;  /* every byte of its checkpoint was written or checked a moment ago */
    bool must_unload; /* it has no client, and its memory is wanted */
    bool must_renew;  /* its automatic checkpoint may keep files that nothing else needs, and the disk is full
                       */
    bool is_renewing;
    uint64_t scrub_from;
    int64_t scrub_due_ns;
    int64_t checkpoint_due_ns, idle_since_ns, retry_after_ns;
    char *checkpoint_error; /* of the last automatic one, until one succeeds */
} job_state;

job_state *job_state_of(const job_record *job);
/* Finds or creates the job that a greeting names. */
rlshm_result job_open(const char *name, const hello_request *hello, uint64_t token, job_record **out,
                      bool *existed);
/* Frees its memory. Its checkpoints stay. */
void job_drop(job_record *job);
/* The value of `changes` that a checkpoint taken now would save. */
uint64_t job_changes_saved_now(const job_record *job);
/* Whether the checkpoint that begins now scrubs. Those that are asked for stand in for the automatic ones, so
 * one does in each period of the timer. */
bool job_begins_scrub(const job_record *job, bool in_any_case);
void job_checkpoint_ended(job_record *job, rlshm_result result, bool automatic);

void jobs_init(const serve_settings *settings);
/* Clients or disk tasks have come or gone. */
void jobs_changed(void);
/* Starts what is due. Returns when to call it again, or INT64_MAX. */
int64_t jobs_attend(void);
/* The memory of the jobs that have no client and could be saved. */
uint64_t jobs_idle_bytes(void);
/* Begins to unload the one that has been idle for longest, unless one is on its way. There is news
 * afterwards. */
void jobs_unload_one(void);
/* From now on resources are paused, and each job gets a last checkpoint. */
void jobs_begin_stopping(void);
bool jobs_are_stopping(void);
/* True once all have had it; `*result` then says whether each succeeded. */
bool jobs_have_stopped(rlshm_result *result);

/* ---- disk_room.c: automatic checkpoints give way on a full disk ---- */

rlshm_result disk_room_init(void);
/* For any thread: has the loop call jobs_attend() and look whether the state directory was replaced. */
void disk_room_wake_loop(void);
/* Called by jobs_attend(): whether the jobs are to renew their automatic checkpoints, and that all have. */
bool disk_room_begin_round(void);
void disk_room_end_round(void);

/* While it is linked, none of that job's checkpoints gives way. */
typedef struct disk_pin {
    const char *job;
    struct disk_pin *next;
} disk_pin;

/* For threads. */
void disk_room_pin(disk_pin *pin, const char *job);
void disk_room_unpin(disk_pin *pin);

/* ---- resources.c: what is in a job ---- */

static inline bool resource_is_in(const resource_record *resource, const job_record *job) {
    return resource->job_id == job->id && resource->generation == job->generation;
}

server_resource *resource_at(const resource_record *record);
/* With a NULL job, of any. */
server_resource *resource_by_id(const job_record *job, uint64_t id);
server_resource *resource_by_name(const job_record *job, const char *name);
/* Records a resource. `what` has its kind, name, lineage and spec. `replaced` may be NULL; otherwise that
 * resource goes in the same step. */
rlshm_result resource_add(const job_record *job, uint64_t generation, const manifest_entry *what, uint64_t id,
                          server_resource *replaced, server_resource **out);
/* Removes those of a job's resources that are not of this generation. */
void resources_keep_generation(uint64_t job_id, uint64_t generation);
/* The subject of a request that has a name in place of one. */
rlshm_result resource_addressed(const job_record *job, const resource_kind *kind, const char *name,
                                server_resource **out);
/* Answers OP_OPEN with `open`, the kind's handler for it. */
rlshm_result resource_open_for(job_record *job, const resource_kind *kind, const request_handler *open,
                               const server_call *call, server_resource **out);
void resource_remove(server_resource *resource);
/* Gives back what can be, before memory is reported or refused. `spared` may be NULL. */
void resources_tidy(const server_resource *spared);
uint64_t resources_yieldable(void);
yielding resources_yield(void);
void resources_recover(void);
/* Live, or paused if the supervisor is stopping. */
void resources_mark(void);

/* ---- clients.c: attached processes ---- */

typedef struct client {
    task exit_watcher; /* waits for its area to be unmapped */
    client_record *record;
    client_info info;
    segment segment;
    client_area *area;
    bool dead, wants_wakeup;
    struct peer *peer; /* its socket, while it has one */
} client;

/* Answers OP_HELLO. A new client's area is lent in `*call->fd`. */
rlshm_result client_admit(pid_t pid, const server_call *call, client **out);
client *client_at(const client_record *record);
rlshm_result clients_recover(void);
/* Reaps now those whose death the loop has not been told of yet. */
void clients_sweep(void);
void clients_lose_job(uint64_t job_id);
/* RLSHM_E_DENIED if another process than the caller's can write to the job and, unless `name` is NULL, has
 * that name open. `advice` ends the message. */
rlshm_result clients_require_no_other_writer(const job_record *job, const client_info *caller,
                                             const char *name, const char *advice);
/* NULL if it is gone. */
client *client_by_id(uint64_t id);
/* Sends the news that is due. Returns when to call it again, or INT64_MAX. */
int64_t clients_attend(void);

/* ---- peers.c: sockets and rings ---- */

/* It takes the place of any earlier listener. */
rlshm_result peers_listen(int listener_fd);
/* Those who connect from now on wait for the next supervisor. */
void peers_stop_listening(void);
void peer_close(struct peer *peer);
/* Serves the request that the last supervisor died with. Nothing else may have changed since its death. */
void peers_finish_interrupted(void);

/* ---- socket_watch.c: listening again if the socket's file is deleted ---- */

void socket_watch_start(const serve_settings *settings);
/* Returns when to call it again, or INT64_MAX. */
int64_t socket_watch_attend(void);

/* ---- requests.c ---- */

/* Fills in the reply. If it comes with a descriptor, that is in `*fd` for the caller to close. */
rlshm_result request_serve(client *client, const message *request, message *reply, int *fd);
/* The same for the first message on a socket. */
rlshm_result request_serve_hello(pid_t pid, const message *request, message *reply, int *fd, client **out);

/* ---- report.c ---- */

/* The status of one job or, with NULL, of everything, as JSON text in a memfd. */
rlshm_result report_status(const job_record *job, int *fd);
/* For the first client that can write to a job that has data: a line about what it resumes. Returns its
 * length, or 0. */
size_t report_resumption(const job_record *job, const client_info *caller, char *text, size_t size);
rlshm_result report_checkpoints(const job_record *job, int *fd);
