/* Reading an object from a slab that is on disk. */
#pragma once

#include "store/heap/protocol.h"

rlshm_result spilled_read(const directory *directory, const location *object, char *to);
