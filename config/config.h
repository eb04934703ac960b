/* A job's config: a tree of settings that identifies the run. Comparing it at each attachment keeps a new run
 * from resuming another run's data by accident. The supervisor stores the config as an opaque object
 * (ipc/object.h), and clients do the comparing. */
#pragma once

#include "ipc/job.h"

typedef struct {
    char *bytes;
    size_t size;
} encoded_config;

/* Encodes a config as an object that fits in one message. `out` starts zeroed. */
rlshm_result config_encode(const rlshm_tree *config, encoded_config *out);
void config_deinit(encoded_config *config);

/* Stores the config if the job has none and the attachment can write. If the job has a config that differs,
 * fails with an error that lists the differences. */
rlshm_result config_agree(rlshm_job *job, const encoded_config *config, waiter *wait);
