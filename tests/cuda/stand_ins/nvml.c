/* The part of NVML that PyTorch's allocator looks up. The devices are in no NVLink fabric. */
#include <cuda.h>

#include "stand_in.h"

enum { SUCCESS = 0, NOT_SUPPORTED = 3 };

int nvmlInit_v2(void) { return SUCCESS; }

int nvmlSystemGetCudaDriverVersion_v2(int *version) { return (int)cuDriverGetVersion(version); }

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, const void **device) {
    static const char any_device;
    *device = &any_device;
    return SUCCESS;
}

/* The caller has set the state to "not supported", and that is the answer. */
int nvmlDeviceGetGpuFabricInfoV(const void *device, void *info) { return SUCCESS; }

/* PyTorch asks when memory runs out, to name the other processes on the device. */
int nvmlDeviceGetComputeRunningProcesses(const void *device, unsigned *count, void *processes) {
    *count = 0;
    return SUCCESS;
}

WITHOUT_BODY(nvmlDeviceGetNvLinkRemoteDeviceType, NOT_SUPPORTED)
WITHOUT_BODY(nvmlDeviceGetNvLinkRemotePciInfo_v2, NOT_SUPPORTED)
