#include "weights/stream.h"

#include "base/checksum.h"
#include "base/options.h"
#include "base/pool.h"
#include "gpu/transfer.h"
#include "tensor/copy.h"

/* Tied arrays that come from the same address are compared only this far: they are equal unless the caller
 * has reused that memory, and then they differ nearly everywhere. */
#define SAMPLED_TIE_BYTES (64 * KIB)
/* Ranks that bring the same block compare this many of its values. */
#define SAMPLED_ELEMENTS 256

/* What this rank has written of an array as a whole. */
typedef struct {
    uint32_t named; /* the node under which it came, or 0 */
    const void *from;
} whole_write;

struct rlshm_draft {
    rlshm_weights *weights;
    rlshm_publish_options options; /* its pointers are NULL, but for the group */
    bool has_casts;
    draft draft;
    uint32_t begun_in; /* the process generation, which tells a forked child from the publisher */
    bool has_ended;
    rlshm_result failure; /* of a write that may have left a block half written */

    rlshm_tree *stored;      /* the buffer's tree */
    object_data stored_data; /* what its arrays point into */
    uint32_t *first_tied;
    child_index index;
    whole_write *wholes; /* for each node */
    bool *may_differ;    /* for each node: ranks need not agree on its values; NULL without a rank group */
    block_list blocks;
    claim_table claims; /* has no slots without a rank group */
    /* Arrays are checksummed as they are copied, as long as one process has written each of them whole. */
    bool digests_copies;
    uint64_t digest;
};

static rlshm_result add_context(const rlshm_draft *self, rlshm_result result) {
    if (result == RESULT_STALE)
        result = fail(RLSHM_E_GONE, "the version's buffer was lost, as with its supervisor or by a restore, "
                                    "and nothing was published: publish it again");
    return resource_add_context(&self->weights->resource, result);
}

void rlshm_draft_close(rlshm_draft *draft) {
    if (!draft)
        return;
    if (draft->options.group && !draft->has_ended && draft->begun_in == process_generation)
        group_give_up(draft->options.group, RLSHM_OK);
    draft_deinit(&draft->draft);
    group_unref(draft->options.group);
    block_list_deinit(&draft->blocks);
    free(draft->index.children);
    free(draft->wholes);
    free(draft->may_differ);
    free(draft->first_tied);
    free(draft->stored);
    free(draft);
}

static void draft_close_at(rlshm_draft **draft) {
    rlshm_draft_close(*draft);
}

/* ---- Beginning ---- */

/* Copies to dense arrays of the buffer, whose nodes are `nodes`. */
static rlshm_result copy_in(rlshm_draft *self, array_pair *pairs, const uint32_t *nodes, size_t count) {
    fault_point("object.writing");
    pool_in_series = self->draft.buffer->bytes >= 4 * NONTEMPORAL_COPY_BYTES;
    rlshm_result result =
        self->digests_copies ? digest_copy(pairs, nodes, count, &self->digest) : transfer_all(pairs, count);
    pool_in_series = false;
    return result;
}

static rlshm_result read_layout(rlshm_draft *self, waiter *wait) {
    const mapping *buffer = self->draft.buffer;
    if (!self->draft.data.base)
        TRY(draft_reach(self->weights, &self->draft, RLSHM_HOST, wait));
    TRY(draft_read(&self->draft, &self->stored));
    self->stored_data = self->draft.data;
    self->first_tied = malloc(self->stored->count * sizeof *self->first_tied);
    self->wholes = calloc(self->stored->count, sizeof *self->wholes);
    if (!self->first_tied || !self->wholes)
        return fail_memory();
    TRY(tree_find_ties(self->stored, self->first_tied));
    TRY(child_index_init(&self->index, self->stored));
    self->digests_copies = !self->options.group && wants_digest(self->options.digest, &self->draft);
    self->digest = digest_of_head(buffer->base + OBJECT_OFFSET, buffer->bytes - OBJECT_OFFSET);
    if (!self->options.group)
        return RLSHM_OK;
    self->claims.count = claims_needed(self->stored, self->options.group->size);
    if (self->claims.count * sizeof(claim) > buffer->bytes)
        return fail(RLSHM_E_CORRUPT, "the tree in its buffer is damaged");
    self->claims.slots = (claim *)(buffer->base + buffer->bytes) - self->claims.count;
    return RLSHM_OK;
}

