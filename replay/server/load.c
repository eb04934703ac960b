/* Makes a table from its entry in a checkpoint: the reverse of snapshot.c. Rows keep their ids. The newest
 * rows go into the ring, and the full chunks of a table that spills become its spill files again. */
#include "replay/server/server.h"

typedef struct {
    image image;
    table_layout layout;
    uint64_t head;
    uint64_t first, first_resident, spilled;
    rlshm_limits limits;
    /* If the table is prioritized, the bits of the leaf of each id from `first` on. A leaf and its row are
     * loaded in any order, so the sign bit (HAS_ROW) records that the row exists. */
    _Atomic uint32_t priorities[];
} table_image;

#define HAS_ROW (1U << 31)

static rlshm_result store_priorities(image *image, uint64_t first, uint64_t count, const char *records) {
    table_image *table = (table_image *)image;
    for (uint64_t i = 0, at = first * PRIORITIES_PER_RECORD;
         i < count * PRIORITIES_PER_RECORD && at + i < table->head - table->first; i++) {
        const char *record = records + i / PRIORITIES_PER_RECORD * PRIORITY_RECORD_BYTES;
        table->priorities[at + i] |=
            ((const uint32_t *)(record + CHECKSUM_BYTES))[i % PRIORITIES_PER_RECORD] & ~HAS_ROW;
    }
    return RLSHM_OK;
}

static float priority_at(const table_image *table, uint64_t id) {
    float value;
    memcpy(&value, &(uint32_t){table->priorities[id - table->first] & ~HAS_ROW}, sizeof value);
    return value <= MAX_LEAF ? value : 0;
}

/* A row that was overwritten before the checkpoint copied its leaf gets the largest value, as a new row
 * does. */
static void build_tree(const table_image *table, priority_tree tree) {
    float most = 0;
    for (uint64_t id = table->first; id < table->head; id++)
        most = fmaxf(most, priority_at(table, id));
    float usual = most > 0 ? most : 1;
    for (uint64_t id = table->first; id < table->head; id++) {
        if (!(table->priorities[id - table->first] & HAS_ROW))
            continue;
        float saved = priority_at(table, id);
        bool is_default = !(saved > 0);
        priority_tree_claim(tree, id, is_default ? usual : saved, is_default);
    }
    priority_tree_refresh_run(tree, 0, table->layout.capacity);
}

static rlshm_result store_rows(image *image, uint64_t first, uint64_t count, const char *records) {
    if (first >= PRIORITY_RECORDS)
        return store_priorities(image, first - PRIORITY_RECORDS, count, records);
    table_image *table = (table_image *)image;
    const table_layout *layout = &table->layout;
    segment *ring = &image->parts[SLOT_RING].segment, *index = &image->parts[SLOT_INDEX].segment;
    if (first < table->spilled)
        TRY(segment_fill(index, 0, index->bytes));
    uint64_t slot = first % layout->slots, ready = 0; /* how many slots from `slot` on have their pages */
    for (uint64_t id = first; id < first + count; id++, records += layout->stride) {
        row_header *row = layout_row(layout, ring->base, slot);
        if (id >= table->first_resident && ready == 0) {
            ready = MIN(first + count - id, layout->slots - slot);
            TRY(segment_fill(ring, (uint64_t)((char *)row - ring->base), ready * layout->stride));
        }
        slot = slot + 1 == layout->slots ? 0 : slot + 1;
        ready -= ready > 0;
        if (layout_is_prioritized(layout) && id >= table->first && !record_is_gap(records))
            table->priorities[id - table->first] |= HAS_ROW;
        if (id < table->spilled)
            spill_mark_gap((spill_index *)index->base, &layout->spill, id, record_is_gap(records));
        if (id >= table->first_resident && !record_is_gap(records)) {
            memcpy(row, records, layout->stride);
            atomic_store_explicit(&row->stamp, stamp_of(id, ROW_COMMITTED), memory_order_relaxed);
        } else if (id >= table->first_resident) { /* or later rows would wait for this id for ever */
            atomic_store_explicit(&row->stamp, stamp_of(id, ROW_VOID), memory_order_relaxed);
        }
    }
    return RLSHM_OK;
}

