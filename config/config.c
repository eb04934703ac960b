#include "config/config.h"

#include "config/protocol.h"
#include "ipc/view.h"

#define VALUE_TEXT_BYTES 48
#define MAX_LISTED_DIFFERENCES 8

rlshm_result config_encode(const rlshm_tree *config, encoded_config *out) {
    AUTO(object_plan_deinit) object_plan plan = {0};
    rlshm_result result = object_plan_init(&plan, config, (object_style){.is_packed = true});
    if (result != RLSHM_OK)
        return fail_within(result, "config=");
    if (plan.bytes > MAX_PAYLOAD)
        return fail(RLSHM_E_SCHEMA, "config= takes %" PRIu64 " bytes, and the limit is %zu", plan.bytes,
                    MAX_PAYLOAD);
    *out = (encoded_config){.bytes = calloc(1, plan.bytes), .size = plan.bytes};
    if (!out->bytes)
        return fail_memory();
    return object_write(&plan, out->bytes, (object_data){out->bytes, out->size}, NULL);
}

void config_deinit(encoded_config *config) {
    free(TAKE(config->bytes));
}

static rlshm_result request_get(rlshm_job *job, reply *out, waiter *wait) {
    return job_call(job, &(request){.op = OP_CONFIG_GET, .kind = KIND_CONFIG, .is_query = true}, out, wait);
}

static rlshm_result request_set(rlshm_job *job, const encoded_config *config, bool keeps_older, reply *out,
                                waiter *wait) {
    config_set_request how = {.keeps_older = keeps_older};
    request ask = {.op = OP_CONFIG_SET,
                   .kind = KIND_CONFIG,
                   .fields = STRUCT_AT(&how),
                   .payload = config->bytes,
                   .payload_bytes = config->size};
    return job_call(job, &ask, out, wait);
}

/* Makes a view of the config in a reply, and takes over the reply's payload. */
static rlshm_result view_of(reply *answer, rlshm_view **out) {
    TRY(view_new(out));
    (*out)->own.data = TAKE(answer->payload);
    return view_read_whole(*out, (*out)->own.data, answer->payload_bytes);
}

/* False unless the node is a number or an array with no dimensions. */
static bool read_number(const rlshm_node *node, double *out) {
    *out = node->kind == RLSHM_REAL ? node->real : (double)node->integer;
    if (node->kind != RLSHM_ARRAY)
        return node->kind == RLSHM_REAL || node->kind == RLSHM_INTEGER;
    rlshm_array wide = {out, RLSHM_FLOAT64};
    return node->array.ndim == 0 && array_copy_range(&wide, &node->array, 0, 1, false);
}

/* As in Python, 1 equals 1.0. */
static bool leaves_equal(const rlshm_node *a, const rlshm_node *b) {
    double x, y;
    if (a->kind == b->kind && (a->kind == RLSHM_INTEGER || a->kind == RLSHM_FLAG))
        return a->integer == b->integer;
    if (read_number(a, &x) && read_number(b, &y))
        return x == y || (isnan(x) && isnan(y));
    if (a->kind != b->kind || a->kind == RLSHM_NONE)
        return a->kind == b->kind;
    if (a->kind == RLSHM_ARRAY)
        return a->array.dtype == b->array.dtype && array_has_shape(&a->array, 0, &b->array) &&
               memcmp(a->array.data, b->array.data, array_bytes(&a->array)) == 0;
    return a->bytes.size == b->bytes.size && memcmp(a->bytes.data, b->bytes.data, a->bytes.size) == 0;
}

static const char *value_text(const rlshm_node *node, char text[VALUE_TEXT_BYTES]) {
    double number;
    if (!node)
        return "missing";
    if (node->kind == RLSHM_FLAG)
        return node->integer ? "True" : "False";
    if (node->kind == RLSHM_INTEGER)
        snprintf(text, VALUE_TEXT_BYTES, "%" PRId64, node->integer);
    else if (node->kind == RLSHM_TEXT)
        snprintf(text, VALUE_TEXT_BYTES, "\"%.*s\"", (int)MIN(node->bytes.size, 40), node->bytes.data);
    else if (read_number(node, &number))
        snprintf(text, VALUE_TEXT_BYTES, "%.15g", number);
    else
        return kind_name(node->kind);
    return text;
}

typedef struct {
    const rlshm_tree *stored, *given;
    size_t differences;
    char text[ERROR_BYTES];
} comparison;

