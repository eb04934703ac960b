#include "gpu/transfer.h"

#include "gpu/convert.h"
#include "gpu/registration.h"

/* Pairs that need scratch memory are copied in transfer batches of about this size. */
#define TRANSFER_BATCH_BYTES (64 * MIB)

rlshm_result scratch_new(const rlshm_array *like, rlshm_dtype dtype, int device, rlshm_array *out) {
    *out = (rlshm_array){.dtype = dtype, .ndim = like->ndim, .shape = like->shape, .device = device};
    if (device)
        return GPU(allocate_scratch, device, array_bytes(out), gpu_stream(device), &out->data);
    out->data = aligned_alloc(CACHE_LINE, round_up(array_bytes(out) + 1, CACHE_LINE));
    return out->data ? RLSHM_OK : fail_memory();
}

void scratch_free(rlshm_array *scratch) {
    if (!scratch->device)
        free(scratch->data);
    else if (scratch->data)
        GPU_CLEAN_UP(release_scratch, scratch->device, scratch->data, gpu_stream(scratch->device));
    scratch->data = NULL;
}

static void add_piece(convert_arguments *launch, const array_pair *pair, uint64_t first_block) {
    const rlshm_array *to = &pair->to, *from = &pair->from;
    convert_piece *piece = &launch->pieces[launch->piece_count++];
    *piece = (convert_piece){.to = to->data,
                             .from = from->data,
                             .elements = array_elements(to),
                             .first_block = (uint32_t)first_block,
                             .to_dtype = to->dtype,
                             .from_dtype = from->dtype,
                             .to_size = (uint8_t)rlshm_dtype_size(to->dtype),
                             .from_size = (uint8_t)rlshm_dtype_size(from->dtype),
                             .first_axis = (uint8_t)launch->axis_count};
    if (array_is_dense(to) && array_is_dense(from))
        return;
    int64_t to_strides[RLSHM_MAX_DIMS], from_strides[RLSHM_MAX_DIMS];
    array_strides(to, to_strides);
    array_strides(from, from_strides);
    piece->ndim = (uint8_t)to->ndim;
    for (int axis = 0; axis < to->ndim; axis++)
        launch->axes[launch->axis_count++] =
            (convert_axis){to->shape[axis], to_strides[axis], from_strides[axis]};
}

static bool is_within(const array_pair *pair, int device) {
    return pair->to.device == device && pair->from.device == device && array_elements(&pair->to) > 0 &&
           array_compare_memory(&pair->to, &pair->from) != 0;
}

static rlshm_result convert_on_gpu(int device, const array_pair *pairs, size_t count) {
    static gpu_kernel kernel = GPU_KERNEL(convert);
    for (const array_pair *pair = pairs; pair < pairs + count;) {
        convert_arguments launch;
        uint64_t blocks = 0;
        launch.piece_count = launch.axis_count = 0;
        for (; pair < pairs + count && launch.piece_count < CONVERT_PIECES &&
               launch.axis_count + (uint32_t)pair->to.ndim <= CONVERT_AXES;
             pair++)
            if (is_within(pair, device)) {
                add_piece(&launch, pair, blocks);
                blocks += round_up(array_bytes(&pair->to), CONVERT_BLOCK_BYTES) / CONVERT_BLOCK_BYTES;
            }
        if (blocks > 0)
            TRY(gpu_launch(&kernel, device, blocks, &launch));
    }
    return RLSHM_OK;
}

rlshm_result convert_within(int device, const array_pair *pairs, size_t count) {
    if (device)
        return convert_on_gpu(device, pairs, count);
    AUTO_FREE array_pair *chosen = malloc(count * sizeof *chosen + 1);
    size_t chosen_count = 0;
    if (!chosen)
        return fail_memory();
    for (const array_pair *pair = pairs; pair < pairs + count; pair++)
        if (is_within(pair, RLSHM_HOST))
            chosen[chosen_count++] = *pair;
    return chosen_count ? array_copy_all(chosen, chosen_count) : RLSHM_OK;
}

/* A copy between devices needs dense arrays of one type. Any other pair is converted into scratch memory
 * before it crosses, or out of scratch memory afterwards, or both. If one side is the host, the cast is made
 * there where possible, since a GPU may be full. */
static bool converts_first(const array_pair *pair) {
    return !array_is_dense(&pair->from) || (pair->from.dtype != pair->to.dtype && !pair->from.device);
}

/* The dense array, without data, as which a pair crosses between devices. */
static rlshm_array in_transit_as(const array_pair *pair, int device) {
    rlshm_dtype dtype = converts_first(pair) ? pair->to.dtype : pair->from.dtype;
    return (rlshm_array){.dtype = dtype, .ndim = pair->to.ndim, .shape = pair->to.shape, .device = device};
}

static bool converts_after(const array_pair *pair) {
    return !array_is_dense(&pair->to) || in_transit_as(pair, RLSHM_HOST).dtype != pair->to.dtype;
}

