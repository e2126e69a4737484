/* Allocating and freeing: checks the arguments, and enters the stack. */
#include "manager/alloc.h"

#include "backends/host_functions.h"
#include "manager/retry.h"
#include "pool/thread_cache.h"
#include "streams/stream_layer.h"
#include "support/error.h"
#include "support/zero_bytes.h"

static vmmem_status attempt(vmmem_allocator *allocator, struct request *request, void **ptr) {
    vmmem_status status = layer_call(allocator_top(allocator), alloc, request, ptr);
    ASSERT(status != VMMEM_OK || is_aligned((uintptr_t)*ptr, request->alignment));
    return status;
}

vmmem_status check_flags(unsigned flags, unsigned known) {
    if (unlikely(flags & ~known))
        return fail(VMMEM_INVALID_ARGUMENT, "flags has unknown bits: %#x", flags);
    if (unlikely((flags & STREAM_FLAGS) == STREAM_FLAGS))
        return fail(VMMEM_INVALID_ARGUMENT, "flags has two stream flags: %#x", flags);
    return VMMEM_OK;
}

vmmem_status require_paging(const vmmem_allocator *allocator, const char *action) {
    if (allocator->type != VMMEM_POOLED)
        return fail(VMMEM_INVALID_ARGUMENT, "a naive allocator cannot %s; use a pool", action);
    if (!allocator->backend->paging)
        return fail(VMMEM_INVALID_ARGUMENT,
                    "this pool on %s cannot %s: that needs virtual memory, which pinned memory, a "
                    "user's backend and some CUDA devices lack",
                    device_name(allocator->device).text, action);
    return VMMEM_OK;
}

/* What sets a request apart from a plain one. */
struct options {
    vmmem_graph_memory *graph_memory;
    uintptr_t address;
    bool growable;
    size_t max_nbytes;
};

static ALWAYS_INLINE vmmem_status alloc(vmmem_allocator *allocator, struct options options,
                                        size_t nbytes, size_t alignment, unsigned flags,
                                        void *stream, void **ptr) {
    if (unlikely(!is_power_of_two(alignment)))
        return fail(VMMEM_INVALID_ARGUMENT, "alignment must be a power of two, got %zu", alignment);
    TRY(check_flags(flags, VMMEM_ZERO | VMMEM_DENSE | STREAM_FLAGS));
    if (unlikely(allocator->tracks_streams))
        run_postponed_calls();
    if (unlikely(allocator->backend->current_stream) && !stream)
        TRY(allocator->backend->current_stream(allocator->backend, &stream));
    TRY(backend_check_stream(allocator->backend, stream));
    if (unlikely(flags & VMMEM_ZERO) && !allocator->backend->zero)
        return fail(VMMEM_DEVICE_ERROR, "cannot zero memory of device %s: vmmem cannot write to it",
                    device_name(allocator->device).text);

    struct request request = {
        .nbytes = nbytes,
        .alignment = max_size(alignment, allocator->backend->min_alignment),
        .stream = stream,
        .stream_flags = flags & STREAM_FLAGS,
        .graph_memory = options.graph_memory,
        .address = options.address,
        .growable = options.growable,
        .max_nbytes = options.max_nbytes,
        .effort = EFFORT_NORMAL,
        .zero = flags & VMMEM_ZERO,
        .dense = flags & VMMEM_DENSE,
    };
    if (unlikely(nbytes > allocator->capacity || alignment > LARGEST_REQUEST))
        return fail_beyond_capacity(allocator, &request);
    vmmem_status status = attempt(allocator, &request, ptr);
    if (unlikely(status == VMMEM_OUT_OF_MEMORY))
        status = retry(allocator, &request, attempt, ptr);
    if (unlikely(status != VMMEM_OK))
        return status;
    if (unlikely(request.zero) && nbytes) {
        status = options.growable
                     ? zero_growth(allocator, *ptr, nbytes, stream)
                     : allocator->backend->zero(allocator->backend, *ptr, nbytes, stream);
        if (status != VMMEM_OK)
            allocator_free(allocator, *ptr);
    }
    return status;
}

vmmem_status allocator_alloc(vmmem_allocator *allocator, size_t nbytes, size_t alignment,
                             unsigned flags, void *stream, void **ptr) {
    return alloc(allocator, (struct options){0}, nbytes, alignment, flags, stream, ptr);
}

vmmem_status vmmem_alloc_growable(vmmem_allocator *allocator, size_t nbytes, size_t max_nbytes,
                                  size_t alignment, unsigned flags, void *stream, void **ptr) {
    TRY(check_growable(allocator, nbytes, max_nbytes));
    if (flags & VMMEM_TRANSIENT_STREAM)
        return fail(VMMEM_INVALID_ARGUMENT, "a growable block needs a stream that outlives it");
    struct options options = {.growable = true, .max_nbytes = max_nbytes};
    return alloc(allocator, options, nbytes, alignment, flags, stream, ptr);
}

