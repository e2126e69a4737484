/* Memory that processes share through a file descriptor. Each function that returns an int returns
 * 0, or else an errno value. */
#pragma once

#include "support/base.h"

/* A file with no name and `size` bytes of zeros. Its memory is taken at once, and its size can
 * never change. ENOMEM also means that it would leave the container or the machine nearly full. */
int os_create_memory_file(size_t size, int *descriptor);

/* Fails with EINVAL unless the file is such a one, and of that size. */
int os_map_memory_file(int descriptor, size_t size, void **data);

/* The copy is closed by exec. It is never 0, 1 or 2, to which a program may print even after they
 * have been closed. */
int os_copy_descriptor(int descriptor, int *copy);

void os_close_descriptor(int descriptor);
