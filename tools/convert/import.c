/* `rlshm import`. All files are checked before anything is made or written. */
#include <limits.h>
#include <sys/stat.h>

#include "tools/cli/progress.h"
#include "tools/convert/exchange.h"

typedef struct {
    folder folder;
    rlshm_tree row;
    const char **columns; /* for each node of `row` */
    const int64_t *
        *lengths; /* likewise, if it is a variable field; the first extent in `row` is the padded one */
    size_t slots; /* rows in the files */
    size_t steps, oldest; /* along the first axis: how many are filled, and which came first */
    size_t count;
    /* The episodes file is valid. Its presence is no proof: TorchRL may have saved other rows over an
     * export. */
    bool is_as_exported;
    int64_t *order;            /* the slots of the rows, in the order of writing */
    int64_t *episodes;         /* in that order too: a change starts an episode */
    double alpha, *priorities; /* by slot, or NULL */
} source;

/* Derives the schema of one row from the folder, without the fields in `left_out`, which TorchRL keeps for
 * itself. */
static void take_row(source *from, const char *left_out) {
    const rlshm_tree *all = &from->folder.tree;
    rlshm_node *nodes = allocate(all->count, sizeof *nodes);
    size_t unwanted = left_out ? node_at(all, left_out) : 0;
    from->columns = allocate(all->count, sizeof *from->columns);
    from->lengths = allocate(all->count, sizeof *from->lengths);
    from->row.nodes = nodes;
    for (size_t i = 0; i < all->count; i++) {
        if (i && i == unwanted) {
            nodes[0].children--;
            continue;
        }
        rlshm_node *own = &nodes[from->row.count];
        *own = all->nodes[i];
        from->lengths[from->row.count] = from->folder.lengths[i];
        from->columns[from->row.count++] = own->kind == RLSHM_ARRAY ? own->array.data : NULL;
        if (own->kind == RLSHM_ARRAY) {
            own->array.ndim -= from->folder.batch_axes;
            own->array.shape += from->folder.batch_axes;
        }
    }
    from->slots = element_count(&(rlshm_array){.ndim = from->folder.batch_axes, .shape = from->folder.batch});
    from->steps = (size_t)from->folder.batch[0];
    if (from->slots > UINT32_MAX)
        die("a table holds at most %u rows", UINT32_MAX);
}

static void check_priority(const source *from, size_t slot, double stored, const char *path) {
    double priority = from->priorities[slot];
    if (!(stored >= 0 && isfinite(priority) && pow(priority, from->alpha) <= 1e28))
        die("%s has %g at %zu, which is no priority", path, stored, slot);
}

/* Reads the priorities that an export put beside a tensordict folder's fields. */
static void read_own_priorities(source *from, const char *directory, const json_t *alpha) {
    const char *path = text_of("%s/" PRIORITIES_FILE, directory);
    from->alpha = json_number_value(alpha);
    from->priorities = (double *)map_file(path, from->slots * sizeof(double), &(size_t){0});
    for (size_t i = 0; i < from->slots; i++)
        check_priority(from, i, from->priorities[i], path);
}

static void read_priorities(source *from, const char *sampler) {
    const char *meta_path = text_of("%s/sampler_metadata.json", sampler),
               *path = text_of("%s/sumtree.memmap", sampler);
    if (!exists(meta_path) && !exists(path))
        return;
    const json_t *meta = json_of_file(meta_path);
    if (!json_object_get(meta, "_alpha"))
        return;
    const double *leaves = (const double *)map_file(path, from->slots * sizeof *leaves, &(size_t){0});
    double epsilon = json_number_value(json_object_get(meta, "_eps"));
    from->alpha = json_number_value(json_object_get(meta, "_alpha"));
    from->priorities = allocate(from->slots, sizeof *leaves);
    for (size_t i = 0; i < from->slots; i++) {
        from->priorities[i] = from->alpha > 0 ? fmax(pow(leaves[i], 1 / from->alpha) - epsilon, 0) : 1;
        check_priority(from, i, leaves[i], path);
    }
}

