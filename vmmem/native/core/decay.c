#include "core/decay.h"

#include <math.h>
#include <sched.h>

#include "core/allocator.h"
#include "support/os.h"

#define DEFAULT_SECONDS 5.0
#define SHORTEST_TICK 0.002
/* How often the thread visits a watched allocator at least, and looks at the system's memory. */
#define POLL_SECONDS 0.1
/* How long to wait after the system has refused a thread. */
#define RETRY_SECONDS 1.0

/* An allocator that is watched already still calls decay_watch now and then, in case the thread
 * could not be started. */
#define FREED_BEFORE_WATCHING ((int64_t)DECAY_WORTH / 2)
#define FREED_BEFORE_RETRYING ((int64_t)(64 * GIB))

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* Broadcast when anything below changes. */
static pthread_cond_t changed;
static struct link watched = {&watched, &watched}; /* in the order of their visits */
static vmmem_allocator *approached; /* The thread is about to take a hold on this one. */
static atomic_uint pauses;
static enum { STOPPED, STARTING, RUNNING } thread_state;
static long ended_thread; /* its id, until it is known to be gone */
static double start_after;

void decay_lock(void) { pthread_mutex_lock(&lock); }

void decay_unlock(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void create_condition(void) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&changed, &attributes);
    pthread_condattr_destroy(&attributes);
}

static bool is_watched(const struct decay *decay) { return !list_is_empty(&decay->in_watched); }

static void end_work(struct decay *decay) {
    decay->has_work = false;
    decay->bytes_until_watched = FREED_BEFORE_WATCHING;
}

static void unwatch(struct decay *decay) {
    list_remove(&decay->in_watched);
    list_init(&decay->in_watched);
    end_work(decay);
    decay->observer.due_at = 0;
    decay->observer_waits = decay->observer.call;
}

static void schedule(struct decay *decay, double visit_at) {
    list_remove(&decay->in_watched);
    decay->visit_at = visit_at;
    struct link *earlier = visit_at ? watched.prev : &watched;
    while (earlier != &watched &&
           container_of(earlier, struct decay, in_watched)->visit_at > visit_at)
        earlier = earlier->prev;
    list_insert_after(earlier, &decay->in_watched);
}

/* ---- A visit to one allocator ---- */

/* It should if memory is nearly full, or if this thread is all that keeps the process alive.
 *
 * Only the decay thread calls this, and there is one at a time. Each look serves each allocator
 * once, so that a busy program in a full container does not lose its pages after every free. */
static bool should_release_at_once(struct decay *decay) {
    static double looked_at;
    static bool urgent;
    if (os_seconds() >= looked_at + POLL_SECONDS) {
        urgent = os_headroom().nearly_full || os_is_last_thread();
        looked_at = os_seconds();
    }
    bool is_news = decay->look_served != looked_at;
    decay->look_served = looked_at;
    return urgent && is_news;
}

static double tick_seconds(const struct decay *decay) {
    double seconds = decay->seconds / DECAY_TICKS;
    return seconds > SHORTEST_TICK ? seconds : SHORTEST_TICK;
}

static size_t decayable_bytes(vmmem_allocator *allocator) {
    return layer_call(allocator_top(allocator), decayable_bytes);
}

/* The lock is let go after each step, so that the program never waits for long. */
static void tick(vmmem_allocator *allocator) {
    allocator_unlock(allocator);
    if (allocator->tracks_streams)
        allocator_collect(allocator, COLLECT_SETTLE);
    allocator_lock(allocator);
    layer_call(allocator_top(allocator), tick);
    allocator->decay.last_tick_at = os_seconds();
    while (layer_call(allocator_top(allocator), decay) && !pauses) {
        allocator_unlock(allocator);
        sched_yield();
        allocator_lock(allocator);
    }
    struct decay *decay = &allocator->decay;
    decay->quiet_ticks = decayable_bytes(allocator) < DECAY_WORTH ? decay->quiet_ticks + 1 : 0;
}

static double earlier_of(double a, double b) { return a < b ? a : b; }

/* Returns the time of the next visit that the idle memory needs. */
static double work_on(vmmem_allocator *allocator) {
    struct decay *decay = &allocator->decay;
    allocator_unlock(allocator);
    bool at_once = allocator->device.type != VMMEM_CUDA && should_release_at_once(decay);
    allocator_lock(allocator);
    if (decay->seconds != VMMEM_NO_DECAY) {
        if (at_once)
            allocator_shrink(allocator, 0);
        if (os_seconds() >= decay->last_tick_at + tick_seconds(decay))
            tick(allocator);
    }
    if (decay->seconds == VMMEM_NO_DECAY || !decayable_bytes(allocator) ||
        decay->quiet_ticks > DECAY_TICKS + 1) {
        end_work(decay);
        return INFINITY;
    }
    return earlier_of(decay->last_tick_at + tick_seconds(decay), os_seconds() + POLL_SECONDS);
}

static void call_observer_if_due(vmmem_allocator *allocator) {
    struct observer *observer = &allocator->decay.observer;
    if (!observer->due_at || observer->due_at > os_seconds())
        return;
    observer->due_at = os_seconds() + observer->seconds;
    allocator_unlock(allocator);
    bool goes_on = observer->call(observer->context);
    allocator_lock(allocator);
    if (!goes_on)
        *observer = (struct observer){0};
}

static void visit(vmmem_allocator *allocator) {
    struct decay *decay = &allocator->decay;
    allocator_lock(allocator);
    call_observer_if_due(allocator);
    double next = decay->has_work ? work_on(allocator) : INFINITY;
    if (decay->observer.due_at && allocator->references)
        next = earlier_of(next, decay->observer.due_at);
    decay_lock();
    if (isinf(next))
        unwatch(decay);
    else
        schedule(decay, next);
    decay_unlock();
    allocator_unlock(allocator);
}

