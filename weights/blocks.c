#include "weights/blocks.h"

void block_list_deinit(block_list *list) {
    free(list->data);
}

rlshm_result block_list_add(block_list *list, const block *head, const int64_t *offset,
                            const int64_t *shape) {
    size_t bytes = sizeof *head + (size_t)2 * head->ndim * sizeof *shape;
    if (array_elements(&(rlshm_array){.ndim = head->ndim, .shape = shape}) == 0)
        return RLSHM_OK;
    if (list->bytes + bytes > list->room) {
        char *grown = realloc(list->data, 2 * list->room + 4 * KIB);
        if (!grown)
            return fail_memory();
        list->data = grown;
        list->room = 2 * list->room + 4 * KIB;
    }
    block *added = (block *)(list->data + list->bytes);
    *added = *head;
    for (int axis = 0; axis < head->ndim; axis++) {
        added->box[axis] = offset ? offset[axis] : 0;
        added->box[head->ndim + axis] = shape[axis];
    }
    list->bytes += bytes;
    return RLSHM_OK;
}

/* Each box is a run along one axis, with all of each later axis: the earliest axis for which that fits. */
rlshm_result block_list_add_range(block_list *list, const block *head, const int64_t *shape, int64_t first,
                                  int64_t end) {
    while (first < end) {
        int64_t offset[RLSHM_MAX_DIMS], extent[RLSHM_MAX_DIMS], step = 1, rest = first, elements = 1;
        bool is_whole_so_far = true;
        for (int axis = head->ndim - 1; axis >= 0; axis--) {
            offset[axis] = rest % shape[axis];
            rest /= shape[axis];
            extent[axis] = is_whole_so_far ? CLAMP((end - first) / step, 1, shape[axis] - offset[axis]) : 1;
            is_whole_so_far &= extent[axis] == shape[axis];
            step *= shape[axis];
            elements *= extent[axis];
        }
        TRY(block_list_add(list, head, offset, extent));
        first += elements;
    }
    return RLSHM_OK;
}

static int compare_boxes(const block *a, const block *b) {
    for (int i = 0; i < 2 * a->ndim; i++)
        if (a->box[i] != b->box[i])
            return COMPARE(a->box[i], b->box[i]);
    return COMPARE(a->source, b->source);
}

static int compare_blocks(const void *left, const void *right) {
    const block *a = *(block *const *)left, *b = *(block *const *)right;
    int order = compare_boxes(a, b);
    if (order == 0)
        order = COMPARE(a->rank, b->rank);
    return order ? order : COMPARE(a->named, b->named);
}

static bool overlap(const block *a, const block *b) {
    for (int axis = 0; axis < a->ndim; axis++)
        if (MAX(a->box[axis], b->box[axis]) >=
            MIN(a->box[axis] + a->box[a->ndim + axis], b->box[axis] + b->box[a->ndim + axis]))
            return false;
    return true;
}

static rlshm_result fail_overlap(const rlshm_tree *whole, const block *a, const block *b) {
    if (a->rank == b->rank)
        return fail(RLSHM_E_SCHEMA, "%s was given twice, or in shards that overlap",
                    PATH_TEXT(whole, b->named));
    return fail(RLSHM_E_SCHEMA, "the shards of %s on ranks %d and %d overlap", PATH_TEXT(whole, b->named),
                MIN(a->rank, b->rank), MAX(a->rank, b->rank));
}

static rlshm_result check_repeat(const rlshm_tree *whole, const block *a, const block *b) {
    if (a->rank == b->rank || a->sample_form != b->sample_form || a->sample == b->sample)
        return RLSHM_OK;
    return fail(RLSHM_E_SCHEMA,
                "%s has different values on ranks %d and %d: give each rank's part its own key or Shard, or "
                "yield it on one rank only",
                PATH_TEXT(whole, b->named), a->rank, b->rank);
}

