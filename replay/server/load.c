/* Makes a table from its entry in a checkpoint: the reverse of snapshot.c. Rows keep their ids. The newest
 * rows go into the ring, and the full chunks of a table that spills become its spill files again. */
#include "replay/server/server.h"

typedef struct {
    image image;
    table_layout layout;
    uint64_t head;
    uint64_t first, first_resident, spilled;
    rlshm_limits limits;
    /* If the table is prioritized, for each id from `first` on. A leaf and its row are loaded in any order.
     */
    struct __attribute__((packed)) {
        float signed_leaf;
        bool has_row;
    } priorities[];
} table_image;

static rlshm_result store_priorities(image *image, uint64_t first, uint64_t count, const char *records) {
    table_image *table = (table_image *)image;
    for (uint64_t i = 0, at = first * PRIORITIES_PER_RECORD;
         i < count * PRIORITIES_PER_RECORD && at + i < table->head - table->first; i++) {
        const char *record = records + i / PRIORITIES_PER_RECORD * PRIORITY_RECORD_BYTES;
        table->priorities[at + i].signed_leaf =
            ((const float *)(record + CHECKSUM_BYTES))[i % PRIORITIES_PER_RECORD];
    }
    return RLSHM_OK;
}

static float priority_at(const table_image *table, uint64_t id) {
    float value = table->priorities[id - table->first].signed_leaf;
    return fabsf(value) <= MAX_LEAF ? value : 0;
}

/* A row that was overwritten before the checkpoint copied its leaf gets the largest given value, as a new row
 * does. */
static void build_tree(const table_image *table, priority_tree tree) {
    float most = 0;
    for (uint64_t id = table->first; id < table->head; id++)
        most = fmaxf(most, priority_at(table, id));
    float usual = most > 0 ? most : 1;
    for (uint64_t id = table->first; id < table->head; id++) {
        if (!table->priorities[id - table->first].has_row)
            continue;
        float saved = priority_at(table, id);
        priority_tree_claim(tree, id, saved == 0 ? usual : fabsf(saved), saved <= 0);
    }
    priority_tree_refresh_run(tree, 0, table->layout.capacity);
}

/* Each row gets its slot's first cell. A change is counted in the word, to mark that the row has its cell. */
static rlshm_result store_cells(image *image, uint64_t first, uint64_t count, const char *records) {
    const table_image *table = (table_image *)image;
    const table_layout *layout = &table->layout;
    segment *ring = &image->parts[SLOT_RING].segment;
    cell_pool pool = cells_of(layout, (table_shared *)ring->base);
    for (uint64_t id = first; id < first + count;
         id++, records += CELL_RECORD_HEAD_BYTES + layout->cell_bytes) {
        uint64_t slot = id % layout->slots;
        if (id < table->first || record_is_gap(records))
            continue;
        TRY(segment_fill(ring, (uint64_t)((char *)&pool.words[slot] - ring->base), sizeof *pool.words));
        TRY(segment_fill(ring, (uint64_t)(pool.cells - ring->base) + slot * layout->cell_bytes,
                         layout->cell_bytes));
        memcpy(cell_claim(&pool, slot), records + CELL_RECORD_HEAD_BYTES, layout->cell_bytes);
    }
    return RLSHM_OK;
}

/* A row whose cell is lost becomes a gap. */
static void void_rows_without_cells(table_image *table, table_shared *shared) {
    const table_layout *layout = &table->layout;
    cell_pool pool = cells_of(layout, shared);
    for (uint64_t id = table->first; id < table->head; id++) {
        if (pool.words[id % layout->slots])
            continue;
        layout_row(layout, shared, id % layout->slots)->stamp = stamp_of(id, ROW_VOID);
        if (layout_is_prioritized(layout))
            memset(&table->priorities[id - table->first], 0, sizeof *table->priorities);
    }
}

