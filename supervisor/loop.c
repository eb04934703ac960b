/* Starting, running and stopping the supervisor. */
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>

#include "supervisor/service_manager.h"
#include "supervisor/state.h"
#include "supervisor/state_dir.h"

static int epoll_fd = -1, finished_tasks[2];
static size_t awaited_tasks;

rlshm_result loop_watch(watch *watch) {
    struct epoll_event interest = {.events = EPOLLIN, .data.ptr = watch};
    return epoll_ctl(epoll_fd, EPOLL_CTL_ADD, watch->fd, &interest) == 0
               ? RLSHM_OK
               : fail_errno("cannot watch a socket");
}

void loop_close(watch *watch) {
    epoll_ctl(epoll_fd, EPOLL_CTL_DEL, watch->fd, NULL);
    close_at(&watch->fd);
}

static void *run_task(void *argument) {
    task *task = argument;
    task->run(task);
    /* The pipe also orders the task's writes before done(). */
    TEMP_FAILURE_RETRY(write(finished_tasks[1], &argument, sizeof argument));
    return NULL;
}

rlshm_result task_start(task *task) {
    bool delays_stop = task->delays_stop;
    TRY(thread_start(run_task, task));
    awaited_tasks += delays_stop;
    return RLSHM_OK;
}

static void finish_task(watch *finished) {
    void *pointer;
    if (read(finished->fd, &pointer, sizeof pointer) != sizeof pointer)
        return;
    awaited_tasks -= ((task *)pointer)->delays_stop;
    ((task *)pointer)->done(pointer);
}

static chore *chores;

static chore **link_to(const chore *wanted) {
    chore **link = &chores;
    while (*link && *link != wanted)
        link = &(*link)->next;
    return link;
}

void chore_start(chore *chore) {
    if (*link_to(chore))
        return;
    chore->next = NULL;
    *link_to(chore) = chore;
}

void chore_stop(chore *chore) {
    if (*link_to(chore))
        *link_to(chore) = chore->next;
}

void chores_resume(void) {
    for (chore *each = chores; each; each = each->next)
        each->is_paused = false;
}

static chore *next_chore(void) {
    chore *found = chores;
    while (found && found->is_paused)
        found = found->next;
    return found;
}

static char *const *own_argv;

static void take_signal(watch *signals) {
    struct signalfd_siginfo signal = {0};
    if (read(signals->fd, &signal, sizeof signal) > 0 && signal.ssi_signo == FD_HOLDER_DIED_SIGNAL) {
        service_manager_replace_fd_holder(own_argv);
        return;
    }
    loop_close(signals);
    peers_stop_listening();
    service_manager_stopping();
    jobs_begin_stopping();
}

/* Takes over from the last supervisor, if there was one. Every hazard table is mapped, and every kind has
 * recovered its shared memory, before the first request is served. */
static rlshm_result recover(void) {
    TRY(catalogue_open());
    memory_recover();
    TRY(clients_recover());
    service_manager_drop_unclaimed();
    state_dir_sweep_jobs(); /* before any journal is begun */
    resources_recover();
    peers_finish_interrupted();
    clients_reap_dead();
    resources_tidy(NULL);
    state_dir_sweep_spill();
    fault_point("supervisor.recovered");
    return RLSHM_OK;
}

rlshm_result supervisor_run(const serve_settings *settings, int signal_fd) {
    int listener_fd = service_manager_claim(LISTENER_NAME);
    if (listener_fd < 0)
        return fail(RLSHM_E_SCHEMA, "the service manager passed no socket named \"" LISTENER_NAME "\"");
    epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    if (epoll_fd < 0 || pipe2(finished_tasks, O_CLOEXEC) < 0)
        return fail_errno("cannot set up the event loop");
    watch signals = {.fd = fcntl(signal_fd, F_DUPFD_CLOEXEC, 0), .ready = take_signal};
    watch finished = {.fd = finished_tasks[0], .ready = finish_task};
    TRY(loop_watch(&signals));
    TRY(loop_watch(&finished));
    if (settings->state_dir) {
        TRY(state_dir_open(settings->state_dir));
        TRY(disk_room_init());
    }
    memory_init(settings);
    jobs_init(settings);
    gpu_helpers_init(settings);
    TRY(recover());
    TRY(peers_listen(listener_fd));
    socket_watch_start(settings);
    service_manager_ready();
    own_argv = settings->argv;
    service_manager_replace_fd_holder(own_argv); /* the fd holder may have died before PR_SET_PDEATHSIG */

    for (rlshm_result result;;) {
        chore *due = next_chore();
        if (due)
            due->step(due);
        int64_t jobs_due_ns = jobs_tick();
        int64_t service_manager_due_ns = service_manager_tick();
        int64_t wakeup_due_ns = clients_tick();
        int64_t socket_due_ns = socket_watch_tick();
        if (!awaited_tasks && jobs_have_stopped(&result))
            return result;
        int64_t due_ns = MIN(MIN(jobs_due_ns, service_manager_due_ns), MIN(wakeup_due_ns, socket_due_ns));
        int64_t wait_ms = (due_ns - clock_ns()) / MILLISECOND_NS + 1;
        int timeout_ms = due_ns == INT64_MAX ? -1 : (int)CLAMP(wait_ms, 0, INT32_MAX);
        /* One event at a time, since handling one may free the watch of another. */
        struct epoll_event event;
        if (epoll_wait(epoll_fd, &event, 1, next_chore() ? 0 : timeout_ms) == 1)
            ((watch *)event.data.ptr)->ready(event.data.ptr);
    }
}
