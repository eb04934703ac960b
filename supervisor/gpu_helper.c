/* A GPU helper process. It runs the commands of gpu_protocol.h, and ends with the supervisor. */
#include <dlfcn.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include "base/text.h"
#include "gpu/gpu.h"
#include "ipc/channel.h"
#include "supervisor/gpu_protocol.h"
#include "supervisor/serve.h"

static struct {
    int count, devices[RLSHM_MAX_GPUS];
    gpu_handle handles[RLSHM_MAX_GPUS];
    void *addresses[RLSHM_MAX_GPUS];
} mapped;

static rlshm_result find(const gpu_uuid *uuid, int *device) {
    rlshm_result result = GPU(find, uuid, device);
    if (result != RLSHM_E_NOT_FOUND)
        return result;
    return fail(
        result,
        "the supervisor cannot see %s: start it in the job step or container that has this GPU or, under "
        "MIG, with CUDA_VISIBLE_DEVICES naming this instance",
        GPU_UUID_TEXT(uuid));
}

static rlshm_result allocate(helper_message *command, int *fd) {
    int device;
    gpu_identity gpu;
    TRY(find(&command->handle.uuid, &device));
    TRY(GPU(identify, device, &gpu));
    uint64_t budget = command->budget_bytes ? command->budget_bytes : gpu.total_bytes / 5 * 4,
             used = MIN(command->used_bytes, budget);
    uint64_t needed = round_up(command->handle.bytes, HUGE_PAGE);
    if (needed > budget - used)
        return fail(RLSHM_E_NO_SPACE, "needs %s on %s and %s of the supervisor's %s there is free",
                    SIZE_TEXT(needed), GPU_UUID_TEXT(&gpu.uuid), SIZE_TEXT(budget - used), SIZE_TEXT(budget));
    command->handle.is_legacy |= !gpu.shares_by_fd;
    rlshm_result result = GPU(share, device, &command->handle, fd);
    return result == RLSHM_OK
               ? RLSHM_OK
               : fail_within(result, "needs %s on %s", SIZE_TEXT(needed), GPU_UUID_TEXT(&gpu.uuid));
}

static rlshm_result release(const gpu_handle *handle) {
    int device;
    TRY(find(&handle->uuid, &device));
    return GPU(release, device, (void *)(uintptr_t)handle->exported_at); // NOLINT(performance-no-int-to-ptr)
}

/* The mapping is writable, since NCCL's root writes its own buffer. */
static rlshm_result map(const gpu_handle *handle, int fd) {
    int at = mapped.count;
    if (at == RLSHM_MAX_GPUS)
        return fail(RLSHM_E_NO_SPACE, "there are too many buffers");
    TRY(find(&handle->uuid, &mapped.devices[at]));
    TRY(GPU(map, mapped.devices[at], handle, fd, true, &mapped.addresses[at]));
    mapped.handles[mapped.count++] = *handle;
    return RLSHM_OK;
}

static rlshm_result finish_and_unmap(void) {
    for (int i = 0; i < mapped.count; i++)
        TRY(GPU(await_device, mapped.devices[i]));
    for (; mapped.count > 0; mapped.count--)
        TRY(GPU(unmap, mapped.devices[mapped.count - 1], &mapped.handles[mapped.count - 1],
                mapped.addresses[mapped.count - 1]));
    return RLSHM_OK;
}

static rlshm_result read_out(const helper_message *command, int fd) {
    void *to = mmap(NULL, command->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (to == MAP_FAILED)
        return fail_errno("cannot map a buffer");
    TRY(GPU(copy, RLSHM_HOST, to, mapped.devices[0], (char *)mapped.addresses[0] + command->offset,
            command->bytes, NULL));
    TRY(finish_and_unmap());
    munmap(to, command->bytes);
    return RLSHM_OK;
}

static rlshm_result broadcast(uint64_t bytes) {
    static nccl_broadcast *nccl;
    if (!nccl) {
        void *library = dlopen("librlshm_nccl.so", RTLD_NOW);
        nccl = library ? (nccl_broadcast *)dlsym(library, "rlshm_nccl_broadcast") : NULL;
    }
    if (!nccl)
        return fail(RLSHM_E_NOT_FOUND, "%s", dlerror());
    const char *error = nccl(mapped.devices, mapped.addresses, mapped.count, bytes);
    return error ? fail(RLSHM_E_SYSTEM, "%s", error) : finish_and_unmap();
}

/* Between GPUs that are not peers, access is refused, and the copy goes through the host. */
static rlshm_result copy(uint64_t bytes) {
    for (int i = 1; i < mapped.count && !mapped.handles[0].is_legacy; i++) {
        GPU(allow_access, mapped.devices[i], mapped.addresses[0], mapped.handles[0].bytes, false);
        GPU(allow_access, mapped.devices[0], mapped.addresses[i], mapped.handles[i].bytes, true);
    }
    for (int i = 1; i < mapped.count; i++)
        TRY(GPU(copy, mapped.devices[i], mapped.addresses[i], mapped.devices[0], mapped.addresses[0], bytes,
                NULL));
    return finish_and_unmap();
}

static rlshm_result run_command(helper_message *command, int fd, int *answer_fd) {
    switch (command->op) {
    case HELPER_ALLOCATE:
        return allocate(command, answer_fd);
    case HELPER_FREE:
        return release(&command->handle);
    case HELPER_MAP:
        return map(&command->handle, fd);
    case HELPER_READ:
        return read_out(command, fd);
    case HELPER_BROADCAST:
        return broadcast(command->bytes);
    default:
        return copy(command->bytes);
    }
}

/* Runs on a thread of its own, because the main thread may be stuck in NCCL. */
static void *end_with_supervisor(void *unused) {
    TEMP_FAILURE_RETRY(poll(&(struct pollfd){STDIN_FILENO, POLLRDHUP, 0}, 1, -1));
    _exit(0);
    return unused;
}

rlshm_result gpu_helper_run(void) {
    if (channel_peer(STDIN_FILENO).pid != getppid())
        return fail(RLSHM_E_SCHEMA, "gpu-helper is for the supervisor to start");
    prctl(PR_SET_NAME, "rlshm-gpu");
    /* Clients name GPUs by UUID, and may see GPUs that the supervisor's starter does not. But a process can
     * use only one MIG instance, which this variable chooses. */
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && strncmp(visible, "MIG-", strlen("MIG-")) != 0)
        unsetenv("CUDA_VISIBLE_DEVICES");
    setenv("NCCL_RAS_ENABLE", "0", 1); /* with the next two: NCCL opens ports only on loopback */
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    TRY(thread_start(end_with_supervisor, NULL));
    for (helper_message command;;) {
        AUTO_CLOSE int fd = -1, answer_fd = -1;
        TEMP_FAILURE_RETRY(poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, -1));
        if (channel_receive(STDIN_FILENO, &command, sizeof command, &fd) != sizeof command)
            return RLSHM_OK;
        command.result = run_command(&command, fd, &answer_fd);
        snprintf(command.error, sizeof command.error, "%s", rlshm_last_error());
        channel_send(STDIN_FILENO, &command, sizeof command, answer_fd);
    }
}
