/* Allocating and freeing: checks the arguments, enters the stack, and retries when memory is out.
 */
#include "manager/alloc.h"

#include <inttypes.h>
#include <stdio.h>

#include "backends/host_functions.h"
#include "manager/registry.h"
#include "pool/thread_cache.h"
#include "streams/stream_layer.h"
#include "support/error.h"
#include "support/zero_bytes.h"

static size_t exempt_bytes(vmmem_allocator *allocator) {
    allocator_lock(allocator);
    size_t nbytes = allocator->exempt_bytes;
    allocator_unlock(allocator);
    return nbytes;
}

static NOINLINE vmmem_status fail_out_of_memory(vmmem_allocator *allocator,
                                                const struct request *request, const char *cause) {
    allocator->refusals++;
    vmmem_stats stats;
    vmmem_allocator_stats(allocator, &stats);
    size_t limit = vmmem_allocator_get_limit(allocator);
    char limit_text[32] = "none";
    if (vmmem_allocator_has_auto_limit(allocator))
        snprintf(limit_text, sizeof limit_text, "auto");
    else if (limit != VMMEM_UNLIMITED)
        snprintf(limit_text, sizeof limit_text, "%zu bytes", limit);
    char pending_text[48] = "";
    if (stats.pending_bytes)
        snprintf(pending_text, sizeof pending_text, ", pending %" PRIu64 " bytes",
                 stats.pending_bytes);
    char summary[VMMEM_SUMMARY_BYTES];
    vmmem_allocator_summary(allocator, summary, sizeof summary);
    return fail(VMMEM_OUT_OF_MEMORY,
                "out of memory on %s: requested %zu bytes at alignment %zu; live %" PRIu64
                " bytes, reserved %" PRIu64 " bytes, limit %s%s (%s)\n%s",
                device_name(allocator->device).text, request->nbytes, request->alignment,
                stats.live_bytes, stats.reserved_bytes, limit_text, pending_text, cause, summary);
}

static vmmem_status attempt(vmmem_allocator *allocator, struct request *request, void **ptr) {
    request->over_limit = request->no_headroom = request->last_effort_may_help = false;
    vmmem_status status = layer_call(allocator_top(allocator), alloc, request, ptr);
    ASSERT(status != VMMEM_OK || is_aligned((uintptr_t)*ptr, request->alignment));
    return status;
}

static const char *cause_of_refusal(vmmem_allocator *allocator, const struct request *request) {
    if (request->no_headroom)
        return "the container or the machine would be nearly full";
    if (!request->over_limit)
        return "the system refused more";
    return allocator->type == VMMEM_POOLED && !exempt_bytes(allocator)
               ? "the pages that it needs would exceed the limit"
               : "it would exceed the limit";
}

/* Releasing idle memory makes the next requests slow, so it comes after everything else. */
static NOINLINE vmmem_status retry(vmmem_allocator *allocator, struct request *request,
                                   void **ptr) {
    if (request->nbytes > vmmem_allocator_get_limit(allocator))
        return fail_out_of_memory(allocator, request, "the request alone exceeds the limit");
    request->effort = EFFORT_LAST;
    vmmem_status status;
    if (request->last_effort_may_help &&
        (status = attempt(allocator, request, ptr)) != VMMEM_OUT_OF_MEMORY)
        return status;
    size_t released;
    TRY(allocator_release(allocator, NULL, 0, &released));
    if (!request->over_limit)
        registry_release(&allocator->device);
    status = attempt(allocator, request, ptr);
    if (status != VMMEM_OUT_OF_MEMORY)
        return status;
    /* The failed attempt may have taken part of what it needed, which is now idle. */
    TRY(allocator_release(allocator, NULL, 0, &released));
    return fail_out_of_memory(allocator, request, cause_of_refusal(allocator, request));
}

vmmem_status check_flags(unsigned flags, unsigned known) {
    if (unlikely(flags & ~known))
        return fail(VMMEM_INVALID_ARGUMENT, "flags has unknown bits: %#x", flags);
    if (unlikely((flags & STREAM_FLAGS) == STREAM_FLAGS))
        return fail(VMMEM_INVALID_ARGUMENT, "flags has two stream flags: %#x", flags);
    return VMMEM_OK;
}

/* `address` is 0 unless the block must be there. */
static ALWAYS_INLINE vmmem_status alloc(vmmem_allocator *allocator, vmmem_graph_memory *memory,
                                        uintptr_t address, size_t nbytes, size_t alignment,
                                        unsigned flags, void *stream, void **ptr) {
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
        .graph_memory = memory,
        .address = address,
        .effort = EFFORT_NORMAL,
        .zero = flags & VMMEM_ZERO,
        .dense = flags & VMMEM_DENSE,
    };
    if (unlikely(nbytes > allocator->capacity || alignment > LARGEST_REQUEST))
        return fail_out_of_memory(allocator, &request, "more than the device has");
    vmmem_status status = attempt(allocator, &request, ptr);
    if (unlikely(status == VMMEM_OUT_OF_MEMORY))
        status = retry(allocator, &request, ptr);
    if (unlikely(status != VMMEM_OK))
        return status;
    if (unlikely(request.zero) && nbytes) {
        status = allocator->backend->zero(allocator->backend, *ptr, nbytes, stream);
        if (status != VMMEM_OK)
            allocator_free(allocator, *ptr);
    }
    return status;
}

vmmem_status allocator_alloc(vmmem_allocator *allocator, size_t nbytes, size_t alignment,
                             unsigned flags, void *stream, void **ptr) {
    return alloc(allocator, NULL, 0, nbytes, alignment, flags, stream, ptr);
}

vmmem_status vmmem_graph_memory_alloc(vmmem_graph_memory *memory, size_t nbytes, size_t alignment,
                                      unsigned flags, void *stream, void **ptr) {
    return alloc(graph_memory_pool(memory), memory, 0, nbytes, alignment, flags, stream, ptr);
}

vmmem_status vmmem_graph_memory_alloc_at(vmmem_graph_memory *memory, void *ptr, size_t nbytes,
                                         unsigned flags, void *stream) {
    if (!ptr)
        return fail(VMMEM_INVALID_POINTER, "ptr is NULL");
    return alloc(graph_memory_pool(memory), memory, (uintptr_t)ptr, nbytes, 1, flags, stream, &ptr);
}

static vmmem_status fail_not_a_block(const void *ptr) {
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
    if (nbytes > allocator->capacity)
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
