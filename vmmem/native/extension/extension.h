/* The base types of Allocator, Buffer, Storage, NDArray, Stream and GraphMemory. The package
 * subclasses them, and passes the extension whatever else it needs through `configure`.
 *
 * Code belongs here if it must be fast, if it must run without Python, or if it acquires a block or
 * an allocator. Ctrl-C can strike between any two steps of Python code, so whatever is acquired
 * must have its owning object before the C call returns.
 *
 * No call that takes a device allocator's lock is made with the GIL held. The lock's holder may be
 * in cuMemUnmap, which may wait for a host function, which may be Python code. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <structmember.h>

#include "calls.h"
#include "hooks/numpy_rule.h"
#include "threads.h"

enum { MAX_DIMS = 64, INLINE_DIMS = 4 };

/* Clearing this much takes long enough to let other threads run. */
#define ZERO_WITHOUT_GIL (256 * 1024)

/* A data type, as Python parsed it. Never freed. */
struct element {
    PyObject *dtype;
    uint8_t code, bits;
    uint16_t lanes;
    size_t alignment; /* also the bytes of one unpacked lane */
    char format[4];   /* of one lane, for the buffer protocol; empty if it has none */
};

static inline int64_t element_bits(const struct element *element) {
    return (int64_t)element->bits * element->lanes;
}

struct layout {
    const struct element *element;
    int ndim;
    size_t nbytes;
    int64_t shape[MAX_DIMS];
};

typedef struct {
    PyObject_HEAD
    vmmem_allocator *handle;
    PyObject *key; /* the handle as an int, for package.allocator_objects */
    /* Calls may wait for a device, whose work may be waiting for the GIL, so they release it. */
    bool may_wait;
    bool is_on_host;            /* whether its memory is the CPU's, pinned or not */
    PyObject *on_out_of_memory; /* NULL if there is none; LOCK guards it */
    PyObject *weak_references;
} Allocator;

typedef struct {
    PyObject_HEAD
    void *handle; /* NULL until Stream.__init__ has run, and then never changed */
    int device_id;
} Stream;

/* The arguments of Storage.from_pointer. They belong to the block, because an export can keep the
 * block after the Storage has gone. */
struct borrowed {
    PyObject *owner, *deleter;
};

typedef struct {
    PyObject_HEAD
    Allocator *allocator; /* NULL if the memory is borrowed */
    struct borrowed *borrowed;
    bool readonly;
    PyObject *weak_references;

    /* LOCK guards the rest. A storage that has a view is never detached, so an array may use its
     * storage's block without that lock. */
    vmmem_block *block; /* NULL once detached */
    size_t views;
    enum { NOT_RESIZING, GROWING, SHRINKING } resizing;
    /* A BlockStreams, or NULL. The block holds the reference, out of the collector's sight, so that
     * no stream is destroyed before the block has been freed. */
    PyObject *streams;
} Storage;

typedef struct {
    PyObject_HEAD
    const struct element *element;
    PyObject *weak_references;

    /* LOCK guards the rest, which array_ensure_storage and _drop_memory change.
     *
     * Most arrays die without anyone asking for their Storage, so `empty` makes none. Exactly one
     * of the next two is set: until there is a storage, the array frees `data` to its allocator. */
    Storage *storage;
    Allocator *allocator;
    Stream *stream; /* the allocation's, if one was named, until there is a storage to keep it */
    char *data;
    size_t nbytes;
    int ndim;
    unsigned buffer_exports;
    int64_t *shape; /* followed by the strides, in elements */
    int64_t inline_dims[2 * INLINE_DIMS];
} NDArray;

/* What the extension needs from the Python package; see vmmem/storage/wiring.py. */
extern struct package {
    PyObject *naive_class, *pooled_class, *buffer_class, *storage_class, *array_class;
    PyObject *device_class, *stream_class, *numpy_array_class;
    PyObject *value_error, *type_error, *index_error, *buffer_error, *error_for_status;
    PyObject *elements, *find_element, *element_of_code, *default_dtype;
    PyObject *work_stream, *order_work_stream, *place_result, *allocate_result;
    PyObject *allocator_objects, *defaults, *get_overrides, *choose_allocator;
    PyObject *allocate_storage, *streams_of_block;
    PyObject *huge_page_switch;
} package;

extern PyTypeObject *allocator_type, *buffer_type, *storage_type, *array_type, *stream_type;
extern PyTypeObject *graph_memory_type, *graph_use_type;
extern PyType_Spec allocator_spec, buffer_spec, storage_spec, array_spec, stream_spec;
extern PyType_Spec graph_memory_spec, graph_use_spec;

/* The array must be locked for these three, unless no other thread can see it yet. */

