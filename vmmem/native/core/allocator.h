/* The public handle: a stack of layers, and the lock, limits and lifetime that they share. */
#pragma once

#include <pthread.h>

#include "core/counters.h"
#include "core/decay.h"
#include "core/layer.h"
#include "ranges/address_map.h"

/* Small enough that a size plus an alignment cannot overflow, and fits the heap's largest bin. */
#define LARGEST_REQUEST ((size_t)1 << (ADDRESS_BITS - 2))

struct vmmem_allocator {
    /* Where calls enter the stack: the outermost layer that is not bypassed. Set under the lock. */
    _Atomic(struct layer *) top;
    struct layer *innermost, *outermost;
    struct backend *backend;
    vmmem_device device;
    vmmem_allocator_type type;
    size_t capacity;     /* the largest request that could ever succeed */
    bool tracks_streams; /* whether the stack has the stream layer */
    /* Called without the lock, once the allocator has no references, holds or blocks. */
    void (*dispose)(vmmem_allocator *);
    struct link in_registry;
    bool missed_fork; /* Its lock could not be had for the fork under way; see registry.c. */
    _Atomic uint64_t refusals;
    atomic_bool asleep; /* set under the lock */

    /* The lock guards all that follows it, and the state of every layer. */
    _Alignas(64) pthread_mutex_t lock;
    atomic_uintptr_t lock_owner; /* kept only for assertions */
    size_t references;
    size_t holds;
    struct deferred_call *deferred;
    size_t bytes_being_taken; /* asked of the backend but not yet returned; counts to the limit */
    size_t limit, cache_limit;
    bool auto_limit;
    /* Exempt blocks share pages with the others, so pages cannot be charged to one kind. Once there
     * has been an exempt block, the limit bounds the other blocks' bytes instead. */
    bool limits_block_bytes;
    size_t exempt_bytes;      /* with their padding */
    size_t exempt_live_bytes; /* as requested */
    struct decay decay;
    vmmem_out_of_memory_callback callback;
    void *callback_context;
    bool permanent; /* set by vmmem_allocator_keep_handle */
    bool disposed;
};

/* Whether only the host touches the blocks, so that nothing is using one after it is freed. */
static inline bool allocator_is_host_only(const vmmem_allocator *allocator) {
    return allocator->backend->properties.host_only && !allocator->tracks_streams;
}

static inline bool allocator_pools_pageable_memory(const vmmem_allocator *allocator) {
    return allocator->type == VMMEM_POOLED && allocator->backend->properties.has_system_pages;
}

/* ---- The lock ---- */

/* How many allocators' locks this thread holds or waits for. Code that may have interrupted one of
 * vmmem's calls, as malloc and signal handlers may, must take no lock unless this is 0. */
extern THREAD_LOCAL volatile unsigned locks_held;

static inline bool allocator_is_locked_here(vmmem_allocator *allocator) {
    return load_relaxed(&allocator->lock_owner) == (uintptr_t)pthread_self();
}

#define ASSERT_LOCKED(allocator) ASSERT(allocator_is_locked_here(allocator))
#define ASSERT_UNLOCKED(allocator) ASSERT(!allocator_is_locked_here(allocator))

static inline void allocator_lock(vmmem_allocator *allocator) {
    ASSERT_UNLOCKED(allocator);
    locks_held++;
    pthread_mutex_lock(&allocator->lock);
    if (ASSERTIONS_ENABLED)
        store_relaxed(&allocator->lock_owner, (uintptr_t)pthread_self());
}

bool allocator_lock_within(vmmem_allocator *allocator, long nanoseconds);

/* For a forked child, if a thread that it lacks was holding the lock. */
void allocator_reset_lock(vmmem_allocator *allocator);

/* Gives up at once if the thread holds any allocator's lock, and otherwise after a second. */
bool allocator_try_lock(vmmem_allocator *allocator);

static inline void allocator_unlock_mutex(vmmem_allocator *allocator) {
    pthread_mutex_unlock(&allocator->lock);
    locks_held--;
}

void allocator_unlock_and_run_deferred(vmmem_allocator *allocator);

static inline void allocator_unlock(vmmem_allocator *allocator) {
    ASSERT_LOCKED(allocator);
    if (ASSERTIONS_ENABLED)
        store_relaxed(&allocator->lock_owner, 0);
    if (unlikely(allocator->deferred))
        allocator_unlock_and_run_deferred(allocator);
    else
        allocator_unlock_mutex(allocator);
}

