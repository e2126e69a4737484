/* Runs a job: splits the items into parts, finds a lower bound, plans each part greedily, and
 * then searches for lower plans for the parts that are too tall.
 *
 * A job has its own thread, so that Python can report progress and handle Ctrl-C. Effort is
 * counted in failed attempts and never in time, so a slow machine finds the same plans as a fast
 * one. */
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <time.h>

#include "planner/planner.h"

#define EXPORT __attribute__((visibility("default")))

enum { STACK_BYTES_PER_ITEM = 1024, FIRST_EFFORT = 1000 };

struct parts {
    struct job *job;
    struct part *all;
    size_t count;
    int64_t *trial_offsets; /* a new plan for one part, which may turn out no better */
    uint64_t searches;      /* how many there have been, which is the seed of the next */
};

/* A new part begins at an item that starts after all earlier items have ended. */
static bool split(struct job *job, struct parts *parts) {
    *parts = (struct parts){
        .job = job,
        .all = malloc((size_t)job->count * sizeof *parts->all),
        .trial_offsets = calloc((size_t)job->count, sizeof *parts->trial_offsets),
    };
    if (!parts->all || !parts->trial_offsets)
        return false;
    struct part *part = NULL;
    for (const struct item *item = job->items; item < job->items + job->count; item++) {
        ASSERT(item->size > 0 && item->padded_size >= item->size && item->alignment > 0);
        ASSERT(item->fixed_offset == NOT_FIXED ||
               aligned(item, item->fixed_offset) == item->fixed_offset);
        ASSERT(0 <= item->first && item->first < item->end);
        ASSERT(item == job->items || item[-1].first <= item->first);
        if (!part || item->first >= part->end) {
            part = &parts->all[parts->count++];
            *part = (struct part){item,     job->offsets + (item - job->items), 0, item->first, 0,
                                  INT64_MAX};
        }
        part->count++;
        part->end = (int32_t)max64(part->end, item->end);
    }
    return true;
}

/* The items of one section must be stacked, and all but the top one need their padding. So the
 * section needs at least its padded sizes, less the largest padding. No plan ends below a fixed
 * item's end either. False if out of memory. */
static bool raise_load_bound(struct job *job, const struct part *part) {
    struct range_max padding;
    int64_t *change = calloc((size_t)(part->end - part->first) + 1, sizeof *change);
    if (!change || !range_max_init(&padding, part)) {
        free(change);
        return false;
    }
    int64_t bound = job->load_bound, load = 0;
    for (const struct item *item = part->items; item < part->items + part->count; item++) {
        change[item->first - part->first] += item->padded_size;
        change[item->end - part->first] -= item->padded_size;
        if (item->padded_size > item->size)
            range_max_raise(&padding, item->first, item->end, item->padded_size - item->size);
        if (item->fixed_offset != NOT_FIXED)
            bound = max64(bound, item->fixed_offset + item->size);
    }
    for (int32_t section = part->first; section < part->end; section++) {
        load += change[section - part->first];
        if (load > bound)
            bound = max64(bound, load - range_max_query(&padding, section, section + 1));
    }
    job->proved_bound = job->load_bound = bound;
    range_max_destroy(&padding);
    free(change);
    return true;
}

static void keep_if_lower(struct part *part, const int64_t *offsets) {
    int64_t height = 0;
    for (int32_t index = 0; index < part->count; index++)
        height = max64(height, offsets[index] + part->items[index].size);
    if (height >= part->height)
        return;
    part->height = height;
    memcpy(part->offsets, offsets, (size_t)part->count * sizeof *offsets);
}

/* The parts all start at offset 0, so the whole plan is as high as the tallest. */
static void publish_size(struct parts *parts) {
    int64_t size = 0;
    for (size_t index = 0; index < parts->count; index++)
        size = max64(size, parts->all[index].height);
    parts->job->size = size;
}

/* A plan of this height ends the job: it fits the capacity, or no plan is lower. */
static int64_t goal(const struct job *job) { return max64(job->capacity, job->proved_bound); }

