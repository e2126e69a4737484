/* A file that grows, and is written through one shared mapping. What has been stored there is the
 * system's to write out, so it outlasts a process that is killed.
 *
 * These calls allocate nothing, and are not points at which a thread is cancelled. They return 0 or
 * an errno, and leave errno itself as it was. */
#pragma once

#include <sys/types.h>

#include "support/base.h"

struct mapped_file {
    char *data; /* NULL until it has grown, and it moves when it grows again */
    size_t size;
    const char *path; /* borrowed; NULL if the file has no name */
    /* A program may close any descriptor, and get its number for a file of its own. So the
     * descriptor is used only while it leads to this file. */
    int descriptor;
    dev_t device;
    ino_t inode;
};

/* With no path, it makes a temporary file that goes with the process. A file that is already at the
 * path is replaced only if it is empty or begins with `signature`. */
int mapped_file_create(struct mapped_file *file, const char *path, const char *signature);

/* Adds zeros, for which there is then room on the disk. */
int mapped_file_grow(struct mapped_file *file, size_t nbytes);

/* Takes its pages out of the process's RSS. They keep their contents. */
void mapped_file_shed(const struct mapped_file *file);

/* A descriptor for the caller to close. This may be called in a signal handler. */
int mapped_file_copy_descriptor(const struct mapped_file *file, int *copy);

void mapped_file_close(struct mapped_file *file);

/* Writes a small file, unless the name is taken. */
int os_write_new_file(const char *path, const char *text);
