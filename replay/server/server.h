/* The server side of a table, which runs in the supervisor. replay/table.h has the overview.
 *
 *   kind.c             creates tables, serves their requests, and repairs the ring after a client's death
 *   options.c          changes the limits and the named fields of an existing table
 *   resize.c           moves a table to a ring of another size
 *   cursors.c          keeps the named cursors
 *   records.c          copies rows from the ring into disk records, for both of the next two
 *   spiller.c          writes each full chunk of rows to the table's spill directory
 *   snapshot.c         puts a table into a checkpoint
 *   spilled_records.c  reads spilled rows back, for a resize
 *   load.c             makes a table from a checkpoint
 *   lost_frames.c      finds the rows whose frames a salvage has lost
 *
 * A row has one form on disk: a record in a chunk file (disk/chunk.h), numbered by the row's id. So a
 * checkpoint takes a spill file as it is, by a hard link, and a restored table spills on from those files.
 */
#pragma once

#include "replay/fields/cells.h"
#include "supervisor/kind.h"

/* A table's segments: the ring (rows.h), the spill index (spill_index.h) if it spills, and one for each
 * cursor. */
enum { SLOT_RING, SLOT_INDEX, SLOT_CURSORS };
static_assert(SLOT_CURSORS + RLSHM_MAX_CURSORS <= IMAGE_PARTS, "an image has a part for each cursor");

/* NULL until the table has fields. */
static inline table_shared *ring_of(const server_resource *table) {
    server_segment *ring = resource_segment_at(table, SLOT_RING);
    return ring ? (table_shared *)ring->segment.base : NULL;
}

/* The credit of the table's rate limit (rate.h), or 0 if it has no limit. */
static inline double credit_now(table_shared *shared) {
    rate_rule rule = rate_rule_now(&shared->rate);
    double credit = rate_credit(&rule, shared->head, shared->rate.sampled);
    return rule.limits.samples_per_insert > 0 && shared->head >= rule.limits.min_size && isfinite(credit)
               ? credit
               : 0;
}

static inline segment_spec index_spec(const table_layout *layout) {
    return (segment_spec){.bytes = layout->spill.bytes, .backing = BACKING_MEMORY, .read_only = true};
}

/* ---- kind.c ---- */

/* Parses the spec in the table's catalogue record. */
rlshm_result stored_spec(const server_resource *table, table_spec *out);
/* Computes a layout whose schema is already freed, so only its numbers can be used. */
rlshm_result layout_measure(const table_spec *spec, table_layout *out);
/* layout_measure() of the stored spec. Returns false if the table has no fields yet. */
bool layout_of(const server_resource *table, table_layout *out);
segment_spec ring_spec(const table_spec *spec, uint64_t bytes);

/* ---- records.c: the supervisor's half of the protocol in rows.h ---- */

typedef struct {
    table_layout layout;
    table_shared *shared;
    int presence_fd;       /* keeps the ring mapped, also if the table is removed */
    int64_t wait_until_ns; /* until then, an unfinished row is waited for, not revoked */
} ring_reader;

rlshm_result ring_reader_init(ring_reader *source, const server_resource *table);
void ring_reader_deinit(ring_reader *source);
/* Writes a record for each id, as a row or as a gap. An id that is written as a gap will never get a row. The
 * ids must be under a hold. Returns false if one was overwritten all the same. */
bool rows_to_records(ring_reader *source, uint64_t first, uint64_t count, char *records);
/* The same for the rows' cells. */
void cells_to_records(ring_reader *source, uint64_t first, uint64_t count, char *records);
/* Moves a hold, so that writers may overwrite the rows below `id`. */
void hold_advance(const ring_reader *source, _Atomic uint64_t *hold, uint64_t id);

/* Writes a row's record if the ring still has the row. This needs no hold. */
bool row_to_record_if_resident(const ring_reader *source, uint64_t id, char *record);

