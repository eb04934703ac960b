#include "ipc/connection.h"

#include <poll.h>
#include <sched.h>

#include "base/error.h"
#include "base/random.h"
#include "ipc/channel.h"

/* How long to spin for a reply: about the cost of sleeping and being woken. */
#define SPIN_NS (30 * MICROSECOND_NS)

void reply_deinit(reply *reply) {
    if (reply->has_fd)
        close(reply->fd);
    reply->has_fd = false;
    free(TAKE(reply->payload));
    mapping_unref(TAKE(reply->segment));
    mapping_unref(TAKE(reply->area));
}

void connection_init(connection *self, const address *address, const rlshm_attach_options *options) {
    memset(self, 0, offsetof(connection, buffer));
    self->address = *address;
    self->mode = options->mode;
    self->read_only = options->read_only;
    self->defer_load = options->defer_load;
    self->fd = -1;
    self->token = random_entropy();
}

static void drop_socket(connection *self) {
    close_at(&self->fd);
    self->greeted = false;
}

/* Marks the outstanding request as unsent, so that its caller sends it again. The request must have had no
 * effect, or none that still stands. */
static void forget_request(connection *self) {
    if (self->waiting)
        TAKE(self->waiting)->state = EXCHANGE_UNSENT;
    self->unanswered = 0;
}

static rlshm_result disconnect(connection *self, rlshm_result result) {
    fork_guard_enter();
    drop_socket(self);
    fork_guard_leave();
    return result;
}

void connection_deinit(connection *self) {
    disconnect(self, RLSHM_OK);
    mapping_unref(TAKE(self->area));
    free(TAKE(self->open_hashes));
}

void connection_forget(connection *self) {
    drop_socket(self);
    forget_request(self);
    self->client_id = 0;
    self->token = random_entropy();
}

static client_area *area_of(const connection *self) {
    return (client_area *)self->area->base;
}

/* Copies the hashes from `first` up to `end` into the client's area, where the supervisor reads them. */
static void publish_names(connection *self, size_t first, size_t end) {
    open_names *published = &area_of(self)->open_names;
    for (size_t i = first; i < MIN(end, MAX_OPEN_NAMES); i++)
        published->hashes[i] = self->open_hashes[i];
    published->count = (uint32_t)self->open_count;
}

rlshm_result connection_add_name(connection *self, const char *name) {
    uint32_t *hashes = realloc(self->open_hashes, round_up(self->open_count + 1, 64) * sizeof *hashes);
    if (!hashes)
        return fail_memory();
    self->open_hashes = hashes;
    hashes[self->open_count++] = name_hash(name);
    publish_names(self, self->open_count - 1, self->open_count);
    return RLSHM_OK;
}

void connection_drop_name(connection *self, const char *name) {
    uint32_t hash = name_hash(name);
    for (size_t i = self->open_count; i-- > 0;)
        if (self->open_hashes[i] == hash) {
            self->open_hashes[i] = self->open_hashes[--self->open_count];
            publish_names(self, i, i + 1);
            return;
        }
}

