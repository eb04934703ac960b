#include "base/pool.h"

#include <sched.h>

#include "base/wait.h"

/* A few cores saturate a memory controller. */
#define DEFAULT_THREADS 8
#define MAX_THREADS 64
/* How long a helper spins for the next copy of a series. */
#define LINGER_NS (30 * MICROSECOND_NS)

_Thread_local bool pool_in_series;

/* One call of pool_run(). It lives on the caller's stack. */
typedef struct {
    void (*work)(void *context, size_t piece);
    void *context;
    size_t pieces;
    bool in_series;
    _Atomic size_t next; /* the first piece that no thread has claimed */
    _Atomic int helping; /* how many helpers are using this struct */
} parallel_run;

static struct pool {
    pthread_mutex_t mutex;
    pthread_cond_t offered;
    parallel_run *open;      /* the run that helpers may join, or NULL */
    _Atomic uint64_t offers; /* counts runs, so that a helper joins each only once */
    bool started;
} pool;

static void pool_reset(void) {
    pool = (struct pool){.mutex = PTHREAD_MUTEX_INITIALIZER, .offered = PTHREAD_COND_INITIALIZER};
}

__attribute__((constructor)) static void pool_init(void) {
    pool_reset();
    pthread_atfork(NULL, NULL, pool_reset);
}

/* Returns false if other threads had claimed every piece. */
static bool run_pieces(parallel_run *run) {
    bool has_worked = false;
    for (size_t piece; (piece = atomic_fetch_add(&run->next, 1)) < run->pieces; has_worked = true)
        run->work(run->context, piece);
    return has_worked;
}

/* The mutex is held only for a few stores, so in a series it is quicker to spin for it than to sleep. */
static void pool_lock(void) {
    for (int tries = 0; tries < 100; tries++, cpu_relax())
        if (pthread_mutex_trylock(&pool.mutex) == 0)
            return;
    pthread_mutex_lock(&pool.mutex);
}

static void *helper_main(void *unused) {
    pthread_setname_np(pthread_self(), "rlshm-copy");
    for (uint64_t seen = 0;;) {
        pool_lock();
        while (!pool.open || pool.offers == seen)
            pthread_cond_wait(&pool.offered, &pool.mutex);
        parallel_run *joined = pool.open;
        seen = pool.offers;
        atomic_fetch_add(&joined->helping, 1);
        pthread_mutex_unlock(&pool.mutex);
        bool lingers = run_pieces(joined) && joined->in_series;
        /* Pairs with the load in pool_run(), which may then return: `joined` must not be used again. */
        atomic_fetch_sub(&joined->helping, 1);
        for (int64_t since_ns = clock_ns();
             lingers && pool.offers == seen && clock_ns() - since_ns < LINGER_NS;)
            cpu_relax();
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

/* Returns false if another run has the helpers. */
static bool offer_to_helpers(parallel_run *run) {
    pool_lock();
    bool idle = !pool.open;
    if (!pool.started)
        start_helpers();
    if (idle) {
        pool.open = run;
        pool.offers++;
    }
    pthread_mutex_unlock(&pool.mutex);
    if (idle)
        pthread_cond_broadcast(&pool.offered);
    return idle;
}

void pool_run(void (*work)(void *context, size_t piece), void *context, size_t pieces, uint64_t bytes) {
    parallel_run run = {.work = work, .context = context, .pieces = pieces, .in_series = pool_in_series};
    bool shared = bytes >= (run.in_series ? 2 * POOL_SERIES_PIECE_BYTES : POOL_WORTH_BYTES) && pieces > 1 &&
                  offer_to_helpers(&run);
    run_pieces(&run);
    if (!shared)
        return;
    pool_lock();
    ASSERT(pool.open == &run);
    pool.open = NULL;
    pthread_mutex_unlock(&pool.mutex);
    /* Each helper has at most one piece left, so spin. A helper that takes longer has been preempted. */
    for (int64_t since_ns = clock_ns(); atomic_load(&run.helping) > 0; cpu_relax())
        if (clock_ns() - since_ns > 200 * MICROSECOND_NS)
            usleep(20);
}
