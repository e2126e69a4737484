#include "manager/registry.h"

#include <unistd.h>

#include "manager/python_fork.h"
#include "pool/cache_table.h"

enum { BRIEF_WAIT_NANOSECONDS = 100000, FORK_WAIT_NANOSECONDS = 500000000 };

pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static struct link allocators = {&allocators, &allocators};
static atomic_bool any_layer_acts_at_exit;

#define for_each_allocator(allocator)                                                              \
    list_for_each(allocator, &allocators, vmmem_allocator, in_registry)

/* A pool maps and unmaps pages under its lock. On a device that may wait for a stream, and so for a
 * host function that needs Python's GIL. Callers that work on the CPU's memory may hold the GIL, so
 * they must wait neither for such a lock, nor for a thread that does. */
static bool lock_may_wait_for_device(const vmmem_allocator *allocator) {
    return allocator->tracks_streams && allocator->type == VMMEM_POOLED &&
           allocator->backend->paging;
}

bool registry_lock_allocator(vmmem_allocator *allocator) {
    if (!lock_may_wait_for_device(allocator)) {
        allocator_lock(allocator);
        return true;
    }
    if (allocator_lock_within(allocator, BRIEF_WAIT_NANOSECONDS))
        return true;
    pthread_mutex_unlock(&registry_lock);
    usleep(BRIEF_WAIT_NANOSECONDS / 1000);
    pthread_mutex_lock(&registry_lock);
    return false;
}

/* ---- Fork and exit ---- */

static void tell_layers_of_fork(vmmem_allocator *allocator, enum fork_phase phase) {
    for_each_layer_with(layer, allocator, at_fork) {
        layer->ops->at_fork(layer, phase);
    }
}

/* Whether a signal handler is forking while its thread holds a lock of ours. Taking the locks would
 * then never end. Nor is it needed in a program with one thread, whose child goes on with the
 * interrupted call. glibc's malloc allows such a fork too. */
static THREAD_LOCAL bool forks_under_lock;

/* Holding every lock across the fork means that the child finds no change half made. */
static void before_fork(void) {
    if ((forks_under_lock = locks_held))
        return;
    vmmem_decay_pause();
    pthread_mutex_lock(&registry_lock);
    pthread_mutex_lock(&cache_table_lock);
    for_each_allocator(allocator) {
        /* Python forks with the GIL held. If a device's pool stays busy, its holder is in a driver
         * call, with the pool's lists in order. The child can do no more than drop its blocks. */
        allocator->missed_fork = lock_may_wait_for_device(allocator) &&
                                 !allocator_lock_within(allocator, FORK_WAIT_NANOSECONDS);
        if (allocator->missed_fork)
            continue;
        if (!lock_may_wait_for_device(allocator))
            allocator_lock(allocator);
        tell_layers_of_fork(allocator, FORK_PREPARE);
    }
    decay_lock();
}

static void after_fork(enum fork_phase phase) {
    if (forks_under_lock)
        return;
    if (phase == FORK_CHILD)
        decay_reset_in_child();
    decay_unlock();
    for_each_allocator(allocator) {
        if (allocator->missed_fork && phase == FORK_CHILD)
            allocator_reset_lock(allocator);
        if (allocator->missed_fork)
            continue;
        tell_layers_of_fork(allocator, phase);
        if (phase == FORK_CHILD)
            allocator->bytes_being_taken = 0; /* those calls' threads do not exist here */
        allocator_unlock(allocator);
    }
    pthread_mutex_unlock(&cache_table_lock);
    pthread_mutex_unlock(&registry_lock);
    if (phase == FORK_PARENT && !python_resumes_decay())
        vmmem_decay_resume();
}

static void after_fork_in_parent(void) { after_fork(FORK_PARENT); }

static void after_fork_in_child(void) { after_fork(FORK_CHILD); }

