/* The messages about a job's config. The config is an object, which travels as the payload. */
#pragma once

#include "ipc/protocol.h"

#define KIND_CONFIG 8
#define CONFIG_KIND_NAME "config"
#define CONFIG_NAME "config" /* of each job's one config */

enum {
    OP_CONFIG_GET = OP_KIND, /* Reply payload: the job's config, if it has one */
    OP_CONFIG_SET,           /* config_set_request. Reply payload: the older config, if that was kept */
};

typedef struct {
    uint64_t keeps_older; /* change nothing if the job has a config */
} config_set_request;
