/* Pulling, viewing and binding a version: the reader's half of the protocol in protocol.h. */
#include "base/options.h"
#include "collective/group.h"
#include "gpu/transfer.h"
#include "weights/weights.h"

/* Pins the newest version, and returns its value of `newest`. Both accesses are sequentially consistent. They
 * pair with the exchange in update_control_segment() and the loads in find_busy_buffers(). */
static uint64_t pin_newest(weights_shared *shared, hazard_slot *pin, uint64_t newest) {
    for (;;) {
        fault_point("weights.chosen");
        atomic_store(&pin->value, newest);
        uint64_t now = atomic_load(&shared->newest);
        if (LIKELY(now == newest))
            return newest;
        newest = now;
    }
}

/* What a reader wants of a version. */
typedef struct {
    int device;
    /* The caller goes on using the version's arrays, so the buffer is mapped for it alone: copy-on-write or,
     * on a GPU, read-only. Otherwise the read borrows the cached mapping. */
    bool keeps_arrays;
    bool keeps_pin;          /* the caller goes on using the cached mapping, and only reads it */
    const rlshm_tree *model; /* the tree to load into, or NULL */
    const uint8_t *copied;   /* for a bind: which nodes of `model` are copied rather than bound */
    rlshm_pull_options pull;
} read_options;

/* The state of one attempt to read a version. */
typedef struct {
    rlshm_weights *weights;
    rlshm_view *view;
    binding *binding;
    uint64_t buffer_id;
    held_buffer source; /* the replica if there is one, and otherwise the version's own buffer */
    object_data data;
    bool is_local;   /* `data` is in the memory of the reader's device */
    bool is_in_step; /* every rank has its pin, so all must meet again at the end */
} version_read;

/* Waits for the model's GPUs and for the version, and takes a hazard slot. With `pins`, also pins the version
 * in it. */
static rlshm_result take_hazard_slot(version_read *state, const read_options *options, bool pins,
                                     waiter *wait) {
    uint64_t newest;
    if (options->model)
        TRY(resource_add_context(&state->weights->resource, gpu_await_tree(options->model, wait)));
    TRY(leftovers_release(wait));
    const rlshm_pull_options *pull = &options->pull;
    TRY(weights_await(state->weights, pull->kept ? 0 : MAX(pull->version, 1), wait, &state->binding,
                      &newest));
    state->view->job = job_ref(state->weights->resource.job);
    state->view->area = mapping_ref(state->binding->area);
    TRY(binding_take_hazard(state->binding, &state->view->pin));
    if (!pins)
        return RLSHM_OK;
    if (!pull->kept) {
        newest = pin_newest(weights_shared_of(state->binding), state->view->pin, newest);
        if (!pull->version || pull->version == newest_version(newest))
            return RLSHM_OK;
        atomic_store(&state->view->pin->value, 0);
    }
    return pin_chosen_version(state->weights, state->binding, pull, state->view->pin, wait);
}

typedef struct {
    uint64_t newest, resource_id;
} pinned_version;

/* Rank 0 pins the newest version, and the other ranks copy its pin. They need no recheck, because rank 0
 * keeps its pin until they have all met again. */
static rlshm_result pin_together(version_read *state, const read_options *options, waiter *wait) {
    rlshm_group *group = options->pull.group;
    group_call call =
        group_call_of("pull(version=%" PRIu64 " %s) from \"%s\"", options->pull.version,
                      options->pull.kept ? options->pull.kept : "", state->weights->resource.name);
    rlshm_result result = tree_check(options->model);
    if (result == RLSHM_OK)
        result = take_hazard_slot(state, options, group->rank == 0, wait);
    if (result == RLSHM_OK)
        GROUP_CALL_SET(&call, pinned_version, .newest = state->view->pin->value,
                       .resource_id = state->binding->resource_id);
    TRY(group_meet(group, &call, result, wait));
    TRY(result);
    pinned_version first = GROUP_CALL_GET(group, 0, pinned_version);
    if (first.resource_id == state->binding->resource_id)
        atomic_store(&state->view->pin->value, first.newest);
    else
        result = fail(RLSHM_E_SCHEMA, "its weights are not those of rank 0: all must be of one job");
    return group_meet(group, &call, result, wait);
}

static bool is_kept_on_host(const version_read *state) {
    return gpu_uuid_equal(&weights_shared_of(state->binding)->options.placement.gpu, &(gpu_uuid){0});
}

