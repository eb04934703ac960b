#include "tools/convert/huggingface.h"

const char *const model_files[] = {
    CONFIG_FILE,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    NULL,
};

const rlshm_array *array_named(named_arrays list, const char *name) {
    for (size_t i = 0; i < list.count; i++)
        if (strcmp(list.nodes[i].key, name) == 0)
            return &list.nodes[i].array;
    return NULL;
}

/* Python writes the floats Infinity and NaN as bare words, which are not JSON, and Mamba's configs have one.
 * This overwrites each such word with a zero and spaces. */
static void blank_non_finite(char *text) {
    bool is_quoted = false;
    for (char *at = text; *at; at++) {
        if (is_quoted && *at == '\\' && at[1]) {
            at++;
        } else if (*at == '"') {
            is_quoted = !is_quoted;
        } else if (!is_quoted && (strncmp(at, "Infinity", 8) == 0 || strncmp(at, "NaN", 3) == 0)) {
            memset(at, ' ', *at == 'I' ? 8 : 3);
            *at = '0';
        }
    }
}

json_t *config_parse(const rlshm_array *text, const char *origin) {
    json_error_t error;
    size_t bytes = bytes_of(text);
    char *copy = memcpy(allocate(bytes, 1), text->data, bytes);
    blank_non_finite(copy);
    json_t *config = json_loadb(copy, bytes, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &error);
    if (!config)
        die("%s is not JSON in UTF-8: line %d: %s", origin, error.line, error.text);
    if (!json_is_object(config))
        die("%s is not a JSON object: it is a list", origin);
    return config;
}

bool config_ties_head(const json_t *config) {
    return json_is_true(json_object_get(config, "tie_word_embeddings"));
}
