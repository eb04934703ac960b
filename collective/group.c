/* Joining a rank group and running its steps. protocol.h describes the protocol. */
#include "collective/group.h"

#include <stdarg.h>

#include "base/checksum.h"
#include "base/random.h"
#include "tensor/tree.h"

/* How long a rank spins before it sleeps: about the cost of sleeping and being woken. */
#define SPIN_NS (50 * MICROSECOND_NS)
/* How long to wait for a rank slot that is taken. A killed process keeps its slot until the kernel has freed
 * its memory. */
#define RANK_SLOT_WAIT_NS (3 * SECOND_NS)
#define CHECK_SUPERVISOR_AFTER_NS SECOND_NS

/* Reads a negative `*value` from the environment. A launch that spans several machines uses the `local`
 * variable, since a rank group is on one machine. */
static rlshm_result from_environment(const char *variable, const char *local, const char *argument,
                                     int *value) {
    const char *all = getenv("WORLD_SIZE"), *here = getenv("LOCAL_WORLD_SIZE");
    if (all && here && strcmp(all, here) != 0)
        variable = local;
    const char *text = getenv(variable);
    char *end = NULL;
    long number = *value;
    if (number < 0 && text)
        number = strtol(text, &end, 10);
    if (number < 0 || number > INT32_MAX || (end && (end == text || *end)))
        return fail(RLSHM_E_SCHEMA, "$%s is no number: pass %s=, or start the ranks with torchrun", variable,
                    argument);
    *value = (int)number;
    return RLSHM_OK;
}

static rlshm_result take_rank_slot(rlshm_job *job, const char *name, join_request *join, reply *out,
                                   waiter *wait) {
    request open = {.op = OP_OPEN,
                    .kind = KIND_GROUP,
                    .open_flags = OPEN_CREATE,
                    .name = name,
                    .fields = STRUCT_AT(join),
                    .is_invalidated_if_lost = true};
    for (int64_t since_ns = clock_ns();; reply_deinit(out)) {
        rlshm_result result = job_call(job, &open, out, wait);
        if (result != RLSHM_E_DENIED)
            return result;
        if (clock_ns() - since_ns > RANK_SLOT_WAIT_NS || waiter_left_ns(wait) <= 10 * MILLISECOND_NS)
            return RLSHM_E_SCHEMA;
        TRY(waiter_pause(wait, 10 * MILLISECOND_NS, "a rank slot in group \"%s\"", name));
    }
}

rlshm_result rlshm_group_join(rlshm_job *job, const char *name, int rank, int world_size, rlshm_group **group,
                              double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    AUTO(reply_deinit) reply joined = {0};
    TRY(job_require_writable(job));
    TRY(resource_name_check("group", name));
    TRY(from_environment("RANK", "LOCAL_RANK", "rank", &rank));
    TRY(from_environment("WORLD_SIZE", "LOCAL_WORLD_SIZE", "world_size", &world_size));
    if (rank >= world_size || world_size > MAX_RANKS)
        return fail(RLSHM_E_SCHEMA, "rank=%d must be below world_size=%d, which is at most %d", rank,
                    world_size, MAX_RANKS);
    AUTO_FREE rlshm_group *made = calloc(1, sizeof *made);
    if (!made)
        return fail_memory();
    join_request join = {.rank = (uint64_t)rank, .size = (uint64_t)world_size, .token = random_entropy()};
    TRY(take_rank_slot(job, name, &join, &joined, &wait));
    if (!joined.segment || joined.segment->bytes < group_bytes((uint64_t)world_size))
        return fail(RLSHM_E_CORRUPT, "the segment of group \"%s\" is smaller than its layout", name);
    mapping_prefault(joined.segment);
    *made = (rlshm_group){.references = 1,
                          .job = job_ref(job),
                          .segment = joined.segment,
                          .shared = (group_shared *)joined.segment->base,
                          .rank = rank,
                          .size = world_size};
    joined.segment = NULL;
    snprintf(made->name, sizeof made->name, "%s", name);
    *group = TAKE(made);
    return RLSHM_OK;
}

rlshm_group *group_ref(rlshm_group *group) {
    unsigned before = atomic_fetch_add(&group->references, 1);
    ASSERT(before > 0);
    return group;
}