/* A reader on a GPU only copies from host memory, so it borrows the cached mapping, which stays registered.
 */
static rlshm_result map_source(version_read *state, const read_options *options, uint32_t slot,
                               uint64_t segment_id, waiter *wait, mapping **out) {
    bool borrows = !options->keeps_arrays || (options->device > RLSHM_HOST && is_kept_on_host(state));
    TRY(weights_map(state->weights, state->binding, slot, segment_id, borrows ? MAPPING_SHARED : MAPPING_VIEW,
                    wait, out));
    state->source = (held_buffer){state->weights, state->binding, segment_id, *out};
    return RLSHM_OK;
}

static rlshm_result pin(version_read *state, const read_options *options, waiter *wait) {
    TRY(options->pull.group ? pin_together(state, options, wait)
                            : take_hazard_slot(state, options, true, wait));
    state->is_in_step = options->pull.group != NULL;
    fault_point("weights.pinned");
    weights_shared *shared = weights_shared_of(state->binding);
    uint64_t newest = state->view->pin->value;
    uint32_t slot = newest_slot(newest);
    state->view->version = newest_version(newest);
    if (slot == 0 && segment_is_live(shared))
        return resource_add_context(&state->weights->resource,
                                    fail(RLSHM_E_GONE,
                                         "version %" PRIu64 " was shared by legacy CUDA IPC, and was lost "
                                         "with the process that exported it: publish another",
                                         state->view->version));
    state->buffer_id = atomic_load(&shared->segment_ids[slot]);
    return map_source(state, options, slot, state->buffer_id, wait, &state->view->buffer);
}

static bool takes_slices(const read_options *options) {
    if (options->pull.is_partial && !options->keeps_arrays)
        return true;
    for (size_t i = 0; options->pull.shards && i < options->model->count; i++) {
        const rlshm_array *shard = &options->model->nodes[i].array;
        const int64_t *whole_shape = options->pull.shards[i].whole_shape;
        if (options->model->nodes[i].kind == RLSHM_ARRAY && whole_shape &&
            !array_has_shape(shard, 0, &(rlshm_array){.ndim = shard->ndim, .shape = whole_shape}))
            return true;
    }
    return false;
}

/* Switches to a replica if the reader is on another GPU than the version. A reader of slices needs none if it
 * can reach that GPU. */
static rlshm_result choose_source(version_read *state, const read_options *options, waiter *wait) {
    const gpu_handle *home = buffer_gpu(state->view->buffer);
    gpu_identity gpu;
    state->is_local = !home && options->device == RLSHM_HOST;
    if (!home || options->device == RLSHM_HOST)
        return RLSHM_OK;
    TRY(GPU(identify, options->device, &gpu));
    state->is_local = gpu_uuid_equal(&gpu.uuid, &home->uuid);
    if (!state->is_local && takes_slices(options))
        TRY(buffer_reach(&state->source, options->device, wait, &state->data));
    if (state->is_local || state->data.base)
        return RLSHM_OK;
    weights_replica_request wanted = {.pinned = state->view->pin->value, .gpu = gpu.uuid};
    weights_buffer_reply answer;
    request ask = {.op = OP_REPLICA,
                   .subject = state->binding->resource_id,
                   .fields = STRUCT_AT(&wanted),
                   .reply_fields = STRUCT_AT(&answer)};
    TRY(job_call(state->view->job, &ask, NULL, wait));
    state->is_local = answer.segment_id != state->buffer_id;
    return state->is_local ? map_source(state, options, answer.slot % MAX_SLOTS, answer.segment_id, wait,
                                        &state->view->replica)
                           : RLSHM_OK;
}

static rlshm_result take_copy(version_read *state, int device, waiter *wait) {
    int64_t bytes = (int64_t)state->data.bytes;
    rlshm_array *copy = &state->view->copy;
    rlshm_array whole = {.data = state->data.base,
                         .dtype = RLSHM_UINT8,
                         .ndim = 1,
                         .shape = &bytes,
                         .device = state->data.device};
    if (device) {
        TRY(gpu_await_stream(device, wait));
        *copy = (rlshm_array){.dtype = RLSHM_UINT8, .ndim = 1, .shape = &bytes, .device = device};
        TRY(GPU(allocate, device, state->data.bytes, &copy->data));
    } else {
        TRY(scratch_new(&whole, RLSHM_UINT8, RLSHM_HOST, copy));
    }
    state->data = (object_data){.base = copy->data, .bytes = state->data.bytes, .device = device};
    return transfer_all(&(array_pair){.to = *copy, .from = whole}, 1);
}

