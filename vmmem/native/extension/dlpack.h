/* What the three files of DLPack share. */
#pragma once

#include "dlpack_abi.h"
#include "extension.h"
#include "support/list.h"

#define LEGACY "dltensor"
#define VERSIONED "dltensor_versioned"
#define THE_CPU ((vmmem_device){VMMEM_CPU, 0})

/* ---- dlpack_export.c ---- */

struct export {
    union {
        struct dl_legacy legacy;
        struct dl_versioned versioned;
    };
    vmmem_block *block;
    bool readonly;
    struct link among_read_only;
    int64_t dims[];
};

/* The array must be locked, and have a storage. Returns NULL if there is no memory. */
struct export *begin_export(NDArray *array, vmmem_device device, bool versioned, bool copied);

/* Ends an export that no consumer took. An exception may be set. */
void abandon_export(struct export *export);

/* Whether the address is in a read-only storage that a consumer holds now. */
bool is_exported_read_only(const char *address);

/* ---- dlpack_import.c ---- */

enum capsule_state { USABLE, OTHER_VERSION, CONSUMED, NOT_DLPACK };

/* A managed tensor of either kind. */
struct opened {
    enum capsule_state state;
    uint32_t major, minor;
    void *managed;
    struct dl_tensor tensor;
    uint64_t flags;
    vmmem_deleter deleter;
    const char *used_name;
};

struct opened open_versioned(struct dl_versioned *managed);
PyObject *raise_unusable(PyObject *capsule, const struct opened *opened);

/* Raises unless the tensor has a shape, of at most MAX_DIMS dimensions. */
bool check_ndim(const struct dl_tensor *tensor);

/* A new array that owns the tensor. If that fails, the tensor is left as it was. `capsule` is where
 * it came from, or NULL. `streams` is a BlockStreams, or None. */
PyObject *import_tensor(const struct opened *opened, PyObject *capsule, vmmem_device device,
                        PyObject *streams);
