/* Text, bytes and ragged fields in a tensordict folder. Each is a TensorDict of two tensors: `values`, padded
 * with zeros to the longest, and `lengths`. So tensordict and TorchRL index it as they do any other field. */
#include <unistd.h>

#include "tools/convert/exchange.h"

struct value_spool {
    const char *directory, *path;
    FILE *file;
    size_t item_bytes, count;
    int64_t *lengths;
};

value_spool *value_spool_new(const char *directory, const rlshm_node *field, size_t most_rows) {
    value_spool *spool = allocate(1, sizeof *spool);
    *spool = (value_spool){.directory = directory,
                           .path = text_of("%s/unpadded", directory),
                           .item_bytes = row_bytes(&field->array),
                           .lengths = allocate(most_rows, sizeof *spool->lengths)};
    spool->file = fopen(spool->path, "w+e");
    if (!spool->file || unlink(spool->path) < 0)
        die("cannot write %s: %m", spool->path);
    return spool;
}

size_t value_spool_add(value_spool *spool, const rlshm_value *values, size_t count) {
    size_t total = 0;
    for (const rlshm_value *value = values; value < values + count; value++) {
        size_t bytes = (size_t)value->length * spool->item_bytes;
        if (bytes && fwrite(value->data, bytes, 1, spool->file) != 1)
            die("cannot write %s: %m", spool->path);
        spool->lengths[spool->count++] = value->length;
        total += bytes;
    }
    return total;
}

/* The padding is never written, so a file system gives it no room. */
int64_t value_spool_finish(value_spool *spool, size_t rows) {
    const char *path = text_of("%s/" VALUES_KEY ".memmap", spool->directory);
    int64_t longest = 1; /* tensordict cannot map an empty file */
    for (size_t i = 0; i < spool->count; i++)
        longest = spool->lengths[i] > longest ? spool->lengths[i] : longest;
    size_t width = (size_t)longest * spool->item_bytes;
    char *value = allocate(width, 1);
    write_at(text_of("%s/" LENGTHS_KEY ".memmap", spool->directory), spool->lengths,
             spool->count * sizeof(int64_t), 0, rows * sizeof(int64_t));
    write_at(path, "", 0, 0, rows * width);
    if (fseek(spool->file, 0, SEEK_SET) != 0)
        die("cannot write %s: %m", spool->path);
    for (size_t i = 0; i < spool->count; i++) {
        size_t bytes = (size_t)spool->lengths[i] * spool->item_bytes;
        if (bytes && fread(value, bytes, 1, spool->file) != 1)
            die("cannot read %s back: %m", spool->path);
        if (bytes)
            write_at(path, value, bytes, i * width, 0);
    }
    free(value);
    fclose(spool->file);
    return longest;
}

static const char *const form_names[] = {
    [RLSHM_FORM_TEXT] = "text", [RLSHM_FORM_BYTES] = "bytes", [RLSHM_FORM_RAGGED] = "ragged"};

const char *variable_form_name(const rlshm_node *node) {
    return RLSHM_IS_VARIABLE(node) ? form_names[node->form] : NULL;
}

void variable_field_join(folder *whole, size_t node, const char *form, const char *directory) {
    rlshm_node *own = (rlshm_node *)&whole->tree.nodes[node],
               joined = {.key = own->key, .form = RLSHM_FORM_TEXT};
    while (strcmp(form, variable_form_name(&joined)) != 0)
        if (++joined.form > RLSHM_FORM_RAGGED)
            die("%s is marked as %s, which is not text, bytes or ragged", directory, form);
    const rlshm_array *lengths = NULL;
    for (const rlshm_node *child = own + 1; child < whole->tree.nodes + whole->tree.count; child++) {
        if (child->kind == RLSHM_ARRAY && strcmp(child->key, VALUES_KEY) == 0)
            joined.array = child->array;
        if (child->kind == RLSHM_ARRAY && strcmp(child->key, LENGTHS_KEY) == 0)
            lengths = &child->array;
    }
    int axes = joined.array.ndim - whole->batch_axes;
    if (whole->tree.count != node + 3 || !lengths || lengths->dtype != RLSHM_INT64 ||
        lengths->ndim != whole->batch_axes || axes < 1 ||
        (joined.form != RLSHM_FORM_RAGGED && (axes != 1 || joined.array.dtype != RLSHM_UINT8)))
        die("%s is marked as %s, and does not have just the " VALUES_KEY " and " LENGTHS_KEY
            " of such a field",
            directory, form);
    const int64_t *each = whole->lengths[node] = lengths->data;
    int64_t longest = joined.array.shape[whole->batch_axes];
    for (size_t i = 0; i < element_count(lengths); i++)
        if (each[i] < 0 || each[i] > longest)
            die("%s has the length %" PRId64 " at %zu, and its values have %" PRId64, directory, each[i], i,
                longest);
    *own = joined;
    whole->tree.count = node + 1;
}