static rlshm_result copy_hidden(rlshm_draft *self, const rlshm_tree *source, waiter *wait) {
    if (source->count != self->stored->count)
        return fail(RLSHM_E_CORRUPT, "the tree in its buffer is damaged");
    for (uint32_t i = 0; i < source->count; i++) {
        if (source->nodes[i].form != RLSHM_FORM_HIDDEN || self->first_tied[i] != i)
            continue;
        TRY(gpu_await_tree(&(rlshm_tree){&source->nodes[i], 1}, wait));
        TRY(copy_in(self, &(array_pair){self->stored->nodes[i].array, source->nodes[i].array}, &i, 1));
    }
    return RLSHM_OK;
}

/* The entries that keep their type are a module's buffers, such as running statistics, which each rank
 * updates for itself. `keeps_type` is for the nodes of `like`, and both may be NULL. */
static rlshm_result find_buffers(rlshm_draft *self, const rlshm_tree *like, const uint8_t *keeps_type) {
    self->may_differ = calloc(self->stored->count, sizeof *self->may_differ);
    if (!self->may_differ)
        return fail_memory();
    for (size_t entry = 1; like && keeps_type && entry < like->count; entry = tree_skip(like, entry))
        self->may_differ[child_index_find(&self->index, 0, &like->nodes[entry], 0)] = keeps_type[entry];
    return RLSHM_OK;
}

static rlshm_result try_begin(rlshm_draft *self, const stream_layout *layout, const uint8_t *keeps_type,
                              rlshm_result result, waiter *wait) {
    rlshm_group *group = self->options.group;
    const object_plan *plan = &layout->plan;
    draft_needs needs = {.version = self->options.version, .may_use_gpu = true};
    if (group && plan->source && result == RLSHM_OK)
        needs.scratch_bytes = claims_needed(&plan->stored, group->size) * sizeof(claim);
    if (group) {
        TRY(shared_draft_begin(self->weights, group, plan, result, needs, wait, &self->draft, &result));
    } else {
        TRY(draft_begin(self->weights, plan, needs, wait, &self->draft));
        object_write_head(plan, self->draft.buffer->base + OBJECT_OFFSET);
    }
    if (result == RLSHM_OK)
        result = read_layout(self, wait);
    if (result == RLSHM_OK && group)
        result = find_buffers(self, layout->own.source, keeps_type);
    if (result == RLSHM_OK && plan->source)
        result = copy_hidden(self, plan->source, wait);
    return group ? group_agree(group, "the start of a stream", result, wait) : result;
}

static rlshm_result begin(rlshm_weights *weights, const rlshm_tree *like,
                          const rlshm_publish_options *options, waiter *wait, rlshm_draft **out) {
    AUTO(stream_layout_deinit) stream_layout layout = {0};
    rlshm_result planned;
    TRY(resource_add_context(&weights->resource,
                             stream_layout_init(&layout, weights, like, options, wait, &planned)));
    AUTO(draft_close_at) rlshm_draft *made = malloc(sizeof *made);
    if (!made)
        return options->group ? group_give_up(options->group, fail_memory()) : fail_memory();
    *made = (rlshm_draft){.weights = weights,
                          .options = {.group = options->group ? group_ref(options->group) : NULL,
                                      .version = options->version,
                                      .digest = options->digest,
                                      .merges_repeats = options->merges_repeats},
                          .has_casts = options->dtype || options->casts,
                          .begun_in = process_generation,
                          .has_ended = true};
    TRY(try_begin(made, &layout, options->keeps_type, resource_add_context(&weights->resource, planned),
                  wait));
    made->has_ended = false;
    *out = TAKE(made);
    return RLSHM_OK;
}

rlshm_result rlshm_weights_begin(rlshm_weights *weights, const rlshm_tree *like,
                                 const rlshm_publish_options *options, rlshm_draft **draft,
                                 double timeout_s) {
    rlshm_publish_options chosen;
    TRY(OPTIONS_READ(&chosen, options));
    waiter wait = waiter_start(timeout_s);
    rlshm_result result;
    while ((result = begin(weights, like, &chosen, &wait, draft)) == RESULT_STALE)
        if ((result = weights_refresh(weights, &wait)) != RLSHM_OK)
            return chosen.group ? group_give_up(chosen.group, result) : result;
    return result;
}

/* ---- Writing ---- */

/* An array of the caller's, and where it goes. */
typedef struct {
    const rlshm_array *from;
    uint32_t node;         /* of the version */
    const int64_t *offset; /* NULL for a whole array */
    bool is_range;         /* `offset` counts elements in row-major order */
    claim *claim;
    int64_t strides[RLSHM_MAX_DIMS];
} placed_array;

