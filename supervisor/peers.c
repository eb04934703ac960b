/* Moving messages: accepting sockets, reading mailboxes and sending replies. A peer is one accepted socket.
 * Every request is copied out of shared memory before it is checked. A peer that breaks the protocol only
 * loses its socket. */
#include <fcntl.h>
#include <sched.h>

#include "ipc/channel.h"
#include "supervisor/state.h"

/* After a request, the mailbox is polled this long for the next, which then needs no doorbell. */
#define LINGER_NS (20 * MICROSECOND_NS)
/* After this many requests in a row from one client, the loop attends to the others. */
#define MAX_BURST 32
/* The limit on sockets that have not said hello. Past it, the oldest is closed; a real client connects
 * again. */
#define MAX_UNGREETED 32
/* A request that has outlived this many supervisors may be what kills them, and is not served again. */
#define MAX_DEATHS 8

typedef struct peer {
    watch watch;
    pid_t pid;
    client *client; /* NULL until the hello */
} peer;

static message request, reply;
static peer *ungreeted[MAX_UNGREETED];

static void remove_from_ungreeted(const peer *peer) {
    for (size_t i = 0; i < MAX_UNGREETED; i++)
        if (ungreeted[i] == peer)
            ungreeted[i] = NULL;
}

void peer_close(peer *peer) {
    if (!peer)
        return;
    if (peer->client)
        peer->client->peer = NULL;
    remove_from_ungreeted(peer);
    loop_close(&peer->watch);
    free(peer);
}

static void reply_begin(uint64_t number) {
    reply.head = (message_head){.number = number};
}

static void reply_finish(rlshm_result result, int *fd) {
    reply.head.result = result;
    if (result == RLSHM_OK)
        return;
    close_at(fd);
    reply.head.data_bytes = (uint32_t)snprintf(reply.body, ERROR_BYTES, "%s", rlshm_last_error());
}

/* False if the peer's socket is to be closed. */
static bool send_reply(client *client, int fd) {
    client_area *area = client->area;
    if (fd >= 0) {
        bool sent = client->peer && channel_send(client->peer->watch.fd, &reply, message_size(&reply), fd);
        atomic_store(&area->sent_by_socket, reply.head.number);
        return sent;
    }
    /* Pairs with await_reply() in ipc/connection.c: the client sees the reply, or the supervisor sees that
     * the client sleeps. */
    mailbox_send(&area->replies, &reply, message_size(&reply));
    /* There is no peer if the client was reaped during its own request, or if the request is being served
     * again. */
    return client->peer && (!atomic_load(&area->client_sleeps) || channel_ring(client->peer->watch.fd));
}

static bool serve_claimed(client *client, ssize_t size) {
    if (!message_well_formed(&request, size))
        return false;
    AUTO_CLOSE int fd = -1;
    reply_begin(request.head.number);
    fault_point("supervisor.claimed");
    reply_finish(request_serve(client, &request, &reply, &fd), &fd);
    fault_point("supervisor.served");
    return send_reply(client, fd);
}

/* Only this process's death can come between these stores, so they need to be ordered but need no fence. */
static void record_serving(uint64_t client_id) {
    atomic_store_explicit(&catalogue->serving.client_id, client_id, memory_order_release);
    for (size_t i = 0; client_id == 0 && i < INTENT_WORDS; i++)
        atomic_store_explicit(&catalogue->serving.intent[i], 0, memory_order_release);
}

/* Claims and serves the client's request, if there is one. False if the peer's socket is to be closed. */
static bool serve_next(client *client, bool *served) {
    *served = mailbox_has_message(&client->area->requests);
    if (!*served)
        return true;
    catalogue->serving.reply_stamp = atomic_load_explicit(&client->area->replies.stamp, memory_order_relaxed);
    record_serving(client->info.id);
    ssize_t size = mailbox_claim(&client->area->requests, &request);
    bool is_sound = size == 0 || serve_claimed(client, size);
    record_serving(0);
    return is_sound;
}

void peers_finish_interrupted(void) {
    CATALOGUE_EACH(record, clients) {
        client *client = client_at(record);
        if (record->id != catalogue->serving.client_id || catalogue->serving.deaths++ == MAX_DEATHS)
            continue;
        ssize_t size = mailbox_read_claimed(&client->area->requests, &request);
        if (size > 0 && atomic_load(&client->area->replies.stamp) == catalogue->serving.reply_stamp)
            serve_claimed(client, size);
    }
    record_serving(0);
    catalogue->serving.deaths = 0;
}

