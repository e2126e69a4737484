/* The code that writes a trace is Python, but the process that is ending may have no Python, or be
 * in a signal handler. So it starts the command's own interpreter, sends it the log over a socket,
 * and waits. vmmem/cli/tracefile.py is the other end. */
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "run/run.h"
#include "support/system_files.h"

/* The saver reads the log on its standard input, and answers on its standard error. Its standard
 * output is the trace's destination, if that is one of the command's descriptors. */
static NOINLINE pid_t start_saver(int socket, int device_id) {
    char child_pid[16] = "", device[16] = "";
    if (!is_first_process())
        snprintf(child_pid, sizeof child_pid, "%d", run.pid);
    if (device_id >= 0)
        snprintf(device, sizeof device, "%d", device_id);
    const char *const words[] = {run.python, "-I", "-c", run.trace_saver, child_pid, device, NULL};
    int destination = descriptor_of(&run.trace.file);
    pid_t pid = vfork();
    if (pid)
        return pid;
    /* The program may have closed its own standard streams, so either of ours may be among them. */
    int connection = fcntl(socket, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    int output = fcntl(destination, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    dup2(connection, STDIN_FILENO);
    dup2(output < 0 ? connection : output, STDOUT_FILENO);
    dup2(connection, STDERR_FILENO);
    execve(run.python, (char *const *)words, run.saver_environment);
    _exit(1);
}

/* If this fails, the saver finds the log cut short, and says so. */
static void send_all(int socket, const void *bytes, size_t nbytes) {
    for (ssize_t sent; nbytes && (sent = send(socket, bytes, nbytes, MSG_NOSIGNAL)) > 0;
         nbytes -= (size_t)sent)
        bytes = (const char *)bytes + sent;
}

static void send_log(int socket, vmmem_recording *recording) {
    size_t count;
    uint64_t missed;
    const vmmem_event *events = vmmem_recording_events(recording, &count, &missed);
    /* A recording keeps the text of all its labels together. */
    uintptr_t text_start = UINTPTR_MAX, last_label = 0;
    for (size_t index = 0; index < count; index++) {
        uintptr_t label = (uintptr_t)events[index].label;
        text_start = label ? min_size(text_start, label) : text_start;
        last_label = max_size(last_label, label);
    }
    size_t text_bytes =
        last_label ? last_label + strlen((const char *)last_label) + 1 - text_start : 0;
    uint64_t header[] = {count, missed, text_start, text_bytes};
    send_all(socket, header, sizeof header);
    send_all(socket, events, count * sizeof *events);
    send_all(socket, (const void *)text_start, text_bytes);
    shutdown(socket, SHUT_WR);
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

bool save_trace(vmmem_recording *recording, int device_id) {
    ASSERT(recording);
    if (run.trace.file.exists && descriptor_of(&run.trace.file) < 0) {
        say("error: the trace was not saved: %s: the program closed it", run.trace.path);
        return false;
    }
    int sockets[2] = {-1, -1};
    bool connected = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) == 0;
    pid_t saver = connected ? start_saver(sockets[1], device_id) : -1;
    close(sockets[1]);
    send_log(sockets[0], recording);
    bool saved = relay_answer(sockets[0]);
    close(sockets[0]);
    if (saver > 0)
        waitpid(saver, NULL, 0);
    return saved;
}
