/* CUDA streams, events, copies and fills. */
#include "backends/cuda.h"
#include "support/error.h"

enum { SPARE_EVENTS_KEPT = 64 };

struct cuda_event {
    void *handle;
    struct cuda_device *device;
    struct cuda_event *next;
};

static void *explicit_handle(void *stream) { return stream ? stream : CU_LEGACY_STREAM; }

/* These name a different stream in each context. */
static bool is_default(void *stream) { return (uintptr_t)stream <= (uintptr_t)CU_THREAD_STREAM; }

/* While a blocking stream captures, the legacy stream is as unusable as if it did itself. */
static vmmem_status is_capturing(void *stream, bool *capturing) {
    int state = 0;
    cu_result result = driver.cuStreamIsCapturing(explicit_handle(stream), &state);
    *capturing = state != 0 || result == CU_CAPTURE_IMPLICIT;
    return *capturing ? VMMEM_OK : cuda_status(result, "cuStreamIsCapturing");
}

static vmmem_status refuse_if_capturing(void *stream) {
    bool capturing;
    TRY(is_capturing(stream, &capturing));
    if (capturing)
        return fail(VMMEM_DEVICE_ERROR, "cannot wait for stream %p during a stream capture",
                    stream);
    return VMMEM_OK;
}

/* Leaves ANY_DEVICE if the stream cannot say. Nothing but its state is asked of a capturing stream:
 * other queries are reported to invalidate the capture (NVIDIA/cccl, pull request 9136). */
static vmmem_status ask_device(void *stream, int *device_id) {
    bool capturing;
    void *context;
    *device_id = ANY_DEVICE;
    if (is_default(stream))
        return VMMEM_OK;
    TRY(cuda_ready());
    TRY(is_capturing(stream, &capturing));
    if (capturing)
        return VMMEM_OK;
    TRY(CU(cuStreamGetCtx, stream, &context));
    return cuda_device_of_context(context, device_id);
}

vmmem_status vmmem_cuda_stream_device(void *stream, int *device_id) {
    TRY(ask_device(stream, device_id));
    return *device_id == ANY_DEVICE ? cuda_likeliest_device(device_id) : VMMEM_OK;
}

static vmmem_status require_device(void *stream, int expected) {
    int actual;
    TRY(ask_device(stream, &actual));
    if (actual != expected && actual != ANY_DEVICE)
        return fail(VMMEM_INVALID_ARGUMENT, "stream %p is of device cuda:%d, not cuda:%d", stream,
                    actual, expected);
    return VMMEM_OK;
}

/* ---- Events ---- */

static void recycle_event(struct cuda_event *event) {
    struct cuda_device *device = event->device;
    if (cuda_ready() != VMMEM_OK) {
        free(event); /* in a forked child */
        return;
    }
    pthread_mutex_lock(&device->events_lock);
    bool keep = device->spare_count < SPARE_EVENTS_KEPT;
    if (keep) {
        event->next = device->spare_events;
        device->spare_events = event;
        device->spare_count++;
    }
    pthread_mutex_unlock(&device->events_lock);
    if (keep)
        return;
    struct cuda_scope scope;
    if (cuda_enter_to_undo(device->backend.device.id, &scope)) {
        (void)CU_UNDO(cuEventDestroy, event->handle);
        cuda_leave(&scope, VMMEM_OK);
    }
    free(event);
}

static vmmem_status take_event(struct cuda_device *device, struct cuda_event **event) {
    pthread_mutex_lock(&device->events_lock);
    if ((*event = device->spare_events)) {
        device->spare_events = (*event)->next;
        device->spare_count--;
    }
    pthread_mutex_unlock(&device->events_lock);
    if (*event)
        return VMMEM_OK;
    if (!(*event = malloc(sizeof **event)))
        return fail_bookkeeping();
    (*event)->device = device;
    vmmem_status status = CU(cuEventCreate, &(*event)->handle, CU_NO_TIMING);
    if (status != VMMEM_OK)
        free(*event);
    return status;
}

static vmmem_status record_event(struct cuda_device *device, void *stream,
                                 struct cuda_event **event) {
    TRY(take_event(device, event));
    vmmem_status status = CU(cuEventRecord, (*event)->handle, explicit_handle(stream));
    if (status != VMMEM_OK)
        recycle_event(*event);
    return status;
}

