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

/* The collector needs to know an array only if it can be part of a cycle, and only the owner of
 * borrowed memory can refer back to it. */
static void set_storage(NDArray *array, Storage *storage) {
    ASSERT(storage->block);
    array->storage = storage;
    if (storage->borrowed)
        PyObject_GC_Track(array);
}

/* Makes a new array a view of the storage. Dropping the array undoes that. */
static bool attach(NDArray *view, Storage *storage) {
    ASSERT(!view->storage && !view->allocator);
    if (!storage_add_view(storage))
        return false;
    set_storage(view, storage);
    return true;
}

bool array_place(NDArray *view, Storage *storage, const struct span *within, size_t offset) {
    if (!attach(view, storage))
        return false;
    char *base = within ? within->data : vmmem_block_data(storage->block);
    size_t size = within ? within->nbytes : vmmem_block_size(storage->block);
    if (offset > size || view->nbytes > size - offset) {
        PyErr_Format(package.value_error,
                     "a view at offset %zu needs %zu bytes, but the %s's size is %zu bytes", offset,
                     view->nbytes, within ? "array" : "storage", size);
        return false;
    }
    view->data = (char *)((uintptr_t)base + offset);
    if ((uintptr_t)view->data & (view->element->alignment - 1)) {
        PyErr_Format(package.value_error,
                     "offset %zu is misaligned for %S, whose address must be a multiple of %zu",
                     offset, view->element->dtype, view->element->alignment);
        return false;
    }
    return true;
}

static int array_traverse(NDArray *array, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)array));
    Py_VISIT(array->storage);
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

/* ---- Views ---- */

PyObject *array_carve(Storage *storage, const struct span *within, PyObject *offset,
                      PyObject *shape, const struct element *element) {
    size_t offset_bytes = 0;
    struct layout layout;
    if ((offset && !parse_size(offset, "offset", &offset_bytes)) ||
        !parse_layout(shape, element, &layout))
        return NULL;
    NDArray *view = array_new(&layout);
    if (view && !array_place(view, storage, within, offset_bytes))
        Py_CLEAR(view);
    return (PyObject *)view;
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

static PyObject *array_view(NDArray *array, PyObject *const *args, Py_ssize_t nargs,
                            PyObject *keywords) {
    static struct signature signature = {"view", 1, 3, 3, {"shape", "dtype", "offset"}, {0}};
    PyObject *values[3];
    if (!bind_arguments(&signature, args, nargs, keywords, values))
        return NULL;
    const struct element *element =
        values[1] && values[1] != Py_None ? parse_element(values[1]) : array->element;
    if (!element || !array_ensure_storage(array))
        return NULL;
    Storage *storage;
    struct span within;
    bool contiguous;
    LOCK(array);
    storage = (Storage *)Py_NewRef((PyObject *)array->storage);
    within = (struct span){array->data, array->nbytes};
    contiguous = array_is_contiguous(array, true);
    UNLOCK();
    PyObject *view = contiguous ? array_carve(storage, &within, values[2], values[0], element)
                                : PyErr_Format(package.value_error,
                                               "cannot view %R: it is not contiguous", array);
    Py_DECREF(storage);
    return view;
}

/* Whether every element of a new view lies in its storage, if the first is `offset` bytes in. */
static bool fits_storage(const NDArray *view, size_t offset) {
    if (!view->nbytes)
        return true;
    /* In elements, from the first. The extents' product fits in 63 bits, so nothing overflows. */
    __int128 lowest = 0, highest = 0;
    for (int dim = 0; dim < view->ndim; dim++) {
        __int128 reach = (__int128)(view->shape[dim] - 1) * array_strides(view)[dim];
        *(reach < 0 ? &lowest : &highest) += reach;
    }
    __int128 bits = view->element->bits * view->element->lanes;
    __int128 size = vmmem_block_size(view->storage->block);
    return -lowest <= (__int128)offset * 8 / bits && highest < (size - offset) * 8 / bits;
}

const char alloc_ndarray_doc[] =
    "alloc_ndarray($self, offset, shape, dtype)\n--\n\n"
    "Carve a contiguous :class:`NDArray` at ``offset`` bytes. It keeps the storage alive.\n\n"
    "Views may overlap. The offset must suit the element type, and the view must end within\n"
    ":attr:`nbytes`.";

PyObject *storage_alloc_ndarray(Storage *storage, PyObject *const *args, Py_ssize_t nargs,
                                PyObject *keywords) {
    static struct signature signature = {
        "alloc_ndarray", 3, 3, 3, {"offset", "shape", "dtype"}, {0}};
    PyObject *values[3];
    if (!bind_arguments(&signature, args, nargs, keywords, values))
        return NULL;
    const struct element *element = parse_element(values[2]);
    return element ? array_carve(storage, NULL, values[0], values[1], element) : NULL;
}

/* Callers often read the arguments from another array, one at a time. If that array drops its
 * memory meanwhile, they do not belong together, and so the view is checked against the storage. */
PyObject *py_strided_view(PyObject *Py_UNUSED(module), PyObject *args) {
    Storage *storage;
    unsigned long long offset;
    PyObject *shape, *strides, *dtype;
    const struct element *element;
    struct layout layout;
    if (!PyArg_ParseTuple(args, "O!KOO!O", storage_type, &storage, &offset, &shape, &PyTuple_Type,
                          &strides, &dtype) ||
        !(element = parse_element(dtype)) || !parse_layout(shape, element, &layout))
        return NULL;
    NDArray *view = array_new(&layout);
    if (!view)
        return NULL;
    for (int dim = 0; dim < view->ndim && dim < Py_SIZE(strides); dim++)
        array_strides(view)[dim] = PyLong_AsLongLong(PyTuple_GetItem(strides, dim));
    if (!PyErr_Occurred() && attach(view, storage)) {
        view->data = (char *)((uintptr_t)vmmem_block_data(storage->block) + offset);
        if (fits_storage(view, offset))
            return (PyObject *)view;
        PyErr_Format(package.value_error,
                     "a view of shape %R and strides %R, at offset %llu, does not fit %R", shape,
                     strides, offset, storage);
    }
    Py_DECREF(view);
    return NULL;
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
    {"_drop_memory", (PyCFunction)array_drop_memory, METH_O, NULL},
    {0},
};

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
                             {Py_bf_getbuffer, array_get_buffer},
                             {Py_bf_releasebuffer, array_release_buffer},
                             {0}},
};
