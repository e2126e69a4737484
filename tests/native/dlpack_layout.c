/* Compiles only if our DLPack declarations match the real header. */
#include <dlpack/dlpack.h>
#include <stddef.h>

#include "dlpack_abi.h"
#include "same.h"
#define FIELD(ours, our_field, theirs, their_field)                                                \
    SAME(offsetof(struct ours, our_field), offsetof(theirs, their_field));                         \
    SAME(sizeof(((struct ours *)0)->our_field), sizeof(((theirs *)0)->their_field))

SAME(sizeof(struct dl_tensor), sizeof(DLTensor));
FIELD(dl_tensor, data, DLTensor, data);
FIELD(dl_tensor, device_type, DLTensor, device.device_type);
FIELD(dl_tensor, device_id, DLTensor, device.device_id);
FIELD(dl_tensor, ndim, DLTensor, ndim);
FIELD(dl_tensor, code, DLTensor, dtype.code);
FIELD(dl_tensor, bits, DLTensor, dtype.bits);
FIELD(dl_tensor, lanes, DLTensor, dtype.lanes);
FIELD(dl_tensor, shape, DLTensor, shape);
FIELD(dl_tensor, strides, DLTensor, strides);
FIELD(dl_tensor, byte_offset, DLTensor, byte_offset);

SAME(sizeof(struct dl_legacy), sizeof(DLManagedTensor));
FIELD(dl_legacy, tensor, DLManagedTensor, dl_tensor);
FIELD(dl_legacy, context, DLManagedTensor, manager_ctx);
FIELD(dl_legacy, deleter, DLManagedTensor, deleter);

SAME(sizeof(struct dl_versioned), sizeof(DLManagedTensorVersioned));
FIELD(dl_versioned, major, DLManagedTensorVersioned, version.major);
FIELD(dl_versioned, minor, DLManagedTensorVersioned, version.minor);
FIELD(dl_versioned, context, DLManagedTensorVersioned, manager_ctx);
FIELD(dl_versioned, deleter, DLManagedTensorVersioned, deleter);
FIELD(dl_versioned, flags, DLManagedTensorVersioned, flags);
FIELD(dl_versioned, tensor, DLManagedTensorVersioned, dl_tensor);

SAME(sizeof(struct dl_exchange_table), sizeof(DLPackExchangeAPI));
FIELD(dl_exchange_table, major, DLPackExchangeAPI, header.version.major);
FIELD(dl_exchange_table, minor, DLPackExchangeAPI, header.version.minor);
FIELD(dl_exchange_table, older_table, DLPackExchangeAPI, header.prev_api);
FIELD(dl_exchange_table, allocate, DLPackExchangeAPI, managed_tensor_allocator);
FIELD(dl_exchange_table, from_object, DLPackExchangeAPI, managed_tensor_from_py_object_no_sync);
FIELD(dl_exchange_table, to_object, DLPackExchangeAPI, managed_tensor_to_py_object_no_sync);
FIELD(dl_exchange_table, borrow_from_object, DLPackExchangeAPI, dltensor_from_py_object_no_sync);
FIELD(dl_exchange_table, current_work_stream, DLPackExchangeAPI, current_work_stream);
SAME(sizeof(int32_t), sizeof(DLDeviceType));

SAME(DL_MAJOR, DLPACK_MAJOR_VERSION);
SAME(DL_READ_ONLY, DLPACK_FLAG_BITMASK_READ_ONLY);
SAME(DL_IS_COPIED, DLPACK_FLAG_BITMASK_IS_COPIED);
SAME(DL_SUBBYTE_PADDED, DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED);

#include <vmmem.h>

SAME(VMMEM_CPU, kDLCPU);
SAME(VMMEM_CUDA, kDLCUDA);
SAME(VMMEM_PINNED, kDLCUDAHost);
