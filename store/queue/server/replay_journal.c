/* Replaying a queue's journal. The result is the manifest entry and the chunks that a checkpoint of the queue
 * would have, so the ordinary restore can load it. */
#include <search.h>

#include "base/random.h"
#include "disk/chunk_reader.h"
#include "disk/journal.h"
#include "store/queue/server/server.h"

#define SLAB_BYTES (16 * MIB)

/* An entry that the journal has set, and has not erased so far. */
typedef struct {
    const char *key;    /* in `entry` */
    uint64_t object_at; /* the offset of its object in the journal */
    _Alignas(16) char entry[];
} live_entry;

typedef struct {
    journal_reader *reader;
    void *live_entries;            /* a search tree */
    uint64_t index_bytes, indexed; /* the size of `index`, and how much of it is filled */
    char *index, *slab; /* the contents of the index's chunk, and of the slab that is being filled */
    uint64_t slab_id, slab_used;
    const char *source; /* of the chunk that is being written */
    uint64_t source_bytes;
    chunk_writer *writer;
    manifest_entry *made;
    rlshm_result result;
} journal_replay;

static void journal_replay_deinit(journal_replay *work) {
    tdestroy(work->live_entries, free);
    chunk_writer_free(work->writer);
    free(work->index);
    free(work->slab);
}

static int compare_live_entries(const void *a, const void *b) {
    return strcmp(((const live_entry *)a)->key, ((const live_entry *)b)->key);
}

/* Applies one record. `saved` is the object's location in the base checkpoint, or zeros. */
static rlshm_result apply(journal_replay *work, const journal_record *record, slab_ref saved) {
    size_t words = record->value_bytes / sizeof(uint64_t);
    if (strlen(record->key) > MAX_ENTRY_KEY || words > MAX_WORDS ||
        record->object_bytes >> SLAB_REF_SIZE_BITS)
        return fail_damaged(work->reader->directory, work->reader->file, "it has an entry that is too large");
    live_entry **found = tfind(&(live_entry){record->key}, &work->live_entries, compare_live_entries);
    AUTO_FREE live_entry *old = found ? *found : NULL;
    if (old) {
        tdelete(old, &work->live_entries, compare_live_entries);
        work->index_bytes -= ((entry *)old->entry)->size;
    }
    if (record->change != JOURNAL_SET)
        return RLSHM_OK;
    size_t size = entry_size(record->key, words);
    AUTO_FREE live_entry *fresh = calloc(1, sizeof *fresh + size);
    if (!fresh)
        return fail_memory();
    entry *made = (entry *)fresh->entry;
    bool keeps_object = old && !record->object_bytes;
    if (saved.slab_id)
        made->object = saved;
    else if (keeps_object)
        made->object = ((entry *)old->entry)->object;
    else /* copy_object_to_slab() gives it a slab */
        made->object = slab_ref_of(0, 0, record->object_bytes);
    made->size = (uint16_t)size;
    made->word_count = (uint8_t)words;
    made->is_live = true;
    memcpy(made->key, record->key, strlen(record->key));
    fresh->key = made->key;
    fresh->object_at = keeps_object ? old->object_at : record->object_at;
    memcpy((void *)entry_words(made), record->value, words * sizeof(uint64_t));
    if (!tsearch(fresh, &work->live_entries, compare_live_entries))
        return fail_memory();
    fresh = NULL;
    work->index_bytes += size;
    return RLSHM_OK;
}

static rlshm_result copy_records(void *context, uint64_t first, uint64_t count, char *records) {
    const journal_replay *work = context;
    records_fill(work->source, work->source_bytes, first % INDEX_RECORDS, count, records);
    return RLSHM_OK;
}

static rlshm_result list_chunk(manifest_entry *made, chunk wanted) {
    chunk *chunks = realloc(made->chunks, round_up(made->head.chunk_count + 1, 64) * sizeof *chunks);
    if (!chunks)
        return fail_memory();
    made->chunks = chunks;
    chunks[made->head.chunk_count++] = wanted;
    return RLSHM_OK;
}

static rlshm_result write_chunk(journal_replay *work, chunk wanted, const char *data, uint64_t bytes) {
    TRY(list_chunk(work->made, wanted));
    work->source = data;
    work->source_bytes = bytes;
    return chunk_writer_add(work->writer, &wanted, copy_records, work);
}

static rlshm_result end_slab(journal_replay *work) {
    AUTO_FREE char *slab = TAKE(work->slab);
    return slab ? write_chunk(work, slab_chunk(work->slab_id, work->slab_used), slab, work->slab_used)
                : RLSHM_OK;
}

