/* Pulling, viewing and binding a version: the reader's half of the protocol in versions.h. */
#include "gpu/transfer.h"
#include "store/weights.h"

/* A version, pinned or copied. One that the caller keeps is mapped for it alone, copy-on-write or on a GPU
 * read-only; a pull borrows the cached mappings. */
struct rlshm_view {
    rlshm_job *job; /* the pin lasts only as long as the attachment */
    const grip *grip;
    mapping *area, *buffer, *replica;
    uint64_t data_segment_id; /* of the replica if there is one, else of the buffer */
    note *pin;
    object_data data;
    rlshm_array copy; /* the data, if that is this view's own */
    uint64_t version;
    rlshm_tree *stored;
    rlshm_tree shown; /* `stored`, or its nodes in a model's order */
};

/* Unmapping GPU memory waits for the work that may still read it, so the pin goes after that. */
static void unpin(rlshm_view *view) {
    mapping_unref(TAKE(view->replica));
    mapping_unref(TAKE(view->buffer));
    note_release(TAKE(view->pin));
    mapping_unref(TAKE(view->area));
    rlshm_job_close(TAKE(view->job));
}

void rlshm_view_close(rlshm_view *view) {
    if (!view)
        return;
    unpin(view);
    scratch_free(&view->copy);
    if (view->stored && view->shown.nodes != view->stored->nodes)
        free((void *)view->shown.nodes);
    free(view->stored);
    free(view);
}

static void view_close_at(rlshm_view **view) {
    rlshm_view_close(*view);
}

const rlshm_tree *rlshm_view_tree(const rlshm_view *view) {
    return &view->shown;
}

uint64_t rlshm_view_version(const rlshm_view *view) {
    return view->version;
}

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

/* What a reader wants of a version. */
typedef struct {
    int device;
    bool keeps_arrays;
    const rlshm_tree *model; /* to load, or NULL */
    const uint8_t *copied;
} wish;

static rlshm_result pin(rlshm_weights *weights, bool as_view, waiter *wait, rlshm_view *view) {
    grip *grip;
    uint64_t newest;
    TRY(weights_await(weights, 1, wait, &grip, &newest));
    view->grip = grip;
    view->job = job_ref(weights->thing.job);
    view->area = mapping_ref(grip->area);
    TRY(grip_take_note(grip, &view->pin));

    weights_shared *shared = weights_shared_of(grip);
    newest = pin_newest(shared, view->pin, newest);
    fault_point("weights.pinned");
    uint32_t slot = newest_slot(newest);
    view->version = newest_version(newest);
    if (slot == 0 && segment_is_live(shared))
        return thing_blame(&weights->thing,
                           fail(RLSHM_E_GONE,
                                "version %" PRIu64 " was shared by legacy CUDA IPC, and was lost "
                                "with the process that exported it: publish another",
                                view->version));
    view->data_segment_id = atomic_load(&shared->segment_ids[slot]);
    return weights_map(weights, grip, slot, view->data_segment_id, as_view, wait, &view->buffer);
}

/* For a reader on another GPU than the version's. */
static rlshm_result use_replica(rlshm_weights *weights, const wish *wish, waiter *wait, rlshm_view *view) {
    const gpu_handle *home = buffer_gpu(view->buffer);
    gpu_identity gpu;
    if (!home || wish->device == RLSHM_HOST)
        return RLSHM_OK;
    TRY(GPU(identify, wish->device, &gpu));
    if (gpu_uuid_equal(&gpu.uuid, &home->uuid))
        return RLSHM_OK;
    request ask = {.head = {.op = OP_REPLICA,
                            .subject = view->grip->thing_id,
                            .values = {view->pin->value},
                            .payload_bytes = sizeof gpu.uuid},
                   .payload = &gpu.uuid};
    AUTO(reply_deinit) reply answer = {0};
    TRY(job_call(view->job, &ask, &answer, wait));
    if (answer.head.values[1] == view->data_segment_id)
        return RLSHM_OK;
    view->data_segment_id = answer.head.values[1];
    return weights_map(weights, view->grip, answer.head.values[0] % MAX_SLOTS, view->data_segment_id,
                       wish->keeps_arrays, wait, &view->replica);
}

