#include "gpu/leftovers.h"

#include "base/lock.h"

static lock list_lock;
static leftover *leftovers[RLSHM_MAX_GPUS + 1];
static _Atomic uint64_t gpus_with_leftovers;

/* A forked child cannot use the GPU, so it has nothing to wait for. */
void leftover_add(leftover *leftover, int device, void (*release)(struct leftover *leftover)) {
    if (!gpu_in_use()) {
        release(leftover);
        return;
    }
    lock_acquire(&list_lock);
    *leftover = (struct leftover){.device = device, .release = release, .next = leftovers[device]};
    leftovers[device] = leftover;
    gpus_with_leftovers |= gpu_bit(device);
    lock_release(&list_lock);
}

uint64_t rlshm_gpus_with_leftovers(void) {
    return UNLIKELY(gpus_with_leftovers) && gpu_in_use() ? gpus_with_leftovers : 0;
}

/* If the wait fails, the GPU is lost, and no kernel is running any more. */
static void release_on(int device) {
    lock_acquire(&list_lock);
    leftover *taken = TAKE(leftovers[device]);
    gpus_with_leftovers &= ~gpu_bit(device);
    lock_release(&list_lock);
    will_block();
    if (taken)
        GPU_CLEAN_UP(await_device, device);
    for (leftover *next; taken; taken = next) {
        next = taken->next;
        taken->release(taken);
    }
}

static bool is_capturing(int device) {
    bool found = false;
    GPU_CLEAN_UP(is_capturing, device, gpu_stream(device), &found);
    return found;
}

/* `wait` may be NULL. */
static rlshm_result release_all(waiter *wait) {
    for (uint64_t skipped = 0, gpus; (gpus = rlshm_gpus_with_leftovers() & ~skipped);) {
        int device = RLSHM_CUDA(__builtin_ctzll(gpus));
        if (is_capturing(device)) {
            skipped |= gpu_bit(device);
            continue;
        }
        rlshm_result result = wait ? gpu_await_stream(device, wait) : RLSHM_OK;
        if (result == RLSHM_E_TIMEOUT || result == RLSHM_E_INTERRUPTED)
            return result;
        release_on(device);
    }
    return RLSHM_OK;
}

rlshm_result leftovers_release(waiter *wait) {
    return release_all(wait);
}

void leftovers_release_quietly(void) {
    release_all(NULL);
}
