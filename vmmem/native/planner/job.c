/* Runs a job on a thread of its own, so that Python can report progress and handle Ctrl-C. */
#include <errno.h>
#include <signal.h>
#include <time.h>

#include "planner/planner.h"

#define EXPORT __attribute__((visibility("default")))

enum { STACK_BYTES_PER_ITEM = 1024 };

static void *work(void *argument) {
    struct job *job = argument;
    job->out_of_memory = !solve(job);
    return NULL;
}

/* False if no thread could be started. The thread blocks all signals, so that they still go to
 * the caller's threads. */
EXPORT bool vmmem_planner_start(struct job *job) {
    ASSERT(job->count > 0 && job->first_piece[job->count] <= INT32_MAX / 2 && !job->thread);
    pthread_attr_t attributes;
    sigset_t all, before;
    sigfillset(&all);
    pthread_attr_init(&attributes);
    size_t depth = (size_t)min64(job->first_piece[job->count], MOST_ITEMS_TO_SEARCH);
    pthread_attr_setstacksize(&attributes, MIB + depth * STACK_BYTES_PER_ITEM);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = pthread_create(&job->thread, &attributes, work, job) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    job->thread = started ? job->thread : 0;
    return started;
}

/* Waits for up to `nanoseconds`, and returns whether the job has ended. */
EXPORT bool vmmem_planner_wait(struct job *job, long nanoseconds) {
    enum { SECOND = 1000000000 };
    ASSERT(nanoseconds >= 0 && nanoseconds < SECOND);
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += (deadline.tv_nsec + nanoseconds) / SECOND;
    deadline.tv_nsec = (deadline.tv_nsec + nanoseconds) % SECOND;
    if (job->thread && pthread_timedjoin_np(job->thread, NULL, &deadline) == ETIMEDOUT)
        return false;
    job->thread = 0;
    return true;
}

/* Stops the job at once, which leaves its results undefined if it was still running. It may also
 * be called for a job that has ended, or that never started. */
EXPORT void vmmem_planner_abandon(struct job *job) {
    job->command = ABANDON;
    if (job->thread)
        pthread_join(job->thread, NULL);
    job->thread = 0;
}
