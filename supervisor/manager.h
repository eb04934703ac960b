/* The supervisor's half of systemd's protocols for socket activation, readiness, the watchdog and the
 * descriptor store. The keeper speaks the other half, so there is one code path. */
#pragma once

#include "shm/base.h"

#define MAX_PARKED 8192
#define FD_NAME_BYTES 12
#define LISTENER_NAME "listener"
#define FIRST_PASSED_FD 3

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

long manager_parked(void);
long manager_capacity(void);

void manager_ready(void);
void manager_stopping(void);
/* Feeds the watchdog, and while stopping asks for more time. Returns when to call it again, or INT64_MAX. */
int64_t manager_attend(void);
