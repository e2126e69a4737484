/* A strict stand-in for the CUDA driver, for tests only; README.md says what it enforces.
 * One lock guards everything. A call gives it up only to wait for a host function. */
#pragma once

#include <cuda.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* ---- settings.c ---- */

enum { MAX_DEVICES = 8 };

enum refusal { REFUSE_NOTHING, REFUSE_ALL_CALLS, REFUSE_CREATION };

/* README.md describes each. */
extern struct settings {
    size_t devices, memory, granularity, polls, pageable_is_late, synchronize, blank_kernels;
    size_t no_vmm, no_peer, no_rdma, no_export, integrated; /* a bit for each device */
    size_t vmm_refused, rdma_error, maps_in_capture, hidden_devices;
} settings;

void read_settings(void);

static inline bool has_bit(size_t bits, int device) { return bits >> device & 1; }

static inline bool can_export(int device) {
    return !has_bit(settings.no_vmm | settings.no_export, device);
}

/* ---- calls.c ---- */

/* What cuSimLive counts. */
enum resource {
    ALLOCATIONS,
    PINNED,
    RESERVATIONS,
    HANDLES,
    MAPPINGS,
    STREAMS,
    EVENTS,
    GRAPHS,
    RESOURCES
};
extern long live[RESOURCES];

extern pthread_mutex_t driver_lock;

enum call_kind {
    ANY_TIME = 0,
    NEEDS_INIT = 1,
    NEEDS_CONTEXT = 3,
    UNSAFE = 4,          /* breaks a capture, unless the thread's mode is relaxed */
    MAY_SYNCHRONIZE = 8, /* waits for every device before it returns, if the settings say so */
};

struct call_count {
    const char *name;
    long count;
};

struct admission {
    CUresult result;
    bool synchronizes;
};

struct admission begin_call(struct call_count *call, int kind);
void end_call(const struct admission *admission);

/* The first line of every entry point. It holds the lock until the function returns, counts the
 * call, and returns early if the call must fail. */
#define CALL(kind)                                                                                 \
    static struct call_count this_call = {__func__, 0};                                            \
    __attribute__((cleanup(end_call))) struct admission admission = begin_call(&this_call, kind);  \
    if (admission.result != CUDA_SUCCESS)                                                          \
    return admission.result

#define TRY(call)                                                                                  \
    do {                                                                                           \
        CUresult tried = (call);                                                                   \
        if (tried != CUDA_SUCCESS)                                                                 \
            return tried;                                                                          \
    } while (0)

/* Records a broken rule, and returns `result`. */
__attribute__((format(printf, 2, 3))) CUresult violation(CUresult result, const char *format, ...);

#define REQUIRE_OR(result, condition, ...)                                                         \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return violation(result, __VA_ARGS__);                                                 \
    } while (0)

#define REQUIRE(condition, ...) REQUIRE_OR(CUDA_ERROR_INVALID_VALUE, condition, __VA_ARGS__)

/* Aborts if an allocation of the simulator's own has failed. */
__attribute__((returns_nonnull)) void *checked(void *pointer);

/* ---- devices.c ---- */

struct CUctx_st {
    int device, retains;
    unsigned enabled_peers; /* a bit for each device whose allocations this one may use */
    size_t used_bytes;
    struct stream *legacy;
};

extern struct CUctx_st contexts[MAX_DEVICES];

/* The device's place among all of the machine's, which is the same in every process. */
static inline int hardware_number(int device) { return device + (int)settings.hidden_devices; }

CUcontext current_context(void);
bool can_be_peers(int device, int other);

/* ---- handles.c ---- */

enum { MAX_HANDLES = 1 << 18 };

/* A handle is the address of a slot. The slot that was freed last is reused first. */
struct handle_table {
    struct slot {
        void *object;
        struct slot *next_free;
    } slots[MAX_HANDLES], *free;
    size_t used;
};

void *add_handle(struct handle_table *table, void *object);
/* Gives NULL if the handle is not alive. */
void *find_handle(const struct handle_table *table, const void *handle);
void remove_handle(struct handle_table *table, void *handle);
