/* The calls for growable blocks. */
#include "backends/cuda_abi.h"
#include "backends/host_functions.h"
#include "manager/alloc.h"
#include "manager/retry.h"
#include "support/error.h"
#include "support/zero_bytes.h"

vmmem_status check_growable(vmmem_allocator *allocator, size_t nbytes, size_t max_nbytes) {
    TRY(require_paging(allocator, "grow a block in place"));
    if (max_nbytes < nbytes)
        return fail(VMMEM_INVALID_ARGUMENT, "max_nbytes %zu is less than nbytes %zu", max_nbytes,
                    nbytes);
    if (max_nbytes > LARGEST_REQUEST)
        return fail(VMMEM_INVALID_ARGUMENT, "max_nbytes must be at most %zu, got %zu",
                    LARGEST_REQUEST, max_nbytes);
    return VMMEM_OK;
}

vmmem_status fail_not_growable(void) {
    return fail(VMMEM_INVALID_ARGUMENT,
                "cannot resize memory that was not allocated from a pool with a max_nbytes");
}

vmmem_status zero_growth(vmmem_allocator *allocator, void *start, size_t nbytes, void *stream) {
    if (!allocator->backend->properties.has_system_pages)
        return allocator->backend->zero(allocator->backend, start, nbytes, stream);
    clear_sparsely((uintptr_t)start, nbytes);
    return VMMEM_OK;
}

static vmmem_status attempt_resize(vmmem_allocator *allocator, struct request *request,
                                   void **ptr) {
    allocator_lock(allocator);
    vmmem_status status = layer_call(allocator_top(allocator), set_size, request, *ptr);
    allocator_unlock(allocator);
    return status;
}

static vmmem_status set_size(vmmem_allocator *allocator, struct found_block block, size_t nbytes) {
    struct request request = {
        .nbytes = nbytes,
        .former_nbytes = block.nbytes,
        .resizes = true,
        .alignment = allocator->backend->min_alignment,
        .effort = EFFORT_NORMAL,
        .zero = block.zeroes_growth,
    };
    if (unlikely(nbytes > allocator->capacity))
        return fail_beyond_capacity(allocator, &request);
    vmmem_status status = attempt_resize(allocator, &request, &block.base);
    return unlikely(status == VMMEM_OUT_OF_MEMORY)
               ? retry(allocator, &request, attempt_resize, &block.base)
               : status;
}

/* Stores the block's stream, or NULL for the legacy one, as vmmem_alloc takes it. */
static vmmem_status find_stream_to_zero_on(vmmem_allocator *allocator, void *ptr, void **stream) {
    bool capturing;
    *stream = NULL;
    if (!allocator->tracks_streams)
        return VMMEM_OK;
    TRY(vmmem_get_stream(allocator, ptr, stream));
    TRY(vmmem_cuda_stream_is_capturing(allocator->device.id, *stream, &capturing));
    if (capturing)
        return fail(VMMEM_DEVICE_ERROR, "cannot grow a zeroed block during a stream capture: the "
                                        "graph would clear those bytes each time that it ran");
    *stream = *stream == CU_LEGACY_STREAM ? NULL : *stream;
    return VMMEM_OK;
}

static vmmem_status grow_zeroed(vmmem_allocator *allocator, struct found_block block,
                                size_t nbytes) {
    void *stream;
    TRY(find_stream_to_zero_on(allocator, block.base, &stream));
    TRY(set_size(allocator, block, nbytes));
    vmmem_status status =
        zero_growth(allocator, (char *)block.base + block.nbytes, nbytes - block.nbytes, stream);
    if (status != VMMEM_OK)
        attempt_resize(allocator, &(struct request){.nbytes = block.nbytes, .resizes = true},
                       &block.base);
    return status;
}

vmmem_status vmmem_resize(vmmem_allocator *allocator, void *ptr, size_t nbytes) {
    struct found_block block;
    if (unlikely(allocator->tracks_streams))
        run_postponed_calls();
    if (!allocator_find(allocator, ptr, &block) || block.base != ptr)
        return fail_not_a_block(ptr);
    if (!block.growable)
        return fail_not_growable();
    if (nbytes > block.max_nbytes)
        return fail(VMMEM_INVALID_ARGUMENT, "nbytes %zu is more than max_nbytes, which is %zu",
                    nbytes, block.max_nbytes);
    if (nbytes == block.nbytes)
        return VMMEM_OK;
    if (nbytes > block.nbytes && unlikely(allocator->asleep))
        return fail_asleep(allocator);
    return block.zeroes_growth && nbytes > block.nbytes ? grow_zeroed(allocator, block, nbytes)
                                                        : set_size(allocator, block, nbytes);
}
