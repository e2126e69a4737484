/* Allocator.on_out_of_memory.
 *
 * The callback belongs to the allocator's Python object, and not to the library. It is usually a
 * method of whatever owns the allocator, and the collector must be able to see that cycle. */
#include "extension.h"

PyObject *allocator_get_callback(Allocator *allocator, void *Py_UNUSED(closure)) {
    PyObject *function;
    LOCK(allocator);
    function = Py_NewRef(allocator->on_out_of_memory ? allocator->on_out_of_memory : Py_None);
    UNLOCK();
    return function;
}

static bool ask_callback(struct callback *callback, Allocator *allocator, size_t nbytes) {
    PyObject *function = allocator_get_callback(allocator, NULL), *answer = NULL;
    if (function != Py_None)
        answer = PyObject_CallFunction(function, "K", (unsigned long long)nbytes);
    bool again = answer && PyObject_IsTrue(answer) > 0;
    callback_pass_on(callback, function);
    Py_XDECREF(answer);
    Py_DECREF(function);
    return again;
}

static bool handle_out_of_memory(void *Py_UNUSED(context), vmmem_allocator *handle, size_t nbytes) {
    /* A library's own worker thread must not wait for the GIL, whose holder may be waiting for that
     * very worker. Such a thread has no Python state. */
    struct callback callback;
    if (!Py_IsInitialized() || !PyGILState_GetThisThreadState() || !callback_begin(&callback))
        return false;
    bool will_raise = callback.call && callback.call->exception;
    PyObject *allocator = will_raise ? NULL : allocator_object_for(handle);
    callback_pass_on(&callback, NULL);
    bool again = allocator && allocator != Py_None &&
                 ask_callback(&callback, (Allocator *)allocator, nbytes);
    Py_XDECREF(allocator);
    callback_end(&callback);
    return again;
}

int allocator_set_callback(Allocator *allocator, PyObject *function, void *Py_UNUSED(closure)) {
    function = function == Py_None ? NULL : function;
    if (function && !PyCallable_Check(function)) {
        PyErr_Format(package.type_error, "on_out_of_memory must be callable or None, got %R",
                     function);
        return -1;
    }
    PyObject *former;
    LOCK(allocator);
    former = allocator->on_out_of_memory;
    allocator->on_out_of_memory = Py_XNewRef(function);
    UNLOCK();
    /* The library is never told of a removal, which could undo another thread's assignment. */
    if (function) {
        struct cleanup cleanup = cleanup_begin(true);
        vmmem_allocator_on_out_of_memory(allocator->handle, handle_out_of_memory, NULL);
        cleanup_end(cleanup);
    }
    Py_XDECREF(former);
    return 0;
}