/* Whether time is up, the goal is reached, or the capacity is proved too small. */
static bool is_finished(const struct job *job) {
    return job->command != KEEP_GOING || job->size <= goal(job) ||
           (job->capacity != NO_CAPACITY && job->proved_bound > job->capacity);
}

static bool plan_greedily(struct parts *parts, enum order order) {
    struct job *job = parts->job;
    for (struct part *part = parts->all; part < parts->all + parts->count; part++) {
        bool has_plan = part->height != INT64_MAX;
        if (job->command == ABANDON || (has_plan && (part->height <= goal(job) || job->command)))
            continue;
        if (!greedy_place(job, part, order, parts->trial_offsets))
            return false;
        keep_if_lower(part, parts->trial_offsets);
    }
    publish_size(parts);
    return true;
}

/* Searches for a plan within `target` for each taller part, and stops at the first that gets
 * none. */
static enum outcome lower_to(struct parts *parts, int64_t target, int64_t effort) {
    ASSERT(target >= parts->job->proved_bound);
    enum outcome outcome = FOUND;
    for (size_t index = 0; index < parts->count && outcome == FOUND; index++) {
        struct part *part = &parts->all[index];
        if (part->height <= target)
            continue;
        outcome = part->count > MOST_ITEMS_TO_SEARCH
                      ? TOO_LARGE
                      : search_place(parts->job, part, target, effort, parts->searches++,
                                     parts->trial_offsets);
        if (outcome == FOUND)
            keep_if_lower(part, parts->trial_offsets);
    }
    if (outcome == IMPOSSIBLE)
        parts->job->proved_bound = target + 1;
    publish_size(parts);
    return outcome;
}

/* One round of searches. It first aims at the lower bound, even if the capacity is higher: the
 * bound can often be reached, and with no room to spare a wrong choice fails sooner. It then
 * aims at the capacity or, if there is none, bisects between the bound and the best plan so far.
 * False if the problem is too large to search. */
static bool improve(struct parts *parts, int64_t effort) {
    enum { MOST_MISSES = 3 };
    struct job *job = parts->job;
    int64_t missed = job->proved_bound;
    if (lower_to(parts, missed, effort) == TOO_LARGE)
        return false;
    if (job->capacity != NO_CAPACITY)
        return is_finished(job) || lower_to(parts, job->capacity, effort) != TOO_LARGE;
    for (int misses = 0; misses < MOST_MISSES && missed + 1 < job->size && !is_finished(job);) {
        int64_t target = missed + (job->size - missed) / 2;
        enum outcome outcome = lower_to(parts, target, effort / 2);
        missed = outcome == FOUND ? missed : target;
        misses += outcome == UNDECIDED || outcome == TOO_LARGE;
    }
    return true;
}

/* Each round has twice the effort of the one before. False if out of memory. */
static bool solve(struct parts *parts) {
    struct job *job = parts->job;
    for (size_t index = 0; index < parts->count; index++)
        if (!raise_load_bound(job, &parts->all[index]))
            return false;
    for (enum order order = 0; order < ORDER_COUNT; order++)
        if (!plan_greedily(parts, order))
            return false;
    for (int64_t effort = FIRST_EFFORT; !is_finished(job) && improve(parts, effort);)
        effort = min64(2 * effort, INT64_MAX / 4);
    return true;
}

static void *work(void *argument) {
    struct job *job = argument;
    struct parts parts;
    job->out_of_memory = !split(job, &parts) || !solve(&parts);
    free(parts.all);
    free(parts.trial_offsets);
    return NULL;
}

/* False if no thread could be started. The thread blocks all signals, so that they still go to
 * the caller's threads. */
EXPORT bool vmmem_planner_start(struct job *job) {
    ASSERT(job->count > 0 && job->count <= INT32_MAX && !job->thread);
    pthread_attr_t attributes;
    sigset_t all, before;
    sigfillset(&all);
    pthread_attr_init(&attributes);
    size_t depth = (size_t)min64(job->count, MOST_ITEMS_TO_SEARCH);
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
