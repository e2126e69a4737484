/* NumPy's basic indexing: integers, slices, one Ellipsis, and None. The result is always a view. */
#include "extension.h"

/* The view that an index selects, as it is built from left to right. */
struct selection {
    const struct placement *from;
    int used; /* dimensions of `from` */
    struct placement view;
    int64_t first; /* the view's first element, counted from that of `from` */
};

static void add_dimension(struct selection *selection, int64_t extent, int64_t stride) {
    int dim = selection->view.layout.ndim++;
    ASSERT(dim < MAX_DIMS);
    selection->view.layout.shape[dim] = extent;
    selection->view.strides[dim] = stride;
}

static void keep_dimensions(struct selection *selection, int count) {
    const struct placement *from = selection->from;
    ASSERT(count >= 0 && selection->used + count <= from->layout.ndim);
    for (; count; count--, selection->used++)
        add_dimension(selection, from->layout.shape[selection->used],
                      from->strides[selection->used]);
}

static bool take_slice(struct selection *selection, PyObject *slice) {
    Py_ssize_t start, stop, step = 1;
    if (PySlice_Unpack(slice, &start, &stop, &step) < 0) {
        if (PyErr_ExceptionMatches(PyExc_TypeError)) {
            PyErr_Clear();
            PyErr_Format(package.type_error, "slice indices must be integers or None, got %.200R",
                         slice);
        } else if (PyErr_ExceptionMatches(PyExc_ValueError) && step == 0) {
            PyErr_SetString(package.value_error, "slice step cannot be zero");
        }
        return false;
    }
    int dim = selection->used++;
    int64_t stride = selection->from->strides[dim];
    int64_t count = PySlice_AdjustIndices(selection->from->layout.shape[dim], &start, &stop, step);
    /* Only a start or a step that leads to an element is small enough to multiply. */
    selection->first += count > 0 ? start * stride : 0;
    add_dimension(selection, count, count > 1 ? step * stride : stride);
    return true;
}

static bool refuse_item(PyObject *item) {
    PyErr_Format(package.index_error,
                 "only integers, slices, ... and None are valid indices, got %.200R. Lists, arrays "
                 "and booleans would need a copy: use them on np.asarray(x) or x.numpy()",
                 item);
    return false;
}

/* A boolean is a mask to NumPy, not a position. NumPy 2.0's own still has __index__. */
static bool is_boolean(PyObject *item) {
    PyObject *name = PyType_GetName(Py_TYPE(item));
    bool boolean = name && PyUnicode_CompareWithASCIIString(name, "bool") == 0;
    Py_XDECREF(name);
    return boolean;
}

static bool take_integer(struct selection *selection, PyObject *item) {
    if (!PyLong_CheckExact(item) && (!PyIndex_Check(item) || is_boolean(item)))
        return refuse_item(item);
    int overflow;
    int64_t position = PyLong_AsLongLongAndOverflow(item, &overflow);
    if (position == -1 && PyErr_Occurred()) {
        if (!PyErr_ExceptionMatches(PyExc_TypeError))
            return false;
        PyErr_Clear(); /* an array has __index__, whatever its shape */
        return refuse_item(item);
    }
    int dim = selection->used++;
    int64_t extent = selection->from->layout.shape[dim];
    if (overflow || position < -extent || position >= extent) {
        PyErr_Format(package.index_error, "index %S is out of bounds for axis %d with size %lld",
                     item, dim, (long long)extent);
        return false;
    }
    selection->first +=
        (position < 0 ? position + extent : position) * selection->from->strides[dim];
    return true;
}