vmmem_status vmmem_graph_memory_alloc(vmmem_graph_memory *memory, size_t nbytes, size_t alignment,
                                      unsigned flags, void *stream, void **ptr) {
    return alloc(graph_memory_pool(memory), (struct options){.graph_memory = memory}, nbytes,
                 alignment, flags, stream, ptr);
}

vmmem_status vmmem_graph_memory_alloc_at(vmmem_graph_memory *memory, void *ptr, size_t nbytes,
                                         unsigned flags, void *stream) {
    if (!ptr)
        return fail(VMMEM_INVALID_POINTER, "ptr is NULL");
    struct options options = {.graph_memory = memory, .address = (uintptr_t)ptr};
    return alloc(graph_memory_pool(memory), options, nbytes, 1, flags, stream, &ptr);
}

vmmem_status fail_not_a_block(const void *ptr) {
    return fail(VMMEM_INVALID_POINTER, "ptr %p is not the start of a live block of this allocator",
                ptr);
}

void allocator_free_late(void *allocator, void *ptr) {
    layer_call_or((void)0, allocator_top(allocator), distrust_handles, ptr);
    allocator_free(allocator, ptr);
}

/* The innermost layer disposes of an unreferenced allocator when its last block is freed. The
 * layers around it must still exist when that call returns to them. */
static NOINLINE vmmem_status free_with_hold(struct layer *top, void *ptr) {
    vmmem_allocator *allocator = top->allocator;
    if (allocator->tracks_streams &&
        postpone_if_in_host_function(allocator_free_late, allocator, ptr))
        return VMMEM_OK;
    if (top->ops->free_takes_hold)
        return top->ops->free(top, ptr);
    if (!allocator_try_hold(allocator))
        return VMMEM_INVALID_POINTER;
    vmmem_status status = layer_call(top, free, ptr);
    allocator_drop_hold(allocator);
    return status;
}

vmmem_status allocator_free(vmmem_allocator *allocator, void *ptr) {
    if (!ptr)
        return VMMEM_OK;
    struct layer *top = allocator_top(allocator);
    vmmem_status status =
        unlikely(top->inner) ? free_with_hold(top, ptr) : top->ops->free(top, ptr);
    return unlikely(status == VMMEM_INVALID_POINTER) ? fail_not_a_block(ptr) : status;
}

vmmem_status vmmem_alloc(vmmem_allocator *allocator, size_t nbytes, size_t alignment,
                         unsigned flags, void *stream, void **ptr) {
    if (likely(!(flags & ~VMMEM_DENSE) && !stream &&
               thread_cache_try_alloc(allocator, nbytes, alignment, ptr)))
        return VMMEM_OK;
    return allocator_alloc(allocator, nbytes, alignment, flags, stream, ptr);
}

vmmem_status vmmem_free(vmmem_allocator *allocator, void *ptr) {
    struct map_entry *entry = address_map_get(&process_map, (uintptr_t)ptr);
    bool own = entry && entry->owner == allocator;
    if (likely(own && thread_cache_try_free(entry, ptr)))
        return VMMEM_OK;
    return unlikely(own && entry->exempt) ? fail_not_a_block(ptr) : allocator_free(allocator, ptr);
}

void *resize_without_copying(vmmem_allocator *allocator, void *ptr, size_t nbytes) {
    if (nbytes > allocator->capacity || allocator->asleep)
        return NULL;
    allocator_lock(allocator);
    void *resized = layer_call_or(NULL, allocator_top(allocator), resize, ptr, nbytes);
    allocator_unlock(allocator);
    return resized;
}

vmmem_status vmmem_realloc(vmmem_allocator *allocator, void *ptr, size_t nbytes, void **resized) {
    size_t alignment = allocator->backend->min_alignment;
    struct found_block old;
    if (!allocator_is_host_only(allocator))
        return fail(VMMEM_INVALID_ARGUMENT, "only CPU memory with no streams can be reallocated");
    if (!ptr)
        return vmmem_alloc(allocator, nbytes, alignment, 0, NULL, resized);
    if (!allocator_find(allocator, ptr, &old) || old.base != ptr || old.exempt)
        return fail_not_a_block(ptr);

    void *block = resize_without_copying(allocator, ptr, nbytes);
    if (!block) {
        vmmem_status status = vmmem_alloc(allocator, nbytes, alignment, 0, NULL, &block);
        if (status == VMMEM_OK) {
            copy_sparsely((uintptr_t)block, (uintptr_t)ptr, min_size(old.nbytes, nbytes));
            vmmem_free(allocator, ptr);
        } else if (!(block = resize_without_copying(allocator, ptr, nbytes))) {
            /* Running out released idle memory, which might have been enough for the growth. */
            return status;
        }
    }
    *resized = block;
    return VMMEM_OK;
}
