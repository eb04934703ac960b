/* The supervisor's half of systemd's protocols for socket activation, readiness, the watchdog and the fd
 * store. "Service manager" here means systemd, or the fd holder, which speaks the same protocols.
 *
 * The fd holder may be stopped by a signal, so the supervisor never waits for it. Their channel is a chain of
 * socket pairs: when one pair is half full, its last message hands over the next. Every stored fd then waits
 * in the kernel, where the fd holder finds it whatever becomes of the supervisor.
 */
#pragma once

#include <signal.h>

#include "base/base.h"

#define MAX_STORED_FDS 8192
#define FD_NAME_BYTES 12
#define LISTENER_NAME "listener"
#define FD_HOLDER_NAME "keeper" /* the name under which the supervisor gets its channel to the fd holder */
#define NEXT_CHANNEL "NEXT=1"
#define FIRST_PASSED_FD 3
/* The signal that the supervisor gets when its fd holder dies. */
#define FD_HOLDER_DIED_SIGNAL SIGUSR1
/* The environment variable that hands the stored fds over when a supervisor becomes the fd holder. Its value
 * is "name=fd:name=fd". */
#define STORED_FDS_VARIABLE "RLSHM_KEPT"

typedef struct {
    char name[FD_NAME_BYTES];
    int fd;
} stored_fd;

/* True if a service manager started this process and handed it a socket. */
bool service_manager_present(void);
/* Reads the names of the passed descriptors, and the other settings, from the environment. */
void service_manager_inherit(void);

/* Returns the passed descriptor of that name, which the caller now owns, or -1. */
int service_manager_claim(const char *name);
/* Closes the passed descriptors that nobody claimed, and removes them from the store. */
void service_manager_drop_unclaimed(void);

/* Stores an fd, so that it outlives this process. Fails if the store is full, since the service manager would
 * silently drop the fd. */
rlshm_result service_manager_store_fd(const char *name, int fd);
/* The same, but leaves part of the store free, so that a client can still attach and remove something. */
rlshm_result service_manager_store_data_fd(const char *name, int fd);
void service_manager_remove_fd(const char *name);

/* Gives the service manager another listening socket in place of the one that it passed. */
rlshm_result service_manager_replace_listener(int fd);

/* The fd holder's pid, or 0 under systemd. */
pid_t service_manager_fd_holder_pid(void);
/* If the fd holder has died, this process executes `argv` and becomes the fd holder, with all the stored
 * fds. */
void service_manager_replace_fd_holder(char *const *argv);

long service_manager_stored_count(void);
long service_manager_capacity(void);

void service_manager_ready(void);
void service_manager_stopping(void);
/* Feeds the watchdog, and while stopping asks for more time. Returns when to call it again, or INT64_MAX. */
int64_t service_manager_tick(void);
