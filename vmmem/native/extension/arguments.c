/* Converting between Python arguments and checked C values. Parsing may run Python code. */
#include "extension.h"

bool clear_ordinary_exception(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    PyErr_Clear();
    return true;
}

/* This is tuple.__new__(Device, ...). Device.__new__ is Python code, where Ctrl-C could strike. */
PyObject *device_object(vmmem_device device) {
    newfunc new_tuple = (newfunc)PyType_GetSlot(&PyTuple_Type, Py_tp_new);
    PyObject *args = Py_BuildValue("((ii))", device.type, device.id);
    PyObject *object = args ? new_tuple((PyTypeObject *)package.device_class, args, NULL) : NULL;
    Py_XDECREF(args);
    return object;
}

/* ---- Keywords ---- */

static int parameter_index(struct signature *signature, PyObject *keyword) {
    for (int index = 0; index < signature->count; index++)
        if (load_relaxed(&signature->interned[index]) == keyword)
            return index;
    for (int index = 0; index < signature->count; index++) {
        if (PyUnicode_CompareWithASCIIString(keyword, signature->names[index]) != 0)
            continue;
        if (!signature->interned[index] &&
            !(signature->interned[index] = PyUnicode_InternFromString(signature->names[index])))
            PyErr_Clear();
        return index;
    }
    return -1;
}

bool bind_arguments(struct signature *signature, PyObject *const *args, Py_ssize_t nargs,
                    PyObject *keywords, PyObject **values) {
    ASSERT(signature->required <= signature->positional &&
           signature->positional <= signature->count);
    if (nargs > signature->positional) {
        PyErr_Format(package.type_error, "%s() takes at most %d positional arguments, got %zd",
                     signature->function, signature->positional, nargs);
        return false;
    }
    for (int index = 0; index < signature->count; index++)
        values[index] = index < nargs ? args[index] : NULL;

    for (Py_ssize_t given = 0; keywords && given < Py_SIZE(keywords); given++) {
        PyObject *keyword = PyTuple_GetItem(keywords, given);
        int index = parameter_index(signature, keyword);
        if (index < 0 || values[index]) {
            PyErr_Format(package.type_error, "%s() got %s argument %R", signature->function,
                         index < 0 ? "an unexpected keyword" : "multiple values for", keyword);
            return false;
        }
        values[index] = args[nargs + given];
    }
    for (Py_ssize_t index = nargs; index < signature->required; index++) {
        if (!values[index]) {
            PyErr_Format(package.type_error, "%s() is missing the argument '%s'",
                         signature->function, signature->names[index]);
            return false;
        }
    }
    return true;
}

/* ---- Sizes ---- */

enum count_problem { COUNT_OK, COUNT_NOT_INTEGER, COUNT_NEGATIVE, COUNT_TOO_LARGE, COUNT_RAISED };

static enum count_problem read_integer(PyObject *value, bool may_be_negative, int64_t *integer) {
    if (!PyLong_CheckExact(value) && (PyBool_Check(value) || !PyIndex_Check(value)))
        return COUNT_NOT_INTEGER;
    int overflow;
    *integer = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (*integer >= 0)
        return COUNT_OK;
    if (!PyErr_Occurred()) {
        if (overflow <= 0 && !may_be_negative)
            return COUNT_NEGATIVE;
        return overflow ? COUNT_TOO_LARGE : COUNT_OK;
    }
    if (!PyErr_ExceptionMatches(PyExc_TypeError))
        return COUNT_RAISED;
    PyErr_Clear();
    return COUNT_NOT_INTEGER;
}

static bool refuse(enum count_problem problem, const char *name, const char *kind,
                   PyObject *value) {
    if (problem == COUNT_NOT_INTEGER)
        PyErr_Format(package.type_error, "%s must be %s, got %R", name, kind, value);
    else if (problem == COUNT_NEGATIVE)
        PyErr_Format(package.value_error, "%s must not be negative, got %R", name, value);
    else if (problem == COUNT_TOO_LARGE)
        PyErr_Format(package.value_error, "%s %R is too large: sizes must fit in 63 bits", name,
                     value);
    return false;
}

bool parse_size(PyObject *value, const char *name, size_t *size) {
    int64_t count = 0;
    enum count_problem problem = read_integer(value, false, &count);
    *size = (size_t)count;
    return problem == COUNT_OK || refuse(problem, name, "an integer", value);
}

PyObject *py_as_size(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *value;
    const char *name;
    size_t size;
    if (!PyArg_ParseTuple(args, "Os", &value, &name) || !parse_size(value, name, &size))
        return NULL;
    return PyLong_FromSize_t(size);
}

/* ---- Shapes ---- */

/* Makes a copy, because an extent's __index__ could change a list. A lone value is one extent. */
static PyObject *as_extents(PyObject *shape) {
    if (PyUnicode_Check(shape) || PyBytes_Check(shape) || !PySequence_Check(shape))
        return PyTuple_Pack(1, shape);
    Py_ssize_t length = PySequence_Size(shape);
    if (length < 0)
        return clear_ordinary_exception() ? PyTuple_Pack(1, shape) : NULL;
    PyObject *extents = PyTuple_New(length > MAX_DIMS ? MAX_DIMS + 1 : length);
    for (Py_ssize_t index = 0; extents && index < Py_SIZE(extents); index++) {
        PyObject *extent = PySequence_GetItem(shape, index);
        if (!extent || PyTuple_SetItem(extents, index, extent) < 0)
            Py_CLEAR(extents);
    }
    return extents;
}

