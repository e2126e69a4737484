/* With --cuda, the manager's pool of each device is watched as the CPU's is. The library says when
 * it has made one, so nothing here opens a device or calls CUDA. */
#include "run/run.h"

static size_t limit; /* 0 if there is none */

static void watch_if_device_pool(vmmem_allocator *allocator) {
    vmmem_device device = vmmem_allocator_get_device(allocator);
    if (device.type != VMMEM_CUDA || vmmem_allocator_get_type(allocator) != VMMEM_POOLED)
        return;
    if (limit)
        say_if_failed(vmmem_allocator_set_limit(allocator, limit), "--limit");
    struct device_pool *added = calloc(1, sizeof *added);
    if (!added) {
        say("pid %d: cuda:%d is not reported: there is no memory for that", run.pid, device.id);
        return;
    }
    added->pool = allocator;
    added->id = device.id;
    start_trace(&added->trace, allocator, device.id);

    _Atomic(struct device_pool *) *link = &run.devices;
    for (struct device_pool *last = NULL; !atomic_compare_exchange_strong(link, &last, added);
         last = NULL)
        link = &last->next;
}

void watch_devices(size_t limit_of_each) {
    limit = limit_of_each;
    say_if_failed(vmmem_manager_on_create(watch_if_device_pool), "--cuda");
}
