/* A heap's index. Entries are appended to pages, which are segments. A removed entry's space is reused for
 * the next entry of the same size. */
#include <search.h>

#include "store/heap/server/heap.h"

#define FIRST_PAGE_BYTES (16 * KIB)
#define MAX_PAGE_BYTES (32 * MIB)
#define PAGE_START sizeof(segment_header)
static_assert(MAX_ENTRY_BYTES >= offsetof(entry, key) + MAX_ENTRY_KEY + 1 + MAX_WORDS * sizeof(uint64_t), "");

static int compare_keys(const void *a, const void *b) {
    return strcmp(a, b);
}

static entry *entry_of(const char *key) {
    return key ? (entry *)(key - offsetof(entry, key)) : NULL;
}

entry *index_find(const heap *heap, const char *key) {
    const char **found = tfind(key, &heap->keys, compare_keys);
    return entry_of(found ? *found : NULL);
}

typedef struct {
    const char *key, *best;
    bool or_equal;
} search;

/* A comparison for tfind() that never matches. The last key at which the search went left is the
 * successor. */
static int compare_for_successor(const void *context, const void *key) {
    search *looking = (search *)context;
    if (strcmp(looking->key, key) >= (int)looking->or_equal)
        return 1;
    looking->best = key;
    return -1;
}

entry *index_after(const heap *heap, const char *key, bool or_equal) {
    search looking = {.key = key, .or_equal = or_equal};
    tfind(&looking, &heap->keys, compare_for_successor);
    return entry_of(looking.best);
}

/* Puts an entry on the free list of its size. A vacant entry keeps the list's link in `object`. */
static void add_vacancy(heap *heap, entry *vacant) {
    entry **first = &heap->vacant[vacant->size / 16];
    memcpy(&vacant->object, (void *)first, sizeof(void *));
    *first = vacant;
}

bool entry_is_well_formed(const entry *found, uint64_t room) {
    if (room < sizeof *found || found->size % 16 || found->size < sizeof *found ||
        found->size > MIN(room, MAX_ENTRY_BYTES))
        return false;
    size_t key_room = found->size - offsetof(entry, key), word_bytes = found->word_count * sizeof(uint64_t);
    uint8_t is_live = *(const uint8_t *)&found->is_live;
    return is_live == 0 || (is_live == 1 && found->word_count <= MAX_WORDS && word_bytes < key_room &&
                            memchr(found->key, 0, MIN(key_room - word_bytes, MAX_ENTRY_KEY + 1)));
}

/* Adds an entry to the search tree and to the counts. */
static rlshm_result register_entry(heap *heap, entry *live) {
    slab *slab;
    if (live->object.slab_id)
        TRY(slab_find_or_add(heap, live->object.slab_id, &slab));
    if (!tsearch(live->key, &heap->keys, compare_keys))
        return fail_memory();
    heap->entries++;
    heap->entry_bytes += live->size;
    slab_count(heap, live->object, true);
    return RLSHM_OK;
}

rlshm_result index_rebuild(heap *heap) {
    for (server_segment *page = heap->resource->segments; page; page = page->next) {
        if (page->record->slot != SLOT_INDEX)
            continue;
        uint64_t used = page->record->attributes[ATTRIBUTE_USED], at = 0;
        while (at < used) {
            entry *each = (entry *)(page->segment.base + PAGE_START + at);
            if (!entry_is_well_formed(each, used - at))
                break;
            each->is_live = each->is_live && !index_find(heap, each->key);
            if (each->is_live)
                TRY(register_entry(heap, each));
            else
                add_vacancy(heap, each);
            at += each->size;
        }
        page->record->attributes[ATTRIBUTE_USED] = at;
    }
    return RLSHM_OK;
}

index_position index_each_from(index_position from, size_t limit, void (*visit)(void *context, entry *entry),
                               void *context) {
    for (; from.page; from = (index_position){.page = from.page->next})
        while (from.page->record->slot == SLOT_INDEX &&
               from.at < from.page->record->attributes[ATTRIBUTE_USED]) {
            if (limit-- == 0)
                return from;
            entry *each = (entry *)(from.page->segment.base + PAGE_START + from.at);
            from.at += each->size;
            if (each->is_live)
                visit(context, each);
        }
    return from;
}

void index_each(heap *heap, void (*visit)(void *context, entry *entry), void *context) {
    index_each_from((index_position){.page = heap->resource->segments}, SIZE_MAX, visit, context);
}

static void free_nothing(void *key) {
    (void)key;
}

void index_close(heap *heap) {
    tdestroy(TAKE(heap->keys), free_nothing);
}

