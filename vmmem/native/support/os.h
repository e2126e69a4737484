/* Everything that vmmem asks of the operating system, beyond POSIX threads and malloc.
 * A port replaces the os_*.c files and cgroup.c. */
#pragma once

#include "support/base.h"

enum os_result {
    OS_DONE,
    OS_DONE_IN_PLACE, /* discarded, but the mappings were left as they were */
    OS_REFUSED,       /* nothing changed */
    OS_UNSUPPORTED,   /* nothing changed, and it is no use asking again */
    OS_LOST,          /* the addresses may now be someone else's; never touch them again */
};

/* mmap, in a way that a heap profiler does not see. Memray would count each range of addresses as
 * memory in use, though nearly all of it is empty. */
void *os_map_unseen(void *address, size_t size, int protection, int flags, int descriptor);

/* Addresses with no memory behind them, or 0. */
uintptr_t os_alloc_addresses(size_t size, size_t alignment);
void os_free_addresses(uintptr_t address, size_t size);

/* Puts memory behind such addresses. They read as zero. */
bool os_commit(uintptr_t address, size_t size);

/* Gives the memory back and keeps the addresses. OS_DONE also merges their mappings into one. */
enum os_result os_discard(uintptr_t address, size_t size);

/* Moves memory, without copying, to addresses that have none. The source stays mapped but loses its
 * contents. After a failure it keeps them, OS_LOST concerns the destination, and `*why` is static
 * text for people. */
enum os_result os_move(uintptr_t from, uintptr_t to, size_t size, const char **why);

/* Chooses whether a forked child shares this memory or finds it empty. */
bool os_share_with_children(uintptr_t address, size_t size, bool share);

/* The size of a system page: the unit in which the system gives memory, when it is first written.
 */
size_t os_page_size(void);

/* Stores 1 for each system page that is in memory, and 0 for the others. A 0 does not prove that
 * the page reads as zero, because it may be in swap. A page that was only read gives 1. */
bool os_find_resident(uintptr_t address, size_t size, unsigned char *resident);

/* Gives back the memory of some system pages. They stay usable, and read as zero. */
bool os_drop(uintptr_t address, size_t size);

#define OS_HUGE_PAGE (2 * MIB)

enum os_huge_pages { OS_HUGE_NEVER, OS_HUGE_IF_ADVISED, OS_HUGE_ALWAYS };

/* When the system gives a process huge pages of that size. */
enum os_huge_pages os_huge_pages(void);

/* Chooses the kind of page that a first write will bring. New addresses get system pages. */
void os_advise_huge_pages(uintptr_t address, size_t size, bool huge);

/* Turns the huge page around an address, if there is one, into system pages. */
void os_split_huge_page(uintptr_t address);

/* Zeroed memory for a sparse table: only the parts that are written cost anything. */
void *os_table_create(size_t size);
void os_table_destroy(void *table, size_t size);

/* Gives back, if it can, the memory behind a part of a table that holds only zeros, or nothing of
 * use. */
void os_table_trim(void *part, size_t size);

/* The machine's memory, or the control group's limit if that is lower. */
size_t os_memory_size(void);

/* How close the machine, or any control group above the process, is to being full. Each has a
 * margin: a twentieth of its size, but at least 16 MiB and at most 1 GiB. */
struct os_headroom {
    size_t spare;     /* the bytes that can be taken before any of them is down to its margin */
    bool nearly_full; /* One of them has less than twice its margin left. */
};

/* Reads several files, which takes about 100 microseconds. */
struct os_headroom os_headroom(void);

/* What remains under the limit on address space; SIZE_MAX if there is none. */
size_t os_addresses_left(void);

size_t os_max_mappings(void);

/* Runs a full memory barrier on every thread of the process. */
bool os_has_global_barrier(void);
void os_global_barrier(void);

/* The time on CLOCK_MONOTONIC. */
double os_seconds(void);

/* For a loop that waits for another thread. It is not a point at which a thread is cancelled. */
void os_sleep_briefly(void);

/* Whether main has ended with pthread_exit, and the caller is the only thread that is left. */
bool os_is_last_thread(void);

/* Starts a detached thread on which every signal is blocked. */
bool os_start_thread(void *(*run)(void *));

/* Returns the thread's id. */
long os_name_this_thread(const char *name);

void os_name_of_this_thread(char name[static 16]);

/* Whether the caller is the thread with which the process began. */
bool os_is_main_thread(void);

/* For a thread that is ending: waits until the system no longer lists it. */
void os_wait_until_thread_is_gone(long id);