/* One call of rlshm_draft_write(). Each list has room for one element for each node of `entries`. */
typedef struct {
    rlshm_draft *draft;
    const rlshm_tree *entries;
    const rlshm_shard *shards;
    placed_array *arrays;
    size_t count;
    array_pair *pairs;
    uint32_t *pair_nodes;
} entry_write;

static void entry_write_deinit(entry_write *write) {
    free(write->arrays);
    free(write->pairs);
    free(write->pair_nodes);
}

static rlshm_result place_array(entry_write *write, size_t given, uint32_t node) {
    const rlshm_array *from = &write->entries->nodes[given].array,
                      *to = &write->draft->stored->nodes[node].array;
    const rlshm_shard *shard =
        write->shards && write->shards[given].whole_shape ? &write->shards[given] : NULL;
    rlshm_array whole = {
        .dtype = from->dtype, .ndim = from->ndim, .shape = shard ? shard->whole_shape : from->shape};
    bool is_range =
        shard && whole.ndim == 1 && to->ndim != 1 && (uint64_t)whole.shape[0] == array_elements(to);
    bool casts = dtype_is_wide_float(from->dtype) &&
                 (write->draft->has_casts ? dtype_is_float(to->dtype) : dtype_is_wide_float(to->dtype));
    if (!(is_range || array_has_shape(&whole, 0, to)) || !(casts || from->dtype == to->dtype))
        return fail(RLSHM_E_SCHEMA, "%s is %s, but the version has %s", PATH_TEXT(write->entries, given),
                    ARRAY_TEXT(&whole), ARRAY_TEXT(to));
    for (int axis = 0; shard && axis < whole.ndim; axis++)
        if (!shard->offset || shard->offset[axis] < 0 ||
            shard->offset[axis] > whole.shape[axis] - from->shape[axis])
            return fail(RLSHM_E_SCHEMA, "%s is a shard of %s that does not lie within %s",
                        PATH_TEXT(write->entries, given), ARRAY_TEXT(from), ARRAY_TEXT(&whole));
    if (array_elements(from) == 0)
        return RLSHM_OK;
    if (!from->data)
        return fail(RLSHM_E_SCHEMA, "%s has no data", PATH_TEXT(write->entries, given));
    write->arrays[write->count++] =
        (placed_array){.from = from,
                       .node = node,
                       .offset = shard && !array_has_shape(from, 0, to) ? shard->offset : NULL,
                       .is_range = is_range};
    return RLSHM_OK;
}

static bool have_same_value(const rlshm_node *a, const rlshm_node *b) {
    if (a->kind >= RLSHM_TEXT)
        return a->bytes.size == b->bytes.size &&
               (a->bytes.size == 0 || memcmp(a->bytes.data, b->bytes.data, a->bytes.size) == 0);
    return a->kind == RLSHM_NONE || a->integer == b->integer;
}

/* Checks a node of the entries against its node in the version, and lists its arrays. */
static rlshm_result place_node(entry_write *write, size_t given, uint32_t node) {
    const rlshm_tree *entries = write->entries;
    const rlshm_node *own = &entries->nodes[given], *stored = &write->draft->stored->nodes[node];
    bool are_sequences = own->kind != RLSHM_DICT && stored->kind != RLSHM_DICT &&
                         kind_is_container(own->kind) && kind_is_container(stored->kind);
    if (own->kind != stored->kind && !are_sequences)
        return fail(RLSHM_E_SCHEMA, "%s is %s, but the version has %s", PATH_TEXT(entries, given),
                    kind_name(own->kind), kind_name(stored->kind));
    if (own->kind == RLSHM_ARRAY)
        return place_array(write, given, node);
    if (!kind_is_container(own->kind) && !have_same_value(own, stored))
        return fail(RLSHM_E_SCHEMA, "%s is not the value that like= has, and only arrays can be streamed",
                    PATH_TEXT(entries, given));
    for (uint32_t position = 0, child = (uint32_t)given + 1; position < node_children(own);
         position++, child = (uint32_t)tree_skip(entries, child)) {
        uint32_t found = child_index_find(&write->draft->index, node, &entries->nodes[child], position);
        if (!found || write->draft->stored->nodes[found].form == RLSHM_FORM_HIDDEN)
            return fail(RLSHM_E_SCHEMA, "the version has no %s: give like= with every key",
                        PATH_TEXT(entries, child));
        TRY(place_node(write, child, found));
    }
    return RLSHM_OK;
}

