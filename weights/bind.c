/* Binding a model on a GPU, at addresses that stay from one bind to the next.
 *
 * The first bind reserves a range (gpu/range.h), in which each array gets the offset that it has in the
 * version. A later bind finds the range by the model's own addresses. It waits for the GPU, and maps the new
 * version there if that version's arrays have the same offsets and types. Any other version, and one that is
 * not in this GPU's memory, is copied into memory of the range's own. Either way the model's addresses stay.
 */
#include "gpu/import.h"
#include "gpu/transfer.h"
#include "weights/weights.h"

typedef struct {
    const rlshm_tree *model;
    gpu_range *range;
    bool is_first;
    /* For each node: whether it is copied into where it is. The others are in the range, or move there. */
    uint8_t *stays;
    load_plan load;
    /* For each array that is in the range: its place there, and the version's array. */
    array_pair *bound;
    size_t bound_count;
    bool has_same_layout;
} model_bind;

static void model_bind_deinit(model_bind *bind) {
    gpu_range_unref(bind->range);
    load_plan_deinit(&bind->load);
    free(bind->stays);
    free(bind->bound);
}

static bool is_parameter(const rlshm_tree *model, const uint8_t *copied, size_t node) {
    return model->nodes[node].kind == RLSHM_ARRAY && !copied[node] &&
           array_elements(&model->nodes[node].array) > 0;
}

static int compare_addresses(const void *a, const void *b) {
    return COMPARE(*(const uintptr_t *)a, *(const uintptr_t *)b);
}

/* Sorts the list. A model's order is usually that of its addresses already. */
static size_t count_distinct(uintptr_t *addresses, size_t count) {
    size_t ordered = MIN(count, 1), distinct = 0;
    while (ordered < count && addresses[ordered - 1] <= addresses[ordered])
        ordered++;
    if (ordered < count)
        qsort(addresses, count, sizeof *addresses, compare_addresses);
    for (size_t i = 0; i < count; i++)
        distinct += i == 0 || addresses[i] != addresses[i - 1];
    return distinct;
}

/* Finds the range of the model's last bind. There is none unless the model has every array that was put
 * there: a model with only some is a part of another, or has had tensors replaced. Its other parameters are
 * copies that the caller made, such as those of another type. */
static rlshm_result find_range(model_bind *bind, const uint8_t *copied) {
    const rlshm_tree *model = bind->model;
    AUTO_FREE uintptr_t *addresses = malloc(model->count * sizeof *addresses);
    size_t count = 0;
    bool is_whole = true;
    if (!addresses)
        return fail_memory();
    for (size_t i = 0; !bind->range && i < model->count; i++)
        if (is_parameter(model, copied, i))
            bind->range = gpu_range_at(model->nodes[i].array.data);
    for (size_t i = 0; bind->range && i < model->count; i++) {
        const rlshm_array *array = &model->nodes[i].array;
        if (!is_parameter(model, copied, i))
            continue;
        bind->stays[i] = !gpu_range_has(bind->range, array->data);
        if (!bind->stays[i])
            addresses[count++] = (uintptr_t)array->data;
        is_whole &= bind->stays[i] ? !gpu_is_read_only(array) : array_is_dense(array);
    }
    bind->is_first =
        !bind->range || !is_whole || count_distinct(addresses, count) != bind->range->array_count;
    if (bind->is_first) {
        gpu_range_unref(TAKE(bind->range));
        memcpy(bind->stays, copied, model->count);
    }
    return RLSHM_OK;
}

static const rlshm_array *stored_array(const model_bind *bind, const rlshm_view *view, size_t node) {
    return &view->stored->nodes[bind->load.partner[node]].array;
}

/* The range has room for any buffer that the supervisor may give a version of this size: see size_suits(). */
static rlshm_result add_range(model_bind *bind, const rlshm_view *view, const bind_source *source,
                              int device) {
    AUTO_FREE uintptr_t *addresses = malloc(bind->model->count * sizeof *addresses);
    size_t count = 0;
    if (!addresses)
        return fail_memory();
    TRY(gpu_range_new(device, 2 * round_up(source->data.bytes, HUGE_PAGE), &bind->range));
    for (size_t i = 0; i < bind->model->count; i++) {
        if (!is_parameter(bind->model, bind->stays, i))
            continue;
        const rlshm_array *stored = stored_array(bind, view, i);
        uint64_t end = (uint64_t)((char *)stored->data - source->data.base) + array_bytes(stored);
        bind->range->used_bytes = MAX(bind->range->used_bytes, end);
        if (stored->dtype == bind->model->nodes[i].array.dtype)
            addresses[count++] = (uintptr_t)stored->data;
    }
    bind->range->array_count = count_distinct(addresses, count);
    return RLSHM_OK;
}

