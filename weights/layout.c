/* The layout of a streamed version: where it comes from, and finding its nodes. */
#include "tensor/codec.h"
#include "weights/stream.h"

void stream_layout_deinit(stream_layout *layout) {
    object_plan_deinit(&layout->own);
    object_plan_deinit(&layout->plan);
    rlshm_view_discard(layout->previous);
    tree_free_nodes(&layout->joined);
    for (int rank = 0; rank < MAX_RANKS; rank++)
        free(layout->others[rank]);
}

static rlshm_result plan_like(object_plan *plan, const rlshm_tree *like,
                              const rlshm_publish_options *options) {
    TRY(version_plan_init(plan, like, options, true));
    if (like->nodes[0].kind != RLSHM_DICT || node_names_type(like->nodes))
        return fail(RLSHM_E_SCHEMA, "a version that is streamed is a dict, and like= is %s",
                    kind_name(like->nodes[0].kind));
    for (size_t i = 0; i < like->count; i++)
        if (like->nodes[i].form == RLSHM_FORM_HIDDEN && !like->nodes[i].array.data &&
            array_elements(&like->nodes[i].array) > 0)
            return fail(RLSHM_E_SCHEMA, "%s is hidden, and has no data", PATH_TEXT(like, i));
    return RLSHM_OK;
}

/* The newest version's types stand, since only a `like` knows which arrays must keep theirs. So a cast must
 * be one that was made before: some array that it applies to has that type. */
static rlshm_result check_casts_were_made(const rlshm_tree *previous, const rlshm_publish_options *options) {
    AUTO_FREE rlshm_dtype *dtypes = NULL;
    unsigned wanted = 0, found = 0;
    TRY(casts_choose(previous, options, &dtypes));
    for (size_t i = 0; dtypes && i < previous->count; i++) {
        wanted |= dtypes[i] ? 1U << dtypes[i] : 0;
        found |= dtypes[i] && dtypes[i] == previous->nodes[i].array.dtype ? 1U << dtypes[i] : 0;
    }
    if (wanted == found)
        return RLSHM_OK;
    return fail(RLSHM_E_SCHEMA,
                "dtype= asks for %s, unlike the newest version: give like= to change the types",
                rlshm_dtype_name((rlshm_dtype)__builtin_ctz(wanted & ~found)));
}

static rlshm_result plan_like_newest(stream_layout *layout, rlshm_weights *weights,
                                     const rlshm_publish_options *options, waiter *wait) {
    uint64_t newest;
    TRY(rlshm_weights_version(weights, &newest, waiter_left_s(wait)));
    if (newest == 0)
        return fail(RLSHM_E_SCHEMA, "the first version needs like=, with its keys, shapes and types");
    TRY(weights_borrow(weights, (rlshm_pull_options){0}, wait, &layout->previous));
    TRY(check_casts_were_made(layout->previous->stored, options));
    return plan_like(&layout->plan, layout->previous->stored, &(rlshm_publish_options){0});
}

/* ---- Joining the ranks' layouts ---- */

/* An array's offset is the node that it is tied to, so tied arrays decode to the same address. */
static rlshm_result encode_layout(const object_plan *plan, char **data, uint64_t *bytes) {
    AUTO_FREE uint64_t *ties = malloc(plan->stored.count * sizeof *ties);
    *data = malloc(plan->tree_bytes);
    if (!ties || !*data)
        return fail_memory();
    for (size_t i = 0; i < plan->stored.count; i++)
        ties[i] = plan->first_tied[i];
    tree_encode(&plan->stored, ties, *data);
    *bytes = plan->tree_bytes;
    return RLSHM_OK;
}

/* A child of the root of one rank's layout. */
typedef struct {
    const rlshm_tree *tree;
    size_t node, end;
    int rank;
    bool is_repeat; /* a lower rank has its key */
} rank_entry;

static int compare_by_rank(const void *left, const void *right) {
    const rank_entry *a = left, *b = right;
    return a->rank != b->rank ? COMPARE(a->rank, b->rank) : COMPARE(a->node, b->node);
}

static int compare_by_key(const void *left, const void *right) {
    const rank_entry *a = left, *b = right;
    int order = node_compare_keys(&a->tree->nodes[a->node], &b->tree->nodes[b->node]);
    return order ? order : compare_by_rank(a, b);
}

static rlshm_result check_same(const rank_entry *a, const rank_entry *b) {
    for (size_t i = a->node, j = b->node; i < a->end; i++, j++) {
        const rlshm_node *own = &a->tree->nodes[i], *other = &b->tree->nodes[j];
        if (own->kind != other->kind || node_children(own) != node_children(other) ||
            node_compare_keys(own, other) != 0)
            return fail(RLSHM_E_SCHEMA, "like= has another %s on rank %d than on rank %d",
                        PATH_TEXT(a->tree, i), b->rank, a->rank);
        if (own->kind == RLSHM_ARRAY &&
            (own->array.dtype != other->array.dtype || !array_has_shape(&own->array, 0, &other->array)))
            return fail(RLSHM_E_SCHEMA, "%s is %s on rank %d, and %s on rank %d", PATH_TEXT(a->tree, i),
                        ARRAY_TEXT(&own->array), a->rank, ARRAY_TEXT(&other->array), b->rank);
    }
    return RLSHM_OK;
}

static void append_entry(rlshm_tree *joined, const rlshm_node *nodes, size_t count) {
    memcpy((rlshm_node *)joined->nodes + joined->count, nodes, count * sizeof *nodes);
    ((rlshm_node *)joined->nodes)->children++;
    joined->count += count;
}

