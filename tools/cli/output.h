/* What the commands print: JSON, errors and aligned columns. */
#pragma once

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rlshm.h"

/* Prints the last error, unless `result` is RLSHM_OK. Returns the exit status. */
int exit_status(rlshm_result result);
/* Prints a message to standard error, with unprintable bytes escaped. Returns EXIT_FAILURE. */
int print_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Prints `value` on one line, and releases it. */
void print_json(json_t *value);

static inline json_int_t json_number(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

static inline size_t json_count(const json_t *object, const char *key) {
    return json_array_size(json_object_get(object, key));
}

/* The string at `key`, or "". It is safe to print, since the supervisor sends only printable text. */
static inline const char *json_text(const json_t *object, const char *key) {
    const char *value = json_string_value(json_object_get(object, key));
    return value ? value : "";
}

static inline bool json_text_equals(const json_t *object, const char *key, const char *text) {
    return strcmp(json_text(object, key), text) == 0;
}

/* Loops over the array at `key`, with the index in `<item>_at`. A `break` in the loop acts like
 * `continue`. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `item` is declared here */
#define EACH_IN(item, object, key)                                                                           \
    for (size_t item##_at = 0; item##_at < json_count(object, key); item##_at++)                             \
        for (json_t *item = json_array_get(json_object_get(object, key), item##_at); item; item = NULL)
/* NOLINTEND(bugprone-macro-parentheses) */

/* These are valid until the end of the enclosing block. */
#define AS_SIZE(bytes) rlshm_format_size((uint64_t)(bytes), (char[RLSHM_SIZE_TEXT]){0})
#define SIZE_OF(object, key) AS_SIZE(json_number(object, key))
#define AS_AGE(time) format_age(time, (char[32]){0})

/* "5 min ago", or "never" if `time` is no number of seconds since 1970. */
const char *format_age(const json_t *time, char text[32]);

/* A table of text. Write to `lines`, with tabs between the cells. No job or resource name contains a tab. */
typedef struct {
    FILE *lines;
    char *text;
    size_t size;
} columns;

void columns_begin(columns *table);
/* Prints the table aligned, and frees it. `sides` has an l or an r for each column but the last. A line with
 * no tab is printed as it is. */
void columns_print(columns *table, const char *sides, FILE *to);
