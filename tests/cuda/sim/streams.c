/* Streams, events and capture. Work runs only when something waits for it, and then only the work
 * that this wait depends on. Work that the program forgot to wait for therefore runs too late. */
#include "sim.h"

enum { MAX_STREAMS = 1 << 14, MAX_EVENTS = 1 << 18 };

/* Kept after its handle is destroyed, because the stream's queued work must still run. */
struct stream {
    CUcontext context;
    unsigned long long id;
    bool blocking;
    struct work *first, *last;
    uint64_t queued, done;
    unsigned polls;
    struct stream *next_busy, *next_capturing;
    bool listed_busy;
    CUstreamCaptureStatus capture;
    CUstreamCaptureMode capture_mode;
    const void *capturing_thread;
};

/* Handles are slots in these tables. The lowest free one is reused, and using a destroyed one is
 * a violation. */
static struct CUstream_st {
    struct stream *stream;
} stream_slots[MAX_STREAMS];

static struct CUevent_st {
    CUcontext context; /* NULL once destroyed */
    struct stream *stream;
    uint64_t count;
    unsigned polls;
    bool captured;
} event_slots[MAX_EVENTS];

static struct stream *busy_streams, *capturing_streams;
static _Thread_local struct stream *thread_streams[MAX_DEVICES];
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static struct stream *new_stream(CUcontext context, bool blocking) {
    static unsigned long long last_id;
    struct stream *stream = checked(malloc(sizeof *stream));
    *stream = (struct stream){.context = context, .id = ++last_id, .blocking = blocking};
    return stream;
}

CUresult find_stream(CUstream handle, struct stream **stream) {
    if (handle > CU_STREAM_PER_THREAD) {
        bool known = handle >= stream_slots && handle < stream_slots + MAX_STREAMS;
        *stream = known ? handle->stream : NULL;
        return *stream ? CUDA_SUCCESS
                       : violation(CUDA_ERROR_INVALID_HANDLE, "stream %p is dead", (void *)handle);
    }
    CUcontext context = current_context();
    if (!context)
        return violation(CUDA_ERROR_INVALID_CONTEXT, "a default stream needs a current context");
    struct stream **slot =
        handle == CU_STREAM_PER_THREAD ? &thread_streams[context->device] : &context->legacy;
    *stream = *slot = *slot ? *slot : new_stream(context, true);
    return CUDA_SUCCESS;
}

CUcontext stream_context(const struct stream *stream) { return stream->context; }

static bool is_legacy(const struct stream *stream) { return stream == stream->context->legacy; }

/* ---- Capture ---- */

static CUresult break_capture(struct stream *stream, CUresult result, const char *why) {
    stream->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    return violation(result, "this broke a stream capture: %s", why);
}

CUresult check_unsafe_call(void) {
    for (struct stream *stream = capturing_streams; stream; stream = stream->next_capturing) {
        bool own = stream->capturing_thread == &thread_mode;
        bool barred = own ? stream->capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
                                thread_mode != CU_STREAM_CAPTURE_MODE_RELAXED
                          : stream->capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
        if (barred)
            return break_capture(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "an unsafe call");
    }
    return CUDA_SUCCESS;
}

/* The capturing stream that this one would implicitly wait for, or NULL. */
static struct stream *capture_in_the_way(const struct stream *stream) {
    struct stream *other = is_legacy(stream) ? capturing_streams : NULL;
    while (other && !(other->blocking && other->context == stream->context))
        other = other->next_capturing;
    return other;
}