static bool serve_mailbox(client *client) {
    client_area *area = client->area;
    bool sound = true, served = true;
    bool shares_cpu =
        atomic_load_explicit(&area->client_cpu, memory_order_relaxed) == (uint32_t)sched_getcpu();
    atomic_store_explicit(&area->shares_cpu, shares_cpu, memory_order_relaxed);
    atomic_store(&area->supervisor_listens, !shares_cpu);
    for (int burst = 0; !shares_cpu && sound && served && burst < MAX_BURST; burst++) {
        for (int64_t since_ns = clock_ns();
             !mailbox_has_message(&area->requests) && clock_ns() - since_ns < LINGER_NS;)
            cpu_relax();
        sound = serve_next(client, &served);
    }
    /* Pairs with submit_request() in ipc/connection.c: serve_next() below sees the request, or the client
     * sees this flag and rings. */
    atomic_store(&area->supervisor_listens, false);
    return sound && serve_next(client, &served);
}

static bool serve_hello(peer *peer, ssize_t size) {
    AUTO_CLOSE int fd = -1;
    client *client = NULL;
    if (!message_well_formed(&request, size))
        return false;
    reply_begin(request.head.number);
    reply_finish(request_serve_hello(peer->pid, &request, &reply, &fd, &client), &fd);
    if (!channel_send(peer->watch.fd, &reply, message_size(&reply), fd) || reply.head.result != RLSHM_OK)
        return false;
    remove_from_ungreeted(peer);
    ASSERT(!peer->client && !client->peer);
    peer->client = client;
    client->peer = peer;
    return true;
}

/* A peer's first packet is its hello. Any later packet is a doorbell. */
static void peer_ready(watch *watch) {
    peer *peer = (struct peer *)watch;
    client *client = peer->client;
    AUTO_CLOSE int unwanted = -1;
    ssize_t size = channel_receive(watch->fd, &request, sizeof request, &unwanted);
    if (size < 0 && errno == EAGAIN)
        return;
    bool stays_open = false;
    if (size > 0)
        stays_open = client ? serve_mailbox(client) : serve_hello(peer, size);
    if (!stays_open)
        peer_close(client ? client->peer : peer);
}

/* Reads the hello first: closing a socket with a packet unread would reset it, and the client would lose the
 * reason. */
static void refuse_connection(int fd, rlshm_result result) {
    AUTO_CLOSE int unwanted = -1;
    shutdown(fd, SHUT_RD);
    channel_receive(fd, &request, sizeof request, &unwanted);
    reply_begin(0);
    reply_finish(result, &unwanted);
    channel_send(fd, &reply, message_size(&reply), -1);
}

static void accept_peer(watch *listener) {
    static size_t next_ungreeted;
    AUTO_CLOSE int fd = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0) {
        if (errno != EAGAIN)
            usleep(1000); /* out of descriptors or memory, and the listener stays ready */
        return;
    }
    struct ucred who = channel_peer(fd);
    if (who.uid != geteuid()) {
        refuse_connection(fd, fail(RLSHM_E_DENIED,
                                   "this supervisor serves user %u and admits no other: start yours with "
                                   "`rlshm serve`",
                                   geteuid()));
        return;
    }
    AUTO_FREE peer *made = malloc(sizeof *made);
    if (!made)
        return;
    *made = (peer){.watch = {.fd = fd, .ready = peer_ready}, .pid = who.pid};
    if (loop_watch(&made->watch) != RLSHM_OK)
        return;
    take_fd(&fd);
    peer **slot = &ungreeted[next_ungreeted++ % MAX_UNGREETED];
    peer_close(*slot);
    *slot = TAKE(made);
}

static watch listening = {.fd = -1, .ready = accept_peer};

rlshm_result peers_listen(int listener_fd) {
    if (listening.fd >= 0)
        loop_close(&listening);
    listening.fd = listener_fd;
    fcntl(listener_fd, F_SETFL, O_NONBLOCK);
    return loop_watch(&listening);
}

void peers_stop_listening(void) {
    loop_close(&listening);
}
