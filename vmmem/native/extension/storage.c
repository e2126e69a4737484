/* The base of vmmem.Storage: one reference to a native block. */
#include "extension.h"

Storage *storage_new(void) {
    return (Storage *)PyType_GenericAlloc((PyTypeObject *)package.storage_class, 0);
}

static void *raise_detached(void) {
    PyErr_SetString(package.value_error, "the storage was detached, and holds no memory");
    return NULL;
}

static void *raise_resizing(void) {
    PyErr_SetString(package.value_error, "the storage is in the middle of being resized");
    return NULL;
}

/* ---- Streams ---- */

static void end_streams(void *streams, void *Py_UNUSED(data)) {
    struct callback callback;
    if (!callback_begin(&callback))
        return;
    Py_XDECREF(PyObject_CallNoArgs(streams));
    callback_pass_on(&callback, streams);
    Py_DECREF(streams);
    callback_end(&callback);
}

/* In a host function, where CUDA must not be called, the library postpones a free. Another
 * library's stream object must outlive that, and may call CUDA as it dies. So it goes with the
 * deleter of an empty block, which the library postpones in the same way. */
void drop_streams_after_free(PyObject *streams, vmmem_device device) {
    vmmem_block *empty;
    if (vmmem_block_wrap(device, NULL, 0, end_streams, streams, &empty) == VMMEM_OK)
        vmmem_block_unref(empty);
    else
        end_streams(streams, NULL);
}

void storage_set_streams(Storage *storage, PyObject *streams) {
    ASSERT(storage->block && !storage->streams);
    storage->streams = Py_NewRef(streams);
    vmmem_status status = vmmem_block_watch(storage->block, end_streams, streams);
    ASSERT(status == VMMEM_OK);
}

/* Like dict.setdefault: the first BlockStreams stays, and is returned. */
static PyObject *storage_keep_streams(Storage *storage, PyObject *streams) {
    PyObject *kept;
    LOCK(storage);
    if (storage->block && !storage->streams)
        storage_set_streams(storage, streams);
    kept = Py_XNewRef(storage->streams);
    UNLOCK();
    return kept ? kept : raise_detached();
}

/* ---- Getting a block ---- */

vmmem_status storage_adopt(Storage *storage, Allocator *allocator, void *ptr) {
    ASSERT(!storage->block && !storage->allocator);
    vmmem_block *block;
    struct cleanup cleanup = cleanup_begin(allocator->may_wait);
    vmmem_status status = vmmem_block_adopt(allocator->handle, ptr, &block);
    cleanup_end(cleanup);
    if (status == VMMEM_OK) {
        storage->block = block;
        storage->allocator = (Allocator *)Py_NewRef((PyObject *)allocator);
    }
    return status;
}

void storage_disown(Storage *storage) {
    ASSERT(!storage->views && !storage->streams);
    void *data;
    vmmem_status status = vmmem_block_detach(storage->block, &data);
    ASSERT(status == VMMEM_OK);
    storage->block = NULL;
}

static vmmem_status alloc_growable_block(vmmem_allocator *allocator, size_t nbytes,
                                         size_t max_nbytes, size_t alignment, unsigned flags,
                                         void *stream, vmmem_block **block) {
    void *ptr;
    vmmem_status status =
        vmmem_alloc_growable(allocator, nbytes, max_nbytes, alignment, flags, stream, &ptr);
    if (status == VMMEM_OK && (status = vmmem_block_adopt(allocator, ptr, block)) != VMMEM_OK)
        vmmem_free(allocator, ptr);
    return status;
}