static bool time_is_first(const source *from, const char *time_axis) {
    if (time_axis ? strcmp(time_axis, "0") != 0 && strcmp(time_axis, "1") != 0 : from->folder.batch_axes == 2)
        die("say which batch axis is time with --time-axis: it is 0 in a TorchRL storage with ndim=2, and 1 "
            "in a collector's batch or a storage of whole sequences");
    return !time_axis || from->folder.batch_axes == 1 || strcmp(time_axis, "0") == 0;
}

/* Reads a TorchRL dumps folder, and returns the path of its storage. Rows lie in the order of their slots,
 * and in a full ring the oldest is at the writer's cursor. */
static const char *read_dumps(source *from, const char *path, const char *time_axis) {
    const char *storage = text_of("%s/storage", path),
               *meta_path = text_of("%s/storage_metadata.json", storage),
               *writer_path = text_of("%s/writer/metadata.json", path);
    const json_t *meta = json_of_file(meta_path), *length = json_object_get(meta, "len"),
                 *cursor = json_object_get(json_of_file(writer_path), "cursor");
    if (json_is_true(json_object_get(meta, "is_pytree")))
        die("%s holds plain tensors, and only a storage of TensorDicts can be imported", storage);
    from->folder = folder_read(storage);
    const json_t *has_added_field = json_object_get(meta, ADDED_KEY);
    from->is_as_exported = has_added_field != NULL;
    take_row(from, !from->is_as_exported ? "index" : json_is_true(has_added_field) ? "episode" : NULL);
    size_t room = from->steps, next = (size_t)json_integer_value(cursor);
    bool counts_both_axes = time_is_first(from, time_axis) && from->slots > room;
    from->steps = (size_t)json_integer_value(length) / (counts_both_axes ? from->slots / room : 1);
    if (!json_is_integer(length) || from->steps > room)
        die("%s has no len of at most %zu", meta_path, room);
    if (!json_is_integer(cursor) || next > room)
        die("%s has no cursor of at most %zu", writer_path, room);
    from->oldest = from->steps == room ? next : 0;
    read_priorities(from, text_of("%s/sampler", path));
    return storage;
}

/* Orders the rows stream by stream, and within a stream by time. */
static void order_rows(source *from, const char *time_axis) {
    size_t width = from->folder.batch_axes == 2 ? (size_t)from->folder.batch[1] : 1;
    bool by_column = time_is_first(from, time_axis);
    from->count = from->steps * width;
    from->order = allocate(from->count, sizeof *from->order);
    from->episodes = allocate(from->count, sizeof *from->episodes);
    for (size_t i = 0; i < from->count; i++) {
        size_t first = by_column ? i % from->steps : i / width,
               second = by_column ? i / from->steps : i % width;
        from->order[i] = (int64_t)((from->oldest + first) % from->steps * width + second);
        from->episodes[i] = (int64_t)(by_column ? second : first);
    }
}

/* Finds episodes by rlshm's own numbers if the folder has them, or else by changes in TorchRL's trajectory
 * ids. */
static void find_episodes(source *from, const char *directory) {
    const char *path = text_of("%s/" EPISODES_FILE, directory);
    size_t node = trajectory_node(&from->row), bytes = 0;
    if (from->is_as_exported) {
        const int64_t *numbers = (const int64_t *)map_file(path, 0, &bytes);
        if (bytes != from->count * sizeof *numbers)
            die("%s has %zu bytes, and should have %zu", path, bytes, from->count * sizeof *numbers);
        from->order = order_by_episode(numbers, from->count);
        for (size_t i = 0; i < from->count; i++)
            from->episodes[i] = numbers[from->order[i]];
        return;
    }
    size_t width = node ? bytes_of(&from->row.nodes[node].array) : 0;
    for (int64_t i = 0, stream = 0, number = 0; node && i < (int64_t)from->count; i++) {
        const char *ids = from->columns[node];
        number +=
            i > 0 && (from->episodes[i] != stream ||
                      memcmp(ids + from->order[i] * width, ids + from->order[i - 1] * width, width) != 0);
        stream = from->episodes[i];
        from->episodes[i] = number;
    }
}

static uint64_t parse_capacity(const char *text) {
    char *end;
    double rows = strtod(text, &end);
    if (*end || !(rows >= 1 && rows <= UINT32_MAX) || rows != floor(rows))
        die("--capacity is a number of rows, such as 1000000 or 1e6, not %s", text);
    return (uint64_t)rows;
}

