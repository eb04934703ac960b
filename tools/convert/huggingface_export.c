/* Writing a version as a Hugging Face model folder. */
#include "tools/convert/huggingface.h"

/* Lists the arrays of bytes whose keys start with `prefix`, by the rest of the key. */
static named_arrays files_in(const rlshm_tree *tree, const char *prefix) {
    named_arrays files = {0};
    for (const size_t *at = array_nodes(tree); *at; at++) {
        const rlshm_node *node = &tree->nodes[*at];
        if (node->key && strncmp(node->key, prefix, strlen(prefix)) == 0 && node->array.dtype == RLSHM_UINT8)
            named_arrays_add(&files, (rlshm_node){.key = node->key + strlen(prefix), .array = node->array});
    }
    return files;
}

static named_arrays imported_files(const target *from) {
    rlshm_view *stored;
    rlshm_result result = rlshm_job_view(from->job, text_of(FILE_PREFIX "%s", from->name), &stored, 0);
    if (result == RLSHM_E_NOT_FOUND)
        return (named_arrays){0};
    must(result);
    return files_in(rlshm_view_tree(stored), "");
}

/* Returns false if the weights now hold another kind of model than was imported, or have another
 * vocabulary. */
static bool can_share_tokenizer(const json_t *config, const json_t *imported) {
    static const char *const keys[] = {"model_type", "vocab_size", NULL};
    for (const char *const *key = keys; *key; key++) {
        const json_t *own = json_object_get(config, *key), *other = json_object_get(imported, *key);
        if (own && other && !json_equal(own, other))
            return false;
    }
    return true;
}

/* Writes the version's own configs, and any other file that an import brought. Returns the config. */
static json_t *write_model_files(const target *from, const rlshm_view *view, const char *path) {
    named_arrays own = files_in(rlshm_view_whole_tree(view), FILE_PREFIX), imported = imported_files(from);
    const rlshm_array *own_config = array_named(own, CONFIG_FILE),
                      *imported_config = array_named(imported, CONFIG_FILE);
    if (!own_config && !imported_config)
        die("version %" PRIu64 " of \"%s\" came with no " CONFIG_FILE ": publish the transformers model "
            "itself, not its state dict, or export with --format safetensors",
            rlshm_view_version(view), from->name);
    json_t *config = config_parse(own_config ? own_config : imported_config, "the stored " CONFIG_FILE);
    if (imported_config &&
        !can_share_tokenizer(config, config_parse(imported_config, "the imported " CONFIG_FILE))) {
        print_error("the imported tokenizer is left out: it is for another model_type or vocab_size");
        imported = (named_arrays){0};
    }
    for (const char *const *name = model_files; *name; name++) {
        const rlshm_array *file = array_named(own, *name);
        if (!file)
            file = array_named(imported, *name);
        if (file)
            write_at(text_of("%s/%s", path, *name), file->data, bytes_of(file), 0, 0);
    }
    return config;
}

/* Leaves out an output layer that is the same memory as another array. Other ties are written twice, because
 * only the model's class knows which of the names a folder must have. */
static named_arrays without_tied_head(named_arrays arrays) {
    const rlshm_array *head = array_named(arrays, HEAD_NAME);
    named_arrays rest = {0};
    bool is_tied = false;
    for (size_t i = 0; head && i < arrays.count; i++) {
        const rlshm_array *other = &arrays.nodes[i].array;
        if (other == head)
            continue;
        is_tied |= other->data == head->data && bytes_of(other) == bytes_of(head);
        named_arrays_add(&rest, arrays.nodes[i]);
    }
    return is_tied ? rest : arrays;
}

/* Cuts the list into runs of at most `shard_bytes`, and returns how many. A larger array is a run alone. */
static size_t cut_into_shards(named_arrays arrays, uint64_t shard_bytes, named_arrays *shards) {
    size_t count = 0, filled_bytes = 0;
    for (size_t i = 0; i < arrays.count; i++) {
        size_t bytes = bytes_of(&arrays.nodes[i].array);
        if (count == 0 || filled_bytes + bytes > shard_bytes) {
            shards[count++].nodes = &arrays.nodes[i];
            filled_bytes = 0;
        }
        shards[count - 1].count++;
        filled_bytes += bytes;
    }
    return count;
}

static void write_shards(const char *path, const named_arrays *shards, size_t count, uint64_t version) {
    json_t *map = json_object();
    size_t total_bytes = 0;
    for (size_t s = 0; s < count; s++) {
        const char *file = text_of("model-%05zu-of-%05zu.safetensors", s + 1, count);
        safetensors_write(text_of("%s/%s", path, file), shards[s], version, NULL);
        for (const rlshm_node *node = shards[s].nodes; node < shards[s].nodes + shards[s].count; node++) {
            if (json_object_get(map, node->key))
                die("two entries would have the name %s", node->key);
            json_object_set_new(map, node->key, json_string(file));
            total_bytes += bytes_of(&node->array);
        }
    }
    write_json(text_of("%s/" INDEX_FILE, path),
               json_pack("{s{sI} so}", "metadata", "total_size", (json_int_t)total_bytes, "weight_map", map));
}

size_t huggingface_export(const target *from, const rlshm_view *view, const char *path,
                          uint64_t shard_bytes) {
    named_arrays arrays = named_arrays_of(rlshm_view_tree(view));
    make_directory(path);
    if (config_ties_head(write_model_files(from, view, path)))
        arrays = without_tied_head(arrays);
    named_arrays *shards = allocate(arrays.count, sizeof *shards);
    size_t count = cut_into_shards(arrays, shard_bytes, shards);
    if (count > 1)
        write_shards(path, shards, count, rlshm_view_version(view));
    else
        safetensors_write(text_of("%s/" WEIGHTS_FILE, path), arrays, rlshm_view_version(view), NULL);
    return arrays.count;
}
