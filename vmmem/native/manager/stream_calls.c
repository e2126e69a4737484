/* The calls about a live block's streams. Each goes to whichever layer knows of streams. */
#include "manager/alloc.h"
#include "support/error.h"

vmmem_status vmmem_record_stream_with_flags(vmmem_allocator *allocator, const void *ptr,
                                            int device_id, void *stream, unsigned flags) {
    TRY(check_flags(flags, STREAM_FLAGS));
    return layer_call_or(backend_fail_no_streams(allocator->backend, stream),
                         allocator_top(allocator), record_stream, ptr, device_id, stream, flags);
}

vmmem_status vmmem_record_peer_stream(vmmem_allocator *allocator, const void *ptr, int device_id,
                                      void *stream) {
    return vmmem_record_stream_with_flags(allocator, ptr, device_id, stream, 0);
}

vmmem_status vmmem_record_stream(vmmem_allocator *allocator, const void *ptr, void *stream) {
    return vmmem_record_peer_stream(allocator, ptr, backend_stream_device(allocator->backend),
                                    stream);
}

vmmem_status vmmem_erase_stream(vmmem_allocator *allocator, const void *ptr, void *stream) {
    return layer_call_or(backend_fail_no_streams(allocator->backend, stream),
                         allocator_top(allocator), erase_stream, ptr, stream);
}

vmmem_status vmmem_in_same_stream(vmmem_allocator *allocator, const void *ptr, void *stream,
                                  bool *same) {
    return layer_call_or(backend_fail_no_streams(allocator->backend, stream),
                         allocator_top(allocator), in_same_stream, ptr, stream, same);
}

vmmem_status vmmem_get_stream(vmmem_allocator *allocator, const void *ptr, void **stream) {
    struct layer *layer = layer_with(allocator_top(allocator), get_stream);
    *stream = NULL;
    if (layer)
        return layer->ops->get_stream(layer, ptr, stream);
    return vmmem_allocator_owns(allocator, ptr) ? VMMEM_OK : fail_not_in_a_block(ptr);
}
