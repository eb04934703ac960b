/* Broadcasts and reductions, in place. The arrays are treated as one stream of bytes, which passes through
 * the ranks' buffers in rounds of one buffer each. If each rank's arrays are on a GPU of its own, NCCL is
 * used instead. */
#include "base/checksum.h"
#include "collective/group.h"
#include "gpu/import.h"
#include "gpu/transfer.h"
#include "tensor/reduce.h"
#include "tensor/tree.h"

/* Above this size, two ranks swap their buffers, and more ranks each reduce one slice of a round. */
#define SMALL_ROUND_BYTES (16 * KIB)
/* How many bytes are reduced between two runs of prefetches, or of copies into the same buffer. */
#define RUN_BYTES 512

typedef struct {
    rlshm_group *group;
    int root; /* negative for a reduction */
    rlshm_reduction how;
    size_t count;
    rlshm_array *given; /* the caller's arrays; tied arrays appear once */
    rlshm_array *dense; /* for each of `given`: the array itself, or a dense copy on the host */
    array_pair *copies; /* for each such copy: the copy as `to`, and the caller's array as `from` */
    size_t copy_count;
    bool has_overlaps; /* of a reduction: two of `given` share some memory, so all go through copies */
} collective_arrays;

static void collective_arrays_deinit(collective_arrays *arrays) {
    for (size_t i = 0; i < arrays->copy_count; i++)
        scratch_free(&arrays->copies[i].to);
    free(arrays->given);
}

static int compare_addresses(const void *a, const void *b) {
    return COMPARE((uintptr_t)((const rlshm_array *)a)->data, (uintptr_t)((const rlshm_array *)b)->data);
}

/* In place, what two dense arrays share would be reduced twice. `dense` is not in use yet. */
static bool has_overlaps(const collective_arrays *arrays) {
    rlshm_array *sorted = arrays->dense;
    size_t count = 0;
    for (size_t i = 0; i < arrays->count; i++)
        if (array_is_dense(&arrays->given[i]))
            sorted[count++] = arrays->given[i];
    qsort(sorted, count, sizeof *sorted, compare_addresses);
    for (size_t i = 1; i < count; i++)
        if ((uintptr_t)sorted[i].data - (uintptr_t)sorted[i - 1].data < array_bytes(&sorted[i - 1]))
            return true;
    return false;
}

/* Checks the tree, lists its arrays, and adds their types, shapes and ties to the call's signature. */
static rlshm_result list_arrays(collective_arrays *arrays, const rlshm_tree *tree, group_call *call) {
    TRY(tree_check(tree));
    if (arrays->root >= arrays->group->size || (unsigned)arrays->how > RLSHM_MAX)
        return fail(RLSHM_E_SCHEMA, "the root is not one of its ranks, or the reduction is unknown");
    arrays->given = malloc(tree->count * (2 * sizeof(rlshm_array) + sizeof(array_pair) + sizeof(uint32_t)));
    if (!arrays->given)
        return fail_memory();
    arrays->dense = arrays->given + tree->count;
    arrays->copies = (array_pair *)(arrays->dense + tree->count);
    uint32_t *first_tied = (uint32_t *)(arrays->copies + tree->count);
    TRY(tree_find_ties(tree, first_tied));
    for (uint32_t i = 0; i < tree->count; i++) {
        const rlshm_node *node = &tree->nodes[i];
        if (kind_is_container(node->kind))
            continue;
        if (node->kind != RLSHM_ARRAY)
            return fail(RLSHM_E_SCHEMA,
                        "%s is %s, which cannot be changed in place: use an array, or all_gather()",
                        PATH_TEXT(tree, i), kind_name(node->kind));
        if (array_elements(&node->array) == 0)
            first_tied[i] = i;
        else if (!node->array.data || gpu_is_read_only(&node->array))
            return fail(RLSHM_E_SCHEMA, "%s has no memory that can be written", PATH_TEXT(tree, i));
        else if (arrays->root < 0 && arrays->how == RLSHM_MEAN && !dtype_is_float(node->array.dtype))
            return fail(RLSHM_E_SCHEMA, "%s is %s, and a mean needs floating-point numbers",
                        PATH_TEXT(tree, i), ARRAY_TEXT(&node->array));
        else if (first_tied[i] == i)
            arrays->given[arrays->count++] = node->array;
        call->signature = checksum(&first_tied[i], sizeof first_tied[i], call->signature);
    }
    group_call_add_tree(call, tree);
    arrays->has_overlaps = arrays->root < 0 && has_overlaps(arrays);
    return RLSHM_OK;
}

static bool needs_dense_copy(const rlshm_array *array) {
    return array->device || !array_is_dense(array) || (uintptr_t)array->data % rlshm_dtype_size(array->dtype);
}

