#include "ipc/connection.h"

#include <poll.h>

#include "ipc/channel.h"
#include "shm/error.h"
#include "shm/random.h"

/* About what it costs to sleep and be woken. */
#define SPIN_NS (30 * MICROSECOND_NS)

void reply_deinit(reply *reply) {
    if (reply->has_fd)
        close(reply->fd);
    reply->has_fd = false;
    free(TAKE(reply->payload));
    mapping_unref(TAKE(reply->segment));
    mapping_unref(TAKE(reply->area));
}

void connection_init(connection *line, const address *address, const rlshm_attach_options *options) {
    memset(line, 0, offsetof(connection, buffer));
    line->address = *address;
    line->mode = options->mode;
    line->read_only = options->read_only;
    line->defer_load = options->defer_load;
    line->fd = -1;
    line->token = random_entropy();
}

static void drop_socket(connection *line) {
    close_at(&line->fd);
    line->greeted = false;
    line->unanswered = 0;
}

static rlshm_result hang_up(connection *line, rlshm_result result) {
    fork_guard_enter();
    drop_socket(line);
    fork_guard_leave();
    return result;
}

void connection_deinit(connection *line) {
    hang_up(line, RLSHM_OK);
    mapping_unref(TAKE(line->area));
}

void connection_forget(connection *line) {
    drop_socket(line);
    line->client_id = 0;
    line->token = random_entropy();
}

static void compose(connection *line, const request *request) {
    message *out = &line->buffer;
    out->head = request->head;
    out->head.number = line->unanswered = ++line->last_number;
    if (request->name) {
        out->head.name_bytes = (uint32_t)round_up(strlen(request->name) + 1, 8);
        strncpy(out->body, request->name, out->head.name_bytes);
    }
    if (request->head.payload_bytes)
        memcpy(out->body + out->head.name_bytes, request->payload, request->head.payload_bytes);
}

/* Takes the reply in the buffer, if it is the one that is due. */
static rlshm_result accept_reply(connection *line, ssize_t size, reply *out) {
    const message *in = &line->buffer;
    bool turned_away = in->head.number == 0 && in->head.result != RLSHM_OK;
    if (!message_well_formed(in, size) || (in->head.number != line->unanswered && !turned_away))
        return hang_up(line, RESULT_PENDING);
    line->unanswered = 0;
    out->head = in->head;
    if (in->head.result != RLSHM_OK)
        return fail(in->head.result, "%.*s", (int)in->head.payload_bytes, in->body);
    if (in->head.payload_bytes) {
        out->payload = malloc(in->head.payload_bytes);
        if (!out->payload)
            return fail_memory();
        memcpy(out->payload, in->body, in->head.payload_bytes);
    }
    return RLSHM_OK;
}

static rlshm_result take_descriptor(connection *line, const request *request, int *fd, reply *out) {
    out->has_fd = request->keeps_fd;
    if (!out->has_fd)
        return mapping_new(*fd, request->map_as, request->severable ? line : NULL, &out->segment);
    out->fd = take_fd(fd);
    return RLSHM_OK;
}

/* One packet from the socket: a doorbell, or a reply. */
static rlshm_result receive(connection *line, const request *request, reply *out) {
    int fd;
    rlshm_result result = RLSHM_OK;
    fork_guard_enter();
    ssize_t size = channel_receive(line->fd, &line->buffer, sizeof line->buffer, &fd, NULL);
    bool empty = size < 0 && errno == EAGAIN;
    if (size < 0 && errno == EMFILE)
        result = fail_errno("cannot receive a segment");
    else if (fd >= 0)
        result = take_descriptor(line, request, &fd, out);
    close_at(&fd);
    fork_guard_leave();
    if (result != RLSHM_OK)
        return hang_up(line, result);
    return empty || size == 1 ? RESULT_PENDING : accept_reply(line, size, out);
}

static bool readable_within(const connection *line, int64_t wait_ns) {
    return poll(&(struct pollfd){line->fd, POLLIN, 0}, 1, (int)(wait_ns / MILLISECOND_NS)) > 0;
}

static rlshm_result open_socket(connection *line) {
    const char *path = line->address.socket;
    struct sockaddr_un target;
    socklen_t length;
    TRY(channel_address(path, &target, &length));
    fork_guard_enter();
    line->fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    fork_guard_leave();
    if (line->fd >= 0 && connect(line->fd, (struct sockaddr *)&target, length) == 0)
        return RLSHM_OK;
    bool absent = errno == ENOENT || errno == ECONNREFUSED || errno == ENOTDIR || errno == EPROTOTYPE;
    if (errno == EAGAIN || (absent && line->was_reached)) {
        poll(NULL, 0, STEP_NS / MILLISECOND_NS);
        return RESULT_PENDING;
    }
    if (absent)
        return fail(RLSHM_E_GONE,
                    "no supervisor listens at %s: start one with `rlshm serve`, or with "
                    "rlshm.serve() in Python",
                    path);
    if (errno == EACCES)
        return fail(RLSHM_E_DENIED,
                    "the socket %s belongs to another user, and a supervisor serves only its "
                    "own: start yours with `rlshm serve`",
                    path);
    return fail_errno("cannot connect to %s", path);
}

