#include "gpu/transfer.h"

/* Pairs that need scratch memory are copied in transfer batches of about this size. */
#define TRANSFER_BATCH_BYTES (64 * MIB)

rlshm_result scratch_new(const rlshm_array *like, rlshm_dtype dtype, int device, rlshm_array *out) {
    *out = (rlshm_array){.dtype = dtype, .ndim = like->ndim, .shape = like->shape, .device = device};
    if (device)
        return GPU(allocate, device, array_bytes(out), &out->data);
    out->data = aligned_alloc(CACHE_LINE, round_up(array_bytes(out) + 1, CACHE_LINE));
    return out->data ? RLSHM_OK : fail_memory();
}

void scratch_free(rlshm_array *scratch) {
    const gpu_plugin *gpu;
    if (!scratch->device)
        free(scratch->data);
    else if (scratch->data && gpu_require(&gpu) == RLSHM_OK && gpu->await_device(scratch->device) == RLSHM_OK)
        gpu->release(scratch->device, scratch->data); /* can fail only in a dead context */
    scratch->data = NULL;
}

static gpu_piece piece_of(const array_pair *pair, uint32_t first_block) {
    const rlshm_array *to = &pair->to, *from = &pair->from;
    gpu_piece piece = {.to = to->data,
                       .from = from->data,
                       .elements = array_elements(to),
                       .first_block = first_block,
                       .to_dtype = to->dtype,
                       .from_dtype = from->dtype,
                       .to_size = (uint8_t)rlshm_dtype_size(to->dtype),
                       .from_size = (uint8_t)rlshm_dtype_size(from->dtype)};
    if (!array_is_dense(to) || !array_is_dense(from)) {
        piece.ndim = to->ndim;
        memcpy(piece.shape, to->shape, (size_t)to->ndim * sizeof *to->shape);
        array_strides(to, piece.to_strides);
        array_strides(from, piece.from_strides);
    }
    return piece;
}

static bool is_within(const array_pair *pair, int device) {
    return pair->to.device == device && pair->from.device == device && array_elements(&pair->to) > 0 &&
           array_compare_memory(&pair->to, &pair->from) != 0;
}

/* Copies the pairs whose arrays are both on `device`, and skips the others. */
static rlshm_result convert_within(int device, const array_pair *pairs, size_t count) {
    AUTO_FREE void *list = malloc(count * (device ? sizeof(gpu_piece) : sizeof(array_pair)) + 1);
    if (!list)
        return fail_memory();
    uint32_t chosen = 0, blocks = 0;
    for (const array_pair *pair = pairs; pair < pairs + count; pair++) {
        if (is_within(pair, device) && device == RLSHM_HOST) {
            ((array_pair *)list)[chosen++] = *pair;
        } else if (is_within(pair, device)) {
            ((gpu_piece *)list)[chosen++] = piece_of(pair, blocks);
            blocks += (uint32_t)(round_up(array_bytes(&pair->to), KERNEL_BLOCK_BYTES) / KERNEL_BLOCK_BYTES);
        }
    }
    if (chosen == 0)
        return RLSHM_OK;
    return device ? GPU(convert, device, list, chosen, blocks, gpu_stream(device))
                  : array_copy_all(list, chosen);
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

static rlshm_result transfer_batch_run(transfer_batch *batch, const bool *involved) {
    TRY(convert_all(batch->before, batch->count, involved));
    TRY(await_all(involved));
    for (size_t i = 0; i < batch->count; i++) {
        const rlshm_array *from = &batch->before[i].to, *to = &batch->after[i].from;
        TRY(GPU(copy, to->device, to->data, from->device, from->data, array_bytes(to),
                gpu_stream(to->device ? to->device : from->device)));
    }
    TRY(await_all(involved));
    return convert_all(batch->after, batch->count, involved);
}

/* Copies the pairs that cross between devices. A first pass only plans, to find how much scratch memory each
 * device needs. */
static rlshm_result cross_all(const array_pair *pairs, size_t count, const bool *involved) {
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
        result = batch.count ? transfer_batch_run(&batch, involved) : RLSHM_OK;
    }
    const gpu_plugin *gpu;
    for (int device = RLSHM_CUDA(0); result != RLSHM_OK && device <= RLSHM_MAX_GPUS; device++)
        if (involved[device] && gpu_require(&gpu) == RLSHM_OK)
            gpu->await_stream(device, gpu_stream(device)); /* only the first error is reported */
    return result;
}

rlshm_result transfer_all(const array_pair *pairs, size_t count) {
    bool involved[RLSHM_MAX_GPUS + 1] = {0}, any_gpu = false;
    for (const array_pair *pair = pairs; pair < pairs + count; pair++) {
        involved[pair->to.device] = involved[pair->from.device] = true;
        any_gpu |= pair->to.device || pair->from.device;
    }
    if (!any_gpu)
        return array_copy_all(pairs, count);
    TRY(cross_all(pairs, count, involved));
    return convert_all(pairs, count, involved);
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
