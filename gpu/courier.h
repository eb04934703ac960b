/* Delivering results to a GPU through two pinned buffers, so that one is filled while the other is copied.
 * A buffer is used again only after the stream has passed its copy. */
#pragma once

#include "gpu/transfer.h"
#include "shm/turn.h"

typedef struct {
    turn turn;
    int device; /* of the memory's context, and of the event */
    void *memory, *event;
    uint64_t bytes;
} tray;

/* It starts zeroed. */
typedef struct {
    tray trays[2];
    _Atomic unsigned next;
} courier;

void courier_deinit(courier *courier);

/* One result on its way. It starts zeroed. */
typedef struct {
    const rlshm_array *on_host; /* the arrays to fill */
    const rlshm_array *outputs;
    size_t count;
    int device;
    tray *tray; /* NULL if the outputs are on the host themselves */
    tray spare; /* for a third thread at once */
} parcel;

rlshm_result parcel_prepare(courier *courier, parcel *parcel);
rlshm_result parcel_queue(parcel *parcel);
void parcel_release(parcel *parcel);

/* The outputs are dense, and on the host or on one GPU. */
static inline rlshm_result parcel_open(courier *courier, const rlshm_array *outputs, size_t count,
                                       parcel *parcel) {
    parcel->on_host = parcel->outputs = outputs;
    parcel->count = count;
    return UNLIKELY(any_on_gpu(outputs, count)) ? parcel_prepare(courier, parcel) : RLSHM_OK;
}

/* Queues the copies on the caller's stream, and does not wait for them. */
static inline rlshm_result parcel_send(parcel *parcel) {
    return UNLIKELY(parcel->tray) ? parcel_queue(parcel) : RLSHM_OK;
}

static inline void parcel_deinit(parcel *parcel) {
    if (UNLIKELY(parcel->tray))
        parcel_release(parcel);
}
