/* The `rlshm` command. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tools/commands.h"

static const char usage[] =
    "usage: rlshm COMMAND [OPTION...]\n"
    "\n"
    "  serve       run a supervisor\n"
    "  status      show its jobs, tables, weights and clients\n"
    "  checkpoint  save a job to disk, or list or delete its checkpoints\n"
    "  restore     put a job back as it was at a checkpoint\n"
    "  verify      check checkpoints on disk\n"
    "  export      write a table for tensordict or TorchRL, or weights as safetensors\n"
    "  import      read those\n"
    "\n"
    "`rlshm COMMAND --help` lists a command's options; `rlshm --version` gives the version.\n";

static const struct {
    const char *name;
    int (*run)(int argc, char **argv);
} commands[] = {{"serve", command_serve},           {"status", command_status},
                {"checkpoint", command_checkpoint}, {"restore", command_restore},
                {"verify", command_verify},         {"export", command_export},
                {"import", command_import},         {"gpu-helper", command_gpu_helper}};

int exit_status(rlshm_result result) {
    if (result == RLSHM_OK)
        return EXIT_SUCCESS;
    fprintf(stderr, "rlshm: %s\n", rlshm_last_error());
    return EXIT_FAILURE;
}

int usage_exit(int option, const char *text) {
    fputs(text, option == 'h' ? stdout : stderr);
    return option == 'h' ? EXIT_SUCCESS : EXIT_USAGE;
}

int read_arguments(int argc, char **argv, const char *allowed, const char *text, arguments *out) {
    static const struct option options[] = {{"socket", required_argument, NULL, 's'},
                                            {"json", no_argument, NULL, 'j'},
                                            {"full", no_argument, NULL, 'f'},
                                            {"list", no_argument, NULL, 'l'},
                                            {"delete", no_argument, NULL, 'd'},
                                            {"format", required_argument, NULL, 'F'},
                                            {"capacity", required_argument, NULL, 'c'},
                                            {"memory", required_argument, NULL, 'm'},
                                            {"time-axis", required_argument, NULL, 't'},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    *out = (arguments){0};
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        if (!strchr(allowed, option))
            return usage_exit(option, text);
        out->socket = option == 's' ? optarg : out->socket;
        out->format = option == 'F' ? optarg : out->format;
        out->capacity = option == 'c' ? optarg : out->capacity;
        out->memory = option == 'm' ? optarg : out->memory;
        out->time_axis = option == 't' ? optarg : out->time_axis;
        out->json |= option == 'j';
        out->full |= option == 'f';
        out->list |= option == 'l';
        out->delete |= option == 'd';
    }
    out->words = argv + optind;
    out->word_count = argc - optind;
    return GO_ON;
}

void print_json(json_t *value) {
    json_dumpf(value, stdout, JSON_COMPACT);
    json_decref(value);
    putchar('\n');
}

int main(int argc, char **argv) {
    const char *name = argc > 1 ? argv[1] : "";
    argv[0] = "rlshm"; /* for getopt's messages and for ps */
    optind = 2;
    for (size_t i = 0; i < sizeof commands / sizeof commands[0]; i++)
        if (strcmp(name, commands[i].name) == 0)
            return commands[i].run(argc, argv);
    if (strcmp(name, "--version") == 0)
        return puts("rlshm " RLSHM_VERSION) < 0;
    return usage_exit(
        strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0 ? 'h' : '?',
        usage);
}
