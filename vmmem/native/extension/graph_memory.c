/* The base of vmmem.GraphMemory, and the context manager that its `use` returns. That is written in
 * C because Ctrl-C can strike on entering a Python __exit__, and the begin would then have no end.
 */
#include "extension.h"

typedef struct {
    PyObject_HEAD
    Allocator *pool;

    /* LOCK guards the rest. The handle does not change while a use is open. */
    vmmem_graph_memory *handle; /* NULL once released */
    size_t open_uses;
    bool may_have_graphs;
} GraphMemory;

typedef struct {
    PyObject_HEAD
    GraphMemory *memory;
    void *stream;
    PyObject *stream_owner;
    size_t times_entered; /* under the memory's LOCK */
} GraphUse;

/* ---- Uses ---- */

static void close_use(GraphMemory *memory) {
    LOCK(memory);
    ASSERT(memory->open_uses > 0);
    memory->open_uses--;
    UNLOCK();
}

static PyObject *use_enter(GraphUse *use, PyObject *Py_UNUSED(unused)) {
    GraphMemory *memory = use->memory;
    vmmem_graph_memory *handle;
    LOCK(memory);
    if ((handle = memory->handle)) {
        memory->open_uses++;
        memory->may_have_graphs = true;
    }
    UNLOCK();
    if (!handle)
        return PyErr_Format(package.value_error, "cannot use %R: it was released", memory);
    struct library_call call;
    call_begin(&call, true);
    vmmem_status status = vmmem_graph_memory_begin(handle, use->stream);
    if (call.exception && status == VMMEM_OK) /* a backend raised, so no __exit__ will follow */
        vmmem_graph_memory_end(handle, use->stream);
    if (!call_end(&call, status)) {
        close_use(memory);
        return NULL;
    }
    LOCK(memory);
    use->times_entered++;
    UNLOCK();
    return Py_NewRef((PyObject *)memory);
}

static PyObject *use_exit(GraphUse *use, PyObject *Py_UNUSED(exception)) {
    bool is_open;
    LOCK(use->memory);
    is_open = use->times_entered > 0;
    use->times_entered -= is_open;
    UNLOCK();
    if (!is_open)
        Py_RETURN_NONE;
    struct library_call call;
    call_begin(&call, true);
    bool ended = call_end(&call, vmmem_graph_memory_end(use->memory->handle, use->stream));
    close_use(use->memory);
    return ended ? Py_NewRef(Py_None) : NULL;
}

/* A use that was entered by hand must end before its stream can die. */
static void use_dealloc(GraphUse *use) {
    PyTypeObject *type = Py_TYPE((PyObject *)use);
    for (; use->times_entered; use->times_entered--) {
        struct cleanup cleanup = cleanup_begin(true);
        vmmem_graph_memory_end(use->memory->handle, use->stream);
        cleanup_end(cleanup);
        close_use(use->memory);
    }
    Py_DECREF(use->stream_owner);
    Py_DECREF(use->memory);
    PyObject_Free(use);
    Py_DECREF(type);
}

static PyMethodDef use_methods[] = {
    {"__enter__", AS_METHOD(use_enter), METH_NOARGS, NULL},
    {"__exit__", AS_METHOD(use_exit), METH_VARARGS, NULL},
    {0},
};

PyType_Spec graph_use_spec = {
    .name = "vmmem.native._ext.GraphUse",
    .basicsize = sizeof(GraphUse),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, use_dealloc}, {Py_tp_methods, use_methods}, {0}},
};

/* ---- The memory ---- */

static PyObject *memory_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Allocator *pool;
    if (!PyArg_ParseTuple(args, "O!", allocator_type, &pool))
        return NULL;
    GraphMemory *memory = (GraphMemory *)PyType_GenericAlloc(type, 0);
    if (!memory)
        return NULL;
    memory->pool = (Allocator *)Py_NewRef((PyObject *)pool);
    struct library_call call;
    call_begin(&call, true);
    if (!call_end(&call, vmmem_graph_memory_create(pool->handle, &memory->handle)))
        Py_CLEAR(memory);
    return (PyObject *)memory;
}

static PyObject *memory_use(GraphMemory *memory, PyObject *args) {
    unsigned long long stream;
    PyObject *owner;
    if (!PyArg_ParseTuple(args, "KO", &stream, &owner))
        return NULL;
    GraphUse *use = (GraphUse *)PyType_GenericAlloc(graph_use_type, 0);
    if (use) {
        use->memory = (GraphMemory *)Py_NewRef((PyObject *)memory);
        use->stream = (void *)stream;
        use->stream_owner = Py_NewRef(owner);
    }
    return (PyObject *)use;
}

static PyObject *memory_release(GraphMemory *memory, PyObject *Py_UNUSED(unused)) {
    vmmem_graph_memory *handle;
    bool in_use;
    LOCK(memory);
    handle = memory->handle;
    if (!(in_use = memory->open_uses > 0))
        memory->handle = NULL;
    UNLOCK();
    if (in_use)
        return PyErr_Format(package.value_error,
                            "cannot release %R while a `with` block on its use() is open", memory);
    if (!handle)
        Py_RETURN_NONE;
    struct library_call call;
    call_begin(&call, true);
    vmmem_status status = vmmem_graph_memory_release(handle);
    if (status == VMMEM_OK)
        status = vmmem_graph_memory_reclaim(memory->pool->handle);
    return call_end(&call, status) ? Py_NewRef(Py_None) : NULL;
}

static void memory_finalize(GraphMemory *memory) {
    if (!memory->handle)
        return;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (PyErr_ResourceWarning((PyObject *)memory, 1,
                              "%R was dropped without release(), so its memory is kept for good",
                              memory) < 0)
        PyErr_WriteUnraisable((PyObject *)memory);
    PyErr_Restore(type, value, traceback);
}

static void memory_dealloc(GraphMemory *memory) {
    ASSERT(memory->open_uses == 0);
    PyTypeObject *type = Py_TYPE((PyObject *)memory);
    if (memory->handle && !memory->may_have_graphs) { /* It would keep the pool alive. */
        struct cleanup cleanup = cleanup_begin(true);
        vmmem_graph_memory_release(memory->handle);
        cleanup_end(cleanup);
    }
    Py_DECREF(memory->pool);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(memory);
    Py_DECREF(type);
}

static PyObject *get_released(GraphMemory *memory, void *Py_UNUSED(closure)) {
    bool released;
    LOCK(memory);
    released = !memory->handle;
    UNLOCK();
    return PyBool_FromLong(released);
}

static PyGetSetDef properties[] = {
    {"_released", (getter)get_released, NULL, NULL, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"_pool", T_OBJECT, offsetof(GraphMemory, pool), READONLY, NULL},
    {0},
};

static PyMethodDef methods[] = {
    {"_use", AS_METHOD(memory_use), METH_VARARGS, NULL},
    {"_release", AS_METHOD(memory_release), METH_NOARGS, NULL},
    {0},
};

PyType_Spec graph_memory_spec = {
    .name = "vmmem.native._ext.GraphMemoryBase",
    .basicsize = sizeof(GraphMemory),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .slots = (PyType_Slot[]){{Py_tp_new, memory_new},
                             {Py_tp_finalize, memory_finalize},
                             {Py_tp_dealloc, memory_dealloc},
                             {Py_tp_getset, properties},
                             {Py_tp_members, members},
                             {Py_tp_methods, methods},
                             {0}},
};