PyObject *py_allocate_storage(PyObject *Py_UNUSED(module), PyObject *args) {
    Allocator *allocator;
    unsigned long long nbytes, alignment, stream;
    unsigned flags;
    PyObject *streams, *maximum = Py_None;
    size_t max_nbytes = 0;
    if (!PyArg_ParseTuple(args, "O!KKIKO|O", allocator_type, &allocator, &nbytes, &alignment,
                          &flags, &stream, &streams, &maximum) ||
        (maximum != Py_None && !parse_size(maximum, "max_nbytes", &max_nbytes)))
        return NULL;
    Storage *storage = storage_new();
    if (!storage)
        return NULL;
    flags |= numpy_huge_page_flag(package.huge_page_switch, max_size(nbytes, max_nbytes));
    struct library_call call;
    call_begin(&call, true);
    vmmem_block *block = NULL;
    vmmem_status status =
        maximum == Py_None
            ? vmmem_block_alloc(allocator->handle, nbytes, alignment, flags, (void *)stream, &block)
            : alloc_growable_block(allocator->handle, nbytes, max_nbytes, alignment, flags,
                                   (void *)stream, &block);
    if (call.exception)
        vmmem_block_unref(block); /* a backend raised on the way, so the caller gets no block */
    if (!call_end(&call, status)) {
        Py_DECREF(storage);
        return NULL;
    }
    tracemalloc_add(allocator, vmmem_block_data(block), nbytes);
    storage->block = block;
    storage->allocator = (Allocator *)Py_NewRef((PyObject *)allocator);
    if (streams != Py_None)
        storage_set_streams(storage, streams);
    return (PyObject *)storage;
}

static void return_borrowed(void *context, void *data) {
    struct borrowed *borrowed = context;
    struct callback callback;
    if (!callback_begin(&callback))
        return;
    if (borrowed->deleter != Py_None)
        Py_XDECREF(PyObject_CallFunction(borrowed->deleter, "K", (unsigned long long)data));
    callback_pass_on(&callback, borrowed->deleter);
    Py_DECREF(borrowed->deleter);
    Py_DECREF(borrowed->owner);
    callback_end(&callback);
    free(borrowed);
}

PyObject *py_borrow(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long ptr, nbytes;
    vmmem_device device;
    int readonly;
    PyObject *owner, *deleter;
    if (!PyArg_ParseTuple(args, "KK(ii)pOO", &ptr, &nbytes, &device.type, &device.id, &readonly,
                          &owner, &deleter))
        return NULL;
    Storage *storage = storage_new();
    if (!storage)
        return NULL;
    struct borrowed *borrowed = malloc(sizeof *borrowed);
    if (!borrowed || vmmem_block_wrap(device, (void *)ptr, nbytes, return_borrowed, borrowed,
                                      &storage->block) != VMMEM_OK) {
        Py_DECREF(storage);
        PyObject *failure = borrowed ? raise_library_error() : PyErr_NoMemory();
        free(borrowed);
        return failure;
    }
    *borrowed = (struct borrowed){Py_NewRef(owner), Py_NewRef(deleter)};
    storage->borrowed = borrowed;
    storage->readonly = readonly;
    return (PyObject *)storage;
}

/* ---- Giving the block up ---- */

bool storage_detach(Storage *storage, void **data, size_t *nbytes, PyObject **streams) {
    if (!storage->allocator) {
        PyErr_SetString(package.value_error, "cannot detach a storage of borrowed memory");
        return false;
    }
    vmmem_block *block;
    size_t views, exports;
    bool resizing;
    /* Only a view can be exported, so with no views, the number of exports cannot rise. */
    LOCK(storage);
    block = storage->block;
    views = storage->views;
    exports = block ? vmmem_block_use_count(block) - 1 : 0;
    resizing = storage->resizing;
    if (block && !views && !exports && !resizing) {
        *streams = Py_XNewRef(storage->streams);
        storage->streams = NULL;
        storage->block = NULL;
    }
    UNLOCK();
    if (!block)
        return raise_detached();
    if (resizing)
        return raise_resizing();
    if (views || exports) {
        PyErr_Format(package.value_error,
                     "cannot detach a storage that has %zu view(s) and %zu export(s)", views,
                     exports);
        return false;
    }
    *nbytes = vmmem_block_size(block);
    struct cleanup cleanup = cleanup_begin(false);
    vmmem_status status = vmmem_block_detach(block, data);
    cleanup_end(cleanup);
    ASSERT(status == VMMEM_OK);
    return true;
}

