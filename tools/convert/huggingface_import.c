/* Publishing a Hugging Face model folder. The files are mapped, and copied straight into the version. */
#include "tools/convert/huggingface.h"

#define EMBEDDINGS_NAME "model.embed_tokens.weight"

static bool has_file(const char *path, const char *name) {
    return exists(text_of("%s/%s", path, name));
}

static bool has_pickled_weights(const char *path) {
    return has_file(path, "pytorch_model.bin") || has_file(path, "pytorch_model.bin.index.json");
}

static bool is_hub_cache(const char *path) {
    return has_file(path, "snapshots") && has_file(path, "blobs");
}

bool huggingface_is_folder(const char *path) {
    if (has_file(path, "meta.json") || has_file(path, "writer")) /* tensordict's or TorchRL's */
        return false;
    return has_file(path, CONFIG_FILE) || has_file(path, WEIGHTS_FILE) || has_file(path, INDEX_FILE) ||
           has_file(path, "adapter_config.json") || has_pickled_weights(path) || is_hub_cache(path);
}

static _Noreturn void die_without_weights(const char *path) {
    if (is_hub_cache(path))
        die("%s is a model's cache: give one of the folders in its snapshots/", path);
    if (has_pickled_weights(path))
        die("%s has only pickled weights (.bin), and rlshm unpickles nothing: if you trust them, load them "
            "with from_pretrained(), and publish that model or call its save_pretrained()",
            path);
    if (has_file(path, "adapter_config.json"))
        die("%s has only a PEFT adapter: load it onto its base model, and publish that with merge=True",
            path);
    die("%s has neither " WEIGHTS_FILE " nor " INDEX_FILE, path);
}

/* The arrays of a sharded model. Only one file is parsed at a time, and that includes the index. */
typedef struct {
    const char *path;
    named_arrays all; /* first those that the index lists, sorted; `index` is the place of each one's file */
    size_t listed;
    json_t *files;    /* the names of the files */
    json_t *unlisted; /* from the name of each other array to that of its file */
} shards;

static int compare_keys(const void *a, const void *b) {
    return strcmp(((const rlshm_node *)a)->key, ((const rlshm_node *)b)->key);
}

/* Each file is directly in the folder, though it may be a link, as in the hub's cache. */
static void read_index(shards *model) {
    const char *name, *index_path = text_of("%s/" INDEX_FILE, model->path);
    json_t *file, *index = json_of_file(index_path), *map = json_object_get(index, "weight_map");
    json_t *places = json_object();
    if (json_object_size(map) == 0)
        die("%s has no weight_map that lists the arrays", index_path);
    json_object_foreach(map, name, file) {
        const char *file_name = json_string_value(file);
        if (!file_name || !*file_name || strchr(file_name, '/') || strcmp(file_name, "..") == 0)
            die("%s puts %s into %s, which is not the name of a file beside it", index_path, name,
                json_dumps(file, JSON_ENCODE_ANY));
        if (!json_object_get(places, file_name)) {
            json_object_set_new(places, file_name, json_integer((json_int_t)json_array_size(model->files)));
            json_array_append(model->files, file);
        }
        named_arrays_add(&model->all,
                         (rlshm_node){.key = text_of("%s", name),
                                      .index = json_integer_value(json_object_get(places, file_name))});
    }
    json_decref(places);
    json_decref(index);
    model->listed = model->all.count;
    qsort(model->all.nodes, model->listed, sizeof(rlshm_node), compare_keys);
}

/* Takes a file's arrays, except those that the index assigns to another file. */
static void read_shard(shards *model, size_t place) {
    json_t *file = json_array_get(model->files, place);
    named_arrays shard = safetensors_read(text_of("%s/%s", model->path, json_string_value(file)), NULL);
    for (const rlshm_node *each = shard.nodes; each < shard.nodes + shard.count; each++) {
        rlshm_node *listed = bsearch(each, model->all.nodes, model->listed, sizeof *each, compare_keys);
        const json_t *earlier = json_object_get(model->unlisted, each->key);
        if (earlier)
            die("%s is in both %s and %s, and %s/" INDEX_FILE " does not say which counts", each->key,
                json_string_value(earlier), json_string_value(file), model->path);
        if (!listed) {
            json_object_set(model->unlisted, each->key, file);
            named_arrays_add(&model->all, *each);
        } else if (listed->index == (int64_t)place) {
            listed->array = each->array;
        }
    }
    free(shard.nodes);
}

