/* The base of vmmem.Stream: it owns one CUDA stream. */
#include "extension.h"

static void destroy(int device_id, void *handle) {
    struct cleanup cleanup = cleanup_begin(true);
    vmmem_cuda_stream_destroy(device_id, handle);
    cleanup_end(cleanup);
}

static PyObject *stream_create(Stream *stream, PyObject *args) {
    int device_id;
    if (!PyArg_ParseTuple(args, "i", &device_id))
        return NULL;
    void *handle = NULL;
    struct library_call call;
    call_begin(&call, true);
    bool created = call_end(&call, vmmem_cuda_stream_create(device_id, &handle)), kept;
    LOCK(stream);
    if ((kept = created && !stream->handle)) {
        stream->device_id = device_id;
        stream->handle = handle;
    }
    UNLOCK();
    if (kept)
        Py_RETURN_NONE;
    if (handle)
        destroy(device_id, handle);
    return created ? PyErr_Format(package.value_error, "%R is already initialised", stream) : NULL;
}

static void stream_dealloc(Stream *stream) {
    PyTypeObject *type = Py_TYPE((PyObject *)stream);
    if (stream->handle)
        destroy(stream->device_id, stream->handle);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(stream);
    Py_DECREF(type);
}

static PyMemberDef members[] = {
    {"_handle", T_ULONGLONG, offsetof(Stream, handle), READONLY, NULL},
    {"_device_id", T_INT, offsetof(Stream, device_id), READONLY, NULL},
    {0},
};

static PyMethodDef methods[] = {
    {"_create", AS_METHOD(stream_create), METH_VARARGS, NULL},
    {0},
};

PyType_Spec stream_spec = {
    .name = "vmmem.native._ext.StreamBase",
    .basicsize = sizeof(Stream),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, stream_dealloc},
                             {Py_tp_members, members},
                             {Py_tp_methods, methods},
                             {0}},
};