static bool crosses(const array_pair *pair) {
    return pair->to.device != pair->from.device && array_elements(&pair->to) > 0;
}

/* Pairs that cross between devices together, and share kernel launches and scratch memory. Pair i is
 * converted as before[i], copied from before[i].to to after[i].from, and converted as after[i]. */
typedef struct {
    int64_t bytes[RLSHM_MAX_GPUS + 1]; /* how much of each device's scratch memory is in use */
    rlshm_array scratch[RLSHM_MAX_GPUS + 1];
    array_pair *before, *after;
    size_t count;
} transfer_batch;

static void transfer_batch_deinit(transfer_batch *batch) {
    for (int device = RLSHM_HOST; device <= RLSHM_MAX_GPUS; device++)
        scratch_free(&batch->scratch[device]);
    free(batch->before);
}

/* Takes scratch memory for one pair. Before that memory is allocated this only measures, and the data is
 * NULL. */
static rlshm_array transfer_batch_take(transfer_batch *batch, const array_pair *pair, int device) {
    rlshm_array taken = in_transit_as(pair, device);
    taken.data =
        batch->scratch[device].data ? (char *)batch->scratch[device].data + batch->bytes[device] : NULL;
    batch->bytes[device] += (int64_t)round_up(array_bytes(&taken), 256);
    return taken;
}

/* Fills the batch from the start of `pairs`, and returns how many pairs it has consumed. */
static size_t transfer_batch_plan(transfer_batch *batch, const array_pair *pairs, size_t count) {
    size_t planned = 0;
    memset(batch->bytes, 0, sizeof batch->bytes);
    batch->count = 0;
    for (uint64_t bytes = 0; planned < count && bytes < TRANSFER_BATCH_BYTES; planned++) {
        const array_pair *pair = &pairs[planned];
        if (!crosses(pair))
            continue;
        bool first = converts_first(pair), after = converts_after(pair);
        rlshm_array sent = first ? transfer_batch_take(batch, pair, pair->from.device) : pair->from;
        rlshm_array received = after ? transfer_batch_take(batch, pair, pair->to.device) : pair->to;
        batch->before[batch->count] = (array_pair){.to = sent, .from = pair->from};
        batch->after[batch->count] = (array_pair){.to = pair->to, .from = received};
        batch->count++;
        bytes += first || after ? array_bytes(&pair->from) : 0;
    }
    return planned;
}

static rlshm_result convert_all(const array_pair *pairs, size_t count, const bool *involved) {
    for (int device = RLSHM_HOST; device <= RLSHM_MAX_GPUS; device++)
        if (involved[device])
            TRY(convert_within(device, pairs, count));
    return RLSHM_OK;
}

static rlshm_result await_all(const bool *involved) {
    for (int device = RLSHM_CUDA(0); device <= RLSHM_MAX_GPUS; device++)
        if (involved[device])
            TRY(GPU(await_stream, device, gpu_stream(device)));
    return RLSHM_OK;
}

/* Runs the host's own work, unless that is done. */
static rlshm_result work_meanwhile(host_work *meanwhile) {
    rlshm_result (*run)(void *context) = TAKE(meanwhile->run);
    return run ? run(meanwhile->context) : RLSHM_OK;
}

static rlshm_result transfer_batch_run(transfer_batch *batch, const bool *involved, host_work *meanwhile) {
    TRY(convert_all(batch->before, batch->count, involved));
    TRY(await_all(involved));
    for (size_t i = 0; i < batch->count; i++) {
        const rlshm_array *from = &batch->before[i].to, *to = &batch->after[i].from;
        TRY(GPU(copy, to->device, to->data, from->device, from->data, array_bytes(to),
                gpu_stream(to->device ? to->device : from->device)));
    }
    TRY(work_meanwhile(meanwhile));
    TRY(await_all(involved));
    TRY(convert_all(batch->after, batch->count, involved));
    return await_all(involved);
}

/* Waits after a failure, and leaves the first error in place. */
static void settle_all(const bool *involved) {
    for (int device = RLSHM_CUDA(0); device <= RLSHM_MAX_GPUS; device++)
        if (involved[device])
            GPU_CLEAN_UP(await_stream, device, gpu_stream(device));
}

/* Copies the pairs that cross between devices. A first pass only plans, to find how much scratch memory each
 * device needs. */
