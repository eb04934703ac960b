/* Another process's GPU memory, mapped in this one. */
#pragma once

#include "gpu/gpu.h"

typedef struct gpu_import {
    gpu_handle handle;
    bool writable;
    _Atomic int device;
    char *_Atomic address;   /* NULL until it is mapped */
    struct gpu_import *next; /* among those that are read-only */
} gpu_import;

/* Does not load CUDA. */
rlshm_result gpu_import_new(const gpu_handle *handle, bool writable, gpu_import **out);
/* Threads may race to do this. `fd` is -1 for legacy memory, and stays the caller's. */
rlshm_result gpu_import_map(gpu_import *import, int fd);
/* First waits for all that this process has queued on the device, on any stream. */
void gpu_import_free(void *import);

/* Whether an address is in a read-only mapping. A write there would end all use of CUDA in this process. */
bool gpu_is_read_only(const void *address);
