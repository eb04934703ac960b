#include "disk/manifest.h"

#include "base/error.h"

#define MAGIC "rlshmCKP"
#define MAX_MANIFEST_BYTES (4 * GIB)

static uint64_t checksum_of_head(const manifest_head *head) {
    size_t from = offsetof(manifest_head, body_checksum);
    return checksum((const char *)head + from, sizeof *head - from, head->automatic);
}

static size_t entry_bytes(const entry_head *head) {
    return sizeof *head + round_up(head->spec_bytes, 8) + head->chunk_count * sizeof(chunk);
}

rlshm_result manifest_write(const directory *checkpoint, manifest *manifest) {
    manifest_head *head = &manifest->head;
    memcpy(head->magic, MAGIC, sizeof head->magic);
    head->format = FORMAT_VERSION;
    head->body_bytes = head->data_bytes = 0;
    for (size_t i = 0; i < head->entry_count; i++)
        head->body_bytes += entry_bytes(&manifest->entries[i].head);
    AUTO_FREE char *file = calloc(1, sizeof *head + head->body_bytes);
    if (!file)
        return fail_memory();
    char *at = file + sizeof *head;
    for (const manifest_entry *entry = manifest->entries; entry < manifest->entries + head->entry_count;
         entry++) {
        at = mempcpy(at, &entry->head, sizeof entry->head);
        if (entry->head.spec_bytes)
            memcpy(at, entry->spec, entry->head.spec_bytes);
        at += round_up(entry->head.spec_bytes, 8);
        for (size_t i = 0; i < entry->head.chunk_count; i++) {
            at = mempcpy(at, &entry->chunks[i], sizeof(chunk));
            head->data_bytes += chunk_file_bytes(&entry->chunks[i]);
        }
    }
    head->body_checksum = checksum(file + sizeof *head, head->body_bytes, 0);
    head->head_checksum = checksum_of_head(head);
    memcpy(file, head, sizeof *head);
    return file_write(checkpoint, MANIFEST_NAME, file, sizeof *head + head->body_bytes);
}

/* The format is checked before the checksum, which a later format may compute differently. */
static rlshm_result parse_head(const directory *checkpoint, const char *file, size_t size,
                               manifest_head *out) {
    *out = (manifest_head){0};
    memcpy(out, file, MIN(size, sizeof *out));
    if (size >= offsetof(manifest_head, automatic) && memcmp(out->magic, MAGIC, sizeof out->magic) != 0)
        return fail_damaged(checkpoint, MANIFEST_NAME, "it does not start with " MAGIC);
    if (out->format > FORMAT_VERSION)
        return fail(RLSHM_E_CORRUPT,
                    "%s/" MANIFEST_NAME " has format %u, which is newer than this rlshm's %d: upgrade rlshm",
                    checkpoint->path, out->format, FORMAT_VERSION);
    if (size < sizeof *out)
        return fail_damaged(checkpoint, MANIFEST_NAME, "it is truncated");
    if (out->format == 0 || out->head_checksum != checksum_of_head(out) || out->job[RLSHM_MAX_NAME] ||
        out->name[RLSHM_MAX_NAME])
        return fail_damaged(checkpoint, MANIFEST_NAME, "the checksum of its head is wrong");
    return RLSHM_OK;
}

rlshm_result manifest_read_head(const directory *checkpoint, manifest_head *out) {
    AUTO_FREE char *file = NULL;
    size_t size;
    TRY(file_read(checkpoint, MANIFEST_NAME, sizeof *out, &file, &size));
    return parse_head(checkpoint, file, size, out);
}

static bool chunk_is_sane(const chunk *chunk) {
    return chunk->record_bytes > CHECKSUM_BYTES && chunk->record_bytes <= MAX_RECORD_BYTES &&
           chunk->count > 0 && chunk->count <= MAX_CHUNK_BYTES / chunk->record_bytes &&
           chunk->first <= INT64_MAX;
}

static bool parse_entries(manifest *manifest) {
    char *at = manifest->file + sizeof manifest->head, *end = at + manifest->head.body_bytes;
    for (manifest_entry *entry = manifest->entries; entry < manifest->entries + manifest->head.entry_count;
         entry++) {
        size_t left = (size_t)(end - at);
        if (left < sizeof entry->head)
            return false;
        memcpy(&entry->head, at, sizeof entry->head);
        if (entry->head.chunk_count > left || entry_bytes(&entry->head) > left ||
            entry->head.name[RLSHM_MAX_NAME])
            return false;
        entry->spec = at + sizeof entry->head;
        entry->chunks = (chunk *)(entry->spec + round_up(entry->head.spec_bytes, 8));
        at += entry_bytes(&entry->head);
        for (size_t i = 0; i < entry->head.chunk_count; i++)
            if (!chunk_is_sane(&entry->chunks[i]))
                return false;
    }
    return at == end;
}

rlshm_result manifest_read(const directory *checkpoint, manifest *out) {
    size_t size;
    TRY(file_read(checkpoint, MANIFEST_NAME, MAX_MANIFEST_BYTES, &out->file, &size));
    TRY(parse_head(checkpoint, out->file, size, &out->head));
    size -= sizeof out->head;
    if (size != out->head.body_bytes)
        return fail_damaged(checkpoint, MANIFEST_NAME, "it is %s",
                            size < out->head.body_bytes ? "truncated" : "too long");
    if (checksum(out->file + sizeof out->head, size, 0) != out->head.body_checksum)
        return fail_damaged(checkpoint, MANIFEST_NAME, "the checksum of its entries is wrong");
    out->entries = calloc(size / sizeof(entry_head) + 1, sizeof *out->entries);
    if (!out->entries)
        return fail_memory();
    if (out->head.entry_count > size / sizeof(entry_head) || !parse_entries(out))
        return fail_damaged(checkpoint, MANIFEST_NAME, "its entries are malformed");
    return RLSHM_OK;
}

void manifest_deinit(manifest *manifest) {
    free(TAKE(manifest->entries));
    free(TAKE(manifest->file));
}
