/* The messages about a counter. OP_OPEN has no structs. */
#pragma once

#include "ipc/protocol.h"

#define KIND_COUNTER 31

enum { OP_COUNTER_ADD = OP_KIND }; /* counter_add_request -> counter_add_reply */

typedef struct {
    uint64_t amount;
} counter_add_request;

typedef struct {
    uint64_t total;
} counter_add_reply;