static rlshm_result check_digest(const version_read *state, waiter *wait) {
    const rlshm_view *view = state->view;
    uint64_t published, found;
    TRY(weights_digest(state->weights, state->binding, state->buffer_id, wait, &published));
    if (!published)
        return fail(RLSHM_E_SCHEMA, "version %" PRIu64 " has no digest to check: publish with digest=True",
                    view->version);
    TRY(digest_object(view->buffer->base + OBJECT_OFFSET, view->buffer->bytes - OBJECT_OFFSET, view->stored,
                      0, 1, &found));
    return MAX(found, 1) == published
               ? RLSHM_OK
               : fail(RLSHM_E_CORRUPT,
                      "version %" PRIu64 " has changed since it was published, or changed while it was",
                      view->version);
}

static rlshm_result bind_on_host(rlshm_view *view, const rlshm_tree *model, load_choice choice) {
    AUTO(load_plan_deinit) load_plan plan = {0};
    TRY(load_plan_init(&plan, model, view->stored, choice));
    TRY(transfer_all(plan.pairs, plan.pair_count));
    return view_reorder(view, model, plan.partner, true);
}

/* Gives `copied` with a mark, too, for each node that the version lacks, since that is not to be bound. */
static rlshm_result mark_missing(const rlshm_tree *model, const rlshm_tree *stored, const uint8_t *copied,
                                 uint8_t **out) {
    AUTO_FREE uint32_t *partner = malloc(model->count * sizeof *partner);
    *out = malloc(model->count);
    if (!partner || !*out)
        return fail_memory();
    TRY(tree_match_common(model, stored, "this model", partner));
    for (size_t i = 0; i < model->count; i++)
        (*out)[i] = copied[i] || partner[i] == NO_PARTNER;
    return RLSHM_OK;
}

static rlshm_result load_model(version_read *state, const read_options *options, bool can_map, waiter *wait) {
    AUTO_FREE uint8_t *unbound = NULL;
    load_choice choice = {.copied = options->copied,
                          .shards = options->pull.shards,
                          .is_partial = options->pull.is_partial,
                          .loaded = options->pull.loaded};
    if (!options->keeps_arrays)
        return view_load(state->view, options->model, choice);
    if (choice.is_partial) {
        TRY(mark_missing(options->model, state->view->stored, options->copied, &unbound));
        choice.copied = unbound;
    }
    if (options->device == RLSHM_HOST)
        return bind_on_host(state->view, options->model, choice);
    bind_source source = {.buffer = state->source, .data = state->data, .can_map = can_map};
    return bind_on_gpu(state->view, &source, options->model, choice, options->device, wait);
}

static rlshm_result read_layout(const version_read *state) {
    rlshm_view *view = state->view;
    object_data none = {.device = buffer_gpu(view->buffer) ? RLSHM_WHERE_KEPT : RLSHM_HOST};
    return resource_add_context(
        &state->weights->resource,
        view_read(view, view->buffer->base + OBJECT_OFFSET, view->buffer->bytes - OBJECT_OFFSET, none));
}

