/* The small parent that stands in for systemd. It holds the listening socket and the descriptors that the
 * supervisor parks with it, and starts the supervisor again whenever that ends. It maps nothing and talks
 * to no client, so there is little in it to crash. */
#pragma once

#include "supervisor/serve.h"

rlshm_result fd_holder_run(const serve_settings *settings, int signal_fd);
