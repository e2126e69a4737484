/* The copy that an executor makes for each token: a few rows, within pageable memory, with nothing
 * to convert. Choosing how to copy would take Python many times as long as the copy itself. Any
 * other case, and every error, is left to vmmem/storage/copies.py. */
#include "extension.h"

/* Beyond these, NumPy's loops are worth their set-up, and they let other threads run. */
enum { MOST_BYTES = 128 * 1024, MOST_ROWS = 1024 };

/* The elements of one side. Its strides are in bytes. */
struct side {
    char *data;
    int64_t strides[MAX_DIMS];
};

static struct side *describe(const NDArray *array, struct side *side) {
    side->data = array->data;
    for (int dim = 0; dim < array->ndim; dim++)
        side->strides[dim] = array_strides(array)[dim] * (element_bits(array->element) / 8);
    return side;
}

struct bounds {
    uintptr_t start, end;
};

static struct bounds bounds_of(const struct side *side, const NDArray *like) {
    struct reach reach = reach_with_strides(like, side->strides, element_bits(like->element) / 8);
    uintptr_t first = (uintptr_t)side->data;
    return (struct bounds){first - (uintptr_t)reach.before, first + (uintptr_t)reach.after};
}

struct rows {
    const int64_t *shape, *to_strides, *from_strides;
    int ndim; /* outside a row */
    size_t width;
};

static void copy_rows(const struct rows *rows, int dim, char *to, const char *from) {
    if (dim == rows->ndim) {
        memcpy(to, from, rows->width);
        return;
    }
    for (int64_t index = 0; index < rows->shape[dim]; index++)
        copy_rows(rows, dim + 1, to + index * rows->to_strides[dim],
                  from + index * rows->from_strides[dim]);
}

/* `from` has the target's shape and dtype. */
static bool copy_if_apart(const NDArray *target, const struct side *from) {
    struct side to;
    struct bounds written = bounds_of(describe(target, &to), target),
                  read = bounds_of(from, target);
    if (written.start < read.end && read.start < written.end)
        return false;
    struct rows rows = {target->shape, to.strides, from->strides, target->ndim,
                        (size_t)element_bits(target->element) / 8};
    for (int dim = rows.ndim - 1; dim >= 0; dim--, rows.ndim--) {
        bool follows =
            to.strides[dim] == (int64_t)rows.width && from->strides[dim] == to.strides[dim];
        if (!follows && target->shape[dim] > 1)
            break;
        rows.width *= (size_t)target->shape[dim];
    }
    if (target->nbytes > MOST_ROWS * rows.width)
        return false;
    copy_rows(&rows, 0, to.data, from->data);
    return true;
}

static bool has_shape(const NDArray *array, int ndim, const int64_t *shape) {
    return ndim == array->ndim &&
           (!ndim || memcmp(shape, array->shape, (size_t)ndim * sizeof *shape) == 0);
}

/* A view that no other thread can see, so that its memory stays and it needs no lock. */
static NDArray *own_view(PyObject *array) {
    return (NDArray *)array_subscript((NDArray *)array, Py_Ellipsis);
}

static bool is_awake_on_cpu(const NDArray *array) {
    return array_device(array).type == VMMEM_CPU &&
           vmmem_check_awake(array_device(array), array->data) == VMMEM_OK;
}

static bool copy_from_array(const NDArray *target, PyObject *given) {
    NDArray *src = own_view(given);
    struct side from;
    bool copied = src && src->element == target->element && is_awake_on_cpu(src) &&
                  has_shape(target, src->ndim, src->shape) &&
                  copy_if_apart(target, describe(src, &from));
    Py_XDECREF((PyObject *)src);
    return copied;
}

static bool copy_from_numpy(const NDArray *target, PyObject *given) {
    Py_buffer src;
    if (target->element->lanes > 1 || !target->element->format[0] ||
        PyObject_GetBuffer(given, &src, PyBUF_RECORDS_RO) < 0)
        return false;
    bool suits =
        strcmp(src.format, target->element->format) == 0 && has_shape(target, src.ndim, src.shape);
    struct side from;
    from.data = src.buf;
    for (int dim = 0; suits && dim < src.ndim; dim++)
        from.strides[dim] = src.strides[dim];
    bool copied = suits && copy_if_apart(target, &from);
    PyBuffer_Release(&src);
    return copied;
}

/* Takes the target and the source, and returns whether it has made the copy. */
PyObject *py_copy_if_small(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 2 || !PyObject_TypeCheck(args[0], array_type))
        return PyErr_Format(package.type_error, "expected an NDArray and a source");
    PyObject *kind = (PyObject *)Py_TYPE(args[1]);
    if (kind != package.array_class && kind != package.numpy_array_class)
        Py_RETURN_FALSE;
    NDArray *target = own_view(args[0]);
    bool copied =
        target && target->nbytes && target->nbytes <= MOST_BYTES &&
        element_bits(target->element) % 8 == 0 && !array_is_readonly(target) &&
        is_awake_on_cpu(target) &&
        (kind == package.array_class ? copy_from_array : copy_from_numpy)(target, args[1]);
    Py_XDECREF((PyObject *)target);
    return clear_ordinary_exception() ? PyBool_FromLong(copied) : NULL;
}