static rlshm_array target_of(const rlshm_draft *self, placed_array *placed) {
    rlshm_array to = self->stored->nodes[placed->node].array;
    to.data = self->draft.data.base + ((char *)to.data - self->stored_data.base);
    to.device = self->draft.data.device;
    if (!placed->is_range)
        return placed->offset ? array_narrow(&to, placed->offset, placed->from->shape, placed->strides) : to;
    to.data = (char *)to.data + (uint64_t)placed->offset[0] * rlshm_dtype_size(to.dtype);
    to.ndim = 1;
    to.shape = placed->from->shape;
    return to;
}

/* Checks that an array has the values that were written for an array that it is tied to. */
static rlshm_result check_tie(const rlshm_draft *self, array_pair pair, uint32_t node, whole_write first) {
    int64_t shape[RLSHM_MAX_DIMS];
    if (pair.from.data == first.from && pair.to.ndim > 0) {
        memcpy(shape, pair.to.shape, (size_t)pair.to.ndim * sizeof *shape);
        shape[0] =
            MIN(shape[0], (int64_t)(SAMPLED_TIE_BYTES * (uint64_t)shape[0] / array_bytes(&pair.to)) + 1);
        pair.to.shape = pair.from.shape = shape;
    }
    AUTO(scratch_free) rlshm_array cast = {0};
    AUTO_FREE rlshm_array *written = NULL;
    TRY(scratch_new(&pair.to, pair.to.dtype, RLSHM_HOST, &cast));
    TRY(transfer_all(&(array_pair){cast, pair.from}, 1));
    TRY(fetch_to_host(&pair.to, 1, &written));
    if (memcmp(cast.data, written->data, array_bytes(&cast)) == 0)
        return RLSHM_OK;
    return fail(RLSHM_E_SCHEMA,
                "%s and %s are tied in the version, but have different values: give like= with both",
                PATH_TEXT(self->stored, first.named), PATH_TEXT(self->stored, node));
}

/* Samples a run of values from the middle of an array, since the first row of an embedding is often zeros. */
static rlshm_result sample_values(const rlshm_array *from, block *head) {
    int64_t offset[RLSHM_MAX_DIMS], shape[RLSHM_MAX_DIMS], strides[RLSHM_MAX_DIMS], room = SAMPLED_ELEMENTS;
    for (int axis = from->ndim - 1; axis >= 0; axis--) {
        shape[axis] = CLAMP(from->shape[axis], 1, room);
        offset[axis] = (from->shape[axis] - shape[axis]) / 2;
        room /= shape[axis];
    }
    rlshm_array middle = array_narrow(from, offset, shape, strides);
    AUTO(scratch_free) rlshm_array copy = {0};
    TRY(scratch_new(&middle, middle.dtype, RLSHM_HOST, &copy));
    TRY(transfer_all(&(array_pair){copy, middle}, 1));
    head->sample = (uint32_t)checksum(copy.data, array_bytes(&copy), 0);
    head->sample_form = (uint32_t)from->dtype << 8 | (uint32_t)from->ndim;
    return RLSHM_OK;
}

/* Lists an array's blocks, and claims it. `*is_own` tells whether this rank is to write it. */
static rlshm_result list_and_claim(rlshm_draft *self, placed_array *placed, waiter *wait, bool *is_own) {
    const rlshm_array *from = placed->from, *to = &self->stored->nodes[placed->node].array;
    size_t axes_bytes = (size_t)from->ndim * sizeof(int64_t);
    block head = {.node = self->first_tied[placed->node], .named = placed->node, .ndim = (uint16_t)to->ndim};
    head.source = checksum(&head.node, sizeof head.node, 0);
    if (placed->offset && array_elements(from) < array_elements(to))
        head.source = checksum(from->shape, axes_bytes, checksum(placed->offset, axes_bytes, head.source));
    if (self->may_differ && !self->may_differ[placed->node])
        TRY(sample_values(from, &head));
    if (placed->is_range)
        TRY(block_list_add_range(&self->blocks, &head, to->shape, placed->offset[0],
                                 placed->offset[0] + from->shape[0]));
    else
        TRY(block_list_add(&self->blocks, &head, placed->offset, from->shape));
    if (self->claims.slots)
        TRY(claim_take(self->claims, head.source, self->options.group, wait, &placed->claim));
    *is_own = !self->claims.slots || placed->claim;
    return RLSHM_OK;
}

