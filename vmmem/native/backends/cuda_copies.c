/* Copies and fills. */
#include "backends/cuda_copies.h"

#include "backends/cuda.h"
#include "support/error.h"

/* Work on the legacy stream would break a capture that it had to wait for. */
static vmmem_status check_usable(void *stream) {
    return cuda_explicit_handle(stream) == CU_LEGACY_STREAM ? cuda_refuse_if_capturing(stream)
                                                            : VMMEM_OK;
}

static vmmem_status queue_copy(vmmem_device dst_device, cu_u64 dst, vmmem_device src_device,
                               cu_u64 src, size_t nbytes, void *stream) {
    TRY(check_usable(stream));
    if (dst_device.type != VMMEM_CUDA || src_device.type != VMMEM_CUDA ||
        dst_device.id == src_device.id)
        return CU(cuMemcpyAsync, dst, src, nbytes, stream);
    /* This also works between devices that cannot be peers. */
    struct cuda_device *to, *from;
    TRY(cuda_device_open(dst_device.id, &to));
    TRY(cuda_device_open(src_device.id, &from));
    return CU(cuMemcpyPeerAsync, dst, to->context, src, from->context, nbytes, stream);
}

vmmem_status cuda_copy(vmmem_device dst_device, void *dst, vmmem_device src_device, const void *src,
                       size_t nbytes, int device_id, void *stream) {
    struct cuda_scope scope;
    TRY(cuda_enter_for_stream(device_id, stream, &scope));
    return cuda_leave(&scope, nbytes ? queue_copy(dst_device, (cu_u64)dst, src_device, (cu_u64)src,
                                                  nbytes, cuda_explicit_handle(stream))
                                     : VMMEM_OK);
}

enum { CU_REFUSED_PITCH = 1 /* CUDA_ERROR_INVALID_VALUE */ };

static struct cu_rows describe_rows(vmmem_device device, const void *ptr, size_t pitch) {
    if (device.type == VMMEM_CPU)
        return (struct cu_rows){.memory_type = CU_MEMORY_HOST, .host = ptr, .pitch = pitch};
    return (struct cu_rows){
        .memory_type = CU_MEMORY_UNIFIED, .device = (cu_u64)ptr, .pitch = pitch};
}

static vmmem_status queue_rows(vmmem_device dst_device, char *dst, size_t dst_pitch,
                               vmmem_device src_device, const char *src, size_t src_pitch,
                               size_t width, size_t rows, void *stream) {
    bool between_devices = dst_device.type == VMMEM_CUDA && src_device.type == VMMEM_CUDA &&
                           dst_device.id != src_device.id;
    /* The driver's own call takes no larger pitch, and needs the two devices to be peers. */
    if (rows > 1 && !between_devices && max_size(dst_pitch, src_pitch) <= INT32_MAX) {
        TRY(check_usable(stream));
        struct cu_rows_copy copy = {describe_rows(src_device, src, src_pitch),
                                    describe_rows(dst_device, dst, dst_pitch), width, rows};
        cu_result result = driver.cuMemcpy2DAsync(&copy, stream);
        /* cuda.h lets it refuse a copy within a device whose pitch is not from cuMemAllocPitch. */
        if (result != CU_REFUSED_PITCH)
            return cuda_status(result, "cuMemcpy2DAsync");
    }
    for (size_t row = 0; row < rows; row++)
        TRY(queue_copy(dst_device, (cu_u64)(dst + row * dst_pitch), src_device,
                       (cu_u64)(src + row * src_pitch), width, stream));
    return VMMEM_OK;
}

vmmem_status cuda_copy_rows(vmmem_device dst_device, void *dst, size_t dst_pitch,
                            vmmem_device src_device, const void *src, size_t src_pitch,
                            size_t width, size_t rows, int device_id, void *stream) {
    if (dst_pitch < width || src_pitch < width)
        return fail(VMMEM_INVALID_ARGUMENT,
                    "the pitches %zu and %zu must be at least the width %zu", dst_pitch, src_pitch,
                    width);
    struct cuda_scope scope;
    TRY(cuda_enter_for_stream(device_id, stream, &scope));
    vmmem_status status = VMMEM_OK;
    if (width && rows)
        status = queue_rows(dst_device, dst, dst_pitch, src_device, src, src_pitch, width, rows,
                            cuda_explicit_handle(stream));
    return cuda_leave(&scope, status);
}

vmmem_status cuda_zero(struct backend *self, void *ptr, size_t nbytes, void *stream) {
    struct cuda_scope scope;
    TRY(cuda_enter(self->device.id, &scope));
    vmmem_status status = CU(cuMemsetD8Async, (cu_u64)ptr, 0, nbytes, cuda_explicit_handle(stream));
    if (status == VMMEM_OK && !stream)
        status = CU(cuStreamSynchronize, CU_LEGACY_STREAM);
    return cuda_leave(&scope, status);
}
