/* Copying rows out: the reader's half of the protocol in rows.h. */
#pragma once

#include "replay/table.h"

#define NO_ROW (-1)

/* Copies the rows with these ids, which the window has, as they are stored: each field to its dense column,
 * unless that is NULL. The id of a row that was not there whole becomes NO_ROW. Returns how many did. */
size_t gather(const window *window, int64_t *ids, size_t count, char *const *columns);
