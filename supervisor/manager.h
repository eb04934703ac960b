/* The supervisor's half of systemd's protocols for socket activation, readiness, the watchdog and the
 * descriptor store. The keeper speaks the other half.
 *
 * The keeper may be stopped, so the supervisor never waits for it. Their channel is a chain of socket pairs:
 * when one is nearly full, its last message hands over the next. All that was parked is then in the kernel's
 * queues, where the keeper finds it whatever becomes of the supervisor. */
#pragma once

#include <signal.h>

#include "shm/base.h"

#define MAX_PARKED 8192
#define FD_NAME_BYTES 12
#define LISTENER_NAME "listener"
#define KEEPER_NAME "keeper"
#define NEXT_CHANNEL "NEXT=1"
#define FIRST_PASSED_FD 3
/* What the supervisor gets when its keeper dies. */
#define KEEPER_DIED_SIGNAL SIGUSR1
/* In a supervisor that has become the keeper: its descriptors, as "name=fd:name=fd". */
#define KEPT_VARIABLE "RLSHM_KEPT"

typedef struct {
    char name[FD_NAME_BYTES];
    int fd;
} kept_fd;

/* Whether a manager started this process and handed it a socket. */
bool manager_present(void);
void manager_inherit(void);

/* A descriptor that the manager passed, which the caller now owns, or -1. */
int manager_claim(const char *name);
/* Closes and unparks those that nobody claimed. */
void manager_drop_unclaimed(void);

/* The descriptor outlives this process. Fails rather than overflow the store, which would drop it. */
rlshm_result manager_park(const char *name, int fd);
/* As that, but leaves part of the store free, so that a client can still attach and remove something. */
rlshm_result manager_park_data(const char *name, int fd);
void manager_unpark(const char *name);

/* Gives the manager another listening socket in place of the one that it passed. */
rlshm_result manager_replace_listener(int fd);

/* The keeper's pid, or 0 under a service manager. */
pid_t manager_keeper(void);
/* If the keeper has died, this process runs `argv` and becomes the keeper, with all that was parked. */
void manager_succeed_keeper(char *const *argv);

long manager_parked(void);
long manager_capacity(void);

void manager_ready(void);
void manager_stopping(void);
/* Feeds the watchdog, and while stopping asks for more time. Returns when to call it again, or INT64_MAX. */
int64_t manager_attend(void);
