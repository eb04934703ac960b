/* The interface between the supervisor and a kind of resource. The supervisor knows no kind by name: a kind
 * fills in a `resource_kind`, and calls the functions at the end of this file.
 *
 * To write a kind (tests/supervisor/counter/ is a small, whole example):
 *
 * 1. In a protocol.h, choose a number below MAX_KINDS. Number the operations from OP_KIND, and give each a
 *    request struct and a reply struct as needed (ipc/protocol.h).
 * 2. Write a handler for OP_OPEN. The supervisor has found or created the resource by then. The handler
 *    stores or checks the spec, and calls resource_grow() for slot 0, which the client maps.
 * 3. Write a handler for each other operation. Clients reach the handlers through resource_open() in
 *    ipc/resource.h and job_call() in ipc/job.h.
 * 4. To be in checkpoints, supply snapshot() and load(). To be in the status, supply describe(). If clients
 *    record anything in their hazard tables, supply reap().
 * 5. Register the kind, in tools/cli/kinds.c.
 *
 * The rules:
 *
 * - A kind's functions run on the event loop, unless their comments say otherwise, and never wait. A handler
 *   that cannot finish yet returns fail(RESULT_AGAIN, "what it waits for"), and the client repeats the
 *   request after the next clients_wake(). Slow work goes to task_start() or chore_start().
 * - The supervisor may die between any two instructions, and its successor then serves the interrupted
 *   request again (the once-only rule in ipc/protocol.h, and `intent` below).
 * - State that must outlive the supervisor goes in the resource's spec, in segment attributes or in segments.
 *   No client can write the spec, the attributes or a private segment. A resource that has neither a spec nor
 *   a segment is removed at a restart.
 * - Requests, other segments and hazard tables may hold anything, so validate what is read from them.
 */
#pragma once

#include <jansson.h>

#include "disk/chunk_writer.h"
#include "disk/journal.h"
#include "gpu/plugin.h"
#include "ipc/protocol.h"
#include "shm/segment.h"

#define SEGMENT_ATTRIBUTES 5

/* A resource's record in the catalogue. It exists once its id is stored, which comes last. Ids are never
 * reused. */
typedef struct {
    _Atomic uint64_t id;
    uint64_t job_id;
    uint64_t generation; /* the resource is in its job only while the job has this generation */
    uint64_t lineage;    /* identifies the resource across checkpoints and restores */
    uint64_t replaces;   /* the id of a resource that ends when this record begins to exist, or 0 */
    uint32_t kind;
    char name[RLSHM_MAX_NAME + 1];
    /* The spec belongs to the kind, and holds the resource's options and schema. A supervisor may die in the
     * middle of a write to it, so change it in place only while the resource holds no data; otherwise use
     * resource_replace(). */
    _Atomic uint64_t spec_bytes;
    _Alignas(8) char spec[MAX_PAYLOAD];
} resource_record;

/* A segment's record in the catalogue. */
typedef struct {
    _Atomic uint64_t id;
    _Atomic uint64_t resource_id; /* 0 once the segment is retired */
    uint64_t job_id;
    uint64_t bytes, huge_bytes;
    uint32_t backing;
    bool read_only, is_private;
    uint32_t slot; /* the kind's number for the segment; OP_OPEN sends slot 0 */
    _Atomic uint64_t attributes[SEGMENT_ATTRIBUTES]; /* for the kind's use; they start at 0 */
    gpu_handle gpu;                                  /* the segment's GPU memory, if `gpu.bytes` is not 0 */
} segment_record;

/* A segment as the supervisor maps it. Every segment starts with a segment_header. */
typedef struct server_segment {
    segment_record *record;
    segment segment;
    int gpu_fd;
    struct server_segment *next;
} server_segment;

/* The server side of a resource. Only the records outlive the supervisor. */
typedef struct server_resource {
    resource_record *record;
    server_segment *segments;
    void *running; /* for the kind's private state; NULL after a restart or a restore */
    bool settled;  /* creation is complete: the resource was opened, or was recovered or loaded */
    bool growing;  /* resource_grow() is making a segment */
    bool refused;  /* for the kind's use: the last attempt to make the resource's segments failed */
} server_resource;

/* An attached client. */
typedef struct {
    uint64_t id;
    uint32_t slot; /* below MAX_CLIENTS; reused after the client is gone */
    pid_t pid;
    bool read_only;
    const hazard_table *hazards;
} client_info;

/* A client in another PID namespace has a pid of 0, and matches only itself. */
static inline bool clients_share_process(const client_info *a, const client_info *b) {
    return a->id == b->id || (a->pid == b->pid && a->pid != 0);
}

