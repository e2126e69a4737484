/* Time, memory barriers, and threads of the library's own. */
#include <errno.h>
#include <linux/membarrier.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "support/os.h"
#include "support/system_files.h"

double os_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* The C library's nanosleep would let the thread be cancelled, perhaps while it holds a lock. */
static void sleep_microseconds(long microseconds) {
    struct timespec wait = {.tv_nsec = microseconds * 1000};
    while (syscall(SYS_nanosleep, &wait, &wait) != 0 && errno == EINTR)
        continue;
}

void os_sleep_briefly(void) { sleep_microseconds(20); }

/* ---- Barriers ---- */

static long membarrier(int command) { return syscall(SYS_membarrier, command, 0, 0); }

bool os_has_global_barrier(void) {
    long commands = membarrier(MEMBARRIER_CMD_QUERY);
    return commands > 0 && (commands & MEMBARRIER_CMD_PRIVATE_EXPEDITED);
}

void os_global_barrier(void) {
    if (membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED) == 0)
        return;
    /* Registering takes milliseconds, so it waits until a barrier is first needed. */
    if (membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) == 0 &&
        membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED) == 0)
        return;
    /* A sandbox has since forbidden the call. Sleep instead, for far longer than any processor
     * takes to make its earlier writes visible. */
    sleep_microseconds(20 * 1000);
}

/* ---- Threads ---- */

/* The usual 8 MiB would all be resident under mlockall. */
#define STACK_BYTES MIB

static int create_thread(void *(*run)(void *), size_t stack_bytes) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    if (stack_bytes)
        pthread_attr_setstacksize(&attributes, stack_bytes);
    pthread_t thread;
    int error = pthread_create(&thread, &attributes, run, NULL);
    pthread_attr_destroy(&attributes);
    return error;
}

bool os_start_thread(void *(*run)(void *)) {
    sigset_t all, former;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &former); /* which the new thread inherits */
    int error = create_thread(run, STACK_BYTES);
    if (error == EINVAL) /* The program's thread-local data does not fit that stack. */
        error = create_thread(run, 0);
    pthread_sigmask(SIG_SETMASK, &former, NULL);
    return !error;
}

long os_name_this_thread(const char *name) {
    prctl(PR_SET_NAME, name, 0, 0, 0);
    return syscall(SYS_gettid);
}

/* pthread_join would return a little too soon, while the kernel still counts the thread. The wait
 * is bounded because a debugger may keep a dead thread listed. */
void os_name_of_this_thread(char name[static 16]) {
    if (prctl(PR_GET_NAME, name) != 0)
        *name = '\0';
}

bool os_is_main_thread(void) { return syscall(SYS_gettid) == getpid(); }

void os_wait_until_thread_is_gone(long id) {
    double deadline = os_seconds() + 0.5;
    while (syscall(SYS_tgkill, getpid(), id, 0) == 0 && os_seconds() < deadline)
        os_sleep_briefly();
}

/* Linux goes on counting the main thread, but lists no memory for it. */
bool os_is_last_thread(void) {
    size_t fields[] = {0, SIZE_MAX};
    read_fields("/proc/self/status", (const char *const[]){"Threads:", "VmSize:", NULL}, fields);
    return fields[0] == 2 && fields[1] == SIZE_MAX;
}
