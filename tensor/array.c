#include "tensor/array.h"

#include "base/error.h"
#include "base/pool.h"
#include "base/text.h"
#include "base/wait.h"
#include "tensor/copy.h"

rlshm_result array_check(const rlshm_array *array) {
    if (!dtype_valid(array->dtype))
        return fail(RLSHM_E_SCHEMA, "%d is not an rlshm_dtype", (int)array->dtype);
    if (array->device < RLSHM_HOST || array->device > RLSHM_MAX_GPUS)
        return fail(RLSHM_E_SCHEMA, "%d is not a device", array->device);
    if (array->ndim < 0 || array->ndim > RLSHM_MAX_DIMS || (array->ndim > 0 && !array->shape))
        return fail(RLSHM_E_SCHEMA, "an array has a shape of 0 to %d axes", RLSHM_MAX_DIMS);
    uint64_t bytes = rlshm_dtype_size(array->dtype);
    for (int axis = 0; axis < array->ndim; axis++) {
        int64_t extent = array->shape[axis];
        if (extent < 0 || __builtin_mul_overflow(bytes, MAX(extent, 1), &bytes) || bytes > MAX_ARRAY_BYTES)
            return fail(RLSHM_E_SCHEMA, "%s is not a shape of at most %s", ARRAY_TEXT(array),
                        SIZE_TEXT(MAX_ARRAY_BYTES));
    }
    return RLSHM_OK;
}

bool array_axes_merge(const rlshm_array *array, int first, int end, bool any_stride, int64_t *stride) {
    int64_t inner = 1;
    for (int axis = end - 1; axis >= first; inner *= array->shape[axis--]) {
        if (array->shape[axis] == 1)
            continue;
        if (any_stride && inner == 1)
            *stride = array->strides[axis];
        else if (array->strides[axis] != inner * *stride)
            return false;
    }
    return true;
}

bool array_is_dense(const rlshm_array *array) {
    int64_t size = (int64_t)rlshm_dtype_size(array->dtype);
    return !array->strides || array_axes_merge(array, 0, array->ndim, false, &size) ||
           array_elements(array) == 0;
}

void array_strides(const rlshm_array *array, int64_t *strides) {
    int64_t dense = (int64_t)rlshm_dtype_size(array->dtype);
    for (int axis = array->ndim - 1; axis >= 0; dense *= array->shape[axis--])
        strides[axis] = array->strides && array->shape[axis] > 1 ? array->strides[axis] : dense;
}

int array_compare_memory(const rlshm_array *a, const rlshm_array *b) {
    if (a->data != b->data)
        return COMPARE((uintptr_t)a->data, (uintptr_t)b->data);
    if (a->dtype != b->dtype || a->ndim != b->ndim)
        return a->dtype != b->dtype ? COMPARE(a->dtype, b->dtype) : COMPARE(a->ndim, b->ndim);
    int64_t a_strides[RLSHM_MAX_DIMS], b_strides[RLSHM_MAX_DIMS];
    size_t bytes = (size_t)a->ndim * sizeof(int64_t);
    array_strides(a, a_strides);
    array_strides(b, b_strides);
    int order = bytes ? memcmp(a->shape, b->shape, bytes) : 0;
    return order ? order : memcmp(a_strides, b_strides, bytes);
}

array_text array_format(const rlshm_array *array) {
    array_text out;
    const char *type = rlshm_dtype_name(array->dtype);
    int used = snprintf(out.text, sizeof out.text, "%s", type ? type : "an unknown type");
    int ndim = array->shape ? MIN(array->ndim, RLSHM_MAX_DIMS) : 0;
    for (int axis = 0; axis < ndim && used < (int)sizeof out.text; axis++)
        used += snprintf(out.text + used, sizeof out.text - (size_t)used, "%s%" PRId64 "%s",
                         axis ? ", " : "[", array->shape[axis], axis + 1 == ndim ? "]" : "");
    return out;
}

/* The shape and both sets of strides for one copy. Axes that are contiguous in both arrays are merged. Axis 0
 * is the innermost. */
typedef struct {
    int ndim;
    int64_t shape[RLSHM_MAX_DIMS + 1], to[RLSHM_MAX_DIMS + 1], from[RLSHM_MAX_DIMS + 1];
} copy_plan;

static void copy_plan_init(copy_plan *plan, const rlshm_array *to, const rlshm_array *from) {
    int64_t to_strides[RLSHM_MAX_DIMS] = {0}, from_strides[RLSHM_MAX_DIMS] = {0};
    array_strides(to, to_strides);
    array_strides(from, from_strides);
    int last = 0;
    plan->shape[0] = 1;
    plan->to[0] = plan->from[0] = 0;
    for (int axis = to->ndim - 1; axis >= 0; axis--) {
        int64_t inner = plan->shape[last];
        if (to->shape[axis] == 1)
            continue;
        if (inner > 1 && to_strides[axis] == inner * plan->to[last] &&
            from_strides[axis] == inner * plan->from[last]) {
            plan->shape[last] *= to->shape[axis];
            continue;
        }
        last += inner > 1;
        plan->shape[last] = to->shape[axis];
        plan->to[last] = to_strides[axis];
        plan->from[last] = from_strides[axis];
    }
    plan->ndim = last + 1;
}

