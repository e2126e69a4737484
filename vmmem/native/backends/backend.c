#include "backends/backend.h"

#include <stdio.h>

#include "backends/cuda.h"
#include "support/error.h"

struct device_name device_name(vmmem_device device) {
    static const char *const names[] = {
        [VMMEM_CPU] = "cpu", [VMMEM_CUDA] = "cuda", [VMMEM_PINNED] = "pinned"};
    struct device_name name;
    if (device.type < VMMEM_CPU || device.type > VMMEM_PINNED)
        snprintf(name.text, sizeof name.text, "%d:%d", device.type, device.id);
    else if (device.type != VMMEM_CUDA && device.id == 0)
        snprintf(name.text, sizeof name.text, "%s", names[device.type]);
    else
        snprintf(name.text, sizeof name.text, "%s:%d", names[device.type], device.id);
    return name;
}

vmmem_status backend_for_device(vmmem_device device, struct backend **backend) {
    bool on_host = device.type == VMMEM_CPU || device.type == VMMEM_PINNED;
    if (device.id < 0 || (on_host && device.id != 0))
        return fail(VMMEM_DEVICE_ERROR, "there is no device %s", device_name(device).text);
    switch (device.type) {
    case VMMEM_CPU:
        *backend = &host_backend;
        return VMMEM_OK;
    case VMMEM_CUDA:
        return cuda_backend(device.id, backend);
    case VMMEM_PINNED:
        return pinned_backend(backend);
    default:
        return backend_registered(device, backend);
    }
}

vmmem_status backend_fail_no_streams(const struct backend *backend, const void *stream) {
    bool lacks_only_events = backend->properties.accepts_any_stream;
    return fail(VMMEM_INVALID_ARGUMENT, "stream is %p, but device %s has no streams%s", stream,
                device_name(backend->device).text,
                lacks_only_events ? " to track: its backend has no events" : "");
}

vmmem_status backend_fail_overlap(const void *raw) {
    return fail(VMMEM_DEVICE_ERROR,
                "the backend gave %p, which overlaps memory that it has not been given back", raw);
}

vmmem_status backend_take(struct backend *backend, size_t nbytes, size_t alignment, void *stream,
                          struct chunk *chunk, uintptr_t *start) {
    ASSERT(nbytes && is_power_of_two(alignment));
    size_t ignored = load_relaxed(&backend->ignored_alignment);
    for (size_t padding = ignored && alignment >= ignored ? alignment : 0;; padding = alignment) {
        *chunk = (struct chunk){.raw_bytes = nbytes + padding};
        TRY(backend->alloc(backend, chunk->raw_bytes, alignment, stream, &chunk->raw));
        *start = align_up((uintptr_t)chunk->raw, alignment);
        if (padding || *start == (uintptr_t)chunk->raw)
            return VMMEM_OK;
        backend_give_back(backend, chunk);
        store_relaxed(&backend->ignored_alignment, alignment);
    }
}
