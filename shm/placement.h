/* Choosing the NUMA nodes for a segment's pages. Only the supervisor links this. */
#pragma once

#include "base/base.h"

#define PLACEMENT_TEXT 32

typedef struct {
    int node;        /* bind to this node, or -1 */
    int interleaved; /* spread over this many nodes, or 0 */
} placement;

/* Parses a `numa` option: empty, a node number, "interleave", or a PCI address such as 0000:3b:00.0. */
rlshm_result placement_resolve(const char *text, placement *out);
/* Sets the memory policy of a mapping. Call this before its pages exist. */
rlshm_result placement_apply(const placement *where, void *base, size_t bytes);
/* Returns which small page to create first within the huge page at `offset`, so that successive huge pages
 * are interleaved across nodes. */
size_t placement_seed_page(const placement *where, uint64_t offset);
