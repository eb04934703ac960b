#include "tensor/tree.h"

#include "base/checksum.h"
#include "base/error.h"
#include "base/random.h"

const char *kind_name(rlshm_kind kind) {
    static const char *const names[] = {"an array", "a dict", "a list",  "a tuple", "None",
                                        "a bool",   "an int", "a float", "a str",   "bytes"};
    return names[kind];
}

size_t tree_skip(const rlshm_tree *tree, size_t node) {
    for (uint64_t open = 1; open > 0 && node < tree->count; open--)
        open += node_children(&tree->nodes[node++]);
    return node;
}

rlshm_result tree_without_hidden(const rlshm_tree *tree, rlshm_tree *out) {
    size_t count = tree->count;
    while (count > 1 && tree->nodes[count - 1].form == RLSHM_FORM_HIDDEN)
        count--;
    rlshm_node *nodes = malloc(count * sizeof *nodes);
    if (!nodes)
        return fail_memory();
    memcpy(nodes, tree->nodes, count * sizeof *nodes);
    nodes[0].children -= (uint32_t)(tree->count - count);
    *out = (rlshm_tree){nodes, count};
    return RLSHM_OK;
}

const char *rlshm_tree_path(const rlshm_tree *tree, size_t node, char *buffer, size_t size) {
    size_t used = 0;
    snprintf(buffer, size, "the top level");
    for (size_t parent = 0; parent < node && node < tree->count && used < size;) {
        size_t child = parent + 1, position = 0;
        for (size_t next; (next = tree_skip(tree, child)) <= node; child = next)
            position++;
        const rlshm_node *step = &tree->nodes[child];
        bool keyed = tree->nodes[parent].kind == RLSHM_DICT;
        if ((keyed || node_is_named_tuple(&tree->nodes[parent])) && step->key)
            used += (size_t)snprintf(buffer + used, size - used, "%s%s", used ? "." : "", step->key);
        else
            used += (size_t)snprintf(buffer + used, size - used, "[%" PRId64 "]",
                                     keyed ? step->index : (int64_t)position);
        parent = child;
    }
    return buffer;
}

int node_compare_keys(const rlshm_node *a, const rlshm_node *b) {
    if (a->key && b->key)
        return strcmp(a->key, b->key);
    if (a->key || b->key)
        return a->key ? 1 : -1; /* integer keys sort first */
    return COMPARE(a->index, b->index);
}

static int compare_keys_at(const void *a, const void *b, void *nodes) {
    return node_compare_keys((rlshm_node *)nodes + *(const uint32_t *)a,
                             (rlshm_node *)nodes + *(const uint32_t *)b);
}

/* Returns the indices of a container's children, in tree order or sorted by key. Release them with free(). */
static uint32_t *list_children(const rlshm_tree *tree, size_t parent, bool by_key) {
    uint32_t count = tree->nodes[parent].children;
    uint32_t *children = calloc((size_t)count + 1, sizeof *children);
    if (!children)
        return NULL;
    for (size_t i = 0, child = parent + 1; i < count; i++, child = tree_skip(tree, child))
        children[i] = (uint32_t)child;
    if (by_key)
        qsort_r(children, count, sizeof *children, compare_keys_at, (void *)tree->nodes);
    return children;
}