static rlshm_result make_dense(collective_arrays *arrays) {
    for (size_t i = 0; i < arrays->count; i++) {
        const rlshm_array *given = &arrays->given[i];
        arrays->dense[i] = *given;
        if (!needs_dense_copy(given) && !arrays->has_overlaps)
            continue;
        TRY(scratch_new(given, given->dtype, RLSHM_HOST, &arrays->dense[i]));
        arrays->copies[arrays->copy_count++] = (array_pair){.to = arrays->dense[i], .from = *given};
    }
    return arrays->copy_count ? transfer_all(arrays->copies, arrays->copy_count) : RLSHM_OK;
}

static rlshm_result copy_back(collective_arrays *arrays) {
    if (arrays->copy_count == 0)
        return RLSHM_OK;
    AUTO_FREE array_pair *back = malloc(arrays->copy_count * sizeof *back);
    if (!back)
        return fail_memory();
    for (size_t i = 0; i < arrays->copy_count; i++)
        back[i] = (array_pair){.to = arrays->copies[i].from, .from = arrays->copies[i].to};
    return transfer_all(back, arrays->copy_count);
}

/* The part of one array that travels in one round. */
typedef struct {
    size_t array;      /* an index into `dense` */
    uint64_t from, at; /* its offsets in the array and in the buffer */
    uint64_t bytes;
} piece;

/* Advances to the round's next piece. Returns false at the end of the round, and leaves `each` at the start
 * of the next round. */
static bool next_piece(const collective_arrays *arrays, piece *each) {
    uint64_t buffer_bytes = group_buffer_bytes((uint64_t)arrays->group->size);
    each->from += each->bytes;
    each->at = round_up(each->at + each->bytes, CACHE_LINE);
    if (each->array < arrays->count && each->from == array_bytes(&arrays->dense[each->array]))
        *each = (piece){.array = each->array + 1, .at = each->at};
    each->bytes = each->array < arrays->count
                      ? MIN(buffer_bytes - each->at, array_bytes(&arrays->dense[each->array]) - each->from)
                      : 0;
    if (each->bytes == 0)
        each->at = 0;
    return each->bytes > 0;
}

static char *data_of(const collective_arrays *arrays, const piece *each) {
    return (char *)arrays->dense[each->array].data + each->from;
}

/* Copies the round that starts at `each` into this rank's next buffer, if this rank sends. Returns the number
 * of bytes in the round. */
static uint64_t fill_buffer(const collective_arrays *arrays, piece each) {
    uint64_t used = 0;
    for (; next_piece(arrays, &each); used = each.at + each.bytes)
        if (arrays->root < 0 || arrays->root == arrays->group->rank)
            memcpy(group_buffer(arrays->group, arrays->group->rank, 1) + each.at, data_of(arrays, &each),
                   each.bytes);
    return used;
}

/* Reduces `bytes` at offset `at` of all ranks' buffers into `to`. The order is the same on every rank, and so
 * is the rounding. */
static void reduce(const collective_arrays *arrays, rlshm_dtype dtype, char *to, uint64_t at,
                   uint64_t bytes) {
    const rlshm_group *group = arrays->group;
    size_t count = bytes / rlshm_dtype_size(dtype);
    for (int rank = 1; rank < group->size; rank++)
        reduce_pair(dtype, arrays->how, to, rank == 1 ? group_buffer(group, 0, 0) + at : to,
                    group_buffer(group, rank, 0) + at, count);
    if (arrays->how == RLSHM_MEAN)
        reduce_divide(dtype, to, group->size, count);
}

/* Reduces a piece into its array. It prefetches the next round's bytes as it goes, since the memory bus would
 * otherwise be idle. */
static void reduce_piece(const collective_arrays *arrays, const piece *each) {
    const rlshm_array *array = &arrays->dense[each->array];
    char *data = data_of(arrays, each);
    uint64_t left = array_bytes(array) - each->from, step = left > each->bytes ? RUN_BYTES : each->bytes;
    for (uint64_t done = 0; done < each->bytes; done += step) {
        for (uint64_t at = each->bytes + done; at < MIN(each->bytes + done + step, left); at += CACHE_LINE)
            __builtin_prefetch(data + at, 0, 2);
        reduce(arrays, array->dtype, data + done, each->at + done, MIN(step, each->bytes - done));
    }
}

