#include "tools/convert/exchange.h"

#include <fcntl.h>
#include <ftw.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools/cli/progress.h"

#define MAX_JSON_BYTES (100 << 20)
#define OPEN_DIRECTORIES 64

static char *unfinished;

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

void die(const char *format, ...) {
    char text[4096];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    progress_clear();
    print_error("%s", text);
    if (unfinished)
        nftw(unfinished, remove_entry, OPEN_DIRECTORIES, FTW_DEPTH | FTW_PHYS);
    exit(EXIT_FAILURE);
}

void must(rlshm_result result) {
    if (result != RLSHM_OK)
        die("%s", rlshm_last_error());
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count + 1, size + !size);
    if (!memory)
        die("this process is out of memory");
    return memory;
}

char *text_of(const char *format, ...) {
    char *text;
    va_list values;
    va_start(values, format);
    int length = vasprintf(&text, format, values);
    va_end(values);
    if (length < 0)
        die("this process is out of memory");
    return text;
}

int report_count(const arguments *given, const char *verb, const char *what, size_t count) {
    if (given->json)
        print_json(json_pack("{sI}", what, (json_int_t)count));
    else
        printf("%s %zu %s\n", verb, count, what);
    return EXIT_SUCCESS;
}

bool target_is_given(const arguments *given) {
    return given->word_count == 3 || (given->word_count == 2 && strncmp(given->words[0], "rlshm:", 6) == 0);
}

target target_open(const arguments *given, bool read_only) {
    target made = {.name = given->words[1], .path = given->words[given->word_count - 1]};
    if (given->word_count == 2) {
        must(rlshm_open(given->words[0], read_only, &made.found, RLSHM_FOREVER));
        if (!made.found.table && !made.found.weights)
            die("that handle is a job's: give a table's, or that of weights");
        made.job = made.found.job;
        made.name =
            made.found.table ? rlshm_table_name(made.found.table) : rlshm_weights_name(made.found.weights);
        return made;
    }
    must(rlshm_attach(given->words[0], &(rlshm_attach_options){given->socket, .read_only = read_only},
                      &made.job, RLSHM_FOREVER));
    rlshm_result result = rlshm_open(text_of("%s/%s", rlshm_job_handle(made.job), made.name), read_only,
                                     &made.found, RLSHM_FOREVER);
    if (result == RLSHM_E_NOT_FOUND && !read_only)
        made.found = (rlshm_opened){0};
    else
        must(result);
    return made;
}

size_t element_count(const rlshm_array *array) {
    size_t count = 1;
    for (int axis = 0; axis < array->ndim; axis++)
        if (array->shape[axis] < 0 || __builtin_mul_overflow(count, array->shape[axis], &count) ||
            count > SIZE_MAX / 16)
            return SIZE_MAX / 16;
    return count;
}

size_t bytes_of(const rlshm_array *array) {
    return element_count(array) * rlshm_dtype_size(array->dtype);
}

size_t *array_nodes(const rlshm_tree *tree) {
    size_t *nodes = allocate(tree->count, sizeof *nodes), count = 0;
    for (size_t i = 1; i < tree->count; i++)
        if (tree->nodes[i].kind == RLSHM_ARRAY)
            nodes[count++] = i;
    return nodes;
}

size_t node_at(const rlshm_tree *tree, const char *path) {
    char own[64];
    for (size_t i = 1; i < tree->count; i++)
        if (tree->nodes[i].kind == RLSHM_ARRAY &&
            strcmp(rlshm_tree_path(tree, i, own, sizeof own), path) == 0)
            return i;
    return 0;
}

size_t trajectory_node(const rlshm_tree *tree) {
    size_t node = node_at(tree, "collector.traj_ids");
    node = node ? node : node_at(tree, "episode");
    return RLSHM_IS_VARIABLE(&tree->nodes[node]) ? 0 : node;
}

size_t row_bytes(const rlshm_array *of_rows) {
    return element_count(&(rlshm_array){.ndim = of_rows->ndim - 1, .shape = of_rows->shape + 1}) *
           rlshm_dtype_size(of_rows->dtype);
}

