/* The server side of a table, which runs in the supervisor. replay/table.h has the overview.
 *
 *   kind.c       creates tables, serves their requests, and repairs the ring after a client's death
 *   options.c    changes the limits and the named fields of an existing table
 *   records.c    copies rows from the ring into disk records, for both of the next two
 *   spiller.c    writes each full chunk of rows to the table's spill directory
 *   snapshot.c   puts a table into a checkpoint
 *   load.c       makes a table from a checkpoint
 *
 * A row has one form on disk: a record in a chunk file (disk/chunk.h), numbered by the row's id. So a
 * checkpoint takes a spill file as it is, by a hard link, and a restored table spills on from those files.
 */
#pragma once

#include "replay/layout.h"
#include "supervisor/kind.h"

/* A table's segments: the ring (rows.h) and, if it spills, the spill index (spill_index.h). */
enum { SLOT_RING, SLOT_INDEX };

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
/* Moves a hold, so that writers may overwrite the rows below `id`. */
void hold_advance(const ring_reader *source, _Atomic uint64_t *hold, uint64_t id);

/* Writes a row's record if the ring still has the row. This needs no hold. */
bool row_to_record_if_resident(const ring_reader *source, uint64_t id, char *record);

/* A lost record is a gap too, since all its bits are set. */
static inline bool record_is_gap(const char *record) {
    return ((const row_header *)record)->previous_id == GAP_LINK;
}

/* ---- snapshot.c and load.c ---- */

rlshm_result table_snapshot(server_resource *table, const manifest_entry *base, snapshot **out);
rlshm_result table_load(const manifest_entry *entry, image **out);

/* The values of a table's entry in a manifest. */
enum { VALUE_HEAD, VALUE_CREDIT, VALUE_UNORDERED_END };

/* In a checkpoint, a prioritized table's last chunk has its leaves, oldest id first. The records of that
 * chunk are numbered from PRIORITY_RECORDS. */
#define PRIORITY_RECORDS ((uint64_t)1 << 62)
#define PRIORITIES_PER_RECORD 1022
#define PRIORITY_RECORD_BYTES (CHECKSUM_BYTES + PRIORITIES_PER_RECORD * sizeof(float))

static inline uint64_t priority_records(uint64_t rows) {
    return round_up(rows, PRIORITIES_PER_RECORD) / PRIORITIES_PER_RECORD;
}

/* The number of an entry's chunks that hold rows, not priorities. */
static inline size_t row_chunks(const manifest_entry *entry) {
    size_t count = entry->head.chunk_count;
    return count - (count > 0 && entry->chunks[count - 1].first == PRIORITY_RECORDS);
}