/* Returns the row as a table's schema has it, where a variable field's first extent is 0. */
static rlshm_tree schema_of(const rlshm_tree *row) {
    rlshm_node *nodes = memcpy(allocate(row->count, sizeof *nodes), row->nodes, row->count * sizeof *nodes);
    for (rlshm_node *node = nodes; node < nodes + row->count; node++)
        if (RLSHM_IS_VARIABLE(node)) {
            int64_t *shape = allocate((size_t)node->array.ndim, sizeof *shape);
            node->array.shape = memcpy(shape, node->array.shape, (size_t)node->array.ndim * sizeof *shape);
            shape[0] = 0;
        }
    return (rlshm_tree){nodes, row->count};
}

static const char *const *ragged_paths(const rlshm_tree *row) {
    const char **paths = allocate(row->count, sizeof *paths), **next = paths;
    for (size_t i = 0; i < row->count; i++)
        if (row->nodes[i].form == RLSHM_FORM_RAGGED)
            *next++ = rlshm_tree_path(row, i, allocate(PATH_MAX, 1), PATH_MAX);
    return *paths ? paths : NULL;
}

static rlshm_table *open_table(const target *into, const source *from, const arguments *given) {
    static const char *const endless[] = {NULL};
    rlshm_tree schema = schema_of(&from->row);
    rlshm_table_options options = RLSHM_OPTIONS(rlshm_table_options, .like = &schema);
    rlshm_table *table = into->found.table;
    if (given->capacity || !table)
        options.capacity = given->capacity ? parse_capacity(given->capacity) : from->slots + !from->slots;
    if (given->memory)
        must(rlshm_parse_size(given->memory, &options.memory_bytes));
    uint64_t capacity = options.capacity ? options.capacity : rlshm_table_capacity(table);
    if (from->count > capacity)
        die("%s has %zu rows, and the table would hold only %" PRIu64, into->path, from->count, capacity);
    if (!table) {
        options.prioritized = from->priorities != NULL;
        options.alpha = from->alpha;
        options.ragged_fields = ragged_paths(&schema);
        options.episode_end = rlshm_row_has_end_field(&from->row) ? NULL : endless;
    }
    options.is_preloading = true;
    must(rlshm_table_open(into->job, into->name, &options, &table, RLSHM_FOREVER));
    return table;
}

/* Fills one field of a piece. A variable field's values stay in the mapped file. */
static void copy_column(const source *from, size_t node, const int64_t *slots, size_t count, char *to) {
    size_t width = bytes_of(&from->row.nodes[node].array);
    for (size_t i = 0; i < count; i++) {
        const char *stored = from->columns[node] + (size_t)slots[i] * width;
        if (from->lengths[node])
            ((rlshm_value *)to)[i] = (rlshm_value){stored, from->lengths[node][slots[i]]};
        else
            memcpy(to + i * width, stored, width);
    }
}

static void write_rows(rlshm_table *table, const source *from) {
    rlshm_array *piece;
    size_t *nodes = array_nodes(&from->row), most = piece_new(&from->row, &piece), fields = 0;
    double *priorities =
        from->priorities && rlshm_table_alpha(table) >= 0 ? allocate(most, sizeof *priorities) : NULL;
    while (nodes[fields])
        fields++;
    for (size_t first = 0, count; first < from->count; first += count) {
        for (count = 1; count < most && first + count < from->count &&
                        from->episodes[first + count] == from->episodes[first];)
            count++;
        piece_resize(piece, fields, count);
        for (size_t f = 0; f < fields; f++)
            copy_column(from, nodes[f], from->order + first, count, piece[f].data);
        for (size_t i = 0; priorities && i < count; i++)
            priorities[i] = from->priorities[from->order[first + i]];
        rlshm_array given = {priorities, RLSHM_FLOAT64, 1, piece[0].shape};
        must(rlshm_table_extend(table, piece, (int64_t)count, priorities ? &given : NULL, NULL,
                                RLSHM_FOREVER));
        /* The result is ignored: only a table that has no episodes refuses this. */
        if (first + count == from->count || from->episodes[first + count] != from->episodes[first])
            rlshm_table_end_episode(table, RLSHM_FOREVER);
        if ((first + count) / most != first / most)
            progress_show("import", (first + count) * (PIECE_BYTES / most),
                          from->count * (PIECE_BYTES / most));
    }
    progress_clear();
}