void group_unref(rlshm_group *group) {
    if (!group)
        return;
    unsigned before = atomic_fetch_sub(&group->references, 1);
    ASSERT(before > 0);
    if (before > 1)
        return;
    nccl_close(group);
    mapping_unref(group->segment);
    rlshm_job_close(group->job);
    free(group);
}

void rlshm_group_close(rlshm_group *group) {
    if (group)
        group_break(group->shared, (uint64_t)group->rank, RANK_LEFT);
    group_unref(group);
}

int rlshm_group_rank(const rlshm_group *group) {
    return group->rank;
}

int rlshm_group_size(const rlshm_group *group) {
    return group->size;
}

uint64_t rlshm_group_steps(const rlshm_group *group) {
    return group->step;
}

int64_t rlshm_group_shard(const rlshm_group *group, int64_t count) {
    return count > group->rank ? (count - group->rank - 1) / group->size + 1 : 0;
}

static rlshm_result check_step(const rlshm_group *group, uint64_t step) {
    static const char *const how[] = {"is gone", "has died", "has left", "has given up a call"};
    const group_shared *shared = group->shared;
    bool is_retired = atomic_load(&shared->header.state) == SEGMENT_RETIRED;
    uint32_t first_departure = atomic_load(&shared->first_departure),
             rank = first_departure / 4 % (uint32_t)group->size;
    if (UNLIKELY(first_departure) && atomic_load(&shared->rank_slots[rank].passed) < step)
        return fail(RLSHM_E_PEER_DIED,
                    "rank %u of group \"%s\" (pid %d) %s: every rank must join the group again", rank,
                    group->name, shared->rank_slots[rank].pid, how[first_departure % 4]);
    if (UNLIKELY(is_retired && !first_departure))
        return fail(RLSHM_E_PEER_DIED,
                    "group \"%s\" was removed, or is that of the process that forked this one: join it again",
                    group->name);
    return RLSHM_OK;
}

rlshm_result group_check(const rlshm_group *group) {
    return check_step(group, group->step + 1);
}

rlshm_result group_give_up(rlshm_group *group, rlshm_result result) {
    group_break(group->shared, (uint64_t)group->rank, RANK_GAVE_UP);
    return result;
}

/* Waits until every rank has arrived at this step. Departures are checked after arrivals, because a rank that
 * gives up records its departure before it releases anything. */
static rlshm_result await_all(rlshm_group *group, waiter *wait) {
    group_shared *shared = group->shared;
    int64_t since_ns = 0, waited_ns = 0;
    for (int late = 0, spins = 1;; spins++) {
        while (late < group->size && atomic_load(&shared->rank_slots[late].arrived) >= group->step)
            late++;
        TRY(check_step(group, group->step));
        if (late == group->size)
            return RLSHM_OK;
        if (waited_ns >= SPIN_NS || spins % 16 == 0) {
            since_ns = since_ns ? since_ns : clock_ns();
            waited_ns = clock_ns() - since_ns;
        }
        if (waited_ns < SPIN_NS) {
            cpu_relax();
            continue;
        }
        /* Only the supervisor can report a rank's death, so a long wait checks that there is one. */
        if (waited_ns > CHECK_SUPERVISOR_AFTER_NS)
            TRY(job_require_supervisor(group->job, wait));
        TRY(waiter_sleep(wait, &shared->changed, "rank %d of group \"%s\"", late, group->name));
    }
}

rlshm_result group_step(rlshm_group *group, waiter *wait) {
    rank_slot *own = &group->shared->rank_slots[group->rank];
    if (UNLIKELY(atomic_exchange(&group->is_in_use, true)))
        return group_give_up(group,
                             fail(RLSHM_E_SCHEMA, "two threads are using group \"%s\" at once", group->name));
    fault_point("group.arriving");
    atomic_store(&own->arrived, ++group->step);
    fault_point("group.arrived");
    event_signal(&group->shared->changed);
    wait->armed = NULL;
    wait->nap_ns = 0;
    rlshm_result result = await_all(group, wait);
    group->has_met = result == RLSHM_OK;
    if (LIKELY(group->has_met))
        atomic_store_explicit(&own->passed, group->step, memory_order_release);
    atomic_store_explicit(&group->is_in_use, false, memory_order_release);
    return group->has_met ? RLSHM_OK : group_give_up(group, result);
}

