#include "extension.h"

#include <dlfcn.h>

struct package package;
PyTypeObject *allocator_type, *buffer_type, *storage_type, *array_type, *stream_type;
PyTypeObject *graph_memory_type, *graph_use_type;

static PyObject *py_configure(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args),
                              PyObject *keywords) {
#define SLOT(name)                                                                                 \
    {                                                                                              \
        #name, &package.name                                                                       \
    }
    static const struct {
        const char *name;
        PyObject **slot;
    } slots[] = {
        SLOT(naive_class),      SLOT(pooled_class),      SLOT(buffer_class),
        SLOT(storage_class),    SLOT(array_class),       SLOT(device_class),
        SLOT(value_error),      SLOT(type_error),        SLOT(buffer_error),
        SLOT(error_for_status), SLOT(elements),          SLOT(find_element),
        SLOT(default_dtype),    SLOT(allocator_objects), SLOT(defaults),
        SLOT(get_overrides),    SLOT(choose_allocator),  SLOT(allocate_storage),
        SLOT(huge_page_switch), SLOT(stream_class),      SLOT(streams_of_block),
        SLOT(index_error),      SLOT(numpy_array_class), SLOT(element_of_code),
        SLOT(work_stream),      SLOT(order_work_stream), SLOT(place_result),
        SLOT(allocate_result),
    };
    for (size_t index = 0; index < sizeof slots / sizeof *slots; index++) {
        PyObject *value = keywords ? PyDict_GetItemString(keywords, slots[index].name) : NULL;
        if (!value)
            return PyErr_Format(PyExc_TypeError, "configure() needs %s", slots[index].name);
        *slots[index].slot = Py_NewRef(value); /* kept for good: arrays outlive modules at exit */
    }
    Py_RETURN_NONE;
}

/* The path of the libvmmem in use. A program that embeds Python may have loaded its own. */
static PyObject *py_loaded_library(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    Dl_info library;
    if (!dladdr(vmmem_version(), &library))
        return PyErr_Format(PyExc_ImportError, "cannot tell where libvmmem was loaded from");
    return PyUnicode_DecodeFSDefault(library.dli_fname);
}

#define ALLOCATION_ARGUMENTS                                                                       \
    "(shape, dtype='float32', device=None, *, allocator=None, alignment=64, stream=None)\n--\n\n"

static PyMethodDef functions[] = {
    {"empty", AS_METHOD(py_empty), METH_FASTCALL | METH_KEYWORDS,
     "empty" ALLOCATION_ARGUMENTS
     "Allocate a contiguous :class:`NDArray` whose contents are arbitrary.\n\n"
     "The memory comes from ``allocator``, or else from the one that :func:`use_allocator` chose\n"
     "for the device, or else from the device's default. ``device=None`` means the allocator's\n"
     "device, or else the CPU. ``alignment`` is a power of two. On a device, the memory is\n"
     "ready for work on ``stream``."},
    {"zeros", AS_METHOD(py_zeros), METH_FASTCALL | METH_KEYWORDS,
     "zeros" ALLOCATION_ARGUMENTS "Like :func:`empty`, with every byte zero.\n\n"
     "A pool leaves fresh host pages untouched, so they cost nothing until they are used."},
    {"configure", AS_METHOD(py_configure), METH_VARARGS | METH_KEYWORDS, NULL},
    {"loaded_library", py_loaded_library, METH_NOARGS, NULL},
    {"as_size", py_as_size, METH_VARARGS, NULL},
    {"make_element", py_make_element, METH_VARARGS, NULL},
    {"call_library", py_call_library, METH_VARARGS, NULL},
    {"create_allocator", py_create_allocator, METH_VARARGS, NULL},
    {"look_up_allocator", py_look_up_allocator, METH_VARARGS, NULL},
    {"watch_overrides", py_watch_overrides, METH_NOARGS, NULL},
    {"register_backend", py_register_backend, METH_VARARGS, NULL},
    {"blank_buffer", py_blank_buffer, METH_NOARGS, NULL},
    {"storage_from_buffer", AS_METHOD(py_storage_from_buffer), METH_FASTCALL | METH_KEYWORDS,
     "storage_from_buffer(cls, buffer)\n--\n\n"},
    {"allocate_storage", py_allocate_storage, METH_VARARGS, NULL},
    {"borrow", py_borrow, METH_VARARGS, NULL},
    {"strided_view", py_strided_view, METH_VARARGS, NULL},
    {"copy_if_small", AS_METHOD(py_copy_if_small), METH_FASTCALL, NULL},
    {"export_capsule", py_export_capsule, METH_VARARGS, NULL},
    {"capsule_device", py_capsule_device, METH_O, NULL},
    {"import_capsule", py_import_capsule, METH_VARARGS, NULL},
    {"exchange_table", py_exchange_table, METH_NOARGS, NULL},
    {0},
};

static bool add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type) {
    *type = (PyTypeObject *)PyType_FromSpec(spec);
    return *type && PyModule_AddType(module, *type) == 0;
}

PyMODINIT_FUNC PyInit__ext(void) {
    static PyModuleDef definition = {
        PyModuleDef_HEAD_INIT,
        .m_name = "vmmem.native._ext",
        .m_size = -1,
        .m_methods = functions,
    };
    find_tracemalloc();
    find_thread_state_function();
    guard_exports_across_fork();
    PyObject *module = PyModule_Create(&definition);
    if (module && !(add_type(module, &allocator_spec, &allocator_type) &&
                    add_type(module, &buffer_spec, &buffer_type) &&
                    add_type(module, &storage_spec, &storage_type) &&
                    add_type(module, &array_spec, &array_type) &&
                    add_type(module, &stream_spec, &stream_type) &&
                    add_type(module, &graph_memory_spec, &graph_memory_type) &&
                    add_type(module, &graph_use_spec, &graph_use_type)))
        Py_CLEAR(module);
#if FREE_THREADED
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED) < 0)
        Py_CLEAR(module);
#endif
    return module;
}
