/* What the stand-ins share. README.md says what they are for. */
#pragma once

#include <stdio.h>

/* Says that a function, or one use of it, has no stand-in. Returns `failure`. */
static inline int refuse(const char *what, int failure) {
    fprintf(stderr, "CUDA stand-ins: %s is not simulated\n", what);
    return failure;
}

/* Defines a function that always fails. It is weak, so that a definition with a body wins. */
#define WITHOUT_BODY(name, failure)                                                                \
    __attribute__((weak)) int name(void) { return refuse(#name, failure); }

/* Queues a kernel that does nothing, on a stream of the current device. Returns a cudaError_t. */
int standInLaunch(void *stream);
