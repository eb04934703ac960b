/* Presence locks let the supervisor ask the kernel whether a segment is still mapped anywhere.
 *
 * Each client maps a segment through an open file description of its own, which holds a shared lock on one
 * byte for each level, and then closes the descriptor. The mapping alone keeps the description, and so the
 * lock, alive. The kernel drops the lock exactly when the memory can no longer be touched: at munmap, exit or
 * exec, in the last process that inherited the mapping. A stopped process keeps its lock, and no pid is
 * involved. */
#pragma once

#include "base/base.h"

typedef enum {
    PRESENCE_MAPPED, /* any mapping */
    PRESENCE_VIEWED, /* the contents must not change: a view, which a forked child keeps, or a snapshot */
} presence;

/* Opens a new description of the file behind `fd`, which holds the locks of every level up to `level`. */
rlshm_result presence_open(int fd, presence level, bool read_only, int *presence_fd);
/* Whether any such description still holds the lock of this level. Returns true if the kernel cannot say. */
bool presence_held(int fd, presence level);
/* Blocks until every description that presence_open() made of this file is gone. */
void presence_await_none(int fd);
