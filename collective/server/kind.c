/* The server side of a rank group: it gives out rank slots, and tells the ranks when one of them dies. The
 * resource's spec is the number of ranks. */
#include "supervisor/kind.h"
#include "base/error.h"
#include "collective/protocol.h"

static group_shared *shared_of(const server_resource *group) {
    return group->segments ? (group_shared *)group->segments->segment.base : NULL;
}

static uint64_t size_of(const server_resource *group) {
    return *(const uint64_t *)group->record->spec;
}

/* The client retries RLSHM_E_DENIED for a while, since the processes in its way may be about to die. */
static rlshm_result serve_open(server_resource *group, const server_call *call) {
    join_request join = *(const join_request *)call->fields;
    if (join.rank >= join.size || join.size > MAX_RANKS || call->client->read_only)
        return fail(RLSHM_E_SCHEMA, "the request has no rank, or its attachment is read-only");
    if (!group->segments && !group->growing) {
        memcpy(group->record->spec, &join.size, sizeof join.size);
        atomic_store(&group->record->spec_bytes, sizeof join.size);
    }
    if (!group->segments)
        TRY(resource_grow(group, call->client, 0,
                          &(segment_spec){.bytes = group_bytes(join.size), .backing = BACKING_MEMORY},
                          "remove something, or start the supervisor with more --memory"));
    if (join.size != size_of(group))
        return fail(RLSHM_E_DENIED, "others have joined it with a world_size of %" PRIu64, size_of(group));
    rank_slot *own = &shared_of(group)->rank_slots[join.rank];
    if (own->client_id && own->token != join.token)
        return fail(RLSHM_E_DENIED, "rank %" PRIu64 " is taken by pid %d", join.rank, own->pid);
    own->token = join.token;
    own->pid = call->client->pid;
    atomic_signal_fence(memory_order_release);
    own->client_id = call->client->id;
    return RLSHM_OK;
}

static uint64_t group_reap(server_resource *group, const client_info *client) {
    group_shared *shared = shared_of(group);
    for (uint64_t rank = 0; shared && !shared->first_departure && rank < size_of(group); rank++)
        if (shared->rank_slots[rank].client_id == client->id) {
            group_break(shared, rank, RANK_DIED);
            return 1;
        }
    return 0;
}

/* A broken rank group may be deleted at once. Its ranks keep their mappings for as long as they need them. */
static bool group_is_spent(const server_resource *group) {
    return shared_of(group) && shared_of(group)->first_departure;
}

static void group_describe(server_resource *group, json_t *into) {
    int joined = 0;
    for (uint64_t rank = 0; shared_of(group) && rank < size_of(group); rank++)
        joined += shared_of(group)->rank_slots[rank].client_id != 0;
    json_object_update_new(into, json_pack("{si si}", "world_size", (int)size_of(group), "joined", joined));
}

static const request_handler handlers[] = {{{OP_OPEN, .request_bytes = sizeof(join_request)}, serve_open},
                                           {{0}}};

const resource_kind rank_group_kind = {.number = KIND_GROUP,
                                       .name = "group",
                                       .handlers = handlers,
                                       .reap = group_reap,
                                       .describe = group_describe,
                                       .is_spent = group_is_spent};
