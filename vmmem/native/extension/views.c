/* Placing a view in a storage. Every view is checked here to lie within its memory. */
#include "extension.h"

/* ---- Alignment ---- */

static bool suits(const void *address, const struct element *element) {
    return ((uintptr_t)address & (element->alignment - 1)) == 0;
}

/* `base` is the address that `offset` counts from: that of the storage, or of an array in it. */
static bool check_alignment(const NDArray *view, const char *base, size_t offset) {
    const struct element *element = view->element;
    if (suits(view->data, element))
        return true;
    if (suits(base, element)) {
        PyErr_Format(package.value_error,
                     "offset %zu is misaligned for %S, whose address must be a multiple of %zu",
                     offset, element->dtype, element->alignment);
        return false;
    }
    const char *start = vmmem_block_data(view->storage->block);
    bool blame_storage = !suits(start, element);
    PyErr_Format(package.value_error,
                 "the %s's address %p is misaligned for %S, whose address must be a multiple of "
                 "%zu; the view would start at %p",
                 blame_storage ? "storage" : "array", blame_storage ? start : base, element->dtype,
                 element->alignment, view->data);
    return false;
}

/* ---- Contiguous views ---- */

bool array_place(NDArray *view, Storage *storage, const struct span *within, size_t offset) {
    if (!array_attach(view, storage))
        return false;
    char *start = vmmem_block_data(storage->block), *base = within ? within->data : start;
    size_t size = vmmem_block_size(storage->block);
    /* The storage may have shrunk, if the array that `within` describes has dropped its memory. */
    if (within)
        size = min_size(within->nbytes, size - min_size(size, (uintptr_t)base - (uintptr_t)start));
    if (offset > size || view->nbytes > size - offset) {
        PyErr_Format(package.value_error,
                     "a view at offset %zu needs %zu bytes, but the %s's size is %zu bytes", offset,
                     view->nbytes, within ? "array" : "storage", size);
        return false;
    }
    view->data = (char *)((uintptr_t)base + offset);
    return check_alignment(view, base, offset);
}

