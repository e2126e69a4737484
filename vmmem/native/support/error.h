/* The per-thread record of the latest failure. */
#pragma once

#include "vmmem.h"

/* A message may end with a summary, and stacks add lines to that. */
enum { LONGEST_SUMMARY = 2 * VMMEM_SUMMARY_BYTES };

/* Records a failure and returns `status`. */
__attribute__((cold, format(printf, 2, 3))) vmmem_status fail(vmmem_status status,
                                                              const char *format, ...);

__attribute__((cold)) vmmem_status fail_bookkeeping(void);
__attribute__((cold)) vmmem_status fail_not_in_a_block(const void *ptr);

/* For the checkers: leaves the calling function with VMMEM_CORRUPT unless the condition holds. */
#define VERIFY(condition)                                                                          \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return fail(VMMEM_CORRUPT, "broken invariant in %s: %s", __func__, #condition);        \
    } while (0)

/* Leaves the calling function with the status of a call that failed. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        vmmem_status try_status = (call);                                                          \
        if (try_status != VMMEM_OK)                                                                \
            return try_status;                                                                     \
    } while (0)
