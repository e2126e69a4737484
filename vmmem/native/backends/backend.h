/* A backend is where one device's memory comes from. It holds no policy. */
#pragma once

#include "support/base.h"
#include "vmmem.h"

/* The pool keeps one word for each page on the backend's behalf, such as the handle of the memory
 * that is mapped there. It starts as 0. While it is not 0 the backend still holds something at that
 * address, so the pool calls `discard` there before it frees the range, even if the page is absent.
 */
typedef uint64_t page_tag;

/* A bundle is several pages that the backend made in one piece, which is quicker. They are
 * discarded only all together, and are never moved. Each of them but the first has this tag. */
#define TAG_BUNDLED UINT64_MAX

enum paging_result {
    PAGING_DONE,
    PAGING_REFUSED, /* nothing changed */
    PAGING_LOST,    /* the (destination) addresses must never be touched again */
};

struct backend;

/* Virtual memory: addresses and the pages behind them, managed apart.
 * Addresses and sizes are multiples of the page size. */
struct paging_ops {
    /* Gets between `needed` and `*size` bytes of addresses, and stores how many. */
    vmmem_status (*alloc_addresses)(struct backend *, size_t needed, size_t *size, uintptr_t *base);
    void (*free_addresses)(struct backend *, uintptr_t base, size_t size);
    /* Puts new memory behind absent pages: all of them, or none. No bundle that it makes has more
     * than `bundle_pages`. */
    vmmem_status (*commit)(struct backend *, uintptr_t address, size_t pages, size_t bundle_pages,
                           page_tag *tags);
    enum paging_result (*discard)(struct backend *, uintptr_t address, size_t pages,
                                  page_tag *tags);
    /* Moves one page's memory to an absent page. */
    enum paging_result (*move)(struct backend *, uintptr_t from, page_tag *from_tag, uintptr_t to,
                               page_tag *to_tag);
    /* Copies between its pages and pageable host memory, and waits. NULL for the host's own. */
    vmmem_status (*copy)(struct backend *, uintptr_t to, uintptr_t from, size_t nbytes);
    /* Why moves are being refused, as static text for people, or NULL. May itself be NULL. */
    const char *(*why_no_moves)(void);
    /* How many more bytes could be committed now, or SIZE_MAX if that is unknown. May be NULL. */
    size_t (*room)(struct backend *);
};

/* For how long vmmem may pass a stream's handle to the backend. */
enum handle_life {
    HANDLE_LASTS,        /* At any time, and on any thread. */
    HANDLE_UNTIL_FREE,   /* Until the block that uses the stream has been freed. */
    HANDLE_UNTIL_RETURN, /* Only during the call that named it. */
};

#define STREAM_FLAGS (VMMEM_FRAMEWORK_STREAM | VMMEM_TRANSIENT_STREAM)

struct stream {
    void *handle;
    /* A handle may be recycled for a new stream, but an id never is. A stream that is capturing
     * cannot be asked for its id, so it goes by its alias, which is made from the handle. */
    uint64_t id, alias;
    int device; /* the id of the stream's device */
    enum handle_life life;
    bool may_capture;  /* without vmmem having been told */
    bool is_framework; /* VMMEM_FRAMEWORK_STREAM */
    /* CUDA's legacy stream never captures. An event on it makes the later work of every blocking
     * stream wait for the earlier work of all the others. */
    bool is_legacy;
};

/* For two streams whose handles are both still valid. */
static inline bool same_stream(const struct stream *a, const struct stream *b) {
    return a->id == b->id || a->id == b->alias || a->alias == b->id;
}

enum { ANY_DEVICE = -1 };

enum record_result {
    RECORD_DONE,
    RECORD_NOT_NEEDED, /* There is no event, but the stream has finished its work. */
    RECORD_CAPTURING,  /* An event would become part of the graph that the stream is capturing. */
    RECORD_FAILED,
};

/* Streams and events. None of these is called with a lock held. */
struct stream_ops {
    /* Completes a stream of which `handle` and `device` are set; the latter may be ANY_DEVICE. */
    vmmem_status (*identify)(struct backend *, struct stream *, unsigned flags, bool *capturing);
    /* Makes an event that follows the stream's work so far. */
    enum record_result (*record_event)(struct backend *, const struct stream *, void **event);
    vmmem_status (*poll_event)(struct backend *, void *event, bool wait, bool *done);
    void (*destroy_event)(struct backend *, void *event);
    /* Whether record_event may be given a handle after the last block that used it was freed. */
    bool accepts_old_handles;

    /* Only CUDA has the rest. */

    /* These surround an allocator's use of a stream, and keep a handle that lasts valid in between.
     * `open` fails unless the stream is of the device that it names. */
    vmmem_status (*open)(struct backend *, const struct stream *);
    void (*close)(struct backend *, const struct stream *);
    bool (*is_capturing)(struct backend *, const struct stream *);
    /* A number that all the streams of one capture share, or 0 if the stream is in none. */
    uint64_t (*capture_id)(struct backend *, const struct stream *);
    /* Says that a capture on the backend's device may be under way from now on, or no longer. */
    void (*announce_capture)(struct backend *, bool begins);
    /* Neither of these does anything that could break a known capture; it then stores false. */
    vmmem_status (*is_idle)(struct backend *, const struct stream *, bool *idle);
    vmmem_status (*wait_for_device)(struct backend *, int device_id, bool *waited);
};