static inline void record_make_gap(char *record, uint64_t stride) {
    ((row_header *)memset(record, 0, stride))->previous_id = GAP_LINK;
}

/* A lost record is a gap too, since all its bits are set. */
static inline bool record_is_gap(const char *record) {
    return ((const uint64_t *)record)[1] == GAP_LINK;
}

/* ---- spilled_records.c ---- */

/* A table's pinned spill files. It starts zeroed. */
typedef struct {
    const directory *directory;
    chunk *chunks;
    uint64_t end; /* the id after their last row */
    struct chunk_reader *reader;
} spilled_rows;

/* The files must have these ids. A damaged file is reported to the spiller, and fails the call. */
rlshm_result spilled_to_records(spilled_rows *rows, const ring_reader *source, uint64_t first, uint64_t count,
                                char *records);
void spilled_rows_deinit(spilled_rows *rows);

/* ---- lost_frames.c ---- */

bool record_has_lost_frames(const table_layout *layout, salvaged_part *frames, const char *record);

/* ---- resize.c ---- */

rlshm_result resize_serve(server_resource *table, const server_call *call);
/* Returns RESULT_AGAIN during a resize, whose snapshot would miss a change. */
rlshm_result resize_await_none(const server_resource *table);

/* ---- cursors.c ---- */

/* A cursor, as a record of a checkpoint has it. The supervisor does not look into its state. */
typedef struct {
    uint64_t checksum, slice_len, state_bytes;
    char name[256];
    char state[MAX_PAYLOAD];
} cursor_record;

rlshm_result cursors_serve_get(server_resource *table, const server_call *call);
rlshm_result cursors_serve_set(server_resource *table, const server_call *call);
rlshm_result cursors_serve_remove(server_resource *table, const server_call *call);
/* Copies the table's cursors. The caller frees `*out`. */
rlshm_result cursors_to_records(const server_resource *table, cursor_record **out, uint64_t *count);
/* Plans the segments of so many cursors, and stores one of them. */
void cursors_plan_image(image *image, uint64_t count);
rlshm_result cursor_store(image *image, uint64_t index, const cursor_record *record);

/* ---- snapshot.c and load.c ---- */

rlshm_result table_snapshot(server_resource *table, const manifest_entry *base, snapshot **out);
/* The two halves of a move_plan. */
rlshm_result table_snapshot_to_move(server_resource *table, const char *spec, size_t spec_bytes,
                                    snapshot **out);
void table_carry_over(snapshot *snapshot, image *image);
rlshm_result table_load(const manifest_entry *entry, image **out);

/* The values of a table's entry in a manifest. */
enum { VALUE_HEAD, VALUE_CREDIT, VALUE_UNORDERED_END, VALUE_FIRST_ID };

/* In a checkpoint, a prioritized table's last chunk has its leaves, oldest id first. The records of that
 * chunk are numbered from PRIORITY_RECORDS. */
#define PRIORITY_RECORDS ((uint64_t)1 << 62)
#define PRIORITIES_PER_RECORD 1022
#define PRIORITY_RECORD_BYTES (CHECKSUM_BYTES + PRIORITIES_PER_RECORD * sizeof(float))

static inline uint64_t priority_records(uint64_t rows) {
    return round_up(rows, PRIORITIES_PER_RECORD) / PRIORITIES_PER_RECORD;
}

/* The record of a row's cell has its id added to CELL_RECORDS. Like a row's, it begins with a checksum and
 * a word that is GAP_LINK if there is no such row. */
#define CELL_RECORDS ((uint64_t)1 << 61)
#define CELL_RECORD_HEAD_BYTES 16
/* One chunk has all the cursors, numbered from here. */
#define CURSOR_RECORDS ((uint64_t)3 << 60)

/* What a record holds: 0 for a row, or else one of the _RECORDS numbers. */
static inline uint64_t record_class(uint64_t number) {
    return number >> 60 << 60;
}
