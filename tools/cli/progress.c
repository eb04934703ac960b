#include "tools/cli/progress.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "tools/cli/status.h"

#define BAR "##############################"
#define POLL_US 100000

static bool shown;
static struct {
    const char *socket, *job;
    pthread_t thread;
    atomic_bool running;
} follower;

void progress_show(const char *what, uint64_t done_bytes, uint64_t total_bytes) {
    if (!isatty(STDERR_FILENO) || total_bytes == 0)
        return;
    int width = (int)strlen(BAR), filled = (int)((double)done_bytes / (double)total_bytes * width);
    fprintf(stderr, "\r%s [%-*.*s] %s of %s\033[K", what, width, filled, BAR, AS_SIZE(done_bytes),
            AS_SIZE(total_bytes));
    shown = true;
}

void progress_clear(void) {
    if (shown)
        fputs("\r\033[K", stderr);
    shown = false;
}

static void *follow(void *unused) {
    for (; follower.running; usleep(POLL_US)) {
        json_auto_t *status = NULL;
        fetch_status(follower.socket, 1, &status);
        const json_t *activity = json_object_get(job_in(status, follower.job), "activity");
        progress_show(json_text(activity, "what"), (uint64_t)json_number(activity, "done_bytes"),
                      (uint64_t)json_number(activity, "total_bytes"));
    }
    return unused;
}

void progress_follow(const char *socket, const char *job) {
    follower.socket = socket;
    follower.job = job;
    follower.running = isatty(STDERR_FILENO);
    if (follower.running && pthread_create(&follower.thread, NULL, follow, NULL) != 0)
        follower.running = false;
}

void progress_unfollow(void) {
    if (atomic_exchange(&follower.running, false))
        pthread_join(follower.thread, NULL);
    progress_clear();
}
