/* A client's line to the supervisor, worked in steps that each wait for at most STEP_NS.
 *
 * The supervisor knows the client by its area, not by its socket. When the socket breaks, the client
 * connects again and is resumed. When the supervisor no longer knows it, or after a fork, it attaches
 * afresh and severs all that it had mapped.
 */
#pragma once

#include "ipc/address.h"
#include "ipc/protocol.h"
#include "shm/mapping.h"

#define STEP_NS (50 * MILLISECOND_NS)
/* The step ended with no answer yet. */
#define RESULT_PENDING ((rlshm_result)102)

typedef struct request {
    message_head head;
    const char *name;
    const void *payload;
    mapping_mode map_as; /* for a segment that comes with the reply */
    bool severable;      /* that mapping goes when the attachment is lost */
    bool keeps_fd;       /* what comes is no segment, but a directory or GPU memory */
} request;

typedef struct {
    message_head head;
    char *payload;
    mapping *segment;
    bool has_fd; /* in place of a segment */
    int fd;
    /* The attachment under which it was answered. */
    mapping *area;
    uint32_t client_slot;
} reply;

void reply_deinit(reply *reply);

typedef struct {
    address address;
    rlshm_mode mode;
    bool read_only, defer_load;
    bool job_existed;

    int fd;           /* -1 while not connected */
    bool greeted;     /* the hello on `fd` has been answered */
    bool was_reached; /* a supervisor has listened there, so one that is missing may come back */
    uint64_t client_id, token;
    uint32_t client_slot;
    mapping *area;
    uint64_t last_number, unanswered;
    message buffer;
} connection;

void connection_init(connection *line, const address *address, const rlshm_attach_options *options);
void connection_deinit(connection *line);
/* In a forked child. */
void connection_forget(connection *line);

/* Notices a broken socket, and works towards being greeted. */
rlshm_result connection_check(connection *line);

/* Works towards the reply to `request`. `*number` starts at 0 and is kept between steps. */
rlshm_result connection_step(connection *line, const request *request, uint64_t *number, reply *out);
