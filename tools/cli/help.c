/* The commands' descriptions as --help and as a manual page. */
#include "tools/cli/commands.h"

#define EACH_LISTED(each)                                                                                    \
    for (const command *const *each = commands; *(each); (each)++) /* NOLINT(bugprone-macro-parentheses) */  \
        if ((*(each))->summary)

void print_overview(FILE *to) {
    fputs("usage: rlshm COMMAND [OPTION...]\n\n", to);
    EACH_LISTED(each)
        fprintf(to, "  %-12s%s\n", (*each)->name, (*each)->summary);
    fputs("\n`rlshm COMMAND --help` has a command's options and examples; `rlshm --version` gives the "
          "version.\n",
          to);
}

void print_usage(FILE *to, const command *command) {
    for (const char *const *form = command->forms; *form; form++)
        fprintf(to, "%s rlshm %s %s\n", form == command->forms ? "usage:" : "      ", command->name, *form);
}

void print_help(const command *command) {
    columns table;
    print_usage(stdout, command);
    printf("\n%s\n%s", command->about, command->options->name ? "\n" : "");
    columns_begin(&table);
    for (const command_option *each = command->options; each->name; each++)
        if (each->help)
            fprintf(table.lines, "  --%s %s\t%s\n", each->name, each->value ? each->value : "", each->help);
    columns_print(&table, "l", stdout);
    for (size_t i = 0; command->examples[i].line; i++)
        printf("%s  # %s\n  %s\n", i ? "" : "\nExamples:\n", command->examples[i].meaning,
               command->examples[i].line);
}

/* Prints a roff request, and then the text, escaped so that it shows literally. */
static void roff(const char *request, const char *text) {
    printf("%s\\&", request);
    for (; *text; text++) {
        if (*text == '-')
            fputs("\\-", stdout);
        else if (*text == '\\')
            fputs("\\e", stdout);
        else if (*text == '\n')
            fputs("\n\\&", stdout);
        else if (*text == '\'')
            fputs("\\(aq", stdout);
        else if (*text == '`')
            fputs("\\(ga", stdout);
        else
            putchar(*text);
    }
    putchar('\n');
}

static void print_section(const command *command) {
    char line[256];
    roff(".SS ", command->name);
    for (const char *const *form = command->forms; *form; form++) {
        snprintf(line, sizeof line, "rlshm %s %s", command->name, *form);
        roff(".br\n.B ", line);
    }
    roff(".PP\n", command->about);
    for (const command_option *each = command->options; each->name; each++) {
        snprintf(line, sizeof line, "--%s %s", each->name, each->value ? each->value : "");
        if (each->help) {
            roff(".TP\n.B ", line);
            roff("", each->help);
        }
    }
    for (size_t i = 0; command->examples[i].line; i++) {
        roff(".PP\n.EX\n# ", command->examples[i].meaning);
        roff("", command->examples[i].line);
        puts(".EE");
    }
}

static int print_manual(const arguments *given) {
    if (given->word_count > 0)
        return EXIT_USAGE;
    puts(".TH RLSHM 1 \"\" \"rlshm " RLSHM_VERSION "\"\n.nh\n.ad l\n"
         ".SH NAME\nrlshm \\- replay tables, weights and rollouts in shared memory\n"
         ".SH SYNOPSIS\n.B rlshm\n.IR COMMAND \" [\" OPTION ...]\n"
         ".SH DESCRIPTION\n"
         "A supervisor owns the memory of named jobs. Trainers and generators attach to a job from Python or "
         "C,\n"
         "and work on that memory directly. This command runs a supervisor, watches it, and saves its jobs.\n"
         ".PP\nA size is written like 8G, 512MiB or 1.5T, in powers of 1024. A time is written like 90s, 10m "
         "or 1.5h.\n"
         ".SH COMMANDS");
    EACH_LISTED(each)
        print_section(*each);
    puts(".SH EXIT STATUS\n0 for success, 1 for a failure, and 2 for a wrong command line.\n"
         ".SH SEE ALSO\nThe manual in /usr/share/doc/rlshm, and rlshm.h.");
    return EXIT_SUCCESS;
}

const command manual_command = {
    .name = "manual",
    .summary = "print the manual page",
    .run = print_manual,
    .forms = {""},
    .about = "Prints the manual page, for installations that have none.",
    .examples = {{"rlshm manual | man -l -", "read it"}},
};
