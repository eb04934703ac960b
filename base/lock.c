#include "base/lock.h"

#include "base/wait.h"

#define SPIN_NS (20 * MICROSECOND_NS)

uint32_t process_generation = 1;

static void count_generation(void) {
    process_generation++;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, count_generation);
}

bool lock_acquire_within(lock *lock, int64_t limit_ns) {
    will_block();
    for (int64_t since_ns = clock_ns(); !lock_try(lock); cpu_relax()) {
        int64_t waited_ns = clock_ns() - since_ns;
        if (waited_ns > limit_ns)
            return false;
        if (waited_ns > SPIN_NS)
            usleep(50);
    }
    return true;
}
