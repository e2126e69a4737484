/* ASSERT states a contract between parts of vmmem, so a failure is always a bug in vmmem. Bad input
 * from a user gets an error status instead. Assertions are compiled in when VMMEM_ASSERTIONS is
 * defined, as it is in test and sanitizer builds. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#ifdef VMMEM_ASSERTIONS
#define ASSERTIONS_ENABLED 1
#else
#define ASSERTIONS_ENABLED 0
#endif

__attribute__((cold, noreturn)) static inline void
assertion_failed(const char *file, int line, const char *function, const char *condition) {
    fprintf(stderr, "vmmem: %s:%d: %s: assertion failed: %s\n", file, line, function, condition);
    abort();
}

/* A release never evaluates the condition, but still compiles it, so that it cannot go stale. */
#define ASSERT(condition)                                                                          \
    (ASSERTIONS_ENABLED && !(condition)                                                            \
         ? assertion_failed(__FILE__, __LINE__, __func__, #condition)                              \
         : (void)0)