/* Each rank reduces one slice of the round into its next buffer. After a step, all copy all the slices. */
static rlshm_result reduce_in_slices(const collective_arrays *arrays, piece *each, uint64_t used,
                                     waiter *wait) {
    rlshm_group *group = arrays->group;
    uint64_t slice = round_up(used / (uint64_t)group->size + 1, CACHE_LINE),
             own = slice * (uint64_t)group->rank;
    for (piece part = *each; next_piece(arrays, &part);) {
        uint64_t first = MAX(part.at, own), end = MIN(part.at + part.bytes, own + slice);
        if (first < end)
            reduce(arrays, arrays->dense[part.array].dtype, group_buffer(group, group->rank, 1) + first,
                   first, end - first);
    }
    TRY(group_step(group, wait));
    while (next_piece(arrays, each))
        for (uint64_t at = each->at, end; at < each->at + each->bytes; at = end) {
            end = MIN(each->at + each->bytes, (at / slice + 1) * slice);
            memcpy(data_of(arrays, each) + (at - each->at), group_buffer(group, (int)(at / slice), 0) + at,
                   end - at);
        }
    return RLSHM_OK;
}

/* Writes a round's result into the arrays. Every rank's buffer has been filled. */
static rlshm_result finish_round(const collective_arrays *arrays, piece *each, uint64_t used, waiter *wait) {
    const rlshm_group *group = arrays->group;
    if (arrays->root < 0 && group->size > 2 && used > SMALL_ROUND_BYTES)
        return reduce_in_slices(arrays, each, used, wait);
    while (next_piece(arrays, each))
        if (arrays->root < 0)
            reduce_piece(arrays, each);
        else if (arrays->root != group->rank)
            memcpy(data_of(arrays, each), group_buffer(group, arrays->root, 0) + each->at, each->bytes);
    return RLSHM_OK;
}

/* A round that is being copied into a buffer, bit by bit. */
typedef struct {
    char *buffer;
    uint64_t filled;
    piece each; /* the first that is not all there; it has no bytes at the round's end */
} refill;

static void refill_up_to(const collective_arrays *arrays, refill *self, uint64_t end) {
    for (piece *each = &self->each; each->bytes && each->at < end; next_piece(arrays, each)) {
        uint64_t first = MAX(self->filled, each->at);
        self->filled = MIN(end, each->at + each->bytes);
        memcpy(self->buffer + first, data_of(arrays, each) + (first - each->at), self->filled - first);
        if (self->filled < each->at + each->bytes)
            return;
    }
}

/* Reduces the other rank's round into the arrays, and leaves this rank's next round in its place. */
static void swap_round(const collective_arrays *arrays, piece *each, char *buffer) {
    refill next = {.buffer = buffer, .each = *each};
    while (next_piece(arrays, &next.each))
        continue;
    next_piece(arrays, &next.each);
    bool is_first = arrays->group->rank == 0;
    while (next_piece(arrays, each)) {
        rlshm_dtype dtype = arrays->dense[each->array].dtype;
        size_t size = rlshm_dtype_size(dtype);
        for (uint64_t done = 0; done < each->bytes; done += RUN_BYTES) {
            char *own = data_of(arrays, each) + done, *other = buffer + each->at + done;
            uint64_t bytes = MIN(RUN_BYTES, each->bytes - done);
            reduce_pair(dtype, arrays->how, own, is_first ? own : other, is_first ? other : own,
                        bytes / size);
            if (arrays->how == RLSHM_MEAN)
                reduce_divide(dtype, own, 2, bytes / size);
            refill_up_to(arrays, &next, each->at + done + bytes);
        }
    }
    refill_up_to(arrays, &next, UINT64_MAX);
}

/* Two ranks pass the last step's two buffers back and forth. Each writes the cache lines that it has just
 * read, so a line moves between their cores once a round. With buffers of their own, it would move twice. */
static rlshm_result reduce_by_swapping(const collective_arrays *arrays, waiter *wait) {
    rlshm_group *group = arrays->group;
    char *buffers[] = {group_buffer(group, 1 - group->rank, 0), group_buffer(group, group->rank, 0)};
    piece each = {0};
    will_block();
    for (unsigned round = 0;; round++) {
        swap_round(arrays, &each, buffers[round % 2]);
        /* After an odd round, the next call would fill a buffer that the other rank may still be reading. */
        if (each.array == arrays->count)
            return round % 2 ? group_step(group, wait) : RLSHM_OK;
        TRY(group_step(group, wait));
    }
}

static rlshm_result run_rounds(const collective_arrays *arrays, uint64_t used, waiter *wait) {
    if (arrays->root < 0 && arrays->group->size == 2 && used > SMALL_ROUND_BYTES)
        return reduce_by_swapping(arrays, wait);
    for (piece each = {0};;) {
        TRY(finish_round(arrays, &each, used, wait));
        if (each.array == arrays->count)
            return RLSHM_OK;
        will_block();
        used = fill_buffer(arrays, each);
        TRY(group_step(arrays->group, wait));
    }
}

