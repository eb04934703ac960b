/* The client side of anything with a name in a job: what tables, weights and shared trees have in common.
 *
 * A thing is a name and, once it has been opened, a grip on its first segment. Each call asks whether
 * that segment is live. If it is not (after a fork, a removal or the loss of the supervisor), the call
 * opens the name again and gets a new grip. Old grips are severed but stay allocated while other threads may
 * be using them: until the thing is closed, unless its kind knows better.
 */
#pragma once

#include "ipc/job.h"
#include "shm/error.h"

/* A kind extends this by making it the first member of a larger block. */
typedef struct grip {
    uint64_t thing_id;
    mapping *segment;
    mapping *area; /* of the attachment that it was opened under */
    rlshm_job *job;
    uint32_t client_slot;
    struct grip *older;
    mapping *second_segment; /* the kind may set it before thing_install(), which takes it over */
} grip;

typedef struct thing {
    grip *_Atomic grip;
    rlshm_job *job;
    thing_kind kind;
    turn turn;
    /* Lets go of whatever else of a retired thing is mapped. May be NULL. */
    void (*shed)(struct thing *thing);
    struct thing *next;
    char name[RLSHM_MAX_NAME + 1];
    char handle[HANDLE_BYTES];
} thing;

/* The thing starts zeroed. thing_deinit() is safe after a failure. */
rlshm_result thing_init(thing *thing, rlshm_job *job, thing_kind kind, const char *name);
void thing_deinit(thing *thing);

/* The supervisor may be down, if its memory is kept for the next. The state is read last, since the look at
 * the supervisor severs the mappings of an attachment that turns out to be lost. */
static inline bool grip_is_live(const grip *grip) {
    return (LIKELY(area_has_supervisor((client_area *)grip->area->base)) ||
            (segment_is_live(grip->segment->base) && job_memory_is_kept(grip->job))) &&
           segment_is_live(grip->segment->base);
}

static inline grip *thing_live_grip(thing *thing) {
    grip *current = atomic_load_explicit(&thing->grip, memory_order_acquire);
    return LIKELY(current && grip_is_live(current)) ? current : NULL;
}

/* Unmaps and frees every grip but the current one. No thread may be using those. */
void thing_free_old_grips(thing *thing);

/* Asks for the thing by name. */
rlshm_result thing_open(thing *thing, open_flags flags, const void *options, size_t size, reply *out,
                        waiter *wait);

/* Makes the segment in `opened` current, unless it already is. Takes over `block`, which is from calloc()
 * and starts with a grip. The segment must have `bytes`. */
rlshm_result thing_install(thing *thing, reply *opened, grip *block, uint64_t bytes);

static inline rlshm_result grip_take_note(const grip *grip, note **out) {
    return ledger_take(&((client_area *)grip->area->base)->ledger, grip->thing_id, out);
}

/* Puts the thing's kind and name in front of the current error. Returns `result`. */
static inline rlshm_result thing_blame(const thing *thing, rlshm_result result) {
    if (UNLIKELY(result != RLSHM_OK))
        error_prefix("%s \"%s\"", thing_kind_name(thing->kind), thing->name);
    return result;
}

/* These unmap what was removed, so that its memory comes back. */
void thing_shed_if_retired(thing *thing);
void things_shed(rlshm_job *job);
