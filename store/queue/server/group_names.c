/* Finding a queue's rollout groups by name.
 *
 * This is a linear hash table. It grows by one bucket at a time, so no put waits for all groups to move.
 */
#include "base/checksum.h"
#include "store/queue/server/server.h"

static uint32_t hash_of(const char *name) {
    return (uint32_t)checksum(name, strlen(name), 0);
}

/* The buckets from `count` up to `room` do not exist yet. Their groups are still in the lower half. */
static rollout_group **bucket_of(const group_names *names, uint32_t hash) {
    size_t number = hash & (names->room - 1);
    return &names->buckets[number < names->count ? number : number - names->room / 2];
}

static void link_group(group_names *names, rollout_group *group) {
    rollout_group **bucket = bucket_of(names, group->name_hash);
    group->next_by_name = *bucket;
    *bucket = group;
}

static rlshm_result add_bucket(group_names *names) {
    if (names->count == names->room) {
        size_t room = MAX(2 * names->room, 1);
        void *larger = realloc((void *)names->buckets, room * sizeof(rollout_group *));
        if (!larger)
            return fail_memory();
        names->buckets = (rollout_group **)larger;
        names->room = room;
    }
    size_t added = names->count++;
    names->buckets[added] = NULL;
    for (rollout_group *each = TAKE(names->buckets[added - names->room / 2]), *next; each; each = next) {
        next = each->next_by_name;
        link_group(names, each);
    }
    return RLSHM_OK;
}

rollout_group *rollout_group_find(const queue *queue, const char *name) {
    uint32_t hash = hash_of(name);
    rollout_group *each = queue->names.count ? *bucket_of(&queue->names, hash) : NULL;
    while (each && (each->name_hash != hash || strcmp(each->name, name) != 0))
        each = each->next_by_name;
    return each;
}

rlshm_result group_names_add(group_names *names, rollout_group *group) {
    if (names->groups == names->count)
        TRY(add_bucket(names));
    group->name_hash = hash_of(group->name);
    link_group(names, group);
    names->groups++;
    return RLSHM_OK;
}

void group_names_remove(group_names *names, const rollout_group *group) {
    rollout_group **link = bucket_of(names, group->name_hash);
    while (*link != group)
        link = &(*link)->next_by_name;
    *link = group->next_by_name;
    names->groups--;
}

void queue_free_groups(queue *queue) {
    for (size_t i = 0; i < queue->names.count; i++)
        for (rollout_group *each = queue->names.buckets[i], *next; each; each = next) {
            next = each->next_by_name;
            free(each);
        }
    free((void *)queue->names.buckets);
    queue->names = (group_names){0};
}
