#include "ipc/channel.h"

#include "base/error.h"

typedef union {
    struct cmsghdr aligned;
    char bytes[CMSG_SPACE(sizeof(int))];
} control_buffer;

rlshm_result channel_address(const char *path, struct sockaddr_un *address, socklen_t *length) {
    size_t size = strlen(path);
    if (size == 0 || size >= sizeof address->sun_path)
        return fail(RLSHM_E_SCHEMA, "a socket's path has 1 to %zu bytes, and \"%s\" has %zu",
                    sizeof address->sun_path - 1, path, size);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(address->sun_path, path, size);
    if (path[0] == '@')
        address->sun_path[0] = '\0';
    *length = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + size);
    return RLSHM_OK;
}

bool channel_send(int socket, const void *packet, size_t size, int fd) {
    control_buffer control = {0};
    struct msghdr header = {.msg_iov = &(struct iovec){(void *)packet, size}, .msg_iovlen = 1};
    if (fd >= 0) {
        header.msg_control = &control;
        header.msg_controllen = CMSG_SPACE(sizeof fd);
        control.aligned = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(&control.aligned), &fd, sizeof fd);
    }
    return TEMP_FAILURE_RETRY(sendmsg(socket, &header, MSG_NOSIGNAL)) == (ssize_t)size;
}

bool channel_ring(int socket) {
    return channel_send(socket, "!", 1, -1) || errno == EAGAIN;
}

static void keep_first_fd(struct cmsghdr *part, int *fd) {
    for (size_t at = 0; CMSG_LEN(at + sizeof *fd) <= part->cmsg_len; at += sizeof *fd) {
        int received;
        memcpy(&received, CMSG_DATA(part) + at, sizeof received);
        if (*fd < 0)
            *fd = received;
        else
            close(received);
    }
}

ssize_t channel_receive(int socket, void *packet, size_t size, int *fd) {
    control_buffer control;
    struct msghdr header = {.msg_iov = &(struct iovec){packet, size},
                            .msg_iovlen = 1,
                            .msg_control = &control,
                            .msg_controllen = sizeof control};
    *fd = -1;
    ssize_t received = recvmsg(socket, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (received < 0)
        return -1;
    for (struct cmsghdr *part = CMSG_FIRSTHDR(&header); part; part = CMSG_NXTHDR(&header, part)) {
        if (part->cmsg_type == SCM_RIGHTS)
            keep_first_fd(part, fd);
    }
    if (!(header.msg_flags & (MSG_CTRUNC | MSG_TRUNC)))
        return received;
    close_at(fd);
    errno = header.msg_flags & MSG_TRUNC ? EMSGSIZE : EMFILE;
    return -1;
}

struct ucred channel_peer(int socket) {
    struct ucred peer = {.uid = (uid_t)-1};
    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    return peer;
}
