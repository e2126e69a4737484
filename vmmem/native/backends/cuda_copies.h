/* As vmmem_cuda_copy and vmmem_cuda_copy_rows, but these do not ask whose memory they copy. */
#pragma once

#include "support/error.h"

vmmem_status cuda_copy(vmmem_device dst_device, void *dst, vmmem_device src_device, const void *src,
                       size_t nbytes, int device_id, void *stream);

vmmem_status cuda_copy_rows(vmmem_device dst_device, void *dst, size_t dst_pitch,
                            vmmem_device src_device, const void *src, size_t src_pitch,
                            size_t width, size_t rows, int device_id, void *stream);
