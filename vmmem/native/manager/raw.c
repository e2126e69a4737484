/* The flat calls, which take no allocator: they use the default, or look up a block's owner. */
#include "manager/alloc.h"
#include "manager/devices.h"
#include "manager/registry.h"
#include "pool/thread_cache.h"
#include "support/error.h"

static NOINLINE void *alloc_from_default(int device_type, int device_id, size_t nbytes,
                                         size_t alignment, void *stream) {
    vmmem_device device = {device_type, device_id};
    vmmem_allocator *allocator = manager_builtin_default(device), *referenced = NULL;
    if (unlikely(!allocator)) {
        if (vmmem_manager_get_or_create(device, VMMEM_DEFAULT, &referenced) != VMMEM_OK)
            return NULL;
        allocator = referenced;
    }
    void *ptr;
    vmmem_status status = allocator_alloc(allocator, nbytes, alignment, 0, stream, &ptr);
    if (unlikely(referenced))
        vmmem_allocator_unref(referenced);
    return status == VMMEM_OK ? ptr : NULL;
}

void *vmmem_raw_alloc(int device_type, int device_id, size_t nbytes, size_t alignment,
                      void *stream) {
    void *ptr;
    /* The thread cache only compares the pointer, so it does no harm if that is already stale. */
    if (likely(device_type == VMMEM_CPU && device_id == 0 && !stream &&
               thread_cache_try_alloc(load_relaxed(&cpu_entry.allocators[VMMEM_DEFAULT]), nbytes,
                                      alignment, &ptr)))
        return ptr;
    return alloc_from_default(device_type, device_id, nbytes, alignment, stream);
}

vmmem_allocator *vmmem_owner_of(const void *ptr) {
    const struct map_entry *entry = address_map_get(&process_map, (uintptr_t)ptr);
    return entry && !entry->exempt ? entry->owner : registry_find_owner(ptr, true);
}

static NOINLINE void free_to_owner(void *ptr) {
    if (!ptr)
        return;
    vmmem_allocator *owner = vmmem_owner_of(ptr);
    if (owner)
        allocator_free(owner, ptr);
    else
        fail(VMMEM_INVALID_POINTER, "ptr %p is not the start of a live block", ptr);
}

void vmmem_raw_free(void *ptr) {
    struct map_entry *entry = address_map_get(&process_map, (uintptr_t)ptr);
    if (unlikely(!entry || !thread_cache_try_free(entry, ptr)))
        free_to_owner(ptr);
}

int vmmem_raw_record_stream(void *ptr, void *stream) {
    vmmem_allocator *owner = registry_find_owner(ptr, false);
    if (!owner)
        return fail(VMMEM_INVALID_POINTER, "ptr %p is not in a live block", ptr);
    bool no_streams_involved = !stream && allocator_is_host_only(owner);
    return no_streams_involved ? VMMEM_OK : vmmem_record_stream(owner, ptr, stream);
}

size_t vmmem_raw_release(int device_type, int device_id) {
    vmmem_allocator *allocator = manager_ref_default((vmmem_device){device_type, device_id});
    size_t released = 0;
    if (allocator)
        allocator_release(allocator, NULL, 0, &released);
    vmmem_allocator_unref(allocator);
    return released;
}
