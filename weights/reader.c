/* Pulling, viewing and binding a version: the reader's half of the protocol in protocol.h. */
#include "base/options.h"
#include "collective/group.h"
#include "gpu/transfer.h"
#include "weights/weights.h"

/* Both accesses are sequentially consistent. They pair with the store in announce() and the loads in
 * survey_slots(). */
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

/* What a reader wants of a version. One that the caller keeps is mapped for it alone, copy-on-write or on a
 * GPU read-only; a pull borrows the cached mappings. */
typedef struct {
    int device;
    bool keeps_arrays;
    const rlshm_tree *model; /* to load, or NULL */
    const uint8_t *copied;
    rlshm_pull_options pull;
} read_options;

typedef struct {
    rlshm_weights *weights;
    rlshm_view *view;
    binding *binding;
    uint64_t buffer_id, data_segment_id; /* the second is of the replica, if there is one */
    object_data data;
    bool is_in_step; /* with the other ranks, which all have their pins */
} version_read;

static rlshm_result take_pin(version_read *job, bool pins, waiter *wait) {
    uint64_t newest;
    TRY(weights_await(job->weights, 1, wait, &job->binding, &newest));
    job->view->job = job_ref(job->weights->resource.job);
    job->view->area = mapping_ref(job->binding->area);
    TRY(binding_take_hazard(job->binding, &job->view->pin));
    if (pins)
        pin_newest(weights_shared_of(job->binding), job->view->pin, newest);
    return RLSHM_OK;
}

typedef struct {
    uint64_t newest, resource_id;
} pinned_version;

/* The others note what the first rank has pinned. That holds, since it waits for them before it goes on. */
static rlshm_result pin_together(version_read *job, const read_options *options, waiter *wait) {
    rlshm_group *group = options->pull.group;
    group_call call = group_call_of("pull() from \"%s\"", job->weights->resource.name);
    rlshm_result result = tree_check(options->model);
    if (result == RLSHM_OK)
        result = take_pin(job, group->rank == 0, wait);
    if (result == RLSHM_OK)
        GROUP_CALL_SET(&call, pinned_version, .newest = job->view->pin->value,
                       .resource_id = job->binding->resource_id);
    TRY(group_meet(group, &call, result, wait));
    TRY(result);
    pinned_version first = GROUP_CALL_GET(group, 0, pinned_version);
    if (first.resource_id == job->binding->resource_id)
        atomic_store(&job->view->pin->value, first.newest);
    else
        result = fail(RLSHM_E_SCHEMA, "its weights are not those of rank 0: all must be of one job");
    return group_meet(group, &call, result, wait);
}

static rlshm_result pin(version_read *job, const read_options *options, waiter *wait) {
    TRY(options->pull.group ? pin_together(job, options, wait) : take_pin(job, true, wait));
    job->is_in_step = options->pull.group != NULL;
    fault_point("weights.pinned");
    weights_shared *shared = weights_shared_of(job->binding);
    uint64_t newest = job->view->pin->value;
    uint32_t slot = newest_slot(newest);
    job->view->version = newest_version(newest);
    if (slot == 0 && segment_is_live(shared))
        return resource_add_context(&job->weights->resource,
                                    fail(RLSHM_E_GONE,
                                         "version %" PRIu64 " was shared by legacy CUDA IPC, and was lost "
                                         "with the process that exported it: publish another",
                                         job->view->version));
    job->data_segment_id = job->buffer_id = atomic_load(&shared->segment_ids[slot]);
    return weights_map(job->weights, job->binding, slot, job->buffer_id,
                       options->keeps_arrays ? MAPPING_VIEW : MAPPING_SHARED, wait, &job->view->buffer);
}

/* For a reader on another GPU than the version's. */
static rlshm_result use_replica(version_read *job, const read_options *options, waiter *wait) {
    const gpu_handle *home = buffer_gpu(job->view->buffer);
    gpu_identity gpu;
    if (!home || options->device == RLSHM_HOST)
        return RLSHM_OK;
    TRY(GPU(identify, options->device, &gpu));
    if (gpu_uuid_equal(&gpu.uuid, &home->uuid))
        return RLSHM_OK;
    weights_replica_request wanted = {.pinned = job->view->pin->value, .gpu = gpu.uuid};
    weights_buffer_reply answer;
    request ask = {.op = OP_REPLICA,
                   .subject = job->binding->resource_id,
                   .fields = STRUCT_AT(&wanted),
                   .reply_fields = STRUCT_AT(&answer)};
    TRY(job_call(job->view->job, &ask, NULL, wait));
    if (answer.segment_id == job->data_segment_id)
        return RLSHM_OK;
    job->data_segment_id = answer.segment_id;
    return weights_map(job->weights, job->binding, answer.slot % MAX_SLOTS, job->data_segment_id,
                       options->keeps_arrays ? MAPPING_VIEW : MAPPING_SHARED, wait, &job->view->replica);
}

static rlshm_result take_copy(version_read *job, int device) {
    int64_t bytes = (int64_t)job->data.bytes;
    rlshm_array whole = {job->data.base, RLSHM_UINT8, 1, &bytes, NULL, job->data.device};
    TRY(scratch_new(&whole, RLSHM_UINT8, device, &job->view->copy));
    job->data = (object_data){job->view->copy.data, job->data.bytes, device};
    return transfer_all(&(array_pair){job->view->copy, whole}, 1);
}