/* Where an array is after the bind. */
static rlshm_array place_of(const model_bind *bind, const rlshm_view *view, const bind_source *source,
                            size_t node) {
    rlshm_array place = *stored_array(bind, view, node);
    const rlshm_array *own = &bind->model->nodes[node].array;
    if (bind->is_first && !bind->stays[node]) {
        place.data = bind->range->base + ((char *)place.data - source->data.base);
        place.device = bind->range->device;
    } else {
        place.data = array_is_dense(own) ? own->data : NULL;
        place.dtype = own->dtype;
        place.device = own->device;
    }
    return place;
}

static void list_bound(model_bind *bind, const rlshm_view *view, const bind_source *source) {
    bind->has_same_layout = true;
    for (size_t i = 0; i < bind->model->count; i++) {
        if (!is_parameter(bind->model, bind->stays, i))
            continue;
        array_pair pair = {.to = place_of(bind, view, source, i), .from = *stored_array(bind, view, i)};
        bind->has_same_layout &=
            pair.to.dtype == pair.from.dtype &&
            (char *)pair.to.data - bind->range->base == (char *)pair.from.data - source->data.base;
        bind->bound[bind->bound_count++] = pair;
    }
}

static rlshm_result open_version(const bind_source *source, int device, waiter *wait, range_memory *out) {
    AUTO(reply_deinit) reply descriptor = {0};
    TRY(buffer_descriptor(&source->buffer, wait, &descriptor));
    return range_memory_open(device, descriptor.has_fd ? descriptor.fd : -1, source->data.bytes, out);
}

static void release_pin(void *pin) {
    view_free(pin);
}

/* Gives the range its new memory, if there is any, and exchanges its pin with `*pin`. */
static rlshm_result switch_memory(const model_bind *bind, range_memory *memory, rlshm_view **pin) {
    gpu_range *range = bind->range;
    /* Unmapping does not wait for the kernels that read the old version, and a copy would change it under
     * them. */
    if (!bind->is_first)
        TRY(GPU(await_device, range->device));
    if (!memory->device)
        return RLSHM_OK;
    TRY(gpu_range_exchange(range, memory));
    rlshm_view *old = range->pin;
    range->pin = *pin;
    range->release_pin = release_pin;
    *pin = old;
    return RLSHM_OK;
}

static rlshm_result copy_bound(const model_bind *bind, const bind_source *source) {
    if (!bind->has_same_layout)
        return transfer_all(bind->bound, bind->bound_count);
    int64_t bytes = (int64_t)MIN(bind->range->used_bytes, source->data.bytes);
    array_pair whole = {.to = {bind->range->base, RLSHM_UINT8, 1, &bytes, NULL, bind->range->device},
                        .from = {source->data.base, RLSHM_UINT8, 1, &bytes, NULL, source->data.device}};
    return transfer_all(&whole, 1);
}

/* All that can be refused comes before the model changes. `memory` is the version's, or none if it is copied.
 */
static rlshm_result change_model(const model_bind *bind, rlshm_view *view, const bind_source *source,
                                 range_memory *memory) {
    gpu_range *range = bind->range;
    AUTO_VIEW *pin = NULL;
    bool maps = memory->device != RLSHM_HOST;
    if (maps)
        TRY(view_split_pin(view, range->device, &pin));
    else if (!range->memory.is_own)
        TRY(range_memory_create(range->device, MAX(range->used_bytes, 1), memory));
    TRY(switch_memory(bind, memory, &pin));
    if (!maps)
        TRY(copy_bound(bind, source));
    return transfer_all(bind->load.pairs, bind->load.pair_count);
}

rlshm_result bind_on_gpu(rlshm_view *view, const bind_source *source, const rlshm_tree *model,
                         load_choice choice, int device, waiter *wait) {
    AUTO(model_bind_deinit)
    model_bind bind = {
        .model = model, .stays = malloc(model->count), .bound = malloc(model->count * sizeof(array_pair))};
    AUTO(range_memory_deinit) range_memory memory = {0};
    if (!bind.stays || !bind.bound)
        return fail_memory();
    memcpy(bind.stays, choice.copied, model->count);
    TRY(find_range(&bind, choice.copied));
    choice.copied = bind.stays;
    TRY(load_plan_init(&bind.load, model, view->stored, choice));
    if (bind.is_first)
        TRY(add_range(&bind, view, source, device));
    list_bound(&bind, view, source);
    TRY(view_reorder(view, model, bind.load.partner, true));
    for (size_t i = 0; i < model->count; i++)
        if (model->nodes[i].kind == RLSHM_ARRAY && bind.load.partner[i] != NO_PARTNER)
            ((rlshm_node *)view->shown.nodes)[i].array = place_of(&bind, view, source, i);
    if (source->can_map && bind.has_same_layout && source->data.bytes <= bind.range->bytes)
        TRY(open_version(source, device, wait, &memory));
    lock_acquire(&bind.range->lock);
    rlshm_result result = change_model(&bind, view, source, &memory);
    lock_release(&bind.range->lock);
    if (result == RLSHM_OK)
        view->range = TAKE(bind.range);
    return result;
}
