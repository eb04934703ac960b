/* The owner side of a kind of resource, and what the supervisor offers it.
 *
 * An owner keeps its state in catalogue records, which outlive the supervisor and which no client can
 * write. What it reads from segments and hazard tables may be anything. It never waits.
 */
#pragma once

#include <jansson.h>

#include "disk/chunk_writer.h"
#include "disk/journal.h"
#include "gpu/plugin.h"
#include "ipc/protocol.h"
#include "shm/segment.h"

#define SEGMENT_ATTRIBUTES 5

/* A record exists from the store of its id, which comes last. Ids are never reused. */
typedef struct {
    _Atomic uint64_t id;
    uint64_t job_id;
    uint64_t generation; /* it is in the job only while the job has this generation */
    uint64_t lineage;    /* the same in each of its checkpoints, and after a restore */
    uint64_t replaces;   /* the id of a resource that no longer counts once this record exists, or 0 */
    uint32_t kind;
    char name[RLSHM_MAX_NAME + 1];
    /* The kind's: its options and schema. Changed only while the resource has no segment. */
    _Atomic uint64_t spec_bytes;
    _Alignas(8) char spec[MAX_PAYLOAD];
} resource_record;

typedef struct {
    _Atomic uint64_t id;
    _Atomic uint64_t resource_id; /* 0 once retired */
    uint64_t job_id;
    uint64_t bytes, huge_bytes;
    uint32_t backing;
    bool read_only, is_private;
    uint32_t slot;                                   /* its place in the resource; the first segment has 0 */
    _Atomic uint64_t attributes[SEGMENT_ATTRIBUTES]; /* the kind's; they start at 0 */
    gpu_handle gpu;                                  /* memory that goes with it, if this has bytes */
} segment_record;

typedef struct server_segment {
    segment_record *record;
    segment segment;
    int gpu_fd;
    struct server_segment *next;
} server_segment;

typedef struct server_resource {
    resource_record *record;
    server_segment *segments;
    void *running; /* the kind's, for work that it does by itself */
    bool settled;  /* some client has opened it */
    bool growing;  /* a segment is being made */
    bool refused;  /* the last one could not be */
} server_resource;

/* An attached client. */
typedef struct {
    uint64_t id;
    uint32_t slot;
    pid_t pid;
    bool read_only;
    const hazard_table *hazards;
} client_info;

/* A client in another PID namespace has no pid here. */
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

/* A request whose sizes have been checked, and the place for its reply. */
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
    int *fd; /* one to send with the reply, which then closes it */
    /* Zeros that outlive the supervisor, for a handler that could not tell on its second run whether its
     * first has made the change. It writes them just before the change. See the once-only rule in protocol.h.
     */
    _Atomic uint64_t *intent;
} server_call;

#define INTENT_WORDS 2

/* What the supervisor checks before it calls an operation's handler. */
typedef struct {
    uint32_t op;
    size_t request_bytes, reply_bytes; /* the sizes of its two structs; 0 for none */
    bool has_payload;                  /* the request may have one */
    bool writes;                       /* a read-only client is refused */
} message_rule;

typedef struct {
    message_rule rule;
    rlshm_result (*serve)(server_resource *resource, const server_call *call);
} request_handler;

/* A resource at the instant of a checkpoint. A kind extends it by making it the first member of its own.
 *
 * All of a job's snapshots are taken in one go, and then relaxed. Between the two, a kind keeps its clients
 * from changing anything more. The other functions run on the checkpoint's thread. */
typedef struct snapshot {
    manifest_entry entry;     /* the kind fills in the spec, the values and the chunks, all from malloc() */
    size_t kept;              /* this many of the first chunks exist already */
    const directory *kept_in; /* NULL: in the base checkpoint */
    size_t kept_in_base;      /* so many of the last of those are there anyway */
    void (*relax)(struct snapshot *snapshot);  /* may be NULL */
    void (*linked)(struct snapshot *snapshot); /* `kept_in` is no longer needed. May be NULL */
    record_source copy;                        /* for the other chunks; its context is the snapshot */
    /* For a damaged record of a kept chunk: writes its payload again from memory, or gives false. May be NULL
     */
    bool (*refill)(void *snapshot, const chunk *chunk, uint64_t number, char *record);
    /* A kept chunk was damaged, and `from` has it repaired. If NULL, a record that cannot be refilled fails
     * the checkpoint. */
    void (*repaired)(struct snapshot *snapshot, const chunk *chunk, const directory *from);
    /* Clients change its data in place, so it is copied before the checkpoint's instant is said to be over.
     */
    bool is_volatile;
    /* Its data is outside the supervisor. If `copy` fails, an automatic checkpoint still saves the rest. */
    bool is_fragile;
    void (*release)(struct snapshot *snapshot); /* of all but `entry` and the block itself. May be NULL */
} snapshot;

