/* The supervisor owns all shared memory, so that any client can die without harm. This header has what the
 * supervisor's own files share; kinds see only kind.h.
 *
 * The supervisor is one thread with an event loop (loop.c). It never waits for a client, and hands slow work
 * to threads. It may die at any time: its records are in the catalogue (catalogue.h), its descriptors are
 * stored with the service manager (service_manager.h), and a successor rebuilds all else from those two.
 *
 * A request is claimed from the client's mailbox in peers.c. requests.c checks it, and calls a handler: its
 * own, a disk task's (disk_task.h), or that of the resource's kind. checkpoint.c describes a checkpoint's way
 * to the disk, and restore.c the way back.
 *
 * The loop calls each *_tick() function before it sleeps. These do what is due, and return the clock_ns() at
 * which to call them again, or INT64_MAX.
 */
#pragma once

#include "base/error.h"
#include "base/text.h"
#include "ipc/address.h"
#include "supervisor/catalogue.h"
#include "supervisor/kind_registry.h"
#include "supervisor/serve.h"

/* ---- loop.c ---- */

/* A descriptor that the loop watches. ready() runs when there is something to read. */
typedef struct watch {
    int fd;
    void (*ready)(struct watch *watch);
} watch;

rlshm_result supervisor_run(const serve_settings *settings, int signal_fd);
rlshm_result loop_watch(watch *watch);
/* Closes the watch's descriptor. The watch gets no more calls, and may be freed. */
void loop_close(watch *watch);
void chores_resume(void);

/* ---- memory.c: segments and the budget ---- */

typedef struct {
    uint64_t memory_bytes, disk_bytes, gpu_bytes;
    uint64_t hugetlb_bytes, huge_page_bytes; /* parts of `memory_bytes` */
} usage;

void memory_init(const serve_settings *settings);
/* The usage of one job or, with 0, of all. */
usage memory_usage(uint64_t job_id);
/* Takes over the stored segments, and gives each to its resource or retires it. */
void memory_recover(void);
/* True if memory is being freed, so that it is worth waiting for a wake-up before asking for more. */
bool memory_is_being_freed(void);
/* Stores a segment's fd, records the segment and gives it to the resource. Closes the segment on failure.
 * `attributes` and `gpu` may be NULL. */
rlshm_result memory_add_segment(server_resource *resource, uint32_t slot, const segment_spec *spec,
                                const uint64_t *attributes, segment *made, gpu_memory *gpu);
/* For a resource that is being removed: abandons any segment that is being made for it. */
void memory_cancel_growth(server_resource *resource);
/* Writes the segment's header, which clients read. */
void segment_mark(const segment *segment, segment_state state);

/* ---- gpu.c: the helper processes, which have all the CUDA that the supervisor needs ---- */

void gpu_helpers_init(const serve_settings *settings);
/* For threads. The caller sets the GPU, the bytes and the kind of IPC in `memory`. `used` is how much of that
 * GPU's budget is in use. */
rlshm_result gpu_allocate(gpu_memory *memory, uint64_t used);
/* Waits for a helper only if the memory is legacy. */
void gpu_free(gpu_memory *memory);

/* ---- jobs.c: jobs, and when to save and unload them ---- */

/* What the supervisor knows of a job outside the catalogue. A restart resets it. */
typedef struct {
    struct disk_task *disk_task; /* the job's current task, or NULL */
    bool distrusts_disk;         /* damage was found, so the next checkpoint shares no file */
    bool wants_checkpoint;       /* a kind has asked for one, whatever the timer says */
    bool had_last_checkpoint;    /* the checkpoint for the supervisor's stop has been started */
    bool just_saved;             /* every byte of the job's checkpoint was written or checked a moment ago */
    bool must_unload;            /* the job has no client, and its memory is wanted */
    bool must_renew;             /* the disk is full, and a new automatic checkpoint may free old files */
    bool is_renewing;
    uint64_t scrub_from; /* the chunk id at which the next scrub begins */
    int64_t scrub_due_ns;
    int64_t checkpoint_due_ns, idle_since_ns, retry_after_ns;
    char *checkpoint_error; /* of the last automatic checkpoint, until a checkpoint succeeds */
} job_state;

job_state *job_state_of(const job_record *job);
/* Finds or creates the job that a hello names. */
rlshm_result job_open(const char *name, const hello_request *hello, uint64_t token, job_record **out,
                      bool *existed);
/* Ends the job's record and frees its memory. Its checkpoints stay. */
void job_drop(job_record *job);
/* The value of `changes` that a checkpoint taken now would save. */
uint64_t job_changes_saved_now(const job_record *job);
/* True if the checkpoint that begins now is to scrub. Requested checkpoints postpone the automatic ones,
 * which always scrub, so one requested checkpoint scrubs in each period of the timer. */
bool job_begins_scrub(const job_record *job, bool in_any_case);
void job_checkpoint_ended(job_record *job, rlshm_result result, bool automatic);

void jobs_init(const serve_settings *settings);
/* Makes the next jobs_tick() look at every job. Call it when clients or disk tasks come or go. */
void jobs_changed(void);
/* Starts the checkpoints and unloads that are due. */
int64_t jobs_tick(void);
/* The memory of the jobs that have no client and could be saved. */
uint64_t jobs_idle_bytes(void);
/* Begins to unload the job that has been idle for longest, unless a job is being unloaded. A wake-up
 * follows. */