typedef struct {
    uint64_t fingerprint; /* see nccl_fingerprint() */
} nccl_offer;

static uint64_t fingerprint_of(const rlshm_group *group, int rank) {
    return GROUP_CALL_GET(group, rank, nccl_offer).fingerprint;
}

static bool each_has_its_gpu(const rlshm_group *group) {
    for (int rank = 0; rank < group->size; rank++)
        for (int other = 0; other <= rank; other++)
            if (!fingerprint_of(group, rank) ||
                (other < rank && fingerprint_of(group, other) == fingerprint_of(group, rank)))
                return false;
    return true;
}

static bool any_is_for_nccl(const rlshm_group *group) {
    int rank = 0;
    while (rank < group->size && !fingerprint_of(group, rank))
        rank++;
    return rank < group->size;
}

/* The first round travels with the meeting, which saves a step. A rank whose arrays suit NCCL sends no data
 * then, so if NCCL is not used after all, the first round is sent again. */
static rlshm_result run_collective(collective_arrays *arrays, const rlshm_tree *tree, group_call *call,
                                   double timeout_s) {
    rlshm_group *group = arrays->group;
    waiter wait = waiter_start(timeout_s);
    rlshm_result result = group_check(group);
    if (result == RLSHM_OK)
        result = list_arrays(arrays, tree, call);
    if (result == RLSHM_OK)
        result = gpu_await_tree(tree, &wait);
    uint64_t fingerprint = result == RLSHM_OK && group->size > 1 && !arrays->has_overlaps
                               ? nccl_fingerprint(arrays->given, arrays->count)
                               : 0;
    bool is_for_nccl = fingerprint != 0;
    GROUP_CALL_SET(call, nccl_offer, .fingerprint = fingerprint);
    if (result == RLSHM_OK && !is_for_nccl)
        result = make_dense(arrays);
    uint64_t used = result == RLSHM_OK && !is_for_nccl ? fill_buffer(arrays, (piece){0}) : 0;
    TRY(group_meet_with_tree(group, call, tree, result, &wait));
    TRY(result);
    if (each_has_its_gpu(group))
        return nccl_run(group, arrays->given, arrays->count, arrays->root, arrays->how, &wait);
    if (any_is_for_nccl(group)) {
        result = is_for_nccl ? make_dense(arrays) : RLSHM_OK;
        used = result == RLSHM_OK ? fill_buffer(arrays, (piece){0}) : 0;
        TRY(group_meet(group, call, result, &wait));
    }
    TRY(run_rounds(arrays, used, &wait));
    return copy_back(arrays);
}

rlshm_result rlshm_group_broadcast(rlshm_group *group, const rlshm_tree *tree, int root, double timeout_s) {
    AUTO(collective_arrays_deinit)
    collective_arrays arrays = {.group = group, .root = root < 0 ? group->size : root};
    group_call call = group_call_of("broadcast(root=%d)", root);
    return run_collective(&arrays, tree, &call, timeout_s);
}

rlshm_result rlshm_group_all_reduce(rlshm_group *group, const rlshm_tree *tree, rlshm_reduction how,
                                    double timeout_s) {
    static const char *const names[] = {"sum", "mean", "min", "max"};
    AUTO(collective_arrays_deinit) collective_arrays arrays = {.group = group, .root = -1, .how = how};
    group_call call = group_call_of("all_reduce(%s)", names[(unsigned)how % COUNT_OF(names)]);
    return run_collective(&arrays, tree, &call, timeout_s);
}

rlshm_result rlshm_group_sum_gradients(rlshm_group *group, const rlshm_array *gradients, bool *is_present,
                                       size_t count, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    rlshm_node flags[] = {
        {.kind = RLSHM_DICT, .children = 1},
        {.key = "has a gradient",
         .array = {.data = is_present, .dtype = RLSHM_BOOL, .ndim = 1, .shape = &(int64_t){(int64_t)count}}}};
    TRY(rlshm_group_all_reduce(group, &(rlshm_tree){flags, 2}, RLSHM_MAX, waiter_left_s(&wait)));
    AUTO_FREE rlshm_node *nodes = calloc(count + 1, sizeof *nodes);
    if (!nodes)
        return group_give_up(group, fail_memory());
    nodes[0].kind = RLSHM_LIST;
    for (size_t i = 0; i < count; i++)
        if (is_present[i])
            nodes[++nodes[0].children].array = gradients[i];
    return rlshm_group_all_reduce(group, &(rlshm_tree){nodes, nodes[0].children + 1}, RLSHM_SUM,
                                  waiter_left_s(&wait));
}
