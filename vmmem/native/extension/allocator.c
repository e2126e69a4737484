/* The base of vmmem.Allocator, which holds one reference to a native allocator, and the choice of
 * an allocator for a new array. */
#include "extension.h"

/* ---- Choosing an allocator ---- */

/* Until use_allocator is first called, no allocation needs to read its context variable. */
static atomic_bool overrides_in_use;

/* Saves the commonest call its dictionary look-up. It holds no reference: the allocator clears it
 * when it dies. Only the GIL makes that safe, so a free-threaded build leaves it NULL. */
static Allocator *cpu_default;

PyObject *py_watch_overrides(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    overrides_in_use = true;
    Py_RETURN_NONE;
}

/* The next three read the tables of vmmem/manager.py. Each returns a new reference, or NULL. */

static PyObject *find_override(PyObject *device) {
    PyObject *tables = PyObject_CallNoArgs(package.get_overrides), *chosen = NULL;
    ASSERT(!tables || PyTuple_CheckExact(tables));
    for (Py_ssize_t index = 0; tables && index < Py_SIZE(tables); index++)
        if ((chosen = dict_get(PyTuple_GetItem(tables, index), device)) || PyErr_Occurred())
            break;
    Py_XDECREF(tables);
    return chosen;
}

/* C code may have replaced a default, so the library is asked whether each one still holds. */
static PyObject *find_default(PyObject *device) {
    if (device == Py_None && cpu_default && vmmem_manager_is_default(cpu_default->handle))
        return Py_NewRef((PyObject *)cpu_default);
    Allocator *chosen = (Allocator *)dict_get(package.defaults, device);
    if (chosen && !vmmem_manager_is_default(chosen->handle))
        Py_CLEAR(chosen);
    if (!FREE_THREADED && device == Py_None)
        cpu_default = chosen;
    return (PyObject *)chosen;
}

static PyObject *find_in_tables(PyObject *device) {
    if (device != Py_None && !PyUnicode_CheckExact(device) &&
        (PyObject *)Py_TYPE(device) != package.device_class)
        return NULL;
    if (load_relaxed(&overrides_in_use)) {
        PyObject *chosen = find_override(device);
        if (chosen || PyErr_Occurred())
            return chosen;
    }
    return find_default(device);
}

Allocator *select_allocator(PyObject *device, PyObject *allocator) {
    device = device ? device : Py_None;
    allocator = allocator ? allocator : Py_None;
    PyObject *chosen = NULL;
    if (allocator == Py_None)
        chosen = find_in_tables(device);
    else if (device == Py_None && PyObject_TypeCheck(allocator, allocator_type))
        chosen = Py_NewRef(allocator);
    if (chosen || !clear_ordinary_exception()) /* a bad device gets a better error below */
        return (Allocator *)chosen;

    chosen = PyObject_CallFunctionObjArgs(package.choose_allocator, device, allocator, NULL);
    if (chosen && !PyObject_TypeCheck(chosen, allocator_type)) {
        PyErr_Format(package.type_error, "allocator must be a vmmem.Allocator, got %R", chosen);
        Py_CLEAR(chosen);
    }
    return (Allocator *)chosen;
}

/* ---- One object for each native allocator ----
 *
 * package.allocator_objects maps a handle to a weak reference, so it keeps no allocator alive. A
 * new allocator may get the address of a dead one. The two cannot be confused, because an object's
 * weak reference dies before the object lets go of its handle. */

/* A new reference to the live object for a handle, or to None. The table must be locked. */
static PyObject *object_for(PyObject *key) {
    PyObject *weak_reference = dict_get(package.allocator_objects, key);
    PyObject *object = weak_reference ? PyObject_CallNoArgs(weak_reference) : Py_NewRef(Py_None);
    Py_XDECREF(weak_reference);
    return object;
}

PyObject *allocator_object_for(vmmem_allocator *handle) {
    PyObject *key = PyLong_FromVoidPtr(handle), *object;
    if (!key)
        return NULL;
    LOCK(package.allocator_objects);
    object = object_for(key);
    UNLOCK();
    Py_DECREF(key);
    return object;
}

/* A new reference to the object for this one's handle, which is this one if there was none. */
static PyObject *enter_in_table(Allocator *allocator) {
    PyObject *weak_reference = PyWeakref_NewRef((PyObject *)allocator, NULL), *object = NULL;
    if (weak_reference && (allocator->key = PyLong_FromVoidPtr(allocator->handle))) {
        LOCK(package.allocator_objects);
        object = object_for(allocator->key);
        if (object == Py_None) {
            Py_CLEAR(object);
            if (PyDict_SetItem(package.allocator_objects, allocator->key, weak_reference) == 0)
                object = Py_NewRef((PyObject *)allocator);
        }
        UNLOCK();
    }
    Py_XDECREF(weak_reference);
    return object;
}

/* Leaves the entry alone if it belongs to another object with the same handle. */
static void remove_from_table(Allocator *allocator) {
    PyObject *type, *value, *traceback, *object;
    PyErr_Fetch(&type, &value, &traceback);
    LOCK(package.allocator_objects);
    object = object_for(allocator->key);
    if (object == Py_None && PyDict_Contains(package.allocator_objects, allocator->key) > 0)
        PyDict_DelItem(package.allocator_objects, allocator->key);
    UNLOCK();
    Py_XDECREF(object);
    PyErr_Restore(type, value, traceback);
}