static rlshm_result take_copy(rlshm_view *view, int device) {
    int64_t bytes = (int64_t)view->data.bytes;
    rlshm_array whole = {view->data.base, RLSHM_UINT8, 1, &bytes, NULL, view->data.device};
    TRY(scratch_new(&whole, RLSHM_UINT8, device, &view->copy));
    view->data = (object_data){view->copy.data, view->data.bytes, device};
    return transfer_all(&(array_pair){view->copy, whole}, 1);
}

/* Loads a model from the view, and gives the view the model's order. */
static rlshm_result load(rlshm_view *view, const wish *wish) {
    size_t count = wish->model->count;
    AUTO_FREE uint32_t *partner = malloc(count * sizeof *partner);
    AUTO_FREE rlshm_node *nodes = malloc(count * sizeof *nodes);
    if (!partner || !nodes)
        return fail_memory();
    TRY(object_load(wish->model, view->stored, wish->copied, partner));
    for (size_t i = 0; i < count; i++) {
        nodes[i] = view->stored->nodes[partner[i]];
        if (nodes[i].kind == RLSHM_ARRAY && !wish->keeps_arrays)
            nodes[i].array.data = NULL;
    }
    view->shown.nodes = TAKE(nodes);
    return RLSHM_OK;
}

static rlshm_result try_take(rlshm_weights *weights, wish wish, waiter *wait, rlshm_view **out) {
    AUTO(view_close_at) rlshm_view *view = calloc(1, sizeof *view);
    if (!view)
        return fail_memory();
    TRY(pin(weights, wish.keeps_arrays, wait, view));
    gpu_uuid home = weights_shared_of(view->grip)->options.gpu;
    if (wish.device == RLSHM_WHERE_KEPT && gpu_uuid_equal(&home, &(gpu_uuid){0}))
        wish.device = RLSHM_HOST;
    if (wish.device == RLSHM_WHERE_KEPT)
        TRY(thing_blame(&weights->thing, GPU(find, &home, &wish.device)));
    TRY(use_replica(weights, &wish, wait, view));
    mapping *source = view->replica ? view->replica : view->buffer;
    TRY(buffer_data(weights, view->grip, view->data_segment_id, source, wait, &view->data));
    /* Legacy IPC has no read-only mapping. */
    bool copies = wish.keeps_arrays &&
                  (view->data.device != wish.device || (buffer_gpu(source) && buffer_gpu(source)->is_legacy));
    if (copies)
        TRY(thing_blame(&weights->thing, take_copy(view, wish.device)));
    TRY(thing_blame(&weights->thing,
                    object_read(view->buffer->base + OBJECT_OFFSET, view->buffer->bytes - OBJECT_OFFSET,
                                view->data, &view->stored)));
    view->shown = *view->stored;
    if (wish.model)
        TRY(thing_blame(&weights->thing, load(view, &wish)));
    fault_point("weights.read");
    TRY(buffer_confirm(weights, view->grip, view->data_segment_id, source, wait));
    if (copies || !wish.keeps_arrays)
        unpin(view);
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

void rlshm_weights_adopt(rlshm_weights *weights, uint64_t version) {
    const grip *grip = atomic_load(&weights->thing.grip);
    weights_shared *shared = weights_shared_of(grip);
    atomic_store(&weights->adopted_from, grip->thing_id);
    _Atomic uint64_t *own = &shared->adopted_by[grip->client_slot];
    uint64_t had = atomic_load(own);
    while (had < version && !atomic_compare_exchange_weak(own, &had, version))
        continue;
    event_signal(&shared->adopted);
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

rlshm_result rlshm_weights_pull(rlshm_weights *weights, const rlshm_tree *into, uint64_t *version,
                                rlshm_view **values, double timeout_s) {
    AUTO(view_close_at) rlshm_view *view = NULL;
    wish wish = {.model = into};
    TRY(thing_blame(&weights->thing, tree_check(into)));
    for (size_t i = 0; i < into->count && wish.device == RLSHM_HOST; i++)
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

rlshm_result rlshm_weights_view(rlshm_weights *weights, int device, rlshm_view **view, double timeout_s) {
    if (device < RLSHM_WHERE_KEPT || device > RLSHM_MAX_GPUS)
        return fail(RLSHM_E_SCHEMA, "%d is not a device", device);
    TRY(take(weights, (wish){device, true}, timeout_s, view));
    rlshm_weights_adopt(weights, (*view)->version);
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
