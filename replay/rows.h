/* The ring of a table, as it lies in shared memory, and the protocol on it. table.h has the overview.
 *
 * Row ids count up for ever, and a row's slot is its id modulo the number of slots. The table's rows are the
 * committed ones among the newest `capacity` ids. An id that never gets a row is a gap. A row is contiguous,
 * header first, so a small row costs one or two cache misses.
 *
 * Writing (writer.c). A writer reserves a run of ids with one fetch-add on `head`, records the run in its
 * hazard slot, claims each slot, fills it and commits it. The writer skips a slot that another writer holds
 * or that has a newer id. So a stopped writer delays nobody, and can damage nothing when it resumes: the slot
 * is still its own. If the writer dies, the supervisor finds the claims through the hazard slot and voids
 * them (server/kind.c).
 *
 * Reading (gather.c). The data of a committed row never changes. A reader copies a row, and keeps the copy if
 * the stamp said "committed" both before and after.
 *
 * A mirror (mirror/mirror.h) checks the stamp before its copy, and the head afterwards: no writer touches a
 * slot before it has reserved an id for it.
 *
 * Copying to disk (server/records.c), for a spill or a checkpoint. The supervisor sets a hold, which keeps
 * writers off the ids that would overwrite a row that it still needs. A writer checks the holds after it
 * reserves. If the supervisor finds a row unfinished, it raises `closed` past that id, and then revokes the
 * claim if there is one. A writer checks `closed` after it claims. A writer whose ids are closed or revoked
 * voids its slots and takes new ids. So a stopped writer neither blocks the disk nor loses a row, and no row
 * appears among the ids that have been copied.
 *
 * tests/models/ checks this protocol with Spin.
 */
#pragma once

#include "base/error.h"
#include "ipc/protocol.h"
#include "replay/fields/flags.h"
#include "replay/late_marks.h"
#include "replay/rate.h"

/* A stamp is a row id and a state. The id in a slot never decreases.
 *
 *   empty, committed, void -> claimed      a writer
 *   claimed                -> committed    that writer
 *   claimed                -> revoked      the supervisor, which will not wait for the row
 *   claimed, revoked       -> void         that writer, or the supervisor after its death
 */
typedef enum { ROW_EMPTY, ROW_CLAIMED, ROW_REVOKED, ROW_COMMITTED, ROW_VOID } row_state;

static inline uint64_t stamp_of(uint64_t id, row_state state) {
    return id << 3 | state;
}

static inline uint64_t stamp_id(uint64_t stamp) {
    return stamp >> 3;
}

static inline bool stamp_is_held(uint64_t stamp) {
    return (stamp & 7) == ROW_CLAIMED || (stamp & 7) == ROW_REVOKED;
}

typedef struct {
    _Atomic uint64_t stamp;
    _Atomic uint64_t previous_id; /* of the row before it in its stream; its own if there is none */
    _Atomic uint32_t step;        /* how many rows of its episode and stream came before it; saturates */
    _Atomic uint32_t end_mark;    /* end_mark_of(its id) if it ends an episode */
} row_header;
static_assert(sizeof(row_header) == 24, "row_header is part of the shared layout");

#define DRAWN_COUNTERS 32

