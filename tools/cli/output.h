/* What the commands print: JSON, errors and aligned columns. */
#pragma once

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rlshm.h"

/* Prints the last error, unless `result` is RLSHM_OK. Returns the exit status. */
int exit_status(rlshm_result result);
/* Prints a message, whatever text it holds. Returns EXIT_FAILURE. */
int complain(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* One line. Takes over `value`. */
void print_json(json_t *value);

static inline json_int_t json_number(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

static inline size_t json_count(const json_t *object, const char *key) {
    return json_array_size(json_object_get(object, key));
}

/* The supervisor sends only printable text. */
static inline const char *json_text(const json_t *object, const char *key) {
    const char *value = json_string_value(json_object_get(object, key));
    return value ? value : "";
}

static inline bool json_says(const json_t *object, const char *key, const char *text) {
    return strcmp(json_text(object, key), text) == 0;
}

/* Over an object's array. A `break` in it only goes on to the next. */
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

/* Lines of cells between tabs, which no name has. */
typedef struct {
    FILE *lines;
    char *text;
    size_t size;
} columns;

void columns_begin(columns *table);
/* `sides` has an l or an r for each column but the last. A line with no tab is printed as it is. */
void columns_print(columns *table, const char *sides, FILE *to);