/* Has `run` called by the next allocator_unlock, after it has released the lock. */
static inline void allocator_defer(vmmem_allocator *allocator, struct deferred_call *call,
                                   void (*run)(struct backend *, struct deferred_call *)) {
    ASSERT_LOCKED(allocator);
    *call = (struct deferred_call){allocator->deferred, run};
    allocator->deferred = call;
}

/* ---- Lifetime ----
 *
 * Three things keep an allocator alive: references, which users own; live blocks; and holds. A hold
 * lasts for one call that must go on using the allocator after it may have lost the other two.
 * Unlike a reference, it does not let the allocator keep idle memory. */

/* An allocator with no layers and one reference, or NULL. It borrows the backend. */
vmmem_allocator *allocator_new(struct backend *backend, vmmem_allocator_type type);
void allocator_delete(vmmem_allocator *allocator);

/* Puts a new layer around the others, before anyone uses the allocator. */
bool allocator_push_layer(vmmem_allocator *allocator, const struct layer_ops *ops);

/* Fails if the allocator is being disposed of. */
static inline bool allocator_hold_locked(vmmem_allocator *allocator) {
    ASSERT_LOCKED(allocator);
    allocator->holds += !allocator->disposed;
    return !allocator->disposed;
}

/* These two take the lock themselves. Dropping a hold may dispose of the allocator. */
bool allocator_try_hold(vmmem_allocator *allocator);
void allocator_drop_hold(vmmem_allocator *allocator);

void allocator_unlock_and_dispose_if_unused(vmmem_allocator *allocator);

/* Unlocks after a step that may have ended the allocator's last use. */
static inline void allocator_unlock_or_dispose(vmmem_allocator *allocator) {
    if (likely(allocator->references))
        allocator_unlock(allocator);
    else
        allocator_unlock_and_dispose_if_unused(allocator);
}

/* How many allocators sleep. While none does, a copy need not look up who owns its memory. */
extern atomic_size_t sleeping_allocators;

/* With the lock. Returns whether it slept before. */
bool allocator_set_asleep(vmmem_allocator *allocator, bool asleep);

/* The idle bytes that may be kept. With no references, nobody could release them later. */
static inline size_t idle_allowance(const vmmem_allocator *allocator) {
    return allocator->references && !load_relaxed(&allocator->asleep) ? allocator->cache_limit : 0;
}

/* With the lock. A layer calls this for each free, once there may be DECAY_WORTH of idle memory. */
static inline void allocator_note_freed(vmmem_allocator *allocator, size_t nbytes) {
    if (unlikely((allocator->decay.bytes_until_watched -= (int64_t)nbytes) < 0))
        decay_watch(allocator);
}

/* With the lock. A pool calls this when it takes memory into use. */
static inline void allocator_note_use(vmmem_allocator *allocator) {
    if (unlikely(allocator->decay.observer_waits))
        decay_start_observing(allocator);
}

/* ---- Calls into the stack ---- */

static inline struct layer *allocator_top(const vmmem_allocator *allocator) {
    return load_acquire(&allocator->top);
}

/* Steps outwards through the layers that have an operation. */
#define for_each_layer_with(layer, allocator, operation)                                           \
    for (struct layer *layer = (allocator)->innermost; layer; layer = layer->outer)                \
        if (layer->ops->operation)

/* The stack's layer of one kind, or NULL. */
struct layer *allocator_find_layer(const vmmem_allocator *allocator, const struct layer_ops *ops);

/* With the lock. Lets calls skip a layer that has nothing to do for now, so that it costs nothing.
 * This is a hint: calls may still reach the layer, and it must then pass them on. */
void layer_set_bypassed(struct layer *layer, bool bypassed);

/* With the lock. */
void allocator_read_stats(vmmem_allocator *allocator, vmmem_stats *stats);

/* With the lock. Runs the operation `shrink`, and returns the bytes given back. */
size_t allocator_shrink(vmmem_allocator *allocator, size_t reserved);

/* Finds the live block that contains `ptr`. */
bool allocator_find_locked(vmmem_allocator *allocator, const void *ptr, struct found_block *block);

/* This and the rest take the lock themselves. */
bool allocator_find(vmmem_allocator *allocator, const void *ptr, struct found_block *block);

vmmem_status allocator_collect(vmmem_allocator *allocator, enum collection collection);

/* Collects the freed blocks of one stream, or of all if it is NULL, and then gives idle memory back
 * until at most `reserved` bytes remain. It stores the bytes given back, even after a failure. */
vmmem_status allocator_release(vmmem_allocator *allocator, void *stream, size_t reserved,
                               size_t *released);
