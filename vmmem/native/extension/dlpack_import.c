/* Checking another library's DLPack tensor, and making an array that owns it. */
#include "dlpack.h"

/* ---- Capsules ----
 *
 * Whoever consumes a capsule may free its tensor at any time afterwards. So the tensor is read,
 * and the capsule is renamed, only with the capsule locked. */

static const char LEGACY_USED[] = "used_" LEGACY, VERSIONED_USED[] = "used_" VERSIONED;

static void call_legacy_deleter(void *context, void *Py_UNUSED(data)) {
    struct dl_legacy *managed = context;
    if (managed->deleter)
        managed->deleter(managed);
}

static void call_versioned_deleter(void *context, void *Py_UNUSED(data)) {
    struct dl_versioned *managed = context;
    if (managed->deleter)
        managed->deleter(managed);
}

struct opened open_versioned(struct dl_versioned *managed) {
    if (managed->major != DL_MAJOR)
        return (struct opened){
            .state = OTHER_VERSION, .major = managed->major, .minor = managed->minor};
    return (struct opened){.state = USABLE,
                           .managed = managed,
                           .tensor = managed->tensor,
                           .flags = managed->flags,
                           .deleter = call_versioned_deleter,
                           .used_name = VERSIONED_USED};
}

/* The capsule must be locked. */
static struct opened open_capsule(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, LEGACY)) {
        struct dl_legacy *managed = PyCapsule_GetPointer(capsule, LEGACY);
        return (struct opened){.state = USABLE,
                               .managed = managed,
                               .tensor = managed->tensor,
                               .deleter = call_legacy_deleter,
                               .used_name = LEGACY_USED};
    }
    if (PyCapsule_IsValid(capsule, VERSIONED))
        return open_versioned(PyCapsule_GetPointer(capsule, VERSIONED));
    bool consumed =
        PyCapsule_IsValid(capsule, LEGACY_USED) || PyCapsule_IsValid(capsule, VERSIONED_USED);
    return (struct opened){.state = consumed ? CONSUMED : NOT_DLPACK};
}

PyObject *raise_unusable(PyObject *capsule, const struct opened *opened) {
    ASSERT(opened->state != USABLE && (capsule || opened->state == OTHER_VERSION));
    if (opened->state == OTHER_VERSION)
        return PyErr_Format(package.buffer_error,
                            "DLPack version %u.%u is not supported; only 1.x is", opened->major,
                            opened->minor);
    if (opened->state == CONSUMED)
        return PyErr_Format(package.value_error, "obj %R was already consumed", capsule);
    return PyErr_Format(package.type_error,
                        "obj must have __dlpack__ or be a DLPack capsule, got %.200R", capsule);
}

/* ---- Checks ---- */

static bool has_readable_shape(const struct dl_tensor *tensor) {
    return tensor->ndim == 0 || (tensor->ndim > 0 && tensor->ndim <= MAX_DIMS && tensor->shape);
}

bool check_ndim(const struct dl_tensor *tensor) {
    if (has_readable_shape(tensor))
        return true;
    PyErr_Format(package.buffer_error, "the DLPack tensor has ndim %d%s", tensor->ndim,
                 tensor->shape ? ", outside 0 to 64" : " and no shape");
    return false;
}

static void *refuse(const struct opened *opened, const struct element *element,
                    const char *problem) {
    const struct dl_tensor *tensor = &opened->tensor;
    PyObject *shape = tuple_of_ints(tensor->shape, tensor->ndim);
    PyObject *strides = !shape            ? NULL
                        : tensor->strides ? tuple_of_ints(tensor->strides, tensor->ndim)
                                          : Py_NewRef(Py_None);
    if (strides)
        PyErr_Format(package.buffer_error,
                     "the DLPack tensor of %S at %p, with shape %R and strides %R, %s",
                     element->dtype, tensor->data, shape, strides, problem);
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    return NULL;
}

static bool read_layout(const struct dl_tensor *tensor, struct layout *layout) {
    layout->ndim = tensor->ndim;
    for (int dim = 0; dim < tensor->ndim; dim++)
        if ((layout->shape[dim] = tensor->shape[dim]) < 0)
            return false;
    return measure_layout(layout);
}

static bool is_in_address_space(const struct dl_tensor *tensor, struct reach reach) {
    __int128 first = (__int128)(uintptr_t)tensor->data + tensor->byte_offset;
    return tensor->data && first - reach.before > 0 && first + reach.after <= INT64_MAX;
}

