/* How the system is set up, and how much of its memory is left. */
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "support/cgroup.h"
#include "support/os.h"
#include "support/system_files.h"

/* ---- Fixed limits ---- */

static size_t machine_size(void) { return (size_t)sysconf(_SC_PHYS_PAGES) * os_page_size(); }

size_t os_memory_size(void) { return min_size(machine_size(), cgroup_memory_limit("")); }

size_t os_addresses_left(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY)
        return SIZE_MAX;
    return saturating_sub(limit.rlim_cur, read_number("/proc/self/statm", 0) * os_page_size());
}

size_t os_max_mappings(void) { return read_number("/proc/sys/vm/max_map_count", 65530); }

/* ---- Memory that is left ---- */

enum { MARGIN_SHARE = 20 };
#define LEAST_MARGIN (16 * MIB)
#define MOST_MARGIN GIB

static void add_bound(struct os_headroom *headroom, size_t size, size_t available) {
    size_t margin = min_size(max_size(size / MARGIN_SHARE, LEAST_MARGIN), MOST_MARGIN);
    headroom->spare = min_size(headroom->spare, saturating_sub(available, margin));
    headroom->nearly_full |= available < 2 * margin;
}

static void add_group(void *headroom, const struct cgroup *group) {
    /* Version 1 gives a vast number where there is no limit. */
    if (group->limit < SIZE_MAX / 4)
        add_bound(headroom, group->limit, saturating_sub(group->limit, cgroup_used_bytes(group)));
}

struct os_headroom os_headroom(void) {
    struct os_headroom headroom = {.spare = SIZE_MAX};
    size_t kib[] = {0, SIZE_MAX};
    read_fields("/proc/meminfo", (const char *const[]){"MemTotal:", "MemAvailable:", NULL}, kib);
    if (kib[1] != SIZE_MAX)
        add_bound(&headroom, kib[0] * KIB, kib[1] * KIB);
    cgroup_visit("", add_group, &headroom);
    return headroom;
}

/* ---- Huge pages ---- */

#define HUGE_PAGE_SETTINGS "/sys/kernel/mm/transparent_hugepage/"

static bool huge_pages_forbidden;

__attribute__((constructor)) static void read_huge_page_switch(void) {
    const char *setting = getenv("VMMEM_HUGE_PAGES");
    huge_pages_forbidden = setting && strcmp(setting, "0") == 0;
}

static enum os_huge_pages read_huge_page_mode(void) {
    /* With system pages of 64 KiB, a huge page is 512 MiB. */
    if (huge_pages_forbidden || prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) == 1 ||
        read_number(HUGE_PAGE_SETTINGS "hpage_pmd_size", 0) != OS_HUGE_PAGE)
        return OS_HUGE_NEVER;
    char modes[64];
    if (!read_first_line(HUGE_PAGE_SETTINGS "hugepages-2048kB/enabled", modes, sizeof modes) ||
        strstr(modes, "[inherit]"))
        read_first_line(HUGE_PAGE_SETTINGS "enabled", modes, sizeof modes);
    return strstr(modes, "[always]")    ? OS_HUGE_ALWAYS
           : strstr(modes, "[madvise]") ? OS_HUGE_IF_ADVISED
                                        : OS_HUGE_NEVER;
}

enum os_huge_pages os_huge_pages(void) {
    static atomic_int known = -1;
    if (known < 0)
        known = (int)read_huge_page_mode();
    return (enum os_huge_pages)known;
}
