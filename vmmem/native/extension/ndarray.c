/* The base of vmmem.NDArray: a typed, shaped view of a block. */
#include "extension.h"

NDArray *array_new(const struct layout *layout) {
    ASSERT(layout->ndim >= 0 && layout->ndim <= MAX_DIMS);
    NDArray *array = PyObject_GC_New(NDArray, (PyTypeObject *)package.array_class);
    if (!array)
        return NULL;
    array->storage = NULL;
    array->allocator = NULL;
    array->stream = NULL;
    array->weak_references = NULL;
    array->nbytes = layout->nbytes;
    array->element = layout->element;
    array->ndim = layout->ndim;
    array->buffer_exports = 0;
    array->shape = layout->ndim <= INLINE_DIMS ? array->inline_dims
                                               : PyMem_New(int64_t, 2 * (size_t)layout->ndim);
    if (!array->shape) {
        Py_DECREF(array);
        return (NDArray *)PyErr_NoMemory();
    }
    int64_t stride = 1;
    for (int dim = layout->ndim - 1; dim >= 0; dim--) {
        array->shape[dim] = layout->shape[dim];
        array_strides(array)[dim] = stride;
        stride *= layout->shape[dim] ? layout->shape[dim] : 1;
    }
    return array;
}

static void set_storage(NDArray *array, Storage *storage) {
    ASSERT(storage->block);
    array->storage = storage;
    if (!PyObject_GC_IsTracked((PyObject *)array))
        array_track_if_needed(array, storage->allocator);
}

bool array_attach(NDArray *view, Storage *storage) {
    ASSERT(!view->storage && !view->allocator);
    if (!storage_add_view(storage))
        return false;
    set_storage(view, storage);
    return true;
}

static int array_traverse(NDArray *array, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)array));
    Py_VISIT(array->storage);
    Py_VISIT(array->allocator);
    return 0;
}

static void array_dealloc(NDArray *array) {
    ASSERT(array->buffer_exports == 0 && !(array->storage && array->allocator));
    PyTypeObject *type = Py_TYPE((PyObject *)array);
    PyObject_GC_UnTrack(array);
    if (FREE_THREADED || array->weak_references)
        PyObject_ClearWeakRefs((PyObject *)array);
    if (array->storage) {
        storage_remove_view(array->storage);
    } else if (array->allocator) {
        tracemalloc_remove(array->data);
        struct cleanup cleanup = cleanup_begin(array->allocator->may_wait);
        vmmem_free(array->allocator->handle, array->data);
        cleanup_end(cleanup);
        Py_XDECREF((PyObject *)array->stream);
        Py_DECREF(array->allocator);
    }
    if (array->shape != array->inline_dims)
        PyMem_Free(array->shape);
    PyObject_GC_Del(array);
    Py_DECREF(type);
}

/* Offers the array a new storage, since another thread or a finalizer may give it one first. */
static bool offer_storage(NDArray *array, Allocator *allocator, PyObject *streams) {
    Storage *storage = storage_new();
    if (!storage)
        return false;
    vmmem_status status =
        storage_adopt(storage, allocator, __atomic_load_n(&array->data, __ATOMIC_RELAXED));
    bool too_late;
    LOCK(array);
    too_late = array->storage;
    if (!too_late && status == VMMEM_OK) {
        storage->views = 1;
        if (streams)
            storage_set_streams(storage, streams);
        set_storage(array, (Storage *)Py_NewRef((PyObject *)storage));
        Py_CLEAR(array->allocator); /* the caller has a reference to both */
        Py_CLEAR(array->stream);
    }
    UNLOCK();
    if (too_late && status == VMMEM_OK)
        storage_disown(storage);
    Py_DECREF(storage);
    return too_late || status == VMMEM_OK || raise_library_error();
}

bool array_ensure_storage(NDArray *array) {
    PyObject *allocator, *stream;
    LOCK(array);
    allocator = Py_XNewRef((PyObject *)array->allocator);
    stream = Py_XNewRef((PyObject *)array->stream);
    UNLOCK();
    if (!allocator)
        return true;
    PyObject *streams =
        stream ? PyObject_CallFunctionObjArgs(package.streams_of_block, stream, NULL) : NULL;
    bool succeeded = (streams || !stream) && offer_storage(array, (Allocator *)allocator, streams);
    Py_XDECREF(streams);
    Py_XDECREF(stream);
    Py_DECREF(allocator);
    return succeeded;
}

bool array_is_contiguous(const NDArray *array, bool row_major) {
    int64_t expected = 1;
    for (int step = 0; array->nbytes && step < array->ndim; step++) {
        int dim = row_major ? array->ndim - 1 - step : step;
        if (array->shape[dim] != 1 && array_strides(array)[dim] != expected)
            return false;
        expected *= array->shape[dim];
    }
    return true;
}

/* Ends the life of a scratch array: it becomes an array of no elements in the storage `empty`, and
 * lets go of its block. Views and DLPack exports hold the block themselves. The buffer protocol
 * holds only the array, so an array that is exported in that way is left as it is. */
