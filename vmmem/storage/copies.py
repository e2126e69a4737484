"""``copyfrom``, ``copyto`` and ``array``: they check their arguments and choose how to copy."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from vmmem.devices import CUDA, Device, DeviceLike, is_host
from vmmem.dtypes import DataType, DTypeLike, numpy_scalar
from vmmem.errors import InvalidValueError
from vmmem.native import _ext
from vmmem.storage import conversion, host_copies, packing, transfers
from vmmem.storage.dlpack import declared_device, from_dlpack, is_ndarray, lazy_operations
from vmmem.storage.host_views import numpy_shape, raw_view, typed_view
from vmmem.streams import device_id_of

if TYPE_CHECKING:
    from vmmem.allocators import Allocator
    from vmmem.storage.ndarray import NDArray


def _import_if_tensor(data: Any, stream: object = None) -> object:
    """Use DLPack for another library's tensor, whose dtype or device NumPy may not know."""
    if is_ndarray(data):  # A view keeps its memory, even if the scratch block of `data` ends.
        return _ext.strided_view(data.storage, data.offset, data.shape, data.strides, data.dtype)
    if not hasattr(data, "__dlpack__") or isinstance(data, np.ndarray):
        return data
    for resolve in lazy_operations(data):
        data = getattr(data, resolve)()
    # Going by way of the legacy stream would hold up a queued copy, and cannot be captured.
    device = declared_device(data)
    suits = device.type == CUDA and device.id == device_id_of(stream)
    return from_dlpack(data, stream=stream if suits else None)


def _broadcast(src: NDArray, shape: tuple[int, ...]) -> NDArray:
    """A view that repeats ``src`` to fill a shape, which NumPy's rules must allow."""
    if src.shape == shape:
        return src
    steps = [step if extent > 1 else 0 for extent, step in zip(src.shape, src.strides, strict=True)]
    strides = (*[0] * len(shape), *steps)[len(steps) :]
    return _ext.strided_view(src.storage, src.offset, shape, strides, src.dtype)


def _write_packed(target: NDArray, values: np.ndarray[Any, Any], stream: object) -> None:
    scalar, bits = numpy_scalar(target.dtype), target.dtype.bits
    if is_host(target.device) and target.is_contiguous:
        out = raw_view(target).reshape(-1)
        if not host_copies.overlaps(out, values):
            transfers.prepare_host_access([target], stream)
            packing.pack(values, scalar, bits, out)
            return
    staged = np.zeros(target.nbytes, np.uint8)
    packing.pack(values, scalar, bits, staged)
    transfers.copy_elements(target, transfers.borrow_like(target, staged), stream)


def _write(target: NDArray, values: np.ndarray[Any, Any], stream: object = None) -> None:
    """Cast NumPy values of the right shape to the target's dtype, and store them."""
    if target.dtype.bits < 8:
        _write_packed(target, values, stream)
    elif is_host(target.device):
        transfers.prepare_host_access([target], stream)
        host_copies.copy_values(typed_view(target), values)
    else:
        # Values that are only repeated by a stride of zero are staged once.
        steps = values.strides[: target.ndim]
        distinct = values[(*(slice(None if step else 1) for step in steps), ...)]
        staged = np.require(distinct, numpy_scalar(target.dtype), ["C", "ALIGNED"])
        src = transfers.borrow(staged).alloc_ndarray(0, staged.shape[: target.ndim], target.dtype)
        transfers.copy_elements(target, _broadcast(src, target.shape), stream)


def _check_shape(given: tuple[int, ...], expected: tuple[int, ...], broadcast: bool) -> None:
    """As in NumPy's assignment, a source that is broadcast may have extra dimensions of one."""
    pairs = itertools.zip_longest(reversed(given), reversed(expected), fillvalue=1)
    if given != expected and not (broadcast and all(have in (1, need) for have, need in pairs)):
        raise InvalidValueError(f"cannot copy src of shape {given} to an array of shape {expected}")


def copy_into(target: NDArray, src: object, stream: object, broadcast: bool = False) -> None:
    if stream is None and _ext.copy_if_small(target, src):
        return
    if target.readonly:
        raise InvalidValueError(f"cannot copy to {target!r}: it is read-only")
    may_convert = not is_ndarray(src)
    src = _import_if_tensor(src, stream)
    if is_ndarray(src) and (src.dtype == target.dtype or not may_convert):
        _check_shape(src.shape, target.shape, broadcast)
        if src.dtype != target.dtype:
            raise InvalidValueError(
                f"cannot copy src of dtype {src.dtype} to an array of dtype {target.dtype}"
            )
        # Strides cannot repeat packed values, so those are unpacked below.
        if src.shape == target.shape or src.dtype.bits >= 8:
            transfers.copy_elements(target, _broadcast(src, target.shape), stream)
            return
    values, shape = conversion.read_source(src, target.dtype), numpy_shape(target)
    _check_shape(values.shape, shape, broadcast)
    if values.shape != shape:
        extra = max(values.ndim - len(shape), 0)
        values = np.broadcast_to(values.reshape(values.shape[extra:]), shape)
    _write(target, values, stream)


def copy_to_new(src: NDArray, device: Device, stream: object) -> NDArray:
    allocation_stream = stream if transfers.is_stream_of(stream, device) else None
    result = _ext.empty(src.shape, src.dtype, device, stream=allocation_stream)
    transfers.copy_bytes(result, src, stream)
    return result


def array(
    data: object,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    *,
    allocator: Allocator | None = None,
) -> NDArray:
    """Copy a DLPack tensor, or anything that NumPy can read, to a new contiguous array.

    A ``dtype`` converts the data as ``np.array`` would; one with lanes takes them from the last
    axis. The device and allocator are chosen as in :func:`empty`.
    """
    wanted = None if dtype is None else DataType(dtype)
    data = _import_if_tensor(data)
    if is_ndarray(data) and wanted in (None, data.dtype):
        result = _ext.empty(data.shape, data.dtype, device, allocator=allocator)
        transfers.copy_bytes(result, data, None)
        return result

    values = conversion.read_data(data, wanted)
    wanted = wanted or DataType(values.dtype.newbyteorder("="))
    shape = values.shape
    if wanted.lanes > 1:
        if shape[-1:] != (wanted.lanes,):
            raise InvalidValueError(
                f"data has shape {shape}, but dtype {wanted} needs a last axis of {wanted.lanes}"
            )
        shape = shape[:-1]
    # Writing packed values leaves the rest of the last byte alone, so that must start as zeros.
    allocate = _ext.zeros if values.size * wanted.bits % 8 else _ext.empty
    result = allocate(shape, wanted, device, allocator=allocator)
    _write(result, values)
    return result
