/* What `rlshm export` and `rlshm import` share. Each does one resource and ends, so a failure ends the
 * process, and what is allocated stays until then. */
#pragma once

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "tools/cli/commands.h"

/* Rows are moved about this much at a time. */
#define PIECE_BYTES ((size_t)16 << 20)

/* Beside a tensordict folder's own files: for each row, an int64 that is the same within an episode. The top
 * meta.json has a key of this name too. */
#define EPISODES_FILE "rlshm-episodes"

/* In storage_metadata.json: the field "episode" was added for TorchRL, and is no part of the rows. */
#define ADDED_KEY "rlshm_added_episode"
#define EPSILON 1e-8 /* that is added to a priority */

/* ---- exchange.c ---- */

/* Removes unfinished output, and exits. The text may hold anything that a file did. */
_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
void must(rlshm_result result);
void *allocate(size_t count, size_t size); /* zeroed */
char *text_of(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Prints how it went, and returns the exit status. */
int report(const arguments *given, const char *verb, const char *what, size_t count);

/* The job and the name in "JOB NAME PATH" or "HANDLE PATH". */
typedef struct {
    rlshm_job *job;
    const char *name, *path;
    rlshm_opened found; /* what has that name, if anything */
} subject;

bool subject_is_given(const arguments *given);
subject subject_open(const arguments *given, bool read_only);

size_t element_count(const rlshm_array *array);
/* The nodes of a tree that are arrays, then 0. */
size_t *array_nodes(const rlshm_tree *tree);
/* The array at a path, or 0. */
size_t node_at(const rlshm_tree *tree, const char *path);
/* The one that tells trajectories apart for TorchRL, or 0. */
size_t trajectory_node(const rlshm_tree *tree);
/* Memory for as many rows as make a piece, in arrays whose leading extent is to be set. Returns that number.
 */
size_t piece_new(const rlshm_tree *row, rlshm_array **arrays);
void piece_resize(rlshm_array *arrays, size_t fields, size_t rows);
size_t row_bytes(const rlshm_array *of_rows);

/* Each row's index, with the rows of an episode together and in their order, and episodes by their numbers.
 */
int64_t *order_by_episode(const int64_t *episodes, size_t count);

bool exists(const char *path);
json_t *json_of_file(const char *path);
/* `*bytes` is its size. It must have at least `least`. */
const char *map_file(const char *path, size_t least, size_t *bytes);

/* Output goes to the returned name, and gets its own once it is whole and on disk. `path` must not exist. */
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
} folder;

folder folder_read(const char *path);
/* Makes the directories, and returns the file of each node that is an array. */
char **folder_plan(const char *path, const rlshm_tree *row);
/* Writes each meta.json. `extra`, if not NULL, names one more field at the top, of one int64. */
void folder_describe(const char *path, const rlshm_tree *row, int64_t rows, const char *extra);

/* ---- safetensors.c: both return how many arrays there are ---- */

size_t safetensors_write(const char *path, const rlshm_tree *tree, uint64_t version);
size_t safetensors_read(const char *path, rlshm_tree *out);