/* Counts a difference, and describes the first few. One of the two nodes may be NULL. */
static void add_difference(comparison *found, const rlshm_node *stored, const rlshm_node *given) {
    const rlshm_tree *tree = given ? found->given : found->stored;
    size_t used = strlen(found->text), node = (size_t)((given ? given : stored) - tree->nodes);
    if (found->differences++ < MAX_LISTED_DIFFERENCES)
        snprintf(found->text + used, sizeof found->text - used, "%s%.60s was %s and is %s now",
                 used ? ", " : "", PATH_TEXT(tree, node), value_text(stored, (char[VALUE_TEXT_BYTES]){0}),
                 value_text(given, (char[VALUE_TEXT_BYTES]){0}));
}

/* Finds the counterpart of `like` among the children of `parent`: the child with the same key, which in a
 * dict may be an integer. Outside a dict, if either has no key, it is the child at `position`. NULL if there
 * is none. */
static const rlshm_node *find_child(const rlshm_tree *tree, const rlshm_node *parent, const rlshm_node *like,
                                    uint32_t position) {
    size_t child = (size_t)(parent - tree->nodes) + 1;
    for (uint32_t i = 0; i < parent->children; i++, child = tree_skip(tree, child)) {
        const rlshm_node *each = &tree->nodes[child];
        bool both_have_keys = each->key && like->key;
        bool matches = i == position;
        if (both_have_keys)
            matches = strcmp(each->key, like->key) == 0;
        else if (parent->kind == RLSHM_DICT)
            matches = each->key == like->key && each->index == like->index;
        if (matches)
            return each;
    }
    return NULL;
}

/* Adds the differences between two subtrees. `stored` is NULL if the stored config has no such node. */
static void compare(comparison *found, const rlshm_node *stored, const rlshm_node *given) {
    bool are_containers = stored && kind_is_container(stored->kind) && kind_is_container(given->kind);
    if (!are_containers || (stored->kind == RLSHM_DICT) != (given->kind == RLSHM_DICT)) {
        if (!stored || are_containers || !leaves_equal(stored, given))
            add_difference(found, stored, given);
        return;
    }
    size_t child = (size_t)(given - found->given->nodes) + 1;
    for (uint32_t i = 0; i < given->children; i++, child = tree_skip(found->given, child))
        compare(found, find_child(found->stored, stored, &found->given->nodes[child], i),
                &found->given->nodes[child]);
    child = (size_t)(stored - found->stored->nodes) + 1;
    for (uint32_t i = 0; i < stored->children; i++, child = tree_skip(found->stored, child))
        if (!find_child(found->given, given, &found->stored->nodes[child], i))
            add_difference(found, &found->stored->nodes[child], NULL);
}

rlshm_result config_agree(rlshm_job *job, const encoded_config *config, waiter *wait) {
    AUTO(reply_deinit) reply answer = {0};
    AUTO_VIEW *stored = NULL;
    AUTO_FREE rlshm_tree *given = NULL;
    TRY(job->connection.read_only ? request_get(job, &answer, wait)
                                  : request_set(job, config, true, &answer, wait));
    if (!answer.payload)
        return RLSHM_OK;
    TRY(view_of(&answer, &stored));
    TRY(object_read(config->bytes, config->size, (object_data){config->bytes, config->size}, &given));
    comparison found = {.stored = stored->stored, .given = given};
    compare(&found, stored->stored->nodes, given->nodes);
    if (found.differences == 0)
        return RLSHM_OK;
    return fail(RLSHM_E_SCHEMA,
                "job \"%s\" is of a run with another config=. Use another name, start anew with "
                "mode=\"replace\", or attach without config= and call set_config(). %s%s",
                rlshm_job_name(job), found.text,
                found.differences > MAX_LISTED_DIFFERENCES ? ", and more" : "");
}

rlshm_result rlshm_job_set_config(rlshm_job *job, const rlshm_tree *config, double timeout_s) {
    AUTO(config_deinit) encoded_config encoded = {0};
    waiter wait = waiter_start(timeout_s);
    TRY(job_require_writable(job));
    TRY(config_encode(config, &encoded));
    return request_set(job, &encoded, false, NULL, &wait);
}

rlshm_result rlshm_job_config(rlshm_job *job, rlshm_view **config, double timeout_s) {
    AUTO(reply_deinit) reply answer = {0};
    AUTO_VIEW *view = NULL;
    waiter wait = waiter_start(timeout_s);
    TRY(request_get(job, &answer, &wait));
    if (answer.payload)
        TRY(view_of(&answer, &view));
    *config = TAKE(view);
    return RLSHM_OK;
}