/* The collector is told of the owner only while no export shares the block, since an export needs
 * the owner too. It is never told of the deleter, which it could clear before it has run. */
static int storage_traverse(Storage *storage, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)storage));
    Py_VISIT(storage->allocator);
    if (storage->borrowed && vmmem_block_use_count(storage->block) == 1)
        Py_VISIT(storage->borrowed->owner);
    return 0;
}

static void storage_dealloc(Storage *storage) {
    ASSERT(storage->views == 0);
    PyTypeObject *type = Py_TYPE((PyObject *)storage);
    PyObject_GC_UnTrack(storage);
    if (FREE_THREADED || storage->weak_references)
        PyObject_ClearWeakRefs((PyObject *)storage);
    /* A DLPack producer's deleter may run Python code, so no exception may be set. */
    PyObject *error_type, *value, *traceback;
    PyErr_Fetch(&error_type, &value, &traceback);
    /* Borrowed device memory may go back to one of our allocators too, through a host's hook. */
    bool may_wait = storage->block && vmmem_block_device(storage->block).type != VMMEM_CPU;
    struct cleanup cleanup = cleanup_begin(may_wait);
    unref_block(storage->block);
    cleanup_end(cleanup);
    PyErr_Restore(error_type, value, traceback);
    Py_XDECREF((PyObject *)storage->allocator);
    PyObject_GC_Del(storage);
    Py_DECREF(type);
}

/* ---- Views ---- */

bool storage_add_view(Storage *storage) {
    bool attached, shrinking;
    LOCK(storage);
    attached = storage->block;
    shrinking = storage->resizing == SHRINKING;
    storage->views += attached && !shrinking;
    UNLOCK();
    if (!attached || shrinking)
        return shrinking ? raise_resizing() : raise_detached();
    Py_INCREF((PyObject *)storage);
    return true;
}

void storage_remove_view(Storage *storage) {
    LOCK(storage);
    ASSERT(storage->block && storage->views > 0);
    storage->views--;
    UNLOCK();
    Py_DECREF(storage);
}

/* ---- Resizing ---- */

/* Other code may run during a resize: another thread, or the allocator's callback. It is refused
 * whatever would pull the block, or a part of it, from under the resize or under a new view. */
static bool begin_resizing(Storage *storage, size_t nbytes) {
    vmmem_block *block;
    size_t views = 0, exports = 0;
    bool busy;
    LOCK(storage);
    block = storage->block;
    busy = storage->resizing;
    if (block && !busy) {
        bool shrinks = nbytes < vmmem_block_size(block);
        views = shrinks ? storage->views : 0;
        exports = shrinks ? vmmem_block_use_count(block) - 1 : 0;
        if (!views && !exports)
            storage->resizing = shrinks ? SHRINKING : GROWING;
    }
    UNLOCK();
    if (!block || busy)
        return busy ? raise_resizing() : raise_detached();
    if (views || exports)
        PyErr_Format(package.value_error,
                     "cannot shrink a storage that has %zu view(s) and %zu export(s)", views,
                     exports);
    return !views && !exports;
}

static PyObject *storage_resize(Storage *storage, PyObject *const *args, Py_ssize_t nargs,
                                PyObject *keywords) {
    static struct signature signature = {"resize", 1, 1, 1, {"nbytes"}, {0}};
    PyObject *value;
    size_t nbytes;
    if (!bind_arguments(&signature, args, nargs, keywords, &value) ||
        !parse_size(value, "nbytes", &nbytes) || !begin_resizing(storage, nbytes))
        return NULL;
    bool is_long = nbytes >= vmmem_block_size(storage->block) + ZERO_WITHOUT_GIL;
    struct library_call call;
    call_begin(&call, is_long || (storage->allocator && storage->allocator->may_wait));
    bool resized = call_end(&call, vmmem_block_resize(storage->block, nbytes));
    if (resized)
        tracemalloc_add(storage->allocator, vmmem_block_data(storage->block), nbytes);
    LOCK(storage);
    storage->resizing = NOT_RESIZING;
    UNLOCK();
    return resized ? Py_NewRef(Py_None) : NULL;
}

