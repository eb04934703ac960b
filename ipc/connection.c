#include "ipc/connection.h"

#include <poll.h>

#include "base/error.h"
#include "base/random.h"
#include "ipc/channel.h"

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
}

/* The request has had no effect, or none that still stands. Its caller sends it again. */
static void forget_request(connection *line) {
    if (line->waiting)
        TAKE(line->waiting)->state = EXCHANGE_UNSENT;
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
    free(TAKE(line->open_hashes));
}

void connection_forget(connection *line) {
    drop_socket(line);
    forget_request(line);
    line->client_id = 0;
    line->token = random_entropy();
}

static client_area *area_of(const connection *line) {
    return (client_area *)line->area->base;
}

/* Shows the supervisor the hashes from `first` up to `end`. */
static void publish_names(connection *line, size_t first, size_t end) {
    open_names *shown = &area_of(line)->open_names;
    for (size_t i = first; i < MIN(end, MAX_OPEN_NAMES); i++)
        shown->hashes[i] = line->open_hashes[i];
    shown->count = (uint32_t)line->open_count;
}

rlshm_result connection_add_name(connection *line, const char *name) {
    uint32_t *hashes = realloc(line->open_hashes, round_up(line->open_count + 1, 64) * sizeof *hashes);
    if (!hashes)
        return fail_memory();
    line->open_hashes = hashes;
    hashes[line->open_count++] = name_hash(name);
    publish_names(line, line->open_count - 1, line->open_count);
    return RLSHM_OK;
}

void connection_drop_name(connection *line, const char *name) {
    uint32_t hash = name_hash(name);
    for (size_t i = line->open_count; i-- > 0;)
        if (line->open_hashes[i] == hash) {
            line->open_hashes[i] = line->open_hashes[--line->open_count];
            publish_names(line, i, i + 1);
            return;
        }
}

/* Returns the request's number. */
static uint64_t compose(connection *line, const request *request) {
    message *out = &line->buffer;
    ASSERT(request->fields.bytes <= MAX_MESSAGE_STRUCT && request->payload_bytes <= MAX_PAYLOAD);
    out->head = (message_head){.number = ++line->last_number,
                               .op = request->op,
                               .subject = request->subject,
                               .layout_version = LAYOUT_VERSION,
                               .token = request->token,
                               .kind = request->kind,
                               .open_flags = request->open_flags,
                               .data_bytes = (uint32_t)(request->fields.bytes + request->payload_bytes)};
    if (request->name) {
        out->head.name_bytes = (uint32_t)round_up(strlen(request->name) + 1, 8);
        strncpy(out->body, request->name, out->head.name_bytes);
    }
    char *data = out->body + out->head.name_bytes;
    if (request->fields.bytes)
        memcpy(data, request->fields.data, request->fields.bytes);
    if (request->payload_bytes)
        memcpy(data + request->fields.bytes, request->payload, request->payload_bytes);
    return out->head.number;
}

/* Unpacks the reply in the buffer, if it has the number that is due. The size of every reply is checked here.
 */
static rlshm_result accept_reply(connection *line, uint64_t number, const request *request, ssize_t size,
                                 reply *out) {
    const message *in = &line->buffer;
    const message_struct *fields = &request->reply_fields;
    bool was_refused = in->head.number == 0 && in->head.result != RLSHM_OK;
    if (!message_well_formed(in, size) || (in->head.number != number && !was_refused))
        return hang_up(line, RESULT_PENDING);
    out->subject = in->head.subject;
    out->wakeup_count = in->head.wakeup_count;
    if (in->head.result != RLSHM_OK)
        return fail(in->head.result, "%.*s", (int)in->head.data_bytes, in->body);
    if (in->head.data_bytes < fields->bytes)
        return fail(RLSHM_E_CORRUPT, "the supervisor's reply is too short");
    if (fields->bytes)
        memcpy(fields->data, in->body, fields->bytes);
    out->payload_bytes = in->head.data_bytes - fields->bytes;
    if (out->payload_bytes) {
        out->payload = malloc(out->payload_bytes);
        if (!out->payload)
            return fail_memory();
        memcpy(out->payload, in->body + fields->bytes, out->payload_bytes);
    }
    return RLSHM_OK;
}

static rlshm_result take_descriptor(connection *line, const request *request, int *fd, reply *out) {
    out->has_fd = request->keeps_fd;
    if (!out->has_fd)
        return mapping_new(*fd, request->map_as, request->is_invalidated_if_lost ? line : NULL,
                           &out->segment);
    out->fd = take_fd(fd);
    return RLSHM_OK;
}

