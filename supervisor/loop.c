/* Starting, running and stopping the supervisor. */
#include <fcntl.h>
#include <sys/epoll.h>

#include "supervisor/manager.h"
#include "supervisor/state.h"

static int epoll_fd = -1, finished_tasks[2];
static bool stopping;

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
    return thread_start(run_task, task);
}

static void finish_task(watch *finished) {
    void *pointer;
    if (read(finished->fd, &pointer, sizeof pointer) == sizeof pointer)
        ((task *)pointer)->done(pointer);
}

static void stop(watch *signals) {
    (void)signals;
    stopping = true;
}

/* Every ledger is counted and every announcement is current before the first request is served. */
static rlshm_result recover(void) {
    TRY(catalogue_open());
    memory_recover();
    TRY(clients_recover());
    manager_drop_unclaimed();
    things_recover();
    clients_sweep();
    fault_point("supervisor.recovered");
    return RLSHM_OK;
}

rlshm_result supervisor_run(const serve_settings *settings, int signal_fd) {
    int listener_fd = manager_claim(LISTENER_NAME);
    if (listener_fd < 0)
        return fail(RLSHM_E_SCHEMA, "the service manager passed no socket named \"" LISTENER_NAME "\"");
    epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    if (epoll_fd < 0 || pipe2(finished_tasks, O_CLOEXEC) < 0)
        return fail_errno("cannot set up the event loop");
    watch signals = {signal_fd, stop}, finished = {finished_tasks[0], finish_task};
    TRY(loop_watch(&signals));
    TRY(loop_watch(&finished));
    memory_init(settings);
    TRY(recover());
    TRY(peers_listen(listener_fd));
    manager_ready();

    /* One event at a time, since handling one may free the watch of another. */
    for (struct epoll_event event; !stopping;)
        if (epoll_wait(epoll_fd, &event, 1, -1) == 1)
            ((watch *)event.data.ptr)->ready(event.data.ptr);
    things_mark(SEGMENT_PAUSED);
    return RLSHM_OK;
}
