/* The supervisor's entry points, for `rlshm serve`. state.h describes the supervisor. */
#pragma once

#include "supervisor/kind.h"

typedef struct {
    const char *socket;        /* NULL: where clients look by default */
    const char *state_dir;     /* NULL: none */
    bool state_dir_is_default; /* serve() chooses one, unless `state_dir` is given */
    uint64_t memory_bytes;     /* 0: most of the machine's */
    uint64_t gpu_memory_bytes; /* for each GPU; 0: most of it */
    double nccl_deadline_s;
    double checkpoint_every_s, unload_after_s;
    /* For a private supervisor, the process whose end stops it; otherwise 0. A private supervisor reports its
     * start on standard output, as rlshm_serve() expects, and removes the socket's directory when it ends. */
    pid_t starter;
    char *const *argv; /* how to run the command again */
} serve_settings;

/* Serves until told to stop. Under a service manager this process is the supervisor; otherwise it stays
 * as the fd holder, and runs the supervisor as its child. */
rlshm_result serve(const serve_settings *given);

/* `rlshm gpu-helper`, which only the supervisor starts. */
rlshm_result gpu_helper_run(void);
