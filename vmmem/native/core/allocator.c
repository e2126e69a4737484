/* An allocator's life: creating it, references and holds, and disposing of it. */
#include "core/allocator.h"

#include "backends/host_functions.h"

THREAD_LOCAL volatile unsigned locks_held;
atomic_size_t sleeping_allocators;

enum { SECOND = 1000000000 }; /* in nanoseconds */

bool allocator_lock_within(vmmem_allocator *allocator, long nanoseconds) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += (deadline.tv_nsec + nanoseconds) / SECOND;
    deadline.tv_nsec = (deadline.tv_nsec + nanoseconds) % SECOND;
    locks_held++;
    if (pthread_mutex_timedlock(&allocator->lock, &deadline) != 0) {
        locks_held--;
        return false;
    }
    if (ASSERTIONS_ENABLED)
        store_relaxed(&allocator->lock_owner, (uintptr_t)pthread_self());
    return true;
}

bool allocator_try_lock(vmmem_allocator *allocator) {
    return !locks_held && allocator_lock_within(allocator, SECOND);
}

void allocator_reset_lock(vmmem_allocator *allocator) {
    pthread_mutex_init(&allocator->lock, NULL);
    store_relaxed(&allocator->lock_owner, 0);
}

void allocator_unlock_and_run_deferred(vmmem_allocator *allocator) {
    struct deferred_call *call = allocator->deferred, *next;
    /* Once the lock is released, another thread may dispose of the allocator. */
    struct backend *backend = backend_ref(allocator->backend);
    allocator->deferred = NULL;
    allocator_unlock_mutex(allocator);
    for (; call; call = next) {
        next = call->next;
        call->run(backend, call);
    }
    backend_unref(backend);
}

vmmem_allocator *allocator_new(struct backend *backend, vmmem_allocator_type type) {
    vmmem_allocator *allocator = aligned_alloc(_Alignof(vmmem_allocator), sizeof *allocator);
    if (!allocator)
        return NULL;
    *allocator = (vmmem_allocator){
        .backend = backend,
        .device = backend->device,
        .type = type,
        .capacity = min_size(backend->capacity(backend), LARGEST_REQUEST),
        .references = 1,
        .limit = VMMEM_UNLIMITED,
        .cache_limit = VMMEM_UNLIMITED,
    };
    decay_init(allocator);
    pthread_mutex_init(&allocator->lock, NULL);
    return allocator;
}

bool allocator_set_asleep(vmmem_allocator *allocator, bool asleep) {
    bool was_asleep = atomic_exchange(&allocator->asleep, asleep);
    sleeping_allocators += (size_t)asleep - (size_t)was_asleep;
    return was_asleep;
}

void allocator_delete(vmmem_allocator *allocator) {
    ASSERT_UNLOCKED(allocator);
    ASSERT(!allocator->holds && !allocator->deferred);
    decay_forget(allocator);
    allocator_set_asleep(allocator, false);
    for (struct layer *layer = allocator->outermost, *inner; layer; layer = inner) {
        inner = layer->inner;
        if (layer->ops->destroy)
            layer->ops->destroy(layer);
        free(layer);
    }
    pthread_mutex_destroy(&allocator->lock);
    free(allocator);
}

void vmmem_allocator_ref(vmmem_allocator *allocator) {
    allocator_lock(allocator);
    if (allocator->references++ == 0)
        allocator_shrink(allocator, SIZE_MAX); /* lets the layers see the new idle allowance */
    allocator_unlock(allocator);
}

static void unref_late(void *allocator, void *unused) {
    (void)unused;
    vmmem_allocator_unref(allocator);
}

void vmmem_allocator_unref(vmmem_allocator *allocator) {
    if (!allocator ||
        (allocator->tracks_streams && postpone_if_in_host_function(unref_late, allocator, NULL)))
        return;
    allocator_lock(allocator);
    bool was_last = --allocator->references == 0;
    allocator->holds += was_last;
    allocator_unlock(allocator);
    if (was_last) {
        size_t released;
        allocator_release(allocator, NULL, 0, &released);
        allocator_drop_hold(allocator);
    }
}

bool allocator_try_hold(vmmem_allocator *allocator) {
    allocator_lock(allocator);
    bool held = allocator_hold_locked(allocator);
    allocator_unlock(allocator);
    return held;
}

void allocator_drop_hold(vmmem_allocator *allocator) {
    allocator_lock(allocator);
    ASSERT(allocator->holds > 0);
    allocator->holds--;
    allocator_unlock_or_dispose(allocator);
}

NOINLINE void allocator_unlock_and_dispose_if_unused(vmmem_allocator *allocator) {
    ASSERT_LOCKED(allocator);
    ASSERT(!allocator->references);
    /* Only the innermost layer counts the freed blocks that outer layers still keep. */
    struct layer *innermost = allocator->innermost;
    bool unused = !allocator->holds && innermost->stats.allocs == innermost->stats.frees;
    if (unused)
        allocator_shrink(allocator, 0);
    /* If the system refused to take something back, stay for vmmem_manager_clear to try again. */
    bool dispose = allocator->disposed =
        unused && !allocator->permanent && !layer_call_or(false, innermost, holds_addresses);
    allocator_unlock(allocator);
    if (dispose)
        allocator->dispose(allocator);
}

void vmmem_allocator_keep_handle(vmmem_allocator *allocator) {
    allocator_lock(allocator);
    allocator->permanent = true;
    allocator_unlock(allocator);
}
