/* What `rlshm export` (export.c) and `rlshm import` (import.c) share. They convert tables to and from
 * tensordict and TorchRL folders, and weights to and from safetensors files and Hugging Face model folders,
 * through the public API.
 *
 * Each command converts one resource and exits. So any failure ends the process with die(), and memory is
 * never freed.
 */
#pragma once

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "tools/cli/commands.h"

/* Rows are moved about this much at a time. */
#define PIECE_BYTES ((size_t)16 << 20)

/* A file that an export adds to a tensordict folder. It has an int64 for each row, which is the same within
 * an episode. The top meta.json has a key of this name too. */
#define EPISODES_FILE "rlshm-episodes"

/* The same for a prioritized table, with a float64 for each row. The top meta.json then has ALPHA_KEY. */
#define PRIORITIES_FILE "rlshm-priorities"
#define ALPHA_KEY "rlshm-alpha"

/* A key in storage_metadata.json. If true, the export added the field "episode" for TorchRL, and an import
 * leaves that field out. */
#define ADDED_KEY "rlshm_added_episode"
#define EPSILON 1e-8 /* added to a priority before it is raised to alpha */

/* ---- exchange.c ---- */

/* Prints the message, removes unfinished output, and exits. The message is escaped, so it may quote a
 * file. */
_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
void must(rlshm_result result);
void *allocate(size_t count, size_t size); /* zeroed */
char *text_of(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Prints a line such as "exported 5 rows", or its JSON, and returns the exit status. */
int report_count(const arguments *given, const char *verb, const char *what, size_t count);

/* The job and the name in "JOB NAME PATH" or "HANDLE PATH". */
typedef struct {
    rlshm_job *job;
    const char *name, *path;
    rlshm_opened found; /* the resource with that name, if there is one */
} target;

bool target_is_given(const arguments *given);
target target_open(const arguments *given, bool read_only);

size_t element_count(const rlshm_array *array);
size_t bytes_of(const rlshm_array *array);
/* The indexes of a tree's array nodes, and then 0. */
size_t *array_nodes(const rlshm_tree *tree);
/* The index of the array node at a path, or 0. */
size_t node_at(const rlshm_tree *tree, const char *path);
/* The index of the array node that tells trajectories apart for TorchRL, or 0. */
size_t trajectory_node(const rlshm_tree *tree);
/* Allocates an array for each field, together about PIECE_BYTES. A variable field's has rlshm_values. Returns
 * how many rows they can hold. piece_resize() sets their leading extent. */
size_t piece_new(const rlshm_tree *row, rlshm_array **arrays);
void piece_resize(rlshm_array *arrays, size_t fields, size_t rows);
size_t row_bytes(const rlshm_array *of_rows);

/* Returns the row indexes, sorted by episode number. The rows of one episode keep their order. */
int64_t *order_by_episode(const int64_t *episodes, size_t count);

bool exists(const char *path);
/* Maps a file of JSON text, and leaves out its byte order mark. */
const char *map_json(const char *path, size_t *bytes);
json_t *json_of_file(const char *path);
/* Maps a file, which must have at least `least` bytes. `*bytes` gets its size. */
const char *map_file(const char *path, size_t least, size_t *bytes);

/* Returns a temporary name for the output. output_finish() syncs the output and renames it to `path`, which
 * must not exist. */
const char *output_begin(const char *path);
void output_finish(const char *path);
void make_directory(const char *path);
/* Writes at an offset, creating the file if need be, and makes it at least `size` long. */
void write_at(const char *path, const void *data, size_t bytes, size_t offset, size_t size);
void write_json(const char *path, json_t *value);

/* ---- tensordict.c: memmap folders ---- */

typedef struct {
    rlshm_tree tree; /* its arrays are the mapped files */
    int batch_axes;
    int64_t batch[2];
    const int64_t **lengths; /* for each node that is a variable field, whose array is padded */
} folder;

/* Reads a JSON list of extents. `what` and `meta_path` are for the error. */
rlshm_array read_shape(const json_t *listed, const char *what, const char *meta_path);
folder folder_read(const char *path);
/* Makes the directories, and returns the file of each node that is an array, or for a variable field its
 * directory. */
char **folder_plan(const char *path, const rlshm_tree *row);
/* Writes each meta.json. A variable field's first extent is that of its padded values. `extra`, if not NULL,
 * names one more field at the top, of one int64. `alpha` is recorded unless it is negative. */
void folder_describe(const char *path, const rlshm_tree *row, int64_t rows, const char *extra, double alpha);

/* ---- variable_fields.c ---- */

/* The keys of a variable field's two tensors, and the key that marks the field in its parent's meta.json. */
#define VALUES_KEY "values"
#define LENGTHS_KEY "lengths"
#define FORM_KEY "rlshm_form"

/* The value for FORM_KEY, or NULL if the node is no variable field. */
const char *variable_form_name(const rlshm_node *node);

/* Keeps a field's values on disk until the longest is known. */
typedef struct value_spool value_spool;

value_spool *value_spool_new(const char *directory, const rlshm_node *field, size_t most_rows);
/* Returns the size of the values. */
size_t value_spool_add(value_spool *spool, const rlshm_value *values, size_t count);
/* Writes the two tensors with so many rows, and returns the length to which the values are padded. */
int64_t value_spool_finish(value_spool *spool, size_t rows);

/* Checks the TensorDict at `node`, which is the last that was read, and makes it one variable field. */
void variable_field_join(folder *whole, size_t node, const char *form, const char *directory);

/* ---- datasets.c ---- */

/* True for a file with the suffix of an .npz or of HDF5, and for a Minari folder. */
bool dataset_is_at(const char *path, bool is_folder);
/* Becomes the Python process that imports the data set. A `capacity` of 0 means that none was given. */
_Noreturn void dataset_import(const arguments *given, uint64_t capacity);

/* ---- safetensors.c ---- */

/* Arrays under flat names, as a state dict has them. Each node has a key and an array. */
typedef struct {
    rlshm_node *nodes;
    size_t count;
} named_arrays;

/* Lists a tree's arrays, and joins the keys on the way to each with dots. */
named_arrays named_arrays_of(const rlshm_tree *tree);
void named_arrays_add(named_arrays *list, rlshm_node node);
/* Returns a dict of the arrays. */
rlshm_tree named_arrays_as_tree(named_arrays list);

/* `outline` is from outline_of(), or NULL. */
void safetensors_write(const char *path, named_arrays arrays, uint64_t version, const char *outline);
/* The arrays point into the mapped file, and the parsed header is freed. If `outline` is not NULL, it gets
 * the file's outline or NULL. */
named_arrays safetensors_read(const char *path, const char **outline);

/* ---- outline.c ---- */

/* Describes a tree of containers and arrays. Returns NULL for a flat dict, which its names describe. */
char *outline_of(const rlshm_tree *tree);
/* Builds the tree that an outline from the file at `path` describes. It is a flat dict if there is no
 * outline, or if the arrays are not the outline's. */
rlshm_tree outline_fill(const char *path, const char *outline, named_arrays arrays);

/* ---- huggingface_import.c and huggingface_export.c: the last two return how many arrays there are ---- */

bool huggingface_is_folder(const char *path);
size_t huggingface_import(const arguments *given, const char *path);
size_t huggingface_export(const target *from, const rlshm_view *view, const char *path, uint64_t shard_bytes);
