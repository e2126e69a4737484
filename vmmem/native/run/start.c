/* Reads the settings that vmmem/cli/environment.py wrote, and prepares the pool. */
#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "run/run.h"
#include "support/python_symbols.h"

struct run run;

/* ---- Settings ---- */

/* A copy, because programs that set their title write over the environment. */
static char *setting(const char *name) {
    const char *text = getenv(name);
    return text ? strdup(text) : NULL;
}

static size_t number_in(const char *name) {
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 10) : 0;
}

static struct inherited_file inherited_file_in(const char *name) {
    struct inherited_file file = {.copy = -1};
    const char *text = getenv(name);
    file.exists =
        text && sscanf(text, "%d:%lu:%lu", &file.original, &file.device, &file.inode) == 3;
    if (is_first_process())
        keep_copy(&file);
    return file;
}

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

/* The process that saves a trace must not count as a part of the program. It keeps LD_PRELOAD,
 * because its Python may need one of the user's libraries, such as a sanitizer. */
static char **environment_without_vmmem(void) {
    size_t count = 0;
    while (environ[count])
        count++;
    char **copy = calloc(count + 1, sizeof *copy), **next = copy;
    for (char **entry = environ; copy && *entry; entry++)
        if (!starts_with(*entry, "VMMEM_"))
            *next++ = strdup(*entry);
    return copy;
}

static void read_settings(void) {
    run.standard_error = inherited_file_in("VMMEM_RUN_STDERR");
    run.held_lines = setting("VMMEM_RUN_HELD_LINES");
    run.stats =
        (struct destination){setting("VMMEM_RUN_STATS"), inherited_file_in("VMMEM_RUN_STATS_FILE")};
    run.trace =
        (struct destination){setting("VMMEM_RUN_TRACE"), inherited_file_in("VMMEM_RUN_TRACE_FILE")};
    if (!run.trace.path)
        return;
    run.trace_bytes = number_in("VMMEM_RUN_TRACE_MEMORY");
    run.trace_suffix_bytes =
        min_size(number_in("VMMEM_RUN_TRACE_SUFFIX_BYTES"), strlen(run.trace.path));
    if ((run.stacks = getenv("VMMEM_RUN_STACKS")))
        vmmem_stacks_hide(getenv("VMMEM_RUN_STACKS"));
    run.earlier_devices = setting("VMMEM_RUN_TRACE_EARLIER_DEVICES");
    run.traces_have_own_files = getenv("VMMEM_RUN_TRACE_OWN_FILES") != NULL;
    run.python = setting("VMMEM_RUN_PYTHON");
    run.trace_saver = setting("VMMEM_RUN_TRACE_SAVER");
    run.saver_environment = environment_without_vmmem();
}

/* ---- Python ---- */

/* Python imports sitecustomize from the first folder that has one; ours then takes its folder off
 * the path again. Doing this here covers a child that was given a PYTHONPATH of its own. */
static void have_python_hook_hosts(void) {
    const char *folder = getenv("VMMEM_RUN_STARTUP"), *path = getenv("PYTHONPATH");
    char *joined;
    if (!&Py_Version || !folder || (path && starts_with(path, folder)) ||
        asprintf(&joined, "%s%s%s", folder, path && *path ? ":" : "", path ? path : "") < 0)
        return;
    setenv("PYTHONPATH", joined, 1);
    free(joined);
}

/* ---- The pool ---- */

void say_if_failed(vmmem_status status, const char *option) {
    if (status != VMMEM_OK)
        say("pid %d: %s is not in force: %s", run.pid, option, vmmem_last_error());
}

static void apply_limit(void) {
    const char *limit = getenv("VMMEM_RUN_LIMIT");
    if (limit && strcmp(limit, "auto") == 0)
        say_if_failed(vmmem_allocator_set_auto_limit(run.pool), "--limit");
    else if (limit)
        say_if_failed(vmmem_allocator_set_limit(run.pool, number_in("VMMEM_RUN_LIMIT")), "--limit");
}

/* A child's figures and trace begin at the fork. */
static void after_fork_in_child(void) {
    /* A daemon that kept these would keep the reader of a pipe waiting. */
    close_copy(&run.standard_error);
    close_copy(&run.stats.file);
    close_copy(&run.trace.file);
    /* This fails if a signal handler has forked in the middle of one of the pool's calls. The child
     * then keeps its parent's id in `run`, and so reports nothing. */
    vmmem_stats stats;
    if (!vmmem_allocator_try_stats(run.pool, &stats))
        return;
    run.pid = getpid();
    vmmem_allocator_reset_peaks(run.pool);
    run.allocs_before_fork = stats.allocs;
    run.refusals_before_fork = vmmem_allocator_refusals(run.pool);
    run.devices = NULL; /* CUDA does not work in the child of a process that has used it. */
    abandon_trace(&run.cpu_trace);
    start_trace(&run.cpu_trace, run.pool, -1);
    watch_for_signals();
}

static void start(void) {
    run.pid = getpid();
    read_settings();
    vmmem_status status =
        vmmem_manager_get_or_create((vmmem_device){VMMEM_CPU, 0}, VMMEM_POOLED, &run.pool);
    say_if_failed(status, "the pool");
    if (status != VMMEM_OK)
        return;
    apply_limit();
    if (run.stacks && &Py_Version && !vmmem_stacks_available())
        say("pid %d: --stacks is not in force: vmmem cannot read the stacks of this Python",
            run.pid);
    start_trace(&run.cpu_trace, run.pool, -1);
    if (getenv("VMMEM_RUN_CUDA"))
        watch_devices(number_in("VMMEM_RUN_LIMIT")); /* "auto" reads as 0 */
    if (run.stats.path)
        start_writing_stats();
    have_python_hook_hosts();
    pthread_atfork(NULL, NULL, after_fork_in_child);
    watch_for_exit();
    watch_for_signals();
}

__attribute__((constructor)) static void start_if_under_the_command(void) {
    int former_errno = errno;
    if ((run.first_pid = (pid_t)number_in("VMMEM_RUN_FIRST_PID")))
        start();
    errno = former_errno;
}

/* A program that is built with AddressSanitizer refuses to start if any library is preloaded,
 * unless it finds this. */
EXPORT const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
