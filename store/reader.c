/* Pulling, viewing and binding a version: the reader's half of the protocol in versions.h. */
#include "gpu/transfer.h"
#include "ipc/group.h"
#include "store/weights.h"

/* Both accesses are sequentially consistent. They pair with the store in announce() and the loads in
 * survey_slots(). */
static uint64_t pin_newest(weights_shared *shared, note *pin, uint64_t newest) {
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
} wish;

typedef struct {
    rlshm_weights *weights;
    rlshm_view *view;
    grip *grip;
    uint64_t buffer_id, data_segment_id; /* the second is of the replica, if there is one */
    object_data data;
    bool is_in_step; /* with the other ranks, which all have their pins */
} reading;

static rlshm_result take_pin(reading *job, bool pins, waiter *wait) {
    uint64_t newest;
    TRY(weights_await(job->weights, 1, wait, &job->grip, &newest));
    job->view->job = job_ref(job->weights->thing.job);
    job->view->area = mapping_ref(job->grip->area);
    TRY(grip_take_note(job->grip, &job->view->pin));
    if (pins)
        pin_newest(weights_shared_of(job->grip), job->view->pin, newest);
    return RLSHM_OK;
}

/* The others note what the first rank has pinned. That holds, since it waits for them before it goes on. */
static rlshm_result pin_together(reading *job, const wish *wish, waiter *wait) {
    rlshm_group *group = wish->pull.group;
    group_call call = group_call_of("pull() from \"%s\"", job->weights->thing.name);
    rlshm_result result = tree_check(wish->model);
    if (result == RLSHM_OK)
        result = take_pin(job, group->rank == 0, wait);
    call.values[0] = result == RLSHM_OK ? job->view->pin->value : 0;
    call.values[1] = result == RLSHM_OK ? job->grip->thing_id : 0;
    TRY(group_meet(group, &call, result, wait));
    TRY(result);
    if (group_values(group, 0)[1] == job->grip->thing_id)
        atomic_store(&job->view->pin->value, group_values(group, 0)[0]);
    else
        result = fail(RLSHM_E_SCHEMA, "its weights are not those of rank 0: all must be of one job");
    return group_meet(group, &call, result, wait);
}

static rlshm_result pin(reading *job, const wish *wish, waiter *wait) {
    TRY(wish->pull.group ? pin_together(job, wish, wait) : take_pin(job, true, wait));
    job->is_in_step = wish->pull.group != NULL;
    fault_point("weights.pinned");
    weights_shared *shared = weights_shared_of(job->grip);
    uint64_t newest = job->view->pin->value;
    uint32_t slot = newest_slot(newest);
    job->view->version = newest_version(newest);
    if (slot == 0 && segment_is_live(shared))
        return thing_blame(&job->weights->thing,
                           fail(RLSHM_E_GONE,
                                "version %" PRIu64 " was shared by legacy CUDA IPC, and was lost "
                                "with the process that exported it: publish another",
                                job->view->version));
    job->data_segment_id = job->buffer_id = atomic_load(&shared->segment_ids[slot]);
    return weights_map(job->weights, job->grip, slot, job->buffer_id,
                       wish->keeps_arrays ? MAPPING_VIEW : MAPPING_SHARED, wait, &job->view->buffer);
}

/* For a reader on another GPU than the version's. */
static rlshm_result use_replica(reading *job, const wish *wish, waiter *wait) {
    const gpu_handle *home = buffer_gpu(job->view->buffer);
    gpu_identity gpu;
    if (!home || wish->device == RLSHM_HOST)
        return RLSHM_OK;
    TRY(GPU(identify, wish->device, &gpu));
    if (gpu_uuid_equal(&gpu.uuid, &home->uuid))
        return RLSHM_OK;
    request ask = {.head = {.op = OP_REPLICA,
                            .subject = job->grip->thing_id,
                            .values = {job->view->pin->value},
                            .payload_bytes = sizeof gpu.uuid},
                   .payload = &gpu.uuid};
    AUTO(reply_deinit) reply answer = {0};
    TRY(job_call(job->view->job, &ask, &answer, wait));
    if (answer.head.values[1] == job->data_segment_id)
        return RLSHM_OK;
    job->data_segment_id = answer.head.values[1];
    return weights_map(job->weights, job->grip, answer.head.values[0] % MAX_SLOTS, job->data_segment_id,
                       wish->keeps_arrays ? MAPPING_VIEW : MAPPING_SHARED, wait, &job->view->replica);
}

static rlshm_result take_copy(reading *job, int device) {
    int64_t bytes = (int64_t)job->data.bytes;
    rlshm_array whole = {job->data.base, RLSHM_UINT8, 1, &bytes, NULL, job->data.device};
    TRY(scratch_new(&whole, RLSHM_UINT8, device, &job->view->copy));
    job->data = (object_data){job->view->copy.data, job->data.bytes, device};
    return transfer_all(&(array_pair){job->view->copy, whole}, 1);
}

