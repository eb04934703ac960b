/* The server side of a heap, which the keyed store and queues are built on.
 *
 * The index maps keys to entries. An entry has a few 64-bit words, and may point to an object in a slab.
 * Objects are appended to slabs and never freed one by one: a slab is freed when its last object goes, and
 * the objects of a sparse slab are moved to another. When memory is short, whole slabs spill to disk.
 *
 * The index is in segments that no client can map. Adding, removing or repointing an entry takes effect in a
 * single store, so the supervisor may die at any moment. The next supervisor rebuilds everything else here
 * from the entries, the segment attributes and the spill directory.
 */
#pragma once

#include "base/error.h"
#include "store/heap/protocol.h"
#include "supervisor/kind.h"

/* An entry of the index. The key is followed by zeros, and the entry ends with its words, whose meaning is up
 * to the resource kind. */
typedef struct {
    slab_ref object;
    uint16_t size; /* of the whole entry; a multiple of 16 */
    uint8_t word_count;
    _Atomic bool is_live;
    char key[];
} entry;

#define MAX_WORDS 16
#define MAX_ENTRY_KEY (MAX_KEY + 8)
#define MAX_ENTRY_BYTES 1184

static inline size_t entry_size(const char *key, size_t words) {
    return round_up(offsetof(entry, key) + strlen(key) + 1 + words * sizeof(uint64_t), 16);
}

static inline _Atomic uint64_t *entry_words(const entry *entry) {
    return (_Atomic uint64_t *)((char *)entry + entry->size) - entry->word_count;
}

/* A segment's slot says whether it is a page of the index, memory for a slab or the lookup table. A slab
 * segment with no slab id is a spare. A frozen slab takes no more objects, because a copy of it may be on
 * disk. */
enum { SLOT_INDEX = 1, SLOT_SLAB, SLOT_LOOKUP };
enum { ATTRIBUTE_USED, ATTRIBUTE_SLAB_ID, ATTRIBUTE_FROZEN, ATTRIBUTE_SPARE_SINCE };

typedef struct slab {
    uint64_t id;
    server_segment *segment;      /* NULL if the slab is only on disk */
    uint64_t used;                /* the offset of its free space */
    uint64_t live_bytes, objects; /* of the objects that entries point to */
    int64_t evacuate_after_ns;    /* until then, its objects get a chance to be deleted first */
    uint64_t closed_as;           /* the heap's `slabs_closed` when this slab was filled */
    int64_t touched_ns;           /* when it last gave out space or an object */
    int64_t reserved_ns;          /* when it last gave out space */
    int64_t promised_ns;          /* when it last promised space, unless that has been used since */
    uint32_t writers;             /* clients that have reserved space and not yet sent their OP_PUT */
    int64_t checked_ns;           /* when its file was last written or read whole */
    bool on_disk;                 /* it has a file in the spill directory */
    bool is_busy;                 /* it is being written, read back or evacuated */
    bool is_leaving;              /* the running evacuation moves its objects */
    bool is_wanted;       /* a client has read it from disk, so it should come back when memory allows */
    bool is_damaged;      /* reading it back has failed */
    uint64_t hold_number; /* of the last hold that took it */
    struct slab *next;
} slab;

/* A place in a walk over the index. The walk starts at the resource's first segment, and ends with no page.
 */
typedef struct {
    const server_segment *page;
    uint64_t at;
} index_position;

/* Clients can write to any segment that they get, so what the table's head says is kept here too. */
typedef struct {
    server_segment *segment; /* NULL if the heap has no lookup table */
    uint64_t capacity, filled, seed, generation;
    index_position built; /* the entries before this are in the table */
    chore building;
} lookup_state;

typedef struct {
    chore chore;          /* has no step if no evacuation runs */
    index_position next;  /* the entries before this point into no slab that is leaving */
    bool is_for_budget;   /* the emptied slabs are not kept as spares */
    bool is_behind;       /* an object has been added since the last step */
    bool has_taken_steps; /* more than one, so that clients may be waiting for its end */
    int64_t retry_after_ns;
} evacuation_state;

