/* A program that was compiled with another release's header. */
#include "base/options.h"
#include "tests/support/support.h"

TestSuite(options, .init = supervisor_up, .fini = supervisor_down, .timeout = 100);

typedef struct {
    rlshm_table_options known;
    int64_t added_later;
} later_table_options;

Test(options, a_later_member_is_refused_only_if_it_is_set) {
    later_table_options options = {.known = {.capacity = 7, .struct_bytes = sizeof options},
                                   .added_later = 1};
    rlshm_table *table;
    FAILS(rlshm_table_open(job, "replay", &options.known, &table, 10), RLSHM_E_SCHEMA,
          "install a later release");
    options.added_later = 0;
    OK(rlshm_table_open(job, "replay", &options.known, &table, 10));
    rlshm_table_close(table);
    FAILS(rlshm_table_open(job, "replay", &RLSHM_OPTIONS(rlshm_table_options, .capacity = 8), &table, 10),
          RLSHM_E_SCHEMA, "capacity");
    FAILS(rlshm_table_open(job, "replay", &(rlshm_table_options){.struct_bytes = 8}, &table, 10),
          RLSHM_E_SCHEMA, "struct_bytes is 8");
}

Test(options, a_later_library_reads_nothing_past_an_earlier_struct) {
    struct {
        int64_t first;
        size_t struct_bytes;
        int64_t added_later;
    } own, given = {.first = 5, .added_later = 9};
    const size_t sizes[] = {0, offsetof(typeof(given), added_later), sizeof given};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        given.struct_bytes = sizes[i];
        OK(OPTIONS_READ(&own, &given));
        cr_assert_eq(own.first, 5);
        cr_assert_eq(own.added_later, sizes[i] == sizeof given ? 9 : 0);
    }
}
