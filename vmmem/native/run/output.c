/* Every signal is blocked while this code runs, so a broken pipe or a full disk is only an error.
 */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "run/run.h"
#include "support/system_files.h"

/* Far above the numbers that a program's own files get first. */
enum { LOWEST_COPY = 100 };

/* A pipe that nobody reads must not keep the process from ending. */
enum { PATIENCE_MILLISECONDS = 1000 };

/* A server may start millions of children. */
#define MOST_HELD_BYTES ((off_t)MIB)

static bool leads_to(int descriptor, const struct inherited_file *file) {
    struct stat status;
    return file->exists && fstat(descriptor, &status) == 0 && status.st_dev == file->device &&
           status.st_ino == file->inode;
}

int descriptor_of(const struct inherited_file *file) {
    return leads_to(file->original, file) ? file->original
           : leads_to(file->copy, file)   ? file->copy
                                          : -1;
}

void keep_copy(struct inherited_file *file) {
    if (leads_to(file->original, file))
        file->copy = fcntl(file->original, F_DUPFD_CLOEXEC, LOWEST_COPY);
}

void close_copy(struct inherited_file *file) {
    if (leads_to(file->copy, file))
        close(file->copy);
    file->copy = -1;
}

/* One write, so that the lines of several processes do not mix. */
static bool write_text(int descriptor, const char *text) {
    struct pollfd wanted = {.fd = descriptor, .events = POLLOUT};
    return descriptor >= 0 && poll(&wanted, 1, PATIENCE_MILLISECONDS) == 1 &&
           write(descriptor, text, strlen(text)) >= 0;
}

enum { APPENDING = O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NOCTTY | O_NONBLOCK };

/* The file is opened for each line, so it can be rotated, and the program can close what it likes.
 */
void append_to(const struct destination *destination, const char *text) {
    if (destination->file.exists) {
        write_text(descriptor_of(&destination->file), text);
        return;
    }
    int descriptor = open(destination->path, APPENDING, 0666);
    if (descriptor < 0)
        return;
    write_text(descriptor, text);
    close(descriptor);
}

/* ---- The summary ---- */

static void hold_for_first_process(const char *line) {
    if (!run.held_lines || kill(run.first_pid, 0) != 0)
        return;
    int descriptor = open(run.held_lines, APPENDING | O_NOFOLLOW, 0600);
    if (descriptor < 0)
        return;
    struct stat status;
    if (fstat(descriptor, &status) == 0 && status.st_uid == geteuid() &&
        status.st_size < MOST_HELD_BYTES)
        write_text(descriptor, line);
    close(descriptor);
}

void say(const char *format, ...) {
    char line[LINE_BYTES] = "vmmem: ";
    size_t prefix = strlen(line);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + prefix, sizeof line - prefix - 1, format, arguments);
    va_end(arguments);
    strcat(line, "\n");
    int descriptor = descriptor_of(&run.standard_error);
    if (descriptor >= 0)
        write_text(descriptor, line);
    else if (run.standard_error.exists && !is_first_process())
        hold_for_first_process(line);
}

void print_held_lines(void) {
    ASSERT(is_first_process());
    struct stat status;
    if (!run.held_lines || lstat(run.held_lines, &status) != 0 || !S_ISREG(status.st_mode) ||
        status.st_uid != geteuid())
        return;
    struct line_reader lines;
    lines_open(&lines, run.held_lines);
    unlink(run.held_lines);
    bool written = true;
    for (char *line, ended[LINE_BYTES + 1]; written && (line = lines_next(&lines));)
        written = write_text(descriptor_of(&run.standard_error), strcat(strcpy(ended, line), "\n"));
    lines_close(&lines);
}
