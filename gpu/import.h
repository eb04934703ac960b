/* Mapping another process's GPU memory into this process. */
#pragma once

#include "gpu/gpu.h"

typedef struct gpu_import {
    gpu_handle handle;
    bool writable;
    _Atomic int device;
    char *_Atomic address;   /* NULL until it is mapped */
    struct gpu_import *next; /* in the list of read-only imports */
} gpu_import;

/* Makes an import that is not mapped yet. This does not load CUDA. */
rlshm_result gpu_import_new(const gpu_handle *handle, bool writable, gpu_import **out);
/* Maps the memory. Several threads may call this at once. `fd` is -1 for legacy memory; the caller closes
 * it. */
rlshm_result gpu_import_map(gpu_import *import, int fd);
/* Unmaps and frees an import, after waiting for all work that this process has queued on the device. */
void gpu_import_free(void *import);

/* Whether an address is in a read-only import. A write there would end all use of CUDA in this process. */
bool gpu_is_read_only(const void *address);
