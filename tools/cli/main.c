/* The `rlshm` command: finding the subcommand, and reading its arguments. */
#include <getopt.h>
#include <locale.h>

#include "tools/cli/commands.h"
#include "tools/cli/kinds.h"

const command *const commands[] = {&serve_command,
                                   &status_command,
                                   &top_command,
                                   &ls_command,
                                   &rm_command,
                                   &metrics_command,
                                   &doctor_command,
                                   &checkpoint_command,
                                   &restore_command,
                                   &verify_command,
                                   &export_command,
                                   &import_command,
                                   &completion_command,
                                   &complete_command,
                                   &manual_command,
                                   &gpu_helper_command,
                                   NULL};

const command *command_named(const char *name) {
    const command *const *each = commands;
    while (*each && strcmp((*each)->name, name) != 0)
        each++;
    return *each;
}

/* `found` is what getopt_long() returned for `word`. */
static void print_bad_option(int found, const char *word) {
    if (found == ':')
        print_error("%s needs a value", word);
    else if (optopt < 0 || optopt >= MAX_COMMAND_OPTIONS)
        print_error("-%c is not an option", optopt);
    else
        print_error("\"%s\" is not an option", word);
}

static int run(const command *command, int argc, char **argv) {
    struct option known[MAX_COMMAND_OPTIONS + 2] = {{"help", no_argument, NULL, 'h'}};
    for (int i = 0; command->options[i].name; i++)
        known[i + 1] = (struct option){command->options[i].name, command->options[i].value != NULL, NULL, i};
    arguments given = {.argv = argv};
    optind = 2;
    for (int found; (found = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
        if (found == 'h') {
            print_help(command);
            return EXIT_SUCCESS;
        }
        if (found == ':' || found == '?') {
            print_bad_option(found, argv[optind - 1]);
            return EXIT_USAGE;
        }
        void *field = (char *)&given + command->options[found].field;
        if (command->options[found].value)
            *(const char **)field = optarg;
        else
            *(bool *)field = true;
    }
    given.words = argv + optind;
    given.word_count = argc - optind;
    return command->run(&given);
}

static int without_command(const char *word, const char *topic) {
    const command *asked = topic ? command_named(topic) : NULL;
    if (strcmp(word, "--version") == 0)
        return puts("rlshm " RLSHM_VERSION) < 0;
    if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0) {
        if (asked)
            print_help(asked);
        else
            print_overview(stdout);
        return EXIT_SUCCESS;
    }
    if (*word)
        print_error("\"%s\" is not a command", word);
    print_overview(stderr);
    return EXIT_USAGE;
}

int main(int argc, char **argv) {
    const command *command = argc > 1 ? command_named(argv[1]) : NULL;
    argv[0] = "rlshm"; /* for ps */
    register_kinds();
    if (command != &serve_command)
        setlocale(LC_CTYPE, "C.UTF-8"); /* names are UTF-8, whatever the user's locale */
    int status = command ? run(command, argc, argv)
                         : without_command(argc > 1 ? argv[1] : "", argc > 2 ? argv[2] : NULL);
    if (command && status == EXIT_USAGE) {
        print_usage(stderr, command);
        fprintf(stderr, "`rlshm %s --help` says more.\n", command->name);
    }
    return fflush(stdout) == 0 && !ferror(stdout) ? status : print_error("cannot write the output: %m");
}
