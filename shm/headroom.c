#include "shm/headroom.h"

#include <limits.h>

/* This much is left free for page tables, and so that clients can start. */
#define MARGIN (64 * MIB)

typedef struct {
    uint64_t total, free;
} room;

typedef struct {
    const char *marker; /* precedes the cgroup's path in /proc/self/cgroup */
    const char *mount, *limit, *usage, *active_cache, *inactive_cache;
} cgroup_version;

static const cgroup_version cgroup_versions[] = {
    {.marker = "0::",
     .mount = "/sys/fs/cgroup",
     .limit = "memory.max",
     .usage = "memory.current",
     .active_cache = "active_file ",
     .inactive_cache = "inactive_file "},
    {.marker = ":memory:",
     .mount = "/sys/fs/cgroup/memory",
     .limit = "memory.limit_in_bytes",
     .usage = "memory.usage_in_bytes",
     .active_cache = "total_active_file ",
     .inactive_cache = "total_inactive_file "},
};

/* Returns the number that follows `key` in a file, or else `missing`. The key must start a word. */
static uint64_t read_number(const char *directory, const char *name, const char *key, uint64_t missing) {
    char path[PATH_MAX + 32], line[256];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return missing;
    uint64_t value = missing;
    while (fgets(line, sizeof line, file)) {
        char *found = strstr(line, key), *end;
        if (found && (found == line || found[-1] == ' ')) {
            uint64_t number = strtoull(found + strlen(key), &end, 10);
            value = end == found + strlen(key) ? missing : number;
            break;
        }
    }
    fclose(file);
    return value;
}

/* Lowers `room` to the limits of a cgroup and its ancestors. The walk includes the mount point itself, which
 * is where a container sees its own cgroup. */
static void limit_by_cgroup(const cgroup_version *version, const char *path, room *room) {
    char directory[PATH_MAX];
    snprintf(directory, sizeof directory, "%s%s", version->mount, path);
    for (; strlen(directory) >= strlen(version->mount); *strrchr(directory, '/') = '\0') {
        uint64_t limit = read_number(directory, version->limit, "", UINT64_MAX);
        if (limit >= (uint64_t)1 << 62)
            continue;
        uint64_t used = read_number(directory, version->usage, "", 0);
        uint64_t cache = read_number(directory, "memory.stat", version->active_cache, 0) +
                         read_number(directory, "memory.stat", version->inactive_cache, 0);
        room->total = MIN(room->total, limit);
        room->free = MIN(room->free, limit + cache > used ? limit + cache - used : 0);
    }
}

static room measure(void) {
    room room = {read_number("/proc", "meminfo", "MemTotal:", 0) * KIB,
                 read_number("/proc", "meminfo", "MemAvailable:", 0) * KIB};
    FILE *cgroups = fopen("/proc/self/cgroup", "re");
    if (!cgroups)
        return room;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, cgroups)) {
        line[strcspn(line, "\n")] = '\0';
        for (size_t i = 0; i < COUNT_OF(cgroup_versions); i++) {
            const char *found = strstr(line, cgroup_versions[i].marker);
            if (found)
                limit_by_cgroup(&cgroup_versions[i], found + strlen(cgroup_versions[i].marker), &room);
        }
    }
    fclose(cgroups);
    return room;
}

static uint64_t less_margin(uint64_t bytes) {
    return bytes > MARGIN ? bytes - MARGIN : 0;
}

uint64_t headroom_total(void) {
    return measure().total;
}

uint64_t headroom_free(void) {
    return less_margin(measure().free);
}

uint64_t headroom_free_on(int node) {
    char directory[64];
    snprintf(directory, sizeof directory, "/sys/devices/system/node/node%d", node);
    /* A kernel without NUMA has no such file. Its one node then sets no limit. */
    return less_margin(KIB * (read_number(directory, "meminfo", "MemFree:", (uint64_t)1 << 40) +
                              read_number(directory, "meminfo", "Active(file):", 0) +
                              read_number(directory, "meminfo", "Inactive(file):", 0)));
}
