/* The subcommands of `rlshm`. Each gets the whole command line and returns the exit status. */
#pragma once

#include <jansson.h>

#include "rlshm.h"

enum { EXIT_USAGE = 2, GO_ON = -1 };

int command_serve(int argc, char **argv);
int command_gpu_helper(int argc, char **argv);
int command_status(int argc, char **argv);
int command_checkpoint(int argc, char **argv);
int command_restore(int argc, char **argv);
int command_verify(int argc, char **argv);
int command_export(int argc, char **argv);
int command_import(int argc, char **argv);

/* Prints the last error, unless `result` is RLSHM_OK. Returns the exit status. */
int exit_status(rlshm_result result);

/* After getopt_long() has returned `option`, which the command does not handle, or -1 with arguments left. */
int usage_exit(int option, const char *text);

/* What the commands other than `serve` take. */
typedef struct {
    const char *socket, *format, *capacity, *memory, *time_axis;
    bool json, full, list, delete;
    char **words;
    int word_count;
} arguments;

/* `allowed` has the first letter of each option, or F for --format. Returns GO_ON, or the exit status. */
int read_arguments(int argc, char **argv, const char *allowed, const char *text, arguments *out);

#define SOCKET_HELP "  --socket PATH  the supervisor (default: $RLSHM_SOCKET, else this user's)\n"
#define JSON_HELP "  --json         print JSON\n"

/* One line. Takes over `value`. */
void print_json(json_t *value);

static inline json_int_t json_number(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

/* The supervisor sends only printable text. */
static inline const char *json_text(const json_t *object, const char *key) {
    const char *value = json_string_value(json_object_get(object, key));
    return value ? value : "";
}

/* Valid until the end of the enclosing block. */
#define AS_SIZE(bytes) rlshm_format_size((uint64_t)(bytes), (char[RLSHM_SIZE_TEXT]){0})