/* ---- What the stream layer needs ---- */

static vmmem_status identify(struct backend *self, struct stream *stream, bool *capturing) {
    (void)self;
    stream->handle = explicit_handle(stream->handle);
    stream->always_valid = stream->handle == CU_LEGACY_STREAM;
    if (stream->device == ANY_DEVICE)
        TRY(vmmem_cuda_stream_device(stream->handle, &stream->device));
    struct cuda_scope scope;
    TRY(cuda_enter(stream->device, &scope));
    /* The top bit keeps it apart from the driver's ids, which count up from zero. */
    stream->alias = (uint64_t)1 << 63 | (uint64_t)stream->device << 56 | (uintptr_t)stream->handle;
    cu_u64 id = stream->alias;
    vmmem_status status = is_capturing(stream->handle, capturing);
    if (status == VMMEM_OK && !*capturing && !stream->always_valid)
        status = CU(cuStreamGetId, stream->handle, &id);
    stream->id = id;
    return cuda_leave(&scope, status);
}

static vmmem_status verify(struct backend *self, const struct stream *stream) {
    (void)self;
    return require_device(stream->handle, stream->device);
}

/* The per-thread default stream has the same handle on every thread, so this thread cannot name
 * another's. The legacy stream waits for all of them, so an event there serves instead. */
static void *reachable_handle(const struct stream *stream) {
    cu_u64 id;
    bool other_thread = stream->handle == CU_THREAD_STREAM &&
                        (driver.cuStreamGetId(CU_THREAD_STREAM, &id) != CU_OK || id != stream->id);
    return other_thread ? CU_LEGACY_STREAM : stream->handle;
}

/* If no event can be recorded, waiting for the stream makes one unnecessary. */
static vmmem_status try_record(const struct stream *stream, void **event,
                               enum record_result *result) {
    struct cuda_scope scope;
    TRY(cuda_enter(stream->device, &scope));
    void *handle = stream->handle;
    bool capturing;
    vmmem_status status = is_capturing(handle, &capturing);
    if (status == VMMEM_OK && !capturing && (handle = reachable_handle(stream)) != stream->handle)
        status = is_capturing(handle, &capturing);
    if (status == VMMEM_OK && capturing)
        *result = RECORD_CAPTURING;
    if (status != VMMEM_OK || capturing)
        return cuda_leave(&scope, status);
    if (record_event(scope.device, handle, (struct cuda_event **)event) == VMMEM_OK)
        *result = RECORD_DONE;
    else if ((status = CU(cuStreamSynchronize, handle)) == VMMEM_OK)
        *result = RECORD_NOT_NEEDED;
    return cuda_leave(&scope, status);
}

static enum record_result record_or_wait(struct backend *self, const struct stream *stream,
                                         void **event) {
    (void)self;
    enum record_result result = RECORD_FAILED;
    if (try_record(stream, event, &result) != VMMEM_OK)
        try_record(stream, event, &result); /* A free cannot report a failure, so try once more. */
    return result;
}

static vmmem_status poll(struct backend *self, void *opaque, bool wait, bool *done) {
    (void)self;
    struct cuda_event *event = opaque;
    struct cuda_scope scope;
    TRY(cuda_enter(event->device->backend.device.id, &scope));
    cu_result result = (wait ? driver.cuEventSynchronize : driver.cuEventQuery)(event->handle);
    *done = cuda_undone(result);
    if (*done || result == CU_NOT_READY)
        return cuda_leave(&scope, VMMEM_OK);
    return cuda_leave(&scope, cuda_failure(result, wait ? "cuEventSynchronize" : "cuEventQuery"));
}

static void drop(struct backend *self, void *event) {
    (void)self;
    recycle_event(event);
}

const struct stream_ops cuda_stream_ops = {
    .identify = identify,
    .verify = verify,
    .record_event = record_or_wait,
    .poll_event = poll,
    .destroy_event = drop,
};

/* ---- Streams for users ---- */

vmmem_status vmmem_cuda_stream_create(int device_id, void **stream) {
    struct cuda_scope scope;
    TRY(cuda_enter(device_id, &scope));
    return cuda_leave(&scope, CU(cuStreamCreate, stream, CU_NON_BLOCKING));
}

