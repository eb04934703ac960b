/* The supervisor's half of systemd's protocols for socket activation, readiness, the watchdog and the
 * descriptor store. The fd holder speaks the other half.
 *
 * The fd holder may be stopped, so the supervisor never waits for it. Their channel is a chain of socket
 * pairs: when one is nearly full, its last message hands over the next. Every stored fd then waits in the
 * kernel, where the fd holder finds it whatever becomes of the supervisor. */
#pragma once

#include <signal.h>

#include "base/base.h"

#define MAX_STORED_FDS 8192
#define FD_NAME_BYTES 12
#define LISTENER_NAME "listener"
#define FD_HOLDER_NAME "keeper"
#define NEXT_CHANNEL "NEXT=1"
#define FIRST_PASSED_FD 3
/* What the supervisor gets when its fd holder dies. */
#define FD_HOLDER_DIED_SIGNAL SIGUSR1
/* In a supervisor that has become the fd holder: its descriptors, as "name=fd:name=fd". */
#define KEPT_VARIABLE "RLSHM_KEPT"

typedef struct {
    char name[FD_NAME_BYTES];
    int fd;
} kept_fd;

/* Whether a manager started this process and handed it a socket. */
bool service_manager_present(void);
void service_manager_inherit(void);

/* A descriptor that the manager passed, which the caller now owns, or -1. */
int service_manager_claim(const char *name);
/* Closes and unparks those that nobody claimed. */
void service_manager_drop_unclaimed(void);

/* The descriptor outlives this process. Fails rather than overflow the store, which would drop it. */
rlshm_result service_manager_store_fd(const char *name, int fd);
/* As that, but leaves part of the store free, so that a client can still attach and remove something. */
rlshm_result service_manager_store_data_fd(const char *name, int fd);
void service_manager_remove_fd(const char *name);

/* Gives the manager another listening socket in place of the one that it passed. */
rlshm_result service_manager_replace_listener(int fd);

/* The fd holder's pid, or 0 under a service manager. */
pid_t service_manager_fd_holder_pid(void);
/* If the fd holder has died, this process runs `argv` and becomes the fd holder, with all that was parked. */
void service_manager_replace_fd_holder(char *const *argv);

long service_manager_stored_count(void);
long service_manager_capacity(void);

void service_manager_ready(void);
void service_manager_stopping(void);
/* Feeds the watchdog, and while stopping asks for more time. Returns when to call it again, or INT64_MAX. */
int64_t service_manager_attend(void);
