/* libvmmem_run: what `vmmem run` does inside each process of a program. The command preloads it,
 * and gives it its settings in variables that begin with VMMEM_RUN_, which children inherit.
 *
 *   start.c      reads the settings, and prepares the pool, in a new process and after a fork
 *   devices.c    with --cuda, prepares the pool of each device that the program opens
 *   ending.c     notices that the process is ending, by exit, _exit or a signal
 *   report.c     the summary's line, and the lines of --stats
 *   output.c     writing to the files that the command started with
 *   trace.c      starts the journals of --trace, and has the command's Python save them
 *
 * A process may be ending in a signal handler. So the code that runs then calls neither
 * malloc nor stdio's streams, and takes no lock that it could wait on for ever. */
#pragma once

#include <limits.h>
#include <sys/types.h>

#include "support/base.h"
#include "vmmem.h"

#define EXPORT __attribute__((visibility("default")))

/* A file that the command had open, such as its standard error. A program that closes descriptor 2
 * gets that number for its next file, and a child's may be a pipe that its parent reads. So a
 * descriptor is used only while it leads to the same file. */
struct inherited_file {
    bool exists;
    int original;
    int copy; /* -1, except in the first process */
    dev_t device;
    ino_t inode;
};

/* Where an option such as --stats writes to. */
struct destination {
    const char *path;           /* NULL if the option was not given */
    struct inherited_file file; /* It exists if the path is a name such as /dev/stdout. */
};

/* What --trace keeps for one pool. Both are NULL if it is not recorded. */
struct trace {
    char *path;
    vmmem_journal *journal;
};

/* The manager's pool of a CUDA device. The list only grows, so it is read with no lock. */
struct device_pool {
    int id;
    vmmem_allocator *pool;
    struct trace trace;
    _Atomic(struct device_pool *) next;
};

extern struct run {
    vmmem_allocator *pool; /* NULL if the process is not under `vmmem run` */
    pid_t first_pid;       /* The command replaced itself with this process. */
    pid_t pid; /* A child of vfork shares this memory, and so finds its parent's here. */
    uint64_t allocs_before_fork, refusals_before_fork;
    struct inherited_file standard_error;
    const char *held_lines; /* the file for the lines of processes that lack that standard error */
    struct destination stats, trace;
    struct trace cpu_trace;
    size_t trace_bytes;
    size_t trace_suffix_bytes; /* the length of an ending such as .csv.gz */
    const char *earlier_devices;
    bool stacks;
    bool traces_have_own_files; /* A pipe has no names beside it, for children's and devices'. */
    _Atomic(struct device_pool *) devices;
    const char *python, *trace_saver; /* the interpreter, and the code for it to run */
    char **saver_environment;
} run;

static inline bool is_first_process(void) { return run.pid == run.first_pid; }

/* ---- start.c ---- */

void say_if_failed(vmmem_status status, const char *option);

/* ---- devices.c ---- */

/* A limit of 0 is none. */
void watch_devices(size_t limit_of_each);

/* ---- ending.c ---- */

void watch_for_exit(void);

/* Call this in a new process, and again in a forked child. */
void watch_for_signals(void);

/* ---- report.c ---- */

void start_writing_stats(void);

/* Returns false if the trace was lost. */
bool report_ending(const vmmem_stats *stats);

/* ---- output.c ---- */

/* A descriptor for the file, or -1 if the process has none. */
int descriptor_of(const struct inherited_file *file);

void keep_copy(struct inherited_file *file);
void close_copy(struct inherited_file *file);

void append_to(const struct destination *destination, const char *text);

/* Adds a line to the summary. */
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);

/* For the first process: prints the lines that the others could not. */
void print_held_lines(void);

/* ---- trace.c ---- */

/* `device_id` is that of a CUDA device, or -1 for the CPU. */
void start_trace(struct trace *trace, vmmem_allocator *pool, int device_id);

/* For a forked child, which has its parent's. */
void abandon_trace(struct trace *trace);

/* Returns false if there is a trace, and it was lost. */
bool save_trace(const struct trace *trace);
