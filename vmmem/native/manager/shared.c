/* Blocks of memory that several processes share. */
#include "backends/shared.h"

#include <stdio.h>

#include "backends/host_functions.h"
#include "manager/registry.h"
#include "support/error.h"
#include "support/os_shared.h"

/* No device has this much, and rounding it up to whole pages cannot overflow. */
#define LARGEST_SHARED ((size_t)1 << 62)

struct shared_block {
    const struct sharing_ops *ops;
    struct shared_mapping mapping;
    int descriptor;
};

static vmmem_status choose_ops(int device_type, const struct sharing_ops **ops) {
    *ops = device_type == VMMEM_CUDA ? &cuda_sharing : &host_sharing;
    if (device_type != VMMEM_CPU && device_type != VMMEM_CUDA)
        return fail(VMMEM_INVALID_ARGUMENT,
                    "only the memory of the CPU or of a CUDA device can be shared");
    /* Shared blocks may be all that a program has, so no allocator's call would end the dropped. */
    if (device_type == VMMEM_CUDA)
        run_postponed_calls();
    return VMMEM_OK;
}

static vmmem_status fail_out_of_memory(vmmem_device device, size_t nbytes) {
    char cause[128];
    snprintf(cause, sizeof cause, "%s", vmmem_last_error());
    return fail(VMMEM_OUT_OF_MEMORY, "out of memory on %s: requested %zu bytes to share (%s)",
                device_name(device).text, nbytes, cause);
}

static void end_shared_block(void *context, void *data) {
    struct shared_block *state = context;
    ASSERT(data == state->mapping.data);
    state->ops->unmap(&state->mapping);
    os_close_descriptor(state->descriptor);
    free(state);
}

/* Takes over the mapping, even if it fails. It points `shared` to the block's own descriptor. */
static vmmem_status make_block(struct shared_block fields, vmmem_shared *shared,
                               vmmem_block **block) {
    int error = os_copy_descriptor(shared->descriptor, &fields.descriptor);
    struct shared_block *state = error ? NULL : malloc(sizeof *state);
    if (!state) {
        fields.ops->unmap(&fields.mapping);
        if (!error)
            os_close_descriptor(fields.descriptor);
        return error ? fail_to_share(error) : fail_bookkeeping();
    }
    *state = fields;
    vmmem_status status = vmmem_block_wrap(fields.mapping.device, fields.mapping.data,
                                           shared->nbytes, end_shared_block, state, block);
    if (status == VMMEM_OK)
        shared->descriptor = fields.descriptor;
    else
        end_shared_block(state, fields.mapping.data);
    return status;
}

static vmmem_status create_mapping(vmmem_shared *shared, struct shared_block *fields) {
    vmmem_device device = fields->mapping.device;
    if (shared->nbytes > LARGEST_SHARED)
        return fail(VMMEM_OUT_OF_MEMORY, "more than the device has");
    vmmem_status status = fields->ops->create(shared, &fields->mapping);
    if (status == VMMEM_OUT_OF_MEMORY && registry_release(&device))
        status = fields->ops->create(shared, &fields->mapping);
    return status;
}

vmmem_status vmmem_shared_create(vmmem_device device, size_t nbytes, vmmem_shared *shared,
                                 vmmem_block **block) {
    vmmem_shared made = {.nbytes = nbytes, .device_type = device.type};
    struct shared_block fields = {.mapping.device = device};
    TRY(choose_ops(device.type, &fields.ops));
    vmmem_status status = create_mapping(&made, &fields);
    if (status != VMMEM_OK)
        return status == VMMEM_OUT_OF_MEMORY ? fail_out_of_memory(device, nbytes) : status;
    int first_descriptor = made.descriptor;
    status = make_block(fields, &made, block);
    os_close_descriptor(first_descriptor);
    if (status == VMMEM_OK)
        *shared = made;
    return status;
}

vmmem_status vmmem_shared_open(vmmem_shared *shared, vmmem_block **block) {
    struct shared_block fields = {0};
    TRY(choose_ops(shared->device_type, &fields.ops));
    if (shared->descriptor < 0 || shared->nbytes > LARGEST_SHARED)
        return fail(VMMEM_INVALID_ARGUMENT, "descriptor %d or nbytes %zu is out of range",
                    shared->descriptor, shared->nbytes);
    TRY(fields.ops->open(shared, &fields.mapping));
    return make_block(fields, shared, block);
}
