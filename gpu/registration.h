/* Registering shared memory with CUDA, so that a GPU copies it at the speed of the link.
 *
 * Registering pins the pages, and they stay pinned even if the mapping is invalidated. A copy must lie within
 * one registration, so a mapping is registered whole. A copy-on-write mapping must not be registered, since
 * that would copy it. */
#pragma once

#include "gpu/gpu.h"
#include "shm/mapping.h"

typedef struct registration registration;

/* Registers a mapping, or shares its registration, which must then allow as much as `writable` asks. If the
 * driver refuses, as it does for a file on disk, this still succeeds and copies are only slower. */
rlshm_result registration_acquire(int device, const mapping *mapping, bool writable, registration **out);
/* Accepts NULL. The caller's copies must have finished, and the mapping must still exist. */
void registration_release(registration *registration);

/* Finds the registered memory around an address, if kernels can use that memory as it is. */
bool registration_find(const void *address, const char **start, uint64_t *bytes);