group_call group_call_of(const char *format, ...) {
    group_call call = {0};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(call.text, sizeof call.text, format, arguments);
    va_end(arguments);
    call.signature = checksum(call.text, strlen(call.text), 0);
    return call;
}

void group_call_add_tree(group_call *call, const rlshm_tree *tree) {
    const rlshm_array *first = NULL;
    size_t arrays = 0, used = strlen(call->text);
    uint64_t elements = 0;
    for (const rlshm_node *node = tree->nodes; node < tree->nodes + tree->count; node++) {
        bool is_array = node->kind == RLSHM_ARRAY;
        int64_t words[3 + RLSHM_MAX_DIMS] = {node_children(node), node->key ? 0 : node->index,
                                             is_array ? node->array.dtype : 0};
        for (int axis = 0; is_array && axis < node->array.ndim; axis++)
            words[3 + axis] = node->array.shape[axis] + 1;
        call->signature = checksum(words, sizeof words, call->signature);
        if (node->key)
            call->signature = checksum(node->key, strlen(node->key), call->signature);
        if (is_array && !first)
            first = &node->array;
        arrays += is_array;
        elements += is_array ? array_elements(&node->array) : 0;
    }
    if (arrays == 1)
        snprintf(call->text + used, sizeof call->text - used, " of %s", ARRAY_TEXT(first));
    else
        snprintf(call->text + used, sizeof call->text - used, " of %zu arrays with %" PRIu64 " elements",
                 arrays, elements);
}

int group_first_mismatch(const rlshm_group *group) {
    for (int rank = 1; rank < group->size; rank++)
        if (group_call_by(group, rank)->signature != group_call_by(group, 0)->signature)
            return rank;
    return 0;
}

static rlshm_result compare_calls(const rlshm_group *group) {
    for (int rank = 0; rank < group->size; rank++)
        if (UNLIKELY(group_call_by(group, rank)->result))
            return fail(group_call_by(group, rank)->result, "rank %d of group \"%s\": %s", rank, group->name,
                        GROUP_TEXT(group, rank));
    int rank = group_first_mismatch(group);
    if (UNLIKELY(rank))
        return fail(RLSHM_E_SCHEMA,
                    "the ranks of group \"%s\" disagree: rank 0 is at %s, and rank %d at %s%s", group->name,
                    GROUP_TEXT(group, 0), rank, GROUP_TEXT(group, rank),
                    strcmp(GROUP_TEXT(group, 0), GROUP_TEXT(group, rank))
                        ? ""
                        : ", with other keys, types, shapes or ties");
    return RLSHM_OK;
}

rlshm_result group_meet(rlshm_group *group, group_call *call, rlshm_result own, waiter *wait) {
    group->has_met = false;
    if (own == RLSHM_E_INTERRUPTED)
        return group_give_up(group, own);
    TRY(group_check(group));
    call->result = (uint16_t)own;
    if (own != RLSHM_OK)
        snprintf(call->text, sizeof call->text, "%.*s", (int)sizeof call->text - 1, rlshm_last_error());
    memcpy(&group->shared->rank_slots[group->rank].calls[(group->step + 1) % 2], call,
           offsetof(group_call, text) + strlen(call->text) + 1);
    TRY(group_step(group, wait));
    return compare_calls(group);
}

rlshm_result group_agree(rlshm_group *group, const char *what, rlshm_result own, waiter *wait) {
    group_call call = group_call_of("%s", what);
    return group_meet(group, &call, own, wait);
}

rlshm_result rlshm_group_barrier(rlshm_group *group, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    return group_agree(group, "barrier()", RLSHM_OK, &wait);
}

rlshm_result rlshm_group_abstain(rlshm_group *group, const char *reason, double timeout_s) {
    waiter wait = waiter_start(timeout_s);
    return group_agree(group, "", fail(RLSHM_E_SCHEMA, "%s", reason), &wait);
}
