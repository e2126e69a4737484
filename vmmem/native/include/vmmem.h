/* vmmem: a runtime memory manager for tensors.
 *
 * Every function may be called from any thread, and a block may be freed by any thread.
 * A call that fails changes nothing, except that running out of memory releases idle memory.
 * Handles and result pointers must be valid unless a function says that it accepts NULL.
 */
#ifndef VMMEM_H
#define VMMEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

/** The number in the library's SONAME. Functions are added, but never changed, under one number. */
#define VMMEM_ABI_VERSION 0

/** As a limit or a cache limit: no bound. */
#define VMMEM_UNLIMITED SIZE_MAX

/** Allocation flag: the block reads as zero. */
#define VMMEM_ZERO 1u

/**
 * Allocation flag: most of the block will be written, so it may get huge pages from the start.
 * Without it, host memory gets huge pages only when it is reused after being well used.
 */
#define VMMEM_DENSE 2u

/**
 * Stream flag, for a replacement of a framework's allocator: the CUDA stream is never destroyed,
 * and captures only between :c:func:`vmmem_graph_memory_begin` and its end. vmmem then asks the
 * driver nothing about it. PyTorch lets a program use a block on a second stream without recording
 * that, so what such a stream frees goes to another only when all of them are idle.
 */
#define VMMEM_FRAMEWORK_STREAM 0x100u

/**
 * Stream flag: the CUDA stream may be destroyed as soon as the call returns. Other streams get what
 * it frees only when memory runs out or is released, after a wait for the whole device.
 */
#define VMMEM_TRANSIENT_STREAM 0x200u

/** As a decay: idle memory is kept. */
#define VMMEM_NO_DECAY (-1.0)

/** Room for the whole text of :c:func:`vmmem_allocator_summary`, or half of it with stacks on. */
#define VMMEM_SUMMARY_BYTES 1280

/** The result of a call. After a failure, :c:func:`vmmem_last_error` has the detail. */
typedef enum vmmem_status {
    /** Success. */
    VMMEM_OK = 0,
    /** An argument is out of range. */
    VMMEM_INVALID_ARGUMENT = 1,
    /** The request does not fit the limit or the device, even with idle memory released. */
    VMMEM_OUT_OF_MEMORY = 2,
    /** The manager has no such allocator. */
    VMMEM_NOT_FOUND = 3,
    /** The device does not exist, or its backend failed. */
    VMMEM_DEVICE_ERROR = 4,
    /** The pointer is not the start of a live block of this allocator. */
    VMMEM_INVALID_POINTER = 5,
    /** :c:func:`vmmem_allocator_check` found a broken invariant, or debug mode a stray write. */
    VMMEM_CORRUPT = 6
} vmmem_status;

/** Device types, with DLPack's codes. */
enum vmmem_device_type {
    /** Pageable host memory. Its id is 0. */
    VMMEM_CPU = 1,
    /** Memory of a CUDA device. */
    VMMEM_CUDA = 2,
    /** Page-locked host memory. Its id is 0. */
    VMMEM_PINNED = 3
};

/** Where memory lives. The layout is that of DLPack's ``DLDevice``. */
typedef struct vmmem_device {
    /** A DLPack device type. */
    int32_t type;
    /** The index among devices of that type. */
    int32_t id;
} vmmem_device;

/** The kinds of allocator, with TVM's codes. */
typedef enum vmmem_allocator_type {
    /** In a look-up: the device's default allocator. */
    VMMEM_DEFAULT = 0,
    /** One backend call for each block. */
    VMMEM_NAIVE = 1,
    /** The page-moving pool. */
    VMMEM_POOLED = 2
} vmmem_allocator_type;

/** An allocator's counters. They are exact whenever no call on the allocator is in flight. */
typedef struct vmmem_stats {
    /** Bytes in live blocks, as requested. */
    uint64_t live_bytes;
    /** Bytes taken from the backend, in use or idle. A pool counts whole pages, written or not. */
    uint64_t reserved_bytes;
    /** Bytes that were freed but that a stream may still be using. */
    uint64_t pending_bytes;
    /** The highest ``live_bytes``: exact with one thread, and close with several. */
    uint64_t peak_live_bytes;
    /** The highest ``reserved_bytes``; always exact. */
    uint64_t peak_reserved_bytes;
    /** Blocks allocated and not yet freed. */
    uint64_t live_blocks;
    /** Successful allocations. */
    uint64_t allocs;
    /** Successful frees. */
    uint64_t frees;
    /** Calls that took memory from the backend. */
    uint64_t backend_allocs;
    /** Pages moved to another address. */
    uint64_t page_moves;
} vmmem_stats;

/** A reference-counted allocator. It lives until its last reference and its last block are gone. */
typedef struct vmmem_allocator vmmem_allocator;

/** A reference-counted block of memory, freed with its last reference. */
typedef struct vmmem_block vmmem_block;

/** The part of a CUDA pool that is set aside for some graphs. */
typedef struct vmmem_graph_memory vmmem_graph_memory;

