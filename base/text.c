#include "base/text.h"

#include <ctype.h>
#include <pwd.h>

#include "base/error.h"

#define BLANK " \t\r\n"

/* The length of the UTF-8 sequence that starts with this byte, or 0 if none does. */
static size_t sequence_length(uint8_t first) {
    if (first < 0x80)
        return 1;
    if (first < 0xc0 || first >= 0xf8)
        return 0;
    if (first < 0xe0)
        return 2;
    return first < 0xf0 ? 3 : 4;
}

/* The length of the printable UTF-8 character at `text`, or 0. */
static size_t printable_length(const char *text) {
    static const uint32_t smallest[] = {0, 0x20, 0xa0, 0x800, 0x10000};
    uint8_t first = (uint8_t)text[0];
    size_t length = sequence_length(first);
    if (length == 0)
        return 0;
    uint32_t code = length == 1 ? first : first & (0xffU >> (length + 1));
    for (size_t i = 1; i < length; i++) {
        if (((uint8_t)text[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | ((uint8_t)text[i] & 0x3f);
    }
    bool surrogate = code >= 0xd800 && code < 0xe000;
    /* Line separators and bidirectional controls. */
    bool moves_text = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
    bool printable = code >= smallest[length] && code != 0x7f && code <= 0x10ffff;
    return printable && !surrogate && !moves_text ? length : 0;
}

const char *rlshm_escape(const char *text, char *out, size_t size) {
    size_t used = 0;
    while (*text) {
        size_t length = printable_length(text);
        if (used + (length ? length : strlen("\\x00")) >= size)
            break;
        if (length == 0) {
            used += (size_t)snprintf(out + used, 5, "\\x%02x", (uint8_t)*text++);
        } else {
            memcpy(out + used, text, length);
            used += length;
            text += length;
        }
    }
    out[used] = '\0';
    return out;
}

rlshm_result name_check(const char *what, const char *name, const char *forbidden) {
    size_t length = name ? strnlen(name, RLSHM_MAX_NAME + 1) : 0;
    if (length == 0 || length > RLSHM_MAX_NAME)
        return fail(RLSHM_E_SCHEMA, "a %s name must have 1 to %d bytes", what, RLSHM_MAX_NAME);
    if (name[0] == ' ' || name[length - 1] == ' ')
        return fail(RLSHM_E_SCHEMA, "%s name \"%s\" starts or ends with a space", what, name);
    for (const char *at = name; *at; at += printable_length(at)) {
        if (printable_length(at) == 0)
            return fail(RLSHM_E_SCHEMA, "%s name \"%s\" has a character that cannot be printed", what, name);
        if (strchr(forbidden, *at))
            return fail(RLSHM_E_SCHEMA, "%s name \"%s\" has a '%c', which separates the parts of a handle",
                        what, name, *at);
    }
    return RLSHM_OK;
}

const char *rlshm_format_size(uint64_t bytes, char text[RLSHM_SIZE_TEXT]) {
    int power = bytes < KIB ? 0 : (63 - __builtin_clzll(bytes)) / 10;
    if (power == 0)
        snprintf(text, RLSHM_SIZE_TEXT, "%" PRIu64 " B", bytes);
    else
        snprintf(text, RLSHM_SIZE_TEXT, "%.1f %ciB", (double)bytes / (double)(1ULL << 10 * power),
                 "KMGTPE"[power - 1]);
    return text;
}

/* Returns the end of the number, or NULL if there is none. strtod() will not do, since its decimal mark
 * follows the locale of the program that loaded the library. */
static const char *read_decimal(const char *at, long double *value) {
    long double scale = 1;
    bool any = false;
    for (*value = 0; isdigit((uint8_t)*at); any = true)
        *value = *value * 10 + (*at++ - '0');
    if (*at == '.')
        for (at++; isdigit((uint8_t)*at); any = true, scale *= 10)
            *value = *value * 10 + (*at++ - '0');
    *value /= scale;
    return any ? at : NULL;
}

rlshm_result rlshm_parse_size(const char *text, uint64_t *bytes) {
    static const char units[] = "kmgtp";
    long double value;
    const char *at = read_decimal(text + strspn(text, BLANK), &value);
    if (at) {
        at += strspn(at, BLANK);
        const char *unit = *at ? strchr(units, tolower((uint8_t)*at)) : NULL;
        if (unit) {
            value *= (long double)(1ULL << 10 * (unit - units + 1));
            at += tolower((uint8_t)at[1]) == 'i' ? 2 : 1;
        }
        at += tolower((uint8_t)*at) == 'b';
        at += strspn(at, BLANK);
        if (!*at && value >= 1 && value < 0x1p63L && (unit || value == (uint64_t)value)) {
            *bytes = (uint64_t)value;
            return RLSHM_OK;
        }
    }
    return fail(RLSHM_E_SCHEMA, "\"%s\" is not a size: write it like 8G, 512MiB, 1.5T or a number of bytes",
                text);
}

rlshm_result rlshm_parse_duration(const char *text, double *seconds) {
    static const struct {
        const char *words; /* each word has a space on both sides; the empty word means seconds */
        double seconds;
    } units[] = {{"  s sec second seconds ", 1},
                 {" m min minute minutes ", 60},
                 {" h hour hours ", 3600},
                 {" d day days ", 86400}};
    long double value = 0;
    const char *start = text + strspn(text, BLANK), *rest = read_decimal(start, &value);
    const char *word = rest ? rest + strspn(rest, BLANK) : start;
    size_t length = strcspn(word, BLANK);
    char spaced[16];
    bool is_last = !word[length + strspn(word + length, BLANK)] && length < sizeof spaced - 2;
    snprintf(spaced, sizeof spaced, " %.*s ", (int)length, word);
    *seconds = is_last && !rest && strcasecmp(spaced, " never ") == 0 ? RLSHM_FOREVER : 0;
    for (size_t i = 0; is_last && rest && i < COUNT_OF(units); i++)
        if (strcasestr(units[i].words, spaced))
            *seconds = (double)value * units[i].seconds;
    return *seconds > 0 ? RLSHM_OK
                        : fail(RLSHM_E_SCHEMA,
                               "\"%s\" is not a duration: write it like 90s, 10m, 1.5h or never", text);
}

rlshm_result path_expand(const char *path, char out[PATH_MAX]) {
    size_t prefix = path[0] == '~' ? strcspn(path, "/") : 0;
    const char *home = prefix == 1 ? getenv("HOME") : NULL;
    struct passwd entry, *user = NULL;
    char name[256], strings[4 * KIB];
    snprintf(name, sizeof name, "%.*s", (int)prefix - (prefix > 0), path + (prefix > 0));
    if (prefix > 1)
        getpwnam_r(name, &entry, strings, sizeof strings, &user);
    else if (prefix == 1 && !(home && *home))
        getpwuid_r(geteuid(), &entry, strings, sizeof strings, &user);
    home = user ? user->pw_dir : home;
    if (prefix && !(home && *home))
        return fail(RLSHM_E_SCHEMA, "the path %s starts with a home directory that is not known", path);
    if (snprintf(out, PATH_MAX, "%s%s", prefix ? home : "", path + prefix) >= PATH_MAX)
        return fail(RLSHM_E_SCHEMA, "the path %.100s... is too long", path);
    return RLSHM_OK;
}
