#include "replay/fields/variable.h"

#include <pthread.h>

#include "replay/fields/ends.h"
#include "tensor/codec.h"

#define SLAB_BYTES (64 * KIB)

static bool is_named_ragged(const table_spec *spec, const rlshm_tree *row, size_t node) {
    char path[MAX_EXTRAS_BYTES];
    for (const char *branch = NULL; (branch = spec_next_extra(spec, EXTRA_RAGGED, branch));)
        if (path_is_within(rlshm_tree_path(row, node, path, sizeof path), branch))
            return true;
    return false;
}

rlshm_result schema_of_row(const table_spec *spec, const rlshm_tree *row, rlshm_tree **out) {
    static const int64_t empty = 0;
    TRY(tree_check(row));
    AUTO_FREE rlshm_node *nodes = malloc(row->count * sizeof *nodes);
    if (!nodes)
        return fail_memory();
    memcpy(nodes, row->nodes, row->count * sizeof *nodes);
    for (rlshm_node *node = nodes; node < nodes + row->count; node++)
        if (node->kind == RLSHM_TEXT || node->kind == RLSHM_BYTES)
            *node = (rlshm_node){.kind = RLSHM_ARRAY,
                                 .key = node->key,
                                 .index = node->index,
                                 .array = {NULL, RLSHM_UINT8, 1, &empty},
                                 .form = node->kind == RLSHM_TEXT ? RLSHM_FORM_TEXT : RLSHM_FORM_BYTES};
    TRY(tree_clone(&(rlshm_tree){nodes, row->count}, out));
    for (size_t i = 0; i < row->count; i++) {
        rlshm_node *node = (rlshm_node *)&(*out)->nodes[i];
        bool is_array =
            node->kind == RLSHM_ARRAY && node->form != RLSHM_FORM_TEXT && node->form != RLSHM_FORM_BYTES;
        if (!is_array || (node->form != RLSHM_FORM_RAGGED && !is_named_ragged(spec, row, i)))
            continue;
        if (node->array.ndim == 0)
            return fail(RLSHM_E_SCHEMA, "field %s is in ragged=, so it needs an axis", PATH_TEXT(row, i));
        node->form = RLSHM_FORM_RAGGED;
        *(int64_t *)node->array.shape = 0;
    }
    return RLSHM_OK;
}

rlshm_array field_like(const rlshm_node *node) {
    static const int64_t words = sizeof(rlshm_value) / sizeof(int64_t);
    return RLSHM_IS_VARIABLE(node) ? (rlshm_array){NULL, RLSHM_INT64, 1, &words} : node->array;
}

rlshm_result values_check(const table_layout *layout, const column *columns, size_t rows,
                          const uint8_t *mask) {
    for (size_t f = 0; f < layout->field_count; f++) {
        const field *field = &layout->fields[f];
        uint64_t item_bytes = field->frames ? layout->frames.item_bytes[field->stack] : 0;
        for (size_t i = 0; item_bytes && i < rows; i++) {
            rlshm_value value;
            memcpy(&value, columns[f].data + (int64_t)i * columns[f].stride, sizeof value);
            if ((!mask || mask[i]) && ((uint64_t)value.length > RLSHM_MAX_VALUE_BYTES / item_bytes ||
                                       (value.length && !value.data)))
                return fail(
                    RLSHM_E_SCHEMA, "field %s has a value of length %" PRId64 ", and one has at most %d MiB",
                    PATH_TEXT(layout->schema, field->node), value.length, RLSHM_MAX_VALUE_BYTES >> 20);
        }
    }
    return RLSHM_OK;
}

/* ---- The memory of values that were read ---- */

typedef struct slab {
    struct slab *older;
    size_t used, size;
    _Alignas(16) char bytes[];
} slab;

static pthread_key_t slabs_key;

static void slabs_free(void *newest) {
    for (slab *each = newest, *older; each; each = older) {
        older = each->older;
        free(each);
    }
}

__attribute__((constructor)) static void slabs_key_init(void) {
    if (pthread_key_create(&slabs_key, slabs_free) != 0)
        slabs_key = (pthread_key_t)-1;
}

void *value_allocate(size_t bytes) {
    slab *newest = pthread_getspecific(slabs_key);
    bytes = round_up(bytes, 16);
    if (!newest || bytes > newest->size - newest->used) {
        slab *made = malloc(sizeof *made + MAX(bytes, SLAB_BYTES));
        if (!made || pthread_setspecific(slabs_key, made) != 0) {
            free(made);
            return NULL;
        }
        *made = (slab){.older = newest, .size = MAX(bytes, SLAB_BYTES)};
        newest = made;
    }
    newest->used += bytes;
    return newest->bytes + newest->used - bytes;
}

void rlshm_values_release(void) {
    slabs_free(pthread_getspecific(slabs_key));
    pthread_setspecific(slabs_key, NULL);
}