/* What a handler fills in. */
typedef struct {
    uint64_t subject;
    void *fields;  /* the operation's reply struct, zeroed */
    char *payload; /* has room for MAX_PAYLOAD bytes */
    size_t payload_bytes;
} server_reply;

/* What a handler gets: a request whose sizes have been checked, and the reply to fill in. */
typedef struct {
    const client_info *client;
    uint32_t op;
    open_flags open_flags;
    uint64_t subject, token;
    const char *name;   /* "" if the request has none */
    const void *fields; /* the operation's request struct */
    const char *payload;
    size_t payload_bytes;
    server_reply *reply;
    int *fd; /* set `*fd` to send a descriptor with the reply; the supervisor closes it */
    /* INTENT_WORDS words that start at zero for each request, and outlive the supervisor. They are for a
     * handler whose second run could not otherwise tell whether its first has made the change. Write them
     * just before the change. If the first word is set and the subject is gone, the second run is skipped and
     * succeeds. */
    _Atomic uint64_t *intent;
} server_call;

#define INTENT_WORDS 2
/* Most handlers need only a flag that says that the change has begun. */
enum { INTENT_BEGUN };

/* What the supervisor checks before it calls an operation's handler. */
typedef struct {
    uint32_t op;
    size_t request_bytes, reply_bytes; /* the sizes of the two structs, in multiples of 8; 0 for none */
    bool has_payload;                  /* the request may have a payload */
    bool writes;                       /* a read-only client is refused */
} message_rule;

/* An operation of a kind. After a failure, the client gets the result and the text of fail(). */
typedef struct {
    message_rule rule;
    rlshm_result (*serve)(server_resource *resource, const server_call *call);
} request_handler;

/* A resource at the instant of a checkpoint. The kind allocates the snapshot with calloc(), and may extend it
 * by making it the first member of a larger struct. The supervisor frees it.
 *
 * The loop takes all of a job's snapshots in one go, and then calls after_cut() on each. Between the two,
 * the kind keeps its clients from making further changes. The other functions run on the checkpoint's thread.
 * A resource whose state fits in the entry's spec and values needs no chunks, and none of the members after
 * `entry`.
 */
typedef struct snapshot {
    manifest_entry entry; /* the kind fills in the values, and the spec and chunks, both from malloc() */
    size_t kept;          /* the first `kept` chunks are on disk already, and are linked, not written */
    const directory *kept_directory; /* the directory of the kept chunks, or NULL for the base checkpoint */
    /* The last so many kept chunks are in the base checkpoint, despite `kept_directory`. */
    size_t kept_in_base;
    void (*after_cut)(struct snapshot *snapshot);     /* lets clients go on. May be NULL */
    void (*after_linking)(struct snapshot *snapshot); /* `kept_directory` is no longer needed. May be NULL */
    record_source copy; /* fills the other chunks' records; its context is the snapshot */
    /* Writes the payload of a kept chunk's damaged record again from memory, or returns false. May be
     * NULL. */
    bool (*refill)(void *snapshot, const chunk *chunk, uint64_t number, char *record);
    /* Says that a kept chunk was damaged, and that `from` has the repaired file. If this is NULL, a record
     * that cannot be refilled fails the checkpoint. */
    void (*after_repair)(struct snapshot *snapshot, const chunk *chunk, const directory *from);
    /* A kept chunk may be damaged, so the checkpoint reads them all. */
    bool is_suspect;
    /* Clients change the data in place, so it is copied before CHECKPOINT_BEGIN is answered. */
    bool is_volatile;
    /* The data is outside the supervisor, as on a GPU. If `copy` fails, an automatic checkpoint still saves
     * the other resources. */
    bool is_fragile;
    /* Releases all but `entry` and the snapshot's own block. May be NULL. */
    void (*release)(struct snapshot *snapshot);
} snapshot;

/* Copies the resource's spec into the snapshot's entry. */
rlshm_result snapshot_copy_spec(snapshot *snapshot, const server_resource *resource);

/* Releases and frees a snapshot, which may be NULL. */
void snapshot_free(snapshot *snapshot);

/* Consecutive records that a salvage has had to give up. */
typedef struct {
    uint64_t chunk_id, first, count;
} lost_records;

/* A resource's part (see `part_of`), as a salvage has left it. */
typedef struct salvaged_part salvaged_part;

/* True if the salvage has lost any of the part's records from `first` to `last`. */
bool salvaged_part_has_lost(const salvaged_part *part, uint64_t first, uint64_t last);
/* Copies one of the part's records. False if there is no whole record of that number and size. */
bool salvaged_part_read(salvaged_part *part, uint64_t number, char *record, size_t record_bytes);

