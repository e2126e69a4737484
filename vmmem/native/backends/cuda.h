/* The CUDA backends.
 *
 *   cuda_driver.c         opening the driver and its devices
 *   cuda_memory.c         the backends for device memory and pinned memory
 *   cuda_pages.c          virtual memory
 *   cuda_peers.c          which other devices may use that
 *   cuda_shared.c         memory that other processes can map
 *   cuda_own_streams.c    the streams that vmmem creates
 *   cuda_streams.c        questions about any stream, and waiting for one
 *   cuda_events.c         events
 *   cuda_stream_safety.c  what the stream layer needs of all that
 *   cuda_copies.c         copies and fills
 */
#pragma once

#include <pthread.h>

#include "backends/backend.h"
#include "backends/cuda_abi.h"
#include "support/list.h"

enum { MAX_DEVICES = 64 };

/* A bit for each device's id. */
typedef uint64_t device_set;

#define CUDA_FUNCTION_POINTER(name, suffix, parameters) cu_result(*name) parameters;
extern struct cuda_driver {
    CUDA_FUNCTIONS(CUDA_FUNCTION_POINTER)
} driver;

struct cuda_device {
    struct backend backend;
    int handle;
    void *context; /* the primary one, retained for the life of the process */
    size_t total_bytes;
    bool is_integrated; /* Its memory is the host's. */

    pthread_mutex_t events_lock;
    struct cuda_event *spare_events;
    size_t spare_count;

    /* A call that would break a capture is made with this held for reading, and only while none is
     * announced. So a capture cannot begin in the middle of one. */
    pthread_rwlock_t captures_lock;
    size_t announced_captures;

    /* This guards all that follows, for every pool of the device. */
    pthread_mutex_t mappings_lock;
    struct link mappings;
    struct link stale_mappings; /* The driver refused to unmap these, and no pool has them. */
    device_set possible_peers, peers;
    bool rdma_capable;
};

/* One handle of the virtual memory API, and where it is mapped: a page, a bundle, or shared memory.
 * The last has no `handle`, which is released once it is mapped. */
struct cuda_mapping {
    struct link link;
    cu_u64 handle;
    uintptr_t address;
    size_t size;
};

static inline struct cuda_device *cuda_device_of(struct backend *backend) {
    return container_of(backend, struct cuda_device, backend);
}

/* ---- cuda_driver.c ---- */

/* Opens the driver if need be, and fails if it cannot be used in this process. */
vmmem_status cuda_ready(void);

vmmem_status cuda_device_open(int id, struct cuda_device **device);

/* NULL if vmmem has not opened it. */
struct cuda_device *cuda_device_if_open(int id);

/* The device of the calling thread's context; failing that, one that is open, or else 0. */
vmmem_status cuda_likeliest_device(int *id);

/* The device whose primary context this is. */
vmmem_status cuda_device_of_context(void *context, int *id);

/* For memory from another process, which may number the devices differently. */
vmmem_status cuda_device_with_uuid(const unsigned char uuid[CU_UUID_BYTES], int *id);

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

/* ---- cuda_memory.c ---- */

/* With the device's context current. */
vmmem_status cuda_init_backend(struct cuda_device *device, int id);
vmmem_status cuda_backend(int id, struct backend **backend);
vmmem_status pinned_backend(struct backend **backend);
vmmem_status cuda_backend_ready(struct backend *backend);

/* ---- cuda_pages.c ---- */

/* With the device's context current. Gives its backend paging, if that works there. */
vmmem_status cuda_init_paging(struct cuda_device *device);

/* ---- cuda_peers.c ---- */

vmmem_status cuda_find_possible_peers(struct cuda_device *device, int device_count);

/* Call this once a device has been opened, so that it can use the memory of the others. */
void cuda_admit_new_device(int id);

/* These two need the device's context and its mappings_lock. */
void cuda_admit_active_peers(struct cuda_device *device);
vmmem_status cuda_allow_access(struct cuda_device *device, uintptr_t address, size_t size);

/* ---- cuda_own_streams.c: each needs a driver that is ready ---- */

/* If vmmem created the stream, this sets its id and its device, and returns true. */
bool cuda_find_own_stream(struct stream *stream);

/* A stream of vmmem's is destroyed with its last reference. For any other, these do nothing. */
void cuda_ref_own_stream(const struct stream *stream);
void cuda_unref_own_stream(const struct stream *stream);

bool cuda_any_own_stream_captures(int device_id);

/* ---- cuda_streams.c ---- */

static inline void *cuda_explicit_handle(void *stream) {
    return stream ? stream : CU_LEGACY_STREAM;
}

/* A default stream means that of the current context, in these three. */
vmmem_status cuda_is_capturing(void *stream, bool *capturing);
vmmem_status cuda_capture_id(void *stream, uint64_t *id);
vmmem_status cuda_refuse_if_capturing(void *stream);

vmmem_status cuda_require_device(void *stream, int expected);

/* As cuda_enter, but fails if the stream is of another device. */
vmmem_status cuda_enter_for_stream(int device_id, void *stream, struct cuda_scope *scope);

/* ---- cuda_events.c ---- */

struct cuda_event {
    void *handle;
    struct cuda_device *device;
    struct cuda_event *next;
};

/* With the device's context current. */
vmmem_status cuda_record_event(struct cuda_device *device, void *stream, struct cuda_event **event);
vmmem_status cuda_poll_event(struct cuda_event *event, bool wait, bool *done);
void cuda_recycle_event(struct cuda_event *event);

/* ---- cuda_stream_safety.c and cuda_copies.c ---- */

extern const struct stream_ops cuda_stream_ops;
vmmem_status cuda_zero(struct backend *backend, void *ptr, size_t nbytes, void *stream);
