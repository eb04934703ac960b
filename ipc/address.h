/* Where a supervisor listens, and handles: "rlshm:<socket>#<job>/<name>". */
#pragma once

#include "base/base.h"

#define SOCKET_PATH_BYTES 108
#define HANDLE_BYTES (SOCKET_PATH_BYTES + 2 * RLSHM_MAX_NAME + 16)

typedef struct {
    char socket[SOCKET_PATH_BYTES]; /* absolute */
    char job[RLSHM_MAX_NAME + 1];
    char name[RLSHM_MAX_NAME + 1]; /* empty in a job's handle */
} address;

/* `named`, else $RLSHM_SOCKET, else this user's service, else a path in /tmp. `own_directory`, if not NULL,
 * says whether it was the last. */
rlshm_result socket_locate(const char *named, char path[SOCKET_PATH_BYTES], bool *own_directory);

rlshm_result job_name_check(const char *name);
rlshm_result resource_name_check(const char *what, const char *name);

/* `name` is NULL for a job. */
void handle_format(const char *socket, const char *job, const char *name, char handle[HANDLE_BYTES]);
rlshm_result handle_parse(const char *handle, address *out);
