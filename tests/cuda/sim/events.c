/* Events. */
#include "work.h"

static struct handle_table events;

CUresult find_event(CUevent handle, struct event **event) {
    *event = find_handle(&events, handle);
    REQUIRE_OR(CUDA_ERROR_INVALID_HANDLE, *event, "event %p is dead", (void *)handle);
    return CUDA_SUCCESS;
}

CUresult create_event(CUevent *handle, unsigned flags) {
    struct event *event = checked(malloc(sizeof *event));
    *event = (struct event){.context = current_context(), .flags = flags};
    *handle = add_handle(&events, event);
    live[EVENTS]++;
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *handle, unsigned flags) {
    CALL(NEEDS_CONTEXT);
    REQUIRE(!(flags & CU_EVENT_INTERPROCESS) || flags & CU_EVENT_DISABLE_TIMING,
            "an interprocess event cannot be timed");
    return create_event(handle, flags);
}

CUresult cuEventDestroy(CUevent handle) {
    CALL(NEEDS_INIT);
    struct event *event;
    TRY(find_event(handle, &event));
    remove_handle(&events, handle);
    clear_nodes(&event->frontier);
    free(event);
    live[EVENTS]--;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event_handle, CUstream handle) {
    STREAM_CALL(NEEDS_INIT);
    struct event *event;
    TRY(find_event(event_handle, &event));
    REQUIRE_OR(CUDA_ERROR_INVALID_HANDLE, event->context == stream->context,
               "the event and stream differ in context");
    TRY(check_not_implicit(stream));
    clear_nodes(&event->frontier);
    *event = (struct event){.context = event->context, .flags = event->flags};
    if (stream->capture)
        return capture_record(stream, event);
    add_implicit_waits(stream);
    event->mark = end_of(stream);
    /* Another process has no way to make this one's work run later. */
    if (event->flags & CU_EVENT_INTERPROCESS)
        finish_mark(event->mark);
    return CUDA_SUCCESS;
}

/* Events that a graph shares with work outside it are not simulated. */
CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
    return flags ? CUDA_ERROR_NOT_SUPPORTED : cuEventRecord(event, stream);
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event_handle, unsigned flags) {
    STREAM_CALL(NEEDS_INIT);
    struct event *event;
    TRY(find_event(event_handle, &event));
    if (flags)
        return CUDA_ERROR_NOT_SUPPORTED;
    TRY(check_not_implicit(stream));
    if (stream->capture || event->capture_id)
        return capture_wait(stream, event);
    add_implicit_waits(stream);
    await(stream, event->mark);
    return CUDA_SUCCESS;
}

static CUresult find_waitable(CUevent handle, struct event **event) {
    TRY(find_event(handle, event));
    return check_event_outside_capture(*event);
}

CUresult cuEventQuery(CUevent handle) {
    CALL(NEEDS_INIT | UNSAFE);
    struct event *event;
    TRY(find_waitable(handle, &event));
    return poll_mark(event->mark, &event->polls) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent handle) {
    CALL(NEEDS_INIT | UNSAFE);
    struct event *event;
    TRY(find_waitable(handle, &event));
    finish_mark(event->mark);
    return CUDA_SUCCESS;
}