/** Consecutive reserved addresses that are kept for the same user. */
typedef struct vmmem_extent {
    /** The first address. */
    void *ptr;
    /** The length. */
    size_t nbytes;
    /** The handle of the stream that it is kept for, which may since have ended; or NULL. */
    void *stream;
    /** The graph memory that it belongs to, which may have been released; or NULL. */
    vmmem_graph_memory *graph_memory;
} vmmem_extent;

/** Gives back the memory that :c:func:`vmmem_block_wrap` borrowed. */
typedef void (*vmmem_deleter)(void *context, void *data);

/** See :c:func:`vmmem_allocator_on_out_of_memory`. Returns whether to try again. */
typedef bool (*vmmem_out_of_memory_callback)(void *context, vmmem_allocator *allocator,
                                             size_t nbytes);

/** The value for :c:member:`vmmem_backend.version`. */
#define VMMEM_BACKEND_VERSION 1

/**
 * A source of memory that a user brings. The table is copied. Its functions may be called from any
 * thread, at the same time, and with no lock of vmmem's held, so they may call vmmem. A
 * backend that keeps allocating from the allocator that it serves gets ``VMMEM_DEVICE_ERROR``.
 */
typedef struct vmmem_backend {
    /** :c:macro:`VMMEM_BACKEND_VERSION`. Later versions only add members. */
    uint32_t version;
    /** Passed to every function. */
    void *context;
    /**
     * Allocate at least one byte. If the result is not aligned as asked, vmmem frees it and asks
     * for a padded block. Return ``VMMEM_OUT_OF_MEMORY`` to have idle memory released and the call
     * repeated; any other failure reaches the caller as ``VMMEM_DEVICE_ERROR``.
     */
    vmmem_status (*alloc)(void *context, vmmem_device device, size_t nbytes, size_t alignment,
                          void *stream, void **ptr);
    /**
     * Free what ``alloc`` gave. ``stream`` is the one that it was given, under a naive allocator
     * that tracks no streams; otherwise it is NULL.
     */
    void (*free)(void *context, vmmem_device device, void *ptr, size_t nbytes, void *stream);
    /**
     * Make an event that follows a stream's work so far. The event functions may all be NULL. After
     * a failure the freed block stays pending, and this is called again with the same handle when
     * memory is released or runs out.
     */
    vmmem_status (*event_record)(void *context, vmmem_device device, void *stream, void **event);
    /** Store whether the event has been reached; if ``wait`` is set, wait for that first. */
    vmmem_status (*event_poll)(void *context, void *event, bool wait, bool *done);
    /** Dispose of an event, which may not have been reached. */
    void (*event_destroy)(void *context, void *event);
    /** Store the stream to allocate on when the caller names none. May be NULL. */
    vmmem_status (*current_stream)(void *context, vmmem_device device, void **stream);
    /**
     * For a backend whose own ``free`` is safe with work pending: ``stream``, of ``device``, also
     * uses the block at ``ptr``. A naive allocator then holds no freed block back. May be NULL.
     */
    vmmem_status (*record_stream)(void *context, vmmem_device device, void *ptr, void *stream);
    /** Called once, when vmmem has no more use for the table. May be NULL. */
    void (*destroy)(void *context);
} vmmem_backend;

/* ---- Library ---- */

/** The loaded library's release, such as ``"0.1.0"``. The string is static. */
const char *vmmem_version(void);

/** The status of this thread's latest failure, or ``VMMEM_OK`` if it has had none. */
vmmem_status vmmem_last_status(void);

/** The message of this thread's latest failure; never NULL, and valid until its next failure. */
const char *vmmem_last_error(void);

/** Forget this thread's latest failure, so that one from a call with no result can be seen. */
void vmmem_clear_error(void);

/** Whether ``VMMEM_DEBUG=1`` was in the environment when the library was loaded. */
bool vmmem_debug_enabled(void);

/** Whether the library was built with ``VMMEM_ASSERTIONS``, which makes it slower. */
bool vmmem_assertions_enabled(void);

/**
 * In debug mode, replace what reports say of where the live block at ``ptr`` came from. The text is
 * copied. Otherwise this does nothing. Prefer :c:func:`vmmem_set_label`, which serves traces too.
 */
void vmmem_debug_label(vmmem_allocator *allocator, const void *ptr, const char *origin);

/**
 * Read a size such as ``4096``, ``512MiB`` or ``1.5GB``. ``K``, ``M``, ``G`` and ``T``, alone or
 * with
 * ``iB``, count in powers of 1024, and with ``B`` in powers of 1000.
 */
vmmem_status vmmem_parse_size(const char *text, size_t *nbytes);

/**
 * Stop the decay thread, and wait until it is gone, for code that needs a process with no other
 * thread. Pauses nest. ``fork`` needs none, and a forked child starts with none.
 */
void vmmem_decay_pause(void);

/** End one pause. After the last, the thread starts again if it has work. */
void vmmem_decay_resume(void);

/* ---- Manager ---- */

/**
 * Get the process-wide allocator of a type for a device, creating it on first use.
 * ``VMMEM_DEFAULT`` gives the device's default, which is the pooled one unless it was replaced.
 * The caller owns one reference.
 *
 * Fails with ``VMMEM_DEVICE_ERROR`` if the device is not available. The CPU's pool takes its
 * settings from ``VMMEM_CACHE_LIMIT`` and ``VMMEM_DECAY``, and a bad one is
 * ``VMMEM_INVALID_ARGUMENT``.
 */
