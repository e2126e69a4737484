/* The public copies. They refuse a sleeping pool's memory, because the driver would report an
 * illegal access, and the process could not use the device again. */
#include "backends/cuda_copies.h"
#include "support/error.h"

vmmem_status vmmem_cuda_copy(vmmem_device dst_device, void *dst, vmmem_device src_device,
                             const void *src, size_t nbytes, int device_id, void *stream) {
    TRY(vmmem_check_awake(dst_device, dst));
    TRY(vmmem_check_awake(src_device, src));
    return cuda_copy(dst_device, dst, src_device, src, nbytes, device_id, stream);
}

vmmem_status vmmem_cuda_copy_rows(vmmem_device dst_device, void *dst, size_t dst_pitch,
                                  vmmem_device src_device, const void *src, size_t src_pitch,
                                  size_t width, size_t rows, int device_id, void *stream) {
    TRY(vmmem_check_awake(dst_device, dst));
    TRY(vmmem_check_awake(src_device, src));
    return cuda_copy_rows(dst_device, dst, dst_pitch, src_device, src, src_pitch, width, rows,
                          device_id, stream);
}
