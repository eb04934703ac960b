/* GPU memory. The supervisor never loads CUDA: two helper processes, started on first use, do that for it.
 * The allocator allocates, and holds the legacy IPC memory. The copier copies, and is killed after any
 * failure, which loses nothing. */
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "base/random.h"
#include "ipc/channel.h"
#include "supervisor/gpu_protocol.h"
#include "supervisor/state.h"

/* A hung driver gives an error after this long. */
#define DEADLINE_S 120
/* After NCCL has failed, plain copies are used for this long. */
#define NCCL_BACKOFF_NS (600 * SECOND_NS)

typedef struct {
    pthread_mutex_t mutex; /* held through a whole series of commands */
    int socket;
    _Atomic pid_t pid;
    _Atomic uint64_t instance_id; /* random for each helper process; 0 while there is none */
} helper;

static helper allocator = {.mutex = PTHREAD_MUTEX_INITIALIZER, .socket = -1};
static helper copier = {.mutex = PTHREAD_MUTEX_INITIALIZER, .socket = -1};
static uint64_t budget;
static double nccl_deadline_s;
static _Atomic int64_t nccl_retry_at_ns;

void gpu_helpers_init(const serve_settings *settings) {
    budget = settings->gpu_memory_bytes;
    nccl_deadline_s = MIN(settings->nccl_deadline_s, 1e6);
}

static bool is_running(const helper *helper) {
    siginfo_t exit_info = {0};
    return helper->instance_id &&
           waitid(P_PID, (id_t)helper->pid, &exit_info, WEXITED | WNOHANG | WNOWAIT) == 0 &&
           exit_info.si_pid == 0;
}

static void stop_helper(helper *helper) {
    if (!atomic_exchange(&helper->instance_id, 0))
        return;
    kill(helper->pid, SIGKILL);
    waitpid(helper->pid, NULL, 0);
    close_at(&helper->socket);
}

/* A helper inherits the supervisor's blocked signals, so it is still there for the last checkpoints. */
static rlshm_result ensure_running(helper *helper) {
    int ends[2];
    if (is_running(helper))
        return RLSHM_OK;
    stop_helper(helper);
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno("cannot start a GPU helper");
    AUTO_CLOSE int ours = ends[0], theirs = ends[1];
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, theirs, STDIN_FILENO);
    pid_t pid;
    int spawn_error =
        posix_spawn(&pid, "/proc/self/exe", &actions, NULL, (char *[]){"rlshm", "gpu-helper", NULL}, environ);
    posix_spawn_file_actions_destroy(&actions);
    errno = spawn_error;
    if (spawn_error)
        return fail_errno("cannot start a GPU helper");
    helper->socket = take_fd(&ours);
    helper->pid = pid;
    helper->instance_id = random_entropy() | 1;
    return RLSHM_OK;
}

/* Sends a command, and overwrites it with the answer. `answer_fd`, unless NULL, gets the answer's
 * descriptor. */
static rlshm_result helper_call(helper *helper, helper_message *command, int fd, double deadline_s,
                                int *answer_fd) {
    AUTO_CLOSE int received = -1;
    bool sent = channel_send(helper->socket, command, sizeof *command, fd);
    bool late = sent && TEMP_FAILURE_RETRY(poll(&(struct pollfd){helper->socket, POLLIN, 0}, 1,
                                                (int)(deadline_s * 1000))) == 0;
    if (!sent || late ||
        channel_receive(helper->socket, command, sizeof *command, &received) != sizeof *command) {
        stop_helper(helper);
        return late ? fail(RLSHM_E_SYSTEM, "the GPU helper did not finish within %g s", deadline_s)
                    : fail(RLSHM_E_SYSTEM, "the GPU helper died");
    }
    if (answer_fd)
        *answer_fd = take_fd(&received);
    return command->result == RLSHM_OK ? RLSHM_OK : fail(command->result, "%s", command->error);
}