/* What is true of a backend's memory. The allocators choose their policies from these. */
struct backend_properties {
    /* A page is the size of a huge page, and is made of system pages. Each of those reads as zero
     * and takes no memory until it is written, and can be given back by itself. */
    bool has_system_pages;
    /* Moving a page costs less than taking a new one, and never waits for a device. */
    bool moves_are_cheap;
    /* It is private memory of the process, which a forked child shares until either writes. */
    bool copied_on_fork;
    /* No other backend gives the same addresses, so its pools can share one address map. */
    bool unique_addresses;
    /* It is the CPU's memory, which no device reaches by itself. */
    bool host_only;
    /* The host may write to a new block at once, without waiting for any stream. */
    bool host_can_fill;
    /* The memory is still mapped while the process exits. */
    bool readable_at_exit;
    /* Its functions are a user's, and may run Python, so no thread of vmmem's may call them. */
    bool runs_user_code;

    /* Only work on streams touches the memory, and a stream's id proves that it is the same stream.
     * A stream may therefore reuse what it freed without waiting. */
    bool stream_ordered;
    /* A NULL stream means the device's default stream, rather than no stream. */
    bool has_default_stream;
    /* Streams of any device may use the memory. */
    bool serves_every_device;
    /* Without events, it still takes a stream in `alloc` and `free`. */
    bool accepts_any_stream;
};

/* A backend reports running out as VMMEM_OUT_OF_MEMORY with no message; the manager retries, and
 * then writes one. Any other failure comes with its message. Only the functions of `paging` are
 * called with an allocator's lock held. */
struct backend {
    vmmem_device device;
    struct backend_properties properties;
    /* It may ignore the alignment; see backend_take. */
    vmmem_status (*alloc)(struct backend *, size_t nbytes, size_t alignment, void *stream,
                          void **ptr);
    void (*free)(struct backend *, void *ptr, size_t nbytes, void *stream);
    /* NULL if vmmem cannot write to the memory. */
    vmmem_status (*zero)(struct backend *, void *ptr, size_t nbytes, void *stream);
    /* The largest request that could ever succeed. */
    size_t (*capacity)(struct backend *);
    /* Fails if the device has become unusable. May be NULL. */
    vmmem_status (*ready)(struct backend *);
    /* As in vmmem_backend; both may be NULL. */
    vmmem_status (*current_stream)(struct backend *, void **stream);
    vmmem_status (*record_stream)(struct backend *, int device_id, void *ptr, void *stream);
    const struct paging_ops *paging;  /* without it, a pool takes whole segments */
    const struct stream_ops *streams; /* may be NULL */
    size_t page_size;
    size_t largest_bundle; /* in bytes; 0 if it makes none */
    size_t min_alignment;
    atomic_size_t ignored_alignment; /* the lowest that `alloc` was seen to ignore, or 0 */

    /* Only a backend with a `destroy` counts references; the others live as long as the process. */
    atomic_size_t references;
    void (*destroy)(struct backend *);
};

static inline struct backend *backend_ref(struct backend *backend) {
    if (backend->destroy)
        backend->references++;
    return backend;
}

static inline void backend_unref(struct backend *backend) {
    if (backend->destroy && --backend->references == 0)
        backend->destroy(backend);
}

/* The device whose streams may use the backend's memory, or ANY_DEVICE. */
static inline int backend_stream_device(const struct backend *backend) {
    return backend->properties.serves_every_device ? ANY_DEVICE : backend->device.id;
}

vmmem_status backend_fail_no_streams(const struct backend *backend, const void *stream);

/* Fails if a stream is named where there are none. */
static inline vmmem_status backend_check_stream(const struct backend *backend, const void *stream) {
    bool valid = likely(!stream) || backend->streams || backend->properties.accepts_any_stream;
    return valid ? VMMEM_OK : backend_fail_no_streams(backend, stream);
}

/* For memory that the backend returned although the allocator still has it from an earlier call. */
vmmem_status backend_fail_overlap(const void *raw);

/* What one call to `alloc` returned, and what to pass to `free`. */
struct chunk {
    void *raw;
    size_t raw_bytes;
    void *stream; /* NULL unless the caller of backend_take sets it */
};

/* Allocates at `*start`, with padding if the backend does not honour the alignment. */
vmmem_status backend_take(struct backend *backend, size_t nbytes, size_t alignment, void *stream,
                          struct chunk *chunk, uintptr_t *start);

static inline void backend_give_back(struct backend *backend, const struct chunk *chunk) {
    backend->free(backend, chunk->raw, chunk->raw_bytes, chunk->stream);
}

/* A backend call that was decided on under a lock, to be made once that is released. */
struct deferred_call {
    struct deferred_call *next;
    void (*run)(struct backend *, struct deferred_call *);
};

/* Each gives a new reference. */
vmmem_status backend_for_device(vmmem_device device, struct backend **backend);
vmmem_status backend_registered(vmmem_device device, struct backend **backend);
vmmem_status backend_from_table(vmmem_device device, const vmmem_backend *table,
                                struct backend **backend);

extern struct backend host_backend;

/* For the `zero` and `capacity` of any memory that the host can write. */
vmmem_status host_zero(struct backend *, void *ptr, size_t nbytes, void *stream);
size_t host_capacity(struct backend *);

/* The unit in which a pool counts a backend without virtual memory. */
#define SEGMENT_PAGE (64 * KIB)

static inline bool same_device(vmmem_device a, vmmem_device b) {
    return a.type == b.type && a.id == b.id;
}

/* For messages: device_name(device).text is "cpu", "cuda:1" and so on. */
struct device_name {
    char text[40];
};
struct device_name device_name(vmmem_device device);
