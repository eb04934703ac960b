/* The subcommands of `rlshm`. One description of each serves for parsing, --help, the manual and completion.
 */
#pragma once

#include <stddef.h>

#include "tools/cli/output.h"

enum { EXIT_USAGE = 2 };

typedef struct {
    const char *socket, *state_dir, *memory, *gpu_memory, *checkpoint_every, *unload_after, *starter;
    const char *format, *capacity, *time_axis, *interval, *count;
    bool json, full, list, delete, keys, all, force, salvage;
    char **words;
    int word_count;
    char **argv;
} arguments;

typedef struct {
    const char *name;
    const char *value; /* its placeholder, or its choices between bars; NULL for a flag */
    const char *help;  /* NULL if users do not type it */
    size_t field;      /* in `arguments` */
} command_option;

#define OPTION(field, name, value, help)                                                                     \
    { name, value, help, offsetof(arguments, field) }
#define SOCKET_OPTION                                                                                        \
    OPTION(socket, "socket", "PATH", "the supervisor (default: $RLSHM_SOCKET, else this user's)")
#define JSON_OPTION OPTION(json, "json", NULL, "print JSON")

#define MOST_OPTIONS 8
#define MOST_FORMS 4
#define MOST_EXAMPLES 4

/* Each list ends at its first empty member. */
typedef struct {
    const char *name;
    const char *summary; /* NULL if users do not type it */
    /* Returns the exit status. EXIT_USAGE has the usage printed. */
    int (*run)(const arguments *given);
    /* The first gives the words to complete: JOB, NAME (of a resource), CHECKPOINT, SHELL or a path. */
    const char *forms[MOST_FORMS + 1];
    const char *about;
    command_option options[MOST_OPTIONS + 1];
    struct {
        const char *line, *meaning;
    } examples[MOST_EXAMPLES + 1];
} command;

extern const command serve_command, gpu_helper_command, status_command, top_command, ls_command, rm_command,
    metrics_command, doctor_command, checkpoint_command, restore_command, verify_command, export_command,
    import_command, completion_command, complete_command, manual_command;

/* Then NULL. */
extern const command *const commands[];
const command *command_named(const char *name);

/* ---- help.c ---- */

void print_overview(FILE *to);
void print_usage(FILE *to, const command *command);
void print_help(const command *command);
