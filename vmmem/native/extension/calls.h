/* Calls from Python into the C library, and callbacks from the library into Python.
 *
 * A callback, such as a Python backend's free(), can raise. The library cannot carry an exception,
 * and many of its functions have no status to return: vmmem_allocator_compact, for example, calls
 * the backend and returns only a byte count. So the exception travels beside the library. Each
 * call from Python puts a `library_call` on its stack, a callback leaves its exception there, and
 * the call raises it once the library has returned. No exception outlives the call that caused it.
 *
 * Sometimes no Python call is waiting: an array's last reference was dropped, or a host library
 * called its hook. An ordinary exception then goes to sys.unraisablehook. KeyboardInterrupt and
 * SystemExit must still stop the program, so the main thread raises them as soon as it can. */
#pragma once

#include <Python.h>

#include "support/assert.h"
#include "support/base.h"
#include "vmmem.h"

struct library_call {
    struct library_call *outer;
    PyThreadState *thread;  /* set while the GIL is released */
    PyObject *exception;    /* from a callback; it is raised whatever the call's status */
    PyObject *memory_error; /* the latest from a backend's alloc; the cause, if the call fails */
    bool interrupted;       /* `exception` is Ctrl-C or the like, so the call should not wait */
};

/* The call that receives the exceptions of this thread's callbacks, or NULL if there is none. */
extern THREAD_LOCAL struct library_call *current_call;

/* Raises the library's latest failure, and returns NULL. */
void *raise_library_error(void);

/* The slow part of call_end. */
bool call_raise_if_failed(struct library_call *call, vmmem_status status);

static inline void call_begin(struct library_call *call, bool release_gil) {
    *call = (struct library_call){.outer = current_call};
    current_call = call;
    if (release_gil)
        call->thread = PyEval_SaveThread();
}

/* Returns false, with an exception set, if a callback raised or `status` is a failure. */
static inline bool call_end(struct library_call *call, vmmem_status status) {
    ASSERT(current_call == call);
    if (call->thread)
        PyEval_RestoreThread(call->thread);
    current_call = call->outer;
    return likely(status == VMMEM_OK && !call->exception && !call->memory_error) ||
           call_raise_if_failed(call, status);
}

/* These two surround a call that cannot raise, such as a destructor's. The collector may run a
 * destructor in the middle of an unrelated call, which must not receive its exceptions. */
struct cleanup {
    struct library_call *outer;
    PyThreadState *thread;
};

static inline struct cleanup cleanup_begin(bool release_gil) {
    struct cleanup cleanup = {current_call, release_gil ? PyEval_SaveThread() : NULL};
    current_call = NULL;
    return cleanup;
}

static inline void cleanup_end(struct cleanup cleanup) {
    current_call = cleanup.outer;
    if (cleanup.thread)
        PyEval_RestoreThread(cleanup.thread);
}

/* For code that another library calls, with or without the GIL. */
bool thread_holds_gil(void);

/* Prepares for thread_holds_gil. */
void find_thread_state_function(void);

/* A callback may come on any thread, with or without the GIL, and while an exception is set. */
struct callback {
    struct library_call *call; /* that it serves, or NULL */
    PyGILState_STATE gil;
    PyObject *type, *value, *traceback;
};

/* Returns false once the interpreter is shutting down. Python must then not be used. */
bool callback_begin(struct callback *callback);

/* Passes on the exception that is set, and returns whether there was one. `source` is the object
 * to name if it has to go to sys.unraisablehook. */
bool callback_pass_on(struct callback *callback, PyObject *source);

/* Clears a MemoryError that is set, and returns whether there was one. */
bool callback_catch_memory_error(struct callback *callback);

void callback_end(struct callback *callback);

static inline bool callback_is_interrupted(const struct callback *callback) {
    return callback->call && callback->call->interrupted;
}

PyObject *py_call_library(PyObject *module, PyObject *args);
