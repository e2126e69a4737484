/* What the stream layer needs to know of CUDA's streams. */
#include "backends/cuda.h"
#include "support/error.h"

/* The top bit keeps an alias apart from every id. The per-thread stream has one handle on all
 * threads, so the thread stands in for that. */
static uint64_t alias_of(void *handle, int device_id) {
    uintptr_t name = handle == CU_THREAD_STREAM ? (uintptr_t)pthread_self() : (uintptr_t)handle;
    return (uint64_t)1 << 63 | (uint64_t)device_id << 56 | name;
}

/* The driver does not promise to need no context here, but saving the switch saves four calls. */
static vmmem_status ask_if_capturing(const struct stream *stream, bool *capturing) {
    int state;
    struct cuda_scope scope;
    TRY(cuda_ready());
    if (stream->handle > CU_THREAD_STREAM &&
        driver.cuStreamIsCapturing(stream->handle, &state) == CU_OK) {
        *capturing = state;
        return VMMEM_OK;
    }
    TRY(cuda_enter(stream->device, &scope));
    return cuda_leave(&scope, cuda_is_capturing(stream->handle, capturing));
}

/* ---- Identifying a stream ---- */

static vmmem_status identify_own(struct stream *stream, int expected_device, bool *capturing) {
    if (stream->device != expected_device)
        return cuda_require_device(stream->handle, expected_device);
    stream->life = HANDLE_LASTS;
    stream->may_capture = true;
    return ask_if_capturing(stream, capturing);
}

static vmmem_status identify_by_asking(struct stream *stream, unsigned flags, bool *capturing) {
    struct cuda_scope scope;
    cu_u64 id = stream->alias;
    stream->life = flags & VMMEM_TRANSIENT_STREAM ? HANDLE_UNTIL_RETURN : HANDLE_UNTIL_FREE;
    stream->may_capture = true;
    TRY(cuda_enter(stream->device, &scope));
    vmmem_status status = cuda_is_capturing(stream->handle, capturing);
    if (status == VMMEM_OK && !*capturing)
        status = CU(cuStreamGetId, stream->handle, &id);
    stream->id = id;
    return cuda_leave(&scope, status);
}

static vmmem_status identify(struct backend *self, struct stream *stream, unsigned flags,
                             bool *capturing) {
    (void)self;
    struct cuda_device *device;
    *capturing = false;
    stream->handle = cuda_explicit_handle(stream->handle);
    if (stream->device == ANY_DEVICE)
        TRY(vmmem_cuda_stream_device(stream->handle, &stream->device));
    TRY(cuda_device_open(stream->device, &device));
    stream->id = stream->alias = alias_of(stream->handle, stream->device);
    stream->is_legacy = stream->handle == CU_LEGACY_STREAM;
    stream->is_framework = flags & VMMEM_FRAMEWORK_STREAM && stream->handle != CU_THREAD_STREAM;
    if (stream->is_legacy || stream->is_framework) {
        stream->life = HANDLE_LASTS;
        return VMMEM_OK;
    }
    return cuda_find_own_stream(stream) ? identify_own(stream, device->backend.device.id, capturing)
                                        : identify_by_asking(stream, flags, capturing);
}

static vmmem_status open_stream(struct backend *self, const struct stream *stream) {
    (void)self;
    if (stream->life != HANDLE_LASTS)
        return cuda_require_device(stream->handle, stream->device);
    cuda_ref_own_stream(stream);
    return VMMEM_OK;
}

static void close_stream(struct backend *self, const struct stream *stream) {
    (void)self;
    cuda_unref_own_stream(stream);
}

/* ---- Events ---- */

/* This thread cannot name another's per-thread stream. The legacy stream waits for all of them, so
 * an event there serves instead. */
static void *reachable_handle(const struct stream *stream) {
    cu_u64 id;
    bool other_thread = stream->handle == CU_THREAD_STREAM &&
                        (driver.cuStreamGetId(CU_THREAD_STREAM, &id) != CU_OK || id != stream->id);
    return other_thread ? CU_LEGACY_STREAM : stream->handle;
}

/* With the stream's context. If no event can be recorded, waiting makes one unnecessary. */
static enum record_result try_record(struct cuda_device *device, const struct stream *stream,
                                     struct cuda_event **event) {
    void *handle = stream->handle;
    bool capturing;
    vmmem_status status = cuda_is_capturing(handle, &capturing);
    if (status == VMMEM_OK && !capturing && (handle = reachable_handle(stream)) != stream->handle)
        status = cuda_is_capturing(handle, &capturing);
    if (status != VMMEM_OK || capturing)
        return status == VMMEM_OK ? RECORD_CAPTURING : RECORD_FAILED;
    if (cuda_record_event(device, handle, event) != VMMEM_OK)
        return CU(cuStreamSynchronize, handle) == VMMEM_OK ? RECORD_NOT_NEEDED : RECORD_FAILED;
    /* Another thread may have begun a capture just now. Polling its event would break it. */
    if (!stream->is_legacy && cuda_is_capturing(handle, &capturing) == VMMEM_OK && capturing) {
        cuda_recycle_event(*event);
        return RECORD_CAPTURING;
    }
    return RECORD_DONE;
}

