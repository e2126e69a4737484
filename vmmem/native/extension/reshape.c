/* NDArray.reshape, which finds strides for a new shape and never copies. */
#include "extension.h"

/* Fills in the extent that is -1, if there is one. Returns whether the shape then has `size`
 * elements. */
static bool complete_shape(struct layout *layout, int64_t size) {
    int64_t known = 1, *unknown = NULL;
    for (int dim = 0; dim < layout->ndim; dim++) {
        if (layout->shape[dim] == -1 && !unknown)
            unknown = &layout->shape[dim];
        else if (layout->shape[dim] < 0 ||
                 __builtin_mul_overflow(known, layout->shape[dim], &known))
            return false;
    }
    if (!unknown)
        return known == size;
    if (known == 0 || size % known)
        return false;
    *unknown = size / known;
    return true;
}

/* Both shapes are read from their last dimension. A *run* is a stretch of the old dimensions that
 * one stride steps through, as if they were a single one. The new dimensions can divide a run up in
 * any way, but none can reach from one run into the next. */
static bool find_strides(const struct placement *from, struct placement *view) {
    ASSERT(from->layout.nbytes > 0);
    int old = from->layout.ndim - 1;
    /* What is left of the present run: a number of steps, and the length of each. */
    int64_t steps = 1;
    __int128 stride = 1;
    for (int dim = view->layout.ndim - 1; dim >= 0; dim--) {
        int64_t extent = view->layout.shape[dim];
        for (; steps % extent; old--) {
            ASSERT(old >= 0);
            if (steps == 1)
                stride = from->strides[old];
            else if (from->layout.shape[old] > 1 && from->strides[old] != stride * steps)
                return false;
            steps *= from->layout.shape[old];
        }
        view->strides[dim] = extent > 1 ? (int64_t)stride : 0;
        stride *= extent;
        steps /= extent;
    }
    return true;
}

static NDArray *reshape(NDArray *array, Storage *storage, const struct placement *from,
                        struct placement *view) {
    int64_t size = 1;
    for (int dim = 0; dim < from->layout.ndim; dim++)
        size *= from->layout.shape[dim];
    const char *problem;
    if (!complete_shape(&view->layout, size))
        problem = "the number of elements must stay the same, and only one extent may be -1";
    else if (!measure_layout(&view->layout))
        problem = "sizes must fit in 63 bits";
    else if (size && !find_strides(from, view))
        problem = "its strides would need a copy, which x.copyto(x.device) makes";
    else
        return array_at(storage, view);
    PyObject *shape = tuple_of_ints(view->layout.shape, view->layout.ndim);
    if (shape)
        PyErr_Format(package.value_error, "cannot reshape %R to %R: %s", array, shape, problem);
    Py_XDECREF(shape);
    return NULL;
}

/* It must take no keyword. np.reshape(x, shape) calls it with `order`, and on the TypeError goes on
 * to make a NumPy array, as its callers expect. */
PyObject *array_reshape(NDArray *array, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs == 0)
        return PyErr_Format(package.type_error, "reshape() is missing the argument 'shape'");
    struct placement from, view;
    if (!parse_new_shape(args, nargs, &view.layout))
        return NULL;
    Storage *storage = array_placement(array, &from);
    if (!storage)
        return NULL;
    view.layout.element = from.layout.element;
    view.offset = from.offset;
    NDArray *reshaped = reshape(array, storage, &from, &view);
    Py_DECREF(storage);
    return (PyObject *)reshaped;
}
