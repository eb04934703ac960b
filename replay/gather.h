/* Copying rows out: the reader's half of the protocol in rows.h. */
#pragma once

#include "replay/table.h"

#define NO_ROW (-1)

/* Copies the rows ids[first] to ids[end - 1], which the window has, to the same places in `outputs`. The
 * id of a row that was not there whole becomes NO_ROW. Returns how many did. */
size_t gather(const window *window, int64_t *ids, size_t first, size_t end, const rlshm_array *outputs);
