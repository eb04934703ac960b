/* Puts a table into a checkpoint, while its writers go on.
 *
 * table_snapshot() stops writers for a moment, and reads the head. That is the cut: the checkpoint has the
 * table's rows below it. Rows that are in chunk files already, either the spiller's or those of the previous
 * checkpoint, are kept by hard links, but for those that late_marks.h rules out. The rest are planned as new
 * chunks.
 *
 * The supervisor's checkpoint thread then calls copy_rows() for the new chunks, oldest rows first. Each call
 * moves `checkpoint_hold`, so writers wait only if they catch up with the copy. load.c is the reverse.
 *
 * The cells of mutable fields, the cursors and the priorities are written anew each time.
 *
 * A resize takes a snapshot too, whose chunks are planned for the new layout. It also reads spilled rows
 * back.
 */
#include "base/random.h"
#include "replay/server/spiller.h"

#define WRITER_GRACE_NS (20 * MILLISECOND_NS)
/* A checkpoint alternates between tables, a chunk at a time. Small chunks keep each table's writers from
 * waiting long. */
#define CHUNK_BYTES (32 * MIB)
/* A table is split into at least about this many chunks, because the oldest chunk is kept whole until all its
 * rows have left the table. */
#define MIN_CHUNKS 16
/* A last chunk smaller than this share of the table is written again, so that frequent checkpoints do not
 * pile up small files. */
#define SMALL_SHARE 1024

typedef struct {
    snapshot snapshot;
    ring_reader source;
    spiller *pinned;
    uint64_t first_unwritten, cut;         /* the ids in [first_unwritten, cut) are still to be copied */
    uint64_t oldest, first_unwritten_cell; /* the table's oldest id at the cut, and the same for cells */
    bool is_for_move;                      /* writers wait until the release */
    spilled_rows spilled;                  /* only for a move */
    cursor_record *cursors;
    char *priorities; /* the records of the priority chunk */
} table_at_cut;

static void set_hold(table_at_cut *table) {
    table_shared *shared = table->source.shared;
    uint64_t needed = MIN(table->first_unwritten, table->first_unwritten_cell);
    if (table->is_for_move)
        return;
    if (needed < table->cut) {
        hold_advance(&table->source, &shared->checkpoint_hold, needed);
    } else {
        atomic_store(&shared->checkpoint_hold, 0);
        event_signal(&shared->room);
    }
}

static void after_cut(snapshot *snapshot) {
    set_hold((table_at_cut *)snapshot);
}

/* A chunk of the new layout may begin below the oldest row, and have rows from both the files and the ring.
 */
static rlshm_result copy_older_rows(table_at_cut *table, uint64_t *first, uint64_t end, char **records) {
    uint64_t stride = table->source.layout.stride;
    for (; *first < MIN(table->oldest, end); ++*first, *records += stride)
        record_make_gap(*records, stride);
    uint64_t count = CLAMP(table->spilled.end, *first, end) - *first;
    if (count)
        TRY(spilled_to_records(&table->spilled, &table->source, *first, count, *records));
    *first += count;
    *records += count * stride;
    return RLSHM_OK;
}

static rlshm_result copy_rows(void *context, uint64_t first, uint64_t count, char *records) {
    table_at_cut *table = context;
    if (first >= PRIORITY_RECORDS) {
        memcpy(records, table->priorities + (first - PRIORITY_RECORDS) * PRIORITY_RECORD_BYTES,
               count * PRIORITY_RECORD_BYTES);
        return RLSHM_OK;
    }
    if (record_class(first) == CURSOR_RECORDS) {
        memcpy(records, table->cursors + (first - CURSOR_RECORDS), count * sizeof *table->cursors);
        return RLSHM_OK;
    }
    fault_point("checkpoint.copying");
    if (record_class(first) == CELL_RECORDS) {
        cells_to_records(&table->source, first - CELL_RECORDS, count, records);
        table->first_unwritten_cell = first - CELL_RECORDS + count;
        set_hold(table);
        return RLSHM_OK;
    }
    uint64_t end = first + count;
    if (table->is_for_move)
        TRY(copy_older_rows(table, &first, end, &records));
    if (!rows_to_records(&table->source, first, end - first, records))
        return fail(RLSHM_E_SYSTEM, "rows of table \"%s\" were overwritten before they were saved: try again",
                    table->snapshot.entry.head.name);
    table->first_unwritten = end;
    set_hold(table);
    return RLSHM_OK;
}

static bool refill(void *context, const chunk *chunk, uint64_t id, char *record) {
    (void)chunk;
    return row_to_record_if_resident(&((table_at_cut *)context)->source, id, record);
}