/* Builds the message in the connection's buffer, and returns the message's number. */
static uint64_t encode_request(connection *self, const request *request) {
    message *out = &self->buffer;
    ASSERT(request->fields.bytes <= MAX_MESSAGE_STRUCT && request->payload_bytes <= MAX_PAYLOAD);
    out->head = (message_head){.number = ++self->last_number,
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

/* Unpacks the reply in the buffer. The size of every reply is checked here. A malformed reply, or one with
 * the wrong number, ends the socket and gives RESULT_PENDING. */
static rlshm_result decode_reply(connection *self, uint64_t number, const request *request, ssize_t size,
                                 reply *out) {
    const message *in = &self->buffer;
    const message_struct *fields = &request->reply_fields;
    bool was_refused = in->head.number == 0 && in->head.result != RLSHM_OK;
    if (!message_well_formed(in, size) || (in->head.number != number && !was_refused))
        return disconnect(self, RESULT_PENDING);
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

/* Maps the descriptor that came with a reply, or hands it over as it is if the request says so. */
static rlshm_result take_descriptor(connection *self, const request *request, int *fd, reply *out) {
    out->has_fd = request->keeps_fd;
    if (!out->has_fd)
        return mapping_new(*fd, request->map_as, request->is_invalidated_if_lost ? self : NULL,
                           &out->segment);
    out->fd = take_fd(fd);
    return RLSHM_OK;
}

/* Reads one packet from the socket. A doorbell, or no packet, gives RESULT_PENDING. */
static rlshm_result receive_packet(connection *self, uint64_t number, const request *request, reply *out) {
    int fd;
    rlshm_result result = RLSHM_OK;
    fork_guard_enter();
    ssize_t size = channel_receive(self->fd, &self->buffer, sizeof self->buffer, &fd);
    bool empty = size < 0 && errno == EAGAIN;
    if (size < 0 && errno == EMFILE)
        result = fail_errno("cannot receive a segment");
    else if (fd >= 0)
        result = take_descriptor(self, request, &fd, out);
    close_at(&fd);
    fork_guard_leave();
    if (result != RLSHM_OK)
        return disconnect(self, result);
    return empty || size == 1 ? RESULT_PENDING : decode_reply(self, number, request, size, out);
}

static bool readable_within(const connection *self, int64_t wait_ns) {
    return poll(&(struct pollfd){self->fd, POLLIN, 0}, 1, (int)(wait_ns / MILLISECOND_NS)) > 0;
}

/* Gives RESULT_PENDING, after a pause, if the supervisor's backlog is full or the supervisor may come
 * back. */
static rlshm_result open_socket(connection *self, int64_t wait_ns) {
    const char *path = self->address.socket;
    struct sockaddr_un target;
    socklen_t length;
    TRY(channel_address(path, &target, &length));
    fork_guard_enter();
    self->fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    fork_guard_leave();
    if (self->fd >= 0 && connect(self->fd, (struct sockaddr *)&target, length) == 0)
        return RLSHM_OK;
    bool absent = errno == ENOENT || errno == ECONNREFUSED || errno == ENOTDIR || errno == EPROTOTYPE;
    if (absent)
        self->is_orphaned = true;
    if (errno == EAGAIN || (absent && self->was_reached)) {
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

static rlshm_result send_hello(connection *self, int64_t wait_ns) {
    TRY(open_socket(self, wait_ns));
    /* A socket that a service manager made shows root as its owner. */
    uid_t owner = channel_peer(self->fd).uid;
    if (owner != geteuid() && owner != 0)
        return fail(RLSHM_E_DENIED,
                    "the supervisor at %s serves user %u and this is user %u: start yours with "
                    "`rlshm serve`",
                    self->address.socket, owner, geteuid());
    self->was_reached = true;
    hello_request hello = {.mode = self->mode,
                           .read_only = self->read_only,
                           .defer_load = self->defer_load,
                           .was_attached = self->area != NULL,
                           .run = self->run};
    self->hello_number = encode_request(self, &(request){.op = OP_HELLO,
                                                         .subject = self->client_id,
                                                         .token = self->token,
                                                         .name = self->address.job,
                                                         .fields = STRUCT_AT(&hello)});
    /* A failure is ignored: the next read finds the end of the socket, or the supervisor's refusal. */
    channel_send(self->fd, &self->buffer, message_size(&self->buffer), -1);
    return RLSHM_OK;
}

/* If a reply has come, hands it to the caller that waits for it, or drops it if that caller has left. Looks
 * in the mailbox or, with `from_socket`, on the socket. */
static void deliver_reply(connection *self, bool from_socket) {
    static const request unwanted_request = {.keeps_fd = true};
    AUTO(reply_deinit) reply unwanted = {0};
    exchange *call = self->waiting;
    reply *out = call ? call->reply : &unwanted;
    ssize_t size = 0;
    if (!from_socket) {
        size = mailbox_take(&area_of(self)->replies, &self->buffer);
        if (size == 0)
            return;
    }
    const request *asked = call ? call->request : &unwanted_request;
    rlshm_result result = from_socket ? receive_packet(self, self->unanswered, asked, out)
                                      : decode_reply(self, self->unanswered, asked, size, out);
    if (result == RESULT_PENDING) {
        reply_deinit(out);
        return;
    }
    self->unanswered = 0;
    self->waiting = NULL;
    if (!call)
        return;
    out->area = mapping_ref(self->area);
    out->client_slot = self->client_slot;
    call->result = result;
    if (result != RLSHM_OK)
        snprintf(call->error, sizeof call->error, "%s", rlshm_last_error());
    atomic_store_explicit(&call->state, EXCHANGE_ANSWERED, memory_order_release);
}

/* Switches to the area of a new attachment. */
static void adopt_area(connection *self, reply *answer, const hello_reply *admitted) {
    if (self->area)
        mapping_invalidate(self->area);
    else
        self->job_existed = admitted->job_existed;
    self->was_reattached = self->client_id != 0;
    fork_guard_enter();
    mapping *old = self->area;
    self->area = TAKE(answer->segment);
    self->client_slot = (uint32_t)admitted->client_slot % MAX_CLIENTS;
    publish_names(self, 0, self->open_count);
    fork_guard_leave();
    mapping_unref(old);
    self->client_id = answer->subject;
    self->run = admitted->run;
    self->mode = RLSHM_OPEN; /* attaching again must never create the job */
}

/* Connects and sends OP_HELLO if need be, and waits for the reply for up to `wait_ns`. */
static rlshm_result handshake(connection *self, int64_t wait_ns) {
    rlshm_result result = self->fd < 0 ? send_hello(self, wait_ns) : RLSHM_OK;
    if (result != RLSHM_OK)
        return disconnect(self, result);
    if (!readable_within(self, wait_ns))
        return RESULT_PENDING;
    AUTO(reply_deinit) reply answer = {0};
    hello_reply admitted = {0};
    request hello = {.reply_fields = STRUCT_AT(&admitted), .map_as = MAPPING_SHARED};
    result = receive_packet(self, self->hello_number, &hello, &answer);
    if (result == RESULT_PENDING)
        return result;
    /* A new supervisor answers the request that its predecessor died with before it answers any hello. So a
     * request that has no reply by now can be sent again. */
    if (self->unanswered)
        deliver_reply(self, false);
    forget_request(self);
    /* A new area, or a job that is gone, means that the old attachment is lost. */
    if (answer.segment || result == RLSHM_E_NOT_FOUND) {
        fork_guard_enter();
        mapping_invalidate_all(self);
        fork_guard_leave();
    }
    if (result != RLSHM_OK)
        return disconnect(self, result);
    if (answer.segment)
        adopt_area(self, &answer, &admitted);
    self->greeted = self->fd >= 0;
    if (self->greeted)
        self->is_orphaned = false;
    return self->greeted ? RLSHM_OK : RESULT_PENDING;
}

rlshm_result connection_check(connection *self, int64_t wait_ns) {
    if (self->greeted && poll(&(struct pollfd){self->fd, POLLRDHUP, 0}, 1, 0) > 0)
        disconnect(self, RLSHM_OK);
    return self->greeted ? RLSHM_OK : handshake(self, wait_ns);
}

/* Spins and then sleeps until the reply is delivered, the socket breaks or STEP_NS has passed. */
static void await_reply(connection *self) {
    client_area *area = area_of(self);
    int64_t since_ns = clock_ns();
    while (!atomic_load_explicit(&area->shares_cpu, memory_order_relaxed) &&
           !mailbox_has_message(&area->replies) && atomic_load(&area->sent_by_socket) != self->unanswered &&
           clock_ns() - since_ns < SPIN_NS)
        cpu_relax();
    /* Pairs with send_reply() in supervisor/peers.c: this thread sees the reply, or the supervisor sees this
     * flag and rings. */
    if (!mailbox_has_message(&area->replies))
        atomic_store(&area->client_sleeps, true);
    for (deliver_reply(self, false); self->unanswered && self->greeted;) {
        if (!readable_within(self, STEP_NS)) {
            channel_ring(self->fd); /* in case a stray write has set `supervisor_listens` */
            return;
        }
        deliver_reply(self, true);
        if (self->unanswered)
            deliver_reply(self, false);
    }
}

/* Waits one step for the reply, and then withdraws the request unless the supervisor has claimed it. A caller
 * may give up between steps, so no unclaimed request may stay in the mailbox. */
static void await_or_withdraw(connection *self) {
    if (self->greeted)
        await_reply(self);
    if (self->unanswered && mailbox_withdraw(&area_of(self)->requests))
        forget_request(self);
    if (self->unanswered)
        deliver_reply(self, false);
}

static void submit_request(connection *self, exchange *own) {
    ASSERT(self->greeted && !self->unanswered);
    client_area *area = area_of(self);
    self->unanswered = encode_request(self, own->request);
    self->waiting = own;
    atomic_store_explicit(&own->state, EXCHANGE_SENT, memory_order_relaxed);
    if (atomic_load_explicit(&area->client_sleeps, memory_order_relaxed))
        atomic_store(&area->client_sleeps, false);
    mailbox_send(&area->requests, &self->buffer, message_size(&self->buffer));
    fault_point("request.pushed");
    if (atomic_load(&area->supervisor_listens))
        return;
    atomic_store_explicit(&area->client_cpu, (uint32_t)sched_getcpu(), memory_order_relaxed);
    if (!channel_ring(self->fd))
        disconnect(self, RLSHM_OK);
}

rlshm_result connection_step(connection *self, exchange *own) {
    if (own->state != EXCHANGE_ANSWERED && self->unanswered)
        await_or_withdraw(self); /* the request may be another thread's */
    rlshm_result connected = RLSHM_OK;
    if (own->state != EXCHANGE_ANSWERED && !self->greeted)
        connected = handshake(self, STEP_NS);
    if (own->state == EXCHANGE_UNSENT && connected == RLSHM_OK && !self->unanswered) {
        submit_request(self, own);
        await_or_withdraw(self);
    }
    if (own->state == EXCHANGE_ANSWERED)
        return own->result == RLSHM_OK ? RLSHM_OK : fail(own->result, "%s", own->error);
    return own->state == EXCHANGE_UNSENT && connected != RLSHM_OK ? connected : RESULT_PENDING;
}

void connection_abandon(connection *self, const exchange *own) {
    if (self->waiting == own)
        self->waiting = NULL;
}
