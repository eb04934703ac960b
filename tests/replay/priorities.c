#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "replay/table.h"
#include "tests/support/support.h"

TestSuite(priorities, .init = supervisor_up, .fini = supervisor_down, .timeout = 120);

#define CAPACITY 5000
#define BATCH 64
#define WORKERS 3
#define UPDATES 10000000

static rlshm_table *table;
static _Atomic uint64_t *updates;

/* It samples, updates, and now and then writes. A row holds its own check. */
static void work(uint64_t seed) {
    rng random = {seed};
    int64_t ids[BATCH], values[BATCH];
    double priorities[BATCH];
    rlshm_array column = {values, RLSHM_INT64, 1, SHAPE(BATCH)},
                given = {priorities, RLSHM_FLOAT64, 1, SHAPE(BATCH)};
    for (;; *updates += BATCH) {
        if (rlshm_table_sample(table, BATCH, &column, ids, 30) != RLSHM_OK)
            _exit(1);
        for (int i = 0; i < BATCH; i++) {
            priorities[i] = ldexp((double)random_below(&random, 1000), (int)random_below(&random, 40) - 30);
            if (values[i] != 7)
                _exit(2);
        }
        if (rlshm_table_update_priorities(table, &(rlshm_array){ids, RLSHM_INT64, 1, SHAPE(BATCH)}, &given,
                                          30) != RLSHM_OK ||
            (random_below(&random, 8) == 0 &&
             rlshm_table_extend(table, &column, BATCH, &given, NULL, 30) != RLSHM_OK))
            _exit(3);
    }
}

static pid_t start_worker(rng *random) {
    uint64_t seed = random_next(random);
    pid_t pid = fork();
    if (pid == 0)
        work(seed);
    return pid;
}

static void kill_worker(pid_t pid) {
    int status;
    kill(pid, SIGKILL);
    waitpid(pid, &status, 0);
    cr_assert(WIFSIGNALED(status), "a worker ended with %d", WEXITSTATUS(status));
}

Test(priorities, the_tree_equals_a_recomputation_after_ten_million_updates_with_deaths_and_stops) {
    rlshm_node row[] = {{.kind = RLSHM_TUPLE, .children = 1}, {.array = {NULL, RLSHM_INT64}}};
    OK(rlshm_table_open(job, "replay",
                        &(rlshm_table_options){CAPACITY, TREE(row), .prioritized = true, .alpha = 0.7},
                        &table, 10));
    OK(rlshm_table_append(table, &(rlshm_array){&(int64_t){7}, RLSHM_INT64}, NULL, NULL, 10));
    updates = mmap(NULL, sizeof *updates, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    rng random = {1};
    pid_t workers[WORKERS];
    for (int i = 0; i < WORKERS; i++)
        workers[i] = start_worker(&random);
    while (*updates < UPDATES) {
        pid_t *victim = &workers[random_below(&random, WORKERS)];
        kill(*victim, SIGSTOP);
        usleep((useconds_t)random_below(&random, 4000));
        kill(*victim, SIGCONT);
        if (random_below(&random, 4) == 0) {
            kill_worker(*victim);
            *victim = start_worker(&random);
        }
    }
    for (int i = 0; i < WORKERS; i++)
        kill_worker(workers[i]);
    cr_assert_gt(status_number("repairs"), 0);

    const table_binding *binding = (table_binding *)resource_live_binding(&table->resource);
    priority_tree kept = binding_tree(binding),
                  anew = {kept.layout, aligned_alloc(TREE_ALIGNMENT, kept.layout->bytes)};
    memcpy(memset(anew.base, 0, kept.layout->bytes), kept.base, kept.layout->offsets[0]);
    priority_tree_refresh_run(anew, 0, CAPACITY);
    for (uint64_t node = kept.layout->offsets[0]; node < kept.layout->bytes; node += 16)
        cr_assert_arr_eq(kept.base + node, anew.base + node, 12); /* all but its counter */
    window window = window_now(binding);
    double sum = 0;
    for (uint64_t id = window.first; id < window.first + window.count; id++) {
        cr_assert_eq(priority_tree_leaf(kept, id) > 0, window_stores(&window, id));
        sum += priority_tree_leaf(kept, id);
    }
    cr_assert_geq(priority_tree_root(kept).sum, sum * (1 - 1e-5));
    free(anew.base);
    rlshm_table_close(table);
}