/* ---- The thread ---- */

static void wait_until(double seconds) {
    struct timespec time = {.tv_sec = (time_t)seconds};
    time.tv_nsec = (long)((seconds - (double)time.tv_sec) * 1e9);
    pthread_cond_timedwait(&changed, &lock, &time);
}

/* Taking a hold needs the allocator's lock, which must not be taken under ours. */
static void hold_and_visit(vmmem_allocator *allocator) {
    approached = allocator;
    decay_unlock();
    bool held = allocator_try_hold(allocator);
    decay_lock();
    if (!held) /* It is being deleted. */
        unwatch(&allocator->decay);
    approached = NULL;
    pthread_cond_broadcast(&changed);
    if (!held)
        return;
    decay_unlock();
    visit(allocator);
    allocator_drop_hold(allocator);
    decay_lock();
}

static void *run(void *unused) {
    long id = os_name_this_thread("vmmem-decay");
    decay_lock();
    thread_state = RUNNING;
    while (!pauses && !list_is_empty(&watched)) {
        vmmem_allocator *allocator = list_first(&watched, vmmem_allocator, decay.in_watched);
        if (allocator->decay.visit_at > os_seconds())
            wait_until(allocator->decay.visit_at);
        else
            hold_and_visit(allocator);
    }
    thread_state = STOPPED;
    ended_thread = id;
    pthread_cond_broadcast(&changed);
    decay_unlock();
    return unused;
}

/* If this returns true, the caller must release its locks and call start_thread. Creating a thread
 * takes the dynamic loader's lock, whose holder may be in malloc, waiting for a pool's. */
static bool claim_start(void) {
    if (thread_state != STOPPED || pauses || list_is_empty(&watched) || os_seconds() < start_after)
        return false;
    thread_state = STARTING;
    return true;
}

static void start_thread(struct backend *backend, struct deferred_call *call) {
    (void)backend, (void)call;
    if (os_start_thread(run))
        return;
    decay_lock();
    thread_state = STOPPED;
    start_after = os_seconds() + RETRY_SECONDS;
    pthread_cond_broadcast(&changed);
    decay_unlock();
}

/* ---- Watching ---- */

void decay_init(vmmem_allocator *allocator) {
    bool by_default = allocator_pools_pageable_memory(allocator);
    allocator->decay = (struct decay){.seconds = by_default ? DEFAULT_SECONDS : VMMEM_NO_DECAY,
                                      .bytes_until_watched = FREED_BEFORE_WATCHING};
    list_init(&allocator->decay.in_watched);
}

/* Makes sure that the thread comes, at once if there is news. Returns false if that is not yet
 * certain, because the thread may fail to start. */
static bool summon_thread(vmmem_allocator *allocator, bool has_news) {
    static struct deferred_call start;
    ASSERT_LOCKED(allocator);
    decay_lock();
    if (has_news) {
        schedule(&allocator->decay, 0);
        pthread_cond_broadcast(&changed);
    }
    if (claim_start())
        allocator_defer(allocator, &start, start_thread);
    bool certain = thread_state == RUNNING || pauses;
    decay_unlock();
    return certain;
}

NOINLINE void decay_watch(vmmem_allocator *allocator) {
    struct decay *decay = &allocator->decay;
    decay->bytes_until_watched = FREED_BEFORE_RETRYING;
    if (decay->seconds == VMMEM_NO_DECAY || !allocator->references)
        return;
    bool is_news = !decay->has_work;
    if (is_news) {
        decay->has_work = true;
        decay->last_tick_at = os_seconds();
        decay->quiet_ticks = 0;
    }
    if (!summon_thread(allocator, is_news))
        decay->bytes_until_watched = FREED_BEFORE_WATCHING;
}

NOINLINE void decay_start_observing(vmmem_allocator *allocator) {
    struct observer *observer = &allocator->decay.observer;
    bool is_news = observer->call && !observer->due_at;
    if (is_news)
        observer->due_at = os_seconds() + observer->seconds;
    allocator->decay.observer_waits = observer->call && !summon_thread(allocator, is_news);
}

void decay_forget(vmmem_allocator *allocator) {
    decay_lock();
    while (approached == allocator)
        pthread_cond_wait(&changed, &lock);
    if (is_watched(&allocator->decay)) {
        unwatch(&allocator->decay);
        pthread_cond_broadcast(&changed);
    }
    decay_unlock();
}

/* ---- Pausing ---- */

void vmmem_decay_pause(void) {
    int cancellation; /* A thread that was cancelled in the wait below would keep the lock. */
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    decay_lock();
    pauses++;
    pthread_cond_broadcast(&changed);
    while (thread_state != STOPPED && pauses)
        pthread_cond_wait(&changed, &lock);
    if (ended_thread)
        os_wait_until_thread_is_gone(ended_thread);
    ended_thread = 0;
    decay_unlock();
    pthread_setcancelstate(cancellation, NULL);
}

void vmmem_decay_resume(void) {
    decay_lock();
    if (pauses)
        pauses--;
    bool starts = claim_start();
    decay_unlock();
    if (starts)
        start_thread(NULL, NULL);
}

void decay_reset_in_child(void) {
    list_for_each(decay, &watched, struct decay, in_watched) {
        unwatch(decay);
    }
    pauses = 0;
    thread_state = STOPPED;
    approached = NULL;
    create_condition(); /* One of the parent's threads may have been leaving a wait on it. */
}
