/* How much memory this process can allocate before the OOM killer acts. Only the supervisor links this. */
#pragma once

#include "base/base.h"

/* The size of the machine's memory, or the tightest cgroup limit on this process if that is less. */
uint64_t headroom_total(void);
/* The bytes that are free or reclaimable under all of those limits, less a safety margin. */
uint64_t headroom_free(void);
/* The bytes that are free or reclaimable on one NUMA node, less the margin. Cgroups are not considered. */
uint64_t headroom_free_on(int node);