/* One packet from the socket: a doorbell, or a reply. */
static rlshm_result receive(connection *line, uint64_t number, const request *request, reply *out) {
    int fd;
    rlshm_result result = RLSHM_OK;
    fork_guard_enter();
    ssize_t size = channel_receive(line->fd, &line->buffer, sizeof line->buffer, &fd);
    bool empty = size < 0 && errno == EAGAIN;
    if (size < 0 && errno == EMFILE)
        result = fail_errno("cannot receive a segment");
    else if (fd >= 0)
        result = take_descriptor(line, request, &fd, out);
    close_at(&fd);
    fork_guard_leave();
    if (result != RLSHM_OK)
        return hang_up(line, result);
    return empty || size == 1 ? RESULT_PENDING : accept_reply(line, number, request, size, out);
}

static bool readable_within(const connection *line, int64_t wait_ns) {
    return poll(&(struct pollfd){line->fd, POLLIN, 0}, 1, (int)(wait_ns / MILLISECOND_NS)) > 0;
}

static rlshm_result open_socket(connection *line, int64_t wait_ns) {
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
    if (absent)
        line->is_orphaned = true;
    if (errno == EAGAIN || (absent && line->was_reached)) {
        poll(NULL, 0, (int)(wait_ns / MILLISECOND_NS));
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

static rlshm_result send_hello(connection *line, int64_t wait_ns) {
    TRY(open_socket(line, wait_ns));
    /* A socket that a service manager made shows root as its owner. */
    uid_t owner = channel_peer(line->fd).uid;
    if (owner != geteuid() && owner != 0)
        return fail(RLSHM_E_DENIED,
                    "the supervisor at %s serves user %u and this is user %u: start yours with "
                    "`rlshm serve`",
                    line->address.socket, owner, geteuid());
    line->was_reached = true;
    hello_request hello = {.mode = line->mode,
                           .read_only = line->read_only,
                           .defer_load = line->defer_load,
                           .was_attached = line->area != NULL,
                           .run = line->run};
    line->hello_number = compose(line, &(request){.op = OP_HELLO,
                                                  .subject = line->client_id,
                                                  .token = line->token,
                                                  .name = line->address.job,
                                                  .fields = STRUCT_AT(&hello)});
    /* If this fails, the end of the socket or a refusal is there to be read. */
    channel_send(line->fd, &line->buffer, message_size(&line->buffer), -1);
    return RLSHM_OK;
}

/* Gives the reply that has come, if one has, to the caller that waits for it. It is in the mailbox or, with
 * `from_socket`, on the socket. */
static void deliver(connection *line, bool from_socket) {
    static const request unwanted_request = {.keeps_fd = true};
    AUTO(reply_deinit) reply unwanted = {0};
    exchange *call = line->waiting;
    reply *out = call ? call->reply : &unwanted;
    ssize_t size = from_socket ? 0 : mailbox_take(&area_of(line)->replies, &line->buffer);
    if (!from_socket && size == 0)
        return;
    const request *asked = call ? call->request : &unwanted_request;
    rlshm_result result = from_socket ? receive(line, line->unanswered, asked, out)
                                      : accept_reply(line, line->unanswered, asked, size, out);
    if (result == RESULT_PENDING) {
        reply_deinit(out);
        return;
    }
    line->unanswered = 0;
    line->waiting = NULL;
    if (!call)
        return;
    out->area = mapping_ref(line->area);
    out->client_slot = line->client_slot;
    call->result = result;
    if (result != RLSHM_OK)
        snprintf(call->error, sizeof call->error, "%s", rlshm_last_error());
    atomic_store_explicit(&call->state, EXCHANGE_ANSWERED, memory_order_release);
}

static void move_to_area(connection *line, reply *welcome, const hello_reply *admitted) {
    if (line->area)
        mapping_invalidate(line->area);
    else
        line->job_existed = admitted->job_existed;
    line->came_back = line->client_id != 0;
    fork_guard_enter();
    mapping *old = line->area;
    line->area = TAKE(welcome->segment);
    publish_names(line, 0, line->open_count);
    fork_guard_leave();
    mapping_unref(old);
    line->client_id = welcome->subject;
    line->run = admitted->run;
    line->client_slot = (uint32_t)admitted->client_slot % MAX_CLIENTS;
    line->mode = RLSHM_OPEN; /* to come back is never to create */
}

static rlshm_result greet(connection *line, int64_t wait_ns) {
    rlshm_result result = line->fd < 0 ? send_hello(line, wait_ns) : RLSHM_OK;
    if (result != RLSHM_OK)
        return hang_up(line, result);
    if (!readable_within(line, wait_ns))
        return RESULT_PENDING;
    AUTO(reply_deinit) reply welcome = {0};
    hello_reply admitted = {0};
    request hello = {.reply_fields = STRUCT_AT(&admitted), .map_as = MAPPING_SHARED};
    result = receive(line, line->hello_number, &hello, &welcome);
    if (result == RESULT_PENDING)
        return result;
    /* Before it greets anybody, a supervisor answers the request that the one before it died with. */
    if (line->unanswered)
        deliver(line, false);
    forget_request(line);
    if (welcome.segment || result == RLSHM_E_NOT_FOUND) {
        fork_guard_enter();
        mapping_invalidate_all(line);
        fork_guard_leave();
    }
    if (result != RLSHM_OK)
        return hang_up(line, result);
    if (welcome.segment)
        move_to_area(line, &welcome, &admitted);
    line->greeted = line->fd >= 0;
    if (line->greeted)
        line->is_orphaned = false;
    return line->greeted ? RLSHM_OK : RESULT_PENDING;
}

rlshm_result connection_check(connection *line, int64_t wait_ns) {
    if (line->greeted && poll(&(struct pollfd){line->fd, POLLRDHUP, 0}, 1, 0) > 0)
        hang_up(line, RLSHM_OK);
    return line->greeted ? RLSHM_OK : greet(line, wait_ns);
}

/* Until the reply is delivered, the socket breaks or a step has passed. */
static void await_reply(connection *line) {
    client_area *area = area_of(line);
    int64_t since_ns = clock_ns();
    while (!mailbox_has_message(&area->replies) && atomic_load(&area->sent_by_socket) != line->unanswered &&
           clock_ns() - since_ns < SPIN_NS)
        cpu_relax();
    /* Pairs with serve_next(): we see the reply, or it sees this and rings. */
    if (!mailbox_has_message(&area->replies))
        atomic_store(&area->client_sleeps, true);
    for (deliver(line, false); line->unanswered && line->greeted;) {
        if (!readable_within(line, STEP_NS)) {
            channel_ring(line->fd); /* in case a stray write said that the supervisor listens */
            return;
        }
        deliver(line, true);
        if (line->unanswered)
            deliver(line, false);
    }
}

/* No request stays in the mailbox unclaimed between steps, when its caller may give up. */
static void pursue_request(connection *line) {
    if (line->greeted)
        await_reply(line);
    if (line->unanswered && mailbox_withdraw(&area_of(line)->requests))
        forget_request(line);
    if (line->unanswered)
        deliver(line, false);
}

static void submit(connection *line, exchange *own) {
    client_area *area = area_of(line);
    line->unanswered = compose(line, own->request);
    line->waiting = own;
    atomic_store_explicit(&own->state, EXCHANGE_SENT, memory_order_relaxed);
    if (atomic_load_explicit(&area->client_sleeps, memory_order_relaxed))
        atomic_store(&area->client_sleeps, false);
    mailbox_send(&area->requests, &line->buffer, message_size(&line->buffer));
    fault_point("request.pushed");
    if (!atomic_load(&area->supervisor_listens) && !channel_ring(line->fd))
        hang_up(line, RLSHM_OK);
}

rlshm_result connection_step(connection *line, exchange *own) {
    if (own->state != EXCHANGE_ANSWERED && line->unanswered)
        pursue_request(line); /* its own, or another thread's */
    rlshm_result greeting =
        own->state == EXCHANGE_ANSWERED || line->greeted ? RLSHM_OK : greet(line, STEP_NS);
    if (own->state == EXCHANGE_UNSENT && greeting == RLSHM_OK && !line->unanswered) {
        submit(line, own);
        pursue_request(line);
    }
    if (own->state == EXCHANGE_ANSWERED)
        return own->result == RLSHM_OK ? RLSHM_OK : fail(own->result, "%s", own->error);
    return own->state == EXCHANGE_UNSENT && greeting != RLSHM_OK ? greeting : RESULT_PENDING;
}

void connection_abandon(connection *line, const exchange *own) {
    if (line->waiting == own)
        line->waiting = NULL;
}
