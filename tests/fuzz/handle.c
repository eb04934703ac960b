/* Fuzzes the parsers of handles, sizes and durations, and the escaping of text. */
#include "base/text.h"
#include "ipc/address.h"
#include "tests/fuzz/harness.h"

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    const char *seeds[] = {"rlshm:/tmp/socket#run-7/replay\n", "rlshm:here#\xe5\xad\xa6", "1.5 GiB",
                           "90 min"};
    for (size_t i = 0; i < COUNT_OF(seeds); i++) {
        FILE *seed = seed_open(*argc, *argv, (char[]){(char)('a' + i), 0});
        fputs(seeds[i], seed);
        fclose(seed);
    }
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    AUTO_FREE char *text = strndup((const char *)data, size);
    char again[HANDLE_BYTES], once[256], twice[512];
    address first, second;
    if (handle_parse(text, &first) == RLSHM_OK) {
        handle_format(first.socket, first.job, *first.name ? first.name : NULL, again);
        OK(handle_parse(again, &second));
        REQUIRE(!strcmp(first.socket, second.socket) && !strcmp(first.job, second.job) &&
                !strcmp(first.name, second.name));
    }
    REQUIRE(!strpbrk(rlshm_last_error(), "\n\033"));
    rlshm_escape(text, once, sizeof once);
    rlshm_escape(once, twice, sizeof twice);
    REQUIRE(strcmp(once, twice) == 0 && !strpbrk(once, "\n\r\033"));
    uint64_t bytes;
    double seconds;
    REQUIRE(rlshm_parse_size(text, &bytes) != RLSHM_OK || bytes > 0);
    REQUIRE(rlshm_parse_duration(text, &seconds) != RLSHM_OK || seconds > 0);
    return 0;
}