static rlshm_result check_digest(const reading *job, waiter *wait) {
    const rlshm_view *view = job->view;
    uint64_t published, found;
    TRY(weights_digest(job->weights, job->grip, job->buffer_id, wait, &published));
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

static rlshm_result read_pinned(reading *job, wish *wish, waiter *wait) {
    rlshm_view *view = job->view;
    const thing *thing = &job->weights->thing;
    gpu_uuid home = weights_shared_of(job->grip)->options.place.gpu;
    if (wish->device == RLSHM_WHERE_KEPT && gpu_uuid_equal(&home, &(gpu_uuid){0}))
        wish->device = RLSHM_HOST;
    if (wish->device == RLSHM_WHERE_KEPT)
        TRY(thing_blame(thing, GPU(find, &home, &wish->device)));
    TRY(use_replica(job, wish, wait));
    mapping *source = view->replica ? view->replica : view->buffer;
    TRY(buffer_data(job->weights, job->grip, job->data_segment_id, source, wait, &job->data));
    /* Legacy IPC has no read-only mapping. */
    bool copies = wish->keeps_arrays &&
                  (job->data.device != wish->device || (buffer_gpu(source) && buffer_gpu(source)->is_legacy));
    if (copies)
        TRY(thing_blame(thing, take_copy(job, wish->device)));
    TRY(thing_blame(thing, view_read(view, view->buffer->base + OBJECT_OFFSET,
                                     view->buffer->bytes - OBJECT_OFFSET, job->data)));
    if (wish->pull.check)
        TRY(thing_blame(thing, check_digest(job, wait)));
    if (wish->model)
        TRY(thing_blame(thing,
                        view_load(view, wish->model, wish->copied, wish->pull.shards, wish->keeps_arrays)));
    fault_point("weights.read");
    TRY(buffer_confirm(job->weights, job->grip, job->data_segment_id, source, wait));
    if (copies || !wish->keeps_arrays)
        view_unpin(view);
    return RLSHM_OK;
}

static rlshm_result try_take(rlshm_weights *weights, wish wish, waiter *wait, rlshm_view **out) {
    AUTO_VIEW *view = NULL;
    rlshm_group *group = wish.pull.group;
    TRY(view_new(&view));
    reading job = {weights, view};
    rlshm_result result = pin(&job, &wish, wait);
    if (result == RLSHM_OK)
        result = read_pinned(&job, &wish, wait);
    TRY(job.is_in_step ? group_agree(group, "the end of pull()", result, wait) : result);
    *out = TAKE(view);
    return RLSHM_OK;
}

static rlshm_result take(rlshm_weights *weights, wish wish, double timeout_s, rlshm_view **out) {
    waiter wait = waiter_start(timeout_s);
    rlshm_result result;
    while ((result = try_take(weights, wish, &wait, out)) == RESULT_STALE)
        TRY(weights_refresh(weights, &wait));
    return result;
}

/* A publisher that views its own version is no reader of it. */
static void adopt(rlshm_weights *weights, uint64_t version, bool is_view) {
    const grip *grip = atomic_load(&weights->thing.grip);
    weights_shared *shared = weights_shared_of(grip);
    atomic_store(&weights->adopted_from, grip->thing_id);
    if (is_view && atomic_load(own_published(grip)) == version)
        return;
    if (!is_view)
        version_raise(&shared->loaded_by[grip->client_slot], version);
    version_raise(&shared->adopted_by[grip->client_slot], version);
    event_signal(&shared->adopted);
}

void rlshm_weights_adopt(rlshm_weights *weights, uint64_t version) {
    adopt(weights, version, false);
}

rlshm_result rlshm_weights_check(rlshm_weights *weights, uint64_t had, uint64_t *newest, bool *is_news,
                                 double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    grip *grip;
    TRY(weights_await(weights, 1, &wait, &grip, newest));
    uint64_t source = atomic_load(&weights->adopted_from);
    *newest = newest_version(*newest);
    *is_news = *newest > had || (source && source != grip->thing_id);
    if (!*is_news && *newest == had)
        rlshm_weights_adopt(weights, had);
    return RLSHM_OK;
}

rlshm_result rlshm_weights_pull_with(rlshm_weights *weights, const rlshm_tree *into,
                                     const rlshm_pull_options *options, uint64_t *version,
                                     rlshm_view **values, double timeout_s) {
    AUTO_VIEW *view = NULL;
    wish wish = {.model = into, .pull = *options};
    if (!options->group) /* else all must hear of it */
        TRY(thing_blame(&weights->thing, tree_check(into)));
    for (size_t i = 0; into && i < into->count && wish.device == RLSHM_HOST; i++)
        wish.device = into->nodes[i].kind == RLSHM_ARRAY ? into->nodes[i].array.device : RLSHM_HOST;
    /* The pin is gone by now, so a publisher who waits for this reader finds the buffer free. */
    TRY(take(weights, wish, timeout_s, &view));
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
    TRY(take(weights, (wish){device, true}, timeout_s, view));
    adopt(weights, (*view)->version, true);
    return RLSHM_OK;
}

rlshm_result rlshm_weights_bind(rlshm_weights *weights, const rlshm_tree *model, const uint8_t *copied,
                                rlshm_view **view, double timeout_s) {
    TRY(thing_blame(&weights->thing, tree_check(model)));
    AUTO_FREE uint8_t *none = calloc(model->count, 1);
    if (!none)
        return fail_memory();
    wish wish = {RLSHM_WHERE_KEPT, true, model, copied ? copied : none};
    for (size_t i = 0; i < model->count; i++) {
        const rlshm_node *node = &model->nodes[i];
        if (node->kind != RLSHM_ARRAY || wish.copied[i])
            continue;
        if (wish.device != RLSHM_WHERE_KEPT && wish.device != node->array.device)
            return thing_blame(&weights->thing,
                               fail(RLSHM_E_SCHEMA,
                                    "%s is on another device than the parameters before it: pull instead",
                                    PATH_TEXT(model, i)));
        wish.device = node->array.device;
    }
    return take(weights, wish, timeout_s, view);
}