vmmem_status vmmem_manager_get_or_create(vmmem_device device, vmmem_allocator_type type,
                                         vmmem_allocator **allocator);

/**
 * Get an allocator that already exists, or fail with ``VMMEM_NOT_FOUND``. ``VMMEM_DEFAULT`` gives
 * the default if it exists, else the device's only allocator. The caller owns one reference.
 */
vmmem_status vmmem_manager_get(vmmem_device device, vmmem_allocator_type type,
                               vmmem_allocator **allocator);

/**
 * Make an allocator the default of its device. The manager takes a reference of its own.
 * It drops its reference to the former default. Earlier blocks still return to the allocator that
 * made them.
 */
vmmem_status vmmem_manager_set_default(vmmem_allocator *allocator);

/**
 * Have ``prepare`` called with each allocator that the manager creates from now on, before the call
 * that created it returns. Those allocators last as long as the process. A process has one such
 * function, and a second fails with ``VMMEM_INVALID_ARGUMENT``.
 */
vmmem_status vmmem_manager_on_create(void (*prepare)(vmmem_allocator *allocator));

/** Whether an allocator is the default of its device. Takes no lock. */
bool vmmem_manager_is_default(const vmmem_allocator *allocator);

/** Release the idle memory of every allocator, private ones too. Returns the bytes given back. */
size_t vmmem_manager_clear(void);

/* ---- Allocators ---- */

/** Create a private allocator, with no limits. The caller owns one reference. */
vmmem_status vmmem_allocator_create(vmmem_device device, vmmem_allocator_type type,
                                    vmmem_allocator **allocator);

/**
 * Create a private allocator over a user's backend. On a CUDA device or pinned memory, a backend
 * with no events gets CUDA's. If it refuses a table of a version that it knows, it has called
 * ``destroy``.
 */
vmmem_status vmmem_allocator_create_with_backend(vmmem_device device, vmmem_allocator_type type,
                                                 const vmmem_backend *backend,
                                                 vmmem_allocator **allocator);

/**
 * Serve every device of a DLPack type from a user's backend, for the life of the process. Fails
 * with ``VMMEM_INVALID_ARGUMENT`` if the type has one; it has then called ``destroy``.
 */
vmmem_status vmmem_register_backend(int32_t device_type, const vmmem_backend *backend);

/** Add a reference. */
void vmmem_allocator_ref(vmmem_allocator *allocator);

/**
 * Drop a reference; NULL is ignored. The last one releases idle memory. Live blocks stay valid,
 * and the handle may still be used to free them.
 */
void vmmem_allocator_unref(vmmem_allocator *allocator);

/**
 * Keep the handle usable for the life of the process, for a library that cannot say when it is done
 * with it. This is no reference: without one, the allocator keeps nothing idle.
 */
void vmmem_allocator_keep_handle(vmmem_allocator *allocator);

/** ``VMMEM_NAIVE`` or ``VMMEM_POOLED``. */
vmmem_allocator_type vmmem_allocator_get_type(const vmmem_allocator *allocator);

/** The device whose memory the allocator hands out. */
vmmem_device vmmem_allocator_get_device(const vmmem_allocator *allocator);

/**
 * Allocate ``nbytes``. Zero bytes give a distinct pointer, which must be freed like any other.
 * A pool takes constant time in the number of blocks, and usually no lock for up to 64 KiB of
 * pageable host memory.
 *
 * ``alignment`` is a power of two; the block is aligned to at least 64 bytes, or 256 on CUDA,
 * whatever is asked.
 * ``flags`` is 0, or any of :c:macro:`VMMEM_ZERO`, :c:macro:`VMMEM_DENSE` and one stream flag.
 *
 * ``stream`` is NULL on the CPU. On a CUDA device the block is ready for work on that stream, and
 * NULL is the legacy default stream; zeroing is queued on any other, and waited for on that one.
 * The handle must stay valid until the block is freed.
 *
 * Fails with ``VMMEM_INVALID_ARGUMENT``, ``VMMEM_OUT_OF_MEMORY``, or ``VMMEM_DEVICE_ERROR`` (as on
 * a stream that is capturing with no graph memory in use).
 */
vmmem_status vmmem_alloc(vmmem_allocator *allocator, size_t nbytes, size_t alignment,
                         unsigned flags, void *stream, void **ptr);

/**
 * Free a block; NULL is ignored. Work queued on its streams may still be using it. Fails with
 * ``VMMEM_INVALID_POINTER`` for a foreign or interior pointer, and for a second free before the
 * address has been handed out again.
 */
vmmem_status vmmem_free(vmmem_allocator *allocator, void *ptr);

/**
 * Change the size of a block of CPU memory, keeping its contents, and store its address. A pool
 * resizes a large block where it stands if it can, and otherwise moves its pages rather than copy
 * them. A block that moves is aligned to 64 bytes. NULL allocates. This counts as a free and an
 * allocation, and after a failure ``ptr`` is still valid.
 */
