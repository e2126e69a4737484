/* The list of all allocators, for what concerns them all: fork, exit, clearing, and finding the
 * owner of a pointer.
 *
 * Locks are taken in this order: registry_lock, then cache_table_lock, then an allocator's, then
 * decay_lock. */
#pragma once

#include "core/allocator.h"

/* It also guards replacing a default allocator; see devices.c. */
extern pthread_mutex_t registry_lock;

void registry_add(vmmem_allocator *allocator);
void registry_remove(vmmem_allocator *allocator);

/* The allocator with a live block that contains `ptr`, or NULL. That block keeps it alive. An
 * exempt block does not count: it stands for malloc's, and another allocator may have taken it from
 * there. */
vmmem_allocator *registry_find_owner(const void *ptr, bool at_start);

/* Whether `ptr` is in a live block of one of the device's allocators, and that one is asleep. */
bool registry_owner_sleeps(vmmem_device device, const void *ptr);

/* Releases the idle memory of one device's allocators, or of all if it is NULL. */
size_t registry_release(const vmmem_device *device);

/* With registry_lock, takes an allocator's lock too. If that could mean waiting for a device, it
 * instead lets go of registry_lock for a moment and returns false; the allocator may then be gone.
 */
bool registry_lock_allocator(vmmem_allocator *allocator);
