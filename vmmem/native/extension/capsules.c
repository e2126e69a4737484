/* DLPack's capsules and deleters. An export holds a native block and no Python object, so its
 * deleter may run on any thread, without the GIL, or after the interpreter has gone. */
#include "dlpack_abi.h"
#include "extension.h"

static const char LEGACY[] = "dltensor", LEGACY_USED[] = "used_dltensor";
static const char VERSIONED[] = "dltensor_versioned", VERSIONED_USED[] = "used_dltensor_versioned";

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

/* ---- Export ---- */

struct export {
    union {
        struct dl_legacy legacy;
        struct dl_versioned versioned;
    };
    vmmem_block *block;
    int64_t dims[];
};

static void end_export(struct export *export) {
    bool may_wait = vmmem_block_device(export->block).type != VMMEM_CPU;
    struct cleanup cleanup = cleanup_begin(may_wait && thread_holds_gil());
    vmmem_block_unref(export->block);
    cleanup_end(cleanup);
    free(export);
}

static void delete_legacy(struct dl_legacy *managed) { end_export(managed->context); }

static void delete_versioned(struct dl_versioned *managed) { end_export(managed->context); }

static void destroy_capsule(PyObject *capsule) {
    const char *name = PyCapsule_GetName(capsule);
    if (!name || (strcmp(name, LEGACY) != 0 && strcmp(name, VERSIONED) != 0))
        return; /* consumed */
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    end_export(PyCapsule_GetPointer(capsule, name));
    PyErr_Restore(type, value, traceback);
}

/* The array must be locked. Returns NULL if there is no memory. */
static struct export *begin_export(NDArray *array, vmmem_device device, bool versioned,
                                   bool copied) {
    ASSERT(array->storage && array->storage->block);
    size_t dims_bytes = 2 * (size_t)array->ndim * sizeof(int64_t);
    struct export *export = malloc(sizeof *export + dims_bytes);
    if (!export)
        return NULL;
    memcpy(export->dims, array->shape, dims_bytes);
    vmmem_block_ref(export->block = array->storage->block);

    struct dl_tensor tensor = {
        .data = array->nbytes ? array->data : NULL,
        .device_type = device.type,
        .device_id = device.id,
        .ndim = array->ndim,
        .code = array->element->code,
        .bits = array->element->bits,
        .lanes = array->element->lanes,
        .shape = export->dims,
        .strides = export->dims + array->ndim,
    };
    uint64_t flags = (array_is_readonly(array) ? DL_READ_ONLY : 0) | (copied ? DL_IS_COPIED : 0);
    if (versioned)
        export->versioned =
            (struct dl_versioned){DL_MAJOR, DL_MINOR, export, delete_versioned, flags, tensor};
    else
        export->legacy = (struct dl_legacy){tensor, export, delete_legacy};
    return export;
}

PyObject *py_export_capsule(PyObject *Py_UNUSED(module), PyObject *args) {
    NDArray *array;
    vmmem_device device;
    int versioned, copied;
    if (!PyArg_ParseTuple(args, "O!(ii)pp", array_type, &array, &device.type, &device.id,
                          &versioned, &copied) ||
        !array_ensure_storage(array))
        return NULL;
    struct export *export;
    LOCK(array);
    export = begin_export(array, device, versioned, copied);
    UNLOCK();
    if (!export)
        return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(export, versioned ? VERSIONED : LEGACY, destroy_capsule);
    if (!capsule)
        end_export(export);
    return capsule;
}

/* ---- Import ---- */

/* Whoever consumes a capsule may free its tensor at any time afterwards. So the tensor is read,
 * and the capsule is renamed, only with the capsule locked. */

enum capsule_state { USABLE, OTHER_VERSION, CONSUMED, NOT_DLPACK };

struct opened {
    enum capsule_state state;
    uint32_t major, minor;
    void *managed;
    struct dl_tensor tensor;
    uint64_t flags;
    vmmem_deleter deleter;
    const char *used_name;
};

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
    if (PyCapsule_IsValid(capsule, VERSIONED)) {
        struct dl_versioned *managed = PyCapsule_GetPointer(capsule, VERSIONED);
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
    bool consumed =
        PyCapsule_IsValid(capsule, LEGACY_USED) || PyCapsule_IsValid(capsule, VERSIONED_USED);
    return (struct opened){.state = consumed ? CONSUMED : NOT_DLPACK};
}

static PyObject *raise_unusable(PyObject *capsule, const struct opened *opened) {
    ASSERT(opened->state != USABLE);
    if (opened->state == OTHER_VERSION)
        return PyErr_Format(package.buffer_error,
                            "DLPack version %u.%u is not supported; only 1.x is", opened->major,
                            opened->minor);
    if (opened->state == CONSUMED)
        return PyErr_Format(package.value_error, "obj %R was already consumed", capsule);
    return PyErr_Format(package.type_error,
                        "obj must have __dlpack__ or be a DLPack capsule, got %.200R", capsule);
}

static bool has_readable_shape(const struct dl_tensor *tensor) {
    return tensor->ndim == 0 || (tensor->ndim > 0 && tensor->ndim <= MAX_DIMS && tensor->shape);
}

PyObject *py_inspect_capsule(PyObject *Py_UNUSED(module), PyObject *capsule) {
    struct opened opened;
    int64_t shape[MAX_DIMS], strides[MAX_DIMS];
    LOCK(capsule);
    opened = open_capsule(capsule);
    for (int dim = 0; has_readable_shape(&opened.tensor) && dim < opened.tensor.ndim; dim++) {
        shape[dim] = opened.tensor.shape[dim];
        strides[dim] = opened.tensor.strides ? opened.tensor.strides[dim] : 0;
    }
    UNLOCK();
    if (opened.state != USABLE)
        return raise_unusable(capsule, &opened);
    struct dl_tensor tensor = opened.tensor;
    if (!has_readable_shape(&tensor))
        return PyErr_Format(package.buffer_error, "the DLPack tensor has ndim %d%s", tensor.ndim,
                            tensor.shape ? ", outside 0 to 64" : " and no shape");
    return Py_BuildValue(
        "KK(ii)(iii)NNN", (unsigned long long)tensor.data, (unsigned long long)tensor.byte_offset,
        tensor.device_type, tensor.device_id, tensor.code, tensor.bits, tensor.lanes,
        tuple_of_ints(shape, tensor.ndim), tuple_of_ints(strides, tensor.strides ? tensor.ndim : 0),
        PyBool_FromLong(opened.flags & DL_SUBBYTE_PADDED));
}

PyObject *py_consume_capsule(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule;
    unsigned long long ptr, nbytes;
    vmmem_device device;
    if (!PyArg_ParseTuple(args, "OKK(ii)", &capsule, &ptr, &nbytes, &device.type, &device.id))
        return NULL;
    Storage *storage = storage_new();
    if (!storage)
        return NULL;
    struct opened opened;
    LOCK(capsule);
    opened = open_capsule(capsule);
    if (opened.state == USABLE && vmmem_block_wrap(device, (void *)ptr, nbytes, opened.deleter,
                                                   opened.managed, &storage->block) == VMMEM_OK)
        PyCapsule_SetName(capsule, opened.used_name);
    UNLOCK();
    if (!storage->block) {
        Py_DECREF(storage);
        return opened.state == USABLE ? raise_library_error() : raise_unusable(capsule, &opened);
    }
    storage->readonly = opened.flags & DL_READ_ONLY;
    return (PyObject *)storage;
}
