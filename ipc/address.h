/* Addresses: the path at which a supervisor listens, and handles, which name a job or a resource as
 * "rlshm:<socket>#<job>/<name>". */
#pragma once

#include "base/base.h"

#define SOCKET_PATH_BYTES 108
#define HANDLE_BYTES (SOCKET_PATH_BYTES + 2 * RLSHM_MAX_NAME + 16)

typedef struct {
    char socket[SOCKET_PATH_BYTES]; /* absolute */
    char job[RLSHM_MAX_NAME + 1];
    char name[RLSHM_MAX_NAME + 1]; /* empty in a job's handle */
} address;

/* Finds the socket's absolute path: `named`, else $RLSHM_SOCKET, else this user's service, else a path in
 * /tmp. `*own_directory` is set to true in the last case only. The pointer may be NULL. */
rlshm_result socket_locate(const char *named, char path[SOCKET_PATH_BYTES], bool *own_directory);

rlshm_result job_name_check(const char *name);
/* `what` is the kind's name, for the error's text. */
rlshm_result resource_name_check(const char *what, const char *name);

/* `name` is NULL for a job's handle. */
void handle_format(const char *socket, const char *job, const char *name, char handle[HANDLE_BYTES]);
rlshm_result handle_parse(const char *handle, address *out);
