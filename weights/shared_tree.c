/* Shared trees: weights with one version, which every client maps writable. */
#include "base/options.h"
#include "gpu/gpu.h"
#include "shm/segment.h"
#include "weights/weights.h"

struct rlshm_shared {
    rlshm_weights weights;
    _Atomic int64_t count;
};

/* A tree with each array repeated along a new first axis, by a stride of 0. */
typedef struct {
    rlshm_tree tree;
    int64_t *axes;
} stacked;

static void stacked_deinit(stacked *stack) {
    free((void *)stack->tree.nodes);
    free(stack->axes);
}

/* Checks that `like` can be a shared tree, and repeats its arrays `count` times. With 0 they get no new
 * axis. */
static rlshm_result stack_up(const rlshm_tree *like, int64_t count, stacked *out) {
    TRY(tree_check(like));
    rlshm_node *nodes = malloc(like->count * sizeof *nodes);
    *out = (stacked){.tree = {nodes, like->count},
                     .axes = calloc(like->count, (size_t)2 * (RLSHM_MAX_DIMS + 1) * sizeof(int64_t))};
    if (!nodes || !out->axes)
        return fail_memory();
    for (size_t i = 0; i < like->count; i++) {
        nodes[i] = like->nodes[i];
        rlshm_array *array = &nodes[i].array;
        int64_t *shape = out->axes + i * 2 * (RLSHM_MAX_DIMS + 1), *strides = shape + RLSHM_MAX_DIMS + 1;
        if (!kind_is_container(nodes[i].kind) && (i == 0 || nodes[i].kind != RLSHM_ARRAY))
            return fail(RLSHM_E_SCHEMA, "%s is %s, and a shared tree is dicts, lists and tuples of arrays",
                        PATH_TEXT(like, i), kind_name(nodes[i].kind));
        if (nodes[i].kind != RLSHM_ARRAY || !count)
            continue;
        array_strides(array, strides + 1);
        shape[0] = count;
        for (int axis = 0; axis < array->ndim; axis++)
            shape[axis + 1] = array->shape[axis];
        *array = (rlshm_array){.data = array->data,
                               .dtype = array->dtype,
                               .ndim = array->ndim + 1,
                               .shape = shape,
                               .strides = strides,
                               .device = array->device};
    }
    return tree_check(&out->tree);
}

/* Publishes `values` as `version`. If another client commits that version first, its values stand, and this
 * call succeeds too. */
static rlshm_result fill(rlshm_weights *weights, const rlshm_tree *values, uint64_t version, waiter *wait) {
    AUTO(object_plan_deinit) object_plan plan = {0};
    uint64_t newest, number = version;
    TRY(resource_add_context(&weights->resource,
                             object_plan_init(&plan, values, (object_style){.is_untied = true})));
    TRY(resource_add_context(&weights->resource, gpu_await_tree(values, wait)));
    rlshm_result result = weights_publish_plan(
        weights, &plan, &(rlshm_publish_options){.digest = RLSHM_DIGEST_NEVER}, &number, wait);
    if (result == RLSHM_E_SCHEMA &&
        rlshm_weights_version(weights, &newest, waiter_left_s(wait)) == RLSHM_OK && newest >= version)
        result = RLSHM_OK;
    weights->resource.unmap_extras(&weights->resource);
    leftovers_release_quietly();
    return result;
}

static rlshm_result try_map(rlshm_shared *shared, waiter *wait, rlshm_view *view) {
    rlshm_weights *weights = &shared->weights;
    binding *binding;
    uint64_t newest;
    object_data data;
    TRY(weights_await(weights, 1, wait, &binding, &newest));
    const weights_shared *control = weights_shared_of(binding);
    if (newest_slot(newest) == 0 && segment_is_live(control))
        return resource_add_context(
            &weights->resource,
            fail(RLSHM_E_GONE, "it was shared by legacy CUDA IPC, and was lost: remove it"));
    shared->count = (int64_t)control->options.count;
    view->version = atomic_load(&control->segment_ids[newest_slot(newest)]);
    TRY(weights_map(weights, binding, newest_slot(newest), view->version, MAPPING_SHARED_ACROSS_FORK, wait,
                    &view->buffer));
    TRY(buffer_data(&(held_buffer){weights, binding, view->version, view->buffer}, RLSHM_HOST, wait, &data));
    view->device = data.device;
    TRY(resource_add_context(&weights->resource, view_read(view, view->buffer->base + OBJECT_OFFSET,
                                                           view->buffer->bytes - OBJECT_OFFSET, data)));
    if (data.device || gpu_uuid_equal(&control->options.placement.gpu, &(gpu_uuid){0}) ||
        weights->resource.job->connection.read_only)
        return RLSHM_OK;
    /* A restore has left a GPU's tree in host memory. Publishing it again moves it to the GPU. */
    TRY(fill(weights, view->stored, newest_version(newest) + 1, wait));
    return RESULT_STALE;
}

