/* The base of vmmem.Buffer: a block that its owner must free by hand.
 *
 * A Buffer that is dropped stays allocated, so Ctrl-C must never be raised while the only reference
 * to one is in vmmem's hands. Python raises it on entering a Python function, on returning from a C
 * function, and at the end of a loop's body. Two rules follow.
 *
 * - What consumes a Buffer is written in C, so that `free(alloc(n))` enters no Python function in
 *   between. That is Allocator.free and Storage(buffer).
 * - What produces one is written in Python. It makes a blank Buffer, and then, as its last step,
 *   assigns a Storage to `_take_block_of`. An assignment is not a call, so nothing is raised from
 *   there until the caller has the result. Before it, the Storage owns the block. */
#include "extension.h"

enum state { BLANK, LIVE, FREED, TAKEN_BY_STORAGE };

typedef struct {
    PyObject_HEAD
    _Atomic(enum state) state;
    Allocator *allocator;
    void *data;
    size_t size;
    PyObject *streams; /* a BlockStreams or NULL; it goes to the thread that ends the LIVE state */
    PyObject *weak_references;
} Buffer;

PyObject *py_blank_buffer(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyType_GenericAlloc((PyTypeObject *)package.buffer_class, 0);
}

static int take_block_of(Buffer *buffer, PyObject *value, void *Py_UNUSED(closure)) {
    if (buffer->state != BLANK || !value || !PyObject_TypeCheck(value, storage_type)) {
        PyErr_SetString(PyExc_AttributeError, "a Buffer's block cannot be changed");
        return -1;
    }
    Storage *storage = (Storage *)value;
    if (!storage_detach(storage, &buffer->data, &buffer->size, &buffer->streams))
        return -1;
    buffer->allocator = (Allocator *)Py_NewRef((PyObject *)storage->allocator);
    buffer->state = LIVE;
    return 0;
}

static Buffer *as_buffer(PyObject *value) {
    if (PyObject_TypeCheck(value, buffer_type) && ((Buffer *)value)->state != BLANK)
        return (Buffer *)value;
    PyErr_Format(package.type_error, "buffer must be a vmmem.Buffer, got %R", value);
    return NULL;
}

/* Of several threads that free a Buffer or give it to a Storage, exactly one succeeds here. */
static bool claim(Buffer *buffer, enum state next) {
    ASSERT(next == FREED || next == TAKEN_BY_STORAGE);
    enum state found = LIVE;
    if (atomic_compare_exchange_strong(&buffer->state, &found, next))
        return true;
    PyErr_Format(package.value_error, "buffer %R was already %s", buffer,
                 found == FREED ? "freed" : "taken by a Storage");
    return false;
}

PyObject *allocator_free_buffer(Allocator *allocator, PyObject *const *args, Py_ssize_t nargs,
                                PyObject *keywords) {
    static struct signature signature = {"free", 1, 1, 1, {"buffer"}, {0}};
    PyObject *value;
    Buffer *buffer;
    if (!bind_arguments(&signature, args, nargs, keywords, &value) || !(buffer = as_buffer(value)))
        return NULL;
    if (buffer->allocator->handle != allocator->handle)
        return PyErr_Format(package.value_error, "buffer %R belongs to another allocator, %R",
                            buffer, buffer->allocator);
    if (!claim(buffer, FREED))
        return NULL;
    tracemalloc_remove(buffer->data);
    struct library_call call;
    call_begin(&call, true);
    vmmem_status status = vmmem_free(allocator->handle, buffer->data);
    if (buffer->streams)
        drop_streams_after_free(buffer->streams, vmmem_allocator_get_device(allocator->handle));
    buffer->streams = NULL;
    return call_end(&call, status) ? Py_NewRef(Py_None) : NULL;
}

/* This is Storage.__new__. */
PyObject *py_storage_from_buffer(PyObject *Py_UNUSED(module), PyObject *const *args,
                                 Py_ssize_t nargs, PyObject *keywords) {
    static struct signature signature = {"Storage", 2, 2, 2, {"cls", "buffer"}, {0}};
    PyObject *values[2];
    Buffer *buffer;
    if (!bind_arguments(&signature, args, nargs, keywords, values) ||
        !(buffer = as_buffer(values[1])))
        return NULL;
    Storage *storage = storage_new();
    if (!storage || !claim(buffer, TAKEN_BY_STORAGE)) {
        Py_XDECREF((PyObject *)storage);
        return NULL;
    }
    if (storage_adopt(storage, buffer->allocator, buffer->data) != VMMEM_OK) {
        buffer->state = LIVE;
        Py_DECREF(storage);
        return raise_library_error();
    }
    if (buffer->streams)
        storage_set_streams(storage, buffer->streams);
    Py_CLEAR(buffer->streams);
    return (PyObject *)storage;
}

/* If the block is still live, it stays so, and the reference to its streams is kept for good. */
static void buffer_dealloc(Buffer *buffer) {
    ASSERT(buffer->state == LIVE || !buffer->streams);
    PyTypeObject *type = Py_TYPE((PyObject *)buffer);
    PyObject_ClearWeakRefs((PyObject *)buffer);
    Py_XDECREF((PyObject *)buffer->allocator);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(buffer);
    Py_DECREF(type);
}

static PyObject *get_device(Buffer *buffer, void *Py_UNUSED(closure)) {
    if (buffer->state == BLANK)
        return Py_NewRef(Py_None);
    return device_object(vmmem_allocator_get_device(buffer->allocator->handle));
}

static PyGetSetDef properties[] = {
    {"device", (getter)get_device, NULL, "The :class:`Device` that holds the memory.", NULL},
    {"_take_block_of", NULL, (setter)take_block_of, NULL, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"data", T_ULONGLONG, offsetof(Buffer, data), READONLY, "The address."},
    {"size", T_ULONGLONG, offsetof(Buffer, size), READONLY, "The size in bytes, as requested."},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Buffer, weak_references), READONLY, NULL},
    {0},
};

PyType_Spec buffer_spec = {
    .name = "vmmem.native._ext.BufferBase",
    .basicsize = sizeof(Buffer),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, buffer_dealloc},
                             {Py_tp_getset, properties},
                             {Py_tp_members, members},
                             {0}},
};