/* An array with the tensor's address, shape and strides, but no storage yet. */
static NDArray *describe(const struct opened *opened) {
    const struct dl_tensor *tensor = &opened->tensor;
    struct layout layout;
    if (!check_ndim(tensor) ||
        !(layout.element = element_of_code(tensor->code, tensor->bits, tensor->lanes)))
        return NULL;
    if (opened->flags & DL_SUBBYTE_PADDED && tensor->bits < 8)
        return refuse(opened, layout.element, "pads each value to a byte; only packed is known");
    if (!read_layout(tensor, &layout))
        return refuse(opened, layout.element, "is too large, or has a negative extent");
    NDArray *array =
        tensor->strides ? array_new_strided(&layout, tensor->strides) : array_new(&layout);
    if (!array)
        return NULL;
    array->data = (char *)((uintptr_t)tensor->data + tensor->byte_offset);
    const char *problem = NULL;
    if (array_splits_bytes(array))
        problem = "is packed, and so must be contiguous";
    else if (array->nbytes && !is_in_address_space(tensor, array_reach(array)))
        problem = "does not lie in the address space";
    if (!problem)
        return array;
    Py_DECREF(array);
    return refuse(opened, layout.element, problem);
}

/* ---- Taking the tensor over ---- */

static bool wrap(const struct opened *opened, const NDArray *array, vmmem_device device,
                 Storage *storage) {
    struct reach reach = array_reach(array);
    return vmmem_block_wrap(device, (void *)((uintptr_t)array->data - (size_t)reach.before),
                            (size_t)(reach.before + reach.after), opened->deleter, opened->managed,
                            &storage->block) == VMMEM_OK;
}

/* Gives the storage a block that owns the tensor. Another thread may have consumed the capsule. */
static bool consume(const struct opened *opened, PyObject *capsule, const NDArray *array,
                    vmmem_device device, Storage *storage) {
    if (!capsule)
        return wrap(opened, array, device, storage) || raise_library_error();
    struct opened now;
    LOCK(capsule);
    now = open_capsule(capsule);
    if (now.state == USABLE && wrap(&now, array, device, storage))
        PyCapsule_SetName(capsule, now.used_name);
    UNLOCK();
    return storage->block ||
           (now.state == USABLE ? raise_library_error() : raise_unusable(capsule, &now));
}

PyObject *import_tensor(const struct opened *opened, PyObject *capsule, vmmem_device device,
                        PyObject *streams) {
    ASSERT(opened->state == USABLE);
    NDArray *array = describe(opened);
    Storage *storage = array ? storage_new() : NULL;
    if (storage && consume(opened, capsule, array, device, storage)) {
        storage->readonly = opened->flags & DL_READ_ONLY;
        if (streams != Py_None)
            storage_set_streams(storage, streams);
        bool attached = array_attach(array, storage);
        ASSERT(attached);
    } else {
        Py_CLEAR(array);
    }
    Py_XDECREF((PyObject *)storage);
    return (PyObject *)array;
}

PyObject *py_capsule_device(PyObject *Py_UNUSED(module), PyObject *capsule) {
    struct opened opened;
    LOCK(capsule);
    opened = open_capsule(capsule);
    UNLOCK();
    return opened.state == USABLE
               ? Py_BuildValue("ii", opened.tensor.device_type, opened.tensor.device_id)
               : raise_unusable(capsule, &opened);
}

PyObject *py_import_capsule(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule, *streams;
    vmmem_device device;
    if (!PyArg_ParseTuple(args, "O(ii)O", &capsule, &device.type, &device.id, &streams))
        return NULL;
    struct opened opened;
    int64_t shape[MAX_DIMS], strides[MAX_DIMS];
    LOCK(capsule);
    opened = open_capsule(capsule);
    struct dl_tensor *tensor = &opened.tensor;
    if (tensor->ndim && has_readable_shape(tensor)) {
        size_t nbytes = (size_t)tensor->ndim * sizeof(int64_t);
        tensor->shape = memcpy(shape, tensor->shape, nbytes);
        if (tensor->strides)
            tensor->strides = memcpy(strides, tensor->strides, nbytes);
    }
    UNLOCK();
    return opened.state == USABLE ? import_tensor(&opened, capsule, device, streams)
                                  : raise_unusable(capsule, &opened);
}