/* Only rank 0 can tell that no other rank will replace what it wrote, so only it compares tied arrays. */
static rlshm_result write_arrays(entry_write *write, waiter *wait) {
    rlshm_draft *self = write->draft;
    size_t count = 0;
    for (placed_array *each = write->arrays; each < write->arrays + write->count; each++) {
        whole_write *whole = &self->wholes[self->first_tied[each->node]];
        bool is_own;
        if (!each->offset && whole->named == each->node)
            return fail(RLSHM_E_SCHEMA, "%s was given twice", PATH_TEXT(self->stored, each->node));
        TRY(list_and_claim(self, each, wait, &is_own));
        self->digests_copies &= !each->offset;
        if (!is_own || (!each->offset && whole->named))
            continue;
        if (!each->offset)
            *whole = (whole_write){.named = each->node, .from = each->from->data};
        write->pairs[count] = (array_pair){target_of(self, each), *each->from};
        write->pair_nodes[count++] = self->first_tied[each->node];
    }
    TRY(copy_in(self, write->pairs, write->pair_nodes, count));
    for (placed_array *each = write->arrays; each < write->arrays + write->count; each++) {
        whole_write whole = self->wholes[self->first_tied[each->node]];
        if (!each->offset && whole.named && whole.named != each->node &&
            (!self->options.group || self->options.group->rank == 0))
            TRY(check_tie(self, (array_pair){target_of(self, each), *each->from}, each->node, whole));
    }
    return RLSHM_OK;
}

static rlshm_result require_open(const rlshm_draft *self) {
    if (self->has_ended || self->begun_in != process_generation)
        return fail(RLSHM_E_SCHEMA, "the draft has ended, or is that of the process that forked this one");
    return RLSHM_OK;
}

static rlshm_result require_whole(const rlshm_draft *self) {
    return self->failure ? fail(self->failure, "an earlier entry of this version has failed") : RLSHM_OK;
}

static rlshm_result write_entries(entry_write *write, waiter *wait) {
    rlshm_draft *self = write->draft;
    TRY(require_open(self));
    TRY(require_whole(self));
    TRY(tree_check(write->entries));
    write->arrays = malloc(write->entries->count * sizeof *write->arrays);
    write->pairs = malloc(write->entries->count * sizeof *write->pairs);
    write->pair_nodes = malloc(write->entries->count * sizeof *write->pair_nodes);
    if (!write->arrays || !write->pairs || !write->pair_nodes)
        return fail_memory();
    TRY(place_node(write, 0, 0));
    TRY(gpu_await_tree(write->entries, wait));
    TRY(draft_reach(self->weights, &self->draft, tree_first_gpu(write->entries), wait));
    self->failure = write_arrays(write, wait);
    for (const placed_array *each = write->arrays; each < write->arrays + write->count; each++)
        if (each->claim) /* also after a failure, which the commit reports, so that no rank waits */
            claim_finish(each->claim);
    fault_point("stream.written");
    return self->failure;
}

rlshm_result rlshm_draft_write(rlshm_draft *draft, const rlshm_tree *entries, const rlshm_shard *shards,
                               double timeout_s) {
    AUTO(entry_write_deinit) entry_write write = {.draft = draft, .entries = entries, .shards = shards};
    waiter wait = waiter_start(timeout_s);
    return add_context(draft, write_entries(&write, &wait));
}

/* ---- Ending ---- */

static rlshm_result commit(rlshm_draft *self, rlshm_result own, uint64_t *version, waiter *wait) {
    const mapping *buffer = self->draft.buffer;
    TRY(blocks_check(&self->blocks, own, self->stored, self->first_tied, self->options.group, wait));
    if (self->options.group)
        return shared_draft_commit(self->weights, &self->draft, self->stored, &self->options, version, wait);
    bool digests = wants_digest(self->options.digest, &self->draft);
    if (digests && !self->digests_copies)
        TRY(digest_object(buffer->base + OBJECT_OFFSET, buffer->bytes - OBJECT_OFFSET, self->stored, 0, 1,
                          &self->digest));
    return draft_commit_alone(self->weights, &self->draft, digests ? &self->digest : NULL, &self->options,
                              version, wait);
}

static rlshm_result end(rlshm_draft *self, const char *reason, uint64_t *version, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    TRY(require_open(self));
    self->has_ended = true;
    rlshm_result own =
        reason ? fail(RLSHM_E_STAGE, "its stream ended with %.400s", reason) : require_whole(self);
    rlshm_result result = commit(self, own, version, &wait);
    draft_deinit(&self->draft);
    return result;
}

rlshm_result rlshm_draft_commit(rlshm_draft *draft, uint64_t *version, double timeout_s) {
    uint64_t number = draft->options.version;
    TRY(add_context(draft, end(draft, NULL, &number, timeout_s)));
    if (version)
        *version = number;
    return RLSHM_OK;
}

void rlshm_draft_abandon(rlshm_draft *draft, const char *reason, double timeout_s) {
    end(draft, reason, &(uint64_t){0}, timeout_s);
}