static inline int64_t *array_strides(const NDArray *array) { return array->shape + array->ndim; }

static inline bool array_is_readonly(const NDArray *array) {
    return array->storage && array->storage->readonly;
}

static inline vmmem_device array_device(const NDArray *array) {
    return array->storage ? vmmem_block_device(array->storage->block)
                          : vmmem_allocator_get_device(array->allocator->handle);
}

/* The collector needs to know an array only if it can be part of a cycle: through the owner of
 * borrowed memory, which has no allocator, or through an allocator's callback. A device's default
 * allocator is kept alive anyway. */
static inline void array_track_if_needed(NDArray *array, const Allocator *allocator) {
    if (!allocator || !vmmem_manager_is_default(allocator->handle))
        PyObject_GC_Track(array);
}

#define AS_METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* ---- tracemalloc.c ---- */

/* NumPy's is 389047. This one spells "vmem" in ASCII. */
enum { TRACEMALLOC_DOMAIN = 0x766d656d };

extern atomic_bool tracemalloc_was_on;

void find_tracemalloc(void);

/* With the GIL, after an allocation or a resize. */
void tracemalloc_add(const Allocator *allocator, const void *data, size_t nbytes);

void tracemalloc_remove_now(const void *data);

/* Before a free, since another thread may get the address at once. It needs no GIL. */
static inline void tracemalloc_remove(const void *data) {
    if (unlikely(load_relaxed(&tracemalloc_was_on)))
        tracemalloc_remove_now(data);
}

/* vmmem_block_unref, and tracemalloc_remove if that will free the block. */
void unref_block(vmmem_block *block);

/* ---- arguments.c ---- */

struct signature {
    const char *function;
    int required, positional, count;
    const char *names[8];
    _Atomic(PyObject *) interned[8]; /* filled on first use, and only ever compared */
};

/* Fills `values` with borrowed references, and leaves NULL where an argument was not given. */
bool bind_arguments(struct signature *signature, PyObject *const *args, Py_ssize_t nargs,
                    PyObject *keywords, PyObject **values);
bool parse_size(PyObject *value, const char *name, size_t *size);
const struct element *parse_element(PyObject *dtype);
const struct element *element_of_code(int code, int bits, int lanes);
bool parse_layout(PyObject *shape, const struct element *element, struct layout *layout);
bool parse_strides(PyObject *given, int ndim, int64_t *strides);

/* Reads the arguments of reshape into `ndim` and `shape`. Negative extents are left as they are. */
bool parse_new_shape(PyObject *const *args, Py_ssize_t nargs, struct layout *layout);

/* Sets `nbytes` from the other fields. Returns false, and raises nothing, if it is too large. */
bool measure_layout(struct layout *layout);

PyObject *device_object(vmmem_device device);

/* Clears any exception but one like KeyboardInterrupt, and returns whether none is left. */
bool clear_ordinary_exception(void);

PyObject *py_as_size(PyObject *module, PyObject *args);
PyObject *py_make_element(PyObject *module, PyObject *args);

/* ---- allocator.c ---- */

/* A new reference to the allocator for a call's `device` and `allocator`; either may be NULL. */
Allocator *select_allocator(PyObject *device, PyObject *allocator);

/* A new reference to the live object for a handle, or to None. */
PyObject *allocator_object_for(vmmem_allocator *handle);

PyObject *py_create_allocator(PyObject *module, PyObject *args);
PyObject *py_look_up_allocator(PyObject *module, PyObject *args);
PyObject *py_watch_overrides(PyObject *module, PyObject *unused);

/* ---- out_of_memory.c ---- */

PyObject *allocator_get_callback(Allocator *allocator, void *closure);
int allocator_set_callback(Allocator *allocator, PyObject *function, void *closure);

/* ---- buffer.c ---- */

PyObject *allocator_free_buffer(Allocator *allocator, PyObject *const *args, Py_ssize_t nargs,
                                PyObject *keywords);

PyObject *py_blank_buffer(PyObject *module, PyObject *unused);
PyObject *py_storage_from_buffer(PyObject *module, PyObject *const *args, Py_ssize_t nargs,
                                 PyObject *keywords);

/* ---- storage.c ---- */

/* A Storage with no block yet. */
Storage *storage_new(void);

/* Gives a new Storage a live block of an allocator. It raises nothing, but may release the GIL. */
vmmem_status storage_adopt(Storage *storage, Allocator *allocator, void *ptr);

/* Undoes storage_adopt, and leaves the block live. */
void storage_disown(Storage *storage);

/* Keeps a BlockStreams for as long as the block lives. The storage must be new or locked. */
void storage_set_streams(Storage *storage, PyObject *streams);

/* Drops a reference to the BlockStreams of a block that vmmem_free has just taken. It needs no GIL.
 */
