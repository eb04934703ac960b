/* The socket that clients connect to, when no service manager makes it. */
#pragma once

#include "ipc/address.h"

/* Listens at the socket that socket_locate() gives for `named`. Only this user can connect. Replaces a stale
 * socket, but no other file. */
rlshm_result listener_open(const char *named, char path[SOCKET_PATH_BYTES], int *fd);
/* Removes the socket's file if nothing listens there. Anything else at that path is an error. */
rlshm_result listener_remove_stale(const char *path);
