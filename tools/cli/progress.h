/* One line of progress on standard error, if that is a terminal. */
#pragma once

#include "rlshm.h"

void progress_show(const char *what, uint64_t done_bytes, uint64_t total_bytes);
void progress_clear(void);

/* Shows what the supervisor is doing for a job, from a thread, until progress_unfollow(). */
void progress_follow(const char *socket, const char *job);
void progress_unfollow(void);
