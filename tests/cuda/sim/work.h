/* Streams, the work in their queues, and its capture into graphs. */
#pragma once

#include "memory.h"

/* A point in a stream's queue, which is reached once it has done `count` items. */
struct mark {
    struct stream *stream; /* NULL for a point that is always reached */
    uint64_t count;
};

enum work_kind { DEVICE_WORK, HOST_FUNCTION, WAIT };

struct work {
    enum work_kind kind;
    struct work *next;

    void (*run)(const struct work *);
    CUcontext context;
    enum engine engine;
    struct region written, read;
    uint32_t value, width;
    uint8_t *staged; /* a copy of pageable memory, in place of `read` */

    CUhostFn function;
    void *argument;
    bool started;

    struct mark awaited;
};

/* Some nodes of one graph, in the order of their capture. */
struct node_set {
    CUgraphNode *nodes;
    size_t count;
};

/* Kept after its handle is destroyed, because the stream's queued work must still run. */
struct stream {
    CUcontext context;
    unsigned long long id;
    int priority;
    bool blocking;

    struct work *first, *last;
    uint64_t queued, done;
    unsigned polls;
    uint64_t awaited_legacy_count;
    struct stream *next_busy, *next_ahead, *next_calling;
    bool listed_busy, listed_ahead;

    struct capture *capture;
    struct node_set frontier; /* what the next captured node will depend on */
    struct stream *next_in_capture;
};

struct event {
    CUcontext context;
    unsigned flags, polls;
    struct mark mark;
    uint64_t capture_id; /* 0 unless it was last recorded in a capture */
    struct node_set frontier;
};

static inline bool is_legacy(const struct stream *stream) {
    return stream == stream->context->legacy;
}

static inline struct mark end_of(struct stream *stream) {
    return (struct mark){stream, stream->queued};
}

/* ---- streams.c ---- */

CUresult find_stream(CUstream handle, struct stream **stream);

/* As CALL, for an entry point with a `CUstream handle`. It declares `stream`. */
#define STREAM_CALL(kind)                                                                          \
    CALL(kind);                                                                                    \
    struct stream *stream;                                                                         \
    TRY(find_stream(handle, &stream))

CUresult check_work(const struct work *work);
/* Checks the work, and then queues or captures it. */
CUresult submit(struct stream *stream, struct work work);
CUresult synchronize_stream(struct stream *stream);

/* ---- events.c ---- */

CUresult find_event(CUevent handle, struct event **event);
CUresult create_event(CUevent *handle, unsigned flags);

/* ---- copies.c ---- */

void run_copy(const struct work *work);

/* ---- queues.c ---- */

/* Every operation on a stream begins with this: the legacy and blocking streams take turns. */
void add_implicit_waits(struct stream *stream);
void append(struct stream *stream, struct work work);
void await(struct stream *stream, struct mark mark);
void retire_first(struct stream *stream);

/* These never block. */
bool poll_mark(struct mark mark, unsigned *polls);
bool poll_stream(struct stream *stream);

/* These give up the lock while a host function runs. */
void finish_mark(struct mark mark);
void finish_stream(struct stream *stream);
void finish_context(CUcontext context); /* NULL means all */

/* ---- host_functions.c ---- */

void expect_host_function(void);
/* The stream's first item is a host function, which is retired when it returns. */
void start_host_function(struct stream *stream);
void wait_for_a_host_function(void);
bool is_in_host_function(void);

/* ---- capture.c ---- */

struct graph;

bool is_being_captured(const struct graph *graph);
CUresult break_capture(struct capture *capture, CUresult result, const char *why);
CUresult check_unsafe_call(void);
/* Fails if the stream is the legacy one, and would wait for a stream that is capturing. */
CUresult check_not_implicit(const struct stream *stream);
/* Fails if the stream is capturing, or would wait for one that is. */
CUresult check_outside_capture(const struct stream *stream, const char *why);
CUresult check_context_outside_capture(CUcontext context);
CUresult check_event_outside_capture(const struct event *event);
CUresult check_destroyable(struct stream *stream);
CUresult capture_work(struct stream *stream, struct work work);
CUresult capture_record(struct stream *stream, struct event *event);
CUresult capture_wait(struct stream *stream, const struct event *event);

/* cuda.h declares only the current version. */
CUresult cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **dependencies, size_t *count);

/* ---- graphs.c ---- */

void clear_nodes(struct node_set *set);
void include_nodes(struct node_set *set, struct node_set more);
CUgraph create_graph(struct graph **graph);
void destroy_graph(CUgraph handle);
/* Adds a node that depends on the frontier, and then is the frontier. */
void extend_graph(struct graph *graph, struct node_set *frontier, struct work work);
/* Whether every node is in the frontier, or comes before one that is. */
bool leads_to(const struct graph *graph, struct node_set frontier);
