/* A process reports once, however it ends: by exit; by _exit, as the workers of multiprocessing do;
 * or by a signal that asks it to stop.
 *
 * Such a signal is caught only while the program leaves it at its default. The program must not
 * notice: Python, for one, raises KeyboardInterrupt only if it finds SIGINT at its default. So
 * sigaction and signal are replaced here. They put our handler in place of the default, and report
 * it as the default. The handler then ends the process by the same signal. */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "run/run.h"

/* The exit status of a program that succeeded, but whose trace was lost. */
enum { ERROR_STATUS = 2 };

/* A signal that finds the pool busy is sent again at this interval, but not for ever. */
enum { RETRY_NANOSECONDS = 1000 * 1000, MOST_RETRY_SECONDS = 3 };

static const int STOP_SIGNALS[] = {SIGHUP, SIGINT, SIGTERM};

static _Atomic enum { RUNNING, REPORTING, REPORTED } state;
static atomic_int stop_signal;
static bool catches_signals, trace_is_lost;

/* ---- The functions that we replace ---- */

static struct {
    int (*sigaction)(int, const struct sigaction *, struct sigaction *);
    sighandler_t (*signal)(int, sighandler_t);
    void (*exit_at_once)(int);
} next;

/* dlsym cannot be called in a signal handler, so the constructor does this if no call has yet. */
__attribute__((constructor)) static void find_next_functions(void) {
    if (next.exit_at_once)
        return;
    next.sigaction = dlsym(RTLD_NEXT, "sigaction");
    next.signal = dlsym(RTLD_NEXT, "signal");
    next.exit_at_once = dlsym(RTLD_NEXT, "_exit");
}

/* ---- Reporting once ---- */

static void die_by(int number) {
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    next.signal(number, SIG_DFL);
    raise(number);
    pthread_sigmask(SIG_UNBLOCK, &only, NULL);
}

/* Writing the report may raise these. They are not the program's, so it must not get them. */
static void discard_signals_from_writing(void) {
    sigset_t ours;
    sigemptyset(&ours);
    sigaddset(&ours, SIGPIPE);
    sigaddset(&ours, SIGXFSZ);
    while (sigtimedwait(&ours, NULL, &(struct timespec){0}) > 0)
        continue;
}

/* Returns false if the pool's counters cannot be read now. If a signal has asked the process to
 * stop, this does not return otherwise. */
static bool report_once(void) {
    sigset_t all, former;
    int cancellation;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &former);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    vmmem_stats stats;
    __typeof__(+state) expected = RUNNING;
    if (state == RUNNING && vmmem_allocator_try_stats(run.pool, &stats) &&
        atomic_compare_exchange_strong(&state, &expected, REPORTING)) {
        trace_is_lost = !report_ending(&stats);
        discard_signals_from_writing();
        state = REPORTED;
    }
    while (state == REPORTING) /* on another thread */
        nanosleep(&(struct timespec){.tv_nsec = RETRY_NANOSECONDS}, NULL);
    if (state == REPORTED && stop_signal)
        die_by(stop_signal);
    pthread_setcancelstate(cancellation, NULL);
    pthread_sigmask(SIG_SETMASK, &former, NULL);
    return state == REPORTED;
}

/* A child of vfork or of a bare clone has not run the fork handlers, and has nothing to report. */
static bool is_watched(void) { return run.pool && getpid() == run.pid; }

/* ---- Exiting ---- */

static int report_and_choose_status(int status) {
    if (!is_watched())
        return status;
    if (!report_once() && stop_signal)
        die_by(stop_signal);
    /* The system keeps only the lowest byte of a status. */
    return trace_is_lost && is_first_process() && status % 256 == 0 ? ERROR_STATUS : status;
}

static void at_exit(int status, void *unused) {
    (void)unused;
    /* What the program has printed should come before the summary. */
    if (ftrylockfile(stdout) == 0) {
        fflush(stdout);
        funlockfile(stdout);
    }
    int chosen = report_and_choose_status(status);
    if (chosen != status)
        exit(chosen); /* glibc goes on with the handlers that are left */
}

/* Handlers run in reverse order, so this one follows all that the program will register. */
void watch_for_exit(void) { on_exit(at_exit, NULL); }

EXPORT void _exit(int status) {
    find_next_functions();
    next.exit_at_once(report_and_choose_status(status));
    __builtin_unreachable();
}

EXPORT void _Exit(int status) { _exit(status); }

/* ---- Signals ---- */

/* The signal may have interrupted the pool, or a call of malloc that the pool is waiting for. That
 * call can finish only if the handler returns. Returns false once it is time to give up. */
static bool send_again_soon(int number) {
    static _Atomic time_t first_try;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    if (first_try)
        return now.tv_sec < first_try + MOST_RETRY_SECONDS;
    first_try = now.tv_sec;
    /* Older versions of glibc have these two in another library, and call malloc in the first. */
    int timer;
    struct timespec interval = {.tv_nsec = RETRY_NANOSECONDS};
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = number};
    return syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer) == 0 &&
           syscall(SYS_timer_settime, timer, 0, &(struct itimerspec){interval, interval}, NULL) ==
               0;
}

static void on_stop_signal(int number) {
    int former_errno = errno, none = 0;
    if (!is_watched())
        die_by(number);
    atomic_compare_exchange_strong(&stop_signal, &none, number);
    if (!report_once() && !send_again_soon(stop_signal))
        die_by(stop_signal);
    errno = former_errno;
}

static bool is_caught_by_default(int number) {
    for (size_t index = 0; index < sizeof STOP_SIGNALS / sizeof *STOP_SIGNALS; index++)
        if (number == STOP_SIGNALS[index])
            return catches_signals;
    return false;
}

static int replace_sigaction(int number, const struct sigaction *action, struct sigaction *former) {
    find_next_functions();
    struct sigaction ours = {.sa_handler = on_stop_signal, .sa_flags = SA_RESTART};
    bool to_default = action && action->sa_handler == SIG_DFL && is_caught_by_default(number);
    int result = next.sigaction(number, to_default ? &ours : action, former);
    if (result == 0 && former && former->sa_handler == on_stop_signal)
        *former = (struct sigaction){.sa_handler = SIG_DFL};
    return result;
}

EXPORT int sigaction(int, const struct sigaction *, struct sigaction *)
    __attribute__((alias("replace_sigaction")));

EXPORT sighandler_t signal(int number, sighandler_t handler) {
    find_next_functions();
    bool to_default = handler == SIG_DFL && is_caught_by_default(number);
    sighandler_t former = next.signal(number, to_default ? on_stop_signal : handler);
    return former == on_stop_signal ? SIG_DFL : former;
}

void watch_for_signals(void) {
    state = RUNNING;
    stop_signal = 0;
    /* The default does nothing to process 1, as in a container, and a handler would change that. */
    catches_signals = run.pid != 1;
    for (size_t index = 0; index < sizeof STOP_SIGNALS / sizeof *STOP_SIGNALS; index++) {
        struct sigaction action;
        if (replace_sigaction(STOP_SIGNALS[index], NULL, &action) == 0 &&
            action.sa_handler == SIG_DFL)
            replace_sigaction(STOP_SIGNALS[index], &action, NULL);
    }
}