size_t piece_new(const rlshm_tree *row, rlshm_array **arrays) {
    size_t *nodes = array_nodes(row), bytes = 1;
    *arrays = allocate(row->count, sizeof **arrays);
    for (size_t f = 0; nodes[f]; f++) {
        const rlshm_array value = {NULL, RLSHM_INT64, 1, (int64_t[]){sizeof(rlshm_value) / sizeof(int64_t)}};
        const rlshm_array *like =
            RLSHM_IS_VARIABLE(&row->nodes[nodes[f]]) ? &value : &row->nodes[nodes[f]].array;
        int64_t *shape = allocate((size_t)like->ndim, sizeof *shape);
        for (int axis = 0; axis < like->ndim; axis++)
            shape[axis + 1] = like->shape[axis];
        (*arrays)[f] = (rlshm_array){NULL, like->dtype, like->ndim + 1, shape};
        bytes += row_bytes(&(*arrays)[f]);
    }
    size_t rows = PIECE_BYTES / (bytes + sizeof(int64_t)) + 1;
    for (size_t f = 0; nodes[f]; f++)
        (*arrays)[f].data = allocate(rows, row_bytes(&(*arrays)[f]));
    return rows;
}

void piece_resize(rlshm_array *arrays, size_t fields, size_t rows) {
    for (size_t f = 0; f < fields; f++)
        *(int64_t *)arrays[f].shape = (int64_t)rows;
}

static int compare_rows(const void *a, const void *b, void *numbers) {
    int64_t i = *(const int64_t *)a, j = *(const int64_t *)b, x = ((int64_t *)numbers)[i],
            y = ((int64_t *)numbers)[j];
    return x != y ? (x > y) - (x < y) : (i > j) - (i < j);
}

int64_t *order_by_episode(const int64_t *episodes, size_t count) {
    int64_t *order = allocate(count, sizeof *order);
    for (size_t i = 0; i < count; i++)
        order[i] = (int64_t)i;
    if (episodes)
        qsort_r(order, count, sizeof *order, compare_rows, (void *)episodes);
    return order;
}

bool exists(const char *path) {
    return access(path, F_OK) == 0;
}

const char *map_file(const char *path, size_t least, size_t *bytes) {
    struct stat status;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0 || fstat(fd, &status) < 0) {
        if (errno == ENOENT)
            die("%s is missing", path);
        die("cannot read %s: %m", path);
    }
    if (!S_ISREG(status.st_mode))
        die("%s is not a file", path);
    *bytes = (size_t)status.st_size;
    if (*bytes < least)
        die("%s is too short: it has %zu bytes of %zu", path, *bytes, least);
    const char *data = *bytes ? mmap(NULL, *bytes, PROT_READ, MAP_SHARED, fd, 0) : "";
    if (data == MAP_FAILED)
        die("cannot read %s: %m", path);
    close(fd);
    return data;
}

const char *map_json(const char *path, size_t *bytes) {
    const char *text = map_file(path, 0, bytes);
    if (*bytes > MAX_JSON_BYTES)
        die("%s has more than %d bytes", path, MAX_JSON_BYTES);
    size_t mark_bytes = *bytes >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    *bytes -= mark_bytes;
    return text + mark_bytes;
}

json_t *json_of_file(const char *path) {
    size_t bytes;
    json_error_t error;
    const char *text = map_json(path, &bytes);
    json_t *value = json_loadb(text, bytes, 0, &error);
    if (!json_is_object(value))
        die("%s is not a JSON object: %s", path, value ? "it is a list" : error.text);
    return value;
}

const char *output_begin(const char *path) {
    struct stat status;
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/')
        length--;
    if (lstat(path, &status) == 0)
        die("%s exists: remove it, or choose another name", path);
    char *name = text_of("%.*s.partial-XXXXXX", (int)length, path);
    unfinished = mkdtemp(name);
    if (!unfinished)
        die("cannot write beside %s: %m", path);
    return text_of("%s/output", unfinished);
}

void output_finish(const char *path) {
    int fd = open(unfinished, O_RDONLY | O_CLOEXEC);
    if (fd < 0 || syncfs(fd) < 0 || rename(text_of("%s/output", unfinished), path) < 0 ||
        rmdir(unfinished) < 0 || syncfs(fd) < 0)
        die("cannot write %s: %m", path);
    unfinished = NULL;
}

void make_directory(const char *path) {
    if (mkdir(path, 0777) < 0)
        die("cannot make %s: %m", path);
}

void write_at(const char *path, const void *data, size_t bytes, size_t offset, size_t size) {
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    ssize_t written = fd;
    for (size_t done = 0; written >= 0 && done < bytes; done += (size_t)written)
        written = pwrite(fd, (const char *)data + done, bytes - done, (off_t)(offset + done));
    if (written < 0 || (size > offset + bytes && ftruncate(fd, (off_t)size) < 0) || close(fd) < 0)
        die("cannot write %s: %m", path);
}

void write_json(const char *path, json_t *value) {
    char *text = json_dumps(value, JSON_ENSURE_ASCII);
    if (!text)
        die("cannot write %s: a key is not UTF-8", path);
    write_at(path, text, strlen(text), 0, 0);
}
