/* A heap in a checkpoint: a chunk for each slab, and last one with the index. It is loaded with every slab
 * still on disk, so it may be larger than the memory. */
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
    hold hold;
    source *sources; /* for each chunk that is to be written */
    source *saved;   /* for each that is kept from the base checkpoint */
    size_t count, begun;
    char *index;
    uint64_t index_bytes;
} heap_at_cut;

static rlshm_result copy_records(void *context, uint64_t first, uint64_t count, char *records) {
    heap_at_cut *cut = context;
    first %= INDEX_RECORDS;
    cut->begun += first == 0;
    fault_point("checkpoint.copying");
    records_fill(cut->sources[cut->begun - 1].data, cut->sources[cut->begun - 1].bytes, first, count,
                 records);
    return RLSHM_OK;
}

static bool refill(void *context, const chunk *chunk, uint64_t number, char *record) {
    const heap_at_cut *cut = context;
    for (const source *each = cut->saved; each < cut->saved + cut->snapshot.kept_in_base; each++)
        if (each->slab_id == chunk->id && number * SLAB_PAYLOAD < each->bytes) {
            records_fill(each->data, each->bytes, number, 1, record);
            return true;
        }
    return false;
}

/* A spilled slab gets the repaired file too, or the next checkpoint would share the damaged one again. */
static void repaired(snapshot *snapshot, const chunk *chunk, const directory *from) {
    heap *heap = ((heap_at_cut *)snapshot)->hold.heap;
    for (size_t i = 0; i < snapshot->kept - snapshot->kept_in_base; i++)
        if (snapshot->entry.chunks[i].id == chunk->id &&
            supervisor_revive_spill_directory(heap->resource_id, &heap->directory) == RLSHM_OK)
            chunk_replace(from, &heap->directory, chunk->id);
}

static void linked(snapshot *snapshot) {
    hold_release_files(&((heap_at_cut *)snapshot)->hold);
}

static void release(snapshot *snapshot) {
    heap_at_cut *cut = (heap_at_cut *)snapshot;
    hold_release(&cut->hold);
    free(cut->sources);
    free(cut->saved);
    free(cut->index);
}

static void copy_entry(void *context, entry *live) {
    heap_at_cut *cut = context;
    memcpy(cut->index + cut->index_bytes, live, live->size);
    cut->index_bytes += live->size;
}

static void add_chunk(heap_at_cut *cut, chunk chunk) {
    cut->snapshot.entry.chunks[cut->snapshot.entry.head.chunk_count++] = chunk;
}

static rlshm_result plan_slabs(heap_at_cut *cut, heap *heap, const manifest_entry *base) {
    for (slab *each = heap->slabs; each; each = each->next)
        if (each->objects && !each->segment) {
            TRY(hold_slab(&cut->hold, each));
            add_chunk(cut, slab_chunk(each->id, each->used));
        }
    for (size_t i = 0; base && i < base->head.chunk_count; i++) {
        slab *saved = slab_find(heap, base->chunks[i].id);
        if (saved && saved->objects && saved->hold_number != cut->hold.number) {
            TRY(hold_slab(&cut->hold, saved));
            add_chunk(cut, base->chunks[i]);
            cut->saved[cut->snapshot.kept_in_base++] =
                (source){saved->segment->segment.base, saved->used, saved->id};
        }
    }
    cut->snapshot.kept = cut->snapshot.entry.head.chunk_count;
    for (slab *each = heap->slabs; each; each = each->next)
        if (each->objects && each->segment && each->hold_number != cut->hold.number) {
            TRY(hold_slab(&cut->hold, each));
            slab_freeze(heap, each);
            add_chunk(cut, slab_chunk(each->id, each->used));
            cut->sources[cut->count++] = (source){each->segment->segment.base, each->used};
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
    heap_at_cut *cut = calloc(1, sizeof *cut);
    if (!cut)
        return fail_memory();
    *out = &cut->snapshot;
    cut->snapshot = (snapshot){.kept_in = &heap->directory,
                               .linked = linked,
                               .copy = copy_records,
                               .refill = refill,
                               .repaired = repaired,
                               .release = release};
    manifest_entry *entry = &cut->snapshot.entry;
    hold_begin(heap, &cut->hold);
    TRY(snapshot_copy_spec(&cut->snapshot, resource));
    if (heap->journal)
        journal_describe_cut(heap->journal, &entry->head);
    cut->saved = calloc(slabs + 1, sizeof *cut->saved);
    entry->chunks = calloc(slabs + 1, sizeof *entry->chunks);
    cut->sources = calloc(slabs + 1, sizeof *cut->sources);
    cut->index = malloc(heap->entry_bytes);
    if (!cut->saved || !entry->chunks || !cut->sources || !cut->index)
        return fail_memory();
    TRY(plan_slabs(cut, heap, base));
    index_each(heap, copy_entry, cut);
    entry->head.values[VALUE_INDEX_BYTES] = cut->index_bytes;
    add_chunk(cut, index_chunk(cut->index_bytes));
    cut->sources[cut->count++] = (source){cut->index, cut->index_bytes};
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
    image *made = *out = calloc(1, sizeof *made);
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
        (segment_spec){sizeof(segment_header) + round_up(bytes + MAX_ENTRY_BYTES, SLAB_PAYLOAD),
                       BACKING_MEMORY, .is_private = true};
    made->parts[SLOT_INDEX].attributes[ATTRIBUTE_USED] = bytes;
    return RLSHM_OK;
}