/* Called when a kept chunk was damaged. The spiller is told to repair its own copy. In a table that does not
 * spill, a row that could not be refilled has already left the table. */
static void repaired(snapshot *snapshot, const chunk *chunk, const directory *from) {
    const table_at_cut *table = (table_at_cut *)snapshot;
    (void)from;
    if (layout_spills(&table->source.layout))
        report_damage(table->source.shared, chunk->first);
}

static void unpin(snapshot *snapshot) {
    table_at_cut *table = (table_at_cut *)snapshot;
    if (table->pinned)
        spiller_unpin(TAKE(table->pinned));
}

/* Copies the leaves as they are now. This runs soon after the cut, before writers have replaced many. */
static void unpin_and_copy_priorities(snapshot *snapshot) {
    table_at_cut *table = (table_at_cut *)snapshot;
    const table_layout *layout = &table->source.layout;
    uint64_t rows = table->cut - table->oldest;
    if (!table->is_for_move) /* a move reads the files until its release */
        unpin(snapshot);
    for (uint64_t i = 0; i < rows; i++) {
        float *values =
            (float *)(table->priorities + i / PRIORITIES_PER_RECORD * PRIORITY_RECORD_BYTES + CHECKSUM_BYTES);
        values[i % PRIORITIES_PER_RECORD] =
            priority_tree_signed_leaf(layout_tree(layout, table->source.shared), table->cut - rows + i);
    }
}

static void add_chunk(table_at_cut *table, uint64_t first, uint64_t count, uint64_t record_bytes) {
    manifest_entry *entry = &table->snapshot.entry;
    entry->chunks[entry->head.chunk_count++] =
        (chunk){.id = random_entropy(), .first = first, .count = count, .record_bytes = record_bytes};
}

static rlshm_result plan_priorities(table_at_cut *table) {
    uint64_t records = priority_records(table->cut - table->oldest);
    table->priorities = calloc(records, PRIORITY_RECORD_BYTES);
    if (!table->priorities)
        return fail_memory();
    add_chunk(table, PRIORITY_RECORDS, records, PRIORITY_RECORD_BYTES);
    table->snapshot.after_linking = unpin_and_copy_priorities;
    return RLSHM_OK;
}

static void release(snapshot *snapshot) {
    table_at_cut *table = (table_at_cut *)snapshot;
    unpin(snapshot);
    table->first_unwritten = table->first_unwritten_cell = table->cut;
    if (table->is_for_move && segment_is_live(table->source.shared))
        atomic_store(&table->source.shared->is_moving, false);
    table->is_for_move = false;
    if (table->source.presence_fd >= 0)
        set_hold(table);
    ring_reader_deinit(&table->source);
    spilled_rows_deinit(&table->spilled);
    free(table->cursors);
    free(table->priorities);
}

/* Keeps those of the `known` chunks that continue from `first_unwritten` with no hole, up to the cut. */
static void keep_chunks(table_at_cut *table, const chunk *known, size_t count) {
    chunk *kept = table->snapshot.entry.chunks;
    for (const chunk *each = known; each < known + count; each++) {
        uint64_t end = each->first + each->count;
        if (record_class(each->first))
            continue;
        if (each->first > table->first_unwritten || end > table->cut)
            break;
        if (end > table->first_unwritten) {
            kept[table->snapshot.kept++] = *each;
            table->first_unwritten = end;
        }
    }
}

/* Rows and cells are copied side by side, oldest first, so that the hold moves all the while. */
static void plan_chunks(table_at_cut *table, uint64_t chunk_rows) {
    const table_layout *layout = &table->source.layout;
    table->snapshot.entry.head.chunk_count = table->snapshot.kept;
    table->first_unwritten_cell = layout->cell_bytes ? table->oldest : table->cut;
    for (uint64_t row = table->first_unwritten, cell = table->first_unwritten_cell;
         MIN(row, cell) < table->cut;) {
        uint64_t count = MIN(chunk_rows, table->cut - MIN(row, cell));
        if (cell < row) {
            add_chunk(table, CELL_RECORDS + cell, count, CELL_RECORD_HEAD_BYTES + layout->cell_bytes);
            cell += count;
        } else {
            add_chunk(table, row, count, layout->stride);
            row += count;
        }
    }
}

/* Sets the cut of a table that spills, and pins its files. Lists those in `chunks`, and returns their number.
 */
