"""Copies between two arrays of one shape and dtype, on any devices.

The two may overlap: the result is as if the whole source had been read first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vmmem.devices import CPU, CUDA, PINNED, Device, cpu, is_host, pinned
from vmmem.errors import DeviceError, InvalidValueError
from vmmem.native import _ext
from vmmem.native.binding import CDevice, lib
from vmmem.storage import host_copies, ordering, packing
from vmmem.storage.host_views import address_of, raw_view
from vmmem.streams import StreamRef, refuse_stream, resolve_stream

if TYPE_CHECKING:
    from vmmem.storage.ndarray import NDArray
    from vmmem.storage.storage import Storage


def borrow(values: np.ndarray[Any, Any]) -> Storage:
    """A storage that shares the memory of a contiguous NumPy array."""
    return _ext.borrow(address_of(values), values.nbytes, cpu(), False, values, None)


def borrow_like(array: NDArray, values: np.ndarray[Any, Any]) -> NDArray:
    """View the memory of a contiguous NumPy array with the shape and dtype of ``array``."""
    return borrow(values).alloc_ndarray(0, array.shape, array.dtype)


def _empty_like(array: NDArray, device: Device) -> NDArray:
    return _ext.empty(array.shape, array.dtype, device)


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
    """Wait for the queued copies that may still use any of the arrays that are pinned."""
    pinned_arrays = [array for array in arrays if array.device.type == PINNED]
    if not pinned_arrays:
        refuse_stream(stream, cpu())
    elif stream is not None:
        resolve_stream(stream, pinned()).synchronize()
    for array in pinned_arrays:
        ordering.wait_on_host(array.storage)


def readable_on_host(array: NDArray) -> NDArray:
    """The array itself if it is in host memory, or else a copy there with the same strides."""
    if array.device.type != CUDA:
        prepare_host_access([array], None)
        return array
    storage = array.storage
    start, nbytes = (array.offset, array.nbytes) if array.is_contiguous else (0, storage.nbytes)
    copy = borrow(np.empty(nbytes, np.uint8))
    copy_bytes(
        copy.alloc_ndarray(0, nbytes, "uint8"), storage.alloc_ndarray(start, nbytes, "uint8"), None
    )
    return _ext.strided_view(copy, array.offset - start, array.shape, array.strides, array.dtype)


def _copy_on_stream(target: NDArray, src: NDArray, stream: StreamRef, blocking: bool) -> None:
    # A blocking copy comes after the work of every stream that uses either array. A queued copy
    # waits only for the two allocation streams, so that it can run beside other work.
    streams_of = ordering.all_streams if blocking else ordering.allocation_streams
    pageable = CPU in (target.device.type, src.device.type)
    if pageable and stream.is_capturing():  # before the graph gets an address that will not last
        raise DeviceError(
            "cannot copy to or from pageable memory during a stream capture; use pinned memory"
        )
    for array in (target, src):
        ordering.make_wait(stream, streams_of(array.storage))
        if not blocking and not pageable:
            ordering.record(array.storage, stream)
    lib.vmmem_cuda_copy(
        *(CDevice(*target.device), target.data_ptr),
        *(CDevice(*src.device), src.data_ptr),
        *(src.nbytes, stream.device_id, stream.handle),
    )
    # Pageable memory has no streams, so nothing would delay its reuse until a queued copy ends.
    if blocking or pageable:
        try:
            stream.synchronize()
        except DeviceError:  # the copy may still be running
            for array in (target, src):
                if array.device.type != CPU:
                    ordering.record(array.storage, stream)
            raise


def _overlap(a: NDArray, b: NDArray) -> bool:
    """For contiguous arrays of one size.

    The devices are ignored. Host memory and all CUDA devices share one address space, and the same
    bytes can go by two device names: pinned memory, for one, is also usable as CUDA memory.
    """
    return abs(a.data_ptr - b.data_ptr) < a.nbytes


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

    if target.device.type == CUDA and not target.is_contiguous:
        raise InvalidValueError(f"cannot copy to {target!r}: it is on a device and not contiguous")
    blocking = stream is None
    if not src.is_contiguous or not target.is_contiguous:
        # The driver copies only contiguous bytes, so the elements are rearranged on the host.
        queue.synchronize()
        readable = readable_on_host(src)
        if target.device.type == CUDA:
            staged = _empty_like(src, cpu())
            copy_bytes(staged, readable, None)
            readable = staged
        copy_bytes(target, readable, None)
    elif _overlap(target, src):
        staged = _empty_like(src, src.device if src.device.type == CUDA else target.device)
        _copy_on_stream(staged, src, queue, blocking)
        _copy_on_stream(target, staged, queue, blocking)
    else:
        _copy_on_stream(target, src, queue, blocking)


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
