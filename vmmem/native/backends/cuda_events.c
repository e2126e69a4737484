/* Events. A few are kept for reuse. */
#include "backends/cuda.h"
#include "support/error.h"

enum { SPARE_EVENTS_KEPT = 64 };

void cuda_recycle_event(struct cuda_event *event) {
    struct cuda_device *device = event->device;
    if (cuda_ready() != VMMEM_OK) {
        free(event); /* in a forked child */
        return;
    }
    pthread_mutex_lock(&device->events_lock);
    bool keep = device->spare_count < SPARE_EVENTS_KEPT;
    if (keep) {
        event->next = device->spare_events;
        device->spare_events = event;
        device->spare_count++;
    }
    pthread_mutex_unlock(&device->events_lock);
    if (keep)
        return;
    struct cuda_scope scope;
    if (cuda_enter_to_undo(device->backend.device.id, &scope)) {
        (void)CU_UNDO(cuEventDestroy, event->handle);
        cuda_leave(&scope, VMMEM_OK);
    }
    free(event);
}

static vmmem_status take_event(struct cuda_device *device, struct cuda_event **event) {
    pthread_mutex_lock(&device->events_lock);
    if ((*event = device->spare_events)) {
        device->spare_events = (*event)->next;
        device->spare_count--;
    }
    pthread_mutex_unlock(&device->events_lock);
    if (*event)
        return VMMEM_OK;
    if (!(*event = malloc(sizeof **event)))
        return fail_bookkeeping();
    (*event)->device = device;
    vmmem_status status = CU(cuEventCreate, &(*event)->handle, CU_NO_TIMING);
    if (status != VMMEM_OK)
        free(*event);
    return status;
}

vmmem_status cuda_record_event(struct cuda_device *device, void *stream,
                               struct cuda_event **event) {
    TRY(take_event(device, event));
    vmmem_status status = CU(cuEventRecord, (*event)->handle, cuda_explicit_handle(stream));
    if (status != VMMEM_OK)
        cuda_recycle_event(*event);
    return status;
}

vmmem_status cuda_poll_event(struct cuda_event *event, bool wait, bool *done) {
    struct cuda_scope scope;
    TRY(cuda_enter(event->device->backend.device.id, &scope));
    cu_result result = (wait ? driver.cuEventSynchronize : driver.cuEventQuery)(event->handle);
    *done = cuda_undone(result);
    if (*done || result == CU_NOT_READY)
        return cuda_leave(&scope, VMMEM_OK);
    return cuda_leave(&scope, cuda_failure(result, wait ? "cuEventSynchronize" : "cuEventQuery"));
}