static rlshm_result copy_object_to_slab(journal_replay *work, entry *made, uint64_t object_at) {
    uint64_t bytes = slab_ref_bytes(made->object), size = round_up(bytes, SLAB_START);
    if (!work->slab || work->slab_used + size > SLAB_BYTES) {
        TRY(end_slab(work));
        work->slab = calloc(1, MAX(SLAB_BYTES, SLAB_START + size));
        work->slab_id = random_entropy() | 1;
        work->slab_used = SLAB_START;
    }
    if (!work->slab)
        return fail_memory();
    made->object = slab_ref_of(work->slab_id, work->slab_used, bytes);
    work->slab_used += size;
    return journal_read_object(work->reader, object_at, bytes, work->slab + slab_ref_offset(made->object));
}

static void store_live_entry(const void *node, VISIT visit, void *context) {
    journal_replay *work = context;
    const live_entry *each = *(live_entry *const *)node;
    if ((visit != postorder && visit != leaf) || work->result != RLSHM_OK)
        return;
    entry *made = (entry *)(work->index + work->indexed);
    memcpy(made, each->entry, ((const entry *)each->entry)->size);
    work->indexed += made->size;
    if (slab_ref_bytes(made->object) && !made->object.slab_id)
        work->result = copy_object_to_slab(work, made, each->object_at);
}

static rlshm_result copy_index(void *entries, const span *span, const char *records) {
    for (uint64_t i = 0; i < span->count; i++)
        memcpy((char *)entries + (span->first - INDEX_RECORDS + i) * SLAB_PAYLOAD,
               records + i * SLAB_RECORD_BYTES + CHECKSUM_BYTES, SLAB_PAYLOAD);
    return RLSHM_OK;
}

/* Starts from a checkpoint's entries. Their objects stay in the checkpoint's slabs, which are linked `into`
 * the new directory. */
static rlshm_result start_from(journal_replay *work, const manifest_entry *base, const directory *from,
                               const directory *into) {
    AUTO_FREE image *planned = NULL;
    TRY(heap_load(base, &planned));
    const chunk *index = &base->chunks[planned->kept];
    AUTO_FREE char *entries = calloc(index->count + 1, SLAB_PAYLOAD);
    if (!entries)
        return fail_memory();
    chunk_read whole = {.directory = from, .take = copy_index, .context = entries, .refuses_lost = true};
    _Atomic uint64_t progress = 0;
    TRY(chunks_read(&whole, index, 1, &progress));
    for (uint64_t at = 0, used = base->head.values[VALUE_INDEX_BYTES]; at < used;) {
        entry *each = (entry *)(entries + at);
        if (!entry_is_well_formed(each, used - at))
            break;
        journal_record record = {.change = JOURNAL_SET,
                                 .key = each->key,
                                 .value = (const void *)entry_words(each),
                                 .value_bytes = each->word_count * sizeof(uint64_t)};
        TRY(each->is_live ? apply(work, &record, each->object) : RLSHM_OK);
        at += each->size;
    }
    for (const chunk *slab = base->chunks; slab < index; slab++) {
        TRY(chunk_link(from, into, slab->id));
        TRY(list_chunk(work->made, *slab));
    }
    return RLSHM_OK;
}

rlshm_result queue_replay_journal(journal_reader *reader, const manifest_entry *base,
                                  const directory *base_directory, const directory *into,
                                  manifest_entry *out) {
    AUTO(journal_replay_deinit) journal_replay work = {.reader = reader, .made = out};
    const journal_length *start = &reader->start;
    journal_record record;
    out->head = (entry_head){
        .kind = KIND_QUEUE, .spec_bytes = (uint32_t)start->spec_bytes, .lineage = random_entropy()};
    memcpy(out->head.name, start->name, sizeof out->head.name);
    out->spec = malloc(start->spec_bytes + 1);
    if (!out->spec)
        return fail_memory();
    memcpy(out->spec, start->spec, start->spec_bytes);
    if (base)
        TRY(start_from(&work, base, base_directory, into));
    for (;;) {
        TRY(journal_next(reader, &record));
        if (!record.change)
            break;
        TRY(apply(&work, &record, (slab_ref){0}));
    }

    work.index = calloc(1, work.index_bytes + sizeof(entry));
    if (!work.index)
        return fail_memory();
    TRY(chunk_writer_new(into, MIB, SLAB_RECORD_BYTES, &work.writer));
    twalk_r(work.live_entries, store_live_entry, &work);
    TRY(work.result);
    TRY(end_slab(&work));
    if (!work.index_bytes) /* a salvage may have found nothing, and a chunk is never empty */
        work.index_bytes = sizeof(entry);
    out->head.values[VALUE_INDEX_BYTES] = work.index_bytes;
    TRY(write_chunk(&work, index_chunk(work.index_bytes), work.index, work.index_bytes));
    return chunk_writer_sync(work.writer);
}
