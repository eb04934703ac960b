/* Packets on a Unix socket, each with at most one descriptor. */
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include "base/base.h"

/* A leading '@' means the abstract namespace. */
rlshm_result channel_address(const char *path, struct sockaddr_un *address, socklen_t *length);

/* `fd` may be -1. False and errno on failure. */
bool channel_send(int socket, const void *packet, size_t size, int fd);

/* Sends a doorbell, a packet of one byte, unless the socket is full of them. False if it is broken. */
bool channel_ring(int socket);

/* Never blocks. Returns the size, 0 at the end, or -1 and errno; EMFILE means that a descriptor was lost.
 * `*fd` is -1 if none came. */
ssize_t channel_receive(int socket, void *packet, size_t size, int *fd);

/* Who is at the other end; uid is -1 if the kernel does not say. */
struct ucred channel_peer(int socket);
