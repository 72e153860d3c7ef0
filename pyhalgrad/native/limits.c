/* The CPUs and the memory that this process may use: the machine's, or less in a container.

   A limit can be set on the process's control group or on any group above it, in either version of
   cgroups. This is in C because the libraries that users build run without Python. */
#define _GNU_SOURCE
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime.h"

#define PATH_FIELD "%4095s"

/* Each is INT64_MAX where nothing limits it. `room` is the memory that is still to be had. */
typedef struct { int64_t cpus, memory, room; } limit_set;

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, "re") : NULL;
}

/* The number that follows `before` in a file. It is -1 if there is none, as for a limit of "max". */
static int64_t number(const char *folder, const char *name, const char *before) {
    char format[64];
    long long value = -1;
    FILE *file = open_in(folder, name);
    if (!file) return -1;
    snprintf(format, sizeof format, "%s %%lld", before);
    char line[256];
    while (fgets(line, sizeof line, file) && sscanf(line, format, &value) != 1) continue;
    fclose(file);
    return value;
}

static void limit_cpus(limit_set *limits, int64_t quota, int64_t period) {
    if (quota > 0 && period > 0) limits->cpus = phg_min(limits->cpus, (quota + period - 1) / period);
}

/* Cached files do not count as used, because the system drops them before it kills anything. */
static void limit_memory(limit_set *limits, const char *group, const char *file, const char *own, const char *shared) {
    int64_t limit = number(group, file, "");
    if (limit < 0 || limit >= 1LL << 62) return; /* Version 1 writes no limit as a huge one. */
    int64_t used = phg_max(number(group, "memory.stat", own), 0) + phg_max(number(group, "memory.stat", shared), 0);
    limits->memory = phg_min(limits->memory, limit);
    limits->room = phg_min(limits->room, limit - used);
}

static void read_group(limit_set *limits, const char *group) {
    limit_cpus(limits, number(group, "cpu.max", ""), number(group, "cpu.max", "%*s"));
    limit_cpus(limits, number(group, "cpu.cfs_quota_us", ""), number(group, "cpu.cfs_period_us", ""));
    limit_memory(limits, group, "memory.max", "anon", "shmem");
    limit_memory(limits, group, "memory.limit_in_bytes", "total_rss", "total_shmem");
}

static int is_listed(const char *item, const char *list) {
    size_t length = strlen(item);
    for (const char *at = list; (at = strstr(at, item)); at++)
        if ((at == list || at[-1] == ',') && (!at[length] || at[length] == ',')) return 1;
    return 0;
}

/* Read the group at `path` and those above it. Version 2's hierarchy has no `controller`. */
static void read_hierarchy(limit_set *limits, const char *process, const char *controller, const char *path) {
    char *line = NULL, root[PATH_MAX], group[2 * PATH_MAX], type[16], options[PATH_MAX];
    size_t capacity = 0;
    FILE *mounts = open_in(process, "mountinfo");
    while (mounts && getline(&line, &capacity, mounts) > 0) {
        const char *tail = strstr(line, " - cgroup");
        if (!tail || sscanf(tail, " - %15s %*s " PATH_FIELD, type, options) != 2) continue;
        if (controller ? !is_listed(controller, options) : strcmp(type, "cgroup2")) continue;
        if (sscanf(line, "%*s %*s %*s " PATH_FIELD " " PATH_FIELD, root, group) != 2) continue;
        /* A container's mount may start part of the way down, or not show the path at all. */
        size_t top = strlen(group), hidden = strcmp(root, "/") ? strlen(root) : 0;
        if (!strncmp(path, root, hidden) && path[hidden] == '/' && path[hidden + 1]) strcat(group, path + hidden);
        for (char *end = group + strlen(group); end && end >= group + top; end = strrchr(group, '/')) {
            *end = 0;
            read_group(limits, group);
        }
    }
    free(line);
    if (mounts) fclose(mounts);
}

static limit_set read_limits(const char *process) {
    limit_set limits = {INT64_MAX, INT64_MAX, INT64_MAX};
    char line[PATH_MAX];
    FILE *groups = open_in(process, "cgroup");
    while (groups && fgets(line, sizeof line, groups)) { /* such as "4:cpu,cpuacct:/jobs/7" */
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":"), *path = strsep(&rest, "\n");
        if (!path) continue;
        if (!*controllers) read_hierarchy(&limits, process, NULL, path);
        if (is_listed("cpu", controllers)) read_hierarchy(&limits, process, "cpu", path);
        if (is_listed("memory", controllers)) read_hierarchy(&limits, process, "memory", path);
    }
    if (groups) fclose(groups);
    return limits;
}

static const char *own_process = "/proc/self";
static limit_set own;

void phg_take_limits_from(const char *process) {
    int64_t physical = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    own = read_limits(own_process = process);
    if (own.memory >= physical) own.memory = physical, own.room = INT64_MAX;
}

static void read_own(void) { phg_take_limits_from(own_process); }

static const limit_set *own_limits(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_own);
    return &own;
}

int phg_cpu_count(void) {
    cpu_set_t cpus;
    int count = sched_getaffinity(0, sizeof cpus, &cpus) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&cpus);
    return (int)phg_min(count, own_limits()->cpus);
}

int64_t phg_memory_limit(void) { return own_limits()->memory; }

int64_t phg_memory_room(void) {
    return own_limits()->room == INT64_MAX ? INT64_MAX : read_limits(own_process).room;
}
