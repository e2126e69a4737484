/* Handing an array to another library by DLPack. An export holds a native block and no Python
 * object, so its deleter may run on any thread, without the GIL, or after the interpreter has gone.
 */
#include "dlpack.h"

#include <pthread.h>

/* ---- Read-only exports ----
 *
 * A consumer may forget the read-only flag and hand the memory back. This list can restore it. */

static struct link read_only_exports = {&read_only_exports, &read_only_exports};
static pthread_mutex_t read_only_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_list(void) { pthread_mutex_lock(&read_only_lock); }

static void unlock_list(void) { pthread_mutex_unlock(&read_only_lock); }

void guard_exports_across_fork(void) { pthread_atfork(lock_list, unlock_list, unlock_list); }

bool is_exported_read_only(const char *address) {
    bool found = false;
    lock_list();
    list_for_each(export, &read_only_exports, struct export, among_read_only) {
        size_t offset = (uintptr_t)address - (uintptr_t)vmmem_block_data(export->block);
        if ((found = offset < vmmem_block_size(export->block)))
            break;
    }
    unlock_list();
    return found;
}

/* ---- All exports ---- */

static void end_export(struct export *export) {
    if (export->readonly) {
        lock_list();
        list_remove(&export->among_read_only);
        unlock_list();
    }
    bool may_wait = vmmem_block_device(export->block).type != VMMEM_CPU;
    struct cleanup cleanup = cleanup_begin(may_wait && thread_holds_gil());
    unref_block(export->block);
    cleanup_end(cleanup);
    free(export);
}

static void delete_legacy(struct dl_legacy *managed) { end_export(managed->context); }

static void delete_versioned(struct dl_versioned *managed) { end_export(managed->context); }

void abandon_export(struct export *export) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    end_export(export);
    PyErr_Restore(type, value, traceback);
}

static void destroy_capsule(PyObject *capsule) {
    const char *name = PyCapsule_GetName(capsule);
    if (!name || (strcmp(name, LEGACY) != 0 && strcmp(name, VERSIONED) != 0))
        return; /* consumed */
    abandon_export(PyCapsule_GetPointer(capsule, name));
}

struct export *begin_export(NDArray *array, vmmem_device device, bool versioned, bool copied) {
    ASSERT(array->storage && array->storage->block);
    size_t dims_bytes = 2 * (size_t)array->ndim * sizeof(int64_t);
    struct export *export = malloc(sizeof *export + dims_bytes);
    if (!export)
        return NULL;
    memcpy(export->dims, array->shape, dims_bytes);
    vmmem_block_ref(export->block = array->storage->block);
    if ((export->readonly = array_is_readonly(array))) {
        lock_list();
        list_append(&read_only_exports, &export->among_read_only);
        unlock_list();
    }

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
    uint64_t flags = (export->readonly ? DL_READ_ONLY : 0) | (copied ? DL_IS_COPIED : 0);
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
        abandon_export(export);
    return capsule;
}
