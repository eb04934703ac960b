/* Checking the arrays that a caller passes against a table's fields. */
#pragma once

#include "replay/layout.h"

/* The leading axes that every array of a call has. */
typedef struct {
    int ndim;
    int64_t shape[2];
} leading;

static inline int64_t leading_rows(const leading *lead) {
    return lead->ndim == 0 ? 1 : lead->ndim == 1 ? lead->shape[0] : lead->shape[0] * lead->shape[1];
}

rlshm_result leading_check(const leading *lead);

/* One field of the rows to write, in the field's own type: row i is at data + i * stride. */
typedef struct {
    const char *data;
    int64_t stride;
} column;

/* Holds converted copies from one write to the next. */
typedef struct {
    char *bytes;
    size_t size;
} staging;

/* Arrays that are strided or of another type are converted into `staging` here, before any row is
 * claimed, so that a value which does not fit leaves the table as it was. */
rlshm_result columns_for_write(const table_layout *layout, const rlshm_array *arrays, const leading *lead,
                               staging *staging, column *out);
/* Frees the staging area if it has grown large. */
void staging_trim(staging *staging);

rlshm_result columns_check_output(const table_layout *layout, const rlshm_array *arrays, const leading *lead);
