/* The process-wide table of allocators by device. Entries are only ever added, and their fields
 * change by single atomic operations, so reading it takes no lock. */
#pragma once

#include "core/allocator.h"

/* Each allocator field that is set holds a reference. */
struct device_entry {
    vmmem_device device;
    _Atomic(vmmem_allocator *) allocators[VMMEM_POOLED + 1]; /* by type, the default first */
    _Atomic(struct device_entry *) next;
};

/* The head of the table. */
extern struct device_entry cpu_entry;

/* The device's default allocator, if that is one of the two that the manager made. Those live as
 * long as the process, so the caller needs no reference. Otherwise NULL. */
vmmem_allocator *manager_builtin_default(vmmem_device device);

/* A new reference to the device's default allocator, or NULL if it has none yet. */
vmmem_allocator *manager_ref_default(vmmem_device device);