static PyObject *array_drop_memory(NDArray *array, PyObject *empty) {
    if (!PyObject_TypeCheck(empty, storage_type))
        return PyErr_Format(package.type_error, "expected a Storage, got %R", empty);
    Storage *unused = (Storage *)empty;
    if (!array_ensure_storage(array) || !storage_add_view(unused))
        return NULL;
    LOCK(array);
    if (!array->buffer_exports) {
        unused = array->storage;
        PyObject_GC_UnTrack(array);
        set_storage(array, (Storage *)empty);
        /* Python reads these three without the lock; see `members`. */
        __atomic_store_n(&array->data, vmmem_block_data(array->storage->block), __ATOMIC_RELAXED);
        __atomic_store_n(&array->nbytes, 0, __ATOMIC_RELAXED);
        __atomic_store_n(&array->ndim, 1, __ATOMIC_RELAXED);
        array->shape[0] = 0;
        array_strides(array)[0] = 1;
    }
    UNLOCK();
    storage_remove_view(unused);
    Py_RETURN_NONE;
}

/* ---- Attributes ---- */

PyObject *tuple_of_ints(const int64_t *values, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int index = 0; tuple && index < count; index++) {
        PyObject *value = PyLong_FromLongLong(values[index]);
        if (!value || PyTuple_SetItem(tuple, index, value) < 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

#define GETTER(name) static PyObject *get_##name(NDArray *array, void *Py_UNUSED(closure))

static PyObject *shape_or_strides(NDArray *array, bool strides) {
    int64_t values[MAX_DIMS];
    int ndim;
    LOCK(array);
    ndim = array->ndim;
    for (int dim = 0; dim < ndim; dim++)
        values[dim] = strides ? array_strides(array)[dim] : array->shape[dim];
    UNLOCK();
    return tuple_of_ints(values, ndim);
}

GETTER(shape) { return shape_or_strides(array, false); }

GETTER(strides) { return shape_or_strides(array, true); }

GETTER(dtype) { return Py_NewRef(array->element->dtype); }

GETTER(device) {
    vmmem_device device;
    LOCK(array);
    device = array_device(array);
    UNLOCK();
    return device_object(device);
}

GETTER(storage) {
    PyObject *storage;
    if (!array_ensure_storage(array))
        return NULL;
    LOCK(array);
    storage = Py_NewRef((PyObject *)array->storage);
    UNLOCK();
    return storage;
}

GETTER(offset) {
    size_t offset = 0;
    LOCK(array);
    if (array->storage)
        offset = (uintptr_t)array->data - (uintptr_t)vmmem_block_data(array->storage->block);
    UNLOCK();
    return PyLong_FromSize_t(offset);
}

GETTER(readonly) {
    bool readonly;
    LOCK(array);
    readonly = array_is_readonly(array);
    UNLOCK();
    return PyBool_FromLong(readonly);
}

GETTER(is_contiguous) {
    bool contiguous;
    LOCK(array);
    contiguous = array_is_contiguous(array, true);
    UNLOCK();
    return PyBool_FromLong(contiguous);
}

#define PROPERTY(name, doc) {#name, (getter)get_##name, NULL, doc, NULL}

static PyGetSetDef properties[] = {
    PROPERTY(shape, "The extents, as a tuple."),
    PROPERTY(strides, "The steps along each dimension, in elements, as in DLPack."),
    PROPERTY(dtype, "The :class:`DataType` of the elements."),
    PROPERTY(device, "The :class:`Device` that holds the memory."),
    PROPERTY(storage, "The :class:`Storage` that this array is a view of."),
    PROPERTY(offset, "Bytes from the storage's start to the first element."),
    PROPERTY(readonly, "Whether writing is forbidden."),
    PROPERTY(is_contiguous, "Whether the elements are in row-major order with no gaps."),
    {0},
};

static PyMemberDef members[] = {
    {"ndim", T_INT, offsetof(NDArray, ndim), READONLY, "The number of dimensions."},
    {"nbytes", T_ULONGLONG, offsetof(NDArray, nbytes), READONLY,
     "The size of the elements in bytes. A packed size is rounded up once, for the whole array."},
    {"data_ptr", T_ULONGLONG, offsetof(NDArray, data), READONLY,
     "The address of the first element."},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(NDArray, weak_references), READONLY, NULL},
    {0},
};

static PyMethodDef methods[] = {
    {"view", AS_METHOD(array_view), METH_FASTCALL | METH_KEYWORDS,
     "view($self, shape, dtype=None, offset=0)\n--\n\n"
     "See the same memory with another shape or type, from ``offset`` bytes into this array.\n\n"
     "This array must be contiguous, and the view must end within it."},
    {"reshape", AS_METHOD(array_reshape), METH_FASTCALL,
     "reshape($self, /, *shape)\n--\n\n"
     "See the same elements, in row-major order, with another shape. One extent may be -1.\n\n"
     "It never copies. If no strides can give that shape, it raises :class:`InvalidValueError`."},
    {"_drop_memory", (PyCFunction)array_drop_memory, METH_O, NULL},
    {0},
};

/* Without this, an array's truth would be that of its length. */
static int array_is_true(PyObject *Py_UNUSED(array)) { return 1; }

/* There is no sq_item. With it, other libraries would take an array that they cannot share for a
 * nested list, and read it one element at a time. */
PyType_Spec array_spec = {
    .name = "vmmem.native._ext.NDArrayBase",
    .basicsize = sizeof(NDArray),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC |
             Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, array_dealloc},
                             {Py_tp_traverse, array_traverse},
                             {Py_tp_getset, properties},
                             {Py_tp_members, members},
                             {Py_tp_methods, methods},
                             {Py_mp_subscript, array_subscript},
                             {Py_mp_length, array_length},
                             {Py_nb_bool, array_is_true},
                             {Py_bf_getbuffer, array_get_buffer},
                             {Py_bf_releasebuffer, array_release_buffer},
                             {0}},
};