static bool form_fits(const rlshm_tree *tree, size_t index, int depth) {
    const rlshm_node *node = &tree->nodes[index];
    switch (node->form) {
    case RLSHM_FORM_NAMED:
        return node->kind == RLSHM_TUPLE;
    case RLSHM_FORM_BATCH:
        return node->kind == RLSHM_DICT &&
               array_check(&(rlshm_array){
                   .dtype = RLSHM_BOOL, .ndim = node->array.ndim, .shape = node->array.shape}) == RLSHM_OK;
    case RLSHM_FORM_SCALAR:
        return node->kind == RLSHM_REAL || (node->kind == RLSHM_ARRAY && node->array.ndim == 0);
    case RLSHM_FORM_BIG_INTEGER:
        return node->kind == RLSHM_TEXT;
    case RLSHM_FORM_HIDDEN:
        return node->kind == RLSHM_ARRAY && depth == 1 && tree->nodes[0].kind == RLSHM_DICT &&
               (index + 1 == tree->count || node[1].form == RLSHM_FORM_HIDDEN);
    case RLSHM_FORM_CONVERTIBLE:
        return node->kind == RLSHM_ARRAY;
    case RLSHM_FORM_TEXT:
    case RLSHM_FORM_BYTES:
        return node->kind == RLSHM_ARRAY && node->array.ndim == 1 && node->array.dtype == RLSHM_UINT8;
    case RLSHM_FORM_RAGGED:
        return node->kind == RLSHM_ARRAY && node->array.ndim > 0;
    case RLSHM_FORM_TYPED:
    case RLSHM_FORM_PACKED:
        return node->kind == RLSHM_DICT && node->children == 1 && index + 1 < tree->count && node[1].key;
    default:
        return false;
    }
}

static rlshm_result check_structure(const rlshm_tree *tree) {
    uint32_t left[RLSHM_MAX_DEPTH + 1] = {1}; /* children still to come at each depth */
    int depth = 0;
    for (size_t i = 0; i < tree->count; i++) {
        const rlshm_node *node = &tree->nodes[i];
        if (depth < 0 || (unsigned)node->kind > RLSHM_BYTES)
            return fail(RLSHM_E_SCHEMA, "node %zu of the tree has no parent or an unknown kind", i);
        if (node->form != RLSHM_FORM_PLAIN && !form_fits(tree, i, depth))
            return fail(RLSHM_E_SCHEMA, "node %zu of the tree cannot have the form %d", i, node->form);
        if (node->key && strnlen(node->key, MAX_KEY_BYTES + 1) > MAX_KEY_BYTES)
            return fail(RLSHM_E_SCHEMA, "the key \"%.40s...\" is longer than %d bytes", node->key,
                        MAX_KEY_BYTES);
        left[depth]--;
        if (node_children(node) > 0) {
            if (depth == RLSHM_MAX_DEPTH)
                return fail(RLSHM_E_SCHEMA, "%s is nested deeper than %d levels", PATH_TEXT(tree, i),
                            RLSHM_MAX_DEPTH);
            left[++depth] = node->children;
        }
        while (depth >= 0 && left[depth] == 0)
            depth--;
    }
    return depth < 0 ? RLSHM_OK
                     : fail(RLSHM_E_SCHEMA, "the tree has fewer nodes than its containers have children");
}

/* A hash set of nodes, which finds equal ones in linear time. A small one needs no allocation. */
typedef struct {
    uint32_t *slots; /* a node plus 1, or 0 */
    size_t mask;
    uint32_t few[64];
} node_set;

static rlshm_result node_set_init(node_set *set, size_t count) {
    size_t size = COUNT_OF(set->few);
    while (size < 2 * count)
        size *= 2;
    set->mask = size - 1;
    set->slots =
        size > COUNT_OF(set->few) ? calloc(size, sizeof *set->slots) : memset(set->few, 0, sizeof set->few);
    return set->slots ? RLSHM_OK : fail_memory();
}

static void node_set_deinit(node_set *set) {
    if (set->slots != set->few)
        free(set->slots);
}

/* Returns an earlier node that compares equal, or else adds this one and returns it. */
ALWAYS_INLINE uint32_t node_set_add(node_set *set, const rlshm_node *nodes, uint32_t node, uint64_t hash,
                                    int (*compare)(const rlshm_node *a, const rlshm_node *b)) {
    for (;; hash++) {
        uint32_t *slot = &set->slots[hash & set->mask];
        if (!*slot)
            *slot = node + 1;
        if (*slot == node + 1 || compare(&nodes[*slot - 1], &nodes[node]) == 0)
            return *slot - 1;
    }
}

static uint64_t hash_number(uint64_t number) {
    return random_next(&(rng){number});
}

