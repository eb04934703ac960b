#include "gpu/pinned_pool.h"

#include "base/lock.h"

/* This many buffers of one size may be busy before a caller waits for the oldest. */
#define MOST_BUSY 3

static lock pool_lock;
static pinned_buffer *oldest; /* a list, in the order in which the buffers came back */

/* Rounds up to one of four sizes for each power of two. */
static uint64_t size_class(uint64_t bytes) {
    bytes = MAX(bytes, 64 * KIB);
    return round_up(bytes, (uint64_t)1 << (61 - __builtin_clzll(bytes)));
}

/* Unlinks the oldest buffer of a size, and counts all that the pool had of that size. */
static pinned_buffer *take_oldest(int device, uint64_t bytes, int *count) {
    pinned_buffer **found = NULL;
    *count = 0;
    lock_acquire(&pool_lock);
    for (pinned_buffer **link = &oldest; *link; link = &(*link)->next)
        if ((*link)->device == device && (*link)->bytes == bytes && ++*count == 1)
            found = link;
    pinned_buffer *buffer = found ? *found : NULL;
    if (buffer)
        *found = TAKE(buffer->next);
    lock_release(&pool_lock);
    return buffer;
}

void pinned_give_back(pinned_buffer *buffer) {
    if (!buffer)
        return;
    lock_acquire(&pool_lock);
    pinned_buffer **end = &oldest;
    while (*end)
        end = &(*end)->next;
    *end = buffer;
    lock_release(&pool_lock);
}

static rlshm_result pinned_new(int device, uint64_t bytes, pinned_buffer **out) {
    AUTO_FREE pinned_buffer *made = malloc(sizeof *made);
    if (!made)
        return fail_memory();
    *made = (pinned_buffer){.device = device, .bytes = bytes};
    TRY(GPU(allocate_pinned, device, bytes, (void **)&made->memory));
    *out = TAKE(made);
    return RLSHM_OK;
}

rlshm_result pinned_take(int device, uint64_t bytes, waiter *wait, pinned_buffer **out) {
    int count;
    pinned_buffer *taken = take_oldest(device, size_class(bytes), &count);
    bool is_free = taken != NULL;
    rlshm_result result = RLSHM_OK;
    if (taken && taken->event)
        result = count < MOST_BUSY ? GPU(poll_event, device, taken->event, &is_free)
                                   : gpu_await_event(device, taken->event, wait);
    if (result == RLSHM_OK && is_free) {
        *out = taken;
        return RLSHM_OK;
    }
    pinned_give_back(taken);
    return result == RLSHM_OK ? pinned_new(device, size_class(bytes), out) : result;
}

rlshm_result pinned_mark_busy(pinned_buffer *buffer) {
    return GPU(record_event, buffer->device, gpu_stream(buffer->device), &buffer->event);
}

static void pinned_free(leftover *leftover) {
    pinned_buffer *buffer = (pinned_buffer *)leftover;
    if (buffer->event)
        GPU_CLEAN_UP(destroy_event, buffer->device, buffer->event);
    GPU_CLEAN_UP(release_pinned, buffer->device, buffer->memory);
    free(buffer);
}

rlshm_result rlshm_gpu_release(double timeout_s) {
    lock_acquire(&pool_lock);
    pinned_buffer *all = TAKE(oldest);
    lock_release(&pool_lock);
    for (pinned_buffer *next; all; all = next) {
        next = all->next;
        leftover_add(&all->leftover, all->device, pinned_free);
    }
    waiter wait = waiter_start(timeout_s);
    return leftovers_release(&wait);
}
