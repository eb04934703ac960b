/* The supervisor's side of a heap: an index of entries, and the slabs that their objects lie in.
 *
 * The index is in segments that no client gets. An entry comes, goes and moves by one store each, and all
 * else here is worked out from the entries, the segments' notes and the spill directory.
 */
#pragma once

#include "base/error.h"
#include "store/heap/protocol.h"
#include "supervisor/kind.h"

/* Where an object is. Offsets are multiples of SLAB_REF_UNIT. */
typedef union {
    struct {
        uint64_t slab_id; /* 0 for no object */
        uint64_t extent;  /* the offset in units, above 42 bits of size */
    };
    __uint128_t whole;
} slab_ref;

#define SLAB_REF_UNIT 64
#define SLAB_REF_SIZE_BITS 42
#define MAX_SLAB_BYTES (256 * MIB) /* of one that objects share */

static inline slab_ref slab_ref_of(uint64_t slab_id, uint64_t offset, uint64_t bytes) {
    return (slab_ref){{slab_id, offset / SLAB_REF_UNIT << SLAB_REF_SIZE_BITS | bytes}};
}

static inline uint64_t slab_ref_offset(slab_ref object) {
    return (object.extent >> SLAB_REF_SIZE_BITS) * SLAB_REF_UNIT;
}

static inline uint64_t slab_ref_bytes(slab_ref object) {
    return object.extent & (((uint64_t)1 << SLAB_REF_SIZE_BITS) - 1);
}

