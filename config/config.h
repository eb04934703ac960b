/* A job's config: a tree that says which run the job belongs to. The supervisor keeps it as an object. */
#pragma once

#include "ipc/job.h"

typedef struct {
    char *bytes;
    size_t size;
} encoded_config;

/* `out` starts zeroed. */
rlshm_result config_encode(const rlshm_tree *config, encoded_config *out);
void config_deinit(encoded_config *config);

/* Gives the config to a job that has none. Otherwise any difference is an error that names it. */
rlshm_result config_agree(rlshm_job *job, const encoded_config *config, waiter *wait);