static rlshm_result send_hello(connection *line) {
    TRY(open_socket(line));
    /* A socket that a service manager made shows root as its owner. */
    uid_t owner = channel_peer(line->fd).uid;
    if (owner != geteuid() && owner != 0)
        return fail(RLSHM_E_DENIED,
                    "the supervisor at %s serves user %u and this is user %u: start yours with "
                    "`rlshm serve`",
                    line->address.socket, owner, geteuid());
    line->was_reached = true;
    hello_flags flags = (line->read_only ? HELLO_READ_ONLY : 0) | (line->defer_load ? HELLO_DEFER_LOAD : 0);
    compose(line, &(request){.head = {.op = OP_HELLO,
                                      .subject = line->client_id,
                                      .values = {LAYOUT_VERSION, line->token, line->mode, flags}},
                             .name = line->address.job});
    /* If this fails, the end of the socket or a refusal is there to be read. */
    channel_send(line->fd, &line->buffer, message_size(&line->buffer), -1);
    return RLSHM_OK;
}

static rlshm_result greet(connection *line) {
    rlshm_result result = line->fd < 0 ? send_hello(line) : RLSHM_OK;
    if (result != RLSHM_OK)
        return hang_up(line, result);
    if (!readable_within(line, STEP_NS))
        return RESULT_PENDING;
    AUTO(reply_deinit) reply welcome = {0};
    result = receive(line, &(request){.map_as = MAPPING_SHARED}, &welcome);
    if (welcome.segment || result == RLSHM_E_NOT_FOUND) {
        fork_guard_enter();
        mapping_sever_all(line);
        fork_guard_leave();
    }
    if (result != RLSHM_OK)
        return result == RESULT_PENDING ? result : hang_up(line, result);
    if (welcome.segment) {
        if (line->area)
            mapping_sever(line->area);
        else
            line->job_existed = welcome.head.values[1];
        mapping_unref(line->area);
        line->area = TAKE(welcome.segment);
        line->client_id = welcome.head.subject;
        line->client_slot = (uint32_t)welcome.head.values[0] % MAX_CLIENTS;
        line->mode = RLSHM_OPEN; /* to come back is never to create */
    }
    line->greeted = true;
    return RLSHM_OK;
}

rlshm_result connection_check(connection *line) {
    if (line->greeted && poll(&(struct pollfd){line->fd, POLLRDHUP, 0}, 1, 0) > 0)
        hang_up(line, RLSHM_OK);
    return line->greeted ? RLSHM_OK : greet(line);
}

static rlshm_result await_reply(connection *line, const request *request, reply *out) {
    client_area *area = (client_area *)line->area->base;
    int64_t since_ns = clock_ns();
    while (!mailbox_has_message(&area->replies) && atomic_load(&area->sent_by_socket) != line->unanswered &&
           clock_ns() - since_ns < SPIN_NS)
        cpu_relax();
    /* Pairs with serve_next(): we see the reply, or it sees this and rings. */
    if (!mailbox_has_message(&area->replies))
        atomic_store(&area->client_sleeps, true);
    for (;;) {
        ssize_t size = mailbox_take(&area->replies, &line->buffer);
        if (size != 0)
            return accept_reply(line, size, out);
        if (!readable_within(line, STEP_NS)) {
            channel_ring(line->fd); /* in case a stray write said that the supervisor listens */
            return RESULT_PENDING;
        }
        rlshm_result result = receive(line, request, out);
        if (result != RESULT_PENDING || !line->greeted)
            return result;
    }
}

static rlshm_result submit(connection *line, const request *request) {
    client_area *area = (client_area *)line->area->base;
    compose(line, request);
    if (atomic_load_explicit(&area->client_sleeps, memory_order_relaxed))
        atomic_store(&area->client_sleeps, false);
    mailbox_send(&area->requests, &line->buffer, message_size(&line->buffer));
    fault_point("request.pushed");
    if (!atomic_load(&area->supervisor_listens) && !channel_ring(line->fd))
        return hang_up(line, RESULT_PENDING);
    return RLSHM_OK;
}

rlshm_result connection_step(connection *line, const request *request, uint64_t *number, reply *out) {
    if (!line->greeted)
        TRY(greet(line));
    if (line->unanswered && line->unanswered != *number) {
        /* Its caller gave up, or is between steps and will ask again. */
        AUTO(reply_deinit) reply unwanted = {0};
        await_reply(line, &(const struct request){.keeps_fd = true}, &unwanted);
        if (line->unanswered || !line->greeted)
            return RESULT_PENDING;
    }
    if (!line->unanswered) {
        TRY(submit(line, request));
        *number = line->unanswered;
    }
    rlshm_result result = await_reply(line, request, out);
    if (result == RESULT_PENDING) {
        reply_deinit(out);
        return result;
    }
    out->area = mapping_ref(line->area);
    out->client_slot = line->client_slot;
    return result;
}