static rlshm_result check_array(const rlshm_tree *whole, size_t node, block **blocks, size_t count) {
    uint64_t covered = 0, elements = array_elements(&whole->nodes[node].array);
    size_t distinct = 0;
    qsort((void *)blocks, count, sizeof(block *), compare_blocks);
    for (size_t i = 0; i < count; i++) {
        const block *before = i ? blocks[i - 1] : NULL;
        blocks[i]->is_repeat = before && compare_boxes(before, blocks[i]) == 0;
        if (before && blocks[i]->is_repeat && before->rank == blocks[i]->rank &&
            before->named == blocks[i]->named)
            return fail_overlap(whole, before, blocks[i]);
        if (before && blocks[i]->is_repeat)
            TRY(check_repeat(whole, before, blocks[i]));
    }
    for (size_t i = 0; i < count; i++)
        if (!blocks[i]->is_repeat)
            blocks[distinct++] = blocks[i];
    for (size_t i = 0; i < distinct; i++) {
        const block *each = blocks[i];
        covered += array_elements(&(rlshm_array){.ndim = each->ndim, .shape = each->box + each->ndim});
        /* The blocks are sorted by where they start on the first axis. */
        for (size_t j = i + 1;
             j < distinct && (!each->ndim || blocks[j]->box[0] < each->box[0] + each->box[each->ndim]); j++)
            if (overlap(each, blocks[j]))
                return fail_overlap(whole, each, blocks[j]);
    }
    if (covered == 0 && elements > 0)
        return fail(RLSHM_E_SCHEMA, "%s was not given", PATH_TEXT(whole, node));
    if (covered != elements)
        return fail(RLSHM_E_SCHEMA,
                    "the shards have %" PRIu64 " of the %" PRIu64
                    " elements of %s: every shard must be given",
                    covered, elements, PATH_TEXT(whole, node));
    return RLSHM_OK;
}

/* Another rank's list may hold anything. */
static bool is_well_formed(const block *each, const char *end, const rlshm_tree *whole) {
    if ((size_t)(end - (const char *)each) < sizeof *each || (const char *)block_after(each) > end ||
        each->node >= whole->count || whole->nodes[each->node].kind != RLSHM_ARRAY)
        return false;
    const rlshm_array *array = &whole->nodes[each->node].array;
    bool fits = each->ndim == array->ndim;
    for (int axis = 0; fits && axis < array->ndim; axis++)
        fits = each->box[axis] >= 0 && each->box[axis] <= array->shape[axis] &&
               each->box[array->ndim + axis] > 0 &&
               each->box[array->ndim + axis] <= array->shape[axis] - each->box[axis];
    return fits;
}

#define EACH_BLOCK(each, all, rank)                                                                          \
    for (block * (each) = (block *)(all)->data[rank];                                                        \
         (each) && (char *)(each) < (all)->data[rank] + (all)->bytes[rank]; (each) = block_after(each))

/* Sorts the blocks by node, by counting, and checks each node's. */
static rlshm_result check_cover(const rank_bytes *all, int ranks, const rlshm_tree *whole,
                                const uint32_t *first_tied) {
    AUTO_FREE size_t *ends = calloc(whole->count + 1, sizeof *ends);
    if (!ends)
        return fail_memory();
    for (int rank = 0; rank < ranks; rank++)
        EACH_BLOCK(each, all, rank) {
            if (!is_well_formed(each, all->data[rank] + all->bytes[rank], whole))
                return fail(RLSHM_E_CORRUPT, "the list of rank %d's shards is damaged", rank);
            each->rank = (uint16_t)rank;
            ends[each->node + 1]++;
        }
    for (size_t node = 0; node < whole->count; node++)
        ends[node + 1] += ends[node];
    AUTO_FREE block **sorted = (block **)calloc(ends[whole->count] + 1, sizeof(block *));
    if (!sorted)
        return fail_memory();
    for (int rank = 0; rank < ranks; rank++)
        EACH_BLOCK(each, all, rank) {
            sorted[ends[each->node]++] = each;
        }
    for (size_t node = 0, start = 0; node < whole->count; start = ends[node++]) {
        const rlshm_node *each = &whole->nodes[node];
        bool is_exempt = first_tied && (first_tied[node] != node || each->form == RLSHM_FORM_HIDDEN);
        if (each->kind == RLSHM_ARRAY && !is_exempt)
            TRY(check_array(whole, node, sorted + start, ends[node] - start));
    }
    return RLSHM_OK;
}

rlshm_result blocks_check(block_list *own, rlshm_result own_result, const rlshm_tree *whole,
                          const uint32_t *first_tied, rlshm_group *group, waiter *wait) {
    int rank = group ? group->rank : 0;
    AUTO(rank_bytes_deinit) rank_bytes all = {0};
    all.data[rank] = own->data;
    all.bytes[rank] = own->bytes;
    rlshm_result result = RLSHM_OK;
    if (group) {
        group_call call = group_call_of("the end of a version's entries");
        result = group_exchange(group, &call, own_result, &all, wait);
    }
    if (result == RLSHM_OK)
        result = own_result == RLSHM_OK ? check_cover(&all, group ? group->size : 1, whole, first_tied)
                                        : own_result;
    all.data[rank] = NULL; /* it was borrowed */
    return result;
}