static rlshm_result store_rows(image *image, uint64_t first, uint64_t count, const char *records) {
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
            table->priorities[id - table->first].has_row = true;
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

static rlshm_result store_records(image *image, uint64_t first, uint64_t count, const char *records) {
    uint64_t class = record_class(first);
    if (class == PRIORITY_RECORDS)
        return store_priorities(image, first - class, count, records);
    if (class != CURSOR_RECORDS)
        return (class ? store_cells : store_rows)(image, first - class, count, records);
    for (uint64_t i = 0; i < count; i++)
        TRY(cursor_store(image, first - class + i, (const cursor_record *)records + i));
    return RLSHM_OK;
}

static void finish(image *image, const manifest_entry *entry) {
    table_image *table = (table_image *)image;
    const spill_layout *spill = &table->layout.spill;
    table_shared *shared = (table_shared *)image->parts[SLOT_RING].segment.base;
    double credit;
    memcpy(&credit, &entry->head.values[VALUE_CREDIT], sizeof credit);
    atomic_store(&shared->head, table->head);
    atomic_store(&shared->first_id, MIN(entry->head.values[VALUE_FIRST_ID], table->head));
    atomic_store(&shared->loaded_head, table->head);
    atomic_store(&shared->late_marks.last_cut, table->head);
    atomic_store(&shared->unordered_end, MIN(entry->head.values[VALUE_UNORDERED_END], table->head));
    if (!limits_equal(&table->limits, &(rlshm_limits){0}))
        rate_set(&shared->rate, &table->limits, table->head, credit);
    if (table->layout.cell_bytes)
        void_rows_without_cells(table, shared);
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

/* Only reports the loss. Lost rows are gaps already, a row whose priority is lost has the largest, and a lost
 * cursor no longer exists. A row that has lost both its record and its cell counts twice. */
static void mend(image *image, const lost_records *lost, size_t count, json_t *loss) {
    const table_image *table = (table_image *)image;
    uint64_t rows = 0;
    const char *other = NULL;
    bool has_rows = false;
    for (const lost_records *run = lost; run < lost + count; run++) {
        uint64_t class = record_class(run->first), first = run->first - class;
        if (class == PRIORITY_RECORDS || class == CURSOR_RECORDS) {
            other = other ? other : class == CURSOR_RECORDS ? "cursors" : "priorities";
            continue;
        }
        has_rows = true;
        rows += first + run->count - CLAMP(table->first, first, first + run->count);
    }
    bool only_other = other && !has_rows;
    json_object_update_new(loss, json_pack("{ss so?}", "lost", only_other ? other : "rows", "count",
                                           only_other ? NULL : json_integer((json_int_t)rows)));
}

static bool needs_lost(const image *image, salvaged_part *frames, uint64_t number, const char *record) {
    const table_image *table = (const table_image *)image;
    return record_class(number) == 0 && number >= table->first && !record_is_gap(record) &&
           record_has_lost_frames(&table->layout, frames, record);
}

typedef struct {
    size_t row_chunks;
    uint64_t cursors;
} chunk_counts;

/* The chunks of rows must follow one another, and cover the table up to its head. So must those of cells. */
static bool chunks_fit(const table_image *table, const manifest_entry *entry, chunk_counts *found) {
    const table_layout *layout = &table->layout;
    uint64_t next = table->head, next_cell = table->head, rows = layout->spill.chunk_rows;
    for (const chunk *each = entry->chunks + entry->head.chunk_count; each-- > entry->chunks;) {
        uint64_t class = record_class(each->first), first = each->first - class;
        bool is_after_rows = first == 0 && found->row_chunks == 0, fits = false;
        if (class == 0) {
            fits = each->record_bytes == layout->stride && first + each->count == next &&
                   (!rows || (first % rows == 0 && each->count <= rows));
            next = first;
            found->row_chunks++;
        } else if (class == CELL_RECORDS) {
            fits = layout->cell_bytes && each->record_bytes == CELL_RECORD_HEAD_BYTES + layout->cell_bytes &&
                   first + each->count == next_cell;
            next_cell = first;
        } else if (class == CURSOR_RECORDS) {
            fits = is_after_rows && !found->cursors && each->record_bytes == sizeof(cursor_record) &&
                   each->count <= RLSHM_MAX_CURSORS;
            found->cursors = each->count;
        } else if (class == PRIORITY_RECORDS) {
            fits =
                is_after_rows && layout_is_prioritized(layout) && each->record_bytes == PRIORITY_RECORD_BYTES;
        }
        if (!fits)
            return false;
    }
    /* The spiller drops chunks by a head that includes ids which were only reserved, so the chunks of a table
     * that spills may cover less than its capacity. */
    return table->head <= MAX_ROW_ID && (!layout->cell_bytes || next_cell <= table->first) &&
           next <= (rows ? oldest_id(table->first, table->head, layout->slots / 2) : table->first);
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
    table->first = oldest_id(entry->head.values[VALUE_FIRST_ID], table->head, layout->capacity);
    chunk_counts found = {0};
    if (layout->capacity == 0 || !chunks_fit(table, entry, &found))
        return fail(RLSHM_E_CORRUPT, "its chunks do not fit its layout");
    table->first_resident = oldest_id(table->first, table->head, layout->slots);
    cursors_plan_image(&table->image, found.cursors);
    table->image.parts[SLOT_RING].spec = ring_spec(&spec, layout->bytes);
    table->image.store = store_records;
    table->image.finish = finish;
    table->image.mend = mend;
    table->image.needs_lost = needs_lost;
    if (layout_spills(layout)) {
        table->spilled = table->head - table->head % layout->spill.chunk_rows;
        table->image.kept = found.row_chunks - (table->spilled != table->head);
        table->image.parts[SLOT_INDEX].spec = index_spec(layout);
    }
    return table->image.kept <= layout->spill.entries ? RLSHM_OK
                                                      : fail(RLSHM_E_CORRUPT, "it has too many chunks");
}