vmmem_status vmmem_realloc(vmmem_allocator *allocator, void *ptr, size_t nbytes, void **resized);

/**
 * As :c:func:`vmmem_alloc`, for a growable block: it gets addresses for ``max_nbytes``, and whole
 * pages for ``nbytes``. With :c:macro:`VMMEM_ZERO`, whatever it grows by later reads as zero too.
 *
 * Fails with ``VMMEM_INVALID_ARGUMENT`` unless this is a pool with virtual memory, and for
 * :c:macro:`VMMEM_TRANSIENT_STREAM`; and with ``VMMEM_DEVICE_ERROR`` if the stream is capturing.
 */
vmmem_status vmmem_alloc_growable(vmmem_allocator *allocator, size_t nbytes, size_t max_nbytes,
                                  size_t alignment, unsigned flags, void *stream, void **ptr);

/**
 * Change the size of a growable block. Its address and its remaining bytes stay as they are. It
 * takes idle pages before new ones. The pages that it gives up are reused only after the work that
 * its streams have now, for which this does not wait. Two threads must not resize one block at
 * once.
 */
vmmem_status vmmem_resize(vmmem_allocator *allocator, void *ptr, size_t nbytes);

/** The start of the live block that contains ``ptr``, or NULL. Safe on any address. */
void *vmmem_allocator_base_ptr(vmmem_allocator *allocator, const void *ptr);

/** Whether ``ptr`` lies in one of the allocator's live blocks. Safe on any address. */
bool vmmem_allocator_owns(vmmem_allocator *allocator, const void *ptr);

/**
 * The allocator of the live block that starts at ``ptr``, or NULL. The block keeps it alive; there
 * is no new reference. ``ptr`` must start a live block, of vmmem's or of anyone else's. For a pool
 * of the built-in backends this takes no lock; otherwise it asks each allocator in turn.
 */
vmmem_allocator *vmmem_owner_of(const void *ptr);

/** Read the counters. */
void vmmem_allocator_stats(vmmem_allocator *allocator, vmmem_stats *stats);

/**
 * The same for a signal handler, or for a process that is ending. It gives up, and returns false,
 * if it has interrupted one of vmmem's calls or if the allocator stays busy for a second.
 */
bool vmmem_allocator_try_stats(vmmem_allocator *allocator, vmmem_stats *stats);

/**
 * Have vmmem's thread call ``observer`` at intervals of ``seconds``, with no lock held, until it
 * returns false. The calls begin when the pool next takes memory into use, and likewise in a forked
 * child. Fails with ``VMMEM_INVALID_ARGUMENT`` unless this is a pool of pageable host memory that
 * has no observer.
 */
vmmem_status vmmem_allocator_observe(vmmem_allocator *allocator, double seconds,
                                     bool (*observer)(void *context), void *context);

/**
 * Have ``callback`` called when a request is about to fail for lack of memory, with the bytes that
 * it would add. NULL removes it, though a call that has begun may still use the former one.
 *
 * It runs on the thread of the request, with no lock held, and may call anything in this header.
 * While it runs, that thread's own requests to this allocator fail without it. It is not called for
 * a request that is larger than the device, nor again after it has asked for 1,000 tries in a row
 * without freeing any of this allocator's bytes.
 */
void vmmem_allocator_on_out_of_memory(vmmem_allocator *allocator,
                                      vmmem_out_of_memory_callback callback, void *context);

/** The number of requests that have failed with ``VMMEM_OUT_OF_MEMORY``. Takes no lock. */
uint64_t vmmem_allocator_refusals(const vmmem_allocator *allocator);

/** Set both peaks to the present figures. */
void vmmem_allocator_reset_peaks(vmmem_allocator *allocator);

/** The bound on reserved bytes, or :c:macro:`VMMEM_UNLIMITED`. */
size_t vmmem_allocator_get_limit(vmmem_allocator *allocator);

/**
 * Bound the reserved bytes, releasing idle memory as needed. Fails with
 * ``VMMEM_INVALID_ARGUMENT`` if live blocks hold more than ``limit``.
 */
vmmem_status vmmem_allocator_set_limit(vmmem_allocator *allocator, size_t limit);

/**
 * Instead of a fixed limit, refuse to grow when the container or the machine would be nearly full.
 * Only for a pool of pageable host memory. :c:func:`vmmem_allocator_set_limit` ends it.
 */
vmmem_status vmmem_allocator_set_auto_limit(vmmem_allocator *allocator);

/** Whether the limit is automatic. :c:func:`vmmem_allocator_get_limit` then gives no bound. */
bool vmmem_allocator_has_auto_limit(vmmem_allocator *allocator);

/** The seconds for which memory stays idle before it goes back, or :c:macro:`VMMEM_NO_DECAY`. */
double vmmem_allocator_get_decay(vmmem_allocator *allocator);

/**
 * Set the decay. It starts as 5 for a pool of pageable host memory, and as none for the rest. Fails
 * with ``VMMEM_INVALID_ARGUMENT`` for a naive allocator, and for a pool over a user's backend.
 */