/* ---- Attributes ---- */

struct description {
    bool attached;
    void *data;
    size_t nbytes, max_nbytes;
    vmmem_device device;
};

static struct description describe(Storage *storage) {
    struct description block = {0};
    LOCK(storage);
    if (storage->block)
        block = (struct description){
            true, vmmem_block_data(storage->block), vmmem_block_size(storage->block),
            vmmem_block_max_size(storage->block), vmmem_block_device(storage->block)};
    UNLOCK();
    return block;
}

static PyObject *get_nbytes(Storage *storage, void *Py_UNUSED(closure)) {
    struct description block = describe(storage);
    return block.attached ? PyLong_FromSize_t(block.nbytes) : raise_detached();
}

static PyObject *get_max_nbytes(Storage *storage, void *Py_UNUSED(closure)) {
    struct description block = describe(storage);
    return block.attached ? PyLong_FromSize_t(block.max_nbytes) : raise_detached();
}

static PyObject *get_data_ptr(Storage *storage, void *Py_UNUSED(closure)) {
    struct description block = describe(storage);
    return block.attached ? PyLong_FromVoidPtr(block.data) : raise_detached();
}

static PyObject *get_device(Storage *storage, void *Py_UNUSED(closure)) {
    struct description block = describe(storage);
    return block.attached ? device_object(block.device) : raise_detached();
}

static PyObject *get_allocator(Storage *storage, void *Py_UNUSED(closure)) {
    return Py_NewRef(storage->allocator ? (PyObject *)storage->allocator : Py_None);
}

static PyObject *get_streams(Storage *storage, void *Py_UNUSED(closure)) {
    PyObject *streams;
    LOCK(storage);
    streams = Py_NewRef(storage->streams ? storage->streams : Py_None);
    UNLOCK();
    return streams;
}

static PyGetSetDef properties[] = {
    {"nbytes", (getter)get_nbytes, NULL, "The size in bytes, as requested.", NULL},
    {"max_nbytes", (getter)get_max_nbytes, NULL,
     "The most that :meth:`resize` takes. If the storage cannot grow, this is :attr:`nbytes`.",
     NULL},
    {"data_ptr", (getter)get_data_ptr, NULL, "The address of the first byte.", NULL},
    {"device", (getter)get_device, NULL, "The :class:`Device` that holds the memory.", NULL},
    {"allocator", (getter)get_allocator, NULL,
     "The :class:`Allocator` that made the memory, or None if it is borrowed.", NULL},
    {"_streams", (getter)get_streams, NULL, NULL, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"readonly", T_BOOL, offsetof(Storage, readonly), READONLY, "Whether writing is forbidden."},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Storage, weak_references), READONLY, NULL},
    {0},
};

static PyMethodDef methods[] = {
    {"alloc_ndarray", AS_METHOD(storage_alloc_ndarray), METH_FASTCALL | METH_KEYWORDS,
     alloc_ndarray_doc},
    {"resize", AS_METHOD(storage_resize), METH_FASTCALL | METH_KEYWORDS,
     "resize($self, nbytes)\n--\n\n"
     "Change the size of a storage that a pool made with ``max_nbytes``; see :doc:`growing`.\n\n"
     "The address never changes, so views and exports stay valid as it grows. Shrinking is\n"
     "refused while there are any."},
    {"_keep_streams", AS_METHOD(storage_keep_streams), METH_O, NULL},
    {0},
};

PyType_Spec storage_spec = {
    .name = "vmmem.native._ext.StorageBase",
    .basicsize = sizeof(Storage),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC |
             Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_doc, "StorageBase(buffer)\n--\n\n"}, /* for inspect.signature */
                             {Py_tp_dealloc, storage_dealloc},
                             {Py_tp_traverse, storage_traverse},
                             {Py_tp_getset, properties},
                             {Py_tp_members, members},
                             {Py_tp_methods, methods},
                             {0}},
};