static void unref_handle(vmmem_allocator *handle) {
    struct cleanup cleanup = cleanup_begin(true);
    vmmem_allocator_unref(handle);
    cleanup_end(cleanup);
}

/* Ends a call that gave a reference to `handle`, and returns the object that now owns it. */
static PyObject *end_with_allocator(struct library_call *call, vmmem_status status,
                                    vmmem_allocator *handle) {
    Allocator *allocator = NULL;
    if (call_end(call, status)) {
        bool naive = vmmem_allocator_get_type(handle) == VMMEM_NAIVE;
        PyObject *class = naive ? package.naive_class : package.pooled_class;
        allocator = (Allocator *)PyType_GenericAlloc((PyTypeObject *)class, 0);
    }
    if (!allocator) {
        unref_handle(status == VMMEM_OK ? handle : NULL);
        return NULL;
    }
    allocator->handle = handle;
    int device_type = vmmem_allocator_get_device(handle).type;
    allocator->may_wait = device_type != VMMEM_CPU;
    allocator->is_on_host = device_type == VMMEM_CPU || device_type == VMMEM_PINNED;
    PyObject *object = enter_in_table(allocator);
    Py_DECREF(allocator);
    return object;
}

PyObject *py_create_allocator(PyObject *Py_UNUSED(module), PyObject *args) {
    vmmem_device device;
    int type;
    PyObject *backend;
    vmmem_backend table;
    if (!PyArg_ParseTuple(args, "(ii)iO", &device.type, &device.id, &type, &backend) ||
        (backend != Py_None && !backend_table(backend, &table)))
        return NULL;
    vmmem_allocator *handle = NULL;
    struct library_call call;
    call_begin(&call, true);
    vmmem_status status = backend == Py_None
                              ? vmmem_allocator_create(device, type, &handle)
                              : vmmem_allocator_create_with_backend(device, type, &table, &handle);
    return end_with_allocator(&call, status, handle);
}

PyObject *py_look_up_allocator(PyObject *Py_UNUSED(module), PyObject *args) {
    vmmem_device device;
    int type, create;
    if (!PyArg_ParseTuple(args, "(ii)ip", &device.type, &device.id, &type, &create))
        return NULL;
    vmmem_allocator *handle = NULL;
    struct library_call call;
    call_begin(&call, true);
    vmmem_status status = create ? vmmem_manager_get_or_create(device, type, &handle)
                                 : vmmem_manager_get(device, type, &handle);
    return end_with_allocator(&call, status, handle);
}

/* ---- The type ---- */

static int allocator_traverse(Allocator *allocator, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)allocator));
    Py_VISIT(allocator->on_out_of_memory);
    return 0;
}

static int allocator_clear(Allocator *allocator) {
    Py_CLEAR(allocator->on_out_of_memory);
    return 0;
}

static void allocator_dealloc(Allocator *allocator) {
    PyTypeObject *type = Py_TYPE((PyObject *)allocator);
    PyObject_GC_UnTrack(allocator);
    if (cpu_default == allocator)
        cpu_default = NULL;
    PyObject_ClearWeakRefs((PyObject *)allocator);
    if (allocator->key)
        remove_from_table(allocator);
    Py_XDECREF(allocator->key);
    allocator_clear(allocator);
    unref_handle(allocator->handle);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(allocator);
    Py_DECREF(type);
}

static PyObject *get_device(Allocator *allocator, void *Py_UNUSED(closure)) {
    return device_object(vmmem_allocator_get_device(allocator->handle));
}

static PyObject *get_asleep(Allocator *allocator, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(vmmem_allocator_is_asleep(allocator->handle));
}

static PyGetSetDef properties[] = {
    {"device", (getter)get_device, NULL, "The :class:`Device` whose memory it hands out.", NULL},
    {"asleep", (getter)get_asleep, NULL, "Whether it is between :meth:`sleep` and :meth:`wake`.",
     NULL},
    {"on_out_of_memory", (getter)allocator_get_callback, (setter)allocator_set_callback,
     "None, or a ``callback(nbytes)`` for a request that is about to run out of memory.\n\n"
     "It may free memory, and return True to have the request tried again. Its exception\n"
     "reaches the caller. See :ref:`eviction`.",
     NULL},
    {0},
};

static PyMemberDef members[] = {
    {"handle", T_ULONGLONG, offsetof(Allocator, handle), READONLY,
     "The address of the ``vmmem_allocator``, for C code. Valid while this object lives."},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Allocator, weak_references), READONLY, NULL},
    {0},
};

static PyMethodDef methods[] = {
    {"empty", AS_METHOD(allocator_empty), METH_FASTCALL | METH_KEYWORDS,
     "empty($self, shape, dtype='float32', *, alignment=64, zero=False, stream=None)\n--\n\n"
     "Allocate an array, as :func:`empty` or :func:`zeros` does."},
    {"free", AS_METHOD(allocator_free_buffer), METH_FASTCALL | METH_KEYWORDS,
     "free($self, buffer)\n--\n\nFree a block from :meth:`alloc`."},
    {0},
};

PyType_Spec allocator_spec = {
    .name = "vmmem.native._ext.AllocatorBase",
    .basicsize = sizeof(Allocator),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC |
             Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, allocator_dealloc},
                             {Py_tp_traverse, allocator_traverse},
                             {Py_tp_clear, allocator_clear},
                             {Py_tp_getset, properties},
                             {Py_tp_members, members},
                             {Py_tp_methods, methods},
                             {0}},
};
