#include "replay/columns.h"

#include "base/error.h"

#define KEPT_STAGING_BYTES (16 * MIB)

rlshm_result leading_check(const leading_axes *lead) {
    int64_t rows = 1;
    for (int axis = 0; axis < lead->ndim; axis++)
        if (lead->shape[axis] < 0 || lead->shape[axis] > INT32_MAX || (rows *= lead->shape[axis]) > INT32_MAX)
            return fail(RLSHM_E_SCHEMA, "one call moves 0 to %d rows", INT32_MAX);
    return RLSHM_OK;
}

ALWAYS_INLINE bool has_shape(const rlshm_array *array, const field *field, const leading_axes *lead) {
    return array_has_shape(array, lead->ndim, &field->like) &&
           (lead->ndim < 1 || array->shape[0] == lead->shape[0]) &&
           (lead->ndim < 2 || array->shape[1] == lead->shape[1]);
}

static rlshm_result fail_mismatch(const table_layout *layout, const field *field, const rlshm_array *array,
                                  const leading_axes *lead, const char *subject) {
    if (lead->ndim == 0)
        return fail(RLSHM_E_SCHEMA, "field %s is %s, but this row has %s",
                    PATH_TEXT(layout->schema, field->node), ARRAY_TEXT(&field->like), ARRAY_TEXT(array));
    int64_t shape[RLSHM_MAX_DIMS];
    rlshm_array wanted = {.dtype = field->like.dtype, .ndim = lead->ndim + field->like.ndim, .shape = shape};
    for (int axis = 0; axis < wanted.ndim; axis++)
        shape[axis] = axis < lead->ndim ? lead->shape[axis] : field->like.shape[axis - lead->ndim];
    return fail(RLSHM_E_SCHEMA, "field %s is %s, so %s must have %s, not %s",
                PATH_TEXT(layout->schema, field->node), ARRAY_TEXT(&field->like), subject,
                ARRAY_TEXT(&wanted), ARRAY_TEXT(array));
}

/* Makes a column that points into the caller's array. Returns false if the array has to be staged instead. */
ALWAYS_INLINE bool borrow(const rlshm_array *array, const field *field, const leading_axes *lead,
                          column *out) {
    *out = (column){array->data, (int64_t)field->bytes};
    if (array->dtype != field->like.dtype)
        return false;
    if (!array->strides || field->bytes == 0)
        return true;
    int64_t element = (int64_t)rlshm_dtype_size(array->dtype);
    return array_axes_merge(array, lead->ndim, array->ndim, false, &element) &&
           array_axes_merge(array, 0, lead->ndim, true, &out->stride);
}

static rlshm_result stage(const table_layout *layout, const rlshm_array *arrays, const leading_axes *lead,
                          staging *staging, column *out) {
    char *next = staging->bytes;
    for (size_t i = 0; i < layout->field_count; i++) {
        const field *field = &layout->fields[i];
        if (borrow(&arrays[i], field, lead, &out[i]))
            continue;
        rlshm_array copy = {next, field->like.dtype, arrays[i].ndim, arrays[i].shape, NULL};
        if (!array_copy_range(&copy, &arrays[i], 0, array_elements(&copy), false))
            return fail(RLSHM_E_SCHEMA, "field %s is %s, and a value given as %s does not fit it",
                        PATH_TEXT(layout->schema, field->node), ARRAY_TEXT(&field->like),
                        rlshm_dtype_name(arrays[i].dtype));
        out[i] = (column){next, (int64_t)field->bytes};
        next += array_bytes(&copy);
    }
    return RLSHM_OK;
}

static rlshm_result check_conversion(const table_layout *layout, const field *field,
                                     const rlshm_array *array) {
    if (dtype_converts(field->like.dtype, array->dtype))
        return RLSHM_OK;
    return fail(RLSHM_E_SCHEMA,
                "field %s is %s, and %s does not convert to that; the first row or like= fixed the type",
                PATH_TEXT(layout->schema, field->node), ARRAY_TEXT(&field->like), ARRAY_TEXT(array));
}

rlshm_result columns_check_input(const table_layout *layout, const rlshm_array *arrays,
                                 const leading_axes *lead) {
    for (size_t i = 0; i < layout->field_count; i++) {
        if (!has_shape(&arrays[i], &layout->fields[i], lead))
            return fail_mismatch(layout, &layout->fields[i], &arrays[i], lead, "these rows");
        TRY(check_conversion(layout, &layout->fields[i], &arrays[i]));
    }
    return RLSHM_OK;
}

rlshm_result columns_for_write(const table_layout *layout, const rlshm_array *arrays,
                               const leading_axes *lead, staging *staging, column *out) {
    uint64_t staged_row_bytes = 0, size;
    for (size_t i = 0; i < layout->field_count; i++) {
        const field *field = &layout->fields[i];
        const rlshm_array *array = &arrays[i];
        if (UNLIKELY(!has_shape(array, field, lead)))
            return fail_mismatch(layout, field, array, lead, "these rows");
        if (LIKELY(borrow(array, field, lead, &out[i])))
            continue;
        TRY(check_conversion(layout, field, array));
        staged_row_bytes += field->bytes;
    }
    if (LIKELY(staged_row_bytes == 0) || leading_rows(lead) == 0)
        return RLSHM_OK;
    if (__builtin_mul_overflow(staged_row_bytes, leading_rows(lead), &size))
        return fail_memory();
    if (size > staging->size) {
        free(staging->bytes);
        staging->bytes = malloc(size);
        staging->size = staging->bytes ? size : 0;
    }
    return staging->bytes ? stage(layout, arrays, lead, staging, out) : fail_memory();
}

void staging_trim(staging *staging) {
    if (staging->size > KEPT_STAGING_BYTES) {
        free(staging->bytes);
        *staging = (typeof(*staging)){0};
    }
}

rlshm_result columns_check_output(const table_layout *layout, const rlshm_array *arrays,
                                  const leading_axes *lead) {
    TRY(leading_check(lead));
    for (size_t i = 0; i < layout->field_count; i++) {
        const field *field = &layout->fields[i];
        if (UNLIKELY(!has_shape(&arrays[i], field, lead) || arrays[i].dtype != field->like.dtype))
            return fail_mismatch(layout, field, &arrays[i], lead, "the output");
        if (UNLIKELY(arrays[i].strides && !array_is_dense(&arrays[i])))
            return fail(RLSHM_E_SCHEMA, "the output for field %s is not contiguous",
                        PATH_TEXT(layout->schema, field->node));
    }
    return RLSHM_OK;
}
