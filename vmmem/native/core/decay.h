/* Decay: one thread that gives idle memory back for all allocators, because an idle program makes
 * no calls in which that could be done. It runs only while some allocator is *watched*, which is
 * from when that has idle memory worth returning until it has none, or while it has an observer. */
#pragma once

#include "support/list.h"
#include "vmmem.h"

/* An allocator's decay is this many ticks long, so memory goes back at most one tick late. */
enum { DECAY_TICKS = 8 };

/* Less idle memory than this does not start the thread. */
#define DECAY_WORTH (4 * MIB)

/* From vmmem_allocator_observe. */
struct observer {
    bool (*call)(void *context); /* or NULL */
    void *context;
    double seconds;
    double due_at; /* 0 until the pool is used */
};

/* A member of each allocator, under that one's lock. */
struct decay {
    double seconds; /* or VMMEM_NO_DECAY */
    int64_t bytes_until_watched;
    bool observer_waits; /* for the pool's next use */
    bool has_work;       /* whether it is watched for its idle memory */
    struct observer observer;
    unsigned quiet_ticks; /* in a row, with less than DECAY_WORTH to give back */
    double last_tick_at;
    double look_served; /* the thread's own; see should_release_at_once */

    /* Changing these takes decay_lock as well. */
    struct link in_watched; /* linked to itself while it is not watched */
    double visit_at;
};

/* It is taken after any allocator's lock. */
void decay_lock(void);
void decay_unlock(void);

void decay_init(vmmem_allocator *allocator);

/* With the allocator's lock. Watches it, if it decays, and starts the thread if need be. */
void decay_watch(vmmem_allocator *allocator);

/* The same, for its observer. */
void decay_start_observing(vmmem_allocator *allocator);

/* Before an allocator is deleted. */
void decay_forget(vmmem_allocator *allocator);

/* With decay_lock, in a forked child. It starts with no thread, no pause and nothing watched. */
void decay_reset_in_child(void);
