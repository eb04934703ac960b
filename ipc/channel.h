/* Packets on a Unix socket, each with at most one descriptor. */
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include "base/base.h"

/* Turns a path into a socket address. A leading '@' means the abstract namespace. */
rlshm_result channel_address(const char *path, struct sockaddr_un *address, socklen_t *length);

/* `fd` is -1 to send no descriptor. Returns false and sets errno on failure. */
bool channel_send(int socket, const void *packet, size_t size, int fd);

/* Sends a doorbell: a packet of one byte that wakes the other side. A full socket counts as success, since it
 * holds doorbells already. Returns false if the socket is broken. */
bool channel_ring(int socket);

/* Receives one packet without blocking. Returns its size, 0 if the other side has closed, or -1 with errno
 * set. EMFILE means that the packet's descriptor was lost. `*fd` is -1 if no descriptor came. */
ssize_t channel_receive(int socket, void *packet, size_t size, int *fd);

/* The credentials of the process at the other end. The uid is -1 if the kernel does not say. */
struct ucred channel_peer(int socket);
