#include "base/error.h"
#include "shm/presence.h"
#include "weights/server/server.h"

server_segment *granted_to(const server_resource *weights, const client_info *client, uint64_t ticket) {
    server_segment *each = weights->segments;
    while (each && !(each->record->attributes[ATTRIBUTE_CLIENT] == client->id &&
                     each->record->attributes[ATTRIBUTE_TICKET] == ticket))
        each = each->next;
    return each;
}

static void mark_held(survey *slots, const server_segment *buffer, const char *who) {
    uint32_t slot = buffer->record->slot;
    uint64_t version = buffer->record->attributes[ATTRIBUTE_VERSION];
    size_t used = strlen(slots->holders);
    if (!slots->busy[slot] && version)
        snprintf(slots->holders + used, sizeof slots->holders - used, "%s holds version %" PRIu64 ", ", who,
                 version);
    else if (!slots->busy[slot])
        snprintf(slots->holders + used, sizeof slots->holders - used, "%s is publishing, ", who);
    slots->busy[slot] = true;
    slots->has_publisher |= !version;
}

void survey_slots(const server_resource *weights, survey *slots) {
    *slots = (survey){.busy[0] = true};
    for (server_segment *each = weights->segments; each; each = each->next)
        slots->buffers[each->record->slot] = each;
    const client_info *client;
    for (size_t cursor = 0; (client = resource_next_client(weights, &cursor));) {
        uint64_t value;
        for (size_t at = 0; (value = hazard_table_next(client->hazards, weights->record->id, &at));) {
            char who[24];
            snprintf(who, sizeof who, "pid %d", client->pid);
            server_segment *held =
                value & TICKET_BIT ? granted_to(weights, client, value) : slots->buffers[newest_slot(value)];
            if (held)
                mark_held(slots, held, who);
        }
    }
    slots->busy[newest_slot(newest_recorded(weights))] = true;
    /* After the hazard tables: a view is mapped while its pin is still there. */
    for (server_segment *each = weights->segments; each; each = each->next)
        if (!slots->busy[each->record->slot] && presence_held(each->segment.fd, PRESENCE_VIEWED))
            mark_held(slots, each, "a forked child or a checkpoint");
    for (server_segment *replica = weights->segments; replica; replica = replica->next)
        for (server_segment *source = weights->segments; source && is_replica(weights, replica);
             source = source->next)
            if (source->record->attributes[ATTRIBUTE_VERSION] &&
                source->record->attributes[ATTRIBUTE_VERSION] ==
                    replica->record->attributes[ATTRIBUTE_REPLICA_OF])
                slots->busy[replica->record->slot] |= slots->busy[source->record->slot];
}

rlshm_result add_buffer(server_resource *weights, const client_info *client, survey *slots, uint64_t bytes,
                        const gpu_handle *gpu, server_segment **out) {
    char advice[sizeof slots->holders + 128];
    snprintf(advice, sizeof advice, "%s%s, or start the supervisor with more --%smemory", slots->holders,
             slots->holders[0] ? "so release old views" : "remove something", gpu->bytes ? "gpu-" : "");
    uint32_t slot = 1;
    while (slot < MAX_SLOTS && slots->buffers[slot])
        slot++;
    if (slot == MAX_SLOTS)
        return fail(RLSHM_E_NO_SPACE, "all %d buffers are in use: %s", MAX_SLOTS - 1, slots->holders);
    shared_options options = spec_of(weights->record->spec, weights->record->spec_bytes);
    segment_spec wanted = buffer_spec(&options, bytes);
    TRY(resource_grow_gpu(weights, client, slot, &wanted, gpu, advice));
    *out = slots->buffers[slot] = resource_segment_at(weights, slot);
    return RLSHM_OK;
}
