/* The calls that put a pool to sleep, and wake it. */
#include "backends/host_functions.h"
#include "manager/alloc.h"
#include "manager/registry.h"
#include "manager/retry.h"
#include "support/error.h"

static vmmem_status attempt_sleep(vmmem_allocator *pool, bool keep) {
    allocator_lock(pool);
    vmmem_status status = layer_call(allocator_top(pool), sleep, keep);
    allocator_unlock(pool);
    return status;
}

vmmem_status vmmem_allocator_sleep(vmmem_allocator *pool, bool keep) {
    TRY(require_paging(pool, "sleep"));
    if (keep && !pool->backend->paging->copy)
        return fail(VMMEM_INVALID_ARGUMENT,
                    "a pool on %s has nowhere to keep its contents; it sleeps only with keep=False",
                    device_name(pool->device).text);
    if (pool->tracks_streams)
        run_postponed_calls();
    vmmem_status status = attempt_sleep(pool, keep);
    if (status != VMMEM_OUT_OF_MEMORY)
        return status;
    registry_release(&host_backend.device);
    registry_release(&(vmmem_device){VMMEM_PINNED, 0});
    return attempt_sleep(pool, keep);
}

static vmmem_status attempt_wake(vmmem_allocator *pool, struct request *request, void **unused) {
    (void)unused;
    allocator_lock(pool);
    vmmem_status status = layer_call(allocator_top(pool), wake, request);
    allocator_unlock(pool);
    return status;
}

vmmem_status vmmem_allocator_wake(vmmem_allocator *pool) {
    if (!pool->asleep)
        return VMMEM_OK;
    /* What was freed during the sleep needs no memory again. */
    size_t released;
    TRY(allocator_release(pool, NULL, 0, &released));
    struct request request = {.wakes = true, .alignment = pool->backend->page_size};
    vmmem_status status = attempt_wake(pool, &request, NULL);
    return status == VMMEM_OUT_OF_MEMORY ? retry(pool, &request, attempt_wake, NULL) : status;
}

bool vmmem_allocator_is_asleep(const vmmem_allocator *allocator) { return allocator->asleep; }

vmmem_status vmmem_check_awake(vmmem_device device, const void *ptr) {
    if (!registry_owner_sleeps(device, ptr))
        return VMMEM_OK;
    return fail(VMMEM_DEVICE_ERROR, "cannot use the memory at %p, because its pool on %s is asleep",
                ptr, device_name(device).text);
}