static rlshm_result map(rlshm_shared *shared, waiter *wait, rlshm_view **out) {
    for (;;) {
        AUTO_VIEW *view = NULL;
        TRY(view_new(&view));
        rlshm_result result = try_map(shared, wait, view);
        if (result == RLSHM_OK)
            *out = TAKE(view);
        if (result != RESULT_STALE)
            return result;
        TRY(weights_refresh(&shared->weights, wait));
    }
}

rlshm_result rlshm_shared_map(rlshm_shared *shared, rlshm_view **view, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    return map(shared, &wait, view);
}

static rlshm_result await_values(rlshm_shared *shared, waiter *wait, uint64_t *edition) {
    binding *binding;
    uint64_t newest;
    TRY(weights_await(&shared->weights, 1, wait, &binding, &newest));
    shared->count = (int64_t)weights_shared_of(binding)->options.count;
    *edition = atomic_load(&weights_shared_of(binding)->segment_ids[newest_slot(newest)]);
    return RLSHM_OK;
}

rlshm_result rlshm_shared_edition(rlshm_shared *shared, uint64_t *edition, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    return await_values(shared, &wait, edition);
}

static rlshm_result check_like(rlshm_shared *shared, const rlshm_tree *like, waiter *wait) {
    AUTO_VIEW *view = NULL;
    AUTO_FREE uint32_t *partner = malloc(like->count * sizeof *partner);
    if (!partner)
        return fail_memory();
    TRY(map(shared, wait, &view));
    TRY(resource_add_context(&shared->weights.resource, tree_match(like, view->stored, "like=", partner)));
    for (size_t i = 0; i < like->count; i++) {
        const rlshm_array *given = &like->nodes[i].array, *stored = &view->stored->nodes[partner[i]].array;
        if (like->nodes[i].kind == RLSHM_ARRAY && given->dtype != stored->dtype)
            return resource_add_context(&shared->weights.resource,
                                        fail(RLSHM_E_SCHEMA, "field %s is %s, but like= has %s",
                                             PATH_TEXT(like, i), ARRAY_TEXT(stored), ARRAY_TEXT(given)));
    }
    return RLSHM_OK;
}

static rlshm_result parse_options(const rlshm_shared_options *options, shared_options *out, stacked *values) {
    bool in_file = options->backing && strcmp(options->backing, "file") == 0;
    if (options->count < 0 || (options->backing && !in_file && strcmp(options->backing, "memory") != 0) ||
        (in_file && options->device))
        return fail(RLSHM_E_SCHEMA,
                    "count= is at least 1, and backing= is \"memory\" or, off a GPU, \"file\"");
    *out = (shared_options){.count = (uint64_t)options->count};
    if (options->backing)
        out->backing = in_file ? BACKING_FILE : BACKING_MEMORY;
    TRY(weights_choose_device(options->device, false, &out->placement));
    return options->like ? stack_up(options->like, options->count, values) : RLSHM_OK;
}

static void shared_close_at(rlshm_shared **shared) {
    rlshm_shared_close(*shared);
}

rlshm_result rlshm_shared_open(rlshm_job *job, const char *name, const rlshm_shared_options *options,
                               rlshm_shared **shared, double timeout_s) {
    rlshm_shared_options chosen;
    TRY(OPTIONS_READ(&chosen, options));
    waiter wait = waiter_start(timeout_s);
    shared_options wanted;
    uint64_t version;
    AUTO(stacked_deinit) stacked values = {0};
    rlshm_result result = parse_options(&chosen, &wanted, &values);
    if (result != RLSHM_OK)
        return fail_within(result, "shared tree \"%s\"", name);
    AUTO(shared_close_at) rlshm_shared *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    TRY(weights_init(&made->weights, job, KIND_SHARED, name, OPEN_AWAIT | (values.axes ? OPEN_CREATE : 0),
                     wanted, &wait));
    TRY(rlshm_weights_version(&made->weights, &version, waiter_left_s(&wait)));
    if (values.axes && version == 0 && !job->connection.read_only)
        TRY(fill(&made->weights, &values.tree, 1, &wait));
    TRY(values.axes ? check_like(made, &values.tree, &wait) : await_values(made, &wait, &version));
    *shared = TAKE(made);
    return RLSHM_OK;
}

void rlshm_shared_close(rlshm_shared *shared) {
    if (shared)
        resource_deinit(&shared->weights.resource);
    free(shared);
}

const char *rlshm_shared_name(const rlshm_shared *shared) {
    return shared->weights.resource.name;
}

const char *rlshm_shared_handle(const rlshm_shared *shared) {
    return shared->weights.resource.handle;
}

int64_t rlshm_shared_count(const rlshm_shared *shared) {
    return shared->count;
}