/* Gives the snapshot's entry the resource's spec. */
rlshm_result snapshot_copy_spec(snapshot *snapshot, const server_resource *resource);

/* Consecutive records that a salvage has had to give up. */
typedef struct {
    uint64_t chunk_id, first, count;
} lost_records;

/* The entry of a resource with a journal has these values: how far the journal had come at the cut. */
enum { VALUE_JOURNAL_ID = 1, VALUE_JOURNAL_BYTES };

#define IMAGE_PARTS 2

/* How to make a resource from its entry in a manifest. It is from calloc(), and a kind extends it likewise.
 */
typedef struct image {
    struct {
        segment_spec spec; /* its slot is its place here; there is none if it has no bytes */
        uint64_t attributes[SEGMENT_ATTRIBUTES];
        segment segment; /* begun, not yet filled, by the time of the calls below */
    } parts[IMAGE_PARTS];
    size_t kept; /* this many of the first chunks go into the resource's spill directory */
    /* Takes records that have been checked, in any order and on several threads. */
    rlshm_result (*store)(struct image *image, uint64_t first, uint64_t count, const char *records);
    void (*finish)(struct image *image,
                   const manifest_entry *entry); /* the segments are whole. May be NULL */
    /* After `finish`, in a salvage: makes the resource whole without these records, which `store` got as
     * LOST_BYTE, and adds to `loss` what that costs. If NULL, a resource with any lost record is left out. */
    void (*mend)(struct image *image, const lost_records *lost, size_t count, json_t *loss);
} image;

typedef enum { YIELDED_NOTHING, YIELDS_SOON, YIELDED } yielding;

/* All that the supervisor knows of a kind of resource. */
typedef struct {
    uint32_t number;  /* 1 to MAX_KINDS - 1; manifests store it */
    const char *name; /* for messages and the status */
    /* If not NULL, each job has one resource of the kind, with this name, which is made when a request first
     * needs it. Another resource may have the same name. */
    const char *fixed_name;
    /* If not 0, each resource is a part of a resource of that kind, has its name, and is removed with it. */
    uint32_t part_of;
    /* The key of describe()'s count of what a resource holds, for the line about a resumed job. May be NULL.
     */
    const char *amount_key;

    /* The list ends with an op of 0. The handler of OP_OPEN gets both new resources, whose spec is empty, and
     * existing ones. */
    const request_handler *handlers;
    /* These two run around every handler but that of OP_OPEN, the second only on success. May be NULL. */
    rlshm_result (*begin_request)(server_resource *resource, const server_call *call);
    void (*end_request)(server_resource *resource, const server_call *call);
    /* Lets go of what a dead client held. Returns how many repairs that took. Runs again if the
     * supervisor dies meanwhile. May be NULL. */
    uint64_t (*reap)(server_resource *resource, const client_info *client);
    /* Retires segments that have fallen out of use with no request or death to say so. May be NULL. */
    void (*tidy)(server_resource *resource);
    /* Brings shared memory in line with the records, after a restart or a restore. May be NULL. */
    void (*recover)(server_resource *resource);
    /* A journal of its job was found damaged, so its own is to be written anew. May be NULL. */
    void (*rewrite_journal)(server_resource *resource);
    /* Turns a journal into a manifest entry, and writes the entry's chunks `into` a directory. If the reader
     * starts in the middle, `base` is a checkpoint's copy of what came before, in `base_directory`. The
     * entry's spec and chunks are from malloc(), also after a failure. A journal does not record its kind, so
     * only one kind can have this function. */
    rlshm_result (*replay_journal)(journal_reader *reader, const manifest_entry *base,
                                   const directory *base_directory, const directory *into,
                                   manifest_entry *out);
    /* The resource is being removed. May be NULL. */
    void (*close)(server_resource *resource);
    /* `base`, if not NULL, is the resource in an earlier checkpoint, whose chunks it may keep. `*out` is
     * released also after a failure, and stays NULL if there is nothing to save. With no function, the kind
     * is never saved. */
    rlshm_result (*snapshot)(server_resource *resource, const manifest_entry *base, snapshot **out);
    /* Trusts nothing in `entry`, which outlives the image. The supervisor takes over the spec. */
    rlshm_result (*load)(const manifest_entry *entry, image **out);
    /* Adds the kind's keys to the status. If NULL, the status leaves the resource out. */
    void (*describe)(server_resource *resource, json_t *into);
    /* These three may be NULL. At most how much memory it could do without. */
    uint64_t (*yieldable)(server_resource *resource);
    /* Gives back some of that. If it takes time, there is news afterwards. */
    yielding (*yield)(server_resource *resource);
    /* It is of no more use, and its name is free. */
    bool (*is_spent)(const server_resource *resource);
} resource_kind;

