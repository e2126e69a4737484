#include "support/cgroup.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "support/base.h"

enum { LINE_BYTES = 2048 };

/* The process's group in one hierarchy, from a line of /proc/self/cgroup. */
struct membership {
    const char *root;
    const char *controllers; /* such as "cpu,memory"; empty in version 2 */
    const char *group;       /* such as "/jobs/a" */
};

static FILE *open_under(const char *root, const char *folder, const char *file) {
    char path[PATH_MAX];
    int length = snprintf(path, sizeof path, "%s%s/%s", root, folder, file);
    return length < (int)sizeof path ? fopen(path, "re") : NULL;
}

/* Whether a list such as "rw,cpu,memory" has the memory controller. */
static bool lists_memory(const char *list) {
    for (size_t length; *list; list += length + (list[length] == ',')) {
        length = strcspn(list, ",");
        if (length == strlen("memory") && strncmp(list, "memory", length) == 0)
            return true;
    }
    return false;
}

static const char *limit_file(const struct membership *member) {
    return *member->controllers ? "memory.limit_in_bytes" : "memory.max";
}

/* The lowest limit in the folder of `group` under `mount`, and in those above it up to `mount`. */
static size_t lowest_limit(const struct membership *member, const char *mount, const char *group) {
    char folder[PATH_MAX];
    size_t lowest = SIZE_MAX, limit;
    if (snprintf(folder, sizeof folder, "%s%s", mount, group) >= (int)sizeof folder)
        return lowest;
    for (char *end = strchr(folder, '\0'); end; end = strrchr(folder + strlen(mount), '/')) {
        *end = '\0';
        FILE *file = open_under(member->root, folder, limit_file(member));
        if (!file)
            continue;
        if (fscanf(file, "%zu", &limit) == 1) /* Version 2 says "max" when there is no limit. */
            lowest = min_size(lowest, limit);
        fclose(file);
    }
    return lowest;
}

/* mountinfo writes a space in a path as \040, and a few other characters alike. */
static char *unescape(char *path) {
    char *to = path;
    for (const char *from = path; *from; to++) {
        bool escaped = *from == '\\' && strspn(from + 1, "01234567") >= 3;
        *to =
            escaped ? (char)((from[1] - '0') << 6 | (from[2] - '0') << 3 | (from[3] - '0')) : *from;
        from += escaped ? 4 : 1;
    }
    *to = '\0';
    return path;
}

/* If a line of mountinfo is a mount of the member's hierarchy, lowers `*limit` and returns true.
 * Its fields are: id, parent, device, the folder that is mounted, the mount point, some more, "-",
 * the type, the source, and the options. */
static bool read_mount(const struct membership *member, char *line, size_t *limit) {
    char *rest = strstr(line, " - ");
    if (!rest)
        return false;
    *rest = '\0';
    rest += strlen(" - ");
    const char *type = strsep(&rest, " ");
    strsep(&rest, " ");
    bool matches = *member->controllers ? strcmp(type, "cgroup") == 0 && rest && lists_memory(rest)
                                        : strcmp(type, "cgroup2") == 0;
    for (int field = 0; field < 3; field++)
        strsep(&line, " ");
    char *mounted = strsep(&line, " "), *mount = strsep(&line, " ");
    if (!matches || !mount)
        return false;

    /* A container often mounts only its own group, so the mount point already stands for the start
     * of the group's path. A mount of some other group says nothing about this process. */
    size_t length = strcmp(unescape(mounted), "/") == 0 ? 0 : strlen(mounted);
    const char *group = member->group;
    if (strncmp(group, mounted, length) != 0 || (group[length] && group[length] != '/'))
        return false;
    *limit = min_size(*limit, lowest_limit(member, unescape(mount), group + length));
    return true;
}

static bool read_line(FILE *file, char line[LINE_BYTES]) {
    if (!file || !fgets(line, LINE_BYTES, file))
        return false;
    line[strcspn(line, "\n")] = '\0';
    return true;
}

static bool is_mounted_at(const struct membership *member, const char *mount) {
    char path[PATH_MAX];
    int length = snprintf(path, sizeof path, "%s%s%s/%s", member->root, mount, member->group,
                          limit_file(member));
    return length < (int)sizeof path && access(path, R_OK) == 0;
}

static size_t limit_of(const struct membership *member) {
    /* Reading the list of mounts would double the time that it takes to create an allocator. */
    const char *usual = *member->controllers ? "/sys/fs/cgroup/memory" : "/sys/fs/cgroup";
    if (is_mounted_at(member, usual))
        return lowest_limit(member, usual, member->group);

    char line[LINE_BYTES];
    size_t limit = SIZE_MAX;
    bool found = false;
    FILE *mounts = open_under(member->root, "/proc/self", "mountinfo");
    while (read_line(mounts, line))
        found |= read_mount(member, line, &limit);
    if (mounts)
        fclose(mounts);
    if (found)
        return limit;

    /* Some sandboxes list no such mount, but have the files in the usual places. */
    snprintf(line, sizeof line, "/sys/fs/cgroup/%s", member->controllers);
    return min_size(lowest_limit(member, line, member->group),
                    lowest_limit(member, usual, member->group));
}

size_t cgroup_memory_limit(const char *root) {
    char line[LINE_BYTES];
    size_t limit = SIZE_MAX;
    FILE *groups = open_under(root, "/proc/self", "cgroup");
    while (read_line(groups, line)) {
        /* A line is "id:controllers:group". */
        char *group = line;
        strsep(&group, ":");
        const char *controllers = strsep(&group, ":");
        if (!group || (*controllers && !lists_memory(controllers)))
            continue;
        limit = min_size(limit, limit_of(&(struct membership){root, controllers, group}));
        if (*controllers) /* A controller that version 1 has is in no other hierarchy. */
            break;
    }
    if (groups)
        fclose(groups);
    return limit;
}
