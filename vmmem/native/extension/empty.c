/* vmmem.empty, vmmem.zeros and Allocator.empty. The usual calls run no Python code. */
#include "extension.h"

/* A call's arguments, each NULL if it was not given. */
struct arguments {
    PyObject *shape, *dtype, *device, *allocator, *alignment, *stream;
    bool zero;
};

/* Whether `stream` is a vmmem.Stream that suits the allocator. A subclass may name another handle.
 */
static bool is_plain_stream_for(PyObject *stream, const Allocator *allocator) {
    if ((PyObject *)Py_TYPE(stream) != package.stream_class || !((Stream *)stream)->handle)
        return false;
    vmmem_device device = vmmem_allocator_get_device(allocator->handle);
    return device.type == VMMEM_PINNED ||
           (device.type == VMMEM_CUDA && device.id == ((Stream *)stream)->device_id);
}

/* Python code resolves or refuses any other stream. */
static bool give_memory_in_python(NDArray *array, Allocator *allocator, size_t alignment, bool zero,
                                  PyObject *stream) {
    PyObject *storage = PyObject_CallFunction(package.allocate_storage, "OnniO", allocator,
                                              (Py_ssize_t)array->nbytes, (Py_ssize_t)alignment,
                                              zero, stream ? stream : Py_None);
    bool placed = storage && array_place(array, (Storage *)storage, NULL, 0);
    Py_XDECREF(storage);
    return placed;
}

static inline bool give_memory(NDArray *array, Allocator *allocator, size_t alignment, bool zero,
                               PyObject *given) {
    Stream *stream = given == Py_None ? NULL : (Stream *)given;
    if (stream && !is_plain_stream_for(given, allocator))
        return give_memory_in_python(array, allocator, alignment, zero, given);
    void *data;
    struct library_call call;
    unsigned flags =
        (zero ? VMMEM_ZERO : 0) | numpy_huge_page_flag(package.huge_page_switch, array->nbytes);
    call_begin(&call, allocator->may_wait || (zero && array->nbytes >= ZERO_WITHOUT_GIL));
    vmmem_status status = vmmem_alloc(allocator->handle, array->nbytes, alignment, flags,
                                      stream ? stream->handle : NULL, &data);
    if (unlikely(call.exception) && status == VMMEM_OK)
        vmmem_free(allocator->handle, data); /* a backend raised, so the caller gets no block */
    if (!call_end(&call, status))
        return false;
    tracemalloc_add(allocator, data, array->nbytes);
    array->data = data;
    array->allocator = (Allocator *)Py_NewRef((PyObject *)allocator);
    array->stream = (Stream *)Py_XNewRef((PyObject *)stream);
    array_track_if_needed(array, allocator);
    return true;
}

static PyObject *allocate(const struct arguments *given) {
    const struct element *element = parse_element(
        given->dtype && given->dtype != Py_None ? given->dtype : package.default_dtype);
    struct layout layout;
    size_t alignment = 64;
    if (!element || !parse_layout(given->shape, element, &layout) ||
        (given->alignment && !parse_size(given->alignment, "alignment", &alignment)))
        return NULL;

    NDArray *array = array_new(&layout);
    if (!array)
        return NULL;
    Allocator *allocator = select_allocator(given->device, given->allocator);
    if (!allocator || !give_memory(array, allocator, alignment, given->zero, given->stream))
        Py_CLEAR(array);
    Py_XDECREF((PyObject *)allocator);
    return (PyObject *)array;
}

#define FUNCTION_SIGNATURE(function)                                                               \
    {function, 1, 3, 6, {"shape", "dtype", "device", "allocator", "alignment", "stream"}, {0}}

static PyObject *bind_and_allocate(struct signature *signature, bool zero, PyObject *const *args,
                                   Py_ssize_t nargs, PyObject *keywords) {
    PyObject *values[6];
    if (!bind_arguments(signature, args, nargs, keywords, values))
        return NULL;
    return allocate(&(struct arguments){values[0], values[1], values[2], values[3], values[4],
                                        values[5], zero});
}

PyObject *py_empty(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs,
                   PyObject *keywords) {
    static struct signature signature = FUNCTION_SIGNATURE("empty");
    return bind_and_allocate(&signature, false, args, nargs, keywords);
}

PyObject *py_zeros(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs,
                   PyObject *keywords) {
    static struct signature signature = FUNCTION_SIGNATURE("zeros");
    return bind_and_allocate(&signature, true, args, nargs, keywords);
}

PyObject *allocator_empty(Allocator *allocator, PyObject *const *args, Py_ssize_t nargs,
                          PyObject *keywords) {
    enum { SHAPE, DTYPE, ALIGNMENT, ZERO, STREAM, COUNT };
    static struct signature signature = {
        "empty", 1, 2, COUNT, {"shape", "dtype", "alignment", "zero", "stream"}, {0}};
    PyObject *values[COUNT];
    int zero = 0;
    if (!bind_arguments(&signature, args, nargs, keywords, values) ||
        (values[ZERO] && (zero = PyObject_IsTrue(values[ZERO])) < 0))
        return NULL;
    return allocate(&(struct arguments){values[SHAPE], values[DTYPE], NULL, (PyObject *)allocator,
                                        values[ALIGNMENT], values[STREAM], zero});
}
