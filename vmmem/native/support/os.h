/* Everything that vmmem asks of the operating system, beyond POSIX threads and malloc.
 * A port replaces os_linux.c and cgroup.c. */
#pragma once

#include "support/base.h"

enum os_result {
    OS_DONE,
    OS_DONE_IN_PLACE, /* discarded, but the mappings were left as they were */
    OS_REFUSED,       /* nothing changed */
    OS_UNSUPPORTED,   /* nothing changed, and it is no use asking again */
    OS_LOST,          /* the addresses may now be someone else's; never touch them again */
};

/* Addresses with no memory behind them, or 0. */
uintptr_t os_alloc_addresses(size_t size, size_t alignment);
void os_free_addresses(uintptr_t address, size_t size);

/* Puts memory behind such addresses. They read as zero. */
bool os_commit(uintptr_t address, size_t size);

/* Gives the memory back and keeps the addresses. OS_DONE also merges their mappings into one. */
enum os_result os_discard(uintptr_t address, size_t size);

/* Moves memory, without copying, to addresses that have none. The source stays mapped but loses its
 * contents, as it may after a failure too. OS_LOST concerns the destination. After a failure,
 * `*why` is static text for people. */
enum os_result os_move(uintptr_t from, uintptr_t to, size_t size, const char **why);

/* Chooses whether a forked child shares this memory or finds it empty. */
bool os_share_with_children(uintptr_t address, size_t size, bool share);

/* Zeroed memory for a sparse table: only the parts that are written cost anything. */
void *os_table_create(size_t size);
void os_table_destroy(void *table, size_t size);

/* Gives back, if it can, the memory behind a part of a table that holds only zeros. */
void os_table_trim(void *part, size_t size);

/* The machine's memory, or the control group's limit if that is lower. */
size_t os_memory_size(void);

/* What remains under the limit on address space; SIZE_MAX if there is none. */
size_t os_addresses_left(void);

size_t os_max_mappings(void);

/* Runs a full memory barrier on every thread of the process. */
bool os_has_global_barrier(void);
void os_global_barrier(void);
