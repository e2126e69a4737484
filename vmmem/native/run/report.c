/* What a process says of itself. Numbers are printed as integers, because the program's locale
 * decides how printf writes a fraction. */
#include <inttypes.h>
#include <string.h>
#include <time.h>

#include "run/run.h"
#include "support/system_files.h"

#define STATS_SECONDS 2.0

struct text {
    char text[32];
};

/* Which libraries are hooked, if the process is Python and has imported one. */
static char hosts[160];

/* These two are for cli/startup/sitecustomize.py. */
EXPORT void vmmem_run_describe_hosts(const char *text) {
    snprintf(hosts, sizeof hosts, "; %s", text);
}

EXPORT void vmmem_run_say(const char *text) { say("pid %d: %s", run.pid, text); }

/* ---- The process ---- */

struct process {
    size_t rss_bytes, peak_rss_bytes, threads;
    struct text name;
};

/* A program chooses its own name, so only characters that are plain in a terminal and in JSON stay.
 */
static struct process read_process(void) {
    size_t fields[3] = {0};
    read_fields("/proc/self/status", (const char *const[]){"VmRSS:", "VmHWM:", "Threads:", NULL},
                fields);
    struct process process = {fields[0] * KIB, fields[1] * KIB, fields[2], {""}};
    read_first_line("/proc/self/comm", process.name.text, sizeof process.name.text);
    for (char *letter = process.name.text; *letter; letter++)
        if (*letter < ' ' || *letter > '~' || strchr("\"\\", *letter))
            *letter = '?';
    return process;
}

static uint64_t refusals(void) {
    return vmmem_allocator_refusals(run.pool) - run.refusals_before_fork;
}

/* ---- --stats ---- */

static _Atomic pid_t ended_pid;

static void write_stats(const vmmem_stats *stats, const struct process *process) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    char line[384];
    snprintf(line, sizeof line,
             "{\"time\": %ld.%03ld, \"pid\": %d, \"name\": \"%s\", \"live_bytes\": %" PRIu64
             ", \"idle_bytes\": %zu, \"reserved_bytes\": %" PRIu64
             ", \"rss_bytes\": %zu, \"refusals\": %" PRIu64 ", \"final\": %s}\n",
             now.tv_sec, now.tv_nsec / 1000000, run.pid, process->name.text, stats->live_bytes,
             saturating_sub(stats->reserved_bytes, stats->live_bytes), stats->reserved_bytes,
             process->rss_bytes, refusals(), ended_pid == run.pid ? "true" : "false");
    append_to(&run.stats, line);
}

static bool write_periodic_stats(void *unused) {
    (void)unused;
    vmmem_stats stats;
    vmmem_allocator_stats(run.pool, &stats);
    struct process process = read_process();
    /* If main ends with pthread_exit, Linux lists it with no RSS. The process then ends with its
     * last thread, which this one must not be for ever. */
    bool program_has_ended = ended_pid == run.pid || (!process.rss_bytes && process.threads == 2);
    if (!program_has_ended)
        write_stats(&stats, &process);
    return !program_has_ended;
}

void start_writing_stats(void) {
    vmmem_allocator_observe(run.pool, STATS_SECONDS, write_periodic_stats, NULL);
}

/* ---- The summary ---- */

static struct text in_mib(uint64_t nbytes) {
    struct text result;
    uint64_t tenths = (nbytes * 10 + MIB / 2) / MIB;
    snprintf(result.text, sizeof result.text, "%" PRIu64 ".%" PRIu64 " MiB", tenths / 10,
             tenths % 10);
    return result;
}

static struct text with_commas(uint64_t number) {
    struct text result, digits;
    int count = snprintf(digits.text, sizeof digits.text, "%" PRIu64, number);
    char *next = result.text;
    for (int index = 0; index <= count; index++) {
        if (index && index < count && (count - index) % 3 == 0)
            *next++ = ',';
        *next++ = digits.text[index];
    }
    return result;
}

bool report_ending(const vmmem_stats *stats) {
    uint64_t allocs = stats->allocs - run.allocs_before_fork;
    bool used_pool = allocs || refusals();
    ended_pid = run.pid;
    if (is_first_process())
        print_held_lines();
    if (used_pool) {
        struct process process = read_process();
        if (run.stats.path)
            write_stats(stats, &process);
        say("pid %d (%s): peak RSS %s; in the pool, peak live %s, peak reserved %s, "
            "%s allocation%s, %s refused%s",
            run.pid, process.name.text, in_mib(process.peak_rss_bytes).text,
            in_mib(stats->peak_live_bytes).text, in_mib(stats->peak_reserved_bytes).text,
            with_commas(allocs).text, allocs == 1 ? "" : "s", with_commas(refusals()).text, hosts);
    }
    bool has_trace = run.recording && (used_pool || is_first_process());
    return !has_trace || save_trace();
}
