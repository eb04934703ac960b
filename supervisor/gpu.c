/* The supervisor never loads CUDA. Two helper processes, started on first use, do that for it. One allocates,
 * and holds the legacy memory. The other copies, and is killed after any failure, which loses nothing. */
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "base/random.h"
#include "ipc/channel.h"
#include "supervisor/gpu_protocol.h"
#include "supervisor/state.h"

/* A hung driver is better met with an error than with a wait that never ends. */
#define DEADLINE_S 120
/* After NCCL has failed, plain copies are used for this long. */
#define NCCL_REST_NS (600 * SECOND_NS)

typedef struct {
    pthread_mutex_t mutex; /* held through a whole disk task */
    int socket;
    _Atomic pid_t pid;
    _Atomic uint64_t life; /* random for each process, and 0 with none */
} helper;

static helper allocator = {PTHREAD_MUTEX_INITIALIZER, -1}, copier = {PTHREAD_MUTEX_INITIALIZER, -1};
static uint64_t budget;
static double nccl_deadline_s;
static _Atomic int64_t nccl_rests_until_ns;

void gpu_helpers_init(const serve_settings *settings) {
    budget = settings->gpu_memory_bytes;
    nccl_deadline_s = MIN(settings->nccl_deadline_s, 1e6);
}

static bool is_running(const helper *helper) {
    siginfo_t ending = {0};
    return helper->life && waitid(P_PID, (id_t)helper->pid, &ending, WEXITED | WNOHANG | WNOWAIT) == 0 &&
           ending.si_pid == 0;
}

static void dismiss(helper *helper) {
    if (!atomic_exchange(&helper->life, 0))
        return;
    kill(helper->pid, SIGKILL);
    waitpid(helper->pid, NULL, 0);
    close_at(&helper->socket);
}

/* It inherits the supervisor's blocked signals, so it is still there for the last checkpoints. */
static rlshm_result engage(helper *helper) {
    int ends[2];
    if (is_running(helper))
        return RLSHM_OK;
    dismiss(helper);
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno("cannot start a GPU helper");
    AUTO_CLOSE int ours = ends[0], theirs = ends[1];
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, theirs, STDIN_FILENO);
    pid_t pid;
    int refused =
        posix_spawn(&pid, "/proc/self/exe", &actions, NULL, (char *[]){"rlshm", "gpu-helper", NULL}, environ);
    posix_spawn_file_actions_destroy(&actions);
    errno = refused;
    if (refused)
        return fail_errno("cannot start a GPU helper");
    helper->socket = take_fd(&ours);
    helper->pid = pid;
    helper->life = random_entropy() | 1;
    return RLSHM_OK;
}

/* Takes over the descriptor of the answer if `answer_fd` is not NULL. */
static rlshm_result command(helper *helper, helper_message *order, int fd, double deadline_s,
                            int *answer_fd) {
    AUTO_CLOSE int received = -1;
    bool sent = channel_send(helper->socket, order, sizeof *order, fd);
    bool late = sent && TEMP_FAILURE_RETRY(poll(&(struct pollfd){helper->socket, POLLIN, 0}, 1,
                                                (int)(deadline_s * 1000))) == 0;
    if (!sent || late || channel_receive(helper->socket, order, sizeof *order, &received) != sizeof *order) {
        dismiss(helper);
        return late ? fail(RLSHM_E_SYSTEM, "the GPU helper did not finish within %g s", deadline_s)
                    : fail(RLSHM_E_SYSTEM, "the GPU helper died");
    }
    if (answer_fd)
        *answer_fd = take_fd(&received);
    return order->result == RLSHM_OK ? RLSHM_OK : fail(order->result, "%s", order->error);
}

rlshm_result gpu_allocate(gpu_memory *memory, uint64_t used) {
    helper_message order = {HELPER_ALLOCATE, .handle = memory->handle, .used_bytes = used,
                            .budget_bytes = budget};
    pthread_mutex_lock(&allocator.mutex);
    rlshm_result result = engage(&allocator);
    if (result == RLSHM_OK)
        result = command(&allocator, &order, -1, DEADLINE_S, &memory->fd);
    order.handle.exporter = allocator.life;
    pthread_mutex_unlock(&allocator.mutex);
    if (result == RLSHM_OK)
        memory->handle = order.handle;
    return result;
}

bool supervisor_gpu_is_lost(const gpu_handle *handle) {
    return handle->is_legacy && (handle->exporter != allocator.life || !is_running(&allocator));
}

void gpu_free(gpu_memory *memory) {
    close_at(&memory->fd);
    if (!memory->handle.exported_at)
        return;
    pthread_mutex_lock(&allocator.mutex);
    if (!supervisor_gpu_is_lost(&memory->handle) &&
        command(&allocator, &(helper_message){HELPER_FREE, .handle = memory->handle}, -1, DEADLINE_S, NULL) !=
            RLSHM_OK)
        log_line("cannot free GPU memory: %s", rlshm_last_error());
    pthread_mutex_unlock(&allocator.mutex);
}

static rlshm_result map_and_command(const gpu_memory *buffers, size_t count, helper_message *order, int fd,
                                    double deadline_s) {
    TRY(engage(&copier));
    for (size_t i = 0; i < count; i++)
        TRY(command(&copier, &(helper_message){HELPER_MAP, .handle = buffers[i].handle}, buffers[i].fd,
                    DEADLINE_S, NULL));
    return command(&copier, order, fd, deadline_s, NULL);
}

static rlshm_result work_on(const gpu_memory *buffers, size_t count, helper_message order, int fd,
                            double deadline_s) {
    pthread_mutex_lock(&copier.mutex);
    rlshm_result result = map_and_command(buffers, count, &order, fd, deadline_s);
    if (result != RLSHM_OK)
        dismiss(&copier);
    pthread_mutex_unlock(&copier.mutex);
    if (result == RLSHM_OK && supervisor_gpu_is_lost(&buffers[0].handle))
        return fail(RLSHM_E_GONE, "legacy GPU memory was lost while it was copied");
    return result;
}

rlshm_result supervisor_gpu_read(const gpu_memory *from, uint64_t offset, uint64_t bytes, void *to) {
    AUTO_CLOSE int fd = memfd_create("rlshm-gpu-window", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, (off_t)bytes) < 0)
        return fail_errno("cannot make a buffer for GPU memory");
    TRY(work_on(from, 1, (helper_message){HELPER_READ, .offset = offset, .bytes = bytes}, fd, DEADLINE_S));
    return pread(fd, to, bytes, 0) == (ssize_t)bytes ? RLSHM_OK : fail_errno("cannot read GPU memory");
}

rlshm_result supervisor_gpu_broadcast(const gpu_memory *buffers, size_t count, uint64_t bytes, bool *killed) {
    *killed = false;
    if (clock_ns() >= nccl_rests_until_ns) {
        if (work_on(buffers, count, (helper_message){HELPER_BROADCAST, .bytes = bytes}, -1,
                    nccl_deadline_s) == RLSHM_OK)
            return RLSHM_OK;
        log_line("NCCL failed, so replicas are copied without it for ten minutes: %s", rlshm_last_error());
        nccl_rests_until_ns = clock_ns() + NCCL_REST_NS;
        *killed = true;
    }
    rlshm_result result =
        work_on(buffers, count, (helper_message){HELPER_COPY, .bytes = bytes}, -1, DEADLINE_S);
    *killed |= result != RLSHM_OK;
    return result;
}
