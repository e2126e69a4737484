/* Host functions run one at a time on the driver's own thread, with the lock free.
 *
 * The thread starts when the first one is due, and ends when none is left in any stream. An idle
 * thread would disturb the later tests in the process that fork or count threads. */
#include <signal.h>

#include "work.h"

static pthread_cond_t became_due = PTHREAD_COND_INITIALIZER, returned = PTHREAD_COND_INITIALIZER;
static struct stream *first_calling, *last_calling; /* streams whose host function is due */
static size_t unfinished;
static bool has_thread;
static _Thread_local bool in_host_function;

bool is_in_host_function(void) { return in_host_function; }

void expect_host_function(void) { unfinished++; }

void wait_for_a_host_function(void) { pthread_cond_wait(&returned, &driver_lock); }

static void call_unlocked(const struct work *work) {
    pthread_mutex_unlock(&driver_lock);
    in_host_function = true;
    work->function(work->argument);
    in_host_function = false;
    pthread_mutex_lock(&driver_lock);
}

static void *run_host_functions(void *unused) {
    pthread_mutex_lock(&driver_lock);
    for (; unfinished; unfinished--) {
        while (!first_calling)
            pthread_cond_wait(&became_due, &driver_lock);
        struct stream *stream = first_calling;
        first_calling = stream->next_calling;
        call_unlocked(stream->first);
        retire_first(stream);
        pthread_cond_broadcast(&returned);
    }
    has_thread = false;
    pthread_mutex_unlock(&driver_lock);
    return unused;
}

/* The thread blocks all signals, which belong to the program. */
static void start_thread(void) {
    sigset_t all, previous;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    if (pthread_create(&thread, NULL, run_host_functions, NULL) != 0)
        checked(NULL);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_detach(thread);
    has_thread = true;
}

void start_host_function(struct stream *stream) {
    if (stream->first->started)
        return;
    stream->first->started = true;
    stream->next_calling = NULL;
    *(first_calling ? &last_calling->next_calling : &first_calling) = stream;
    last_calling = stream;
    if (!has_thread)
        start_thread();
    pthread_cond_signal(&became_due);
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void *argument) {
    STREAM_CALL(NEEDS_INIT);
    REQUIRE(function, "there is no function");
    return submit(stream,
                  (struct work){.kind = HOST_FUNCTION, .function = function, .argument = argument});
}
