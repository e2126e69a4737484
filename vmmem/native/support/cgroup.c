#include "support/cgroup.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "support/system_files.h"

/* The process's group in one hierarchy, from a line of /proc/self/cgroup. */
struct membership {
    const char *root;
    const char *controllers; /* such as "cpu,memory"; empty in version 2 */
    const char *group;       /* such as "/jobs/a" */
    cgroup_visitor visit;
    void *context;
};

struct path {
    char text[PATH_MAX];
};

/* A path that is too long comes out empty, so that opening it fails. */
static struct path join(const char *first, const char *second, const char *third) {
    struct path path;
    if (snprintf(path.text, sizeof path.text, "%s%s%s", first, second, third) >= PATH_MAX)
        *path.text = '\0';
    return path;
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
    return *member->controllers ? "/memory.limit_in_bytes" : "/memory.max";
}

/* Visits the member's group, which is at `group` under `mount`, and those above it up to `mount`.
 */
static void visit_upwards(const struct membership *member, const char *mount, const char *group) {
    struct path folder = join(member->root, mount, group);
    if (!*folder.text)
        return;
    char *below_mount = folder.text + strlen(member->root) + strlen(mount);
    for (char *end = strchr(below_mount, '\0'); end; end = strrchr(below_mount, '/')) {
        *end = '\0';
        /* Version 2 says "max" when there is no limit. */
        size_t limit = read_number(join(folder.text, limit_file(member), "").text, SIZE_MAX);
        if (limit != SIZE_MAX)
            member->visit(member->context,
                          &(struct cgroup){folder.text, *member->controllers != '\0', limit});
    }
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

/* If a line of mountinfo is a mount of the member's hierarchy, visits its groups and returns true.
 * Its fields are: id, parent, device, the folder that is mounted, the mount point, some more, "-",
 * the type, the source, and the options. */
static bool visit_mount(const struct membership *member, char *line) {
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
    visit_upwards(member, unescape(mount), group + length);
    return true;
}

static bool is_mounted_at(const struct membership *member, const char *mount) {
    struct path folder = join(member->root, mount, member->group);
    return access(join(folder.text, limit_file(member), "").text, R_OK) == 0;
}

static void visit_hierarchy(const struct membership *member) {
    /* Reading the list of mounts would double the time that it takes to create an allocator. */
    const char *usual = *member->controllers ? "/sys/fs/cgroup/memory" : "/sys/fs/cgroup";
    if (is_mounted_at(member, usual)) {
        visit_upwards(member, usual, member->group);
        return;
    }

    bool found = false;
    struct line_reader mounts;
    lines_open(&mounts, join(member->root, "/proc/self/mountinfo", "").text);
    for (char *line; (line = lines_next(&mounts));)
        found |= visit_mount(member, line);
    lines_close(&mounts);
    if (found)
        return;

    /* Some sandboxes list no such mount, but have the files in the usual places. */
    visit_upwards(member, join("/sys/fs/cgroup/", member->controllers, "").text, member->group);
    visit_upwards(member, usual, member->group);
}

void cgroup_visit(const char *root, cgroup_visitor visit, void *context) {
    struct line_reader groups;
    lines_open(&groups, join(root, "/proc/self/cgroup", "").text);
    for (char *group; (group = lines_next(&groups));) {
        /* A line is "id:controllers:group". */
        strsep(&group, ":");
        const char *controllers = strsep(&group, ":");
        if (!group || (*controllers && !lists_memory(controllers)))
            continue;
        visit_hierarchy(&(struct membership){root, controllers, group, visit, context});
        if (*controllers) /* A controller that version 1 has is in no other hierarchy. */
            break;
    }
    lines_close(&groups);
}

static void keep_lowest_limit(void *lowest, const struct cgroup *group) {
    *(size_t *)lowest = min_size(*(size_t *)lowest, group->limit);
}

size_t cgroup_memory_limit(const char *root) {
    size_t lowest = SIZE_MAX;
    cgroup_visit(root, keep_lowest_limit, &lowest);
    return lowest;
}

size_t cgroup_used_bytes(const struct cgroup *group) {
    static const char *const caches_1[] = {"total_inactive_file", "total_active_file", NULL};
    static const char *const caches_2[] = {"inactive_file", "active_file", "slab_reclaimable",
                                           NULL};
    const char *usage = group->version_1 ? "/memory.usage_in_bytes" : "/memory.current";
    size_t cached[3] = {0};
    read_fields(join(group->folder, "/memory.stat", "").text,
                group->version_1 ? caches_1 : caches_2, cached);
    return saturating_sub(read_number(join(group->folder, usage, "").text, 0),
                          cached[0] + cached[1] + cached[2]);
}