void jobs_unload_one(void);
/* Pauses all resources, and gives each job a last checkpoint. */
void jobs_begin_stopping(void);
bool jobs_are_stopping(void);
/* True once all last checkpoints have ended. `*result` then says whether they all succeeded. */
bool jobs_have_stopped(rlshm_result *result);

/* ---- disk_room.c: deleting automatic checkpoints on a full disk ---- */

rlshm_result disk_room_init(void);
/* For any thread: makes the loop's next jobs_tick() look at every job, and see whether the state directory
 * was replaced. */
void disk_room_wake_loop(void);
/* For jobs_tick(). The first is true if the jobs are now to renew their automatic checkpoints. The second
 * reports that all have. */
bool disk_room_begin_round(void);
void disk_room_end_round(void);

/* While a job is pinned, none of its checkpoints is deleted to make room. */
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
/* `job` is NULL to search all jobs. */
server_resource *resource_by_id(const job_record *job, uint64_t id);
server_resource *resource_by_name(const job_record *job, const char *name);
/* Records a resource. `what` has its kind, name, lineage and spec. `replaced`, unless NULL, is removed in the
 * same step. */
rlshm_result resource_add(const job_record *job, uint64_t generation, const manifest_entry *what, uint64_t id,
                          server_resource *replaced, server_resource **out);
/* Removes the job's resources of all other generations. */
void resources_keep_generation(uint64_t job_id, uint64_t generation);
/* Finds the resource for a request that has a kind and a name in place of a subject. */
rlshm_result resource_addressed(const job_record *job, const resource_kind *kind, const char *name,
                                server_resource **out);
/* Answers OP_OPEN with `open`, the kind's handler for it. */
rlshm_result resource_open_for(job_record *job, const resource_kind *kind, const request_handler *open,
                               const server_call *call, server_resource **out);
void resource_remove(server_resource *resource);
/* Removes spent resources and tidies the others, before memory is reported or refused. `spared` is left
 * alone, and may be NULL. */
void resources_tidy(const server_resource *spared);
/* Likewise, has them compact themselves until `bytes` of the budget are free. May return RESULT_AGAIN. */
rlshm_result resources_compact(const server_resource *spared, uint64_t bytes);
uint64_t resources_kept_free(void);
uint64_t resources_yieldable(void);
yield_result resources_yield(void);
/* After a restart: finishes interrupted removals, and has each kind recover its resources. */
void resources_recover(void);
/* Marks each resource's first segment as live, or as paused if the supervisor is stopping. */
void resources_mark_segments(void);

/* ---- clients.c: attached processes ---- */

typedef struct client {
    task exit_watcher; /* waits for the client's area to be unmapped */
    client_record *record;
    client_info info;
    segment segment;
    client_area *area;
    bool dead, wants_wakeup;
    struct peer *peer; /* the client's socket, or NULL */
} client;

/* Answers OP_HELLO. For a new client, `*call->fd` gets the descriptor of its area. */
rlshm_result client_admit(pid_t pid, const server_call *call, client **out);
client *client_at(const client_record *record);
rlshm_result clients_recover(void);
/* Reaps the dead clients now, without waiting for their exit watchers to report. */
void clients_reap_dead(void);
/* Retires the areas of a destroyed job's clients. */
void clients_lose_job(uint64_t job_id);
/* Gives RLSHM_E_DENIED if a process other than the caller's can write to the job and, unless `name` is NULL,
 * has that name open. `advice` ends the error's text. */
rlshm_result clients_require_no_other_writer(const job_record *job, const client_info *caller,
                                             const char *name, const char *advice);
/* NULL if the client is gone. */
client *client_by_id(uint64_t id);
/* Sends the wake-up that clients_wake_soon() has scheduled. */
int64_t clients_tick(void);

/* ---- peers.c: sockets and mailboxes ---- */

/* Replaces any earlier listener. */
rlshm_result peers_listen(int listener_fd);
/* Clients that connect from now on wait for the next supervisor. */
void peers_stop_listening(void);
void peer_close(struct peer *peer);
/* Serves the request that the last supervisor died with. No other request may be served before it. */
void peers_finish_interrupted(void);

/* ---- socket_watch.c: listening again if the socket's file is deleted ---- */

void socket_watch_start(const serve_settings *settings);
int64_t socket_watch_tick(void);

/* ---- requests.c ---- */

/* Serves a request, and fills in the reply. A descriptor for the reply is put in `*fd`, which the caller
 * closes. */
rlshm_result request_serve(client *client, const message *request, message *reply, int *fd);
/* The same for the first message on a socket. */
rlshm_result request_serve_hello(pid_t pid, const message *request, message *reply, int *fd, client **out);

/* ---- report.c ---- */

/* The status of one job or, with NULL, of everything, as JSON text in a memfd. */
rlshm_result report_status(const job_record *job, int *fd);
/* Writes a line about the data that a job resumes, if the caller is its first writer and the job has data.
 * Returns the line's length, or 0. */
size_t report_resumption(const job_record *job, const client_info *caller, char *text, size_t size);
rlshm_result report_checkpoints(const job_record *job, int *fd);
