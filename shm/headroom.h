/* How much memory this process can take before the OOM killer comes. Only the supervisor links this. */
#pragma once

#include "base/base.h"

/* The machine's memory, or the tightest cgroup limit above this process. */
uint64_t headroom_total(void);
/* What is free or can be reclaimed under all of those limits, less a margin. */
uint64_t headroom_free(void);
uint64_t headroom_free_on(int node);
