/* Collectives between GPUs, over NCCL. NCCL never notices a rank's death, so its calls are polled, and are
 * aborted when the rank group breaks or the time is up. */
#include <dlfcn.h>

#include "base/checksum.h"
#include "collective/group.h"
#include "gpu/streams.h"

/* The time limit of a call that has no timeout. Every rank has entered the call before NCCL starts, so only a
 * fault takes this long. */
#define DEADLINE_S 600
#define SPIN_NS MILLISECOND_NS

typedef struct communicator {
    void *nccl;
    int device;
    uint32_t made_in; /* the process generation, so that a forked child does not abort it */
} communicator;

/* Loads the NCCL plug-in on first use. Returns NULL if it is not available. */
static const nccl_ranks *nccl_plugin(void) {
    static const nccl_ranks *_Atomic loaded;
    static _Atomic bool was_tried;
    if (!was_tried) {
        void *library = dlopen("librlshm_nccl.so", RTLD_NOW | RTLD_LOCAL);
        loaded = library ? dlsym(library, "rlshm_nccl_ranks") : NULL;
        was_tried = true;
    }
    return loaded;
}

uint64_t nccl_fingerprint(const rlshm_array *arrays, size_t count) {
    gpu_identity gpu;
    for (size_t i = 0; i < count; i++)
        if (!arrays[i].device || arrays[i].device != arrays[0].device || !array_is_dense(&arrays[i]) ||
            !nccl_plugin() || !nccl_plugin()->takes(arrays[i].dtype))
            return 0;
    return count && GPU(identify, arrays[0].device, &gpu) == RLSHM_OK
               ? checksum(&gpu.uuid, sizeof gpu.uuid, 0) | 1
               : 0;
}

void nccl_close(rlshm_group *group) {
    AUTO_FREE communicator *own = TAKE(group->nccl);
    if (own && own->nccl && own->made_in == process_generation)
        nccl_plugin()->abort(own->nccl);
}

static rlshm_result nccl_check(const char *error) {
    return error ? fail(RLSHM_E_SYSTEM, "NCCL: %s", error) : RLSHM_OK;
}

static rlshm_result await_nccl(rlshm_group *group, bool with_stream, waiter *wait) {
    int device = group->nccl->device;
    for (int64_t since_ns = clock_ns();;) {
        bool is_done;
        TRY(nccl_check(nccl_plugin()->poll(group->nccl->nccl, &is_done)));
        if (is_done && with_stream)
            TRY(GPU(poll_stream, device, gpu_stream(device), &is_done));
        if (is_done)
            return RLSHM_OK;
        TRY(group_check(group));
        if (clock_ns() - since_ns > SPIN_NS)
            TRY(waiter_pause(wait, 50 * MICROSECOND_NS, "NCCL in group \"%s\"", group->name));
    }
}

/* Keeps NCCL's sockets on the loopback interface. NCCL reads the variable once for the whole process, so it
 * is left alone if the launch has ranks on other machines. */
static void keep_to_loopback(const rlshm_group *group) {
    const char *ranks = getenv("WORLD_SIZE") ? getenv("WORLD_SIZE") : getenv("SLURM_NTASKS");
    if (!ranks || strtol(ranks, NULL, 10) <= group->size)
        setenv("NCCL_SOCKET_IFNAME", "lo", false);
}

typedef struct {
    uint64_t must_connect;
} nccl_state;

/* Makes a communicator. All ranks make a new one if any rank has none or has moved to another GPU. */
static rlshm_result connect_ranks(rlshm_group *group, int device, waiter *wait) {
    group_call call = group_call_of("the start of NCCL");
    bool is_needed = false;
    GROUP_CALL_SET(&call, nccl_state, .must_connect = !group->nccl || group->nccl->device != device);
    TRY(group_meet(group, &call, RLSHM_OK, wait));
    for (int rank = 0; rank < group->size; rank++)
        is_needed |= GROUP_CALL_GET(group, rank, nccl_state).must_connect;
    if (!is_needed)
        return RLSHM_OK;
    nccl_close(group);
    keep_to_loopback(group);
    TRY(group_meet(
        group, &call,
        group->rank == 0 ? nccl_check(nccl_plugin()->make_id(group_buffer(group, 0, 1))) : RLSHM_OK, wait));
    group->nccl = calloc(1, sizeof *group->nccl);
    if (!group->nccl)
        return fail_memory();
    *group->nccl = (communicator){.device = device, .made_in = process_generation};
    TRY(nccl_check(
        nccl_plugin()->connect(group_buffer(group, 0, 0), group->rank, group->size, &group->nccl->nccl)));
    return await_nccl(group, false, wait);
}

static rlshm_result connect_and_run(rlshm_group *group, const rlshm_array *arrays, size_t count, int root,
                                    rlshm_reduction how, waiter *wait) {
    TRY(connect_ranks(group, arrays[0].device, wait));
    fault_point("group.nccl");
    TRY(nccl_check(
        nccl_plugin()->start(group->nccl->nccl, arrays, count, root, how, gpu_stream(arrays[0].device))));
    TRY(await_nccl(group, true, wait));
    return group_step(group, wait); /* so that no rank leaves while another still polls */
}

rlshm_result nccl_run(rlshm_group *group, const rlshm_array *arrays, size_t count, int root,
                      rlshm_reduction how, waiter *wait) {
    waiter limited = waiter_start(wait->timeout_s == RLSHM_FOREVER ? DEADLINE_S : waiter_left_s(wait));
    rlshm_result result = GPU(enter, arrays[0].device);
    if (result != RLSHM_OK)
        return group_give_up(group, result);
    result = connect_and_run(group, arrays, count, root, how, &limited);
    if (result != RLSHM_OK) {
        group_give_up(group, result);
        nccl_close(group);
    }
    GPU(leave);
    return result;
}
