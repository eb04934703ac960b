/* The socket that clients connect to, when no service manager makes it. */
#pragma once

#include "ipc/address.h"

/* Only this user can connect. Replaces a socket that nothing listens on, and nothing else. */
rlshm_result listener_open(const char *named, char path[SOCKET_PATH_BYTES], int *fd);