static size_t cut_spilled(table_at_cut *table, spiller *spiller, chunk *chunks, uint64_t *spilled) {
    const table_layout *layout = &table->source.layout;
    ASSERT(spiller && !table->pinned);
    table->pinned = spiller;
    table->snapshot.kept_directory = spiller_directory(spiller);
    table->snapshot.is_suspect = spiller_has_suspect(spiller);
    size_t known = spiller_pin(spiller, chunks, spilled);
    /* Read the head after the pin, so that the cut is not before the end of the chunks. Ids beyond the
     * spill's hold have no rows. */
    uint64_t head = atomic_load(&table->source.shared->head);
    table->cut = CLAMP(head, *spilled, *spilled + layout->slots);
    table->oldest = oldest_id(table->source.shared->first_id, table->cut, layout->capacity);
    return known;
}

/* The checkpoint uses the spiller's chunks, so that a restored table can go on with them. */
static void plan_spilled(table_at_cut *table, spiller *spiller) {
    chunk *chunks = table->snapshot.entry.chunks;
    uint64_t spilled;
    size_t known = cut_spilled(table, spiller, chunks, &spilled);
    table->first_unwritten = MIN(table->oldest, spilled);
    if (known > 0)
        table->first_unwritten = MAX(table->first_unwritten, chunks[0].first);
    atomic_store(&table->source.shared->late_marks.last_cut, table->cut);
    keep_chunks(table, chunks, known);
}

/* Sets the cut for a move to `target`. Spill files are kept if their size stays the same. */
static void plan_move(table_at_cut *table, spiller *spiller, const table_layout *target) {
    const table_layout *layout = &table->source.layout;
    spilled_rows *files = &table->spilled;
    uint64_t first = table->source.shared->first_id, chunk_rows = target->spill.chunk_rows;
    size_t known = 0;
    if (layout_spills(layout)) {
        known = cut_spilled(table, spiller, files->chunks, &files->end);
        files->directory = table->snapshot.kept_directory;
        first = MAX(first, known ? files->chunks[0].first : files->end);
    } else {
        table->cut = atomic_load(&table->source.shared->head) & MAX_ROW_ID;
    }
    table->oldest = oldest_id(first, table->cut, MIN(layout->capacity, target->capacity));
    table->first_unwritten = table->oldest - (chunk_rows ? table->oldest % chunk_rows : 0);
    if (chunk_rows == layout->spill.chunk_rows)
        keep_chunks(table, files->chunks, known);
}

/* Sets the cut of a table that does not spill, and keeps what it can of the base checkpoint's chunks. */
static void plan_resident(table_at_cut *table, const manifest_entry *base) {
    const table_layout *layout = &table->source.layout;
    table->cut = atomic_load(&table->source.shared->head) & MAX_ROW_ID;
    table->first_unwritten = table->oldest =
        oldest_id(table->source.shared->first_id, table->cut, layout->capacity);
    size_t known = base ? base->head.chunk_count : 0;
    late_marks *marks = &table->source.shared->late_marks;
    atomic_store(&marks->last_cut, table->cut);
    uint64_t saved_end = base ? late_marks_saved_end(marks, base->head.values[VALUE_HEAD]) : 0;
    /* The numbers of all other records are above those of rows. */
    while (known && base->chunks[known - 1].first + base->chunks[known - 1].count > saved_end)
        known--;
    if (known && base->head.values[VALUE_HEAD] != table->cut &&
        base->chunks[known - 1].count < layout->capacity / SMALL_SHARE)
        known--;
    keep_chunks(table, known ? base->chunks : NULL, known);
}

/* Begins a snapshot whose entry has this spec. */
static rlshm_result snapshot_new(const char *spec, size_t spec_bytes, snapshot **out) {
    table_at_cut *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    *out = &made->snapshot;
    made->source.presence_fd = -1;
    made->snapshot.release = release;
    manifest_entry *entry = &made->snapshot.entry;
    entry->head.spec_bytes = (uint32_t)spec_bytes;
    entry->spec = malloc(spec_bytes);
    if (!entry->spec)
        return fail_memory();
    memcpy(entry->spec, spec, spec_bytes);
    ((table_options *)entry->spec)->await_fields = false;
    return RLSHM_OK;
}

static uint64_t rows_per_chunk(const table_layout *layout) {
    uint64_t bytes = MAX(layout->stride, layout->cell_bytes);
    return layout_spills(layout)
               ? layout->spill.chunk_rows
               : CLAMP(CHUNK_BYTES / bytes, 1, MAX(layout->capacity / MIN_CHUNKS, MIB / bytes + 1));
}

