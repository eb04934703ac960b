/* The subcommands of `rlshm`. Each is described by one `command` struct, which drives argument parsing
 * (main.c), --help and the manual page (help.c), and shell completion (completion.c).
 *
 * To add a subcommand, define its struct beside its code, declare it here, and list it in main.c. Apart from
 * starting the supervisor, the subcommands use only the library's public header.
 */
#pragma once

#include <stddef.h>

#include "tools/cli/output.h"

enum { EXIT_USAGE = 2 };

/* A parsed command line. An option that was not given is NULL or false. `words` are the other arguments. */
typedef struct {
    const char *socket, *state_dir, *memory, *gpu_memory, *checkpoint_every, *unload_after, *starter;
    const char *format, *capacity, *time_axis, *interval, *count, *version, *shard_size, *fields;
    bool json, full, list, delete, keys, all, force, salvage;
    char **words;
    int word_count;
    char **argv;
} arguments;

typedef struct {
    const char *name;
    const char *value; /* its placeholder, or its choices between bars; NULL for a flag */
    const char *help;  /* NULL hides the option */
    size_t field;      /* the offset of its member in `arguments` */
} command_option;

#define OPTION(field, name, value, help)                                                                     \
    { name, value, help, offsetof(arguments, field) }
#define SOCKET_OPTION                                                                                        \
    OPTION(socket, "socket", "PATH", "the supervisor (default: $RLSHM_SOCKET, else this user's)")
#define JSON_OPTION OPTION(json, "json", NULL, "print JSON")

#define MAX_COMMAND_OPTIONS 8
#define MAX_FORMS 4
#define MAX_EXAMPLES 4

/* Each list ends at its first empty member. */
typedef struct {
    const char *name;
    const char *summary; /* NULL hides the command */
    /* Returns the exit status. On EXIT_USAGE, main() prints the usage. */
    int (*run)(const arguments *given);
    /* The usage lines. Completion follows the first one, whose words are JOB, NAME (of a resource),
     * CHECKPOINT, SHELL or a path. */
    const char *forms[MAX_FORMS + 1];
    const char *about;
    command_option options[MAX_COMMAND_OPTIONS + 1];
    struct {
        const char *line, *meaning;
    } examples[MAX_EXAMPLES + 1];
} command;

extern const command serve_command, gpu_helper_command, status_command, top_command, ls_command, rm_command,
    metrics_command, doctor_command, checkpoint_command, restore_command, verify_command, export_command,
    import_command, completion_command, complete_command, manual_command;

/* Every subcommand, and then NULL. */
extern const command *const commands[];
const command *command_named(const char *name);

/* ---- help.c ---- */

void print_overview(FILE *to);
void print_usage(FILE *to, const command *command);
void print_help(const command *command);
