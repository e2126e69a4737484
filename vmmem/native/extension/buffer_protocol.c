/* The buffer protocol. Lanes appear as one more dimension. */
#include "extension.h"

static bool wants(int flags, int request) { return (flags & request) == request; }

static const char *reason_to_refuse(const NDArray *array, int flags) {
    int device_type = array_device(array).type;
    if (device_type != VMMEM_CPU && device_type != VMMEM_PINNED)
        return "it is not in host memory; numpy() makes a copy there";
    if (!array->element->format[0])
        return "the buffer protocol has no format for its dtype; view it as uint8 for the bytes";
    if (array->ndim == MAX_DIMS && array->element->lanes > 1)
        return "its lanes would be one dimension too many";
    if (wants(flags, PyBUF_WRITABLE) && array_is_readonly(array))
        return "it is read-only";

    bool rows = array_is_contiguous(array, true);
    bool columns = array_is_contiguous(array, false) && array->element->lanes == 1;
    if (((!wants(flags, PyBUF_STRIDES) || wants(flags, PyBUF_C_CONTIGUOUS)) && !rows) ||
        (wants(flags, PyBUF_F_CONTIGUOUS) && !columns) ||
        (wants(flags, PyBUF_ANY_CONTIGUOUS) && !rows && !columns))
        return "it is not contiguous in the order that was asked for";
    return NULL;
}

/* The array must be locked. Returns false if there is no memory for the shape. */
static bool fill_view(NDArray *array, Py_buffer *view, int flags) {
    static char no_bytes[1];
    const struct element *element = array->element;
    int ndim = array->ndim + (element->lanes > 1);
    Py_ssize_t itemsize = element->bits / 8;
    Py_ssize_t *shape = PyMem_New(Py_ssize_t, 2 * (size_t)ndim + 1);
    if (!shape)
        return false;
    Py_ssize_t *strides = shape + ndim;
    for (int dim = 0; dim < ndim; dim++) {
        bool lane = dim == array->ndim;
        shape[dim] = lane ? element->lanes : array->shape[dim];
        strides[dim] = lane ? itemsize : array_strides(array)[dim] * element->lanes * itemsize;
    }
    *view = (Py_buffer){
        .buf = array->data ? array->data : no_bytes,
        .obj = Py_NewRef((PyObject *)array),
        .len = (Py_ssize_t)array->nbytes,
        .itemsize = itemsize,
        .readonly = array_is_readonly(array),
        .ndim = wants(flags, PyBUF_ND) ? ndim : 1,
        .format = wants(flags, PyBUF_FORMAT) ? (char *)element->format : NULL,
        .shape = wants(flags, PyBUF_ND) && ndim ? shape : NULL,
        .strides = wants(flags, PyBUF_STRIDES) && ndim ? strides : NULL,
        .internal = shape,
    };
    array->buffer_exports++;
    return true;
}

int array_get_buffer(NDArray *array, Py_buffer *view, int flags) {
    const char *reason;
    bool filled;
    view->obj = NULL;
    LOCK(array);
    reason = reason_to_refuse(array, flags);
    filled = !reason && fill_view(array, view, flags);
    UNLOCK();
    if (reason)
        PyErr_Format(package.buffer_error, "cannot share %R as a buffer: %s", array, reason);
    else if (!filled)
        PyErr_NoMemory();
    return filled ? 0 : -1;
}

void array_release_buffer(NDArray *array, Py_buffer *view) {
    LOCK(array);
    ASSERT(array->buffer_exports > 0);
    array->buffer_exports--;
    UNLOCK();
    PyMem_Free(view->internal);
}
