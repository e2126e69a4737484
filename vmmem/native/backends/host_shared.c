/* Shared memory on the CPU: one file with no name. */
#include <errno.h>
#include <string.h>

#include "backends/shared.h"
#include "support/error.h"
#include "support/os.h"
#include "support/os_shared.h"

vmmem_status fail_to_share(int error) {
    switch (error) {
    case ENOMEM:
        return fail(VMMEM_OUT_OF_MEMORY, "the system has too little memory to spare");
    case EMFILE:
        return fail(VMMEM_DEVICE_ERROR,
                    "shared memory needs a file descriptor, and the process has too many open "
                    "files; raise `ulimit -n`, or carve more arrays from each storage");
    case EBADF:
    case EINVAL:
        return fail(VMMEM_INVALID_ARGUMENT, "the descriptor is not of shared memory of that size");
    default:
        return fail(VMMEM_DEVICE_ERROR, "the system refused shared memory: %s", strerror(error));
    }
}

static vmmem_status host_open(const vmmem_shared *shared, struct shared_mapping *mapping) {
    *mapping = (struct shared_mapping){.device = {VMMEM_CPU, 0},
                                       .size = shared_size(shared->nbytes, os_page_size())};
    int error = os_map_memory_file(shared->descriptor, mapping->size, &mapping->data);
    return error ? fail_to_share(error) : VMMEM_OK;
}

static vmmem_status host_create(vmmem_shared *shared, struct shared_mapping *mapping) {
    ASSERT(mapping->device.type == VMMEM_CPU);
    if (mapping->device.id != 0)
        return fail(VMMEM_INVALID_ARGUMENT, "the id of host memory is always 0");
    int error =
        os_create_memory_file(shared_size(shared->nbytes, os_page_size()), &shared->descriptor);
    if (error)
        return fail_to_share(error);
    vmmem_status status = host_open(shared, mapping);
    if (status != VMMEM_OK)
        os_close_descriptor(shared->descriptor);
    return status;
}

static void host_unmap(const struct shared_mapping *mapping) {
    os_free_addresses((uintptr_t)mapping->data, mapping->size);
}

const struct sharing_ops host_sharing = {host_create, host_open, host_unmap};