/* Returns how many of the array's dimensions the items leave unnamed, or -1 on an error. */
static int count_unnamed(PyObject *const *items, int count, int ndim) {
    int slices = 0, new_axes = 0, ellipses = 0;
    for (int index = 0; index < count; index++) {
        slices += PySlice_Check(items[index]);
        new_axes += items[index] == Py_None;
        ellipses += items[index] == Py_Ellipsis;
    }
    int named = count - new_axes - ellipses, result_ndim = ndim - (named - slices) + new_axes;
    if (ellipses > 1)
        PyErr_SetString(package.index_error, "an index can only have a single ellipsis ('...')");
    else if (named > ndim)
        PyErr_Format(package.index_error,
                     "too many indices for array: array is %d-dimensional, but %d were indexed",
                     ndim, named);
    else if (result_ndim > MAX_DIMS)
        PyErr_Format(package.index_error, "the index would give %d dimensions, more than %d",
                     result_ndim, MAX_DIMS);
    else
        return ndim - named;
    return -1;
}

static bool take_items(struct selection *selection, PyObject *const *items, int count) {
    int ndim = selection->from->layout.ndim, unnamed = count_unnamed(items, count, ndim);
    if (unnamed < 0)
        return false;
    for (int index = 0; index < count; index++) {
        PyObject *item = items[index];
        if (item == Py_None)
            add_dimension(selection, 1, 0);
        else if (item == Py_Ellipsis)
            keep_dimensions(selection, unnamed);
        else if (!(PySlice_Check(item) ? take_slice : take_integer)(selection, item))
            return false;
    }
    keep_dimensions(selection, ndim - selection->used);
    return true;
}

static bool take_index(struct selection *selection, PyObject *index) {
    if (!PyTuple_CheckExact(index) && !PyTuple_Check(index))
        return take_items(selection, &index, 1);
    /* The longest valid index removes every dimension, adds as many, and has an Ellipsis. */
    enum { MAX_ITEMS = 2 * MAX_DIMS + 1 };
    PyObject *items[MAX_ITEMS];
    if (Py_SIZE(index) > MAX_ITEMS) {
        PyErr_Format(package.index_error, "too many indices for array: %zd", Py_SIZE(index));
        return false;
    }
    int count = (int)Py_SIZE(index);
    for (int position = 0; position < count; position++)
        items[position] = PyTuple_GetItem(index, position);
    return take_items(selection, items, count);
}

/* Works out the view's size and offset, once its shape is known. */
static bool finish(struct selection *selection, PyObject *index) {
    struct layout *layout = &selection->view.layout;
    int64_t bits = element_bits(layout->element), elements = 1;
    for (int dim = 0; dim < layout->ndim; dim++)
        elements *= layout->shape[dim];
    layout->nbytes = (size_t)(((__int128)elements * bits + 7) >> 3);
    /* A view of nothing stays where its array is. Its "first element" may be outside the storage.
     */
    __int128 first_bit = elements ? (__int128)selection->first * bits : 0;
    if (first_bit & 7) {
        PyErr_Format(package.value_error,
                     "a view of packed %S must start on a byte, but the index %R selects from "
                     "element %lld on",
                     layout->element->dtype, index, (long long)selection->first);
        return false;
    }
    selection->view.offset = selection->from->offset + (size_t)(first_bit >> 3);
    return true;
}

PyObject *array_subscript(NDArray *array, PyObject *index) {
    struct placement from;
    Storage *storage = array_placement(array, &from);
    if (!storage)
        return NULL;
    /* An initializer would clear a kilobyte of extents and strides that are never read. */
    struct selection selection;
    selection.from = &from;
    selection.used = selection.view.layout.ndim = 0;
    selection.first = 0;
    selection.view.layout.element = from.layout.element;
    NDArray *view = take_index(&selection, index) && finish(&selection, index)
                        ? array_at(storage, &selection.view)
                        : NULL;
    Py_DECREF(storage);
    return (PyObject *)view;
}

Py_ssize_t array_length(NDArray *array) {
    Py_ssize_t length;
    LOCK(array);
    length = array->ndim ? array->shape[0] : -1;
    UNLOCK();
    if (length < 0)
        PyErr_SetString(package.type_error, "an array with no dimensions has no length");
    return length;
}
