/* The owner side of a kind of thing, and what the supervisor offers it.
 *
 * An owner keeps its state in catalogue records, which outlive the supervisor and which no client can
 * write. What it reads from segments and ledgers may be anything. It never waits.
 */
#pragma once

#include <jansson.h>

#include "disk/chunk_writer.h"
#include "disk/manifest.h"
#include "gpu/plugin.h"
#include "ipc/protocol.h"
#include "shm/segment.h"

#define SEGMENT_NOTES 5

/* A record exists from the store of its id, which comes last. Ids are never reused. */
typedef struct {
    _Atomic uint64_t id;
    uint64_t job_id;
    uint64_t edition;  /* it is in the job only while the job has this edition */
    uint64_t lineage;  /* the same in each of its checkpoints, and after a restore */
    uint64_t replaces; /* the id of a thing that no longer counts once this record exists, or 0 */
    uint32_t kind;
    char name[RLSHM_MAX_NAME + 1];
    /* The kind's: its options and schema. Changed only while the thing has no segment. */
    _Atomic uint64_t spec_bytes;
    _Alignas(8) char spec[MAX_PAYLOAD];
} thing_record;

typedef struct {
    _Atomic uint64_t id;
    _Atomic uint64_t thing_id; /* 0 once retired */
    uint64_t job_id;
    uint64_t bytes, huge_bytes;
    uint32_t backing;
    bool read_only, is_private;
    uint32_t slot;                         /* its place in the thing; the first segment has 0 */
    _Atomic uint64_t notes[SEGMENT_NOTES]; /* the kind's; they start at 0 */
    gpu_handle gpu;                        /* memory that goes with it, if this has bytes */
} segment_record;

typedef struct owned_segment {
    segment_record *record;
    segment segment;
    int gpu_fd;
    struct owned_segment *next;
} owned_segment;

typedef struct owned_thing {
    thing_record *record;
    owned_segment *segments;
    void *running; /* the kind's, for work that it does by itself */
    bool settled;  /* some client has opened it */
    bool growing;  /* a segment is being made */
    bool refused;  /* the last one could not be */
} owned_thing;

/* An attached client. */
typedef struct {
    uint64_t id;
    uint32_t slot;
    pid_t pid;
    bool read_only;
    const ledger *ledger;
} holder;

/* A client in another PID namespace has no pid here. */
static inline bool holders_share_process(const holder *a, const holder *b) {
    return a->id == b->id || (a->pid == b->pid && a->pid != 0);
}

typedef struct {
    const holder *client;
    const message_head *head;
    const char *payload;
    message *reply;
    int *fd; /* one to send with the reply, which then closes it */
    /* Zeros that outlive the supervisor, for a handler that could not tell on its second run whether its
     * first has made the change. It writes them just before the change. See the once-only rule in protocol.h.
     */
    _Atomic uint64_t *intent;
} owner_call;

#define INTENT_WORDS 2

/* A thing at the instant of a checkpoint. A kind extends it by making it the first member of its own.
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

/* Gives the snapshot's entry the thing's spec. */
rlshm_result snapshot_copy_spec(snapshot *snapshot, const owned_thing *thing);

/* Consecutive records that a salvage has had to give up. */
typedef struct {
    uint64_t chunk_id, first, count;
} lost_records;

/* A durable queue's entry has these values: how far its journal had come at the cut. */
enum { VALUE_JOURNAL_ID = 1, VALUE_JOURNAL_BYTES };

#define IMAGE_PARTS 2

/* How to make a thing from its entry in a manifest. It is from calloc(), and a kind extends it likewise. */
typedef struct image {
    struct {
        segment_spec spec; /* its slot is its place here; there is none if it has no bytes */
        uint64_t notes[SEGMENT_NOTES];
        segment segment; /* begun, not yet filled, by the time of the calls below */
    } parts[IMAGE_PARTS];
    size_t kept; /* this many of the first chunks go into the thing's spill directory */
    /* Takes records that have been checked, in any order and on several threads. */
    rlshm_result (*store)(struct image *image, uint64_t first, uint64_t count, const char *records);
    void (*finish)(struct image *image,
                   const manifest_entry *entry); /* the segments are whole. May be NULL */
    /* After `finish`, in a salvage: makes the thing whole without these records, which `store` got as
     * LOST_BYTE, and adds to `loss` what that costs. If NULL, a thing with any lost record is left out. */
    void (*mend)(struct image *image, const lost_records *lost, size_t count, json_t *loss);
} image;

typedef enum { YIELDED_NOTHING, YIELDS_SOON, YIELDED } yielding;

typedef struct {
    /* Answers OP_OPEN, both for a new thing (whose spec is empty) and an existing one. */
    rlshm_result (*create)(owned_thing *thing, const owner_call *call);
    /* Answers OP_KIND and above. May be NULL. */
    rlshm_result (*request)(owned_thing *thing, const owner_call *call);
    /* Lets go of what a dead client held. Returns how many repairs that took. Runs again if the
     * supervisor dies meanwhile. */
    uint64_t (*reap)(owned_thing *thing, const holder *client);
    /* Retires segments that have fallen out of use with no request or death to say so. May be NULL. */
    void (*tidy)(owned_thing *thing);
    /* Brings shared memory in line with the records, after a restart or a restore. May be NULL. */
    void (*recover)(owned_thing *thing);
    /* A journal of its job was found damaged, so its own is to be written anew. May be NULL. */
    void (*rewrite_journal)(owned_thing *thing);
    /* The thing is being removed. May be NULL. */
    void (*close)(owned_thing *thing);
    /* `base`, if not NULL, is the thing in an earlier checkpoint, whose chunks it may keep. `*out` is
     * released also after a failure, and stays NULL if there is nothing to save. With no function, the kind
     * is never saved. */
    rlshm_result (*snapshot)(owned_thing *thing, const manifest_entry *base, snapshot **out);
    /* Trusts nothing in `entry`, which outlives the image. The supervisor takes over the spec. */
    rlshm_result (*load)(const manifest_entry *entry, image **out);
    void (*describe)(owned_thing *thing, json_t *into);
    /* These three may be NULL. At most how much memory it could do without. */
    uint64_t (*yieldable)(owned_thing *thing);
    /* Gives back some of that. If it takes time, there is news afterwards. */
    yielding (*yield)(owned_thing *thing);
    /* It is of no more use, and its name is free. */
    bool (*is_spent)(const owned_thing *thing);
} owner;