static rlshm_result check_keys(const rlshm_tree *tree, size_t dict) {
    uint32_t count = tree->nodes[dict].children;
    if (count < 2)
        return RLSHM_OK;
    AUTO(node_set_deinit) node_set seen;
    TRY(node_set_init(&seen, count));
    for (uint32_t i = 0, child = (uint32_t)dict + 1; i < count;
         i++, child = (uint32_t)tree_skip(tree, child)) {
        const rlshm_node *node = &tree->nodes[child];
        uint64_t hash =
            node->key ? checksum(node->key, strlen(node->key), 0) : hash_number((uint64_t)node->index);
        if (node_set_add(&seen, tree->nodes, child, hash, node_compare_keys) != child)
            return fail(RLSHM_E_SCHEMA, "%s is given twice", PATH_TEXT(tree, child));
    }
    return RLSHM_OK;
}

rlshm_result tree_check(const rlshm_tree *tree) {
    if (!tree || tree->count == 0 || tree->count > RLSHM_MAX_NODES)
        return fail(RLSHM_E_SCHEMA, "a tree has 1 to %d nodes", RLSHM_MAX_NODES);
    TRY(check_structure(tree));
    for (size_t i = 0; i < tree->count; i++) {
        const rlshm_node *node = &tree->nodes[i];
        if (node->kind == RLSHM_DICT || node_is_named_tuple(node))
            TRY(check_keys(tree, i));
        if (node->kind == RLSHM_ARRAY && array_check(&node->array) != RLSHM_OK)
            return fail_within(RLSHM_E_SCHEMA, "%s", PATH_TEXT(tree, i));
    }
    return RLSHM_OK;
}

typedef struct {
    const rlshm_tree *given, *stored;
    const char *given_as;
    uint32_t *partner;
    bool is_partial;
} matching;

/* Two nodes can match if their kinds are of one family: array, dict, sequence or plain value. */
static rlshm_kind family_of(rlshm_kind kind) {
    return kind == RLSHM_TUPLE ? RLSHM_LIST : MIN(kind, RLSHM_NONE);
}

static rlshm_result match_node(const matching *match, size_t given, size_t stored);

/* True if the stored container has the given one's keys in their order, and after them only hidden arrays. */
static bool has_same_order(const matching *match, size_t given, size_t stored) {
    uint32_t count = match->given->nodes[given].children,
             stored_count = match->stored->nodes[stored].children;
    size_t b = stored + 1;
    if (count > stored_count)
        return false;
    for (size_t i = 0, a = given + 1; i < count;
         i++, a = tree_skip(match->given, a), b = tree_skip(match->stored, b))
        if (node_compare_keys(&match->given->nodes[a], &match->stored->nodes[b]) != 0)
            return false;
    return count == stored_count || match->stored->nodes[b].form == RLSHM_FORM_HIDDEN;
}

static rlshm_result match_in_order(const matching *match, size_t given, size_t stored) {
    for (size_t i = 0, a = given + 1, b = stored + 1; i < match->given->nodes[given].children;
         i++, a = tree_skip(match->given, a), b = tree_skip(match->stored, b))
        TRY(match_node(match, a, b));
    return RLSHM_OK;
}

