/* Shell completion. Each shell's script hands the words so far to `rlshm complete`, and quotes what comes
 * back, so a name is never expanded or run. */
#include "tools/cli/status.h"

#define TIMEOUT_S 0.5
/* Tells the script to complete a path. */
enum { EXIT_PATHS = 3 };

static const struct {
    const char *shell, *script;
} scripts[] = {
    {"bash",
     "_rlshm() {\n"
     "    local line=${COMP_LINE:0:COMP_POINT} words=() word= quote= kept=0 i c found\n"
     "    for ((i = 0; i < ${#line}; i++)); do\n"
     "        c=${line:i:1}\n"
     "        if [[ $c == \"$quote\" ]]; then quote=\n"
     "        elif [[ $c == \\\\ && $quote != \\' ]]; then word+=${line:(++i):1}\n"
     "        elif [[ $quote ]]; then word+=$c\n"
     "        elif [[ $c == [\\\"\\'] ]]; then quote=$c\n"
     "        elif [[ $c == [[:space:]] || $word$c == --*= ]]; then words+=(${word:+\"$word\"}) word=\n"
     "        else word+=$c; fi\n"
     "        ((i < ${#line} - ${#2})) && kept=${#word} # bash replaces only $2\n"
     "    done\n"
     "    found=$(command rlshm complete -- \"${words[@]:1}\" \"$word\" 2>/dev/null)\n"
     "    [[ $? == 3 ]] && compopt -o default\n"
     "    [[ $found ]] && while IFS= read -r word; do\n"
     "        word=${word:kept}\n"
     "        case $quote in\n"
     "        \\') word=${word//\\'/\\'\\\\\\'\\'} ;;\n"
     "        \\\") for c in \\\\ \\\" \\$ \\`; do word=${word//\"$c\"/\"\\\\$c\"}; done; "
     "word=${word//!/'\"\\!\"'} ;;\n"
     "        *) [[ $word ]] && printf -v word %q \"$word\" ;;\n"
     "        esac\n"
     "        COMPREPLY+=(\"$word$quote\")\n"
     "    done <<<\"$found\"\n"
     "}\n"
     "complete -F _rlshm rlshm\n"},
    {"zsh",
     "#compdef rlshm\n"
     "_rlshm() {\n"
     "    local found\n"
     "    found=$(command rlshm complete -- \"${(@Q)words[2,CURRENT-1]}\" \"${(Q)PREFIX}\" 2>/dev/null)\n"
     "    if (( $? == 3 )); then _files; else compadd -- ${(f)found}; fi\n"
     "}\n"
     "if [[ $funcstack[1] == _rlshm ]]; then _rlshm; else compdef _rlshm rlshm; fi\n"},
    {"fish", "function __rlshm_complete\n"
             "    set -l word (commandline -ct | string unescape)\n"
             "    command rlshm complete -- (commandline -opc)[2..] \"$word\" 2>/dev/null\n"
             "    test $status = 3; and __fish_complete_path \"$word\"\n"
             "end\n"
             "complete -c rlshm -f -a '(__rlshm_complete)'\n"}};

#define SHELLS (sizeof scripts / sizeof *scripts)

static int print_script(const arguments *given) {
    for (size_t i = 0; given->word_count == 1 && i < SHELLS; i++)
        if (strcmp(given->words[0], scripts[i].shell) == 0)
            return fputs(scripts[i].script, stdout) < 0;
    return EXIT_USAGE;
}

const command completion_command = {
    .name = "completion",
    .summary = "print a completion script for bash, zsh or fish",
    .run = print_script,
    .forms = {"SHELL"},
    .about = "Prints a script that completes commands, options, and the names of "
             "jobs, resources and checkpoints.\n"
             "SHELL is bash, zsh or fish. The Debian package installs all three.",
    .examples = {{"eval \"$(rlshm completion bash)\"", "in ~/.bashrc"}},
};

static const char *typed;

static void offer(const char *prefix, const char *word, int length) {
    char whole[RLSHM_MAX_NAME + 8];
    snprintf(whole, sizeof whole, "%s%.*s", prefix, length, word);
    if (strncmp(whole, typed, strlen(typed)) == 0)
        puts(whole);
}