void drop_streams_after_free(PyObject *streams, vmmem_device device);

/* Counts one more view, and takes a reference for it. Raises if the storage was detached. */
bool storage_add_view(Storage *storage);
void storage_remove_view(Storage *storage);

/* Takes the block out of the storage. `streams` gets a new reference, or NULL. */
bool storage_detach(Storage *storage, void **data, size_t *nbytes, PyObject **streams);

PyObject *py_allocate_storage(PyObject *module, PyObject *args);
PyObject *py_borrow(PyObject *module, PyObject *args);

/* ---- empty.c ---- */

PyObject *allocator_empty(Allocator *allocator, PyObject *const *args, Py_ssize_t nargs,
                          PyObject *keywords);

PyObject *py_empty(PyObject *module, PyObject *const *args, Py_ssize_t nargs, PyObject *keywords);
PyObject *py_zeros(PyObject *module, PyObject *const *args, Py_ssize_t nargs, PyObject *keywords);

/* ---- ndarray.c ---- */

/* An array with row-major strides and no memory. It is not yet known to the collector. */
NDArray *array_new(const struct layout *layout);

/* Makes a new array a view of the storage, with no address yet. Dropping the array undoes that. */
bool array_attach(NDArray *view, Storage *storage);

/* Makes the array's Storage if it has none yet. From then on, it always has one. */
bool array_ensure_storage(NDArray *array);

/* The array must be locked. */
bool array_is_contiguous(const NDArray *array, bool row_major);
PyObject *tuple_of_ints(const int64_t *values, int count);

/* ---- views.c ---- */

struct span {
    char *data;
    size_t nbytes;
};

/* Where the elements of a view lie in its storage. */
struct placement {
    size_t offset; /* of the first element, in bytes */
    struct layout layout;
    int64_t strides[MAX_DIMS];
};

/* The bytes that an array's elements span: before the first element's start, and from there on. */
struct reach {
    __int128 before, after;
};

/* As array_new, but with strides. Nothing checks them yet. */
NDArray *array_new_strided(const struct layout *layout, const int64_t *strides);

/* These two are for an array that no other thread can see yet. */
struct reach array_reach(const NDArray *array);
bool array_splits_bytes(const NDArray *array);

/* The reach that an array, which is not empty, would have with these strides. The strides,
 * `element_size` and the result share one unit: bytes, or elements. */
struct reach reach_with_strides(const NDArray *array, const int64_t *strides, int64_t element_size);

/* Makes a new array a view at `offset` from the start of `within`, or else of the storage. */
bool array_place(NDArray *view, Storage *storage, const struct span *within, size_t offset);

/* Describes the array as it is at one moment, and returns a new reference to its storage. */
Storage *array_placement(NDArray *array, struct placement *placement);

/* A new view. Its bounds are checked, even if it is part of another array, because that array may
 * have dropped its memory since. Its alignment is not checked. */
NDArray *array_at(Storage *storage, const struct placement *placement);

PyObject *array_view(NDArray *array, PyObject *const *args, Py_ssize_t nargs, PyObject *keywords);

extern const char alloc_ndarray_doc[];
PyObject *storage_alloc_ndarray(Storage *storage, PyObject *const *args, Py_ssize_t nargs,
                                PyObject *keywords);

PyObject *py_strided_view(PyObject *module, PyObject *args);

/* ---- indexing.c ---- */

PyObject *array_subscript(NDArray *array, PyObject *index);
Py_ssize_t array_length(NDArray *array);

/* ---- reshape.c ---- */

PyObject *array_reshape(NDArray *array, PyObject *const *args, Py_ssize_t nargs);

/* ---- small_copies.c ---- */

PyObject *py_copy_if_small(PyObject *module, PyObject *const *args, Py_ssize_t nargs);

/* ---- backend.c ---- */

/* Fills a table from what describe_backend in vmmem/backends.py returned. The table owns a
 * reference to the backend, so it must be given to the library exactly once. */
bool backend_table(PyObject *description, vmmem_backend *table);

PyObject *py_register_backend(PyObject *module, PyObject *args);

/* ---- buffer_protocol.c ---- */

int array_get_buffer(NDArray *array, Py_buffer *view, int flags);
void array_release_buffer(NDArray *array, Py_buffer *view);

/* ---- dlpack_export.c, dlpack_import.c and dlpack_table.c ---- */

void guard_exports_across_fork(void);

PyObject *py_export_capsule(PyObject *module, PyObject *args);
PyObject *py_capsule_device(PyObject *module, PyObject *capsule);
PyObject *py_import_capsule(PyObject *module, PyObject *args);
PyObject *py_exchange_table(PyObject *module, PyObject *unused);
