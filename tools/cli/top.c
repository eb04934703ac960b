/* `rlshm top`: the status again and again, with rates worked out from its counters. */
#include <poll.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <time.h>
#include <unistd.h>

#include "tools/cli/status.h"

/* Switches to the alternate screen, hides the cursor and turns off line wrapping; and the reverse. */
#define ENTER_SCREEN "\033[?1049h\033[?25l\033[?7l"
#define LEAVE_SCREEN "\033[?7h\033[?25h\033[?1049l"
#define BAR "##########"
#define SHOWN_READERS 8
#define MAX_INTERVAL_S 86400

/* For each kind, the status counters behind the IN/s and OUT/s columns. */
static const struct {
    const char *kind, *in, *out;
} flows[] = {
    {"table", "rows_written", "rows_sampled"}, {"weights", "version"}, {"queue", "puts", "acknowledged"}};

static volatile sig_atomic_t last_signal;
static struct termios saved_terminal;
static bool has_terminal;

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void add_rate(json_t *resource, const json_t *before, const char *counter, const char *rate,
                     double seconds) {
    /* A counter that has gone back is that of a new resource. */
    if (counter && before && json_number(resource, counter) >= json_number(before, counter))
        json_object_set_new(
            resource, rate,
            json_real((double)(json_number(resource, counter) - json_number(before, counter)) / seconds));
}

static void add_rates(const json_t *job, const json_t *earlier, double seconds) {
    json_auto_t *by_name = json_object();
    EACH_IN(resource, earlier, "things") {
        if (!json_text_equals(resource, "kind", "store"))
            json_object_set(by_name, json_text(resource, "name"), resource);
    }
    EACH_IN(resource, job, "things") {
        const json_t *before = json_object_get(by_name, json_text(resource, "name"));
        for (size_t i = 0; i < sizeof flows / sizeof *flows; i++)
            if (json_text_equals(resource, "kind", flows[i].kind)) {
                add_rate(resource, before, flows[i].in, "in_per_second", seconds);
                add_rate(resource, before, flows[i].out, "out_per_second", seconds);
            }
    }
}

static void print_rate(FILE *to, const json_t *rate) {
    double value = json_number_value(rate), unit = 1;
    const char *suffix = "";
    if (value >= 1e6) {
        unit = 1e6;
        suffix = "M";
    } else if (value >= 1e4) {
        unit = 1e3;
        suffix = "k";
    }
    if (rate)
        fprintf(to, "%.*f%s", value > 0 && value / unit < 100, value / unit, suffix);
    fputc('\t', to);
}

static void print_readers(FILE *to, const json_t *weights) {
    EACH_IN(reader, weights, "readers") {
        if (reader_at % SHOWN_READERS == 0)
            fputs(reader_at ? "\n          " : "    lag by pid:", to);
        fprintf(to, "  %lld: %lld", json_number(reader, "pid"),
                json_number(weights, "version") - json_number(reader, "version"));
    }
    fputs(json_count(weights, "readers") ? "\n" : "", to);
}

static void print_resource(FILE *to, const json_t *resource) {
    fprintf(to, "  %s\t%s\t%s\t%s\t", json_text(resource, "kind"), json_text(resource, "name"),
            SIZE_OF(resource, "bytes"), resource_location(resource));
    print_rate(to, json_object_get(resource, "in_per_second"));
    print_rate(to, json_object_get(resource, "out_per_second"));
    if (json_text_equals(resource, "kind", "table") && json_number(resource, "capacity")) {
        json_int_t percent = json_number(resource, "rows") * 100 / json_number(resource, "capacity");
        fprintf(to, "[%-10.*s] %3lld%% ", (int)percent / 10, BAR, percent);
    }
    fprintf(to, "%s\n", resource_contents(resource));
    print_readers(to, resource);
}

static void print_frame(FILE *to, const json_t *status) {
    columns table;
    columns_begin(&table);
    print_headline(table.lines, status);
    const json_t *by_backing = json_object_get(status, "bytes_by_backing");
    fprintf(table.lines, "hugetlb %s, memory %s, files %s, GPUs %s; in huge pages %s; on disk %s\n",
            SIZE_OF(by_backing, "hugetlb"), SIZE_OF(by_backing, "memory"), SIZE_OF(by_backing, "file"),
            SIZE_OF(by_backing, "gpu"), SIZE_OF(status, "huge_page_bytes"), SIZE_OF(status, "disk_bytes"));
    EACH_IN(job, status, "jobs") {
        fprintf(table.lines, "\njob %s: %s, clients: %zu, last checkpoint: %s\n", json_text(job, "name"),
                SIZE_OF(job, "memory_bytes"), json_count(job, "clients"),
                AS_AGE(json_object_get(job, "checkpoint_time")));
        print_job_warnings(table.lines, job);
        fputs(json_count(job, "things") ? "  KIND\tNAME\tSIZE\tWHERE\tIN/s\tOUT/s\tHOLDS\n" : "",
              table.lines);
        EACH_IN(resource, job, "things")
            print_resource(table.lines, resource);
    }
    print_other_jobs(table.lines, status);
    columns_print(&table, "llrlrr", to);
}