static rlshm_result read_pinned(version_read *state, read_options *options, waiter *wait) {
    rlshm_view *view = state->view;
    const resource *resource = &state->weights->resource;
    gpu_uuid home = weights_shared_of(state->binding)->options.placement.gpu;
    bool borrows_host = options->keeps_pin && !buffer_gpu(view->buffer);
    if (options->device == RLSHM_WHERE_KEPT && (borrows_host || is_kept_on_host(state)))
        options->device = RLSHM_HOST;
    if (options->device == RLSHM_WHERE_KEPT)
        TRY(resource_add_context(resource, GPU(find, &home, &options->device)));
    TRY(choose_source(state, options, wait));
    TRY(buffer_data(&state->source, options->device, wait, &state->data));
    if (state->data.device && state->data.device != options->device)
        TRY(resource_add_context(resource, gpu_await_stream(state->data.device, wait)));
    /* Legacy IPC has no read-only mapping, so a reader that keeps such arrays gets a copy. */
    const gpu_handle *handle = buffer_gpu(state->source.mapping);
    bool can_map = state->is_local && !(handle && handle->is_legacy);
    bool binds_on_gpu = options->keeps_arrays && options->model && options->device;
    bool copies = options->keeps_arrays && !can_map && !binds_on_gpu;
    if (copies)
        TRY(resource_add_context(resource, take_copy(state, options->device, wait)));
    TRY(resource_add_context(resource, view_read(view, view->buffer->base + OBJECT_OFFSET,
                                                 view->buffer->bytes - OBJECT_OFFSET, state->data)));
    if (options->pull.check)
        TRY(resource_add_context(resource, check_digest(state, wait)));
    if (options->model)
        TRY(resource_add_context(resource, load_model(state, options, can_map, wait)));
    fault_point("weights.read");
    if (handle && !can_map)
        TRY(buffer_confirm(&state->source, wait));
    if (copies || binds_on_gpu || !(options->keeps_arrays || options->keeps_pin))
        view_unpin(view);
    if (options->keeps_arrays && !binds_on_gpu)
        view->device = options->device;
    return RLSHM_OK;
}

static rlshm_result try_take_version(rlshm_weights *weights, read_options options, waiter *wait,
                                     rlshm_view **out) {
    AUTO_VIEW *view = NULL;
    rlshm_group *group = options.pull.group;
    TRY(view_new(&view));
    version_read state = {.weights = weights, .view = view};
    rlshm_result result = pin(&state, &options, wait);
    if (result == RLSHM_OK)
        result =
            options.device == RLSHM_LAYOUT_ONLY ? read_layout(&state) : read_pinned(&state, &options, wait);
    TRY(state.is_in_step ? group_agree(group, "the end of pull()", result, wait) : result);
    *out = TAKE(view);
    return RLSHM_OK;
}

static rlshm_result take_version(rlshm_weights *weights, read_options options, double timeout_s,
                                 rlshm_view **out) {
    waiter wait = waiter_start(timeout_s);
    rlshm_result result;
    while ((result = try_take_version(weights, options, &wait, out)) == RESULT_STALE)
        TRY(weights_refresh(weights, &wait));
    return result;
}

rlshm_result weights_borrow(rlshm_weights *weights, rlshm_pull_options options, waiter *wait,
                            rlshm_view **out) {
    read_options wanted = {.device = RLSHM_WHERE_KEPT, .keeps_pin = true, .pull = options};
    return take_version(weights, wanted, waiter_left_s(wait), out);
}

/* Records that this client has taken `version`. A publisher that only views its own version does not count as
 * a reader of it. */
static void adopt(rlshm_weights *weights, uint64_t version, bool is_view) {
    const binding *binding = atomic_load(&weights->resource.binding);
    weights_shared *shared = weights_shared_of(binding);
    atomic_store(&weights->adopted_from, binding->resource_id);
    if (is_view && atomic_load(own_published(binding)) == version)
        return;
    if (!is_view)
        version_raise(&shared->loaded_by[binding->client_slot], version);
    version_raise(&shared->adopted_by[binding->client_slot], version);
    event_signal(&shared->adopted);
}

void rlshm_weights_adopt(rlshm_weights *weights, uint64_t version) {
    adopt(weights, version, false);
}

rlshm_result rlshm_weights_check(rlshm_weights *weights, uint64_t had, uint64_t *newest, bool *is_new,
                                 double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    binding *binding;
    TRY(weights_await(weights, 1, &wait, &binding, newest));
    uint64_t source = atomic_load(&weights->adopted_from);
    *newest = newest_version(*newest);
    *is_new = *newest > had || (source && source != binding->resource_id);
    if (!*is_new && *newest == had)
        rlshm_weights_adopt(weights, had);
    return RLSHM_OK;
}

typedef struct {
    uint64_t newest, is_new;
} check_outcome;

rlshm_result rlshm_weights_check_together(rlshm_weights *weights, rlshm_group *group, uint64_t had,
                                          uint64_t *newest, bool *is_new, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    group_call call = group_call_of("the check for a new version of \"%s\"", weights->resource.name);
    rlshm_result result = rlshm_weights_check(weights, had, newest, is_new, timeout_s);
    if (result == RLSHM_OK)
        GROUP_CALL_SET(&call, check_outcome, .newest = *newest, .is_new = *is_new);
    TRY(group_meet(group, &call, result, &wait));
    TRY(result);
    for (int rank = 0; rank < group->size; rank++) {
        check_outcome theirs = GROUP_CALL_GET(group, rank, check_outcome);
        *newest = MIN(*newest, theirs.newest);
        *is_new |= theirs.is_new != 0;
    }
    return RLSHM_OK;
}

