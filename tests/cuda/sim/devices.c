/* Devices, their primary contexts, and peer access between them. */
#include <stdio.h>

#include "work.h"

enum { MAX_DEPTH = 32 };

struct CUctx_st contexts[MAX_DEVICES];

static _Thread_local CUcontext stack[MAX_DEPTH];
static _Thread_local int depth;

CUcontext current_context(void) { return depth ? stack[depth - 1] : NULL; }

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

static CUresult check_device(CUdevice device) {
    return device >= 0 && device < (int)settings.devices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetCount(int *count) {
    CALL(NEEDS_INIT);
    *count = (int)settings.devices;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    CALL(NEEDS_INIT);
    return check_device(*device = ordinal);
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    CALL(NEEDS_INIT);
    snprintf(name, (size_t)length, "Simulated device %d", device);
    return check_device(device);
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    CALL(NEEDS_INIT);
    *uuid = (CUuuid){"Simulated"};
    uuid->bytes[sizeof uuid->bytes - 1] = (char)hardware_number(device);
    return check_device(device);
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    CALL(NEEDS_INIT);
    *bytes = settings.memory;
    return check_device(device);
}

static int attribute_of(CUdevice device, CUdevice_attribute attribute) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
        return !has_bit(settings.no_vmm, device);
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
        return !has_bit(settings.no_vmm | settings.no_rdma, device);
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
        return can_export(device);
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
        return has_bit(settings.integrated, device);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return 9;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
    case CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED:
        return 1;
    default:
        return 0;
    }
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    CALL(NEEDS_INIT);
    TRY(check_device(device));
    *value = attribute_of(device, attribute);
    return CUDA_SUCCESS;
}

/* ---- Contexts: only the primary ones ---- */

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    CALL(NEEDS_INIT);
    TRY(check_device(device));
    *context = &contexts[device];
    contexts[device].retains++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    CALL(NEEDS_INIT);
    TRY(check_device(device));
    if (!contexts[device].retains)
        return violation(CUDA_ERROR_INVALID_CONTEXT, "the context was not retained");
    contexts[device].retains--;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    CALL(NEEDS_INIT);
    TRY(check_device(device));
    *flags = 0;
    *active = contexts[device].retains > 0;
    return CUDA_SUCCESS;
}

static CUresult check_context(CUcontext context) {
    bool alive = context >= contexts && context < contexts + MAX_DEVICES && context->retains;
    REQUIRE_OR(CUDA_ERROR_INVALID_CONTEXT, alive, "context %p is dead", (void *)context);
    return CUDA_SUCCESS;
}

static CUresult push(CUcontext context) {
    TRY(check_context(context));
    REQUIRE_OR(CUDA_ERROR_INVALID_CONTEXT, depth < MAX_DEPTH, "pushes are leaking");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    CALL(NEEDS_INIT);
    return push(context);
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    CALL(NEEDS_CONTEXT);
    depth--;
    if (context)
        *context = stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    CALL(NEEDS_INIT);
    depth -= depth > 0;
    return context ? push(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    CALL(NEEDS_INIT);
    *context = current_context();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext context) {
    CALL(NEEDS_INIT);
    context = context ? context : current_context();
    if (!context)
        return CUDA_ERROR_INVALID_CONTEXT; /* a common way to ask whether there is one */
    *device = context->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) { return cuCtxGetDevice_v2(device, NULL); }

CUresult cuCtxSynchronize_v2(CUcontext context) {
    CALL(context ? NEEDS_INIT : NEEDS_CONTEXT);
    context = context ? context : current_context();
    TRY(check_context_outside_capture(context));
    finish_context(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) { return cuCtxSynchronize_v2(NULL); }

/* ---- Peers ---- */

bool can_be_peers(int device, int other) {
    return device != other && !has_bit(settings.no_peer, device) &&
           !has_bit(settings.no_peer, other);
}

CUresult cuDeviceCanAccessPeer(int *can_access, CUdevice device, CUdevice peer) {
    CALL(NEEDS_INIT);
    TRY(check_device(device));
    TRY(check_device(peer));
    *can_access = can_be_peers(device, peer);
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    CALL(NEEDS_CONTEXT | MAY_SYNCHRONIZE);
    CUcontext context = current_context();
    TRY(check_context(peer));
    REQUIRE(flags == 0, "flags must be 0");
    REQUIRE_OR(CUDA_ERROR_INVALID_CONTEXT, peer != context, "a context is not its own peer");
    if (!can_be_peers(context->device, peer->device))
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    if (has_bit(context->enabled_peers, peer->device))
        return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
    context->enabled_peers |= 1u << peer->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxDisablePeerAccess(CUcontext peer) {
    CALL(NEEDS_CONTEXT | MAY_SYNCHRONIZE);
    TRY(check_context(peer));
    if (!has_bit(current_context()->enabled_peers, peer->device))
        return CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
    current_context()->enabled_peers &= ~(1u << peer->device);
    return CUDA_SUCCESS;
}
