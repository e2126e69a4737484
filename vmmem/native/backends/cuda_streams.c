/* Questions about any CUDA stream, and waiting for one. */
#include "backends/cuda.h"
#include "support/error.h"

/* These name a different stream in each context. */
static bool is_default(void *stream) { return (uintptr_t)stream <= (uintptr_t)CU_THREAD_STREAM; }

/* While a blocking stream captures, the legacy stream is as unusable as if it did itself. */
vmmem_status cuda_is_capturing(void *stream, bool *capturing) {
    int state = 0;
    cu_result result = driver.cuStreamIsCapturing(cuda_explicit_handle(stream), &state);
    *capturing = state != 0 || result == CU_CAPTURE_IMPLICIT;
    return *capturing ? VMMEM_OK : cuda_status(result, "cuStreamIsCapturing");
}

vmmem_status cuda_capture_id(void *stream, uint64_t *id) {
    int state = 0;
    cu_u64 found = 0;
    cu_result result = driver.cuStreamGetCaptureInfo(cuda_explicit_handle(stream), &state, &found,
                                                     NULL, NULL, NULL, NULL);
    /* The top bit keeps every id from being 0. */
    *id = result == CU_OK && state ? found | (uint64_t)1 << 63 : 0;
    return result == CU_CAPTURE_IMPLICIT ? VMMEM_OK : cuda_status(result, "cuStreamGetCaptureInfo");
}

vmmem_status cuda_refuse_if_capturing(void *stream) {
    bool capturing;
    TRY(cuda_is_capturing(stream, &capturing));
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
    struct stream own = {.handle = stream};
    if (cuda_find_own_stream(&own)) {
        *device_id = own.device;
        return VMMEM_OK;
    }
    TRY(cuda_is_capturing(stream, &capturing));
    if (capturing)
        return VMMEM_OK;
    TRY(CU(cuStreamGetCtx, stream, &context));
    return cuda_device_of_context(context, device_id);
}

vmmem_status vmmem_cuda_stream_device(void *stream, int *device_id) {
    TRY(ask_device(stream, device_id));
    return *device_id == ANY_DEVICE ? cuda_likeliest_device(device_id) : VMMEM_OK;
}

vmmem_status cuda_require_device(void *stream, int expected) {
    int actual;
    TRY(ask_device(stream, &actual));
    if (actual != expected && actual != ANY_DEVICE)
        return fail(VMMEM_INVALID_ARGUMENT, "stream %p is of device cuda:%d, not cuda:%d", stream,
                    actual, expected);
    return VMMEM_OK;
}

vmmem_status cuda_enter_for_stream(int device_id, void *stream, struct cuda_scope *scope) {
    TRY(cuda_require_device(stream, device_id));
    return cuda_enter(device_id, scope);
}

vmmem_status vmmem_cuda_stream_synchronize(int device_id, void *stream) {
    struct cuda_scope scope;
    TRY(cuda_enter_for_stream(device_id, stream, &scope));
    vmmem_status status = cuda_refuse_if_capturing(stream);
    if (status == VMMEM_OK)
        status = CU(cuStreamSynchronize, cuda_explicit_handle(stream));
    return cuda_leave(&scope, status);
}

vmmem_status vmmem_cuda_stream_is_capturing(int device_id, void *stream, bool *capturing) {
    struct cuda_scope scope;
    TRY(cuda_enter_for_stream(device_id, stream, &scope));
    return cuda_leave(&scope, cuda_is_capturing(stream, capturing));
}

/* With the context of `other`. Stores the event that `waiter` is to wait for, or NULL for none. */
static vmmem_status event_to_wait_for(struct cuda_device *device, void *other, void *waiter,
                                      uint64_t waiters_capture, struct cuda_event **event) {
    uint64_t capture;
    TRY(cuda_capture_id(other, &capture));
    if (waiters_capture && capture != waiters_capture)
        return VMMEM_OK;
    if (waiter == CU_LEGACY_STREAM || other == CU_LEGACY_STREAM)
        TRY(cuda_refuse_if_capturing(other));
    return cuda_record_event(device, other, event);
}

/* With the context of `waiter`. */
static vmmem_status wait_for(void *waiter, int other_device_id, void *other) {
    struct cuda_scope scope;
    struct cuda_event *event = NULL;
    uint64_t capture;
    bool blocked = false;
    if (waiter == CU_LEGACY_STREAM)
        TRY(cuda_is_capturing(waiter, &blocked));
    if (blocked)
        return VMMEM_OK;
    TRY(cuda_capture_id(waiter, &capture));
    TRY(cuda_enter_for_stream(other_device_id, other, &scope));
    TRY(cuda_leave(&scope, event_to_wait_for(scope.device, other, waiter, capture, &event)));
    if (!event)
        return VMMEM_OK;
    /* The wait takes a snapshot, so the event can be recorded again at once. */
    vmmem_status status = CU(cuStreamWaitEvent, waiter, event->handle, 0);
    cuda_recycle_event(event);
    return status;
}

vmmem_status vmmem_cuda_stream_wait(int device_id, void *stream, int other_device_id, void *other) {
    stream = cuda_explicit_handle(stream);
    other = cuda_explicit_handle(other);
    if (device_id == other_device_id && stream == other)
        return VMMEM_OK;
    struct cuda_scope scope;
    TRY(cuda_enter_for_stream(device_id, stream, &scope));
    return cuda_leave(&scope, wait_for(stream, other_device_id, other));
}
