"""Copies between two arrays of one shape and dtype, on any devices.

The two may overlap: the result is as if the whole source had been read first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vmmem.devices import CUDA, PINNED, Device, cpu, is_host, pinned
from vmmem.errors import DeviceError, InvalidValueError
from vmmem.native import _ext
from vmmem.native.binding import CDevice, lib
from vmmem.storage import driver_copies, host_copies, ordering, packing, row_plans
from vmmem.storage.host_views import address_of, addresses_of, element_bytes, raw_view
from vmmem.streams import StreamRef, refuse_stream, resolve_stream

if TYPE_CHECKING:
    from vmmem.storage.ndarray import NDArray
    from vmmem.storage.storage import Storage

# A copy that is rearranged on the host goes in pieces of at most this size. No element is larger.
_STAGING_BYTES = 8 * 2**20

# Each call becomes a node of the graph.
_MOST_CAPTURED_CALLS = 1024


def borrow(values: np.ndarray[Any, Any]) -> Storage:
    """A storage that shares the memory of a contiguous NumPy array."""
    return _ext.borrow(address_of(values), values.nbytes, cpu(), False, values, None)


def borrow_like(array: NDArray, values: np.ndarray[Any, Any]) -> NDArray:
    """View the memory of a contiguous NumPy array with the shape and dtype of ``array``."""
    return borrow(values).alloc_ndarray(0, array.shape, array.dtype)


def _stream_of_either(stream: object, devices: Sequence[Device]) -> StreamRef:
    """The stream may belong to either device. A default stream means that of the first."""
    try:
        return resolve_stream(stream, devices[0])
    except InvalidValueError:
        if len(set(devices)) == 1:
            raise
        return resolve_stream(stream, devices[1])


def is_stream_of(stream: object, device: Device) -> bool:
    if stream is None or device.type != CUDA:
        return False
    try:
        resolve_stream(stream, device)
    except InvalidValueError:
        return False
    return True


def prepare_host_access(arrays: Sequence[NDArray], stream: object) -> None:
    """Refuse arrays that sleep, and wait for queued copies that may still use pinned ones."""
    for array in arrays:
        lib.vmmem_check_awake(CDevice(*array.device), array.data_ptr)
    pinned_arrays = [array for array in arrays if array.device.type == PINNED]
    if not pinned_arrays:
        refuse_stream(stream, cpu())
    elif stream is not None:
        resolve_stream(stream, pinned()).synchronize()
    for array in pinned_arrays:
        ordering.wait_on_host(array.storage)


def _dense_on_host(array: NDArray) -> NDArray:
    """A new array in pageable memory, whose elements lie in the same order but without gaps."""
    if array.is_contiguous:
        return borrow_like(array, np.empty(array.nbytes, np.uint8))
    strides, size = row_plans.dense_strides(array.shape, array.strides), element_bytes(array)
    lowest, highest = row_plans.reach(array.shape, strides)
    storage = borrow(np.empty((highest - lowest + 1) * size, np.uint8))
    return storage.alloc_ndarray(-lowest * size, array.shape, array.dtype, strides)


def readable_on_host(array: NDArray) -> NDArray:
    """The array itself if it is in host memory, or else a copy there, in the same order."""
    if array.device.type != CUDA:
        prepare_host_access([array], None)
        return array
    copy = _dense_on_host(array)
    driver_copies.copy(copy, array, resolve_stream(None, array.device), blocking=True)
    return copy


def _copy_through_host(target: NDArray, src: NDArray) -> None:
    """Read and write each device in its own order, and let NumPy rearrange the elements."""
    if target.nbytes > _STAGING_BYTES:
        # Halving the dimension that spans the most memory leaves the rows as wide as they can be.
        def span(dim: int) -> int:
            steps = [abs(array.strides[dim]) for array in (target, src) if array.strides[dim]]
            return (target.shape[dim] - 1) * min(steps, default=1)

        dim = max(range(target.ndim), key=span)
        middle = target.shape[dim] // 2
        for half in (slice(middle), slice(middle, None)):
            index = (slice(None),) * dim + (half,)
            _copy_through_host(target[index], src[index])
        return
    readable = readable_on_host(src)
    staged = _dense_on_host(target) if target.device.type == CUDA else target
    copy_bytes(staged, readable, None)
    if staged is not target:
        driver_copies.copy(target, staged, resolve_stream(None, target.device), blocking=True)


def _is_cheaper_through_host(target: NDArray, src: NDArray, direct: row_plans.Plan) -> bool:
    cost = row_plans.host_cost(target.nbytes)
    if direct.cost <= cost:
        return False
    for array in (target, src):
        if array.device.type == CUDA:
            dense = row_plans.dense_strides(array.shape, array.strides)
            cost += row_plans.plan(array.shape, array.strides, dense, element_bytes(array)).cost
    return cost < direct.cost


def _copy_disjoint(target: NDArray, src: NDArray, stream: StreamRef, blocking: bool) -> None:
    if not (target.is_contiguous and src.is_contiguous):
        direct = driver_copies.plan(target, src)
        if _is_cheaper_through_host(target, src, direct):
            if not stream.is_capturing():
                stream.synchronize()
                _copy_through_host(target, src)
                return
            if direct.calls > _MOST_CAPTURED_CALLS:
                raise DeviceError(
                    f"cannot copy {src!r} to {target!r} during a stream capture: their strides "
                    f"would need {direct.calls} driver calls, or a wait on the host"
                )
    driver_copies.copy(target, src, stream, blocking)


def _may_overlap(a: NDArray, b: NDArray) -> bool:
    """False only if the two arrays, which are of one size, certainly share no byte.

    The devices are ignored. Host memory and all CUDA devices share one address space, and the same
    bytes can go by two device names: pinned memory, for one, is also usable as CUDA memory.
    """
    if a.is_contiguous and b.is_contiguous:
        return abs(a.data_ptr - b.data_ptr) < a.nbytes
    lower, upper = sorted((a.storage, b.storage), key=lambda storage: storage.data_ptr)
    if lower.data_ptr + lower.nbytes <= upper.data_ptr:
        return False
    return host_copies.overlaps(addresses_of(a), addresses_of(b))


def _cuda_stream_for(target: NDArray, src: NDArray, stream: object) -> StreamRef | None:
    """The stream that is to do the copy, or None if both arrays are in host memory."""
    for device in (target.device, src.device):
        if not is_host(device) and device.type != CUDA:
            raise DeviceError(f"cannot copy to or from device {device}: vmmem cannot reach it")
    gpus = [array.device for array in (target, src) if array.device.type == CUDA]
    return _stream_of_either(stream, gpus) if gpus else None


def copy_bytes(target: NDArray, src: NDArray, stream: object) -> None:
    """Copy whole bytes, even past the last packed element. That suits a newly allocated target."""
    queue = _cuda_stream_for(target, src, stream)
    if queue is None:
        prepare_host_access([target, src], stream)
        host_copies.copy_values(raw_view(target), raw_view(src))
        return

    blocking = stream is None
    if _may_overlap(target, src):
        device = src.device if src.device.type == CUDA else target.device
        staged = _ext.empty(src.shape, src.dtype, device)
        _copy_disjoint(staged, src, queue, blocking)
        src = staged
    _copy_disjoint(target, src, queue, blocking)


def copy_elements(target: NDArray, src: NDArray, stream: object) -> None:
    """Copy the elements, and change no other bit.

    Three uint4 values end in the middle of a byte, whose other half may be a fourth value of a
    longer view. The driver cannot write half a byte, so that byte is merged on the host, and such
    a copy always waits for its stream.
    """
    low_bits = target.size * target.dtype.lanes * target.dtype.bits % 8
    if not low_bits:
        copy_bytes(target, src, stream)
        return

    queue = _cuda_stream_for(target, src, stream)
    if queue is None:
        prepare_host_access([target, src], stream)
    else:
        queue.synchronize()
    whole = target.nbytes - 1
    last, src_last = (array.view(1, "uint8", whole) for array in (target, src))
    old, new = (int(raw_view(readable_on_host(byte))[0]) for byte in (last, src_last))
    merged = np.array([packing.merge_byte(old, new, low_bits)], np.uint8)
    copy_bytes(target.view(whole, "uint8"), src.view(whole, "uint8"), None)
    copy_bytes(last, borrow_like(last, merged), None)