static named_arrays read_shards(const char *path) {
    shards model = {.path = path, .files = json_array(), .unlisted = json_object()};
    read_index(&model);
    for (size_t place = 0; place < json_array_size(model.files); place++)
        read_shard(&model, place);
    for (rlshm_node *each = model.all.nodes; each < model.all.nodes + model.listed; each++) {
        if (!each->array.data)
            die("%s/%s lacks %s, which " INDEX_FILE " says is there", path,
                json_string_value(json_array_get(model.files, (size_t)each->index)), each->key);
        each->index = 0;
    }
    json_decref(model.files);
    json_decref(model.unlisted);
    return model.all;
}

/* A single file comes before an index, as it does for transformers. */
static named_arrays read_weights(const char *path) {
    if (has_file(path, WEIGHTS_FILE))
        return safetensors_read(text_of("%s/" WEIGHTS_FILE, path), NULL);
    if (!has_file(path, INDEX_FILE))
        die_without_weights(path);
    return read_shards(path);
}

static bool ends_with(const char *text, const char *end) {
    return text && strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

/* transformers cannot read JSON that starts with a byte order mark, so the mark is left out. */
static named_arrays read_model_files(const char *path) {
    named_arrays files = {0};
    for (const char *const *name = model_files; *name; name++) {
        const char *file_path = text_of("%s/%s", path, *name);
        if (!exists(file_path) && strcmp(*name, CONFIG_FILE) != 0)
            continue;
        size_t bytes;
        const char *data =
            ends_with(*name, ".json") ? map_json(file_path, &bytes) : map_file(file_path, 0, &bytes);
        int64_t *shape = allocate(1, sizeof *shape);
        *shape = (int64_t)bytes;
        named_arrays_add(&files, (rlshm_node){.key = *name, .array = {(void *)data, RLSHM_UINT8, 1, shape}});
    }
    return files;
}

/* Gives a causal language model its tied output layer back, so that the version has all the keys of the
 * module's state dict. The two names share one array. */
static void add_tied_head(named_arrays *arrays, const json_t *config) {
    const char *architecture = json_string_value(json_array_get(json_object_get(config, "architectures"), 0));
    const rlshm_array *embeddings = array_named(*arrays, EMBEDDINGS_NAME);
    if (config_ties_head(config) && ends_with(architecture, "ForCausalLM") && embeddings &&
        !array_named(*arrays, HEAD_NAME))
        named_arrays_add(arrays, (rlshm_node){.key = HEAD_NAME, .array = *embeddings});
}

static void add_configs(named_arrays *arrays, named_arrays files) {
    for (size_t i = 0; i < CONFIG_FILES; i++) {
        const rlshm_array *text = array_named(files, model_files[i]);
        if (text)
            named_arrays_add(arrays, (rlshm_node){.key = text_of(FILE_PREFIX "%s", model_files[i]),
                                                  .array = *text,
                                                  .form = RLSHM_FORM_HIDDEN});
    }
}

size_t huggingface_import(const arguments *given, const char *path) {
    named_arrays arrays = read_weights(path), files = read_model_files(path);
    size_t count = arrays.count;
    add_tied_head(&arrays, config_parse(array_named(files, CONFIG_FILE), text_of("%s/" CONFIG_FILE, path)));
    add_configs(&arrays, files);

    rlshm_weights *weights;
    uint64_t number;
    rlshm_tree version = named_arrays_as_tree(arrays), stored_files = named_arrays_as_tree(files);
    free(arrays.nodes);
    target into = target_open(given, false);
    must(rlshm_weights_open(into.job, into.name, NULL, &weights, RLSHM_FOREVER));
    must(rlshm_weights_publish(weights, &version, 0, &number, RLSHM_FOREVER));
    if (rlshm_job_put(into.job, text_of(FILE_PREFIX "%s", into.name), &stored_files, RLSHM_FOREVER) !=
        RLSHM_OK)
        die("version %" PRIu64 " is published, but its tokenizer files are not stored: %s", number,
            rlshm_last_error());
    return count;
}
