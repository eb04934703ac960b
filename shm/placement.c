#include "shm/placement.h"

#include <hwloc.h>
#include <numa.h>
#include <numaif.h>

#include "base/error.h"

static void topology_destroy_at(hwloc_topology_t *topology) {
    if (*topology)
        hwloc_topology_destroy(*topology);
}

static rlshm_result topology_load(bool with_devices, hwloc_topology_t *topology) {
    if (hwloc_topology_init(topology) < 0)
        return fail_errno("cannot read the machine's topology");
    /* List PCI devices only. To list other devices, hwloc would load GPU drivers and contact displays. */
    if (with_devices)
        hwloc_topology_set_type_filter(*topology, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_ALL);
    return hwloc_topology_load(*topology) < 0 ? fail_errno("cannot read the machine's topology") : RLSHM_OK;
}

rlshm_result placement_resolve(const char *text, placement *out) {
    *out = (placement){.node = -1};
    if (!*text)
        return RLSHM_OK;
    bool is_device = strchr(text, ':') != NULL;
    AUTO(topology_destroy_at) hwloc_topology_t topology = NULL;
    TRY(topology_load(is_device, &topology));
    hwloc_const_nodeset_t nodes = hwloc_topology_get_allowed_nodeset(topology);

    if (strcmp(text, "interleave") == 0) {
        out->interleaved = hwloc_bitmap_weight(nodes);
        return RLSHM_OK;
    }
    if (is_device) {
        hwloc_obj_t device = hwloc_get_pcidev_by_busidstring(topology, text);
        if (!device)
            return fail(RLSHM_E_SCHEMA, "numa=\"%s\" is not the address of a PCI device here", text);
        out->node = hwloc_bitmap_first(hwloc_get_non_io_ancestor_obj(topology, device)->nodeset);
        return RLSHM_OK;
    }
    char *end;
    unsigned long node = strtoul(text, &end, 10);
    if (*end || node > INT16_MAX || !hwloc_bitmap_isset(nodes, (unsigned)node)) {
        char list[128];
        hwloc_bitmap_list_snprintf(list, sizeof list, nodes);
        return fail(RLSHM_E_SCHEMA, "numa=\"%s\" is not a node (%s), \"interleave\" or a PCI address", text,
                    list);
    }
    out->node = (int)node;
    return RLSHM_OK;
}

rlshm_result placement_apply(const placement *where, void *base, size_t bytes) {
    /* With one node there is nothing to choose, and containers often forbid mbind(). */
    if ((where->node < 0 && where->interleaved == 0) || numa_max_node() == 0)
        return RLSHM_OK;
    struct bitmask *nodes = where->interleaved ? numa_get_mems_allowed() : numa_allocate_nodemask();
    if (!where->interleaved)
        numa_bitmask_setbit(nodes, (unsigned)where->node);
    long bound = mbind(base, bytes, where->interleaved ? MPOL_INTERLEAVE : MPOL_BIND, nodes->maskp,
                       nodes->size + 1, 0);
    rlshm_result result = bound < 0 ? fail_errno("cannot be placed on its NUMA nodes") : RLSHM_OK;
    numa_bitmask_free(nodes);
    return result;
}

/* The kernel interleaves by a page's index modulo the number of nodes. */
size_t placement_seed_page(const placement *where, uint64_t offset) {
    uint64_t nodes = (uint64_t)MAX(where->interleaved, 1);
    uint64_t wanted = offset / HUGE_PAGE % nodes, first = offset / (uint64_t)getpagesize() % nodes;
    return (wanted + nodes - first) % nodes;
}