typedef struct heap {
    _Atomic unsigned references;
    server_resource *resource; /* NULL once the heap is closed */
    uint64_t resource_id;
    void *kind_state;        /* belongs to the resource kind */
    bool has_waiters;        /* a client got RESULT_AGAIN, and waits for the entries to change */
    struct journal *journal; /* NULL unless the heap is durable */

    void *keys; /* a search tree of the entries' keys */
    uint64_t entries, entry_bytes;
    server_segment *page;                    /* the page of the index that entries are appended to */
    entry *vacant[MAX_ENTRY_BYTES / 16 + 1]; /* free lists, by size / 16 */
    lookup_state lookup;

    void *by_id;     /* a search tree of the slabs */
    slab *slabs;     /* a list of them all */
    slab *open_slab; /* the slab that small objects are appended to, or NULL */
    uint64_t live_bytes;
    int64_t reclaim_after_ns; /* when slabs_reclaim() next has work; INT64_MAX for never */
    uint64_t slabs_closed;
    evacuation_state evacuation;

    directory directory;                /* the spill directory, opened when it is first needed */
    bool has_spill_task;                /* a slab is on its way to or from the disk */
    _Atomic unsigned holds, file_holds; /* how many holds exist, and how many of them need spill files */
    uint64_t *unused_files;             /* the ids of spill files to delete once `file_holds` is 0 */
    size_t unused_file_count;
    int64_t retry_after_ns; /* after a failure, no slab is spilled before this time */
    char spill_error[ERROR_BYTES];
} heap;

static inline void heap_wake(heap *heap) {
    if (heap->has_waiters)
        clients_wake();
    heap->has_waiters = false;
}

/* ---- heap.c: a heap's lifetime, and the operations that the kinds share ---- */

/* The resource's heap, which is built on first use. */
rlshm_result heap_of(server_resource *resource, heap **out);
void heap_unref(heap *heap); /* on any thread */
/* These fill the members of a resource_kind that have the same names. */
void heap_close(server_resource *resource);
void heap_tidy(server_resource *resource);
uint64_t heap_reap(server_resource *resource, const client_info *client);
uint64_t heap_yieldable(server_resource *resource);
yield_result heap_yield(server_resource *resource);
void heap_describe(server_resource *resource, json_t *into);

/* ---- index.c ---- */

/* True if an entry, live or vacant, is consistent and lies within `room` bytes. */
bool entry_is_well_formed(const entry *found, uint64_t room);
rlshm_result index_rebuild(heap *heap);
void index_close(heap *heap);
/* Retires the index's segments if it has no entries. */
void index_tidy(heap *heap);
/* Makes room, so that the next three calls of index_add() need not wait. May return RESULT_AGAIN. */
rlshm_result index_prepare(heap *heap, const client_info *client);
/* The same for entries of so many bytes in all. */
rlshm_result index_prepare_bytes(heap *heap, const client_info *client, uint64_t bytes);

entry *index_find(const heap *heap, const char *key);
/* The first entry whose key is above `key` or, with `or_equal`, not below it. */
entry *index_after(const heap *heap, const char *key, bool or_equal);
/* Visits each live entry, in no particular order. `visit` may change or remove the entry that it gets. */
void index_each(heap *heap, void (*visit)(void *context, entry *entry), void *context);
/* The same for the next `limit` places from `from` on. Returns where to go on. */
index_position index_each_from(index_position from, size_t limit, void (*visit)(void *context, entry *entry),
                               void *context);

/* Adds an entry with `count` words, after index_prepare(). The key must be new. */
rlshm_result index_add(heap *heap, const char *key, const uint64_t *words, size_t count, slab_ref object,
                       entry **out);
