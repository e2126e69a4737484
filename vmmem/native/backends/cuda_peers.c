/* Which other devices may use a device's mapped memory.
 *
 * PyTorch and CuPy call cuCtxEnablePeerAccess, and then let kernels read another device's arrays.
 * That call has no effect on mapped memory, where each mapping names the devices that may use it.
 * Naming every device would involve those that the program never uses. So a device becomes a peer,
 * of the mappings so far and of all later ones, once its primary context is seen to be active. */
#include "backends/cuda.h"
#include "support/error.h"

static device_set only(int id) { return (device_set)1 << id; }

/* A device's handle is its id in every driver so far, but the documentation does not say so. */
static int handles[MAX_DEVICES];

vmmem_status cuda_find_possible_peers(struct cuda_device *device, int device_count) {
    static int handles_known; /* Devices are opened one at a time. */
    for (; handles_known < device_count; handles_known++)
        TRY(CU(cuDeviceGet, &handles[handles_known], handles_known));
    for (int id = 0; id < device_count; id++) {
        int reaches = 0, has_virtual_memory = 0;
        if (handles[id] != device->handle)
            TRY(CU(cuDeviceCanAccessPeer, &reaches, handles[id], device->handle));
        if (reaches)
            TRY(CU(cuDeviceGetAttribute, &has_virtual_memory, CU_ATTRIBUTE_VIRTUAL_MEMORY,
                   handles[id]));
        device->possible_peers |= has_virtual_memory ? only(id) : 0;
    }
    return VMMEM_OK;
}

static cu_result set_access(uintptr_t address, size_t size, device_set users) {
    struct cu_access grants[MAX_DEVICES];
    size_t count = 0;
    for (; users; users &= users - 1)
        grants[count++] = (struct cu_access){{CU_LOCATION_DEVICE, handles[__builtin_ctzll(users)]},
                                             CU_ACCESS_READ_WRITE};
    return driver.cuMemSetAccess(address, size, grants, count);
}

/* The hardware limits how many peers a device has at once, whatever the driver said of each. */
static bool is_refusal_of_a_peer(cu_result result) {
    return result == CU_TOO_MANY_PEERS || result == CU_PEER_ACCESS_UNSUPPORTED ||
           result == CU_INVALID_DEVICE || result == CU_NOT_SUPPORTED;
}

vmmem_status cuda_allow_access(struct cuda_device *device, uintptr_t address, size_t size) {
    device_set owner = only(device->backend.device.id);
    cu_result result = set_access(address, size, owner | device->peers);
    if (!device->peers || !is_refusal_of_a_peer(result))
        return cuda_status(result, "cuMemSetAccess");
    TRY(cuda_status(set_access(address, size, owner), "cuMemSetAccess"));
    for (device_set untried = device->peers; untried; untried &= untried - 1) {
        device_set peer = only(__builtin_ctzll(untried));
        if (is_refusal_of_a_peer(result = set_access(address, size, peer))) {
            device->peers &= ~peer;
            device->possible_peers &= ~peer;
        } else {
            TRY(cuda_status(result, "cuMemSetAccess"));
        }
    }
    return VMMEM_OK;
}

/* With the device's context and its mappings_lock. */
static vmmem_status admit(struct cuda_device *device, int peer_id) {
    device_set peer = only(peer_id);
    if (!(device->possible_peers & ~device->peers & peer))
        return VMMEM_OK;
    list_for_each(mapping, &device->mappings, struct cuda_mapping, link) {
        cu_result result = set_access(mapping->address, mapping->size, peer);
        if (is_refusal_of_a_peer(result))
            device->possible_peers &= ~peer;
        TRY(cuda_status(result, "cuMemSetAccess"));
    }
    device->peers |= peer;
    return VMMEM_OK;
}

/* A failure is no reason to refuse the owner its memory, and the next call tries again. */
void cuda_admit_active_peers(struct cuda_device *device) {
    for (device_set rest = device->possible_peers & ~device->peers; rest; rest &= rest - 1) {
        int id = __builtin_ctzll(rest), active;
        unsigned flags;
        if (driver.cuDevicePrimaryCtxGetState(handles[id], &flags, &active) == CU_OK && active)
            admit(device, id);
    }
}

static vmmem_status enter_and_admit(int device_id, int peer_id) {
    struct cuda_scope scope;
    TRY(cuda_enter(device_id, &scope));
    pthread_mutex_lock(&scope.device->mappings_lock);
    vmmem_status status = admit(scope.device, peer_id);
    pthread_mutex_unlock(&scope.device->mappings_lock);
    return cuda_leave(&scope, status);
}

void cuda_admit_new_device(int id) {
    for (int other = 0; other < MAX_DEVICES; other++)
        if (cuda_device_if_open(other) && enter_and_admit(other, id) != VMMEM_OK)
            enter_and_admit(other, id);
}

vmmem_status vmmem_cuda_enable_peer_access(int device_id, int peer_id) {
    struct cuda_device *peer;
    TRY(cuda_device_open(peer_id, &peer));
    return enter_and_admit(device_id, peer_id);
}
