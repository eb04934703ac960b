/* Pulling, viewing and binding a version: the reader's half of the protocol in versions.h. */
#include "shm/error.h"
#include "store/object.h"
#include "store/weights.h"

/* A pinned version. One that the caller keeps is mapped copy-on-write; a pull borrows the cached mapping. */
struct rlshm_view {
    rlshm_job *job; /* the pin lasts only as long as the attachment */
    mapping *area, *buffer;
    note *pin;
    uint64_t version;
    rlshm_tree *stored;
    rlshm_tree shown; /* `stored`, or its nodes in a model's order */
};

void rlshm_view_close(rlshm_view *view) {
    if (!view)
        return;
    mapping_unref(view->buffer);
    note_release(view->pin);
    mapping_unref(view->area);
    rlshm_job_close(view->job);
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

static rlshm_result try_take(rlshm_weights *weights, bool as_view, waiter *wait, rlshm_view **out) {
    grip *grip;
    uint64_t newest;
    TRY(weights_await(weights, 1, wait, &grip, &newest));
    AUTO(view_close_at) rlshm_view *view = calloc(1, sizeof *view);
    if (!view)
        return fail_memory();
    view->job = job_ref(weights->thing.job);
    view->area = mapping_ref(grip->area);
    TRY(grip_take_note(grip, &view->pin));

    weights_shared *shared = weights_shared_of(grip);
    newest = pin_newest(shared, view->pin, newest);
    fault_point("weights.pinned");
    uint32_t slot = newest_slot(newest);
    view->version = newest_version(newest);
    TRY(weights_map(weights, grip, slot, atomic_load(&shared->segment_ids[slot]), as_view, wait,
                    &view->buffer));
    TRY(thing_blame(&weights->thing, object_read(view->buffer->base + OBJECT_OFFSET,
                                                 view->buffer->bytes - OBJECT_OFFSET, &view->stored)));
    view->shown = *view->stored;
    *out = TAKE(view);
    return RLSHM_OK;
}

static rlshm_result take(rlshm_weights *weights, bool as_view, double timeout_s, rlshm_view **out) {
    waiter wait = waiter_start(timeout_s);
    rlshm_result result;
    while ((result = try_take(weights, as_view, &wait, out)) == RESULT_STALE)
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

/* Loads a model from the view, and gives the view the model's order. */
static rlshm_result load(rlshm_view *view, const rlshm_tree *model, const uint8_t *copied) {
    AUTO_FREE uint32_t *partner = malloc(model->count * sizeof *partner);
    AUTO_FREE rlshm_node *nodes = malloc(model->count * sizeof *nodes);
    if (!partner || !nodes)
        return fail_memory();
    TRY(object_load(model, view->stored, copied, partner));
    for (size_t i = 0; i < model->count; i++)
        nodes[i] = view->stored->nodes[partner[i]];
    view->shown.nodes = TAKE(nodes);
    return RLSHM_OK;
}

rlshm_result rlshm_weights_pull(rlshm_weights *weights, const rlshm_tree *into, uint64_t *version,
                                rlshm_view **values, double timeout_s) {
    AUTO(view_close_at) rlshm_view *view = NULL;
    TRY(thing_blame(&weights->thing, tree_check(into)));
    TRY(take(weights, values != NULL, timeout_s, &view));
    TRY(thing_blame(&weights->thing, load(view, into, NULL)));
    uint64_t pulled = view->version;
    /* The pin goes first, so that a publisher who waits for this reader finds the buffer free. */
    if (values)
        *values = TAKE(view);
    rlshm_view_close(TAKE(view));
    rlshm_weights_adopt(weights, pulled);
    if (version)
        *version = pulled;
    return RLSHM_OK;
}

rlshm_result rlshm_weights_view(rlshm_weights *weights, rlshm_view **view, double timeout_s) {
    TRY(take(weights, true, timeout_s, view));
    rlshm_weights_adopt(weights, (*view)->version);
    return RLSHM_OK;
}

rlshm_result rlshm_weights_bind(rlshm_weights *weights, const rlshm_tree *model, const uint8_t *copied,
                                rlshm_view **view, double timeout_s) {
    AUTO(view_close_at) rlshm_view *bound = NULL;
    TRY(thing_blame(&weights->thing, tree_check(model)));
    AUTO_FREE uint8_t *none = calloc(model->count, 1);
    if (!none)
        return fail_memory();
    TRY(take(weights, true, timeout_s, &bound));
    TRY(thing_blame(&weights->thing, load(bound, model, copied ? copied : none)));
    *view = TAKE(bound);
    return RLSHM_OK;
}
