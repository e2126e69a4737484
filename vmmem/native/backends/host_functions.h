/* A host function is a callback that the CUDA driver runs in a stream's order. CuPy drops arrays in
 * them. A host function must make no CUDA call. Nor may it wait for an allocator's lock, because
 * the holder may be in a driver call that waits for that very stream. So what vmmem would have done
 * there is postponed, until some other thread next calls it. */
#pragma once

#include "support/base.h"

/* Call this once the driver is loaded, with the address of any of its functions. */
void host_functions_come_from(const void *driver_function);

/* Returns whether it postponed the call. If not, the caller goes on as usual. */
bool postpone_if_in_host_function(void (*run)(void *, void *), void *first, void *second);

extern _Atomic(struct postponed_call *) postponed_calls;
void run_each_postponed_call(void);

/* With no lock held, and never on vmmem's own thread, because the calls may run a user's code. */
static inline void run_postponed_calls(void) {
    if (unlikely(load_relaxed(&postponed_calls)))
        run_each_postponed_call();
}