bool array_copy_range(const rlshm_array *to, const rlshm_array *from, uint64_t first, uint64_t end,
                      bool bypasses_cache) {
    int64_t size = (int64_t)rlshm_dtype_size(to->dtype);
    if (first < end && to->dtype == from->dtype && !to->strides && !from->strides) {
        copy_either_way((char *)to->data + first * (uint64_t)size,
                        (char *)from->data + first * (uint64_t)size, (end - first) * (uint64_t)size,
                        bypasses_cache);
        return true;
    }
    copy_plan plan;
    copy_plan_init(&plan, to, from);
    bool fits = true, plain = to->dtype == from->dtype && plan.to[0] == size && plan.from[0] == size;
    while (first < end) {
        strided_run target = {.data = to->data, .stride = plan.to[0], .dtype = to->dtype};
        strided_run source = {.data = from->data, .stride = plan.from[0], .dtype = from->dtype};
        uint64_t count = MIN(end - first, (uint64_t)plan.shape[0] - first % (uint64_t)plan.shape[0]);
        int64_t rest = (int64_t)first;
        for (int axis = 0; axis < plan.ndim && rest > 0; rest /= plan.shape[axis++]) {
            target.data += rest % plan.shape[axis] * plan.to[axis];
            source.data += rest % plan.shape[axis] * plan.from[axis];
        }
        if (plain && bypasses_cache)
            copy_nontemporal(target.data, source.data, count * (uint64_t)size);
        else if (plain)
            memcpy(target.data, source.data, count * (uint64_t)size);
        else
            fits &= dtype_convert(target, source, count);
        first += count;
    }
    return fits;
}

/* Where a piece starts. It ends where the next starts, so it is a part of a large array or several small
 * ones. */
typedef struct {
    size_t pair;
    uint64_t element;
} piece_start;

typedef struct {
    const array_pair *pairs;
    piece_start *starts;
    bool bypasses_cache;
    piece_visitor *visit;
    void *context;
} piecewise_work;

/* Stores that bypass the cache need a fence, which costs more than they save on a small array. */
#define LEAST_NONTEMPORAL_BYTES (4 * KIB)

static void visit_piece(void *context, size_t piece) {
    const piecewise_work *work = context;
    piece_start end = work->starts[piece + 1];
    for (piece_start at = work->starts[piece]; at.pair < end.pair || at.element < end.element;
         at = (piece_start){.pair = at.pair + 1}) {
        const rlshm_array *to = &work->pairs[at.pair].to;
        uint64_t last = at.pair == end.pair ? end.element : array_elements(to);
        if (at.element < last)
            work->visit(work->context, at.pair, at.element, last,
                        work->bypasses_cache && array_bytes(to) >= LEAST_NONTEMPORAL_BYTES);
        if (at.pair == end.pair)
            return;
    }
}

rlshm_result array_each_piece(const array_pair *pairs, size_t count, piece_visitor *visit, void *context) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += array_bytes(&pairs[i].to);
    uint64_t piece_bytes =
        pool_in_series && bytes < POOL_WORTH_BYTES ? POOL_SERIES_PIECE_BYTES : POOL_PIECE_BYTES;
    piece_start few[16];
    size_t most = 3 * (bytes / piece_bytes) + 2, pieces = 0;
    AUTO_FREE piece_start *many = most > COUNT_OF(few) ? malloc(most * sizeof *many) : NULL;
    piece_start *starts = most > COUNT_OF(few) ? many : few;
    if (!starts)
        return fail_memory();
    for (uint64_t i = 0, filled = piece_bytes; i < count; i++) {
        uint64_t size = array_bytes(&pairs[i].to);
        if (size < piece_bytes && filled < piece_bytes) {
            filled += size;
            continue;
        }
        for (uint64_t at = 0; at == 0 || at < size; at += piece_bytes)
            starts[pieces++] = (piece_start){.pair = i, .element = at / rlshm_dtype_size(pairs[i].to.dtype)};
        filled = size;
    }
    starts[pieces] = (piece_start){.pair = count};
    if (bytes >= LONG_COPY_BYTES)
        will_block();
    piecewise_work work = {.pairs = pairs,
                           .starts = starts,
                           .bypasses_cache = pool_in_series || bytes >= NONTEMPORAL_COPY_BYTES,
                           .visit = visit,
                           .context = context};
    pool_run(visit_piece, &work, pieces, bytes);
    return RLSHM_OK;
}

static void copy_piece(void *pairs, size_t index, uint64_t first, uint64_t end, bool bypasses_cache) {
    const array_pair *pair = (array_pair *)pairs + index;
    array_copy_range(&pair->to, &pair->from, first, end, bypasses_cache);
}

rlshm_result array_copy_all(const array_pair *pairs, size_t count) {
    return array_each_piece(pairs, count, copy_piece, (void *)pairs);
}

rlshm_result bytes_copy(void *to, const void *from, uint64_t bytes) {
    int64_t size = (int64_t)bytes;
    array_pair pair = {.to = {.data = to, .dtype = RLSHM_UINT8, .ndim = 1, .shape = &size},
                       .from = {.data = (void *)from, .dtype = RLSHM_UINT8, .ndim = 1, .shape = &size}};
    return array_copy_all(&pair, 1);
}

rlshm_array array_narrow(const rlshm_array *whole, const int64_t *offset, const int64_t *shape,
                         int64_t *strides) {
    rlshm_array part = {.data = whole->data,
                        .dtype = whole->dtype,
                        .ndim = whole->ndim,
                        .shape = shape,
                        .strides = strides,
                        .device = whole->device};
    array_strides(whole, strides);
    for (int axis = 0; axis < whole->ndim && array_elements(&part) > 0; axis++)
        part.data = (char *)part.data + offset[axis] * strides[axis];
    return part;
}