static enum record_result record_event(struct backend *self, const struct stream *stream,
                                       void **event) {
    (void)self;
    struct cuda_scope scope;
    if (!cuda_enter_to_undo(stream->device, &scope))
        return RECORD_FAILED;
    enum record_result result = try_record(scope.device, stream, (struct cuda_event **)event);
    if (result == RECORD_FAILED) /* A free cannot report a failure, so try once more. */
        result = try_record(scope.device, stream, (struct cuda_event **)event);
    cuda_leave(&scope, VMMEM_OK);
    return result;
}

static vmmem_status poll_event(struct backend *self, void *event, bool wait, bool *done) {
    (void)self;
    return cuda_poll_event(event, wait, done);
}

static void destroy_event(struct backend *self, void *event) {
    (void)self;
    cuda_recycle_event(event);
}

/* ---- Captures ---- */

static bool is_capturing(struct backend *self, const struct stream *stream) {
    (void)self;
    bool capturing;
    return ask_if_capturing(stream, &capturing) == VMMEM_OK && capturing;
}

static uint64_t capture_id(struct backend *self, const struct stream *stream) {
    (void)self;
    struct cuda_scope scope;
    uint64_t id = 0;
    bool is_another_threads = stream->alias != alias_of(stream->handle, stream->device);
    if (!is_another_threads && cuda_enter_to_undo(stream->device, &scope))
        cuda_leave(&scope, cuda_capture_id(stream->handle, &id));
    return id;
}

static void announce_capture(struct backend *self, bool begins) {
    struct cuda_device *device;
    if (cuda_device_open(self->device.id, &device) != VMMEM_OK)
        return; /* in a forked child */
    pthread_rwlock_wrlock(&device->captures_lock);
    ASSERT(begins || device->announced_captures);
    device->announced_captures += begins ? 1 : -1;
    pthread_rwlock_unlock(&device->captures_lock);
}

/* ---- Learning that work has ended, without an event ---- */

static vmmem_status query(void *handle, bool *idle) {
    bool capturing;
    TRY(cuda_is_capturing(handle, &capturing));
    cu_result result = capturing ? CU_NOT_READY : driver.cuStreamQuery(handle);
    *idle = cuda_undone(result);
    return *idle || result == CU_NOT_READY ? VMMEM_OK : cuda_failure(result, "cuStreamQuery");
}

static vmmem_status is_idle(struct backend *self, const struct stream *stream, bool *idle) {
    (void)self;
    struct cuda_scope scope;
    ASSERT(stream->life == HANDLE_LASTS);
    *idle = false;
    TRY(cuda_enter(stream->device, &scope));
    pthread_rwlock_rdlock(&scope.device->captures_lock);
    vmmem_status status = scope.device->announced_captures ? VMMEM_OK : query(stream->handle, idle);
    pthread_rwlock_unlock(&scope.device->captures_lock);
    return cuda_leave(&scope, status);
}

static vmmem_status synchronize(int device_id, bool *waited) {
    bool blocking_stream_captures;
    TRY(cuda_is_capturing(CU_LEGACY_STREAM, &blocking_stream_captures));
    if (blocking_stream_captures || cuda_any_own_stream_captures(device_id))
        return VMMEM_OK;
    cu_result result = driver.cuCtxSynchronize();
    *waited = cuda_undone(result);
    return *waited ? VMMEM_OK : cuda_failure(result, "cuCtxSynchronize");
}

static vmmem_status wait_for_device(struct backend *self, int device_id, bool *waited) {
    (void)self;
    struct cuda_scope scope;
    *waited = false;
    TRY(cuda_enter(device_id, &scope));
    pthread_rwlock_rdlock(&scope.device->captures_lock);
    vmmem_status status =
        scope.device->announced_captures ? VMMEM_OK : synchronize(device_id, waited);
    pthread_rwlock_unlock(&scope.device->captures_lock);
    return cuda_leave(&scope, status);
}

const struct stream_ops cuda_stream_ops = {
    .identify = identify,
    .record_event = record_event,
    .poll_event = poll_event,
    .destroy_event = destroy_event,
    .open = open_stream,
    .close = close_stream,
    .is_capturing = is_capturing,
    .capture_id = capture_id,
    .announce_capture = announce_capture,
    .is_idle = is_idle,
    .wait_for_device = wait_for_device,
};
