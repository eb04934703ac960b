/* Fetches the blocks of many packed values (packed.h) from a ring that spills, in a few rounds of reads.
 *
 * Only a value's first block tells its size and its key, and only each block tells the next. But blocks
 * nearly always have consecutive ids, so each round guesses all the rest of a value. */
#include "replay/fetch.h"
#include "replay/fields/packed.h"

typedef struct {
    wanted_row *rows;
    size_t count, room;
} wish_list;

static void wish_list_deinit(wish_list *list) {
    free(list->rows);
}

const cached_block *block_cache_find(const block_cache *cache, uint64_t id) {
    return cache->count
               ? bsearch(&id, cache->blocks, cache->count, sizeof *cache->blocks, compare_leading_uint64)
               : NULL;
}

static rlshm_result wish_for(const block_cache *cache, uint64_t last, uint64_t count, wish_list *list) {
    for (uint64_t id = last - MIN(count - 1, last); id <= last; id++) {
        if (block_cache_find(cache, id))
            continue;
        if (list->count == list->room) {
            wanted_row *larger = realloc(list->rows, (list->room = 2 * list->room + 64) * sizeof *larger);
            if (!larger)
                return fail_memory();
            list->rows = larger;
        }
        list->rows[list->count++] = (wanted_row){.id = id};
    }
    return RLSHM_OK;
}

/* Lists what the cache lacks of a value. Damage only ends the walk: the decoder reports it. */
static rlshm_result wish_for_value(const block_cache *cache, uint64_t reference, bool may_have_key,
                                   wish_list *list) {
    uint64_t id = reference_id(reference);
    for (uint64_t i = 0, count = 1; i < count; i++) {
        const cached_block *block = block_cache_find(cache, id);
        if (!block)
            return wish_for(cache, id, count - i, list);
        if (!block->is_stored)
            return RLSHM_OK;
        if (i == 0) {
            const packed_head *head = (const packed_head *)block->bytes;
            count = packed_blocks(MIN(head->stored_bytes, RLSHM_MAX_VALUE_BYTES));
            if (may_have_key && head->key)
                TRY(wish_for_value(cache, head->key - 1, false, list));
        }
        if (block->next >= id)
            return RLSHM_OK;
        id = block->next;
    }
    return RLSHM_OK;
}

static rlshm_result fetch_wishes(rlshm_table *frames, const window *blocks, wish_list *list,
                                 block_cache *cache) {
    size_t count = 0;
    qsort(list->rows, list->count, sizeof *list->rows, compare_leading_uint64);
    for (size_t i = 0; i < list->count; i++)
        if (count == 0 || list->rows[count - 1].id != list->rows[i].id) {
            list->rows[count] = (wanted_row){.id = list->rows[i].id, .output_index = count};
            count++;
        }
    AUTO_FREE char *bytes = malloc(count * PACKED_BLOCK_BYTES);
    cached_block *larger = bytes ? realloc(cache->blocks, (cache->count + count) * sizeof *larger) : NULL;
    if (!larger)
        return fail_memory();
    cache->blocks = larger;
    TRY(spill_fetch(frames, blocks, list->rows, count, &bytes));
    for (const wanted_row *row = list->rows; row < list->rows + count; row++) {
        cached_block *block = &cache->blocks[cache->count++];
        *block = (cached_block){.id = row->id, .next = row->previous_id, .is_stored = row->stored};
        if (row->stored)
            memcpy(block->bytes, bytes + row->output_index * PACKED_BLOCK_BYTES, PACKED_BLOCK_BYTES);
    }
    qsort(cache->blocks, cache->count, sizeof *cache->blocks, compare_leading_uint64);
    return RLSHM_OK;
}

rlshm_result block_cache_fill(rlshm_table *table, const window *rows, char *const *references,
                              const int64_t *ids, size_t count, block_cache *cache) {
    const table_layout *layout = &rows->binding->layout;
    window blocks = window_now(rows->frames);
    AUTO(wish_list_deinit) wish_list list = {0};
    do {
        list.count = 0;
        for (const field *each = layout->fields; each < layout->fields + layout->field_count; each++) {
            const uint64_t *column = (const uint64_t *)references[each - layout->fields];
            for (size_t i = 0; column && i < count * each->frames; i++)
                if (ids[i / each->frames] != NO_ROW)
                    TRY(wish_for_value(cache, column[i], !layout->frames.item_bytes[each->stack], &list));
        }
        if (list.count)
            TRY(fetch_wishes(table->frames, &blocks, &list, cache));
    } while (list.count);
    return RLSHM_OK;
}
