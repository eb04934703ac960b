/* Data sets in .npz and HDF5 files. NumPy and h5py read those, so the command hands over to the Python
 * package. No shell is involved, and each name travels as one argument. */
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tools/convert/exchange.h"

#define MODULE "rlshm.datasets"
/* Keeps Python from importing modules from the current directory, which may be a downloaded data set's. */
#define SAFE_PATH "-P"

bool dataset_is_at(const char *path, bool is_folder) {
    static const char *const suffixes[] = {".npz", ".hdf5", ".h5", NULL};
    static const char *const minari_files[] = {"data/main_data.hdf5", "data/metadata.json", "main_data.hdf5",
                                               NULL};
    const char *suffix = strrchr(path, '.');
    for (const char *const *each = is_folder ? minari_files : suffixes; *each; each++)
        if (is_folder ? exists(text_of("%s/%s", path, *each)) : suffix && strcasecmp(suffix, *each) == 0)
            return true;
    return false;
}

static bool has_package(const char *python) {
    const char *words[] = {python, SAFE_PATH, "-c", text_of("import %s", MODULE), NULL};
    posix_spawn_file_actions_t quiet;
    pid_t child;
    int status;
    posix_spawn_file_actions_init(&quiet);
    posix_spawn_file_actions_addopen(&quiet, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    return posix_spawnp(&child, python, &quiet, NULL, (char **)words, environ) == 0 &&
           waitpid(child, &status, 0) == child && status == 0;
}

void dataset_import(const arguments *given, uint64_t capacity) {
    const char *chosen = getenv("RLSHM_PYTHON"), *python = chosen && *chosen ? chosen : "python3";
    if (!has_package(python))
        die("%s is read by rlshm's Python package, which %s cannot import: run `pip install "
            "\"rlshm[hdf5]\"`, "
            "or set RLSHM_PYTHON to a Python that has it",
            given->words[given->word_count - 1], python);
    target into = target_open(given, false);
    const char *words[] = {python,
                           SAFE_PATH,
                           "-m",
                           MODULE,
                           rlshm_job_handle(into.job),
                           into.name,
                           into.path,
                           capacity ? text_of("%" PRIu64, capacity) : "",
                           given->memory ? given->memory : "",
                           given->fields ? given->fields : "",
                           given->json ? "json" : "text",
                           NULL};
    execvp(python, (char **)words);
    die("cannot run %s: %m", python);
}
