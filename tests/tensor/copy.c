#include "tensor/copy.h"
#include "base/random.h"
#include "shm/mailbox.h"
#include "tensor/array.h"
#include "tests/support/support.h"

TestSuite(copy, .timeout = 60);

static char *noise(size_t bytes) {
    rng random = {bytes};
    char *data = malloc(bytes + 1);
    for (size_t i = 0; i < bytes; i++)
        data[i] = (char)(random_next(&random) | 1);
    return data;
}

Test(copy, streaming_is_exact_at_any_size_and_alignment) {
    rng random = {1};
    for (int round = 0; round < 300; round++) {
        size_t bytes = random_below(&random, 70000), shift = random_below(&random, 64);
        AUTO_FREE char *from = noise(bytes + 3), *to = calloc(shift + bytes + 1, 1);
        copy_nontemporal(to + shift, from + 3, bytes);
        cr_assert(memcmp(to + shift, from + 3, bytes) == 0);
        cr_assert(to[shift + bytes] == 0 && (shift == 0 || to[shift - 1] == 0));
    }
}

Test(copy, fields_of_every_width_go_in_and_out_without_touching_their_neighbours) {
    for (size_t width = 0; width <= 200; width++) {
        AUTO_FREE char *column = noise(3 * width), *back = calloc(3 * width + 1, 1),
                       *memory = calloc(3, width + 2);
        char *rows[] = {memory, memory + width + 2, memory + 2 * (width + 2)};
        copy_scatter(rows, 1, column, (int64_t)width, SHAPE(2, 0, 1), width, 3);
        for (size_t i = 0; i < 3; i++)
            cr_assert(rows[i][0] == 0 && rows[i][width + 1] == 0);
        copy_gather(back, (char *[]){rows[1], rows[2], rows[0]}, 1, width, 3);
        cr_assert(memcmp(back, column, 3 * width) == 0 && back[3 * width] == 0, "width %zu", width);
    }
}

Test(copy, a_large_transposed_array_is_copied_by_several_threads) {
    enum { ROWS = 1500, COLUMNS = 900 };
    AUTO_FREE int32_t *from = (int32_t *)noise(sizeof(int32_t[ROWS][COLUMNS]));
    AUTO_FREE int64_t *to = malloc(sizeof(int64_t[ROWS][COLUMNS]));
    array_pair pair = {{to, RLSHM_INT64, 2, SHAPE(COLUMNS, ROWS)},
                       {from, RLSHM_INT32, 2, SHAPE(COLUMNS, ROWS), SHAPE(4, 4L * COLUMNS)}};
    OK(array_copy_all(&pair, 1));
    size_t wrong = 0;
    for (size_t i = 0; i < (size_t)ROWS * COLUMNS; i++)
        wrong += to[i] != from[i % ROWS * COLUMNS + i / ROWS];
    cr_assert_eq(wrong, 0);
}

Test(copy, a_mailbox_gives_each_message_once_and_refuses_a_size_that_does_not_fit) {
    static mailbox box;
    static char out[MAX_MESSAGE];
    AUTO_FREE char *message = noise(MAX_MESSAGE);
    for (size_t size = 1; size <= MAX_MESSAGE; size += size < 200 ? 1 : 997)
        for (int again = 0; again < 2; again++) {
            mailbox_send(&box, message, size);
            cr_assert_eq(mailbox_take(&box, memset(out, 0, size)), (ssize_t)size);
            cr_assert(memcmp(out, message, size) == 0);
            cr_assert_eq(mailbox_take(&box, out), 0);
        }
    box.stamp = MAX_MESSAGE + 1;
    cr_assert_eq(mailbox_take(&box, out), -1);
}