void index_tidy(heap *heap) {
    lookup_tidy(heap);
    if (heap->entries)
        return;
    evacuation_stop(heap);
    for (server_segment *each = heap->resource->segments, *next; each; each = next) {
        next = each->next;
        if (each->record->slot == SLOT_INDEX)
            resource_retire_segment(heap->resource, each);
    }
    heap->page = NULL;
    memset((void *)heap->vacant, 0, sizeof heap->vacant);
}

static bool has_room(const server_segment *page, uint64_t bytes) {
    return page->record->slot == SLOT_INDEX &&
           PAGE_START + page->record->attributes[ATTRIBUTE_USED] + bytes <= page->segment.bytes;
}

rlshm_result index_prepare(heap *heap, const client_info *client) {
    return index_prepare_bytes(heap, client, (size_t)3 * MAX_ENTRY_BYTES);
}

rlshm_result index_prepare_bytes(heap *heap, const client_info *client, uint64_t bytes) {
    if (heap->page && has_room(heap->page, bytes))
        return RLSHM_OK;
    for (heap->page = heap->resource->segments; heap->page; heap->page = heap->page->next)
        if (has_room(heap->page, bytes))
            return RLSHM_OK;
    uint64_t usual = CLAMP(heap->entry_bytes / 4, FIRST_PAGE_BYTES, MAX_PAGE_BYTES);
    /* A page is left once a batch does not fit, so a new one has room for several. */
    segment_spec spec = {.bytes = MAX(usual, PAGE_START + MAX(bytes, MIN(4 * bytes, MAX_PAGE_BYTES))),
                         .backing = BACKING_MEMORY,
                         .is_private = true};
    const char *advice =
        "keys stay in memory, so delete some objects, or start the supervisor with more --memory";
    rlshm_result result = resource_grow(heap->resource, client, SLOT_INDEX, &spec, advice);
    if (result == RLSHM_E_NO_SPACE) { /* Deletes leave vacant entries, so a small page will last. */
        uint64_t least = round_up(MAX(PAGE_START + bytes, FIRST_PAGE_BYTES), 4 * KIB);
        TRY(slabs_compact(heap, least));
        spec.bytes = CLAMP(supervisor_free_memory() / 2, least, spec.bytes);
        spec.is_exact = true;
        result = resource_grow(heap->resource, client, SLOT_INDEX, &spec, advice);
    }
    TRY(result);
    heap->page = heap->resource->segments; /* a new segment is first in the list */
    return RLSHM_OK;
}

static void tell_journal(heap *heap, const entry *changed, bool with_object) {
    if (heap->journal)
        journal_add_change(heap->journal, changed, with_object);
}

rlshm_result index_add(heap *heap, const char *key, const uint64_t *words, size_t count, slab_ref object,
                       entry **out) {
    ASSERT(count <= MAX_WORDS);
    size_t size = entry_size(key, count);
    entry *made = heap->vacant[size / 16];
    if (made) {
        memcpy((void *)&heap->vacant[size / 16], &made->object, sizeof(void *));
    } else {
        _Atomic uint64_t *used = &heap->page->record->attributes[ATTRIBUTE_USED];
        made = (entry *)(heap->page->segment.base + PAGE_START + *used);
        made->size = (uint16_t)size;
        atomic_fetch_add(used, size);
    }
    made->object = object;
    made->word_count = (uint8_t)count;
    strncpy(made->key, key, size - offsetof(entry, key));
    for (size_t i = 0; i < count; i++)
        entry_words(made)[i] = words[i];
    rlshm_result result = register_entry(heap, made);
    if (result != RLSHM_OK) {
        add_vacancy(heap, made);
        return result;
    }
    fault_point("index.adding");
    atomic_store(&made->is_live, true);
    fault_point("index.added");
    lookup_set(heap, made);
    tell_journal(heap, made, true);
    *out = made;
    return RLSHM_OK;
}

void index_remove(heap *heap, entry *gone) {
    atomic_store(&gone->is_live, false);
    fault_point("index.removed");
    lookup_remove(heap, gone->key);
    tell_journal(heap, gone, false);
    tdelete(gone->key, &heap->keys, compare_keys);
    heap->entries--;
    heap->entry_bytes -= gone->size;
    slab_count(heap, gone->object, false);
    add_vacancy(heap, gone);
}

void index_set_word(heap *heap, entry *changed, size_t word, uint64_t value) {
    atomic_store(&entry_words(changed)[word], value);
    fault_point("index.changed");
    tell_journal(heap, changed, false);
}

void index_set_object(heap *heap, entry *changed, slab_ref object) {
    slab_ref before = changed->object;
    __sync_bool_compare_and_swap(&changed->object.whole, before.whole, object.whole); /* as one store */
    fault_point("index.pointed");
    lookup_set(heap, changed);
    slab_count(heap, object, true);
    slab_count(heap, before, false);
}
