/* The fd holder: a small parent process, named rlshm-keeper, that stands in for systemd. It holds the
 * listening socket and the descriptors that the supervisor stores with it, and starts the supervisor again
 * whenever that ends. It maps no segment and talks to no client, so there is little in it to crash. */
#pragma once

#include "supervisor/serve.h"

/* Returns once the supervisor has stopped for good, or has failed to start. */
rlshm_result fd_holder_run(const serve_settings *settings, int signal_fd);
