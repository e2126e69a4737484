#include "backends/host_functions.h"

#include <dlfcn.h>
#ifdef __GLIBC__ /* NVIDIA's driver needs glibc too. */
#include <execinfo.h>
#endif

#include "support/code_range.h"

/* A host function that runs Python is some tens of frames deep when it drops an array. */
enum { FRAMES_SEARCHED = 256 };

struct postponed_call {
    struct postponed_call *next;
    void (*run)(void *, void *);
    void *first, *second;
};

_Atomic(struct postponed_call *) postponed_calls;

static struct code_range driver_code;
static atomic_bool driver_is_known;

/* The driver runs host functions on threads of its own, so a thread that was once found outside the
 * driver never needs to be searched again. */
static THREAD_LOCAL bool is_programs_thread;

void host_functions_come_from(const void *driver_function) {
    Dl_info library;
    if (driver_is_known || !dladdr(driver_function, &library))
        return;
    driver_code = code_range_at((uintptr_t)library.dli_fbase);
    driver_is_known = true;
}

/* The only call that could tell is a CUDA call, so this looks for the driver among our callers. */
static NOINLINE bool was_called_by_the_driver(void) {
#ifdef __GLIBC__
    void *frames[FRAMES_SEARCHED];
    for (int count = backtrace(frames, FRAMES_SEARCHED); count--;)
        if (code_range_has(driver_code, frames[count]))
            return true;
#endif
    is_programs_thread = true;
    return false;
}

static bool in_host_function(void) {
    return !is_programs_thread && load_acquire(&driver_is_known) && was_called_by_the_driver();
}

bool postpone_if_in_host_function(void (*run)(void *, void *), void *first, void *second) {
    struct postponed_call *call = in_host_function() ? malloc(sizeof *call) : NULL;
    if (likely(!call))
        return false;
    *call = (struct postponed_call){postponed_calls, run, first, second};
    while (!atomic_compare_exchange_weak(&postponed_calls, &call->next, call))
        continue;
    return true;
}

void run_each_postponed_call(void) {
    if (in_host_function())
        return;
    struct postponed_call *newest = atomic_exchange(&postponed_calls, NULL), *oldest = NULL, *next;
    for (; newest; oldest = newest, newest = next) {
        next = newest->next;
        newest->next = oldest;
    }
    for (; oldest; oldest = next) {
        next = oldest->next;
        oldest->run(oldest->first, oldest->second);
        free(oldest);
    }
}