rlshm_result gpu_allocate(gpu_memory *memory, uint64_t used) {
    helper_message command = {HELPER_ALLOCATE, .handle = memory->handle, .used_bytes = used,
                              .budget_bytes = budget};
    pthread_mutex_lock(&allocator.mutex);
    rlshm_result result = ensure_running(&allocator);
    if (result == RLSHM_OK)
        result = helper_call(&allocator, &command, -1, DEADLINE_S, &memory->fd);
    command.handle.exporter = allocator.instance_id;
    pthread_mutex_unlock(&allocator.mutex);
    if (result == RLSHM_OK)
        memory->handle = command.handle;
    return result;
}

bool supervisor_gpu_is_lost(const gpu_handle *handle) {
    return handle->is_legacy && (handle->exporter != allocator.instance_id || !is_running(&allocator));
}

void gpu_free(gpu_memory *memory) {
    close_at(&memory->fd);
    if (!memory->handle.exported_at)
        return;
    pthread_mutex_lock(&allocator.mutex);
    if (!supervisor_gpu_is_lost(&memory->handle) &&
        helper_call(&allocator, &(helper_message){HELPER_FREE, .handle = memory->handle}, -1, DEADLINE_S,
                    NULL) != RLSHM_OK)
        log_line("cannot free GPU memory: %s", rlshm_last_error());
    pthread_mutex_unlock(&allocator.mutex);
}

static rlshm_result map_and_call(const gpu_memory *buffers, size_t count, helper_message *command, int fd,
                                 double deadline_s) {
    TRY(ensure_running(&copier));
    for (size_t i = 0; i < count; i++)
        TRY(helper_call(&copier, &(helper_message){HELPER_MAP, .handle = buffers[i].handle}, buffers[i].fd,
                        DEADLINE_S, NULL));
    return helper_call(&copier, command, fd, deadline_s, NULL);
}

static rlshm_result call_copier(const gpu_memory *buffers, size_t count, helper_message command, int fd,
                                double deadline_s) {
    pthread_mutex_lock(&copier.mutex);
    rlshm_result result = map_and_call(buffers, count, &command, fd, deadline_s);
    if (result != RLSHM_OK)
        stop_helper(&copier);
    pthread_mutex_unlock(&copier.mutex);
    if (result == RLSHM_OK && supervisor_gpu_is_lost(&buffers[0].handle))
        return fail(RLSHM_E_GONE, "legacy GPU memory was lost while it was copied");
    return result;
}

rlshm_result supervisor_gpu_read(const gpu_memory *from, uint64_t offset, uint64_t bytes, void *to) {
    AUTO_CLOSE int fd = memfd_create("rlshm-gpu-window", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, (off_t)bytes) < 0)
        return fail_errno("cannot make a buffer for GPU memory");
    TRY(call_copier(from, 1, (helper_message){HELPER_READ, .offset = offset, .bytes = bytes}, fd,
                    DEADLINE_S));
    return pread(fd, to, bytes, 0) == (ssize_t)bytes ? RLSHM_OK : fail_errno("cannot read GPU memory");
}

rlshm_result supervisor_gpu_broadcast(const gpu_memory *buffers, size_t count, uint64_t bytes, bool *killed) {
    *killed = false;
    if (clock_ns() >= nccl_retry_at_ns) {
        if (call_copier(buffers, count, (helper_message){HELPER_BROADCAST, .bytes = bytes}, -1,
                        nccl_deadline_s) == RLSHM_OK)
            return RLSHM_OK;
        log_line("NCCL failed, so replicas are copied without it for ten minutes: %s", rlshm_last_error());
        nccl_retry_at_ns = clock_ns() + NCCL_BACKOFF_NS;
        *killed = true;
    }
    rlshm_result result =
        call_copier(buffers, count, (helper_message){HELPER_COPY, .bytes = bytes}, -1, DEADLINE_S);
    *killed |= result != RLSHM_OK;
    return result;
}
