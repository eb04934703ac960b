/* A resource's records may refer to records of its part. This finds those that are of no use after a salvage
 * of the part, and marks them as lost too. */
#include <fcntl.h>

#include "disk/chunk_reader.h"
#include "disk/chunk_repair.h"
#include "supervisor/salvage.h"

struct salvaged_part {
    const manifest_entry *entry;
    const directory *directory;
    const damage_list *damage;
    const chunk *open; /* the chunk of `fd`, or NULL */
    int fd;
};

bool salvaged_part_has_lost(const salvaged_part *part, uint64_t first, uint64_t last) {
    const lost_records *runs = part->damage->runs;
    size_t low = 0, high = part->damage->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (runs[middle].first + runs[middle].count <= first)
            low = middle + 1;
        else
            high = middle;
    }
    return low < part->damage->count && runs[low].first <= last;
}

static bool chunk_has(const chunk *chunk, uint64_t number) {
    return chunk && number - chunk->first < chunk->count;
}

bool salvaged_part_read(salvaged_part *part, uint64_t number, char *record, size_t record_bytes) {
    const manifest_entry *entry = part->entry;
    for (size_t i = 0; !chunk_has(part->open, number) && i < entry->head.chunk_count; i++)
        if (chunk_has(&entry->chunks[i], number)) {
            close_at(&part->fd);
            part->open = &entry->chunks[i];
            part->fd = openat(part->directory->fd, CHUNK_NAME(part->open->id), O_RDONLY | O_CLOEXEC);
        }
    if (!chunk_has(part->open, number) || part->open->record_bytes != record_bytes)
        return false;
    off_t offset = (off_t)((number - part->open->first) * record_bytes);
    return pread(part->fd, record, record_bytes, offset) == (ssize_t)record_bytes &&
           record_check(part->open, number, record) == RECORD_WHOLE;
}

static void salvaged_part_deinit(salvaged_part *part) {
    close_at(&part->fd);
}

typedef struct {
    image *image;
    salvaged_part *part;
    damage_list *damage;
    bool is_found; /* the chunk has a record to give up */
} search;

static rlshm_result find_spoiled(void *context, const span *span, const char *records) {
    search *self = context;
    for (uint64_t i = 0; i < span->count && !self->is_found; i++)
        self->is_found = self->image->needs_lost(self->image, self->part, span->first + i,
                                                 records + i * span->chunk.record_bytes);
    return RLSHM_OK;
}

static bool give_up_if_spoiled(void *context, const chunk *chunk, uint64_t number, const char *record) {
    search *self = context;
    if (!self->image->needs_lost(self->image, self->part, number, record))
        return false;
    damage_list_add(self->damage, chunk, number);
    return true;
}

static int compare_runs(const void *a, const void *b) {
    return COMPARE(((const lost_records *)a)->first, ((const lost_records *)b)->first);
}

static void reader_free_at(chunk_reader **reader) {
    chunk_reader_free(*reader);
}

rlshm_result salvage_dependents(const manifest_entry *entry, image *image, const manifest_entry *part_entry,
                                damage_list *part_damage, const directory *in, damage_list *out) {
    AUTO(salvaged_part_deinit)
    salvaged_part part = {.entry = part_entry, .directory = in, .damage = part_damage, .fd = -1};
    qsort(part_damage->runs, part_damage->count, sizeof *part_damage->runs, compare_runs);
    for (const chunk *each = entry->chunks; each < entry->chunks + entry->head.chunk_count; each++) {
        search self = {.image = image, .part = &part, .damage = out};
        chunk_read how = {.directory = in, .take = find_spoiled, .context = &self};
        AUTO(reader_free_at) chunk_reader *reader = NULL;
        TRY(chunk_reader_new(2, MIB, each->record_bytes, &reader));
        chunk_reader_add(reader, &how, (span){.chunk = *each, .first = each->first, .count = each->count});
        TRY(chunk_reader_finish(reader, &how));
        if (!self.is_found)
            continue;
        if (!out->count)
            memcpy(out->cause, part_damage->cause, sizeof out->cause);
        TRY(chunk_rewrite(in, in, each, &(chunk_repair){.gives_up = give_up_if_spoiled, .context = &self}));
    }
    return out->is_out_of_memory ? fail_memory() : RLSHM_OK;
}
