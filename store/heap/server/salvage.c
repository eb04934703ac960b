/* Repairing a heap's index in a salvage, before the heap is built from it. */
#include "store/heap/server/heap.h"

#define MOST_KEYS_LISTED 100

static char *entries_of(image *image) {
    return image->parts[SLOT_INDEX].segment.base + sizeof(segment_header);
}

/* True if any of this range is in a lost record. The range is in a slab or, if `slab_id` is 0, in the
 * index. */
static bool is_lost(const lost_records *lost, size_t count, uint64_t slab_id, uint64_t offset,
                    uint64_t bytes) {
    uint64_t first = (slab_id ? 0 : INDEX_RECORDS) + offset / SLAB_PAYLOAD,
             last = (slab_id ? 0 : INDEX_RECORDS) + (offset + bytes - 1) / SLAB_PAYLOAD;
    for (const lost_records *run = lost; run < lost + count; run++)
        if ((!slab_id || run->chunk_id == slab_id) && run->first <= last && first < run->first + run->count)
            return true;
    return false;
}

/* Recognizes the next entry after a hole: an entry's size must be the one that its key and words imply. */
static bool is_entry(const entry *found, uint64_t room) {
    return entry_is_well_formed(found, room) && found->is_live && found->key[0] &&
           found->size == entry_size(found->key, found->word_count);
}

static void list_key(json_t *keys, const char *key) {
    char safe[4 * MAX_ENTRY_KEY];
    if (json_array_size(keys) < MOST_KEYS_LISTED)
        json_array_append_new(keys, json_string(rlshm_escape(key, safe, sizeof safe)));
}

void heap_mend(image *image, const lost_records *lost, size_t count, json_t *loss) {
    char *entries = entries_of(image);
    uint64_t *used = &image->parts[SLOT_INDEX].attributes[ATTRIBUTE_USED], kept = 0;
    json_int_t dropped = 0;
    for (uint64_t at = 0, size; at < *used; at += size) {
        const entry *each = (entry *)(entries + at);
        bool is_whole = is_entry(each, *used - at) && !is_lost(lost, count, 0, at, each->size);
        size = is_whole ? each->size : _Alignof(entry);
        if (is_whole && each->object.slab_id &&
            is_lost(lost, count, each->object.slab_id, slab_ref_offset(each->object),
                    slab_ref_bytes(each->object))) {
            list_key(json_object_get(loss, "keys"), each->key);
            dropped++;
        } else if (is_whole) {
            memmove(entries + kept, each, size);
            kept += size;
        }
    }
    bool knows_all = !*used || !is_lost(lost, count, 0, 0, *used);
    memset(entries + kept, 0, *used - kept);
    *used = kept;
    json_object_set_new(loss, "lost", json_string("objects"));
    json_object_set_new(loss, "count", knows_all ? json_integer(dropped) : json_null());
}

void heap_mend_entry(image *image, const char *key, const uint64_t *words, size_t count) {
    char *entries = entries_of(image);
    uint64_t *used = &image->parts[SLOT_INDEX].attributes[ATTRIBUTE_USED];
    for (uint64_t at = 0; at < *used; at += ((entry *)(entries + at))->size)
        if (strcmp(((entry *)(entries + at))->key, key) == 0)
            return;
    entry *made = (entry *)(entries + *used);
    memset(made, 0, entry_size(key, count));
    made->size = (uint16_t)entry_size(key, count);
    made->word_count = (uint8_t)count;
    made->is_live = true;
    memcpy(made->key, key, strlen(key) + 1);
    memcpy((void *)entry_words(made), words, count * sizeof *words);
    *used += made->size;
}