static rlshm_result match_children(const matching *match, size_t given, size_t stored) {
    const rlshm_node *given_nodes = match->given->nodes, *stored_nodes = match->stored->nodes;
    bool by_key = given_nodes[given].kind == RLSHM_DICT ||
                  (node_is_named_tuple(&given_nodes[given]) && node_is_named_tuple(&stored_nodes[stored]));
    if (has_same_order(match, given, stored))
        return match_in_order(match, given, stored);
    AUTO_FREE uint32_t *a = list_children(match->given, given, by_key);
    AUTO_FREE uint32_t *b = list_children(match->stored, stored, by_key);
    if (!a || !b)
        return fail_memory();
    uint32_t a_count = given_nodes[given].children, b_count = stored_nodes[stored].children;
    bool may_differ = match->is_partial && by_key && !node_names_type(&given_nodes[given]) &&
                      !node_names_type(&stored_nodes[stored]);
    for (size_t i = 0, j = 0; i < a_count || j < b_count;) {
        int order = 0;
        if (i == a_count || j == b_count)
            order = i == a_count ? 1 : -1;
        else if (by_key)
            order = node_compare_keys(&given_nodes[a[i]], &stored_nodes[b[j]]);
        if (order != 0 && (may_differ || (order > 0 && stored_nodes[b[j]].form == RLSHM_FORM_HIDDEN))) {
            i += order < 0;
            j += order > 0;
            continue;
        }
        if (order < 0)
            return fail(RLSHM_E_SCHEMA, "there is no field %s, but %s has one", PATH_TEXT(match->given, a[i]),
                        match->given_as);
        if (order > 0)
            return fail(RLSHM_E_SCHEMA, "field %s is missing from %s", PATH_TEXT(match->stored, b[j]),
                        match->given_as);
        TRY(match_node(match, a[i++], b[j++]));
    }
    return RLSHM_OK;
}

static rlshm_result match_node(const matching *match, size_t given, size_t stored) {
    const rlshm_node *given_node = &match->given->nodes[given], *stored_node = &match->stored->nodes[stored];
    match->partner[given] = (uint32_t)stored;
    if (family_of(given_node->kind) != family_of(stored_node->kind))
        return fail(RLSHM_E_SCHEMA, "%s is %s, but %s has %s", PATH_TEXT(match->stored, stored),
                    kind_name(stored_node->kind), match->given_as, kind_name(given_node->kind));
    if (given_node->form == FORM_FLATTENED &&
        array_elements(&given_node->array) == array_elements(&stored_node->array))
        return RLSHM_OK;
    if (given_node->kind == RLSHM_ARRAY && !array_has_shape(&given_node->array, 0, &stored_node->array))
        return fail(RLSHM_E_SCHEMA, "field %s is %s, but %s has %s", PATH_TEXT(match->stored, stored),
                    ARRAY_TEXT(&stored_node->array), match->given_as, ARRAY_TEXT(&given_node->array));
    return kind_is_container(given_node->kind) ? match_children(match, given, stored) : RLSHM_OK;
}

rlshm_result tree_match(const rlshm_tree *given, const rlshm_tree *stored, const char *given_as,
                        uint32_t *partner) {
    matching match = {.given = given, .stored = stored, .given_as = given_as, .partner = partner};
    return match_node(&match, 0, 0);
}

rlshm_result tree_match_common(const rlshm_tree *given, const rlshm_tree *stored, const char *given_as,
                               uint32_t *partner) {
    matching match = {
        .given = given, .stored = stored, .given_as = given_as, .partner = partner, .is_partial = true};
    for (size_t i = 0; i < given->count; i++)
        partner[i] = NO_PARTNER;
    return match_node(&match, 0, 0);
}

static int compare_memory(const rlshm_node *a, const rlshm_node *b) {
    return array_compare_memory(&a->array, &b->array);
}

/* Empty arrays and views of one array may share an address in their thousands, so the shape counts too. */
static uint64_t hash_memory(const rlshm_array *array) {
    uint64_t hash = (uintptr_t)array->data;
    for (int axis = 0; axis < array->ndim; axis++)
        hash = hash * 31 + (uint64_t)array->shape[axis];
    return hash_number(hash);
}

rlshm_result tree_find_ties(const rlshm_tree *tree, uint32_t *first) {
    AUTO(node_set_deinit) node_set seen;
    TRY(node_set_init(&seen, tree->count));
    for (uint32_t i = 0; i < tree->count; i++) {
        const rlshm_node *node = &tree->nodes[i];
        first[i] = node->kind == RLSHM_ARRAY && node->array.data
                       ? node_set_add(&seen, tree->nodes, i, hash_memory(&node->array), compare_memory)
                       : i;
    }
    return RLSHM_OK;
}
