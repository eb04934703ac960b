/* Finding out which buffers of weights are in use, and adding buffers. */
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

static void mark_held(buffer_usage *usage, const server_segment *buffer, const char *who) {
    uint32_t slot = buffer->record->slot;
    uint64_t version = buffer->record->attributes[ATTRIBUTE_VERSION];
    size_t used = strlen(usage->holders);
    if (!usage->busy[slot] && version)
        snprintf(usage->holders + used, sizeof usage->holders - used, "%s holds version %" PRIu64 ", ", who,
                 version);
    else if (!usage->busy[slot])
        snprintf(usage->holders + used, sizeof usage->holders - used, "%s is publishing, ", who);
    usage->busy[slot] = true;
    usage->is_being_filled |= !version;
}

void find_busy_buffers(const server_resource *weights, buffer_usage *usage) {
    *usage = (buffer_usage){.busy[0] = true};
    for (server_segment *each = weights->segments; each; each = each->next)
        usage->buffers[each->record->slot] = each;
    const client_info *client;
    for (size_t cursor = 0; (client = resource_next_client(weights, &cursor));) {
        uint64_t value;
        for (size_t at = 0; (value = hazard_table_next(client->hazards, weights->record->id, &at));) {
            char who[24];
            snprintf(who, sizeof who, "pid %d", client->pid);
            server_segment *held =
                value & TICKET_BIT ? granted_to(weights, client, value) : usage->buffers[newest_slot(value)];
            if (held)
                mark_held(usage, held, who);
        }
    }
    usage->busy[newest_slot(newest_recorded(weights))] = true;
    const kept_version *kept = kept_of(weights);
    for (size_t i = 0; kept && i < RLSHM_MAX_KEPT; i++) {
        const server_segment *buffer = buffer_of_version(weights, kept[i].version);
        if (buffer)
            mark_held(usage, buffer, "keep()");
        usage->has_kept |= buffer != NULL;
    }
    /* Views are checked after the hazard tables, because a reader maps its view before it drops its pin. */
    for (server_segment *each = weights->segments; each; each = each->next)
        if (!usage->busy[each->record->slot] && presence_held(each->segment.fd, PRESENCE_VIEWED))
            mark_held(usage, each, "a forked child or a checkpoint");
    for (server_segment *replica = weights->segments; replica; replica = replica->next)
        for (server_segment *source = weights->segments; source && is_replica(weights, replica);
             source = source->next)
            if (source->record->attributes[ATTRIBUTE_VERSION] &&
                source->record->attributes[ATTRIBUTE_VERSION] ==
                    replica->record->attributes[ATTRIBUTE_REPLICA_OF])
                usage->busy[replica->record->slot] |= usage->busy[source->record->slot];
}

rlshm_result add_buffer(server_resource *weights, const client_info *client, buffer_usage *usage,
                        uint64_t bytes, const gpu_handle *gpu, server_segment **out) {
    char advice[sizeof usage->holders + 128];
    const char *remedy = usage->holders[0] ? "so release old views" : "remove something";
    if (usage->has_kept)
        remedy = "so release(name) a kept version, release old views";
    snprintf(advice, sizeof advice, "%s%s, or start the supervisor with more --%smemory", usage->holders,
             remedy, gpu->bytes ? "gpu-" : "");
    uint32_t slot = 1;
    while (slot < MAX_SLOTS && usage->buffers[slot])
        slot++;
    if (slot == MAX_SLOTS)
        return fail(RLSHM_E_NO_SPACE, "all %d buffers are in use: %s", MAX_SLOTS - 1, usage->holders);
    shared_options options = options_from_spec(weights->record->spec, weights->record->spec_bytes);
    segment_spec wanted = buffer_spec(&options, bytes);
    TRY(resource_grow_gpu(weights, client, slot, &wanted, gpu, advice));
    usage->buffers[slot] = resource_segment_at(weights, slot);
    *out = usage->buffers[slot];
    return RLSHM_OK;
}

/* A buffer is made ahead only if it is slow to make, and a small share of the free memory. */
#define LEAST_PREPARED_BYTES (32 * MIB)
#define PREPARED_SHARE 8

void prepare_second_buffer(server_resource *weights) {
    const server_segment *first = resource_segment_at(weights, 1);
    if (weights->record->kind != KIND_WEIGHTS || gpu_options_of(weights) || !first ||
        weights->segments->next->next || first->segment.bytes < LEAST_PREPARED_BYTES ||
        first->segment.bytes > supervisor_free_memory() / PREPARED_SHARE)
        return;
    segment_spec spec = {.bytes = first->segment.bytes, .backing = BACKING_MEMORY};
    resource_grow(weights, &(client_info){0}, 2, &spec, "");
}

static server_segment *prepared_buffer(const server_resource *weights) {
    server_segment *second = gpu_options_of(weights) ? NULL : resource_segment_at(weights, 2);
    const _Atomic uint64_t *attributes = second ? second->record->attributes : NULL;
    return second && !attributes[ATTRIBUTE_CLIENT] && !attributes[ATTRIBUTE_VERSION] ? second : NULL;
}

uint64_t prepared_bytes(server_resource *weights) {
    const server_segment *first = resource_segment_at(weights, 1);
    bool is_coming = weights->growing && first && !gpu_options_of(weights) && !weights->segments->next->next;
    return first && (is_coming || prepared_buffer(weights)) ? first->segment.bytes : 0;
}

bool drop_prepared_buffer(server_resource *weights) {
    server_segment *prepared = prepared_buffer(weights);
    if (prepared)
        resource_discard_segment(weights, prepared);
    return prepared != NULL;
}
