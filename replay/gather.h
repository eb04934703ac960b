/* Copying rows out: the reader's half of the protocol in rows.h. */
#pragma once

#include "replay/table.h"

#define NO_ROW (-1)

/* The bytes that a row has in a column of gather(). */
static inline uint64_t gathered_bytes(const field *field) {
    return field->frames ? field->stored_bytes : field->bytes;
}

/* Copies rows as they are stored: each field to its dense column, unless that is NULL. The ids must be in the
 * window. If a row is missing or was overwritten meanwhile, its id becomes NO_ROW. Returns the number of such
 * rows. */
size_t gather(const window *window, int64_t *ids, size_t count, char *const *columns);
