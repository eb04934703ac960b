#include "gpu/courier.h"

#define ALIGNMENT 256

static rlshm_result tray_await(tray *tray) {
    return tray->event ? GPU(await_mark, tray->device, TAKE(tray->event)) : RLSHM_OK;
}

static rlshm_result tray_empty(tray *tray) {
    TRY(tray_await(tray));
    tray->bytes = 0;
    return tray->memory ? GPU(release_pinned, tray->device, TAKE(tray->memory)) : RLSHM_OK;
}

void courier_deinit(courier *courier) {
    for (size_t i = 0; i < COUNT_OF(courier->trays); i++)
        tray_empty(&courier->trays[i]);
}

rlshm_result parcel_prepare(courier *courier, parcel *parcel) {
    uint64_t list_bytes = round_up(parcel->count * sizeof(rlshm_array), ALIGNMENT), bytes = list_bytes;
    for (const rlshm_array *output = parcel->outputs; output < parcel->outputs + parcel->count; output++) {
        TRY(array_check(output));
        if (output->device && parcel->device && output->device != parcel->device)
            return fail(RLSHM_E_SCHEMA, "the outputs are on more than one GPU");
        parcel->device = MAX(parcel->device, output->device);
        bytes += output->device ? round_up(array_bytes(output), ALIGNMENT) : 0;
    }
    /* A tray is held while its user waits for rows, so nobody waits for a tray. */
    tray *tray = &courier->trays[courier->next++ % COUNT_OF(courier->trays)];
    tray = parcel->tray = turn_try(&tray->turn) ? tray : &parcel->spare;
    TRY(tray->bytes < bytes || tray->device != parcel->device ? tray_empty(tray) : tray_await(tray));
    if (!tray->memory) {
        TRY(GPU(allocate_pinned, parcel->device, bytes, &tray->memory));
        tray->device = parcel->device;
        tray->bytes = bytes;
    }
    rlshm_array *on_host = tray->memory;
    char *next = (char *)tray->memory + list_bytes;
    for (size_t i = 0; i < parcel->count; i++) {
        on_host[i] = parcel->outputs[i];
        if (on_host[i].device) {
            on_host[i].data = next;
            on_host[i].device = RLSHM_HOST;
            next += round_up(array_bytes(&on_host[i]), ALIGNMENT);
        }
    }
    parcel->on_host = on_host;
    return RLSHM_OK;
}

rlshm_result parcel_queue(parcel *parcel) {
    void *stream = gpu_stream(parcel->device);
    for (size_t i = 0; i < parcel->count; i++) {
        const rlshm_array *output = &parcel->outputs[i];
        if (output->device && array_bytes(output) > 0)
            TRY(GPU(copy, output->device, output->data, RLSHM_HOST, parcel->on_host[i].data,
                    array_bytes(output), stream));
    }
    return GPU(mark, parcel->device, stream, &parcel->tray->event);
}

void parcel_release(parcel *parcel) {
    if (parcel->tray == &parcel->spare)
        tray_empty(&parcel->spare);
    else
        turn_give(&parcel->tray->turn);
}