/* ---- Provided by the supervisor ---- */

/* Call it for each kind before the supervisor starts. */
void supervisor_register_kind(const resource_kind *kind);

/* Puts a new resource with this spec and no segments in its place, in one step. `resource` is then gone. */
rlshm_result resource_replace(server_resource *resource, const void *spec, size_t spec_bytes);

server_segment *resource_segment_at(const server_resource *resource, uint32_t slot);

/* Adds a zeroed segment. Gives RESULT_AGAIN while that takes time; the client's repeat then finds the
 * segment there, or gets the failure from this call. `advice` ends a message about space. */
rlshm_result resource_grow(server_resource *resource, const client_info *client, uint32_t slot,
                           const segment_spec *spec, const char *advice);
/* The same, for a segment with GPU memory. `gpu` has the GPU, the bytes and the kind of IPC. */
rlshm_result resource_grow_gpu(server_resource *resource, const client_info *client, uint32_t slot,
                               const segment_spec *spec, const gpu_handle *gpu, const char *advice);
/* Fails as resource_grow() would if the whole budget were free. */
rlshm_result supervisor_check_size(const segment_spec *spec, const char *advice);
/* Its memory counts until the last client has unmapped it. */
void resource_retire_segment(server_resource *resource, server_segment *segment);

/* For a segment that nobody will touch again: its memory comes back now, whoever maps it. */
void resource_discard_segment(server_resource *resource, server_segment *segment);
/* The whole budget, and what is free of it. */
uint64_t supervisor_memory_budget(void);
uint64_t supervisor_free_memory(void);

/* Another resource of its job, or NULL. */
server_resource *resource_sibling(const server_resource *resource, uint32_t kind, const char *name);

/* The resource's part, or NULL. It has at most one. */
server_resource *resource_part(const server_resource *resource);
/* A new, empty one, in place of any other. */
rlshm_result resource_add_part(const server_resource *resource, server_resource **out);
void resource_remove_part(const server_resource *resource);

/* The next client of the resource's job that has not been reaped, or NULL. `*cursor` starts at 0. */
const client_info *resource_next_client(const server_resource *resource, size_t *cursor);

/* run() gets a thread of its own; done() follows on the loop. */
typedef struct task {
    void (*run)(struct task *task);
    void (*done)(struct task *task);
    bool delays_stop; /* a supervisor that is stopping waits for it */
} task;

rlshm_result task_start(task *task);
/* Tells those who got RESULT_AGAIN to ask again. */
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

/* Legacy memory dies with the helper that exported it. */
bool supervisor_gpu_is_lost(const gpu_handle *handle);
/* These two wait for a helper process, so they are for threads. The caller keeps the segments lent. */
rlshm_result supervisor_gpu_read(const gpu_memory *from, uint64_t offset, uint64_t bytes, void *to);
/* Copies the first buffer to the others. `*killed` says whether a helper was killed while it wrote them. */
rlshm_result supervisor_gpu_broadcast(const gpu_memory *buffers, size_t count, uint64_t bytes, bool *killed);

/* Holds a directory for each resource that spills. An error if the supervisor has no state directory. */
rlshm_result supervisor_spill_root(const directory **out);

/* For any thread: makes a resource's spill directory again if it has been deleted. The descriptor keeps its
 * number. */
rlshm_result supervisor_revive_spill_directory(uint64_t resource_id, directory *spilled);
/* For any thread: chunk_recover() from the state directory. */
bool supervisor_recover_chunk(const chunk *wanted, const directory *into);

/* What is free on the state directory's disk. */
uint64_t supervisor_disk_free(void);
/* The same, with what automatic checkpoints would give up, and less what named ones will keep once the
 * resources that share their files have moved on. */
uint64_t supervisor_disk_room(void);
/* For threads: has automatic checkpoints give way until so much is free, and waits for that. True if any did.
 */
bool supervisor_make_disk_room(uint64_t wanted_bytes);

/* The directory of its job's checkpoints and journals, which it creates if need be. */
rlshm_result resource_job_directory(const server_resource *resource, directory *out);

#define SPILL_NAME_BYTES 20
static inline const char *spill_name(uint64_t resource_id, char name[SPILL_NAME_BYTES]) {
    snprintf(name, SPILL_NAME_BYTES, "%016" PRIx64, resource_id);
    return name;
}
/* Valid until the end of the enclosing block. */
#define SPILL_NAME(resource_id) spill_name(resource_id, (char[SPILL_NAME_BYTES]){0})

/* A line on standard error. */
void log_line(const char *format, ...) PRINTF(1, 2);
