/* Helper threads for large copies. They start on first use and sleep when idle. */
#pragma once

#include "base/base.h"

/* Below this many bytes, waking a helper costs more than it saves. */
#define POOL_WORTH_BYTES (2 * MIB)
/* A good amount of work for one piece. */
#define POOL_PIECE_BYTES (256 * KIB)

/* Calls work(context, i) for each i below `pieces`, and returns when all are done. The caller works too,
 * and alone if `bytes` is small or the helpers are busy. */
void pool_run(void (*work)(void *context, size_t piece), void *context, size_t pieces, uint64_t bytes);
