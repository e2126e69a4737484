/* libvmmem_hooks: the functions that the host libraries call for each allocation of CPU memory,
 * from any thread. The library is private to vmmem.integrations, which holds a lock while it
 * installs or switches a hook that serves the whole process. */
#pragma once

#include "vmmem.h"

#ifdef __cplusplus
#define EXPORT extern "C" __attribute__((visibility("default")))
#else
#define EXPORT __attribute__((visibility("default")))
#endif

/* The alignment that every host library expects of a block. */
enum { HOST_ALIGNMENT = 64 };
