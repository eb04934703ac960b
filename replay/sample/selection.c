#include "replay/sample/selection.h"

#include "base/options.h"
#include "replay/fetch.h"
#include "replay/fields/variable.h"
#include "tensor/codec.h"

/* A selection's tree while it is built. Its nodes point into the table's schema and the caller's names. */
typedef struct {
    const table_layout *layout;
    rlshm_selection *selection;
    rlshm_node *nodes;
    size_t node_count;
    const bool *wanted; /* by field; NULL keeps every field, and empty containers too */
} tree_draft;

/* Copies the subtree at `node`, without the fields that are not wanted and the containers that this leaves
 * empty. Returns whether anything is left of it. */
static bool copy_subtree(tree_draft *draft, size_t node) {
    const table_layout *layout = draft->layout;
    const rlshm_node *original = &layout->schema->nodes[node];
    size_t at = draft->node_count++;
    rlshm_node *copy = &draft->nodes[at];
    *copy = *original;
    copy->children = 0;
    for (size_t i = 0, child = node + 1; i < node_children(original); i++) {
        copy->children += copy_subtree(draft, child);
        child = tree_skip(layout->schema, child);
    }
    bool is_kept = copy->children > 0 || !draft->wanted;
    if (original->kind == RLSHM_ARRAY) {
        size_t f = 0;
        while (layout->fields[f].node != node)
            f++;
        table_layout *outputs = &draft->selection->outputs;
        is_kept = !draft->wanted || draft->wanted[f];
        if (is_kept && outputs->field_count < RLSHM_MAX_FIELDS) {
            draft->selection->sources[outputs->field_count] = (uint16_t)f;
            outputs->fields[outputs->field_count] = layout->fields[f];
            outputs->fields[outputs->field_count].node = (uint32_t)at;
        }
        outputs->field_count += is_kept;
    }
    if (!is_kept)
        draft->node_count = at;
    return is_kept;
}

/* Finds the field or branch with this path, and marks its fields in `wanted`. */
static rlshm_result find_branch(const table_layout *layout, const char *option, const char *path,
                                bool *wanted, size_t *out) {
    char own[MAX_ENDS_BYTES];
    bool is_found = false;
    for (size_t f = 0; f < layout->field_count; f++)
        if (path_is_within(rlshm_tree_path(layout->schema, layout->fields[f].node, own, sizeof own), path))
            is_found = wanted[f] = true;
    *out = 1;
    while (is_found && *out < layout->schema->count &&
           strcmp(rlshm_tree_path(layout->schema, *out, own, sizeof own), path) != 0)
        ++*out;
    return is_found ? RLSHM_OK : fail(RLSHM_E_SCHEMA, "%s names %s, which is not a field", option, path);
}

static rlshm_result add_own_fields(tree_draft *draft, const char *const *paths,
                                   const rlshm_selection *usual) {
    bool wanted[RLSHM_MAX_FIELDS] = {0};
    if (paths && !*paths)
        return fail(RLSHM_E_SCHEMA, "fields= names no field");
    for (const char *const *path = paths; path && *path; path++)
        TRY(find_branch(draft->layout, "fields=", *path, wanted, &(size_t){0}));
    for (size_t i = 0; !paths && usual && i < usual->own_count; i++)
        wanted[usual->sources[i]] = true;
    draft->wanted = paths || (usual && usual->own_count < draft->layout->field_count) ? wanted : NULL;
    copy_subtree(draft, 0);
    draft->wanted = NULL;
    draft->selection->own_count = draft->selection->outputs.field_count;
    return RLSHM_OK;
}

