#include "core/decay.h"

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
static bool running;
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

static void unwatch(struct decay *decay) {
    list_remove(&decay->in_watched);
    list_init(&decay->in_watched);
    decay->bytes_until_watched = FREED_BEFORE_WATCHING;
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

/* Only the decay thread calls this, and there is one at a time. Each look serves each allocator
 * once, so that a busy program in a full container does not lose its pages after every free. */
static bool should_release_at_once(struct decay *decay) {
    static double looked_at;
    static bool nearly_full;
    if (os_seconds() >= looked_at + POLL_SECONDS) {
        nearly_full = os_headroom().nearly_full;
        looked_at = os_seconds();
    }
    bool is_news = decay->look_served != looked_at;
    decay->look_served = looked_at;
    return nearly_full && is_news;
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

static void visit(vmmem_allocator *allocator) {
    struct decay *decay = &allocator->decay;
    bool at_once = allocator->device.type != VMMEM_CUDA && should_release_at_once(decay);
    allocator_lock(allocator);
    if (decay->seconds != VMMEM_NO_DECAY) {
        if (at_once)
            allocator_shrink(allocator, 0);
        if (os_seconds() >= decay->last_tick_at + tick_seconds(decay))
            tick(allocator);
    }
    bool finished = decay->seconds == VMMEM_NO_DECAY || !decayable_bytes(allocator) ||
                    decay->quiet_ticks > DECAY_TICKS + 1;
    double next_tick = decay->last_tick_at + tick_seconds(decay);
    double next_poll = os_seconds() + POLL_SECONDS;
    decay_lock();
    if (finished)
        unwatch(decay);
    else
        schedule(decay, next_tick < next_poll ? next_tick : next_poll);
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
    while (!pauses && !list_is_empty(&watched)) {
        vmmem_allocator *allocator = list_first(&watched, vmmem_allocator, decay.in_watched);
        if (allocator->decay.visit_at > os_seconds())
            wait_until(allocator->decay.visit_at);
        else
            hold_and_visit(allocator);
    }
    running = false;
    ended_thread = id;
    pthread_cond_broadcast(&changed);
    decay_unlock();
    return unused;
}

/* Returns false if the thread is needed, and is not running. */
static bool start_if_needed(void) {
    if (running || pauses || list_is_empty(&watched))
        return true;
    if (os_seconds() >= start_after && !(running = os_start_thread(run)))
        start_after = os_seconds() + RETRY_SECONDS;
    return running;
}

/* ---- Watching ---- */

void decay_init(vmmem_allocator *allocator) {
    bool by_default =
        allocator->type == VMMEM_POOLED && allocator->backend->properties.has_system_pages;
    allocator->decay = (struct decay){.seconds = by_default ? DEFAULT_SECONDS : VMMEM_NO_DECAY,
                                      .bytes_until_watched = FREED_BEFORE_WATCHING};
    list_init(&allocator->decay.in_watched);
}

NOINLINE void decay_watch(vmmem_allocator *allocator) {
    ASSERT_LOCKED(allocator);
    struct decay *decay = &allocator->decay;
    decay->bytes_until_watched = FREED_BEFORE_RETRYING;
    if (decay->seconds == VMMEM_NO_DECAY || !allocator->references)
        return;
    decay_lock();
    if (!is_watched(decay)) {
        schedule(decay, 0);
        decay->last_tick_at = os_seconds();
        decay->quiet_ticks = 0;
        pthread_cond_broadcast(&changed);
    }
    if (!start_if_needed())
        decay->bytes_until_watched = FREED_BEFORE_WATCHING;
    decay_unlock();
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
    decay_lock();
    pauses++;
    pthread_cond_broadcast(&changed);
    while (running && pauses)
        pthread_cond_wait(&changed, &lock);
    if (ended_thread)
        os_wait_until_thread_is_gone(ended_thread);
    ended_thread = 0;
    decay_unlock();
}

void vmmem_decay_resume(void) {
    decay_lock();
    if (pauses)
        pauses--;
    start_if_needed();
    decay_unlock();
}

void decay_reset_in_child(void) {
    list_for_each(decay, &watched, struct decay, in_watched) {
        unwatch(decay);
    }
    pauses = 0;
    running = false;
    approached = NULL;
    create_condition(); /* One of the parent's threads may have been leaving a wait on it. */
}
