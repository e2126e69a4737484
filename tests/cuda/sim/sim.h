/* A strict stand-in for the CUDA driver, for tests only; README.md says what it enforces.
 * One lock guards everything, and no work runs in the background. */
#pragma once

#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DEVICES = 8 };

struct CUctx_st {
    int device, retains;
    bool has_virtual_memory;
    size_t used_bytes;
    struct stream *legacy;
};

extern struct settings {
    int devices;
    size_t memory, granularity;
    unsigned polls;
    bool pageable_is_late;
} settings;

extern struct CUctx_st contexts[MAX_DEVICES];

/* What cuSimLive counts. */
enum resource { ALLOCATIONS, PINNED, RESERVATIONS, HANDLES, MAPPINGS, STREAMS, EVENTS, RESOURCES };
extern long live[RESOURCES];

enum call_kind {
    ANY_TIME = 0,
    NEEDS_INIT = 1,
    NEEDS_CONTEXT = 3,
    UNSAFE = 4, /* breaks a capture, unless the thread's mode is relaxed */
};

CUresult begin_call(const char *name, int kind);
void end_call(CUresult *unused);

/* The first line of every entry point. It holds the lock until the function returns, counts the
 * call, and returns early if the call must fail. */
#define CALL(kind)                                                                                 \
    __attribute__((cleanup(end_call))) CUresult admission = begin_call(__func__, kind);            \
    if (admission != CUDA_SUCCESS)                                                                 \
    return admission

#define TRY(call)                                                                                  \
    do {                                                                                           \
        CUresult tried = (call);                                                                   \
        if (tried != CUDA_SUCCESS)                                                                 \
            return tried;                                                                          \
    } while (0)

/* Records a broken rule, and returns `result`. */
__attribute__((format(printf, 2, 3))) CUresult violation(CUresult result, const char *format, ...);

#define REQUIRE(condition, ...)                                                                    \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return violation(CUDA_ERROR_INVALID_VALUE, __VA_ARGS__);                               \
    } while (0)

CUcontext current_context(void);
void *checked(void *pointer);

/* ---- streams.c ---- */

struct region {
    uintptr_t start;
    size_t size;
};

struct work {
    void (*run)(struct work *);
    struct region written, read;
    CUcontext context;
    bool is_peer_copy;
    uint32_t value, width;
    void *staged;
    CUhostFn function;
    void *argument;
    struct stream *awaited; /* with no `run`: waits until that stream has done `count` items */
    uint64_t count;
    struct work *next;
};

CUresult find_stream(CUstream handle, struct stream **stream);
CUcontext stream_context(const struct stream *stream);
CUresult enqueue(struct stream *stream, struct work work);
CUresult finish_stream(struct stream *stream);
void finish_context(CUcontext context);
bool has_pending_work(uintptr_t start, size_t size);
CUresult check_unsafe_call(void);

/* ---- memory.c ---- */

enum place { PAGEABLE, PAGE_LOCKED, ON_DEVICE };

enum place place_of(uintptr_t address);

/* Whether all of a region can be used: by a context, or by a peer copy if that is NULL. */
CUresult check_region(struct region region, CUcontext context);
void read_region(struct region region, uint8_t *bytes);
void write_region(struct region region, const uint8_t *bytes);