/* The entry of a resource with a journal has these values: which journal, and its length at the snapshot. */
enum { VALUE_JOURNAL_ID = 1, VALUE_JOURNAL_BYTES };

#define IMAGE_PARTS (2 + RLSHM_MAX_KEPT)

/* The plan for making a resource from its entry in a manifest. The kind allocates the image with calloc(),
 * and may extend it as it does a snapshot. The supervisor makes the segments, passes every chunk's records to
 * store(), calls finish(), and frees the image. The image's functions run on threads. */
typedef struct image {
    struct {
        segment_spec spec; /* of the segment whose slot is this index; no segment if `spec.bytes` is 0 */
        uint64_t attributes[SEGMENT_ATTRIBUTES];
        segment segment; /* made by the supervisor; store() calls segment_fill() before it writes */
    } parts[IMAGE_PARTS];
    size_t kept; /* the first `kept` chunks are linked into the resource's spill directory */
    /* Takes records whose checksums are right, in any order and on several threads. May be NULL if there are
     * no chunks. */
    rlshm_result (*store)(struct image *image, uint64_t first, uint64_t count, const char *records);
    /* Runs once all records are stored and the segments have all their pages. May be NULL. */
    void (*finish)(struct image *image, const manifest_entry *entry);
    /* Runs after finish() in a salvage. Makes the resource consistent without the lost records, which store()
     * got as LOST_BYTE, and describes the cost in `loss`, which is NULL if `count` is 0. If this is NULL, a
     * resource with any lost record is left out. */
    void (*mend)(struct image *image, const lost_records *lost, size_t count, json_t *loss);
    /* Runs before store(), in a salvage that has lost records of the resource's part. True if this record is
     * of no use without those, so that it is lost too. Only that loss is reported. May be NULL. */
    bool (*needs_lost)(const struct image *image, salvaged_part *part, uint64_t number, const char *record);
} image;

/* The result of yield(). After YIELDS_SOON, the kind calls clients_wake() once the memory is free. */
typedef enum { YIELDED_NOTHING, YIELDS_SOON, YIELDED } yield_result;

/* All that the supervisor knows of a kind of resource. Only `number`, `name` and `handlers` are required. */
typedef struct {
    uint32_t number;  /* 1 to MAX_KINDS - 1; manifests store it */
    const char *name; /* for messages and the status */
    /* If not NULL, each job has one resource of the kind, with this name. The first request to it creates it,
     * with no OP_OPEN. A resource of another kind may have the same name. */
    const char *fixed_name;
    /* If not 0, the number of a parent kind. Each resource is then a part of a parent resource: it has the
     * parent's name, and is removed with the parent. */
    uint32_t part_of;
    /* The key under which describe() counts a resource's contents, for the log line about a resumed job. */
    const char *amount_key;

    /* The list ends with an op of 0. The handler of OP_OPEN gets both new resources, whose spec is empty, and
     * existing ones. If it fails on a new resource that has no segment, the supervisor removes the
     * resource. */
    const request_handler *handlers;
    /* These run before and after every handler but that of OP_OPEN. end_request() runs only on success. */
    rlshm_result (*begin_request)(server_resource *resource, const server_call *call);
    void (*end_request)(server_resource *resource, const server_call *call);
    /* Releases what a dead client held, and returns the number of repairs. Runs for each resource of the
     * client's job, and again if the supervisor dies meanwhile. */
    uint64_t (*reap)(server_resource *resource, const client_info *client);
    /* Retires segments that fell out of use without a request or a death to say so. Runs after a restart,
     * before a status, and when memory is short. */
    void (*tidy)(server_resource *resource);
    /* Brings shared memory and `running` in line with the records, after a restart or a restore. */
    void (*recover)(server_resource *resource);
    /* Writes the resource's journal anew, because some journal of its job was found damaged. */
    void (*rewrite_journal)(server_resource *resource);
    /* Turns a journal into a manifest entry, and writes the entry's chunks `into` a directory. Runs on a
     * thread. If the reader starts in the middle, `base` is a checkpoint's copy of what came before, in
     * `base_directory`. The entry's spec and chunks are from malloc(), and the supervisor frees them even
     * after a failure. A journal does not record its kind, so only one kind can have this function. */
    rlshm_result (*replay_journal)(journal_reader *reader, const manifest_entry *base,
                                   const directory *base_directory, const directory *into,
                                   manifest_entry *out);
    /* Releases `running`. The resource is being removed, or its job unloaded, restored or destroyed. */
    void (*close)(server_resource *resource);
    /* Takes a snapshot for a checkpoint, or leaves `*out` NULL if there is nothing to save. `base`, if not
     * NULL, is the resource's entry in an earlier checkpoint, whose chunks the snapshot may keep. The
     * supervisor releases `*out` even after a failure. A kind has both snapshot() and load(), or neither and
     * is never saved. */
    rlshm_result (*snapshot)(server_resource *resource, const manifest_entry *base, snapshot **out);
    /* Validates an entry, which may hold anything, and plans its image. `entry` outlives the image. The
     * supervisor copies the entry's spec into the new resource. `rlshm verify` calls this too, with no
     * supervisor running. */
    rlshm_result (*load)(const manifest_entry *entry, image **out);
    /* Adds the kind's keys to the status. If NULL, the status leaves the resource out. */
    void (*describe)(server_resource *resource, json_t *into);
    /* An upper bound on the memory that the resource could free, for example by spilling. */
    uint64_t (*yieldable)(server_resource *resource);
    /* Frees some of that memory. Required if there is a yieldable(). */
    yield_result (*yield)(server_resource *resource);
    /* Moves the resource's data together until `bytes` of the budget are free, if it can. The gain counts in
     * yieldable(). May return RESULT_AGAIN. Never called while this resource is asking for memory. */
    rlshm_result (*compact)(server_resource *resource, uint64_t bytes);
    /* How much of the budget must stay free, for the resource to be able to compact itself. */
    uint64_t (*kept_free)(const server_resource *resource);
    /* True if the supervisor may remove this resource now, and give its name to another. */
    bool (*is_spent)(const server_resource *resource);
} resource_kind;

