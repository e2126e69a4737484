/* Linux's control groups, in versions 1 and 2. */
#pragma once

#include <stddef.h>

/* The lowest memory limit on this process's control group and its ancestors, or SIZE_MAX. `root`
 * is put before every path that is read; it is "" except in tests. */
size_t cgroup_memory_limit(const char *root);
