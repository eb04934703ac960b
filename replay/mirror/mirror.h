/* Mirrors: a process's copy of a table in the memory of a GPU, from which kernels draw batches.
 *
 * A mirror is only a cache. The table stays on the host, no GPU writes to it, and nobody else knows of the
 * mirror. Only its owner changes it, in the caller's stream, so no kernel waits for another thread or
 * process.
 *
 *   mirror.c        making and closing a mirror, and the order of calls on different streams
 *   row_layout.c    where its fields lie in its rows
 *   refresh.c       copying the table's new rows, by the reader's rule of rows.h
 *   fetched_rows.c  reading on the host those rows that are compressed or on disk
 *   draw.c          a sample: who chooses the rows, and what the host waits for
 *   launches.c      filling in the kernels' arguments
 *   kernels.h       the layout on the GPU; the kernels are in refresh.cu, pick.cu and gather.cu
 *
 * The host keeps its own account of what the mirror holds, so that it need not ask the GPU. The account is
 * wrong only about rows that writers lapped while their copy waited in the stream. The GPU reports those
 * afterwards.
 */
#pragma once

#include "gpu/registration.h"
#include "replay/mirror/kernels.h"
#include "replay/sample/sample.h"

#define NOT_MIRRORED UINT32_MAX
/* The most rows for one launch of the pick kernel. */
#define MAX_PICKS (1 << 18)

/* The host's account of one ring: the table's rows, or its frames. */
typedef struct {
    device_ring device;
    uint32_t offsets[RLSHM_MAX_FIELDS]; /* of each of the table's fields in a mirrored row, or NOT_MIRRORED */
    uint64_t table_stride;
    volatile uint64_t *lapped_below; /* rows below this id may have been voided; the GPU writes it */

    /* The rest belongs to one binding of the table. */
    uint64_t binding_number; /* 0 if the ring has to be emptied */
    mapping *segment;
    registration *registration;
    uint64_t first, end;
    uint64_t *pending; /* ascending: the ids below `end` whose rows were unfinished */
    size_t pending_count, pending_room;
    uint64_t oldest_unconfirmed; /* of the rows whose copies may still be in the stream, or UINT64_MAX */
} mirror_ring;

/* What the kernels tell the host, in pinned memory. */
typedef struct {
    volatile uint64_t lapped_below[2];
    volatile uint32_t has_failed;
} mirror_report;

/* A row that can be drawn, which shows that a sample will find one. */
typedef struct {
    uint64_t id, oldest_frame;
    size_t horizon; /* the most steps for which that holds; 0 if no such row is known */
} known_row;

/* The GPU memory that one captured sample has to itself, since graphs may run side by side. */
typedef struct captured_sample {
    uint64_t *replays; /* the start of the memory; counts the sample's runs, so that each draws other rows */
    picked_row *picked;
    struct captured_sample *next;
} captured_sample;

struct rlshm_mirror {
    leftover leftover;
    rlshm_table *table;
    int device;

    rlshm_selection *selection; /* the mirrored fields, which a batch has unless its sample selects others */
    /* The host reads the rows, and the mirror has every field whole. Frames are not shared, since a table
     * with packed frames holds any number of them, and a mirror's memory cannot grow under a graph. */
    bool is_fetched;
    uint32_t frame_id_count; /* 0 if no mirrored field shares frames; `frames` is then unused */

    /* One allocation has the rings, `copied` and `picked`. */
    char *memory;
    uint64_t bytes;
    char *copied; /* rows as the table has them, on their way into a ring */
    uint64_t copied_bytes;
    picked_row *picked; /* MAX_PICKS, for samples outside a capture */
    pinned_buffer *report_memory;
    mirror_report *report;

    lock lock; /* guards all below */
    mirror_ring rows, frames;
    uint64_t *open_streams; /* a bit for each slot: no later row of its episode is known */
    uint64_t end_episode_calls;
    known_row known;
    void *event, *stream;      /* behind the last work outside a capture, and where that was */
    captured_sample *captured; /* a list */
    bool was_captured_with_steps;
    bool is_closed; /* by the user, and not only discarded */
};

/* ---- mirror.c ---- */

