/* What the import and the export of Hugging Face model folders share.
 *
 * A version has the model's configs as hidden arrays of bytes, under FILE_PREFIX and the file's name.
 * Tokenizer files take megabytes and never change in training, so an import puts them into the job's store
 * once, under FILE_PREFIX and the name of the weights. That object is a dict of arrays of bytes by file name,
 * and has the configs too, for versions that are later published without any.
 */
#pragma once

#include "tools/convert/exchange.h"

#define FILE_PREFIX "huggingface/"
#define CONFIG_FILE "config.json"
#define WEIGHTS_FILE "model.safetensors"
#define INDEX_FILE "model.safetensors.index.json"
/* The output layer, which a folder leaves out if it is tied to the embeddings. */
#define HEAD_NAME "lm_head.weight"

/* The only files besides weights that are read or written, and then NULL. The first CONFIG_FILES of them go
 * into a version. None is code. */
extern const char *const model_files[];
#define CONFIG_FILES 2

/* Returns the array with that name, or NULL. */
const rlshm_array *array_named(named_arrays list, const char *name);

/* Parses a config from an array of bytes. `origin` names it in messages. */
json_t *config_parse(const rlshm_array *text, const char *origin);
bool config_ties_head(const json_t *config);