static CUresult check_not_implicit(const struct stream *stream) {
    struct stream *other = capture_in_the_way(stream);
    return other ? break_capture(other, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream")
                 : CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CALL(NEEDS_INIT);
    CUstreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status) {
    CALL(NEEDS_INIT);
    struct stream *stream;
    TRY(find_stream(handle, &stream));
    *status = stream->capture;
    return capture_in_the_way(stream) ? CUDA_ERROR_STREAM_CAPTURE_IMPLICIT : CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
    CALL(NEEDS_INIT);
    struct stream *stream;
    TRY(find_stream(handle, &stream));
    REQUIRE(!is_legacy(stream) && !stream->capture, "the stream cannot begin a capture");
    stream->capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    stream->capture_mode = mode;
    stream->capturing_thread = &thread_mode;
    stream->next_capturing = capturing_streams;
    capturing_streams = stream;
    return CUDA_SUCCESS;
}

/* Captured work is dropped: the graph is a dummy handle that cannot be launched. */
CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
    CALL(NEEDS_INIT);
    struct stream *stream, **link = &capturing_streams;
    TRY(find_stream(handle, &stream));
    REQUIRE(stream->capture, "the stream is not capturing");
    while (*link != stream)
        link = &(*link)->next_capturing;
    *link = stream->next_capturing;
    bool intact = stream->capture == CU_STREAM_CAPTURE_STATUS_ACTIVE;
    stream->capture = CU_STREAM_CAPTURE_STATUS_NONE;
    *graph = intact ? (CUgraph)stream : NULL;
    return intact ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuGraphDestroy(CUgraph graph) { return graph ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

/* ---- Work ---- */

static void append(struct stream *stream, struct work work) {
    struct work *copy = checked(malloc(sizeof *copy));
    *copy = work;
    *(stream->first ? &stream->last->next : &stream->first) = copy;
    stream->last = copy;
    stream->queued++;
    if (!stream->listed_busy) {
        stream->listed_busy = true;
        stream->next_busy = busy_streams;
        busy_streams = stream;
    }
}

static void await(struct stream *stream, struct stream *other, uint64_t count) {
    if (other && other != stream && other->done < count)
        append(stream, (struct work){.awaited = other, .count = count});
}

static void forget_idle_streams(void) {
    for (struct stream **link = &busy_streams, *stream; (stream = *link);) {
        stream->listed_busy = stream->first;
        if (stream->listed_busy)
            link = &stream->next_busy;
        else
            *link = stream->next_busy;
    }
}

static void add_implicit_waits(struct stream *stream) {
    forget_idle_streams();
    for (struct stream *other = busy_streams; other; other = other->next_busy)
        if (other->context == stream->context && stream->blocking && other->blocking &&
            (is_legacy(stream) || is_legacy(other)))
            await(stream, other, other->queued);
}

CUresult enqueue(struct stream *stream, struct work work) {
    TRY(check_not_implicit(stream));
    if (stream->capture) {
        free(work.staged);
        return CUDA_SUCCESS;
    }
    add_implicit_waits(stream);
    append(stream, work);
    return CUDA_SUCCESS;
}

static void run_until(struct stream *stream, uint64_t count) {
    while (stream->done < count) {
        struct work *work = stream->first;
        if (work->run)
            work->run(work);
        else
            run_until(work->awaited, work->count);
        stream->first = work->next;
        stream->done++;
        free(work->staged);
        free(work);
    }
}

/* Skips the waits that are already satisfied, since they take no time. */
static bool has_reached(struct stream *stream, uint64_t count) {
    while (stream->done < count && !stream->first->run &&
           has_reached(stream->first->awaited, stream->first->count))
        run_until(stream, stream->done + 1);
    return stream->done >= count;
}

/* After enough queries the work runs, so that a program that polls does not spin for ever. */
static CUresult query(struct stream *stream, uint64_t count, unsigned *polls) {
    if (!has_reached(stream, count) && ++*polls < settings.polls)
        return CUDA_ERROR_NOT_READY;
    *polls = 0;
    run_until(stream, count);
    return CUDA_SUCCESS;
}

static CUresult prepare_host_wait(struct stream *stream) {
    TRY(check_not_implicit(stream));
    if (stream->capture)
        return break_capture(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the host waited");
    if (is_legacy(stream))
        add_implicit_waits(stream);
    return CUDA_SUCCESS;
}

CUresult finish_stream(struct stream *stream) {
    TRY(prepare_host_wait(stream));
    run_until(stream, stream->queued);
    return CUDA_SUCCESS;
}

/* The stream that became busy last goes first. */
void finish_context(CUcontext context) {
    for (struct stream *stream = capturing_streams; stream; stream = stream->next_capturing)
        if (stream->context == context)
            break_capture(stream, CUDA_SUCCESS, "the whole device was synchronised");
    for (struct stream *stream = busy_streams; stream; stream = stream->next_busy)
        if (stream->context == context)
            run_until(stream, stream->queued);
}

static bool overlaps(struct region region, uintptr_t start, size_t size) {
    return region.size && region.start < start + size && start < region.start + region.size;
}

bool has_pending_work(uintptr_t start, size_t size) {
    for (struct stream *stream = busy_streams; stream; stream = stream->next_busy)
        for (struct work *work = stream->first; work; work = work->next)
            if (overlaps(work->written, start, size) || overlaps(work->read, start, size))
                return true;
    return false;
}

/* ---- Streams ---- */

CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
    CALL(NEEDS_CONTEXT);
    for (*handle = stream_slots; (*handle)->stream;)
        if (++*handle == stream_slots + MAX_STREAMS)
            return CUDA_ERROR_OUT_OF_MEMORY;
    (*handle)->stream = new_stream(current_context(), !(flags & CU_STREAM_NON_BLOCKING));
    live[STREAMS]++;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *handle, unsigned flags, int priority) {
    (void)priority;
    return cuStreamCreate(handle, flags);
}

#define STREAM_CALL(kind)                                                                          \
    CALL(kind);                                                                                    \
    struct stream *stream;                                                                         \
    TRY(find_stream(handle, &stream))

CUresult cuStreamDestroy(CUstream handle) {
    STREAM_CALL(NEEDS_INIT);
    REQUIRE(handle > CU_STREAM_PER_THREAD, "a default stream cannot be destroyed");
    handle->stream = NULL;
    live[STREAMS]--;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream handle, unsigned long long *id) {
    STREAM_CALL(NEEDS_INIT);
    if (stream->capture)
        return break_capture(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "its id was asked");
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

CUresult cuStreamSynchronize(CUstream handle) {
    STREAM_CALL(NEEDS_INIT | UNSAFE);
    return finish_stream(stream);
}

CUresult cuStreamQuery(CUstream handle) {
    STREAM_CALL(NEEDS_INIT | UNSAFE);
    TRY(prepare_host_wait(stream));
    return query(stream, stream->queued, &stream->polls);
}

/* ---- Events ---- */

static CUresult check_event(CUevent event) {
    bool alive = event >= event_slots && event < event_slots + MAX_EVENTS && event->context;
    return alive ? CUDA_SUCCESS
                 : violation(CUDA_ERROR_INVALID_HANDLE, "event %p is dead", (void *)event);
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    (void)flags;
    CALL(NEEDS_CONTEXT);
    for (*event = event_slots; (*event)->context;)
        if (++*event == event_slots + MAX_EVENTS)
            return CUDA_ERROR_OUT_OF_MEMORY;
    **event = (struct CUevent_st){.context = current_context()};
    live[EVENTS]++;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    CALL(NEEDS_INIT);
    TRY(check_event(event));
    event->context = NULL;
    live[EVENTS]--;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
    STREAM_CALL(NEEDS_INIT);
    TRY(check_event(event));
    if (event->context != stream->context)
        return violation(CUDA_ERROR_INVALID_HANDLE, "the event and stream differ in context");
    TRY(check_not_implicit(stream));
    if (!stream->capture)
        add_implicit_waits(stream);
    *event = (struct CUevent_st){event->context, stream, stream->queued, 0, stream->capture};
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
    (void)flags;
    STREAM_CALL(NEEDS_INIT);
    TRY(check_event(event));
    TRY(check_not_implicit(stream));
    if (stream->capture && event->stream && !event->captured)
        return break_capture(stream, CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "an outside event");
    REQUIRE(!event->captured || event->stream == stream, "forking a capture is not simulated");
    await(stream, event->stream, event->count);
    return CUDA_SUCCESS;
}

static CUresult check_waitable(CUevent event) {
    TRY(check_event(event));
    return event->captured ? violation(CUDA_ERROR_CAPTURED_EVENT, "the event was captured")
                           : CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    CALL(NEEDS_INIT | UNSAFE);
    TRY(check_waitable(event));
    return event->stream ? query(event->stream, event->count, &event->polls) : CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    CALL(NEEDS_INIT | UNSAFE);
    TRY(check_waitable(event));
    if (event->stream)
        run_until(event->stream, event->count);
    return CUDA_SUCCESS;
}