/* A contiguous view at `offset` from the start of `within`, or of the storage if that is NULL. */
static PyObject *carve(Storage *storage, const struct span *within, PyObject *offset,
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

PyObject *array_view(NDArray *array, PyObject *const *args, Py_ssize_t nargs, PyObject *keywords) {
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
    PyObject *view = contiguous ? carve(storage, &within, values[2], values[0], element)
                                : PyErr_Format(package.value_error,
                                               "cannot view %R: it is not contiguous", array);
    Py_DECREF(storage);
    return view;
}

/* ---- Strided views ---- */

Storage *array_placement(NDArray *array, struct placement *placement) {
    if (!array_ensure_storage(array))
        return NULL;
    Storage *storage;
    LOCK(array);
    storage = (Storage *)Py_NewRef((PyObject *)array->storage);
    placement->offset = (uintptr_t)array->data - (uintptr_t)vmmem_block_data(storage->block);
    placement->layout.element = array->element;
    placement->layout.ndim = array->ndim;
    placement->layout.nbytes = array->nbytes;
    for (int dim = 0; dim < array->ndim; dim++) {
        placement->layout.shape[dim] = array->shape[dim];
        placement->strides[dim] = array_strides(array)[dim];
    }
    UNLOCK();
    return storage;
}

NDArray *array_new_strided(const struct layout *layout, const int64_t *strides) {
    NDArray *array = array_new(layout);
    /* A stride that leads to no other element keeps its row-major value. So it cannot overflow
     * when it is turned into bytes, and is never negative, which some consumers refuse. */
    for (int dim = 0; array && array->nbytes && dim < array->ndim; dim++)
        if (array->shape[dim] > 1)
            array_strides(array)[dim] = strides[dim];
    return array;
}

struct reach reach_with_strides(const NDArray *array, const int64_t *strides,
                                int64_t element_size) {
    ASSERT(array->nbytes);
    /* The extents' product fits in 63 bits, so these sums do not overflow. */
    struct reach reach = {0, element_size};
    for (int dim = 0; dim < array->ndim; dim++) {
        __int128 distance = (__int128)(array->shape[dim] - 1) * strides[dim];
        if (distance < 0)
            reach.before -= distance;
        else
            reach.after += distance;
    }
    return reach;
}

struct reach array_reach(const NDArray *array) {
    if (!array->nbytes)
        return (struct reach){0, 0};
    struct reach elements = reach_with_strides(array, array_strides(array), 1);
    /* This is already beyond any memory, and multiplying it could overflow. */
    if ((elements.before | elements.after) >> 80)
        return elements;
    int64_t bits = element_bits(array->element);
    return (struct reach){(elements.before * bits + 7) >> 3, (elements.after * bits + 7) >> 3};
}

/* Neighbours in a packed array share a byte, which a view with gaps could not write alone. */
bool array_splits_bytes(const NDArray *array) {
    return element_bits(array->element) % 8 && !array_is_contiguous(array, true);
}

/* Whether every element of a new view lies in its storage, if the first is `offset` bytes in. */
static bool fits_storage(const NDArray *view, size_t offset) {
    struct reach reach = array_reach(view);
    return reach.before <= offset && offset + reach.after <= vmmem_block_size(view->storage->block);
}

static void refuse_placement(const struct placement *placement, Storage *storage, bool packed) {
    const struct layout *layout = &placement->layout;
    PyObject *shape = tuple_of_ints(layout->shape, layout->ndim);
    PyObject *strides = shape ? tuple_of_ints(placement->strides, layout->ndim) : NULL;
    if (strides && packed)
        PyErr_Format(package.value_error,
                     "a view of packed %S must be contiguous, but this one would have shape %R "
                     "and strides %R",
                     layout->element->dtype, shape, strides);
    else if (strides)
        PyErr_Format(package.value_error,
                     "a view of %S with shape %R and strides %R, at offset %zu, does not fit %R",
                     layout->element->dtype, shape, strides, placement->offset, storage);
    Py_XDECREF(shape);
    Py_XDECREF(strides);
}

NDArray *array_at(Storage *storage, const struct placement *placement) {
    NDArray *view = array_new_strided(&placement->layout, placement->strides);
    if (!view)
        return NULL;
    if (array_attach(view, storage)) {
        view->data = (char *)((uintptr_t)vmmem_block_data(storage->block) + placement->offset);
        bool splits_bytes = array_splits_bytes(view);
        if (!splits_bytes && fits_storage(view, placement->offset))
            return view;
        refuse_placement(placement, storage, splits_bytes);
    }
    Py_DECREF(view);
    return NULL;
}

static NDArray *carve_strided(Storage *storage, PyObject *offset, PyObject *shape,
                              PyObject *strides, const struct element *element) {
    struct placement placement;
    if (!parse_size(offset, "offset", &placement.offset) ||
        !parse_layout(shape, element, &placement.layout) ||
        !parse_strides(strides, placement.layout.ndim, placement.strides))
        return NULL;
    return array_at(storage, &placement);
}

const char alloc_ndarray_doc[] =
    "alloc_ndarray($self, offset, shape, dtype, strides=None)\n--\n\n"
    "Carve an :class:`NDArray` whose first element is at ``offset`` bytes. It keeps the storage\n"
    "alive.\n\n"
    "It is contiguous unless ``strides`` are given. They count elements, and may be negative or\n"
    "zero. Views may overlap. The address must suit the element type, and every element must lie\n"
    "within :attr:`nbytes`.";

PyObject *storage_alloc_ndarray(Storage *storage, PyObject *const *args, Py_ssize_t nargs,
                                PyObject *keywords) {
    enum { OFFSET, SHAPE, DTYPE, STRIDES, COUNT };
    static struct signature signature = {
        "alloc_ndarray", 3, COUNT, COUNT, {"offset", "shape", "dtype", "strides"}, {0}};
    PyObject *values[COUNT];
    const struct element *element;
    if (!bind_arguments(&signature, args, nargs, keywords, values) ||
        !(element = parse_element(values[DTYPE])))
        return NULL;
    if (!values[STRIDES] || values[STRIDES] == Py_None)
        return carve(storage, NULL, values[OFFSET], values[SHAPE], element);
    NDArray *view = carve_strided(storage, values[OFFSET], values[SHAPE], values[STRIDES], element);
    if (!view)
        return NULL;
    const char *start = vmmem_block_data(storage->block);
    if (!check_alignment(view, start, (uintptr_t)view->data - (uintptr_t)start))
        Py_CLEAR(view);
    return (PyObject *)view;
}

/* Like alloc_ndarray, but for any address, since imported memory need not be aligned. */
PyObject *py_strided_view(PyObject *Py_UNUSED(module), PyObject *args) {
    Storage *storage;
    PyObject *offset, *shape, *strides, *dtype;
    const struct element *element;
    if (!PyArg_ParseTuple(args, "O!OOOO", storage_type, &storage, &offset, &shape, &strides,
                          &dtype) ||
        !(element = parse_element(dtype)))
        return NULL;
    return (PyObject *)carve_strided(storage, offset, shape, strides, element);
}
