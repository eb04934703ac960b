/* Asking the kernel whether a segment is still mapped anywhere.
 *
 * Each client maps a segment through an open file description of its own, which holds a shared lock on
 * one byte, and then closes the descriptor. The mapping alone keeps the description, and so the lock,
 * alive. The lock goes exactly when the memory can no longer be touched: at munmap, exit or exec, in the
 * last process that inherited the mapping. A stopped process keeps it, and no pid is involved.
 */
#pragma once

#include "base/base.h"

typedef enum {
    PRESENCE_MAPPED, /* any mapping */
    PRESENCE_VIEWED, /* contents that must not change: a view, which a forked child keeps, or a snapshot */
} presence;

/* A new description of `fd` that holds every lock up to `level`. */
rlshm_result presence_lend(int fd, presence level, bool read_only, int *lent);
bool presence_held(int fd, presence level);
/* Blocks until nothing that was lent is left. */
void presence_await_none(int fd);