/* It has the first priority that is not reserved, so that it runs before exempt.c's. */
__attribute__((constructor(101))) static void watch_forks(void) {
    /* Our handlers need malloc, so a replacement of it must have registered its own first. */
    void *volatile first_block = malloc(1);
    free(first_block);
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

/* A thread that is still running may hold an allocator's lock for long, so only the allocators that
 * have something to do are locked. */
__attribute__((destructor)) static void at_exit(void) {
    if (!any_layer_acts_at_exit)
        return;
    pthread_mutex_lock(&registry_lock);
    for_each_allocator(allocator) {
        for_each_layer_with(layer, allocator, at_exit) {
            allocator_lock(allocator);
            layer->ops->at_exit(layer);
            allocator_unlock(allocator);
        }
    }
    pthread_mutex_unlock(&registry_lock);
}

/* ---- The list ---- */

void registry_add(vmmem_allocator *allocator) {
    if (layer_with(allocator->outermost, at_exit))
        any_layer_acts_at_exit = true;
    pthread_mutex_lock(&registry_lock);
    list_append(&allocators, &allocator->in_registry);
    pthread_mutex_unlock(&registry_lock);
}

void registry_remove(vmmem_allocator *allocator) {
    pthread_mutex_lock(&registry_lock);
    list_remove(&allocator->in_registry);
    pthread_mutex_unlock(&registry_lock);
}

struct search {
    const void *ptr;
    bool at_start;
    const vmmem_device *asleep_on; /* if given, only this device's sleeping allocators are asked */
};

static bool is_worth_asking(const vmmem_allocator *allocator, const struct search *search) {
    if (search->asleep_on)
        return allocator->asleep && same_device(allocator->device, *search->asleep_on);
    /* The start of such a pool's block is in process_map, where the caller has looked. */
    return !(search->at_start && lock_may_wait_for_device(allocator));
}

/* Returns false if the search must start again. */
static bool search_for_owner(const struct search *search, vmmem_allocator **owner) {
    for_each_allocator(allocator) {
        struct found_block block;
        if (!is_worth_asking(allocator, search))
            continue;
        if (!registry_lock_allocator(allocator))
            return false;
        bool found = allocator_find_locked(allocator, search->ptr, &block);
        allocator_unlock(allocator);
        if (found && !block.exempt && (!search->at_start || block.base == search->ptr)) {
            *owner = allocator;
            break;
        }
    }
    return true;
}

static vmmem_allocator *find_owner(struct search search) {
    vmmem_allocator *owner = NULL;
    pthread_mutex_lock(&registry_lock);
    while (!search_for_owner(&search, &owner))
        continue;
    pthread_mutex_unlock(&registry_lock);
    return owner;
}

vmmem_allocator *registry_find_owner(const void *ptr, bool at_start) {
    return find_owner((struct search){.ptr = ptr, .at_start = at_start});
}

bool registry_owner_sleeps(vmmem_device device, const void *ptr) {
    return sleeping_allocators && find_owner((struct search){.ptr = ptr, .asleep_on = &device});
}

/* Steps through the list with a hold on each allocator rather than with the lock, so that the
 * caller may call backends. It includes allocators with no references, which a failure may have
 * left with memory. */
static vmmem_allocator *next_allocator(vmmem_allocator *previous, const vmmem_device *device) {
    vmmem_allocator *next = NULL;
    struct link *start = previous ? &previous->in_registry : &allocators;
    pthread_mutex_lock(&registry_lock);
    for (struct link *link = start->next; link != &allocators && !next; link = link->next) {
        vmmem_allocator *candidate = container_of(link, vmmem_allocator, in_registry);
        if (device && !same_device(candidate->device, *device))
            continue;
        if (!registry_lock_allocator(candidate)) {
            link = start;
            continue;
        }
        next = allocator_hold_locked(candidate) ? candidate : NULL;
        allocator_unlock(candidate);
    }
    pthread_mutex_unlock(&registry_lock);
    if (previous)
        allocator_drop_hold(previous);
    return next;
}

size_t registry_release(const vmmem_device *device) {
    size_t total = 0;
    for (vmmem_allocator *allocator = NULL; (allocator = next_allocator(allocator, device));) {
        size_t released = 0;
        allocator_release(allocator, NULL, 0, &released);
        total += released;
    }
    return total;
}
