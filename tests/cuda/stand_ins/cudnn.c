/* cuDNN's convolutions, through its backend API. Each is one blank kernel. There are two engines,
 * and the preferred one needs a workspace, so that PyTorch must ask its allocator what it can
 * afford. */
#include <cudnn.h>
#include <stdlib.h>

#include "stand_in.h"

enum { ENGINES = 2, PREFERRED_ENGINE = 0, PREFERRED_WORKSPACE_BYTES = 8 << 20 };

struct cudnnContext {
    cudaStream_t stream;
};

static cudnnStatus_t launch(cudnnHandle_t handle) {
    return standInLaunch(handle->stream) ? CUDNN_STATUS_EXECUTION_FAILED : CUDNN_STATUS_SUCCESS;
}

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }

size_t cudnnGetCudartVersion(void) { return CUDART_VERSION; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType type, int *value) {
    *value = type == MAJOR_VERSION   ? CUDNN_MAJOR
             : type == MINOR_VERSION ? CUDNN_MINOR
                                     : CUDNN_PATCHLEVEL;
    return CUDNN_STATUS_SUCCESS;
}

const char *cudnnGetErrorString(cudnnStatus_t status) {
    return status == CUDNN_STATUS_NOT_SUPPORTED ? "CUDNN_STATUS_NOT_SUPPORTED" : "a cuDNN error";
}

void cudnnGetLastErrorString(char *message, size_t size) { snprintf(message, size, "%s", ""); }

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
    *handle = calloc(1, sizeof **handle);
    return *handle ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_ALLOC_FAILED;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *stream) {
    *stream = handle->stream;
    return CUDNN_STATUS_SUCCESS;
}

/* ---- The backend API ---- */

/* A configuration, its engine and a plan made from it need only know which engine that is. */
struct descriptor {
    int64_t engine;
};

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t *descriptor) {
    *descriptor = calloc(1, sizeof(struct descriptor));
    return *descriptor ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_ALLOC_FAILED;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
    free(descriptor);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *values) {
    struct descriptor *descriptor = (struct descriptor *)handle;
    if (name == CUDNN_ATTR_ENGINE_GLOBAL_INDEX)
        descriptor->engine = *(const int64_t *)values;
    if (name == CUDNN_ATTR_ENGINECFG_ENGINE || name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)
        *descriptor = **(struct descriptor *const *)values;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t capacity,
                                       int64_t *count, void *values) {
    const struct descriptor *descriptor = (struct descriptor *)handle;
    struct descriptor **descriptors = values;
    int64_t *number = values, found = 1;
    switch (name) {
    case CUDNN_ATTR_ENGINEHEUR_RESULTS:
        for (found = 0; found < ENGINES && (!capacity || found < capacity); found++)
            if (capacity)
                descriptors[found]->engine = found;
        break;
    case CUDNN_ATTR_ENGINECFG_ENGINE:
        *descriptors[0] = *descriptor;
        break;
    case CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT:
        *number = ENGINES;
        break;
    case CUDNN_ATTR_ENGINE_GLOBAL_INDEX:
        *number = descriptor->engine;
        break;
    case CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE:
    case CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE:
        *number = descriptor->engine == PREFERRED_ENGINE ? PREFERRED_WORKSPACE_BYTES : 0;
        break;
    case CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED:
        *(int32_t *)values = 0;
        break;
    case CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE:
    case CUDNN_ATTR_ENGINE_KNOB_INFO:
    case CUDNN_ATTR_ENGINE_NUMERICAL_NOTE:
    case CUDNN_ATTR_ENGINECFG_KNOB_CHOICES:
        found = 0;
        break;
    default:
        return refuse("an attribute of cudnnBackendGetAttribute", CUDNN_STATUS_NOT_SUPPORTED);
    }
    if (count)
        *count = found;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t operands) {
    return launch(handle);
}
