#include "tools/cli/output.h"

#include <stdarg.h>
#include <time.h>
#include <wchar.h>

#define MAX_COLUMNS 12
/* A longer cell does not widen its column: it only shifts the rest of its own line. */
#define WIDEST_COLUMN 40

int exit_status(rlshm_result result) {
    return result == RLSHM_OK ? EXIT_SUCCESS : print_error("%s", rlshm_last_error());
}

int print_error(const char *format, ...) {
    char text[4096], safe[sizeof text];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    fflush(stdout);
    fprintf(stderr, "rlshm: %s\n", rlshm_escape(text, safe, sizeof safe));
    return EXIT_FAILURE;
}

void print_json(json_t *value) {
    json_dumpf(value, stdout, JSON_COMPACT);
    json_decref(value);
    putchar('\n');
}

const char *format_age(const json_t *time_s, char text[32]) {
    if (!json_is_number(time_s))
        return "never";
    double age = fmax((double)time(NULL) - floor(json_number_value(time_s)), 0);
    if (age < 120)
        snprintf(text, 32, "%.0f s ago", floor(age));
    else if (age < 7200)
        snprintf(text, 32, "%.0f min ago", floor(age / 60));
    else if (age < 172800)
        snprintf(text, 32, "%.0f h ago", floor(age / 3600));
    else
        snprintf(text, 32, "%.0f days ago", floor(age / 86400));
    return text;
}

void columns_begin(columns *table) {
    table->lines = open_memstream(&table->text, &table->size);
    if (!table->lines)
        exit(print_error("this process is out of memory"));
}

/* The width of a cell on a terminal, where some characters take two columns and some none. */
static int width_of(const char *cell, size_t bytes) {
    wchar_t wide[RLSHM_MAX_NAME + 64];
    size_t count = mbsnrtowcs(wide, &cell, bytes, sizeof wide / sizeof *wide, NULL);
    int width = count == (size_t)-1 ? -1 : wcswidth(wide, count);
    return width < 0 ? (int)bytes : width;
}

void columns_print(columns *table, const char *sides, FILE *to) {
    int widths[MAX_COLUMNS] = {0};
    fclose(table->lines);
    /* The first pass measures the columns, and the second prints them. */
    for (int prints = 0; prints < 2; prints++)
        for (size_t at = 0, column = 0, bytes; at < table->size; at += bytes + 1) {
            const char *cell = table->text + at;
            bytes = strcspn(cell, "\t\n");
            int width = width_of(cell, bytes), padding = widths[column] > width ? widths[column] - width : 0;
            bool is_last = cell[bytes] != '\t', is_right = !is_last && sides[column] == 'r';
            if (prints)
                fprintf(to, "%*s%.*s%*s%s", is_right ? padding : 0, "", (int)bytes, cell,
                        is_right || is_last ? 0 : padding, "", is_last ? "\n" : "  ");
            else if (!is_last && !padding && width <= WIDEST_COLUMN)
                widths[column] = width;
            column = is_last ? 0 : column + 1;
        }
    free(table->text);
}
