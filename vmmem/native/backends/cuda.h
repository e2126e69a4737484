/* The CUDA backends. cuda_driver.c opens the driver and its devices, cuda_memory.c has device and
 * pinned memory, and cuda_streams.c has streams, events and copies. */
#pragma once

#include <pthread.h>

#include "backends/backend.h"
#include "backends/cuda_abi.h"

#define CUDA_FUNCTION_POINTER(name, suffix, parameters) cu_result(*name) parameters;
extern struct cuda_driver {
    CUDA_FUNCTIONS(CUDA_FUNCTION_POINTER)
} driver;

struct cuda_device {
    struct backend backend;
    int handle;
    void *context; /* the primary one, retained for the life of the process */
    size_t total_bytes;
    pthread_mutex_t events_lock;
    struct cuda_event *spare_events;
    size_t spare_count;
};

/* Opens the driver if need be, and fails if it cannot be used in this process. */
vmmem_status cuda_ready(void);

vmmem_status cuda_device_open(int id, struct cuda_device **device);

/* The device of the calling thread's context; failing that, one that is open, or else 0. */
vmmem_status cuda_likeliest_device(int *id);

/* The device whose primary context this is. */
vmmem_status cuda_device_of_context(void *context, int *id);

/* Between these two calls the device's context is current, and nothing that this thread does can
 * break the capture of a stream that it does not name. */
struct cuda_scope {
    struct cuda_device *device;
    int capture_mode;
};
vmmem_status cuda_enter(int id, struct cuda_scope *scope);

/* Passes `status` through. */
vmmem_status cuda_leave(struct cuda_scope *scope, vmmem_status status);

vmmem_status cuda_failure(cu_result result, const char *function);

static inline vmmem_status cuda_status(cu_result result, const char *function) {
    return likely(result == CU_OK) ? VMMEM_OK : cuda_failure(result, function);
}

/* A driver call, as a status. */
#define CU(function, ...) cuda_status(driver.function(__VA_ARGS__), #function)

static inline bool cuda_undone(cu_result result) {
    return result == CU_OK || result == CU_DEINITIALIZED;
}

/* For a call that frees or undoes something. Its caller cannot report a failure, so it is tried
 * twice instead. */
#define CU_UNDO(function, ...)                                                                     \
    (cuda_undone(driver.function(__VA_ARGS__)) || cuda_undone(driver.function(__VA_ARGS__)))

static inline bool cuda_enter_to_undo(int id, struct cuda_scope *scope) {
    return cuda_enter(id, scope) == VMMEM_OK || cuda_enter(id, scope) == VMMEM_OK;
}

vmmem_status cuda_init_backend(struct cuda_device *device, int id);
vmmem_status cuda_backend(int id, struct backend **backend);
vmmem_status pinned_backend(struct backend **backend);

extern const struct stream_ops cuda_stream_ops;
vmmem_status cuda_backend_ready(struct backend *backend);
vmmem_status cuda_zero(struct backend *backend, void *ptr, size_t nbytes, void *stream);
