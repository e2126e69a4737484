/* Preloaded, this has the library read a test's own files in place of those that describe the
 * system's memory. They are under the folder that FAKE_SYSTEM names. */
#include <dlfcn.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *redirect(const char *path, char buffer[PATH_MAX]) {
    static const char *const faked[] = {"/proc/meminfo", "/proc/self/cgroup",
                                        "/proc/self/mountinfo", "/sys/fs/cgroup",
                                        "/sys/kernel/mm/transparent_hugepage"};
    for (size_t index = 0; index < sizeof faked / sizeof *faked; index++)
        if (strncmp(path, faked[index], strlen(faked[index])) == 0) {
            snprintf(buffer, PATH_MAX, "%s%s", getenv("FAKE_SYSTEM"), path);
            return buffer;
        }
    return path;
}

int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    int (*next)(const char *, int, ...) = dlsym(RTLD_NEXT, "open");
    return next(redirect(path, (char[PATH_MAX]){0}), flags, mode);
}

int access(const char *path, int mode) {
    int (*next)(const char *, int) = dlsym(RTLD_NEXT, "access");
    return next(redirect(path, (char[PATH_MAX]){0}), mode);
}
