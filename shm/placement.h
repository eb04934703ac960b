/* Which NUMA nodes a segment's pages go to. Only the supervisor links this. */
#pragma once

#include "base/base.h"

#define PLACEMENT_TEXT 32

typedef struct {
    int node;        /* bind to this node, or -1 */
    int interleaved; /* spread over this many nodes, or 0 */
} placement;

/* `text` is empty, a node number, "interleave", or a PCI address such as 0000:3b:00.0. */
rlshm_result placement_resolve(const char *text, placement *out);
/* Before the pages exist. */
rlshm_result placement_apply(const placement *where, void *base, size_t bytes);
/* Which small page to create first in the huge page at `offset`, so that huge pages alternate nodes. */
size_t placement_seed_page(const placement *where, uint64_t offset);
