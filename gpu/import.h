/* What a process's GPUs hold of one mapped segment: the GPU memory that belongs to the segment, or else the
 * segment's own registration. The import ends with its mapping, as a leftover that keeps the segment mapped,
 * since the mapping's presence lock stands for both. */
#pragma once

#include "gpu/leftovers.h"
#include "gpu/registration.h"

typedef struct gpu_import {
    leftover leftover;
    mapping *segment;
    gpu_handle handle;                           /* of no bytes if the segment has no GPU memory */
    char *_Atomic addresses[RLSHM_MAX_GPUS + 1]; /* for each GPU; NULL until the memory is mapped for it */
    _Atomic int home;                            /* the GPU that the memory is on, once that is looked up */
    _Atomic uint64_t not_peers;                  /* the GPUs that cannot map the memory */
    registration *_Atomic registration;
    _Atomic int registered_on;
    struct gpu_import *next; /* in the list of read-only imports */
} gpu_import;

/* Gives a mapping its import, with nothing mapped yet. `handle` may be NULL. This does not load CUDA. */
rlshm_result gpu_import_add(mapping *segment, const gpu_handle *handle);

/* Maps the memory for a GPU: its own, or a peer. Several threads may call this at once. `fd` is -1 for legacy
 * memory; the caller closes it. */
rlshm_result gpu_import_map(gpu_import *import, int device, int fd);
/* Registers the segment itself, once. */
rlshm_result gpu_import_register(gpu_import *import, int device);

/* Whether an array is in a read-only import or range. A write there would end all use of CUDA in this
 * process. */
bool gpu_is_read_only(const rlshm_array *array);