void index_remove(heap *heap, entry *gone);
void index_set_word(heap *heap, entry *changed, size_t word, uint64_t value);
/* Points an entry at another object, or at a copy of the same one. The journal is not told. */
void index_set_object(heap *heap, entry *changed, slab_ref object);

/* ---- lookup.c ---- */

/* Begins the table if there is none. Gives the id of its segment once it is whole, and RESULT_AGAIN until
 * then. */
rlshm_result lookup_offer(heap *heap, uint64_t *segment_id);
/* These three do nothing while there is no table. */
void lookup_set(heap *heap, const entry *live);
void lookup_remove(heap *heap, const char *key);
/* Sends the key's readers to the supervisor until its next lookup_set(). */
void lookup_unsettle(heap *heap, const char *key);
/* Frees the table. True if there was one. The heap need not have been built. */
bool lookup_drop(server_resource *resource);
/* Frees a table that is far larger than the heap needs. */
void lookup_tidy(heap *heap);

/* ---- slabs.c ---- */

#define MIN_SLAB_BYTES (256 * KIB)
#define RECLAIM_AGAIN_NS (2 * MILLISECOND_NS)

rlshm_result slabs_rebuild(heap *heap);
void slabs_free(heap *heap);
slab *slab_find(const heap *heap, uint64_t id);
/* Finds a slab, or adds it as one that is only on disk. */
rlshm_result slab_find_or_add(heap *heap, uint64_t id, slab **out);
/* Updates the counts of the object's slab when an entry starts or stops pointing at the object. */
void slab_count(heap *heap, slab_ref object, bool is_added);

/* Allocates space for an object. `*in` gets its slab. May return RESULT_AGAIN. A `client` whose id is 0 is
 * the heap itself. With no `client`, only memory that the heap already has is used. */
rlshm_result slab_reserve(heap *heap, const client_info *client, uint64_t bytes, slab **in, slab_ref *out);
/* Gives a spare segment of between `least` and about `wanted` bytes, or else a new one of `wanted` bytes. */
rlshm_result slab_get_spare(heap *heap, const client_info *client, uint64_t least, uint64_t wanted,
                            server_segment **out);
/* The size of a new shared slab. It grows with the heap, so that there are few slabs and little unused room.
 */
uint64_t slab_usual_size(const heap *heap);
uint64_t slab_largest_shared(void);
bool slab_is_sparse(const slab *slab);
void slab_freeze(heap *heap, slab *slab);
/* Unlinks the slab at `*link`, which has no segment, and frees it. */
void slab_forget(heap *heap, slab **link);
/* Brings each slab's `touched_ns` up to the last time that the client has read it by itself. */
void slabs_note_reads(heap *heap, const client_info *client);
/* True if a client may be about to put an object that is in the slab. */
bool slab_may_be_written(const heap *heap, const slab *slab);
/* Writes the slab's id into its segment, where clients check it. */
void slab_publish_id(const slab *slab);
/* True if a client or a thread may be using the slab's segment. */
bool slab_is_pinned(const heap *heap, const slab *slab);
/* Turns the slab's segment into a spare. Returns false, and changes nothing, if the slab is pinned. */
bool slab_vacate(heap *heap, slab *slab);
/* Frees the spares that have been idle for `idle_ns`. True if it freed any. */
bool spares_free(heap *heap, int64_t idle_ns);
/* Frees the spares beyond those that are worth keeping. */
void spares_trim(heap *heap);

/* ---- compaction.c ---- */

/* Frees empty slabs, evacuates sparse ones and reads wanted ones back, as far as that needs no waiting. */
void slabs_reclaim(heap *heap);
void slabs_pause_reading_back(void);
/* Returns false if some empty slab has to stay for now. */
bool slabs_free_empty(heap *heap);
/* Where nothing can spill, evacuates slabs until the budget has `bytes` free, or no slab has much dead space.
 * May return RESULT_AGAIN. */