void vmmem_cuda_stream_destroy(int device_id, void *stream) {
    struct cuda_scope scope;
    if (!cuda_enter_to_undo(device_id, &scope))
        return;
    (void)CU_UNDO(cuStreamDestroy, stream);
    cuda_leave(&scope, VMMEM_OK);
}

static vmmem_status enter_for_stream(int device_id, void *stream, struct cuda_scope *scope) {
    TRY(require_device(stream, device_id));
    return cuda_enter(device_id, scope);
}

vmmem_status vmmem_cuda_stream_synchronize(int device_id, void *stream) {
    struct cuda_scope scope;
    TRY(enter_for_stream(device_id, stream, &scope));
    vmmem_status status = refuse_if_capturing(stream);
    if (status == VMMEM_OK)
        status = CU(cuStreamSynchronize, explicit_handle(stream));
    return cuda_leave(&scope, status);
}

static vmmem_status wait_for(void *stream, int other_device_id, void *other) {
    struct cuda_scope scope;
    struct cuda_event *event = NULL;
    TRY(enter_for_stream(other_device_id, other, &scope));
    vmmem_status status = refuse_if_capturing(other);
    if (status == VMMEM_OK)
        status = record_event(scope.device, other, &event);
    TRY(cuda_leave(&scope, status));
    /* The wait takes a snapshot, so the event can be recorded again at once. */
    status = CU(cuStreamWaitEvent, explicit_handle(stream), event->handle, 0);
    recycle_event(event);
    return status;
}

vmmem_status vmmem_cuda_stream_wait(int device_id, void *stream, int other_device_id, void *other) {
    if (device_id == other_device_id && explicit_handle(stream) == explicit_handle(other))
        return VMMEM_OK;
    struct cuda_scope scope;
    bool capturing;
    TRY(enter_for_stream(device_id, stream, &scope));
    vmmem_status status = is_capturing(stream, &capturing);
    if (status == VMMEM_OK && !capturing)
        status = wait_for(stream, other_device_id, other);
    return cuda_leave(&scope, status);
}

/* ---- Copies and fills ---- */

/* Work on the legacy stream would break a capture that it had to wait for. */
static vmmem_status check_usable(void *stream) {
    return explicit_handle(stream) == CU_LEGACY_STREAM ? refuse_if_capturing(stream) : VMMEM_OK;
}

static vmmem_status queue_copy(vmmem_device dst_device, cu_u64 dst, vmmem_device src_device,
                               cu_u64 src, size_t nbytes, void *stream) {
    TRY(check_usable(stream));
    if (dst_device.type != VMMEM_CUDA || src_device.type != VMMEM_CUDA ||
        dst_device.id == src_device.id)
        return CU(cuMemcpyAsync, dst, src, nbytes, stream);
    /* This works without peer access, which pooled memory does not grant. */
    struct cuda_device *to, *from;
    TRY(cuda_device_open(dst_device.id, &to));
    TRY(cuda_device_open(src_device.id, &from));
    return CU(cuMemcpyPeerAsync, dst, to->context, src, from->context, nbytes, stream);
}

vmmem_status vmmem_cuda_copy(vmmem_device dst_device, void *dst, vmmem_device src_device,
                             const void *src, size_t nbytes, int device_id, void *stream) {
    struct cuda_scope scope;
    TRY(enter_for_stream(device_id, stream, &scope));
    return cuda_leave(&scope, nbytes ? queue_copy(dst_device, (cu_u64)dst, src_device, (cu_u64)src,
                                                  nbytes, explicit_handle(stream))
                                     : VMMEM_OK);
}

vmmem_status cuda_zero(struct backend *self, void *ptr, size_t nbytes, void *stream) {
    struct cuda_scope scope;
    TRY(cuda_enter(self->device.id, &scope));
    vmmem_status status = CU(cuMemsetD8Async, (cu_u64)ptr, 0, nbytes, explicit_handle(stream));
    if (status == VMMEM_OK && !stream)
        status = CU(cuStreamSynchronize, CU_LEGACY_STREAM);
    return cuda_leave(&scope, status);
}