static void offer_all(const json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        if (!json_text_equals(item, "kind", "store"))
            offer("", json_is_string(item) ? json_string_value(item) : json_text(item, "name"), -1);
    }
}

static void offer_checkpoints(const char *socket, const char *name) {
    rlshm_job *job = NULL;
    json_auto_t *list = NULL;
    rlshm_attach_options options = {
        .socket = socket, .mode = RLSHM_OPEN, .read_only = true, .defer_load = true};
    if (rlshm_attach(name, &options, &job, TIMEOUT_S) == RLSHM_OK &&
        fetch_checkpoints(job, TIMEOUT_S, &list) == RLSHM_OK)
        offer_all(list);
    rlshm_job_close(job);
}

/* Prints the completions for the placeholder at the start of `what`, which is a usage line's or an
 * option's. */
static int offer_values(const char *what, const char *socket, const char *job) {
    json_auto_t *status = NULL;
    what += *what == '[';
    size_t length = strcspn(what, " ].");
    if (strncmp(what, "PATH", 4) == 0 || strncmp(what, "DIR", 3) == 0)
        return EXIT_PATHS;
    for (const char *at = what; memchr(what, '|', length) && at < what + length; at += strcspn(at, "|") + 1)
        offer("", at, (int)strcspn(at, "|"));
    for (size_t i = 0; strncmp(what, "SHELL", 5) == 0 && i < SHELLS; i++)
        offer("", scripts[i].shell, -1);
    if (strncmp(what, "CHECKPOINT", 10) == 0)
        offer_checkpoints(socket, job);
    if (strncmp(what, "NAME", 4) == 0 && fetch_status(socket, TIMEOUT_S, &status) == RLSHM_OK)
        offer_all(json_object_get(job_in(status, job), "things"));
    if (strncmp(what, "JOB", 3) == 0 && fetch_status(socket, TIMEOUT_S, &status) == RLSHM_OK) {
        offer_all(json_object_get(status, "jobs"));
        offer_all(json_object_get(status, "unloaded_jobs"));
        offer_all(json_object_get(status, "destroyed_jobs"));
    }
    return EXIT_SUCCESS;
}

static const command_option *option_named(const command *command, const char *word) {
    for (const command_option *each = command->options; each->name; each++)
        if (strncmp(word, "--", 2) == 0 && strcmp(word + 2, each->name) == 0)
            return each;
    return NULL;
}

static int complete_arguments(const command *command, char **word, char **last) {
    const char *socket = NULL, *job = "", *form = command->forms[0];
    bool takes_keys = false;
    for (; word < last; word++) {
        const command_option *option = option_named(command, *word);
        if (option && option->value && ++word == last)
            return offer_values(option->value, socket, job);
        if (option && option->field == offsetof(arguments, socket))
            socket = *word;
        if (option && option->field == offsetof(arguments, keys))
            takes_keys = true;
        if (option || **word == '-')
            continue;
        job = *job ? job : *word;
        size_t length = strcspn(form, " ");
        if (!memmem(form, length, "...", 3))
            form += length + (form[length] == ' ');
    }
    if (*typed != '-')
        return takes_keys && *job ? EXIT_SUCCESS : offer_values(form, socket, job);
    for (const command_option *each = command->options; each->name; each++)
        if (each->help)
            offer("--", each->name, -1);
    offer("--", "help", -1);
    return EXIT_SUCCESS;
}

static int complete(const arguments *given) {
    if (given->word_count == 0)
        return EXIT_USAGE;
    char **last = given->words + given->word_count - 1;
    const command *named = command_named(given->words[0]);
    typed = *last;
    for (const command *const *each = commands; given->word_count == 1 && *each; each++)
        if ((*each)->summary)
            offer("", (*each)->name, -1);
    return named && given->word_count > 1 ? complete_arguments(named, given->words + 1, last) : EXIT_SUCCESS;
}

const command complete_command = {
    .name = "complete",
    .run = complete,
    .forms = {"-- WORD..."},
    .about = "Lists what the last word could be.",
};