/* Redraws the screen. If `status` is NULL, shows the last error instead. */
static void draw(const json_t *status) {
    struct winsize size = {0};
    columns frame;
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    columns_begin(&frame);
    if (status)
        print_frame(frame.lines, status);
    else
        fprintf(frame.lines, "%s\n", rlshm_last_error());
    fclose(frame.lines);
    fputs("\033[H", stdout);
    char *rest = frame.text;
    for (int row = 1; *rest && (row < size.ws_row || !size.ws_row); row++)
        printf("\033[2K%s\n", strsep(&rest, "\n"));
    printf("\033[J%s", *rest ? "there is more below: `rlshm top JOB` shows one job. q quits" : "q quits");
    free(frame.text);
}

static void record_signal(int number) {
    last_signal = number;
}

static void enter_screen(void) {
    static const int caught[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH};
    for (size_t i = 0; i < sizeof caught / sizeof *caught; i++)
        sigaction(caught[i], &(struct sigaction){.sa_handler = record_signal, .sa_flags = SA_RESTART}, NULL);
    has_terminal = tcgetattr(STDIN_FILENO, &saved_terminal) == 0;
    struct termios single = saved_terminal;
    single.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    if (has_terminal)
        tcsetattr(STDIN_FILENO, TCSANOW, &single);
    fputs(ENTER_SCREEN, stdout);
}

static void leave_screen(void) {
    if (has_terminal)
        tcsetattr(STDIN_FILENO, TCSAFLUSH, &saved_terminal);
    fputs(LEAVE_SCREEN, stdout);
    fflush(stdout);
}

/* False if it is time to quit. */
static bool pause_for(double seconds) {
    struct pollfd keys = {has_terminal ? STDIN_FILENO : -1, POLLIN};
    char key = 0;
    fflush(stdout);
    if (!last_signal && poll(&keys, 1, (int)(seconds * 1000)) > 0 && read(STDIN_FILENO, &key, 1) != 1)
        return false;
    int caught = last_signal;
    last_signal = 0;
    if (caught == SIGTSTP) {
        leave_screen();
        raise(SIGSTOP);
        enter_screen();
    }
    return key != 'q' && (!caught || caught == SIGTSTP || caught == SIGWINCH);
}

static void keep_only(json_t *status, const char *name) {
    json_t *jobs = json_array();
    json_array_append(jobs, job_in(status, name));
    json_object_set_new(status, "jobs", jobs);
    json_object_set_new(status, "unloaded_jobs", json_array());
    json_object_set_new(status, "destroyed_jobs", json_array());
}

/* When the output is not a live screen, the first status is not printed: it is only the baseline for
 * rates. */
static int watch(const arguments *given, json_t *status, double interval_s, long frames, bool on_screen) {
    json_auto_t *before = NULL;
    for (double before_s = 0, time_s = now_s();; before_s = time_s, time_s = now_s()) {
        if (given->word_count)
            keep_only(status, given->words[0]);
        EACH_IN(job, status, "jobs")
            add_rates(job, job_in(before, json_text(job, "name")), time_s - before_s);
        if (on_screen)
            draw(status);
        else if (before && given->json)
            print_json(json_incref(status));
        else if (before)
            print_frame(stdout, status);
        frames -= before != NULL;
        json_decref(before);
        before = status;
        status = NULL;
        if (frames == 0 || !pause_for(interval_s))
            return EXIT_SUCCESS;
        rlshm_result result = fetch_status(given->socket, on_screen ? 1 : STATUS_TIMEOUT_S, &status);
        if (result != RLSHM_OK && !on_screen)
            return exit_status(result);
    }
}

static int run(const arguments *given) {
    json_t *status = NULL;
    double interval_s;
    char *rest = "";
    bool on_screen = isatty(STDOUT_FILENO) && !given->json && !given->count;
    long frames = on_screen ? -1 : 1;
    if (given->count)
        frames = strtol(given->count, &rest, 10);
    if (given->word_count > 1)
        return EXIT_USAGE;
    if (*rest || (given->count && frames < 1)) {
        print_error("--count is a whole number of at least 1, not \"%s\"", given->count);
        return EXIT_USAGE;
    }
    if (rlshm_parse_duration(given->interval ? given->interval : "1s", &interval_s) != RLSHM_OK ||
        interval_s > MAX_INTERVAL_S) {
        print_error("--interval is a time of up to a day, like 0.5s or 2m, not \"%s\"", given->interval);
        return EXIT_USAGE;
    }
    rlshm_result result = fetch_status(given->socket, STATUS_TIMEOUT_S, &status);
    if (result != RLSHM_OK)
        return exit_status(result);
    if (given->word_count && !job_in(status, given->words[0])) {
        print_missing_job(status, given->words[0]);
        json_decref(status);
        return EXIT_FAILURE;
    }
    if (on_screen)
        enter_screen();
    int ended = watch(given, status, fmax(interval_s, 0.05), frames, on_screen);
    if (on_screen)
        leave_screen();
    return ended;
}

const command top_command = {
    .name = "top",
    .summary = "watch them live",
    .run = run,
    .forms = {"[JOB] [--interval TIME] [--count N]"},
    .about = "Shows how full each resource is, what goes in and out of it each "
             "second, and how many versions each reader\n"
             "of weights is behind. Tables count rows, weights count versions, and "
             "queues count samples in and groups out.\n"
             "On a terminal it runs until q is pressed. Elsewhere it prints once.",
    .options = {OPTION(interval, "interval", "TIME", "between two looks (default: 1s)"),
                OPTION(count, "count", "N", "print so many times, as plain text"), SOCKET_OPTION,
                JSON_OPTION},
    .examples = {{"rlshm top run-7 --interval 5s", "one job, with steadier rates"},
                 {"rlshm top --json --count 2", "the status with its rates, a line for each look"}},
};
