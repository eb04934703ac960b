#include "base/text.h"
#include "ipc/address.h"
#include "tests/support/support.h"

TestSuite(text, .timeout = 60);

Test(text, sizes_as_people_type_them) {
    const struct {
        const char *text;
        uint64_t bytes;
    } sizes[] = {{"8G", 8 * GIB},          {"8GiB", 8 * GIB},     {"8 gb", 8 * GIB}, {"8Gi", 8 * GIB},
                 {" 512m\r\n", 512 * MIB}, {"1.5T", 1536 * GIB},  {".5k", 512},      {"4096", 4096},
                 {"4096 B", 4096},         {"1000000.0", 1000000}};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        uint64_t bytes;
        OK(rlshm_parse_size(sizes[i].text, &bytes));
        cr_assert_eq(bytes, sizes[i].bytes, "%s", sizes[i].text);
    }
}

Test(text, what_is_not_a_size) {
    const char *texts[] = {"",   "G",   "-1G", "0",   "1,5G",      "1.5",
                           "8X", "8GG", "1e9", "nan", "99999999P", "8 G B"};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        FAILS(rlshm_parse_size(texts[i], &(uint64_t){0}), RLSHM_E_SCHEMA, "is not a size");
}

Test(text, durations_as_people_type_them) {
    const struct {
        const char *text;
        double seconds;
    } times[] = {{"90", 90},          {"90s", 90},        {"10 min", 600},
                 {" 1.5H\r\n", 5400}, {"2 days", 172800}, {"Never", RLSHM_FOREVER}};
    double seconds;
    for (size_t i = 0; i < COUNT_OF(times); i++) {
        OK(rlshm_parse_duration(times[i].text, &seconds));
        cr_assert_eq(seconds, times[i].seconds, "%s", times[i].text);
    }
    const char *wrong[] = {"", "0", "-1", "m", "10ms", "1h30m", "1 h 30", "1,5h", "5 never"};
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        FAILS(rlshm_parse_duration(wrong[i], &seconds), RLSHM_E_SCHEMA, "is not a duration");
}

Test(text, sizes_are_printed_in_the_largest_unit) {
    cr_assert_str_eq(SIZE_TEXT(1023), "1023 B");
    cr_assert_str_eq(SIZE_TEXT(113 * GIB / 2), "56.5 GiB");
    cr_assert_str_eq(SIZE_TEXT(UINT64_MAX), "16.0 EiB");
}

Test(text, only_printable_text_passes_unescaped) {
    char out[64];
    rlshm_escape("é\x1b[2J\xff\xc2\x9b\xc0\x80日", out, sizeof out);
    cr_assert_str_eq(out, "é\\x1b[2J\\xff\\xc2\\x9b\\xc0\\x80日");
    cr_assert_str_eq(rlshm_escape("abcdefgh", out, 8), "abcdefg");
    cr_assert_str_eq(rlshm_escape("abcd\n", out, 8), "abcd");
}

Test(text, handles_come_apart_at_the_last_hash) {
    address parsed;
    OK(handle_parse(" rlshm:/a#b/socket#run 7/rollout/3\r\n", &parsed));
    cr_assert_str_eq(parsed.socket, "/a#b/socket");
    cr_assert_str_eq(parsed.job, "run 7");
    cr_assert_str_eq(parsed.name, "rollout/3");
    const char *broken[] = {"",          "rlshm:",        "rlshm:/s",    "rlshm:#job",
                            "rlshm:/s#", "rlshm:/s#job/", "http://s#job"};
    for (size_t i = 0; i < COUNT_OF(broken); i++)
        cr_assert_eq(handle_parse(broken[i], &parsed), RLSHM_E_SCHEMA, "%s", broken[i]);
}
