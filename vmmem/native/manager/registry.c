#include "manager/registry.h"

#include "manager/python_fork.h"
#include "pool/cache_table.h"

pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static struct link allocators = {&allocators, &allocators};
static atomic_bool any_layer_acts_at_exit;

#define for_each_allocator(allocator)                                                              \
    list_for_each(allocator, &allocators, vmmem_allocator, in_registry)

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

vmmem_allocator *registry_find_owner(const void *ptr, bool at_start) {
    vmmem_allocator *owner = NULL;
    pthread_mutex_lock(&registry_lock);
    for_each_allocator(allocator) {
        struct found_block block;
        if (allocator_find(allocator, ptr, &block) && !block.exempt &&
            (!at_start || block.base == ptr)) {
            owner = allocator;
            break;
        }
    }
    pthread_mutex_unlock(&registry_lock);
    return owner;
}

/* Steps through the list with a hold on each allocator rather than with the lock, so that the
 * caller may call backends. It includes allocators with no references, which a failure may have
 * left with memory. */
static vmmem_allocator *next_allocator(vmmem_allocator *previous) {
    vmmem_allocator *next = NULL;
    pthread_mutex_lock(&registry_lock);
    struct link *link = previous ? previous->in_registry.next : allocators.next;
    for (; link != &allocators && !next; link = link->next) {
        vmmem_allocator *candidate = container_of(link, vmmem_allocator, in_registry);
        if (allocator_try_hold(candidate))
            next = candidate;
    }
    pthread_mutex_unlock(&registry_lock);
    if (previous)
        allocator_drop_hold(previous);
    return next;
}

size_t registry_release(const vmmem_device *device) {
    size_t total = 0;
    for (vmmem_allocator *allocator = NULL; (allocator = next_allocator(allocator));) {
        size_t released = 0;
        if (!device || same_device(allocator->device, *device))
            allocator_release(allocator, NULL, 0, &released);
        total += released;
    }
    return total;
}
