/* Stream capture: its beginning and end, forks and joins, and the calls that break it. */
#include "work.h"

struct capture {
    uint64_t id;
    CUstreamCaptureMode mode;
    pthread_t thread;
    bool broken;
    CUgraph handle;
    struct graph *graph;
    struct stream *origin, *streams; /* the origin is one of the streams */
    struct capture *next;
};

static struct capture *captures;
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

/* NULL once it has ended. */
static struct capture *capture_with_id(uint64_t id) {
    struct capture *capture = captures;
    while (capture && capture->id != id)
        capture = capture->next;
    return capture;
}

bool is_being_captured(const struct graph *graph) {
    struct capture *capture = captures;
    while (capture && capture->graph != graph)
        capture = capture->next;
    return capture;
}

static CUstreamCaptureStatus status_of(const struct capture *capture) {
    if (!capture)
        return CU_STREAM_CAPTURE_STATUS_NONE;
    return capture->broken ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

/* The violation was reported when the capture broke. */
static CUresult check_intact(const struct capture *capture) {
    return capture->broken ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

/* ---- What breaks a capture ---- */

CUresult break_capture(struct capture *capture, CUresult result, const char *why) {
    capture->broken = true;
    return violation(result, "this broke a stream capture: %s", why);
}

static bool forbids_unsafe_calls(const struct capture *capture) {
    if (pthread_equal(capture->thread, pthread_self()))
        return capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
               thread_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
           thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

CUresult check_unsafe_call(void) {
    for (struct capture *capture = captures; capture; capture = capture->next)
        if (forbids_unsafe_calls(capture))
            return break_capture(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "an unsafe call");
    return CUDA_SUCCESS;
}

static struct capture *capture_in(CUcontext context, bool only_blocking) {
    for (struct capture *capture = captures; capture; capture = capture->next)
        for (struct stream *stream = capture->streams; stream; stream = stream->next_in_capture)
            if (stream->context == context && (stream->blocking || !only_blocking))
                return capture;
    return NULL;
}

/* The capture that this stream would implicitly wait for, or NULL. */
static struct capture *capture_in_the_way(const struct stream *stream) {
    return is_legacy(stream) ? capture_in(stream->context, true) : NULL;
}

CUresult check_not_implicit(const struct stream *stream) {
    struct capture *capture = capture_in_the_way(stream);
    return capture ? break_capture(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream")
                   : CUDA_SUCCESS;
}

CUresult check_outside_capture(const struct stream *stream, const char *why) {
    if (stream->capture)
        return break_capture(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, why);
    return check_not_implicit(stream);
}

CUresult check_context_outside_capture(CUcontext context) {
    struct capture *capture = capture_in(context, false);
    return capture ? break_capture(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                                   "the whole device was synchronised")
                   : CUDA_SUCCESS;
}

CUresult check_event_outside_capture(const struct event *event) {
    struct capture *capture = capture_with_id(event->capture_id);
    if (capture)
        return break_capture(capture, CUDA_ERROR_CAPTURED_EVENT, "the host asked about its event");
    REQUIRE_OR(CUDA_ERROR_CAPTURED_EVENT, !event->capture_id, "the event was captured");
    return CUDA_SUCCESS;
}

/* Only the origin can end a capture, so it alone must outlive it. */
CUresult check_destroyable(struct stream *stream) {
    if (stream->capture && stream->capture->origin == stream)
        return break_capture(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                             "its stream was destroyed");
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CALL(NEEDS_INIT);
    CUstreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

/* ---- What is captured ---- */

static void add_stream(struct capture *capture, struct stream *stream) {
    stream->capture = capture;
    stream->next_in_capture = capture->streams;
    capture->streams = stream;
}

CUresult capture_work(struct stream *stream, struct work work) {
    TRY(check_intact(stream->capture));
    extend_graph(stream->capture->graph, &stream->frontier, work);
    return CUDA_SUCCESS;
}

CUresult capture_record(struct stream *stream, struct event *event) {
    TRY(check_intact(stream->capture));
    event->capture_id = stream->capture->id;
    include_nodes(&event->frontier, stream->frontier);
    return CUDA_SUCCESS;
}

/* The stream is capturing, or the event was captured, or both. */
CUresult capture_wait(struct stream *stream, const struct event *event) {
    if (!event->capture_id)
        return event->mark.stream
                   ? break_capture(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                                   "an outside event")
                   : check_intact(stream->capture);
    struct capture *capture = capture_with_id(event->capture_id);
    REQUIRE(capture, "the event was recorded in a capture that has ended");
    TRY(check_intact(capture));
    if (is_legacy(stream))
        return break_capture(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream");
    if (stream->capture && stream->capture != capture) {
        stream->capture->broken = true;
        return break_capture(capture, CUDA_ERROR_STREAM_CAPTURE_MERGE, "two would have merged");
    }
    if (!stream->capture)
        add_stream(capture, stream);
    include_nodes(&stream->frontier, event->frontier);
    return CUDA_SUCCESS;
}

/* ---- Beginning and end ---- */

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
    static uint64_t last_id;
    STREAM_CALL(NEEDS_INIT);
    REQUIRE_OR(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, !is_legacy(stream),
               "the legacy stream cannot capture");
    REQUIRE_OR(CUDA_ERROR_ILLEGAL_STATE, !stream->capture, "the stream is already capturing");
    struct capture *capture = checked(malloc(sizeof *capture));
    *capture = (struct capture){.id = ++last_id,
                                .mode = mode,
                                .thread = pthread_self(),
                                .origin = stream,
                                .next = captures};
    capture->handle = create_graph(&capture->graph);
    captures = capture;
    add_stream(capture, stream);
    return CUDA_SUCCESS;
}

static CUresult check_complete(struct capture *capture) {
    TRY(check_intact(capture));
    REQUIRE_OR(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD,
               capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
                   pthread_equal(capture->thread, pthread_self()),
               "another thread began the capture");
    REQUIRE_OR(CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
               leads_to(capture->graph, capture->origin->frontier),
               "a forked stream has work that was not joined");
    return CUDA_SUCCESS;
}

static void remove_capture(struct capture *capture) {
    for (struct stream *stream = capture->streams; stream; stream = stream->next_in_capture) {
        stream->capture = NULL;
        clear_nodes(&stream->frontier);
    }
    struct capture **link = &captures;
    while (*link != capture)
        link = &(*link)->next;
    *link = capture->next;
    free(capture);
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
    STREAM_CALL(NEEDS_INIT);
    struct capture *capture = stream->capture;
    *graph = NULL;
    REQUIRE_OR(CUDA_ERROR_ILLEGAL_STATE, capture, "the stream is not capturing");
    if (capture->origin != stream)
        return break_capture(capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "a fork ended it");
    CUresult result = check_complete(capture);
    if (result == CUDA_SUCCESS)
        *graph = capture->handle;
    else
        destroy_graph(capture->handle);
    remove_capture(capture);
    return result;
}

/* ---- Queries ---- */

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status) {
    STREAM_CALL(NEEDS_INIT);
    *status = status_of(stream->capture);
    return capture_in_the_way(stream) ? CUDA_ERROR_STREAM_CAPTURE_IMPLICIT : CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id,
                                CUgraph *graph, const CUgraphNode **dependencies,
                                const CUgraphEdgeData **edges, size_t *count) {
    STREAM_CALL(NEEDS_INIT);
    if (capture_in_the_way(stream))
        return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    *status = status_of(stream->capture);
    bool active = *status == CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (id)
        *id = active ? stream->capture->id : 0;
    if (graph)
        *graph = active ? stream->capture->handle : NULL;
    if (dependencies)
        *dependencies = stream->frontier.nodes;
    if (edges)
        *edges = NULL; /* all edges are plain */
    if (count)
        *count = stream->frontier.count;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **dependencies,
                                   size_t *count) {
    return cuStreamGetCaptureInfo(handle, status, id, graph, dependencies, NULL, count);
}