/* Cuts a table that has fields, once `made->source` is set. `target` is NULL unless it is for a move. */
static rlshm_result plan_cut(table_at_cut *made, server_resource *table, const manifest_entry *base,
                             const table_layout *target) {
    manifest_entry *entry = &made->snapshot.entry;
    const table_layout *layout = &made->source.layout;
    if (layout_spills(layout))
        TRY(spiller_start(table));
    uint64_t chunk_rows = rows_per_chunk(target ? target : layout), cursor_count;
    uint64_t most_rows = MIN(layout->capacity, target ? target->capacity : layout->slots);
    size_t known = base ? base->head.chunk_count : 0;
    if (layout_spills(layout))
        known = layout->spill.entries;
    /* Rows and cells may each have a partly filled chunk at either end. Cursors and priorities have one each.
     */
    entry->chunks = calloc(known + 2 * (most_rows / chunk_rows + 2) + 2, sizeof *entry->chunks);
    made->spilled.chunks = target ? calloc(known + 1, sizeof(chunk)) : NULL;
    if (!entry->chunks || (target && !made->spilled.chunks))
        return fail_memory();
    TRY(cursors_to_records(table, &made->cursors, &cursor_count));

    /* No writer gets past its reservation until after_cut(), so the cuts of all tables are one instant. */
    atomic_store(&made->source.shared->checkpoint_hold, hold_at(0));
    fault_point("checkpoint.frozen");
    if (target)
        plan_move(made, table->running, target);
    else if (layout_spills(layout))
        plan_spilled(made, table->running);
    else
        plan_resident(made, base);
    plan_chunks(made, chunk_rows);
    if (cursor_count)
        add_chunk(made, CURSOR_RECORDS, cursor_count, sizeof(cursor_record));
    entry->head.values[VALUE_HEAD] = made->cut;
    entry->head.values[VALUE_FIRST_ID] = made->is_for_move ? made->oldest : made->source.shared->first_id;
    entry->head.values[VALUE_UNORDERED_END] = atomic_load(&made->source.shared->unordered_end);
    memcpy(&entry->head.values[VALUE_CREDIT], &(double){credit_now(made->source.shared)}, sizeof(double));
    made->source.wait_until_ns = clock_ns() + WRITER_GRACE_NS;
    made->snapshot.after_cut = after_cut;
    made->snapshot.after_linking = target ? NULL : unpin;
    made->snapshot.copy = copy_rows;
    made->snapshot.refill = refill;
    made->snapshot.after_repair = repaired;
    return layout_is_prioritized(layout) && made->cut > made->oldest ? plan_priorities(made) : RLSHM_OK;
}

rlshm_result table_snapshot(server_resource *table, const manifest_entry *base, snapshot **out) {
    table_spec spec;
    TRY(stored_spec(table, &spec));
    TRY(snapshot_new(table->record->spec, spec.options_bytes + (ring_of(table) ? spec.tree_bytes : 0), out));
    if (!ring_of(table))
        return RLSHM_OK;
    TRY(ring_reader_init(&((table_at_cut *)*out)->source, table));
    return plan_cut((table_at_cut *)*out, table, base, NULL);
}

rlshm_result table_snapshot_to_move(server_resource *table, const char *spec, size_t spec_bytes,
                                    snapshot **out) {
    table_spec parsed;
    table_layout target;
    TRY(spec_parse(spec, spec_bytes, &parsed));
    TRY(layout_measure(&parsed, &target));
    TRY(snapshot_new(spec, spec_bytes, out));
    table_at_cut *made = (table_at_cut *)*out;
    TRY(ring_reader_init(&made->source, table));
    made->is_for_move = true;
    /* Pairs with resize_check_missed(): the copy has an update, or its client makes it again. */
    atomic_store(&made->source.shared->is_moving, true);
    TRY(plan_cut(made, table, NULL, &target));
    /* How many blocks a table will need is not known beforehand. */
    bool checks_disk = layout_spills(&target) && !parsed.options.holds_blocks;
    return checks_disk ? spiller_check_disk(&target, made->snapshot.kept) : RLSHM_OK;
}

void table_carry_over(snapshot *snapshot, image *image) {
    const table_shared *old = ((table_at_cut *)snapshot)->source.shared;
    table_shared *shared = (table_shared *)image->parts[SLOT_RING].segment.base;
    shared->origin = old->origin;
    shared->loaded_head = old->loaded_head;
    shared->late_marks = old->late_marks;
    for (size_t i = 0; i < DRAWN_COUNTERS; i++)
        shared->drawn[i].rows = old->drawn[i].rows;
}