/* ---- Provided by the supervisor ---- */

owned_segment *owned_segment_at(const owned_thing *thing, uint32_t slot);

/* Adds a zeroed segment. Gives RESULT_AGAIN while that takes time; the client's repeat then finds the
 * segment there, or gets the failure from this call. `advice` ends a message about space. */
rlshm_result owned_grow(owned_thing *thing, const holder *client, uint32_t slot, const segment_spec *spec,
                        const char *advice);
/* The same, for a segment with GPU memory. `gpu` has the GPU, the bytes and the kind of IPC. */
rlshm_result owned_grow_gpu(owned_thing *thing, const holder *client, uint32_t slot, const segment_spec *spec,
                            const gpu_handle *gpu, const char *advice);
/* Fails as owned_grow() would if the whole budget were free. */
rlshm_result owned_check_size(const segment_spec *spec, const char *advice);
/* Its memory counts until the last client has unmapped it. */
void owned_retire(owned_thing *thing, owned_segment *segment);

/* For a segment that nobody will touch again: its memory comes back now, whoever maps it. */
void owned_discard(owned_thing *thing, owned_segment *segment);
/* The whole budget, and what is free of it. */
uint64_t owned_budget(void);
uint64_t owned_room(void);

/* Another thing of its job, or NULL. */
owned_thing *owned_sibling(const owned_thing *thing, thing_kind kind, const char *name);

/* The thing's part, or NULL. It has at most one. */
owned_thing *owned_part(const owned_thing *thing);
/* A new, empty one, in place of any other. */
rlshm_result owned_add_part(const owned_thing *thing, thing_kind kind, owned_thing **out);
void owned_remove_part(const owned_thing *thing);

/* The next client of the thing's job that has not been reaped, or NULL. `*cursor` starts at 0. */
const holder *owned_next_holder(const owned_thing *thing, size_t *cursor);

/* run() gets a thread of its own; done() follows on the loop. */
typedef struct task {
    void (*run)(struct task *task);
    void (*done)(struct task *task);
    bool delays_stop; /* a supervisor that is stopping waits for it */
} task;

rlshm_result task_start(task *task);
/* Tells those who got RESULT_AGAIN to ask again. */
void clients_send_news(void);
/* The same in a few milliseconds, for a change that nothing announces. */
void clients_send_news_soon(void);

typedef struct {
    gpu_handle handle;
    int fd;
} gpu_memory;

static inline gpu_memory gpu_memory_of(const owned_segment *segment) {
    return (gpu_memory){segment->record->gpu, segment->gpu_fd};
}

/* Legacy memory dies with the helper that exported it. */
bool owned_gpu_is_lost(const gpu_handle *handle);
/* These two wait for a helper process, so they are for threads. The caller keeps the segments lent. */
rlshm_result owned_gpu_read(const gpu_memory *from, uint64_t offset, uint64_t bytes, void *to);
/* Copies the first buffer to the others. `*killed` says whether a helper was killed while it wrote them. */
rlshm_result owned_gpu_broadcast(const gpu_memory *buffers, size_t count, uint64_t bytes, bool *killed);

/* Holds a directory for each thing that spills. An error if the supervisor has no state directory. */
rlshm_result owned_spill_root(const directory **out);

/* For any thread: makes a thing's spill directory again if it has been deleted. The descriptor keeps its
 * number. */
rlshm_result owned_revive_spill_directory(uint64_t thing_id, directory *spilled);
/* For any thread: chunk_recover() from the state directory. */
bool owned_recover_chunk(const chunk *wanted, const directory *into);

/* What is free on the state directory's disk. */
uint64_t owned_disk_free(void);
/* The same, with what automatic checkpoints would give up, and less what named ones will keep once the tables
 * that share their files have moved on. */
uint64_t owned_disk_room(void);
/* For threads: has automatic checkpoints give way until so much is free, and waits for that. True if any did.
 */
bool owned_make_disk_room(uint64_t wanted_bytes);

/* The directory of its job's checkpoints and journals, which it creates if need be. */
rlshm_result owned_job_directory(const owned_thing *thing, directory *out);

#define SPILL_NAME_BYTES 20
static inline const char *spill_name(uint64_t thing_id, char name[SPILL_NAME_BYTES]) {
    snprintf(name, SPILL_NAME_BYTES, "%016" PRIx64, thing_id);
    return name;
}
/* Valid until the end of the enclosing block. */
#define SPILL_NAME(thing_id) spill_name(thing_id, (char[SPILL_NAME_BYTES]){0})

/* A line on standard error. */
void log_line(const char *format, ...) PRINTF(1, 2);
