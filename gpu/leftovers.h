/* Leftovers: what closed objects still hold on a GPU.
 *
 * Kernels on any stream may still use such memory, so it can be released only after a wait for the whole GPU.
 * That wait ruins the capture of a CUDA graph, whichever thread is capturing, and no call can tell whether
 * one is. An object may be closed at any moment by a garbage collector. So closing only adds a leftover to a
 * list, and a later call that the program makes on purpose releases the list. */
#pragma once

#include "gpu/streams.h"

typedef struct leftover {
    int device;
    void (*release)(struct leftover *leftover);
    struct leftover *next;
} leftover;

/* Has `release` called once the GPU has finished what is queued now. It may add more leftovers. */
void leftover_add(leftover *leftover, int device, void (*release)(struct leftover *leftover));

/* Releases the leftovers of each GPU on which the caller is not capturing. Call it with no lock held. */
rlshm_result leftovers_release(waiter *wait);
/* The same for a caller that is cleaning up: it has no timeout, and leaves the thread's error alone. */
void leftovers_release_quietly(void);
