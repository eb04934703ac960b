/* Reading an object from a slab that is on disk. */
#pragma once

#include "store/slabs.h"

rlshm_result spilled_read(const directory *directory, const location *object, char *to);
