/* A vmmem_backend table whose functions call a Python object; see vmmem.Backend. The library holds
 * no lock while it calls them, so taking the GIL here cannot deadlock.
 *
 * No Python code of vmmem's runs between the library and the backend. Ctrl-C could strike there,
 * and lose a block that the backend had just returned. */
#include "extension.h"

static PyObject *stream_or_none(void *stream) {
    return stream ? PyLong_FromVoidPtr(stream) : Py_NewRef(Py_None);
}

/* Ends the callback, and turns any exception into a status. */
static vmmem_status finish(struct callback *callback, PyObject *backend) {
    bool raised = callback_pass_on(callback, backend);
    callback_end(callback);
    return raised ? VMMEM_DEVICE_ERROR : VMMEM_OK;
}

/* For work that can take long, and that can be left undone: after Ctrl-C, it is not started. */
static bool begin_unless_interrupted(struct callback *callback) {
    if (!callback_begin(callback))
        return false;
    if (!callback_is_interrupted(callback))
        return true;
    callback_end(callback);
    return false;
}

static vmmem_status call_alloc(void *backend, vmmem_device device, size_t nbytes, size_t alignment,
                               void *stream, void **ptr) {
    struct callback callback;
    if (!begin_unless_interrupted(&callback))
        return VMMEM_DEVICE_ERROR;
    size_t address = 0;
    PyObject *result = PyObject_CallMethod(backend, "alloc", "NKKN", device_object(device),
                                           (unsigned long long)nbytes,
                                           (unsigned long long)alignment, stream_or_none(stream));
    if (result && result != Py_None)
        parse_size(result, "the backend's result", &address);
    Py_XDECREF(result);
    *ptr = (void *)address;
    bool out_of_memory = callback_catch_memory_error(&callback);
    vmmem_status status = finish(&callback, backend);
    return out_of_memory ? VMMEM_OUT_OF_MEMORY : status;
}

static void call_free(void *backend, vmmem_device device, void *ptr, size_t nbytes, void *stream) {
    struct callback callback;
    if (!callback_begin(&callback))
        return;
    Py_XDECREF(PyObject_CallMethod(backend, "free", "NKKN", device_object(device),
                                   (unsigned long long)ptr, (unsigned long long)nbytes,
                                   stream_or_none(stream)));
    finish(&callback, backend);
}

static vmmem_status call_record_event(void *backend, vmmem_device device, void *stream,
                                      void **event) {
    struct callback callback;
    if (!callback_begin(&callback))
        return VMMEM_DEVICE_ERROR;
    *event = PyObject_CallMethod(backend, "record_event", "NN", device_object(device),
                                 stream_or_none(stream));
    return finish(&callback, backend);
}

static vmmem_status poll_event(void *backend, void *event, bool wait, bool *done) {
    struct callback callback;
    if (!(wait ? begin_unless_interrupted(&callback) : callback_begin(&callback)))
        return VMMEM_DEVICE_ERROR;
    PyObject *result = PyObject_CallMethod(event, wait ? "synchronize" : "query", NULL);
    *done = result && (wait || PyObject_IsTrue(result) > 0);
    Py_XDECREF(result);
    return finish(&callback, backend);
}

static vmmem_status call_current_stream(void *backend, vmmem_device device, void **stream) {
    struct callback callback;
    if (!callback_begin(&callback))
        return VMMEM_DEVICE_ERROR;
    size_t handle = 0;
    PyObject *result = PyObject_CallMethod(backend, "current_stream", "(N)", device_object(device));
    if (result && PyObject_IsTrue(result) > 0)
        parse_size(result, "the backend's current stream", &handle);
    Py_XDECREF(result);
    *stream = (void *)handle;
    return finish(&callback, backend);
}

static vmmem_status call_record_stream(void *backend, vmmem_device device, void *ptr,
                                       void *stream) {
    struct callback callback;
    if (!callback_begin(&callback))
        return VMMEM_DEVICE_ERROR;
    Py_XDECREF(PyObject_CallMethod(backend, "record_stream", "NKN", device_object(device),
                                   (unsigned long long)ptr, stream_or_none(stream)));
    return finish(&callback, backend);
}

static void drop_object(void *object) {
    struct callback callback;
    if (!callback_begin(&callback))
        return;
    Py_DECREF(object);
    callback_end(&callback);
}

static void drop_event(void *Py_UNUSED(backend), void *event) { drop_object(event); }

bool backend_table(PyObject *description, vmmem_backend *table) {
    PyObject *backend;
    int has_events, has_current_stream, has_record_stream;
    if (!PyArg_ParseTuple(description, "Oppp", &backend, &has_events, &has_current_stream,
                          &has_record_stream))
        return false;
    *table = (vmmem_backend){
        .version = VMMEM_BACKEND_VERSION,
        .context = Py_NewRef(backend),
        .alloc = call_alloc,
        .free = call_free,
        .event_record = has_events ? call_record_event : NULL,
        .event_poll = has_events ? poll_event : NULL,
        .event_destroy = has_events ? drop_event : NULL,
        .current_stream = has_current_stream ? call_current_stream : NULL,
        .record_stream = has_record_stream ? call_record_stream : NULL,
        .destroy = drop_object,
    };
    return true;
}

PyObject *py_register_backend(PyObject *Py_UNUSED(module), PyObject *args) {
    int device_type;
    PyObject *description;
    vmmem_backend table;
    if (!PyArg_ParseTuple(args, "iO", &device_type, &description) ||
        !backend_table(description, &table))
        return NULL;
    struct library_call call;
    call_begin(&call, true);
    vmmem_status status = vmmem_register_backend(device_type, &table);
    return call_end(&call, status) ? Py_NewRef(Py_None) : NULL;
}
