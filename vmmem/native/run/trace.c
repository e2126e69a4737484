/* --trace: a journal for each pool, which becomes a CSV file as the process ends.
 *
 * The code that writes that file is Python, but the process may have no Python, or be in a signal
 * handler. So it starts the command's own interpreter, gives it the journal, and waits.
 * vmmem/cli/tracefile.py is the other end. */
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "run/run.h"
#include "support/system_files.h"

/* ---- Starting ---- */

/* For the child 12 and the device 1, run.csv.gz gives run.12.cuda1.csv.gz. */
static char *trace_path_for(int device_id) {
    char child[16] = "", device[24] = "", *path;
    if (!is_first_process())
        snprintf(child, sizeof child, ".%d", run.pid);
    if (device_id >= 0)
        snprintf(device, sizeof device, ".cuda%d", device_id);
    int stem = (int)(strlen(run.trace.path) - run.trace_suffix_bytes);
    return asprintf(&path, "%.*s%s%s%s", stem, run.trace.path, child, device,
                    run.trace.path + stem) < 0
               ? NULL
               : path;
}

/* If this run were killed, an earlier run's trace of a device would be taken for its own. The
 * command has listed the devices that have one, as in ",0,2,". */
static void remove_earlier_trace(const char *path, int device_id) {
    char entry[16];
    snprintf(entry, sizeof entry, ",%d,", device_id);
    if (is_first_process() && run.earlier_devices && strstr(run.earlier_devices, entry))
        unlink(path);
}

void start_trace(struct trace *trace, vmmem_allocator *pool, int device_id) {
    ASSERT(!trace->journal);
    bool is_main = is_first_process() && device_id < 0;
    if (!run.trace.path || !(is_main || run.traces_have_own_files) ||
        !(trace->path = trace_path_for(device_id)))
        return;
    remove_earlier_trace(trace->path, device_id);
    /* Most children never use the pool, and must leave no file. */
    unsigned flags = (run.stacks ? VMMEM_JOURNAL_STACKS : 0) | (is_main ? 0 : VMMEM_JOURNAL_LAZY);
    say_if_failed(vmmem_journal_start(pool, run.traces_have_own_files ? trace->path : NULL,
                                      run.trace_bytes, flags, &trace->journal),
                  "--trace");
}

static void stop_trace(const struct trace *trace) {
    if (trace->journal)
        vmmem_journal_stop(trace->journal);
}

/* This is for cli/startup/sitecustomize.py. */
EXPORT void vmmem_run_stop_traces(void) {
    stop_trace(&run.cpu_trace);
    for (struct device_pool *device = run.devices; device; device = device->next)
        stop_trace(&device->trace);
}

void abandon_trace(struct trace *trace) {
    if (trace->journal)
        vmmem_journal_end(trace->journal);
    free(trace->path);
    *trace = (struct trace){0};
}

/* ---- Saving ---- */

/* The saver's standard input is the journal, and it answers on its standard error. Its standard
 * output is the trace's destination, if that is one of the command's descriptors. */
static NOINLINE pid_t start_saver(int socket, int journal, const char *path) {
    const char *state = journal < 0 ? "empty" : "journal";
    const char *const words[] = {run.python, "-I", "-c", run.trace_saver, path, state, NULL};
    int destination = descriptor_of(&run.trace.file);
    pid_t pid = vfork();
    if (pid)
        return pid;
    /* The program may have closed its own standard streams, so any of ours may be among them. */
    int connection = fcntl(socket, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    int output = fcntl(destination, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    dup2(journal < 0 ? connection : journal, STDIN_FILENO);
    dup2(output < 0 ? connection : output, STDOUT_FILENO);
    dup2(connection, STDERR_FILENO);
    execve(run.python, (char *const *)words, run.saver_environment);
    _exit(1);
}

/* The saver's last line is its verdict. Its exit status would not do, because a program that
 * ignores SIGCHLD, or waits for all its children, takes that away. */
static bool relay_answer(int socket) {
    struct line_reader lines = {.file = socket};
    for (const char *line; (line = lines_next(&lines));) {
        if (strcmp(line, "saved") == 0 || strcmp(line, "lost") == 0)
            return *line == 's';
        say("%s", line);
    }
    say("error: the trace was not saved: %s did not run to its end", run.python);
    return false;
}

static bool run_saver(int journal, const char *path) {
    int sockets[2] = {-1, -1};
    bool connected = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) == 0;
    pid_t saver = connected ? start_saver(sockets[1], journal, path) : -1;
    close(sockets[1]);
    bool saved = relay_answer(sockets[0]);
    close(sockets[0]);
    if (saver > 0)
        waitpid(saver, NULL, 0);
    return saved;
}

bool save_trace(const struct trace *trace) {
    if (!trace->journal)
        return !trace->path; /* With a path, it could not start, and has said so. */
    vmmem_journal_stop(trace->journal);
    if (run.trace.file.exists && descriptor_of(&run.trace.file) < 0) {
        say("error: the trace was not saved: %s: the program closed it", trace->path);
        return false;
    }
    int journal, error = vmmem_journal_open(trace->journal, &journal);
    if (error) {
        say("error: the trace was not saved: %s: its journal could not be kept (errno %d)",
            trace->path, error);
        return false;
    }
    bool saved = run_saver(journal, trace->path);
    close(journal);
    return saved;
}
