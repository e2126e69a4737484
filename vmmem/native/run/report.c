/* What a process says of itself. Numbers are printed as integers, because the program's locale
 * decides how printf writes a fraction. */
#include <inttypes.h>
#include <stdarg.h>
#include <string.h>
#include <time.h>

#include "run/run.h"
#include "support/system_files.h"

#define STATS_SECONDS 2.0

struct text {
    char text[32];
};

/* Which libraries are hooked, if the process is Python and has imported one. */
static char hosts[224];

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

/* Room for about 20 devices. A longer line could mix with another process's in a pipe. */
struct stats_line {
    char text[PIPE_BUF];
    size_t length;
};

/* What a device's figures, and the end of the line after them, can take at most. */
enum { DEVICE_TEXT_BYTES = 256 };

__attribute__((format(printf, 2, 3))) static void add(struct stats_line *line, const char *format,
                                                      ...) {
    va_list arguments;
    va_start(arguments, format);
    line->length += (size_t)vsnprintf(line->text + line->length, sizeof line->text - line->length,
                                      format, arguments);
    va_end(arguments);
    ASSERT(line->length < sizeof line->text);
}

static void add_byte_counts(struct stats_line *line, const vmmem_stats *stats) {
    add(line, "\"live_bytes\": %" PRIu64 ", \"idle_bytes\": %zu, \"reserved_bytes\": %" PRIu64,
        stats->live_bytes, saturating_sub(stats->reserved_bytes, stats->live_bytes),
        stats->reserved_bytes);
}

/* vmmem_allocator_try_stats makes no CUDA call, so this cannot disturb the program's streams. */
static void add_devices(struct stats_line *line) {
    for (struct device_pool *device = run.devices; device; device = device->next) {
        vmmem_stats stats;
        if (line->length + DEVICE_TEXT_BYTES > sizeof line->text ||
            !vmmem_allocator_try_stats(device->pool, &stats))
            continue;
        add(line, ", \"cuda:%d\": {", device->id);
        add_byte_counts(line, &stats);
        add(line, ", \"refusals\": %" PRIu64 "}", vmmem_allocator_refusals(device->pool));
    }
}

static NOINLINE void write_stats(const vmmem_stats *stats, const struct process *process) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    struct stats_line line = {.length = 0};
    add(&line, "{\"time\": %ld.%03ld, \"pid\": %d, \"name\": \"%s\", ", now.tv_sec,
        now.tv_nsec / 1000000, run.pid, process->name.text);
    add_byte_counts(&line, stats);
    add(&line, ", \"rss_bytes\": %zu, \"refusals\": %" PRIu64 ", \"final\": %s", process->rss_bytes,
        refusals(), ended_pid == run.pid ? "true" : "false");
    add_devices(&line);
    add(&line, "}\n");
    append_to(&run.stats, line.text);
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

struct usage {
    char text[192];
};

static struct usage describe_usage(const vmmem_stats *stats, uint64_t allocs, uint64_t refused) {
    struct usage usage;
    snprintf(usage.text, sizeof usage.text,
             "peak live %s, peak reserved %s, %s allocation%s, %s refused",
             in_mib(stats->peak_live_bytes).text, in_mib(stats->peak_reserved_bytes).text,
             with_commas(allocs).text, allocs == 1 ? "" : "s", with_commas(refused).text);
    return usage;
}

static void report_devices(const struct process *process) {
    for (struct device_pool *device = run.devices; device; device = device->next) {
        vmmem_stats stats;
        struct usage usage = {"the pool is busy, so its figures are lost"};
        if (vmmem_allocator_try_stats(device->pool, &stats))
            usage = describe_usage(&stats, stats.allocs, vmmem_allocator_refusals(device->pool));
        say("pid %d (%s): on cuda:%d, %s", run.pid, process->name.text, device->id, usage.text);
    }
}

bool report_ending(const vmmem_stats *stats) {
    uint64_t allocs = stats->allocs - run.allocs_before_fork;
    bool used_a_pool = allocs || refusals() || run.devices;
    ended_pid = run.pid;
    if (is_first_process())
        print_held_lines();
    if (used_a_pool) {
        struct process process = read_process();
        if (run.stats.path)
            write_stats(stats, &process);
        say("pid %d (%s): peak RSS %s; in the pool, %s%s", run.pid, process.name.text,
            in_mib(process.peak_rss_bytes).text, describe_usage(stats, allocs, refusals()).text,
            hosts);
        report_devices(&process);
    }
    bool saved = !(used_a_pool || is_first_process()) || save_trace(&run.cpu_trace);
    for (struct device_pool *device = run.devices; device; device = device->next)
        saved &= save_trace(&device->trace);
    return saved;
}