rlshm_result slabs_compact(heap *heap, uint64_t bytes);
/* An upper bound on what slabs_compact() and the evacuation under way can free. */
uint64_t slabs_compaction_gain(const heap *heap);
/* For resource_kind: slabs_compact(), and the memory with which it can evacuate any slab. */
rlshm_result heap_compact(server_resource *resource, uint64_t bytes);
uint64_t heap_kept_free(const server_resource *resource);

/* ---- evacuation.c ---- */

static inline bool evacuation_runs(const heap *heap) {
    return heap->evacuation.chore.step != NULL;
}

/* True if it runs, and is not waiting for memory itself. */
static inline bool evacuation_is_active(const heap *heap) {
    return evacuation_runs(heap) && !heap->evacuation.chore.is_paused;
}

static inline bool evacuation_may_start(const heap *heap) {
    return !evacuation_runs(heap) && clock_ns() >= heap->evacuation.retry_after_ns;
}

/* Begins to empty the slabs with `is_leaving`. A short evacuation ends in this call. */
void evacuation_start(heap *heap, bool is_for_budget);
void evacuation_step(heap *heap);
/* Must be called before a page of the index goes. */
void evacuation_stop(heap *heap);
/* The size of the slabs that are still to be emptied. */
uint64_t evacuation_gain(const heap *heap);
/* How much room their objects need. */
uint64_t evacuation_needs(const heap *heap);

/* ---- spill.c ---- */

/* A hold keeps the segments and files of some slabs from being reused or deleted while a thread reads
 * them. */
typedef struct {
    heap *heap;
    uint64_t number;   /* unique to this hold */
    int *presence_fds; /* from presence_open(), one for each segment */
    size_t count;
    _Atomic bool has_files; /* it counts in the heap's `file_holds` */
} slab_hold;

void hold_begin(heap *heap, slab_hold *hold);
rlshm_result hold_slab(slab_hold *hold, slab *slab);
/* Any thread may call these two. The first releases only the spill files. */
void hold_release_files(slab_hold *hold);
void hold_release(slab_hold *hold);

/* Matches the spill directory with the slabs, and deletes the files that no slab needs. */
rlshm_result spill_rebuild(heap *heap);
/* Each starts a task, and wakes the clients when that ends. If the slab has a file already,
 * spill_write() checks the file, and rewrites it only if it is damaged. */
rlshm_result spill_write(heap *heap, slab *slab);
rlshm_result spill_read_back(heap *heap, slab *slab);
void spill_delete_later(heap *heap, uint64_t slab_id);
/* Deletes the files given to spill_delete_later(), unless a hold needs files. */
void spill_delete_unused(heap *heap);
/* Fills the payloads of `count` records, from record number `first` on, with their part of `data`. */
void records_fill(const char *data, uint64_t bytes, uint64_t first, uint64_t count, char *records);

/* ---- objects.c: the parts of requests that are about objects ---- */

/* A message_rule for a request whose payload starts with a key. */
#define HEAP_RULE(...)                                                                                       \
    { __VA_ARGS__, .has_payload = true }

/* The key at the start of the payload. */
rlshm_result request_key(const server_call *call, const char **key);
/* The size of the object of an OP_PUT. */
rlshm_result object_size(const server_call *call, uint64_t *bytes);
/* Answers OP_RESERVE. The resource's heap must have been built. */
rlshm_result serve_reserve(server_resource *resource, const server_call *call);
/* Gives the object of an OP_PUT, which is now in a slab. The caller must point an entry at the object before
 * it does anything that could wait. */
rlshm_result receive_object(heap *heap, const server_call *call, slab_ref *out);
/* Gives up the reserved space of an OP_PUT that adds nothing. */
void decline_object(heap *heap, const server_call *call);
/* Ends any successful request. After an OP_PUT, it promises space for the next, if that is wanted. */
void heap_end_request(server_resource *resource, const server_call *call);
/* A validated copy of the list of an OP_PUT_MANY. Its objects are in slabs already. */
typedef struct {
    heap *heap;
    location list;
    batch_item *items; /* and then the keys */
    size_t count;
} received_batch;

