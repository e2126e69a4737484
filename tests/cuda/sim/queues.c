/* The order in which queued work runs. It runs only when something waits for it, and then only the
 * work that this wait depends on. Work that the program forgot to wait for thus runs too late. */
#include "work.h"

/* Streams that may have work, the one that became busy last first. */
static struct stream *busy_streams;

/* For each device, the blocking streams that may have work which the legacy one has not awaited. */
static struct stream *ahead_of_legacy[MAX_DEVICES];

static long host_waits, blocked_host_waits;

/* ---- Queueing ---- */

static void list_as_busy(struct stream *stream) {
    if (!stream->listed_busy) {
        stream->listed_busy = true;
        stream->next_busy = busy_streams;
        busy_streams = stream;
    }
    if (!stream->listed_ahead && stream->blocking && !is_legacy(stream)) {
        stream->listed_ahead = true;
        stream->next_ahead = ahead_of_legacy[stream->context->device];
        ahead_of_legacy[stream->context->device] = stream;
    }
}

void append(struct stream *stream, struct work work) {
    struct work *copy = checked(malloc(sizeof *copy));
    *copy = work;
    *(stream->first ? &stream->last->next : &stream->first) = copy;
    stream->last = copy;
    stream->queued++;
    list_as_busy(stream);
    count_pending_uses(work.written, 1);
    count_pending_uses(work.read, 1);
    if (work.kind == HOST_FUNCTION)
        expect_host_function();
}

static bool is_passed(struct mark mark) { return !mark.stream || mark.stream->done >= mark.count; }

void await(struct stream *stream, struct mark mark) {
    if (mark.stream != stream && !is_passed(mark))
        append(stream, (struct work){.kind = WAIT, .awaited = mark});
}

void add_implicit_waits(struct stream *stream) {
    struct stream *legacy = stream->context->legacy;
    if (stream == legacy) {
        struct stream **list = &ahead_of_legacy[stream->context->device];
        for (; *list; *list = (*list)->next_ahead) {
            (*list)->listed_ahead = false;
            await(legacy, end_of(*list));
        }
    } else if (stream->blocking && legacy && stream->awaited_legacy_count < legacy->queued) {
        stream->awaited_legacy_count = legacy->queued;
        await(stream, end_of(legacy));
    }
}

/* ---- Running ---- */

void retire_first(struct stream *stream) {
    struct work *work = stream->first;
    stream->first = work->next;
    stream->done++;
    count_pending_uses(work->written, -1);
    count_pending_uses(work->read, -1);
    free(work->staged);
    free(work);
}

/* Runs work until the mark is reached, or a host function that has not returned is in the way. */
static bool advance(struct mark mark) {
    while (!is_passed(mark)) {
        struct work *work = mark.stream->first;
        if (work->kind == HOST_FUNCTION) {
            start_host_function(mark.stream);
            return false;
        }
        if (work->kind == WAIT && !advance(work->awaited))
            return false;
        if (work->kind == DEVICE_WORK && check_work(work) == CUDA_SUCCESS)
            work->run(work);
        retire_first(mark.stream);
    }
    return true;
}

/* Runs nothing, but skips the waits that are already satisfied, since they take no time. */
static bool has_reached(struct mark mark) {
    while (!is_passed(mark) && mark.stream->first->kind == WAIT &&
           has_reached(mark.stream->first->awaited))
        retire_first(mark.stream);
    return is_passed(mark);
}

/* ---- Queries ---- */

/* After enough queries the work runs, so that a program that polls does not spin for ever. */
bool poll_mark(struct mark mark, unsigned *polls) {
    bool reached = has_reached(mark) || (++*polls >= settings.polls && advance(mark));
    if (reached)
        *polls = 0;
    return reached;
}

/* The legacy stream also answers for the blocking streams. It queues no wait for them, which would
 * make their later work wait for one another's. */
bool poll_stream(struct stream *stream) {
    struct stream **list = &ahead_of_legacy[stream->context->device];
    for (; is_legacy(stream) && *list; *list = (*list)->next_ahead) {
        if (!poll_mark(end_of(*list), &(*list)->polls))
            return false;
        (*list)->listed_ahead = false;
    }
    return poll_mark(end_of(stream), &stream->polls);
}

/* ---- Waits on the host ---- */

/* The marks are fixed beforehand, because other threads may queue more while this one waits. */
static void finish_marks(const struct mark *marks, size_t count) {
    bool blocked = false;
    for (size_t index = 0; index < count && !blocked; index++)
        blocked = !has_reached(marks[index]);
    host_waits++;
    blocked_host_waits += blocked;
    for (size_t index = 0; index < count; index++)
        while (!advance(marks[index]))
            wait_for_a_host_function();
}

void finish_mark(struct mark mark) { finish_marks(&mark, 1); }

static size_t forget_idle_streams(void) {
    size_t remaining = 0;
    for (struct stream **link = &busy_streams, *stream; (stream = *link);) {
        stream->listed_busy = stream->first;
        remaining += stream->listed_busy;
        if (stream->listed_busy)
            link = &stream->next_busy;
        else
            *link = stream->next_busy;
    }
    return remaining;
}

void finish_context(CUcontext context) {
    struct mark *marks = checked(calloc(forget_idle_streams() + 1, sizeof *marks));
    size_t count = 0;
    for (struct stream *stream = busy_streams; stream; stream = stream->next_busy)
        if (!context || stream->context == context)
            marks[count++] = end_of(stream);
    finish_marks(marks, count);
    free(marks);
}

void finish_stream(struct stream *stream) {
    if (is_legacy(stream))
        add_implicit_waits(stream);
    finish_mark(end_of(stream));
}

/* How many calls were waits; or, with `blocked`, how many of those found unfinished work. */
long cuSimHostWaits(bool blocked) { return blocked ? blocked_host_waits : host_waits; }
