#include "extension.h"

#include <dlfcn.h>

THREAD_LOCAL struct library_call *current_call;

/* Clears the exception that is set, and returns it with its traceback. */
static PyObject *take_exception(void) {
    ASSERT(PyErr_Occurred());
    PyObject *type, *exception, *traceback;
    PyErr_Fetch(&type, &exception, &traceback);
    PyErr_NormalizeException(&type, &exception, &traceback);
    if (traceback)
        PyException_SetTraceback(exception, traceback);
    Py_XDECREF(traceback);
    Py_DECREF(type);
    return exception;
}

/* Undoes take_exception, and takes over the reference. */
static void restore_exception(PyObject *exception) {
    PyErr_Restore(Py_NewRef((PyObject *)Py_TYPE(exception)), exception,
                  PyException_GetTraceback(exception));
}

/* ---- Calls ---- */

static void raise_status(vmmem_status status, PyObject *cause) {
    ASSERT(status != VMMEM_OK);
    PyObject *error =
        PyObject_CallFunction(package.error_for_status, "iy", (int)status, vmmem_last_error());
    if (!error)
        return;
    if (cause)
        PyException_SetCause(error, Py_NewRef(cause));
    PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_DECREF(error);
}

void *raise_library_error(void) {
    raise_status(vmmem_last_status(), NULL);
    return NULL;
}

bool call_raise_if_failed(struct library_call *call, vmmem_status status) {
    if (call->exception)
        restore_exception(call->exception);
    else if (status != VMMEM_OK)
        raise_status(status, call->memory_error);
    Py_XDECREF(call->memory_error);
    return status == VMMEM_OK && !call->exception;
}

/* call_library(function, returns_status, *arguments) makes a ctypes call; see binding.py. */
PyObject *py_call_library(PyObject *Py_UNUSED(module), PyObject *args) {
    ASSERT(Py_SIZE(args) >= 2);
    bool returns_status = PyTuple_GetItem(args, 1) == Py_True;
    PyObject *arguments = PyTuple_GetSlice(args, 2, Py_SIZE(args));
    if (!arguments)
        return NULL;
    struct library_call call;
    call_begin(&call, false); /* ctypes releases the GIL */
    PyObject *result = PyObject_Call(PyTuple_GetItem(args, 0), arguments, NULL);
    vmmem_status status = result && returns_status ? (vmmem_status)PyLong_AsLong(result) : VMMEM_OK;
    if (!call_end(&call, status))
        Py_CLEAR(result);
    Py_DECREF(arguments);
    return result;
}

/* ---- Whether the GIL is held ---- */

/* The stable ABI can only take the GIL, and cannot ask about it. Every Python has this function,
 * under one of two names. Before 3.12 it gives the state of whichever thread holds the GIL. */
static PyThreadState *(*running_thread_state)(void);

void find_thread_state_function(void) {
    running_thread_state = dlsym(RTLD_DEFAULT, "PyThreadState_GetUnchecked");
    if (!running_thread_state)
        running_thread_state = dlsym(RTLD_DEFAULT, "_PyThreadState_UncheckedGet");
}

bool thread_holds_gil(void) {
    PyThreadState *ours = Py_IsInitialized() ? PyGILState_GetThisThreadState() : NULL;
    return ours && running_thread_state && running_thread_state() == ours;
}

/* ---- Interrupts that no call is waiting for ---- */

static _Atomic(PyObject *) deferred_interrupt;
static atomic_bool raise_is_scheduled;
static THREAD_LOCAL unsigned callback_depth;

/* Python runs this on the main thread, between two bytecodes. It does not raise inside a callback:
 * when a list of arrays is dropped, an interrupt in the first one's free() would otherwise abort
 * the free() of every other. callback_end schedules it again. */
static int raise_deferred_interrupt(void *Py_UNUSED(unused)) {
    raise_is_scheduled = false;
    PyObject *interrupt = callback_depth ? NULL : atomic_exchange(&deferred_interrupt, NULL);
    if (!interrupt)
        return 0;
    restore_exception(interrupt);
    return -1;
}

/* Takes over the reference. Like signals, interrupts that are waiting together count as one. */
static void defer_interrupt(PyObject *interrupt) {
    PyObject *none = NULL;
    if (!atomic_compare_exchange_strong(&deferred_interrupt, &none, interrupt))
        Py_DECREF(interrupt);
}

static void schedule_deferred_interrupt(void) {
    if (deferred_interrupt && !atomic_exchange(&raise_is_scheduled, true) &&
        Py_AddPendingCall(raise_deferred_interrupt, NULL) < 0)
        raise_is_scheduled = false;
}

/* ---- Callbacks ---- */

/* Takes over the reference. */
static void report_unraisable(PyObject *exception, PyObject *source) {
    restore_exception(exception);
    PyErr_WriteUnraisable(source);
}

/* A call raises its first exception, or its first interrupt if it has one. A broken backend fails
 * in the same way for each block, so of the others, only those of another type are reported. */
static void give_to_call(struct library_call *call, PyObject *exception, bool is_interrupt,
                         PyObject *source) {
    PyObject *earlier = call->exception;
    if (!earlier || (is_interrupt && !call->interrupted)) {
        call->exception = exception;
        call->interrupted = is_interrupt;
        if (earlier == exception)
            Py_DECREF(earlier);
        else if (earlier)
            PyException_SetContext(exception, earlier);
    } else if (Py_TYPE(exception) == Py_TYPE(earlier)) {
        Py_DECREF(exception);
    } else {
        report_unraisable(exception, source);
    }
}

static void pass_on(struct callback *callback, bool is_interrupt, PyObject *source) {
    PyObject *exception = take_exception();
    if (callback->call)
        give_to_call(callback->call, exception, is_interrupt, source);
    else if (is_interrupt)
        defer_interrupt(exception);
    else
        report_unraisable(exception, source);
}

bool callback_pass_on(struct callback *callback, PyObject *source) {
    if (!PyErr_Occurred())
        return false;
    bool is_interrupt =
        PyErr_ExceptionMatches(PyExc_KeyboardInterrupt) || PyErr_ExceptionMatches(PyExc_SystemExit);
    pass_on(callback, is_interrupt, source);
    return true;
}

bool callback_catch_memory_error(struct callback *callback) {
    if (!PyErr_Occurred() || !PyErr_ExceptionMatches(PyExc_MemoryError))
        return false;
    PyObject *error = take_exception(), *unwanted = error;
    if (callback->call) {
        unwanted = callback->call->memory_error;
        callback->call->memory_error = error;
    }
    Py_XDECREF(unwanted);
    return true;
}

bool callback_begin(struct callback *callback) {
    if (!Py_IsInitialized())
        return false;
    callback->gil = PyGILState_Ensure();
    PyErr_Fetch(&callback->type, &callback->value, &callback->traceback);
    /* What the callback itself does with vmmem is no part of the call that it serves. */
    callback->call = current_call;
    current_call = NULL;
    callback_depth++;
    /* A Ctrl-C that came while C code ran would otherwise abort the callback at its first line. */
    if (PyErr_CheckSignals() < 0)
        pass_on(callback, true, NULL);
    return true;
}

void callback_end(struct callback *callback) {
    ASSERT(callback_depth > 0 && !PyErr_Occurred());
    if (--callback_depth == 0)
        schedule_deferred_interrupt();
    current_call = callback->call;
    PyErr_Restore(callback->type, callback->value, callback->traceback);
    PyGILState_Release(callback->gil);
}