/* Takes each key from the lowest rank that has it, and the hidden arrays from rank 0. */
static rlshm_result join_layouts(stream_layout *layout, int ranks) {
    size_t most = 1, count = 0;
    for (int rank = 0; rank < ranks; rank++)
        most += layout->others[rank] ? layout->others[rank]->count : 0;
    AUTO_FREE rank_entry *entries = malloc(most * sizeof *entries);
    rlshm_node *nodes = malloc(most * sizeof *nodes);
    layout->joined = (rlshm_tree){nodes, 1};
    if (!entries || !nodes)
        return fail_memory();
    nodes[0] = (rlshm_node){.kind = RLSHM_DICT};
    for (int rank = 0; rank < ranks; rank++) {
        const rlshm_tree *tree = layout->others[rank];
        for (size_t node = 1; tree && node < tree->count && tree->nodes[node].form != RLSHM_FORM_HIDDEN;
             node = entries[count++].end)
            entries[count] =
                (rank_entry){.tree = tree, .node = node, .end = tree_skip(tree, node), .rank = rank};
    }
    qsort(entries, count, sizeof *entries, compare_by_key);
    for (rank_entry *each = entries + 1; each < entries + count; each++) {
        each->is_repeat =
            !node_compare_keys(&each[-1].tree->nodes[each[-1].node], &each->tree->nodes[each->node]);
        TRY(each->is_repeat ? check_same(each - 1, each) : RLSHM_OK);
    }
    qsort(entries, count, sizeof *entries, compare_by_rank);
    for (const rank_entry *each = entries; each < entries + count; each++)
        if (!each->is_repeat)
            append_entry(&layout->joined, &each->tree->nodes[each->node], each->end - each->node);
    const rlshm_tree *own = layout->own.source;
    for (size_t node = 0; own && node < own->count; node++)
        if (own->nodes[node].form == RLSHM_FORM_HIDDEN)
            append_entry(&layout->joined, &own->nodes[node], 1);
    return plan_like(&layout->plan, &layout->joined, &(rlshm_publish_options){0});
}

static rlshm_result plan_for_ranks(stream_layout *layout, rlshm_weights *weights, const rank_bytes *all,
                                   const rlshm_publish_options *options, waiter *wait) {
    bool has_like = false;
    for (int rank = 0; rank < options->group->size; rank++) {
        if (!all->bytes[rank])
            continue;
        TRY(tree_decode(all->data[rank], all->bytes[rank], all->data[rank], UINT64_MAX,
                        &layout->others[rank]));
        has_like = true;
    }
    TRY(has_like ? join_layouts(layout, options->group->size)
                 : plan_like_newest(layout, weights, options, wait));
    return casts_check_patterns(&layout->plan.stored, options);
}

rlshm_result stream_layout_init(stream_layout *layout, rlshm_weights *weights, const rlshm_tree *like,
                                const rlshm_publish_options *options, waiter *wait, rlshm_result *planned) {
    rlshm_group *group = options->group;
    *planned = job_require_writable(weights->resource.job);
    if (!group) {
        TRY(*planned);
        TRY(like ? plan_like(&layout->plan, like, options)
                 : plan_like_newest(layout, weights, options, wait));
        return casts_check_patterns(&layout->plan.stored, options);
    }
    AUTO(rank_bytes_deinit) rank_bytes all = {0};
    group_call call = group_call_of("a stream (version=%" PRIu64 ", digest=%d) to \"%s\"", options->version,
                                    (int)options->digest, weights->resource.name);
    if (like && *planned == RLSHM_OK)
        *planned = plan_like(&layout->own, like, options);
    if (like && *planned == RLSHM_OK)
        *planned = encode_layout(&layout->own, &all.data[group->rank], &all.bytes[group->rank]);
    TRY(group_exchange(group, &call, *planned, &all, wait));
    if (group->rank == 0)
        *planned = plan_for_ranks(layout, weights, &all, options, wait);
    return RLSHM_OK;
}

/* ---- Finding nodes ---- */

struct child_entry {
    uint32_t parent, node;
    const char *key; /* NULL for an integer key or a position, which is in `index` */
    int64_t index;
};

static struct child_entry child_entry_of(const rlshm_tree *tree, uint32_t parent, const rlshm_node *child,
                                         uint32_t position) {
    if (tree->nodes[parent].kind != RLSHM_DICT)
        return (struct child_entry){.parent = parent, .index = position};
    return (struct child_entry){.parent = parent, .key = child->key, .index = child->index};
}

static int compare_children(const void *left, const void *right) {
    const struct child_entry *a = left, *b = right;
    if (a->parent != b->parent)
        return COMPARE(a->parent, b->parent);
    return node_compare_keys(&(rlshm_node){.key = a->key, .index = a->index},
                             &(rlshm_node){.key = b->key, .index = b->index});
}

rlshm_result child_index_init(child_index *index, const rlshm_tree *tree) {
    *index = (child_index){.tree = tree, .children = calloc(tree->count, sizeof *index->children)};
    if (!index->children)
        return fail_memory();
    for (uint32_t parent = 0; parent < tree->count; parent++)
        for (uint32_t position = 0, child = parent + 1; position < node_children(&tree->nodes[parent]);
             position++, child = (uint32_t)tree_skip(tree, child)) {
            index->children[child - 1] = child_entry_of(tree, parent, &tree->nodes[child], position);
            index->children[child - 1].node = child;
        }
    qsort(index->children, tree->count - 1, sizeof *index->children, compare_children);
    return RLSHM_OK;
}

uint32_t child_index_find(const child_index *index, uint32_t parent, const rlshm_node *like,
                          uint32_t position) {
    struct child_entry wanted = child_entry_of(index->tree, parent, like, position);
    const struct child_entry *found =
        bsearch(&wanted, index->children, index->tree->count - 1, sizeof wanted, compare_children);
    return found ? found->node : 0;
}
