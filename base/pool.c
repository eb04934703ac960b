#include "base/pool.h"

#include <sched.h>

#include "base/wait.h"

/* A few cores saturate a memory controller. */
#define DEFAULT_THREADS 8
#define MAX_THREADS 64
/* How long a helper spins for the next copy of a series. */
#define LINGER_NS (30 * MICROSECOND_NS)

_Thread_local bool pool_in_series;

/* One call of pool_run(). */
typedef struct {
    void (*work)(void *context, size_t piece);
    void *context;
    size_t pieces;
    _Atomic size_t next; /* the first piece that no thread has claimed */
    bool in_series;
} parallel_run;

/* All that an offer changes is in one cache line, since each line must be fetched from the other core. */
static struct pool {
    _Alignas(CACHE_LINE) parallel_run run; /* helpers may use it while `offers` is odd */
    _Atomic uint32_t offers;               /* goes up as a run opens, and as it closes */
    _Atomic int helping;                   /* how many helpers may be using `run` */
    event offered;
    _Atomic bool is_taken; /* by a caller, until its run has ended */
    bool started;
} pool;
static_assert(sizeof pool == CACHE_LINE, "");

static void pool_reset(void) {
    pool = (struct pool){0};
}

__attribute__((constructor)) static void pool_init(void) {
    pthread_atfork(NULL, NULL, pool_reset);
}

/* Returns false if other threads had claimed every piece. */
static bool run_pieces(parallel_run *run) {
    bool has_worked = false;
    for (size_t piece; (piece = atomic_fetch_add(&run->next, 1)) < run->pieces; has_worked = true)
        run->work(run->context, piece);
    return has_worked;
}

static uint32_t await_offer(uint32_t seen, bool lingers) {
    for (int64_t since_ns = clock_ns();; cpu_relax()) {
        uint32_t now = pool.offers;
        if (now % 2 && now != seen)
            return now;
        if (lingers && clock_ns() - since_ns < LINGER_NS)
            continue;
        uint32_t armed = event_arm(&pool.offered);
        if (pool.offers == now)
            event_sleep(&pool.offered, armed, -1);
    }
}

static void *helper_main(void *unused) {
    pthread_setname_np(pthread_self(), "rlshm-copy");
    bool lingers = false;
    for (uint32_t seen = 0;;) {
        seen = await_offer(seen, lingers);
        pool.helping++; /* This and the next load pair with the end of pool_run(). */
        lingers = pool.offers == seen && run_pieces(&pool.run) && pool.run.in_series;
        pool.helping--;
    }
    return unused;
}

static void start_helpers(void) {
    const char *setting = getenv("RLSHM_THREADS");
    long threads = setting ? strtol(setting, NULL, 10) : 0;
    cpu_set_t allowed;
    if (threads < 1 && sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        threads = MIN(CPU_COUNT(&allowed), DEFAULT_THREADS);
    /* A helper that cannot start only costs speed. */
    for (long i = 1; i < MIN(threads, MAX_THREADS); i++)
        thread_start(helper_main, NULL);
    pool.started = true;
}

void pool_run(void (*work)(void *context, size_t piece), void *context, size_t pieces, uint64_t bytes) {
    if (bytes < (pool_in_series ? 2 * POOL_SERIES_PIECE_BYTES : POOL_WORTH_BYTES) || pieces <= 1 ||
        atomic_exchange(&pool.is_taken, true)) {
        for (size_t piece = 0; piece < pieces; piece++)
            work(context, piece);
        return;
    }
    if (!pool.started)
        start_helpers();
    pool.run = (parallel_run){work, context, pieces, .next = 1, .in_series = pool_in_series};
    pool.offers++;
    event_signal(&pool.offered);
    work(context, 0);
    run_pieces(&pool.run);
    pool.offers++;
    /* Each helper has at most one piece left, so spin. A helper that takes longer has been preempted. */
    for (int64_t since_ns = clock_ns(); pool.helping > 0; cpu_relax())
        if (clock_ns() - since_ns > 200 * MICROSECOND_NS)
            usleep(20);
    atomic_store_explicit(&pool.is_taken, false, memory_order_release);
}
