/* The structures of DLPack 1.x, written from its specification. A test compares them with the
 * real header. */
#pragma once

#include <stdint.h>

enum {
    DL_MAJOR = 1,
    DL_MINOR = 3,
    DL_READ_ONLY = 1,
    DL_IS_COPIED = 2,
    DL_SUBBYTE_PADDED = 4,
};

struct dl_tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};

struct dl_legacy {
    struct dl_tensor tensor;
    void *context;
    void (*deleter)(struct dl_legacy *);
};

struct dl_versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct dl_versioned *);
    uint64_t flags;
    struct dl_tensor tensor;
};

typedef void (*dl_set_error)(void *context, const char *kind, const char *message);

/* The C exchange table. Each function returns 0, or -1 on a failure. An "object" is a PyObject. */
struct dl_exchange_table {
    uint32_t major, minor;
    const void *older_table;
    int (*allocate)(struct dl_tensor *prototype, struct dl_versioned **result, void *context,
                    dl_set_error set_error);
    int (*from_object)(void *object, struct dl_versioned **result);
    int (*to_object)(struct dl_versioned *managed, void **object);
    int (*borrow_from_object)(void *object, struct dl_tensor *result);
    int (*current_work_stream)(int32_t device_type, int32_t device_id, void **stream);
};
