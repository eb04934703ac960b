#include "base/pool.h"

#include <sched.h>

#include "base/wait.h"

/* A few cores saturate a memory controller. */
#define DEFAULT_THREADS 8
#define MAX_THREADS 64
/* How long a helper spins for the next copy of a series. */
#define LINGER_NS (30 * MICROSECOND_NS)

_Thread_local bool pool_in_series;

/* One call of pool_run(). Its pieces are cut into lanes. A thread starts in the same lane in every run, so a
 * buffer that is filled again and again stays in the caches of the cores that fill it. */
typedef struct {
    void (*work)(void *context, size_t piece);
    void *context;
    size_t pieces;
    uint32_t lanes;
    bool in_series;
    _Atomic size_t claimed[DEFAULT_THREADS]; /* how many pieces of each lane */
} parallel_run;

/* All that an offer of one lane changes is in one cache line, since each line must be fetched from the other
 * core. */
static struct pool {
    _Alignas(CACHE_LINE) _Atomic uint32_t offers; /* goes up as a run opens, and as it closes */
    _Atomic int helping;                          /* how many helpers may be using `run` */
    event offered;
    _Atomic bool is_taken;   /* by a caller, until its run has ended */
    _Atomic uint8_t helpers; /* that have started */
    uint8_t threads;         /* with the caller, or 0 until the helpers start */
    parallel_run run;        /* helpers may use it while `offers` is odd */
} pool;
static_assert(offsetof(struct pool, run.claimed[1]) <= CACHE_LINE, "");

static void pool_reset(void) {
    pool = (struct pool){0};
}

__attribute__((constructor)) static void pool_init(void) {
    pthread_atfork(NULL, NULL, pool_reset);
}

static size_t lane_start(const parallel_run *run, size_t lane) {
    return (run->pieces * lane + run->lanes - 1) / run->lanes;
}

/* Works through the thread's own lane, and then helps in the others. Returns false if other threads had
 * claimed every piece. */
static bool run_pieces(parallel_run *run, size_t thread) {
    bool has_worked = false;
    for (size_t i = 0; i < run->lanes; i++) {
        size_t lane = (thread + i) % run->lanes;
        size_t first = lane_start(run, lane), count = lane_start(run, lane + 1) - first;
        for (size_t at; (at = run->claimed[lane]++) < count; has_worked = true)
            run->work(run->context, first + at);
    }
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
    size_t thread = ++pool.helpers;
    bool lingers = false;
    for (uint32_t seen = 0;;) {
        seen = await_offer(seen, lingers);
        pool.helping++; /* This and the next load pair with the end of pool_run(). */
        lingers = pool.offers == seen && run_pieces(&pool.run, thread) && pool.run.in_series;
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
    pool.threads = (uint8_t)MAX(MIN(threads, MAX_THREADS), 1);
    /* A helper that cannot start only costs speed. */
    for (size_t i = 1; i < pool.threads; i++)
        thread_start(helper_main, NULL);
}

/* Leaves the first piece to the caller. */
static void run_init(parallel_run *run, void (*work)(void *, size_t), void *context, size_t pieces) {
    run->work = work;
    run->context = context;
    run->pieces = pieces;
    run->in_series = pool_in_series;
    run->lanes = pool_in_series ? 1 : (uint32_t)MIN(pool.threads, COUNT_OF(run->claimed));
    for (size_t lane = 0; lane < run->lanes; lane++)
        atomic_store_explicit(&run->claimed[lane], lane == 0, memory_order_relaxed);
}

void pool_run(void (*work)(void *context, size_t piece), void *context, size_t pieces, uint64_t bytes) {
    if (bytes < (pool_in_series ? 2 * POOL_SERIES_PIECE_BYTES : POOL_WORTH_BYTES) || pieces <= 1 ||
        atomic_exchange(&pool.is_taken, true)) {
        for (size_t piece = 0; piece < pieces; piece++)
            work(context, piece);
        return;
    }
    if (!pool.threads)
        start_helpers();
    run_init(&pool.run, work, context, pieces);
    pool.offers++;
    event_signal(&pool.offered);
    work(context, 0);
    run_pieces(&pool.run, 0);
    pool.offers++;
    /* Each helper has at most one piece left, so spin. A helper that takes longer has been preempted. */
    for (int64_t since_ns = clock_ns(); pool.helping > 0; cpu_relax())
        if (clock_ns() - since_ns > 200 * MICROSECOND_NS)
            usleep(20);
    atomic_store_explicit(&pool.is_taken, false, memory_order_release);
}