/* Reads the batch of a request, and changes nothing. `*out` starts zeroed. Free its items whatever the
 * result. */
rlshm_result receive_batch(heap *heap, const server_call *call, received_batch *out);
/* Records an item's outcome where the client and the next supervisor see it. */
void batch_set_outcome(const received_batch *batch, size_t item, uint64_t outcome);
/* Ends the batch's reservations, once entries point at the objects that are to stay. */
void batch_end(const received_batch *batch);

static inline void received_batch_deinit(received_batch *batch) {
    free(batch->items);
}

static inline const char *batch_key(const received_batch *batch, size_t item) {
    return (const char *)batch->items + batch->items[item].key_at;
}

static inline slab_ref batch_object(const received_batch *batch, size_t item) {
    const location *where = &batch->items[item].put.object;
    return slab_ref_of(where->slab_id, where->offset, where->bytes);
}

/* Answers OP_GET_MANY. `find` gives an object's entry, or NULL. */
rlshm_result send_objects(heap *heap, const server_call *call,
                          const entry *(*find)(struct heap *heap, const server_call *call, const char *key,
                                               uint64_t number));
/* Answers OP_GET with the entry's object, or with its location. */
rlshm_result send_object(heap *heap, const entry *entry, const server_call *call);
/* Answers OP_KEYS. Lists only keys that start with `tag`, and strips the tag. `filter` may be NULL. */
rlshm_result serve_keys(heap *heap, const server_call *call, const char *tag,
                        bool (*filter)(const entry *entry));

/* ---- checkpoint.c: a heap in a checkpoint ---- */

#define INDEX_RECORDS ((uint64_t)1 << 62) /* the number of the index's first record */
enum { VALUE_INDEX_BYTES };

/* A new chunk for an index of `bytes`. */
chunk index_chunk(uint64_t bytes);
rlshm_result heap_snapshot(server_resource *resource, const manifest_entry *base, snapshot **out);
rlshm_result heap_load(const manifest_entry *entry, image **out);

/* ---- salvage.c ---- */

/* The `mend` function of a heap's image: drops the entries that are lost, or whose objects are lost. */
void heap_mend(image *image, const lost_records *lost, size_t count, json_t *loss);
/* Adds an entry with no object after heap_mend(), unless the index has that key. There is room for one. */
void heap_mend_entry(image *image, const char *key, const uint64_t *words, size_t count);

/* ---- journal.c ---- */

typedef struct journal journal;

/* Gives the heap a journal, and starts writing the whole heap to it. */
rlshm_result journal_start(heap *heap);
void journal_stop(heap *heap);
/* Call this before each change that a client asks for. It succeeds only if the change, with an object of
 * `object_bytes`, can be made durable. Otherwise it returns RESULT_AGAIN or an error. */
rlshm_result journal_admit(journal *journal, uint64_t object_bytes);
/* Queues an entry that was added, changed or removed for the next journal batch. */
void journal_add_change(journal *journal, const entry *changed, bool with_object);
/* Has the whole heap written to a new file. */
void journal_rewrite(journal *journal);
/* Records in a checkpoint's entry how much of the journal the checkpoint covers. Also rewrites the journal if
 * its file has been deleted or replaced. */
void journal_describe_cut(journal *journal, entry_head *saved);
/* Starts a journal batch if there is anything to write and no batch is under way. */
void journal_kick(journal *journal);
/* Answers OP_FLUSH: RESULT_AGAIN until every change made before `until_ns` is durable. */
rlshm_result journal_flush(journal *journal, int64_t until_ns);
/* True if every journal of this supervisor has all the changes made before `until_ns` on disk. */
bool journals_are_durable(int64_t until_ns);
