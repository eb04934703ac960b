#include <sys/wait.h>

#include "base/pool.h"
#include "tests/support/support.h"

TestSuite(pool, .timeout = 60);

enum { MOST_PIECES = 100 };

static void count_call(void *calls, size_t piece) {
    ((_Atomic int *)calls)[piece]++;
}

static bool each_piece_runs_once(void) {
    bool is_right = true;
    for (size_t round = 0; round < 10 * MOST_PIECES; round++) {
        size_t pieces = round % MOST_PIECES;
        _Atomic int calls[2 * MOST_PIECES] = {0};
        pool_in_series = round % 3 == 0;
        pool_run(count_call, calls, pieces, POOL_WORTH_BYTES);
        for (size_t piece = 0; piece < COUNT_OF(calls); piece++)
            is_right &= calls[piece] == (piece < pieces);
    }
    return is_right;
}

Test(pool, each_piece_runs_once_with_fewer_or_more_threads_than_pieces_and_lanes) {
    const char *settings[] = {"1", "2", "3", "8", "13"};
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        pid_t child = fork(); /* A process reads the setting once. */
        if (child == 0)
            _exit(setenv("RLSHM_THREADS", settings[i], 1) || !each_piece_runs_once());
        int status;
        cr_assert(waitpid(child, &status, 0) == child && status == 0, "%s threads", settings[i]);
    }
}
