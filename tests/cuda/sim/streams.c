/* Streams' handles, and the submission of work to them. */
#include "work.h"

enum { LEAST_PRIORITY = 0, GREATEST_PRIORITY = -5 };

static struct handle_table streams;
static _Thread_local struct stream *thread_streams[MAX_DEVICES];

static struct stream *new_stream(CUcontext context, bool blocking) {
    static unsigned long long last_id;
    struct stream *stream = checked(malloc(sizeof *stream));
    *stream = (struct stream){.context = context, .id = ++last_id, .blocking = blocking};
    return stream;
}

CUresult find_stream(CUstream handle, struct stream **stream) {
    if (handle > CU_STREAM_PER_THREAD) {
        *stream = find_handle(&streams, handle);
        REQUIRE_OR(CUDA_ERROR_INVALID_HANDLE, *stream, "stream %p is dead", (void *)handle);
        return CUDA_SUCCESS;
    }
    CUcontext context = current_context();
    *stream = NULL;
    REQUIRE_OR(CUDA_ERROR_INVALID_CONTEXT, context, "a default stream needs a current context");
    struct stream **slot =
        handle == CU_STREAM_PER_THREAD ? &thread_streams[context->device] : &context->legacy;
    *stream = *slot = *slot ? *slot : new_stream(context, true);
    return CUDA_SUCCESS;
}

/* ---- Work ---- */

CUresult check_work(const struct work *work) {
    TRY(check_access(work->written, work->context, work->engine, true));
    return check_access(work->read, work->context, work->engine, false);
}

CUresult submit(struct stream *stream, struct work work) {
    work.context = stream->context;
    TRY(check_work(&work));
    TRY(check_not_implicit(stream));
    if (stream->capture)
        return capture_work(stream, work);
    if (work.read.size && work.read.pageable && !settings.pageable_is_late) {
        work.staged = read_region(work.read);
        work.read.size = 0;
    }
    add_implicit_waits(stream);
    append(stream, work);
    return CUDA_SUCCESS;
}

CUresult synchronize_stream(struct stream *stream) {
    TRY(check_outside_capture(stream, "the host waited"));
    finish_stream(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle) {
    STREAM_CALL(NEEDS_INIT | UNSAFE);
    return synchronize_stream(stream);
}

CUresult cuStreamQuery(CUstream handle) {
    STREAM_CALL(NEEDS_INIT | UNSAFE);
    TRY(check_outside_capture(stream, "the stream was queried"));
    return poll_stream(stream) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

/* ---- Handles ---- */

static CUresult create_stream(CUstream *handle, unsigned flags, int priority) {
    struct stream *stream = new_stream(current_context(), !(flags & CU_STREAM_NON_BLOCKING));
    stream->priority = priority > LEAST_PRIORITY      ? LEAST_PRIORITY
                       : priority < GREATEST_PRIORITY ? GREATEST_PRIORITY
                                                      : priority;
    *handle = add_handle(&streams, stream);
    live[STREAMS]++;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
    CALL(NEEDS_CONTEXT);
    return create_stream(handle, flags, LEAST_PRIORITY);
}

/* A priority is remembered, and changes nothing. */
CUresult cuStreamCreateWithPriority(CUstream *handle, unsigned flags, int priority) {
    CALL(NEEDS_CONTEXT);
    return create_stream(handle, flags, priority);
}

CUresult cuStreamDestroy(CUstream handle) {
    STREAM_CALL(NEEDS_INIT);
    REQUIRE(handle > CU_STREAM_PER_THREAD, "a default stream cannot be destroyed");
    TRY(check_destroyable(stream));
    remove_handle(&streams, handle);
    live[STREAMS]--;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    CALL(NEEDS_INIT);
    if (least)
        *least = LEAST_PRIORITY;
    if (greatest)
        *greatest = GREATEST_PRIORITY;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetPriority(CUstream handle, int *priority) {
    STREAM_CALL(NEEDS_INIT);
    *priority = stream->priority;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream handle, unsigned long long *id) {
    STREAM_CALL(NEEDS_INIT);
    if (stream->capture)
        return break_capture(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                             "its id was asked");
    *id = stream->id;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext *context) {
    STREAM_CALL(NEEDS_INIT);
    *context = stream->context;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx_v2(CUstream handle, CUcontext *context, CUgreenCtx *green) {
    if (green)
        *green = NULL;
    return cuStreamGetCtx(handle, context);
}

CUresult cuStreamGetDevice(CUstream handle, CUdevice *device) {
    STREAM_CALL(NEEDS_INIT);
    *device = stream->context->device;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetFlags(CUstream handle, unsigned *flags) {
    STREAM_CALL(NEEDS_INIT);
    *flags = stream->blocking ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING;
    return CUDA_SUCCESS;
}