static rlshm_result check_digest(const version_read *job, waiter *wait) {
    const rlshm_view *view = job->view;
    uint64_t published, found;
    TRY(weights_digest(job->weights, job->binding, job->buffer_id, wait, &published));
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

static rlshm_result read_pinned(version_read *job, read_options *options, waiter *wait) {
    rlshm_view *view = job->view;
    const resource *resource = &job->weights->resource;
    gpu_uuid home = weights_shared_of(job->binding)->options.placement.gpu;
    if (options->device == RLSHM_WHERE_KEPT && gpu_uuid_equal(&home, &(gpu_uuid){0}))
        options->device = RLSHM_HOST;
    if (options->device == RLSHM_WHERE_KEPT)
        TRY(resource_add_context(resource, GPU(find, &home, &options->device)));
    TRY(use_replica(job, options, wait));
    mapping *source = view->replica ? view->replica : view->buffer;
    TRY(buffer_data(job->weights, job->binding, job->data_segment_id, source, wait, &job->data));
    /* Legacy IPC has no read-only mapping. */
    bool copies = options->keeps_arrays && (job->data.device != options->device ||
                                            (buffer_gpu(source) && buffer_gpu(source)->is_legacy));
    if (copies)
        TRY(resource_add_context(resource, take_copy(job, options->device)));
    TRY(resource_add_context(resource, view_read(view, view->buffer->base + OBJECT_OFFSET,
                                                 view->buffer->bytes - OBJECT_OFFSET, job->data)));
    if (options->pull.check)
        TRY(resource_add_context(resource, check_digest(job, wait)));
    if (options->model)
        TRY(resource_add_context(resource, view_load(view, options->model, options->copied,
                                                     options->pull.shards, options->keeps_arrays)));
    fault_point("weights.read");
    TRY(buffer_confirm(job->weights, job->binding, job->data_segment_id, source, wait));
    if (copies || !options->keeps_arrays)
        view_unpin(view);
    return RLSHM_OK;
}

static rlshm_result try_take(rlshm_weights *weights, read_options options, waiter *wait, rlshm_view **out) {
    AUTO_VIEW *view = NULL;
    rlshm_group *group = options.pull.group;
    TRY(view_new(&view));
    version_read job = {weights, view};
    rlshm_result result = pin(&job, &options, wait);
    if (result == RLSHM_OK)
        result = read_pinned(&job, &options, wait);
    TRY(job.is_in_step ? group_agree(group, "the end of pull()", result, wait) : result);
    *out = TAKE(view);
    return RLSHM_OK;
}

static rlshm_result take(rlshm_weights *weights, read_options options, double timeout_s, rlshm_view **out) {
    waiter wait = waiter_start(timeout_s);
    rlshm_result result;
    while ((result = try_take(weights, options, &wait, out)) == RESULT_STALE)
        TRY(weights_refresh(weights, &wait));
    return result;
}

/* A publisher that views its own version is no reader of it. */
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

rlshm_result rlshm_weights_pull_with(rlshm_weights *weights, const rlshm_tree *into,
                                     const rlshm_pull_options *options, uint64_t *version,
                                     rlshm_view **values, double timeout_s) {
    AUTO_VIEW *view = NULL;
    read_options wanted = {.model = into};
    TRY(OPTIONS_READ(&wanted.pull, options));
    if (!wanted.pull.group) /* else all must hear of it */
        TRY(resource_add_context(&weights->resource, tree_check(into)));
    for (size_t i = 0; into && i < into->count && wanted.device == RLSHM_HOST; i++)
        wanted.device = into->nodes[i].kind == RLSHM_ARRAY ? into->nodes[i].array.device : RLSHM_HOST;
    /* The pin is gone by now, so a publisher who waits for this reader finds the buffer free. */
    TRY(take(weights, wanted, timeout_s, &view));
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

rlshm_result rlshm_weights_view(rlshm_weights *weights, int device, rlshm_view **view, double timeout_s) {
    if (device < RLSHM_WHERE_KEPT || device > RLSHM_MAX_GPUS)
        return fail(RLSHM_E_SCHEMA, "%d is not a device", device);
    TRY(take(weights, (read_options){device, true}, timeout_s, view));
    adopt(weights, (*view)->version, true);
    return RLSHM_OK;
}

rlshm_result rlshm_weights_bind(rlshm_weights *weights, const rlshm_tree *model, const uint8_t *copied,
                                rlshm_view **view, double timeout_s) {
    TRY(resource_add_context(&weights->resource, tree_check(model)));
    AUTO_FREE uint8_t *none = calloc(model->count, 1);
    if (!none)
        return fail_memory();
    read_options options = {RLSHM_WHERE_KEPT, true, model, copied ? copied : none};
    for (size_t i = 0; i < model->count; i++) {
        const rlshm_node *node = &model->nodes[i];
        if (node->kind != RLSHM_ARRAY || options.copied[i])
            continue;
        if (options.device != RLSHM_WHERE_KEPT && options.device != node->array.device)
            return resource_add_context(
                &weights->resource,
                fail(RLSHM_E_SCHEMA, "%s is on another device than the parameters before it: pull instead",
                     PATH_TEXT(model, i)));
        options.device = node->array.device;
    }
    return take(weights, options, timeout_s, view);
}