/* A call's hold on a mirror. Start with a zeroed one, and always end with mirror_leave(). */
typedef struct {
    rlshm_mirror *mirror;
    bool has_queued; /* set it before queuing work outside a capture */
} mirror_call;

/* Takes the lock. Outside a capture, also orders the caller's stream after the mirror's earlier work. */
rlshm_result mirror_enter(rlshm_mirror *mirror, bool is_capturing, waiter *wait, mirror_call *call);
void mirror_leave(mirror_call *call);
/* Waits for all the work that calls have queued. */
rlshm_result mirror_await(mirror_call *call, waiter *wait);

/* Adds the memory for a sample of `rows` to the front of `mirror->captured`. */
rlshm_result mirror_add_captured(rlshm_mirror *mirror, uint64_t rows);

/* ---- row_layout.c ---- */

/* Lays out the rings' rows for `mirror->selection`. `frames` is the layout of the frames table, or NULL. */
rlshm_result mirror_lay_out(rlshm_mirror *mirror, const table_layout *layout, const table_layout *frames,
                            const field_roles *roles);

/* ---- refresh.c ---- */

/* Queues the rows that are new. A NULL `binding`, for a table with no fields, empties the mirror. */
rlshm_result mirror_refresh(mirror_call *call, const table_binding *binding, waiter *wait);
/* Waits for the GPU if writers are close enough to lap a copy that may still be in the stream. */
rlshm_result mirror_confirm(mirror_call *call, waiter *wait);
/* Fails, once, if a kernel has found no row to draw. */
rlshm_result mirror_check_report(rlshm_mirror *mirror);
/* Whether the ring has the row of an id that is committed in the table. */
bool ring_has(const mirror_ring *ring, uint64_t id);
/* Lets go of the table's memory. No copy may be in any stream. */
void ring_detach(mirror_ring *ring);

/* ---- fetched_rows.c ---- */

/* Fills `rows` with consecutive rows in the mirror's layout, and `headers` with theirs. A stamp says
 * ROW_CLAIMED if the row may come later, and ROW_VOID if it never will. */
rlshm_result mirror_fetch_rows(const rlshm_mirror *mirror, const window *range, uint64_t first, size_t count,
                               row_header *headers, char *rows, waiter *wait);

/* ---- launches.c ---- */

rlshm_result mirror_load_kernels(int device);
/* Queues the kernels that move rows from `mirror->copied` into a ring. Of fetched rows, only the headers
 * are there. */
rlshm_result launch_admission(const rlshm_mirror *mirror, const mirror_ring *ring, const table_layout *layout,
                              const admit_arguments *rows);
rlshm_result launch_marks(const rlshm_mirror *mirror, const mark_arguments *marks);

/* Who chooses a sample's rows. */
typedef enum { CHOSEN_BY_KERNEL, CHOSEN_IN_GRAPH, CHOSEN_BY_HOST } chooser_kind;

/* Fails unless the mirror has the fields that the sample's n-step returns need. */
rlshm_result mirror_check_returns(const rlshm_mirror *mirror, const sample *sample,
                                  const table_layout *layout);
/* Queues the kernels of a sample. If the host has chosen the rows, `batch->ids` has them. In a
 * graph, the sample is the first of `mirror->captured`. */
rlshm_result launch_sample(const rlshm_mirror *mirror, sample *sample, const table_layout *layout,
                           const rlshm_batch *batch, chooser_kind chooser);
/* Queues the kernels that copy the selection's future fields from the rows that `batch->ids` has. */
rlshm_result launch_future(const rlshm_mirror *mirror, sample *sample, const table_layout *layout,
                           const rlshm_batch *batch);

static inline bool field_can_be_mirrored(const table_layout *layout, const field *field) {
    return !field->is_mutable && !RLSHM_IS_VARIABLE(&layout->schema->nodes[field->node]);
}

/* Fails, and says why, unless a mirror can hold the field. It is in row_layout.c. */
rlshm_result field_require_mirrorable(const table_layout *layout, const field *field);

static inline bool field_is_packed(const table_layout *layout, const field *field) {
    return field->frames && layout->frames.is_packed;
}
