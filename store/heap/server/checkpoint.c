/* Saving and loading a heap. A checkpoint has a chunk for each slab, and a last chunk for the index. Loading
 * leaves every slab on disk, so a heap may be larger than memory. */
#include "base/random.h"
#include "disk/chunk_repair.h"
#include "store/heap/server/heap.h"

typedef struct {
    const char *data;
    uint64_t bytes;
    uint64_t slab_id;
} source;

typedef struct {
    snapshot snapshot;
    slab_hold hold;
    source *sources;     /* for each chunk that is to be written */
    source *saved;       /* for each chunk that is kept from the base checkpoint */
    size_t count, begun; /* how many `sources` there are, and how many have been started on */
    char *index;
    uint64_t index_bytes;
} heap_snapshot_state;

/* Chunks are written in order, so a record numbered 0 starts the next source. */
static rlshm_result copy_records(void *context, uint64_t first, uint64_t count, char *records) {
    heap_snapshot_state *state = context;
    first %= INDEX_RECORDS;
    state->begun += first == 0;
    fault_point("checkpoint.copying");
    records_fill(state->sources[state->begun - 1].data, state->sources[state->begun - 1].bytes, first, count,
                 records);
    return RLSHM_OK;
}

static bool refill(void *context, const chunk *chunk, uint64_t number, char *record) {
    const heap_snapshot_state *state = context;
    for (const source *each = state->saved; each < state->saved + state->snapshot.kept_in_base; each++)
        if (each->slab_id == chunk->id && number * SLAB_PAYLOAD < each->bytes) {
            records_fill(each->data, each->bytes, number, 1, record);
            return true;
        }
    return false;
}

/* A spilled slab gets the repaired file too, or the next checkpoint would share the damaged one again. */
static void repaired(snapshot *snapshot, const chunk *chunk, const directory *from) {
    heap *heap = ((heap_snapshot_state *)snapshot)->hold.heap;
    for (size_t i = 0; i < snapshot->kept - snapshot->kept_in_base; i++)
        if (snapshot->entry.chunks[i].id == chunk->id &&
            supervisor_recreate_spill_directory(heap->resource_id, &heap->directory) == RLSHM_OK)
            chunk_replace(from, &heap->directory, chunk->id);
}

static void linked(snapshot *snapshot) {
    hold_release_files(&((heap_snapshot_state *)snapshot)->hold);
}

static void release(snapshot *snapshot) {
    heap_snapshot_state *state = (heap_snapshot_state *)snapshot;
    hold_release(&state->hold);
    free(state->sources);
    free(state->saved);
    free(state->index);
}

static void copy_entry(void *context, entry *live) {
    heap_snapshot_state *state = context;
    memcpy(state->index + state->index_bytes, live, live->size);
    state->index_bytes += live->size;
}

static void add_chunk(heap_snapshot_state *state, chunk chunk) {
    state->snapshot.entry.chunks[state->snapshot.entry.head.chunk_count++] = chunk;
}

/* Lists the chunks in this order: spilled slabs, slabs that the base checkpoint has, and slabs to write. */
static rlshm_result plan_slabs(heap_snapshot_state *state, heap *heap, const manifest_entry *base) {
    for (slab *each = heap->slabs; each; each = each->next)
        if (each->objects && !each->segment) {
            TRY(hold_slab(&state->hold, each));
            add_chunk(state, slab_chunk(each->id, each->used));
        }
    for (size_t i = 0; base && i < base->head.chunk_count; i++) {
        slab *saved = slab_find(heap, base->chunks[i].id);
        if (saved && saved->objects && saved->hold_number != state->hold.number) {
            TRY(hold_slab(&state->hold, saved));
            add_chunk(state, base->chunks[i]);
            state->saved[state->snapshot.kept_in_base++] =
                (source){.data = saved->segment->segment.base, .bytes = saved->used, .slab_id = saved->id};
        }
    }
    state->snapshot.kept = state->snapshot.entry.head.chunk_count;
    for (slab *each = heap->slabs; each; each = each->next)
        if (each->objects && each->segment && each->hold_number != state->hold.number) {
            TRY(hold_slab(&state->hold, each));
            slab_freeze(heap, each);
            add_chunk(state, slab_chunk(each->id, each->used));
            state->sources[state->count++] =
                (source){.data = each->segment->segment.base, .bytes = each->used};
        }
    return RLSHM_OK;
}

