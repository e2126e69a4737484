/* Questions about an address. */
#include "memory.h"

#define ANSWER(type, value)                                                                        \
    *(type *)data = (type)(value);                                                                 \
    return CUDA_SUCCESS

static unsigned memory_type_at(uintptr_t address) {
    return place_of(address) == ON_DEVICE ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
}

/* With no area, the answers are zero, and the device is CU_DEVICE_INVALID. */
static CUresult describe(void *data, CUpointer_attribute attribute, uintptr_t address) {
    const struct area *area = area_at(address);
    const struct area *range = area && area->kind == MAPPED ? reservation_at(address) : area;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        ANSWER(CUcontext, area && area->kind != MAPPED ? area->context : NULL);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        ANSWER(unsigned, area ? memory_type_at(address) : 0);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        ANSWER(CUdeviceptr, area ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        ANSWER(uintptr_t, area && !area->physical ? address : 0);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        ANSWER(unsigned, area && area->kind == MANAGED);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        ANSWER(int, area ? area->context->device : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        ANSWER(bool, area && area->kind == ALLOCATED);
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
        ANSWER(bool,
               area && area->physical && (area->kind == ALLOCATED || area->physical->rdma_capable));
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        ANSWER(CUdeviceptr, range ? range->start : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        ANSWER(size_t, range ? range->size : 0);
    default:
        return CUDA_ERROR_NOT_SUPPORTED;
    }
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr ptr) {
    CALL(NEEDS_INIT);
    const struct area *area = area_at(ptr);
    if (!area || (attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER && area->physical))
        return CUDA_ERROR_INVALID_VALUE;
    return describe(data, attribute, ptr);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **data,
                                CUdeviceptr ptr) {
    CALL(NEEDS_INIT);
    for (unsigned index = 0; index < count; index++)
        TRY(describe(data[index], attributes[index], ptr));
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr ptr) {
    CALL(NEEDS_CONTEXT);
    const struct area *area = area_at(ptr);
    if (!area)
        return CUDA_ERROR_NOT_FOUND;
    if (base)
        *base = area->start;
    if (size)
        *size = area->size;
    return CUDA_SUCCESS;
}