vmmem_status vmmem_allocator_set_decay(vmmem_allocator *allocator, double seconds);

/** The bound on idle bytes, or :c:macro:`VMMEM_UNLIMITED`. */
size_t vmmem_allocator_get_cache_limit(vmmem_allocator *allocator);

/**
 * Bound the idle bytes from now on; the least recently used go first.
 * Returns the bytes given back.
 */
size_t vmmem_allocator_resize_cache(vmmem_allocator *allocator, size_t cache_limit);

/**
 * Give idle memory back, that in other threads' caches included, and store how many bytes that was.
 * The free parts of host pages that have a block go back too, but are not counted.
 * It first waits for the work on freed blocks: on every stream if ``stream`` is NULL, else on that
 * one. Naming a stream also frees the blocks that were freed while it captured, so the graph must
 * not be launched again.
 */
vmmem_status vmmem_allocator_release(vmmem_allocator *allocator, void *stream, size_t *released);

/** Gather idle pages at consecutive addresses. Live data never moves. Returns the bytes moved. */
size_t vmmem_allocator_compact(vmmem_allocator *allocator);

/**
 * Give all of a pool's memory back, while its blocks and its graph memories keep their addresses.
 * It first waits for the device. With ``keep``, the contents wait in pageable host memory. Without
 * it they are dropped, also if the pool sleeps already. Until it wakes, blocks may be freed but not
 * used, and allocating or growing fails with ``VMMEM_DEVICE_ERROR``.
 *
 * Fails with ``VMMEM_INVALID_ARGUMENT`` unless this is a pool with virtual memory and no exempt
 * block, and for ``keep`` on the CPU; with ``VMMEM_OUT_OF_MEMORY`` if the host has no room for the
 * contents; and with ``VMMEM_DEVICE_ERROR`` during a stream capture.
 */
vmmem_status vmmem_allocator_sleep(vmmem_allocator *pool, bool keep);

/**
 * Put memory behind the blocks again, with their contents if those were kept. If the pool is awake,
 * this does nothing. After ``VMMEM_OUT_OF_MEMORY`` it sleeps as before, and this can be repeated.
 */
vmmem_status vmmem_allocator_wake(vmmem_allocator *pool);

/** Whether the allocator sleeps. Takes no lock. */
bool vmmem_allocator_is_asleep(const vmmem_allocator *allocator);

/**
 * Give ``VMMEM_DEVICE_ERROR`` if ``ptr`` lies in a block of a sleeping pool of that device. Any
 * other pointer passes. While no pool sleeps, this takes no lock.
 */
vmmem_status vmmem_check_awake(vmmem_device device, const void *ptr);

/** Verify every invariant, in time linear in the number of blocks, or give ``VMMEM_CORRUPT``. */
vmmem_status vmmem_allocator_check(vmmem_allocator *allocator);

/**
 * Describe the allocator and its largest live blocks in a few lines for people to read, cut to fit
 * ``size`` bytes with its terminator. If pages cannot be moved, it says why. It visits every block.
 * The message of an allocation that runs out of memory has this text after its first line.
 */
void vmmem_allocator_summary(vmmem_allocator *allocator, char *text, size_t size);

/**
 * Store up to ``capacity`` extents, in no particular order, and return how many there are. Together
 * they are the reserved bytes, and each live block lies within one. It visits every block.
 */
size_t vmmem_allocator_extents(vmmem_allocator *allocator, vmmem_extent *extents, size_t capacity);

/* ---- Exempt blocks, for a replacement of malloc ----
 *
 * An exempt block shares a pool's memory and counters, but no limit counts it or refuses it. These
 * calls record no failure, and may be made while the thread is in another call of vmmem's. The
 * other calls refuse to free or resize an exempt block. */

/**
 * As :c:func:`vmmem_alloc`, for a pool of pageable host memory. It is meant for blocks above
 * 64 KiB, because each takes whole units of 4 KiB. Returns NULL if the pool cannot serve the
 * request now: in debug mode, during a fork, or from inside another of vmmem's calls.
 *
 * From the first exempt block on, the pool's limit bounds the bytes of its other blocks, instead of
 * the reserved bytes.
 */
void *vmmem_exempt_alloc(vmmem_allocator *allocator, size_t nbytes, size_t alignment,
                         unsigned flags);

/**
 * The size of the exempt block at ``ptr``, or 0 if ``ptr`` is NULL or a live block of any other
 * kind, such as one from ``malloc``. Takes no lock.
 */
size_t vmmem_exempt_size(const void *ptr);

/** Change an exempt block's size, and return its address; or NULL, and it is then unchanged. */
void *vmmem_exempt_realloc(void *ptr, size_t nbytes);

/** Free an exempt block. */
void vmmem_exempt_free(void *ptr);

/**
 * Give the pool's idle memory back if that can be done now, and return the bytes. With
 * ``addresses_too``, it also gives back the addresses that it had set aside for growth, which count
 * against ``RLIMIT_AS`` and ``RLIMIT_MEMLOCK``.
 */
size_t vmmem_exempt_release(vmmem_allocator *allocator, bool addresses_too);

/* ---- Recording ---- */

