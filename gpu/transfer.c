#include "gpu/transfer.h"

rlshm_result scratch_new(const rlshm_array *like, rlshm_dtype dtype, int device, rlshm_array *out) {
    *out = (rlshm_array){NULL, dtype, like->ndim, like->shape, NULL, device};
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
        gpu->release(scratch->device, scratch->data); /* fails only in a dead context, which has freed it */
    scratch->data = NULL;
}

static gpu_piece piece_of(const array_pair *pair, uint32_t first_block) {
    const rlshm_array *to = &pair->to, *from = &pair->from;
    gpu_piece piece = {to->data,
                       from->data,
                       array_elements(to),
                       first_block,
                       to->dtype,
                       from->dtype,
                       (uint8_t)rlshm_dtype_size(to->dtype),
                       (uint8_t)rlshm_dtype_size(from->dtype)};
    if (!array_is_dense(to) || !array_is_dense(from)) {
        piece.ndim = to->ndim;
        memcpy(piece.shape, to->shape, (size_t)to->ndim * sizeof *to->shape);
        array_strides(to, piece.to_strides);
        array_strides(from, piece.from_strides);
    }
    return piece;
}

static bool is_within(const array_pair *pair, int device) {
    return pair->to.device == device && pair->from.device == device && array_elements(&pair->to) > 0;
}

/* Those of the pairs that have both arrays in this place. */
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

/* Only dense arrays of one type cross, so each side converts where it must. */
static rlshm_result cross(const array_pair *pair) {
    AUTO(scratch_free) rlshm_array leaving = {0}, arriving = {0};
    rlshm_array to = pair->to, from = pair->from;
    if (!array_is_dense(&from) || from.dtype != to.dtype) {
        TRY(scratch_new(&from, to.dtype, from.device, &leaving));
        TRY(convert_within(from.device, &(array_pair){leaving, from}, 1));
        from = leaving;
    }
    if (!array_is_dense(&to)) {
        TRY(scratch_new(&to, to.dtype, to.device, &arriving));
        to = arriving;
    }
    int driver = to.device ? to.device : from.device;
    if (to.device && from.device)
        TRY(GPU(await_stream, from.device, gpu_stream(from.device)));
    TRY(GPU(copy, to.device, to.data, from.device, from.data, array_bytes(&to), gpu_stream(driver)));
    if (leaving.data || arriving.data)
        TRY(GPU(await_stream, driver, gpu_stream(driver)));
    return arriving.data ? convert_within(to.device, &(array_pair){pair->to, arriving}, 1) : RLSHM_OK;
}

static rlshm_result queue_all(const array_pair *pairs, size_t count, const bool *involved) {
    for (const array_pair *pair = pairs; pair < pairs + count; pair++)
        if (pair->to.device != pair->from.device && array_elements(&pair->to) > 0)
            TRY(cross(pair));
    for (int device = RLSHM_HOST; device <= RLSHM_MAX_GPUS; device++)
        if (involved[device])
            TRY(convert_within(device, pairs, count));
    return RLSHM_OK;
}

rlshm_result transfer_all(const array_pair *pairs, size_t count) {
    bool involved[RLSHM_MAX_GPUS + 1] = {0}, any_gpu = false;
    for (const array_pair *pair = pairs; pair < pairs + count; pair++) {
        involved[pair->to.device] = involved[pair->from.device] = true;
        any_gpu |= pair->to.device || pair->from.device;
    }
    if (!any_gpu)
        return array_copy_all(pairs, count);
    const gpu_plugin *gpu;
    TRY(gpu_require(&gpu));
    rlshm_result result = queue_all(pairs, count, involved);
    for (int device = RLSHM_CUDA(0); device <= RLSHM_MAX_GPUS; device++) {
        rlshm_result awaited = involved[device] ? gpu->await_stream(device, gpu_stream(device)) : RLSHM_OK;
        if (result == RLSHM_OK && awaited != RLSHM_OK)
            result = fail(awaited, "%s", gpu->error());
    }
    return result;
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
            fetched[i] = (rlshm_array){next, arrays[i].dtype, arrays[i].ndim, arrays[i].shape};
            pairs[moving++] = (array_pair){fetched[i], arrays[i]};
            next += round_up(array_bytes(&arrays[i]), 8);
        }
    }
    TRY(transfer_all(pairs, moving));
    *out = TAKE(fetched);
    return RLSHM_OK;
}
