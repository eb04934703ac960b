/* Choosing the types that a version's arrays are stored as. */
#include <fnmatch.h>

#include "weights/weights.h"

#define PATH_BYTES ((size_t)RLSHM_MAX_DEPTH * (MAX_KEY_BYTES + 1) + 1)

typedef struct {
    const rlshm_tree *tree;
    const rlshm_publish_options *options;
    rlshm_dtype *dtypes; /* NULL if they are not wanted */
    bool *has_matched;   /* for each pattern; NULL if that is not wanted */
    char *path;          /* of the node that is being visited; NULL if there are no patterns */
} cast_walk;

/* An 8-bit float is quantized, and means nothing without its scale. Scalars and hidden arrays are not
 * parameters. */
static rlshm_dtype cast_of(const cast_walk *walk, size_t index) {
    const rlshm_node *node = &walk->tree->nodes[index];
    const rlshm_publish_options *options = walk->options;
    if (!dtype_is_wide_float(node->array.dtype) || node->form != RLSHM_FORM_PLAIN ||
        (options->keeps_type && options->keeps_type[index]))
        return 0;
    for (const rlshm_cast *cast = options->casts; cast && cast->pattern; cast++)
        if (fnmatch(cast->pattern, walk->path, 0) == 0)
            return cast->dtype;
    return options->dtype;
}

/* Visits a node whose path has `length` bytes. Returns the index that follows its descendants. */
static size_t visit(const cast_walk *walk, size_t index, size_t length) {
    const rlshm_node *node = &walk->tree->nodes[index];
    bool is_tensor = node->kind == RLSHM_ARRAY || node->form == RLSHM_FORM_PACKED;
    for (size_t i = 0; is_tensor && walk->has_matched && walk->options->casts[i].pattern; i++)
        if (!walk->has_matched[i])
            walk->has_matched[i] = fnmatch(walk->options->casts[i].pattern, walk->path, 0) == 0;
    if (node->form == RLSHM_FORM_PACKED)
        return tree_skip(walk->tree, index);
    if (node->kind == RLSHM_ARRAY && walk->dtypes)
        walk->dtypes[index] = cast_of(walk, index);
    size_t child = index + 1;
    for (uint32_t position = 0; position < node_children(node); position++) {
        const rlshm_node *step = &walk->tree->nodes[child];
        const char *dot = length ? "." : "";
        int added = 0;
        if (walk->path && step->key && !node_names_type(node))
            added = snprintf(walk->path + length, PATH_BYTES - length, "%s%s", dot, step->key);
        else if (walk->path && !step->key)
            added = snprintf(walk->path + length, PATH_BYTES - length, "%s%" PRId64, dot,
                             node->kind == RLSHM_DICT ? step->index : position);
        child = visit(walk, child, length + (size_t)added);
    }
    return child;
}

rlshm_result casts_choose(const rlshm_tree *tree, const rlshm_publish_options *options, rlshm_dtype **out) {
    bool are_floats = !options->dtype || dtype_is_float(options->dtype);
    for (const rlshm_cast *cast = options->casts; cast && cast->pattern; cast++)
        are_floats &= !cast->dtype || dtype_is_float(cast->dtype);
    if (!are_floats)
        return fail(RLSHM_E_SCHEMA, "dtype= must be a floating-point type");
    *out = NULL;
    if (!options->dtype && !options->casts)
        return RLSHM_OK;
    AUTO_FREE rlshm_dtype *dtypes = calloc(tree->count, sizeof *dtypes);
    AUTO_FREE char *path = options->casts ? calloc(PATH_BYTES, 1) : NULL;
    if (!dtypes || (options->casts && !path))
        return fail_memory();
    visit(&(cast_walk){.tree = tree, .options = options, .dtypes = dtypes, .path = path}, 0, 0);
    *out = TAKE(dtypes);
    return RLSHM_OK;
}

rlshm_result casts_check_patterns(const rlshm_tree *tree, const rlshm_publish_options *options) {
    size_t count = 0;
    while (options->casts && options->casts[count].pattern)
        count++;
    if (count == 0)
        return RLSHM_OK;
    AUTO_FREE bool *has_matched = calloc(count, sizeof *has_matched);
    AUTO_FREE char *path = calloc(PATH_BYTES, 1);
    if (!has_matched || !path)
        return fail_memory();
    visit(&(cast_walk){.tree = tree, .options = options, .has_matched = has_matched, .path = path}, 0, 0);
    for (size_t i = 0; i < count; i++)
        if (!has_matched[i] && strcmp(options->casts[i].pattern, "*") != 0)
            return fail(
                RLSHM_E_SCHEMA,
                "the pattern \"%.200s\" of dtype= matches no key: it must match a whole key, so it may "
                "need a * at each end",
                options->casts[i].pattern);
    return RLSHM_OK;
}

rlshm_result version_plan_init(object_plan *plan, const rlshm_tree *tree,
                               const rlshm_publish_options *options, bool lacks_data) {
    AUTO_FREE rlshm_dtype *dtypes = NULL;
    TRY(tree_check(tree));
    TRY(casts_choose(tree, options, &dtypes));
    if (!lacks_data) /* a rank's layout for a stream may have only some of the keys */
        TRY(casts_check_patterns(tree, options));
    object_style style = {
        .lacks_data = lacks_data, .keeps_offsets = true, .shards = options->shards, .dtypes = dtypes};
    return object_plan_of_checked(plan, tree, style);
}