typedef struct {
    segment_header header;
    /* The supervisor writes these. */
    _Atomic uint64_t first_id; /* the ids below it had left the table before it was made larger */
    /* Random, and set before the first client maps the ring. Two rings with one lineage and origin differ
     * only by resizes. */
    _Atomic uint64_t origin;
    _Atomic uint32_t is_moving;                 /* a resize is copying the ring, or has replaced it */
    _Atomic uint64_t loaded_head;               /* the ids below it came from a checkpoint */
    _Atomic uint32_t names_version;             /* spec_names_version() of the stored options */
    _Alignas(CACHE_LINE) _Atomic uint64_t head; /* the next id to reserve */
    /* One more than the newest id whose order in its episode is unknown (hand_over.h), or 0. It only
     * grows. */
    _Atomic uint64_t unordered_end;
    _Atomic uint64_t end_episode_calls; /* tells mirrors that committed rows have been marked */
    /* fields/room.c explains these. The first two are of a ring of blocks, and the third of its table. */
    _Atomic uint64_t needed_id, recheck_at, usable_from;
    _Alignas(CACHE_LINE) event committed;
    /* The supervisor writes these. A hold is 0 for none, or one more than the first id that must wait. */
    _Atomic uint64_t checkpoint_hold; /* ignored while the supervisor is dead */
    _Atomic uint64_t spill_hold;
    _Atomic uint64_t closed;    /* a writer must give up its claim of any lower id */
    _Atomic uint64_t spill_due; /* the head at which there is a chunk to spill */
    /* Writers sleep on `room`, and the spiller on `spill_wanted`. */
    event room, spill_wanted;
    _Atomic uint64_t suspect_id;   /* one more than an id that could not be read from disk, or 0 */
    _Atomic uint32_t spill_result; /* of the spiller's last write */
    char spill_error[ERROR_BYTES];
    rate_shared rate;
    /* Counts sampled rows, for the status. Each client picks a counter by its slot, to avoid contention. */
    struct {
        _Alignas(CACHE_LINE) _Atomic uint64_t rows;
    } drawn[DRAWN_COUNTERS];
    late_marks late_marks;
} table_shared;

static inline uint64_t hold_at(uint64_t first_waiting_id) {
    return first_waiting_id + 1;
}

/* The first id that must wait; with no hold, the largest there is. */
static inline uint64_t hold_limit(const _Atomic uint64_t *hold) {
    return atomic_load(hold) - 1;
}

/* The oldest id of a table whose next id is `head`. */
static inline uint64_t oldest_id(uint64_t first_id, uint64_t head, uint64_t capacity) {
    return head - MIN(head - MIN(first_id, head), capacity);
}

/* Asks the spiller to check and repair the chunk of a spilled row. */
static inline void report_damage(table_shared *shared, uint64_t id) {
    atomic_store(&shared->suspect_id, id + 1);
    event_signal(&shared->spill_wanted);
}

/* A record on disk is a copy of the slot, with a checksum in place of the stamp. The record of a gap has this
 * `previous_id`. */
#define GAP_LINK UINT64_MAX

#define ROWS_OFFSET (4 * KIB)
static_assert(sizeof(table_shared) <= ROWS_OFFSET, "the rows follow the shared header");

/* A writer's hazard slot holds its latest run: the first id, and in the low byte the count. */
#define MAX_RUN 64
#define MAX_ROW_ID (UINT64_MAX >> 8)

static inline uint64_t run_hazard(uint64_t first_id, uint64_t count) {
    return first_id << 8 | count;
}

static inline uint64_t run_first(uint64_t hazard) {
    return hazard >> 8;
}

static inline uint64_t run_count(uint64_t hazard) {
    return hazard & 0xff;
}

/* The hazard value of a client that is changing priorities. No run has this count. */
#define PRIORITY_HAZARD 0xff

/* Gives up a claim. False if the slot no longer holds one for `id`. */
static inline bool row_void(row_header *row, uint64_t id) {
    uint64_t stamp = atomic_load(&row->stamp);
    /* Another process changes a claim at most once, to revoke it, so two attempts are enough. */
    for (int attempt = 0; attempt < 2 && stamp_id(stamp) == id && stamp_is_held(stamp); attempt++)
        if (atomic_compare_exchange_strong(&row->stamp, &stamp, stamp_of(id, ROW_VOID)))
            return true;
    return false;
}

/* Pairs with the commit in commit_run(): the row's bytes are visible after this load. */
static inline bool row_is_committed(const row_header *row, uint64_t id) {
    return atomic_load_explicit(&row->stamp, memory_order_acquire) == stamp_of(id, ROW_COMMITTED);
}

/* False if an id that was not committed a moment ago will never have a row in this slot. */
static inline bool row_may_yet_commit(const row_header *row, uint64_t id) {
    uint64_t stamp = atomic_load(&row->stamp);
    return stamp_id(stamp) <= id && stamp != stamp_of(id, ROW_VOID);
}
