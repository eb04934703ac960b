/* What the files of a table's owner side share. */
#pragma once

#include "replay/layout.h"
#include "supervisor/kind.h"

enum { SLOT_RING, SLOT_INDEX };

/* NULL until the table has fields. */
static inline table_shared *ring_of(const server_resource *table) {
    server_segment *ring = resource_segment_at(table, SLOT_RING);
    return ring ? (table_shared *)ring->segment.base : NULL;
}

/* What samplers are owed under the table's rate limit; 0 if it has none. */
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

/* ---- owner.c. Of a layout, only the numbers can be used. ---- */

rlshm_result stored_spec(const server_resource *table, table_spec *out);
rlshm_result layout_measure(const table_spec *spec, table_layout *out);
/* False if the table has no fields yet. */
bool layout_of(const server_resource *table, table_layout *out);
segment_spec ring_spec(const table_spec *spec, uint64_t bytes);

/* ---- export.c: the supervisor's half of the protocol in rows.h ---- */

typedef struct {
    table_layout layout;
    table_shared *shared;
    int lent_fd;              /* keeps the ring mapped, also if the table is removed */
    int64_t patient_until_ns; /* until then, a row that is being written is waited for */
} exporter;

rlshm_result exporter_init(exporter *source, const server_resource *table);
void exporter_deinit(exporter *source);
/* Writes each id's record, as a row or a gap, for good. The ids are under a hold; returns false if one was
 * overwritten all the same. */
bool export_rows(exporter *source, uint64_t first, uint64_t count, char *records);
/* Lets writers overwrite the rows below `id`. */
void release_below(const exporter *source, _Atomic uint64_t *hold, uint64_t id);

/* Writes the row's record if the ring has the row. It needs no hold. */
bool export_if_resident(const exporter *source, uint64_t id, char *record);

/* A lost record is a gap too, since all its bits are set. */
static inline bool record_is_gap(const char *record) {
    return ((const row_header *)record)->previous_id == GAP_LINK;
}

/* ---- snapshot.c and load.c ---- */

rlshm_result table_snapshot(server_resource *table, const manifest_entry *base, snapshot **out);
rlshm_result table_load(const manifest_entry *entry, image **out);

/* The values of a table's entry in a manifest. */
enum { VALUE_HEAD, VALUE_CREDIT, VALUE_UNORDERED_END };

/* A prioritized table's last chunk has the values of its ids, oldest first, in records numbered from here. */
#define PRIORITY_RECORDS ((uint64_t)1 << 62)
#define PRIORITIES_PER_RECORD 1022
#define PRIORITY_RECORD_BYTES (CHECKSUM_BYTES + PRIORITIES_PER_RECORD * sizeof(float))

static inline uint64_t priority_records(uint64_t rows) {
    return round_up(rows, PRIORITIES_PER_RECORD) / PRIORITIES_PER_RECORD;
}

/* How many of an entry's chunks have rows. */
static inline size_t row_chunks(const manifest_entry *entry) {
    size_t count = entry->head.chunk_count;
    return count - (count > 0 && entry->chunks[count - 1].first == PRIORITY_RECORDS);
}