static void finish(image *image, const manifest_entry *entry) {
    const table_image *table = (table_image *)image;
    const spill_layout *spill = &table->layout.spill;
    table_shared *shared = (table_shared *)image->parts[SLOT_RING].segment.base;
    double credit;
    memcpy(&credit, &entry->head.values[VALUE_CREDIT], sizeof credit);
    atomic_store(&shared->head, table->head);
    atomic_store(&shared->loaded_head, table->head);
    atomic_store(&shared->unordered_end, MIN(entry->head.values[VALUE_UNORDERED_END], table->head));
    if (!limits_equal(&table->limits, &(rlshm_limits){0}))
        rate_set(&shared->rate, &table->limits, table->head, credit);
    if (layout_is_prioritized(&table->layout))
        build_tree(table, layout_tree(&table->layout, shared));
    if (!layout_spills(&table->layout))
        return;
    spill_index *index = (spill_index *)image->parts[SLOT_INDEX].segment.base;
    index->spilled = table->spilled;
    index->oldest = table->spilled / spill->chunk_rows - image->kept;
    for (size_t i = 0; i < image->kept; i++)
        index->words[(index->oldest + i) % spill->entries] = entry->chunks[i].id;
}

/* Only reports the loss. Lost rows are gaps already, and a row whose priority is lost has the largest. */
static void mend(image *image, const lost_records *lost, size_t count, json_t *loss) {
    const table_image *table = (table_image *)image;
    uint64_t rows = 0;
    for (const lost_records *run = lost; run < lost + count; run++)
        if (run->first < PRIORITY_RECORDS && run->first + run->count > table->first)
            rows += run->first + run->count - MAX(run->first, table->first);
    bool only_priorities = count && lost->first >= PRIORITY_RECORDS;
    json_object_update_new(loss, json_pack("{ss so?}", "lost", only_priorities ? "priorities" : "rows",
                                           "count", only_priorities ? NULL : json_integer((json_int_t)rows)));
}

/* The chunks must follow one another, and cover the table's rows up to its head. */
static bool chunks_fit(const table_image *table, const manifest_entry *entry) {
    const table_layout *layout = &table->layout;
    uint64_t next = table->head, rows = layout->spill.chunk_rows;
    const chunk *last = entry->chunks + row_chunks(entry);
    if (row_chunks(entry) < entry->head.chunk_count &&
        (!layout_is_prioritized(layout) || last->record_bytes != PRIORITY_RECORD_BYTES))
        return false;
    for (const chunk *each = last; each-- > entry->chunks; next = each->first)
        if (each->record_bytes != layout->stride || each->first + each->count != next ||
            (rows && (each->first % rows != 0 || each->count > rows)))
            return false;
    /* The spiller drops chunks by a head that includes ids which were only reserved, so the chunks of a table
     * that spills may cover less than its capacity. */
    return table->head <= UINT64_MAX >> 8 &&
           next <= table->head - MIN(table->head, rows ? layout->slots / 2 : layout->capacity);
}

rlshm_result table_load(const manifest_entry *entry, image **out) {
    table_spec spec;
    TRY(spec_parse(entry->spec, entry->head.spec_bytes, &spec));
    bool declared_only = spec.tree_bytes == 0 && entry->head.chunk_count == 0 && spec.options.capacity > 0;
    table_layout measured = {0};
    if (!declared_only)
        TRY(layout_measure(&spec, &measured));
    table_image *table =
        calloc(1, sizeof *table + measured.priorities.capacity * sizeof table->priorities[0]);
    if (!table)
        return fail_memory();
    *out = &table->image;
    if (declared_only)
        return RLSHM_OK;
    const table_layout *layout = &table->layout;
    table->layout = measured;
    table->limits = spec.options.limits;
    table->head = entry->head.values[VALUE_HEAD];
    table->first = table->head - MIN(table->head, layout->capacity);
    if (layout->capacity == 0 || !chunks_fit(table, entry))
        return fail(RLSHM_E_CORRUPT, "its chunks do not fit its layout");
    table->first_resident = table->head - MIN(table->head, MIN(layout->capacity, layout->slots));
    table->image.parts[SLOT_RING].spec = ring_spec(&spec, layout->bytes);
    table->image.store = store_rows;
    table->image.finish = finish;
    table->image.mend = mend;
    if (layout_spills(layout)) {
        table->spilled = table->head - table->head % layout->spill.chunk_rows;
        table->image.kept = row_chunks(entry) - (table->spilled != table->head);
        table->image.parts[SLOT_INDEX].spec = index_spec(layout);
    }
    return table->image.kept <= layout->spill.entries ? RLSHM_OK
                                                      : fail(RLSHM_E_CORRUPT, "it has too many chunks");
}