static rlshm_result cross_all(const array_pair *pairs, size_t count, const bool *involved,
                              host_work *meanwhile) {
    AUTO(transfer_batch_deinit) transfer_batch batch = {.before = calloc(2 * count, sizeof(array_pair))};
    int64_t most[RLSHM_MAX_GPUS + 1] = {0};
    if (!batch.before)
        return fail_memory();
    batch.after = batch.before + count;
    for (size_t done = 0; done < count;) {
        done += transfer_batch_plan(&batch, pairs + done, count - done);
        for (int device = RLSHM_HOST; device <= RLSHM_MAX_GPUS; device++)
            most[device] = MAX(most[device], batch.bytes[device]);
    }
    for (int device = RLSHM_HOST; device <= RLSHM_MAX_GPUS; device++)
        if (most[device])
            TRY(scratch_new(&(rlshm_array){.ndim = 1, .shape = &most[device]}, RLSHM_UINT8, device,
                            &batch.scratch[device]));
    rlshm_result result = RLSHM_OK;
    for (size_t done = 0; done < count && result == RLSHM_OK;) {
        done += transfer_batch_plan(&batch, pairs + done, count - done);
        result = batch.count ? transfer_batch_run(&batch, involved, meanwhile) : RLSHM_OK;
    }
    if (result != RLSHM_OK)
        settle_all(involved);
    return result;
}

/* A kernel can use registered host memory directly. That saves a call for each small array, and scratch
 * memory for each cast. So this moves the host's side of such pairs to the GPU. Returns whether any pair
 * still crosses. */
static bool reach_into_host(array_pair *pairs, size_t count) {
    const char *start = NULL;
    uint64_t bytes = 0;
    bool any_crosses = false;
    for (array_pair *pair = pairs; pair < pairs + count; pair++) {
        if (!crosses(pair))
            continue;
        rlshm_array *on_host = pair->to.device ? &pair->from : &pair->to;
        bool gains = array_bytes(on_host) < SMALL_COPY_BYTES || converts_first(pair) || converts_after(pair);
        if (!on_host->device && gains && (uintptr_t)on_host->data % rlshm_dtype_size(on_host->dtype) == 0 &&
            ((uintptr_t)on_host->data - (uintptr_t)start < bytes ||
             registration_find(on_host->data, &start, &bytes)))
            on_host->device = pair->to.device | pair->from.device;
        else
            any_crosses = true;
    }
    return any_crosses;
}

static rlshm_result transfer_with_gpus(const array_pair *given, size_t count, const bool *involved,
                                       host_work meanwhile) {
    AUTO_FREE array_pair *pairs = malloc(count * sizeof *pairs);
    if (!pairs)
        return fail_memory();
    for (int device = RLSHM_CUDA(0); device <= RLSHM_MAX_GPUS; device++)
        if (involved[device])
            TRY(gpu_refuse_capture(device));
    memcpy(pairs, given, count * sizeof *pairs);
    if (reach_into_host(pairs, count))
        TRY(cross_all(pairs, count, involved, &meanwhile));
    rlshm_result result = convert_all(pairs, count, involved);
    if (result == RLSHM_OK)
        result = work_meanwhile(&meanwhile);
    if (result == RLSHM_OK)
        result = await_all(involved);
    if (result != RLSHM_OK)
        settle_all(involved);
    return result;
}

rlshm_result transfer_all_while(const array_pair *pairs, size_t count, host_work meanwhile) {
    bool involved[RLSHM_MAX_GPUS + 1] = {0}, any_gpu = false;
    for (const array_pair *pair = pairs; pair < pairs + count; pair++) {
        involved[pair->to.device] = involved[pair->from.device] = true;
        any_gpu |= pair->to.device || pair->from.device;
    }
    if (any_gpu)
        return transfer_with_gpus(pairs, count, involved, meanwhile);
    TRY(work_meanwhile(&meanwhile));
    return array_copy_all(pairs, count);
}

rlshm_result transfer_all(const array_pair *pairs, size_t count) {
    return transfer_all_while(pairs, count, (host_work){0});
}

rlshm_result fetch_to_host(const rlshm_array *arrays, size_t count, rlshm_array **out) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        TRY(array_check(&arrays[i]));
        bytes += arrays[i].device ? round_up(array_bytes(&arrays[i]), 8) : 0;
    }
    AUTO_FREE rlshm_array *fetched = malloc(count * (sizeof(rlshm_array) + sizeof(array_pair)) + bytes + 1);
    if (!fetched)
        return fail_memory();
    array_pair *pairs = (array_pair *)(fetched + count);
    char *next = (char *)(pairs + count);
    size_t moving = 0;
    for (size_t i = 0; i < count; i++) {
        fetched[i] = arrays[i];
        if (arrays[i].device) {
            fetched[i] = (rlshm_array){
                .data = next, .dtype = arrays[i].dtype, .ndim = arrays[i].ndim, .shape = arrays[i].shape};
            pairs[moving++] = (array_pair){.to = fetched[i], .from = arrays[i]};
            next += round_up(array_bytes(&arrays[i]), 8);
        }
    }
    TRY(transfer_all(pairs, moving));
    *out = TAKE(fetched);
    return RLSHM_OK;
}

rlshm_result fetch_after_stream(const rlshm_array *arrays, size_t count, waiter *wait, rlshm_array **out) {
    for (size_t i = 0; i < count; i++)
        if (arrays[i].device)
            TRY(gpu_await_stream(arrays[i].device, wait));
    return fetch_to_host(arrays, count, out);
}
