/* Checks the arrays that a caller passes against a table's fields, and presents them as strided columns. */
#pragma once

#include "replay/layout.h"

/* The axes that every array of a call has before the field's own shape, such as [envs, steps]. */
typedef struct {
    int ndim;
    int64_t shape[2];
} leading_axes;

static inline int64_t leading_rows(const leading_axes *lead) {
    return lead->ndim == 0 ? 1 : lead->ndim == 1 ? lead->shape[0] : lead->shape[0] * lead->shape[1];
}

rlshm_result leading_check(const leading_axes *lead);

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

/* Checks the types and shapes of rows to write, without reading them. */
rlshm_result columns_check_input(const table_layout *layout, const rlshm_array *arrays,
                                 const leading_axes *lead);
/* Gives a column for each field. An array that has another type or irregular strides is converted into
 * `staging`. That happens before any row is claimed, so a value that does not fit leaves the table
 * unchanged. */
rlshm_result columns_for_write(const table_layout *layout, const rlshm_array *arrays,
                               const leading_axes *lead, staging *staging, column *out);
/* Frees the staging area if it has grown large. */
void staging_trim(staging *staging);

/* Fails unless each output array is contiguous and has exactly its field's type and shape. */
rlshm_result columns_check_output(const table_layout *layout, const rlshm_array *arrays,
                                  const leading_axes *lead);
