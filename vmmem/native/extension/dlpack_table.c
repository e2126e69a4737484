/* DLPack's C exchange table, through which a consumer such as tvm-ffi takes and returns arrays.
 * vmmem/storage/dlpack_table.py explains the streams, and has the steps that need not be fast. */
#include "dlpack.h"

/* ---- Streams ---- */

static int current_work_stream(int32_t device_type, int32_t device_id, void **stream) {
    *stream = NULL;
    if (device_type == VMMEM_CPU)
        return 0;
    PyObject *handle = PyObject_CallFunction(package.work_stream, "ii", device_type, device_id);
    if (!handle)
        return -1;
    *stream = PyLong_AsVoidPtr(handle);
    Py_DECREF(handle);
    return !*stream && PyErr_Occurred() ? -1 : 0;
}

static bool is_legacy(void *stream) { return (uintptr_t)stream <= 1; }

/* For a CUDA storage that was given no stream. A backend may have chosen one for it. */
static bool was_allocated_on_legacy(Storage *storage) {
    if (!storage->allocator)
        return true;
    void *stream;
    struct cleanup cleanup = cleanup_begin(true);
    vmmem_status status =
        vmmem_get_stream(storage->allocator->handle, vmmem_block_data(storage->block), &stream);
    cleanup_end(cleanup);
    return status == VMMEM_OK && is_legacy(stream);
}

/* Has the consumer's work follow whatever is queued on the storage, which must have a view. */
static bool order_consumer(Storage *storage, vmmem_device device) {
    if (device.type != VMMEM_CUDA && device.type != VMMEM_PINNED)
        return true;
    void *stream = NULL;
    if (device.type == VMMEM_CUDA && current_work_stream(device.type, device.id, &stream) < 0)
        return false;
    bool has_streams;
    LOCK(storage);
    has_streams = storage->streams;
    UNLOCK();
    if (!has_streams && is_legacy(stream) &&
        (device.type == VMMEM_PINNED || was_allocated_on_legacy(storage)))
        return true;
    PyObject *none = PyObject_CallFunction(package.order_work_stream, "OiiK", storage, device.type,
                                           device.id, (unsigned long long)stream);
    Py_XDECREF(none);
    return none;
}

/* ---- Arrays that go out ---- */

static bool has_negative_stride(const NDArray *array) {
    for (int dim = 0; dim < array->ndim; dim++)
        if (array_strides(array)[dim] < 0)
            return true;
    return false;
}

static int export_array(NDArray *array, bool copied, struct dl_versioned **result) {
    if (!array_ensure_storage(array))
        return -1;
    struct export *export = NULL;
    Storage *storage;
    vmmem_device device;
    bool must_copy;
    LOCK(array);
    storage = (Storage *)Py_NewRef((PyObject *)array->storage);
    device = array_device(array);
    must_copy = has_negative_stride(array); /* as in __dlpack__ */
    if (!must_copy)
        export = begin_export(array, device.type == VMMEM_PINNED ? THE_CPU : device, true, copied);
    UNLOCK();

    int status = -1;
    if (must_copy) {
        PyObject *copy =
            PyObject_CallMethod((PyObject *)array, "copyto", "(N)", device_object(device));
        status = copy ? export_array((NDArray *)copy, true, result) : -1;
        Py_XDECREF(copy);
    } else if (!export) {
        PyErr_NoMemory();
    } else if (order_consumer(storage, device)) {
        *result = &export->versioned;
        status = 0;
    } else {
        abandon_export(export);
    }
    Py_DECREF(storage);
    return status;
}

static int tensor_from_object(void *object, struct dl_versioned **result) {
    if (PyObject_TypeCheck((PyObject *)object, array_type))
        return export_array(object, false, result);
    PyErr_Format(package.type_error, "expected an NDArray, got %.200R", object);
    return -1;
}

/* ---- Arrays that come in ---- */

/* On a failure the tensor stays with the caller, as tvm-ffi expects. */
static int object_from_tensor(struct dl_versioned *managed, void **result) {
    struct opened opened = open_versioned(managed);
    if (opened.state != USABLE) {
        raise_unusable(NULL, &opened);
        return -1;
    }
    /* tvm-ffi drops the flag, and a function may return its argument, or a view of it. */
    if (is_exported_read_only((char *)((uintptr_t)opened.tensor.data + opened.tensor.byte_offset)))
        opened.flags |= DL_READ_ONLY;

    vmmem_device device = THE_CPU;
    PyObject *place = NULL, *streams = Py_None;
    if (opened.tensor.device_type != VMMEM_CPU) {
        place = PyObject_CallFunction(package.place_result, "ii", opened.tensor.device_type,
                                      opened.tensor.device_id);
        if (!place || !PyArg_ParseTuple(place, "(ii)O", &device.type, &device.id, &streams)) {
            Py_XDECREF(place);
            return -1;
        }
    }
    *result = import_tensor(&opened, NULL, device, streams);
    Py_XDECREF(place);
    return *result ? 0 : -1;
}

/* ---- New arrays ---- */

static int allocate_in_python(const struct dl_tensor *prototype, struct dl_versioned **result) {
    PyObject *array =
        check_ndim(prototype)
            ? PyObject_CallFunction(package.allocate_result, "N(iii)(ii)",
                                    tuple_of_ints(prototype->shape, prototype->ndim),
                                    prototype->code, prototype->bits, prototype->lanes,
                                    prototype->device_type, prototype->device_id)
            : NULL;
    int status = array ? tensor_from_object(array, result) : -1;
    Py_XDECREF(array);
    return status;
}

/* Turns the exception that is set into the consumer's kind of error. */
static void report(struct callback *callback, void *context, dl_set_error set_error) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) {
        callback_pass_on(callback, NULL);
        set_error(context, "RuntimeError", "vmmem: the allocation was interrupted");
        return;
    }
    const char *kind = PyErr_ExceptionMatches(PyExc_MemoryError) ? "MemoryError" : "RuntimeError";
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *text = PyUnicode_FromFormat("vmmem: %S", value ? value : type);
    const char *message = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    PyErr_Clear();
    set_error(context, kind, message ? message : "vmmem: the allocation failed");
    Py_XDECREF(text);
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
}

/* Unlike the table's other functions, this is called without the GIL. */
static int allocate_tensor(struct dl_tensor *prototype, struct dl_versioned **result, void *context,
                           dl_set_error set_error) {
    struct callback callback;
    if (!callback_begin(&callback)) {
        set_error(context, "RuntimeError", "vmmem: the interpreter is shutting down");
        return -1;
    }
    int status = allocate_in_python(prototype, result);
    if (status < 0)
        report(&callback, context, set_error);
    callback_end(&callback);
    return status;
}

PyObject *py_exchange_table(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    /* borrow_from_object is optional. A bare tensor could not say that it is read-only. */
    static struct dl_exchange_table table = {
        .major = DL_MAJOR,
        .minor = DL_MINOR,
        .allocate = allocate_tensor,
        .from_object = tensor_from_object,
        .to_object = object_from_tensor,
        .current_work_stream = current_work_stream,
    };
    return PyCapsule_New(&table, "dlpack_exchange_api", NULL);
}