rlshm_result heap_snapshot(server_resource *resource, const manifest_entry *base, snapshot **out) {
    heap *heap;
    size_t slabs = 0;
    TRY(heap_of(resource, &heap));
    if (!heap->entries)
        return RLSHM_OK;
    for (const slab *each = heap->slabs; each; each = each->next)
        slabs++;
    heap_snapshot_state *state = calloc(1, sizeof *state);
    if (!state)
        return fail_memory();
    *out = &state->snapshot;
    state->snapshot = (snapshot){.kept_directory = &heap->directory,
                                 .after_linking = linked,
                                 .copy = copy_records,
                                 .refill = refill,
                                 .after_repair = repaired,
                                 .release = release};
    manifest_entry *entry = &state->snapshot.entry;
    hold_begin(heap, &state->hold);
    TRY(snapshot_copy_spec(&state->snapshot, resource));
    if (heap->journal)
        journal_describe_cut(heap->journal, &entry->head);
    state->saved = calloc(slabs + 1, sizeof *state->saved);
    entry->chunks = calloc(slabs + 1, sizeof *entry->chunks);
    state->sources = calloc(slabs + 1, sizeof *state->sources);
    state->index = malloc(heap->entry_bytes);
    if (!state->saved || !entry->chunks || !state->sources || !state->index)
        return fail_memory();
    TRY(plan_slabs(state, heap, base));
    index_each(heap, copy_entry, state);
    entry->head.values[VALUE_INDEX_BYTES] = state->index_bytes;
    add_chunk(state, index_chunk(state->index_bytes));
    state->sources[state->count++] = (source){.data = state->index, .bytes = state->index_bytes};
    return RLSHM_OK;
}

chunk index_chunk(uint64_t bytes) {
    chunk made = slab_chunk(random_entropy(), bytes);
    made.first = INDEX_RECORDS;
    return made;
}

static rlshm_result store_records(image *image, uint64_t first, uint64_t count, const char *records) {
    segment *page = &image->parts[SLOT_INDEX].segment;
    for (uint64_t i = 0; first >= INDEX_RECORDS && i < count; i++) {
        uint64_t offset = sizeof(segment_header) + (first + i - INDEX_RECORDS) * SLAB_PAYLOAD;
        TRY(segment_fill(page, offset, SLAB_PAYLOAD));
        memcpy(page->base + offset, records + i * SLAB_RECORD_BYTES + CHECKSUM_BYTES, SLAB_PAYLOAD);
    }
    return RLSHM_OK;
}

rlshm_result heap_load(const manifest_entry *entry, image **out) {
    uint64_t bytes = entry->head.values[VALUE_INDEX_BYTES], count = entry->head.chunk_count;
    image *made = calloc(1, sizeof *made);
    *out = made;
    if (!made)
        return fail_memory();
    bool fits =
        count > 0 && bytes < MAX_CHUNK_BYTES && entry->chunks[count - 1].count == slab_chunk(0, bytes).count;
    for (uint64_t i = 0; fits && i < count; i++)
        fits = entry->chunks[i].record_bytes == SLAB_RECORD_BYTES &&
               entry->chunks[i].first == (i + 1 == count ? INDEX_RECORDS : 0);
    if (!fits)
        return fail(RLSHM_E_CORRUPT, "its chunks do not fit its index");
    made->kept = count - 1;
    made->store = store_records;
    made->mend = heap_mend;
    made->parts[SLOT_INDEX].spec =
        (segment_spec){.bytes = sizeof(segment_header) + round_up(bytes + MAX_ENTRY_BYTES, SLAB_PAYLOAD),
                       .backing = BACKING_MEMORY,
                       .is_private = true};
    made->parts[SLOT_INDEX].attributes[ATTRIBUTE_USED] = bytes;
    return RLSHM_OK;
}
