#include "ipc/thing.h"

#include "shm/error.h"

rlshm_result thing_init(thing *thing, rlshm_job *job, thing_kind kind, const char *name) {
    TRY(thing_name_check(thing_kind_name(kind), name));
    TRY(job_add_name(job, name));
    thing->job = job_ref(job);
    thing->kind = kind;
    snprintf(thing->name, sizeof thing->name, "%s", name);
    handle_format(job->line.address.socket, job->line.address.job, name, thing->handle);
    turn_take(&job->things_turn);
    thing->next = job->things;
    job->things = thing;
    turn_give(&job->things_turn);
    return RLSHM_OK;
}

static void grip_sever(grip *grip) {
    mapping_sever(grip->segment);
    if (grip->second_segment)
        mapping_sever(grip->second_segment);
}

static void grip_free(grip *grip) {
    mapping_unref(grip->second_segment);
    mapping_unref(grip->segment);
    mapping_unref(grip->area);
    free(grip);
}

static void free_grips_from(grip *newest) {
    for (grip *each = newest, *older; each; each = older) {
        older = each->older;
        grip_free(each);
    }
}

void thing_free_old_grips(thing *thing) {
    turn_take(&thing->turn);
    grip *current = atomic_load(&thing->grip);
    grip *old = current ? TAKE(current->older) : NULL;
    turn_give(&thing->turn);
    free_grips_from(old);
}

void thing_deinit(thing *thing) {
    if (!thing->job)
        return;
    turn_take(&thing->job->things_turn);
    struct thing **link = &thing->job->things;
    while (*link != thing)
        link = &(*link)->next;
    *link = thing->next;
    turn_give(&thing->job->things_turn);
    if (thing->shed)
        thing->shed(thing);
    free_grips_from(thing->grip);
    job_drop_name(thing->job, thing->name);
    rlshm_job_close(TAKE(thing->job));
}

void thing_shed_if_retired(thing *thing) {
    grip *current = atomic_load(&thing->grip);
    if (!current || atomic_load(&((segment_header *)current->segment->base)->state) != SEGMENT_RETIRED)
        return;
    grip_sever(current);
    if (thing->shed)
        thing->shed(thing);
}

void things_shed(rlshm_job *job) {
    turn_take(&job->things_turn);
    for (thing *each = job->things; each; each = each->next)
        thing_shed_if_retired(each);
    turn_give(&job->things_turn);
}

rlshm_result thing_open(thing *thing, open_flags flags, const void *options, size_t size, reply *out,
                        waiter *wait) {
    request open = {.head = {.op = OP_OPEN,
                             .values = {thing->kind, job_open_flags(thing->job, flags, wait)},
                             .payload_bytes = (uint32_t)size},
                    .name = thing->name,
                    .payload = options,
                    .severable = true};
    rlshm_result result = job_call(thing->job, &open, out, wait);
    /* The supervisor has just rewritten the state, so a stray write to it does not pass for a removal. */
    thing_shed_if_retired(thing);
    return result;
}

rlshm_result thing_install(thing *thing, reply *opened, grip *block, uint64_t bytes) {
    block->thing_id = opened->head.subject;
    block->segment = TAKE(opened->segment);
    block->area = TAKE(opened->area);
    block->job = thing->job;
    block->client_slot = opened->client_slot;
    if (!block->segment || block->segment->bytes < bytes) {
        grip_free(block);
        return thing_blame(thing, fail(RLSHM_E_CORRUPT, "its segment is smaller than its layout"));
    }
    turn_take(&thing->turn);
    grip *current = atomic_load(&thing->grip);
    bool same = current && current->thing_id == block->thing_id && current->area == block->area &&
                !atomic_load(&current->segment->severed);
    if (!same) {
        if (current)
            grip_sever(current);
        block->older = current;
        atomic_store_explicit(&thing->grip, block, memory_order_release);
    }
    turn_give(&thing->turn);
    if (same)
        grip_free(block);
    return RLSHM_OK;
}