/* Reads one integer for each dimension. Returns how many there were, or -1 on an error. */
static inline int parse_dimensions(PyObject *given, const char *name, bool may_be_negative,
                                   int64_t *values) {
    PyObject *items = PyTuple_CheckExact(given) ? Py_NewRef(given) : as_extents(given);
    if (!items)
        return -1;
    if (Py_SIZE(items) > MAX_DIMS) {
        Py_DECREF(items);
        PyErr_Format(package.value_error, "%s has more than %d dimensions: %.200R", name, MAX_DIMS,
                     given);
        return -1;
    }
    int ndim = (int)Py_SIZE(items);
    enum count_problem problem = COUNT_OK;
    for (int dim = 0; problem == COUNT_OK && dim < ndim; dim++)
        problem = read_integer(PyTuple_GetItem(items, dim), may_be_negative, &values[dim]);
    Py_DECREF(items);
    if (problem == COUNT_OK)
        return ndim;
    refuse(problem, name, "an integer or a sequence of integers", given);
    return -1;
}

bool measure_layout(struct layout *layout) {
    /* Extents of zero are left out of the product, because the strides must still fit. */
    int64_t elements = 1;
    bool empty = false;
    for (int dim = 0; dim < layout->ndim; dim++) {
        ASSERT(layout->shape[dim] >= 0);
        if (layout->shape[dim] == 0)
            empty = true;
        else if (__builtin_mul_overflow(elements, layout->shape[dim], &elements))
            return false;
    }
    /* A packed array must fit when it is unpacked, too. */
    const struct element *element = layout->element;
    int64_t lanes, unpacked_bytes;
    if (__builtin_mul_overflow(elements, (int64_t)element->lanes, &lanes) ||
        __builtin_mul_overflow(lanes, (int64_t)element->alignment, &unpacked_bytes))
        return false;
    layout->nbytes = empty ? 0 : (size_t)(((__uint128_t)(uint64_t)lanes * element->bits + 7) / 8);
    return true;
}

bool parse_layout(PyObject *shape, const struct element *element, struct layout *layout) {
    layout->element = element;
    layout->ndim = parse_dimensions(shape, "shape", false, layout->shape);
    return layout->ndim >= 0 &&
           (measure_layout(layout) || refuse(COUNT_TOO_LARGE, "shape", NULL, shape));
}

bool parse_strides(PyObject *given, int ndim, int64_t *strides) {
    int count = parse_dimensions(given, "strides", true, strides);
    if (count >= 0 && count != ndim)
        PyErr_Format(package.value_error, "strides %R do not match a shape of %d dimension(s)",
                     given, ndim);
    return count == ndim;
}

bool parse_new_shape(PyObject *const *args, Py_ssize_t nargs, struct layout *layout) {
    ASSERT(nargs > 0);
    if (nargs == 1 && !PyLong_CheckExact(args[0])) {
        layout->ndim = parse_dimensions(args[0], "shape", true, layout->shape);
        return layout->ndim >= 0;
    }
    if (nargs > MAX_DIMS) {
        PyErr_Format(package.value_error, "shape has more than %d dimensions", MAX_DIMS);
        return false;
    }
    layout->ndim = (int)nargs;
    for (int dim = 0; dim < layout->ndim; dim++) {
        enum count_problem problem = read_integer(args[dim], true, &layout->shape[dim]);
        if (problem != COUNT_OK)
            return refuse(problem, "an extent of the shape", "an integer", args[dim]);
    }
    return true;
}

/* ---- Data types ---- */

const struct element *parse_element(PyObject *dtype) {
    /* Only the GIL keeps these two in step, so a free-threaded build leaves them NULL. */
    static PyObject *last_dtype;
    static const struct element *last_element;
    ASSERT(dtype);
    if (dtype == last_dtype)
        return last_element;

    /* The table holds only spellings whose meaning cannot change. A DataType is looked up as a
     * plain string, which avoids its Python __eq__. */
    PyObject *key = PyUnicode_Check(dtype) ? PyUnicode_FromObject(dtype) : Py_NewRef(dtype);
    PyObject *known = key ? dict_get(package.elements, key) : NULL;
    Py_XDECREF(key);
    if (known) {
        const struct element *element = PyCapsule_GetPointer(known, NULL);
        Py_DECREF(known);
        if (!FREE_THREADED) {
            PyObject *previous = last_dtype;
            last_element = element;
            last_dtype = Py_NewRef(dtype);
            Py_XDECREF(previous);
        }
        return element;
    }
    if (!clear_ordinary_exception()) /* an unhashable dtype gets a better error below */
        return NULL;
    PyObject *found = PyObject_CallFunctionObjArgs(package.find_element, dtype, NULL);
    const struct element *element = found ? PyCapsule_GetPointer(found, NULL) : NULL;
    Py_XDECREF(found);
    return element;
}

const struct element *element_of_code(int code, int bits, int lanes) {
    PyObject *found = PyObject_CallFunction(package.element_of_code, "iii", code, bits, lanes);
    const struct element *element = found ? PyCapsule_GetPointer(found, NULL) : NULL;
    Py_XDECREF(found);
    return element;
}

PyObject *py_make_element(PyObject *Py_UNUSED(module), PyObject *args) {
    struct element parsed = {0};
    const char *format;
    if (!PyArg_ParseTuple(args, "ObbHs", &parsed.dtype, &parsed.code, &parsed.bits, &parsed.lanes,
                          &format))
        return NULL;
    struct element *element = malloc(sizeof *element);
    if (!element)
        return PyErr_NoMemory();
    snprintf(parsed.format, sizeof parsed.format, "%s", format);
    parsed.alignment = parsed.bits < 8 ? 1 : parsed.bits / 8;
    ASSERT(is_power_of_two(parsed.alignment) && parsed.lanes > 0);
    Py_INCREF(parsed.dtype);
    *element = parsed;
    return PyCapsule_New(element, NULL, NULL);
}