/** A log of one allocator's allocations and frees. */
typedef struct vmmem_recording vmmem_recording;

/** One call. A free may be of a block from before the recording, or one that was refused. */
typedef struct vmmem_event {
    /** The block. */
    const void *ptr;
    /** Its size, as requested; 0 for a free. */
    size_t nbytes;
    /** Its alignment; 0 marks a free. */
    size_t alignment;
    /** The allocating thread's label, or NULL. */
    const char *label;
} vmmem_event;

/**
 * Log every call on the allocator, from any thread, in at most ``max_bytes``. Meanwhile each call
 * takes the allocator's lock. Several recordings of one allocator may overlap.
 */
vmmem_status vmmem_recording_start(vmmem_allocator *allocator, size_t max_bytes,
                                   vmmem_recording **recording);

/**
 * The events so far, which are valid until the recording ends. Stores their number, and how many
 * later ones were missed because it was full. Takes no lock.
 */
const vmmem_event *vmmem_recording_events(vmmem_recording *recording, size_t *count,
                                          uint64_t *missed);

/** Stop a recording, and free it. */
void vmmem_recording_end(vmmem_recording *recording);

/** A trace that is written to a file as the program runs, and so outlasts a kill. */
typedef struct vmmem_journal vmmem_journal;

/** Journal flag: keep each block's Python stack. */
#define VMMEM_JOURNAL_STACKS 0x1u

/** Journal flag: make no file until the first allocation. */
#define VMMEM_JOURNAL_LAZY 0x2u

/**
 * Keep the allocator's live blocks, those of its peak, and the last ``max_bytes / 64`` to be freed.
 * They go to ``path`` plus ``.journal``, which replaces only an earlier journal, and a note that
 * leads there goes to ``path`` if that name is free. vmmem's commands read either. With no path,
 * and in a forked child, the file is a temporary one. Each call takes the allocator's lock.
 */
vmmem_status vmmem_journal_start(vmmem_allocator *allocator, const char *path, size_t max_bytes,
                                 unsigned flags, vmmem_journal **journal);

/**
 * Store a new descriptor for the file, or -1 if there is none yet. Returns 0, or the ``errno`` of
 * what kept the file from being made or opened. It may be called in a signal handler.
 */
int vmmem_journal_open(vmmem_journal *journal, int *descriptor);

/** Take no more events. It may be called in a signal handler. */
void vmmem_journal_stop(vmmem_journal *journal);

/** Mark the file as ended, close it, and free the journal. */
void vmmem_journal_end(vmmem_journal *journal);

/**
 * Label this thread's allocations from now on, for traces, summaries and debug mode. The text is
 * copied; NULL ends it.
 */
vmmem_status vmmem_set_label(const char *label);

/** Whether the process has a Python whose stacks vmmem can read. */
bool vmmem_stacks_available(void);

/** Leave the files under one folder out of stacks. vmmem's Python package names its own. */
vmmem_status vmmem_stacks_hide(const char *folder);

/**
 * Stop reading the stacks of other threads than the caller, and wait for any that is being read.
 * Python frees its daemon threads' frames as it shuts down, so vmmem's package calls this first.
 */
void vmmem_stacks_end(void);

/* ---- Streams ---- */

/**
 * Declare that ``stream`` also uses the block that contains ``ptr``. Once freed, the block is not
 * reused until that stream has finished the work that it had then. The handle must stay valid until
 * the block is freed or the stream is erased. For pinned memory the stream may be of any device,
 * and a default stream is that of the calling thread's context.
 *
 * Fails with ``VMMEM_INVALID_ARGUMENT`` for a stream of another device, or if there are no streams.
 */
vmmem_status vmmem_record_stream(vmmem_allocator *allocator, const void *ptr, void *stream);

/** The same for a stream of the device ``device_id``, which need not be the block's own. */
vmmem_status vmmem_record_peer_stream(vmmem_allocator *allocator, const void *ptr, int device_id,
                                      void *stream);

/** The same again, where ``flags`` is 0 or one stream flag. */
vmmem_status vmmem_record_stream_with_flags(vmmem_allocator *allocator, const void *ptr,
                                            int device_id, void *stream, unsigned flags);

/**
 * Undo :c:func:`vmmem_record_stream`. The allocation's own stream stays, and so does one that was
 * passed on to a backend's ``record_stream``.
 */
vmmem_status vmmem_erase_stream(vmmem_allocator *allocator, const void *ptr, void *stream);

/** Store the stream that the block around ``ptr`` was allocated on, or NULL if it has none. */
vmmem_status vmmem_get_stream(vmmem_allocator *allocator, const void *ptr, void **stream);

/** Store whether the block around ``ptr`` was allocated on ``stream``. */
vmmem_status vmmem_in_same_stream(vmmem_allocator *allocator, const void *ptr, void *stream,
                                  bool *same);

/* ---- CUDA ----
 *
 * The driver is opened by the first call that needs it. Every call uses the device's primary
 * context, and leaves the caller's context as it was. */

/** Store the number of CUDA devices. ``VMMEM_DEVICE_ERROR`` says why there are none. */
vmmem_status vmmem_cuda_device_count(int *count);

