/* The memory limits of the process's control groups, of version 1 or 2. */
#pragma once

#include "support/base.h"

/* A group that has a limit. */
struct cgroup {
    const char *folder;
    bool version_1;
    size_t limit;
};

typedef void (*cgroup_visitor)(void *context, const struct cgroup *group);

/* Visits the process's group and those above it. `root` is put before each path that is read: it is
 * "" except in tests. */
void cgroup_visit(const char *root, cgroup_visitor visit, void *context);

/* The lowest of their limits, or SIZE_MAX. */
size_t cgroup_memory_limit(const char *root);

/* What a group uses, less the caches that the kernel would drop rather than kill a process. */
size_t cgroup_used_bytes(const struct cgroup *group);
