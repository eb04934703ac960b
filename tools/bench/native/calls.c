/* The calls of the C interface that the benchmark times. Timing them here leaves Python out. */
#include <rlshm.h>
#include <time.h>

enum { FIELDS_MAX = 16, AXES_MAX = 4 };

/* What the calls of one side work on. */
typedef struct {
    rlshm_job *job;
    rlshm_table *table;
    rlshm_weights *weights;
    rlshm_queue *queue;
    int64_t rows;
    size_t fields;
    rlshm_array arrays[FIELDS_MAX];
    int64_t shapes[FIELDS_MAX][AXES_MAX];
    rlshm_node nodes[FIELDS_MAX + 1];
    rlshm_tree tree;
} subject;

size_t subject_bytes(void) {
    return sizeof(subject);
}

/* Adds an array, both as a field of a batch and as an entry of a dict. `type` is one of NumPy's codes. */
bool subject_add(subject *it, const char *key, void *data, char type, int axes, const int64_t *shape) {
    if (it->fields == FIELDS_MAX || axes > AXES_MAX)
        return false;
    rlshm_array array = {.data = data, .ndim = axes, .shape = it->shapes[it->fields]};
    switch (type) {
    case '?':
        array.dtype = RLSHM_BOOL;
        break;
    case 'B':
        array.dtype = RLSHM_UINT8;
        break;
    case 'l':
        array.dtype = RLSHM_INT64;
        break;
    case 'f':
        array.dtype = RLSHM_FLOAT32;
        break;
    default:
        return false;
    }
    for (int axis = 0; axis < axes; axis++)
        it->shapes[it->fields][axis] = shape[axis];
    it->rows = axes ? shape[0] : 1;
    it->arrays[it->fields] = array;
    it->fields++;
    it->nodes[it->fields] = (rlshm_node){.key = key, .array = array};
    it->nodes[0] = (rlshm_node){.kind = RLSHM_DICT, .children = it->fields};
    it->tree = (rlshm_tree){.nodes = it->nodes, .count = it->fields + 1};
    return true;
}

/* Attaches at $RLSHM_SOCKET, and opens `name`. `kind` is the first letter of its kind. */
rlshm_result subject_open(subject *it, char kind, const char *name) {
    rlshm_result result = rlshm_attach("bench", NULL, &it->job, RLSHM_FOREVER);
    if (result != RLSHM_OK)
        return result;
    switch (kind) {
    case 't':
        return rlshm_table_open(it->job, name, NULL, &it->table, RLSHM_FOREVER);
    case 'w':
        return rlshm_weights_open(it->job, name, NULL, &it->weights, RLSHM_FOREVER);
    case 'q':
        return rlshm_queue_open(it->job, name, NULL, &it->queue, RLSHM_FOREVER);
    default:
        return RLSHM_OK;
    }
}

rlshm_result call_sample(subject *it) {
    return rlshm_table_sample(it->table, it->rows, it->arrays, NULL, RLSHM_FOREVER);
}

rlshm_result call_extend(subject *it) {
    return rlshm_table_extend(it->table, it->arrays, it->rows, NULL, NULL, RLSHM_FOREVER);
}

rlshm_result call_append(subject *it) {
    return rlshm_table_append(it->table, it->arrays, NULL, NULL, RLSHM_FOREVER);
}

rlshm_result call_publish(subject *it) {
    uint64_t version;
    return rlshm_weights_publish(it->weights, &it->tree, 0, &version, RLSHM_FOREVER);
}

rlshm_result call_pull(subject *it) {
    uint64_t version;
    return rlshm_weights_pull(it->weights, &it->tree, &version, NULL, RLSHM_FOREVER);
}

rlshm_result call_put(subject *it) {
    return rlshm_job_put(it->job, "key", &it->tree, RLSHM_FOREVER);
}

rlshm_result call_get(subject *it) {
    rlshm_view *value;
    rlshm_result result = rlshm_job_get(it->job, "key", NULL, &value, RLSHM_FOREVER);
    if (result == RLSHM_OK)
        rlshm_view_close(value);
    return result;
}

/* Puts a sample, takes it and acknowledges it. */
rlshm_result call_pass(subject *it) {
    rlshm_lease *lease;
    rlshm_result result = rlshm_queue_put(it->queue, &it->tree, NULL, 0, -1, NULL, RLSHM_FOREVER);
    if (result == RLSHM_OK)
        result = rlshm_queue_take(it->queue, 1, NULL, &lease, RLSHM_FOREVER);
    if (result != RLSHM_OK)
        return result;
    result = rlshm_lease_finish(lease, NULL, RLSHM_FOREVER);
    rlshm_lease_close(lease);
    return result;
}

/* Returns the seconds that `calls` calls take, or -1 if one fails. */
double time_calls(rlshm_result (*call)(subject *), subject *it, int calls) {
    struct timespec began, ended;
    clock_gettime(CLOCK_MONOTONIC, &began);
    for (int done = 0; done < calls; done++)
        if (call(it) != RLSHM_OK)
            return -1;
    clock_gettime(CLOCK_MONOTONIC, &ended);
    return (double)(ended.tv_sec - began.tv_sec) + 1e-9 * (double)(ended.tv_nsec - began.tv_nsec);
}