/** Store the driver's estimate of a device's free memory, and its total. */
vmmem_status vmmem_cuda_memory_info(int device_id, size_t *free_bytes, size_t *total_bytes);

/**
 * Let work on the device ``peer_id`` use the pooled memory of ``device_id``, present and future, if
 * the hardware can. Devices that vmmem has used get this by themselves.
 */
vmmem_status vmmem_cuda_enable_peer_access(int device_id, int peer_id);

/** Create a stream that does not synchronise with the legacy default stream. */
vmmem_status vmmem_cuda_stream_create(int device_id, void **stream);

/** Destroy a stream, once no allocator needs it. Its queued work still runs. */
void vmmem_cuda_stream_destroy(int device_id, void *stream);

/**
 * Store a stream's device. A default stream, or one that is capturing and so cannot be asked, is
 * taken to be of the calling thread's context; with no context, of the first device in use.
 */
vmmem_status vmmem_cuda_stream_device(void *stream, int *device_id);

/** Wait for a stream's work. Fails, and leaves the capture intact, if it is capturing. */
vmmem_status vmmem_cuda_stream_synchronize(int device_id, void *stream);

/** Store whether a stream is capturing; for the legacy stream, whether a capture blocks it. */
vmmem_status vmmem_cuda_stream_is_capturing(int device_id, void *stream, bool *capturing);

/**
 * Make ``stream`` wait for the work now queued on ``other``. If ``other`` is capturing, the wait
 * becomes part of its graph, and ``stream`` joins the capture; the legacy stream cannot, and fails.
 * A stream that is capturing cannot wait for work outside its capture, so nothing is then done.
 */
vmmem_status vmmem_cuda_stream_wait(int device_id, void *stream, int other_device_id, void *other);

/**
 * Queue a copy on a stream of the device ``device_id``. The two ranges must not overlap. It
 * records no stream and waits for none. It refuses the memory of a sleeping pool.
 */
vmmem_status vmmem_cuda_copy(vmmem_device dst_device, void *dst, vmmem_device src_device,
                             const void *src, size_t nbytes, int device_id, void *stream);

/**
 * The same for ``rows`` pieces of ``width`` bytes each. A pitch is the distance in bytes from the
 * start of one piece to that of the next, and is at least ``width``.
 */
vmmem_status vmmem_cuda_copy_rows(vmmem_device dst_device, void *dst, size_t dst_pitch,
                                  vmmem_device src_device, const void *src, size_t src_pitch,
                                  size_t width, size_t rows, int device_id, void *stream);

/* ---- CUDA graphs ----
 *
 * A graph uses the same addresses each time that it is launched, long after its blocks were freed.
 * A graph memory keeps those addresses mapped, and away from all other work. */

/** Create a graph memory, which holds a reference to ``pool``: a pool of a CUDA device. */
vmmem_status vmmem_graph_memory_create(vmmem_allocator *pool, vmmem_graph_memory **memory);

/**
 * From now on, while ``stream`` or one forked from it captures, the pool serves that stream from
 * this memory. A block that is dropped meanwhile, and that the capture may use, is kept too.
 *
 * A framework that chooses the memory itself, with :c:func:`vmmem_graph_memory_alloc`, passes NULL
 * to announce that a capture is about to begin. Until the end, vmmem does nothing that would break
 * it, and so cannot wait for the whole device.
 */
vmmem_status vmmem_graph_memory_begin(vmmem_graph_memory *memory, void *stream);

/** Undo one :c:func:`vmmem_graph_memory_begin` with the same stream. */
vmmem_status vmmem_graph_memory_end(vmmem_graph_memory *memory, void *stream);

/**
 * As :c:func:`vmmem_alloc`, but from this memory whether or not the stream is capturing. Once
 * freed, the block is reused only by this memory, and on the same stream.
 */
vmmem_status vmmem_graph_memory_alloc(vmmem_graph_memory *memory, size_t nbytes, size_t alignment,
                                      unsigned flags, void *stream, void **ptr);

/**
 * Allocate again at ``ptr``, to restore an earlier state. Fails with ``VMMEM_INVALID_POINTER``
 * unless :c:func:`vmmem_graph_memory_alloc` gave all those addresses for this stream, and they have
 * been freed. It waits if another stream's work still keeps them pending.
 */
vmmem_status vmmem_graph_memory_alloc_at(vmmem_graph_memory *memory, void *ptr, size_t nbytes,
                                         unsigned flags, void *stream);

/**
 * Give the memory back to its pool, and destroy the handle. Its graphs must not be launched again.
 * Live blocks stay valid. Fails with ``VMMEM_INVALID_ARGUMENT`` if a begin has not ended.
 *
 * It does not wait. The last launches may still be running on any stream, so the pool reuses the
 * memory after it has next waited for the whole device: when memory runs out or is released, or in
 * :c:func:`vmmem_graph_memory_reclaim`.
 */
vmmem_status vmmem_graph_memory_release(vmmem_graph_memory *memory);

/**
 * Wait for the whole device if the pool has released graph memory to take back, unless a capture is
 * known to be under way there.
 */