rlshm_result rlshm_weights_pull_with(rlshm_weights *weights, const rlshm_tree *into,
                                     const rlshm_pull_options *options, uint64_t *version,
                                     rlshm_view **values, double timeout_s) {
    AUTO_VIEW *view = NULL;
    read_options wanted = {.model = into};
    TRY(OPTIONS_READ(&wanted.pull, options));
    if (!wanted.pull.group) /* with a rank group, pin_together() checks, so that every rank gets the error */
        TRY(resource_add_context(&weights->resource, tree_check(into)));
    if (into && into->count <= RLSHM_MAX_NODES)
        wanted.device = tree_first_gpu(into);
    /* The pin is dropped before the version is adopted, so a publisher that waits for this reader finds the
     * buffer free. */
    TRY(take_version(weights, wanted, timeout_s, &view));
    rlshm_weights_adopt(weights, view->version);
    if (version)
        *version = view->version;
    if (values)
        *values = TAKE(view);
    return RLSHM_OK;
}

rlshm_result rlshm_weights_pull(rlshm_weights *weights, const rlshm_tree *into, uint64_t *version,
                                rlshm_view **values, double timeout_s) {
    return rlshm_weights_pull_with(weights, into, &(rlshm_pull_options){0}, version, values, timeout_s);
}

static rlshm_result read_view_options(const rlshm_pull_options *given, rlshm_pull_options *out) {
    TRY(OPTIONS_READ(out, given));
    return out->shards || out->group ? fail(RLSHM_E_SCHEMA, "only a pull takes shards or a group") : RLSHM_OK;
}

rlshm_result rlshm_weights_view_with(rlshm_weights *weights, int device, const rlshm_pull_options *options,
                                     rlshm_view **view, double timeout_s) {
    read_options wanted = {.device = device, .keeps_arrays = true};
    TRY(read_view_options(options, &wanted.pull));
    if (device < RLSHM_LAYOUT_ONLY || device > RLSHM_MAX_GPUS)
        return fail(RLSHM_E_SCHEMA, "%d is not a device", device);
    TRY(take_version(weights, wanted, timeout_s, view));
    if (device != RLSHM_LAYOUT_ONLY)
        adopt(weights, (*view)->version, true);
    return RLSHM_OK;
}

rlshm_result rlshm_weights_view(rlshm_weights *weights, int device, rlshm_view **view, double timeout_s) {
    return rlshm_weights_view_with(weights, device, NULL, view, timeout_s);
}

rlshm_result rlshm_weights_bind_with(rlshm_weights *weights, const rlshm_tree *model, const uint8_t *copied,
                                     const rlshm_pull_options *options, rlshm_view **view, double timeout_s) {
    TRY(resource_add_context(&weights->resource, tree_check(model)));
    AUTO_FREE uint8_t *none = calloc(model->count, 1);
    if (!none)
        return fail_memory();
    read_options wanted = {
        .device = RLSHM_WHERE_KEPT, .keeps_arrays = true, .model = model, .copied = copied ? copied : none};
    TRY(read_view_options(options, &wanted.pull));
    for (size_t i = 0; i < model->count; i++) {
        const rlshm_node *node = &model->nodes[i];
        if (node->kind != RLSHM_ARRAY || wanted.copied[i])
            continue;
        if (wanted.device != RLSHM_WHERE_KEPT && wanted.device != node->array.device)
            return resource_add_context(
                &weights->resource,
                fail(RLSHM_E_SCHEMA, "%s is on another device than the parameters before it: pull instead",
                     PATH_TEXT(model, i)));
        wanted.device = node->array.device;
    }
    TRY(take_version(weights, wanted, timeout_s, view));
    if ((*view)->range) /* lets go of the version that the model had */
        leftovers_release_quietly();
    return RLSHM_OK;
}

rlshm_result rlshm_weights_bind(rlshm_weights *weights, const rlshm_tree *model, const uint8_t *copied,
                                rlshm_view **view, double timeout_s) {
    return rlshm_weights_bind_with(weights, model, copied, NULL, view, timeout_s);
}