/* After the key come zeros, and at the end the words, which are the kind's. */
typedef struct {
    slab_ref object;
    uint16_t size; /* a multiple of 16 */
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

/* A segment's slot says what it is. A slab's segment with no id is a spare. Once a slab is frozen, a copy of
 * it may be on disk, so no object is added to it. */
enum { SLOT_INDEX = 1, SLOT_SLAB };
enum { ATTRIBUTE_USED, ATTRIBUTE_SLAB_ID, ATTRIBUTE_FROZEN, ATTRIBUTE_SPARE_SINCE };

typedef struct slab {
    uint64_t id;
    server_segment *segment; /* NULL if it is only on disk */
    uint64_t used, live_bytes, objects;
    int64_t touched_ns;
    uint32_t writers;   /* that got a place and have not come back */
    int64_t checked_ns; /* when its file was last written or read whole */
    bool on_disk, is_busy, is_wanted, is_damaged;
    uint64_t hold_number; /* of the last hold that took it */
    struct slab *next;
} slab;

typedef struct heap {
    _Atomic unsigned references;
    server_resource *resource; /* NULL once it is closed */
    uint64_t resource_id;
    void *kind;              /* the kind's */
    bool has_waiters;        /* somebody got RESULT_AGAIN about its entries */
    struct journal *journal; /* hears of each change, unless it is NULL */

    void *keys; /* a search tree of the entries' keys */
    uint64_t entries, entry_bytes;
    server_segment *page; /* that entries are appended to */
    entry *vacant[MAX_ENTRY_BYTES / 16 + 1];

    void *by_id; /* a search tree of the slabs */
    slab *slabs, *open;
    uint64_t live_bytes;
    int64_t tend_after_ns; /* INT64_MAX while nothing needs it */

    directory directory; /* opened when it is first needed */
    bool is_working;     /* a slab is on its way to or from the disk */
    _Atomic unsigned holds, file_holds;
    uint64_t *doomed; /* files to delete once nothing holds them */
    size_t doomed_count;
    int64_t retry_after_ns;
    char spill_error[ERROR_BYTES];
} heap;

static inline void heap_wake(heap *heap) {
    if (heap->has_waiters)
        clients_wake();
    heap->has_waiters = false;
}

/* ---- heap.c: its life, and what the kinds share ---- */

/* The resource's heap, which is built on first use. */
rlshm_result heap_of(server_resource *resource, heap **out);
void heap_unref(heap *heap); /* on any thread */
/* These are members of an `owner`. */
void heap_close(server_resource *resource);
void heap_tidy(server_resource *resource);
uint64_t heap_reap(server_resource *resource, const client_info *client);
uint64_t heap_yieldable(server_resource *resource);
yielding heap_yield(server_resource *resource);
void heap_describe(server_resource *resource, json_t *into);

/* ---- index.c ---- */

/* Whether an entry, live or vacant, lies within so many bytes. */
bool entry_is_well_formed(const entry *found, uint64_t room);
rlshm_result index_rebuild(heap *heap);
void index_close(heap *heap);
/* Retires the index if it has no entries. */
void index_tidy(heap *heap);
/* After this, a few entries can be added without waiting. */
rlshm_result index_prepare(heap *heap, const client_info *client);

entry *index_find(const heap *heap, const char *key);
/* The first entry whose key is above `key` or, with `or_equal`, not below it. */
entry *index_after(const heap *heap, const char *key, bool or_equal);
/* Each live entry, in no order. `visit` may change or remove the one that it gets. */
void index_each(heap *heap, void (*visit)(void *context, entry *entry), void *context);

rlshm_result index_add(heap *heap, const char *key, const uint64_t *words, size_t count, slab_ref object,
                       entry **out);
void index_remove(heap *heap, entry *gone);
void index_set_word(heap *heap, entry *changed, size_t word, uint64_t value);
/* To another object, or to a copy of the same. */
void index_point(heap *heap, entry *changed, slab_ref object);

/* ---- slabs.c ---- */

rlshm_result slabs_rebuild(heap *heap);
void slabs_forget(heap *heap);
slab *slab_find(const heap *heap, uint64_t id);
/* Finds it, or adds it as one that is on disk. */
rlshm_result slab_require(heap *heap, uint64_t id, slab **out);
/* An entry has come to point at an object, or has ceased to. */
void slab_count(heap *heap, slab_ref object, bool is_added);

rlshm_result slab_reserve(heap *heap, const client_info *client, uint64_t bytes, slab **in, slab_ref *out);
/* A spare of `least` to about `wanted` bytes, or else a new one of `wanted`. */
rlshm_result slab_spare(heap *heap, const client_info *client, uint64_t least, uint64_t wanted,
                        server_segment **out);
void slab_freeze(heap *heap, slab *slab);
/* Lets clients find it in its segment. */
void slab_announce(const slab *slab);
/* Whether a client may be using it. */
bool slab_is_pinned(const heap *heap, const slab *slab);
/* Makes a spare of its segment, unless that is pinned. */
bool slab_vacate(heap *heap, slab *slab);
/* Gives back all but `keep` spares, of those that have been idle so long. True if there were any. */
bool spares_trim(heap *heap, int keep, int64_t idle_ns);
/* Frees slabs that are empty, and empties those that nearly are, as far as that takes no waiting. */
void slabs_tend(heap *heap);

/* ---- spill.c ---- */

/* Keeps slabs as they are for a thread. */
typedef struct {
    heap *heap;
    uint64_t number;
    int *lent;
    size_t count;
    _Atomic bool has_files;
} hold;

void hold_begin(heap *heap, hold *hold);
rlshm_result hold_slab(hold *hold, slab *slab);
/* These two are for any thread. */
void hold_release_files(hold *hold);
void hold_release(hold *hold);

bool spill_is_possible(void);
rlshm_result spill_rebuild(heap *heap);
/* Each sends news when it is done. The first only checks a file that is there, unless that is damaged. */
rlshm_result spill_write(heap *heap, slab *slab);
rlshm_result spill_bring_back(heap *heap, slab *slab);
void spill_doom(heap *heap, uint64_t slab_id);
void spill_delete_doomed(heap *heap);
/* Fills records with their part of `bytes` of data. */
void records_fill(const char *data, uint64_t bytes, uint64_t first, uint64_t count, char *records);

/* ---- objects.c: the parts of requests that are about objects ---- */

/* A message_rule for a request whose payload starts with a key. */
#define HEAP_RULE(...)                                                                                       \
    { __VA_ARGS__, .has_payload = true }

/* The key at the start of the payload. */
rlshm_result request_key(const server_call *call, const char **key);
/* The size of the object of an OP_PUT. */
rlshm_result object_size(const server_call *call, uint64_t *bytes);
/* Answers OP_RESERVE. The resource has its heap already. */
rlshm_result serve_reserve(server_resource *resource, const server_call *call);
/* The object of an OP_PUT, stored but in no entry yet. Nothing that waits may come between this and that. */
rlshm_result receive_object(heap *heap, const server_call *call, slab_ref *out);
/* For an OP_PUT that adds nothing. */
void decline_object(heap *heap, const server_call *call);
rlshm_result send_object(heap *heap, const entry *entry, const server_call *call);
/* Answers OP_KEYS with the keys that start with `tag`, less that, and pass `filter` unless it is NULL. */
rlshm_result serve_keys(heap *heap, const server_call *call, const char *tag,
                        bool (*filter)(const entry *entry));

/* ---- checkpoint.c: a heap in a checkpoint ---- */

#define INDEX_RECORDS ((uint64_t)1 << 62) /* the number of the index's first record */
enum { VALUE_INDEX_BYTES };

chunk index_chunk(uint64_t bytes);
rlshm_result heap_snapshot(server_resource *resource, const manifest_entry *base, snapshot **out);
rlshm_result heap_load(const manifest_entry *entry, image **out);

/* ---- salvage.c ---- */

/* The `mend` of a heap's image: drops the entries that are lost, or whose objects are. */
void heap_mend(image *image, const lost_records *lost, size_t count, json_t *loss);
/* Then adds an entry with no object, unless the index has that key. There is room for one. */
void heap_mend_entry(image *image, const char *key, const uint64_t *words, size_t count);

/* ---- journal.c ---- */

typedef struct journal journal;

/* Begins to write the whole heap. */
rlshm_result journal_start(heap *heap);
void journal_stop(heap *heap);
/* Comes before each change that a client asks for. RESULT_AGAIN or an error, unless the change and an object
 * of that size can be made durable. */
rlshm_result journal_admit(journal *journal, uint64_t object_bytes);
void journal_add_change(journal *journal, const entry *changed, bool with_object);
void journal_rewrite(journal *journal);
/* For a checkpoint: notes how much of the journal it has too, and sees that the file is still there. */
void journal_describe_cut(journal *journal, entry_head *saved);
/* Starts a batch if there is anything for one, and none is under way. */
void journal_kick(journal *journal);
/* Answers OP_FLUSH. */
rlshm_result journal_flush(journal *journal, int64_t until_ns);