vmmem_status vmmem_graph_memory_reclaim(vmmem_allocator *pool);

/* ---- Memory that processes share ----
 *
 * It belongs to no allocator, and no limit counts it. The kernel frees it when every process has
 * dropped its block, or has ended. */

/** What a process needs to open shared memory. */
typedef struct vmmem_shared {
    /** The size, as requested. */
    size_t nbytes;
    /** ``VMMEM_CPU`` or ``VMMEM_CUDA``. */
    int32_t device_type;
    /** Send it as ``SCM_RIGHTS`` does. The other fields mean the same in every process. */
    int descriptor;
    /** Which CUDA device, since two processes may number their devices differently. */
    unsigned char device_uuid[16];
} vmmem_shared;

/**
 * Take ``nbytes`` of zeros that other processes can open. Store their description, and a block with
 * one reference. The descriptor belongs to the block, and is closed by ``exec``.
 *
 * The last reference unmaps the memory at once, so this process's work on it must have finished.
 */
vmmem_status vmmem_shared_create(vmmem_device device, size_t nbytes, vmmem_shared *shared,
                                 vmmem_block **block);

/**
 * Map shared memory, as a block of the same kind. The descriptor that is given stays the caller's;
 * in ``shared`` it is replaced with the block's own.
 */
vmmem_status vmmem_shared_open(vmmem_shared *shared, vmmem_block **block);

/* ---- Reference-counted blocks ---- */

/** As :c:func:`vmmem_alloc`, but gives a block with one reference. */
vmmem_status vmmem_block_alloc(vmmem_allocator *allocator, size_t nbytes, size_t alignment,
                               unsigned flags, void *stream, vmmem_block **block);

/**
 * Take ownership of a pointer from :c:func:`vmmem_alloc`. Fails with ``VMMEM_INVALID_POINTER``
 * unless it starts a live block of ``allocator``.
 */
vmmem_status vmmem_block_adopt(vmmem_allocator *allocator, void *ptr, vmmem_block **block);

/**
 * Borrow memory from elsewhere. ``deleter``, unless NULL, is called once with ``context`` and
 * ``data``, by the thread that drops the last reference, with no lock held. It is not called if
 * this function fails.
 */
vmmem_status vmmem_block_wrap(vmmem_device device, void *data, size_t nbytes, vmmem_deleter deleter,
                              void *context, vmmem_block **block);

/**
 * Have ``watcher`` called once when the handle ends: after an allocator has taken the memory back,
 * or before borrowed memory's deleter. It can keep streams alive for as long as the block needs
 * them. A block takes one watcher, and two threads must not set it at once.
 */
vmmem_status vmmem_block_watch(vmmem_block *block, vmmem_deleter watcher, void *context);

/** Add a reference. */
void vmmem_block_ref(vmmem_block *block);

/** Drop a reference; NULL is ignored. The last one frees the memory. */
void vmmem_block_unref(vmmem_block *block);

/** The number of references. */
size_t vmmem_block_use_count(const vmmem_block *block);

/**
 * Destroy the handle and keep the memory, which the caller must pass to :c:func:`vmmem_free`.
 * Fails with ``VMMEM_INVALID_ARGUMENT`` if the block is borrowed or has other references.
 */
vmmem_status vmmem_block_detach(vmmem_block *block, void **ptr);

/**
 * As :c:func:`vmmem_resize`, for a growable block that :c:func:`vmmem_block_adopt` took. Shrinking
 * fails with ``VMMEM_INVALID_ARGUMENT`` if the block has other references.
 */
vmmem_status vmmem_block_resize(vmmem_block *block, size_t nbytes);

/** The block's address. */
void *vmmem_block_data(const vmmem_block *block);

/** The block's size, as requested. */
size_t vmmem_block_size(const vmmem_block *block);

/** The largest size that the block can have: its present one, unless it is growable. */
size_t vmmem_block_max_size(const vmmem_block *block);

/** The block's device. */
vmmem_device vmmem_block_device(const vmmem_block *block);

/** The allocator that made the block, with no new reference, or NULL if the block is borrowed. */
vmmem_allocator *vmmem_block_allocator(const vmmem_block *block);

/* ---- Flat calls, for programs that use dlsym ---- */

/** :c:func:`vmmem_alloc` from the device's default allocator. Returns NULL on failure. */
void *vmmem_raw_alloc(int device_type, int device_id, size_t nbytes, size_t alignment,
                      void *stream);

/**
 * Free a block of any allocator; NULL is ignored. A bad pointer is left alone and reported
 * through :c:func:`vmmem_last_status`. If a user's backend gives addresses that another allocator
 * also has, the owner is ambiguous: free those blocks with :c:func:`vmmem_free`.
 */
void vmmem_raw_free(void *ptr);

/**
 * :c:func:`vmmem_record_stream` for a block of any allocator. Returns a :c:enum:`vmmem_status`.
 * On the CPU, only NULL is accepted.
 */
int vmmem_raw_record_stream(void *ptr, void *stream);

/** Release the idle memory of the device's default allocator. Returns the bytes given back. */
size_t vmmem_raw_release(int device_type, int device_id);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
