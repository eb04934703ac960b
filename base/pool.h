/* A pool of helper threads for large copies. The threads start on first use and sleep when idle. */
#pragma once

#include "base/base.h"

/* Below this many bytes, waking a helper costs more than it saves. */
#define POOL_WORTH_BYTES (2 * MIB)
/* How many bytes a caller should put in one piece. */
#define POOL_PIECE_BYTES (256 * KIB)
/* The same for the small copies of a series, which are worth sharing from two pieces on. */
#define POOL_SERIES_PIECE_BYTES (64 * KIB)

/* True while this thread makes one of a series of copies that are large together, as a streamed publish does.
 * They bypass the cache, and the helpers stay awake for a moment after each, so that small copies can be
 * shared too. */
extern _Thread_local bool pool_in_series;

/* Calls work(context, i) for each i below `pieces`, in no fixed order, and returns when all are done. The
 * calling thread works too. It works alone if `bytes`, the size of all pieces, is small or if the helpers are
 * busy. */
void pool_run(void (*work)(void *context, size_t piece), void *context, size_t pieces, uint64_t bytes);