/* ---- Provided by the supervisor ---- */

/* Set while a resource compacts itself. At other times, the largest kept_free() does not count as free. */
extern bool memory_may_take_kept;

/* Call this for each kind before the supervisor starts. */
void supervisor_register_kind(const resource_kind *kind);

/* Replaces a resource, in one step, by a new one with this spec and no segments. On success, `resource` is no
 * longer valid. */
rlshm_result resource_replace(server_resource *resource, const void *spec, size_t spec_bytes);

/* How to move a resource, which has a first segment, to new memory. */
typedef struct {
    const char *spec; /* the successor's */
    size_t spec_bytes;
    uint64_t bytes; /* what the successor takes of the budget */
    const char *advice;
    /* Takes a snapshot that has the new spec. Its `copy` also gives the records of any chunks that it keeps,
     * which must be among those that the image keeps. Clients make no change until its release. */
    rlshm_result (*snapshot)(server_resource *resource, const char *spec, size_t spec_bytes, snapshot **out);
    /* Copies to the finished image whatever a checkpoint does not hold. Runs on a thread. */
    void (*carry_over)(snapshot *snapshot, image *image);
} move_plan;

/* Replaces a resource, in one step, by one that has its contents, its lineage and its part. The request needs
 * a ticket (ipc/job.h). The result is RESULT_AGAIN meanwhile, and then the request's subject is gone. */
rlshm_result resource_move(server_resource *resource, const server_call *call, const move_plan *plan);

/* NULL if the resource has no segment in that slot. */
server_segment *resource_segment_at(const server_resource *resource, uint32_t slot);

/* Adds a zeroed segment. A large one is made on a thread, and the result is then RESULT_AGAIN. When the
 * client repeats its request, the handler finds the segment in its slot, or calls this again and gets the
 * failure. `advice` tells the user what to do, at the end of an error about space. */
rlshm_result resource_grow(server_resource *resource, const client_info *client, uint32_t slot,
                           const segment_spec *spec, const char *advice);
/* The same, for a segment with GPU memory. `gpu` has the GPU, the bytes and the kind of IPC. */
rlshm_result resource_grow_gpu(server_resource *resource, const client_info *client, uint32_t slot,
                               const segment_spec *spec, const gpu_handle *gpu, const char *advice);
/* Fails as resource_grow() would if the whole budget were free. */
rlshm_result supervisor_check_size(const segment_spec *spec, const char *advice);
/* Takes a segment from the resource. Its memory counts against the budget until the last client has unmapped
 * it. */
void resource_retire_segment(server_resource *resource, server_segment *segment);

/* The same for a segment that nobody will touch again. Its memory is freed now, even if clients still map
 * it. */
void resource_discard_segment(server_resource *resource, server_segment *segment);
/* The whole budget, and the part of it that is free, in bytes. */
uint64_t supervisor_memory_budget(void);
uint64_t supervisor_free_memory(void);
/* Takes bytes out of the budget until memory_unreserve(). May give RESULT_AGAIN. */
rlshm_result memory_reserve(uint64_t bytes, const char *advice);
void memory_unreserve(uint64_t bytes);