static size_t import_table(const arguments *given, const char *path) {
    source from = {0};
    if (!exists(text_of("%s/meta.json", path)) &&
        (exists(text_of("%s/storage", path)) || exists(text_of("%s/writer", path)))) {
        path = read_dumps(&from, path, given->time_axis);
    } else if (exists(text_of("%s/storage_metadata.json", path))) {
        die("%s is only the storage of a TorchRL buffer: give the folder above it", path);
    } else {
        from.folder = folder_read(path);
        take_row(&from, NULL);
        const json_t *meta = json_of_file(text_of("%s/meta.json", path));
        from.is_as_exported = json_object_get(meta, EPISODES_FILE) != NULL;
        if (json_object_get(meta, ALPHA_KEY))
            read_own_priorities(&from, path, json_object_get(meta, ALPHA_KEY));
    }
    order_rows(&from, given->time_axis);
    find_episodes(&from, path);
    target into = target_open(given, false);
    write_rows(open_table(&into, &from, given), &from);
    return from.count;
}

static size_t import_safetensors(const arguments *given, const char *path) {
    rlshm_weights *weights;
    const char *outline;
    named_arrays arrays = safetensors_read(path, &outline);
    rlshm_tree tree = outline_fill(path, outline, arrays);
    target into = target_open(given, false);
    must(rlshm_weights_open(into.job, into.name, NULL, &weights, RLSHM_FOREVER));
    must(rlshm_weights_publish(weights, &tree, 0, NULL, RLSHM_FOREVER));
    return arrays.count;
}

static int run(const arguments *given) {
    struct stat found;
    if (!target_is_given(given))
        return EXIT_USAGE;
    const char *path = given->words[given->word_count - 1];
    if (stat(path, &found) < 0) {
        if (errno == ENOENT)
            die("%s is missing", path);
        die("cannot read %s: %m", path);
    }
    bool is_folder = S_ISDIR(found.st_mode);
    bool is_dataset = dataset_is_at(path, is_folder) && !exists(text_of("%s/meta.json", path));
    if (is_dataset && given->time_axis)
        die("--time-axis is for tensordict and TorchRL folders, and the first axis in %s is time", path);
    if (is_dataset)
        dataset_import(given, given->capacity ? parse_capacity(given->capacity) : 0);
    if (given->fields)
        die("--fields is for .npz, HDF5 and Minari data sets, and %s is none of those", path);
    if (is_folder && !huggingface_is_folder(path))
        return report_count(given, "imported", "rows", import_table(given, path));
    if (given->capacity || given->memory || given->time_axis)
        die("--capacity, --memory and --time-axis are for tables, and %s has weights", path);
    return report_count(given, "imported", "arrays",
                        is_folder ? huggingface_import(given, path) : import_safetensors(given, path));
}

const command import_command = {
    .name = "import",
    .summary = "read those",
    .run = run,
    .forms = {"JOB NAME PATH [OPTION...]", "HANDLE PATH [--time-axis 0|1]"},
    .about =
        "Appends a tensordict memmap folder or a TorchRL dumps folder to a table, which is made if need be.\n"
        "So too an .npz, or a data set of D4RL or Minari, if rlshm's Python package is installed.\n"
        "Publishes a safetensors file or a Hugging Face model folder as the next version of some weights.",
    .options = {OPTION(capacity, "capacity", "ROWS",
                       "of a new table (default: that of the TorchRL buffer, or the number of rows)"),
                OPTION(memory, "memory", "SIZE", "of a new table: spill the rest to disk"),
                OPTION(time_axis, "time-axis", "0|1", "which of two batch axes is time"),
                OPTION(fields, "fields", "NAME,...", "of a data set: import only these"), SOCKET_OPTION,
                JSON_OPTION},
    .examples = {{"rlshm import run-8 policy policy.safetensors", "start a run from those weights"},
                 {"rlshm import run-8 policy tuned", "or from a model folder"}},
};