static rlshm_result add_future_field(tree_draft *draft, const rlshm_future_field *future) {
    const rlshm_tree *schema = draft->layout->schema;
    const rlshm_tree so_far = {.nodes = draft->nodes, .count = draft->node_count};
    size_t source, at = draft->node_count;
    if (draft->nodes[0].kind != RLSHM_DICT || node_names_type(&draft->nodes[0]))
        return fail(RLSHM_E_SCHEMA, "future= adds keys to a batch, so the table's rows must be plain dicts");
    if (!*future->name || !future->field)
        return fail(RLSHM_E_SCHEMA, "each entry of future= has a name and a field");
    for (size_t child = 1; child < at; child = tree_skip(&so_far, child))
        if (draft->nodes[child].key && strcmp(draft->nodes[child].key, future->name) == 0)
            return fail(RLSHM_E_SCHEMA,
                        "future= would add %s, which the batch has already: choose another name, or leave "
                        "that field out with fields=",
                        future->name);
    TRY(find_branch(draft->layout, "future=", future->field, (bool[RLSHM_MAX_FIELDS]){0}, &source));
    if (source == schema->count)
        return fail(RLSHM_E_SCHEMA, "future= names %s, which is only a part of a key", future->field);
    rlshm_node *larger = realloc(draft->nodes, (at + schema->count) * sizeof *larger);
    if (!larger)
        return fail_memory();
    draft->nodes = larger;
    copy_subtree(draft, source);
    draft->nodes[at].key = future->name;
    draft->nodes[0].children++;
    if (draft->selection->outputs.field_count > RLSHM_MAX_FIELDS)
        return fail(RLSHM_E_SCHEMA, "with future=, a batch would have more than %d arrays", RLSHM_MAX_FIELDS);
    return RLSHM_OK;
}

static void tree_draft_deinit(tree_draft *draft) {
    free(draft->nodes);
}

rlshm_result selection_new(const rlshm_table *table, const table_layout *layout,
                           const rlshm_selection_options *options, const rlshm_selection *usual,
                           rlshm_selection **out) {
    AUTO_FREE rlshm_selection *made = calloc(1, sizeof *made);
    AUTO(tree_draft_deinit)
    tree_draft draft = {
        .layout = layout, .selection = made, .nodes = calloc(layout->schema->count, sizeof(rlshm_node))};
    if (!made || !draft.nodes)
        return fail_memory();
    TRY(add_own_fields(&draft, options->fields, usual));
    for (const rlshm_future_field *future = options->future; future && future->name; future++)
        TRY(add_future_field(&draft, future));
    const rlshm_tree tree = {.nodes = draft.nodes, .count = draft.node_count};
    TRY(tree_check(&tree));
    TRY(tree_clone(&tree, &made->schema));
    made->table = table;
    made->outputs.schema = made->schema;
    for (field *each = made->outputs.fields; each < made->outputs.fields + made->outputs.field_count; each++)
        each->like = field_like(&made->schema->nodes[each->node]);
    *out = TAKE(made);
    return RLSHM_OK;
}

rlshm_result selection_open(rlshm_table *table, const rlshm_selection_options *options,
                            const rlshm_selection *usual, double timeout_s, rlshm_selection **out) {
    rlshm_selection_options chosen;
    TRY(OPTIONS_READ(&chosen, options));
    ENTER_TABLE(table);
    waiter wait = waiter_start(timeout_s);
    table_binding *binding;
    TRY(table_acquire(table, UNDEFINED_AWAIT, &wait, &binding));
    return resource_add_context(&table->resource,
                                selection_new(table, &binding->layout, &chosen, usual, out));
}

rlshm_result rlshm_table_select(rlshm_table *table, const rlshm_selection_options *options,
                                rlshm_selection **selection, double timeout_s) {
    return selection_open(table, options, NULL, timeout_s, selection);
}

const rlshm_tree *rlshm_selection_schema(const rlshm_selection *selection) {
    return selection->schema;
}

void rlshm_selection_close(rlshm_selection *selection) {
    if (selection)
        free(selection->schema);
    free(selection);
}

rlshm_result table_fetch_selected(rlshm_table *table, const window *window, int64_t *ids, size_t count,
                                  char *const *columns, bool *whole) {
    const table_layout *layout = &window->binding->layout;
    TRY(table_fetch(table, window, ids, count, columns, whole));
    for (size_t f = 0; UNLIKELY(window->frames) && f < layout->field_count; f++)
        if (layout->fields[f].frames && !columns[f])
            return table_drop_missing(table, window, ids, count, NULL, NULL, whole);
    return RLSHM_OK;
}