/* Finds another resource of the same job, or returns NULL. */
server_resource *resource_sibling(const server_resource *resource, uint32_t kind, const char *name);

/* The resource's part (see `part_of`), or NULL. A resource has at most one. */
server_resource *resource_part(const server_resource *resource);
/* Gives the resource a new, empty part, in place of any that it has. */
rlshm_result resource_add_part(const server_resource *resource, server_resource **out);
void resource_remove_part(const server_resource *resource);

/* The next client of the resource's job that has not been reaped, or NULL. `*cursor` starts at 0. */
const client_info *resource_next_client(const server_resource *resource, size_t *cursor);

/* Work for a thread. run() gets a thread of its own, and done() follows on the loop. */
typedef struct task {
    void (*run)(struct task *task);
    void (*done)(struct task *task);
    bool delays_stop; /* a supervisor that is stopping waits for this task */
} task;

/* The task must stay valid until done() runs. After a failure, neither function runs. */
rlshm_result task_start(task *task);

/* Long work that must run on the loop. step() does a little of it between other events, until the chore is
 * stopped. */
typedef struct chore {
    void (*step)(struct chore *chore);
    bool is_paused; /* until the next clients_wake(), as a request is after RESULT_AGAIN */
    struct chore *next;
} chore;

/* Both do nothing if the chore is started, or stopped, already. */
void chore_start(chore *chore);
void chore_stop(chore *chore);

/* Tells the clients that got RESULT_AGAIN to repeat their requests. */
void clients_wake(void);
/* The same in a few milliseconds, for a change that nothing announces. */
void clients_wake_soon(void);

typedef struct {
    gpu_handle handle;
    int fd;
} gpu_memory;

static inline gpu_memory gpu_memory_of(const server_segment *segment) {
    return (gpu_memory){segment->record->gpu, segment->gpu_fd};
}

/* True for legacy IPC memory whose exporting helper has died, and taken the memory with it. */
bool supervisor_gpu_is_lost(const gpu_handle *handle);
/* These two wait for a helper process, so call them only on threads. The caller keeps the segments from being
 * freed meanwhile, with presence_open(). */
rlshm_result supervisor_gpu_read(const gpu_memory *from, uint64_t offset, uint64_t bytes, void *to);
/* Copies the first buffer to the others. `*killed` says whether a helper was killed while it wrote them. */
rlshm_result supervisor_gpu_broadcast(const gpu_memory *buffers, size_t count, uint64_t bytes, bool *killed);

/* The directory that has a subdirectory for each resource that spills (see SPILL_NAME). Fails if the
 * supervisor has no state directory. */
rlshm_result supervisor_spill_root(const directory **out);
bool spill_is_possible(void);

/* For any thread: makes a resource's spill directory again if it has been deleted. The descriptor keeps its
 * number. */
rlshm_result supervisor_recreate_spill_directory(uint64_t resource_id, directory *spilled);
/* For any thread: chunk_recover() from the state directory. */
bool supervisor_recover_chunk(const chunk *wanted, const directory *into);

/* The free bytes on the state directory's disk. */
uint64_t supervisor_disk_free(void);
/* The bytes that spilling can count on: the free bytes, plus what deleting superseded automatic checkpoints
 * would free, less the spill files that named checkpoints will keep after their resources have dropped
 * them. */
uint64_t supervisor_disk_room(void);
/* For threads: deletes or renews automatic checkpoints until `wanted_bytes` are free, as far as it can, and
 * waits for that. True if it made any room. */
bool supervisor_make_disk_room(uint64_t wanted_bytes);

/* Opens the directory of the job's checkpoints and journals, and creates it if need be. */
rlshm_result resource_job_directory(const server_resource *resource, directory *out);
/* Has the resource's job take an automatic checkpoint as soon as it can. */
void resource_checkpoint_soon(const server_resource *resource);

#define SPILL_NAME_BYTES 20
static inline const char *spill_name(uint64_t resource_id, char name[SPILL_NAME_BYTES]) {
    snprintf(name, SPILL_NAME_BYTES, "%016" PRIx64, resource_id);
    return name;
}
/* The name of a resource's spill directory. Valid until the end of the enclosing block. */
#define SPILL_NAME(resource_id) spill_name(resource_id, (char[SPILL_NAME_BYTES]){0})

/* Writes a line to the supervisor's log, which is standard error. */
void log_line(const char *format, ...) PRINTF(1, 2);
